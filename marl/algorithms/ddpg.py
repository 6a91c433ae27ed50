"""DDPG and MADDPG, with TD3's delays, twin critics and target smoothing.

DDPG     Lillicrap et al. (2016), Continuous control with deep reinforcement learning, arXiv:1509.02971
MADDPG   Lowe et al. (2017), Multi-agent actor-critic for mixed cooperative-competitive environments, arXiv:1706.02275
TD3      Fujimoto et al. (2018), Addressing function approximation error in actor-critic methods, arXiv:1802.09477
"""

import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from marl.algorithms.actor_critic import ActorBatch, ActorCritic, LossNoise
from marl.algorithms.losses import live_mean
from marl.algorithms.off_policy import ReplayMinibatch
from marl.algorithms.optimiser import WeightVector
from marl.algorithms.updater import Metrics
from marl.config.options import FRACTION, NOT_NEGATIVE, one_of, option
from marl.config.settings import Config
from marl.errors import UsageError
from marl.nn import Actor
from marl.policy.distributions import ActionHead, Draws
from marl.policy.encoders import Features
from marl.rollout.exploration import Exploration, PureExploration
from marl.rollout.rollout import Transitions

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

    name = "ddpg"
    stochastic = False
    capturable = True
    settings: Settings

    def __init__(self, actor: Actor, config: Config) -> None:
        super().__init__(actor, config)
        self.target_actor = copy.deepcopy(actor.network)
        self._target_actor_weights = WeightVector(self.target_actor)

    def update(self, batch: Transitions) -> Metrics:
        """One step of the critics. Every few, one of the policy and of the target networks too."""
        config = self.config
        settings = self.settings
        batch_size = len(batch.actions)

        # The critics descend (Q - `target_q`)^2.
        noise = target_noise(self.actor, batch_size, self.rng, settings.target_noise)
        noise.truncated_early = self._may_be_truncated_early(batch)
        metrics = self.critic_updater.step(ReplayMinibatch(batch, noise), critic=self.learning_rate(config.critic_lr))
        self.counts["critic_updates"] += 1

        if self._is_due(settings.policy_delay):  # The policy descends `policy_loss`.
            minibatch = ReplayMinibatch(batch, policy_loss_noise(self.actor, batch_size, self.rng))
            metrics |= self.policy_updater.step(minibatch, policy=self.learning_rate(config.policy_lr))
            self.counts["policy_updates"] += 1

        if self._is_due(settings.target_delay or settings.policy_delay):
            self._target_critic_weights.soft_update(self.critic_optimiser.weights, settings.target_rate)
            self._target_actor_weights.soft_update(self.policy_optimiser.weights, settings.target_rate)
            self.counts["target_updates"] += 1
        return metrics

    @torch.no_grad()
    def target_q(self, batch: Transitions, features: Features, noise: LossNoise, truncated_early: bool) -> Tensor:
        """y = r + discount * min Q'(s', policy'(s') + clipped noise), where a prime marks a target network."""

        def act(commit: Tensor, after: Features) -> tuple[Tensor, None]:
            return smoothed(self.actor.head, commit, after.masks, noise, self.settings.target_noise > 0), None

        next_q = self.next_q(batch, features, self.target_actor, act, noise.exchange, truncated_early)
        return self.discounted(batch, next_q)

    def policy_loss(self, batch: ActorBatch, noise: LossNoise) -> Tensor:
        """-mean of Q(s, policy(s)) by the first critic, with a penalty that keeps the tanh from saturating."""
        decision = self.soft_decision(batch, noise)
        q = self.q_of(decision, batch, self.critics[:1])
        penalty = self.config.action_penalty * decision.output.commit.square().mean(-1)
        loss = live_mean(penalty - q, batch.alive & self.actor.learning)
        return self.with_further_losses(loss, decision, q, batch, noise, self.critics[:1])

    def soft_actions(self, commit: Tensor, masks: Tensor, noise: LossNoise) -> Tensor:
        return self.actor.head.relaxed(commit, masks, self.settings.gumbel_temperature, noise.actions)

    @classmethod
    def exploration(cls, actor: Actor, settings: Any, rng: np.random.Generator, places: np.ndarray) -> Exploration:
        return ActionNoise(actor, rng, settings, places)


class MADDPG(DDPG):
    name = "maddpg"
    centralised = True


class ActionNoise(PureExploration):
    """Each copy has a deviation of its own. Both kinds of noise keep that deviation from the first step."""

    saved = ("_noise",)

    def __init__(self, actor: Actor, rng: np.random.Generator, settings: DDPG.Settings, places: np.ndarray) -> None:
        super().__init__(actor, rng)
        self._epsilon = settings.epsilon
        self._kept = 1 - OU_PULL if settings.noise == "ou" else 0.0
        self._deviations = np.interp(places, [0, 1], [settings.noise_min, settings.noise_max])[:, None, None]
        self._noise = np.zeros((len(places), *self.head.layout.in_use.shape))  # [copy, agent, action]

    def draw(self, copies: int) -> Draws:
        fresh = self.rng.standard_normal(self._noise.shape)
        self._noise = self._kept * self._noise + (1 - self._kept**2) ** 0.5 * fresh
        values = (self._noise * self._deviations).astype(np.float32)
        return self.head.draw_around(copies, values, self.rng, self._epsilon)

    def act_on(self, commits: Tensor, masks: Tensor, draws: Draws) -> Tensor:
        return self.head.noisy(commits, masks, draws)

    def reset(self, copies: Tensor) -> None:
        # A GPU is not asked. Once drawn, the noise there runs on into the next episode, which is as good a draw.
        which = copies.numpy() if copies.is_cpu else ~self._noise.any((1, 2))
        if count := np.count_nonzero(which):
            self._noise[which] = self.rng.standard_normal((count, *self._noise.shape[1:]))


def target_noise(actor: Actor, samples: int, rng: np.random.Generator, deviation: float) -> LossNoise:
    in_use = actor.spec.layout.in_use
    noise = np.zeros((samples, *in_use.shape), np.float32)
    if deviation:
        noise = rng.standard_normal(noise.shape, np.float32).clip(-TARGET_NOISE_LIMIT, TARGET_NOISE_LIMIT)
        noise *= deviation * in_use
    return LossNoise(actor.network.draw_noise(samples, rng, deterministic=True), noise)


def policy_loss_noise(actor: Actor, samples: int, rng: np.random.Generator) -> LossNoise:
    gumbel = rng.gumbel(size=(samples, *actor.spec.layout.exists.shape)).astype(np.float32)
    return LossNoise(actor.network.draw_noise(samples, rng), gumbel, actor.network.draw_choices(samples, rng))


def smoothed(head: ActionHead, commit: Tensor, masks: Tensor, noise: LossNoise, is_noisy: bool) -> Tensor:
    """The greedy actions, with TD3's noise on their continuous part."""
    actions = head.greedy(commit, masks)
    if is_noisy:
        actions[..., : head.layout.continuous].add_(noise.actions).clamp_(-1, 1)
    return actions
