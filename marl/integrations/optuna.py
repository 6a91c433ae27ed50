"""Optuna chooses a search's trials, and says which to give up on."""

import json
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState

from marl.config.commands import Span

RANDOM_TRIALS = 6  # before the sampler trusts its model
UNPRUNED_TRIALS = 3
UNPRUNED_EVALUATIONS = 2


class Study:
    """An Optuna study whose trials go by name. Choices are passed as JSON, since Optuna takes only simple values."""

    def __init__(self, axes: Mapping[str, Sequence[Any] | Span], seed: int) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._space = {name: _distribution(axis) for name, axis in axes.items()}
        self._choices = {name for name, axis in axes.items() if not isinstance(axis, Span)}
        with warnings.catch_warnings(action="ignore"):  # some versions call the liar experimental
            # The liar keeps trials that run side by side from all trying the same thing.
            sampler = optuna.samplers.TPESampler(seed=seed % 2**32, n_startup_trials=RANDOM_TRIALS, constant_liar=True)
        pruner = optuna.pruners.MedianPruner(n_startup_trials=UNPRUNED_TRIALS, n_warmup_steps=UNPRUNED_EVALUATIONS)
        self._study = optuna.create_study(direction="maximize", sampler=sampler, pruner=pruner)
        self._trials: dict[str, optuna.Trial] = {}
        self._reported: dict[str, int] = {}

    def ask(self, name: str, point: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Start a trial and return its settings. `point` replays settings that were chosen earlier."""
        if point is not None:
            self._study.enqueue_trial({k: json.dumps(v) if k in self._choices else v for k, v in point.items()})
        self._trials[name] = trial = self._study.ask(self._space)
        return {key: json.loads(value) if key in self._choices else value for key, value in trial.params.items()}

    def report(self, name: str, scores: Sequence[float]) -> None:
        """Tell Optuna the scores that it has not seen yet. `scores` are all of the trial's evaluations so far."""
        for number in range(self._reported.get(name, 0), len(scores)):
            self._trials[name].report(scores[number], number)
            self._reported[name] = number + 1

    def should_prune(self, name: str) -> bool:
        return self._trials[name].should_prune()

    def tell(self, name: str, score: float | None, pruned: bool) -> None:
        if pruned:
            state = TrialState.PRUNED
        elif score is None:
            state = TrialState.FAIL
        else:
            state = TrialState.COMPLETE
        self._study.tell(self._trials[name], score, state)


def _distribution(axis: Sequence[Any] | Span) -> BaseDistribution:
    if not isinstance(axis, Span):
        return CategoricalDistribution([json.dumps(choice) for choice in axis])
    if isinstance(axis.low, int) and isinstance(axis.high, int):
        return IntDistribution(axis.low, axis.high, axis.log)
    return FloatDistribution(axis.low, axis.high, axis.log)
