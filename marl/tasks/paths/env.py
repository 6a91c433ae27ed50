"""marl/paths-v0: robots on a grid go from goal to goal, and claim the cells and edges that they would move over."""

import functools
from collections.abc import Callable, Mapping

import numpy as np
from gymnasium import spaces

from marl.envs.batched import BatchedEnv, BatchOptions, TimeStep, switch, whole_number
from marl.envs.figures import Figures
from marl.envs.outcomes import LARGEST_ID
from marl.envs.spec import EnvSpec, Observation
from marl.envs.streams import Streams
from marl.errors import UsageError
from marl.tasks.paths import maps
from marl.tasks.paths.drawing import paint
from marl.tasks.paths.routes import Floor, find_costs, find_dead_ends, plan_lanes
from marl.tasks.paths.rules import allowed_moves, next_goal
from marl.tasks.paths.senses import FEATURES, IDS_PER_CELL, PATIENCE, Robots, sense

ACTIONS = 5  # stay, up, down, left, right
# Progress alone would value a jam, in which nobody moves, as highly as a push that clears it.
STANDING_COST = 1.5  # once a robot has been delayed for SHORT_WAIT steps, and less before
SHORT_WAIT = 4
DELAY_COST = 0.5  # at most


class Paths(BatchedEnv):
    """A robot is paid what its move takes off the cost of its route, less a little for standing and for delay."""

    draws_poses = draws_traces = True

    def __init__(
        self, options: BatchOptions, map: str | None = None, agents: int = 64, steps: int = 256, claims: bool = True
    ) -> None:
        agents = whole_number("agents", agents, 1)
        self._steps = whole_number("steps", steps, 1)
        self._map = None if map is None else maps.parsed(map, agents)
        height, width = (maps.longest_side(agents),) * 2 if self._map is None else self._map.shape
        self._shape = (height + 2, width + 2)  # with walls all round
        cells = self._shape[0] * self._shape[1]
        if IDS_PER_CELL * cells > LARGEST_ID:
            raise UsageError(f"A map may have {LARGEST_ID // IDS_PER_CELL:,} cells with its border, not {cells:,}.")
        seen: dict[str, spaces.Space] = {
            "action_mask": spaces.MultiBinary(ACTIONS),
            "options": spaces.Box(-np.inf, np.inf, (ACTIONS, FEATURES), np.float32),
        }
        if switch("claims", claims):
            seen["claims"] = spaces.Box(-1, LARGEST_ID, (ACTIONS, 2), np.int64)
        pairs = dict.fromkeys(
            (f"robot_{index}" for index in range(agents)), (spaces.Dict(seen), spaces.Discrete(ACTIONS))
        )
        super().__init__(EnvSpec.of(pairs, position_size=2 * options.positions, fps=5), options)

        self._random = Streams(self.copies)
        self._moves = np.array([0, -self._shape[1], self._shape[1], -1, 1])
        self._no_tolls = np.ones((cells, ACTIONS), np.float32)
        self._walls = np.ones((self.copies, cells), bool)
        self._tolls = np.ones((self.copies, cells, ACTIONS), np.float32)
        self._depths = np.zeros((self.copies, cells), np.int64)
        places, goals, delays, last_actions, self._earlier_goals = np.zeros((5, self.copies, agents), np.int64)
        distances, costs = np.zeros((2, self.copies, agents, cells), np.float32)
        least_costs = np.zeros((self.copies, agents), np.float32)
        self._robots = Robots(places, goals, distances, costs, least_costs, delays, last_actions)
        self._reached = np.zeros(self.copies, np.int64)

    def lay_out(self, copy: int, walls: np.ndarray) -> None:
        """Give a copy another map, which may be smaller."""
        self._walls[copy] = True
        self._walls[copy].reshape(self._shape)[1 : 1 + walls.shape[0], 1 : 1 + walls.shape[1]] = walls
        plan_lanes(self._floor(copy))
        find_dead_ends(self._floor(copy))

    def follow(self, places: np.ndarray, goals: np.ndarray, is_start: bool) -> Observation:
        """What robots see, if another simulator moves them. Both arrays are [copy, robot, row and column]."""
        robots = self._robots
        cells, goals = ((each + 1) @ [self._shape[1], 1] for each in (places, goals))
        self._move(self.everyone, ((cells - robots.cells)[..., None] == self._moves).argmax(2) * (not is_start), cells)
        for copy, robot in np.argwhere((goals != robots.goals) | is_start).tolist():
            self._aim(copy, robot, goals[copy, robot])
        return self._observation(self.everyone)

    def _begin(self, copies: np.ndarray, seeds: np.ndarray) -> Observation:
        robots = self._robots
        agents = len(self.spec.agents)
        self._random.seed(copies, seeds)
        for copy, seed in zip(copies.tolist(), seeds.tolist(), strict=True):
            rng = np.random.default_rng(seed)
            walls = maps.drawn(agents, rng) if self._map is None else self._map
            self.lay_out(copy, walls)
            robots.cells[copy] = (rng.permutation(maps.starts(walls))[:agents] + 1) @ [self._shape[1], 1]
            for robot, draw in enumerate(rng.random(agents)):
                distances = robots.distances[copy, robot]
                find_costs(self._walls[copy], self._moves, self._no_tolls, robots.cells[copy, robot], distances)
                self._aim(copy, robot, next_goal(distances, draw))
        robots.last_actions[copies] = 0
        self._reached[copies] = 0
        return self._observation(copies)

    def _advance(self, copies: np.ndarray, actions: np.ndarray) -> TimeStep:
        robots = self._robots
        before = robots.cells[copies]
        wanted = zip(self._walls[copies], before, actions[..., 0].astype(np.int64), strict=True)
        taken = np.array([allowed_moves(walls, self._moves, cells, own) for walls, cells, own in wanted])
        costs_before = self._costs(copies)
        self._move(copies, taken, before + self._moves[taken])
        delays = robots.delays[copies]
        rewards = costs_before - self._costs(copies)
        rewards -= STANDING_COST * np.minimum(delays / SHORT_WAIT, 1) * (taken == 0)
        rewards -= DELAY_COST * np.minimum(delays / PATIENCE, 1)

        self._earlier_goals[copies] = robots.goals[copies]
        draws = self._random.uniform(copies, len(self.spec.agents))
        for row, robot in np.argwhere(robots.cells[copies] == robots.goals[copies]).tolist():
            copy = copies[row]
            self._reached[copy] += 1
            self._aim(copy, robot, next_goal(robots.distances[copy, robot], draws[row, robot]))
        seen = self._observation(copies)
        over = seen.alive & (self._lengths[copies, None] + 1 >= self._steps)
        seen.alive &= ~over
        return TimeStep(seen, rewards, terminated=np.zeros_like(over), truncated=over)

    def _move(self, copies: np.ndarray, actions: np.ndarray, cells: np.ndarray) -> None:
        robots = self._robots
        robots.cells[copies] = cells
        robots.last_actions[copies] = actions
        costs = self._costs(copies)
        robots.delays[copies] = np.where(costs < robots.least_costs[copies], 0, robots.delays[copies] + 1)
        robots.least_costs[copies] = np.minimum(robots.least_costs[copies], costs)

    def _aim(self, copy: int, robot: int, goal: int) -> None:
        robots = self._robots
        robots.goals[copy, robot] = goal
        find_costs(self._walls[copy], self._moves, self._no_tolls, goal, robots.distances[copy, robot])
        find_costs(self._walls[copy], self._moves, self._tolls[copy], goal, robots.costs[copy, robot])
        robots.least_costs[copy, robot] = robots.costs[copy, robot, robots.cells[copy, robot]]
        robots.delays[copy, robot] = 0

    def _costs(self, copies: np.ndarray) -> np.ndarray:
        """[copy, robot]: of what is left of each robot's route."""
        return self._robots.costs[copies[:, None], np.arange(len(self.spec.agents)), self._robots.cells[copies]]

    def _floor(self, copy: int) -> Floor:
        return Floor(self._walls[copy], self._moves, self._tolls[copy], self._depths[copy])

    def _observation(self, copies: np.ndarray) -> Observation:
        seen = self.spec.blank(len(copies))
        masks = seen.masks[:, :, 0]
        features = np.zeros((*masks.shape, FEATURES), np.float32)
        claims = np.zeros((*masks.shape, 2), np.int64)
        for row, copy in enumerate(copies.tolist()):
            robots = Robots(*(part[copy] for part in self._robots))
            sense(self._floor(copy), robots, features[row], claims[row], masks[row])
        if self.spec.has_claims:
            seen.leaves = (seen.leaves[0], claims, features, masks[..., None].astype(np.float32))
        else:
            seen.leaves[0][:] = np.concatenate([masks, features.reshape(*seen.alive.shape, -1)], -1)
        seen.alive[:] = True
        seen.positions[:] = self._at(self._robots.cells[copies])[..., : self.spec.position_size]
        return seen

    def _at(self, cells: np.ndarray) -> np.ndarray:
        """[..., row and column], on the map without its border."""
        return np.stack(np.divmod(cells, self._shape[1]), -1) - 1

    def infos(self, copy: int) -> Mapping:
        """Each robot's `position` and `goal`, and the whole team's `goals_per_step` so far."""
        places = self._at(np.stack([self._robots.cells[copy], self._robots.goals[copy]], 1)).tolist()
        pairs = zip(self.spec.agents, places, strict=True)
        infos: dict = {agent: {"position": tuple(place), "goal": tuple(goal)} for agent, (place, goal) in pairs}
        return infos | dict(super().infos(copy))

    def figures(self, copies: np.ndarray) -> Figures:
        return {"goals_per_step": self._reached[copies] / np.maximum(self._lengths[copies], 1)}

    def _state_arrays(self) -> dict[str, np.ndarray]:
        floor = {"walls": self._walls, "tolls": self._tolls, "depths": self._depths}
        rest = {"earlier_goals": self._earlier_goals, "reached": self._reached, "random": self._random.counters}
        return floor | self._robots._asdict() | rest

    def pose(self, copy: int) -> np.ndarray:
        cells = self._robots.cells[copy]
        earlier = cells - self._moves[self._robots.last_actions[copy]]
        places = self._at(np.stack([cells, self._robots.goals[copy], earlier, self._earlier_goals[copy]]))
        return np.concatenate([[self._lengths[copy], self._reached[copy]], places.ravel()])

    def painter(self, copy: int) -> Callable[..., np.ndarray]:
        walls = self._walls[copy].reshape(self._shape)
        rows, columns = np.argwhere(~walls).max(0)
        return functools.partial(paint, walls[1 : rows + 1, 1 : columns + 1].copy(), self.spec.agents)

    def render(self, copy: int = 0) -> np.ndarray:
        return self.painter(copy)(self.pose(copy))
