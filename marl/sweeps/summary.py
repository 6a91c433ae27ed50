"""What a sweep says in the terminal, and the table that it leaves."""

import json
from pathlib import Path

from marl.config.files import FORMAT_VERSION
from marl.config.layers import spelled
from marl.errors import say
from marl.runs.folder import write_text
from marl.runs.job import LOG
from marl.sweeps.plan import Plan
from marl.sweeps.sources import Source, Trial
from marl.training.console import Console, in_columns
from marl.viz.report.comparison import grouped, standings, table_of
from marl.viz.report.record import Record

CSV = "comparison.csv"
JSON = "comparison.json"
TABLES = (CSV, JSON)
_PASSING = ("note: Interrupted", "note: Compiling")  # notes that are stale once a run is over


def opening(plan: Plan, trials: list[Trial], folder: Path) -> dict[str, str]:
    settled = sum(trial.state != "waiting" for trial in trials)
    return {
        "search" if plan.options.search else "grid": " ".join(plan.options.search or plan.options.grid) or "seeds only",
        "runs": f"{plan.size}, of which {settled} are over" if settled else str(plan.size),
        "folder": str(folder),
    }


def announce(trial: Trial, source: Source, plan: Plan, console: Console) -> None:
    log = trial.folder / LOG
    lines = log.read_text(encoding="utf-8", errors="replace").strip().splitlines() if log.is_file() else []
    for line in lines:
        if line.startswith("note: ") and not line.startswith(_PASSING):
            console.notice(line.removeprefix("note: "))
    if trial.state == "failed":
        errors = [line for line in lines if line.startswith("error: ")]
        say(f"{trial.folder.name} failed: {(errors or lines or ['it was killed'])[-1]} (see {log})")
        return
    outcome = f"{Record.read(trial.folder).score:.4g}" if trial.state == "done" else trial.state
    settled = sum(each.state != "waiting" for each in source.trials)
    flags = _flags(trial) if plan.options.search else ""
    console.line(f"{settled}/{plan.size}  {trial.folder.name}  {outcome}  {flags}")


def finished(plan: Plan, trials: list[Trial]) -> list[Trial]:
    """Return the finished trials, grouped in the grid's order, since gains are measured over the first group."""
    points = [] if plan.options.search else list(plan.samples())
    groups = [trials[first :: len(points)] for first in range(len(points))] or [trials]
    done = [[trial for trial in group if trial.state == "done"] for group in groups]
    if not done[0] and any(done):
        say("No run of the first combination finished, so gains are over the next one that did.")
    return [trial for group in done for trial in group]


def conclude(plan: Plan, done: list[Trial], folder: Path) -> str:
    """Writes the table, and returns what to print."""
    records = [Record.read(trial.folder) for trial in done]
    ranked = standings(grouped(records))
    table = table_of(ranked)
    data = [each.data() | {"by_seed": each.by_seed} for each in ranked]
    write_text(folder / CSV, table.csv())
    write_text(folder / JSON, json.dumps({"format_version": FORMAT_VERSION, "rows": data}, indent=1))
    if plan.options.search:
        score, best = max(((record.score or 0.0, index) for index, record in enumerate(records)))
        rows: list = [
            ["best", f"{done[best].folder.name}, {score:.4g}: {_flags(done[best])}"],
            ["to check it", f"marl sweep --config {done[best].folder / 'config.toml'} --seed 100"],
        ]
    else:
        rows = [table.headings, *table.rows]
    return f"\n{in_columns(rows)}\n\nreport  {folder / 'report.html'}\ntable   {folder / CSV}"


def _flags(trial: Trial) -> str:
    return " ".join(spelled(name, value) for name, value in trial.point.items())
