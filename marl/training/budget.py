"""How far a run has come, and when periodic work is due."""

import math
import time


class Budget:
    """Steps, minutes or both: whichever runs out first."""

    def __init__(self, steps: int | None, minutes: float | None) -> None:
        self._steps, self._seconds = steps, None if minutes is None else 60 * minutes
        self._start = time.monotonic()
        self.steps = 0

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._start

    @property
    def seconds_left(self) -> float:
        return math.inf if self._seconds is None else self._seconds - self.seconds

    @property
    def progress(self) -> float:
        """From 0 to 1."""
        return self.progress_at(self.steps)

    def progress_at(self, steps: int) -> float:
        by_steps = steps / self._steps if self._steps else 0.0
        return min(1.0, max(by_steps, self.seconds / self._seconds if self._seconds else 0.0))

    def at_most(self, steps: int) -> int:
        """`steps`, or as many as are left."""
        return steps if self._steps is None else min(steps, self._steps - self.steps)


class Interval:
    """Comes due every `steps` steps or, without those, `times` times over the budget."""

    def __init__(self, budget: Budget, steps: int | None, times: int) -> None:
        self._budget, self._steps, self._times = budget, steps, times
        self._passed = 0

    def due(self) -> bool:
        passed = self._budget.steps // self._steps if self._steps else int(self._budget.progress * self._times)
        due, self._passed = passed > self._passed, passed
        return due
