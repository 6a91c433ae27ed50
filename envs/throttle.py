"""A template for costs: put each in `infos`, as a number on every step.

marl train --env envs/throttle.py:Throttle --cost-limit fuel=1

Two boats each see a wind w from 0 to 1, and choose a throttle a. A boat earns w * a, and burns a^2 of fuel.
Within a limit L on ten steps' fuel, the best is a throttle in proportion to the wind, which earns sqrt(10 L / 3).
"""

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

STEPS = 10


class Throttle(ParallelEnv):
    metadata = {"name": "throttle"}  # noqa: RUF012
    possible_agents = ("boat_0", "boat_1")

    def observation_space(self, agent):
        return spaces.Box(0, 1, (1,), np.float32)

    def action_space(self, agent):
        return spaces.Box(-1, 1, (1,), np.float32)

    def reset(self, seed=None, options=None):
        self.rng = np.random.default_rng(seed)
        self.agents = list(self.possible_agents)
        self.steps = 0
        return self.new_winds(), {agent: {} for agent in self.agents}

    def step(self, actions):
        rewards = {agent: float(self.winds[agent][0] * throttle[0]) for agent, throttle in actions.items()}
        infos = {agent: {"fuel": float(throttle[0] ** 2)} for agent, throttle in actions.items()}
        self.steps += 1
        if is_over := self.steps == STEPS:
            self.agents = []
        return self.new_winds(), rewards, dict.fromkeys(actions, False), dict.fromkeys(actions, is_over), infos

    def new_winds(self):
        self.winds = {agent: self.rng.random(1, np.float32) for agent in self.possible_agents}
        return self.winds
