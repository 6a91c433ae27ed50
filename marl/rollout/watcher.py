"""Films the first copy of an environment on a GPU, by showing its states to a twin on the CPU."""

from dataclasses import dataclass

import numpy as np

from marl.batches import Array, Batch, in_numpy
from marl.envs.batched import BatchedEnv
from marl.nn import Actor
from marl.rollout.recorder import Record
from marl.viz.camera import Camera, Filming, Footage
from marl.viz.recordings import Clip


@dataclass
class Shot(Batch):
    """The first copy at one moment."""

    is_new: Array  # it took the step, or began the episode
    score: Array
    state: dict[str, Array]  # each with one row


class Watcher:
    """It takes that copy's next episode whenever `filming.every` have begun since the last that it took."""

    def __init__(self, twin: BatchedEnv, actor: Actor, filming: Filming) -> None:
        self._twin, self._every, self._due = twin, filming.every, 0
        self._camera = Camera(twin, actor, Filming(1, strip=filming.strip))

    def begin(self, shot: Shot, started: int) -> None:
        """`started` episodes began before this one."""
        if started >= self._due:
            self._due = started + self._every
            self._twin.load_state_dict(in_numpy(shot.state))
            self._camera.start(np.zeros(1, int), 0)

    def see(
        self, record: Record, shots: list[Shot], ended: bool, started: int, at_random: bool
    ) -> Clip | Footage | None:
        """Call for each decision in turn. Returns the film, if that ended it."""
        if self._camera.rolling and (steps := [shot for shot in in_numpy(shots[:-1]) if shot.is_new]):
            self._camera.listen(record.inputs, record.state, record.noise, at_random)
            for shot in steps:
                self._twin.load_state_dict(shot.state)
                self._camera.shoot(0, float(shot.score))
        if not ended:
            return None
        film = self._camera.finish(0)
        self.begin(shots[-1], started)
        return film

    def drop(self) -> None:
        self._camera.rolling.clear()

    def take_seconds(self) -> float:
        return self._camera.take_seconds()
