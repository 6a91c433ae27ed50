"""Finds the impulses of motors, limits and contacts, and so the velocities.

Each sweep is projected Gauss-Seidel. Alone that takes hundreds of sweeps, because the legs are light and the
hull is heavy. So between sweeps the impulses are carried on along a conjugate-gradient direction.
"""

from marl.tasks.walker.articulation import (
    assemble,
    assemble_lone,
    disassemble,
    drive,
    jacobian,
    lone_row,
    lone_velocity,
    prepare_joints,
    whiten,
)
from marl.tasks.walker.bodies import hull_of, walker_of
from marl.tasks.walker.constants import GROUND, LOAD, PARTS
from marl.tasks.walker.geometry import clamp, left_of, nowhere
from marl.tasks.walker.lanes import Lanes, Mask, Vec, anywhere, dot, higher, inline, kernel, lanes, sqrt, where
from marl.tasks.walker.world import Contact, Push, Row, Walker, World

MAX_SWEEPS = 48
TOLERANCE = 1e-4  # on the length of a sweep's change in impulses
LONE_SWEEPS = 12


@kernel
def solve_velocities(world: World) -> None:
    if world.has_load:
        assemble_lone(world.bodies[LOAD], world.load_motion)
    for number in range(world.walker_count):
        assemble(world, number)
        prepare_joints(world, number)
        walker = world.walkers[number]
        walker.residual = 0
        for index in range(walker.first_contact, walker.end_contact):
            _prepare(world, world.contacts[index], False)

    # A copy stops changing once it has converged, so its result does not depend on the others in its block.
    working = ~nowhere()
    for sweep in range(MAX_SWEEPS):
        unconverged = nowhere()
        for number in range(world.walker_count):
            walker = world.walkers[number]
            if sweep:
                _extrapolate(world, walker, working)
            _sweep(world, walker, working)
            unconverged |= walker.residual > TOLERANCE**2
        working = unconverged
        if not anywhere(working):
            break

    for number in range(world.walker_count):
        disassemble(world, number)
    if world.has_load:
        load = world.bodies[LOAD]
        load.velocity, load.spin = lone_velocity(load, world.load_motion)


@kernel
def stop_alone(world: World, index: int, working: Mask) -> None:
    """Solve the listed contacts, all between the ground and one body, as if that had no joints."""
    body = world.bodies[index]
    assemble_lone(body, world.lone_motion)
    for slot in range(world.contact_count):
        _prepare(world, world.contacts[slot], True)
    motion = world.lone_motion[:]
    for _ in range(LONE_SWEEPS):
        for slot in range(world.contact_count):
            motion, _energy = _resist(world, world.contacts[slot], motion, working)
    world.lone_motion[:] = motion
    velocity, spin = lone_velocity(body, world.lone_motion)
    body.velocity = where(working, velocity, body.velocity)
    body.spin = where(working, spin, body.spin)


@kernel
def _fill_row(world: World, index: int, point: Vec, direction: Vec, alone: bool, row: Row) -> None:
    body = world.bodies[index]
    if alone or index == LOAD:
        lone_row(body, point - body.position, direction, row)
    else:
        number = walker_of(index)
        jacobian(world, number, index - hull_of(number), point - body.position, direction, row)
        whiten(world.walkers[number], row)


@kernel
def _prepare(world: World, contact: Contact, alone: bool) -> None:
    pressing = contact.pressing
    sliding = contact.sliding
    for push, direction in ((pressing, contact.normal), (sliding, left_of(contact.normal))):
        _fill_row(world, contact.second, contact.point, direction, alone, push.row)
        if contact.first != GROUND:
            _fill_row(world, contact.first, contact.point, -direction, alone, push.other_row)
        push.mass = where(contact.active, 1 / _overlap(contact, push, push), 0)
        push.impulse = push.trend = push.change = 0
    contact.coupling = _overlap(contact, pressing, sliding)
    contact.friction = sqrt(world.bodies[contact.first].shape.friction * world.bodies[contact.second].shape.friction)


