"""HAPPO: the agents improve one after another, and each allows for what those before it have changed.

Kuba et al. (2022), Trust region policy optimisation in multi-agent reinforcement learning, arXiv:2109.11251
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from marl.algorithms.ppo import MAPPO
from marl.algorithms.ppo_batches import PPOBatch
from marl.algorithms.updater import Metrics
from marl.rollout.rollout import Trajectory


class HAPPO(MAPPO):
    """Agents that share their weights take one turn together."""

    name = "happo"
    defaults = MAPPO.defaults | {"share_parameters": False}
    capturable = needs_rewards = True

    def descend(self, batch: PPOBatch, trajectory: Trajectory, rates: dict[str, float]) -> Iterator[Metrics]:
        optimiser = self.policy_optimiser
        steps_before = most_steps = optimiser.steps
        learning = np.unique(self.actor.groups.group_of[self.actor.learning.cpu().numpy()])
        turn = replace(batch, advantages=self._team_mean(batch.advantages, batch.features.alive))

        for group in self.rng.permutation(learning).tolist():
            optimiser.steps = steps_before  # Adam's correction must count each group's own steps
            with optimiser.only(group):
                yield from super().descend(turn, trajectory, rates)
            most_steps = max(most_steps, optimiser.steps)
            if "policy" not in rates:
                break
            rates = {"policy": rates["policy"]}  # the critic learns on the first turn alone
            log_probs = self.present_log_probs(batch, trajectory)
            advantages = turn.advantages * self._team_ratio(log_probs - turn.log_probs, batch.features.acts)
            turn = replace(turn, advantages=advantages, log_probs=log_probs)
        optimiser.steps = most_steps

    def _team_ratio(self, log_ratios: Tensor, acts: Tensor) -> Tensor:
        """[row, agent]: how much likelier the last turn has made its team's joint action.

        Through its offers, an agent's weights also change what its neighbours do.
        """
        return torch.exp(self._team_mean.total(log_ratios, acts))
