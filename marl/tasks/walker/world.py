"""Everything that the kernels know about a block of copies."""

import functools
from typing import Annotated

from marl.tasks.walker.constants import FIRST_HULL, PARTS, RAYS
from marl.tasks.walker.lanes import Lanes, Mask, Vec
from marl.tasks.walker.structs import Rows

FREEDOMS = 7  # of a walker whose joints hold: its hull's x and y, and the angle of each part
MAX_CORNERS = 5
CONTACTS_PER_WALKER = 100

Row = Annotated[list[Lanes], FREEDOMS]


class BodyState:
    """What lasts from one step to the next. With the ground's heights, this is the whole of the physics."""

    position: Vec  # of the centre of mass
    angle: Lanes
    velocity: Vec
    spin: Lanes
    drive: Lanes  # a leg part: the action of the joint above it. A hull: a sideways force, for one step
    present: Mask
    struck: Mask  # it has ever touched anything, other than as a hull under the load
    touching: Mask  # the contact sensor
    first_edge: Lanes  # the span of ground edges that it touches, which is empty if first > last
    last_edge: Lanes
    rubbing: Mask  # it touches another body, or an obstacle


class Polygon:
    count: int
    corners: Annotated[list[Vec], MAX_CORNERS + 1]  # anticlockwise, with the first repeated at the end
    normals: Annotated[list[Vec], MAX_CORNERS]  # outwards, of the side that starts at each corner


class Shape:
    outline: Polygon  # about the centre of mass
    origin: Vec  # the point that the stock environments call the body's position
    extent: Vec  # half the size of a box that holds the outline
    radius: Lanes  # of a circle that does
    mass: Lanes
    inertia: Lanes
    inverse_mass: Lanes
    inverse_inertia: Lanes
    friction: Lanes


class Body(BodyState):
    shape: Shape
    rotation: Vec
    placed: Polygon  # the outline, in the world
    low: Vec  # the corners of the upright box around it
    high: Vec
    start: Vec  # where it was when this step began
    start_angle: Lanes
    earlier_angle: Lanes  # before the latest pass of corrections
    meets: Mask  # what `rubbing` is about to become


class Joint:
    parent: int  # as parts of the walker
    child: int
    on_parent: Vec
    on_child: Vec
    rest_angle: Lanes
    lowest: Lanes
    highest: Lanes
    top_speed: Lanes

    at_lowest: Mask
    at_highest: Mask
    target: Lanes  # the motor's speed
    strength: Lanes  # and its largest impulse
    row: Row
    mass: Lanes  # the impulse that changes the joint's speed by 1
    impulse: Lanes  # of the motor and the limit together
    change: Lanes  # of that impulse, in the last sweep
    trend: Lanes  # the direction in which it has been going


class Push:
    """One direction of a contact."""

    row: Row  # on the second body's walker
    other_row: Row  # on the first body, or its walker
    mass: Lanes
    impulse: Lanes
    change: Lanes
    trend: Lanes


class Contact:
    """One point at which two bodies touch, in the copies where it is `active`."""

    first: int
    second: int
    active: Mask
    point: Vec
    normal: Vec  # from the first to the second
    on_first: Vec  # the two nearest points, each in its body's frame
    on_second: Vec
    face: Vec  # the normal, in the frame of the body whose side it belongs to
    second_has_face: Mask

    friction: Lanes
    pressing: Push
    sliding: Push
    coupling: Lanes  # the speed along the normal that a unit of sliding impulse gives


class Walker:
    joints: Annotated[list[Joint], PARTS - 1]
    first_contact: int  # it owns the contacts in which one of its parts is the second body
    end_contact: int
    left: Lanes  # its reach along x
    right: Lanes
    linked: Mask  # it touches the load or another walker

    factor: Annotated[list[Row], FREEDOMS]  # L, where L L^T is its mass matrix; the diagonal is kept inverted
    motion: Row  # L^T times its velocities
    residual: Lanes  # how much the last sweep changed
    earlier_residual: Lanes
    settled: Mask  # its positions need no more correction


class Rules:
    """The keyword arguments of the task."""

    position_noise: Lanes
    angle_noise: Lanes
    forward_reward: Lanes
    terminate_reward: Lanes
    fall_reward: Lanes
    local_ratio: Lanes
    terminate_on_fall: Mask
    remove_on_fall: Mask
    finish_line: Lanes


class World:
    walker_count: int
    has_load: int
    has_obstacles: int
    vertex_count: int
    contact_count: int
    ground: Rows  # the height of each vertex; then the highest near each; then the highest of all; then any boxes
    rules: Rules
    edge: Polygon  # scratch: one edge of the ground
    box: Polygon  # scratch: one of the obstacles
    before: Polygon  # scratch: a body where it started
    load_motion: Row
    lone_motion: Row
    scratch_row: Row
    lidar: Annotated[list[Lanes], RAYS]
    # `with_room_for` gives these their lengths.
    rewards: list[Lanes]
    tilts: list[Lanes]  # of each hull when the step began
    bodies: list[Body]
    walkers: list[Walker]
    contacts: list[Contact]


@functools.cache
def with_room_for(count: int) -> type[World]:
    """For up to that many walkers."""

    class Sized(World):
        rewards: Annotated[list[Lanes], count]
        tilts: Annotated[list[Lanes], count]
        bodies: Annotated[list[Body], FIRST_HULL + PARTS * count]
        walkers: Annotated[list[Walker], count]
        contacts: Annotated[list[Contact], CONTACTS_PER_WALKER * count]

    return Sized
