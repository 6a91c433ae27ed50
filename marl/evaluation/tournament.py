"""`marl tournament`: every player on each side, against every other on the rest."""

import dataclasses
import functools
import itertools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from marl.config.commands import PlayOptions, TournamentOptions
from marl.config.files import FORMAT_VERSION
from marl.config.layers import build_options
from marl.config.settings import PolicyConfig
from marl.envs.batched import BatchOptions
from marl.errors import UsageError, say
from marl.evaluation.inspection import Stage
from marl.policy.groups import teams_of
from marl.policy.transplant import unshared
from marl.runs import checkpoints
from marl.runs.actors import load_saved
from marl.runs.opponents import Opponent, seat_opponents
from marl.runs.statistics import mean_interval
from marl.training.environments import labels, spec_of
from marl.training.episode_metrics import Played
from marl.training.evaluation import default_episodes
from marl.training.hardware import using_threads
from marl.viz.camera import Filming
from marl.viz.cross_play import write_picture

ELO = 400 / np.log(10)  # points for a unit of log odds
PRIOR = 0.5  # games won by each against each other, so that one who never loses has a finite rating


@dataclass(frozen=True)
class _Entry:
    name: str
    folder: Path
    checkpoint: str | None


def tournament(runs: str | os.PathLike | Sequence[str | os.PathLike], **options: Any) -> dict[str, Any]:
    """Each run is RUN or RUN:CHECKPOINT. Every flag of `marl tournament` is a keyword."""
    chosen = build_options(TournamentOptions, options)
    entries = _entries([os.fspath(run) for run in ([runs] if isinstance(runs, str | os.PathLike) else runs)])
    folder = entries[0].folder if len({each.folder for each in entries}) == 1 else Path()
    picture = folder / "tournament.png" if chosen.out is None else Path(chosen.out).expanduser()
    if picture.suffix != ".png" or not picture.parent.is_dir():
        raise UsageError(f"--out must name a .png file in a folder that exists, not {picture}.")
    with using_threads(1), torch.random.fork_rng(devices=[]), torch.no_grad():
        result = _Tournament(entries, chosen).result() | {"picture": str(picture)}
    write_picture(result, picture)
    return result


def _entries(texts: list[str]) -> list[_Entry]:
    entries = []
    for text in dict.fromkeys(texts):
        if (found := checkpoints.run_and_checkpoint(text)) is None:
            raise UsageError(f"{text} is not a run folder, or RUN:CHECKPOINT.")
        entries.append(_Entry(text, *found))
    if len(entries) == 1 and entries[0].checkpoint is None:
        folder = entries[0].folder
        entries = [_Entry(f"step {step:,}", folder, path.stem) for step, path in checkpoints.snapshots(folder).items()]
    if len(entries) < 2:
        raise UsageError("A tournament needs two runs or checkpoints, or one run with rivals and several snapshots.")
    return entries


