"""Rigid bodies: where they are, and how they move."""

from marl.tasks.walker.constants import FIRST_HULL, LOAD, MAX_SPEED, MAX_SPIN, PARTS
from marl.tasks.walker.geometry import FAR, clamp, cross, rotation_by, small_rotation, turned
from marl.tasks.walker.lanes import Lanes, Vec, dot, higher, inline, kernel, lower, sqrt, vec
from marl.tasks.walker.world import Body, Polygon, World


@inline
def hull_of(walker: int) -> int:
    return FIRST_HULL + PARTS * walker


@inline
def walker_of(body: int) -> int:
    return (body - FIRST_HULL) // PARTS


@inline
def first_moving(world: World) -> int:
    return LOAD if world.has_load else FIRST_HULL


@inline
def origin_of(body: Body) -> Vec:
    return body.position + turned(body.rotation, body.shape.origin)


@kernel
def transform(outline: Polygon, position: Vec, rotation: Vec, placed: Polygon) -> None:
    placed.count = outline.count
    for k in range(outline.count):
        placed.corners[k] = position + turned(rotation, outline.corners[k])
        placed.normals[k] = turned(rotation, outline.normals[k])
    placed.corners[outline.count] = placed.corners[0]


@kernel
def place(body: Body) -> None:
    """Work out what follows from a body's position and angle."""
    body.rotation = rotation_by(body.angle)
    transform(body.shape.outline, body.position, body.rotation, body.placed)
    low, high = vec(FAR, FAR), vec(-FAR, -FAR)
    for k in range(body.placed.count):
        corner = body.placed.corners[k]
        low = vec(lower(low.x, corner.x), lower(low.y, corner.y))
        high = vec(higher(high.x, corner.x), higher(high.y, corner.y))
    body.low, body.high = low, high


@kernel
def coast(body: Body, seconds: Lanes) -> None:
    body.velocity = MAX_SPEED / higher(sqrt(dot(body.velocity, body.velocity)), MAX_SPEED) * body.velocity
    body.spin = clamp(body.spin, -MAX_SPIN, MAX_SPIN)
    body.position += seconds * body.velocity
    body.angle += seconds * body.spin
    body.rotation = rotation_by(body.angle)


@inline
def turn(body: Body, angle: Lanes) -> None:
    body.angle += angle
    body.rotation = turned(body.rotation, small_rotation(angle))


@inline
def shove(body: Body, arm: Vec, push: Vec) -> None:
    """Move a body as an impulse at `arm` would change its velocity."""
    body.position += body.shape.inverse_mass * push
    turn(body, body.shape.inverse_inertia * cross(arm, push))


@inline
def give(body: Body, arm: Vec, direction: Vec) -> Lanes:
    """How far the point at `arm` moves along `direction` for a unit shove along it."""
    lever = cross(arm, direction)
    return body.shape.inverse_mass + body.shape.inverse_inertia * lever * lever
