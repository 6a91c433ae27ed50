"""What each algorithm asks its collectors for, and what it does with the answer."""

from collections.abc import Iterator
from typing import Protocol

from marl.config.settings import Config
from marl.envs.streams import Purpose, derive_seed
from marl.experience.collector import Order
from marl.experience.pool import count_lanes
from marl.experience.replay import Replay
from marl.experience.rollout import Rollout
from marl.learners.ddpg import DDPG
from marl.learners.ppo import PPO
from marl.negotiation.team import TeamPolicy
from marl.training.budget import Budget
from marl.training.environments import first_impressions


class Algorithm(Protocol):
    @property
    def learner(self) -> DDPG | PPO: ...

    def order(self, budget: Budget) -> Order:
        """What to collect next."""

    def learn(self, rollout: Rollout, budget: Budget) -> Iterator[dict[str, float]]:
        """Yield the metrics of each update. The run may stop between any two. `budget` counts `rollout`."""


class OffPolicy:
    def __init__(self, policy: TeamPolicy, config: Config) -> None:
        self._policy, self._config = policy, config
        self.learner = DDPG(policy, config, config.centralised, derive_seed(config.seed, Purpose.LEARNING))
        self.replay = Replay(policy.spec, config.replay_size, count_lanes(config), config.history, config.n_step)

    def order(self, budget: Budget) -> Order:
        every, random_steps = self._config.update_every, max(0, self._config.warmup - budget.steps)
        if isinstance(every, str):
            return Order(1, whole_episodes=True, random_steps=random_steps)
        return Order(budget.at_most(every), whole_episodes=False, random_steps=random_steps)

    def learn(self, rollout: Rollout, budget: Budget) -> Iterator[dict[str, float]]:
        config, learner, device = self._config, self.learner, self._policy.device
        self.replay.add(rollout)
        self._policy.senses.update(rollout.moves.views.to(device))
        earned = int((budget.steps - config.warmup) * config.update_ratio + 1e-9)
        owed, start = (
            earned - learner.counts["critic_updates"],
            budget.progress_at(budget.steps - rollout.steps),
        )
        for _ in range(owed):
            yield learner.update(self.replay.sample(config.batch_size, learner.rng).to(device), start)


class OnPolicy:
    def __init__(self, policy: TeamPolicy, config: Config) -> None:
        self._policy, self._config = policy, config
        if config.normalise_observations:  # or the first batch would be learned in units that then change
            policy.senses.update(first_impressions(policy.spec, config).to(policy.device))
        self.learner = PPO(policy, config, config.centralised, derive_seed(config.seed, Purpose.LEARNING))

    def order(self, budget: Budget) -> Order:
        return Order(self._config.rollout_steps, whole_episodes=not self._config.fragments)

    def learn(self, rollout: Rollout, budget: Budget) -> Iterator[dict[str, float]]:
        device, start = self._policy.device, budget.progress_at(budget.steps - rollout.steps)
        return self.learner.updates(rollout.moves.to(device), rollout.sequels.to(device), start)
