"""The training loop, the same for every algorithm."""

import dataclasses
import itertools
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from marl.config.settings import Config
from marl.envs.streams import Purpose
from marl.experience.pool import Pool
from marl.experience.rollout import Rollout
from marl.negotiation.team import TeamPolicy
from marl.runs import checkpoints
from marl.runs.policy import describe_policy
from marl.training.algorithms import Algorithm
from marl.training.budget import Budget, Interval
from marl.training.console import Console
from marl.training.diagnostics import Rivalry, action_metrics
from marl.training.evaluation import Evaluator, mean_score
from marl.training.interrupts import Interrupts
from marl.training.journal import Journal

SECONDS_BETWEEN_SAVES = 30


@dataclass
class Best:
    score: float
    step: int
    episodes: int
    weights: dict[str, np.ndarray]


@dataclass
class Loop:
    config: Config
    folder: Path
    policy: TeamPolicy
    algorithm: Algorithm
    pool: Pool
    evaluator: Evaluator
    journal: Journal
    console: Console
    budget: Budget
    interrupts: Interrupts
    best: Best | None = None

    def run(self) -> Best:
        """Train until the budget is spent. After Ctrl-C, save and raise KeyboardInterrupt."""
        try:
            self._train()
        except KeyboardInterrupt:
            with self.interrupts.held():
                self._save("latest")
                if self.budget.steps > self.journal.logged_step:
                    self._log({})
            raise
        finally:
            self.console.end_progress()
        if not self.algorithm.learner.counts["policy_updates"]:
            self.console.notice("The budget ran out before the first policy update, so nothing was learned.")
        assert self.best is not None  # the last iteration always evaluates
        return self.best

    def _train(self) -> None:
        config, budget, rivalry = self.config, self.budget, Rivalry(self.policy.roster)
        evaluations, rows = Interval(budget, config.eval_every, 10), Interval(budget, config.log_every, 100)
        self._save("latest")
        for env in itertools.cycle(range(len(config.env))):
            rollout = self._collect(env)
            if warning := rivalry.warning(rollout.moves):
                self.console.notice(warning)
            self._learn(rollout)

            finished = budget.progress >= 1
            evaluating = (evaluations.due() and self.algorithm.learner.counts["policy_updates"] > 0) or finished
            if evaluating or budget.seconds - self._saved_at >= SECONDS_BETWEEN_SAVES:
                self._save("latest")
            if evaluating:
                self._evaluate()
            if rows.due() or evaluating:
                self._log(action_metrics(self.policy, rollout.moves))
            if finished:
                return

    def _collect(self, env: int) -> Rollout:
        start = time.perf_counter()
        order = dataclasses.replace(self.algorithm.order(self.budget), env=env, seconds=self.budget.seconds_left)
        rollout = self.pool.collect(self.policy.weights(), order)
        self.journal.averages.add("time/step_ms", 1000 * (time.perf_counter() - start), rollout.steps)
        with self.interrupts.held():
            self.budget.steps += rollout.steps
            self.journal.add_episodes(rollout.episodes, env, self.budget.steps)
        return rollout

    def _learn(self, rollout: Rollout) -> None:
        updates = self.algorithm.learn(rollout, self.budget)
        while self.budget.seconds_left > 0:
            start = time.perf_counter()
            with self.interrupts.held():
                metrics = next(updates, None)
            if metrics is None:
                return
            self.journal.averages.add_each({**metrics, "time/update_ms": 1000 * (time.perf_counter() - start)})

    def _evaluate(self) -> None:
        weights = self.policy.weights()
        results = self.evaluator.play(weights, Purpose.EVALUATION)
        self.journal.add_evaluation(results, self.evaluator.labels)
        score = mean_score(results)
        if self.best is None or score >= self.best.score:
            self.best = Best(score, self.budget.steps, self.journal.episodes, weights)
            self._save("best", eval_return=score)

    def _log(self, metrics: dict[str, float]) -> None:
        budget = self.budget
        with self.interrupts.held():
            self.journal.write_row(
                budget.steps, {"seconds": budget.seconds, **self.algorithm.learner.counts, **metrics}
            )
        self.console.progress(budget.progress, budget.steps, self.journal.scores)

    def _save(self, name: str, **more: float) -> None:
        facts = {
            "algo": self.config.algo,
            "step": self.budget.steps,
            "episodes": self.journal.episodes,
            **more,
        }
        with self.interrupts.held():
            state = {"policy": self.policy.state_dict(), "learner": self.algorithm.learner.state_dict()}
            checkpoints.save(self.folder, name, facts | describe_policy(self.policy), state)
        self._saved_at = self.budget.seconds
