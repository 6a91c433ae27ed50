"""Summaries of a few noisy scores."""

from collections.abc import Callable
from typing import Any

import numpy as np

RESAMPLES = 1000


def interquartile_mean(values: np.ndarray, axis: int = -1) -> Any:
    """The mean of the middle half. A value that straddles a quartile counts in part."""
    ordered = np.sort(np.moveaxis(np.asarray(values, float), axis, -1))
    edges = np.linspace(0, 1, ordered.shape[-1] + 1).clip(0.25, 0.75)
    return ordered @ (2 * np.diff(edges))


def gain_interval(scores: np.ndarray, baseline: np.ndarray) -> list[float] | None:
    """The 95% bootstrap interval of the difference between two groups' interquartile means."""
    if min(len(scores), len(baseline)) < 2:
        return None
    rng = np.random.default_rng(0)
    ours, theirs = (interquartile_mean(rng.choice(group, (RESAMPLES, len(group)))) for group in (scores, baseline))
    return np.percentile(ours - theirs, [2.5, 97.5]).tolist()


def bootstrap_interval(values: np.ndarray, statistic: Callable[..., Any]) -> list[Any] | None:
    """The 95% percentile interval of `statistic` over the last axis. One value has none."""
    if (count := values.shape[-1]) < 2:
        return None
    rng = np.random.default_rng(0)
    estimates = [statistic(values[..., rng.integers(count, size=(50, count))], axis=-1) for _ in range(RESAMPLES // 50)]
    return np.percentile(np.concatenate(estimates, -1), [2.5, 97.5], axis=-1).tolist()
