"""Follows the episode in each copy: its raw returns, its length and, for some, its frames."""

from typing import Any

import numpy as np
from torch import Tensor

from marl.envs.batched import BatchedEnv, TimeStep
from marl.nn import Actor, ActorInput, Noise
from marl.policy.memory import State
from marl.rollout.rollout import Episodes
from marl.state import Stateful
from marl.viz.camera import Camera, Filming


class EpisodeStatistics(Stateful):
    saved = ("_running", "_started")

    def __init__(self, env: BatchedEnv, actor: Actor, filming: Filming) -> None:
        self._env, self.camera = env, Camera(env, actor, filming)
        self._started, self.hidden = 0, np.zeros(len(env.spec.agents), bool)  # the agents that the actor never sees
        self.scored = list(range(len(env.spec.agents)))  # the seats that no opponent plays
        self._running = self._blank(env.copies)

    def start(self, copies: np.ndarray) -> None:
        self._running[copies] = self._blank(len(copies))
        self.camera.start(copies, self._started)
        self._started += len(copies)

    def listen(self, inputs: ActorInput, state: State, noise: Noise, playing: Tensor, at_random: bool) -> None:
        """Call on every decision."""
        self.camera.listen(inputs, state, noise, at_random)

    def count(self, copies: np.ndarray, acted: np.ndarray, timestep: TimeStep) -> None:
        """Call after every environment step."""
        running = self._running
        running.returns[copies] += timestep.rewards
        running.present[copies] |= acted | (timestep.rewards != 0) if self._env.spec.has_turns else acted
        running.lengths[copies] += 1
        if self.camera.rolling:
            scores = running.mean_returns_of(self.scored).tolist()
            for copy in sorted(self.camera.rolling.keys() & copies.tolist()):
                self.camera.shoot(copy, scores[copy])

    def finish(self, copies: np.ndarray) -> Episodes:
        episodes = self._running[copies]
        if self.camera.rolling:
            episodes.clips[:] = [self.camera.finish(copy) for copy in copies.tolist()]
        return episodes

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.camera.rolling.clear()  # frames are not saved

    def _blank(self, count: int) -> Episodes:
        shape = (count, len(self._env.spec.agents))
        return Episodes(np.zeros(shape), np.zeros(shape, bool), np.zeros(count, int), np.full(count, None))
