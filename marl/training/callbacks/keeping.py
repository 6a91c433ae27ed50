"""Keeps things to look at: GIFs, and a sample of observations."""

from pathlib import Path

import numpy as np

from marl.envs.spec import EnvSpec
from marl.envs.streams import Purpose, derive_seed
from marl.experience.clips import Clip
from marl.experience.rollout import Rollout
from marl.runs.folder import replacing
from marl.runs.gifs import name_gif, write_gif
from marl.state import Stateful
from marl.training.callbacks.base import Callback, Episode
from marl.training.evaluation import Evaluation
from marl.training.loop import Training


class Gifs(Callback):
    def on_episode_end(self, training: Training, episode: Episode) -> None:
        if episode.clip is not None:
            _keep(training, episode.clip, name_gif("", episode.number, training.steps, episode.mean_return))

    def on_evaluation(self, training: Training, evaluation: Evaluation) -> None:
        keep_gifs(training, evaluation, "eval", training.episodes, training.steps)


def keep_gifs(training: Training, evaluation: Evaluation, kind: str, episode: int, step: int) -> list[Path]:
    """The episode that an evaluation filmed in each environment, if it filmed any."""
    paths = []
    for env, episodes in enumerate(evaluation.episodes):
        if episodes.clips[0] is not None:
            name = name_gif(f"{kind}_env{env}_" if env else f"{kind}_", episode, step, episodes.mean_returns[0])
            paths += _keep(training, episodes.clips[0], name)
    return paths


def _keep(training: Training, clip: Clip, name: str) -> list[Path]:
    if clip.trouble:
        training.console.notice(f"No GIFs: {clip.trouble}")
        return []
    with training.clock.timing("save"):
        return [write_gif(training.path / "gifs" / name, clip)]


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
