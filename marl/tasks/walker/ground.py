"""The ground: a row of equally wide edges, of random heights."""

import numpy as np

from marl.tasks.walker.constants import EDGE_WIDTH, FLAT_START, GROUND_LEVEL, PIXEL, SKIN
from marl.tasks.walker.geometry import clamp, left_of
from marl.tasks.walker.lanes import Lanes, Mask, Vec, floor, inline, kernel, sqrt, vec
from marl.tasks.walker.randomness import uniform
from marl.tasks.walker.world import Body, World

NEARBY = 4  # vertices either side that a walker's part can reach


@inline
def edge_under(x: Lanes) -> Lanes:
    return floor(x * (1 / EDGE_WIDTH))


@inline
def edge_exists(world: World, edge: Lanes) -> Mask:
    return (edge >= 0) & (edge < world.vertex_count - 1)


@kernel
def vertex(world: World, index: Lanes) -> Vec:
    return vec(index * EDGE_WIDTH, world.ground[clamp(index, 0, world.vertex_count - 1)])


@inline
def upwards(left: Vec, right: Vec) -> Vec:
    """The normal of the edge between two vertices."""
    rise = right.y - left.y
    return 1 / sqrt(rise * rise + EDGE_WIDTH**2) * left_of(vec(EDGE_WIDTH, rise))


@kernel
def may_reach_ground(world: World, body: Body, is_long: bool) -> Mask:
    count = world.vertex_count
    if is_long:
        return body.present & (body.low.y - SKIN < world.ground[2 * count])
    return body.present & (body.low.y - SKIN < world.ground[count + clamp(edge_under(body.position.x), 0, count - 1)])


@kernel
def lay(row: np.ndarray, count: int, counter: np.uint64) -> None:
    """Fill one copy's row of `World.ground`, from the next two random numbers for each vertex.

    Every five to nine edges comes a flat one.
    """
    height = GROUND_LEVEL
    slope = 0.0
    next_flat = FLAT_START
    for i in range(count):
        if i == next_flat:
            next_flat += 5 + int(5 * uniform(counter, count + i))
        else:
            slope = next_slope(slope, height, i, counter)
            height += slope
        row[i] = height
    note_tops(row, count)


@inline
def next_slope(slope: float, height: float, index: int, counter: np.uint64) -> float:
    """A random walk that fades, and leans back towards the starting level."""
    slope = 0.8 * slope + 0.01 * np.sign(GROUND_LEVEL - height)
    return slope + ((2 * uniform(counter, index) - 1) * PIXEL if index > FLAT_START else 0.0)


@kernel
def note_tops(row: np.ndarray, count: int) -> None:
    """After the heights come the highest near each vertex, and then the highest of all."""
    row[2 * count] = row[0]
    for i in range(count):
        top = row[i]
        for near in range(max(0, i - NEARBY), min(count, i + NEARBY + 1)):
            top = max(top, row[near])
        row[count + i] = top
        row[2 * count] = max(top, row[2 * count])
