"""A template with continuous actions: robots that cannot see each other must meet.

    marl train --env envs/meet.py:make_env --algo mappo

Each robot sees only where it is. Silent, they can agree on nothing better than the middle of the field.
Negotiating, they can walk straight towards each other.
"""

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv


class Meet(ParallelEnv):
    def __init__(self, robots=3, render_mode=None):
        # "render_fps" sets the speed of GIFs. "topology" is used unless --topology is given.
        self.metadata = {"name": "meet", "render_fps": 10, "topology": "full"}
        self.possible_agents = [f"robot_{i}" for i in range(robots)]
        self.render_mode = render_mode

    def observation_space(self, agent):
        return spaces.Box(-1, 1, (2,), np.float32)

    def action_space(self, agent):
        return spaces.Box(-0.1, 0.1, (2,), np.float32)  # any bounds will do, if they are finite

    def reset(self, seed=None, options=None):
        # Take all randomness from the seed, and runs will repeat exactly.
        self.places = np.random.default_rng(seed).uniform(-1, 1, (len(self.possible_agents), 2))
        self.agents = list(self.possible_agents)
        self.steps = 0
        return self._observations(), self._infos()

    def step(self, actions):
        self.places = np.clip(self.places + [actions[agent] for agent in self.agents], -1, 1)
        self.steps += 1
        distances = np.linalg.norm(self.places - self.places.mean(0), axis=1)
        rewards = {agent: -float(distance) for agent, distance in zip(self.agents, distances, strict=True)}
        # Running out of time is a truncation. Keep termination for ends that are part of the task.
        terminated = dict.fromkeys(self.agents, False)
        truncated = dict.fromkeys(self.agents, self.steps == 20)
        self.agents = [agent for agent in self.agents if not truncated[agent]]
        return self._observations(), rewards, terminated, truncated, self._infos()

    def render(self):
        """Optional. Any [height, width, 3] array of bytes becomes a frame of a GIF."""
        picture = np.full((220, 220, 3), 255, np.uint8)
        for x, y in (110 + 100 * self.places).astype(int):
            picture[y - 5 : y + 5, x - 5 : x + 5] = (50, 116, 217)
        return picture

    def _observations(self):
        return dict(zip(self.possible_agents, self.places.astype(np.float32), strict=True))

    def _infos(self):
        # Optional. Positions let --topology nearest:K find each robot's neighbours.
        return {agent: {"position": place} for agent, place in zip(self.possible_agents, self.places, strict=True)}


def make_env(**kwargs):
    return Meet(**kwargs)
