"""What watches a run: the public base class, and the logs, report, early stopping and curricula."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from marl.algorithms.updater import rows_in_a_micro_batch
from marl.budget import Interval
from marl.envs.spec import EnvSpec
from marl.errors import UsageError
from marl.policy.negotiation.claims.outcomes import clashes_in
from marl.rollout.rollout import Rollout, Trajectory
from marl.runs.folder import replacing
from marl.runs.logs import Logs
from marl.runs.tensorfile import is_plain
from marl.seeds import Purpose, derive_seed
from marl.state import Stateful
from marl.training.evaluation import Evaluation
from marl.training.metrics import describe_actions
from marl.viz.camera import Footage
from marl.viz.recordings import Clip
from marl.viz.report import write_report
from marl.viz.views import sample_views, write_views

if TYPE_CHECKING:
    from marl.training.trainer import Training


@dataclass(slots=True)
class Episode:
    """A training episode that has ended."""

    number: int
    env: str
    length: int
    mean_return: float  # over the agents that took part, and that no opponent played
    returns: dict[str, float]  # raw, by agent
    film: Clip | Footage | None = field(repr=False)

    @property
    def clip(self) -> Clip | None:
        return None if self.film is None else self.film.drawn()


class Callback:
    """Override what you need. Each batch calls the four in the middle, in this order.

    Attributes named in `saved` go into checkpoints, and come back when a run resumes.
    """

    saved: tuple[str, ...] = ()

    def state_dict(self) -> dict[str, Any]:
        state = {name: getattr(self, name) for name in self.saved if hasattr(self, name)}
        for name, value in state.items():
            if not is_plain(value):
                raise UsageError(
                    f"{type(self).__name__}.{name} cannot be saved. It may hold numbers, text, lists, tuples, dicts, "
                    "arrays of numbers and tensors, but no subclass of those."
                )
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, value in state.items():
            setattr(self, name, value)

    def on_start(self, training: Training) -> None:
        """Before the first batch, of a resumed run too."""

    def on_rollout_end(self, training: Training, rollout: Rollout) -> None:
        """A batch has been collected."""

    def on_episode_end(self, training: Training, episode: Episode) -> None:
        """Once for each training episode that ended in it."""

    def on_evaluation(self, training: Training, evaluation: Evaluation) -> None:
        """If one was due, after the batch's updates."""

    def on_update_end(self, training: Training, metrics: Mapping[str, Any]) -> None:
        """All the work on a batch is done. `metrics` are the means over its updates, of which there may be none."""

    def on_finish(self, training: Training) -> None:
        """Training is over, or was interrupted. This is not called after a failure."""


ROWS_PER_RUN = 100
SAMPLE_ROWS = 512
TEAMS_SHOWN = 4


