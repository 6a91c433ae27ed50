"""Scripted bargainers to train against. Each is drawn anew for an episode, and may offer any outcome.

Faratin et al. (1998), Negotiation decision functions for autonomous agents, doi:10.1016/S0921-8890(98)00029-3
de Jonge (2022), An analysis of the linear bilateral ANAC domains using the MiCRO benchmark strategy, IJCAI
"""

import sys
from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from marl.tasks.bargaining.scenarios import Scenario

# In place of an outcome's number.
NOTHING = -1  # as a move, it ends the talks
AGREE = -2


@dataclass(frozen=True)
class Brief:
    """What a scripted side is told."""

    scenario: Scenario  # of which it may read only its own side
    seat: int
    opens: bool
    turns: int  # of both sides together, at most
    rng: np.random.Generator


class Tactic(ABC):
    def __init__(self, brief: Brief) -> None:
        self.turns = brief.turns
        self.utilities = brief.scenario.utilities[brief.seat]
        self.reservation = brief.scenario.reservations[brief.seat]
        ranking = np.argsort(-self.utilities, stable=True)
        self.ranking = ranking[: max(1, np.count_nonzero(self.utilities >= self.reservation))]  # of those worth having

    @abstractmethod
    def move(self, turn: int, offer: int) -> int:
        """An outcome's number, or AGREE to the `offer`, which is NOTHING on the first turn."""

    def _unless_as_good(self, offer: int, own: int) -> int:
        return AGREE if offer != NOTHING and self.utilities[offer] >= self.utilities[own] else own


def is_a_bargainer(opponent: object) -> bool:
    """A tactic's class, or that of a negotiator of NegMAS."""
    kinds = (Tactic, sys.modules["negmas"].Negotiator) if "negmas" in sys.modules else Tactic
    return isinstance(opponent, type) and issubclass(opponent, kinds)


class ByTime(Tactic):
    """It comes down to its reservation by the deadline: at once, or only at the end, or anywhere between."""

    exponents = (0.15, 10.0)
    most_kept = 0.0  # the share of its possible gain that it may refuse to give up

    def __init__(self, brief: Brief) -> None:
        super().__init__(brief)
        self._exponent = np.exp(brief.rng.uniform(*np.log(self.exponents)))
        self._ascending = self.utilities[self.ranking[::-1]]
        self._most_given = (self._ascending[-1] - self.reservation) * (1 - brief.rng.uniform(0, self.most_kept))

    def move(self, turn: int, offer: int) -> int:
        least = self._ascending[-1] - self._most_given * ((turn + 1) / (self.turns + 1)) ** self._exponent
        if offer != NOTHING and self.utilities[offer] >= least:
            return AGREE
        return self.ranking[-1 - min(self._ascending.searchsorted(least), len(self.ranking) - 1)]


class Tough(ByTime):
    """It concedes late and little, but on its last turn takes anything that is better than no deal."""

    exponents = (4.0, 50.0)
    most_kept = 1.0

    def move(self, turn: int, offer: int) -> int:
        if turn == self.turns - 1 and offer != NOTHING and self.utilities[offer] > self.reservation:
            return AGREE
        return super().move(turn, offer)


class Micro(Tactic):
    """It goes one outcome down its ranking for each new offer that it is made."""

    def __init__(self, brief: Brief) -> None:
        super().__init__(brief)
        self._rng = brief.rng
        self._received = {NOTHING}
        self._sent = 0

    def move(self, turn: int, offer: int) -> int:
        self._received.add(offer)
        concedes = self._sent < min(len(self._received), len(self.ranking))
        self._sent += concedes
        move = self._unless_as_good(offer, self.ranking[self._sent - 1])
        return move if concedes or move == AGREE else self.ranking[self._rng.integers(self._sent)]
