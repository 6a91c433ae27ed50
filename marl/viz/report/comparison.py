"""Compares groups of runs on every number that their closing scores hold, and lays that out as a page."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from marl.runs.statistics import TOO_FEW, Estimate, gain_of, median_of, verdict
from marl.runs.wording import score_of
from marl.viz.charts import LARGE, Chart, Series, curves, dots, trade_off
from marl.viz.report.markup import Grid, Page, Shown, Table, address, key, tag
from marl.viz.report.record import Record, as_text

RETURN = "return"
_NO_BEARING = {"seed", "quiet", "log_every", "checkpoint_seconds", "keep_checkpoints", "worker_timeout", "device"}
_NO_BEARING |= {"threads", "cluster", "wandb", "gifs", "gif_every", "eval_gifs", "gif_strip", "save_observations"}
_NO_BEARING |= {"record_megabytes"}
_HEADINGS = ["measure", "group", "seeds", "median", "interval", "gain over the first", "interval", "verdict"]

# The charts stop at these. The table has every measure and group.
MOST_CHARTS = 12
MOST_GROUPS = 40
_METHOD = (
    "Each finished run gives its closing score, on episodes that did not choose its checkpoint. Returns are per agent. "
    "A gain is the median difference between a run of the group and a run of the first. Intervals go by rank, and "
    "state the coverage that so many seeds can give. Each verdict is at 5%, with no allowance for how many there are."
)


@dataclass(frozen=True)
class Standing:
    """How one group of runs did on one measure."""

    measure: str
    group: str
    by_seed: dict[Any, float]
    baseline: "Standing | None"  # the first group's, unless this is that group

    @property
    def values(self) -> np.ndarray:
        return np.array(list(self.by_seed.values()))

    @cached_property
    def median(self) -> Estimate | None:
        return median_of(self.values) if self.by_seed else None

    @cached_property
    def gain(self) -> Estimate | None:
        if not (self.by_seed and self.baseline and self.baseline.by_seed):
            return None
        return gain_of(self.values, self.baseline.values)

    @property
    def verdict(self) -> str | None:
        if self.baseline is None:
            return None
        return TOO_FEW if (gain := self.gain) is None else verdict(gain, len(self.by_seed), len(self.baseline.by_seed))

    def row(self) -> list[str]:
        median = self.median
        gain = self.gain
        cells = [f"{median.value:.4g}", _span(median)] if median else ["none yet", ""]
        cells += [f"{gain.value:+.4g}", _span(gain)] if gain else ["", ""]
        measure = self.measure if self.baseline is None else ""  # only the first group's row names it
        return [measure, self.group, str(len(self.by_seed)), *cells, self.verdict or ""]

    def data(self) -> dict[str, Any]:
        values = self.values
        return {
            "measure": self.measure,
            "group": self.group,
            "seeds": len(values),
            "mean": float(values.mean()) if len(values) else None,
            "std": float(values.std(ddof=1)) if len(values) > 1 else None,
            **_columns("median", self.median),
            **_columns("gain", self.gain),
            "verdict": self.verdict,
        }


def _span(estimate: Estimate) -> str:
    if estimate.coverage is None:
        return ""
    return f"{estimate.low:.4g} to {estimate.high:.4g} ({int(100 * estimate.coverage + 1e-9)}%)"


def _columns(name: str, estimate: Estimate | None) -> dict[str, float | None]:
    parts = asdict(estimate) if estimate else {}
    return {name: parts.get("value")} | {f"{name}_{part}": parts.get(part) for part in ("low", "high", "coverage")}


def standings(groups: Mapping[str, list[Record]]) -> list[Standing]:
    """Return each group's standing on each measure, with the return first. Only finished runs count."""
    measured = {
        label: [(each.config.get("seed"), measures(each)) for each in runs if each.result]
        for label, runs in groups.items()
    }
    every = [own for runs in measured.values() for _, own in runs]
    result = []
    for name in dict.fromkeys([RETURN, *(name for own in every for name in own)]):
        if name.startswith("episode length") and len({own.get(name) for own in every}) == 1:
            continue
        first = None
        for label, runs in measured.items():
            values = by_seed((seed, own[name]) for seed, own in runs if name in own)
            result.append(Standing(name, label, values, first))
            first = first or result[-1]
    return result


