"""Intervals: of a mean over many episodes, and of a median over a few seeds.

Seeds often fall into two camps, those that learn and those that do not. No interval around their mean then holds
from a handful of them, so these go by rank, and state the coverage that so few can give.

Hodges and Lehmann (1963), Estimates of location based on rank tests, doi:10.1214/aoms/1177704172
Birnbaum and Klose (1957), Bounds for the variance of the Mann-Whitney statistic, doi:10.1214/aoms/1177706794
"""

import math
from dataclasses import dataclass
from enum import Enum, auto
from statistics import NormalDist

import numpy as np

LEVEL = 0.95
FEWEST_SEEDS = 3
ROUNDING = 1e-9  # or the same number, averaged over longer episodes, would be higher or lower
TOO_FEW = "too few seeds to tell"


def mean_interval(values: np.ndarray) -> list[float] | None:
    """Return Student's 95% interval for the mean, or None for a single value."""
    from scipy.special import stdtrit

    if len(values) < 2:
        return None
    mean = values.mean(dtype=float)
    error = values.std(ddof=1, dtype=float) / math.sqrt(len(values))
    return [float(mean + sign * stdtrit(len(values) - 1, (1 + LEVEL) / 2) * error) for sign in (-1, 1)]


class Comparison(Enum):
    LOWER = auto()
    SAME = auto()  # in every episode
    UNCLEAR = auto()
    HIGHER = auto()


def compare_paired(returns: np.ndarray, baseline: np.ndarray) -> Comparison:
    """Compare the returns of the same episodes by Student's one-sided test at 95%.

    Only the episodes that both have count. With a single one, any difference counts.
    """
    from scipy.special import stdtrit

    count = min(len(returns), len(baseline))
    returns = returns[:count]
    baseline = baseline[:count]
    if np.allclose(returns, baseline, rtol=1e-6, atol=0):
        return Comparison.SAME
    gains = returns - baseline
    margin = stdtrit(count - 1, LEVEL) * gains.std(ddof=1) / math.sqrt(count) if count > 1 else 0
    if abs(gains.mean()) <= margin:
        return Comparison.UNCLEAR
    return Comparison.HIGHER if gains.mean() > 0 else Comparison.LOWER


@dataclass(frozen=True)
class Estimate:
    """A value with its interval, which is None if there are too few seeds."""

    value: float
    low: float | None = None
    high: float | None = None
    coverage: float | None = None  # the least chance that such an interval holds the truth


def _median_rank(count: int) -> tuple[int, float]:
    """For the median of `count` sorted values, return its interval's rank from each end (from 1) and its coverage."""
    from scipy.special import bdtr

    coverages = 1 - 2 * bdtr(np.arange(count), count, 0.5)
    return max(1, int((coverages >= LEVEL).sum())), min(LEVEL, float(coverages[0]))


def median_of(scores: np.ndarray) -> Estimate:
    if len(scores) < FEWEST_SEEDS:
        return Estimate(float(np.median(scores)))
    return _between(np.sort(scores), *_median_rank(len(scores)))


def gain_of(scores: np.ndarray, baseline: np.ndarray) -> Estimate:
    """The median of the differences between a run of each group.

    The rank-sum test's own interval holds only where both groups spread alike. This one also holds where a group does
    not spread at all, as with a baseline that always fails, which is when the rank sum varies most.
    """
    is_rounding = np.isclose(scores[:, None], baseline, ROUNDING, 0)
    differences = np.sort(np.where(is_rounding, 0, scores[:, None] - baseline), axis=None)
    n, m = len(scores), len(baseline)
    if min(n, m) < FEWEST_SEEDS:
        return Estimate(float(np.median(differences)))
    ours, our_coverage = _median_rank(n)
    theirs, their_coverage = _median_rank(m)
    share = NormalDist(0.5, 0.5 / math.sqrt(min(n, m))).inv_cdf((1 - LEVEL) / 2)
    rank = max(1, min(math.ceil(share * n * m), ours * m, theirs * n))
    return _between(differences, rank, min(our_coverage, their_coverage))


def verdict(gain: Estimate, seeds: int, baseline_seeds: int) -> str:
    least_p = 2 / math.comb(seeds + baseline_seeds, seeds)  # of any exact test: the groups do not overlap
    if gain.low is None or gain.high is None or least_p > 1 - LEVEL:
        return TOO_FEW
    if gain.low > 0:
        return "higher"
    return "lower" if gain.high < 0 else "no clear difference"


def _between(ordered: np.ndarray, rank: int, coverage: float) -> Estimate:
    return Estimate(float(np.median(ordered)), float(ordered[rank - 1]), float(ordered[-rank]), coverage)
