"""BipedalWalker-v3 with an agent for each leg."""

from typing import Any

import gymnasium
from pettingzoo import ParallelEnv

from marl.envs.split import split_body

_HULL = [0, 1, 2, 3]
_LIDAR = list(range(14, 24))  # the lidar is mounted on the hull
SEEN = {"leg_0": [*_HULL, 4, 5, 6, 7, 8, *_LIDAR], "leg_1": [*_HULL, 9, 10, 11, 12, 13, *_LIDAR]}
MOVED = {"leg_0": [0, 1], "leg_1": [2, 3]}


def bipedal_legs(**kwargs: Any) -> ParallelEnv:
    return split_body(gymnasium.make("BipedalWalker-v3", **kwargs), observations=SEEN, actions=MOVED)
