"""A template with discrete actions, action masks, unlike agents, and an agent that leaves early.

    marl train --env envs/doors.py:make_env --algo mappo

A scout sees which of three doors hides the prize, but only the runner can open one. The scout has nothing
useful to do, except to tell the runner while they negotiate. Halfway through, it goes home.
"""

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

DOORS = 3


class Doors(ParallelEnv):
    def __init__(self):
        self.metadata = {"name": "doors"}
        self.possible_agents = ["scout", "runner"]  # everyone who can ever take part

    def observation_space(self, agent):
        if agent == "scout":
            return spaces.Discrete(DOORS)
        # An observation's "action_mask" is obeyed everywhere. So is one in infos.
        return spaces.Dict({"action_mask": spaces.MultiBinary(DOORS)})

    def action_space(self, agent):
        return spaces.Discrete(1 if agent == "scout" else DOORS)

    def reset(self, seed=None, options=None):
        self.rng = np.random.default_rng(seed)
        self.agents = list(self.possible_agents)
        self.steps = 0
        return self._shuffle(self.agents), {agent: {} for agent in self.agents}

    def step(self, actions):
        acted = list(self.agents)
        reward = float(actions["runner"] == self.prize)
        self.steps += 1
        terminated = {agent: agent == "scout" and self.steps == 5 for agent in acted}
        truncated = dict.fromkeys(acted, self.steps == 10)
        # An agent that finishes is in this step's dicts one last time, and no longer in self.agents.
        self.agents = [agent for agent in acted if not (terminated[agent] or truncated[agent])]
        return (
            self._shuffle(acted),
            dict.fromkeys(acted, reward),
            terminated,
            truncated,
            {a: {} for a in acted},
        )

    def _shuffle(self, agents):
        """Hide the prize again, and lock one of the other doors."""
        self.prize, locked = self.rng.choice(DOORS, 2, replace=False)
        seen = {
            "scout": int(self.prize),
            "runner": {"action_mask": (np.arange(DOORS) != locked).astype(np.int8)},
        }
        return {agent: seen[agent] for agent in agents}


def make_env():
    return Doors()
