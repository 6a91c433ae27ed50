"""Carries copies through the kernels a block at a time. Both backends call these."""

import numpy as np

from marl.tasks.walker import physics
from marl.tasks.walker.blueprint import COLUMNS
from marl.tasks.walker.bodies import first_moving, hull_of, place
from marl.tasks.walker.constants import FIRST_HULL, PARTS, START_PUSH
from marl.tasks.walker.contacts import measure_walkers
from marl.tasks.walker.ground import lay
from marl.tasks.walker.lanes import WIDTH, kernel, where
from marl.tasks.walker.obstacles import LEFT, lay_with_obstacles, place_of
from marl.tasks.walker.randomness import after, seeded, uniform
from marl.tasks.walker.sensors import OWN_SIZE, TEAM_SIZE, observe_self, observe_team
from marl.tasks.walker.structs import Rows, cells, cells_of, rows_of
from marl.tasks.walker.tasks import judge_alone, judge_team, progress
from marl.tasks.walker.world import BodyState, World

_SAVED_CELLS = cells_of(BodyState)
_DRIVE = COLUMNS["drive"]


@kernel
def run_blocks(
    world: World,
    bodies: np.ndarray,
    ground: np.ndarray,
    copies: np.ndarray,
    rows: np.ndarray,
    moving: bool,
    actions: np.ndarray,
    noise: np.ndarray,
    observations: np.ndarray,
    rewards: np.ndarray,
    terminated: np.ndarray,
) -> None:
    """Step `copies` if `moving`, and observe them. The later arrays are indexed by `rows`, not by `copies`.

    Both lists fill whole blocks, by repeating their last entry.
    """
    for first in range(0, len(copies), WIDTH):
        block = copies[first:]
        block_rows = rows[first:]
        saved = rows_of(bodies, block)
        world.ground = rows_of(ground, block)
        _load(world, saved)
        before = progress(world)
        if moving:
            _take_actions(world, rows_of(actions, block_rows))
            physics.step(world)
        _observe(world, rows_of(noise, block_rows), rows_of(observations, block_rows))
        if moving:
            if world.has_load:
                judge_team(world, before, rows_of(rewards, block_rows), rows_of(terminated, block_rows))
            else:
                judge_alone(world, before, rows_of(rewards, block_rows), rows_of(terminated, block_rows))
            _save(world, saved)


@kernel
def _load(world: World, saved: Rows) -> None:
    for index in range(first_moving(world), hull_of(world.walker_count)):
        body = cells(world.bodies[index])
        for cell in range(_SAVED_CELLS):
            body[cell] = saved[index * _SAVED_CELLS + cell]
        place(world.bodies[index])
    measure_walkers(world)


@kernel
def _save(world: World, saved: Rows) -> None:
    for index in range(first_moving(world), hull_of(world.walker_count)):
        body = cells(world.bodies[index])
        for cell in range(_SAVED_CELLS):
            saved[index * _SAVED_CELLS + cell] = body[cell]


@kernel
def _take_actions(world: World, actions: Rows) -> None:
    """A fallen walker that is left lying keeps its last action."""
    for number in range(world.walker_count):
        hull = world.bodies[hull_of(number)]
        world.tilts[number] = abs(hull.angle)
        for joint in range(PARTS - 1):
            part = world.bodies[hull_of(number) + 1 + joint]
            part.drive = where(hull.struck, part.drive, actions[(PARTS - 1) * number + joint])


@kernel
def _observe(world: World, noise: Rows, out: Rows) -> None:
    for number in range(world.walker_count):
        at = number * (OWN_SIZE + TEAM_SIZE)
        observe_self(world, number, out, at)
        if world.has_load:
            observe_team(world, number, noise, out, at + OWN_SIZE)


@kernel
def restart(
    bodies: np.ndarray,
    ground: np.ndarray,
    counters: np.ndarray,
    copies: np.ndarray,
    seeds: np.ndarray,
    pose: np.ndarray,
    vertices: int,
) -> None:
    """Give each of `copies` new ground, the starting `pose`, and one push for all its hulls."""
    draws = ground.shape[1]
    for row in range(len(copies)):
        copy = copies[row]
        counter = seeded(seeds[row])
        if draws > place_of(LEFT, vertices):  # its rows have room for boxes
            lay_with_obstacles(ground[copy], vertices, counter)
        else:
            lay(ground[copy], vertices, counter)
        for cell in range(len(pose)):
            bodies[copy, cell] = pose[cell]
        for hull in range(FIRST_HULL * _SAVED_CELLS, len(pose), PARTS * _SAVED_CELLS):
            bodies[copy, hull + _DRIVE] = START_PUSH * (2 * uniform(counter, draws - 1) - 1)
        counters[copy] = after(counter, draws)
