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
from marl.algorithms.optimiser import Optimiser
from marl.algorithms.sending import other_thresholds
from marl.config.options import FRACTION, POSITIVE, option
from marl.config.settings import Config
from marl.errors import UsageError
from marl.nn import Actor, Noise
from marl.policy.encoders import Features
from marl.policy.groups import AgentGroups, Stacked
from marl.policy.memory import State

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
        self._judges, self._temperature_pass = self.critics, self.captured(self._temperature_gradient)

    def temperature_loss(self, entropies: Tensor, features: Features) -> Tensor:
        """mean of log temperature * (entropy - target). A choice's target follows how many its mask allows."""
        allowed = self.actor.spec.layout.of_each_head(lambda masks: masks.sum(-1), features.masks.float())
        choices = allowed.clamp(min=1).log().sum(-1)
        targets = self.settings.entropy_target * choices - self.actor.head.in_use.sum(-1)
        return live_mean(self.temperature() * (entropies - targets), features.acts & self.actor.learning)

    def _cost_of(self, commit: Tensor, features: Features) -> Tensor:
        return super()._cost_of(commit, features) - self._entropy_bonus(commit, features)

    def _entropy_bonus(self, commit: Tensor, features: Features) -> Tensor:
        return self.temperature().detach().exp() * self.actor.head.entropy(commit, features.masks) * features.acts

    def _next_actions(self, features: Features, state: State, noise: LossNoise) -> tuple[Tensor, Tensor]:
        commit, head = self.actor.network(features, state, noise.exchange)[0].commit, self.actor.head
        normal, gumbel = noise.actions
        drawn = head.perturbed(commit, normal) + torch.cat([torch.zeros_like(normal), gumbel.flatten(2)], -1)
        return head.greedy(drawn, features.masks), self._entropy_bonus(commit, features)

    def _soft_actions(self, commit: Tensor, masks: Tensor, noise: LossNoise) -> Tensor:
        (normal, gumbel), head = noise.actions, self.actor.head
        return head.relaxed(head.perturbed(commit, normal), masks, self.settings.gumbel_temperature, gumbel)

    def _actor_noise(self, samples: int) -> LossNoise:
        layout, rng = self.actor.spec.layout, self.rng
        normal = rng.standard_normal((samples, *layout.in_use.shape), np.float32)
        gumbel = rng.gumbel(size=(samples, *layout.exists.shape)).astype(np.float32)
        noise = self.actor.network.exchange.draw_noise(samples, rng)
        return LossNoise(noise, (normal, gumbel), other_thresholds(noise, rng))

    _target_noise = _actor_noise

    def _update_policy(self, pieces: list[ActorBatch]) -> dict[str, float | Tensor]:
        loss, gradient, entropy = self._over_pieces(
            lambda own: self._temperature_pass(own, self.actor.draw_noise(len(own.actions), self.rng)),
            pieces,
            self.actor.learning,
        )
        self.temperature_optimiser.step(loss, gradient, TEMPERATURE_LR)
        temperature = live_mean(self.temperature().detach().exp(), self.actor.learning)
        return {"entropy": entropy, "temperature": temperature, **super()._update_policy(pieces)}

    def _temperature_gradient(self, batch: ActorBatch, noise: Noise) -> tuple[Tensor, ...]:
        network, features = self.actor.network, batch.features
        with torch.no_grad():
            commit = network(features, self.burned_in(network, batch.burn_in), noise)[0].commit
            entropies = network.head.entropy(commit, features.masks)
        loss = self.temperature_loss(entropies, features)
        return (
            loss.detach(),
            self.temperature_optimiser.gradient(loss),
            live_mean(entropies, features.acts & self.actor.learning),
        )


class MASAC(SAC):
    name, centralised = "masac", True
