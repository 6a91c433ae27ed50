"""Assignment: each agent knows what every job is worth in its own hands, and no job can be done twice."""

import numpy as np
from gymnasium import spaces

from marl.batches import as_type
from marl.envs.batched import BatchedEnv, BatchOptions, TimeStep, whole_number
from marl.envs.figures import Figures
from marl.envs.spec import EnvSpec, Observation
from marl.envs.streams import Streams
from marl.tasks.games.board import Board, counted
from marl.tasks.games.game import BAD, FAINT, colour_of


class Assignment(BatchedEnv):
    """Action 0 is idle, and action j claims job j. An agent is paid its value, from 0 to 1, if nobody else took it."""

    def __init__(self, options: BatchOptions, n_agents: int = 8, jobs: int | None = None) -> None:
        agents = whole_number("n_agents", n_agents, 1)
        self._actions = 1 + whole_number("jobs", agents if jobs is None else jobs, 1)
        seen: dict[str, spaces.Space] = {
            "options": spaces.Box(0, 1, (self._actions, 1), np.float32),
            "claims": spaces.Box(-1, self._actions, (self._actions, 1), np.int64),
        }
        pair = (spaces.Dict(seen), spaces.Discrete(self._actions))
        super().__init__(EnvSpec.of({f"agent_{index}": pair for index in range(agents)}, fps=2), options)
        self._random = Streams(self.copies)
        self._values = np.zeros((self.copies, agents, self._actions), np.float32)
        self._taken = np.zeros((self.copies, agents), np.int64)
        self._rewards = np.zeros((self.copies, agents), np.float32)

    def _begin(self, copies: np.ndarray, seeds: np.ndarray) -> Observation:
        self._random.seed(copies, seeds)
        _, agents, actions = self._values.shape
        values = self._random.uniform(copies, agents * actions).reshape(-1, agents, actions)
        self._values[copies] = as_type(values * (self._range(actions) > 0), "float32")
        self._taken[copies] = 0
        self._rewards[copies] = 0
        return self._observation(copies)

    def _advance(self, copies: np.ndarray, actions: np.ndarray) -> TimeStep:
        taken = as_type(actions[..., 0], "int64")
        is_taken = taken[..., None] == self._range(self._actions)  # [copy, agent, job]
        is_alone = counted(taken, taken > 0, self._actions)[:, None] == 1
        self._taken[copies] = taken
        self._rewards[copies] = rewards = (self._values[copies] * (is_taken & is_alone)).sum(2)
        seen = self._observation(copies)
        seen.alive[:] = False
        return TimeStep(seen, rewards, terminated=~seen.alive, truncated=self.xp.zeros_like(seen.alive))

    def _observation(self, copies: np.ndarray) -> Observation:
        values = self._values[copies]
        seen = self._blank(len(values))
        _, claims, options, _ = seen.leaves
        claims[..., 1:, 0] = 1 + self._range(self._actions)[1:]
        options[..., 0] = values
        seen.alive[:] = seen.masks[:] = True
        return seen

    def figures(self, copies: np.ndarray) -> Figures:
        """`best` is the mean reward of the best assignment."""
        from scipy.optimize import linear_sum_assignment

        totals = [values[linear_sum_assignment(values, maximize=True)].sum() for values in self._values[copies, :, 1:]]
        return {"best": np.array(totals) / len(self.spec.agents)}

    def _state_arrays(self) -> dict[str, np.ndarray]:
        return {"random": self._random.counters, "values": self._values, "taken": self._taken, "paid": self._rewards}

    def render(self, copy: int = 0) -> np.ndarray:
        """A row for each agent and a column for each job. A dot is as large as the value, and a ring is a choice."""
        values = self._values[copy]
        title = f"assignment   mean reward {self._rewards[copy].mean():.3f} of {self.infos(copy)['best']:.3f}"
        board = Board(max(values.shape), title, "white")
        for agent, taken in enumerate(self._taken[copy].tolist()):
            colour = colour_of(agent)
            board.ring(np.array([agent, 0]), 0.4, colour)
            board.label(np.array([agent, 0]), agent)
            for job in range(1, self._actions):
                board.ring(np.array([agent, job]), 0.33 * values[agent, job], colour if job == taken else FAINT)
            if taken:
                board.ring(np.array([agent, taken]), 0.45, colour if self._rewards[copy, agent] else BAD, 0.06)
        return board.pixels()
