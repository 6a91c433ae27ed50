"""Keeps the episodes that were filmed, as GIFs."""

from pathlib import Path

from marl.experience.clips import Clip
from marl.runs.gifs import name_gif, write_gif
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
