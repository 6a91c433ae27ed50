"""Keeps a critic's guesses within reason.

After a time limit, a critic is asked for the value of a state that it is never trained on. Its guess there becomes its
own target, so nothing but these bounds keeps it from running away.
"""

import torch
from torch import Tensor

from marl.policy.groups import AgentGroups
from marl.state import Stateful

UNKNOWN = 1e20  # stands for a reward of any size, since a checkpoint holds no infinity
LONGEST_HORIZON = 10_000  # in decisions, where nothing is discounted


class ValueBounds(Stateful):
    """No return is lower than the lowest reward on every step, or higher than the highest. Zero is always possible."""

    saved = ("extremes", "is_measured")

    def __init__(self, groups: AgentGroups, discount: float, device: torch.device) -> None:
        self.horizon = 1 / (1 - discount) if discount < 1 else LONGEST_HORIZON
        self.extremes = torch.tensor([[-UNKNOWN], [UNKNOWN]], device=device).repeat(1, len(groups.agents))  # [2, agent]
        self.is_measured = False
        self._teammates = torch.as_tensor(groups.teammates(), device=device)  # [agent, agent]

    def measure(self, rewards: Tensor) -> None:
        """Take in [row, agent] rewards. The extremes change in place, since captured updates read them."""
        if not self.is_measured:
            self.extremes.zero_()
            self.is_measured = True
        lowest, highest = self.extremes
        lowest.clamp_(max=rewards.amin(0).where(self._teammates, 0).amin(1))
        highest.clamp_(min=rewards.amax(0).where(self._teammates, 0).amax(1))

    def limits(self) -> Tensor:
        """[2, agent]: the lowest value and the highest, in the units of the rewards that were measured."""
        return self.horizon * self.extremes

    def within_range(self, guesses: Tensor, truncated: Tensor, values: Tensor, alive: Tensor) -> Tensor:
        """Hold each agent's guesses after a time limit within its `values` of the states that the critic trains on.

        All are [row, agent]. A critic that follows a clock past the limit would otherwise chase its own extrapolation.
        Like the limits, this holds nothing while the rewards are unknown.
        """
        lowest = values.where(alive, UNKNOWN).amin(0)
        highest = values.where(alive, -UNKNOWN).amax(0)
        return guesses.maximum(lowest).minimum(highest).where(truncated & (self.extremes[1] < UNKNOWN), guesses)
