"""Figures, drawn by matplotlib: as SVG inside a page, or as files for a paper."""

from __future__ import annotations

import contextlib
import io
import os
import textwrap
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from marl.runs.folder import replacing
from marl.runs.statistics import Estimate

if TYPE_CHECKING:
    from matplotlib.figure import Figure

COLOURS = ["#3274d9", "#e8763a", "#2e9e5b", "#8f5bd7", "#c2477f", "#19a7a7", "#b39b1e", "#7a8794"]
GREY = "#7a8794"  # it shows on a dark page and on a light one
LARGE = (5.4, 2.4)  # inches
SMALL = (3.4, 1.7)  # inches
MOST_POINTS = 400
DPI = 200
_STYLE = {
    "font.size": 8,
    "text.parse_math": False,  # a user's dollar signs are not mathematics
    "pdf.fonttype": 42,  # publishers refuse the default, Type 3
    "svg.fonttype": "none",
    "svg.hashsalt": "marl",
    "axes.edgecolor": GREY,
    "axes.axisbelow": True,
    "grid.color": GREY,
    "grid.alpha": 0.25,
    "legend.frameon": False,
    **{f"axes.spines.{side}": False for side in ("top", "right")},
    **{f"{axis}tick.major.size": 0 for axis in "xy"},
}


