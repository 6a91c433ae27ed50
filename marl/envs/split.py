"""A Gymnasium environment as one agent, or as several that share its body."""

from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

from marl.errors import UsageError


class _Body(ParallelEnv):
    """Agents that all get one Gymnasium environment's reward and end with it."""

    def __init__(self, env: gymnasium.Env, pairs: Mapping[str, tuple[spaces.Space, spaces.Space]]) -> None:
        self.env = env
        self.metadata = {"name": type(env.unwrapped).__name__, **env.metadata}
        self.render_mode = env.render_mode
        self.possible_agents = list(pairs)
        self.agents: list[str] = []
        self._pairs = pairs

    def _share(self, observation: Any) -> dict[str, Any]:
        raise NotImplementedError

    def _join(self, actions: Mapping[str, Any]) -> Any:
        raise NotImplementedError

    def observation_space(self, agent: str) -> spaces.Space:
        return self._pairs[agent][0]

    def action_space(self, agent: str) -> spaces.Space:
        return self._pairs[agent][1]

    def reset(self, seed: int | None = None, options: dict | None = None) -> tuple[dict, dict]:
        observation, info = self.env.reset(seed=seed, options=options)
        self.agents = list(self.possible_agents)
        return self._share(observation), dict.fromkeys(self.agents, info)

    def step(self, actions: dict) -> tuple[dict, dict, dict, dict, dict]:
        result = self.env.step(self._join(actions))
        if len(result) != 5:
            raise UsageError("step() must return (observation, reward, terminated, truncated, info).")
        observation, reward, terminated, truncated, info = result
        everyone = self.possible_agents
        if terminated or truncated:
            self.agents = []
        return (
            self._share(observation),
            dict.fromkeys(everyone, reward),
            dict.fromkeys(everyone, bool(terminated)),
            dict.fromkeys(everyone, bool(truncated)),
            dict.fromkeys(everyone, info),
        )

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        self.env.close()


class OneAgent(_Body):
    NAME = "agent_0"

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env, {self.NAME: (env.observation_space, env.action_space)})

    def _share(self, observation: Any) -> dict[str, Any]:
        return {self.NAME: observation}

    def _join(self, actions: Mapping[str, Any]) -> Any:
        return actions[self.NAME]

    @property
    def unwrapped(self) -> Any:
        return self.env.unwrapped


class _SplitBody(_Body):
    def __init__(self, env: gymnasium.Env, seen: dict[str, list[int]], moved: dict[str, list[int]]) -> None:
        pairs = {a: (_part(env.observation_space, seen[a]), _part(env.action_space, moved[a])) for a in moved}
        super().__init__(env, pairs)
        self.metadata["topology"] = "line"  # which lets parts with shared weights tell themselves apart
        self._seen, self._moved = seen, moved

    def _share(self, observation: Any) -> dict[str, Any]:
        return {agent: np.ravel(observation)[indices] for agent, indices in self._seen.items()}

    def _join(self, actions: Mapping[str, Any]) -> Any:
        whole = np.zeros(self.env.action_space.shape or (), self.env.action_space.dtype)
        for agent, indices in self._moved.items():
            whole.flat[indices] = actions[agent]
        return whole


def _part(box: Any, indices: list[int]) -> spaces.Box:
    return spaces.Box(box.low.ravel()[indices], box.high.ravel()[indices], dtype=box.dtype)


def split_body(
    env: gymnasium.Env, *, observations: Mapping[str, Sequence[int]], actions: Mapping[str, Sequence[int]]
) -> ParallelEnv:
    """Split a Gymnasium environment with Box spaces among agents that negotiate one body.

    Each mapping gives an agent's indices into the flattened space. Agents may see the same entry, but each
    entry of the action has exactly one owner. Every agent gets the environment's reward.
    """
    if not (isinstance(env.observation_space, spaces.Box) and isinstance(env.action_space, spaces.Box)):
        raise UsageError("split_body needs Box observations and Box actions.")
    if set(observations) != set(actions):
        raise UsageError(f"observations names {list(observations)}, but actions names {list(actions)}.")
    seen_size, moved_size = env.observation_space.low.size, env.action_space.low.size
    owned = sorted(index for indices in actions.values() for index in indices)
    if owned != list(range(moved_size)):
        raise UsageError(f"actions must give each index from 0 to {moved_size - 1} to one agent, not {owned}.")
    for agent, indices in observations.items():
        if not (len(indices) and len(actions[agent]) and all(0 <= index < seen_size for index in indices)):
            raise UsageError(f"{agent} needs an action, and observation indices from 0 to {seen_size - 1}.")
    return _SplitBody(env, {a: list(observations[a]) for a in actions}, {a: list(actions[a]) for a in actions})
