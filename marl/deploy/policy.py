"""A trained team, acting on PettingZoo's dicts."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch

from marl.config.commands import LoadOptions
from marl.config.layers import build_options
from marl.config.settings import Code
from marl.envs.actions import to_native
from marl.envs.claims import not_observed
from marl.envs.outcomes import is_newcomer
from marl.envs.spec import EnvSpec, Observation
from marl.errors import UsageError
from marl.nn import Actor
from marl.policy.groups import TeamMean
from marl.policy.step import Carry, Percept, Record
from marl.rollout.exploration import Player, Playing, require_finite
from marl.runs.actors import actor_loader, fits_any_options
from marl.viz.trace import trace

Resize: TypeAlias = Callable[[int], Actor]  # the same policy, for so many options


class Policy:
    """What `marl.load_policy` returns. Call `reset` before each episode and `act` on every step."""

    _carry: Carry

    def __init__(self, actor: Actor, seed: int = 0, resize: Resize | None = None) -> None:
        self.agents = list(actor.spec.agents)
        self.deterministic = actor.deterministic
        self._team = set(self.agents)
        self._team_mean = TeamMean(actor.groups)
        self._seed = seed
        self._rngs = {greedy: np.random.default_rng(seed) for greedy in (True, False)}
        self._actor = actor
        self._players = self._players_of(actor)
        self._resize = resize
        self._by_options = {actor.spec.layout.width: self._players}
        self.reset()

    def _players_of(self, actor: Actor) -> dict[bool, Player]:
        """For greedy play, and for sampling."""
        return {
            greedy: Player(Playing(actor, rng, not greedy, seed=self._seed), is_told_of_everyone=False)
            for greedy, rng in self._rngs.items()
        }

    def _fit(self, observation: Any) -> None:
        """Under claims, to its number of options."""
        if self._resize is not None and (options := other_options(self._actor, observation)):
            if options not in self._by_options:
                self._by_options[options] = self._players_of(self._resize(options))
            self._players = self._by_options[options]
            self._actor = self._players[True].step.actor
            self._carry = self._players[True].step.taking_over(self._carry)

    def reset(self) -> None:
        """Empty the histories and the memory."""
        self._carry = self._players[True].step.start(1)
        self._latest: Record | None = None

    def act(
        self,
        observations: Mapping[Any, Any],
        rewards: Mapping[Any, float] | None = None,
        *,
        infos: Mapping[Any, Mapping] | None = None,
        agents: Iterable[Any] | None = None,
        left: Iterable[Any] = (),
        deterministic: bool | None = None,
    ) -> dict[Any, Any]:
        """An action for each agent in `observations`, or for each of `agents`.

        `rewards` are those that came with these observations. `infos` carries masks and positions. Where
        agents leave mid-episode, pass `agents=env.agents`: PettingZoo still reports one that has just left.
        In a game with turns, those who are observed and are not among `agents` wait, and take part in the exchange,
        unless they are among those that have just `left`.
        It plays greedily or samples as its run was scored, unless `deterministic` says which.
        """
        greedy = self.deterministic if deterministic is None else bool(deterministic)
        spec = self._actor.spec
        unlearned = self._actor.unlearned
        left = {spec.agents[spec.index(agent)] for agent in left}
        told_of = [agent for agent in self._agents_in(observations) if str(agent) not in left]
        acting = told_of if agents is None else list(agents)
        if not acting:
            return {}
        self._fit(observations.get(acting[0]))
        spec = self._actor.spec
        if all(str(agent) in unlearned for agent in acting) and not spec.has_turns:
            raise UsageError(f"An opponent played {acting[0]} in training, so this run has no policy for it.")
        waiting = [agent for agent in told_of if agent not in acting] if spec.has_turns else []
        seen = observed(spec, acting, observations, infos, "act(..., infos=infos), with each in infos[agent]", waiting)
        seen.alive[0, list(map(spec.index, unlearned))] = False
        seen.waiting &= seen.alive
        if infos:
            left.update(str(agent) for agent in acting + waiting if is_newcomer(infos.get(agent)))
        departed = np.array([[agent in left for agent in self.agents]])

        if spec.has_turns:
            self._require_those_who_wait(seen, departed, says_who_acts=agents is not None)

        percept = Percept(seen, self._rewards(seen.acts & ~departed, rewards), departed)
        carry, actions, record = self._players[greedy](self._carry, percept)
        require_finite(record)
        self._carry = carry
        if record.is_new:
            self._latest = record
        flat = spec.layout.to_flat(actions.numpy())[0]
        seats = {agent: spec.index(agent) for agent in acting}
        return {agent: to_native(spec.action_spaces[i], flat[i]) for agent, i in seats.items() if seen.alive[0, i]}

    def trace(self) -> dict[str, dict[str, list]]:
        """How the latest action was negotiated, as JSON data: see docs/negotiation.md."""
        if self._latest is None:
            raise UsageError("There is nothing to trace until act() has been called in this episode.")
        return trace(self._actor, self._latest.inputs, self._latest.state, self._latest.noise)

    def _require_those_who_wait(self, seen: Observation, departed: np.ndarray, says_who_acts: bool) -> None:
        """Claims and deals need every agent that is there. Otherwise one that waits may go unobserved."""
        untold = self._carry.present.numpy() & ~seen.alive & ~departed
        if self._actor.spec.has_claims and untold.any():
            raise not_observed(self.agents[untold.argmax()])
        if self._actor.config.deals and (untold.any() or not (says_who_acts or seen.alive.sum() > 1)):
            raise UsageError(
                "An agent that waits for its turn is a party to deals too. Give act() the observations of all who are "
                "there, with agents=[the one whose turn it is], and with any that have just left as left=."
            )

    def _agents_in(self, observations: Mapping) -> list[Any]:
        if isinstance(observations, Mapping):
            agents = [key for key in observations if str(key) in self._team]  # other keys can come with a reset
            if agents or not observations:
                return agents
        raise UsageError(f"act() takes a dict of observations, keyed by agent: {', '.join(self.agents)}.")

    def _rewards(self, staying: np.ndarray, rewards: Mapping | None) -> np.ndarray:
        """[1, agent]"""
        config = self._actor.config
        acted = self._carry.present.numpy()
        if not (config.history and config.history_rewards):
            return np.zeros(acted.shape, np.float32)
        by_name = {str(agent): reward for agent, reward in rewards.items()} if isinstance(rewards, Mapping) else {}
        known = np.array([[agent in by_name for agent in self.agents]]) & acted
        if (missing := acted & staying & ~known).any():
            raise UsageError(
                f"This policy remembers rewards, and got none for {self.agents[missing.argmax()]}. "
                "Call act(observations, rewards) after the first step, and reset() before a new episode. "
                "A policy trained with --no-history-rewards needs none."
            )
        values = np.where(known, [[float(by_name.get(agent) or 0) for agent in self.agents]], 0)
        if not np.isfinite(values).all():
            raise UsageError(f"The reward of {self.agents[np.isfinite(values).argmin()]} is a NaN or an infinity.")
        paid = values.astype(np.float32)
        if config.reward_sharing and (acted & ~known).any():
            # An agent that has left without a word of its reward must not move its team's mean.
            paid = np.where(known, paid, self._team_mean(torch.from_numpy(paid), torch.from_numpy(known)).numpy())
        return paid


def observed(
    spec: EnvSpec, acting: list[Any], observations: Mapping, infos: Mapping | None, call: str, waiting: list[Any]
) -> Observation:
    """One copy. An agent whose mask allows nothing must have just left, and is not alive."""
    seen = spec.blank(1)
    seen.alive[0, [spec.index(agent) for agent in acting + waiting]] = True
    seen.waiting[0, [spec.index(agent) for agent in waiting]] = True
    if spec.masks_in_infos and infos is None:
        raise UsageError(f'This environment\'s action masks are not in its observations. Call {call}["action_mask"].')
    for agent in spec.read(seen, 0, acting + waiting, observations, infos or {}):
        seen.alive[0, spec.index(agent)] = False
    for what, values in (*(("observation", leaf) for leaf in seen.leaves), ("position", seen.positions)):
        if not np.isfinite(values).all():
            agent = spec.agents[np.argwhere(~np.isfinite(values))[0, 1]]
            raise UsageError(f"The {what} of {agent} holds a NaN or an infinity.")
    spec.require_safe_fallbacks(seen)
    return seen


def other_options(actor: Actor, observation: Any) -> int | None:
    """How many options an observation has, if the actor has another number and its weights fit any."""
    if not (actor.spec.has_claims and isinstance(observation, Mapping)):
        return None
    shapes = [np.shape(observation.get(key, ())) for key in ("claims", "options")]
    count = shapes[0][0] if len(shapes[0]) == 2 and shapes[0][:1] == shapes[1][:1] else None
    return count if count != actor.spec.layout.width and fits_any_options(actor.spec, actor.config) else None


def load_policy(
    run: str | os.PathLike,
    checkpoint: str | None = None,
    *,
    seed: int = 0,
    agents: Sequence[str] | None = None,
    encoder: Code | None = None,
    protocol: Code | None = None,
    proposer: Code | None = None,
    reviser: Code | None = None,
    mechanism: Code | None = None,
    rounds: int | None = None,
    topology: Code | Mapping[str, Sequence[str]] | None = None,
    drop_rate: float | None = None,
    range: float | None = None,
    bits: int | None = None,
    channel_noise: float | None = None,
    delay: int | None = None,
    talk_cost: float | None = None,
) -> Policy:
    """The policy in a run folder: unless a checkpoint is named, its "best", or its "latest" if rivals learned.

    Opening a run never runs code from it, so pass again any `encoder`, `protocol`, `proposer`, `reviser` or
    `mechanism` that it trained with.
    `agents` names another team to act for, and the settings from `rounds` on change how it talks.
    `seed` drives lost offers, noise, and actions that are not deterministic.
    """
    given = {name: value for name, value in locals().items() if name not in ("run", "seed", "agents")}
    load = actor_loader(run, build_options(LoadOptions, given), agents)
    return Policy(load(None), seed, load)
