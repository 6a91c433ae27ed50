"""What one side knows as it bargains, and the few offers that its policy chooses among.

However many outcomes there are, a policy only says how much to ask for. That is why one serves every scenario.
"""

from typing import NamedTuple

import numpy as np

from marl.compiling import cached
from marl.tasks.bargaining.tactics import NOTHING

ACCEPT = 0
NEXT_BEST = 1  # offer its own best outcome that it has not yet offered
THEIR_BEST = 2  # offer back the best that it has been offered
LEVELS = 11  # each other action asks for a share of what it could gain, from all of that down to none
ACTIONS = 3 + LEVELS
FEATURES = 16 + 3 * ACTIONS
ROUNDING = 1e-6

# The entries of `Side.latest`.
RECEIVED, RECEIVED_BEFORE, FIRST_RECEIVED, BEST_RECEIVED, SENT = range(5)


class Side(NamedTuple):
    """Every array over outcomes is in one order, which need not be the other side's."""

    utilities: np.ndarray  # [outcome]
    ranking: np.ndarray  # [outcome]: their numbers, from its best down
    guesses: np.ndarray  # [outcome]: at the other side's utilities, on any scale
    times_sent: np.ndarray  # [outcome]
    times_received: np.ndarray  # [outcome]
    latest: np.ndarray  # [5] outcomes
    offers: np.ndarray  # [action]: the outcome that each stands for now


class Clock(NamedTuple):
    progress: float  # from 0 to 1
    turns_left: float  # after this one, at most
    safe_turns: float  # of those, the ones that are sure to be taken
    risk: float  # that no turn follows this one


def blank(*shape: int) -> Side:
    """The last of `shape` is the outcomes."""
    floats, guesses = np.zeros((2, *shape), np.float32)
    ranking, sent, received = np.zeros((3, *shape), np.int32)
    latest, offers = (np.full((*shape[:-1], size), NOTHING, np.int32) for size in (SENT + 1, ACTIONS))
    return Side(floats, ranking, guesses, sent, received, latest, offers)


def seat(side: Side, utilities: np.ndarray) -> None:
    """Make it ready for a new scenario, which may have fewer outcomes than it has room for."""
    count = len(utilities)
    side.utilities[:count] = utilities
    side.ranking[:count] = np.argsort(-utilities, stable=True)
    side.times_sent[:] = side.times_received[:] = 0
    side.latest[:] = NOTHING


@cached()
def send(side: Side, outcome: int) -> None:
    side.times_sent[outcome] += 1
    side.latest[SENT] = outcome


@cached()
def receive(side: Side, outcome: int) -> None:
    latest = side.latest
    side.times_received[outcome] += 1
    latest[RECEIVED_BEFORE] = latest[RECEIVED]
    latest[RECEIVED] = outcome
    if latest[FIRST_RECEIVED] == NOTHING:
        latest[FIRST_RECEIVED] = latest[BEST_RECEIVED] = outcome
    if side.utilities[outcome] > side.utilities[latest[BEST_RECEIVED]]:
        latest[BEST_RECEIVED] = outcome


@cached()
def choose_offers(side: Side, count: int, reservation: float) -> None:
    """At each level, it is the outcome that the other side is guessed to like most. None is below the reservation."""
    utilities = side.utilities
    best = kindest = side.ranking[0]
    place = 0
    for level in range(LEVELS):
        least = utilities[best] - (utilities[best] - reservation) * (level / (LEVELS - 1) + ROUNDING)
        while place < count and utilities[side.ranking[place]] >= least:
            if side.guesses[side.ranking[place]] > side.guesses[kindest]:
                kindest = side.ranking[place]
            place += 1
        side.offers[3 + level] = kindest

    side.offers[NEXT_BEST] = best
    for outcome in side.ranking[:place]:
        if not side.times_sent[outcome]:
            side.offers[NEXT_BEST] = outcome
            break
    for action, outcome in ((ACCEPT, side.latest[RECEIVED]), (THEIR_BEST, side.latest[BEST_RECEIVED])):
        side.offers[action] = outcome if outcome != NOTHING and utilities[outcome] >= reservation else NOTHING


@cached()
def observe(side: Side, count: int, reservation: float, clock: Clock, features: np.ndarray, mask: np.ndarray) -> None:
    """Fills `features` and `mask`. Utilities are shown as shares of what it could gain over its reservation."""
    choose_offers(side, count, reservation)
    best = side.utilities[side.ranking[0]]
    gain = max(best - reservation, ROUNDING)
    lowest = side.guesses[:count].min()
    spread = max(side.guesses[:count].max() - lowest, ROUNDING)
    span = max(best - min(side.utilities[side.ranking[count - 1]], reservation), ROUNDING)
    sent = np.count_nonzero(side.times_sent[:count])
    received = np.count_nonzero(side.times_received[:count])

    features[:] = 0
    features[:5] = clock.progress, 1 / (1 + clock.turns_left), 1 / (1 + clock.safe_turns), clock.risk, gain / span
    features[5:8] = clock.turns_left == 0, clock.turns_left == 1, clock.turns_left == 2
    features[8:11] = (
        sent / count,
        received / (1 + side.times_received[:count].sum()),
        (1 + received) / (2 + sent + received),
    )
    for entry, outcome in enumerate(side.latest):
        if outcome != NOTHING:
            features[11 + entry] = max((side.utilities[outcome] - reservation) / gain, -1)
    for action, outcome in enumerate(side.offers):
        mask[action] = outcome != NOTHING
        if outcome != NOTHING:
            features[16 + 3 * action] = max((side.utilities[outcome] - reservation) / gain, -1)
            features[17 + 3 * action] = (side.guesses[outcome] - lowest) / spread
            features[18 + 3 * action] = side.times_sent[outcome] > 0
