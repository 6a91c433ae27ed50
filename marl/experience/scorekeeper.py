"""Follows the episode in each copy: its raw returns, its length and, for some, its frames."""

import numpy as np

from marl.envs.batched import BatchedEnv
from marl.errors import in_one_line
from marl.experience.clips import Clip
from marl.experience.rollout import Episodes


class Scorekeeper:
    def __init__(self, env: BatchedEnv, film_every: int = 0, film_first: int = 0) -> None:
        """Films episode number `film_first` and every `film_every`-th after it, counted as they start."""
        self._env, self._film_every = env, film_every
        self._started = -film_first
        self._running = self._blank(env.copies)
        self._filming: set[int] = set()

    def start(self, copies: np.ndarray) -> None:
        self._running[copies] = self._blank(len(copies))
        if self._film_every:
            numbers = self._started + np.arange(len(copies))
            for copy in copies[numbers % self._film_every == 0].tolist():
                self._running.clips[copy] = Clip(self._env.spec.fps)
                self._filming.add(copy)
                self._film(copy)
        self._started += len(copies)

    def count(self, copies: np.ndarray, acted: np.ndarray, rewards: np.ndarray) -> None:
        """Call after every environment step."""
        self._running.returns[copies] += rewards
        self._running.present[copies] |= acted
        self._running.lengths[copies] += 1
        for copy in self._filming:
            if copy in copies:
                self._film(copy)

    def finish(self, copies: np.ndarray) -> Episodes:
        self._filming.difference_update(copies.tolist())
        return self._running[copies]

    def _film(self, copy: int) -> None:
        clip = self._running.clips[copy]
        try:
            clip.add(self._env.render(copy) if clip.wants_frame and not clip.problem else None)
        except Exception as error:  # a picture is never worth a run
            clip.problem = in_one_line(error)

    def _blank(self, count: int) -> Episodes:
        shape = (count, len(self._env.spec.agents))
        return Episodes(np.zeros(shape), np.zeros(shape, bool), np.zeros(count, int), np.full(count, None))
