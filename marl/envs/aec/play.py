"""An AECEnv as a ParallelEnv: a move at a time, or a cycle at a time."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from pettingzoo import AECEnv, ParallelEnv
from pettingzoo.utils.conversions import parallel_to_aec_wrapper

from marl.envs.actions import mask_in, mask_method
from marl.envs.aec.ledger import Ledger
from marl.envs.copying import are_equal, snapshot
from marl.errors import UsageError, say

MARKED = 'The environment has metadata["is_parallelizable"]'


class Outcome(NamedTuple):
    observations: dict
    rewards: dict
    terminations: dict
    truncations: dict
    infos: dict


class View(NamedTuple):
    """Everything that an agent chooses its action from."""

    observation: Any
    mask: Any


def has_finished(env: AECEnv, agent: Any) -> bool:
    return env.terminations[agent] or env.truncations[agent]


def has_own_last(env: AECEnv) -> bool:
    """Whether the environment overrides `last()`, so that `_cumulative_rewards` need not hold what it returns."""
    return type(env).last not in (AECEnv.last, parallel_to_aec_wrapper.last)


def accumulated(env: AECEnv) -> Mapping:
    return getattr(env, "_cumulative_rewards", {})


class _Play(ParallelEnv):
    def __init__(self, env: AECEnv) -> None:
        self.aec_env = env
        self.agents: list[Any] = []
        self._ledger = Ledger()
        self._has_own_last = has_own_last(env)

    def __getattr__(self, name: str) -> Any:
        if name == "aec_env":  # it is being copied or unpickled
            raise AttributeError(name)
        return getattr(self.aec_env, name)

    @property
    def unwrapped(self) -> Any:
        return self.aec_env.unwrapped

    def observation_space(self, agent: Any) -> Any:
        return self.aec_env.observation_space(agent)

    def action_space(self, agent: Any) -> Any:
        return self.aec_env.action_space(agent)

    def state(self) -> Any:
        return self.aec_env.state()

    def render(self) -> Any:
        return self.aec_env.render()

    def close(self) -> None:
        self.aec_env.close()

    def reset(self, seed: int | None = None, options: dict | None = None) -> tuple[dict, dict]:
        self.aec_env.reset(seed=seed, **({} if options is None else {"options": options}))
        self._ledger = Ledger()
        outcome = Outcome({}, {}, {}, {}, {})
        self._pass_on(outcome)
        self._look(outcome)
        return outcome.observations, outcome.infos

    def _move(self, mover: Any, action: Any, outcome: Outcome) -> None:
        self._ledger.moves(mover)
        self.aec_env.step(action)
        self._ledger.book(getattr(self.aec_env, "rewards", {}))
        self._pass_on(outcome)

    def _pass_on(self, outcome: Outcome) -> None:
        """Go on to the next agent that can move. Finished agents on the way take the empty step that removes them."""
        env = self.aec_env
        while env.agents:
            agent = env.agent_selection
            self._ledger.settle(agent, env.last()[1] if self._has_own_last else accumulated(env).get(agent, 0.0))
            if not has_finished(env, agent):
                return
            self._read_flags(outcome)
            self._observe([agent], outcome)
            env.step(None)
            self._ledger.leaves(agent)

    def _settle_early(self, agents: Iterable[Any]) -> None:
        """Settle these agents' rewards now, without waiting until they are selected."""
        if not self._has_own_last:
            owed = accumulated(self.aec_env)
            for agent in agents:
                if agent in owed:
                    self._ledger.settle_early(agent, owed[agent])

    def _look(self, outcome: Outcome) -> None:
        env = self.aec_env
        self._read_flags(outcome)
        self.agents = list(env.agents)
        mover = env.agent_selection if self.agents else None
        # The mover comes last, since the game or a wrapper may check its move against the array that it was shown.
        self._observe(sorted(self.agents, key=lambda agent: agent == mover), outcome)
        for key, info in env.infos.items():
            if key not in outcome.infos:
                outcome.infos[key] = snapshot(info)

    def _read_flags(self, outcome: Outcome) -> None:
        outcome.terminations.update(self.aec_env.terminations)
        outcome.truncations.update(self.aec_env.truncations)

    def _observe(self, agents: Iterable[Any], outcome: Outcome) -> None:
        env = self.aec_env
        for agent in agents:
            outcome.observations[agent] = snapshot(env.observe(agent))
            outcome.infos[agent] = snapshot(env.infos.get(agent, {}))

    def _paid(self, outcome: Outcome) -> Outcome:
        outcome.rewards.update(dict.fromkeys(outcome.observations, 0.0))
        outcome.rewards.update(self._ledger.take())
        return outcome


