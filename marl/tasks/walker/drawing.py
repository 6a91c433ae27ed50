"""Draws one copy, with Pillow, so it needs no display."""

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from marl.tasks.walker import blueprint
from marl.tasks.walker import constants as c

WIDTH = 480
HEIGHT = 240
OVERSAMPLING = 2
SKY = "#e6f1fb"
GRASS = "#4c9a52"
SOIL = "#8dbf74"
INK = "#22303c"
STONE = "#c9d1d9"
WOOD = "#d9a441"
FALLEN = "#d9534f"
COLOURS = [(50, 116, 217), (232, 118, 58), (143, 91, 215), (25, 167, 167), (194, 71, 127)]
MARKER_SPACING = 5  # metres


def draw(bodies: np.ndarray, heights: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """Draw `bodies`, which is [body] of BODY_STATE, on ground of these `heights`, with obstacles [box, side].

    Points are complex numbers here.
    """
    walkers = (len(bodies) - c.FIRST_HULL) // c.PARTS
    has_load = bodies["present"][c.LOAD]
    span = max(13.0, c.LOAD_LENGTH_PER_WALKER * walkers + 5)  # metres across the picture
    left = bodies["position"][c.LOAD if has_load else c.FIRST_HULL, 0] - span * (0.47 if has_load else 0.3)
    scale = OVERSAMPLING * WIDTH / span
    # Stairs can lead far from the usual level, so among obstacles the view follows the ground.
    xs = c.EDGE_WIDTH * np.arange(len(heights))
    level = (
        np.average(heights, weights=np.exp(-(((xs - left - span / 2) / span * 2) ** 2)))
        if len(boxes)
        else c.GROUND_LEVEL
    )
    picture = Image.new("RGB", (OVERSAMPLING * WIDTH, OVERSAMPLING * HEIGHT), SKY)
    pen = ImageDraw.Draw(picture)
    pen.font = ImageFont.load_default(11 * OVERSAMPLING)

    def pixels(points: np.ndarray) -> list[tuple[float, float]]:
        xs, ys = (points.real - left) * scale, 0.74 * picture.height - (points.imag - level) * scale
        return list(zip(xs.tolist(), ys.tolist(), strict=True))

    surface = pixels((xs + 1j * heights)[np.abs(xs - left - span / 2) < span / 2 + 1])
    if len(surface) > 1:
        pen.polygon([*surface, (surface[-1][0], picture.height), (surface[0][0], picture.height)], SOIL)
        pen.line(surface, GRASS, 2 * OVERSAMPLING)
    for start, end, bottom, top in boxes:
        pen.rectangle(pixels(np.array([start + 1j * top, end + 1j * bottom])), STONE, INK, OVERSAMPLING)
    for metres in range(0, int(xs[-1]), MARKER_SPACING):
        if left - 1 < metres < left + span + 1:
            ((x, y),) = pixels(np.array([metres + 1j * np.interp(metres, xs, heights)]))
            pen.line((x, y, x, y + 8 * OVERSAMPLING), GRASS, OVERSAMPLING)
            pen.text((x, y + 10 * OVERSAMPLING), f"{metres} m", INK, anchor="mt")

    shapes = blueprint.shapes(walkers)
    for index, colour in _back_to_front(walkers):
        if index == c.LOAD and not has_load:
            continue
        body = bodies[index]
        corners = complex(*body["position"]) + np.exp(1j * body["angle"]) * (shapes[index]["corners"] @ (1, 1j))
        outline = pixels(corners)
        # A walker leaves the simulation on the step on which it falls. It is drawn where it lay, or no fall would show.
        pen.polygon(outline, colour if body["present"] else FALLEN)
        pen.line([*outline, outline[0]], INK, OVERSAMPLING)
    return np.asarray(picture.reduce(OVERSAMPLING))


def _back_to_front(walkers: int) -> list[tuple[int, str | tuple[int, ...]]]:
    order: list[tuple[int, str | tuple[int, ...]]] = [(c.LOAD, WOOD)]
    for number in range(walkers):
        hull = c.FIRST_HULL + c.PARTS * number
        colour = COLOURS[number % len(COLOURS)]
        far = tuple(int(0.7 * value) for value in colour)
        near = tuple((2 * value + 255) // 3 for value in colour)
        order += [(hull + 4, far), (hull + 3, far), (hull, colour), (hull + 2, near), (hull + 1, near)]
    return order
