"""The streams of marl.envs.streams, drawn from inside a kernel."""

from statistics import NormalDist

import numpy as np

from marl.envs import streams
from marl.envs.streams import GOLDEN
from marl.tasks.walker.lanes import inline, kernel

# Sensor noise is looked up by quantile, which is far cheaper than a logarithm and a cosine for each number.
QUANTILES = np.array([NormalDist().inv_cdf((k + 0.5) / 2**16) for k in range(2**16)], np.float32)
PER_DRAW = 4  # quantiles in 64 bits

_scramble = inline(streams.scramble)


@inline
def seeded(seed: int) -> np.uint64:
    """Return the counter at which the stream of this seed starts."""
    return _scramble(np.uint64(seed) + GOLDEN)


@inline
def after(counter: np.uint64, draws: int) -> np.uint64:
    return counter + GOLDEN * np.uint64(draws)


@inline
def uniform(counter: np.uint64, skipped: int) -> np.float64:
    return np.int64(_scramble(after(counter, skipped + 1)) >> np.uint64(11)) * 2.0**-53


@kernel
def draw_normals(counters: np.ndarray, copies: np.ndarray, quantiles: np.ndarray, out: np.ndarray) -> None:
    """Fill a row of `out` for each of `copies`."""
    for row in range(len(copies)):
        for draw in range(out.shape[1] // PER_DRAW):
            counters[copies[row]] += GOLDEN
            bits = _scramble(counters[copies[row]])
            for part in range(PER_DRAW):
                out[row, PER_DRAW * draw + part] = quantiles[np.uint16(bits >> np.uint64(16 * part))]
