"""Adds up the figures of the episode in each copy."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from marl.envs.figures import Figures

# A tally's columns: the total of the steps' means, their count, the last one, and then each agent's sum.
TOTAL, COUNT, FINAL, FIRST_AGENT = range(4)


class Tallies:
    """They share one table, so that a step costs hardly more with many figures than with one."""

    def __init__(self, copies: int, agents: int) -> None:
        self._places: dict[str, int] = {}
        self._table = np.zeros((copies, 0, FIRST_AGENT + agents))  # [copy, figure, column]

    def begin(self, copies: np.ndarray) -> None:
        self._table[copies] = 0

    def add(self, copies: np.ndarray, figures: Figures) -> None:
        """Count one step of those copies."""
        names_by_shape = defaultdict(list)
        for name, values in figures.items():
            names_by_shape[values.shape].append(name)
        for names in names_by_shape.values():
            values = np.array([figures[name] for name in names], np.float64).reshape(len(names), len(copies), -1)
            self._add(copies, self._places_of(names), values)

    def infos(self, copies: np.ndarray, counted: np.ndarray) -> np.ndarray:
        """[row] of None or of dicts. A figure's sum is the mean over the agents that are `counted` [row, agent]."""
        infos: Any = np.full(len(copies), None)
        for name, place in sorted(self._places.items()):
            tally = self._table[copies, place]
            sums = (tally[:, FIRST_AGENT:] * counted).sum(1) / np.maximum(counted.sum(1), 1)
            for row, (total, count, final) in enumerate(tally[:, :FIRST_AGENT].tolist()):
                if count:
                    figure = {"sum": float(sums[row]), "mean": total / count, "final": final}
                    infos[row] = (infos[row] or {}) | {name: figure}
        return infos

    def state_dict(self) -> dict[str, np.ndarray]:
        return {name: self._table[:, place].copy() for name, place in self._places.items()}

    def load_state_dict(self, state: Mapping[str, np.ndarray]) -> None:
        self._table[:] = 0
        for place, tally in zip(self._places_of(list(state)), state.values(), strict=True):
            self._table[:, place] = tally

    def _places_of(self, names: Sequence[str]) -> np.ndarray:
        """The table grows for names that are new."""
        places = [self._places.setdefault(name, len(self._places)) for name in names]
        if new := len(self._places) - self._table.shape[1]:
            self._table = np.pad(self._table, [(0, 0), (0, new), (0, 0)])
        return np.array(places)

    def _add(self, copies: np.ndarray, places: np.ndarray, values: np.ndarray) -> None:
        """`values` are [figure, row, agent or 1]."""
        is_given = np.isfinite(values)
        values = np.where(is_given, values, 0)
        givers = is_given.sum(2)
        means = values.sum(2) / np.maximum(givers, 1)

        tally = self._table[copies, places[:, None]]  # [figure, row, column]
        tally[..., TOTAL] += means
        tally[..., COUNT] += givers > 0
        tally[..., FINAL] = np.where(givers, means, tally[..., FINAL])
        tally[..., FIRST_AGENT:] += values
        self._table[copies, places[:, None]] = tally
