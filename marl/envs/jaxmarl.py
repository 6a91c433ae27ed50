"""JaxMARL's environments, with all their copies in one compiled call.

Rutherford et al. (2024), JaxMARL: multi-agent RL environments and algorithms in JAX, arXiv:2311.10090
"""

import importlib
import io
import sys
from collections.abc import Mapping
from typing import Any
from unittest import mock

import numpy as np
from gymnasium import spaces

from marl.envs.vector import VectorEnv
from marl.errors import UsageError, did_you_mean, in_one_line, require_extra

# Each number of copies takes seconds to compile, so a batch is padded to the first of these or a multiple of the other.
FEW_COPIES = 8
MANY_COPIES = 64
WORLD_STATE = "world_state"  # among SMAX's observations


class JaxMarl(VectorEnv):
    """An agent that is done stays until the episode ends, as it does there, so that it shares its team's rewards."""

    def __init__(self, name: str, /, **kwargs: Any) -> None:
        require_extra("jaxmarl", "A jaxmarl/... environment", "jaxmarl")
        key = repr((name, sorted(kwargs.items())))
        if key not in _COMPILED:
            _COMPILED[key] = _Compiled(_made(name, kwargs))
        self._compiled = _COMPILED[key]
        self._env = self._compiled.env
        self.possible_agents = list(self._env.agents)

    def setup(self, copies: int) -> None:
        self._copies = copies
        self._padded = FEW_COPIES if copies <= FEW_COPIES else MANY_COPIES * -(-copies // MANY_COPIES)
        self._worlds = self._compiled.blank(self._padded)

    def observation_space(self, agent: str) -> spaces.Space:
        """That of what it really gives. Several of its environments declare another shape or type."""
        seen = self._worlds["observations"][agent]
        if seen.dtype == np.uint8:
            return spaces.Box(0, 255, seen.shape[1:], np.uint8)
        return spaces.Box(-np.inf, np.inf, seen.shape[1:], np.float32)

    def action_space(self, agent: str) -> spaces.Space:
        space = self._env.action_space(agent)
        match type(space).__name__:
            case "Discrete":
                return spaces.Discrete(int(space.n))
            case "MultiDiscrete":
                return spaces.MultiDiscrete(np.asarray(space.num_categories))
            case "Box":
                low, high = (np.full(space.shape, bound, np.float32) for bound in (space.low, space.high))
                return spaces.Box(low, high)
        raise UsageError(f"{agent} acts in a {type(space).__name__} space, which marl cannot read from JaxMARL.")

    def reset(self, copies: np.ndarray, seeds: np.ndarray) -> tuple[Any, Mapping]:
        by_copy = np.full(self._padded, -1, np.int32)
        by_copy[copies] = seeds
        self._worlds = self._compiled.reset(self._worlds, by_copy)
        return self._fetched(self._worlds["observations"]), self._infos({})

    def step(self, actions: dict[Any, Any]) -> tuple[Any, Any, Any, Any, Mapping]:
        rows = np.arange(self._padded) % self._copies
        self._worlds, outcome = self._compiled.step(self._worlds, {agent: own[rows] for agent, own in actions.items()})
        rewards, terminated, truncated, figures = self._fetched(outcome)
        return self._fetched(self._worlds["observations"]), rewards, terminated, truncated, self._infos(figures)

    def state(self) -> np.ndarray:
        seen = self._fetched(self._worlds["observations"])
        parts = [WORLD_STATE] if WORLD_STATE in seen else self.possible_agents
        return np.concatenate([seen[part].reshape(self._copies, -1) for part in parts], 1)

    def _infos(self, figures: Mapping[str, np.ndarray]) -> Mapping:
        masks = self._fetched(self._worlds["masks"])
        return {agent: {**figures, **({"action_mask": masks[agent]} if masks else {})} for agent in self._env.agents}

    def _fetched(self, tree: Any) -> Any:
        return self._compiled.jax.tree.map(lambda array: np.asarray(array)[: self._copies], tree)


class _Compiled:
    """Pure functions of `worlds`, which is a dict of all that a batch of copies holds."""

    def __init__(self, env: Any) -> None:
        self.jax = jax = importlib.import_module("jax")
        self.env = env
        self.reset = jax.jit(jax.vmap(self._reset))
        self.step = jax.jit(jax.vmap(self._step))
        self._shapes = jax.eval_shape(self._new_world, 0)

    def blank(self, copies: int) -> dict[str, Any]:
        return self.jax.tree.map(lambda part: np.zeros((copies, *part.shape), part.dtype), self._shapes)

    def _new_world(self, seed: Any) -> dict[str, Any]:
        key, now = self.jax.random.split(self.jax.random.PRNGKey(seed))
        observations, state = self.env.reset(now)
        return self._world(observations, state, key, steps=0)

    def _world(self, observations: Any, state: Any, key: Any, steps: Any) -> dict[str, Any]:
        return {"observations": observations, "state": state, "masks": self._masks(state), "key": key, "steps": steps}

    def _masks(self, state: Any) -> dict[str, Any]:
        method = getattr(self.env, "get_legal_moves", self.env.get_avail_actions)
        try:
            masks = method(state)
        except NotImplementedError:
            return {}
        return masks if all(type(self.env.action_space(agent)).__name__ == "Discrete" for agent in masks) else {}

    def _reset(self, world: dict[str, Any], seed: Any) -> dict[str, Any]:
        """A copy whose seed is negative goes on."""
        where = self.jax.numpy.where
        return self.jax.tree.map(lambda new, old: where(seed < 0, old, new), self._new_world(seed), world)

    def _step(self, world: dict[str, Any], actions: dict[str, Any]) -> tuple[dict[str, Any], tuple]:
        env = self.env
        key, now = self.jax.random.split(world["key"])
        observations, state, rewards, dones, _ = env.step_env(now, world["state"], actions)
        steps = world["steps"] + 1
        rewards = {agent: rewards[agent] for agent in env.agents}

        # JaxMARL has one flag for both kinds of ending.
        is_over = dones["__all__"]
        is_late = steps >= getattr(env, "max_steps", np.inf)
        figures = {}
        if hasattr(env, "won_battle_bonus"):  # SMAX, whose papers report how often the allies win
            figures["won"] = is_over & (rewards[env.agents[0]] >= env.won_battle_bonus)
        return self._world(observations, state, key, steps), (rewards, is_over & ~is_late, is_over & is_late, figures)


_COMPILED: dict[str, _Compiled] = {}  # a run makes its environment several times


def _made(name: str, kwargs: Mapping[str, Any]) -> Any:
    # Importing it prints, which would spoil --json, and puts the process's first streams in place of a notebook's.
    sink = io.StringIO()
    with mock.patch.multiple(sys, stdout=sink, stderr=sink, __stdout__=sink, __stderr__=sink):
        jaxmarl = importlib.import_module("jaxmarl")
    if name not in jaxmarl.registered_envs:
        raise UsageError(f"JaxMARL has no environment {name}.{did_you_mean(name, jaxmarl.registered_envs)}")
    try:
        if "SMAX" in name and isinstance(scenario := kwargs.get("scenario"), str):
            kwargs = {**kwargs, "scenario": jaxmarl.environments.smax.map_name_to_scenario(scenario)}
        return jaxmarl.make(name, **kwargs)
    except Exception as error:
        raise UsageError(f"Cannot make jaxmarl/{name}: {in_one_line(error)}") from error
