"""Random streams, one per copy, that advance together in one array operation (SplitMix64)."""

from typing import Any

import numpy as np

GOLDEN = np.uint64(0x9E3779B97F4A7C15)
FACTORS = (np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB))
SHIFTS = tuple(map(np.uint64, (30, 27, 31)))


def scramble(counter: Any) -> Any:
    """64 random bits from each uint64 of `counter`."""
    bits = (counter ^ (counter >> SHIFTS[0])) * FACTORS[0]
    bits = (bits ^ (bits >> SHIFTS[1])) * FACTORS[1]
    return bits ^ (bits >> SHIFTS[2])


class Streams:
    """What a copy draws depends on its own seed alone, never on how many copies there are."""

    def __init__(self, copies: int) -> None:
        self.counters = np.zeros(copies, np.uint64)

    def seed(self, copies: np.ndarray, seeds: np.ndarray) -> None:
        self.counters[copies] = scramble(seeds.astype(np.uint64) + GOLDEN)

    def uniform(self, copies: np.ndarray, count: int) -> np.ndarray:
        """Draw `count` numbers in [0, 1) for each of `copies`, as [copy, count]."""
        counters = self.counters[copies, None] + GOLDEN * np.arange(1, count + 1, dtype=np.uint64)
        self.counters[copies] = counters[:, -1]
        return (scramble(counters) >> np.uint64(11)).view(np.int64) * 2.0**-53
