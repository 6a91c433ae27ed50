"""Levers: strangers must each pull a different lever."""

import numpy as np
from gymnasium import spaces
from PIL import ImageDraw

from marl.batches import as_type
from marl.envs.batched import BatchOptions
from marl.tasks.games.game import Game, draw_buttons

AGENTS = 5
IDS = 500


class Levers(Game):
    """Five agents drawn from 500 ids each see their id, as a number, and pull one of five levers.

    All get the share of distinct levers. Silent, the best is 1 - C(400, 5) / C(500, 5) = 0.674.
    """

    ends_by_termination = True

    def __init__(self, options: BatchOptions) -> None:
        super().__init__(options, AGENTS, spaces.Discrete(AGENTS), length=1)

    def deal(self, copies: np.ndarray, new_episode: bool) -> np.ndarray:
        if not new_episode:
            return self.secrets[copies]
        # Without replacement: each draw picks among the ids left, then steps over those taken before, the latest first.
        ids = as_type(self.random.uniform(copies, AGENTS) * (IDS - self._range(AGENTS)), "int64")
        for agent in reversed(range(AGENTS - 1)):
            ids[:, agent + 1 :] += ids[:, agent + 1 :] >= ids[:, agent, None]
        return ids

    def observe(self, secrets: np.ndarray) -> np.ndarray:
        return secrets

    def pay(self, secrets: np.ndarray, actions: np.ndarray) -> np.ndarray:
        pulled = (actions[..., None] == self._range(AGENTS)).any(1)  # [copy, lever]
        return self.xp.tile(pulled.sum(1, keepdims=True) / AGENTS, (1, AGENTS))

    def draw_agent(
        self, pen: ImageDraw.ImageDraw, y: int, agent: int, secrets: np.ndarray, actions: np.ndarray
    ) -> None:
        labels = [f"id {secrets[agent]:.0f}" if lever == actions[agent] else "" for lever in range(AGENTS)]
        draw_buttons(pen, y, labels, int(actions[agent]), good=(actions == actions[agent]).sum() == 1)
