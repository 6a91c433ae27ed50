"""Games of one step in which what is best for each is not best for all, and one in which nothing is."""

import numpy as np
from gymnasium import spaces
from PIL import ImageDraw

from marl.batches import as_type
from marl.envs.batched import BatchOptions, switch, whole_number
from marl.envs.figures import Figures
from marl.errors import UsageError
from marl.tasks.games.game import Game, draw_buttons, draw_scale


class _Simultaneous(Game):
    """Nobody has a secret."""

    ends_by_termination = True

    def deal(self, copies: np.ndarray, new_episode: bool) -> np.ndarray:
        return 0 * self.secrets[copies]

    def observe(self, secrets: np.ndarray) -> np.ndarray:
        return secrets


class _Matrix(_Simultaneous):
    """Two agents with two moves each. The second move is the cooperative one, where there is such a thing."""

    moves: tuple[str, str]
    payoffs: tuple  # [first's move, second's move, agent]

    def __init__(self, options: BatchOptions) -> None:
        super().__init__(options, 2, spaces.Discrete(2), 1)
        self._payoffs = np.array(self.payoffs, np.float32)

    def pay(self, secrets: np.ndarray, actions: np.ndarray) -> np.ndarray:
        moves = as_type(actions, "int64")
        return self._payoffs[moves[:, 0], moves[:, 1]]

    def draw_agent(
        self, pen: ImageDraw.ImageDraw, y: int, agent: int, secrets: np.ndarray, actions: np.ndarray
    ) -> None:
        draw_buttons(pen, y, list(self.moves), int(actions[agent]), good=bool(actions[agent]))


class Dilemma(_Matrix):
    moves = ("defect", "cooperate")
    payoffs = (((-2, -2), (0, -3)), ((-3, 0), (-1, -1)))


class StagHunt(_Matrix):
    moves = ("hare", "stag")
    payoffs = (((3, 3), (3, 0)), ((0, 3), (4, 4)))


class Pennies(_Matrix):
    moves = ("heads", "tails")
    payoffs = (((1, -1), (-1, 1)), ((-1, 1), (1, -1)))


class Pollution(_Matrix):
    """A filter costs the factory 1, and smoke costs the neighbour 3. The neighbour's move changes nothing."""

    roles = ("factory", "neighbour")
    moves = ("smoke", "filter")
    payoffs = (((0, -3), (0, -3)), ((-1, 0), (-1, 0)))

    def draw_agent(
        self, pen: ImageDraw.ImageDraw, y: int, agent: int, secrets: np.ndarray, actions: np.ndarray
    ) -> None:
        draw_buttons(pen, y, ["coughs", "breathes"] if agent else list(self.moves), int(actions[0]), bool(actions[0]))


class PublicGoods(_Simultaneous):
    """Each gives 1 to the pot or keeps it. The pot is multiplied, and shared equally among all."""

    def __init__(
        self, options: BatchOptions, n_agents: int = 4, multiplier: float = 1.5, continuous: bool = False
    ) -> None:
        """If it is `continuous`, an agent gives any amount up to 1."""
        agents = whole_number("n_agents", n_agents, 2)
        if not (isinstance(multiplier, int | float) and 1 < multiplier < agents):
            raise UsageError(f"multiplier must lie between 1 and the {agents} agents, not {multiplier!r}.")
        self._multiplier = multiplier
        self._is_continuous = switch("continuous", continuous)
        super().__init__(options, agents, spaces.Box(0, 1, (1,)) if continuous else spaces.Discrete(2), 1)

    def pay(self, secrets: np.ndarray, actions: np.ndarray) -> np.ndarray:
        return self._multiplier * actions.mean(1, keepdims=True) - actions

    def figures(self, copies: np.ndarray) -> Figures:
        return {"given": self._last_step[copies, 1].mean(1)}

    def draw_agent(
        self, pen: ImageDraw.ImageDraw, y: int, agent: int, secrets: np.ndarray, actions: np.ndarray
    ) -> None:
        if self._is_continuous:
            draw_scale(pen, y, agent, actions[agent])
        else:
            draw_buttons(pen, y, ["keep", "give"], int(actions[agent]), good=bool(actions[agent]))
