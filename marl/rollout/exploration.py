"""Ways to act on a team's commitments. An algorithm brings its own, or takes one of these."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from marl.capture import capture
from marl.errors import RunError
from marl.nn import Actor, ActorInput, Noise
from marl.policy.distributions import like
from marl.policy.memory import State
from marl.state import Stateful

NOT_FINITE = "The policy proposed a NaN or an infinity. Try a lower --policy-lr."


@dataclass(frozen=True)
class Choice:
    noise: Noise
    commits: Tensor  # [copy, agent, action], unsquashed
    samples: Tensor  # [copy, agent, action], encoded, before clipping
    state: State  # the actor's, afterwards


class Exploration(Stateful, ABC):
    """A subclass writes `act`, takes its random numbers from `rng`, and names what it remembers in `saved`."""

    deterministic = False  # if so, the rounds' rates are not random either
    progress = 0.0  # the share of the run's budget that was spent when this rollout began
    looks_for_nan = True  # which on a GPU means waiting for it
    saved: tuple[str, ...] = ("rng",)

    def __init__(self, actor: Actor, rng: np.random.Generator) -> None:
        self.actor, self.head, self.rng = actor, actor.head, rng
        self._exchange = actor.network.exchange
        self._noise_in_use: Noise | None = None
        self._forward = capture(self._commit, actor.device, actor.can_be_captured)

    @abstractmethod
    def act(self, commits: Tensor, masks: Tensor) -> Tensor:
        """Encoded actions [copy, agent, action]. They are clipped to [-1, 1] afterwards."""

    def reset(self, copies: Tensor) -> None:
        """A new episode starts where `copies`, a bool for each, is true."""

    @torch.no_grad()
    def choose(self, inputs: ActorInput, state: State, at_random: bool = False) -> Choice:
        if self._noise_in_use is None or self._exchange.is_random(self.deterministic):
            drawn = self._exchange.draw_noise(len(inputs.alive), self.rng, self.deterministic)
            self._noise_in_use = drawn.to(inputs.alive.device)
        noise = self._noise_in_use
        commits, state, logits = self._forward(inputs, state, noise)
        noise = noise if logits is None else noise.as_sent(logits)
        commits, state = commits.clone(), {name: part.clone() for name, part in state.items()}
        if self.looks_for_nan and not math.isfinite(commits.sum()):
            raise RunError(NOT_FINITE)
        if not at_random:
            return Choice(noise, commits, self.act(commits, inputs.masks), state)
        uniform = like(commits, self.rng.uniform(-1, 1, (*inputs.alive.shape, self.head.layout.continuous)))
        samples = self.head.noisy(torch.zeros_like(commits), inputs.masks, uniform, 1.0, self.rng)
        return Choice(noise, commits, samples, state)

    def _commit(self, inputs: ActorInput, state: State, noise: Noise) -> tuple[Tensor, State, Tensor | None]:
        output, state = self.actor(inputs, state, noise)
        return output.commit, state, output.send_logits if output.logits else None


class Greedy(Exploration):
    deterministic = True

    def act(self, commits: Tensor, masks: Tensor) -> Tensor:
        return self.head.greedy(commits, masks)


class Playing(Greedy):
    """A trained policy in use. Agents may sample their actions, but the exchange is never random of their doing."""

    def __init__(
        self,
        actor: Actor,
        rng: np.random.Generator,
        sampled: np.ndarray | bool,
        dice: np.random.Generator | None = None,
    ) -> None:
        """`sampled` is for all the agents, or for each. Their samples come from `dice`, or else from `rng`."""
        super().__init__(actor, rng)
        self._sampled = torch.tensor(sampled).view(-1, 1)  # [agent or 1, 1]
        self._anyone_samples = bool(np.any(sampled))
        self._dice = dice or rng

    def act(self, commits: Tensor, masks: Tensor) -> Tensor:
        greedy = super().act(commits, masks)
        if not self._anyone_samples:
            return greedy
        return self.head.sample(commits, masks, self._dice).where(self._sampled, greedy)


class Sampling(Exploration):
    def act(self, commits: Tensor, masks: Tensor) -> Tensor:
        return self.head.sample(commits, masks, self.rng)
