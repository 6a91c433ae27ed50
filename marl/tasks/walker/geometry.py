"""Plane geometry on lanes. A rotation is the Vec (cosine, sine)."""

import math

from marl.tasks.walker.lanes import Lanes, Mask, Vec, dot, floor, higher, inline, lanes, lower, vec

FAR = 1e9


@inline
def nowhere() -> Mask:
    return lanes(0) > 0


@inline
def clamp(value: Lanes, low: Lanes, high: Lanes) -> Lanes:
    return lower(higher(value, low), high)


@inline
def cross(a: Vec, b: Vec) -> Lanes:
    return a.x * b.y - a.y * b.x


@inline
def left_of(a: Vec) -> Vec:
    """A quarter turn anticlockwise. A point at `a` on a body with spin w moves at w * left_of(a)."""
    return vec(-a.y, a.x)


@inline
def turned(rotation: Vec, a: Vec) -> Vec:
    return vec(rotation.x * a.x - rotation.y * a.y, rotation.y * a.x + rotation.x * a.y)


@inline
def turned_back(rotation: Vec, a: Vec) -> Vec:
    return vec(dot(rotation, a), cross(rotation, a))


@inline
def small_rotation(angle: Lanes) -> Vec:
    """Taylor series, good to 3e-5 for half a radian."""
    square = angle * angle
    return vec(1 + square * (square * (1 / 24) - 0.5), angle + angle * square * (square * (1 / 120) - 1 / 6))


@inline
def rotation_by(angle: Lanes) -> Vec:
    """Any angle: a Taylor series for half of what is left after whole turns, applied twice."""
    half = 0.5 * angle - math.pi * floor(angle * (0.5 / math.pi) + 0.5)
    cosine, sine = lanes(1), lanes(1)
    for n in (12, 10, 8, 6, 4, 2):
        cosine = 1 - cosine * (half * half * (1 / (n * (n - 1))))
        sine = 1 - sine * (half * half * (1 / (n * (n + 1))))
    return turned(vec(cosine, half * sine), vec(cosine, half * sine))
