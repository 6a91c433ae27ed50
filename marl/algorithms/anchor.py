"""Holds a policy near what it was taught, and then near its own recent past, so that only lasting gains move it.

Schmitt et al. (2018), Kickstarting deep reinforcement learning, arXiv:1803.03835
"""

import copy

import numpy as np
import torch
from torch import Tensor, nn

from marl.algorithms.losses import live_mean
from marl.nn import Actor, Noise
from marl.policy.encoders import Features
from marl.policy.memory import State

# By the share of the run that is spent. The critic learns first, since an untrained one would lead anywhere.
POLICY_SHARE = ([0.1, 0.25], [0.0, 1.0])  # of each of the policy's steps
LOG_WEIGHT = ([0.1, 0.7], [0.5, -0.3])  # of the anchor's loss, in tens
LAG = 0.12  # the share of the run by which the anchor trails the policy
STEPS = 20  # that it takes within that share, at most


class Anchor(nn.Module):
    weight: Tensor

    def __init__(self, actor: Actor) -> None:
        super().__init__()
        self.network = copy.deepcopy(actor.network)
        self.register_buffer("weight", torch.zeros((), device=actor.device), persistent=False)
        self._moved_at = 0.0

    @torch.no_grad()
    def follow(self, policy: nn.Module, progress: float) -> float:
        """Returns the share of its steps that the policy may take."""
        if (elapsed := progress - self._moved_at) >= LAG / STEPS:
            for own, ahead in zip(self.network.parameters(), policy.parameters(), strict=True):
                own.lerp_(ahead, min(elapsed / LAG, 1))
            self._moved_at = progress
        self.weight.fill_(10 ** np.interp(progress, *LOG_WEIGHT))
        return float(np.interp(progress, *POLICY_SHARE))

    def get_extra_state(self) -> float:
        return self._moved_at

    def set_extra_state(self, state: float) -> None:
        self._moved_at = state

    def loss(self, commit: Tensor, features: Features, state: State, noise: Noise, counted: Tensor) -> Tensor:
        head = self.network.head
        with torch.no_grad():
            taught = head.squash(self.network(features, state, noise)[0].commit, features.masks)
        return self.weight * live_mean(head.imitation_loss(commit, features.masks, taught), counted)
