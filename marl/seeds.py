"""The seeds of the parts of a run, all derived from its one."""

import contextlib
import random
import sys
from collections.abc import Iterator
from enum import IntEnum

import numpy as np


class Purpose(IntEnum):
    """A key for `derive_seed`, so that no two parts of a run share their random numbers."""

    WEIGHTS = 0
    COPIES = 1
    ACTING = 2
    LEARNING = 3
    EVALUATION = 4
    FINAL_SCORE = 5
    NORMALISER_WARMUP = 6
    SAMPLE = 7
    INSPECTION = 8
    SELF_PLAY = 9
    GLOBALS = 10
    EXPLOITING = 11
    IMITATION = 12
    PROBING = 13


def derive_seed(*keys: int) -> int:
    """One seed from several; different keys give unrelated seeds."""
    return int(np.random.SeedSequence([len(keys), *keys]).generate_state(1, np.uint64)[0] >> np.uint64(1))


@contextlib.contextmanager
def seeded_globals(seed: int) -> Iterator[None]:
    """For environments that draw from the global generators of Python, numpy or torch, or that seed them.

    Inside, those follow `seed`. Afterwards they are as they were, so nothing else notices what was drawn.
    """
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        random.seed(seed)
        stack.callback(np.random.set_state, np.random.get_state(legacy=False))
        np.random.seed(seed % 2**32)
        if (torch := sys.modules.get("torch")) is not None:
            stack.callback(torch.set_rng_state, torch.get_rng_state())
            torch.default_generator.manual_seed(seed)
        yield
