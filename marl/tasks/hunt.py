"""Hunters search a grid for prey that never moves. The first to find it can tell the others where.

The predator-prey task of Singh et al. (2019), arXiv:1812.09755.
"""

from typing import NamedTuple

import numpy as np
from gymnasium import spaces

from marl.batches import as_type
from marl.envs.batched import BatchedEnv, BatchOptions, TimeStep, whole_number
from marl.envs.figures import Figures
from marl.envs.spec import EnvSpec, Observation
from marl.envs.streams import Streams
from marl.tasks.games.board import Board, counted, level_of, spread, views
from marl.tasks.games.game import BAD, FAINT, colour_of

MOVES = np.array([[-1, 0], [0, 1], [1, 0], [0, -1], [0, 0]])  # up, right, down, left, stay
STEP_COST = 0.05
DARK = "#e9edf1"
LIT = "#fffbe6"


class Level(NamedTuple):
    hunters: int
    size: int
    vision: int
    steps: int


LEVELS = {"easy": Level(3, 5, 0, 20), "medium": Level(5, 10, 1, 40), "hard": Level(10, 20, 1, 80)}


class Hunt(BatchedEnv):
    """A hunter that has arrived stays in the episode, so that it can talk."""

    def __init__(
        self,
        options: BatchOptions,
        difficulty: str = "easy",
        vision: int | None = None,
        n_agents: int | None = None,
        max_cycles: int | None = None,
    ) -> None:
        level = level_of(LEVELS, difficulty)
        self._size = level.size
        cells = level.size**2
        hunters = whole_number("n_agents", level.hunters if n_agents is None else n_agents, 1, cells - 1)
        self._steps = whole_number("max_cycles", level.steps if max_cycles is None else max_cycles, 1)
        self._views = views(level.size, whole_number("vision", level.vision if vision is None else vision, 0, 4))
        # For each visible cell: a one-hot of it or of the outside, its hunters, and its prey.
        seen = spaces.Box(0, hunters, (self._views.shape[1] * (cells + 3),), np.float32)
        spec = EnvSpec.of(
            {f"hunter_{index}": (seen, spaces.Discrete(len(MOVES))) for index in range(hunters)},
            position_size=2 if options.positions else 0,
            state_size=2 * (hunters + 1) if options.state else 0,
            fps=4,
        )
        super().__init__(spec, options)
        self._cells = np.zeros((self.copies, hunters + 1), np.int64)  # the prey's comes last
        self._random = Streams(self.copies)
        self._moves = MOVES

    def _begin(self, copies: np.ndarray, seeds: np.ndarray) -> Observation:
        self._random.seed(copies, seeds)
        self._cells[copies] = self._random.uniform(copies, self._size**2).argsort(1)[:, : self._cells.shape[1]]
        return self._observation(self._cells[copies])

    def _advance(self, copies: np.ndarray, actions: np.ndarray) -> TimeStep:
        cells = self._cells[copies]
        hunters = cells[:, :-1]
        prey = cells[:, -1:]
        moved = (self._at(hunters) + self._moves[as_type(actions[..., 0], "int64")]).clip(0, self._size - 1)
        hunters[:] = self.xp.where(hunters == prey, hunters, moved[..., 0] * self._size + moved[..., 1])
        self._cells[copies] = cells
        seen = self._observation(cells)
        searching = hunters != prey
        terminated = seen.alive & ~searching.any(1, keepdims=True)
        truncated = seen.alive & (self._lengths[copies, None] + 1 >= self._steps)
        seen.alive &= ~(terminated | truncated)
        return TimeStep(seen, -STEP_COST * searching, terminated, truncated)

    def _observation(self, cells: np.ndarray) -> Observation:
        seen = self._blank(len(cells))
        visible = self._views[cells[:, :-1]]  # [copy, agent, visible cell]
        seen.alive[:] = seen.masks[:] = True
        looks = seen.leaves[0].reshape(-1, self._size**2 + 3)
        places = visible.ravel()
        looks[self._range(len(looks)), places] = self.xp.ones_like(looks[:, 0])
        hunters = counted(cells[:, :-1], seen.alive, self._size**2 + 1)
        looks[:, -2] = hunters[self._range(len(cells))[:, None, None], visible].ravel()
        looks[:, -1] = (visible == cells[:, -1:, None]).ravel()
        seen.positions[:] = self._at(cells[:, :-1])[..., : self.spec.position_size]
        seen.global_state[:] = self._at(cells).reshape(len(cells), -1)[:, : self.spec.state_size]
        return seen

    def figures(self, copies: np.ndarray) -> Figures:
        return {"arrived": (self._cells[copies, :-1] == self._cells[copies, -1:]).mean(1)}

    def _state_arrays(self) -> dict[str, np.ndarray]:
        return {"cells": self._cells}

    def _at(self, cells: np.ndarray) -> np.ndarray:
        return self.xp.stack([cells // self._size, cells % self._size], -1)

    def render(self, copy: int = 0) -> np.ndarray:
        size = self._size
        hunters = self._cells[copy, :-1]
        prey = self._cells[copy, -1]
        arrived = f"{np.count_nonzero(hunters == prey)} of {len(hunters)} have arrived"
        board = Board(size, f"hunt   step {self._lengths[copy]} of {self._steps}   {arrived}", FAINT)
        for cell in range(size**2):
            board.box(self._at(np.array(cell)), 0.47, LIT if cell in self._views[hunters] else DARK, 0.08)
        board.ring(self._at(prey), 0.47, BAD, 0.08)
        board.ring(self._at(prey), 0.2, BAD)
        for hunter, middle in enumerate(self._at(hunters) + spread(hunters)):
            board.ring(middle, min(0.36, 0.05 * size), colour_of(hunter))
            board.label(middle, hunter)
        return board.pixels()
