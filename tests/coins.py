"""Small games with known answers, made from a rule for what agents see and a rule for what they are paid."""

from typing import ClassVar

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

from experiments.mixed import Matrix as Matrix


class Coins(ParallelEnv):
    """Each agent sees a coin of its own, and earns 1 for naming it. So the best return is the episode's length."""

    metadata: ClassVar = {"name": "coins"}
    possible_agents = ("a", "b")
    sight, choices = spaces.Box(-np.inf, np.inf, (1,)), spaces.Discrete(2)
    length, truncates = 4, False

    def observation_space(self, agent):
        return self.sight

    def action_space(self, agent):
        return self.choices

    def flip(self):
        return int(self.rng.integers(2))

    def reading(self, coin):
        return np.array([coin], self.sight.dtype)

    def rewards_for(self, actions):
        return {agent: float(action == self.coins[agent]) for agent, action in actions.items()}

    def reset(self, seed=None, options=None):
        self.rng, self.time, self.agents = np.random.default_rng(seed), 0, list(self.possible_agents)
        return self._deal(), {agent: {} for agent in self.agents}

    def step(self, actions):
        self.time += 1
        rewards, over = self.rewards_for(actions), self.time >= self.length
        terminated = dict.fromkeys(self.agents, over and not self.truncates)
        truncated = dict.fromkeys(self.agents, over and self.truncates)
        self.agents = [] if over else self.agents
        return self._deal(), rewards, terminated, truncated, {}

    def _deal(self):
        self.coins = {agent: self.flip() for agent in self.possible_agents}
        return {agent: self.reading(coin) for agent, coin in self.coins.items()}


class Blind(Coins):
    """The agents all see the same, always."""

    def flip(self):
        return 0


def zero_sum(payoffs):
    return [payoffs, (-np.array(payoffs)).tolist()]


def plain_loop(env, act, episodes, reset=lambda: None):
    """[episode, agent] returns, as a user would gather them. `act` takes observations and rewards."""
    returns = np.zeros((episodes, len(env.possible_agents)))
    for episode in range(episodes):
        observations, rewards = env.reset(seed=episode)[0], {}
        reset()
        while env.agents:
            observations, rewards, *_ = env.step(act(observations, rewards))
            returns[episode] += [rewards[agent] for agent in env.possible_agents]
    return returns
