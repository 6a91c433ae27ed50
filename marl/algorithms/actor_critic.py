"""What DDPG and SAC share: critics that learn Q from replay, and a policy that is judged by them.

Burn-in     Kapturowski et al. (2019), Recurrent experience replay in distributed reinforcement learning, ICLR
Hysteresis  Matignon et al. (2007), Hysteretic Q-learning, IROS
"""

import copy
import functools
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from marl.algorithms import persuasion
from marl.algorithms.losses import live_mean, squared_error
from marl.algorithms.off_policy import OffPolicy
from marl.algorithms.optimiser import WeightVector
from marl.algorithms.returns import n_step_targets
from marl.algorithms.updater import Losses
from marl.batches import Array, Batch
from marl.config.options import NONE, POSITIVE, SWITCH, UP_TO_ONE, count, one_of, option
from marl.config.settings import Config
from marl.nn import Actor, ActorInput, ActorOutput, Critic, Noise
from marl.nn.critics import any_truncated_early, bootstrap_values
from marl.policy.encoders import Features
from marl.policy.memory import State
from marl.rollout.rollout import BurnIn, Transitions


@dataclass
class LossNoise(Batch):
    """The random numbers of one loss."""

    exchange: Noise
    actions: Any  # on the actions, in whatever form the algorithm draws it
    other_choices: dict[str, Array] | None = None  # for the policy's loss: a second draw of the named choices
    truncated_early: bool = True  # for the target: some agent may meet a time limit while others go on


@dataclass
class ActorBatch(Batch):
    """What the policy's loss reads of a batch."""

    features: Features
    actions: Array  # [sample, agent, action], from replay
    burn_in: BurnIn | None

    @property
    def alive(self) -> Array:
        return self.features.alive


