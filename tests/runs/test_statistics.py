import numpy as np
import pytest
from scipy import stats

from marl.runs.statistics import TOO_FEW, Estimate, gain_of, mean_interval, median_of, verdict

SWEEPS = 600
SHAPES = {
    "normal": lambda rng, size: rng.normal(size=size),
    "long tail": lambda rng, size: -rng.lognormal(size=size),
    "some seeds fail": lambda rng, size: (rng.random(size) > 0.3) + 0.05 * rng.normal(size=size),
    "always fails": lambda rng, size: 0.001 * rng.normal(size=size),
}
PAIRS = [("normal", "normal"), ("normal", "always fails"), ("long tail", "normal"), ("some seeds fail", "always fails")]


def holds(intervals, truth, coverage):
    """Unless it misses more often than chance would let it, once in a thousand."""
    misses = sum(not low <= truth <= high for low, high in intervals)
    return stats.binom.sf(misses - 1, len(intervals), 1 - coverage) > 1e-3


@pytest.mark.parametrize(
    ("seeds", "others", "coverage"),
    [(3, 3, 0.75), (4, 4, 0.875), (5, 5, 0.9375), (6, 6, 0.95), (9, 3, 0.75), (9, 9, 0.95), (17, 30, 0.95)],
)
def test_intervals_hold_the_coverage_that_they_state_whatever_the_scores_are_like(seeds, others, coverage):
    rng = np.random.default_rng(0)
    for ours, theirs in ([SHAPES[name] for name in pair] for pair in PAIRS):
        scores, baselines = ours(rng, (SWEEPS, seeds)), theirs(rng, (SWEEPS, others))
        gains, medians = list(map(gain_of, scores, baselines)), list(map(median_of, scores))
        assert {gain.coverage for gain in gains} == {coverage}
        many, rivals = ours(rng, 200_000), theirs(rng, 200_000)
        assert holds([(gain.low, gain.high) for gain in gains], np.median(many - rivals), coverage)
        assert holds([(median.low, median.high) for median in medians], np.median(many), medians[0].coverage)


@pytest.mark.parametrize("seeds", [3, 5])
def test_students_interval_fails_that_check_where_some_seeds_fail(seeds):
    scores = SHAPES["some seeds fail"](np.random.default_rng(0), (SWEEPS, seeds))
    assert not holds(list(map(mean_interval, scores)), 0.7, 0.95)


def verdicts(seeds, shape, shift=0.0):
    scores, baselines = SHAPES[shape](np.random.default_rng(1), (2, SWEEPS, seeds))
    return np.array([verdict(gain, seeds, seeds) for gain in map(gain_of, scores + shift, baselines)])


@pytest.mark.parametrize("seeds", [4, 5, 10])
def test_a_verdict_seldom_finds_a_gain_that_is_not_there_and_finds_a_large_one(seeds):
    assert all((verdicts(seeds, shape) != "no clear difference").mean() < 0.05 for shape in SHAPES)
    assert (verdicts(seeds, "normal", 4) == "higher").mean() > 0.9
    assert (verdicts(seeds, "normal", -4) == "lower").mean() > 0.9


@pytest.mark.parametrize("seeds", range(1, 7))
@pytest.mark.parametrize("others", range(3, 6))
def test_there_are_too_few_seeds_where_no_exact_test_could_tell(seeds, others):
    scores, baseline = 100.0 + np.arange(seeds), np.arange(others)
    can_tell = seeds >= 3 and stats.mannwhitneyu(scores, baseline, method="exact").pvalue <= 0.05
    assert verdict(gain_of(scores, baseline), seeds, others) == ("higher" if can_tell else TOO_FEW)


def test_intervals_by_hand():
    assert median_of(np.arange(10.0)[::-1]) == Estimate(4.5, 1, 8, 0.95)  # the sign test's table: second from each end
    assert median_of(np.array([1.0, 4])) == Estimate(2.5) == gain_of(np.array([2.0, 5]), np.ones(9))
    assert verdict(gain_of(np.full(5, 0.1 + 0.2), np.full(5, 0.3)), 5, 5) == "no clear difference"
    assert mean_interval(np.array([1.0, 2, 3])) == pytest.approx([2 - 4.3027 / 3**0.5, 2 + 4.3027 / 3**0.5], abs=1e-4)
    assert mean_interval(np.array([1.0])) is None
