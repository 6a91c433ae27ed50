"""One copy of a built-in environment as an ordinary PettingZoo environment."""

import itertools
import secrets
from typing import Any

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

from marl.envs.actions import to_flat
from marl.envs.batched import BatchedEnv
from marl.envs.spec import Observation
from marl.errors import UsageError


class SingleCopy(ParallelEnv):
    def __init__(self, name: str, batch: BatchedEnv, render_mode: str | None) -> None:
        if render_mode not in (None, "rgb_array"):
            raise UsageError(f'{name} supports render_mode="rgb_array", not {render_mode!r}.')
        self.batch = batch
        spec = batch.spec
        self.metadata = {
            "name": name,
            "render_modes": ["rgb_array"],
            "render_fps": spec.fps,
            "topology": spec.topology,
            "is_parallelizable": True,
        }
        self.render_mode = render_mode
        self.possible_agents = list(spec.agents)
        self.agents: list[str] = []
        self.waiting: list[str] = []  # they are observed and paid too
        self.lists_waiting = spec.has_turns
        self.state_space = spaces.Box(-np.inf, np.inf, (spec.state_size,), np.float32)
        self._is_nested = isinstance(spec.observation_spaces[0], spaces.Dict)
        self._spaces = (batch.declared if self._is_nested else spec).observation_spaces
        self._seen = spec.blank(1)
        self._seeded = False

    def observation_space(self, agent: str) -> spaces.Space:
        return self._spaces[self.batch.spec.index(agent)]

    def action_space(self, agent: str) -> spaces.Space:
        return self.batch.spec.action_spaces[self.batch.spec.index(agent)]

    def reset(self, seed: int | None = None, options: dict | None = None) -> tuple[dict, dict]:
        if seed is not None or not self._seeded:  # no sooner, or pickled copies would all play the same episodes
            self.batch.seed(secrets.randbits(63) if seed is None else seed)
        self._seeded = True
        self._see(self.batch.begin(self.batch.everyone))
        while not self.agents:
            if self._skip_empty_steps():
                self._see(self.batch.begin(self.batch.everyone))
        there = self.agents + self.waiting
        return self._observations(there), self._infos(there)

    def step(self, actions: dict) -> tuple[dict, dict, dict, dict, dict]:
        spec = self.batch.spec
        acted = self.agents
        flat = self._no_actions()
        if self._seeded and not acted:  # SuperSuit's black_death steps once more
            return {}, {}, {}, {}, {}
        for agent in acted:
            if agent not in actions:
                raise UsageError(f"step() got no action for {agent}.")
            flat[0, spec.index(agent)] = to_flat(self.action_space(agent), actions[agent])
        timestep = self.batch.advance(self.batch.everyone, self.batch.checked(flat))
        there = acted + self.waiting
        self._see(timestep.observation)
        observations = self._observations(there)
        if not timestep.ended[0]:
            self._skip_empty_steps()
        known = observations.keys() if self._seen is timestep.observation else ()
        observations |= self._observations([agent for agent in self.agents if agent not in known])
        named = list(observations)
        infos = self._infos(list(observations))
        for agent in self.agents:
            if timestep.terminated[0, spec.index(agent)]:
                infos[agent]["newcomer"] = True
        outcome = (timestep.rewards, timestep.terminated, timestep.truncated)
        rewards, terminated, truncated = (self._by_agent(each.tolist(), named) for each in outcome)
        return observations, rewards, terminated, truncated, infos

    def _skip_empty_steps(self) -> bool:
        """Step until an agent is present, since PettingZoo takes none to mean the end.

        Returns whether the episode ended.
        """
        while not self.agents:
            timestep = self.batch.advance(self.batch.everyone, self._no_actions())
            self._see(timestep.observation)
            if timestep.ended[0]:
                return True
        return False

    def _no_actions(self) -> np.ndarray:
        return np.zeros((1, len(self.possible_agents), self.batch.spec.layout.flat_width), np.float32)

    def state(self) -> np.ndarray:
        return self._seen.global_state[0]

    def render(self) -> np.ndarray | None:
        return self.batch.render() if self.render_mode else None

    def close(self) -> None:
        self.batch.close()

    def _see(self, seen: Observation) -> None:
        self._seen = seen
        self.agents = list(itertools.compress(self.possible_agents, seen.acts[0]))
        self.waiting = list(itertools.compress(self.possible_agents, seen.alive[0] & seen.waiting[0]))

    def _observations(self, agents: list[str]) -> dict[str, Any]:
        rows = self._by_agent(self.batch.spec.observation_layout.flat(self._seen.leaves), agents)
        if not self._is_nested:
            return rows
        return {agent: spaces.unflatten(self.observation_space(agent), row) for agent, row in rows.items()}

    def _by_agent(self, values: Any, agents: list[str]) -> dict[str, Any]:
        return {agent: values[0][self.batch.spec.index(agent)] for agent in agents}

    def _infos(self, agents: list[str]) -> dict[str, dict]:
        positions = self._by_agent(self._seen.positions.tolist(), agents)
        infos = self.batch.infos(0)
        shared = {name: value for name, value in infos.items() if name not in self.possible_agents}
        return {agent: {"position": at, **shared, **infos.get(agent, {})} for agent, at in positions.items()}
