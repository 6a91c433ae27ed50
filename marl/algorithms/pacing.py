"""What PPO adapts as it goes: the size of its rollouts, its passes over them, and its step size."""

import math
from dataclasses import dataclass

from marl.state import Stateful

FIRST_GROWTH = 64  # rollouts of the first size, after which the size doubles
SLOWEST = 0.05  # the least share of the learning rate that the brake leaves
BRAKING = 0.7
RELEASING = 1.1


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
