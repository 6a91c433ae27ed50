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

from marl.algorithms.base import Metrics, OffPolicy, to_keep
from marl.algorithms.losses import live_mean, squared_error
from marl.algorithms.optimiser import WeightVector
from marl.algorithms.returns import n_step_targets
from marl.algorithms.sending import other_thresholds
from marl.config.options import FRACTION, UP_TO_ONE, option
from marl.config.settings import Config
from marl.errors import UsageError
from marl.nn import Actor, Noise
from marl.policy.distributions import like
from marl.policy.encoders import Encoder, Features
from marl.policy.groups import GroupLinear
from marl.policy.memory import State
from marl.policy.negotiation.exchange import CERTAIN
from marl.rollout.exploration import Exploration
from marl.rollout.transitions import Transitions

MIXING_UNITS = 32
ANNEALING = 0.3  # the share of the budget over which exploration falls from always to --epsilon


class Mixer(nn.Module):
    """Q = |v| . elu(sum over the team of |w_i| q_i + b) + V. Each agent gets its team's, as [row, agent].

    w_i is from agent i's codes and its team's mean, and the rest from that mean, so the cost is linear in the agents.
    """

    members: Tensor  # [team, agent]

    def __init__(self, actor: Actor, hidden: int) -> None:
        super().__init__()
        groups, spec = actor.groups, actor.spec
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
        codes, present = self.encoder(features, state)[0], self.members * features.alive[:, None].float()
        seen = features.global_state.asinh()[:, None].expand(-1, codes.shape[1], -1)
        own, shares = (
            self.embed(torch.cat([codes, seen], -1)).relu(),
            present / present.sum(2, keepdim=True).clamp(min=1),
        )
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

    name, centralised, recurrent, learns_to_send, stochastic = "qmix", True, True, True, False
    settings: Settings

    def __init__(self, actor: Actor, config: Config) -> None:
        if actor.spec.layout.continuous:
            raise UsageError("QMIX needs discrete actions. For continuous ones, use --algo maddpg, masac or mappo.")
        super().__init__(actor, config)
        self.mixer = Mixer(actor, config.critic_hidden).to(actor.device)
        self.target_actor, self.target_mixer = copy.deepcopy(actor.network), copy.deepcopy(self.mixer)
        self.policy_optimiser = self.optimiser_for("policy", actor.network)
        self.critic_optimiser = self.optimiser_for("critic", self.mixer)
        self._targets = WeightVector(self.target_actor), WeightVector(self.target_mixer)
        self._pass = self.captured(self._gradients)

    @classmethod
    def exploration(cls, actor: Actor, settings: Any, rng: np.random.Generator, places: np.ndarray) -> Exploration:
        return EpsilonGreedy(actor, rng, settings.epsilon)

    def update(self, batch: Transitions) -> Metrics:
        loss, mean_q, *gradients = self._over_pieces(self._drawn_pass, batch.pieces(self._piece))
        optimisers, rates = (
            (self.policy_optimiser, self.critic_optimiser),
            (self.config.policy_lr, self.config.critic_lr),
        )
        for optimiser, gradient, rate, target in zip(optimisers, gradients, rates, self._targets, strict=True):
            optimiser.step(loss, gradient, self.learning_rate(rate))
            target.get().lerp_(optimiser.weights.get(), self.settings.target_rate)
        return to_keep({"critic_loss": loss, "value": mean_q})

    def _drawn_pass(self, batch: Transitions) -> tuple[Tensor, ...]:
        exchange, rows = self.actor.network.exchange, len(batch.actions)
        noise, later = exchange.draw_noise(rows, self.rng), exchange.draw_noise(rows, self.rng, deterministic=True)
        return self._pass(batch, noise, later, other_thresholds(noise, self.rng))

    @torch.no_grad()
    def target_q(self, batch: Transitions, features: Features, noise: Noise) -> Tensor:
        """The team's mean rewards, and then the targets' value of the allowed choices that the actor prefers."""
        after = self.actor.preprocessor(batch.next_inputs.as_if_staying(batch.truncated))
        preferred, judged = (
            network(after, self.next_state(network, features, batch.burn_in), noise)[0].commit
            for network in (self.actor.network, self.target_actor)
        )
        state = self.next_state(self.target_mixer, features, batch.burn_in)
        next_q = self.bounded(self.target_mixer(after, state, (judged * self._greedy(preferred, after)).sum(-1)))
        rewards, reached = self._team_mean(self.shaped_rewards(batch), batch.acted), batch.acted.any(2, keepdim=True)
        next_q = self._team_mean(next_q, after.alive)  # which is 0 once all of a team have been terminated
        return n_step_targets(rewards, reached.expand_as(rewards), next_q, features.alive, self.config.discount)

    def _greedy(self, commit: Tensor, features: Features) -> Tensor:
        return self.actor.head.greedy(commit, features.masks) * features.acts[..., None]

    def _gradients(self, batch: Transitions, noise: Noise, later: Noise, others: Tensor | None) -> tuple[Tensor, ...]:
        network, features = self.actor.network, self.actor.preprocessor(batch.inputs)
        state, mixer_state = self.burned_in(network, batch.burn_in), self.burned_in(self.mixer, batch.burn_in)
        output = network(features, state, noise)[0]
        q = self.mixer(features, mixer_state, (output.commit * batch.actions).sum(-1))
        loss = error = squared_error(q, self.target_q(batch, features, later), features.alive)
        if others is not None:
            with torch.no_grad():  # two draws of who sends are judged by the values that all of their offers give
                informed, other = (
                    network(features, state, replace(noise, thresholds=each))[0].commit
                    for each in (torch.full_like(others, -CERTAIN), others)
                )
                first, second = (
                    self.mixer(features, mixer_state, (informed * self._greedy(each, features)).sum(-1))
                    for each in (output.commit, other)
                )
            gains = self._team_mean.total(first - second, features.alive)
            loss = loss + self._sending_loss(output.send_logits, noise, gains, features.alive, batch.burn_in)
        gradients = self.policy_optimiser.gradient(loss, retain_graph=True), self.critic_optimiser.gradient(error)
        return error.detach(), live_mean(self.in_reward_units(q.detach()), features.alive), *gradients


class EpsilonGreedy(Exploration):
    def __init__(self, actor: Actor, rng: np.random.Generator, epsilon: float) -> None:
        super().__init__(actor, rng)
        self._epsilon = epsilon

    def act(self, commits: Tensor, masks: Tensor) -> Tensor:
        epsilon = np.interp(self.progress, [0, ANNEALING], [1, self._epsilon])
        explores = like(commits, self.rng.random((*commits.shape[:2], 1)) < epsilon) > 0
        return self.head.greedy(like(commits, self.rng.random(commits.shape)).where(explores, commits), masks)
