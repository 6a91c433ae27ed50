"""Stops a body that would have gone into the ground during the step.

As in the stock environments, the body alone is taken back to the moment of impact, stopped there, and moved
for the rest of the step. Its joints catch up on the next one. Gaits learn to rely on this.
"""

from marl.tasks.walker.bodies import coast, place, transform
from marl.tasks.walker.constants import DT, EDGE_WIDTH, LOAD, SKIN, SLOP
from marl.tasks.walker.contacts import touch_ground
from marl.tasks.walker.corrections import separate
from marl.tasks.walker.geometry import FAR, rotation_by
from marl.tasks.walker.ground import edge_exists, edge_under, may_reach_ground, upwards, vertex
from marl.tasks.walker.lanes import Lanes, Mask, Vec, anywhere, dot, higher, inline, kernel, lanes, lower, where
from marl.tasks.walker.solver import stop_alone
from marl.tasks.walker.world import Body, Polygon, World

IMPACT_GAP, LEEWAY = SKIN - 3 * SLOP, SLOP / 4
MAX_IMPACTS = 4  # for one body in one step
MAX_PASSES = 20
EASING = 0.75


@kernel
def stop_at_ground(world: World, index: int) -> None:
    body, seconds = world.bodies[index], lanes(DT)
    hit = may_reach_ground(world, body, index == LOAD)
    for _ in range(MAX_IMPACTS):
        if not anywhere(hit):
            return
        when = _time_of_impact(world, body, hit)
        hit &= when < 1
        if not anywhere(hit):
            return
        body.position = where(hit, body.start + when * (body.position - body.start), body.position)
        body.angle = where(hit, body.start_angle + when * (body.angle - body.start_angle), body.angle)
        place(body)

        world.contact_count = 0  # the step's own contacts have been used by now
        touch_ground(world, index, hit)
        working = hit
        for _pass in range(MAX_PASSES):
            working &= separate(world, 0, world.contact_count, EASING, working) > 1.5 * SLOP
            if not anywhere(working):
                break
        stop_alone(world, index, hit)

        body.start, body.start_angle = body.position, body.angle
        seconds = where(hit, seconds * (1 - when), 0)
        coast(body, seconds)
        place(body)


@kernel
def _time_of_impact(world: World, body: Body, wanted: Mask) -> Lanes:
    """The share of its path after which a corner meets an edge, or a vertex meets a side; 1 if none does."""
    before, after, earliest = world.before, body.placed, lanes(1)
    transform(body.shape.outline, body.start, rotation_by(body.start_angle), before)
    number, end = edge_under(body.low.x), edge_under(body.high.x)
    right = vertex(world, number)
    while anywhere(wanted & (number <= end)):
        left, right = right, vertex(world, number + 1)
        up, here = upwards(left, right), wanted & (number <= end) & edge_exists(world, number)
        for k in range(after.count):
            above = here & (after.corners[k].x >= left.x) & (after.corners[k].x <= left.x + EDGE_WIDTH)
            earliest = _earlier(earliest, above, dot(up, before.corners[k] - left), dot(up, after.corners[k] - left))
        earliest = _earlier(earliest, here, _outside(before, right), _outside(after, right))
        number += 1
    return earliest


@inline
def _outside(shape: Polygon, point: Vec) -> Lanes:
    gap = lanes(-FAR)
    for side in range(shape.count):
        gap = higher(gap, dot(shape.normals[side], point - shape.corners[side]))
    return gap


@inline
def _earlier(earliest: Lanes, wanted: Mask, before: Lanes, after: Lanes) -> Lanes:
    """Takes a gap to change at a steady rate. One that starts well inside the ground is no impact."""
    at_once = before < IMPACT_GAP + LEEWAY
    hits = wanted & (before > -SKIN) & (at_once | (after < IMPACT_GAP - LEEWAY))
    if not anywhere(hits):
        return earliest
    return where(hits, lower(earliest, where(at_once, 0, (before - IMPACT_GAP) / (before - after))), earliest)
