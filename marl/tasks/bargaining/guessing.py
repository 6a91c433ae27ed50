"""A side's guesses at what the other wants, from the offers that it has had. They are made by hand, not learned."""

import functools

import numpy as np

from marl.compiling import cached
from marl.tasks.bargaining.scenarios import Scenario, could_meet, every_outcome, is_dominated, valuations
from marl.tasks.bargaining.side import NOTHING, Side

UNSEEN = 0.25  # offers, by which a value that was never offered is counted
OPPOSED = 0.5  # how much less the other side is first taken to like what this one likes most
KEENNESS = 1.0  # in Deal or No Deal, an offer is e times as likely for so many more points to its maker
WASTE = 0.5  # points taken off an outcome if, by that valuation, another would be better for both
UNLIKELY = 10  # the logarithm of the odds against a valuation that the rules forbid, since a file may hold one


@cached()
def by_frequency(side: Side, outcomes: np.ndarray, counts: np.ndarray, offer: int) -> None:
    """Take in a new `offer`, or start afresh if that is NOTHING. `counts` is [issue, value].

    A side likes the values that it keeps offering. Its first offers say the most, since it has then conceded least.
    """
    guesses = side.guesses[: len(outcomes)]
    if offer == NOTHING:
        utilities = side.utilities[: len(outcomes)]
        guesses[:] = -OPPOSED * utilities / max(utilities.max() - utilities.min(), 1e-9)
        counts[:] = 0
        return
    weight = np.count_nonzero(side.times_received) ** -0.5
    for issue, value in enumerate(outcomes[offer]):
        rise = np.log1p(weight / (UNSEEN + counts[issue, value]))
        counts[issue, value] += weight
        for outcome in range(len(outcomes)):
            guesses[outcome] += rise * (outcomes[outcome, issue] == value)


def by_valuation(side: Side, scenario: Scenario, seat: int) -> None:
    """In Deal or No Deal, by Bayes' rule over every valuation that the other side could have."""
    pool = scenario.sizes - 1
    own = scenario.worths[seat].max(1) // pool
    merits, log_chances, log_prior = _possibilities(tuple(pool.tolist()), tuple(own.tolist()), seat)
    log_belief = log_prior + log_chances @ (side.times_received[: merits.shape[1]] > 0)
    belief = np.exp(log_belief - log_belief.max())
    side.guesses[: merits.shape[1]] = belief @ merits / belief.sum()


@functools.cache
def _possibilities(pool: tuple[int, ...], own: tuple[int, ...], seat: int) -> tuple[np.ndarray, ...]:
    """How good each outcome is for the other side, and its chance of offering that, both [valuation, outcome].

    Also returns each valuation's prior.
    """
    possible = valuations(pool)
    firsts = every_outcome([count + 1 for count in pool])  # [outcome, kind]: the items that the first side takes
    ours, theirs = (pool - firsts, firsts) if seat else (firsts, pool - firsts)
    points = possible @ theirs.T
    is_wasteful = np.array([is_dominated(np.stack([ours @ own, each])) for each in points])
    log_chances = points / KEENNESS - np.log(np.exp(points / KEENNESS).sum(1, keepdims=True))
    return points - WASTE * is_wasteful, log_chances, -UNLIKELY * ~could_meet(possible, np.array(own))
