"""What a walker observes."""

import numpy as np

from marl.tasks.walker.articulation import joint_angle
from marl.tasks.walker.bodies import hull_of, origin_of
from marl.tasks.walker.constants import FPS, LOAD, LOAD_LENGTH_PER_WALKER, PARTS, RAY_LENGTH, RAY_SPACING, RAYS
from marl.tasks.walker.geometry import cross
from marl.tasks.walker.ground import edge_exists, edge_under, vertex
from marl.tasks.walker.lanes import Vec, anywhere, dot, higher, inline, kernel, lanes, lower, vec, where
from marl.tasks.walker.obstacles import box_over
from marl.tasks.walker.structs import Rows
from marl.tasks.walker.world import Body, World

OWN_SIZE = 14 + RAYS  # the hull, the joints and the lidar
TEAM_SIZE = 7  # both neighbours and the load, with noise

_ANGLES = RAY_SPACING * np.arange(RAYS)  # from straight down, towards the front
_RAY_X = tuple((RAY_LENGTH * np.sin(_ANGLES)).tolist())
_RAY_Y = tuple((-RAY_LENGTH * np.cos(_ANGLES)).tolist())


@kernel
def observe_self(world: World, number: int, out: Rows, at: int) -> None:
    first = hull_of(number)
    hull = world.bodies[first]
    out[at] = hull.angle
    out[at + 1] = 2 / FPS * hull.spin
    out[at + 2] = 6 / FPS * hull.velocity.x
    out[at + 3] = 4 / FPS * hull.velocity.y
    for index in range(PARTS - 1):  # for each leg: hip angle and speed, knee angle and speed, foot contact
        joint = world.walkers[number].joints[index]
        is_knee = index % 2
        column = at + 4 + 2 * index + index // 2
        parent = world.bodies[first + joint.parent]
        child = world.bodies[first + joint.child]
        out[column] = joint_angle(joint, parent, child) + is_knee
        out[column + 1] = (child.spin - parent.spin) / joint.top_speed
        if is_knee:
            out[column + 2] = where(child.touching, 1, 0)
    _scan(world, number)
    for ray in range(RAYS):
        out[at + 14 + ray] = world.lidar[ray]


@kernel
def observe_team(world: World, number: int, noise: Rows, out: Rows, at: int) -> None:
    """Offsets to both neighbours and the load, in load lengths, and the load's angle."""
    here = origin_of(world.bodies[hull_of(number)])
    scale = 1 / (LOAD_LENGTH_PER_WALKER * world.walker_count)
    rules = world.rules
    first_noise = TEAM_SIZE * number
    for slot in range(3):
        neighbour = number + 2 * slot - 1
        seen = vec(0, 0)
        if slot == 2 or 0 <= neighbour < world.walker_count:
            other = world.bodies[LOAD if slot == 2 else hull_of(neighbour)]
            error = rules.position_noise * vec(noise[first_noise + 2 * slot], noise[first_noise + 2 * slot + 1])
            seen = where(other.present, scale * (origin_of(other) - here) + error, seen)
        out[at + 2 * slot], out[at + 2 * slot + 1] = seen.x, seen.y
    out[at + 6] = world.bodies[LOAD].angle + rules.angle_noise * noise[first_noise + 6]


@inline
def _ray(index: int) -> Vec:
    return vec(_RAY_X[index], _RAY_Y[index])


@kernel
def _scan(world: World, number: int) -> None:
    """The share of each ray that is clear. Under a load, rays stop at walkers too, but never at the load."""
    eye = origin_of(world.bodies[hull_of(number)])
    for ray in range(RAYS):
        world.lidar[ray] = 1
    edge = edge_under(eye.x)
    right = vertex(world, edge) - eye
    while anywhere(right.x < _RAY_X[-1]):
        left, right = right, vertex(world, edge + 1) - eye
        exists = edge_exists(world, edge) & (left.x < _RAY_X[-1])
        height = cross(left, right)
        for ray in range(RAYS):
            to_left = cross(_ray(ray), left)
            to_right = cross(_ray(ray), right)
            crosses = exists & (to_left * to_right <= 0)
            if anywhere(crosses):
                share = height / (to_right - to_left)
                world.lidar[ray] = where(crosses & (share >= 0), lower(share, world.lidar[ray]), world.lidar[ray])
        edge += 1
    if world.has_obstacles:
        _scan_obstacles(world, eye)
    if world.has_load:
        for other in range(world.walker_count):
            if anywhere((world.walkers[other].right > eye.x) & (world.walkers[other].left < eye.x + RAY_LENGTH)):
                for index in range(hull_of(other) + (other == number), hull_of(other + 1)):
                    _shade(world, eye, world.bodies[index])


@kernel
def _scan_obstacles(world: World, eye: Vec) -> None:
    """Every ray points down and forwards, so it enters a box by its top or its left side."""
    box = world.box
    edge = edge_under(eye.x)
    end = edge_under(eye.x + _RAY_X[-1])
    is_first = True
    while anywhere(edge <= end):
        here = (edge <= end) & box_over(world, edge, is_first, box)
        if anywhere(here):
            near = box.corners[3] - eye
            far = box.corners[1] - eye
            for ray in range(RAYS):
                forwards = max(_RAY_X[ray], 1e-9)
                enters = higher(near.x / forwards, near.y / _RAY_Y[ray])
                leaves = lower(lower(far.x / forwards, far.y / _RAY_Y[ray]), world.lidar[ray])
                world.lidar[ray] = where(here & (enters > 0) & (enters <= leaves), enters, world.lidar[ray])
        is_first = False
        edge += 1


@kernel
def _shade(world: World, eye: Vec, body: Body) -> None:
    """Shorten the rays that enter a body. A ray that starts inside one does not see it."""
    shape = body.placed
    offset = body.position - eye
    reach = body.shape.radius * RAY_LENGTH
    for ray in range(RAYS):
        if not anywhere(abs(cross(_ray(ray), offset)) < reach):
            continue
        enters = lanes(0)
        leaves = world.lidar[ray]
        for side in range(shape.count):
            closing = dot(shape.normals[side], _ray(ray))
            share = dot(shape.normals[side], shape.corners[side] - eye) / closing
            enters = where(closing < 0, higher(share, enters), enters)
            leaves = where(closing < 0, leaves, lower(share, leaves))
        world.lidar[ray] = where(body.present & (enters > 0) & (enters <= leaves), enters, world.lidar[ray])
