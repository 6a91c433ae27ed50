"""VMAS's scenarios, with all their copies in one call.

Bettini et al. (2022), VMAS: a vectorized multi-agent simulator for collective robot learning, arXiv:2207.03530
"""

import importlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from marl.envs.vector import VectorEnv
from marl.errors import UsageError, did_you_mean, in_one_line, require_extra

MAX_STEPS = 100  # as in BenchMARL's tasks; most scenarios have no limit of their own


class Vmas(VectorEnv):
    def __init__(self, scenario: str, /, render_mode: str | None = None, device: str = "cpu", **kwargs: Any) -> None:
        require_extra("vmas", "A vmas/... environment", "vmas")
        self._vmas = vmas = importlib.import_module("vmas")
        if scenario not in (known := [*vmas.scenarios, *vmas.debug_scenarios, *vmas.mpe_scenarios]):
            raise UsageError(f"VMAS has no scenario {scenario}.{did_you_mean(scenario, known)}")
        self._scenario = scenario
        self._kwargs = {"max_steps": MAX_STEPS, "device": device, **kwargs}
        self.device = device
        self.metadata = {"render_fps": 10}

    def setup(self, copies: int) -> None:
        ours = {"num_envs": copies, "dict_spaces": True, "terminated_truncated": True, "wrapper": None}
        try:
            self._env = self._vmas.make_env(self._scenario, **ours, **self._kwargs)
        except Exception as error:
            raise UsageError(f"Cannot make vmas/{self._scenario}: {in_one_line(error)}") from error
        self.possible_agents = [agent.name for agent in self._env.agents]

    def observation_space(self, agent: str) -> spaces.Space:
        return _from_gym(self._env.observation_space[agent])

    def action_space(self, agent: str) -> spaces.Space:
        return _from_gym(self._env.action_space[agent])

    def reset(self, copies: np.ndarray, seeds: np.ndarray) -> tuple[Any, Mapping]:
        env = self._env
        env.seed(int(seeds[0]))  # its copies share one generator
        if len(copies) == env.num_envs:
            return env.reset(), self._with_positions({})
        for copy in copies.tolist():
            env.reset_at(copy, return_observations=False)
        observations = env.get_from_scenario(get_observations=True, get_rewards=False, get_infos=False, get_dones=False)
        return observations[0], self._with_positions({})

    def step(self, actions: dict[Any, Any]) -> tuple[Any, Any, Any, Any, Mapping]:
        observations, rewards, terminated, truncated, infos = self._env.step(actions)
        return observations, rewards, terminated, truncated, self._with_positions(infos)

    def render(self, copy: int) -> np.ndarray:
        return self._env.render(mode="rgb_array", env_index=copy)

    def close(self) -> None:
        if viewer := getattr(getattr(self, "_env", None), "viewer", None):
            viewer.close()

    def _with_positions(self, infos: Mapping) -> Mapping:
        return {agent.name: {"position": agent.state.pos, **infos.get(agent.name, {})} for agent in self._env.agents}


def _from_gym(space: Any) -> spaces.Space:
    """Convert one of the old Gym's spaces, which VMAS uses, to Gymnasium's."""
    match type(space).__name__:
        case "Box":
            return spaces.Box(space.low, space.high, dtype=space.dtype)
        case "Discrete":
            return spaces.Discrete(space.n)
        case "MultiDiscrete":
            return spaces.MultiDiscrete(space.nvec)
    return spaces.Dict({name: _from_gym(part) for name, part in space.items()})
