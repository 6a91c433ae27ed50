"""report.html, which is one file with no scripts that works offline; and its figures and tables as files."""

import itertools
import os
import re
from collections.abc import Sequence
from pathlib import Path

from marl.errors import UsageError
from marl.runs.folder import existing, write_text
from marl.viz.charts import Chart
from marl.viz.report.comparison import comparison_page
from marl.viz.report.markup import Page
from marl.viz.report.record import Record
from marl.viz.report.single import run_page


def write_report(folders: Sequence[Path], path: Path) -> Page:
    records = [Record.read(folder) for folder in folders]
    page = run_page(records[0], path.parent) if len(records) == 1 else comparison_page(records, path.parent)
    write_text(path, page.html())
    return page


def report(runs: Sequence[str | os.PathLike], out: str | os.PathLike | None, export: str | None) -> Path:
    """Carry out `marl report`, and return the path of the page."""
    folders = list({folder.resolve(): folder for folder in map(existing, runs)}.values())
    path = folders[0] / "report.html" if len(folders) == 1 else Path("comparison.html")
    path = path if out is None else Path(out).expanduser()
    if path.suffix not in (".html", ".htm"):
        raise UsageError(f"--out must name an .html file, not {path}.")
    try:
        if export is not None:
            Path(export).expanduser().mkdir(parents=True, exist_ok=True)
        page = write_report(folders, path)
        if export is not None:
            _export(page, Path(export).expanduser())
    except OSError as error:
        raise UsageError(f"Cannot write {error.filename or path}: {error.strerror}.") from None
    return path


def _export(page: Page, folder: Path) -> None:
    taken = set()
    for part in page.exports():
        stem = re.sub(r"[^a-z0-9]+", "_", part.name.lower()).strip("_")[:100]  # it may hold a user's words
        names = (f"{stem}_{number}" if number > 1 else stem for number in itertools.count(1))
        name = next(name for name in names if (type(part), name) not in taken)
        taken.add((type(part), name))
        if isinstance(part, Chart):
            part.save(folder / f"{name}.pdf", folder / f"{name}.png")
        else:
            write_text(folder / f"{name}.csv", part.csv())
            write_text(folder / f"{name}.tex", part.latex())
