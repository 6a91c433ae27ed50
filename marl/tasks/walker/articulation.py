"""A walker as one mechanism, so that its joints hold exactly and need no iteration.

Its velocities u are the hull's x and y speeds and each part's spin, and M is its mass matrix in those. With
M = L L^T, the solver works on the motion w = L^T u. A constraint J u then has the row g = L^-1 J^T, which
does two jobs: the constraint's speed is g . w, and an impulse p along it adds p g to w.
"""

from marl.tasks.walker.bodies import hull_of, shove, turn
from marl.tasks.walker.constants import ANGLE_SLOP, DT, MAX_TURN, MOTOR_TORQUE, PARTS, SLOP
from marl.tasks.walker.geometry import FAR, clamp, cross, left_of, turned
from marl.tasks.walker.lanes import Lanes, Mask, Vec, dot, higher, inline, kernel, lower, sqrt, vec, where
from marl.tasks.walker.world import FREEDOMS, Body, Joint, Row, Walker, World

SPIN = 2  # the index in u of the hull's spin; the other parts' follow


@inline
def clear(row: Row) -> None:
    for k in range(FREEDOMS):
        row[k] = 0


@kernel
def jacobian(world: World, number: int, part: int, arm: Vec, direction: Vec, row: Row) -> None:
    """J for the speed along `direction` of the point at `arm` from a part's centre."""
    hull = hull_of(number)
    clear(row)
    row[0], row[1] = direction.x, direction.y
    while part:  # walk up to the hull; each part's spin acts through the span from its own pivot
        joint = world.walkers[number].joints[part - 1]
        row[SPIN + part] = cross(arm - turned(world.bodies[hull + part].rotation, joint.on_child), direction)
        arm = turned(world.bodies[hull + joint.parent].rotation, joint.on_parent)
        part = joint.parent
    row[SPIN] = cross(arm, direction)


@kernel
def whiten(walker: Walker, row: Row) -> None:
    """row <- L^-1 row"""
    for i in range(FREEDOMS):
        value = row[i]
        for k in range(i):
            value -= walker.factor[i][k] * row[k]
        row[i] = value * walker.factor[i][i]


@kernel
def assemble(world: World, number: int) -> None:
    """Factor M, and find the motion that has the parts' momentum and keeps the joints together."""
    walker = world.walkers[number]
    row = world.scratch_row
    matrix = walker.factor
    clear(walker.motion)
    for i in range(FREEDOMS):
        clear(matrix[i])
    for part in range(PARTS):
        body = world.bodies[hull_of(number) + part]
        matrix[SPIN + part][SPIN + part] += body.shape.inertia
        walker.motion[SPIN + part] += body.shape.inertia * body.spin
        for axis in (vec(1, 0), vec(0, 1)):
            jacobian(world, number, part, vec(0, 0), axis, row)
            weighted = body.shape.mass * row[:]
            walker.motion[:] += dot(axis, body.velocity) * weighted
            for i in range(FREEDOMS):
                matrix[i][:] += row[i] * weighted
    for i in range(FREEDOMS):  # Cholesky, in place
        for j in range(i + 1):
            value = matrix[i][j]
            for k in range(j):
                value -= matrix[i][k] * matrix[j][k]
            matrix[i][j] = value * matrix[j][j] if j < i else 1 / sqrt(value)
    whiten(walker, walker.motion)


@kernel
def disassemble(world: World, number: int) -> None:
    """Give each part its velocity, from u = L^-T w."""
    walker = world.walkers[number]
    hull = hull_of(number)
    u = world.scratch_row
    for i in range(FREEDOMS - 1, -1, -1):
        value = walker.motion[i]
        for k in range(i + 1, FREEDOMS):
            value -= walker.factor[k][i] * u[k]
        u[i] = value * walker.factor[i][i]
    world.bodies[hull].velocity = vec(u[0], u[1])
    world.bodies[hull].spin = u[SPIN]
    for index in range(PARTS - 1):
        joint = walker.joints[index]
        parent = world.bodies[hull + joint.parent]
        child = world.bodies[hull + joint.child]
        child.spin = u[SPIN + joint.child]
        at_pivot = parent.velocity + parent.spin * left_of(turned(parent.rotation, joint.on_parent))
        child.velocity = at_pivot - child.spin * left_of(turned(child.rotation, joint.on_child))


# A lone body has three freedoms and a diagonal mass matrix. The rest of its rows stay zero.


@kernel
def lone_row(body: Body, arm: Vec, direction: Vec, row: Row) -> None:
    clear(row)
    scaled = sqrt(body.shape.inverse_mass) * direction
    row[0] = scaled.x
    row[1] = scaled.y
    row[SPIN] = sqrt(body.shape.inverse_inertia) * cross(arm, direction)


@kernel
def assemble_lone(body: Body, motion: Row) -> None:
    clear(motion)
    scaled = sqrt(body.shape.mass) * body.velocity
    motion[0] = scaled.x
    motion[1] = scaled.y
    motion[SPIN] = sqrt(body.shape.inertia) * body.spin


@kernel
def lone_velocity(body: Body, motion: Row) -> tuple[Vec, Lanes]:
    """Return a lone body's velocity and spin, from its motion."""
    return sqrt(body.shape.inverse_mass) * vec(motion[0], motion[1]), sqrt(body.shape.inverse_inertia) * motion[SPIN]


# Hips and knees: their motors, their limits, and closing the gaps that open in them.


@inline
def joint_angle(joint: Joint, parent: Body, child: Body) -> Lanes:
    return child.angle - parent.angle - joint.rest_angle


@kernel
def prepare_joints(world: World, number: int) -> None:
    """An action's sign sets the motor's direction, and its size the most torque that the motor may use."""
    walker = world.walkers[number]
    hull = hull_of(number)
    for index in range(PARTS - 1):
        joint = walker.joints[index]
        parent = world.bodies[hull + joint.parent]
        child = world.bodies[hull + joint.child]
        angle = joint_angle(joint, parent, child)
        joint.at_lowest = angle <= joint.lowest
        joint.at_highest = angle >= joint.highest
        joint.target = where(child.drive < 0, -joint.top_speed, joint.top_speed)
        joint.strength = MOTOR_TORQUE * DT * lower(abs(child.drive), 1)
        clear(joint.row)
        joint.row[SPIN + joint.parent] = -1
        joint.row[SPIN + joint.child] = 1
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
    joint.impulse = joint.impulse + change
    joint.change = change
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
