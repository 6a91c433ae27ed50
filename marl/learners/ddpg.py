"""DDPG and MADDPG, with TD3's delays, twin critics and target smoothing."""

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from marl.config.settings import DDPGConfig
from marl.experience.replay import Transitions
from marl.learners.critics import make_critic, values_after
from marl.learners.losses import live_mean, squared_error
from marl.learners.optimiser import Optimiser, flatten, scheduled
from marl.learners.returns import n_step_targets, shape_rewards
from marl.learners.state import Stateful
from marl.negotiation.heads import like
from marl.negotiation.history import View
from marl.negotiation.team import TeamPolicy

TARGET_NOISE_LIMIT = 2.5  # in deviations


class DDPG(Stateful):
    saved = (
        "critics",
        "target_critics",
        "target_exchange",
        "policy_optimiser",
        "critic_optimiser",
        "rng",
        "counts",
    )

    def __init__(self, policy: TeamPolicy, config: DDPGConfig, centralised: bool, seed: int) -> None:
        self.policy, self.config, self.rng = policy, config, np.random.default_rng(seed)
        self.critics: Any = nn.ModuleList(
            make_critic(policy, config, centralised, judges_actions=True) for _ in range(1 + config.twin_critics)
        )
        self.target_critics, self.target_exchange = (
            copy.deepcopy(self.critics),
            copy.deepcopy(policy.exchange),
        )
        self.policy_optimiser = Optimiser("policy", policy.exchange, policy.roster, config.max_grad_norm)
        self.critic_optimiser = Optimiser("critic", self.critics, policy.roster, config.max_grad_norm)
        self._followers = [
            (flatten(self.target_exchange), self.policy_optimiser.flat),
            (flatten(self.target_critics), self.critic_optimiser.flat),
        ]
        self.counts = {"critic_updates": 0, "policy_updates": 0, "target_updates": 0}

    def update(self, batch: Transitions, progress: float) -> dict[str, float]:
        config, features = self.config, self.policy.senses(batch.views)
        pace = scheduled(1.0, config.lr_schedule, progress)

        loss, mean_q = self.critic_loss(batch, features)
        metrics = {"critic_loss": self.critic_optimiser.step(loss, config.critic_lr * pace), "value": mean_q}
        self.counts["critic_updates"] += 1

        if self.counts["critic_updates"] % config.policy_delay == 0:
            loss = self.policy_loss(batch, features)
            metrics["policy_loss"] = self.policy_optimiser.step(loss, config.policy_lr * pace)
            self.counts["policy_updates"] += 1

        if self.counts["critic_updates"] % (config.target_delay or config.policy_delay) == 0:
            for target, learned in self._followers:
                target.lerp_(learned, config.target_rate)
            self.counts["target_updates"] += 1
        return metrics

    def critic_loss(self, batch: Transitions, features: Tensor) -> tuple[Tensor, float]:
        config, alive = self.config, batch.views.alive
        with torch.no_grad():
            rewards = shape_rewards(batch.rewards, config.reward_floor, config.reward_scale)
            next_values = values_after(self._target_values, batch.sequels, batch.truncated)
            targets = n_step_targets(rewards, batch.counted, next_values, batch.bootstraps, config.discount)
        values = [critic(features, batch.views, batch.actions) for critic in self.critics]
        loss = torch.stack([squared_error(q, targets, alive) for q in values]).sum()
        return loss, live_mean(values[0].detach(), alive).item()

    def policy_loss(self, batch: Transitions, features: Tensor) -> Tensor:
        config, exchange, views = self.config, self.policy.exchange, batch.views
        commit = exchange(features, views, exchange.draw(len(features), self.rng).to(features.device)).commit
        actions = exchange.head.relaxed(commit, views.masks, config.gumbel_temperature, self.rng)
        values = self.critics[0].of_new_actions(
            features, views, actions * views.alive[..., None], batch.actions, team=config.objective == "team"
        )
        return live_mean(config.action_penalty * commit.square().mean(-1) - values, views.alive)

    def _target_values(self, view: View) -> Tensor:
        exchange, features = self.target_exchange, self.policy.senses(view)
        draws = exchange.draw(len(features), self.rng, deterministic=True).to(features.device)
        actions = exchange.head.greedy(exchange(features, view, draws).commit, view.masks)
        if self.config.target_noise:
            continuous = actions[..., : exchange.head.layout.continuous]
            noise = self.rng.standard_normal(continuous.shape, np.float32).clip(-TARGET_NOISE_LIMIT, TARGET_NOISE_LIMIT)
            continuous.add_(like(actions, noise * self.config.target_noise) * exchange.head.in_use).clamp_(-1, 1)
        actions *= view.alive[..., None]
        return torch.stack([critic(features, view, actions) for critic in self.target_critics]).amin(0)
