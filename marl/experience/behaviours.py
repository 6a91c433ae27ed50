"""Ways to act on a team's commitments: greedily, by sampling, or with exploration noise."""

import numpy as np
import torch
from torch import Tensor

from marl.config.settings import DDPGConfig
from marl.experience.rollout import Choice
from marl.negotiation.heads import like
from marl.negotiation.history import View
from marl.negotiation.team import TeamPolicy

OU_PULL = 0.15  # how fast Ornstein-Uhlenbeck noise forgets, per decision


class Greedy:
    deterministic = True

    def __init__(self, policy: TeamPolicy, seed: int) -> None:
        self.policy, self.head = policy, policy.exchange.head
        self.rng = np.random.default_rng(seed)

    @torch.inference_mode()
    def choose(self, view: View, copies: np.ndarray, at_random: bool = False) -> Choice:
        draws = self.policy.exchange.draw(len(copies), self.rng, self.deterministic)
        view = view.to("cpu")
        if at_random:
            commit = torch.zeros(*view.alive.shape, self.head.layout.width)
            uniform = like(commit, self.rng.uniform(-1, 1, (*view.alive.shape, self.head.layout.continuous)))
            samples = self.head.noisy(commit, view.masks, uniform, 1.0, self.rng)
        else:
            commit = self.policy(view, draws.to("cpu")).commit
            samples = self._pick(commit, view, copies)
        return Choice(samples.numpy(), commit.numpy(), draws)

    def _pick(self, commit: Tensor, view: View, copies: np.ndarray) -> Tensor:
        return self.head.greedy(commit, view.masks)

    def restart(self, copies: np.ndarray) -> None:
        """Forget whatever should not outlast an episode."""


class Sampling(Greedy):
    deterministic = False

    def _pick(self, commit: Tensor, view: View, copies: np.ndarray) -> Tensor:
        return self.head.sample(commit, view.masks, self.rng)


class Exploring(Greedy):
    """`levels` is each copy's deviation. Both kinds of noise keep that deviation from the first step."""

    deterministic = False

    def __init__(self, policy: TeamPolicy, seed: int, config: DDPGConfig, levels: np.ndarray) -> None:
        super().__init__(policy, seed)
        self._epsilon, self._levels = config.epsilon, levels[:, None, None]
        self._memory = 1 - OU_PULL if config.noise == "ou" else 0.0
        self._noise = np.zeros((len(levels), *self.head.layout.in_use.shape))  # [copy, agent, action]

    def _pick(self, commit: Tensor, view: View, copies: np.ndarray) -> Tensor:
        noise = self._memory * self._noise[copies] + (1 - self._memory**2) ** 0.5 * self._fresh(copies)
        self._noise[copies] = noise
        return self.head.noisy(commit, view.masks, like(commit, noise * self._levels[copies]), self._epsilon, self.rng)

    def restart(self, copies: np.ndarray) -> None:
        self._noise[copies] = self._fresh(copies)

    def _fresh(self, copies: np.ndarray) -> np.ndarray:
        return self.rng.standard_normal((len(copies), *self._noise.shape[1:]))
