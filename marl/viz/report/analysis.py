"""An analysis in words, as figures, and as a section of the report."""

import functools
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from marl.config.files import check_version
from marl.runs.logs import MALFORMED
from marl.viz.charts import COLOURS, GREY, LARGE, Chart
from marl.viz.report.markup import Grid, Table, pictured, tag

FILE = Path("analysis", "analysis.json")
_CONDITIONS = {
    "intact": "offers intact",
    "muted": "muted",
    "shuffled": "shuffled between episodes",
    "proposal_alone": "proposal alone",
    "message_alone": "message alone",
}
_FIGURES = {
    "returns": "Return when offers are taken away or swapped, with 95% intervals",
    "radio": "Return on a poorer radio than it trained with, or a better one",
    "influence": "How far a listener's action moves when a speaker's offers are swapped",
    "readable": "The share of each observed value's variance that can be read from what its agent says",
    "attention": "Mean weights of attention: on an agent's own past and, if windows are shared, on each speaker's",
    "contests": "How often each agent gave up what it had proposed, and to whom",
    "deals": "For each chair: how often each party refuses its terms, and what each receives in a deal that binds",
}


def in_words(result: Mapping[str, Any]) -> dict[str, str]:
    changes = "".join(f", {name.replace('_', ' ')} {value}" for name, value in result["changes"].items())
    rows = {
        "checkpoint": f"{result['checkpoint']}, step {result['step']:,}",
        "played": f"{result['env']}, {result['episodes']} episodes each{changes}",
    }
    if "attention" in result:
        *earlier, weights = np.array(result["attention"]["by_step"])
        rows["attention"] = f"at step {len(earlier)}, most on {weights.argmax()} steps back ({weights.max():.0%})"
    if contests := result.get("contests"):
        rows["contests"] = (
            f"an agent yields on {contests['yield_rate']:.0%} of its decisions: {contests['by_talk']:.0%} of those "
            "times it is talked out of its proposal, and otherwise it is refused in settling"
        )
        wins = np.sum(contests["yields"], 0)
        rows["most contests won"] = ", ".join(f"{result['agents'][i]} {wins[i]}" for i in np.argsort(-wins)[:3])
    if deals := result.get("deals"):
        rows |= _deals_in_words(deals, result["agents"])
    if "returns" not in result:
        return rows
    rows["offers are used"] = (
        "yes: shuffling them lowers a return" if result["listens"] else "no sign of it: shuffling costs nothing clear"
    )
    for team in _teams(result):
        for name, condition in result["returns"].items():
            own = _of(team, condition)
            low, high = own["change_interval"]
            change = "" if name == "intact" else f" ({own['change']:+.3g}; 95% interval {low:.3g} to {high:.3g})"
            rows[_labelled(team, _CONDITIONS[name])] = f"{own['mean_return']:.4g}{change}"
    shares = enumerate(result["rounds_changed"], 1)
    rows["decisions changed"] = ", ".join(f"{share:.0%} by round {turn}" for turn, share in shares)
    agents = result["agents"]
    influence = np.array(result["influence"])
    strongest = [divmod(each, len(agents)) for each in np.argsort(-influence, axis=None)[:3] if influence.flat[each]]
    rows["most influence"] = (
        ", ".join(f"{agents[j]} on {agents[i]} {influence[i, j]:.2g}" for i, j in strongest) or "none"
    )
    for name, key, words in (("by bits", "by_bits", "{bits}: "), ("by loss", "by_loss", "{drop_rate:.0%}: ")):
        for team in _teams(result):
            scores = (f"{words.format(**each)}{_of(team, each)['mean_return']:.4g}" for each in result[key])
            rows[_labelled(team, name)] = ", ".join(scores)
    return rows


