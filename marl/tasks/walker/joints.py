"""Hips and knees: their motors, their limits, and closing the gaps that open in them."""

from marl.tasks.walker.articulation import SPIN, clear, whiten
from marl.tasks.walker.bodies import hull_of, shove, turn
from marl.tasks.walker.constants import ANGLE_SLOP, DT, MAX_TURN, MOTOR_TORQUE, PARTS, SLOP
from marl.tasks.walker.geometry import FAR, clamp, turned
from marl.tasks.walker.lanes import Lanes, Mask, dot, higher, inline, kernel, lower, vec, where
from marl.tasks.walker.world import Body, Joint, Row, World


@inline
def joint_angle(joint: Joint, parent: Body, child: Body) -> Lanes:
    return child.angle - parent.angle - joint.rest_angle


@kernel
def prepare_joints(world: World, number: int) -> None:
    """An action's sign sets the motor's direction, and its size the most torque that the motor may use."""
    walker, hull = world.walkers[number], hull_of(number)
    for index in range(PARTS - 1):
        joint = walker.joints[index]
        parent, child = world.bodies[hull + joint.parent], world.bodies[hull + joint.child]
        angle = joint_angle(joint, parent, child)
        joint.at_lowest, joint.at_highest = angle <= joint.lowest, angle >= joint.highest
        joint.target = where(child.drive < 0, -joint.top_speed, joint.top_speed)
        joint.strength = MOTOR_TORQUE * DT * lower(abs(child.drive), 1)
        clear(joint.row)
        joint.row[SPIN + joint.parent], joint.row[SPIN + joint.child] = -1, 1
        whiten(walker, joint.row)
        joint.mass = 1 / dot(joint.row[:], joint.row[:])
        joint.impulse = joint.trend = joint.change = 0


@inline
def drive(joint: Joint, motion: Row, working: Mask) -> tuple[Row, Lanes]:
    """Solve one joint's motor and limit. Returns the new motion, and the energy of the change."""
    to_stop = joint.impulse - joint.mass * dot(joint.row[:], motion)
    impulse = clamp(to_stop + joint.mass * joint.target, -joint.strength, joint.strength)
    # A limit adds whatever it takes to keep the joint from going further.
    impulse = lower(higher(impulse, where(joint.at_lowest, to_stop, -FAR)), where(joint.at_highest, to_stop, FAR))
    change = where(working, impulse - joint.impulse, 0)
    joint.impulse, joint.change = joint.impulse + change, change
    return motion + change * joint.row[:], change * change


@inline
def close_joint(joint: Joint, parent: Body, child: Body, working: Mask) -> Mask:
    """Move two parts back inside the joint's limit, then together. Returns where it was already good enough."""
    angle = joint_angle(joint, parent, child)
    under = where(joint.at_lowest, joint.lowest - angle, 0)
    over = where(joint.at_highest, angle - joint.highest, 0)
    correction = clamp(under - ANGLE_SLOP, 0, MAX_TURN) - clamp(over - ANGLE_SLOP, 0, MAX_TURN)
    a, b = parent.shape.inverse_inertia, child.shape.inverse_inertia
    twist = where(working, correction, 0) * (1 / (a + b))
    turn(parent, -a * twist)
    turn(child, b * twist)

    r, s = turned(parent.rotation, joint.on_parent), turned(child.rotation, joint.on_child)
    gap = (child.position - parent.position) + (s - r)
    # A shove p on the child, and -p on the parent, changes the gap by [[xx, xy], [xy, yy]] p.
    linear = parent.shape.inverse_mass + child.shape.inverse_mass
    xx, yy = linear + a * r.y * r.y + b * s.y * s.y, linear + a * r.x * r.x + b * s.x * s.x
    xy = -(a * r.x * r.y + b * s.x * s.y)
    push = where(working, 1 / (xx * yy - xy * xy), 0) * vec(xy * gap.y - yy * gap.x, xy * gap.x - xx * gap.y)
    shove(parent, r, -push)
    shove(child, s, push)
    return (dot(gap, gap) <= SLOP**2) & (higher(under, over) <= ANGLE_SLOP + 1e-4)
