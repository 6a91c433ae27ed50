"""Keeps the cores busy with a sweep's runs."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from marl.config.settings import Config
from marl.errors import UsageError
from marl.runs.job import LOG, Job
from marl.sweeps.plan import Plan
from marl.sweeps.sources import Source, Trial
from marl.training.configuring import algorithm_of
from marl.training.interrupts import Interrupts

SECONDS_BETWEEN_LOOKS = 0.1


@dataclass(frozen=True)
class Site:
    """Where runs are carried out."""

    launch: Callable[[Config, Path], Job]
    cores: Callable[[], float]  # a cluster's can change


@dataclass
class _Running:
    trial: Trial
    job: Job
    cores: int
    pruned: bool = False


class Scheduler:
    def __init__(self, plan: Plan, source: Source, site: Site, announce: Callable[[Trial], None]) -> None:
        self._plan = plan
        self._source = source
        self._site = site
        self._announce = announce
        self._running: list[_Running] = []
        self._interrupts = Interrupts()

    def run(self) -> None:
        """On Ctrl-C, every run saves and ends before KeyboardInterrupt is raised."""
        with self._interrupts:
            try:
                for trial in self._source:
                    self._start(trial)
                    self._wait(lambda: self._has_room(1))  # so that the next is chosen knowing all that it can
                self._wait(lambda: not self._running)
            finally:
                for each in self._running:
                    each.job.stop()
                while any(each.job.poll() is None for each in self._running):
                    time.sleep(SECONDS_BETWEEN_LOOKS)

    def _start(self, trial: Trial) -> None:
        try:
            config = self._plan.config(trial.point, tell=lambda _: None)
        except UsageError as error:  # a search can draw values that do not go together
            trial.folder.mkdir(exist_ok=True)
            (trial.folder / LOG).write_text(f"error: {error}\n", encoding="utf-8")
            return self._settle(trial, "failed")
        if trial.is_finished:
            return self._settle(trial, "done")
        self._wait(lambda: self._has_room(cores_used(config)))
        with self._interrupts.held():
            self._running.append(_Running(trial, self._site.launch(config, trial.folder), cores_used(config)))

    def _has_room(self, cores: int) -> bool:
        if self._plan.options.jobs is not None:
            return len(self._running) < self._plan.options.jobs
        return not self._running or sum(each.cores for each in self._running) + cores <= self._site.cores()

    def _wait(self, until: Callable[[], bool]) -> None:
        while not until():
            time.sleep(SECONDS_BETWEEN_LOOKS)
            with self._interrupts.held():
                for each in list(self._running):
                    self._look_at(each)

    def _look_at(self, each: _Running) -> None:
        if each.job.poll() is not None:
            self._running.remove(each)
            if each.trial.is_finished:
                self._settle(each.trial, "done")
            else:
                self._settle(each.trial, "pruned" if each.pruned else "failed")
        elif not each.pruned and self._source.should_prune(each.trial):
            each.pruned = True
            each.job.stop()

    def _settle(self, trial: Trial, state: str) -> None:
        trial.state = state
        self._source.settle(trial)
        self._announce(trial)


def cores_used(config: Config) -> int:
    """Count the cores that a run keeps busy. Its workers and its learner take turns, unless they overlap."""
    overlaps = algorithm_of(config).overlaps(config)
    return config.workers + config.threads if overlaps else max(config.workers, config.threads)