@inline
def _overlap(contact: Contact, a: Push, b: Push) -> Lanes:
    """The speed along `a` that a unit impulse along `b` gives."""
    return dot(a.row[:], b.row[:]) + (lanes(0) if contact.first == GROUND else dot(a.other_row[:], b.other_row[:]))


@inline
def _other_motion(world: World, contact: Contact) -> Row:
    return world.load_motion if contact.first == LOAD else world.walkers[walker_of(contact.first)].motion


@inline
def _apply(world: World, contact: Contact, motion: Row, press: Lanes, slide: Lanes) -> Row:
    pressing = contact.pressing
    sliding = contact.sliding
    pressing.impulse += press
    sliding.impulse += slide
    if contact.first != GROUND:
        other = _other_motion(world, contact)
        other[:] = other[:] + slide * sliding.other_row[:] + press * pressing.other_row[:]
    return motion + slide * sliding.row[:] + press * pressing.row[:]


@inline
def _resist(world: World, contact: Contact, motion: Row, working: Mask) -> tuple[Row, Lanes]:
    """Solve one contact: friction within Coulomb's limit, then no approach."""
    pressing = contact.pressing
    sliding = contact.sliding
    parting = dot(pressing.row[:], motion)
    slipping = dot(sliding.row[:], motion)
    if contact.first != GROUND:
        other = _other_motion(world, contact)[:]
        parting = parting + dot(pressing.other_row[:], other)
        slipping = slipping + dot(sliding.other_row[:], other)
    grip = contact.friction * higher(pressing.impulse, 0)
    slide = where(working, clamp(-sliding.mass * slipping, -grip - sliding.impulse, grip - sliding.impulse), 0)
    press = where(working, higher(-pressing.mass * (parting + contact.coupling * slide), -pressing.impulse), 0)
    pressing.change = press
    sliding.change = slide
    return _apply(world, contact, motion, press, slide), press * press + slide * slide


@inline
def _sweep(world: World, walker: Walker, working: Mask) -> None:
    motion = walker.motion[:]
    residual = lanes(0)
    for index in range(PARTS - 1):
        motion, energy = drive(walker.joints[index], motion, working)
        residual += energy
    for index in range(walker.first_contact, walker.end_contact):
        motion, energy = _resist(world, world.contacts[index], motion, working)
        residual += energy
    walker.motion[:] = motion
    walker.earlier_residual = walker.residual
    walker.residual = residual


@inline
def _extrapolate(world: World, walker: Walker, working: Mask) -> None:
    """Fletcher-Reeves, with a sweep's change as the gradient. It starts afresh when that opposes the trend.

    A change that does not shrink is no reason to: two motors that fight gain impulse steadily until one gives way.
    """
    agreement = lanes(0)
    for index in range(PARTS - 1):
        agreement += walker.joints[index].trend * walker.joints[index].change
    for index in range(walker.first_contact, walker.end_contact):
        pressing = world.contacts[index].pressing
        sliding = world.contacts[index].sliding
        agreement += pressing.trend * pressing.change + sliding.trend * sliding.change
    onwards = working & (agreement >= 0) & (walker.earlier_residual > 0)
    keep = where(onwards, clamp(walker.residual / walker.earlier_residual, 0, 1), 0)
    motion = walker.motion[:]
    for index in range(PARTS - 1):
        joint = walker.joints[index]
        leap = keep * joint.trend
        joint.impulse = joint.impulse + leap
        joint.trend = leap + joint.change
        motion += leap * joint.row[:]
    for index in range(walker.first_contact, walker.end_contact):
        contact = world.contacts[index]
        pressing = contact.pressing
        sliding = contact.sliding
        press = keep * pressing.trend
        slide = keep * sliding.trend
        pressing.trend = press + pressing.change
        sliding.trend = slide + sliding.change
        motion = _apply(world, contact, motion, press, slide)
    walker.motion[:] = motion
