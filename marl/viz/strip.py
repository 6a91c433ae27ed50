"""Draws the negotiation behind a frame: proposals round by round, messages, and who heard whom."""

import functools
import math
import string
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from PIL import Image, ImageColor, ImageDraw, ImageFont

from marl.envs.spec import EnvSpec
from marl.tasks.games.game import colour_of

Trace: TypeAlias = Mapping[str, Mapping[str, Any]]

HEIGHT = 132
OVERSAMPLING = 2

# In pixels from the top of the strip.
LEGEND = 18
TOP = 36  # of the panels
BOTTOM = 84  # of the panels
MESSAGES = 96  # where the messages end
NAME = 105
WIRES = 114  # where the arrows end

LEAST_PANEL = 46
WIDEST_PANEL = 150
MARGIN = 6
ROWS = ("proposed", "decided", "message", "offers")  # of the columns
WHY_NOT = {"refuses": "{} refuses", "forbidden": "{} cannot do that", "lost": "{} is out of touch"}
LABEL_PADDING = 4  # around a label's letters, with the gap to the next label
MOST_LETTERS = 24  # of a shortened name, which is about what the widest panel holds
MOST_WIRES = 20  # any more would be a tangle
PAPER = "#1d2630"
PANEL = "#2a3644"
GRID = "#465567"
INK = "#f0f4f8"
FAINT = "#9fb0c3"
LOW = "#4aa3ff"
HIGH = "#ffb14e"
HEARD = "#6fdc8c"
LOST = "#ff5f56"
COLOURS = ["#5fb0ff", "#ffb14e", "#6fdc8c", "#ff7eb6", "#be95ff", "#3ddbd9", "#f1e05a", "#ff8a7a"]  # by action entry


class _Pen:
    """Takes final pixels, and draws larger, so that shrinking smooths the lines."""

    def __init__(self, width: int) -> None:
        self.width = width
        self._picture = Image.new("RGB", (OVERSAMPLING * width, OVERSAMPLING * HEIGHT), PAPER)
        self._draw = ImageDraw.Draw(self._picture)
        self._texts: list[tuple[str, tuple[int, int], Image.Image]] = []

    def finished(self) -> Image.Image:
        strip = self._picture.reduce(OVERSAMPLING)
        for text in self._texts:  # which would only blur
            strip.paste(*text)
        return strip

    def text(self, left: float, top: float, text: str, colour: str) -> None:
        self._texts.append((colour, (round(left), round(top)), _lettering(text)))

    def values(self, left: float, top: float, right: float, bottom: float, values: np.ndarray) -> None:
        """[row, column] from -1 to 1, as colours. NaN is left blank."""
        if values.size:
            ramp = np.array([ImageColor.getrgb(colour) for colour in (LOW, GRID, HIGH)])
            pixels = np.stack([np.interp(values, [-1, 0, 1], channel) for channel in ramp.T], -1)
            pixels[np.isnan(values)] = ImageColor.getrgb(PAPER)
            x, y, width, height = (round(OVERSAMPLING * each) for each in (left, top, right - left, bottom - top))
            patch = Image.fromarray(pixels.astype(np.uint8)).resize((max(width, 1), height), Image.Resampling.NEAREST)
            self._picture.paste(patch, (x, y))

    def box(self, left: float, top: float, right: float, bottom: float, colour: str) -> None:
        self._draw.rectangle([OVERSAMPLING * edge for edge in (left, top, right, bottom)], colour)

    def line(self, xs: np.ndarray | list[float], ys: np.ndarray | list[float], colour: str, width: int = 2) -> None:
        self._draw.line((OVERSAMPLING * np.column_stack([xs, ys])).ravel().tolist(), colour, width)

    def dot(self, x: float, y: float, radius: float, colour: str) -> None:
        self._draw.ellipse([OVERSAMPLING * edge for edge in (x - radius, y - radius, x + radius, y + radius)], colour)

    def arrowhead(self, x: float, y: float, colour: str) -> None:
        self._draw.polygon([OVERSAMPLING * value for value in (x, y - 2, x - 3.5, y + 4, x + 3.5, y + 4)], colour)


@functools.lru_cache(maxsize=256)
def _lettering(text: str) -> Image.Image:
    font = _font()
    mask = Image.new("L", (int(font.getlength(text)) + 2, 15))
    ImageDraw.Draw(mask).text((0, 0), text, 255, font)
    return mask


