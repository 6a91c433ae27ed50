"""An arena in which every decision of the pupil's is labelled with what its teacher would do there.

Ross et al. (2011), A reduction of imitation learning and structured prediction to no-regret online learning,
arXiv:1011.0686
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from marl.envs.batched import BatchedEnv, TimeStep
from marl.envs.spec import Observation
from marl.nn import Actor
from marl.policy.step import Record
from marl.rollout.exploration import Exploration
from marl.rollout.host import EpisodeStatistics, HostArena
from marl.rollout.opposition import Opposition
from marl.runs.opponents import Opponent
from marl.viz.camera import Filming

EVERYONES = "observations"  # the parameter in which a teacher's function is given all the agents' observations


class Teacher(Protocol):
    """It is told of every step, as an `Opposition` is, and gives flat actions."""

    def begun(self, copies: np.ndarray, seen: Observation) -> Any: ...

    def stepped(self, copies: np.ndarray, step: TimeStep) -> Any: ...

    def with_their_actions(self, copies: np.ndarray, actions: np.ndarray) -> np.ndarray: ...


class Asked(Opposition):
    """A function, a class or another run."""

    role = "teacher"

    def _ask(self, play: Callable[..., Any], copy: int, seat: int) -> Any:
        if EVERYONES not in inspect.signature(play).parameters:
            return super()._ask(play, copy, seat)
        agents = self._env.spec.agents
        seats = np.flatnonzero(self._seen.alive[copy]).tolist()
        seen = {agents[each]: self._env.own_observation(copy, each, self._seen) for each in seats}
        return play(agents[seat], seen[agents[seat]], **{EVERYONES: seen})


class Following(Exploration):
    """While it `follows`, agents do as the teacher does. Otherwise they do what they think best."""

    def __init__(self, actor: Actor, rng: np.random.Generator, copies: int) -> None:
        super().__init__(actor, rng)
        self.labels = np.zeros((copies, len(actor.spec.agents), actor.spec.layout.width), np.float32)
        self.follows = True

    def act(self, commits: Tensor, masks: Tensor) -> Tensor:
        return torch.tensor(self.labels) if self.follows else self.head.greedy(commits, masks)


class Classroom(HostArena):
    def __init__(self, env: BatchedEnv, following: Following, teacher: Teacher, opponents: Sequence[Opponent]) -> None:
        super().__init__(EpisodeStatistics(env, following.actor, Filming()), following, opponents)
        self._following = following
        self._teacher = teacher
        self._labelled: list[tuple[np.ndarray, np.ndarray]] = []

    def begin(self, which: np.ndarray, seen: Observation) -> Observation:
        seen = super().begin(which, seen)
        copies = which.nonzero()[0]
        self._teacher.begun(copies, seen[copies])
        self._ask(copies)
        return seen

    def advance(self, which: np.ndarray, actions: np.ndarray, so_far: TimeStep) -> TimeStep:
        outcome = super().advance(which, actions, so_far)
        copies = which.nonzero()[0]
        self._teacher.stepped(copies, replace(outcome, rewards=outcome.rewards - so_far.rewards)[copies])
        self._ask(copies[~outcome.ended[copies]])
        return outcome

    def watch(self, record: Record, playing: np.ndarray, at_random: bool) -> None:
        super().watch(record, playing, at_random)
        self._labelled.append((playing.nonzero()[0], self._following.labels[playing]))

    def take_labels(self) -> np.ndarray:
        """For the rows of the trajectory that has just been collected."""
        copies, labels = map(np.concatenate, zip(*self._labelled, strict=True))
        self._labelled = []
        return labels[copies.argsort(stable=True)]

    def _ask(self, copies: np.ndarray) -> None:
        if len(copies):
            layout = self.spec.layout
            flat = self._teacher.with_their_actions(copies, np.tile(layout.low.astype(np.float32), (len(copies), 1, 1)))
            self._following.labels[copies] = layout.to_encoded(flat)
