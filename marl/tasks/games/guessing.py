"""Rendezvous and relay: every agent must say a number that not all of them can see."""

from abc import abstractmethod

import numpy as np
from gymnasium import spaces
from PIL import ImageDraw

from marl.envs.batched import BatchOptions, fraction, whole_number
from marl.errors import UsageError
from marl.tasks.games.game import FAINT, GOOD, INK, LEFT, RIGHT, Game, colour_of


class _Guessing(Game):
    """Secrets are uniform on [-1, 1], and redrawn every step unless `hold`. A reward is minus the squared error."""

    def __init__(self, options: BatchOptions, agents: int, length: int, topology: str, hold: bool) -> None:
        super().__init__(options, agents, spaces.Box(-1, 1, (1,), np.float32), length, topology)
        if not isinstance(hold, bool):
            raise UsageError(f"hold must be true or false, not {hold!r}.")
        self._hold = hold

    @abstractmethod
    def target(self, secrets: np.ndarray) -> np.ndarray:
        """Return the number to be said, [..., 1], from the secrets, [..., agent]."""

    def deal(self, copies: np.ndarray, new_episode: bool) -> np.ndarray:
        return self.secrets[copies] if self._hold and not new_episode else self.draw(copies)

    def draw(self, copies: np.ndarray) -> np.ndarray:
        return 2 * self.random.uniform(copies, self.agent_count) - 1

    def observe(self, secrets: np.ndarray) -> np.ndarray:
        return secrets

    def pay(self, secrets: np.ndarray, actions: np.ndarray) -> np.ndarray:
        return -((actions - self.target(secrets)) ** 2)

    def draw_agent(
        self, pen: ImageDraw.ImageDraw, y: int, agent: int, secrets: np.ndarray, actions: np.ndarray
    ) -> None:
        values = np.array([self.target(secrets)[0], secrets[agent], actions[agent]])
        target, seen, said = LEFT + (values + 1) / 2 * (RIGHT - LEFT)
        pen.line((LEFT, y, RIGHT, y), FAINT, 2)
        pen.line((target, y - 20, target, y + 20), GOOD, 3)
        if secrets[agent]:
            pen.circle((seen, y), 4, outline=INK)
        pen.circle((said, y), 7, colour_of(agent))


class Rendezvous(_Guessing):
    """Two agents each see one number and must say the mean. Silent, the best is -1/12 a step."""

    def __init__(self, options: BatchOptions, max_cycles: int = 10, hold: bool = False) -> None:
        super().__init__(options, 2, max_cycles, "full", hold)

    def target(self, secrets: np.ndarray) -> np.ndarray:
        return secrets.mean(-1, keepdims=True)


class Relay(_Guessing):
    """Only the first of N agents on a line sees the target. With R rounds the best is -(N-1-R)/(3N)."""

    def __init__(
        self, options: BatchOptions, n_agents: int = 4, max_cycles: int = 10, hold: bool = False, chance: float = 1.0
    ) -> None:
        """The target is drawn with this `chance`, and is otherwise 0."""
        super().__init__(options, whole_number("n_agents", n_agents, 2), max_cycles, "line", hold)
        self._chance = fraction("chance", chance)

    def draw(self, copies: np.ndarray) -> np.ndarray:
        draws = super().draw(copies)  # the second, which is nobody's secret, decides whether the first counts
        return draws * (self._range(self.agent_count) == 0) * (draws[:, 1:2] < 2 * self._chance - 1)

    def target(self, secrets: np.ndarray) -> np.ndarray:
        return secrets[..., :1]
