"""What two sides bargain over: issues with several values each, and what every value is worth to each side.

Lewis et al. (2017), Deal or no deal? End-to-end learning for negotiation dialogues, arXiv:1706.05125
"""

import functools
import itertools
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from marl.errors import UsageError

ISSUES = (1, 5)  # at least, and at most
VALUES = (2, 10)
LONE_VALUES = 100  # at most, if there is only one issue
OUTCOMES = (20, 1000)
MOST_RESERVED = 0.5
POINTS = 10  # that the whole pool is worth to each side, in Deal or No Deal
ITEMS = 3  # kinds
POOL = (5, 7)


@dataclass(frozen=True)
class Scenario:
    """An outcome is a value for each issue, and its utility is the sum of their worths."""

    sizes: np.ndarray  # [issue]: how many values it has
    worths: np.ndarray  # [side, issue, value], and zero past an issue's last
    reservations: np.ndarray  # [side]: what each gets if they do not agree

    @functools.cached_property
    def outcomes(self) -> np.ndarray:
        """[outcome, issue]"""
        return every_outcome(self.sizes.tolist())

    @functools.cached_property
    def utilities(self) -> np.ndarray:
        """[side, outcome]"""
        return self.worths[:, np.arange(len(self.sizes)), self.outcomes].sum(2, np.float32)


def every_outcome(sizes: Sequence[int]) -> np.ndarray:
    """[outcome, issue]"""
    return np.indices(sizes).reshape(len(sizes), -1).T.copy()


def frontier_of(utilities: np.ndarray) -> np.ndarray:
    """[side, point]: the utilities of the Pareto-optimal outcomes, from the first side's best to the second's."""
    ordered = utilities[:, np.lexsort(-utilities[::-1])]
    best_before = np.maximum.accumulate(np.r_[-np.inf, ordered[1, :-1]])
    return ordered[:, ordered[1] > best_before]


def is_dominated(utilities: np.ndarray, by: np.ndarray | None = None) -> np.ndarray:
    """[outcome] bool: another is better for one side, and as good for the other. Both are [side, outcome]."""
    gains = (utilities if by is None else by)[:, None] - utilities[..., None]
    return ((gains >= 0).all(0) & (gains > 0).any(0)).any(1)


def drawn(rng: np.random.Generator, issues: int | None, values: int | None) -> Scenario:
    """Each side's best outcome is worth 1 to it, and its worst 0. How far they are opposed is drawn too."""
    sizes = _sizes(rng, issues, values)
    is_real = np.arange(sizes.max()) < sizes[:, None]
    first, unrelated = rng.random((2, *is_real.shape))
    opposition = rng.random()
    tastes = np.stack([first, opposition * (1 - first) + (1 - opposition) * unrelated])
    tastes = (tastes - tastes.min(2, where=is_real, initial=1, keepdims=True)) * is_real
    tastes = (tastes / tastes.max(2, keepdims=True)) ** np.exp(rng.normal(-0.2, 0.4, (2, len(sizes), 1)))
    weights = rng.dirichlet(np.full(len(sizes), 2.0), 2)
    return Scenario(sizes, tastes * weights[..., None], rng.uniform(-0.1, MOST_RESERVED, 2).clip(0).astype(np.float32))


def _sizes(rng: np.random.Generator, issues: int | None, values: int | None) -> np.ndarray:
    """Whichever is not given is drawn, until the outcomes are neither very few nor very many."""
    for _ in range(100):
        count = issues or rng.integers(ISSUES[0], ISSUES[1] + 1)
        most = LONE_VALUES if count == 1 else VALUES[1]
        sizes = np.full(count, values) if values else rng.integers(VALUES[0], most + 1, count)
        if OUTCOMES[0] <= sizes.prod() <= OUTCOMES[1]:
            return sizes
    return np.full(issues or 1, values or VALUES[0])


def split_of(pool: np.ndarray, values: np.ndarray) -> Scenario:
    """Deal or No Deal. An issue is how many of one kind of item the first side takes. `values` is [side, kind]."""
    taken = np.arange(pool.max() + 1)
    is_real = taken <= pool[:, None]
    shares = np.stack([taken * is_real, (pool[:, None] - taken) * is_real])
    return Scenario(pool + 1, shares * values[..., None], np.zeros(2, np.float32))


@functools.cache
def valuations(pool: tuple[int, ...]) -> np.ndarray:
    """[valuation, kind]: every one by which that pool is worth its points."""
    every = np.array(list(itertools.product(range(POINTS + 1), repeat=len(pool))))
    return every[every @ pool == POINTS]


def could_meet(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Of valuations [..., kind]: every kind is worth something to someone, and some kind to both."""
    return (first + second > 0).all(-1) & (first * second > 0).any(-1)


@functools.cache
def every_split() -> np.ndarray:
    """[instance, pool and each side's values, kind]: all that the rules of Deal or No Deal allow."""
    pools = [pool for pool in itertools.product(range(1, POOL[1]), repeat=ITEMS) if POOL[0] <= sum(pool) <= POOL[1]]
    every = np.array([(pool, *pair) for pool in pools for pair in itertools.product(valuations(pool), repeat=2)])
    return every[could_meet(every[:, 1], every[:, 2])]


def read_splits(path: str | os.PathLike) -> np.ndarray:
    """As `every_split`, from OpenSpiel's format. A line is like `1,2,3 8,1,0 4,0,2`, or has names too."""
    try:
        lines = Path(path).expanduser().read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeError, TypeError) as error:
        raise UsageError(f"Cannot read the instances in {path}: {error}.") from None
    instances = [_instance(line, f"Line {number} of {path}") for number, line in enumerate(lines, 1) if line.strip()]
    if not instances:
        raise UsageError(f"{path} holds no instances.")
    return np.array(instances)


def _instance(line: str, where: str) -> np.ndarray:
    try:
        instance = np.array(re.findall(r"[-.\d]+", line), int).reshape(3, ITEMS)
    except (ValueError, OverflowError):
        raise UsageError(
            f"{where} must be a pool and two valuations, such as 1,2,3 8,1,0 4,0,2, not {line!r}."
        ) from None
    pool = instance[0]
    if not (
        pool.min() > 0 and instance.min() >= 0 and instance.max() <= POINTS and (instance[1:] @ pool == POINTS).all()
    ):
        raise UsageError(f"{where} needs from 1 to {POINTS} of each item, worth {POINTS} in all to each side.")
    return instance
