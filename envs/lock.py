"""A template for a teacher: a function of an agent's name and its observation, which returns its action.

marl train --env envs/lock.py:Lock --imitate envs/lock.py:teacher

Two agents open a lock by pressing the right one of four keys, together, eight times running. Each sees the key that the
*other* must press, so they have to talk. Only an open lock pays, which chance manages once in four billion episodes.
"""

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

KEYS = 4
PINS = 8
OTHER = {"left": "right", "right": "left"}


class Lock(ParallelEnv):
    metadata = {"name": "lock"}  # noqa: RUF012
    possible_agents = tuple(OTHER)

    def observation_space(self, agent):
        return spaces.Discrete(KEYS)

    def action_space(self, agent):
        return spaces.Discrete(KEYS)

    def reset(self, seed=None, options=None):
        self.rng = np.random.default_rng(seed)
        self.agents = list(self.possible_agents)
        self.pins = 0
        return self.new_pin(), {agent: {} for agent in self.agents}

    def step(self, actions):
        fits = all(actions[agent] == self.keys[agent] for agent in self.agents)
        self.pins += fits
        is_open = self.pins == PINS
        if is_over := is_open or not fits:
            self.agents = []
        outcome = float(is_open), is_over, False, {}
        return self.new_pin(), *(dict.fromkeys(actions, each) for each in outcome)

    def new_pin(self):
        self.keys = {agent: int(self.rng.integers(KEYS)) for agent in self.possible_agents}
        return {agent: self.keys[OTHER[agent]] for agent in self.possible_agents}


def teacher(agent, observation, observations):
    """With a parameter called `observations`, it sees what every agent does."""
    return observations[OTHER[agent]]
