"""How far a run has come, and when periodic work is due."""

import contextlib
import math
import time
from collections.abc import Iterator


class Budget:
    """A run's limit in steps, in minutes or in both. It is spent when either runs out."""

    def __init__(self, steps: int | None, minutes: float | None) -> None:
        self._steps = steps
        self._seconds = None if minutes is None else 60 * minutes
        self._start = time.monotonic()
        self.steps = 0

    def start(self, seconds_spent: float) -> None:
        self._start = time.monotonic() - seconds_spent

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._start

    @property
    def seconds_left(self) -> float:
        return math.inf if self._seconds is None else self._seconds - self.seconds

    @property
    def progress(self) -> float:
        """The share of the budget that is spent, from 0 to 1."""
        return self.progress_at(self.steps)

    def progress_at(self, steps: float) -> float:
        by_steps = steps / self._steps if self._steps else float(self._steps == 0)
        return min(1.0, max(by_steps, self.seconds / self._seconds if self._seconds else 0.0))

    def at_most(self, steps: int) -> int:
        """Return `steps`, or the steps that are left if those are fewer."""
        return steps if self._steps is None else min(steps, self._steps - self.steps)


class Interval:
    """Comes due every `steps` steps or, without those, `times` times over the budget."""

    def __init__(self, budget: Budget, steps: int | None, times: int) -> None:
        self._budget = budget
        self._steps = steps
        self._times = times
        self._passed = self._count()

    def due(self) -> bool:
        before = self._passed
        self._passed = self._count()
        return self._passed > before

    def _count(self) -> int:
        return self._budget.steps // self._steps if self._steps else int(self._budget.progress * self._times)


class Clock:
    """Adds up the seconds spent on each task. The time of a task inside another counts only for the inner one."""

    def __init__(self) -> None:
        self.totals = dict.fromkeys(("collect", "update", "evaluate", "save"), 0.0)
        self.last = 0.0  # of the task that ended last

    @contextlib.contextmanager
    def timing(self, task: str) -> Iterator[None]:
        start = time.perf_counter() - sum(self.totals.values())
        try:
            yield
        finally:
            self.last = time.perf_counter() - sum(self.totals.values()) - start
            self.totals[task] += self.last
