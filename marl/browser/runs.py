"""What the page is told of a run. Whatever cannot be read is named as a problem, and the rest is still given."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from marl.browser.table import EpisodeTable
from marl.config.commands import ReplayOptions
from marl.errors import UsageError
from marl.evaluation.replaying import kind_and_number, played_anew
from marl.runs.logs import read_rows
from marl.runs.migrations import read_migrated
from marl.runs.tapes import Shelf
from marl.training.reruns import TABLES, Rerun, theatre_of
from marl.viz.report.record import as_text


class BrowsedRun:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._tables = {kind: EpisodeTable(folder / f"{table}.jsonl") for kind, table in TABLES.items()}

    def overview(self) -> dict[str, Any]:
        problems = []
        about = ""
        try:
            config = read_migrated(self._folder / "config.toml")
            about = f"{as_text(config.get('algo'))} on {as_text(config.get('env'))}"
        except UsageError as error:
            problems.append(str(error))
        return {
            "about": about,
            "is_finished": (self._folder / "result.json").is_file(),
            "checkpoints": self._checkpoints(),
            **self._curves(problems),
            "problems": problems,
        }

    def episodes(self, kind: str, sort: str, descending: bool, filters: Mapping, first: int) -> dict[str, Any]:
        if kind not in self._tables:
            raise UsageError(f"Episodes are of {' or '.join(self._tables)}, not of {kind}.")
        page = self._tables[kind].page(sort, descending, filters, first)
        rows = page["rows"] = [row for row in page["rows"] if "episode" in row]
        are_recorded = Shelf(self._folder).has(kind, [int(row["episode"]) for row in rows])
        for row, is_recorded in zip(rows, are_recorded, strict=True):
            row["is_recorded"] = is_recorded
        if rows and not any("seed" in row for row in rows):
            page["problems"].append(
                "These episodes cannot be played. They have no seeds or actions, since an earlier release or a GPU "
                "collected them. A checkpoint can still play a new one."
            )
        return page

    def rerun(self, episode: str) -> Rerun:
        """An episode as `marl replay` names it, or CHECKPOINT@SEED."""
        theatre = theatre_of(self._folder, ReplayOptions())
        if "@" not in episode:
            return theatre.rerun(*kind_and_number(episode))
        checkpoint, _, seed = episode.partition("@")
        if checkpoint not in self._checkpoints() or not re.fullmatch("[0-9]{1,10}", seed) or int(seed) >= 2**31:
            raise UsageError(f"{episode} does not name one of the run's checkpoints, and a seed under 2147483648.")
        return played_anew(theatre, checkpoint, int(seed))

    def _checkpoints(self) -> list[str]:
        names = sorted(path.stem for path in self._folder.glob("checkpoints/[!.]*.safetensors"))
        return [name for name in names if not name.startswith("opponent_")]

    def _curves(self, problems: list[str]) -> dict[str, Any]:
        """The step of each row of metrics, and each metric's values there."""
        path = self._folder / "metrics.jsonl"
        try:
            lines = path.read_bytes().count(b"\n")
            rows = read_rows(self._folder, "metrics")
        except OSError as error:
            problems.append(f"{path.name} cannot be read: {error.strerror}.")
            return {"steps": [], "curves": {}}
        if len(rows) < lines:
            problems.append(f"Damaged lines of {path.name} are left out: {lines - len(rows):,}.")
        names = dict.fromkeys(name for row in rows for name in row if name != "step")
        curves = {name: [_finite(row.get(name, math.nan)) for row in rows] for name in names}
        return {"steps": [row["step"] for row in rows], "curves": curves}


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


def by_name(folders: Sequence[Path]) -> dict[str, BrowsedRun]:
    """Each is named after its folder, with a number if another is too."""
    seen: Counter[str] = Counter()
    runs = {}
    for folder in dict.fromkeys(folder.resolve() for folder in folders):
        name = folder.name.encode(errors="replace").decode()  # a file's name may not be Unicode
        seen[name] += 1
        runs[name if seen[name] == 1 else f"{name} ({seen[name]})"] = BrowsedRun(folder)
    return runs
