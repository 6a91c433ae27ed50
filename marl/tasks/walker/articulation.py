"""A walker as one mechanism, so that its joints hold exactly and need no iteration.

Its velocities u are the hull's x and y speeds and each part's spin, and M is its mass matrix in those. With
M = L L^T, the solver works on the motion w = L^T u. A constraint J u then has the row g = L^-1 J^T, which
does two jobs: the constraint's speed is g . w, and an impulse p along it adds p g to w.
"""

from marl.tasks.walker.bodies import hull_of
from marl.tasks.walker.constants import PARTS
from marl.tasks.walker.geometry import cross, left_of, turned
from marl.tasks.walker.lanes import Lanes, Vec, dot, inline, kernel, sqrt, vec
from marl.tasks.walker.world import FREEDOMS, Body, Row, Walker, World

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
        arm, part = turned(world.bodies[hull + joint.parent].rotation, joint.on_parent), joint.parent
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
    walker, row = world.walkers[number], world.scratch_row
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
    walker, hull, u = world.walkers[number], hull_of(number), world.scratch_row
    for i in range(FREEDOMS - 1, -1, -1):
        value = walker.motion[i]
        for k in range(i + 1, FREEDOMS):
            value -= walker.factor[k][i] * u[k]
        u[i] = value * walker.factor[i][i]
    world.bodies[hull].velocity, world.bodies[hull].spin = vec(u[0], u[1]), u[SPIN]
    for index in range(PARTS - 1):
        joint = walker.joints[index]
        parent, child = world.bodies[hull + joint.parent], world.bodies[hull + joint.child]
        child.spin = u[SPIN + joint.child]
        at_pivot = parent.velocity + parent.spin * left_of(turned(parent.rotation, joint.on_parent))
        child.velocity = at_pivot - child.spin * left_of(turned(child.rotation, joint.on_child))


# A lone body has three freedoms and a diagonal mass matrix. The rest of its rows stay zero.


@kernel
def lone_row(body: Body, arm: Vec, direction: Vec, row: Row) -> None:
    clear(row)
    scaled = sqrt(body.shape.inverse_mass) * direction
    row[0], row[1], row[SPIN] = scaled.x, scaled.y, sqrt(body.shape.inverse_inertia) * cross(arm, direction)


@kernel
def assemble_lone(body: Body, motion: Row) -> None:
    clear(motion)
    scaled = sqrt(body.shape.mass) * body.velocity
    motion[0], motion[1], motion[SPIN] = scaled.x, scaled.y, sqrt(body.shape.inertia) * body.spin


@kernel
def lone_velocity(body: Body, motion: Row) -> tuple[Vec, Lanes]:
    """Its velocity and its spin."""
    return sqrt(body.shape.inverse_mass) * vec(motion[0], motion[1]), sqrt(body.shape.inverse_inertia) * motion[SPIN]
