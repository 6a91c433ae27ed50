"""Decides which checkpoints a run keeps: the latest, the best, and between rivals some from along its course."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from marl.runs import checkpoints, tensorfile
from marl.runs.actors import describe_actor, load_saved, weights_of
from marl.runs.statistics import Comparison, compare_paired
from marl.training.archive import Archive
from marl.training.callbacks import Callback
from marl.training.evaluation import Evaluation
from marl.training.trainer import Training

SNAPSHOTS = 6


class Saving(Callback):
    """It comes after the callbacks that have state, so that it saves their state as a batch left it."""

    def __init__(self, archive: Archive) -> None:
        self._archive = archive

    def on_start(self, training: Training) -> None:
        is_saved = checkpoints.newest_first(training.path) and not training.reopened
        self._saved = (training.steps, training.is_over) if is_saved else None
        self._saved_at = training.budget.seconds
        self._evaluated = False
        self._save_latest(training)

    def on_evaluation(self, training: Training, evaluation: Evaluation) -> None:
        self._evaluated = True
        _save_if_best(training, "best", evaluation, env=None)
        if len(evaluation.reports) > 1:
            for env in range(len(evaluation.reports)):
                _save_if_best(training, f"best_env{env}", evaluation, env)
        if len(training.actor.groups.teams) > 1:
            _save(training, checkpoints.snapshot_for(training.steps), {"policy": training.actor.state_dict()})
            if len(kept := checkpoints.snapshots(training.path)) > SNAPSHOTS:
                checkpoints.remove(kept[checkpoints.most_crowded(list(kept))])

    def on_update_end(self, training: Training, metrics: Mapping[str, Any]) -> None:
        due = training.budget.seconds - self._saved_at >= training.config.checkpoint_seconds
        # Saving a replay is too slow to do at every evaluation as well.
        replay = training.algorithm.experience
        if due or (self._evaluated and (replay is None or replay.bytes_in_use < 2**24)):
            self._save_latest(training)
        self._evaluated = False

    def on_finish(self, training: Training) -> None:
        self._save_latest(training)

    def _save_latest(self, training: Training) -> None:
        if (training.steps, training.is_over) == self._saved:
            return
        self._saved_at = training.budget.seconds
        self._archive.catch_up(training)
        with training.clock.timing("save"):
            state = training.state_dict()
        _save(training, checkpoints.name_for(training.steps), state)
        self._saved = training.steps, training.is_over
        with training.clock.timing("save"):
            for path in checkpoints.newest_first(training.path)[training.config.keep_checkpoints :]:
                checkpoints.remove(path)


def _save_if_best(training: Training, name: str, evaluation: Evaluation, env: int | None) -> None:
    """The later policy has learned more, so it wins unless it is clearly worse on the same episodes.

    It is held against the peak so far. Against the last winner, a slow decline would pass one small step at a time.
    But first of all, one that keeps the limits beats one that does not, and of two that do not, the nearer wins.
    """
    merits = evaluation.merits(env)
    excess = evaluation.excess(env)
    # One team's return says nothing of a checkpoint if its rivals have changed too.
    best = None if training.evaluator.has_rivals else _best_so_far(training, name, evaluation, env)
    peak, least_excess = best or (merits, excess)
    if excess > least_excess or (excess == least_excess and compare_paired(merits, peak) is Comparison.LOWER):
        return
    if excess < least_excess or merits[: len(peak)].mean() >= peak[: len(merits)].mean():
        peak = merits
    score = evaluation.mean_return if env is None else evaluation.reports[env]["mean_return"]
    state = {"policy": training.actor.state_dict(), "learner": training.algorithm.state_dict(), "peak": peak}
    _save(training, name, state, eval_return=score, env_changes=evaluation.env_changes, excess=excess)


def _best_so_far(
    training: Training, name: str, evaluation: Evaluation, env: int | None
) -> tuple[np.ndarray, float] | None:
    """The peak's merits [episode], and the best checkpoint's excess.

    They come from the file itself: after a crash it may be newer than the checkpoint that the run resumed from.
    """
    try:
        saved = tensorfile.read(checkpoints.path_of(training.path, name), parts=["peak"])
    except tensorfile.Damaged:  # or missing
        return None
    if not (training.config.eval_env or saved["env_changes"] == evaluation.env_changes):
        return None
    if "peak" in saved["state"]:
        return saved["state"]["peak"], saved.get("excess", 0.0)
    saved = load_saved(training.path, name)  # an earlier format kept only the mean
    with training.clock.timing("evaluate"):
        return training.evaluator.play_again(weights_of(saved), saved["deterministic"], evaluation).merits(env), 0.0


def _save(training: Training, name: str, state: dict[str, Any], **more: Any) -> None:
    with training.clock.timing("save"), training.interrupts.held():
        facts = {
            "algo": training.config.algo_name,
            "step": training.steps,
            "episodes": training.episodes,
            "seconds": training.budget.seconds,
            "env_changes": training.env_changes,
            "opponents": list(training.config.opponent),
            "deterministic": training.evaluator.deterministic,
        }
        checkpoints.save(training.path, name, facts | more | describe_actor(training.actor), state)
