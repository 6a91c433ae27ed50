"""A picture of two sides' offers among all the outcomes, with the Pareto frontier."""

import numpy as np

from marl.tasks.bargaining.scenarios import frontier_of
from marl.tasks.games.board import Board
from marl.tasks.games.game import FAINT, GOOD, INK, colour_of

CELLS = 12  # across the picture. The plot takes ten


def paint(
    title: str, utilities: np.ndarray, reservations: np.ndarray, sent: np.ndarray, last: int, agreed: bool
) -> np.ndarray:
    """The first side's utility runs to the right, and the second's upwards. `sent` is [side, outcome] bool."""
    most = utilities.max(1, keepdims=True).clip(1e-9)

    def placed(points: np.ndarray) -> np.ndarray:
        across, up = (CELLS - 2) * points / most
        return np.stack([CELLS - 1.5 - up, 0.5 + across], -1)

    board = Board(CELLS, title, "white")
    for side, reservation in enumerate(reservations):
        ends = np.zeros((2, 2))
        ends[side] = reservation
        ends[1 - side, 1] = most[1 - side, 0]
        board.line(placed(ends), colour_of(side), 0.03)
    places = placed(utilities)
    for place in places:
        board.ring(place, 0.06, FAINT)
    board.line(placed(frontier_of(utilities)), INK, 0.03)
    for side, outcome in np.argwhere(sent):
        board.ring(places[outcome], 0.14, colour_of(side))
    if last >= 0:
        board.ring(places[last], 0.35, GOOD if agreed else INK, 0.1 if agreed else 0.04)
    return board.pixels()