class Recording(Callback):
    def __init__(self, logs: Logs) -> None:
        self._logs = logs
        self._sample: Trajectory | None = None  # of the latest rollout
        self._evaluated = False
        self._scores: dict[str, float] = {}  # the latest, for the progress bar

    def on_start(self, training: Training) -> None:
        self._rows = Interval(training.budget, training.config.log_every, ROWS_PER_RUN)
        self._logged_step = training.steps

    def on_rollout_end(self, training: Training, rollout: Rollout) -> None:
        episodes = rollout.episodes
        labels = training.env_labels
        rows = len(rollout.trajectory.copies)
        most = min(SAMPLE_ROWS, rows_in_a_micro_batch(training.actor.spec))
        self._sample = rollout.trajectory[np.arange(0, rows, -(-rows // most))].numpy()
        label = labels[training.env_in_turn] if len(labels) > 1 else None
        training.averages.add_episodes("", episodes, training.actor.groups, training.scored, label)
        if training.actor.spec.has_claims:
            inputs = rollout.trajectory.inputs
            clashes = clashes_in(inputs.leaves[rollout.layout.first_table], inputs.alive, rollout.trajectory.actions)
            training.averages.add("clashes", int(clashes.sum()), rows)
        if (deal := rollout.trajectory.deal) is not None:
            training.averages.add("deal_rate", int(deal.is_bound.any(1).sum()), int((deal.is_party.sum(1) > 1).sum()))

    def on_evaluation(self, training: Training, evaluation: Evaluation) -> None:
        self._evaluated = True
        self._logs.write("evaluations", [{"step": training.steps, **report} for report in evaluation.reports])
        for report, played in zip(evaluation.reports, evaluation.played, strict=True):
            label = report["env"] if len(evaluation.reports) > 1 else None
            training.averages.add_episodes("eval_", played.episodes, training.actor.groups, training.scored, label)
            for name in report.keys() & {"distance", "fall_rate", "score", "deal_rate"}:
                training.log(f"eval_{name}", report[name])

    def on_update_end(self, training: Training, metrics: Mapping[str, Any]) -> None:
        if self._rows.due() or self._evaluated:
            self._write_row(training)

    def on_finish(self, training: Training) -> None:
        if training.steps > self._logged_step:
            self._write_row(training)

    def _write_row(self, training: Training) -> None:
        sample = self._sample
        stochastic = training.algorithm.stochastic
        actions, histograms = ({}, {}) if sample is None else describe_actions(training.actor, sample, stochastic)
        counts = {"episodes": training.episodes, "seconds": training.budget.seconds, **training.algorithm.counts}
        times = {f"time/{task}_s": seconds for task, seconds in training.clock.totals.items()}
        row = {**counts, **actions, **training.averages.take(), **times}
        self._logs.write_metrics(training.steps, row, histograms)
        self._logged_step = training.steps
        self._evaluated = False
        shown = {"score": "eval_return", "while exploring": "return"}
        if len(teams := training.actor.groups.teams) > 1:
            shown = {f"eval {team}": f"eval_return_by_team/{team}" for team in list(teams)[:TEAMS_SHOWN]}
        self._scores |= {word: row[name] for word, name in shown.items() if name in row}
        if "score" in self._scores and not stochastic:  # noise that never fades would make a good policy look poor
            self._scores.pop("while exploring", None)
        training.console.progress(training.progress, training.steps, self._scores)


class Views(Callback):
    """Draws what agents see, from the first batch after each evaluation."""

    _is_due = True

    def on_evaluation(self, training: Training, evaluation: Evaluation) -> None:
        self._is_due = True

    def on_rollout_end(self, training: Training, rollout: Rollout) -> None:
        if self._is_due and (views := sample_views(training.actor.spec, rollout.trajectory.inputs.numpy())):
            self._is_due = False
            with training.clock.timing("save"):
                write_views(views, training.path)


SECONDS_BETWEEN_REPORTS = 20
SHARE_FOR_REPORTS = 0.01


class Reporting(Callback):
    _due_at = -float("inf")

    def on_update_end(self, training: Training, metrics: Mapping[str, Any]) -> None:
        if time.monotonic() >= self._due_at and not training.is_over:
            self._write(training)

    def on_finish(self, training: Training) -> None:
        if not training.is_over:  # or the closing score is about to write it
            self._write(training)

    def _write(self, training: Training) -> None:
        with training.clock.timing("save"):
            write_report([training.path], training.path / "report.html")
        self._due_at = time.monotonic() + max(SECONDS_BETWEEN_REPORTS, training.clock.last / SHARE_FOR_REPORTS)


class ObservationSample(Stateful, Callback):
    """A uniform sample of all the training steps so far, by reservoir sampling."""

    saved = ("_observations", "_alive", "_seen", "_rng")

    def __init__(self, spec: EnvSpec, size: int, seed: int) -> None:
        self._alive = np.zeros((size, len(spec.agents)), bool)
        self._seen = 0
        self._observations = np.zeros((*self._alive.shape, spec.observation_size), np.float32)
        self._rng = np.random.default_rng(derive_seed(seed, Purpose.SAMPLE))

    def on_rollout_end(self, training: Training, rollout: Rollout) -> None:
        numbers = self._seen + np.arange(len(rollout.alive))
        size = len(self._alive)
        places = np.where(numbers < size, numbers, self._rng.integers(numbers + 1))
        kept = places < size
        seen = rollout.trajectory.inputs[np.flatnonzero(kept)].numpy()
        self._observations[places[kept]] = rollout.layout.flat(seen.leaves)
        self._alive[places[kept]] = seen.alive
        self._seen += len(numbers)

    def on_evaluation(self, training: Training, evaluation: Evaluation) -> None:
        self.on_finish(training)

    def on_finish(self, training: Training) -> None:
        with replacing(training.path / "observations.npz") as file:
            np.savez(file, observations=self._observations[: self._seen], alive=self._alive[: self._seen])


class StopAtScore(Callback):
    def __init__(self, score: float) -> None:
        self._score = score

    def on_evaluation(self, training: Training, evaluation: Evaluation) -> None:
        is_reached = evaluation.score >= self._score and not evaluation.excess()
        if is_reached and training.env_changes == evaluation.env_changes:
            training.stop(f"an evaluation reached {self._score:g}")


class StopOnPlateau(Callback):
    saved = ("_best", "_since", "_weights")

    def __init__(self, patience: int) -> None:
        self._patience = patience
        self._since = 0
        self._best: float | None = None
        self._weights: dict[str, np.ndarray] = {}  # between rivals: when a team last gained

    def on_evaluation(self, training: Training, evaluation: Evaluation) -> None:
        self._since += 1
        if training.env_changes != evaluation.env_changes:  # a new stage starts its own count
            self._best = None
            self._since = 0
            self._weights = {}
        elif self._has_gained(training, evaluation):
            self._since = 0
        if self._since >= self._patience:
            training.stop(f"no new best in {self._since} evaluations")

    def _has_gained(self, training: Training, evaluation: Evaluation) -> bool:
        if training.evaluator.has_rivals:  # their mean return may never move, however much both learn
            weights = training.actor.weights()
            with training.clock.timing("evaluate"):
                gained = not self._weights or training.evaluator.has_any_team_gained(weights, self._weights, evaluation)
            self._weights = weights if gained else self._weights
            return gained
        if evaluation.excess():  # until a first evaluation keeps the limits, there is no best to beat
            return self._best is None
        merit = float(evaluation.merits().mean())
        gained = self._best is None or merit > self._best
        self._best = merit if gained else self._best
        return gained


class Curriculum(Callback):
    """It comes before the two above, which never stop a run on the evaluation that opened a stage."""

    saved = ("_stage",)

    def __init__(self, stages: Sequence[Mapping[str, Any]]) -> None:
        self._stages = stages
        self._stage = 0

    def on_evaluation(self, training: Training, evaluation: Evaluation) -> None:
        ahead = self._stages[self._stage :]
        if ahead and evaluation.score >= ahead[0]["score"] and training.progress < 1:
            training.change_env(**ahead[0]["env_kwargs"])
            self._stage += 1
            training.console.notice(f"Stage {self._stage} starts at step {training.steps:,}: {ahead[0]['env_kwargs']}")
        training.log("stage", self._stage)
