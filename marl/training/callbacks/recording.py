"""Turns what happens in a run into rows of its logs, and into its progress bar."""

from collections.abc import Mapping
from typing import Any

from marl.experience.rollout import Rollout
from marl.runs.logs import Logs
from marl.training.budget import Interval
from marl.training.callbacks.base import Callback, Episode
from marl.training.diagnostics import describe_actions
from marl.training.evaluation import Evaluation
from marl.training.loop import Training
from marl.training.rivalry import Rivalry

ROWS_PER_RUN = 100


class Recording(Callback):
    def __init__(self, logs: Logs) -> None:
        self._logs = logs
        self._episodes: list[dict[str, Any]] = []
        self._rollout: Rollout | None = None
        self._evaluated = False
        self._scores: dict[str, float] = {}  # the latest, for the progress bar

    def on_start(self, training: Training) -> None:
        self._rows = Interval(training.budget, training.config.log_every, ROWS_PER_RUN)
        self._logged_step = training.steps
        self._rivalry = Rivalry(training.policy.roster)

    def on_rollout_end(self, training: Training, rollout: Rollout) -> None:
        self._rollout, episodes, labels = rollout, rollout.episodes, training.env_labels
        if warning := self._rivalry.warning(rollout.moves):
            training.console.notice(warning)
        label = labels[training.env_in_turn] if len(labels) > 1 else None
        training.averages.add_episodes("", episodes, training.policy.spec.agents, label)

    def on_episode_end(self, training: Training, episode: Episode) -> None:
        facts = {"env": episode.env, "length": episode.length, "return": episode.mean_return}
        self._episodes.append({"episode": episode.number, "step": training.steps, **facts, "returns": episode.returns})

    def on_evaluation(self, training: Training, evaluation: Evaluation) -> None:
        self._evaluated = True
        self._logs.write("evaluations", [{"step": training.steps, **report} for report in evaluation.reports])
        for report, episodes in zip(evaluation.reports, evaluation.episodes, strict=True):
            label = report["env"] if len(evaluation.reports) > 1 else None
            training.averages.add_episodes("eval_", episodes, training.policy.spec.agents, label)
            for name in report.keys() & {"distance", "fall_rate"}:
                training.log(f"eval_{name}", report[name])

    def on_update_end(self, training: Training, metrics: Mapping[str, Any]) -> None:
        self._write_episodes()
        if self._rows.due() or self._evaluated:
            self._write_row(training)

    def on_finish(self, training: Training) -> None:
        self._write_episodes()
        if training.steps > self._logged_step:
            self._write_row(training)

    def _write_episodes(self) -> None:
        episodes, self._episodes = self._episodes, []
        self._logs.write("episodes", episodes)

    def _write_row(self, training: Training) -> None:
        assert self._rollout is not None  # steps come only with one
        actions, histograms = describe_actions(training.policy, self._rollout.moves, training.config.on_policy)
        counts = {"episodes": training.episodes, "seconds": training.budget.seconds, **training.learner.counts}
        times = {f"time/{task}_s": seconds for task, seconds in training.clock.totals.items()}
        row = {**counts, **actions, **training.averages.take(), **times}
        self._logs.write_metrics(training.steps, row, histograms)
        self._logged_step, self._evaluated = training.steps, False
        shown = {"train": "return", "eval": "eval_return"}
        self._scores |= {word: row[name] for word, name in shown.items() if name in row}
        training.console.progress(training.progress, training.steps, self._scores)
