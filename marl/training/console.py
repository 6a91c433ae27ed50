"""What a run says in the terminal."""

import sys
import time
from collections.abc import Iterable, Mapping, Sequence

from rich.console import Console as RichConsole
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from marl.errors import say

SECONDS_BETWEEN_LINES = 10


class Console:
    """A progress bar on a terminal, and plain lines elsewhere."""

    def __init__(self, quiet: bool) -> None:
        self._quiet = quiet
        self._said = set[str]()
        self._bar: Progress | None = None
        self._last_line = -float(SECONDS_BETWEEN_LINES)

    def table(self, rows: Mapping[str, str]) -> None:
        if not self._quiet:
            _show(in_columns(rows.items()) + "\n")

    def line(self, text: str) -> None:
        if not self._quiet:
            _show(text.rstrip())

    def notice(self, text: str) -> None:
        """Said once, even when quiet."""
        if text not in self._said:
            self._said.add(text)
            say(text)

    def progress(self, done: float, steps: int, scores: Mapping[str, float]) -> None:
        if self._quiet:
            return
        text = "  ".join([f"{steps:,} steps", *(f"{name} {score:.4g}" for name, score in scores.items())])
        if sys.stdout.isatty():
            if self._bar is None:
                columns = (
                    BarColumn(20),
                    TaskProgressColumn(),
                    TimeElapsedColumn(),
                    TextColumn("{task.description}", markup=False),  # a team's name may have brackets
                )
                self._bar = Progress(*columns, console=RichConsole(), refresh_per_second=2)
                self._bar.add_task("", total=1)
                self._bar.start()
            self._bar.update(self._bar.task_ids[0], completed=done, description=text)
        elif done >= 1 or time.monotonic() - self._last_line >= SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            _show(f"{done:4.0%}  {text}")

    def end_progress(self) -> None:
        if self._bar is not None:
            self._bar.stop()
        self.line("")


def in_columns(table: Iterable[Sequence[str]]) -> str:
    """A line for each row, with its cells lined up. A row with no cells is a blank line."""
    rows = list(table)
    widths = [max(map(len, column)) for column in zip(*filter(None, rows), strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _show(text: str) -> None:
    print(text, flush=True)
