"""A log of episodes as columns, which sort and filter in milliseconds. It follows the file as that grows."""

import json
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from marl.errors import UsageError
from marl.runs.logs import MALFORMED

BLOCK = 2**22  # bytes that are read for one page, so that a long log keeps nobody waiting
PAGE = 25  # rows
ALWAYS = ("episode", "step", "length", "return")
SOMETIMES = ("seed", "closing")
WORDS = ("end", "env")  # their columns hold a number for each word


class EpisodeTable:
    """Beside those above, its columns are `agent/NAME`, and `sum/KEY` and `final/KEY` for each key of `info`."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = threading.Lock()
        self._start_over()

    def page(self, sort: str, descending: bool, filters: Mapping[str, Any], first: int) -> dict[str, Any]:
        """A filter is a word, or the lowest and the highest value, of which either may be None."""
        with self._lock:
            self._follow()
            rows = np.flatnonzero(self._matching(filters))
            values = self._column(sort)[rows]
            order = rows[np.argsort(-values if descending else values, stable=True)]  # with missing values last
            return {
                "total": self._count,
                "matching": len(rows),
                "size": PAGE,
                "columns": list(self._columns),
                "words": {name: list(words) for name, words in self._words.items()},
                "rows": [self._row(row) for row in order[first : first + PAGE].tolist()],
                "is_partial": self._is_partial,
                "problems": self._problems(),
            }

    def _start_over(self) -> None:
        self._columns: dict[str, np.ndarray] = {}
        self._words: dict[str, dict[str, int]] = {name: {} for name in WORDS}
        self._count = self._damaged = self._read_to = 0
        self._last_line = b""
        self._is_partial = False
        self._failure = ""

    def _follow(self) -> None:
        """A last line without its end is still being written."""
        self._failure = ""
        try:
            with self._path.open("rb") as file:
                file.seek(self._read_to - len(self._last_line))
                if file.read(len(self._last_line)) != self._last_line:  # a resumed run has dropped some rows
                    self._start_over()
                    file.seek(0)
                if lines := [line for line in file.readlines(BLOCK) if line.endswith(b"\n")]:
                    self._append(self._blocks_of(lines))
                    self._read_to += sum(map(len, lines))
                    self._last_line = lines[-1]
                file.seek(self._read_to)
                self._is_partial = file.readline().endswith(b"\n")
        except OSError as error:
            self._start_over()
            self._failure = f"{self._path.name} cannot be read: {error.strerror}."

    def _blocks_of(self, lines: list[bytes]) -> list[dict[str, np.ndarray]]:
        """Lines are parsed together, and halved until any that is damaged stands alone."""
        try:
            return [self._columns_of(json.loads(b"[" + b",".join(lines) + b"]"))]
        except MALFORMED:
            if len(lines) == 1:
                self._damaged += 1
                return []
        middle = len(lines) // 2
        return self._blocks_of(lines[:middle]) + self._blocks_of(lines[middle:])

    def _columns_of(self, rows: list[dict[str, Any]]) -> dict[str, np.ndarray]:
        columns: dict[str, list] = {name: [+row[name] for row in rows] for name in ALWAYS}
        columns |= {name: [row.get(name) for row in rows] for name in SOMETIMES}
        for name, known in self._words.items():
            words = [row.get(name) or None for row in rows]
            for word in dict.fromkeys(filter(None, words)):
                known.setdefault("" + word, len(known))  # which raises unless it is text
            columns[name] = [word and known[word] for word in words]
        returns = [row["returns"] for row in rows]
        for agent in dict.fromkeys(agent for own in returns for agent in own):
            columns[f"agent/{agent}"] = [own.get(agent) for own in returns]
        infos = [row.get("info", {}) for row in rows]
        for key in dict.fromkeys(key for info in infos for key in info):
            for part in ("sum", "final"):
                columns[f"{part}/{key}"] = [info[key][part] if key in info else None for info in infos]
        return {name: np.fromiter(values, float, len(rows)) for name, values in columns.items()}

    def _append(self, blocks: list[dict[str, np.ndarray]]) -> None:
        if not blocks:
            return
        counts = [self._count, *(len(block["episode"]) for block in blocks)]
        blocks = [self._columns, *blocks]
        self._columns = {
            name: np.concatenate(
                [block.get(name, np.broadcast_to(np.nan, count)) for block, count in zip(blocks, counts, strict=True)]
            )
            for name in dict.fromkeys(name for block in blocks for name in block)
        }
        self._count = sum(counts)

    def _column(self, name: str) -> np.ndarray:
        return self._columns.get(name, np.broadcast_to(np.nan, self._count))

    def _matching(self, filters: Mapping[str, Any]) -> np.ndarray:
        matches = np.ones(self._count, bool)
        try:
            for name, wanted in filters.items():
                low, high = [self._words[name].get(wanted, -1)] * 2 if name in WORDS else wanted
                if low is not None:
                    matches &= self._column(name) >= float(low)
                if high is not None:
                    matches &= self._column(name) <= float(high)
        except MALFORMED:
            raise UsageError(f"These are not filters: {json.dumps(filters)}") from None
        return matches

    def _row(self, row: int) -> dict[str, Any]:
        values = {name: column[row].item() for name, column in self._columns.items() if np.isfinite(column[row])}
        return values | {name: list(self._words[name])[int(values[name])] for name in WORDS if name in values}

    def _problems(self) -> list[str]:
        damaged = f"Damaged lines of {self._path.name} are left out: {self._damaged:,}."
        partial = f"{self._path.name} is still being read. These are among its first {self._count:,} episodes."
        return list(filter(None, [self._failure, damaged * bool(self._damaged), partial * self._is_partial]))
