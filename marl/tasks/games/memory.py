"""Recall and delayed cue: games that an agent can only win by remembering."""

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


class DelayedCue(Game):
    """Each agent sees -1 or 1, and then zeros. `delay` steps later the matching button pays 1. Forgetting earns 0.5.

    A secret's sign is the cue, and its size the number of the coming step.
    """

    ends_by_termination = True

    def __init__(self, options: BatchOptions, n_agents: int = 2, delay: int = 5) -> None:
        length = whole_number("delay", delay, 0) + 1
        super().__init__(options, whole_number("n_agents", n_agents, 1), spaces.Discrete(2), length)

    def deal(self, copies: np.ndarray, new_episode: bool) -> np.ndarray:
        if new_episode:
            return self.xp.where(self.random.uniform(copies, self.agent_count) < 0.5, -1, 1)
        return self.secrets[copies] + self.xp.sign(self.secrets[copies])

    def observe(self, secrets: np.ndarray) -> np.ndarray:
        return self.xp.where(abs(secrets) == 1, secrets, 0)

    def pay(self, secrets: np.ndarray, actions: np.ndarray) -> np.ndarray:
        return as_type((abs(secrets) == self.length) & (actions == (secrets > 0)), "float32")

    def draw_agent(
        self, pen: ImageDraw.ImageDraw, y: int, agent: int, secrets: np.ndarray, actions: np.ndarray
    ) -> None:
        step = abs(secrets[agent])
        cued = int(secrets[agent] > 0)
        label = "pays 1" if step == self.length else "cue" if step == 1 else ""
        labels = [label if arm == cued else "" for arm in range(2)]
        draw_buttons(pen, y, labels, int(actions[agent]), good=actions[agent] == cued)
