"""The measurements of the stock walkers, and the tolerances of the engine that they were tuned on.

Units are metres, kilograms, seconds and radians. The stock environments count 30 pixels to a metre.
"""

import math

PIXEL = 1 / 30
FPS = 50
DT = 1 / FPS
GRAVITY = -10.0

# Bodies are numbered: the ground, the load, then the five parts of each walker.
GROUND = 0
LOAD = 1
FIRST_HULL = 2
PARTS = 5  # a hull, then a thigh and a shin for each leg
MAX_WALKERS = 40

HULL_OUTLINE = [(x * PIXEL, y * PIXEL) for x, y in [(-30, -8), (34, -8), (34, 1), (6, 9), (-30, 9)]]
LEG_LENGTH = 34 * PIXEL
THIGH_WIDTH = 8 * PIXEL
SHIN_WIDTH = 6.4 * PIXEL
HIP_DROP = 8 * PIXEL  # below the hull's origin
LOAD_LENGTH_PER_WALKER = 240 * PIXEL / 1.75
LOAD_THICKNESS = 10 * PIXEL
HULL_DENSITY = 5.0
LEG_DENSITY = 1.0
LOAD_DENSITY = 1.0
HULL_FRICTION = 0.1
LEG_FRICTION = 0.2
LOAD_FRICTION = 0.5
GROUND_FRICTION = 2.5

MOTOR_TORQUE = 80.0
HIP_SPEED = 4.0
KNEE_SPEED = 6.0
HIP_RANGE = (-0.8, 1.1)
KNEE_RANGE = (-1.6, -0.1)
LEG_SPLAY = 0.05  # each leg starts at minus or plus this angle, and its hip's angle counts from there
START_PUSH = 5.0  # the largest sideways force on the hulls in the first step

EDGE_WIDTH = 14 * PIXEL
GROUND_LEVEL = 100 * PIXEL
TERRAIN_LENGTH = 200  # edges
FLAT_START = 20  # edges
RUN_OFF = 10  # the course ends so many edges before the ground does
WALKER_SPACING = 10 * EDGE_WIDTH

RAYS = 10
RAY_LENGTH = 160 * PIXEL
RAY_SPACING = 0.15

SKIN = 0.02  # two shapes touch when they are this close
SLOP = 0.005  # overlap of skins, or gap in a joint, that is left alone
ANGLE_SLOP = math.radians(2)
MAX_SHIFT = 0.2  # in one correction of position
MAX_TURN = math.radians(8)  # in one correction of position
MAX_SPEED = 2 / DT
MAX_SPIN = math.pi / 2 / DT
