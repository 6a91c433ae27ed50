"""The measurements of the stock walkers, and the tolerances of the engine that they were tuned on.

Units are metres, kilograms, seconds and radians. The stock environments count 30 pixels to a metre.
"""

import math

PIXEL = 1 / 30
FPS = 50
DT = 1 / FPS
GRAVITY = -10.0

# Bodies are numbered: the ground, the load, then the five parts of each walker.
GROUND, LOAD, FIRST_HULL = 0, 1, 2
PARTS = 5  # a hull, then a thigh and a shin for each leg
MAX_WALKERS = 40

HULL_OUTLINE = [(x * PIXEL, y * PIXEL) for x, y in [(-30, -8), (34, -8), (34, 1), (6, 9), (-30, 9)]]
LEG_LENGTH, THIGH_WIDTH, SHIN_WIDTH = 34 * PIXEL, 8 * PIXEL, 6.4 * PIXEL
HIP_DROP = 8 * PIXEL  # below the hull's origin
LOAD_LENGTH_PER_WALKER, LOAD_THICKNESS = 240 * PIXEL / 1.75, 10 * PIXEL
HULL_DENSITY, LEG_DENSITY, LOAD_DENSITY = 5.0, 1.0, 1.0
HULL_FRICTION, LEG_FRICTION, LOAD_FRICTION, GROUND_FRICTION = 0.1, 0.2, 0.5, 2.5

MOTOR_TORQUE = 80.0
HIP_SPEED, KNEE_SPEED = 4.0, 6.0
HIP_RANGE, KNEE_RANGE = (-0.8, 1.1), (-1.6, -0.1)
LEG_SPLAY = 0.05  # each leg starts at minus or plus this angle, and its hip's angle counts from there
START_PUSH = 5.0  # the largest sideways force on the hulls in the first step

EDGE_WIDTH = 14 * PIXEL
GROUND_LEVEL = 100 * PIXEL
TERRAIN_LENGTH, FLAT_START, RUN_OFF = 200, 20, 10  # in edges; the course ends RUN_OFF before the ground does
WALKER_SPACING = 10 * EDGE_WIDTH

RAYS, RAY_LENGTH, RAY_SPACING = 10, 160 * PIXEL, 0.15

SKIN = 0.02  # two shapes touch when they are this close
SLOP = 0.005  # overlap of skins, or gap in a joint, that is left alone
ANGLE_SLOP = math.radians(2)
MAX_SHIFT, MAX_TURN = 0.2, math.radians(8)  # in one correction of position
MAX_SPEED, MAX_SPIN = 2 / DT, math.pi / 2 / DT
