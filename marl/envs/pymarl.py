"""An environment with the interface of SMAC and PyMARL, as a ParallelEnv."""

import contextlib
import inspect
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv

from marl.envs.copying import snapshot
from marl.envs.outcomes import as_flag, is_several
from marl.errors import UsageError


def is_pymarl(env: Any) -> bool:
    """Whether `env` has PyMARL's interface, and no whole PettingZoo or Gymnasium interface to be played through."""
    if isinstance(env, ParallelEnv | AECEnv):
        return False
    if isinstance(env, gymnasium.Env):
        has_another = hasattr(env, "observation_space") and hasattr(env, "action_space")
    else:
        has_another = hasattr(env, "possible_agents") and callable(getattr(env, "action_space", None))
    return not has_another and callable(getattr(env, "get_env_info", None))


def unit_mask(available: Any, choices: int) -> np.ndarray:
    """Return one unit's mask, without the padding to the widest unit's.

    A dead unit may only take the no-op, so that is allowed where a game allows nothing.
    """
    mask = np.ravel(available) != 0
    if not mask[choices:].any():
        mask = mask[:choices]
    if not mask.any():
        mask[:1] = True
    return mask


class PyMARLAgents(ParallelEnv):
    """Every unit stays to the end of the episode, even if dead, so that it is paid all that the team earns."""

    def __init__(self, env: Any) -> None:
        self.env = env
        facts = env.get_env_info()
        for key in ("n_agents", "n_actions", "obs_shape"):
            if key not in facts:
                raise UsageError(f"get_env_info() must give {key}.")
        self.metadata = {"name": type(env).__name__}
        self.possible_agents = [f"agent_{index}" for index in range(facts["n_agents"])]
        self.agents: list[str] = []
        self._seen = spaces.Box(-np.inf, np.inf, tuple(np.ravel(facts["obs_shape"]).tolist()), np.float32)
        self._moves = dict(zip(self.possible_agents, _action_spaces(facts), strict=True))

    def observation_space(self, agent: str) -> spaces.Space:
        return self._seen

    def action_space(self, agent: str) -> spaces.Space:
        return self._moves[agent]

    def reset(self, seed: int | None = None, options: dict | None = None) -> tuple[dict, dict]:
        if "seed" in _parameters(self.env.reset):
            self.env.reset(seed=seed)
        else:
            if _parameters(getattr(self.env, "seed", None)):  # SMAC's takes nothing, and only tells its seed
                with contextlib.suppress(NotImplementedError):
                    self.env.seed(seed)
            self.env.reset()
        self.agents = list(self.possible_agents)
        return self._observations(), {}

    def step(self, actions: dict) -> tuple[dict, dict, dict, dict, dict]:
        everyone = self.possible_agents
        chosen = [actions[agent] for agent in everyone]
        reward, ended, cut_off, info = _outcome(self.env.step(np.array(chosen) if np.isscalar(chosen[0]) else chosen))
        if ended or cut_off:
            self.agents = []
        return (
            self._observations(),
            self._by_agent(reward, "step()") if is_several(reward) else dict.fromkeys(everyone, reward),
            dict.fromkeys(everyone, ended),
            dict.fromkeys(everyone, cut_off),
            dict.fromkeys(everyone, info),
        )

    def action_masks(self) -> dict[str, Any]:
        available = self._ask("get_avail_actions", "get_avail_agent_actions") or {}
        return {
            agent: unit_mask(available[agent], int(space.n))
            for agent, space in self._moves.items()
            if isinstance(space, spaces.Discrete) and available.get(agent) is not None
        }

    def state(self) -> np.ndarray:
        return self.env.get_state()

    def render(self) -> Any:
        """Ask for a picture only where the game can return one, since a bare render() would open a window."""
        if "mode" in _parameters(getattr(self.env, "render", None)):
            return self.env.render(mode="rgb_array")
        return self.env.render() if getattr(self.env, "render_mode", None) == "rgb_array" else None

    def _observations(self) -> dict[str, Any]:
        observations = self._ask("get_obs", "get_obs_agent")
        if observations is None:
            raise UsageError(f"{type(self.env).__name__} needs get_obs() or get_obs_agent(agent_id).")
        return observations

    def _ask(self, for_all: str, for_one: str) -> dict[str, Any] | None:
        """Return values by agent from whichever of the two methods the game has written, or None if it has neither."""
        with contextlib.suppress(NotImplementedError):
            if hasattr(self.env, for_all) and (values := getattr(self.env, for_all)()) is not None:
                return self._by_agent(values, f"{for_all}()")
        with contextlib.suppress(NotImplementedError):
            if method := getattr(self.env, for_one, None):
                return {agent: snapshot(method(index)) for index, agent in enumerate(self.possible_agents)}
        return None

    def _by_agent(self, values: Any, method: str) -> dict[str, Any]:
        count = len(self.possible_agents)
        if isinstance(values, Mapping) or len(values) != count:
            raise UsageError(f"{method} must give a list with an entry for each of the {count} agents.")
        return dict(zip(self.possible_agents, values, strict=True))


def _action_spaces(facts: Mapping) -> list[spaces.Space]:
    """Return each agent's action space. A game with continuous actions lists its own, which may be the old Gym's."""
    listed = facts.get("action_spaces") or [None] * facts["n_agents"]
    return [
        spaces.Box(space.low, space.high, dtype=space.dtype)
        if hasattr(space, "low")
        else spaces.Discrete(int(getattr(space, "n", facts["n_actions"])))
        for space in listed
    ]


def _outcome(result: Any) -> tuple[Any, bool, bool, Mapping]:
    """Read what step() returned as (reward, terminated, truncated, info)."""
    if not (isinstance(result, tuple | list) and len(result) in (3, 5)):
        raise UsageError(
            "With get_env_info(), step() must return (reward, done, info), "
            "or (observations, reward, terminated, truncated, info)."
        )
    info = result[-1] if isinstance(result[-1], Mapping) else {}
    reward, done, cut_off = result[1:4] if len(result) == 5 else (*result[:2], False)
    if _for_all(done) and info.get("episode_limit"):
        return reward, False, True, info
    return reward, _for_all(done), _for_all(cut_off), info


def _for_all(flags: Any) -> bool:
    return all(as_flag(flag, "the team") for flag in (flags if is_several(flags) else [flags]))


def _parameters(method: Any) -> list[str]:
    try:
        return list(inspect.signature(method).parameters)
    except (TypeError, ValueError):  # it is no method, or it is compiled
        return []
