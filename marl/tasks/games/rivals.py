"""Cheap talk, trade and bargaining: games between two who want different things.

Cheap talk and trade last one step, since repeated play would have other equilibria.

Crawford and Sobel (1982), Strategic information transmission, Econometrica 50
Chatterjee and Samuelson (1983), Bargaining under incomplete information, Operations Research 31
Stahl (1972), Bargaining theory
"""

from collections.abc import Mapping

import numpy as np
from gymnasium import spaces
from PIL import Image, ImageDraw, ImageFont

from marl.batches import as_type
from marl.envs.batched import BatchedEnv, BatchOptions, TimeStep, fraction, whole_number
from marl.envs.figures import Figures
from marl.envs.spec import EnvSpec, Observation
from marl.tasks.games.game import COLOURS, FAINT, GOOD, INK, LEFT, RIGHT, ROW_HEIGHT, WIDTH, Game, draw_scale

ACCEPT = 0  # in bargaining; any other action offers the other side that many tenths of the pie
TENTHS = 10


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
        traded = actions[:, 1:] >= actions[:, :1]
        price = actions.mean(1, keepdims=True)
        sign = 1 - 2 * self._range(2)  # the seller gains from a high price, and the buyer from a low one
        return traded * (price - secrets) * sign

    def figures(self, copies: np.ndarray) -> Figures:
        _, moves, rewards = self._last_step[copies].swapaxes(0, 1)
        asks, bids = moves.T
        return {"surplus": rewards.sum(1), "traded": bids >= asks}

    def draw_agent(
        self, pen: ImageDraw.ImageDraw, y: int, agent: int, secrets: np.ndarray, actions: np.ndarray
    ) -> None:
        price = {"price": actions.mean()} if actions[1] >= actions[0] and agent else {}
        draw_scale(pen, y, agent, actions[agent], **{"value" if agent else "cost": secrets[agent]}, **price)


class Bargain(BatchedEnv):
    """The mover accepts the offer on the table, or makes its own. To accept none, or refuse the last, pays nothing."""

    def __init__(self, options: BatchOptions, turns: int = 3, shrink: float = 0.6) -> None:
        """There are `turns` offers at most, and each is of a pie `shrink` times the size of the last."""
        self._turns = whole_number("turns", turns, 1, 20)
        self._shrink = fraction("shrink", shrink)
        seen = spaces.Box(0, 1, (turns + 1 + TENTHS,), np.float32)  # one-hots of the offers made, and of the latest
        spec = EnvSpec.of(
            dict.fromkeys(("first", "second"), (seen, spaces.Discrete(TENTHS))),
            position_size=1 if options.positions else 0,
            state_size=seen.shape[0] if options.state else 0,
            has_turns=True,
            fps=1,
        )
        super().__init__(spec, options)
        self._offers = np.zeros((self.copies, turns), np.int64)  # 0 until it is made
        self._shares = np.zeros((self.copies, 2), np.float32)

    def _begin(self, copies: np.ndarray, seeds: np.ndarray) -> Observation:
        self._offers[copies] = self._shares[copies] = 0
        return self._observation(copies)

    def _advance(self, copies: np.ndarray, actions: np.ndarray) -> TimeStep:
        xp = self.xp
        made, latest = self._table(copies)
        moves = self._range(2) == made % 2  # [copy, agent]
        move = as_type(xp.where(moves, actions[..., 0], 0).sum(1, keepdims=True), "int64")
        share = latest / TENTHS
        pie = self._shrink ** (made - 1.0).clip(0)
        self._shares[copies] = rewards = xp.where(moves, share, 1 - share) * (pie * (move == ACCEPT) * (made > 0))
        self._offers[copies] += move * (self._range(self._turns) == made)  # accepting adds nothing
        seen = self._observation(copies)
        goes_on = (move != ACCEPT) & (made < self._turns)
        seen.alive &= goes_on
        seen.waiting &= goes_on
        return TimeStep(seen, rewards, ~seen.alive, xp.zeros_like(seen.alive))

    def _table(self, copies: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """How many offers have been made, and the latest: each [copy, 1]."""
        made = (self._offers[copies] > 0).sum(1, keepdims=True)
        return made, (self._offers[copies] * (self._range(self._turns) == made - 1)).sum(1, keepdims=True)

    def _observation(self, copies: np.ndarray) -> Observation:
        made, latest = self._table(copies)
        table = self.xp.hstack([self._range(self._turns + 1) == made, self._range(TENTHS) == latest])
        seen = self._blank(len(made))
        seen.leaves[0][:] = table[:, None]
        seen.global_state[:] = table[:, : self.spec.state_size]
        seen.alive[:] = seen.masks[:] = True
        seen.waiting[:] = self._range(2) != made % 2
        seen.positions[:] = self._range(2)[:, None]
        return seen

    def figures(self, copies: np.ndarray) -> Figures:
        return {"offers": np.count_nonzero(self._offers[copies], 1), "agreed": self._shares[copies].any(1)}

    def load_state_dict(self, state: Mapping[str, np.ndarray]) -> None:
        super().load_state_dict(state)
        self._waiting[:] = self._observation(self._range(self.copies)).waiting

    def _state_arrays(self) -> dict[str, np.ndarray]:
        return {"offers": self._offers, "shares": self._shares}

    def render(self, copy: int = 0) -> np.ndarray:
        """A bar for each offer: the first's share on the left, and the second's on the right."""
        picture = Image.new("RGB", (WIDTH, ROW_HEIGHT * (self._turns + 1) + 10), "white")
        pen = ImageDraw.Draw(picture)
        made = np.count_nonzero(self._offers[copy])
        pen.font = ImageFont.load_default(13)
        first, second = self._shares[copy]
        if first:
            ending = f"first gets {first:.2f}, second {second:.2f}"
        else:
            ending = "no deal" if self._lengths[copy] > made else ""
        pen.text((10, 10), f"bargain   {ending}", INK)
        for turn, offer in enumerate(self._offers[copy].tolist()):
            y = ROW_HEIGHT * (turn + 1) + 20
            width = (RIGHT - LEFT) * self._shrink**turn
            pen.text((10, y), self.spec.agents[turn % 2], COLOURS[turn % 2] if offer else FAINT, anchor="lm")
            pen.rectangle((LEFT, y - 11, LEFT + width, y + 11), COLOURS[1] if offer else None, FAINT)
            if offer:
                pen.rectangle(
                    (LEFT, y - 11, LEFT + width * (offer if turn % 2 else TENTHS - offer) / TENTHS, y + 11), COLOURS[0]
                )
            if first and turn == made - 1:
                pen.rectangle((LEFT - 4, y - 15, LEFT + width + 4, y + 15), None, GOOD, 2)
        return np.asarray(picture)
