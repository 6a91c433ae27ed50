"""QMIX: an agent's commit is its action values, and a monotonic mix of a team's is trained to be the team's value.

QMIX      Rashid et al. (2018), QMIX: monotonic value function factorisation, arXiv:1803.11485
Double Q  van Hasselt et al. (2016), Deep reinforcement learning with double Q-learning, arXiv:1509.06461
"""

import copy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from marl.algorithms.losses import live_mean, squared_error
from marl.algorithms.off_policy import OffPolicy, ReplayMinibatch
from marl.algorithms.optimiser import WeightVector
from marl.algorithms.returns import n_step_targets
from marl.algorithms.updater import Losses, Metrics
from marl.config.options import FRACTION, UP_TO_ONE, option
from marl.config.settings import Config
from marl.errors import UsageError
from marl.nn import Actor, ActorOutput, Noise
from marl.policy.encoders import Encoder, Features
from marl.policy.groups import GroupLinear
from marl.policy.memory import State
from marl.policy.negotiation.sending import with_every_offer_sent
from marl.rollout.exploration import Exploration, PureExploration
from marl.rollout.rollout import Transitions

MIXING_UNITS = 32
ANNEALING = 0.3  # the share of the budget over which exploration falls from always to --epsilon


class Mixer(nn.Module):
    """Q = |v| . elu(sum over the team of |w_i| q_i + b) + V. Each agent gets its team's, as [row, agent].

    w_i is from agent i's embedding and its team's mean, and the rest from that mean. So the cost is linear in agents.
    """

    members: Tensor  # [team, agent]

    def __init__(self, actor: Actor, hidden: int) -> None:
        super().__init__()
        groups = actor.groups
        spec = actor.spec
        self.encoder = Encoder(spec, actor.config, groups, actor.preprocessor.size)
        self.embed = GroupLinear(groups, self.encoder.size + spec.state_size, hidden)
        self.situation = GroupLinear(groups, hidden, hidden)
        self.weights = GroupLinear(groups, 2 * hidden, MIXING_UNITS, gain=0.3)
        self.rest = GroupLinear(groups, hidden, 2 * MIXING_UNITS + 1, gain=0.3)
        self.register_buffer("members", torch.eye(len(groups.teams))[:, groups.team_of], persistent=False)

    def initial_state(self, sequences: int) -> State:
        return self.encoder.initial_state(sequences)

    def states_after(self, features: Features, state: State) -> State:
        return self.encoder(features, state)[1]

    def forward(self, features: Features, state: State, values: Tensor) -> Tensor:
        embeddings, _ = self.encoder(features, state)
        present = self.members * features.alive[:, None].float()
        seen = features.global_state.asinh()[:, None].expand(-1, embeddings.shape[1], -1)
        own = self.embed(torch.cat([embeddings, seen], -1)).relu()
        shares = present / present.sum(2, keepdim=True).clamp(min=1)
        team = self.situation(self.members.T @ (shares @ own)).relu()
        weighted = self.weights(torch.cat([own, team], -1)).abs() * values[..., None]
        bias, final, value = self.rest(team).split([MIXING_UNITS, MIXING_UNITS, 1], -1)
        return (final.abs() * functional.elu(self.members.T @ (shares @ weighted) + bias)).sum(-1) + value[..., 0]


