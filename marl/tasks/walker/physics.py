"""One step of the world."""

from marl.tasks.walker.bodies import coast, first_moving, hull_of, place
from marl.tasks.walker.constants import DT, GRAVITY
from marl.tasks.walker.contacts import find_contacts, measure_walkers
from marl.tasks.walker.corrections import correct_positions, stop_at_ground
from marl.tasks.walker.lanes import kernel, vec, where
from marl.tasks.walker.solver import solve_velocities
from marl.tasks.walker.world import World


@kernel
def step(world: World) -> None:
    moving = range(first_moving(world), hull_of(world.walker_count))
    for index in moving:
        body = world.bodies[index]
        body.start = body.position
        body.start_angle = body.angle
        body.velocity = where(body.present, body.velocity + vec(0, GRAVITY * DT), vec(0, 0))
    for number in range(world.walker_count):
        hull = world.bodies[hull_of(number)]
        hull.velocity += vec(hull.drive * hull.shape.inverse_mass * DT, 0)
        hull.drive = 0

    find_contacts(world)
    solve_velocities(world)
    for index in moving:
        coast(world.bodies[index], where(world.bodies[index].present, DT, 0))
    correct_positions(world)
    for index in moving:
        place(world.bodies[index])
        stop_at_ground(world, index)
    measure_walkers(world)