class _Tournament:
    def __init__(self, entries: list[_Entry], options: TournamentOptions) -> None:
        self._entries = entries
        first = entries[0]
        where = (() if options.env is None else (options.env,)), (options.env_kwargs,)
        manner: dict[str, Any] = {"seed": options.seed, "deterministic": options.deterministic}
        stage = Stage.of(first.folder, PlayOptions(first.checkpoint, env=where[0], env_kwargs=where[1], **manner))
        if len(stage.environments) > 1:
            raise UsageError(f"Choose one of {', '.join(labels(stage.environments))} with --env.")
        self._environment = stage.environments[0]
        (self._home,) = dataclasses.replace(stage, opponents=[]).actors()
        self._plan = stage.plan(options.episodes or max(50, default_episodes(stage.environments)), Filming())
        # Only the first run's config is trusted to name code, as in `marl eval`. The others may be strangers'.
        own_modules = stage.config.own_modules
        self._players = [
            Opponent(
                "",
                each.name,
                load_saved(each.folder, each.checkpoint),
                own_modules,
                told_deterministic=options.deterministic,
            )
            for each in entries
        ]
        for player in self._players:
            _require_modules_of(stage.saved, player)
        if any(player.uses_positions for player in self._players):
            axes = spec_of(self._environment, BatchOptions.like(self._home.spec, positions=True, state=False))
            self._home.spec = dataclasses.replace(self._home.spec, position_size=axes.position_size)
        teams = self._home.groups.teams
        self._everyone = np.arange(len(self._home.spec.agents))
        if len(self._everyone) < 2:
            raise UsageError("A tournament needs an environment with at least two agents.")
        self._cooperative = len(teams) == 1
        halves = dict(zip(("first half", "second half"), np.array_split(self._everyone, 2), strict=True))
        self._sides = {name: tuple(seats.tolist()) for name, seats in (halves if self._cooperative else teams).items()}
        self._played = functools.cache(self._play)

    def result(self) -> dict[str, Any]:
        players = range(len(self._players))
        sides = {}
        wins = np.zeros((len(players), len(players)))
        for name, seats in self._sides.items():
            returns = [[self._returns(seats, own, other) for other in players] for own in players]
            wins += (own_wins := _wins(returns))
            sides[name] = {
                "agents": [self._home.spec.agents[seat] for seat in seats],
                "returns": [[None if each is None else float(each.mean()) for each in row] for row in returns],
                "intervals": [[None if each is None else mean_interval(each) for each in row] for row in returns],
                "ratings": _ratings(own_wins),
            }
        facts = {
            "format_version": FORMAT_VERSION,
            "env": labels([self._environment])[0],
            "episodes": self._plan.episodes,
        }
        names = [entry.name for entry in self._entries]
        return facts | {"cooperative": self._cooperative, "players": names, "sides": sides, "ratings": _ratings(wins)}

    def _returns(self, seats: tuple[int, ...], own: int, other: int) -> np.ndarray | None:
        """[episode]: of `own` in those seats, or of the whole team if there is one. None if either cannot play so."""
        rest = tuple(np.setdiff1d(self._everyone, seats).tolist())
        for player, taken in ((own, seats), (other, rest)):
            saved: Any = self._players[player].saved
            agents = saved["env"]["agents"]
            teams = dict(zip(agents, teams_of(agents, saved["policy"]["teams"]), strict=True))
            if any(teams.get(self._home.spec.agents[seat]) in saved["opponents"] for seat in taken):
                return None
        if (played := self._played(*sorted([(seats, own), (rest, other)]))) is None:
            return None
        scored = self._everyone if self._cooperative else list(seats)
        return played.earnings_of(scored)

    def _play(self, *sides: tuple[tuple[int, ...], int]) -> Played | None:
        host, guest = (dataclasses.replace(self._players[who], team="its side", seats=seats) for seats, who in sides)
        actor = host.actor_beside(self._home)
        theirs = guest.actor_beside(self._home)
        talks = [each.config.reaches_rivals or (self._cooperative and each.config.rounds) for each in (actor, theirs)]
        if all(talks) or self._cooperative:  # teammates also share their rewards, and when to decide again
            try:
                seat_opponents(joined := unshared(actor), [heard := dataclasses.replace(guest, is_heard=True)])
                actor = joined
                guest = heard
            except UsageError as error:
                if any(talks):
                    say(f"{host.who} and {guest.who} do not play. {error}")
                    return None
        plan = dataclasses.replace(self._plan, deterministic=host.deterministic, opponents=[guest])
        return plan.play(actor, self._environment)


def _require_modules_of(first: Mapping[str, Any], player: Opponent) -> None:
    """Other code may fit its weights too, and would play another policy."""
    assert player.saved is not None
    known = PolicyConfig(**first["policy"]).own_modules
    for role, name in PolicyConfig(**player.saved["policy"]).own_modules.items():
        if known.get(role) != name:
            raise UsageError(
                f"{player.who} trained with its own {role}, {name}. A tournament imports only the modules of its "
                "first run, so if you trust that code, name that run first."
            )


def _wins(returns: list[list[np.ndarray | None]]) -> np.ndarray:
    """[winner, loser]. Sides need not be alike, so two players are compared on one side, rival and episode."""
    wins = np.zeros((len(returns), len(returns)))
    for first, second in itertools.permutations(range(len(returns)), 2):
        for ours, theirs in zip(returns[first], returns[second], strict=True):
            if ours is not None and theirs is not None:
                wins[first, second] += np.where(np.isclose(ours, theirs), 0.5, ours > theirs).sum()
    return wins


def _ratings(wins: np.ndarray) -> list[float | None]:
    """Bradley and Terry's model, on Elo's scale, with a mean of 0."""
    import choix

    played = np.flatnonzero((wins + wins.T).any(1))
    if not len(played):
        return [None] * len(wins)
    strengths = choix.ilsr_pairwise_dense(
        wins[np.ix_(played, played)] + PRIOR * (1 - np.eye(len(played))), max_iter=10_000
    )
    rated = dict(zip(played.tolist(), (ELO * strengths).tolist(), strict=True))
    return [rated.get(player) for player in range(len(wins))]
