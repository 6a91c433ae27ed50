"""The numbers in an environment's infos, for many copies at a time."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

# By name: [row, agent], or [row] for one that is about the whole team. It is NaN where the environment gave none.
Figures: TypeAlias = dict[str, np.ndarray]

_NUMBERS = (int, float, np.integer, np.floating, np.bool_)
_EVERYONE = slice(None)


class FigureSheet:
    """Gathers the figures of one step from each copy's infos, before the next copy can overwrite those."""

    def __init__(self, agents: list[str], rows: int) -> None:
        self._seats = {agent: seat for seat, agent in enumerate(agents)}
        self.figures: Figures = defaultdict(lambda: np.full((rows, len(agents)), np.nan))

    def read(self, row: int, infos: Mapping) -> None:
        for key, info in infos.items():
            if not hasattr(info, "items"):
                self._note(key, info, row, _EVERYONE)
            elif info:
                seat = self._seats.get(str(key), _EVERYONE)
                for name, value in info.items():
                    self._note(name, value, row, seat)

    def read_batch(self, infos: Mapping, copies: np.ndarray, total: int) -> None:
        """The rows are those `copies`, of infos whose values are for `total` copies."""
        for key, info in infos.items():
            seat = self._seats.get(str(key), _EVERYONE)
            for name, value in info.items() if isinstance(info, Mapping) else [(key, info)]:
                if isinstance(value, np.ndarray) and value.shape in ((total,), (total, 1)):
                    if value.dtype.kind in "biuf":
                        self.figures[str(name)].T[seat] = value.ravel()[copies]
                else:
                    self._note(name, value, _EVERYONE, seat)

    def _note(self, name: Any, value: Any, row: int | slice, seat: int | slice) -> None:
        if isinstance(value, _NUMBERS) or (type(value) is np.ndarray and not value.ndim and value.dtype.kind in "biuf"):
            self.figures[str(name)][row, seat] = value
