"""Machin's PPO, with its own returns, advantages and buffer.

It stores and copies each transition by itself, so a state here is only a row's number in the current batch.
"""

import contextlib
import itertools
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from marl.algorithms import PPO, OnPolicy, Trajectory
from marl.algorithms.optimiser import scheduled
from marl.batches import Batch
from marl.config.settings import Config
from marl.integrations.machin.bridge import MachinAlgorithm, Model, algorithms, require_finite, team_mean
from marl.nn import Actor, ActorInput, Critic, Noise
from marl.policy.encoders import Features


@dataclass
class States(Batch):
    features: Features
    noise: Noise  # Machin recomputes the old probabilities, so this must travel with the state


class LookingUp(Model):
    def __init__(self, network: nn.Module, states_at: Callable[[Tensor], States]) -> None:
        super().__init__(network)
        self.states_at = states_at  # a function, which the copies that Machin makes of its actor share


class TeamActor(LookingUp):
    def forward(self, row: Tensor, action: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The action, the log-probability of all of the team's, and an agent's mean entropy."""
        states = self.states_at(row)
        head = self.network.head
        commit = self.network(states.features, {}, states.noise)[0].commit
        alive = states.features.alive
        log_probs = head.log_prob(commit, states.features.masks, action)
        entropies = head.entropy(commit, states.features.masks)
        return action, log_probs.where(alive, 0).sum(1, keepdim=True), team_mean(entropies, alive)


class TeamCritic(LookingUp):
    def forward(self, row: Tensor) -> Tensor:
        features = self.states_at(row).features
        return team_mean(self.network(features, {}), features.alive)


class MachinPPO(MachinAlgorithm, OnPolicy):
    Settings = PPO.Settings
    settings: PPO.Settings
    fixed = MachinAlgorithm.fixed | {"target_kl": None, "normalise_values": False, "optimism": 0.0}
    fixed |= dict.fromkeys(("most_kl", "most_rollout_steps", "most_discount", "most_entropy")) | {
        "collect_ahead": False
    }
    _states: States

    def __init__(self, actor: Actor, config: Config) -> None:
        super().__init__(actor, config)
        settings = self.settings
        self.critic = Critic(actor, config, centralised=True, judges_actions=False)
        self.framework = algorithms().PPO(
            TeamActor(actor.network, lambda rows: self._states[rows]),
            TeamCritic(self.critic, lambda rows: self._states[rows]),
            actor_update_times=settings.epochs * settings.minibatches,
            critic_update_times=settings.epochs * settings.minibatches,
            gae_lambda=settings.gae_lambda,
            value_weight=1.0,
            replay_size=2**62,
            replay_device=actor.device,
            **self.common_settings(),
        )
        self.counts |= {"critic_updates": 0, "policy_updates": 0}

    def follow(self, progress: float) -> None:
        super().follow(progress)
        settings = self.settings
        framework = self.framework
        framework.surr_clip = scheduled(settings.clip, settings.clip_schedule, progress)
        framework.entropy_weight = -scheduled(settings.entropy, settings.entropy_schedule, progress)  # added to a loss

    def learn(self, trajectory: Trajectory, next_inputs: ActorInput) -> Iterator[dict[str, float]]:
        """Machin makes all of a batch's updates in one call, so this yields once."""
        framework = self.framework
        rows = len(trajectory.copies)
        framework.batch_size = max(2, rows // self.settings.minibatches)
        framework.normalize_advantage = rows > 1  # one has no deviation
        mean_value = self.store(trajectory, next_inputs)
        with _seeded(int(self.rng.integers(2**63))):
            gain, loss = framework.update()
        require_finite([gain, loss])
        for name in ("critic_updates", "policy_updates"):
            self.counts[name] += framework.actor_update_times
        yield {"policy_loss": -gain, "critic_loss": loss, "value": mean_value}

    @torch.no_grad()
    def store(self, trajectory: Trajectory, next_inputs: ActorInput) -> float:
        """Give Machin each episode. Returns the critic's mean value."""
        features_of = self.actor.preprocessor
        copies = trajectory.copies
        cut = trajectory.needs_bootstrap
        self._states = States(features_of(trajectory.inputs), trajectory.noise)
        rewards = team_mean(self.shaped_rewards(trajectory), trajectory.inputs.alive)[:, 0]

        # Machin never bootstraps, so what follows a time limit or a fragment is folded into its last reward.
        last = trajectory.ended | torch.cat([copies[1:] != copies[:-1], trajectory.ended.new_ones(1)])
        after = next_inputs.as_if_staying(trajectory.truncated[cut])[last[cut]]
        later = self.bounded(self.critic(features_of(after), {}))
        rewards[last] += self.config.discount * team_mean(later, after.alive)[:, 0]

        numbers = torch.arange(len(rewards), device=rewards.device)
        paid = rewards.tolist()
        for start, end in itertools.pairwise([0, *(numbers[last] + 1).tolist()]):
            episode: list[dict[str, Any]] = [
                {
                    "state": {"row": numbers[row, None].clone()},  # Machin would copy all the memory behind a view
                    "action": {"action": trajectory.samples[row, None].clone()},
                    "next_state": {"row": numbers[min(row + 1, end - 1), None].clone()},
                    "reward": paid[row],
                    "terminal": row == end - 1,
                }
                for row in range(start, end)
            ]
            self.framework.store_episode(episode)
        return self.in_reward_units(self.framework.critic(numbers)).mean().item()


@contextlib.contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Machin samples with Python's global generator, which is the user's too."""
    before = random.getstate()
    random.seed(seed)
    try:
        yield
    finally:
        random.setstate(before)
