"""PPO and MAPPO, with a ratio and an advantage for each agent."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from marl.arrays import Arrays
from marl.config.settings import PPOConfig
from marl.envs.spec import Sight
from marl.experience.rollout import Moves
from marl.learners.critics import make_critic, values_after
from marl.learners.losses import approximate_kl, clipped_surrogate, live_mean, squared_error, standardised
from marl.learners.optimiser import Optimiser, scheduled
from marl.learners.returns import generalised_advantages, shape_rewards
from marl.learners.state import Stateful
from marl.negotiation.exchange import Draws
from marl.negotiation.history import View
from marl.negotiation.normaliser import Normaliser
from marl.negotiation.team import TeamPolicy


@dataclass
class Lessons(Arrays):
    """A rollout, reduced to what the updates read."""

    features: Tensor  # [row, agent, feature]
    sight: Sight
    draws: Draws
    samples: Tensor  # [row, agent, action]
    log_probs: Tensor  # [row, agent], under the policy that acted
    advantages: Tensor  # [row, agent], standardised within each team
    returns: Tensor  # [row, agent], in the critic's units


class PPO(Stateful):
    saved = ("critic", "value_scale", "policy_optimiser", "critic_optimiser", "rng", "counts")

    def __init__(self, policy: TeamPolicy, config: PPOConfig, centralised: bool, seed: int) -> None:
        self.policy, self.config, self.rng = policy, config, np.random.default_rng(seed)
        self.critic = make_critic(policy, config, centralised, judges_actions=False)
        self.value_scale = Normaliser(policy.roster, 1).to(policy.device)
        self.policy_optimiser = Optimiser("policy", policy.exchange, policy.roster, config.max_grad_norm)
        self.critic_optimiser = Optimiser("critic", self.critic, policy.roster, config.max_grad_norm)
        self.counts = {"critic_updates": 0, "policy_updates": 0}

    def updates(self, moves: Moves, sequels: View, progress: float) -> Iterator[dict[str, float]]:
        """Learn from one batch, yielding the metrics of each update."""
        config, lessons = self.config, self.prepare(moves, sequels)
        pace = scheduled(1.0, config.lr_schedule, progress)
        for index, batch in enumerate(self._minibatches(lessons)):
            loss, metrics = self.policy_loss(batch, progress)
            if index:
                del metrics["ratio_error"]  # it checks the rerun only while the weights are those that acted
            if config.target_kl is not None and metrics["kl"] > config.target_kl:
                break
            metrics["policy_loss"] = self.policy_optimiser.step(loss, config.policy_lr * pace)
            values, alive = self.critic(batch.features, batch.sight), batch.sight.alive
            metrics["value"] = live_mean(self._unscaled(values.detach()), alive).item()
            loss = squared_error(values, batch.returns, alive)
            metrics["critic_loss"] = self.critic_optimiser.step(loss, config.critic_lr * pace)
            self.counts = {name: count + 1 for name, count in self.counts.items()}
            yield metrics
        # Only now: the statistics must hold still from collecting until the last update.
        self.policy.senses.update(moves.views)

    @torch.no_grad()
    def prepare(self, moves: Moves, sequels: View) -> Lessons:
        config, views, choices = self.config, moves.views, moves.choices
        features = self.policy.senses(views)
        values = self._values(views, features)
        next_values = values.roll(-1, 0)
        if len(sequels.alive):
            next_values[moves.cut] = values_after(self._values, sequels, moves.truncated[moves.cut])
        same_lane = torch.cat([moves.lanes[1:] == moves.lanes[:-1], moves.ended.new_zeros(1)])
        advantages = generalised_advantages(
            shape_rewards(moves.rewards, config.reward_floor, config.reward_scale),
            values,
            next_values.where(~moves.terminated, 0),
            views.alive & ~moves.terminated & ~moves.truncated & same_lane[:, None],
            config.discount,
            config.gae_lambda,
        )
        returns = (advantages + values)[..., None]
        if config.normalise_values:
            self.value_scale.update(returns, views.alive)
        for team in self.policy.roster.teams.values():
            advantages[:, team] = standardised(advantages[:, team], views.alive[:, team])
        log_probs, _ = self.policy.exchange.head.log_prob_and_entropy(choices.commits, views.masks, choices.samples)
        # The features replace these two, which would otherwise be gathered for every minibatch.
        sight = replace(views, observations=views.observations[..., :0], history=views.history[..., :0])
        returns = self.value_scale(returns).squeeze(-1)
        return Lessons(features, sight, choices.draws, choices.samples, log_probs, advantages, returns)

    def policy_loss(self, batch: Lessons, progress: float) -> tuple[Tensor, dict[str, float]]:
        config, exchange, alive = self.config, self.policy.exchange, batch.sight.alive
        commit = exchange(batch.features, batch.sight, batch.draws).commit
        log_probs, entropies = exchange.head.log_prob_and_entropy(commit, batch.sight.masks, batch.samples)
        log_ratios = (log_probs - batch.log_probs).where(alive, 0)
        clip, entropy = scheduled(config.clip, config.clip_schedule, progress), live_mean(entropies, alive)
        loss = clipped_surrogate(log_ratios.exp(), batch.advantages, alive, clip)
        loss = loss - scheduled(config.entropy, config.entropy_schedule, progress) * entropy
        with torch.no_grad():
            moved = log_ratios.expm1().abs()
            metrics = {
                "entropy": entropy.item(),
                "kl": approximate_kl(log_ratios, alive).item(),
                "clip_fraction": live_mean((moved > clip).float(), alive).item(),
                "ratio_error": moved.max().item(),
            }
        return loss, metrics

    def _values(self, view: View, features: Tensor | None = None) -> Tensor:
        features = self.policy.senses(view) if features is None else features
        return self._unscaled(self.critic(features, view))

    def _unscaled(self, values: Tensor) -> Tensor:
        return self.value_scale.undo(values[..., None]).squeeze(-1)

    def _minibatches(self, lessons: Lessons) -> Iterator[Lessons]:
        rows = len(lessons.features)
        for _ in range(self.config.epochs):
            order = torch.as_tensor(self.rng.permutation(rows), device=lessons.features.device)
            for part in order.tensor_split(min(self.config.minibatches, rows)):
                yield lessons.map(lambda tensor: tensor.index_select(0, part))  # noqa: B023
