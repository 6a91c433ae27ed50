"""Which team each agent is on, and whose weights it uses."""

from collections.abc import Hashable, Iterable

import numpy as np

from marl.config.settings import PolicyConfig
from marl.envs.spec import EnvSpec


class Roster:
    """A team negotiates and is optimised together. A group is teammates that share weights."""

    def __init__(self, spec: EnvSpec, config: PolicyConfig) -> None:
        self.agents = spec.agents
        names = [name.rsplit("_", 1)[0] if config.teams == "by-name" else "team" for name in self.agents]
        self.team_of = _numbered(names)  # [agent]
        self.teams = {name: np.flatnonzero(self.team_of == i) for i, name in enumerate(dict.fromkeys(names))}
        kinds = map(repr, zip(names, spec.observations, spec.actions, strict=True))
        self.group_of = _numbered(kinds if config.share_parameters else self.agents)  # [agent]
        self.groups = int(self.group_of.max()) + 1
        self.team_of_group = self.team_of[np.unique(self.group_of, return_index=True)[1]]  # [group]
        self._members = np.eye(len(self.teams), dtype=np.float32)[self.team_of]  # [agent, team]
        split = config.reward_split
        self.mix = float(split == "mean") if isinstance(split, str) else split

    def teammates(self) -> np.ndarray:
        """[agent, agent] bool, true on the diagonal too."""
        return self.team_of[:, None] == self.team_of

    def split(self, rewards: np.ndarray, acted: np.ndarray) -> np.ndarray:
        """Each agent's share of [copy, agent] rewards. A team's mean is over those of it that acted."""
        rewards = rewards * acted
        if self.mix == 0:
            return rewards
        means = (rewards @ self._members) / np.maximum(acted @ self._members, 1)  # [copy, team]
        return ((1 - self.mix) * rewards + self.mix * means[:, self.team_of]) * acted


def _numbered(keys: Iterable[Hashable]) -> np.ndarray:
    """Number the distinct keys in order of first appearance."""
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys])