def _deals_in_words(deals: Mapping[str, Any], agents: list[str]) -> dict[str, str]:
    rows = {"deals": f"{deals['deal_rate']:.0%} of proposals bind"}
    for seat, (chair, proposals) in enumerate(deals["proposals"].items()):
        if proposals:
            terms = proposals[0]
            clauses = ", ".join(
                _clause(agent, action, terms["payments"][agent]) for agent, action in terms["actions"].items()
            )
            rows[f"{chair} proposes"] = f"{terms['share']:.0%} of the time, that {clauses}"
            refusals = [
                f"{agent} {share:.0%}" for agent, share in zip(agents, deals["refusals"][seat], strict=True) if share
            ]
            rows[f"{chair} is refused by"] = ", ".join(refusals) or "nobody"
    for team, own in deals["over_acting_alone"].items():
        rows[f"{team} gains"] = "{:+.4g} over acting alone (95% interval {:.4g} to {:.4g})".format(
            own["gain"], *own["interval"]
        )
    return rows


def _clause(agent: str, action: list[float], payment: float) -> str:
    money = f" and {'gets' if payment > 0 else 'pays'} {abs(payment):.3g}" if payment else ""
    return f"{agent} does {' '.join(f'{value:g}' for value in action)}{money}"


def _teams(result: Mapping[str, Any]) -> list[str | None]:
    """Return the teams whose returns are shown. A run of one team gives [None]."""
    return list(result["returns"]["intact"].get("by_team", [None]))[: len(COLOURS)]


def _of(team: str | None, condition: Mapping[str, Any]) -> Mapping[str, Any]:
    return condition if team is None else condition["by_team"][team]


def _labelled(team: str | None, words: str) -> str:
    return words if team is None else f"{team}: {words}"


def section(run: Path, page_folder: Path) -> list:
    if not (path := run / FILE).is_file():
        return []
    try:
        result = json.loads(path.read_bytes())
        check_version(result.get("format_version"), path)
        words = in_words(result)
    except MALFORMED as error:  # it is no reason to stop a run that has resumed
        return [tag("p", f"{FILE} cannot be read ({error}). `marl analyse` writes it again.")]
    figures = [pictured(chart, path.with_name(f"{chart.name}.png"), page_folder) for chart in _charts(result)]
    return [Grid(figures), Table("analysis", list(words.items()))]


def write_figures(result: Mapping[str, Any], folder: Path) -> None:
    for chart in _charts(result):
        chart.save(folder / f"{chart.name}.png")


def _charts(result: Mapping[str, Any]) -> list[Chart]:
    drawers = zip(
        _FIGURES.items(), (_returns, _radio, _influence, _readable, _attention, _contests, _deals), strict=True
    )
    return [
        Chart(name, title, functools.partial(draw, result=result), (LARGE[0], 2.9))
        for (name, title), draw in drawers
        if (name if name in ("attention", "contests", "deals") else "returns") in result
    ]


def _with_errors(team: str | None, conditions: Iterable[Mapping[str, Any]]) -> tuple[np.ndarray, np.ndarray]:
    rows = [_of(team, condition) for condition in conditions]
    means = np.array([row["mean_return"] for row in rows])
    return means, np.abs(np.transpose([row["interval"] for row in rows]) - means)


def _returns(figure: Any, result: Mapping[str, Any]) -> None:
    axes = figure.subplots()
    names = [_CONDITIONS[name] for name in result["returns"]]
    for team, colour in zip(_teams(result), COLOURS, strict=False):
        means, errors = _with_errors(team, result["returns"].values())
        axes.axvline(means[0], color=GREY, linewidth=0.8, linestyle="--")
        axes.errorbar(means, names, xerr=errors, fmt="o", color=colour, capsize=3)
    axes.set(xlabel="return per agent", ylim=(len(names) - 0.5, -0.5))
    _name_the_teams(axes, result)


