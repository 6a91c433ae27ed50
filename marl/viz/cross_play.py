"""A tournament's result, in words and as a picture."""

import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from marl.viz.charts import Chart

MOST_PANELS = 4


def _title(result: Mapping[str, Any], side: str) -> str:
    return (
        f"The team's return, when the row plays its {side}"
        if result["cooperative"]
        else f"The return of {side}, played by the row"
    )


def _rating(rating: float | None) -> str:
    return "" if rating is None else f"{rating:+.0f}"


def in_words(result: Mapping[str, Any]) -> str:
    console = Console(file=(text := io.StringIO()), width=10_000)
    players = result["players"]
    console.print(Text(f"{result['env']}, {result['episodes']} episodes each. The column plays the other agents.\n"))
    for side, own in result["sides"].items():
        table = Table("", "", *(str(number + 1) for number in range(len(players))), "rating", box=box.ASCII2)
        for number, player in enumerate(players):
            cells = [
                "" if mean is None else f"{mean:.3g} ({ends[0]:.3g} to {ends[1]:.3g})"
                for mean, ends in zip(own["returns"][number], own["intervals"][number], strict=True)
            ]
            table.add_row(str(number + 1), Text(player), *cells, _rating(own["ratings"][number]))
        console.print(Text(f"{_title(result, side)}, with 95% intervals"), table, "")
    overall = ", ".join(
        f"{player} {_rating(rating)}" for player, rating in zip(players, result["ratings"], strict=True)
    )
    if all(rating is None for rating in result["ratings"]):
        overall = "no ratings, since no two players have played the same side against the same rival"
    console.print(Text(f"On all sides: {overall}\nPicture: {result['picture']}"))
    return text.getvalue().rstrip()


def write_picture(result: Mapping[str, Any], path: Path) -> None:
    sides = list(result["sides"].items())[: 1 if result["cooperative"] else MOST_PANELS]
    players = [name if len(name) <= 24 else f"...{name[-21:]}" for name in result["players"]]

    def draw(figure: Any) -> None:
        for axes, (side, own) in zip(figure.subplots(1, len(sides), squeeze=False)[0], sides, strict=True):
            returns = np.array(own["returns"], float)
            image = axes.imshow(returns, "viridis", aspect="auto")
            for (row, column), value in np.ndenumerate(returns):
                if np.isfinite(value):
                    colour = "white" if image.norm(value) < 0.6 else "black"
                    axes.text(column, row, f"{value:.3g}", ha="center", va="center", color=colour)
            rated = [f"{name}\n{_rating(rating)}" for name, rating in zip(players, own["ratings"], strict=True)]
            axes.set_yticks(range(len(players)), rated)
            axes.set_xticks(range(len(players)), players, rotation=30, ha="right")
            axes.set(title=_title(result, side), xlabel="who plays the other agents", ylabel="player, and its rating")

    size = 2.4 + 0.55 * len(players)
    Chart("tournament", "", draw, ((size + 1.2) * len(sides), size)).save(path)
