"""Each agent's nearest teammates, through a grid of cells, so that the work is linear in the agents."""

import numpy as np
import torch
from torch import Tensor

from marl.batches import Array
from marl.compiling import cached

PER_CELL = 2  # speakers, if they are spread evenly


@cached()
def _search(listeners: Array, listens: Array, speakers: Array, spoke: Array, team_of: Array, index: Array) -> None:
    """Cells are over the first two axes. Rings of them are searched outwards, until none can hold a nearer speaker."""
    slots = index.shape[2]
    second = min(1, listeners.shape[2] - 1)
    nearest = np.empty(slots)
    next_in_cell = np.empty(len(team_of), np.int64)
    for row in range(len(index)):
        for team in range(team_of.max() + 1):
            members = np.flatnonzero(spoke[row] & (team_of == team))
            if not len(members):
                continue
            xs, ys = speakers[row, :, 0][members].astype(np.float64), speakers[row, :, second][members] * float(second)
            left = xs.min()
            top = ys.min()
            share = PER_CELL / len(members)
            width, height = xs.max() - left, ys.max() - top
            side = max((width * height * share) ** 0.5, max(width, height) * share, 1e-30)
            columns = int(width / side) + 1
            lines = int(height / side) + 1
            first_in_cell = np.full((lines, columns), -1)
            for k, member in enumerate(members):
                y = int((ys[k] - top) / side)
                x = int((xs[k] - left) / side)
                next_in_cell[member] = first_in_cell[y, x]
                first_in_cell[y, x] = member
            for agent in np.flatnonzero(listens[row] & (team_of == team)):
                at = listeners[row, agent]
                found = index[row, agent]
                x = int(min(max((at[0] - left) / side, 0), columns - 1))
                y = int(min(max((at[second] * second - top) / side, 0), lines - 1))
                nearest[:] = np.inf
                for ring in range(max(columns, lines)):
                    for line in range(max(y - ring, 0), min(y + ring + 1, lines)):
                        for column in range(x - ring, x + ring + 1, 1 if abs(line - y) == ring else 2 * ring):
                            other = first_in_cell[line, column] if 0 <= column < columns else -1
                            while other >= 0:
                                if other != agent:
                                    _insert(nearest, found, at, speakers[row, other], other)
                                other = next_in_cell[other]
                    if nearest[-1] < (ring * side) ** 2:
                        break


@cached(inline="always")
def _insert(nearest: Array, found: Array, here: Array, there: Array, other: int) -> None:
    """In order of distance, and then of seat."""
    square = 0.0
    for axis in range(len(here)):
        square += (np.float64(here[axis]) - there[axis]) ** 2
    for slot in range(len(nearest)):
        if square < nearest[slot] or (square == nearest[slot] and other < found[slot]):
            nearest[slot], found[slot], square, other = square, other, nearest[slot], found[slot]


def _nearest(
    listeners: Tensor, listens: Tensor, speakers: Tensor, spoke: Tensor, team_of: Tensor, slots: int
) -> Tensor:
    index = np.full((*spoke.shape, slots), -1)
    _search(*(each.detach().contiguous().numpy() for each in (listeners, listens, speakers, spoke, team_of)), index)
    return torch.from_numpy(index)


# As an operation of torch's, so that a capture can record it. It gives [row, agent, slot], with -1 for nobody.
torch.library.define("marl::nearest", "(Tensor a, Tensor b, Tensor c, Tensor d, Tensor e, int slots) -> Tensor")
torch.library.impl("marl::nearest", "cpu", _nearest)
nearest_teammates = torch.ops.marl.nearest
