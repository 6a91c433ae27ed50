"""Writes the episodes that a run filmed, and says what that costs when it is much."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from marl.config.settings import Config
from marl.envs.batched import BatchOptions
from marl.envs.headless import advice_on
from marl.envs.registry import is_batched
from marl.envs.spec import EnvSpec
from marl.envs.survey import SEED, opened, random_play
from marl.errors import RunError, UsageError, in_one_line, say
from marl.rollout.rollout import Rollout
from marl.runs.tapes import Shelf, joined
from marl.training.callbacks import Callback, Episode
from marl.training.evaluation import Evaluation
from marl.training.reruns import Theatre
from marl.training.trainer import Training
from marl.viz.camera import Footage
from marl.viz.recordings import Clip, list_gifs, name_gif, write_gif

# Shares of a run's time: the most that drawing may take of --minutes, and the cost of recording that is worth a word.
MOST_DRAWING = 0.25
MUCH = 0.2
SECONDS_BEFORE_JUDGING = 10
EXTREMES = ("highest_", "lowest_")


class Gifs(Callback):
    def on_start(self, training: Training) -> None:
        self._start = training.budget.seconds
        self._filming = self._drawing = 0.0  # seconds, in the collectors and here
        self._ended = self._undrawn = 0
        self._told_cost = False

    def on_rollout_end(self, training: Training, rollout: Rollout) -> None:
        self._filming += rollout.filming_seconds

    def on_episode_end(self, training: Training, episode: Episode) -> None:
        if episode.film is None:
            return
        self._ended += 1
        minutes = training.config.minutes  # the allowance grows with the run, so that GIFs come from all of it
        is_late = minutes and self._drawing > MOST_DRAWING * 60 * minutes * training.progress
        if isinstance(episode.film, Footage) and (is_late or training.interrupts.is_waiting):
            self._undrawn += bool(is_late)
            return
        start = time.perf_counter()
        _keep(training, episode.film, name_gif("", episode.number, training.steps, episode.mean_return))
        self._drawing += time.perf_counter() - start

    def on_evaluation(self, training: Training, evaluation: Evaluation) -> None:
        if training.config.gifs and training.config.eval_gifs:
            with training.clock.timing("evaluate"):
                film_again(training, evaluation, "eval", training.episodes, training.steps)

    def on_update_end(self, training: Training, metrics: Mapping[str, Any]) -> None:
        seconds = self._seconds(training)
        cost = self._filming + self._drawing
        if seconds > SECONDS_BEFORE_JUDGING and cost > MUCH * seconds and not self._told_cost:
            self._told_cost = True
            training.console.notice(
                f"Recording takes {cost / seconds:.0%} of the time. To train sooner, raise --gif-every."
            )

    def on_finish(self, training: Training) -> None:
        if self._undrawn:
            training.console.notice(
                f"{self._undrawn:,} of {self._ended:,} filmed episodes got no GIF, since drawing may take only "
                f"{MOST_DRAWING:.0%} of --minutes. With a budget of --steps alone, all are drawn."
            )
        elif self._filming and not self._ended:
            training.console.notice("No GIFs of training: no episode that was being filmed had ended yet.")

    def _seconds(self, training: Training) -> float:
        return training.budget.seconds - self._start


def can_film_training(spec: EnvSpec, config: Config) -> bool:
    """Some simulators open a window as they start. If that fails, they can still be trained on, without drawing."""
    for environment in config.environments:
        if not is_batched(environment[0]):
            try:
                with opened(environment, BatchOptions.like(spec, draw=True)) as env:
                    next(random_play(env, SEED))
            except Exception as error:
                say(_failure(error))
                return False
    return True


def film_again(
    training: Training, evaluation: Evaluation, kind: str, episode: int, step: int, is_closing: bool = False
) -> list[Path]:
    """Its first episode in each environment. Scores are never played while drawing, so this can cost only the GIF."""
    try:
        filmed = training.evaluator.film(evaluation, is_closing)
    except Exception as error:
        training.console.notice(_failure(error))
        return []
    paths = []
    for env, played in enumerate(filmed.played):
        score = played.episodes.mean_returns_of(filmed.scored)[0]
        name = name_gif(f"{kind}_env{env}_" if env else f"{kind}_", episode, step, score)
        paths += _keep(training, played.episodes.clips[0], name)
    return paths


def film_extremes(training: Training) -> None:
    """The best and the worst of the training episodes, from their recordings."""
    for gif in list_gifs(training.path):
        if gif.prefix in EXTREMES:  # a resumed run may have outdone them
            gif.path.unlink()
    if not (contents := Shelf(training.path).contents("training")):
        return
    numbers, scores = joined(contents)
    theatre = Theatre(training.path, training.config, training.actor.spec, training.opponent_pool.opponents)
    for prefix, number in zip(EXTREMES, numbers[[scores.argmax(), scores.argmin()]].tolist(), strict=True):
        try:
            rerun = theatre.rerun("training", number)
            clip = rerun.clip(training.config.gif_strip, keeps_all=False)
        except (UsageError, RunError) as error:
            training.console.notice(f"No GIFs of the best and the worst episode. {error}")
            return
        except Exception as error:
            training.console.notice(_failure(error))
            return
        if not rerun.trouble:
            _keep(training, clip, name_gif(prefix, number, rerun.row["step"], rerun.row["return"]))


def _failure(error: Exception) -> str:
    return f"No GIFs: once asked to draw, the environment raised {in_one_line(error)}{advice_on(error)}"


def _keep(training: Training, film: Clip | Footage, name: str) -> list[Path]:
    with training.clock.timing("save"):
        if (clip := film.drawn()).trouble:
            training.console.notice(f"No GIFs: {clip.trouble}")
            return []
        return [write_gif(training.path / "gifs" / name, clip)]
