"""Recall: only an agent's own past reward tells it what to do."""

import numpy as np
from gymnasium import spaces
from PIL import ImageDraw

from marl.batches import as_type
from marl.envs.batched import BatchOptions, whole_number
from marl.tasks.games.game import Game, draw_buttons


class Recall(Game):
    """A hidden one of each agent's two arms pays 1. The best is 0.5 a step with no history, 0.95 with one."""

    def __init__(self, options: BatchOptions, n_agents: int = 2, max_cycles: int = 10) -> None:
        super().__init__(options, whole_number("n_agents", n_agents, 1), spaces.Discrete(2), max_cycles)

    def deal(self, copies: np.ndarray, new_episode: bool) -> np.ndarray:
        return self.random.uniform(copies, self.agent_count) < 0.5 if new_episode else self.secrets[copies]

    def observe(self, secrets: np.ndarray) -> np.ndarray:
        return self.xp.zeros_like(secrets)

    def pay(self, secrets: np.ndarray, actions: np.ndarray) -> np.ndarray:
        return as_type(actions == secrets, "float32")

    def draw_agent(
        self, pen: ImageDraw.ImageDraw, y: int, agent: int, secrets: np.ndarray, actions: np.ndarray
    ) -> None:
        labels = ["pays 1" if arm == secrets[agent] else "pays 0" for arm in range(2)]
        draw_buttons(pen, y, labels, int(actions[agent]), good=actions[agent] == secrets[agent])
