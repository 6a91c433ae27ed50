"""Hardcore terrain: stumps, pits and stairs. They are upright boxes that stand on the ground or in it.

A copy's row of `World.ground` goes on with four lists, which give for each edge the sides of the box over it.
"""

import numpy as np

from marl.tasks.walker.constants import EDGE_WIDTH, FLAT_START, GROUND_LEVEL
from marl.tasks.walker.geometry import clamp
from marl.tasks.walker.ground import NEARBY, edge_exists, next_slope, note_tops
from marl.tasks.walker.lanes import Lanes, Mask, inline, kernel, vec
from marl.tasks.walker.randomness import uniform
from marl.tasks.walker.world import Polygon, World

LEFT, RIGHT, BOTTOM, TOP = range(4)  # the first two count edges, and are equal where there is no box
SIDES = 4
STUMP, STAIRS, PIT = range(3)
# In the widths of edges.
PIT_DEPTH = 4
STAIR_LENGTH = 4


@inline
def place_of(side: int, vertices: int) -> int:
    """Where that side's list starts in a row."""
    return (2 + side) * vertices + 1


@kernel
def box_over(world: World, edge: Lanes, is_first: bool, box: Polygon) -> Mask:
    """Fill in `box`. In a walk along the edges, a box is there only on the first of them that it covers."""
    count = world.vertex_count
    at = clamp(edge, 0, count - 1)
    left = world.ground[place_of(LEFT, count) + at]
    right = world.ground[place_of(RIGHT, count) + at]
    bottom = world.ground[place_of(BOTTOM, count) + at]
    top = world.ground[place_of(TOP, count) + at]
    box.count = SIDES
    box.corners[0] = box.corners[4] = vec(left * EDGE_WIDTH, bottom)
    box.corners[1] = vec(right * EDGE_WIDTH, bottom)
    box.corners[2] = vec(right * EDGE_WIDTH, top)
    box.corners[3] = vec(left * EDGE_WIDTH, top)
    box.normals[0] = vec(0, -1)
    box.normals[1] = vec(1, 0)
    box.normals[2] = vec(0, 1)
    box.normals[3] = vec(-1, 0)
    is_there = edge_exists(world, edge) & (right > left)
    return is_there if is_first else is_there & (left >= edge)


@kernel
def lay_with_obstacles(row: np.ndarray, count: int, counter: np.uint64) -> None:
    """Stretches of five to nine edges of rough ground, with an obstacle after each."""
    for cell in range(place_of(LEFT, count), len(row)):
        row[cell] = 0
    height = GROUND_LEVEL
    slope = 0.0
    start = 0
    while start < count:
        end = min(start + 5 + int(5 * uniform(counter, count + start)) if start else FLAT_START, count)
        for i in range(start, end):
            if i == 0 or i > start:  # a stretch starts level with what came before it
                slope = next_slope(slope, height, i, counter)
                height += slope
            row[i] = height
        start = end + _lay_obstacle(row, count, end, height, counter)
        height = row[min(start, count) - 1]

    note_tops(row, count)
    for edge in range(count):
        if row[place_of(RIGHT, count) + edge] > 0:
            _note_a_box(row, count, edge)


@kernel
def _lay_obstacle(row: np.ndarray, count: int, start: int, height: float, counter: np.uint64) -> int:
    """Returns how many vertices it takes."""
    kind = int(3 * uniform(counter, 2 * count + start))
    is_large = int(2 * uniform(counter, 3 * count + start))
    if kind == STUMP:
        length = 1 + is_large
        _put_box(row, count, start, length, height, height + length * EDGE_WIDTH)
        for i in range(start, min(start + length, count)):
            row[i] = height
        return length

    if kind == PIT:  # a box on either side makes its walls upright
        width = 3 + is_large
        floor = height - PIT_DEPTH * EDGE_WIDTH
        _put_box(row, count, start, 1, floor, height)
        _put_box(row, count, start + width, 1, floor, height)
        for i in range(start, min(start + width + 2, count)):
            row[i] = floor if start < i <= start + width else height
        return width + 2

    stairs = 3 + is_large
    direction = 1 if uniform(counter, 4 * count + start) > 0.5 else -1
    for stair in range(stairs):
        top = height + direction * stair * EDGE_WIDTH
        _put_box(row, count, start + stair * STAIR_LENGTH, STAIR_LENGTH, top - EDGE_WIDTH, top)
    for i in range(start, min(start + stairs * STAIR_LENGTH, count)):  # a ramp runs through them
        row[i] = height + (i > start) * direction * (i - start - direction) / STAIR_LENGTH * EDGE_WIDTH
    return stairs * STAIR_LENGTH


@kernel
def _put_box(row: np.ndarray, count: int, left: int, width: int, bottom: float, top: float) -> None:
    for edge in range(left, min(left + width, count)):
        row[place_of(LEFT, count) + edge] = left
        row[place_of(RIGHT, count) + edge] = left + width
        row[place_of(BOTTOM, count) + edge] = bottom
        row[place_of(TOP, count) + edge] = top


@kernel
def _note_a_box(row: np.ndarray, count: int, edge: int) -> None:
    """Among the highest points near each vertex."""
    top = row[place_of(TOP, count) + edge]
    for near in range(max(0, edge - NEARBY), min(count, edge + NEARBY + 2)):
        row[count + near] = max(top, row[count + near])
    row[2 * count] = max(top, row[2 * count])


def boxes_in(row: np.ndarray, vertices: int) -> np.ndarray:
    """[box, side], in metres. Plain ground has none."""
    sides = row[2 * vertices + 1 :].reshape(SIDES, -1).T
    return np.unique(sides[sides[:, RIGHT] > sides[:, LEFT]], axis=0) * [EDGE_WIDTH, EDGE_WIDTH, 1, 1]