def _radio(figure: Any, result: Mapping[str, Any]) -> None:
    ticks = [str(row["bits"]) for row in result["by_bits"]], [f"{row['drop_rate']:.0%}" for row in result["by_loss"]]
    panels = figure.subplots(1, 2, sharey=True, gridspec_kw={"wspace": 0.06})
    for axes, key, labels in zip(panels, ("by_bits", "by_loss"), ticks, strict=True):
        for team, colour in zip(_teams(result), COLOURS, strict=False):
            axes.errorbar(labels, *_with_errors(team, result[key]), fmt="o-", color=colour, capsize=3)
        axes.set(xlabel="bits a value" if key == "by_bits" else "offers lost")
    figure.axes[0].set(ylabel="return per agent")
    _name_the_teams(figure.axes[0], result)


def _name_the_teams(axes: Any, result: Mapping[str, Any]) -> None:
    if len(teams := _teams(result)) > 1:
        axes.legend(axes.containers, teams)


def _influence(figure: Any, result: Mapping[str, Any]) -> None:
    axes = _heat_map(figure, result["influence"], result["agents"], max(np.max(result["influence"]), 0.01), "change")
    axes.set_xticks(range(len(result["agents"])), result["agents"], rotation=45, ha="right")
    axes.set(xlabel="speaker", ylabel="listener")


def _contests(figure: Any, result: Mapping[str, Any]) -> None:
    yields = result["contests"]["yields"]
    axes = _heat_map(figure, yields, result["agents"], max(np.max(yields), 1), "times")
    axes.set_xticks(range(len(result["agents"])), result["agents"], rotation=45, ha="right")
    axes.set(xlabel="won", ylabel="yielded")


def _deals(figure: Any, result: Mapping[str, Any]) -> None:
    deals = result["deals"]
    agents = result["agents"]
    tables = [(deals["refusals"], "Blues", 0, 1, "share refused")]
    if most := np.abs(deals["payments"]).max():
        tables.append((deals["payments"], "PuOr", -most, most, "payment received"))
    for axes, (values, colours, low, high, unit) in zip(
        figure.subplots(1, len(tables), squeeze=False)[0], tables, strict=True
    ):
        figure.colorbar(
            axes.imshow(values, colours, aspect="auto", interpolation="nearest", vmin=low, vmax=high), label=unit
        )
        axes.set_xticks(range(len(agents)), agents, rotation=45, ha="right")
        axes.set_yticks(range(len(agents)), agents)
        axes.set(xlabel="party", ylabel="chair")


def _readable(figure: Any, result: Mapping[str, Any]) -> None:
    width = max(1, *map(len, result["readable"]))
    values = np.array([row + [None] * (width - len(row)) for row in result["readable"]], float)
    axes = _heat_map(figure, values, result["agents"], 1, "R²")
    axes.xaxis.get_major_locator().set_params(integer=True, min_n_ticks=1)
    axes.set(xlabel="entry of the flat observation (grey: constant)", ylabel="speaker", facecolor="#c9d1d9")


def _attention(figure: Any, result: Mapping[str, Any]) -> None:
    weights = result["attention"]
    agents = result["agents"]
    panels = figure.subplots(1, len(weights), squeeze=False)[0]
    for axes, values in zip(panels, weights.values(), strict=True):
        image = axes.imshow(values, "Blues", aspect="auto", interpolation="nearest", vmin=0, vmax=1)
    figure.colorbar(image, label="weight")
    panels[0].set(xlabel="steps back", ylabel="step of the episode")
    panels[0].locator_params(integer=True)
    for axes in panels[1:]:
        axes.set_xticks(range(len(agents)), agents, rotation=45, ha="right")
        axes.set_yticks(range(len(agents)), agents)
        axes.set(xlabel="speaker", ylabel="listener")


def _heat_map(figure: Any, values: Any, agents: list[str], most: float, unit: str) -> Any:
    axes = figure.subplots()
    figure.colorbar(axes.imshow(values, "Blues", aspect="auto", interpolation="nearest", vmin=0, vmax=most), label=unit)
    axes.set_yticks(range(len(agents)), agents)
    return axes
