"""What an environment looks like from outside, and what its agents see of it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import spaces

from marl.arrays import Array, Arrays
from marl.envs.actions import ActionLayout, mask_rows
from marl.envs.spaces import Description, describe, rebuild
from marl.errors import RunError, UsageError, did_you_mean, in_one_line

MAX_OBSERVATION_SIZE = 50_000


@dataclass
class Sight(Arrays):
    """One moment of each copy. An absent agent's rows are zero, except on the step on which it leaves."""

    observations: Array  # [copy, agent, feature], flattened and padded with zeros
    alive: Array  # [copy, agent] bool: the agent acts next
    masks: Array  # [copy, agent, head, choice] bool: the choice is allowed
    positions: Array  # [copy, agent, axis], with no axes unless a topology needs them
    state: Array  # [copy, feature], with no features unless a critic needs them


@dataclass(frozen=True)
class EnvSpec:
    """Plain data: it is saved in checkpoints. Two environments with equal specs can share a policy."""

    agents: list[str]
    observations: list[Description]
    actions: list[Description]
    position_size: int = 0
    state_size: int = 0
    topology: str = field(default="full", compare=False)  # the one that the environment suggests
    fps: float = field(default=30, compare=False)

    @classmethod
    def of(cls, pairs: Mapping[Any, tuple[spaces.Space, spaces.Space]], **rest: Any) -> "EnvSpec":
        """From each agent's observation space and action space."""
        spec = cls(
            [str(agent) for agent in pairs],
            [describe(seen, agent, is_action=False) for agent, (seen, _) in pairs.items()],
            [describe(done, agent, is_action=True) for agent, (_, done) in pairs.items()],
            **rest,
        )
        for agent, size in zip(spec.agents, spec.observation_sizes, strict=True):
            if size > MAX_OBSERVATION_SIZE:
                raise UsageError(
                    f"An observation of {agent} has {size:,} values, and the limit is {MAX_OBSERVATION_SIZE:,}. "
                    "Shrink it in a wrapper, or use the environment's vector observations."
                )
        return spec

    @cached_property
    def observation_spaces(self) -> list[spaces.Space]:
        return [rebuild(description) for description in self.observations]

    @cached_property
    def action_spaces(self) -> list[spaces.Space]:
        return [rebuild(description) for description in self.actions]

    @cached_property
    def observation_sizes(self) -> list[int]:
        return [spaces.flatdim(space) for space in self.observation_spaces]

    @cached_property
    def observation_size(self) -> int:
        return max(self.observation_sizes)

    @cached_property
    def layout(self) -> ActionLayout:
        return ActionLayout(self.action_spaces)

    @cached_property
    def _indices(self) -> dict[str, int]:
        return {agent: index for index, agent in enumerate(self.agents)}

    def index(self, agent: Any) -> int:
        try:
            return self._indices[str(agent)]
        except KeyError:
            hint = did_you_mean(str(agent), self.agents)
            raise UsageError(f"{agent} is not among the environment's possible_agents.{hint}") from None

    def blank(self, copies: int) -> Sight:
        """A sight in which every agent is absent."""
        shape = (copies, len(self.agents))
        return Sight(
            np.zeros((*shape, self.observation_size), np.float32),
            np.zeros(shape, bool),
            np.zeros((*shape, self.layout.heads, self.layout.choices), bool),
            np.zeros((*shape, self.position_size), np.float32),
            np.zeros((copies, self.state_size), np.float32),
        )

    def read(self, sight: Sight, row: int, agents: Iterable[Any], observations: Mapping, infos: Mapping) -> None:
        """Fill one row of `sight`, whose `alive` is already set, from PettingZoo's dicts."""
        for agent in agents:
            index = self.index(agent)
            try:
                flat: Any = spaces.flatten(self.observation_spaces[index], observations[agent])
                if flat.size != self.observation_sizes[index]:
                    raise ValueError(f"it has {flat.size} values, not {self.observation_sizes[index]}")
            except (ValueError, TypeError, KeyError, IndexError) as error:
                problem = in_one_line(error) if agent in observations else "there is none"
                raise UsageError(f"The observation of {agent} does not fit its space: {problem}") from error
            sight.observations[row, index, : flat.size] = flat
            if self.layout.heads:
                self._read_mask(sight, row, index, observations[agent], infos.get(agent) or {})
            if self.position_size:
                position = (infos.get(agent) or {}).get("position")
                if position is not None:
                    sight.positions[row, index] = np.ravel(position)
                elif sight.alive[row, index]:
                    raise UsageError(f'A nearest:K topology needs infos["{agent}"]["position"].')

    def _read_mask(self, sight: Sight, row: int, index: int, observation: Any, info: Mapping) -> None:
        mask = observation.get("action_mask") if isinstance(observation, Mapping) else None
        mask = info.get("action_mask") if mask is None else mask
        sight.masks[row, index] = self.layout.exists[index]
        if mask is None:
            return
        try:
            rows = mask_rows(self.action_spaces[index], mask)
        except (ValueError, TypeError, AttributeError) as error:
            raise UsageError(f"The action mask of {self.agents[index]} does not fit: {error}.") from error
        for head, allowed in enumerate(rows):
            if allowed.any():
                sight.masks[row, index, head, : len(allowed)] = allowed
            elif sight.alive[row, index]:  # a last observation often allows nothing, and that is harmless
                raise RunError(
                    f"The action mask of {self.agents[index]} allows no action. Leave one open, such as a "
                    "no-op. If its agents take turns, the game is not supported."
                )
