"""A built-in environment on a GPU. A decision reads nothing back: it leaves events for the host to read later."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from marl.batches import Batch, as_tensors, in_numpy, leaves_of, map_arrays, where_rows
from marl.capture import capture
from marl.envs.batched import BatchedEnv, TimeStep
from marl.envs.device import DeviceEnv
from marl.envs.spec import Observation
from marl.errors import RunError
from marl.nn import Actor
from marl.policy.step import Record
from marl.rollout.collector import Arena
from marl.rollout.exploration import NOT_FINITE
from marl.rollout.rollout import Episodes
from marl.state import Stateful
from marl.viz.camera import Camera, Filming


@dataclass
class Shot(Batch):
    """The first copy, as a step or a reset has left it."""

    took_part: Tensor
    score: Tensor
    state: dict[str, Tensor]  # each with one row


@dataclass
class Decided(Batch):
    record: Record
    at_random: bool


@dataclass
class Stepped(Batch):
    shot: Shot


@dataclass
class Finished(Batch):
    which: Tensor
    episodes: Episodes  # of every copy


@dataclass
class Begun(Batch):
    which: Tensor
    shot: Shot | None


class Tally(Stateful):
    """It has the state of `EpisodeStatistics`, so that a checkpoint of either fits the other."""

    saved = ("running", "started")

    def __init__(self, env: DeviceEnv, device: torch.device) -> None:
        self.running: Any = replace(Episodes.blank(env.copies, len(env.spec.agents)), clips=None).to(device)  # type: ignore[arg-type]
        self.started = 0


class Watcher:
    """Films the first copy, by showing its states to a twin on the CPU.

    It takes that copy's next episode whenever `filming.every` have begun since the last that it took.
    """

    def __init__(self, twin: BatchedEnv, actor: Actor, filming: Filming) -> None:
        self.camera = Camera(twin, actor, Filming(1, strip=filming.strip))
        self._twin = twin
        self._every = filming.every
        self._due = 0

    def begin(self, shot: Shot, started: int) -> None:
        """`started` episodes began before this one."""
        if started >= self._due:
            self._due = started + self._every
            self._twin.load_state_dict(in_numpy(shot.state))
            self.camera.start(np.zeros(1, int), 0)

    def see(self, event: Decided | Stepped) -> None:
        if not self.camera.rolling:
            return
        if isinstance(event, Decided):
            self.camera.listen(event.record.inputs, event.record.state, event.record.noise, event.at_random)
        elif (shot := event.shot.numpy()).took_part:
            self._twin.load_state_dict(shot.state)  # type: ignore[arg-type]
            self.camera.shoot(0, float(shot.score))


class DeviceArena(Arena):
    saved = ("env", "statistics")
    is_remote = True

    def __init__(self, env: DeviceEnv, device: torch.device, watcher: Watcher | None) -> None:
        self.env = env
        self.statistics = Tally(env, device)
        self._device = device
        self._watcher = watcher
        self._events: list[Any] = []
        self._finite = torch.ones(2, dtype=torch.bool, device=device)  # all from the policy; all from the environment

    def placed(self, tree: Any) -> Any:
        return as_tensors(tree, self._device)

    def captured(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def with_events(*arguments: Any) -> tuple[Any, list[Any]]:
            """A graph does not run Python again, so the events must be among its results."""
            earlier = self._events
            self._events = []
            try:
                return function(*arguments), self._events
            finally:
                self._events = earlier

        with_events.__qualname__ = function.__qualname__
        changes = [
            each for each in leaves_of([self.statistics.running, self._finite, self.env.state]) if each is not None
        ]
        graph = capture(with_events, self._device, changes=changes)

        def run(*arguments: Any) -> Any:
            result, events = map_arrays(Tensor.clone, graph(*arguments))
            self._events += events
            return result

        return run

    def begin(self, which: Tensor, seen: Observation) -> Observation:
        new = self.env.begin(which)
        self.statistics.running.map(lambda part: part.copy_(where_rows(which, torch.zeros_like(part), part)))
        self._events.append(Begun(which, None if self._watcher is None else self._shot(which)))
        return new.map(lambda own, old: where_rows(which, own, old), seen)

    def advance(self, which: Tensor, actions: Tensor, so_far: TimeStep) -> TimeStep:
        new = self.env.advance(which, self.env.in_units(actions.nan_to_num()))
        rewards = new.rewards.where(which[:, None], 0)
        self.statistics.running.count(slice(None), so_far.observation.alive & which[:, None], rewards, which)
        if self._watcher is not None:
            self._events.append(Stepped(self._shot(which)))
        new.rewards = so_far.rewards + rewards
        new = new.map(lambda own, old: where_rows(which, own, old), so_far)
        self._finite[1] &= torch.stack([part.isfinite().all() for part in (*new.observation.leaves, rewards)]).all()
        return new

    def finish(self, which: Tensor) -> None:
        self._events.append(Finished(which, self.statistics.running.map(Tensor.clone)))

    def watch(self, record: Record, playing: Tensor, at_random: bool) -> None:
        self._finite[0] &= record.commits.isfinite().all()
        if self._watcher is not None:
            self._events.append(Decided(record, at_random))

    def take_episodes(self) -> list[Episodes]:
        self._require_finite()
        events = self._events
        self._events = []
        if not (marked := [event.which for event in events if isinstance(event, Finished | Begun)]):
            return []
        masks = iter(in_numpy(torch.stack(marked)))  # read all at once, since each reading waits
        clips: list[Any] = []
        for event in events:
            if isinstance(event, Finished):
                clips += self._films_of(next(masks))
            elif isinstance(event, Begun):
                self._note_beginnings(next(masks), event.shot)
            elif self._watcher is not None:
                self._watcher.see(event)
        if not (finished := [event for event in events if isinstance(event, Finished)]):
            return []
        ended = Finished.concatenate(finished)
        episodes = ended.episodes[ended.which.nonzero()[:, 0]].numpy()
        episodes.clips = np.fromiter(clips, object, len(clips))
        return [episodes]

    def take_filming_seconds(self) -> float:
        return 0.0 if self._watcher is None else self._watcher.camera.take_seconds()

    def state_dict(self) -> dict[str, Any]:
        self.take_episodes()  # between batches there are only beginnings to count
        return super().state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._events.clear()
        if self._watcher is not None:
            self._watcher.camera.rolling.clear()  # frames are not saved

    def _shot(self, which: Tensor) -> Shot:
        running = self.statistics.running
        score = running.returns[0].sum() / running.present[0].sum().clamp(min=1)
        return Shot(which[0], score, {name: part[:1] for name, part in self.env.state.items()}).map(Tensor.clone)

    def _films_of(self, ended: np.ndarray) -> list[Any]:
        films: list[Any] = [None] * int(ended.sum())
        if self._watcher is not None and ended[0]:
            films[0] = self._watcher.camera.finish(0)
        return films

    def _note_beginnings(self, begun: np.ndarray, shot: Shot | None) -> None:
        if self._watcher is not None and shot is not None and begun[0]:
            self._watcher.begin(shot, self.statistics.started)
        self.statistics.started += int(begun.sum())

    def _require_finite(self) -> None:
        policy, environment = in_numpy(self._finite)
        if not environment:  # which the policy would then have passed on
            raise RunError("The environment gave a NaN or an infinity. With --device cpu, the run says where.")
        if not policy:
            raise RunError(NOT_FINITE)
