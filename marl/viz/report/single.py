"""The page for one run."""

from pathlib import Path
from typing import Any

import numpy as np

from marl.runs.wording import in_words, verdict_on_limits
from marl.viz import views
from marl.viz.charts import COLOURS, LARGE, Series, curves, shares
from marl.viz.frontiers import frontiers
from marl.viz.recordings import list_gifs
from marl.viz.report import analysis
from marl.viz.report.markup import Grid, Markup, Page, Shown, Table, address, pictured, tag
from marl.viz.report.record import Record, as_text

_ONE_LINE_CHARTS = {
    "eval_distance": "Distance in evaluation, m",
    "critic_loss": "Critic loss",
    "policy_loss": "Policy loss",
    "value": "Critic's mean value",
    "entropy": "Entropy",
    "temperature": "Temperature",
    "kl": "KL from the acting policy",
    "action/saturation": "Share of actions at a bound",
    "talk_rate": "Share of offers sent",
    "eval_deal_rate": "Share of proposals that bind, in evaluation",
    "stage": "Curriculum stage",
}
_FAMILIES = {
    "eval_return_by_agent/": ("Evaluation return by agent", ""),
    "eval_return_by_env/": ("Evaluation return by environment", ""),
    "price/": ("The price that learning puts on a cost", ""),
    "round_shift/": ("How far a round moves a proposal", "round "),
}
_TASKS = {"collect": "collecting", "update": "updating", "evaluate": "evaluating", "save": "saving"}
_GIF_KINDS = {"": "training", "eval": "evaluation", "best": "best checkpoint", "latest": "latest checkpoint"}
_GIF_KINDS |= {"highest": "the best episode of training", "lowest": "the worst episode of training"}


def run_page(record: Record, folder: Path) -> Page:
    config = record.config
    about = ", ".join(f"{name} {as_text(config.get(name))}" for name in ("rounds", "history", "topology", "seed"))
    sections: dict[str, list] = {
        "Learning": _curves(record),
        "Evaluation": _evaluations(record),
        "What an agent sees": _views(record, folder),
        "What is said": analysis.section(record.folder, folder),
        "Time": _time(record),
        "Episodes": _gallery(record, folder),
        "Settings": [_settings(config)],
    }
    top = [tag("p", f"{config.get('algo')} on {as_text(config.get('env'))}: {about}"), _headline(record)]
    if record.result and "keeps_limits" in record.result:
        top.insert(0, tag("p", tag("b", verdict_on_limits(record.result)), class_="card"))
    return Page(record.name, [top, [[tag("h2", title), parts] for title, parts in sections.items() if parts]])


def _settings(config: dict[str, Any]) -> Shown:
    rows = [(name, value if type(value) in (int, float) else as_text(value)) for name, value in config.items()]
    lines = [tag("div", tag("small", name, " "), value) for name, value in rows]
    return Shown(Table("settings", rows), tag("div", lines, class_="card settings"))


def _headline(record: Record) -> Markup:
    last = record.last
    minutes, seconds = divmod(round(record.last.get("seconds", 0)), 60)
    final: dict = next(iter(record.reports), {})
    figures = {
        **{f"team {team}": f"{score:.4g}" for team, score in list(final.get("returns_by_team", {}).items())[:6]},
        "score per agent" if record.result else "latest evaluation; the run has not finished": (
            "none" if record.score is None else f"{record.score:.4g}"
        ),
        **({} if record.teacher_score is None else {"the teacher's score": f"{record.teacher_score:.4g}"}),
        "steps": f"{last.get('step', 0):,}",
        "episodes": f"{last.get('episodes', 0):,}",
        "minutes of training": f"{minutes}:{seconds:02d}",
    }
    cards = [tag("figure", tag("b", value), tag("small", name)) for name, value in figures.items()]
    return tag("div", cards, class_="grid figures")