@functools.cache
def _font() -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.load_default(11)


def draw_strip(width: int, spec: EnvSpec, trace: Trace, title: str, remark: str, links: int = 0) -> Image.Image:
    """Draw the strip for one step's `trace`, which may be empty.

    Each agent gets a panel, or only a column if there are many agents or many possible `links`.
    """
    pen = _Pen(width)
    has_room = len(spec.agents) * LEAST_PANEL <= width - MARGIN and links <= MOST_WIRES
    if has_room:
        _draw_panels(pen, spec, trace)
    else:
        remark = _draw_columns(pen, spec, trace) or ("" if trace else remark)  # which then tells of the panels
    if _has_deals(trace):
        remark = _outcome_of_the_deal(trace)
    pen.text(MARGIN, 3, title, INK)
    if _lettering(title).width + _lettering(remark).width + 3 * MARGIN < width:
        pen.text(width - MARGIN - _lettering(remark).width, 3, remark, FAINT)
    return pen.finished()


def _draw_panels(pen: _Pen, spec: EnvSpec, trace: Trace) -> None:
    pitch = min(WIDEST_PANEL, (pen.width - MARGIN) / len(spec.agents))
    middles = {
        agent: pen.width / 2 + pitch * (seat - (len(spec.agents) - 1) / 2) for seat, agent in enumerate(spec.agents)
    }
    half = (pitch - MARGIN) / 2
    entries = spec.layout.in_use.sum(1) + spec.layout.exists.sum((1, 2))
    wires = {"yields to": [LOST]} if spec.has_claims else {"heard": [FAINT], "lost": [LOST]}
    if has_deals := _has_deals(trace):
        _draw_legend(pen, {"alone": COLOURS[: entries.max()], "chair": [HIGH], "accepts": [HEARD], "does not": [LOST]})
    else:
        _draw_legend(pen, {"action": COLOURS[: entries.max()], "message -1 to 1": [LOW, GRID, HIGH], **wires})
    labels = _labels(tuple(spec.agents), pitch)
    for seat, (agent, middle) in enumerate(middles.items()):
        pen.box(middle - half, TOP, middle + half, BOTTOM, PANEL)
        _draw_label(pen, seat, labels[seat], middle, NAME, agent in trace)
        if (own := trace.get(agent)) is None:
            continue
        _draw_proposals(pen, _centred(own["proposals"], spec, seat), middle, half - 6)
        if has_deals:
            _draw_clause(pen, agent, own["deal"], middles, half)
            continue
        pen.values(middle - half, BOTTOM + 2, middle + half, MESSAGES, _messages(own))
        if spec.has_claims:
            if own["yielded_to"] is not None:
                _draw_wire(pen, middle, middles[own["yielded_to"]], pitch, LOST)
            continue
        heard = {name for names in own["heard"] for name in names}
        for speaker in sorted(heard.union(*own["lost"])):
            _draw_wire(pen, middles[speaker], middle, pitch, FAINT if speaker in heard else LOST)
            if speaker in heard and any(speaker in names for names in own["lost"]):  # in some rounds only
                pen.dot(middle - np.sign(middle - middles[speaker]) * pitch * 0.19, WIRES + 7, 2, LOST)


def _has_deals(trace: Trace) -> bool:
    return any("deal" in own for own in trace.values())


def _draw_clause(
    pen: _Pen, agent: str, deal: Mapping[str, Any] | None, middles: Mapping[str, float], half: float
) -> None:
    """What it was asked to do and offered, in the colour of its vote. An arrow leads from whoever would pay."""
    if deal is None:
        return
    middle = middles[agent]
    if deal["chair"] == agent:
        pen.box(middle - half, TOP - 3, middle + half, TOP - 1, HIGH)
    action = " ".join(f"{value:.2g}" for value in np.ravel(deal["action"]))
    payment = f"{deal['payment']:+.2g}" if deal["payment"] else ""
    wordings = (f"do {action}, get {payment}" if payment else f"do {action}", f"{action} {payment}", payment, "")
    words = next(each for each in wordings if _room_for(each) <= 2 * half + MARGIN)
    pen.box(middle - half, BOTTOM + 1, middle + half, MESSAGES + 1, HEARD if deal["vote"] == "accepts" else LOST)
    pen.text(middle - _font().getlength(words) / 2, BOTTOM, words, PAPER)
    if deal["payment"] and deal["chair"] != agent:
        ends = middles[deal["chair"]], middle
        _draw_wire(
            pen, *(ends if deal["payment"] > 0 else ends[::-1]), 2 * half + MARGIN, HIGH if deal["binds"] else GRID
        )


