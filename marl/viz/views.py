"""A figure of what agents see: their pictures, as the network gets them."""

from pathlib import Path
from typing import Any

import numpy as np

from marl.envs.spec import EnvSpec, Observation
from marl.viz.charts import DPI, Chart

FILE = "views.png"
MOST_AGENTS = 4
MOST_TILES = 8
_TITLE = "From a recent batch. A lone channel is darker where it is higher."


def sample_views(spec: EnvSpec, seen: Observation) -> dict[str, dict[str, np.ndarray]]:
    """Return tiles by agent and by title, from the step of a batch at which each agent's picture varies most."""
    layout = spec.observation_layout
    views = {}
    seeing = [seat for seat in np.flatnonzero(seen.alive.any(0)) if any(part.picture for part in layout.parts[seat])]
    for seat in seeing[:: max(1, -(-len(seeing) // MOST_AGENTS))]:
        rows = np.flatnonzero(seen.alive[:, seat])[-64:]
        tiles = {}
        slots = [part.slot for part in layout.parts[seat] if part.picture]
        row = rows[seen.leaves[slots[0]][rows, seat].std((1, 2)).sum(1).argmax()]
        for number, slot in enumerate(slots, 1):
            picture = seen.leaves[slot][row, seat].copy()
            name = f"picture {number} " if len(slots) > 1 else ""
            if picture.shape[-1] == 3 and picture.dtype == np.uint8 and picture.max() > 31:  # not small codes
                tiles[f"{name}in colour"] = picture
            else:
                tiles |= {f"{name}channel {i}": picture[..., i] for i in range(picture.shape[-1])}
        views[spec.agents[seat]] = dict(list(tiles.items())[:MOST_TILES])
    return views


def write_views(views: dict[str, dict[str, np.ndarray]], folder: Path) -> None:
    columns = max(map(len, views.values()))
    shape = (len(views), columns) if columns > 1 else (1, len(views))

    def draw(figure: Any) -> None:
        grid = figure.subplots(*shape, squeeze=False).reshape(len(views), columns)
        for (agent, tiles), line in zip(views.items(), grid, strict=True):
            for axes, (title, tile) in zip(line, tiles.items(), strict=False):
                axes.imshow(tile, "Blues", interpolation="nearest")
                axes.set(title=f"{agent}\n{title}", xticks=[], yticks=[])
                axes.spines[:].set_visible(True)
            for axes in line[len(tiles) :]:
                axes.set_axis_off()

    Chart("views", _TITLE, draw, (1.2 * shape[1], 1.5 * shape[0])).save(folder / FILE)


def saved_views(path: Path) -> Chart:
    def draw(figure: Any) -> None:
        from matplotlib.image import imread

        picture = imread(path)
        axes = figure.subplots()
        figure.set_size_inches(picture.shape[1] / DPI, picture.shape[0] / DPI)
        axes.imshow(picture, interpolation="none")
        axes.set_axis_off()

    return Chart("views", _TITLE, draw)