class QMIX(OffPolicy):
    # fmt: off
    @dataclass(frozen=True)
    class Settings(OffPolicy.Settings):
        target_rate: float = option(0.02, UP_TO_ONE, "how far an update of the target networks moves them")
        epsilon: float = option(0.1, FRACTION, "chance that an exploring discrete choice is uniform")
    # fmt: on

    name = "qmix"
    centralised = recurrent = learns_to_send = learns_choices = capturable = True
    stochastic = False
    settings: Settings

    def __init__(self, actor: Actor, config: Config) -> None:
        if actor.spec.layout.continuous:
            raise UsageError("QMIX needs discrete actions. For continuous ones, use --algo maddpg, masac or mappo.")
        super().__init__(actor, config)
        self.mixer = Mixer(actor, config.critic_hidden).to(actor.device)
        self.target_actor = copy.deepcopy(actor.network)
        self.target_mixer = copy.deepcopy(self.mixer)
        self.policy_optimiser = self.optimiser_for("policy", actor.network)
        self.critic_optimiser = self.optimiser_for("critic", self.mixer)
        self.updater = self.updater_for(self._losses, self.policy_optimiser, self.critic_optimiser)
        self._target_actor_weights = WeightVector(self.target_actor)
        self._target_mixer_weights = WeightVector(self.target_mixer)

    @classmethod
    def exploration(cls, actor: Actor, settings: Any, rng: np.random.Generator, places: np.ndarray) -> Exploration:
        return EpsilonGreedy(actor, rng, settings.epsilon)

    def update(self, batch: Transitions) -> Metrics:
        network = self.actor.network
        samples = len(batch.actions)
        noise = network.draw_noise(samples, self.rng)
        next_noise = network.draw_noise(samples, self.rng, deterministic=True)
        metrics = self.updater.step(
            ReplayMinibatch(batch, (noise, next_noise, network.draw_choices(samples, self.rng))),
            policy=self.learning_rate(self.config.policy_lr),
            critic=self.learning_rate(self.config.critic_lr),
        )
        self._target_actor_weights.soft_update(self.policy_optimiser.weights, self.settings.target_rate)
        self._target_mixer_weights.soft_update(self.critic_optimiser.weights, self.settings.target_rate)
        return metrics

    @torch.no_grad()
    def target_q(self, batch: Transitions, features: Features, noise: Noise) -> Tensor:
        """The team's mean rewards, and then the targets' value of the allowed choices that the actor prefers."""
        after = self.actor.preprocessor(batch.next_inputs.as_if_staying(batch.truncated))
        preferred, judged = (
            network(after, self.next_state(network, features, batch.burn_in), noise)[0]
            for network in (self.actor.network, self.target_actor)
        )
        state = self.next_state(self.target_mixer, features, batch.burn_in)
        next_q = self.bounded(self._value_of(preferred, after, judged.commit, self.target_mixer, state))
        next_q = self._team_mean(next_q, after.alive)  # which is 0 once all of a team have been terminated
        rewards = self._team_mean(self.shaped_rewards(batch), batch.acted)
        reached = batch.acted.any(2, keepdim=True).expand_as(rewards)
        return n_step_targets(rewards, reached, next_q, features.alive, self.config.discount)

    def _losses(self, batch: Transitions, noises: tuple[Noise, Noise, dict[str, Tensor]]) -> Losses:
        """mean of (mixed Q - target)^2, for the agents' networks and the mixer alike."""
        noise, next_noise, other_choices = noises
        network = self.actor.network
        features = self.actor.preprocessor(batch.inputs)
        state = self.burned_in(network, batch.burn_in)
        mixer_state = self.burned_in(self.mixer, batch.burn_in)
        output, _ = network(features, state, noise)
        q = self.mixer(features, mixer_state, (output.commit * batch.actions).sum(-1))
        loss = error = squared_error(q, self.target_q(batch, features, next_noise), features.alive)
        if output.choices:
            with torch.no_grad():  # both draws of the choices are judged by the values of agents that hear everything
                values = network(features, state, with_every_offer_sent(noise))[0].commit
                other, _ = network(features, state, replace(noise, choices=other_choices))
                first, second = (
                    self._value_of(each, features, values, self.mixer, mixer_state) for each in (output, other)
                )
            loss = loss + self._choice_loss(output.choices, first - second, features.alive, batch.burn_in)
        metrics = {"critic_loss": error, "value": live_mean(self.in_reward_units(q.detach()), features.alive)}
        return Losses({"policy": loss, "critic": error}, metrics, features.alive)

    def _value_of(self, output: ActorOutput, features: Features, values: Tensor, mixer: Mixer, state: State) -> Tensor:
        """[sample, agent]: the team's value of acting greedily on `output`, by those action values."""
        actions = self.actor.head.greedy(output.commit, features.masks)
        actions, rewards = self.actor.network.carry_out(output.choices, actions, features.masks, features.acts)
        q = mixer(features, state, (values * (actions * features.acts[..., None])).sum(-1))
        added = self._added(rewards)
        return q if added is None else q + self._team_mean(added, features.alive)


class EpsilonGreedy(PureExploration):
    def __init__(self, actor: Actor, rng: np.random.Generator, epsilon: float) -> None:
        super().__init__(actor, rng)
        self._epsilon = epsilon

    def draw(self, copies: int) -> tuple[np.ndarray, np.ndarray]:
        """Who explores, and the random values that they then go by."""
        rows = (copies, len(self.actor.spec.agents))
        epsilon = np.interp(self.progress, [0, ANNEALING], [1, self._epsilon])
        explores = self.rng.random((*rows, 1)) < epsilon
        return explores, self.rng.random((*rows, self.head.layout.width)).astype(np.float32)

    def act_on(self, commits: Tensor, masks: Tensor, draws: tuple[Tensor, Tensor]) -> Tensor:
        explores, values = draws
        return self.head.greedy(values.where(explores, commits), masks)
