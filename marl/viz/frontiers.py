"""A figure of where some bargains ended, each against its own Pareto frontier."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from marl.viz.charts import COLOURS, GREY, LARGE, Chart

COLUMNS = 4
TITLE = (
    "The first episodes, with the first side's utility to the right and the second's upwards: the Pareto frontier, "
    "each side's offers and reservation value in its colour, and a star where they ended"
)


def frontiers(bargains: Sequence[Mapping[str, Any]]) -> Chart:
    return Chart("frontiers", TITLE, functools.partial(_draw, bargains=bargains), (LARGE[0], 2.9))


def _draw(figure: Any, bargains: Sequence[Mapping[str, Any]]) -> None:
    rows = -(-len(bargains) // COLUMNS)
    for place, bargain in enumerate(bargains, 1):
        axes = figure.add_subplot(rows, COLUMNS, place)
        axes.plot(*bargain["frontier"], ".-", color=GREY, linewidth=0.8, markersize=2)
        for side, line in enumerate((axes.axvline, axes.axhline)):
            line(bargain["reservations"][side], color=COLOURS[side], linewidth=0.6, linestyle="--")
            axes.plot(*bargain[("first", "second")[side]], "o", color=COLOURS[side], markersize=3)
        axes.plot(*bargain["result"], "*", color=COLOURS[2], markersize=10)
        axes.locator_params(nbins=2)
