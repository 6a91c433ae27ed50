"""Keeps a sample of what the agents observed."""

import numpy as np

from marl.envs.spec import EnvSpec
from marl.experience.rollout import Rollout
from marl.runs.folder import replacing
from marl.seeds import Purpose, derive_seed
from marl.state import Stateful
from marl.training.callbacks.base import Callback
from marl.training.evaluation import Evaluation
from marl.training.loop import Training


class ObservationSample(Stateful, Callback):
    """A uniform sample of all the training steps so far, by reservoir sampling."""

    saved = ("_observations", "_alive", "_seen", "_rng")

    def __init__(self, spec: EnvSpec, size: int, seed: int) -> None:
        blank = spec.blank(size)
        self._observations, self._alive, self._seen = blank.observations, blank.alive, 0
        self._rng = np.random.default_rng(derive_seed(seed, Purpose.SAMPLE))

    def on_rollout_end(self, training: Training, rollout: Rollout) -> None:
        numbers, size = self._seen + np.arange(len(rollout.alive)), len(self._alive)
        places = np.where(numbers < size, numbers, self._rng.integers(numbers + 1))
        kept = places < size
        self._observations[places[kept]], self._alive[places[kept]] = rollout.observations[kept], rollout.alive[kept]
        self._seen += len(numbers)

    def on_evaluation(self, training: Training, evaluation: Evaluation) -> None:
        self.on_finish(training)

    def on_finish(self, training: Training) -> None:
        with replacing(training.path / "observations.npz") as file:
            np.savez(file, observations=self._observations[: self._seen], alive=self._alive[: self._seen])
