"""A Gymnasium environment as one agent, or as several that share its body."""

from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

from marl.envs.outcomes import EVERYONE, as_reward
from marl.envs.spec import ONE_AGENT
from marl.errors import UsageError


def attribute_of(env: gymnasium.Env, name: str) -> Any:
    """Return an attribute of the environment or of any of its wrappers, or None."""
    return env.get_wrapper_attr(name) if env.has_wrapper_attr(name) else None


class GymnasiumAgents(ParallelEnv):
    """One Gymnasium environment, played by these agents with these observation spaces and action spaces."""

    def __init__(self, env: gymnasium.Env, pairs: Mapping[Any, tuple[spaces.Space, spaces.Space]]) -> None:
        self.env = env
        self.metadata = {"name": type(env.unwrapped).__name__, **env.metadata}
        self.render_mode = env.render_mode
        self.possible_agents = list(pairs)
        self.agents: list[Any] = []
        self._pairs = pairs
        self._masks = attribute_of(env, "action_masks")

    def observation_space(self, agent: Any) -> spaces.Space:
        return self._pairs[agent][0]

    def action_space(self, agent: Any) -> spaces.Space:
        return self._pairs[agent][1]

    def raw_reset(self, seed: int | None, options: dict | None) -> tuple[Any, Any]:
        result = self.env.reset(seed=seed, options=options)
        if not (isinstance(result, tuple | list) and len(result) == 2):
            raise UsageError("reset() must return (observation, info).")
        return result

    def raw_step(self, action: Any) -> tuple[Any, Any, Any, Any, Any]:
        result = self.env.step(action)
        if not (isinstance(result, tuple | list) and len(result) == 5):
            raise UsageError("step() must return (observation, reward, terminated, truncated, info).")
        return result

    def action_masks(self) -> dict[Any, Any] | None:
        """Return masks by agent, if the environment has sb3-contrib's method of this name, or else None."""
        mask = self._masks() if callable(self._masks) else None
        return None if mask is None else self._share_mask(mask)

    def _share_mask(self, mask: Any) -> dict[Any, Any]:
        return dict.fromkeys(self._pairs, mask)

    def state(self) -> Any:
        state = attribute_of(self.env, "state")
        if not callable(state):
            state = attribute_of(self.env, "get_state")  # as SMAClite calls it
        return state() if callable(state) else super().state()

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        self.env.close()


class _Body(GymnasiumAgents):
    """Agents that all get the environment's reward and end with it."""

    def _share(self, observation: Any) -> dict[str, Any]:
        raise NotImplementedError

    def _join(self, actions: Mapping[str, Any]) -> Any:
        raise NotImplementedError

    def reset(self, seed: int | None = None, options: dict | None = None) -> tuple[dict, dict]:
        observation, info = self.raw_reset(seed, options)
        self.agents = list(self.possible_agents)
        return self._share(observation), dict.fromkeys(self.agents, info)

    def step(self, actions: dict) -> tuple[dict, dict, dict, dict, dict]:
        if not (actions or self.agents):  # SuperSuit's black_death steps once more
            return {}, {}, {}, {}, {}
        observation, reward, *flags, info = self.raw_step(self._join(actions))
        everyone = self.possible_agents
        terminated, truncated = _whole_endings(*flags)
        if terminated or truncated:
            self.agents = []
        return (
            self._share(observation),
            dict.fromkeys(everyone, as_reward(reward, everyone[0], _IF_SEVERAL)),
            dict.fromkeys(everyone, terminated),
            dict.fromkeys(everyone, truncated),
            dict.fromkeys(everyone, info),
        )


_IF_SEVERAL = " Several agents need a Tuple or a Dict of spaces, with a part for each, and --env-agents several."


def _whole_endings(terminated: Any, truncated: Any) -> tuple[bool, bool]:
    """Return one (terminated, truncated) for a body. If each part has a flag, it goes on until every part has ended."""
    if type(terminated) is type(truncated) is bool:
        return terminated, truncated

    def parts(flags: Any) -> np.ndarray:
        if isinstance(flags, Mapping):
            flags = flags[EVERYONE] if EVERYONE in flags else [flags[key] for key in sorted(flags, key=str)] or False
        return np.array(flags.tolist() if hasattr(flags, "tolist") else flags, bool).ravel()

    ended = parts(terminated)
    cut_off = parts(truncated)
    over = bool((ended | cut_off).all())
    return bool(ended.all()), over and bool(cut_off.any())


class OneAgent(_Body):
    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env, {ONE_AGENT: (env.observation_space, env.action_space)})

    def _share(self, observation: Any) -> dict[str, Any]:
        return {ONE_AGENT: observation}

    def _join(self, actions: Mapping[str, Any]) -> Any:
        return actions[ONE_AGENT]

    @property
    def unwrapped(self) -> Any:
        return self.env.unwrapped


class _SplitBody(_Body):
    def __init__(self, env: gymnasium.Env, seen: dict[str, list[int]], moved: dict[str, list[int]]) -> None:
        pairs = {a: (_part(env.observation_space, seen[a]), _part(env.action_space, moved[a])) for a in moved}
        super().__init__(env, pairs)
        self.metadata["topology"] = "line"  # which lets parts with shared weights tell themselves apart
        self._seen = seen
        self._moved = moved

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
    seen_size = env.observation_space.low.size
    moved_size = env.action_space.low.size
    owned = sorted(index for indices in actions.values() for index in indices)
    if owned != list(range(moved_size)):
        raise UsageError(f"actions must give each index from 0 to {moved_size - 1} to one agent, not {owned}.")
    for agent, indices in observations.items():
        if not (len(indices) and len(actions[agent]) and all(0 <= index < seen_size for index in indices)):
            raise UsageError(f"{agent} needs an action, and observation indices from 0 to {seen_size - 1}.")
    return _SplitBody(env, {a: list(observations[a]) for a in actions}, {a: list(actions[a]) for a in actions})