def _curves(record: Record) -> list[Grid]:
    def family(prefix: str, word: str = "") -> list[Series]:
        names = record.metrics_under(prefix)[: len(COLOURS)]
        return [Series(word + name.removeprefix(prefix), *record.curve(name)) for name in names]

    def level(name: str, value: float) -> Series:
        ends = np.unique([0, record.last.get("step", 0)])
        return Series(name, ends, np.full(len(ends), value))

    large = []
    small = []
    for prefix, when in (("eval_return_by_team/", "evaluation"), ("return_by_team/", "training")):
        large += curves(prefix, f"Each team's return per agent, in {when}", family(prefix), LARGE)
    for metric, title in (("return", "Return per agent"), ("episode_length", "Episode length")):
        both = [Series("training", *record.curve(metric)), Series("evaluation", *record.curve(f"eval_{metric}"))]
        if metric == "return" and record.teacher_score is not None:
            both.append(level("the teacher", record.teacher_score))
        large += curves(metric, title, both, LARGE)
    for name, limit in record.config["cost_limit"].items():
        both = [
            Series("training", *record.curve(f"cost/{name}")),
            Series("evaluation", *record.curve(f"eval_cost/{name}")),
        ]
        large += curves(f"cost {name}", f"An agent's {name} in an episode", [*both, level("limit", limit)], LARGE)
    for prefix, (title, word) in _FAMILIES.items():
        small += curves(prefix, title, family(prefix, word))
    for metric, title in _ONE_LINE_CHARTS.items():
        small += curves(metric, title, [Series("", *record.curve(metric))])
    return [Grid(large), Grid(small, wide=False)] if large or small else []


def _evaluations(record: Record) -> list[Markup | Table | Grid]:
    parts: list[Markup | Table | Grid] = []
    if record.result:
        name = record.result.get("checkpoint", "best")
        step = record.result["step"]
        parts.append(tag("p", f"The {name} checkpoint, of step {step:,}, on seeds that did not choose it."))
        parts += [Table("score", list(in_words(report).items()), data=[report]) for report in record.reports]
        parts += [Grid([frontiers(report["bargains"])]) for report in record.reports if "bargains" in report]
    if record.evaluations:
        rows = list(map(_evaluation_row, record.evaluations))
        columns = list(dict.fromkeys(name for row in rows for name in row))
        cells = [[row.get(name, "") for name in columns] for row in rows]
        parts.append(Table("evaluations", cells, columns, record.evaluations))
    return parts


def _evaluation_row(report: dict[str, Any]) -> dict[str, str]:
    row = {
        "step": f"{report['step']:,}",
        "environment": report["env"],
        **{f"team {team}": f"{score:.4g}" for team, score in list(report.get("returns_by_team", {}).items())[:6]},
        "mean return": f"{report['mean_return']:.4g}",
        "95% interval": " to ".join(f"{end:.4g}" for end in report["interval"] or []),
        "best": f"{report['best_return']:.4g}",
        "length": f"{report['length']['mean']:.1f}",
        "terminated": f"{report['endings']['terminated']:.0%}",
    }
    if "distance" in report:
        row |= {"distance": f"{report['distance']:.1f} m", "falls": f"{report['fall_rate']:.0%}"}
    return row


def _views(record: Record, folder: Path) -> list[Shown]:
    if not (path := record.folder / views.FILE).is_file():
        return []
    return [pictured(views.saved_views(path), path, folder, style="width: auto; max-width: 100%; zoom: 0.6")]


def _time(record: Record) -> list:
    if not (total := record.last.get("seconds")):
        return []
    seconds = {word: record.last.get(f"time/{task}_s", 0) for task, word in _TASKS.items()}
    seconds["the rest"] = max(0, total - sum(seconds.values()))
    return [shares("time", "Where it went", {f"{word} {s:.1f} s ({s / total:.0%})": s for word, s in seconds.items()})]


def _gallery(record: Record, folder: Path) -> list[Markup]:
    figures = []
    for gif in list_gifs(record.folder):
        kind = _GIF_KINDS.get(gif.prefix.partition("_")[0], gif.prefix)
        caption = tag("figcaption", tag("b", f"return {gif.score:.4g}"), f"{kind}, step {gif.step:,}")
        figures.append(tag("figure", tag("img", src=address(gif.path, folder), loading="lazy", alt=kind), caption))
    return [tag("div", figures, class_="grid")] if figures else []