def table_of(ranked: list[Standing]) -> Table:
    return Table("comparison", [each.row() for each in ranked], _HEADINGS, [each.data() for each in ranked])


def by_seed(runs: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    """Average the values of (seed, value) pairs by seed, since runs that repeat a seed are no further evidence."""
    values = defaultdict(list)
    for seed, value in runs:
        values[seed].append(value)
    return {seed: np.mean(each, 0) for seed, each in values.items()}


def measures(record: Record) -> dict[str, float]:
    reports = record.reports
    found = {} if record.score is None else {RETURN: record.score}
    for report in reports:
        place = f" on {report['env']}" if len(reports) > 1 else ""
        found |= {name + place: value for name, value in _measures_in(report) if place or name != RETURN}
    return found


def _measures_in(report: Mapping[str, Any]) -> Iterator[tuple[str, float]]:
    yield RETURN, score_of(report)
    yield from ((f"return of {team}", own) for team, own in report.get("returns_by_team", {}).items())
    yield from ((f"cost {name}", own["cost"]) for name, own in report.get("limits", {}).items())
    if "distance" in report:
        yield from (("distance, m", report["distance"]), ("fall rate", report["fall_rate"]))
    for name, values in report["info"].items():
        yield from ((f"info {name}, {kind}", values[kind]) for kind in ("final", "mean"))
    yield "episode length", report["length"]["mean"]


def grouped(records: list[Record]) -> dict[str, list[Record]]:
    """Runs that differ only in their seeds form a group, named by the settings in which it differs from the others."""
    groups = _grouped(records, ignoring=_NO_BEARING)
    seeds = [[record.config.get("seed") for record in members] for members in groups.values()]
    # Where a seed comes twice, one of those lesser settings is what is being compared.
    return groups if all(len(set(own)) == len(own) for own in seeds) else _grouped(records, ignoring={"seed"})


def _grouped(records: list[Record], ignoring: set[str]) -> dict[str, list[Record]]:
    names = dict.fromkeys(name for record in records for name in record.config if name not in ignoring)
    differing = [name for name in names if len({_shown(record, name) for record in records}) > 1]
    by_settings = defaultdict(list)
    for record in records:
        by_settings[tuple(f"{name} {_shown(record, name)}" for name in differing)].append(record)

    groups = defaultdict(list)
    for settings, members in by_settings.items():
        # One name can stand for several environments: a lambda's, or that of a file that was edited between runs.
        has_variants = len({record.fingerprint for record in members} - {""}) > 1
        for record in members:
            variant = [f"env variant {record.fingerprint or 'unknown'}"] if has_variants else []
            groups[", ".join([*settings, *variant]) or "all"].append(record)
    return groups


def _shown(record: Record, name: str) -> str:
    value = record.config.get(name)
    # A run resumed for some minutes ends up with a total that is a few seconds off its siblings'.
    if name == "minutes" and isinstance(value, float):
        return f"{value:.2g}" if value < 10 else str(round(value))
    return as_text(value)


def comparison_page(records: list[Record], folder: Path) -> Page:
    groups = grouped(records)
    ranked = standings(groups)
    table = table_of(ranked)
    keys = [key(index, label) for index, label in enumerate(groups)]
    keyed = [[row[0], group, *row[2:]] for row, group in zip(table.rows, itertools.cycle(keys))]
    sections = {"Return against cost": _trade_offs(groups), "Each seed": _dots(ranked), "Learning": _curves(groups)}
    return Page(
        f"{len(records)} runs compared",
        [
            tag("p", _METHOD),
            Shown(table, tag("div", replace(table, rows=keyed))),
            [[tag("h2", title), Grid(charts)] for title, charts in sections.items() if charts],
            tag("h2", "Runs"),
            _runs(groups, folder),
        ],
    )


def _dots(ranked: list[Standing]) -> list[Chart]:
    charts = []
    for measure, own in itertools.groupby(ranked, lambda each: each.measure):
        first = enumerate(itertools.islice(own, MOST_GROUPS))
        rows = {index: (each.group, each.values, median) for index, each in first if (median := each.median)}
        distinct = {value for _, values, _ in rows.values() for value in values}
        if len(distinct) > 1 or (distinct and measure == RETURN):
            unit = "return per agent" if measure == RETURN else measure
            charts.append(dots(f"seeds_{measure}", unit[0].upper() + unit[1:], unit, rows))
    return charts[:MOST_CHARTS]


def _trade_offs(groups: dict[str, list[Record]]) -> list[Chart]:
    """For each cost that has a limit, from the closing scores in the runs' first environments."""
    by_cost: dict[str, dict[int, tuple[str, float, list]]] = defaultdict(dict)
    for index, (label, members) in enumerate(itertools.islice(groups.items(), MOST_GROUPS)):
        for report in (record.reports[0] for record in members if record.result):
            for name, own in report.get("limits", {}).items():
                _, _, points = by_cost[name].setdefault(index, (label, own["limit"], []))
                points.append((own["cost"], score_of(report)))
    return [trade_off(name, rows) for name, rows in by_cost.items()]


def _curves(groups: dict[str, list[Record]]) -> list[Chart]:
    titles = {"eval_return": "Evaluation return per agent", "return": "Training return per agent"}
    shown = list(groups.items())[:MOST_GROUPS]
    teams = [each.metrics_under("eval_return_by_team/") for each in itertools.chain(*groups.values())]
    names = list(dict.fromkeys(itertools.chain(*teams)))[:4]
    # Between rivals, the mean over all agents may never move.
    titles = ({} if all(teams) else titles) | {name: f"Evaluation return of {name.partition('/')[2]}" for name in names}
    return [
        chart
        for metric, title in titles.items()
        for chart in curves(metric, title, [_band(*group, metric) for group in shown], LARGE)
    ]


def _band(label: str, members: list[Record], metric: str) -> Series:
    """The median and its interval, over the steps that all the runs cover."""
    seeds = [(each.config.get("seed"), curve) for each in members if len((curve := each.curve(metric))[0])]
    lines = [line for _, line in seeds]
    if not lines or (first := max(xs[0] for xs, _ in lines)) > (last := min(xs[-1] for xs, _ in lines)):
        return Series(label, np.zeros(0), np.zeros(0))
    steps = np.linspace(first, last, min(100, *(len(xs) for xs, _ in lines)))
    values = np.array(list(by_seed((seed, np.interp(steps, *line)) for seed, line in seeds).values()))  # [seed, step]
    medians = [median_of(at_a_step) for at_a_step in values.T]
    band = np.array([(each.low, each.high) for each in medians]).T if medians[0].coverage else None
    return Series(label, steps, np.array([each.value for each in medians]), band)


def _runs(groups: dict[str, list[Record]], folder: Path) -> Shown:
    rows: list[list[Any]] = []
    data = []
    links = []
    for label, record in ((label, record) for label, members in groups.items() for record in members):
        seed = record.config.get("seed")
        steps = record.last.get("step", 0)
        finished = record.result is not None
        if record.score is None:
            score = "none yet"
        else:
            score = f"{record.score:.4g}" if finished else f"{record.score:.4g} (unfinished)"
        rows.append([record.name, label, seed, f"{steps:,}", score])
        facts = {"run": record.name, "group": label, "seed": seed, "steps": steps, "finished": finished}
        data.append(facts | {"seconds": record.last.get("seconds")} | measures(record))
        links.append([tag("a", record.name, href=address(record.folder / "report.html", folder)), *rows[-1][1:]])
    table = Table("runs", rows, ["run", "group", "seed", "steps", "return"], data)
    return Shown(table, tag("div", replace(table, rows=links)))
