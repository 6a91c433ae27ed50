"""An evaluation's report in words, for the terminal and the web page alike."""

from collections.abc import Iterable, Mapping
from typing import Any

MOST_AGENTS = 24  # whose returns are listed


def in_words(report: Mapping[str, Any]) -> dict[str, str]:
    mean = f"{report['mean_return']:.4g} per agent"
    length = report["length"]
    if report["interval"]:
        low, high = report["interval"]
        mean += f" (95% interval {low:.4g} to {high:.4g}; deviation {report['std_return']:.4g})"
    rows = {
        **({"limits": limits_in_words(report)} if "limits" in report else {}),
        "environment": f"{report['env']}, {report['episodes']} {'episode' if report['episodes'] == 1 else 'episodes'}",
        **{f"team {team}": _with_interval(report, team) for team in report.get("returns_by_team", {})},
        "mean return": mean,
        "best, worst": f"{report['best_return']:.4g}, {report['worst_return']:.4g}",
        "by agent": _listed(f"{agent} {score:.4g}" for agent, score in report["returns_by_agent"].items()),
        "length": f"{length['mean']:.1f} steps ({length['min']} to {length['max']})",
        "endings": ", ".join(f"{share:.0%} {ending}" for ending, share in report["endings"].items() if share),
    }
    if report.get("bits_per_step"):
        rows["talk"] = f"{report['bits_per_step']:.4g} bits a step from each agent"
        rows["talk"] += f", in {report['rounds_used']:.3g} rounds" if "rounds_used" in report else ""
    if "clashes" in report:
        rows["clashes"] = f"{report['clashes']:.4g} an episode"
    rows |= deals_in_words(report)
    if "distance" in report:
        rows["distance"] = f"{report['distance']:.1f} m, with a fall in {report['fall_rate']:.0%} of episodes"
    for name, values in report["info"].items():
        rows[f"info {name}"] = f"mean {values['mean']:.4g}, final {values['final']:.4g}"
        rows[f"info {name}"] += f", sum {values['sum']:.4g}" if "sum" in values else ""
    return rows


def broken_limits(report: Mapping[str, Any]) -> list[str]:
    return [name for name, own in report.get("limits", {}).items() if not own["is_kept"]]


def limits_in_words(report: Mapping[str, Any]) -> str:
    costs = (
        f"{name} is {own['cost']:.4g}, {'within' if own['is_kept'] else 'over'} its limit of {own['limit']:g}"
        for name, own in report["limits"].items()
    )
    return f"{'NOT KEPT' if broken_limits(report) else 'kept'}: {'; '.join(costs)}"


def verdict_on_limits(result: Mapping[str, Any]) -> str:
    """Of a closing score, in the first environment that breaks any."""
    report = max(result["reports"], key=lambda report: bool(broken_limits(report)))
    words = f"Limits {limits_in_words(report)}."
    if result["keeps_limits"] or result["any_checkpoint_kept_them"]:
        return words
    return f"{words} No checkpoint kept every limit, and this one came nearest."


def teacher_in_words(teacher: Mapping[str, Any]) -> str:
    asked = f"; its lessons took {teacher['steps']:,} further steps" * bool(teacher["steps"])
    if teacher["mean_return"] is None:
        return f"it finished no episode{asked}"
    return f"{teacher['mean_return']:.4g} per agent, over {teacher['episodes']:,} episodes{asked}"


def deals_in_words(report: Mapping[str, Any]) -> dict[str, str]:
    if "deal_rate" not in report:
        return {}
    rows = {"deals": f"{report['deal_rate']:.0%} of proposals bind"}
    if any(report["payments_by_agent"].values()):
        rows["payments received"] = _listed(
            f"{agent} {paid:+.4g}" for agent, paid in report["payments_by_agent"].items()
        )
    if gains := report.get("over_acting_alone"):
        rows["gain over acting alone"] = _listed(f"{team} {own['gain']:+.4g}" for team, own in gains.items())
    return rows


def _listed(entries: Iterable[str]) -> str:
    listed = list(entries)
    return ", ".join(listed if len(listed) <= MOST_AGENTS else [*listed[:MOST_AGENTS], "..."])


def _with_interval(report: Mapping[str, Any], team: str) -> str:
    ends = " to ".join(f"{end:.4g}" for end in report["intervals_by_team"][team] or [])
    mean = f"{report['returns_by_team'][team]:.4g} per agent"
    return f"{mean} (95% interval {ends})" if ends else mean


def score_of(report: Mapping[str, Any]) -> float:
    """Return the score that a run is judged by. Against fixed opponents, it is the return of the agents that learn."""
    return report.get("score", report["mean_return"])


def scores_of(evaluations: Iterable[Mapping[str, Any]]) -> list[float]:
    """Return the score of each evaluation in a log, as the mean over its environments."""
    by_step: dict[int, list[float]] = {}
    for row in evaluations:
        by_step.setdefault(row["step"], []).append(score_of(row))
    return [sum(scores) / len(scores) for scores in by_step.values()]
