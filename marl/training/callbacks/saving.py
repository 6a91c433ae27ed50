"""Saves checkpoints to resume from, and the best ones."""

from collections.abc import Mapping
from typing import Any

from marl.runs import checkpoints, tensorfile
from marl.runs.teams import describe_policy
from marl.training.callbacks.base import Callback
from marl.training.evaluation import Evaluation
from marl.training.loop import Training


class Saving(Callback):
    """It comes after the callbacks that have state, so that it saves their state as a batch left it."""

    def on_start(self, training: Training) -> None:
        is_saved = checkpoints.newest_first(training.path) and not training.reopened
        self._saved_step = training.steps if is_saved else -1
        self._saved_at, self._evaluated = training.budget.seconds, False
        self._save_latest(training)

    def on_evaluation(self, training: Training, evaluation: Evaluation) -> None:
        self._evaluated = True
        scores = {"best": evaluation.mean_return}
        if len(evaluation.reports) > 1:
            scores |= {f"best_env{env}": report["mean_return"] for env, report in enumerate(evaluation.reports)}
        for name, score in scores.items():
            if score >= _score_to_beat(training, name, evaluation.env_changes):
                state = {"policy": training.policy.state_dict(), "learner": training.learner.state_dict()}
                _save(training, name, state, eval_return=score, env_changes=evaluation.env_changes)

    def on_update_end(self, training: Training, metrics: Mapping[str, Any]) -> None:
        due = training.budget.seconds - self._saved_at >= training.config.checkpoint_seconds
        # Saving a replay is too slow to do at every evaluation as well.
        if due or (self._evaluated and training.algorithm.bytes_to_save < 2**24):
            self._save_latest(training)
        self._evaluated = False

    def on_finish(self, training: Training) -> None:
        self._save_latest(training)

    def _save_latest(self, training: Training) -> None:
        if training.steps == self._saved_step:
            return
        self._saved_at = training.budget.seconds
        with training.clock.timing("save"):
            state = training.state_dict()
        _save(training, checkpoints.name_for(training.steps), state)
        self._saved_step = training.steps
        with training.clock.timing("save"):
            for path in checkpoints.newest_first(training.path)[training.config.keep_checkpoints :]:
                checkpoints.remove(path)


def _score_to_beat(training: Training, name: str, env_changes: Mapping[str, Any]) -> float:
    """From the file itself: after a crash it may be newer than the checkpoint that the run resumed from."""
    try:
        saved = tensorfile.read(checkpoints.path_of(training.path, name), parts=())
    except tensorfile.Damaged:  # or missing
        return -float("inf")
    comparable = training.config.eval_env or saved["env_changes"] == env_changes
    return saved["eval_return"] if comparable else -float("inf")


def _save(training: Training, name: str, state: dict[str, Any], **more: Any) -> None:
    with training.clock.timing("save"), training.interrupts.held():
        facts = {"algo": training.config.algo, "step": training.steps, "episodes": training.episodes}
        facts |= {"seconds": training.budget.seconds, "env_changes": training.env_changes}
        facts |= more | describe_policy(training.policy)
        checkpoints.save(training.path, name, facts, state)
