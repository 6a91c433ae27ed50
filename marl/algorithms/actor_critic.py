"""What DDPG and SAC share: Q learned from replay, and a policy that climbs it.

Burn-in     Kapturowski et al. (2019), Recurrent experience replay in distributed reinforcement learning, ICLR
Hysteresis  Matignon et al. (2007), Hysteretic Q-learning, IROS
"""

import copy
from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from marl.algorithms.base import Metrics, OffPolicy, is_ours, to_keep
from marl.algorithms.losses import live_mean, squared_error
from marl.algorithms.optimiser import WeightVector
from marl.algorithms.returns import n_step_targets
from marl.batches import Array, Batch
from marl.config.options import NONE, POSITIVE, SWITCH, UP_TO_ONE, count, one_of, option
from marl.config.settings import Config
from marl.nn import Actor, ActorInput, ActorOutput, Critic, Noise
from marl.nn.critics import any_truncated_early, bootstrap_values
from marl.policy.encoders import Features
from marl.policy.memory import State
from marl.rollout.transitions import BurnIn, Transitions


@dataclass
class LossNoise(Batch):
    """The random numbers of one loss."""

    exchange: Noise
    actions: Array  # on the actions, in whatever form the algorithm draws it
    other_thresholds: Array = None  # the actor's, under a talk cost: a second draw of the exchange's


@dataclass
class ActorBatch(Batch):
    """What the policy's loss reads of a batch."""

    features: Features
    actions: Array  # [sample, agent, action], from replay
    burn_in: BurnIn | None

    @property
    def alive(self) -> Array:
        return self.features.alive


