"""The words with which a run opens and closes, and those of an evaluation."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from marl import references
from marl.config import automatic
from marl.config.settings import RUN_FIELDS, Config, each_opponent
from marl.runs.wording import deals_in_words, in_words, score_of, teacher_in_words, verdict_on_limits
from marl.training.console import in_columns
from marl.training.environments import evaluation_environments, labels, selection_environments
from marl.training.trainer import Training


def opening(training: Training) -> dict[str, str]:
    config = training.config
    actor = training.actor
    env_labels = training.env_labels
    agents = actor.spec.agents
    teams = actor.groups.teams
    pictures = actor.spec.observation_layout.pictures
    limits = [
        f"{config.steps:,} steps" if config.steps is not None else "",
        f"{config.minutes:.4g} minutes" if config.minutes else "",
    ]
    where = f"in each of {config.workers} workers" if config.workers else "in this process"
    if config.cluster is not None:
        where = f"in each of {config.workers} Ray actors" if config.workers > 1 else "in a Ray actor"
    opponents = list(
        dict.fromkeys(f"{references.describe(who)} plays {team}" for team, who in each_opponent(config.opponent))
    )
    opponents += ["each team's earlier weights"] * config.self_play
    backend = " by Machin" if config.backend == "machin" else ""
    protocol = f"{references.describe(config.protocol)}, " * (config.protocol != "negotiate")
    memory = f"history {config.history}" + f", memory {config.memory}" * (config.memory != "stack")
    topology = config.topology if isinstance(config.topology, str) else "your own"
    rounds = f"{config.rounds}" + f" to {config.most_rounds}" * (config.most_rounds not in (None, config.rounds))
    chosen, scored = (", ".join(labels(each(config))) for each in (selection_environments, evaluation_environments))
    return {
        "environment": f"{', '.join(env_labels)} ({config.copies} copies {where})",
        "scored on": scored if scored == chosen else f"{chosen} as it goes, and {scored} at the end",
        "agents": f"{len(agents)}: {', '.join(agents if len(agents) <= 8 else [*agents[:6], '...', agents[-1]])}",
        "teams": ", ".join(f"{name} ({len(members)})" for name, members in teams.items()) if len(teams) > 1 else "one",
        **({"opponents": ", ".join(opponents)} if opponents else {}),
        **({"between teams": _between_teams(config.rival_noise)} if config.hears_rivals and len(teams) > 1 else {}),
        **({"deals": _deals(config.payments)} if config.deals else {}),
        "topology": "those whose claims overlap" if actor.spec.has_claims else topology,
        **({"channel": radio_of(config.values)} if _impaired(config.values) else {}),
        "negotiation": f"{protocol}rounds {rounds}, message size {config.message_size}, {memory}",
        **({"convolved": ", ".join("x".join(map(str, slot.shape)) for slot in pictures)} if pictures else {}),
        "algorithm": f"{config.algo_name}{backend} for {' or '.join(filter(None, limits))}, seed {config.seed}",
        "device": str(actor.device),
        "run folder": f"{training.path}, from step {training.steps:,}" if training.steps else str(training.path),
    }


def choices(config: Config) -> str:
    """What the run chose for itself, and why. Anything surprising is a notice instead."""
    return "\n".join(
        automatic.in_words(choice) for choice in config.choices if choice.changed and not choice.is_surprising
    )


def _deals(payments: float) -> str:
    return "bind if all accept" + f", with payments of up to {payments:g}" * bool(payments)


def _between_teams(noise: float) -> str:
    if noise:
        return f"offers reach rivals, with noise of {noise:g} on each value (--rival-noise)"
    return "offers reach rivals with no noise of their own: on a perfect channel, speakers give away too much"


def radio_of(settings: Mapping[str, Any]) -> str:
    return ", ".join(f"{name.replace('_', ' ')} {settings[name]:g}" for name in _impaired(settings) or ["drop_rate"])


def _impaired(settings: Mapping[str, Any]) -> list[str]:
    names = ("drop_rate", "range", "bits", "channel_noise", "delay", "talk_cost")
    return [name for name in names if settings[name] != RUN_FIELDS[name].default]


def closing(training: Training, seconds_spent: float, result: Mapping[str, Any], gifs: list[Path]) -> dict[str, str]:
    minutes, seconds = divmod(round(seconds_spent), 60)
    folder = training.path
    score = score_of(result)
    reports = result["reports"]
    rows = {"limits": verdict_on_limits(result).removeprefix("Limits ")} if "keeps_limits" in result else {}
    rows["trained"] = f"{training.steps:,} steps and {training.episodes:,} episodes in {minutes}:{seconds:02d}"
    if training.stopped_because:
        rows["stopped"] = training.stopped_because
    if len(reports) == 1:
        rows |= {name: words for name, words in in_words(reports[0]).items() if name.startswith("team ")}
        rows |= deals_in_words(reports[0])
    whose = f"the {result['checkpoint']} checkpoint's mean over {reports[0]['episodes']} new episodes"
    if training.evaluator.has_rivals and len(reports) == 1:  # their mean would say nothing of a zero-sum game
        rows["scores"] = f"each team's is {whose}"
    else:
        rows["score"] = f"{score:.4g} per {'learning ' * ('score' in result)}agent: {whose}"
    if "teacher" in result:
        rows["teacher"] = teacher_in_words(result["teacher"])
    rows["plays"] = "greedily" if result["deterministic"] else "by sampling, here and wherever it is loaded"
    if len(reports) == 1 and "distance" in reports[0]:
        if reports[0]["interval"]:
            rows["interval"] = "{:.4g} to {:.4g}, at 95%".format(*reports[0]["interval"])
        rows["distance"] = f"{reports[0]['distance']:.1f} m, with a fall in {reports[0]['fall_rate']:.0%} of them"
    rows["checkpoint"] = f"step {result['step']:,}: marl.load_policy({str(folder)!r})"
    rows["report"] = str(folder / "report.html")
    return rows | ({"watch": str(gifs[0])} if gifs else {})


def evaluation_text(result: Mapping[str, Any]) -> str:
    """What `marl eval` prints."""
    manner = "deterministic" if result["deterministic"] else "sampled"
    tables = [
        {
            "checkpoint": f"{result['checkpoint']}, step {result['step']:,}",
            "played": f"{manner}, rounds {result['rounds']}, {radio_of(result)}, seed {result['seed']}",
        },
        *map(in_words, result["reports"]),
    ]
    if len(result["reports"]) > 1:
        tables.append({"mean return": f"{result['mean_return']:.4g} over all the environments"})
    return in_columns(row for table in tables for row in (*table.items(), ())).rstrip()