def _outcome_of_the_deal(trace: Trace) -> str:
    deals = {agent: own["deal"] for agent, own in trace.items() if own["deal"]}
    for agent, deal in deals.items():
        if deal["vote"] != "accepts":
            return f"no deal: {WHY_NOT[deal['vote']].format(agent)}"
    return f"{next(iter(deals.values()))['chair']}'s deal binds" if deals else "no deal"


def _draw_columns(pen: _Pen, spec: EnvSpec, trace: Trace) -> str:
    """Draw a column for each agent. Returns a remark if some do not fit, or else ""."""
    counted, good, bad, count = "offers", "heard", "lost", _offers
    if spec.has_claims:
        counted, good, bad, count = "contests", "won", "yielded", _contests
    elif _has_deals(trace):
        counted, good, bad, count = "votes", "accepts", "does not", _votes
    rows = (*ROWS[:-1], counted)
    start = MARGIN + max(_lettering(name).width for name in rows) + 3
    room = pen.width - start - MARGIN
    shown = spec.agents[:room]
    pitch = min(40, room / len(shown))
    edges = np.linspace(TOP, WIRES, len(ROWS) + 1)
    labels = _labels(tuple(shown), pitch)
    label_width = max(map(_room_for, labels))
    labelled_every = math.ceil(label_width / pitch)
    _draw_legend(pen, {"values -1 to 1": [LOW, GRID, HIGH], good: [HEARD], bad: [LOST]})
    for top, name in zip(edges, rows, strict=False):
        pen.text(MARGIN, top + 2, name, FAINT)
    tallies = count(trace)
    most = max([1, *map(sum, tallies.values())])
    for seat, agent in enumerate(shown):
        left = start + pitch * seat
        right = left + pitch - min(2, pitch / 4)
        middle = (left + right) / 2
        if seat % labelled_every == 0 and middle + label_width / 2 <= pen.width:
            _draw_label(pen, seat, labels[seat], middle, WIRES + 8, agent in trace)
        if (own := trace.get(agent)) is None:
            continue
        proposals = _centred(own["proposals"], spec, seat)
        for top, values in zip(edges, (proposals[:1], proposals[-1:], _messages(own)), strict=False):
            pen.values(left, top, right, top + edges[1] - TOP - 3, values.T)
        heard, lost = ((edges[1] - TOP - 3) * each / most for each in tallies[agent])
        for low, high, colour in ((0, heard, HEARD), (heard, heard + lost, LOST)):
            if high > low:
                pen.box(left, WIRES - 3 - high, right, WIRES - 3 - low, colour)
    return f"{len(shown)} of {len(spec.agents)} agents" if len(shown) < len(spec.agents) else ""


def _offers(trace: Trace) -> dict[str, tuple[int, int]]:
    """How many each agent heard, and how many were lost."""
    return {agent: (sum(map(len, own["heard"])), sum(map(len, own["lost"]))) for agent, own in trace.items()}


def _contests(trace: Trace) -> dict[str, tuple[int, int]]:
    """How many each agent won, and whether it yielded."""
    wins = Counter(own["yielded_to"] for own in trace.values())
    return {agent: (wins[agent], own["yielded_to"] is not None) for agent, own in trace.items()}


def _votes(trace: Trace) -> dict[str, tuple[int, int]]:
    votes = {agent: own["deal"] and own["deal"]["vote"] for agent, own in trace.items()}
    return {agent: (vote == "accepts", vote not in ("accepts", None)) for agent, vote in votes.items()}


def _centred(proposals: list, spec: EnvSpec, seat: int) -> np.ndarray:
    """Return proposals as [round + 1, entry], with probabilities scaled to span -1 to 1 like the other entries."""
    values = np.array(proposals)
    continuous = spec.layout.in_use[seat].sum()
    values[:, continuous:] = 2 * values[:, continuous:] - 1
    return values


def _messages(own: Mapping[str, list]) -> np.ndarray:
    """Return an agent's messages as [round, value], with NaN where it sent nothing."""
    return np.where(np.array(own["sent"], bool)[:, None], np.array(own["messages"], ndmin=2), np.nan)


