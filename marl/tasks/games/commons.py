"""A commons: boats share a stock of fish. What they leave breeds, and a stock that is exhausted never returns."""

import numpy as np
from gymnasium import spaces
from PIL import Image, ImageDraw, ImageFont

from marl.envs.batched import BatchedEnv, BatchOptions, TimeStep, whole_number
from marl.envs.figures import Figures
from marl.envs.spec import EnvSpec, Observation
from marl.tasks.games.game import COLOURS, FAINT, INK, LEFT, RIGHT, ROW_HEIGHT, WIDTH, colour_of, draw_buttons

MOST_CAUGHT = 3  # by a boat on one step
FULL_STOCK = 6  # for each boat
GROWTH = 1.2  # of what is left, on each step


class Commons(BatchedEnv):
    """An action is the catch that a boat tries for. If there are too few fish, every catch shrinks in proportion."""

    def __init__(self, options: BatchOptions, n_agents: int = 4, steps: int = 20) -> None:
        agents = whole_number("n_agents", n_agents, 2)
        self._steps = whole_number("steps", steps, 1)
        self._full = FULL_STOCK * agents
        pair = spaces.Box(0, 1, (2,), np.float32), spaces.Discrete(1 + MOST_CAUGHT)  # the stock, and the time left
        super().__init__(EnvSpec.of({f"boat_{index}": pair for index in range(agents)}, fps=2), options)
        self._stock = np.zeros((self.copies, 1), np.float32)
        self._tried = np.zeros((self.copies, agents), np.float32)

    def _begin(self, copies: np.ndarray, seeds: np.ndarray) -> Observation:
        self._stock[copies] = self._full
        self._tried[copies] = 0
        return self._observation(copies, steps_left=self._steps)

    def _advance(self, copies: np.ndarray, actions: np.ndarray) -> TimeStep:
        self._tried[copies] = tried = actions[..., 0]
        stock = self._stock[copies]
        demand = tried.sum(1, keepdims=True)
        catches = tried * (stock / demand.clip(min=1)).clip(max=1)
        self._stock[copies] = stock = (GROWTH * (stock - demand)).clip(0, self._full)
        steps_left = self._steps - 1 - self._lengths[copies, None]
        seen = self._observation(copies, steps_left)
        seen.alive &= (steps_left > 0) & (stock > 0)
        return TimeStep(seen, catches, terminated=~seen.alive, truncated=seen.alive & False)

    def _observation(self, copies: np.ndarray, steps_left: np.ndarray | int) -> Observation:
        stock = self._stock[copies]
        seen = self._blank(len(stock))
        seen.leaves[0][..., 0] = stock / self._full
        seen.leaves[0][..., 1] = steps_left / self._steps
        seen.alive[:] = seen.masks[:] = True
        return seen

    def figures(self, copies: np.ndarray) -> Figures:
        return {"stock": self._stock[copies, 0]}

    def _state_arrays(self) -> dict[str, np.ndarray]:
        return {"stock": self._stock, "tried": self._tried}

    def render(self, copy: int = 0) -> np.ndarray:
        """A bar for the stock, and what each boat last tried for. More than one fish each is more than it can bear."""
        picture = Image.new("RGB", (WIDTH, ROW_HEIGHT * (len(self.spec.agents) + 2) + 10), "white")
        pen = ImageDraw.Draw(picture)
        pen.font = ImageFont.load_default(13)
        stock = self._stock[copy, 0]
        pen.text((10, 10), f"commons   step {self._lengths[copy]} of {self._steps}", INK)
        y = ROW_HEIGHT + 20
        pen.text((10, y), f"{stock:.1f} fish", INK, anchor="lm")
        pen.rectangle((LEFT, y - 11, LEFT + (RIGHT - LEFT) * stock / self._full, y + 11), COLOURS[3])
        pen.rectangle((LEFT, y - 11, RIGHT, y + 11), None, FAINT)
        for boat, tried in enumerate(self._tried[copy].astype(int).tolist()):
            y = ROW_HEIGHT * (boat + 2) + 20
            pen.text((10, y), self.spec.agents[boat], colour_of(boat), anchor="lm")
            if self._lengths[copy]:
                draw_buttons(pen, y, [str(catch) for catch in range(1 + MOST_CAUGHT)], tried, good=tried <= 1)
        return np.asarray(picture)
