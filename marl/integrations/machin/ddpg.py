"""Machin's DDPG or, with twin critics, its TD3. They sample from our replay."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from marl.algorithms import DDPG, OffPolicy, Transitions
from marl.algorithms.actor_critic import LossNoise
from marl.algorithms.ddpg import policy_loss_noise, smoothed, target_noise
from marl.algorithms.updater import Metrics
from marl.config.settings import Config
from marl.integrations.machin.bridge import MachinAlgorithm, Model, algorithms, require_finite, team_mean
from marl.nn import Actor, Critic
from marl.policy.encoders import Features


class TeamActor(Model):
    def __init__(self, network: nn.Module, temperature: float) -> None:
        super().__init__(network)
        self.temperature = temperature

    def forward(self, features: Features, noise: LossNoise) -> Tensor:
        commit = self.network(features, {}, noise.exchange)[0].commit
        return (
            self.network.head.relaxed(commit, features.masks, self.temperature, noise.actions)
            * features.acts[..., None]
        )


class TargetActor(Model):
    def __init__(self, network: nn.Module, noisy: bool) -> None:
        super().__init__(network)
        self.noisy = noisy

    def forward(self, features: Features, noise: LossNoise) -> Tensor:
        commit = self.network(features, {}, noise.exchange)[0].commit
        return smoothed(self.network.head, commit, features.masks, noise, self.noisy) * features.acts[..., None]


class TeamCritic(Model):
    def __init__(self, network: nn.Module, bounded: Callable[[Tensor], Tensor] = lambda values: values) -> None:
        super().__init__(network)
        self.bounded = bounded

    def forward(self, features: Features, action: Tensor) -> Tensor:
        """[1, sample, 1]. Machin's DDPG trains its actor on the first row alone, so that row is the whole batch."""
        return team_mean(self.bounded(self.network(features, {}, action)), features.alive)[None]


class OneBatch:
    """Stands where Machin's replay buffer would."""

    batch: tuple

    def sample_batch(self, *_: Any, **__: Any) -> tuple[int, tuple]:
        return len(self.batch[2]), self.batch


class MachinDDPG(MachinAlgorithm, OffPolicy):
    Settings = DDPG.Settings
    settings: DDPG.Settings
    fixed = MachinAlgorithm.fixed | {"objective": "team", "n_step": 1, "hysteresis": 1.0}
    stochastic = False

    def __init__(self, actor: Actor, config: Config) -> None:
        super().__init__(actor, config)
        settings = self.settings
        self.critics = nn.ModuleList(
            Critic(actor, config, centralised=True, judges_actions=True) for _ in range(1 + settings.twin_critics)
        )
        self.target_critics = copy.deepcopy(self.critics)
        self.target_actor = copy.deepcopy(actor.network)
        pairs = zip(self.critics, self.target_critics, strict=True)
        self.framework = (algorithms().TD3 if settings.twin_critics else algorithms().DDPG)(
            TeamActor(actor.network, settings.gumbel_temperature),
            TargetActor(self.target_actor, settings.target_noise > 0),
            *(model for own, target in pairs for model in (TeamCritic(own), TeamCritic(target, self.bounded))),
            update_rate=settings.target_rate,
            replay_buffer=OneBatch(),
            **self.common_settings(),
        )
        self.counts |= {"critic_updates": 0, "policy_updates": 0, "target_updates": 0}

    def update(self, batch: Transitions) -> Metrics:
        settings = self.settings
        counts = self.counts
        self.framework.replay_buffer.batch = self._translated(batch)
        number = counts["critic_updates"] + 1
        policy_is_due = number % settings.policy_delay == 0
        target_is_due = number % (settings.target_delay or settings.policy_delay) == 0
        value, loss = self.framework.update(update_policy=policy_is_due, update_target=target_is_due)
        require_finite([value, loss])
        counts["critic_updates"] = number
        counts["policy_updates"] += policy_is_due
        counts["target_updates"] += target_is_due
        in_units = self.in_reward_units(torch.tensor(value)).mean()
        return {"critic_loss": loss, "value": in_units, **({"policy_loss": -value} if policy_is_due else {})}

    @torch.no_grad()
    def _translated(self, batch: Transitions) -> tuple:
        """(state, action, reward, next state, terminal, others)"""
        actor = self.actor
        samples = len(batch.actions)
        after = batch.next_inputs.as_if_staying(batch.truncated)
        state = {
            "features": actor.preprocessor(batch.inputs),
            "noise": policy_loss_noise(actor, samples, self.rng).to(actor.device),
        }
        noise = target_noise(actor, samples, self.rng, self.settings.target_noise).to(actor.device)
        next_state = {"features": actor.preprocessor(after), "noise": noise}
        terminal = ~after.alive.any(1, keepdim=True)
        rewards = team_mean(self.shaped_rewards(batch)[:, 0], batch.inputs.alive)
        return state, {"action": batch.actions}, rewards, next_state, terminal, {}
