"""What the small games share: identical agents, fixed-length episodes and a look."""

from abc import abstractmethod

import numpy as np
from gymnasium import spaces
from PIL import Image, ImageDraw, ImageFont

from marl.envs.batched import BatchedEnv, BatchOptions, TimeStep, whole_number
from marl.envs.spec import EnvSpec, Observation
from marl.envs.streams import Streams

WIDTH = 400
ROW_HEIGHT = 40
LEFT = 90
RIGHT = 370
INK = "#22303c"
FAINT = "#c9d1d9"
GOOD = "#2e9e5b"
BAD = "#d9534f"
# By agent, here and in the strip under a recording.
COLOURS = ["#3274d9", "#e8833a", "#8f5bd7", "#19a7a7", "#c2477f", "#6b9e1f", "#b8860b", "#5a6fb0", "#a0603c", "#d05fc4"]


class Game(BatchedEnv):
    """Each copy hides one number per agent, `secrets`. Every agent observes one number."""

    ends_by_termination = False  # otherwise the end is a time limit, which agents cannot see coming
    roles: tuple[str, ...] = ()  # the agents' names, if they are not alike. Each then also observes its index

    def __init__(
        self, options: BatchOptions, agents: int, action: spaces.Space, length: int, topology: str = "full"
    ) -> None:
        seen = spaces.Box(-np.inf, np.inf, (2 if self.roles else 1,), np.float32)
        spec = EnvSpec.of(
            dict.fromkeys(self.roles or (f"agent_{index}" for index in range(agents)), (seen, action)),
            position_size=1 if options.positions else 0,
            state_size=agents if options.state else 0,
            topology=topology,
            fps=2,
        )
        super().__init__(spec, options)
        self.agent_count = agents
        self.length = whole_number("max_cycles", length, 1)
        self.random = Streams(self.copies)
        self.secrets = np.zeros((self.copies, agents), np.float32)
        self._last_step = np.zeros((self.copies, 3, agents), np.float32)  # secrets, actions, rewards
        self._low = spec.layout.low
        self._high = spec.layout.high

    @abstractmethod
    def deal(self, copies: np.ndarray, new_episode: bool) -> np.ndarray:
        """Return the secrets for the coming step, [copy, agent]."""

    @abstractmethod
    def observe(self, secrets: np.ndarray) -> np.ndarray:
        """Return the number that each agent sees, [copy, agent]."""

    @abstractmethod
    def pay(self, secrets: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """Return the rewards, [copy, agent]."""

    @abstractmethod
    def draw_agent(
        self, pen: ImageDraw.ImageDraw, y: int, agent: int, secrets: np.ndarray, actions: np.ndarray
    ) -> None:
        """Draw one agent's last move on the row at height `y`."""

    def _begin(self, copies: np.ndarray, seeds: np.ndarray) -> Observation:
        self.random.seed(copies, seeds)
        self.secrets[copies] = self.deal(copies, new_episode=True)
        return self._observation(copies)

    def _advance(self, copies: np.ndarray, actions: np.ndarray) -> TimeStep:
        secrets = self.secrets[copies]
        moves = actions.clip(self._low, self._high)[..., 0]
        rewards = self.pay(secrets, moves)
        self._last_step[copies] = self.xp.stack([secrets, moves, rewards], 1)
        self.secrets[copies] = self.deal(copies, new_episode=False)
        seen = self._observation(copies)
        over = seen.alive & (self._lengths[copies, None] + 1 >= self.length)
        seen.alive &= ~over
        return TimeStep(seen, rewards, terminated=over & self.ends_by_termination, truncated=over)

    def _state_arrays(self) -> dict[str, np.ndarray]:
        return {"secrets": self.secrets, "random": self.random.counters, "last_step": self._last_step}

    def _observation(self, copies: np.ndarray) -> Observation:
        secrets = self.secrets[copies]
        seats = self._range(self.agent_count)[:, None]
        seen = self._blank(len(secrets))
        seen.leaves[0][..., 0] = self.observe(secrets)
        seen.leaves[0][..., 1:] = seen.positions[:] = seats
        seen.alive[:] = seen.masks[:] = True
        seen.global_state[:] = secrets[:, : self.spec.state_size]
        return seen

    def render(self, copy: int = 0) -> np.ndarray:
        picture = Image.new("RGB", (WIDTH, ROW_HEIGHT * (self.agent_count + 1) + 10), "white")
        pen = ImageDraw.Draw(picture)
        pen.font = ImageFont.load_default(13)
        step = self._lengths[copy]
        secrets, actions, rewards = self._last_step[copy]
        title = f"{type(self).__name__.lower()}   step {step} of {self.length}"
        pen.text((10, 10), f"{title}   mean reward {rewards.mean():.3f}" if step else title, INK)
        for agent, name in enumerate(self.spec.agents):
            y = ROW_HEIGHT * (agent + 1) + 20
            pen.text((10, y), name, colour_of(agent), anchor="lm")
            if step:
                self.draw_agent(pen, y, agent, secrets, actions)
        return np.asarray(picture)


def colour_of(agent: int) -> str:
    return COLOURS[agent % len(COLOURS)]


def draw_buttons(pen: ImageDraw.ImageDraw, y: int, labels: list[str], pressed: int, good: bool) -> None:
    width = (RIGHT - LEFT) / len(labels)
    for index, label in enumerate(labels):
        x = LEFT + index * width
        fill = (GOOD if good else BAD) if index == pressed else None
        pen.rounded_rectangle((x + 3, y - 13, x + width - 3, y + 13), 6, fill, FAINT)
        pen.text((x + width / 2, y), label, "white" if fill else INK, anchor="mm")


def draw_scale(pen: ImageDraw.ImageDraw, y: int, agent: int, said: float | None, **marks: float) -> None:
    """A line from 0 to 1, with the agent's action as a dot and each of `marks` as a named tick."""
    pen.line((LEFT, y, RIGHT, y), FAINT, 2)
    for (name, value), side in zip(marks.items(), (-1, 1), strict=False):
        x = LEFT + min(value, 1.08) * (RIGHT - LEFT)
        pen.line((x, y - 7, x, y + 7), GOOD if side < 0 else INK, 3)
        pen.text((x, y + 14 * side), name, GOOD if side < 0 else INK, anchor="mm")
    if said is not None:
        pen.circle((LEFT + said * (RIGHT - LEFT), y), 6, COLOURS[agent])
