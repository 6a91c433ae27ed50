"""A large batch's gradient, a piece at a time. Memory then stays bounded, and time stays in step with the batch."""

import sys
from collections.abc import Iterable, Sequence

from torch import Tensor

from marl.envs.spec import EnvSpec
from marl.policy.groups import SWARM

DECISIONS, PICTURE_VALUES = 4096, 2**24  # in a piece: of a swarm's agents, and of pictures


def rows_in_a_piece(spec: EnvSpec) -> int:
    agents, values = len(spec.agents), spec.observation_layout.picture_size
    limits = [DECISIONS // agents] * (agents > SWARM) + ([PICTURE_VALUES // (agents * values)] if values else [])
    return max(1, min(limits, default=sys.maxsize))


def mean_over(pieces: Iterable[tuple[Tensor, Sequence[Tensor]]]) -> Sequence[Tensor]:
    """Each piece is its number of live agents, and means over those. A capture may overwrite all that for the next."""
    pieces = iter(pieces)
    live, values = next(pieces)
    total, means = live.clone(), [value.clone() for value in values]
    for live, values in pieces:
        weight = live / total.add_(live).clamp(min=1)
        for mean, value in zip(means, values, strict=True):
            mean.lerp_(value, weight)
    return means
