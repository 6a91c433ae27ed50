"""The page for several runs. Those that differ only in their seeds form a group."""

from collections import defaultdict
from pathlib import Path

import numpy as np

from marl.runs.report.charts import Series, interval_chart, key, line_chart
from marl.runs.report.markup import address, page, table, tag
from marl.runs.report.record import Record
from marl.runs.report.single import as_text
from marl.runs.statistics import bootstrap_interval, interquartile_mean

_NO_BEARING = {
    "seed",
    "quiet",
    "log_every",
    "checkpoint_seconds",
    "keep_checkpoints",
    "worker_timeout",
    "device",
    "threads",
}
_NO_BEARING |= {"gifs", "gif_every", "eval_gifs", "gif_strip", "save_observations"}
_METHOD = (
    "A run's score is its best checkpoint's mean return per agent, on seeds that did not choose it. A group's is the "
    "interquartile mean over its runs, with a 95% bootstrap interval. With few seeds, that interval is too narrow."
)


def comparison_page(records: list[Record], folder: Path) -> str:
    groups, summaries, rows = grouped(records), [], []
    for index, (label, members) in enumerate(groups.items()):
        scores = np.array([record.score for record in members if record.score is not None])
        middle, interval = interquartile_mean(scores), bootstrap_interval(scores, interquartile_mean)
        summaries.append((scores, middle, interval))
        span = f"{interval[0]:.4g} to {interval[1]:.4g}" if interval else "needs two seeds"
        rows.append([key(index, label), len(scores), f"{middle:.4g}" if len(scores) else "none yet", span])

    figures = [interval_chart("Score of each run", summaries)] if all(len(each[0]) for each in summaries) else []
    for metric, title in (("eval_return", "Evaluation return, by step"), ("return", "Training return, by step")):
        figures += line_chart(title, [_band(label, members, metric) for label, members in groups.items()], 540, 240)
    runs = [_run_row(record, label, folder) for label, members in groups.items() for record in members]
    return page(
        f"{len(records)} runs compared",
        tag("p", _METHOD),
        table(rows, ["group", "runs", "interquartile mean", "95% interval"]),
        tag("h2", "Scores and learning"),
        tag("div", figures, class_="grid wide"),
        tag("h2", "Runs"),
        table(runs, ["run", "group", "seed", "steps", "score"]),
    )


def grouped(records: list[Record]) -> dict[str, list[Record]]:
    """Each group is named by the settings in which the runs differ."""
    names = dict.fromkeys(name for record in records for name in record.config if name not in _NO_BEARING)
    differing = [name for name in names if len({_shown(record, name) for record in records}) > 1]
    groups = defaultdict(list)
    for record in records:
        groups[", ".join(f"{name} {_shown(record, name)}" for name in differing) or "all"].append(record)
    return groups


def _shown(record: Record, name: str) -> str:
    value = record.config.get(name)
    # A run resumed for some minutes ends up with a total that is a few seconds off its siblings'.
    return f"{value:.2g}" if name == "minutes" and isinstance(value, float) else as_text(value)


def _band(label: str, members: list[Record], metric: str) -> Series:
    """Over the steps that all the runs cover."""
    curves = [curve for record in members if len((curve := record.curve(metric))[0])]
    if not curves or (first := max(xs[0] for xs, _ in curves)) > (last := min(xs[-1] for xs, _ in curves)):
        return Series(label, np.zeros(0), np.zeros(0))
    steps = np.linspace(first, last, min(100, *(len(xs) for xs, _ in curves)))
    values = np.stack([np.interp(steps, *curve) for curve in curves], -1)  # [step, run]
    band = bootstrap_interval(values, interquartile_mean)
    return Series(label, steps, interquartile_mean(values), None if band is None else np.array(band))


def _run_row(record: Record, label: str, folder: Path) -> list:
    link = tag("a", record.name, href=address(record.folder / "report.html", folder))
    score = "none yet" if record.score is None else f"{record.score:.4g}" + " (unfinished)" * (record.result is None)
    return [link, label, record.config.get("seed"), f"{record.last.get('step', 0):,}", score]
