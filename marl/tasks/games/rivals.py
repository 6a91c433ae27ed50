"""Cheap talk and trade: one step between two who want different things. Repeated play would have other equilibria.

Crawford and Sobel (1982), Strategic information transmission, Econometrica 50
Chatterjee and Samuelson (1983), Bargaining under incomplete information, Operations Research 31
"""

from collections.abc import Mapping

import numpy as np
from gymnasium import spaces
from PIL import ImageDraw

from marl.envs.batched import BatchOptions, fraction
from marl.tasks.games.game import Game, draw_scale


class _OneStep(Game):
    ends_by_termination = True

    def __init__(self, options: BatchOptions) -> None:
        super().__init__(options, 2, spaces.Box(0, 1, (1,), np.float32), 1)

    def deal(self, copies: np.ndarray, new_episode: bool) -> np.ndarray:
        return self.random.uniform(copies, 2)

    def observe(self, secrets: np.ndarray) -> np.ndarray:
        return secrets


class CheapTalk(_OneStep):
    """The speaker sees s. The listener wants its action to be s, and the speaker wants that to be s + bias."""

    roles = ("speaker", "listener")

    def __init__(self, options: BatchOptions, bias: float = 0.1, truncates: bool = False) -> None:
        """If it `truncates`, its one step ends as at a time limit, which is how many people flag any end."""
        super().__init__(options)
        self.ends_by_termination = not truncates
        self._wishes = np.array([fraction("bias", bias), 0])

    def deal(self, copies: np.ndarray, new_episode: bool) -> np.ndarray:
        return super().deal(copies, new_episode) * (self._range(2) == 0)

    def pay(self, secrets: np.ndarray, actions: np.ndarray) -> np.ndarray:
        return -((actions[:, 1:] - secrets[:, :1] - self._wishes) ** 2)

    def draw_agent(
        self, pen: ImageDraw.ImageDraw, y: int, agent: int, secrets: np.ndarray, actions: np.ndarray
    ) -> None:
        draw_scale(pen, y, agent, actions[1] if agent else None, wants=secrets[0] + self._wishes[agent])


class Trade(_OneStep):
    """The seller has a private cost, and the buyer a private value. If their prices cross, they trade at the middle."""

    roles = ("seller", "buyer")

    def pay(self, secrets: np.ndarray, actions: np.ndarray) -> np.ndarray:
        return (
            (actions[:, 1:] >= actions[:, :1]) * (actions.mean(1, keepdims=True) - secrets) * (1 - 2 * self._range(2))
        )

    def infos(self, copy: int) -> Mapping:
        _, (ask, bid), rewards = self._last_step[copy]
        return {"surplus": float(rewards.sum()), "traded": bool(bid >= ask)}

    def draw_agent(
        self, pen: ImageDraw.ImageDraw, y: int, agent: int, secrets: np.ndarray, actions: np.ndarray
    ) -> None:
        price = {"price": actions.mean()} if actions[1] >= actions[0] and agent else {}
        draw_scale(pen, y, agent, actions[agent], **{"value" if agent else "cost": secrets[agent]}, **price)