class ActorCritic(OffPolicy):
    # fmt: off
    @dataclass(frozen=True)
    class Settings(OffPolicy.Settings):
        policy_delay: int = option(2, count(1), "critic updates per policy update")
        target_delay: int | None = option(None, NONE | count(1),
            "critic updates per update of the target networks; none follows the policy's delay")
        target_rate: float = option(0.02, UP_TO_ONE, "how far an update of the target networks moves them")
        twin_critics: bool = option(False, SWITCH, "learn two critics and bootstrap from the lower")
        hysteresis: float = option(1.0, UP_TO_ONE,
            "weight of errors that lower Q; below 1 forgives teammates who are still exploring")
        objective: str = option("own", one_of("own", "team"),
            "own: each Q through its agent's action; team: the mean Q through all the team's actions")
        gumbel_temperature: float = option(1.0, POSITIVE, "softness of the gradient through discrete choices")
    # fmt: on

    recurrent, learns_to_send, persuades = True, True, True
    settings: Settings

    def __init__(self, actor: Actor, config: Config) -> None:
        super().__init__(actor, config)
        self.critics: Any = nn.ModuleList(
            Critic(actor, config, self.centralised, judges_actions=True) for _ in range(1 + self.settings.twin_critics)
        )
        self.target_critics = copy.deepcopy(self.critics)
        self.policy_optimiser = self.optimiser_for("policy", actor.network)
        self.critic_optimiser = self.optimiser_for("critic", self.critics)
        self.counts |= {"critic_updates": 0, "policy_updates": 0, "target_updates": 0}
        self._followers = [(WeightVector(self.target_critics), self.critic_optimiser.weights)]
        self._next_actor = actor.network  # it chooses the actions that targets bootstrap from
        self._judges: Any = self.critics[:1]  # those that the policy climbs
        self._critic_pass = self.captured(self._critic_gradient)
        self._policy_pass = self.captured(self._policy_gradient)

    @abstractmethod
    def _target_noise(self, samples: int) -> LossNoise: ...

    @abstractmethod
    def _actor_noise(self, samples: int) -> LossNoise: ...

    @abstractmethod
    def _next_actions(self, features: Features, state: State, noise: LossNoise) -> tuple[Tensor, Tensor | None]:
        """What a target is bootstrapped from, and anything to add to their value."""

    @abstractmethod
    def _soft_actions(self, commit: Tensor, masks: Tensor, noise: LossNoise) -> Tensor:
        """Actions that a critic's slope can flow through."""

    def _cost_of(self, commit: Tensor, features: Features) -> Tensor:
        """[sample, agent]"""
        return self.config.action_penalty * commit.square().mean(-1)

    def _acted(
        self, features: Features, state: State, noise: LossNoise, persuading: bool = False
    ) -> tuple[Tensor, ActorOutput]:
        output = self.actor.network(features, state, noise.exchange, persuading)[0]
        return self._soft_actions(output.commit, features.masks, noise) * features.acts[..., None], output

    def _update_policy(self, pieces: list[ActorBatch]) -> dict[str, float | Tensor]:
        loss, gradient = self._over_pieces(
            lambda own: self._policy_pass(own, self._actor_noise(len(own.actions))), pieces, self.actor.learning
        )
        return {"policy_loss": self.policy_optimiser.step(loss, gradient, self.learning_rate(self.config.policy_lr))}

    def update(self, batch: Transitions) -> Metrics:
        config, settings, pieces, for_policy = self.config, self.settings, batch.pieces(self._piece), []
        truncated_early = not self._on_cpu or any_truncated_early(batch.next_inputs, batch.truncated)

        def judged(piece: Transitions) -> list[Tensor]:
            *means, features = self._critic_pass(piece, self._target_noise(len(piece.actions)), truncated_early)
            kept = features if piece is pieces[-1] or self.actor.spec.convolved else features.map(torch.clone)
            for_policy.append(ActorBatch(kept, piece.actions, piece.burn_in))
            return means

        loss, gradient, mean_q = self._over_pieces(judged, pieces)
        metrics = {"critic_loss": self.critic_optimiser.step(loss, gradient, self.learning_rate(config.critic_lr))}
        metrics["value"] = mean_q
        self.counts["critic_updates"] += 1

        if self.counts["critic_updates"] % settings.policy_delay == 0:
            metrics |= self._update_policy(for_policy)
            self.counts["policy_updates"] += 1

        if self.counts["critic_updates"] % (settings.target_delay or settings.policy_delay) == 0:
            for target, learned in self._followers:
                target.get().lerp_(learned.get(), settings.target_rate)
            self.counts["target_updates"] += 1
        return to_keep(metrics)

    def critic_loss(self, batch: Transitions, features: Features, target_q: Tensor) -> tuple[Tensor, Tensor]:
        """mean of (Q - target)^2, summed over the critics; and the first critic's mean Q."""
        values = [critic(features, self.burned_in(critic, batch.burn_in), batch.actions) for critic in self.critics]
        losses = [squared_error(q, target_q, features.alive, self.settings.hysteresis) for q in values]
        return sum(losses[1:], losses[0]), live_mean(self.in_reward_units(values[0].detach()), features.alive)

    def policy_loss(self, batch: ActorBatch, noise: LossNoise) -> Tensor:
        """mean of penalty * commit^2 - Q(the policy's actions)"""
        features, team = batch.features, self.settings.objective == "team"
        state, *own_states = (self.burned_in(each, batch.burn_in) for each in (self.actor.network, *self._judges))

        def judged(noise: LossNoise) -> tuple[Tensor, ActorOutput]:
            actions, output = self._acted(features, state, noise)
            pairs = zip(self._judges, own_states, strict=True)
            return _lower(
                [each.of_new_actions(features, own, actions, batch.actions, team) for each, own in pairs]
            ), output

        values, output = judged(noise)
        loss = live_mean(self._cost_of(output.commit, features) - values, features.alive & self.actor.learning)
        if not output.logits:
            return loss
        with torch.no_grad():  # the baseline is the same decision, with another draw of who sends
            baseline = judged(replace(noise, exchange=replace(noise.exchange, thresholds=noise.other_thresholds)))[0]
        gains = self._team_mean.total(values.detach() - baseline, features.alive)
        return loss + self._sending_loss(output.send_logits, noise.exchange, gains, features.alive, batch.burn_in)

    def _persuasion_losses(self, batch: ActorBatch, noise: LossNoise) -> list[Tensor]:
        """For each team: minus its Q, through its rivals' actions. Only its offers move those."""
        network, critic, features = self.actor.network, self.critics[0], batch.features
        state, critic_state = self.burned_in(network, batch.burn_in), self.burned_in(critic, batch.burn_in)
        actions = self._acted(features, state, noise, persuading=True)[0]
        losses = []
        for members in self._members:
            values = critic(features, critic_state, actions.detach().where(members[:, None], actions))
            losses.append(-live_mean(values.where(members & self.actor.learning, 0), features.alive))
        return losses

    @torch.no_grad()
    def target_q(self, batch: Transitions, features: Features, noise: LossNoise, truncated_early: bool) -> Tensor:
        """[sample, agent]: the rewards, and then the lower of the target critics' values of the target actions."""
        networks = [self._next_actor, *self.target_critics]
        state, *critic_states = (self.next_state(network, features, batch.burn_in) for network in networks)

        def value(inputs: ActorInput) -> Tensor:
            after = self.actor.preprocessor(inputs)
            actions, bonus = self._next_actions(after, state, noise)
            actions = actions.mul_(after.acts[..., None])
            values = [critic(after, own, actions) for critic, own in zip(networks[1:], critic_states, strict=True)]
            lower = self.bounded(_lower(values), bonus)
            return lower if bonus is None else lower + bonus

        rewards, discount = self.shaped_rewards(batch), self.config.discount
        next_q = bootstrap_values(value, batch.next_inputs, batch.truncated, truncated_early)
        if not (sharing := self.config.reward_sharing):
            return n_step_targets(rewards, batch.counted, next_q, batch.bootstraps, discount)
        # An agent that has left still has its share of what its team goes on to earn.
        rewards = rewards.where(batch.counted, sharing * self._team_mean(rewards, batch.acted))
        team_q = self._team_mean(next_q, batch.next_inputs.alive | batch.truncated)
        next_q, reached = next_q.where(batch.bootstraps, sharing * team_q), batch.acted.any(2, keepdim=True)
        return n_step_targets(rewards, reached.expand_as(rewards), next_q, features.alive, discount)

    def _placed(self, batch: Transitions) -> Transitions:
        return batch if is_ours(type(self)) else super()._placed(batch)  # a capture reads numpy at less cost

    def _critic_gradient(self, batch: Transitions, noise: LossNoise, truncated_early: bool) -> tuple[Any, ...]:
        features = self.actor.preprocessor(batch.inputs)
        loss, mean_q = self.critic_loss(batch, features, self.target_q(batch, features, noise, truncated_early))
        return loss.detach(), self.critic_optimiser.gradient(loss), mean_q, features

    def _policy_gradient(self, batch: ActorBatch, noise: LossNoise) -> tuple[Tensor, ...]:
        loss = self.policy_loss(batch, noise)
        gradient = self.policy_optimiser.gradient(loss)
        if self.config.hears_rivals:
            gradient = gradient + self.policy_optimiser.gradient_by_team(self._persuasion_losses(batch, noise))
        return loss.detach(), gradient


def _lower(values: list[Tensor]) -> Tensor:
    return torch.minimum(*values) if len(values) == 2 else values[0]
