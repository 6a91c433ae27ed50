"""The words with which a run opens and closes."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path

from marl.config.layers import flag
from marl.config.settings import Config, DDPGConfig, LearnerConfig, PPOConfig
from marl.negotiation.team import TeamPolicy
from marl.training.environments import evaluation_environments, labels
from marl.training.loop import Best, Loop


def opening(config: Config, policy: TeamPolicy, env_labels: list[str], folder: Path) -> dict[str, str]:
    agents, teams = policy.spec.agents, policy.roster.teams
    limits = [
        f"{config.steps:,} steps" if config.steps else "",
        f"{config.minutes:g} minutes" if config.minutes else "",
    ]
    where = f"in each of {config.workers} workers" if config.workers else "in this process"
    return {
        "environment": f"{', '.join(env_labels)} ({config.copies} copies {where})",
        "scored on": ", ".join(labels(evaluation_environments(config))),
        "agents": f"{len(agents)}: {', '.join(agents if len(agents) <= 8 else [*agents[:6], '...', agents[-1]])}",
        "teams": ", ".join(f"{name} ({len(members)})" for name, members in teams.items()) if len(teams) > 1 else "one",
        "topology": config.topology if isinstance(config.topology, str) else "your own",
        "negotiation": f"rounds {config.rounds}, message size {config.message_size}, history {config.history}",
        "algorithm": f"{config.algo} for {' or '.join(filter(None, limits))}, seed {config.seed}",
        "device": str(policy.device),
        "run folder": str(folder),
    }


def notices(config: Config) -> Iterator[str]:
    """Settings that are valid, but unlikely to do what was meant."""
    shared = {field.name for field in dataclasses.fields(LearnerConfig)}
    others = dataclasses.fields(DDPGConfig if config.on_policy else PPOConfig)
    idle = [flag(f.name) for f in others if f.name not in shared and getattr(config, f.name) != f.default]
    if idle:
        yield f"{config.algo} does not use {', '.join(idle)}."


def closing(loop: Loop, best: Best, score: float, gifs: list[Path]) -> dict[str, str]:
    minutes, seconds = divmod(round(loop.budget.seconds), 60)
    rows = {
        "trained": f"{loop.budget.steps:,} steps and {loop.journal.episodes:,} episodes in {minutes}:{seconds:02d}",
        "score": f"{score:.4g} per agent: the best checkpoint's mean over {loop.evaluator.episodes} new episodes",
        "checkpoint": f"step {best.step:,}: marl.load_policy({str(loop.folder)!r})",
        "curves": f"tensorboard --logdir {loop.folder / 'tensorboard'}",
    }
    return rows | ({"watch": str(gifs[0])} if gifs else {})
