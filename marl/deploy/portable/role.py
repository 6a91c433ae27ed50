"""All that a separate agent knows of its place in its team, as JSON data, and the dice that it throws."""

from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Role:
    name: str
    agents: list[str]
    kind: str  # negotiator, claimant or party
    deterministic: bool
    has_turns: bool
    action_repeat: int
    needs_rewards: bool
    dice: list[tuple[str, list[int]]]  # for sampling an action: methods of a generator, each with a shape
    # Its radio.
    policy: int  # two bytes that follow from the whole team's weights
    bits: int
    width: int  # values in an offer
    rounds: int  # of talk
    idle_rounds: int  # that its loop still takes, though their rate is too small to matter
    neighbours: list[str]
    rivals: list[str]
    slots: int
    senders: list[str | None] | None  # in each slot, unless that goes by position
    # Its actions.
    action: dict[str, Any]  # the space
    action_size: int  # flat
    action_width: int  # encoded
    # Under claims.
    settling: int = 0  # further rounds
    options: int = 0
    claims: int = 0  # of an option
    stance_size: int = 0
    slot_counts: tuple[int, ...] = ()  # for the contenders that its brain can hear at once, rising
    # Under deals.
    parties: Any = ()  # those with whom it could make one
    listeners: Any = ()  # those of them that can hear it

    @property
    def seat(self) -> int:
        return self.agents.index(self.name)


class Dice:
    def __init__(self, role: Role, seed: int) -> None:
        self._dice = role.dice
        self._rng = np.random.default_rng([seed, role.seat])  # teammates must not draw alike
        self._none = (np.array([False]), *(np.zeros(shape, np.float32) for _, shape in role.dice))

    def throw(self, deterministic: bool) -> tuple[np.ndarray, ...]:
        """Whether to sample, and then the random numbers."""
        if deterministic:
            return self._none
        throws = (getattr(self._rng, method)(size=shape).astype(np.float32) for method, shape in self._dice)
        return np.array([True]), *throws