@dataclass(frozen=True)
class Chart:
    name: str  # of its files
    title: str  # its caption on a page. A paper has captions of its own
    draw: Callable[[Figure], None]
    size: tuple[float, float] = LARGE
    legend: Mapping[int, str] | None = None  # by colour. A page has it in the caption
    # Those of a lone axes, which a page leaves to the caption. Its margins can then be fixed, at half the cost.
    labels: tuple[str, str] | None = None

    def svg(self) -> str:
        """Return the contents of an <svg> whose viewBox is the chart's size in points."""
        width, height = self.size
        text = io.StringIO()
        with self._drawn(layout=None if self.labels else "constrained") as figure, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph")  # the browser has fonts of its own
            if self.labels:
                figure.subplots_adjust(0.55 / width, 0.22 / height, 1 - 0.15 / width, 1 - 0.14 / height)
            figure.savefig(text, format="svg", transparent=True)
        return text.getvalue().partition("</metadata>")[2].rpartition("</svg>")[0]

    def save(self, *paths: Path) -> None:
        with self._drawn(layout="constrained") as figure:
            from matplotlib.patches import Patch

            if self.labels:
                figure.axes[0].set(xlabel=self.labels[0], ylabel=wrapped(self.labels[1], round(14 * self.size[1])))
            if self.legend:
                words = [wrapped(each, 60) for each in self.legend.values()]
                columns = max(1, int(14 * self.size[0]) // (max(map(len, words)) + 8))
                patches = [Patch(color=colour(index)) for index in self.legend]
                figure.legend(patches, words, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=columns)
            for path in paths:
                with replacing(path) as file:
                    figure.savefig(file, format=path.suffix[1:], dpi=DPI, bbox_inches="tight", pad_inches=0.04)

    @contextlib.contextmanager
    def _drawn(self, layout: Literal["constrained"] | None) -> Iterator[Figure]:
        # Jupyter names its backend to every subprocess, and matplotlib refuses to load where that is not installed.
        if "matplotlib_inline" in os.environ.get("MPLBACKEND", "") and not find_spec("matplotlib_inline"):
            del os.environ["MPLBACKEND"]
        from matplotlib import style
        from matplotlib.figure import Figure

        with style.context(["default", _STYLE]):  # whatever the user's own settings are
            figure = Figure(self.size, layout=layout)
            self.draw(figure)
            yield figure


@dataclass(frozen=True)
class Series:
    name: str
    xs: np.ndarray
    ys: np.ndarray
    band: np.ndarray | None = None  # [2, point]: low and high


def colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def wrapped(text: str, width: int) -> str:
    """Wrap text to `width`. A long text loses its middle, since settings and paths often differ only at their ends."""
    return textwrap.fill(text if len(text) <= 3 * width else f"{text[:width]}...{text[3 - 2 * width :]}", width)


def short(value: float, position: Any = None) -> str:
    for size, suffix in ((1e6, "M"), (1e3, "k")):
        if size <= abs(value) < 1000 * size:
            return f"{value / size:.4g}{suffix}"
    return f"{value + 0.0:.4g}"


def curves(name: str, title: str, series: Sequence[Series], size: tuple[float, float] = SMALL) -> list[Chart]:
    """Chart `series` against steps. Returns a list of that one chart, or [] until there is a line to draw."""
    drawn = {index: each for index, each in enumerate(series) if len(each.xs)}

    def draw(figure: Figure) -> None:
        axes = figure.subplots()
        for index, each in drawn.items():
            kept = np.unique(np.linspace(0, len(each.xs) - 1, MOST_POINTS).round().astype(int))
            xs = each.xs[kept]
            dots = "o" if len(kept) <= 25 else ""
            axes.plot(xs, each.ys[kept], color=colour(index), linewidth=1.3, marker=dots, markersize=3)
            if each.band is not None:
                axes.fill_between(xs, *each.band[:, kept], color=colour(index), alpha=0.18, linewidth=0)
        axes.set_xlim(left=0)
        axes.locator_params(nbins=6, steps=[1, 2, 5, 10])
        axes.xaxis.set_major_formatter(short)
        axes.yaxis.set_major_formatter(short)
        axes.spines["left"].set_visible(False)
        axes.grid(axis="y")

    legend = {index: each.name for index, each in drawn.items() if each.name}
    chart = Chart(name, title, draw, size, legend, ("environment steps", title))
    return [chart] if any(len(each.xs) > 1 for each in series) else []


def dots(name: str, title: str, unit: str, rows: Mapping[int, tuple[str, np.ndarray, Estimate]]) -> Chart:
    """For each row, by its colour: its values as dots, their median as a bar, and its interval as a box."""
    labels = [wrapped(label, 28) for label, _, _ in rows.values()]

    def draw(figure: Figure) -> None:
        axes = figure.subplots()
        axes.use_sticky_edges = False
        for place, (index, (_, values, median)) in enumerate(rows.items()):
            if median.low is not None and median.high is not None:
                axes.barh(place, median.high - median.low, 0.5, median.low, color=colour(index), alpha=0.2)
            apart = 0.3 * ((np.arange(len(values)) + 0.5) / len(values) - 0.5)  # or equal values would hide each other
            axes.plot(values, place + apart, "o", color=colour(index), markersize=3.5)
            axes.vlines(median.value, place - 0.33, place + 0.33, colour(index))
        axes.set_yticks(range(len(rows)), labels)
        axes.set(xlabel=wrapped(unit, 60), ylim=(len(rows) - 0.5, -0.5))
        axes.spines["left"].set_visible(False)
        axes.grid(axis="x")

    pitch = max(0.4, 0.16 * max(label.count("\n") + 1 for label in labels))
    return Chart(name, title, draw, (LARGE[0], 0.55 + pitch * len(rows)))


def trade_off(cost: str, groups: Mapping[int, tuple[str, float, Sequence[tuple[float, float]]]]) -> Chart:
    """For each group, by its colour: its limit as a dashed line, and each run's cost and return as a dot."""

    def draw(figure: Figure) -> None:
        axes = figure.subplots()
        medians = sorted(tuple(np.median(points, 0)) for _, _, points in groups.values())
        axes.plot(*np.transpose(medians), color=GREY, linewidth=0.8)
        for index, (_, limit, points) in groups.items():
            axes.axvline(limit, color=colour(index), linewidth=0.8, linestyle="--")
            axes.plot(*np.transpose(points), "o", color=colour(index), markersize=4)
        axes.set(xlabel=wrapped(f"an agent's {cost} in an episode", 60), ylabel="return per agent")
        axes.grid(axis="y")

    legend = {index: label for index, (label, _, _) in groups.items()}
    return Chart(f"trade-off {cost}", f"What a limit on {cost} costs; dashes mark the limits", draw, LARGE, legend)


def shares(name: str, title: str, parts: Mapping[str, float]) -> Chart:
    """Chart `parts` as one bar, split in proportion."""

    def draw(figure: Figure) -> None:
        axes = figure.add_axes((0, 0, 1, 1), frameon=False, xticks=[], yticks=[])
        widths = np.array([*parts.values()])
        axes.barh(0, widths, left=widths.cumsum() - widths, color=COLOURS[: len(parts)])
        axes.margins(0)
        figure.set_layout_engine("none")

    return Chart(name, title, draw, (2 * LARGE[0], 0.2), dict(enumerate(parts)))
