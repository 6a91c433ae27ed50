"""What PPO adapts as it goes: its rollouts and passes, its step size, its horizon and its entropy bonus."""

import math
from dataclasses import dataclass

from marl.state import Stateful

FIRST_GROWTH = 16  # rollouts of the first size, after which the size doubles
SLOWEST = 0.05  # the least share of the learning rate that the brake leaves
BRAKING = 0.7
RELEASING = 1.1
FORESIGHT = 0.5  # the share of an episode that the horizon should span
FORESIGHT_RATE = 0.2
NARROWING = 1.3  # nats that each continuous value may lose over a run, which leaves about a quarter of its spread
LEAST_WEIGHT = 1e-3
WEIGHT_FACTOR = 1.3


@dataclass(frozen=True)
class Pace:
    rollout_steps: int
    epochs: int
    minibatches: int

    def grown(self, steps_taken: int, most_rollout_steps: int | None) -> "Pace":
        """Rollouts double whenever the run has become four times as long, since its gradients get noisier.

        So a slow environment, which never gets far, has small rollouts with many passes, and a fast one the reverse.
        """
        doublings = 0
        while steps_taken >= FIRST_GROWTH * self.rollout_steps * 4**doublings:
            if self.rollout_steps * 2 ** (doublings + 1) > (most_rollout_steps or 0):
                break
            doublings += 1
        factor = math.sqrt(2**doublings)
        return Pace(
            self.rollout_steps * 2**doublings, max(round(self.epochs / factor), 1), round(self.minibatches * factor)
        )


class Brake(Stateful):
    """Lowers the policy's learning rate while rollouts move it further than `most_kl`, and then lets it recover."""

    saved = ("share",)

    def __init__(self, most_kl: float) -> None:
        self._most_kl = most_kl
        self.share = 1.0

    def follow(self, kl: float) -> None:
        share = self.share * (BRAKING if kl > self._most_kl else RELEASING)
        self.share = min(max(share, SLOWEST), 1.0)


class Horizon(Stateful):
    """Raises the discount once episodes terminate beyond its horizon, as when a balanced cart slowly drifts off."""

    saved = ("discount", "_wanted")

    def __init__(self, discount: float, most_discount: float | None) -> None:
        self.discount = discount
        self._most = discount if most_discount is None else most_discount
        self._wanted = 0.0  # decisions

    def follow(self, length: float, share_terminated: float) -> None:
        """`length` is the mean of a rollout's episodes, in decisions. A time limit is nothing to foresee."""
        self._wanted += FORESIGHT_RATE * (FORESIGHT * length * share_terminated - self._wanted)
        self.discount = max(self.discount, min(1 - 1 / max(self._wanted, 1), self._most))


class EntropyFloor(Stateful):
    """Raises the weight of the entropy bonus while continuous actions narrow sooner than the budget calls for."""

    saved = ("weight", "_first")

    def __init__(self, most_weight: float, dimensions: float) -> None:
        self.weight = 0.0
        self._most_weight = most_weight
        self._fall = NARROWING * dimensions
        self._first: float | None = None  # the entropy at the start

    def follow(self, entropy: float, progress: float) -> None:
        if self._first is None:
            self._first = entropy
        floor = self._first - self._fall * progress
        weight = max(self.weight, LEAST_WEIGHT) * (WEIGHT_FACTOR if entropy < floor else 1 / WEIGHT_FACTOR)
        self.weight = min(weight, self._most_weight)
