"""A run's tables, each a file with a row of JSON on every line, and its TensorBoard logs."""

import contextlib
import functools
import json
import math
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from marl.errors import say
from marl.runs.wording import in_words

TABLES = ("metrics", "episodes", "evaluations", "evaluation_episodes")
BINS = 30
# The errors that come from reading JSON whose shape is not the one that we wrote.
MALFORMED = (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError)
_say_once = functools.cache(say)


def read_rows(folder: Path, table: str) -> list[dict[str, Any]]:
    return [row for row, _ in _whole_rows(folder / f"{table}.jsonl") if row]


def episode_row(folder: Path, table: str, number: int) -> dict[str, Any]:
    """Found without reading the rest. It is {} if there is none, or if it is damaged."""
    path = folder / f"{table}.jsonl"
    start = b'{"episode": %d,' % number
    if path.is_file():
        with path.open("rb") as file:
            for line_number, line in enumerate(file, 1):
                if line.startswith(start) and line.endswith(b"\n"):
                    return _row_in(line, path, line_number)
    return {}


def _whole_rows(path: Path) -> Iterator[tuple[dict[str, Any], int]]:
    """Yield each row with its length in bytes. A row that is damaged, or that a crash left half written, is {}."""
    if path.is_file():
        with path.open("rb") as file:
            for number, line in enumerate(file, 1):
                yield (_row_in(line, path, number) if line.endswith(b"\n") else {}), len(line)


def _row_in(line: bytes, path: Path, number: int) -> dict[str, Any]:
    try:
        row = json.loads(line)
        if path.stem == "evaluations":
            # Using every part of the row raises if one is missing or has the wrong type.
            _ = in_words(row), +row["endings"]["terminated"]
        if path.stem == "metrics":
            _ = [value + 0.0 for value in row.values()]  # raises unless all are numbers
        if type(row["step"]) is int and math.isfinite(row["step"] + row.get("seconds", 0)):
            return row
    except MALFORMED:
        pass
    _say_once(f"Line {number} of {path} is damaged, and is left out.")
    return {}


class Board(Protocol):
    """Somewhere to watch the metrics."""

    def write(self, step: int, metrics: Mapping[str, float], histograms: Mapping[str, np.ndarray]) -> None: ...

    def close(self) -> None: ...


class Logs:
    """A run's open logs. Opening them drops all that came after `step`, since a resumed run takes those steps again."""

    def __init__(self, folder: Path, step: int, mirrors: Sequence[Board] = ()) -> None:
        self._files = {}
        for table in TABLES:
            path = folder / f"{table}.jsonl"
            seen = 0
            kept = 0
            for row, size in _whole_rows(path):
                seen += size
                kept = seen if row.get("step", math.inf) <= step else kept
            self._files[table] = path.open("ab", buffering=0)
            self._files[table].truncate(kept)
        self._boards: list[Board] = [_TensorBoard(folder / "tensorboard", step), *mirrors]

    def write(self, table: str, rows: Iterable[Mapping[str, Any]]) -> None:
        data = memoryview("".join(json.dumps(row) + "\n" for row in rows).encode())
        while data:  # only a nearly full disk takes less than all of it
            data = data[self._files[table].write(data) :]

    def write_metrics(self, step: int, metrics: Mapping[str, float], histograms: Mapping[str, np.ndarray]) -> None:
        self.write("metrics", [{"step": step, **metrics}])
        for board in self._boards:
            board.write(step, metrics, histograms)

    def close(self) -> None:
        for file in self._files.values():
            file.close()
        for board in self._boards:
            board.close()


class _TensorBoard:
    """Writes each of tensorboardX's records at once.

    Its SummaryWriter queues them, and a crash would lose the queue.
    """

    def __init__(self, folder: Path, step: int) -> None:
        from tensorboardX.proto.event_pb2 import Event, SessionLog
        from tensorboardX.record_writer import RecordWriter

        folder.mkdir(exist_ok=True)
        earlier = len(list(folder.glob("events.out.tfevents.*")))  # TensorBoard reads the files in name order
        self._records = RecordWriter(str(folder.resolve() / f"events.out.tfevents.{earlier:010d}.marl"))
        self._add(Event(file_version="brain.Event:2"))
        self._add(Event(step=step + 1, session_log=SessionLog(status=SessionLog.START)))  # hides later steps

    def write(self, step: int, metrics: Mapping[str, float], histograms: Mapping[str, np.ndarray]) -> None:
        from tensorboardX.proto.event_pb2 import Event

        event = Event(step=step)
        for name, value in metrics.items():
            event.summary.value.add(tag=name, simple_value=value)
        for name, values in histograms.items():
            values = values.astype(float)
            counts, edges = np.histogram(values, BINS)
            totals = {"num": values.size, "sum": values.sum(), "sum_squares": values @ values}
            buckets = {"bucket_limit": edges.tolist(), "bucket": [0, *counts.tolist()]}
            event.summary.value.add(tag=name, histo={"min": values.min(), "max": values.max(), **totals, **buckets})
        self._add(event)

    def close(self) -> None:
        with contextlib.suppress(OSError):  # a full disk has been reported already
            self._records.close()

    def _add(self, event: Any) -> None:
        event.wall_time = time.time()
        self._records.write(event.SerializeToString())
        self._records.flush()
