"""Finds where bodies touch: the separating-axis test, then clipping one side against another."""

from marl.tasks.walker.bodies import hull_of
from marl.tasks.walker.constants import GROUND, LOAD, PARTS, SKIN
from marl.tasks.walker.geometry import FAR, clamp, left_of, nowhere, turned_back
from marl.tasks.walker.ground import edge_exists, edge_under, may_reach_ground, upwards, vertex
from marl.tasks.walker.lanes import Lanes, Mask, Vec, anywhere, dot, higher, inline, kernel, lanes, lower, vec, where
from marl.tasks.walker.obstacles import box_over
from marl.tasks.walker.world import Body, Polygon, World


@kernel
def find_contacts(world: World) -> None:
    """List this step's contacts, grouped by the walker that owns them, and update the contact sensors."""
    world.contact_count = 0
    for index in range(hull_of(world.walker_count)):
        world.bodies[index].meets = nowhere()
    for number in range(world.walker_count):
        walker = world.walkers[number]
        hull = hull_of(number)
        walker.first_contact = world.contact_count
        walker.linked = nowhere()
        for part in range(hull, hull + PARTS):
            touch_ground(world, part, world.bodies[part].present)
            if world.has_obstacles:
                world.bodies[part].meets |= touch_obstacles(world, part, world.bodies[part].present)
            if world.has_load:
                walker.linked |= _touch_body(world, LOAD, part, part != hull)
        for other in range(number):
            if anywhere(
                (world.walkers[other].right + SKIN > walker.left) & (walker.right + SKIN > world.walkers[other].left)
            ):
                for pair in range(PARTS * PARTS):
                    touching = _touch_body(world, hull_of(other) + pair // PARTS, hull + pair % PARTS, True)
                    walker.linked |= touching
                    world.walkers[other].linked |= touching
        walker.end_contact = world.contact_count
    if world.has_load:  # this ends the episode, so nobody owns these contacts and they push nothing
        touch_ground(world, LOAD, world.bodies[LOAD].present)
    for index in range(hull_of(world.walker_count)):
        body = world.bodies[index]
        _sense(body, body.meets & ~body.rubbing, body.rubbing & ~body.meets)
        body.rubbing = body.meets


@kernel
def measure_walkers(world: World) -> None:
    """Each walker's reach along x, which lets far-apart walkers ignore each other."""
    for number in range(world.walker_count):
        left, right = lanes(FAR), lanes(-FAR)
        for part in range(hull_of(number), hull_of(number + 1)):
            body = world.bodies[part]
            left, right = lower(left, body.low.x), higher(right, body.high.x)
        present = world.bodies[hull_of(number)].present
        world.walkers[number].left, world.walkers[number].right = where(present, left, FAR), where(present, right, -FAR)


@inline
def _sense(body: Body, began: Mask, ended: Mask) -> None:
    # As in the stock environments, the end of any one contact clears the sensor, even if others remain.
    body.touching = (body.touching | began) & ~ended
    body.struck |= began


@kernel
def touch_ground(world: World, index: int, wanted: Mask) -> None:
    """Add a body's contacts with each edge under it."""
    body = world.bodies[index]
    edge = world.edge
    slot = world.contact_count
    first, last = lanes(FAR), lanes(-FAR)
    near = wanted & may_reach_ground(world, body, index == LOAD)
    if anywhere(near):
        number = edge_under(body.low.x - SKIN)
        end = edge_under(body.high.x + SKIN)
        right = vertex(world, number)
        while anywhere(near & (number <= end)):
            left, right = right, vertex(world, number + 1)
            up = upwards(left, right)
            edge.count = 2
            edge.corners[0] = right
            edge.corners[1] = left
            edge.corners[2] = right
            edge.normals[0] = up
            edge.normals[1] = -up
            candidates = near & (number <= end) & edge_exists(world, number)
            touching = _collide(world, GROUND, index, edge, candidates, slot, 0.0)
            first, last = where(touching, lower(first, number), first), where(touching, number, last)
            number += 1
    began = (first < body.first_edge) | (last > body.last_edge)
    ended = (first > body.first_edge) | (last < body.last_edge)
    _sense(body, wanted & began, wanted & ended)
    body.first_edge = where(wanted, first, body.first_edge)
    body.last_edge = where(wanted, last, body.last_edge)


@kernel
def touch_obstacles(world: World, index: int, wanted: Mask) -> Mask:
    """Add a body's contacts with each box near it. Returns where there are any."""
    body = world.bodies[index]
    slot = world.contact_count
    touching = nowhere()
    near = wanted & may_reach_ground(world, body, False)
    edge = edge_under(body.low.x - SKIN)
    end = edge_under(body.high.x + SKIN)
    is_first = True
    while anywhere(near & (edge <= end)):
        candidates = near & (edge <= end) & box_over(world, edge, is_first, world.box)
        if anywhere(candidates):
            touching |= _collide(world, GROUND, index, world.box, candidates, slot, SKIN)
        is_first = False
        edge += 1
    return touching


@kernel
def strike_obstacles(world: World, index: int, wanted: Mask) -> None:
    """The same for an impact during a step, which the body feels at once."""
    body = world.bodies[index]
    touching = touch_obstacles(world, index, wanted)
    _sense(body, touching & ~body.rubbing, nowhere())
    body.rubbing |= touching


@kernel
def _touch_body(world: World, first: int, second: int, is_felt: bool) -> Mask:
    a, b = world.bodies[first], world.bodies[second]
    offset = turned_back(a.rotation, b.position - a.position)
    reach = b.shape.radius + SKIN
    near = (
        a.present & b.present & (abs(offset.x) < a.shape.extent.x + reach) & (abs(offset.y) < a.shape.extent.y + reach)
    )
    if not anywhere(near):
        return near
    touching = _collide(world, first, second, a.placed, near, world.contact_count, SKIN)
    if is_felt:
        a.meets |= touching
        b.meets |= touching
    return touching


@kernel
def _widest_gap(shape: Polygon, other: Polygon) -> tuple[Lanes, Vec, Vec, Vec]:
    """The side of `shape` that `other` is furthest outside: the gap, its normal and its two ends."""
    widest = lanes(-FAR)
    normal = vec(0, 0)
    start = vec(0, 0)
    end = vec(0, 0)
    for side in range(shape.count):
        gap = lanes(FAR)
        for corner in range(other.count):
            gap = lower(gap, dot(shape.normals[side], other.corners[corner] - shape.corners[side]))
        wider = gap > widest
        widest = higher(gap, widest)
        normal = where(wider, shape.normals[side], normal)
        start, end = where(wider, shape.corners[side], start), where(wider, shape.corners[side + 1], end)
    return widest, normal, start, end


@kernel
def _side_facing(shape: Polygon, normal: Vec) -> tuple[Vec, Vec]:
    lowest = lanes(FAR)
    start = vec(0, 0)
    end = vec(0, 0)
    for side in range(shape.count):
        alignment = dot(shape.normals[side], normal)
        better = alignment < lowest
        lowest = lower(alignment, lowest)
        start, end = where(better, shape.corners[side], start), where(better, shape.corners[side + 1], end)
    return start, end


@kernel
def _collide(world: World, first: int, second: int, shape: Polygon, near: Mask, slot: int, overhang: float) -> Mask:
    """Add up to two contacts between `shape`, which belongs to body `first`, and body `second`.

    They may lie as far as `overhang` beyond the ends of a side.
    """
    other = world.bodies[second].placed
    gap, normal, start, end = _widest_gap(shape, other)
    if not anywhere(near & (gap <= SKIN)):
        return nowhere()
    other_gap, other_normal, other_start, other_end = _widest_gap(other, shape)
    near = near & (gap <= SKIN) & (other_gap <= SKIN)
    if not anywhere(near):
        return near

    # One side is the face. The first shape's wins near-ties, so that the choice does not flicker.
    flipped = other_gap > 0.98 * gap + 0.001
    p, q = _side_facing(other, normal)
    other_p, other_q = _side_facing(shape, other_normal)
    p = where(flipped, other_p, p)
    q = where(flipped, other_q, q)
    normal = where(flipped, other_normal, normal)
    start, end = where(flipped, other_start, start), where(flipped, other_end, end)

    # The contacts are the ends of that part of the opposing side, p to q, which lies over the face.
    along = left_of(normal)
    at_p = dot(along, p - start)
    at_q = dot(along, q - start)
    length = dot(along, end - start)
    near &= (at_p >= -overhang) & (at_q <= length + overhang)
    touching = nowhere()
    per_metre = 1 / lower(at_q - at_p, -1e-6)
    for at in (at_p, at_q):
        tip = p + (clamp(at, -overhang, length + overhang) - at_p) * per_metre * (q - p)
        height = dot(normal, tip - start)
        _add(world, first, second, slot, near & (height <= SKIN), tip, tip - height * normal, normal, flipped)
        touching |= near & (height <= SKIN)
    return touching


@kernel
def _add(
    world: World, first: int, second: int, slot: int, new: Mask, tip: Vec, foot: Vec, normal: Vec, flipped: Mask
) -> None:
    """Each copy takes its first free contact of this pair, from `slot` on, which keeps the list short."""
    a, b = world.bodies[first], world.bodies[second]
    normal = where(flipped, -normal, normal)
    on_first = turned_back(a.rotation, where(flipped, tip, foot) - a.position)
    on_second = turned_back(b.rotation, where(flipped, foot, tip) - b.position)
    face = turned_back(where(flipped, b.rotation, a.rotation), normal)
    while anywhere(new) and slot < len(world.contacts):
        contact = world.contacts[slot]
        if slot == world.contact_count:
            world.contact_count += 1
            contact.first = first
            contact.second = second
            contact.active = nowhere()
        # Free lanes are all overwritten, so that they hold harmless numbers rather than stale ones.
        taken = contact.active
        contact.point = where(taken, contact.point, where(new, 0.5 * (tip + foot), b.position))
        contact.normal = where(taken, contact.normal, normal)
        contact.on_first = where(taken, contact.on_first, on_first)
        contact.on_second = where(taken, contact.on_second, on_second)
        contact.face = where(taken, contact.face, face)
        contact.second_has_face = where(taken, contact.second_has_face, flipped)
        contact.active = taken | new
        new = new & taken
        slot = slot + 1
