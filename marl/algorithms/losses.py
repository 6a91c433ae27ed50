"""Losses, as pure functions of [sample, agent] tensors. An absent agent adds nothing to any of them."""

import torch
from torch import Tensor

from marl.algorithms.returns import require_same_shape


def live_mean(values: Tensor, alive: Tensor) -> Tensor:
    """The mean where `alive`, or zero if nobody is."""
    require_same_shape(values, alive)
    return values.where(alive, 0).sum() / alive.sum().clamp(min=1)


def squared_error(predictions: Tensor, targets: Tensor, alive: Tensor, hysteresis: float = 1.0) -> Tensor:
    """mean of (prediction - target)^2, times `hysteresis` where the target is the lower."""
    require_same_shape(predictions, targets)
    squares = (predictions - targets).square()
    return live_mean(squares if hysteresis == 1 else squares.where(targets >= predictions, hysteresis * squares), alive)


def clipped_surrogate(ratios: Tensor, advantages: Tensor, alive: Tensor, clip: float | Tensor) -> Tensor:
    """-mean of min(ratio * A, clip(ratio, 1 - clip, 1 + clip) * A)"""
    require_same_shape(ratios, advantages)
    limit = torch.as_tensor(clip)
    return -live_mean(torch.minimum(ratios * advantages, ratios.clamp(1 - limit, 1 + limit) * advantages), alive)


def approximate_kl(log_ratios: Tensor, alive: Tensor) -> Tensor:
    """mean of (ratio - 1) - log ratio: unbiased, and never negative."""
    return live_mean(log_ratios.expm1() - log_ratios, alive)


def standardised(values: Tensor, alive: Tensor) -> Tensor:
    """Zero mean and unit deviation where `alive`, and zero elsewhere."""
    return (values - live_mean(values, alive)).where(alive, 0) / deviation(values, alive)


def deviation(values: Tensor, alive: Tensor) -> Tensor:
    """Where `alive`. It is never quite zero."""
    return live_mean((values - live_mean(values, alive)).square(), alive).sqrt() + 1e-8
