"""The price that learning puts on each cost under --cost-limit, which is its Lagrange multiplier.

Stooke et al. (2020), Responsive safety in reinforcement learning by PID Lagrangian methods, arXiv:2007.03964
"""

import numpy as np
import torch
from torch import Tensor

from marl.state import Stateful

# A price moves by factors, so the units of its cost do not matter. An error is a share of the limit.
DRIFT = 14.0  # nats over a whole run, at an error of 1
LONGEST_DRIFT = 0.04  # the share of a run that one measurement can count for
REACTION = 0.25  # nats at an error of 1. It damps the drift, but more would swing a policy that answers late
SMOOTHING = 0.03  # the share of a run over which that error is averaged
MOST_ERROR = 2.0
# A policy answers a price late. So the drift slows whenever the error changes sign, and recovers while it does not.
SLOWING = 0.5
SLOWEST = 0.15
RECOVERY = 5.0  # nats over a whole run, at an error of 1
LOWEST, HIGHEST = -4.0, 7.0  # nats, from the price at which a cost weighs as much as the rewards


class Prices(Stateful):
    saved = ("values", "_units", "_levels", "_errors", "_gains")

    def __init__(self, count: int, device: torch.device) -> None:
        self.values = torch.zeros(count, device=device)  # they change in place, since captured updates read them
        self._units, self._levels, self._errors = np.zeros((3, count))
        self._gains = np.ones(count)

    def measure(self, rewards: Tensor, costs: Tensor) -> None:
        """Of [row, agent] and [row, agent, cost]. Each price starts from the first batch in which its cost comes."""
        if self._units.all():
            return
        sizes = costs.abs().mean((0, 1)).cpu().numpy()
        is_first = (self._units == 0) & (sizes > 0)
        self._units[is_first] = (float(rewards.abs().mean()) or 1.0) / sizes[is_first]
        self._publish()

    def follow(self, errors: np.ndarray, elapsed: float) -> None:
        """`errors` [cost] are above zero for costs that are too high. They held for the `elapsed` share of the run."""
        errors = errors.clip(-MOST_ERROR, MOST_ERROR)
        smoothed = self._errors + (errors - self._errors) * min(elapsed / SMOOTHING, 1)
        change = np.where(smoothed * self._errors < 0, SLOWING, np.exp(RECOVERY * elapsed * abs(smoothed)))
        self._gains = (self._gains * change).clip(SLOWEST, 1)
        self._errors = smoothed

        drift = DRIFT * self._gains * min(elapsed, LONGEST_DRIFT) * errors * (self._units > 0)
        self._levels = (self._levels + drift).clip(LOWEST, HIGHEST)
        self._publish()

    def _publish(self) -> None:
        self.values.copy_(torch.from_numpy(self._units * np.exp(self._levels + REACTION * self._errors)))
