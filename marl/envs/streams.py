"""Random streams, one per copy, that advance together in one array operation (SplitMix64)."""

import numpy as np

GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def scramble(counter: np.ndarray) -> np.ndarray:
    """64 random bits from each uint64 of `counter`."""
    bits = (counter ^ (counter >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


class Streams:
    """What a copy draws depends on its own seed alone, never on how many copies there are."""

    def __init__(self, copies: int) -> None:
        self.counters = np.zeros(copies, np.uint64)

    def seed(self, copies: np.ndarray, seeds: np.ndarray) -> None:
        self.counters[copies] = scramble(seeds.astype(np.uint64) + GOLDEN)

    def bits(self, copies: np.ndarray, count: int) -> np.ndarray:
        """[copy, count] of uint64."""
        counters = self.counters[copies, None] + GOLDEN * np.arange(1, count + 1, dtype=np.uint64)
        self.counters[copies] = counters[:, -1]
        return scramble(counters)

    def uniform(self, copies: np.ndarray, count: int) -> np.ndarray:
        """[copy, count] in [0, 1)."""
        return (self.bits(copies, count) >> np.uint64(11)).view(np.int64) * 2.0**-53