class SoftDecision(NamedTuple):
    output: ActorOutput
    actions: Tensor  # [sample, agent, action], through which a critic's slope can flow
    added: Tensor | None  # [sample, agent]: any rewards that its choices bring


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

    recurrent = learns_to_send = learns_choices = persuades = True
    settings: Settings

    def __init__(self, actor: Actor, config: Config) -> None:
        super().__init__(actor, config)
        self.critics: Any = nn.ModuleList(
            Critic(actor, config, self.centralised, judges_actions=True) for _ in range(1 + self.settings.twin_critics)
        )
        self.target_critics: Any = copy.deepcopy(self.critics)
        self.policy_optimiser = self.optimiser_for("policy", actor.network)
        self.critic_optimiser = self.optimiser_for("critic", self.critics)
        self.policy_updater = self.updater_for(self._policy_losses, self.policy_optimiser)
        self.critic_updater = self.updater_for(self._critic_losses, self.critic_optimiser)
        self.counts |= {"critic_updates": 0, "policy_updates": 0, "target_updates": 0}
        self._target_critic_weights = WeightVector(self.target_critics)

    @abstractmethod
    def target_q(self, batch: Transitions, features: Features, noise: LossNoise, truncated_early: bool) -> Tensor:
        """[sample, agent]"""

    @abstractmethod
    def policy_loss(self, batch: ActorBatch, noise: LossNoise) -> Tensor: ...

    @abstractmethod
    def soft_actions(self, commit: Tensor, masks: Tensor, noise: LossNoise) -> Tensor:
        """Actions that a critic's slope can flow through."""

    def critic_loss(self, batch: Transitions, features: Features, target_q: Tensor) -> tuple[Tensor, Tensor]:
        """mean of (Q - target)^2, summed over the critics; and the first critic's mean Q."""
        values = [critic(features, self.burned_in(critic, batch.burn_in), batch.actions) for critic in self.critics]
        losses = [squared_error(q, target_q, features.alive, self.settings.hysteresis) for q in values]
        return sum(losses[1:], losses[0]), live_mean(self.in_reward_units(values[0].detach()), features.alive)

    def soft_decision(self, batch: ActorBatch, noise: LossNoise, persuading: bool = False) -> SoftDecision:
        """What the policy would do now in the states of a batch."""
        network = self.actor.network
        features = batch.features
        output, _ = network(features, self.burned_in(network, batch.burn_in), noise.exchange, persuading)
        actions = self.soft_actions(output.commit, features.masks, noise)
        actions, rewards = network.carry_out(output.choices, actions, features.masks, features.acts)
        return SoftDecision(output, actions * features.acts[..., None], self._added(rewards))

    def q_of(self, decision: SoftDecision, batch: ActorBatch, critics: Sequence[Critic]) -> Tensor:
        """[sample, agent]: the lowest of those critics' values. As --objective has it, others act as in replay."""
        for_team = self.settings.objective == "team"
        values = [
            critic.of_new_actions(
                batch.features, self.burned_in(critic, batch.burn_in), decision.actions, batch.actions, for_team
            )
            for critic in critics
        ]
        return _plus(functools.reduce(torch.minimum, values), decision.added)

    def with_further_losses(
        self,
        loss: Tensor,
        decision: SoftDecision,
        q: Tensor,
        batch: ActorBatch,
        noise: LossNoise,
        critics: Sequence[Critic],
    ) -> Tensor:
        """Adds the loss of any anchor, and of any named choices, whose baseline is a second draw of them."""
        if self.anchor is not None:
            state = self.burned_in(self.anchor.network, batch.burn_in)
            counted = batch.features.acts & self.actor.learning
            loss = loss + self.anchor.loss(decision.output.commit, batch.features, state, noise.exchange, counted)
        if not decision.output.choices or noise.other_choices is None:
            return loss
        with torch.no_grad():
            redrawn = replace(noise, exchange=replace(noise.exchange, choices=noise.other_choices))
            gains = q - self.q_of(self.soft_decision(batch, redrawn), batch, critics)
        return loss + self._choice_loss(decision.output.choices, gains, batch.alive, batch.burn_in)

    def next_q(
        self,
        batch: Transitions,
        features: Features,
        network: Any,
        act: Callable[[Tensor, Features], tuple[Tensor, Tensor | None]],
        noise: Noise,
        truncated_early: bool,
    ) -> Tensor:
        """[sample, agent]: the lower of the target critics' values of what `network` does in the next state.

        `act` makes actions of its commit, and gives anything to add to their value.
        """
        state = self.next_state(network, features, batch.burn_in)
        critic_states = [self.next_state(critic, features, batch.burn_in) for critic in self.target_critics]
        value = functools.partial(self._target_value, network, act, noise, state, critic_states)
        return bootstrap_values(value, batch.next_inputs, batch.truncated, truncated_early)

    def discounted(self, batch: Transitions, next_q: Tensor) -> Tensor:
        """[sample, agent]: the rewards of up to --n-step steps, and then `next_q` unless the agent has terminated."""
        rewards = self.shaped_rewards(batch)
        if not (sharing := self.config.reward_sharing):
            return n_step_targets(rewards, batch.counted, next_q, batch.bootstraps, self.config.discount)
        # An agent that has left still has its share of what its team goes on to earn.
        rewards = rewards.where(batch.counted, sharing * self._team_mean(rewards, batch.acted))
        team_q = self._team_mean(next_q, batch.next_inputs.alive | batch.truncated)
        next_q = next_q.where(batch.bootstraps, sharing * team_q)
        reached = batch.acted.any(2, keepdim=True).expand_as(rewards)
        return n_step_targets(rewards, reached, next_q, batch.alive, self.config.discount)

    def _is_due(self, delay: int) -> bool:
        """Whether this is one of every `delay` critic updates."""
        return self.counts["critic_updates"] % delay == 0

    def _may_be_truncated_early(self, batch: Transitions) -> bool:
        """To find that out on a GPU would mean waiting for it."""
        return self.actor.device.type != "cpu" or any_truncated_early(batch.next_inputs, batch.truncated)

    def _target_value(
        self,
        network: Any,
        act: Callable[[Tensor, Features], tuple[Tensor, Tensor | None]],
        noise: Noise,
        state: State,
        critic_states: list[State],
        inputs: ActorInput,
    ) -> Tensor:
        after = self.actor.preprocessor(inputs)
        output, _ = network(after, state, noise)
        actions, bonus = act(output.commit, after)
        actions, rewards = network.carry_out(output.choices, actions, after.masks, after.acts)
        bonus = _plus(bonus, self._added(rewards))
        actions = actions * after.acts[..., None]
        values = [critic(after, own, actions) for critic, own in zip(self.target_critics, critic_states, strict=True)]
        return _plus(self.bounded(functools.reduce(torch.minimum, values), bonus), bonus)

    def _critic_losses(self, batch: Transitions, noise: LossNoise) -> Losses:
        features = self.actor.preprocessor(batch.inputs)
        loss, mean_q = self.critic_loss(batch, features, self.target_q(batch, features, noise, noise.truncated_early))
        return Losses({"critic": loss}, {"critic_loss": loss, "value": mean_q}, batch.alive)

    def _policy_losses(self, transitions: Transitions, noise: LossNoise) -> Losses:
        batch = ActorBatch(self.actor.preprocessor(transitions.inputs), transitions.actions, transitions.burn_in)
        loss = self.policy_loss(batch, noise)
        counted = batch.alive & self.actor.learning
        return Losses({"policy": loss}, {"policy_loss": loss}, counted, persuasion.by_critic(self, batch, noise))


def _plus(first: Any, second: Any) -> Any:
    """The sum of two tensors, either of which may be None."""
    return second if first is None else first if second is None else first + second
