"""Corrects bodies after they have moved: overlaps, open joints, and impacts with the ground."""

from marl.tasks.walker.articulation import close_joint
from marl.tasks.walker.bodies import coast, give, hull_of, place, shove, transform
from marl.tasks.walker.constants import DT, EDGE_WIDTH, GROUND, LOAD, MAX_SHIFT, PARTS, SKIN, SLOP
from marl.tasks.walker.contacts import strike_obstacles, touch_ground
from marl.tasks.walker.geometry import FAR, clamp, nowhere, rotation_by, turned
from marl.tasks.walker.ground import edge_exists, edge_under, may_reach_ground, upwards, vertex
from marl.tasks.walker.lanes import Lanes, Mask, Vec, anywhere, dot, higher, inline, kernel, lanes, lower, where
from marl.tasks.walker.obstacles import box_over
from marl.tasks.walker.solver import stop_alone
from marl.tasks.walker.world import Body, Polygon, World

MAX_PASSES = 60
EASING = 0.2  # the share of an overlap that one pass removes
JOINT_ORDER = (3, 2, 0, 1)  # from one foot to the other
STILL = 1e-4  # a pass that changes no angle, nor the hull's height, by more than this is the last

IMPACT_GAP = SKIN - 3 * SLOP
LEEWAY = SLOP / 4
MAX_IMPACTS = 4  # for one body in one step
IMPACT_PASSES = 20
IMPACT_EASING = 0.75


@kernel
def correct_positions(world: World) -> None:
    """Ease bodies out of each other and pull their joints shut. Velocities stay as they are.

    Walkers that are linked, through the load or directly, go on until all of them are settled.
    """
    for number in range(world.walker_count):
        world.walkers[number].settled = ~world.bodies[hull_of(number)].present
    linked_unsettled = nowhere()
    for _ in range(MAX_PASSES):
        still_unsettled = nowhere()
        busy = False
        for number in range(world.walker_count):
            walker = world.walkers[number]
            working = ~walker.settled | (walker.linked & linked_unsettled)
            if anywhere(working):
                walker.settled = _correct_walker(world, number, working) | ~working
                still_unsettled |= walker.linked & ~walker.settled
                busy = True
        linked_unsettled = still_unsettled
        if not busy:
            break


@inline
def _correct_walker(world: World, number: int, working: Mask) -> Mask:
    """One pass. Returns where there is no need for another."""
    walker = world.walkers[number]
    hull = hull_of(number)
    height = world.bodies[hull].position.y
    for part in range(hull, hull + PARTS):
        world.bodies[part].earlier_angle = world.bodies[part].angle
    good = separate(world, walker.first_contact, walker.end_contact, EASING, working) <= 3 * SLOP
    for index in JOINT_ORDER:
        joint = walker.joints[index]
        good &= close_joint(joint, world.bodies[hull + joint.parent], world.bodies[hull + joint.child], working)
    moved = abs(world.bodies[hull].position.y - height)
    for part in range(hull, hull + PARTS):
        moved = higher(moved, abs(world.bodies[part].angle - world.bodies[part].earlier_angle))
    return good | (moved < STILL)


@kernel
def separate(world: World, first_contact: int, end_contact: int, easing: float, working: Mask) -> Lanes:
    """One pass over some contacts. Returns the deepest overlap of skins that it met."""
    deepest = lanes(0)
    for index in range(first_contact, end_contact):
        contact = world.contacts[index]
        active = working & contact.active
        if not anywhere(active):
            continue
        a, b = world.bodies[contact.first], world.bodies[contact.second]
        on_a = a.position + turned(a.rotation, contact.on_first)
        on_b = b.position + turned(b.rotation, contact.on_second)
        normal = turned(where(contact.second_has_face, b.rotation, a.rotation), contact.face)
        overlap = where(active, SKIN - dot(normal, on_b - on_a), 0)
        deepest = higher(deepest, overlap)
        point = where(contact.second_has_face, on_a, on_b)
        arm_a = point - a.position
        arm_b = point - b.position
        shift = clamp(easing * (overlap - SLOP), 0, MAX_SHIFT)
        push = shift / (give(a, arm_a, normal) + give(b, arm_b, normal)) * normal
        shove(b, arm_b, push)
        if contact.first != GROUND:
            shove(a, arm_a, -push)
    return deepest


@kernel
def stop_at_ground(world: World, index: int) -> None:
    """Stop a body that would have gone into the ground during the step.

    As in the stock environments, the body alone is taken back to the moment of impact, stopped there, and moved
    for the rest of the step. Its joints catch up on the next one. Gaits learn to rely on this.
    """
    body = world.bodies[index]
    seconds = lanes(DT)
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
        if world.has_obstacles:
            strike_obstacles(world, index, hit)
        working = hit
        for _pass in range(IMPACT_PASSES):
            working &= separate(world, 0, world.contact_count, IMPACT_EASING, working) > 1.5 * SLOP
            if not anywhere(working):
                break
        stop_alone(world, index, hit)

        body.start = body.position
        body.start_angle = body.angle
        seconds = where(hit, seconds * (1 - when), 0)
        coast(body, seconds)
        place(body)


@kernel
def _time_of_impact(world: World, body: Body, wanted: Mask) -> Lanes:
    """The share of its path after which a corner meets an edge, or a vertex meets a side; 1 if none does."""
    before = world.before
    after = body.placed
    earliest = lanes(1)
    transform(body.shape.outline, body.start, rotation_by(body.start_angle), before)
    number = edge_under(body.low.x)
    end = edge_under(body.high.x)
    right = vertex(world, number)
    while anywhere(wanted & (number <= end)):
        left, right = right, vertex(world, number + 1)
        up = upwards(left, right)
        here = wanted & (number <= end) & edge_exists(world, number)
        for k in range(after.count):
            above = here & (after.corners[k].x >= left.x) & (after.corners[k].x <= left.x + EDGE_WIDTH)
            earliest = _earlier(earliest, above, dot(up, before.corners[k] - left), dot(up, after.corners[k] - left))
        earliest = _earlier(earliest, here, _outside(before, right), _outside(after, right))
        number += 1
    return lower(earliest, _time_to_an_obstacle(world, body, wanted)) if world.has_obstacles else earliest


@kernel
def _time_to_an_obstacle(world: World, body: Body, wanted: Mask) -> Lanes:
    """Likewise, for a corner of the body or of a box. `world.before` is where the body started."""
    before = world.before
    after = body.placed
    box = world.box
    earliest = lanes(1)
    edge = edge_under(body.low.x - SKIN)
    end = edge_under(body.high.x + SKIN)
    is_first = True
    while anywhere(wanted & (edge <= end)):
        here = wanted & (edge <= end) & box_over(world, edge, is_first, box)
        if anywhere(here):
            for k in range(after.count):
                earliest = _earlier(earliest, here, _outside(box, before.corners[k]), _outside(box, after.corners[k]))
            for k in range(box.count):
                earliest = _earlier(earliest, here, _outside(before, box.corners[k]), _outside(after, box.corners[k]))
        is_first = False
        edge += 1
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
