"""Builds the walkers and their load: shapes, masses, joints and the starting pose."""

from typing import Any, NamedTuple

import numpy as np

from marl.tasks.walker import constants as c
from marl.tasks.walker.geometry import FAR
from marl.tasks.walker.structs import allocate, dtype_of
from marl.tasks.walker.world import BodyState, with_room_for

BODY_STATE = dtype_of(BodyState)
COLUMNS = {name: field[1] // 4 for name, field in (BODY_STATE.fields or {}).items()}  # in a body's row of floats


class Task(NamedTuple):
    walkers: int
    has_load: bool
    vertices: int  # of the ground
    rules: dict[str, float]
    has_obstacles: bool = False


def _box(width: float, height: float) -> np.ndarray:
    return np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)]) * (width / 2, height / 2)


def _shape(outline: np.ndarray, density: float, friction: float) -> dict[str, Any]:
    """The fields of a Shape, by summing the triangles that each side makes with the origin."""
    p, q = outline, np.roll(outline, -1, 0)
    areas = (p[:, 0] * q[:, 1] - p[:, 1] * q[:, 0]) / 2
    mass = density * areas.sum()
    centre = areas @ (p + q) / 3 / areas.sum()
    inertia = density * areas @ (p * p + p * q + q * q).sum(1) / 6 - mass * centre @ centre
    corners = outline - centre
    sides = q - p
    return {
        "corners": corners,
        "normals": sides[:, ::-1] * (1, -1) / np.linalg.norm(sides, axis=1, keepdims=True),
        "origin": -centre,
        "extent": np.abs(corners).max(0),
        "radius": np.linalg.norm(corners, axis=1).max(),
        "mass": mass,
        "inertia": inertia,
        "inverse_mass": 1 / mass,
        "inverse_inertia": 1 / inertia,
        "friction": friction,
    }


HULL = _shape(np.array(c.HULL_OUTLINE), c.HULL_DENSITY, c.HULL_FRICTION)
_LEG = [_shape(_box(width, c.LEG_LENGTH), c.LEG_DENSITY, c.LEG_FRICTION) for width in (c.THIGH_WIDTH, c.SHIN_WIDTH)]


def shapes(walkers: int) -> dict[int, dict[str, Any]]:
    """The shape of each body that moves, by its number."""
    load = _shape(_box(c.LOAD_LENGTH_PER_WALKER * walkers, c.LOAD_THICKNESS), c.LOAD_DENSITY, c.LOAD_FRICTION)
    return dict(enumerate([load, *[HULL, *_LEG, *_LEG] * walkers], c.LOAD))


def _joints() -> list[dict[str, Any]]:
    top = (0, c.LEG_LENGTH / 2)
    joints = []
    for thigh, splay in ((1, -c.LEG_SPLAY), (3, c.LEG_SPLAY)):
        hip = (0, thigh, HULL["origin"] - (0, c.HIP_DROP), top, splay, *c.HIP_RANGE, c.HIP_SPEED)
        knee = (thigh, thigh + 1, (0, -c.LEG_LENGTH / 2), top, 0, *c.KNEE_RANGE, c.KNEE_SPEED)
        names = ("parent", "child", "on_parent", "on_child", "rest_angle", "lowest", "highest", "top_speed")
        joints += [dict(zip(names, values, strict=True)) for values in (hip, knee)]
    return joints


def _fill(record: Any, **fields: Any) -> None:
    """Give every copy in a block the same values. A list may be shorter than its field."""
    for name, value in fields.items():
        value = np.asarray(value)
        record[name][: len(value) if value.ndim else None] = value[..., None]


def new_world(task: Task, room: int, copies: int) -> np.ndarray:
    """The memory in which one thread works on a block of `copies`, with `room` for that many walkers."""
    walkers, has_load, vertices, rules, has_obstacles = task
    memory = allocate(with_room_for(room), copies)
    world = memory.view(dtype_of(with_room_for(room), copies))[0]
    _fill(world, walker_count=walkers, has_load=has_load, has_obstacles=has_obstacles, vertex_count=vertices)
    _fill(world["rules"], **rules, finish_line=(vertices - c.RUN_OFF) * c.EDGE_WIDTH)
    _fill(world["bodies"][c.GROUND], rotation=(1, 0))
    _fill(world["bodies"][c.GROUND]["shape"], friction=c.GROUND_FRICTION)
    for index, shape in shapes(walkers).items():
        record = world["bodies"][index]["shape"]
        outline = {name: shape[name] for name in ("corners", "normals")}
        _fill(record, **{name: value for name, value in shape.items() if name not in outline})
        _fill(record["outline"], count=len(shape["corners"]), **outline)
    for walker in world["walkers"][:walkers]:
        for record, joint in zip(walker["joints"], _joints(), strict=True):
            _fill(record, **joint)
    return memory


def starting_pose(walkers: int, has_load: bool) -> np.ndarray:
    """Return [body] of BODY_STATE.

    As in the stock environments, the hips start open, and snap shut in the first step.
    """
    bodies = np.zeros(c.FIRST_HULL + c.PARTS * walkers, BODY_STATE)
    bodies["present"] = 1
    bodies["first_edge"] = FAR
    bodies["last_edge"] = -FAR
    xs = c.FLAT_START * c.EDGE_WIDTH / 2 + c.WALKER_SPACING * np.arange(walkers)
    y = c.GROUND_LEVEL + 2 * c.LEG_LENGTH
    bodies["position"][c.LOAD] = (xs.mean(), y + c.LEG_LENGTH)
    bodies["present"][c.LOAD] = has_load
    leg = [(0, c.HIP_DROP - c.LEG_LENGTH * depth) for depth in (0.5, 1.5)]
    offsets = np.array([-HULL["origin"], *leg, *leg])
    bodies["position"][c.FIRST_HULL :] = np.concatenate([offsets + np.array([x, y]) for x in xs])
    bodies["angle"][c.FIRST_HULL :] = np.tile(np.array([0, -1, -1, 1, 1]) * c.LEG_SPLAY, walkers)
    return bodies