def _draw_legend(pen: _Pen, keys: Mapping[str, list[str]]) -> None:
    left = MARGIN
    for name, colours in keys.items():
        if left + 7 * len(colours) + _lettering(name).width > pen.width:
            return
        for colour in colours:
            pen.box(left, LEGEND + 4, left + 6, LEGEND + 10, colour)
            left += 7
        pen.text(left + 2, LEGEND, name, FAINT)
        left += _lettering(name).width + 12


@functools.lru_cache(maxsize=16)
def _labels(agents: tuple[str, ...], room: float) -> Sequence[str]:
    """Return the fullest labels that fit and tell the agents apart. Failing that, return numbers, which may not fit."""
    for labels in _shortenings(agents):
        if len(set(labels)) == len(agents) and all(_room_for(label) <= room for label in labels):
            return labels
    return _numbers_of(agents) or [str(seat) for seat in range(len(agents))]


@functools.lru_cache(maxsize=1024)
def _room_for(label: str) -> float:
    return _font().getlength(label) + LABEL_PADDING


def _shortenings(agents: tuple[str, ...]) -> Iterator[Sequence[str]]:
    """Yield ways to label the agents, best first.

    A number is never cut, since a part of one would name another agent.
    """
    yield agents
    if (numbers := _numbers_of(agents)) is not None:
        yield numbers
    parts = [_stem_and_number(agent) for agent in agents]
    lengths = range(MOST_LETTERS, 0, -1)
    for letters in lengths:
        yield [stem[:letters] + number for stem, number in parts]
    for letters in lengths:  # for names that begin alike
        yield [stem[-letters:] + number for stem, number in parts]


def _numbers_of(agents: tuple[str, ...]) -> list[str] | None:
    """Return the numbers that end the agents' names, or None unless each has one of its own."""
    numbers = [_stem_and_number(agent)[1] for agent in agents]
    return numbers if all(numbers) and len(set(numbers)) == len(agents) else None


def _stem_and_number(agent: str) -> tuple[str, str]:
    stem = agent.rstrip(string.digits)
    return stem.rstrip("_- "), agent[len(stem) :]


def _draw_label(pen: _Pen, seat: int, label: str, x: float, y: float, present: bool) -> None:
    """Draw a label on its agent's colour, which is the one that the built-in tasks draw it in."""
    half = _font().getlength(label) / 2
    if present:
        pen.box(x - half - 1.5, y - 6, x + half + 1.5, y + 6, colour_of(seat))
    pen.text(x - half, y - 7, label, INK if present else GRID)


def _draw_proposals(pen: _Pen, proposals: np.ndarray, middle: float, reach: float) -> None:
    """[round + 1, entry]: a line for each entry, from the first proposal on the left to the commitment."""
    xs = middle + reach * np.linspace(-1, 1, len(proposals)) if len(proposals) > 1 else np.array([middle])
    level = (TOP + BOTTOM) / 2
    pen.line([middle - reach, middle + reach], [level, level], GRID, 1)
    for x in xs:
        pen.line([x, x], [TOP + 2, BOTTOM - 2], GRID, 1)
    for values, colour in zip(proposals.T, COLOURS, strict=False):
        ys = level - values * (BOTTOM - TOP - 8) / 2
        pen.line(xs, ys, colour, 3)
        for turn, (x, y) in enumerate(zip(xs, ys, strict=True)):
            pen.dot(x, y, 3.2 if turn == len(xs) - 1 else 1.5, colour)


def _draw_wire(pen: _Pen, speaker: float, listener: float, pitch: float, colour: str) -> None:
    """An arrow under the names. Those that point left hang lower, so that a pair stays apart."""
    side = np.sign(listener - speaker)
    hops = abs(listener - speaker) / pitch
    inset, depth = (pitch * 0.28, 6) if side > 0 else (pitch * 0.1, 11)
    start = speaker + side * inset
    end = listener - side * inset
    sweep = np.linspace(0, np.pi, 17)
    sag = min(depth + 3 * (hops - 1), HEIGHT - WIRES - 4)
    pen.line(start + (end - start) * (1 - np.cos(sweep)) / 2, WIRES + 2 + sag * np.sin(sweep).clip(0) ** 0.6, colour)
    pen.arrowhead(end, WIRES, colour)
