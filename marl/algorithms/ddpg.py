"""DDPG and MADDPG, with TD3's delays, twin critics and target smoothing.

DDPG     Lillicrap et al. (2016), Continuous control with deep reinforcement learning, arXiv:1509.02971
MADDPG   Lowe et al. (2017), Multi-agent actor-critic for mixed cooperative-competitive environments, arXiv:1706.02275
TD3      Fujimoto et al. (2018), Addressing function approximation error in actor-critic methods, arXiv:1802.09477
"""

import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from marl.algorithms.actor_critic import ActorCritic, LossNoise
from marl.algorithms.optimiser import WeightVector
from marl.algorithms.sending import other_thresholds
from marl.config.options import FRACTION, NOT_NEGATIVE, one_of, option
from marl.config.settings import Config
from marl.errors import UsageError
from marl.nn import Actor
from marl.policy.actor import ActorNetwork
from marl.policy.distributions import like
from marl.policy.encoders import Features
from marl.policy.memory import State
from marl.rollout.exploration import Exploration

TARGET_NOISE_LIMIT = 2.5  # in deviations
OU_PULL = 0.15  # how fast Ornstein-Uhlenbeck noise forgets, per decision


class DDPG(ActorCritic):
    # fmt: off
    @dataclass(frozen=True)
    class Settings(ActorCritic.Settings):
        target_noise: float = option(0.0, NOT_NEGATIVE, "deviation of the noise that smooths target actions")
        noise: str = option("gaussian", one_of("gaussian", "ou"), "exploration: gaussian, or ou (Ornstein-Uhlenbeck)")
        noise_min: float = option(0.1, NOT_NEGATIVE, "exploration's deviation in the calmest copy")
        noise_max: float = option(0.4, NOT_NEGATIVE, "exploration's deviation in the wildest copy")
        epsilon: float = option(0.1, FRACTION, "chance that an exploring discrete choice is uniform")

        def __post_init__(self) -> None:
            if self.noise_min > self.noise_max:
                raise UsageError(f"--noise-min ({self.noise_min}) is above --noise-max ({self.noise_max}).")
    # fmt: on

    name, stochastic = "ddpg", False
    settings: Settings

    def __init__(self, actor: Actor, config: Config) -> None:
        super().__init__(actor, config)
        self.target_actor = self._next_actor = copy.deepcopy(actor.network)
        self._followers.append((WeightVector(self.target_actor), self.policy_optimiser.weights))

    @classmethod
    def exploration(cls, actor: Actor, settings: Any, rng: np.random.Generator, places: np.ndarray) -> Exploration:
        return ActionNoise(actor, rng, settings, places)

    def _target_noise(self, samples: int) -> LossNoise:
        return target_noise(self.actor, samples, self.rng, self.settings.target_noise)

    def _actor_noise(self, samples: int) -> LossNoise:
        return actor_noise(self.actor, samples, self.rng)

    def _next_actions(self, features: Features, state: State, noise: LossNoise) -> tuple[Tensor, None]:
        return smoothed_actions(self.target_actor, features, state, noise, self.settings.target_noise > 0), None

    def _soft_actions(self, commit: Tensor, masks: Tensor, noise: LossNoise) -> Tensor:
        return self.actor.head.relaxed(commit, masks, self.settings.gumbel_temperature, noise.actions)


class MADDPG(DDPG):
    name, centralised = "maddpg", True


class ActionNoise(Exploration):
    """Each copy has a deviation of its own. Both kinds of noise keep that deviation from the first step."""

    saved = ("_noise",)

    def __init__(self, actor: Actor, rng: np.random.Generator, settings: DDPG.Settings, places: np.ndarray) -> None:
        super().__init__(actor, rng)
        self._epsilon, self._kept = settings.epsilon, 1 - OU_PULL if settings.noise == "ou" else 0.0
        self._deviations = np.interp(places, [0, 1], [settings.noise_min, settings.noise_max])[:, None, None]
        self._noise = np.zeros((len(places), *self.head.layout.in_use.shape))  # [copy, agent, action]

    def act(self, commits: Tensor, masks: Tensor) -> Tensor:
        fresh = self.rng.standard_normal(self._noise.shape)
        self._noise = self._kept * self._noise + (1 - self._kept**2) ** 0.5 * fresh
        return self.head.noisy(commits, masks, like(commits, self._noise * self._deviations), self._epsilon, self.rng)

    def reset(self, copies: Tensor) -> None:
        # A GPU is not asked. Once drawn, the noise there runs on into the next episode, which is as good a draw.
        which = copies.numpy() if copies.is_cpu else ~self._noise.any((1, 2))
        self._noise[which] = self.rng.standard_normal((np.count_nonzero(which), *self._noise.shape[1:]))


def target_noise(actor: Actor, samples: int, rng: np.random.Generator, deviation: float) -> LossNoise:
    in_use = actor.spec.layout.in_use
    noise = np.zeros((samples, *in_use.shape), np.float32)
    if deviation:
        noise = rng.standard_normal(noise.shape, np.float32).clip(-TARGET_NOISE_LIMIT, TARGET_NOISE_LIMIT)
        noise *= deviation * in_use
    return LossNoise(actor.network.exchange.draw_noise(samples, rng, deterministic=True), noise)


def actor_noise(actor: Actor, samples: int, rng: np.random.Generator) -> LossNoise:
    gumbel = rng.gumbel(size=(samples, *actor.spec.layout.exists.shape)).astype(np.float32)
    noise = actor.network.exchange.draw_noise(samples, rng)
    return LossNoise(noise, gumbel, other_thresholds(noise, rng))


def smoothed_actions(network: ActorNetwork, features: Features, state: State, noise: LossNoise, noisy: bool) -> Tensor:
    actions = network.head.greedy(network(features, state, noise.exchange)[0].commit, features.masks)
    if noisy:
        actions[..., : network.head.layout.continuous].add_(noise.actions).clamp_(-1, 1)
    return actions
