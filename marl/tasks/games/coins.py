"""The coin game: whoever takes a coin gains 1, and if it was the other's, the other loses 2.

Lerer and Peysakhovich (2017), Maintaining cooperation in complex social dilemmas, arXiv:1707.01068
Foerster et al. (2018), Learning with opponent-learning awareness, arXiv:1709.04326
"""

import numpy as np
from gymnasium import spaces

from marl.batches import as_type
from marl.envs.batched import BatchedEnv, BatchOptions, TimeStep, whole_number
from marl.envs.figures import Figures
from marl.envs.spec import EnvSpec, Observation
from marl.envs.streams import Streams
from marl.tasks.games.board import Board, spread
from marl.tasks.games.game import FAINT, colour_of

SIDE = 3  # the grid wraps around
CELLS = SIDE**2
STEPS = ((-1, 0), (1, 0), (0, -1), (0, 1))  # up, down, left, right
LOSS = 2


class Coins(BatchedEnv):
    """There is one coin at a time. An agent sees where that and the other agent are from itself, and whose it is."""

    def __init__(self, options: BatchOptions, steps: int = 20) -> None:
        self._steps = whole_number("steps", steps, 1)
        pair = spaces.Box(0, 1, (2 * CELLS + 1,), np.float32), spaces.Discrete(len(STEPS))
        super().__init__(
            EnvSpec.of({"agent_0": pair, "agent_1": pair}, position_size=2 * options.positions, fps=2), options
        )
        self._random = Streams(self.copies)
        places = np.stack(np.divmod(np.arange(CELLS), SIDE), -1)
        self._moved = (places[:, None] + STEPS) % SIDE @ [SIDE, 1]  # [cell, action]
        self._seen_from = (places - places[:, None]) % SIDE @ [SIDE, 1]  # [own cell, other cell]
        self._cells = np.zeros((self.copies, 2), np.int64)
        self._coin, self._owner = np.zeros((2, self.copies, 1), np.int64)
        self._taken = np.zeros((self.copies, 2), np.int64)  # coins taken by their owners, and by the other

    def _begin(self, copies: np.ndarray, seeds: np.ndarray) -> Observation:
        self._random.seed(copies, seeds)
        self._cells[copies] = as_type(CELLS * self._random.uniform(copies, 2), "int64")
        self._coin[copies], self._owner[copies] = self._new_coin(copies)
        self._taken[copies] = 0
        return self._observation(copies)

    def _advance(self, copies: np.ndarray, actions: np.ndarray) -> TimeStep:
        xp = self.xp
        self._cells[copies] = cells = self._moved[self._cells[copies], as_type(actions[..., 0], "int64")]
        takes = cells == self._coin[copies]  # [copy, agent]
        owns = self._range(2) == self._owner[copies]
        is_stolen = (takes & ~owns).any(1, keepdims=True)
        self._taken[copies] += xp.hstack([(takes & owns).any(1, keepdims=True), is_stolen])
        rewards = 1.0 * takes - LOSS * (owns & is_stolen)

        is_gone = takes.any(1, keepdims=True)
        coin, owner = self._new_coin(copies)
        self._coin[copies] = xp.where(is_gone, coin, self._coin[copies])
        self._owner[copies] = xp.where(is_gone, owner, self._owner[copies])
        seen = self._observation(copies)
        over = seen.alive & (self._lengths[copies, None] + 1 >= self._steps)
        seen.alive &= ~over
        return TimeStep(seen, rewards, terminated=over & False, truncated=over)

    def _new_coin(self, copies: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A cell on which nobody stands, and an owner: each [copy, 1]."""
        draws = self._random.uniform(copies, CELLS + 1)
        is_free = (self._range(CELLS)[:, None] != self._cells[copies][:, None]).all(2)
        return (draws[:, 1:] + is_free).argmax(1)[:, None], as_type(2 * draws[:, :1], "int64")

    def _observation(self, copies: np.ndarray) -> Observation:
        cells = self._cells[copies]
        others = cells.sum(1, keepdims=True) - cells
        seen = self._blank(len(cells))
        seen.leaves[0][..., :CELLS] = self._seen_from[cells, others][..., None] == self._range(CELLS)
        seen.leaves[0][..., CELLS:-1] = self._seen_from[cells, self._coin[copies]][..., None] == self._range(CELLS)
        seen.leaves[0][..., -1] = self._range(2) == self._owner[copies]
        seen.positions[:] = self.xp.stack([cells // SIDE, cells % SIDE], -1)[..., : self.spec.position_size]
        seen.alive[:] = seen.masks[:] = True
        return seen

    def figures(self, copies: np.ndarray) -> Figures:
        return {"own_coins": self._taken[copies, 0], "stolen_coins": self._taken[copies, 1]}

    def _state_arrays(self) -> dict[str, np.ndarray]:
        board = {"cells": self._cells, "coin": self._coin, "owner": self._owner}
        return board | {"taken": self._taken, "random": self._random.counters}

    def render(self, copy: int = 0) -> np.ndarray:
        """A coin is a ring in its owner's colour."""
        own, stolen = self._taken[copy]
        board = Board(
            SIDE, f"coins   step {self._lengths[copy]}   {own} taken by their owners, {stolen} stolen", "white"
        )
        places = np.stack(np.divmod(np.arange(CELLS), SIDE), -1)
        for place in places:
            board.box(place, 0.47, FAINT, 0.08)
        board.ring(places[self._coin[copy, 0]], 0.2, colour_of(self._owner[copy, 0]), 0.08)
        for agent, place in enumerate(places[self._cells[copy]] + spread(self._cells[copy])):
            board.ring(place, 0.24, colour_of(agent))
            board.label(place, agent)
        return board.pixels()
