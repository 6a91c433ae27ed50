"""Changes a run's course by its evaluations: stopping early, and curricula."""

from collections.abc import Mapping, Sequence
from typing import Any

from marl.training.callbacks.base import Callback
from marl.training.evaluation import Evaluation
from marl.training.loop import Training


class StopAtScore(Callback):
    def __init__(self, score: float) -> None:
        self._score = score

    def on_evaluation(self, training: Training, evaluation: Evaluation) -> None:
        if evaluation.mean_return >= self._score and training.env_changes == evaluation.env_changes:
            training.stop(f"an evaluation reached {self._score:g}")


class StopOnPlateau(Callback):
    saved = ("_best", "_since")

    def __init__(self, patience: int) -> None:
        self._patience, self._since = patience, 0
        self._best: float | None = None

    def on_evaluation(self, training: Training, evaluation: Evaluation) -> None:
        self._since += 1
        if training.env_changes != evaluation.env_changes:  # a new stage starts its own count
            self._best, self._since = None, 0
        elif self._best is None or evaluation.mean_return > self._best:
            self._best, self._since = evaluation.mean_return, 0
        if self._since >= self._patience:
            training.stop(f"no new best in {self._since} evaluations")


class Curriculum(Callback):
    """It comes before the two above, which never stop a run on the evaluation that opened a stage."""

    saved = ("_stage",)

    def __init__(self, stages: Sequence[Mapping[str, Any]]) -> None:
        self._stages, self._stage = stages, 0

    def on_evaluation(self, training: Training, evaluation: Evaluation) -> None:
        ahead = self._stages[self._stage :]
        if ahead and evaluation.mean_return >= ahead[0]["score"] and training.progress < 1:
            training.change_env(**ahead[0]["env_kwargs"])
            self._stage += 1
            training.console.notice(f"Stage {self._stage} starts at step {training.steps:,}: {ahead[0]['env_kwargs']}")
        training.log("stage", self._stage)
