"""--cost-limit: measures the costs of the policy as it is played, and moves their prices until each limit is kept."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from marl.budget import Interval
from marl.config.settings import Config
from marl.envs.batched import BatchOptions
from marl.envs.spec import EnvSpec
from marl.envs.survey import SEED, opened, random_play
from marl.errors import UsageError, did_you_mean
from marl.policy.groups import teams_of
from marl.rollout.logbook import Notes
from marl.rollout.rollout import Rollout
from marl.training.callbacks import Callback
from marl.training.environments import labels, selection_environments
from marl.training.evaluation import Evaluation
from marl.training.trainer import Training

PROBES = 50  # in a run whose policy is played otherwise than it explores
# A cost aims under its limit, by standard errors of an evaluation, and by more while evaluations find it over.
ERRORS = (1.5, 3.0)  # at least, and at most
LEANING = 0.5  # of those, after each evaluation
MARGINS = (0.02, 0.5)  # as shares of the limit: at least, and at most
EASING = 0.5  # the share of a run over which a target comes down from the first cost
MEMORY = 0.15  # the share of a run over which a cost's spread is measured
SEARCHED = 2000  # steps of random play, and then the rest of an episode, within which a key must come


class Limits(Callback):
    saved = ("_progress", "_variances", "_judged_on", "_errors", "_probed_at", "_first_excess")

    def __init__(self, config: Config) -> None:
        self._names = list(config.cost_limit)
        self._limits = np.array(list(config.cost_limit.values()))
        self._progress = 0.0  # at the last measurement
        self._variances = np.zeros(len(self._names))  # of an episode's costs
        self._judged_on = 0  # episodes in the latest evaluation
        self._errors = ERRORS[0]
        self._probed_at = 0  # the step
        self._first_excess = np.zeros(len(self._names))  # over each limit, at the first measurement

    def on_start(self, training: Training) -> None:
        self._probes = Interval(training.budget, None, PROBES)
        self._plays_as_it_explores = training.algorithm.stochastic and not training.evaluator.deterministic

    def on_rollout_end(self, training: Training, rollout: Rollout) -> None:
        if rollout.entries is not None:
            costs = self._costs_in(rollout.entries.notes)
            for name, column in zip(self._names, costs.T, strict=True):
                training.averages.add(f"cost/{name}", column.sum(), len(column))
            if self._plays_as_it_explores:
                self._follow(training, costs)

    def on_evaluation(self, training: Training, evaluation: Evaluation) -> None:
        self._judged_on = len(evaluation.net_returns())
        self._errors = float(np.clip(self._errors + (LEANING if evaluation.excess() else -LEANING / 2), *ERRORS))
        for name in self._names:
            training.log(f"eval_cost/{name}", max(report["limits"][name]["cost"] for report in evaluation.reports))

    def on_update_end(self, training: Training, metrics: Mapping[str, Any]) -> None:
        if self._probes.due() and not (self._plays_as_it_explores or training.is_over):
            with training.clock.timing("evaluate"):
                weights = training.actor.weights()
                counts = training.steps, self._probed_at, training.episodes
                probe = training.evaluator.probe(weights, training.env_changes, *counts)
            self._probed_at = training.steps
            self._follow(training, np.concatenate([self._costs_in(each.entries.notes) for each in probe.played]))

    def _costs_in(self, notes: Notes) -> np.ndarray:
        """[episode, cost]"""
        return np.stack([notes.sums_of(name) for name in self._names], 1)

    def _follow(self, training: Training, costs: np.ndarray) -> None:
        prices = training.algorithm.prices
        assert prices is not None
        if not self._progress:
            self._first_excess = (costs.mean(0) - self._limits).clip(0)
        elapsed = training.progress - self._progress
        self._progress = training.progress
        # One episode has no spread of its own, so its distance from the limit stands in.
        variances = costs.var(0, ddof=1) if len(costs) > 1 else (costs[0] - self._limits) ** 2
        self._variances = self._variances + (variances - self._variances) * min(elapsed / MEMORY, 1)

        size = np.abs(self._limits)
        noise = self._errors * np.sqrt(self._variances / (self._judged_on or training.evaluator.episodes))
        targets = self._limits - noise.clip(*np.outer(MARGINS, size))
        # A team that has yet to learn its task could keep a limit only by doing nothing, and would go on so.
        allowance = self._first_excess * max(1 - self._progress / EASING, 0) ** 3
        # In units that a rare cost's own noise seldom exceeds, or clipping its errors would bias them.
        units = size + allowance + np.sqrt(self._variances / len(costs)) + np.finfo(np.float32).tiny
        prices.follow((costs.mean(0) - targets - allowance) / units, elapsed)
        for name, price in zip(self._names, prices.values.tolist(), strict=True):
            training.log(f"price/{name}", price)


def require_figures(spec: EnvSpec, config: Config) -> None:
    """Every key that --cost-limit or --best-by names must come in random play, wherever it is needed."""
    if not (wanted := {*config.cost_limit, *filter(None, [config.best_by_key])}):
        return
    if len(set(teams_of(spec.agents, config.teams)).difference(config.opponent)) > 1:
        raise UsageError("--cost-limit and --best-by judge one team, and several learn. See --teams and --opponent.")
    places = [(environment, wanted) for environment in selection_environments(config)]
    places += [(environment, set(config.cost_limit)) for environment in config.environments if config.eval_env]
    for label, (environment, needed) in zip(labels([place for place, _ in places]), places, strict=True):
        found: set[str] = set()
        with opened(environment, BatchOptions.like(spec, episode_limit=config.episode_limit, state=False)) as env:
            env.notes_figures = True
            for step, moment in enumerate(random_play(env, SEED)):
                found.update(env.figures(env.everyone))
                most = SEARCHED if moment.ended else SEARCHED + (config.episode_limit or 0)
                if needed <= found or step > most:
                    break
        for name in sorted(needed - found):
            known = f"There are: {', '.join(sorted(found))}." if found else "There are no numbers in them."
            raise UsageError(
                f"{name} never appeared in the infos of {label}.{did_you_mean(name, found)} {known} "
                "If it comes only now and then, give it as 0 on the other steps."
            )