class Turns(_Play):
    """One step is one move. `agents` holds only the mover. All the others are in `waiting`, and are observed too."""

    lists_waiting = True

    def __init__(self, env: AECEnv) -> None:
        super().__init__(env)
        self.waiting: list[Any] = []

    def step(self, actions: Mapping) -> Outcome:
        env = self.aec_env
        outcome = Outcome({}, {}, {}, {}, {})
        self._move(env.agent_selection, actions[env.agent_selection], outcome)
        self._look(outcome)
        if self._ledger.fills_rewards:  # one that has finished has no later step on which to be paid
            self._settle_early(
                agent for agent in self.waiting if outcome.terminations.get(agent) or outcome.truncations.get(agent)
            )
        else:  # nothing else says when they were paid
            self._settle_early(accumulated(env))
        return self._paid(outcome)

    def _look(self, outcome: Outcome) -> None:
        super()._look(outcome)
        everyone = self.agents
        self.agents = [self.aec_env.agent_selection] if everyone else []
        self.waiting = [agent for agent in everyone if agent not in self.agents]


class Cycles(_Play):
    """Every agent chooses at once, and then each moves once. Unless it is `trusted`, the game is watched for turns."""

    def __init__(self, env: AECEnv, trusted: bool) -> None:
        super().__init__(env)
        self._trusted = trusted
        self._masks_of = None if trusted else mask_method(env)
        self._shown: dict[Any, View] = {}

    def step(self, actions: Mapping) -> Outcome:
        env = self.aec_env
        outcome = Outcome({}, {}, {}, {}, {})
        to_move = dict.fromkeys(self.agents)
        while to_move and env.agents:
            mover = env.agent_selection
            if mover not in to_move:
                self._require_all_finished(to_move, mover)
                break
            del to_move[mover]
            if not self._trusted:
                self._require_unchanged(mover)
            self._move(mover, actions[mover], outcome)
        self._look(outcome)
        self._settle_early(accumulated(env))
        return self._paid(outcome)

    def view_of(self, agent: Any) -> View:
        observation = snapshot(self.aec_env.observe(agent))
        return self._view(agent, observation, self.aec_env.infos.get(agent))

    def _view(self, agent: Any, observation: Any, info: Any) -> View:
        mask = mask_in(observation)
        if mask is None:
            mask = mask_in(info)
        if mask is None and self._masks_of is not None:
            mask = self._masks_of([agent]).get(agent)
        return View(observation, snapshot(mask))

    def _look(self, outcome: Outcome) -> None:
        super()._look(outcome)
        if not self._trusted:
            for agent in self.agents:
                self._shown[agent] = self._view(agent, outcome.observations[agent], outcome.infos[agent])

    def _require_all_finished(self, to_move: Iterable[Any], mover: Any) -> None:
        env = self.aec_env
        for agent in to_move:
            if agent in env.agents and not has_finished(env, agent):
                raise _wrongly_marked(f"{mover} is to move again before {agent} has moved")

    def _require_unchanged(self, mover: Any) -> None:
        shown = self._shown[mover]
        now = self.view_of(mover)
        if shown.mask is not None and not are_equal(shown.mask, now.mask):
            raise _wrongly_marked(f"the action mask of {mover} has changed within a cycle")
        if not are_equal(shown.observation, now.observation):
            _say_stale()


def _wrongly_marked(evidence: str) -> UsageError:
    return UsageError(f"{MARKED}, but {evidence}. Remove that key, and it is played by turns.")


@functools.cache  # so that it is said once
def _say_stale() -> None:
    say(
        f"{MARKED}, so agents act on what they saw as the cycle began, but that has changed by their move. "
        "Unless the change is only noise, remove that key, and it is played by turns."
    )
