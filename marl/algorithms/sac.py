"""SAC and MASAC: a policy that is paid for its entropy too, at a temperature that holds that entropy at a target.

Haarnoja et al. (2018), Soft actor-critic algorithms and applications, arXiv:1812.05905
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from marl.algorithms.actor_critic import ActorBatch, ActorCritic, LossNoise
from marl.algorithms.losses import live_mean
from marl.algorithms.off_policy import ReplayMinibatch
from marl.algorithms.optimiser import Optimiser
from marl.algorithms.updater import Losses, Metrics
from marl.config.options import FRACTION, POSITIVE, option
from marl.config.settings import Config
from marl.errors import UsageError
from marl.nn import Actor, Noise
from marl.policy.encoders import Features
from marl.policy.groups import AgentGroups, Stacked
from marl.rollout.rollout import Transitions

TEMPERATURE_LR = 0.01


class Temperature(Stacked):
    def __init__(self, groups: AgentGroups, initial: float) -> None:
        super().__init__(groups)
        self.logarithm = nn.Parameter(torch.full((len(groups),), math.log(initial)))

    def forward(self) -> Tensor:
        """[agent]: the logarithm."""
        return self.logarithm.index_select(0, self.group_of)


class SAC(ActorCritic):
    # fmt: off
    @dataclass(frozen=True)
    class Settings(ActorCritic.Settings):
        initial_temperature: float = option(0.1, POSITIVE, "the weight of entropy at the start; it is then learned")
        entropy_target: float = option(0.3, FRACTION,
            "for a discrete choice, as a share of the most; a continuous value's is -1")
    # fmt: on

    name = "sac"
    capturable = True
    # The spread moves slowly. From a wide one, the temperature would fall to nothing before it had narrowed.
    defaults = {"distribution": "squashed", "initial_std": 0.2, "twin_critics": True, "action_penalty": 0.0}  # noqa: RUF012
    settings: Settings

    def __init__(self, actor: Actor, config: Config) -> None:
        if config.distribution != "squashed" and actor.spec.layout.continuous:
            raise UsageError(
                f"SAC differentiates its samples, and needs --distribution squashed, not {config.distribution}."
            )
        super().__init__(actor, config)
        self.temperature = Temperature(actor.groups, self.settings.initial_temperature).to(actor.device)
        self.temperature_optimiser = self._checked_later(Optimiser("temperature", self.temperature, actor.groups, None))
        self.temperature_updater = self.updater_for(self._temperature_losses, self.temperature_optimiser)

    def update(self, batch: Transitions) -> Metrics:
        """One step of the critics. Every few, one of the temperature, the policy and the target critics too."""
        config = self.config
        settings = self.settings
        samples = len(batch.actions)

        noise = self._draw_noise(samples)
        noise.truncated_early = self._may_be_truncated_early(batch)
        metrics = self.critic_updater.step(ReplayMinibatch(batch, noise), critic=self.learning_rate(config.critic_lr))
        self.counts["critic_updates"] += 1

        if self._is_due(settings.policy_delay):
            minibatch = ReplayMinibatch(batch, self.actor.network.draw_noise(samples, self.rng))
            metrics |= self.temperature_updater.step(minibatch, temperature=TEMPERATURE_LR)
            metrics["temperature"] = live_mean(self.temperature().detach().exp(), self.actor.learning)
            minibatch = ReplayMinibatch(batch, self._draw_noise(samples))
            metrics |= self.policy_updater.step(minibatch, policy=self.learning_rate(config.policy_lr))
            self.counts["policy_updates"] += 1

        if self._is_due(settings.target_delay or settings.policy_delay):
            self._target_critic_weights.soft_update(self.critic_optimiser.weights, settings.target_rate)
            self.counts["target_updates"] += 1
        return metrics

    @torch.no_grad()
    def target_q(self, batch: Transitions, features: Features, noise: LossNoise, truncated_early: bool) -> Tensor:
        """y = r + discount * (min Q'(s', a') + temperature * entropy), where a' is a sample of the policy."""
        head = self.actor.head
        normal, gumbel = noise.actions

        def act(commit: Tensor, after: Features) -> tuple[Tensor, Tensor]:
            drawn = head.perturbed(commit, normal) + torch.cat([torch.zeros_like(normal), gumbel.flatten(2)], -1)
            return head.greedy(drawn, after.masks), self._entropy_bonus(commit, after)

        next_q = self.next_q(batch, features, self.actor.network, act, noise.exchange, truncated_early)
        return self.discounted(batch, next_q)

    def policy_loss(self, batch: ActorBatch, noise: LossNoise) -> Tensor:
        """-mean of (min Q(s, a) + temperature * entropy), where a is a sample that can be differentiated."""
        decision = self.soft_decision(batch, noise)
        q = self.q_of(decision, batch, self.critics)
        commit = decision.output.commit
        costs = self.config.action_penalty * commit.square().mean(-1) - self._entropy_bonus(commit, batch.features)
        loss = live_mean(costs - q, batch.alive & self.actor.learning)
        return self.with_further_losses(loss, decision, q, batch, noise, self.critics)

    def temperature_loss(self, entropies: Tensor, features: Features) -> Tensor:
        """mean of log temperature * (entropy - target). A choice's target follows how many its mask allows."""
        allowed = self.actor.spec.layout.of_each_head(lambda masks: masks.sum(-1), features.masks.float())
        choices = allowed.clamp(min=1).log().sum(-1)
        targets = self.settings.entropy_target * choices - self.actor.head.in_use.sum(-1)
        return live_mean(self.temperature() * (entropies - targets), features.acts & self.actor.learning)

    def soft_actions(self, commit: Tensor, masks: Tensor, noise: LossNoise) -> Tensor:
        head = self.actor.head
        normal, gumbel = noise.actions
        return head.relaxed(head.perturbed(commit, normal), masks, self.settings.gumbel_temperature, gumbel)

    def _entropy_bonus(self, commit: Tensor, features: Features) -> Tensor:
        return self.temperature().detach().exp() * self.actor.head.entropy(commit, features.masks) * features.acts

    def _draw_noise(self, samples: int) -> LossNoise:
        layout = self.actor.spec.layout
        network = self.actor.network
        rng = self.rng
        normal = rng.standard_normal((samples, *layout.in_use.shape), np.float32)
        gumbel = rng.gumbel(size=(samples, *layout.exists.shape)).astype(np.float32)
        return LossNoise(network.draw_noise(samples, rng), (normal, gumbel), network.draw_choices(samples, rng))

    def _temperature_losses(self, batch: Transitions, noise: Noise) -> Losses:
        network = self.actor.network
        features = self.actor.preprocessor(batch.inputs)
        with torch.no_grad():
            commit = network(features, self.burned_in(network, batch.burn_in), noise)[0].commit
            entropies = network.head.entropy(commit, features.masks)
        counted = features.acts & self.actor.learning
        loss = self.temperature_loss(entropies, features)
        return Losses({"temperature": loss}, {"entropy": live_mean(entropies, counted)}, counted)


class MASAC(SAC):
    name = "masac"
    centralised = True
