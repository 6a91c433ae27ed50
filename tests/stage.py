"""A scripted environment that fails loudly when it is driven wrongly."""

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

BOX = spaces.Box(-1, 1, (2,), np.float32)

# agent: (the step after which it is there, the step on which it leaves, how)
STEADY = {"a": (0, 6, "truncated"), "b": (0, 6, "truncated"), "c": (0, 6, "truncated")}
COMINGS_AND_GOINGS = {
    "a": (0, 1, "terminated"),  # on the first step
    "b": (0, 4, "truncated"),  # while others go on
    "c": (2, 7, "terminated"),
    "d": (6, 7, "truncated"),  # there for the last step only
}


class Stage(ParallelEnv):
    """An observation is (the episode's tag, the step, the agent's number). A reward is 10 * step + number."""

    def __init__(self, cast=STEADY, actions=BOX, masks=None, on_step=None):
        self.metadata = {"name": "stage"}
        self.cast, self.masks, self.on_step = cast, masks, on_step
        self.possible_agents = list(cast)
        self.actions = actions if isinstance(actions, dict) else dict.fromkeys(cast, actions)
        self.sent = []

    def observation_space(self, agent):
        box = spaces.Box(-np.inf, np.inf, (3,), np.float32)
        if self.masks == "observation":
            return spaces.Dict(observation=box, action_mask=spaces.MultiBinary(int(self.actions[agent].n)))
        return spaces.Dict(observation=box) if self.masks == "info, beside a Dict" else box

    def action_space(self, agent):
        return self.actions[agent]

    def reset(self, seed=None, options=None):
        self.rng = np.random.default_rng(seed)
        self.tag, self.time = self.rng.random(), 0
        self.agents = [agent for agent, (joins, _, _) in self.cast.items() if joins == 0]
        observations, infos = self._report(self.agents)
        return observations | {"common": 0}, infos

    def step(self, actions):
        assert set(actions) == set(self.agents), "an absent agent was asked to act, or a live one was not"
        for agent, action in actions.items():
            space = self.actions[agent]
            assert space.contains(action), f"{action!r} is not in {space}"
            assert type(action) is int or not isinstance(space, spaces.Discrete)
            assert not self.masks or self.allowed[agent][action - space.start], "a masked action was sent"
        self.sent.append(actions)
        self.time += 1
        self.agents.extend(agent for agent, (joins, _, _) in self.cast.items() if joins == self.time)
        reported = list(self.agents)
        how = {agent: self.cast[agent][2] if self.cast[agent][1] == self.time else "" for agent in reported}
        self.agents[:] = [agent for agent in reported if not how[agent]]  # in place, as PettingZoo's own do
        observations, infos = self._report(reported)
        rewards = {agent: 10.0 * self.time + self.possible_agents.index(agent) for agent in reported}
        if self.on_step:
            self.on_step(self, observations, rewards)
        terminated = {agent: how[agent] in ("terminated", "both") for agent in reported}
        truncated = {agent: how[agent] in ("truncated", "both") for agent in reported}
        return observations, rewards, terminated, truncated, infos

    def state(self):
        return np.array([self.tag, self.time])

    def _report(self, agents):
        observations = {a: np.array([self.tag, self.time, self.possible_agents.index(a)], np.float32) for a in agents}
        infos = {agent: {"position": self.rng.random(2)} for agent in agents}
        self.allowed = {}
        for agent in agents if self.masks else []:
            count = self.actions[agent].n
            self.allowed[agent] = mask = ((self.rng.permutation(count) < count // 2) * (agent in self.agents)).astype(
                np.int8
            )
            if self.masks == "observation":
                observations[agent] = {"observation": observations[agent], "action_mask": mask}
            else:
                infos[agent]["action_mask"] = mask
            if self.masks == "info, beside a Dict":
                observations[agent] = {"observation": observations[agent]}
        return observations, infos
