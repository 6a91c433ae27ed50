"""Returns and advantages, and the bounds that hold a critic's guesses at them."""

import numpy as np
import torch
from torch import Tensor

from marl.policy.groups import AgentGroups
from marl.runs.migrations import UNKNOWN_REWARD as UNKNOWN
from marl.state import Stateful

LONGEST_HORIZON = 10_000  # in decisions, where nothing is discounted


def require_same_shape(*tensors: Tensor) -> None:
    """Broadcasting turns a wrong shape into a wrong number, silently."""
    if len({tensor.shape for tensor in tensors}) > 1:
        raise ValueError(f"Shapes must be equal, not {[tuple(tensor.shape) for tensor in tensors]}")


def shape_rewards(rewards: Tensor, bonuses: Tensor, floor: float | None, share: float | Tensor) -> Tensor:
    """r + share * (max(r, floor) - r + bonus)"""
    return rewards.lerp((rewards if floor is None else rewards.clamp(min=floor)) + bonuses, share)


def shaping_share(curve: list[list[float]] | None, progress: float) -> float:
    return 1.0 if curve is None else float(np.interp(progress, *np.transpose(curve)))


def n_step_targets(
    rewards: Tensor, counted: Tensor, next_values: Tensor, bootstraps: Tensor, discount: float
) -> Tensor:
    """y = sum over k < m of discount^k r_k, plus discount^m Q' if it bootstraps; m steps are counted.

    rewards, counted: [sample, step, agent]. next_values, bootstraps and the result: [sample, agent].
    """
    require_same_shape(rewards, counted)
    require_same_shape(rewards[:, 0], next_values, bootstraps)
    weights = discount ** torch.arange(rewards.shape[1], device=rewards.device)[:, None]
    return (rewards * counted * weights).sum(1) + discount ** counted.sum(1) * next_values * bootstraps


def generalised_advantages(
    rewards: Tensor, values: Tensor, next_values: Tensor, continues: Tensor, discount: float, smoothing: float
) -> Tensor:
    """A_t = d_t + discount * smoothing * A_(t+1) where row t continues; d_t = r_t + discount * V'_t - V_t.

    All are [row, agent]. `next_values` is already zero after a termination, and the last row never continues.
    """
    require_same_shape(rewards, values, next_values, continues)
    advantages = rewards + discount * next_values - values
    carry = discount * smoothing * continues
    reach = 1
    # Each pass doubles how far ahead every row has summed, so the loop is logarithmic in an episode's length.
    while reach < len(carry) and carry.any():
        advantages = advantages + carry * advantages.roll(-reach, 0)
        carry = carry * carry.roll(-reach, 0)
        reach *= 2
    return advantages


class ValueBounds(Stateful):
    """No return is lower than the lowest reward on every step, or higher than the highest. Zero is always possible.

    After a time limit, a critic is asked for the value of a state that it is never trained on. Its guess there becomes
    its own target, so nothing but these bounds keeps it from running away.
    """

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
