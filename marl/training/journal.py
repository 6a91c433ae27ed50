"""Turns what happens in a run into rows, episodes and GIFs in its folder."""

from pathlib import Path

import numpy as np

from marl.experience.rollout import Episodes
from marl.runs.gifs import write_gif
from marl.runs.logs import Logs
from marl.training.console import Console
from marl.training.diagnostics import Averages


class Journal:
    def __init__(self, folder: Path, agents: list[str], env_labels: list[str], console: Console) -> None:
        self._folder, self._agents, self._labels, self._console = folder, agents, env_labels, console
        self._logs = Logs(folder)
        self.averages = Averages()
        self.episodes = 0
        self.logged_step = 0
        self.scores: dict[str, float] = {}  # the latest, for the progress bar

    def add_episodes(self, episodes: Episodes, env: int, step: int) -> None:
        if not len(episodes.lengths):
            return
        self.averages.add_returns("return", episodes, self._agents, _among(self._labels, env))
        self.averages.add("episode_length", episodes.lengths.sum(), len(episodes.lengths))
        columns = episodes.lengths, episodes.mean_returns, episodes.returns, episodes.present
        rows = [
            {
                "episode": self.episodes + index,
                "step": step,
                "env": self._labels[env],
                "length": length,
                "return": mean,
                "returns": {
                    agent: own for agent, own, here in zip(self._agents, returns, present, strict=True) if here
                },
            }
            for index, (length, mean, returns, present) in enumerate(zip(*map(np.ndarray.tolist, columns), strict=True))
        ]
        self._logs.write_episodes(rows)
        self.write_gifs(episodes, self.episodes, step)
        self.episodes += len(rows)

    def add_evaluation(self, results: list[Episodes], labels: list[str]) -> None:
        for env, episodes in enumerate(results):
            self.averages.add_returns("eval_return", episodes, self._agents, _among(labels, env))
            self.averages.add("eval_episode_length", episodes.lengths.sum(), len(episodes.lengths))

    def write_row(self, step: int, metrics: dict[str, float]) -> None:
        row = {"episodes": self.episodes, **metrics, **self.averages.take()}
        self._logs.write_metrics(step, row)
        self.logged_step = step
        self.scores |= {
            shown: row[name] for name, shown in (("return", "train"), ("eval_return", "eval")) if name in row
        }

    def write_gifs(self, episodes: Episodes, first: int, step: int, prefix: str = "") -> list[Path]:
        """A GIF for each recorded episode, numbering the episodes from `first`."""
        paths = []
        for index in np.flatnonzero(episodes.clips).tolist():
            clip = episodes.clips[index]
            if clip.problem:
                self._console.notice(f"No GIF: render() raised {clip.problem}")
            elif clip.frames:
                paths.append(write_gif(self._folder, clip, first + index, step, episodes.mean_returns[index], prefix))
            else:
                self._console.notice('No GIFs: the environment draws no picture with render_mode="rgb_array".')
        return paths

    def close(self) -> None:
        self._logs.close()


def _among(labels: list[str], env: int) -> str | None:
    """An environment's name, where it has to be told from others."""
    return labels[env] if len(labels) > 1 else None
