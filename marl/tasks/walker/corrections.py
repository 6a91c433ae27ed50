"""After bodies have moved, eases them out of each other and pulls their joints shut. Velocities stay as they are."""

from marl.tasks.walker.bodies import give, hull_of, shove
from marl.tasks.walker.constants import GROUND, MAX_SHIFT, PARTS, SKIN, SLOP
from marl.tasks.walker.geometry import clamp, nowhere, turned
from marl.tasks.walker.joints import close_joint
from marl.tasks.walker.lanes import Lanes, Mask, anywhere, dot, higher, inline, kernel, lanes, where
from marl.tasks.walker.world import World

MAX_PASSES = 60
EASING = 0.2  # the share of an overlap that one pass removes
JOINT_ORDER = (3, 2, 0, 1)  # from one foot to the other
STILL = 1e-4  # a pass that changes no angle, nor the hull's height, by more than this is the last


@kernel
def correct_positions(world: World) -> None:
    """Walkers that are linked, through the load or directly, go on until all of them are settled."""
    for number in range(world.walker_count):
        world.walkers[number].settled = ~world.bodies[hull_of(number)].present
    linked_unsettled = nowhere()
    for _ in range(MAX_PASSES):
        still_unsettled, busy = nowhere(), False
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
    walker, hull = world.walkers[number], hull_of(number)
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
        arm_a, arm_b = point - a.position, point - b.position
        shift = clamp(easing * (overlap - SLOP), 0, MAX_SHIFT)
        push = shift / (give(a, arm_a, normal) + give(b, arm_b, normal)) * normal
        shove(b, arm_b, push)
        if contact.first != GROUND:
            shove(a, arm_a, -push)
    return deepest
