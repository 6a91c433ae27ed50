"""Writes each episode of training and of evaluation into the logs, and its recording into episodes/."""

import time
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from marl.rollout.logbook import ENDS, UNKNOWN, Entries
from marl.rollout.rollout import Episodes, Rollout
from marl.runs.logs import Logs, read_rows
from marl.runs.tapes import KINDS, Shelf, Tapes
from marl.training.callbacks import Callback
from marl.training.evaluation import Evaluation
from marl.training.trainer import Training

MEGABYTE = 10**6
MOST_WAITING = 2**24  # bytes of actions that are not yet in a file
# A file is written after so many seconds, or after that share of the run's time so far if that is longer.
SOON = 3
SHARE_OF_THE_RUN = 0.01


class Archive(Callback):
    def __init__(self, logs: Logs) -> None:
        self._logs = logs
        self._rows: list[dict[str, Any]] = []
        self._waiting: dict[str, list[Tapes]] = {kind: [] for kind in KINDS}

    def on_start(self, training: Training) -> None:
        earlier = read_rows(training.path, "evaluation_episodes")
        self._evaluated = earlier[-1].get("episode", len(earlier)) + 1 if earlier else 0
        self._shelf = Shelf(training.path)
        self._shelf.drop_from("training", training.episodes)
        self._shelf.drop_from("evaluation", self._evaluated)
        self._size = self._shelf.size()
        self._cap = MEGABYTE * training.config.record_megabytes
        self._written_at = time.monotonic()

    def on_rollout_end(self, training: Training, rollout: Rollout) -> None:
        env = training.env_in_turn
        about = {"env": training.env_labels[env], **_unless_empty(env_changes=training.env_changes)}
        self._rows += _rows(training, training.episodes, rollout.episodes, rollout.entries, about)
        self._put_by(training, "training", training.episodes, env, rollout.episodes, rollout.entries)

    def on_evaluation(self, training: Training, evaluation: Evaluation, is_closing: bool = False) -> None:
        for env, (report, played) in enumerate(zip(evaluation.reports, evaluation.played, strict=True)):
            about = {"env": report["env"], **_unless_empty(env_changes=evaluation.env_changes, closing=is_closing)}
            self._put_by(training, "evaluation", self._evaluated, env, played.episodes, played.entries)
            self._shelve(training, "evaluation")
            rows = _rows(training, self._evaluated, played.episodes, played.entries, about)
            self._logs.write("evaluation_episodes", rows)
            self._evaluated += len(played.episodes.lengths)

    def on_update_end(self, training: Training, metrics: Mapping[str, Any]) -> None:
        self._write_rows()
        size = sum(tapes.actions.nbytes for tapes in self._waiting["training"])
        is_late = time.monotonic() - self._written_at > max(SOON, SHARE_OF_THE_RUN * training.budget.seconds)
        if is_late or size > min(MOST_WAITING, self._cap / 4):
            self.catch_up(training)

    def on_finish(self, training: Training) -> None:
        self.catch_up(training)

    def catch_up(self, training: Training) -> None:
        """Before a checkpoint, so that a resumed run lacks none of the episodes before it."""
        self._write_rows()
        self._shelve(training, "training")
        self._written_at = time.monotonic()

    def _write_rows(self) -> None:
        rows = self._rows
        self._rows = []
        self._logs.write("episodes", rows)

    def _put_by(
        self, training: Training, kind: str, first: int, env: int, episodes: Episodes, entries: Entries | None
    ) -> None:
        if entries is not None and entries.tapes is not None:
            numbers = first + np.arange(len(episodes.lengths))
            scores = episodes.mean_returns_of(training.scored)
            self._waiting[kind].append(replace(entries.tapes, numbers=numbers, envs=0 * numbers + env, scores=scores))

    def _shelve(self, training: Training, kind: str) -> None:
        if not (waiting := self._waiting[kind]):
            return
        self._waiting[kind] = []
        with training.clock.timing("save"):
            self._size += self._shelf.add(kind, Tapes.concatenate(waiting))
            if self._size > self._cap:
                self._shelf.thin(self._cap)
                self._size = self._shelf.size()
                training.console.notice(
                    f"The episodes' recordings have reached --record-megabytes {training.config.record_megabytes:g}. "
                    "The run keeps the best, the worst and an even sample, and the rest can no longer be replayed."
                )


def _rows(
    training: Training, first: int, episodes: Episodes, entries: Entries | None, about: Mapping[str, Any]
) -> Iterator[dict[str, Any]]:
    notes = None if entries is None else noted(entries)
    summaries = episodes.summaries(training.actor.spec.agents, training.scored)
    for number, (length, mean, returns) in enumerate(summaries, first):
        row = {"episode": number, "step": training.steps, **about, "length": length, "return": mean, "returns": returns}
        yield row if notes is None else row | next(notes)


def noted(entries: Entries) -> Iterator[dict[str, Any]]:
    """The part of each episode's row that comes from a logbook."""
    notes = entries.notes
    columns = notes.seeds, notes.ends, notes.opponents, notes.infos
    for seed, end, opponents, info in zip(*map(np.ndarray.tolist, columns), strict=True):
        row = {"seed": None if seed == UNKNOWN else seed, "end": ENDS[end]}
        if opponents:
            row["opponents"] = [number for number, plays in enumerate(opponents) if plays]
        yield row | {"info": info} if info else row


def _unless_empty(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value}
