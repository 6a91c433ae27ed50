"""Fits what an algorithm asks to collect to the run's budget."""

import dataclasses
import math

from marl.config.settings import Config
from marl.rollout.collector import CollectRequest
from marl.rollout.rollout import Rollout

PARTS = 10  # whole episodes may take one part of the budget, and a last batch may overrun it by as much
ALWAYS_ALLOWED_STEPS = 1000
ALWAYS_ALLOWED_OVERRUN = 100
ALWAYS_ALLOWED_SECONDS = 10


class Batching:
    """Once whole episodes have proved too long for the budget, every batch is a fragment."""

    def __init__(self, config: Config) -> None:
        self._steps = config.steps or math.inf
        self._patience = max(60 * (config.minutes or math.inf) / PARTS, ALWAYS_ALLOWED_SECONDS)
        self.fragment = 0  # steps, once there are fragments

    def within_budget(self, request: CollectRequest, taken: int) -> CollectRequest:
        left = self._steps - taken
        if self.fragment and request.whole_episodes:
            steps = left if left < 1.5 * self.fragment else self.fragment  # a scrap would make a poor batch
            return dataclasses.replace(request, steps=int(steps), whole_episodes=False)
        room = left + max(self._steps / PARTS, ALWAYS_ALLOWED_OVERRUN)
        steps = request.steps if request.steps <= room else int(left)
        most = min(max(2 * steps, self._steps / PARTS, ALWAYS_ALLOWED_STEPS), room)
        return dataclasses.replace(request, steps=steps, most_steps=most, patience=self._patience)

    def change_to_fragments(self, request: CollectRequest, rollout: Rollout) -> str:
        """Returns what to tell the user."""
        self.fragment = max(request.steps, rollout.steps // PARTS)
        return (
            "A whole episode in every copy takes too much of the budget. So batches are now cut after "
            f"{self.fragment:,} steps, and episodes go on across them. A larger budget or fewer --copies avoids that."
        )
