"""The traffic junction: cars that cannot see each other must talk, or crash.

Sukhbaatar et al. (2016), arXiv:1605.07736, at the sizes of Singh et al. (2019), arXiv:1812.09755.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from gymnasium import spaces

from marl.batches import as_type
from marl.envs.batched import BatchedEnv, BatchOptions, TimeStep, fraction, switch, whole_number
from marl.envs.figures import Figures
from marl.envs.spec import EnvSpec, Observation
from marl.envs.streams import Streams
from marl.errors import UsageError
from marl.tasks.games.board import Board, counted, level_of, spread, views
from marl.tasks.games.game import colour_of

DRIVE = 0  # the action that advances
FREE = -1  # the route of a slot with no car in it
AGE_COST = 0.01
CRASH_COST = 10.0
GRASS = "#dfeacf"
ROAD = "#4a525c"
PAINT = "#c8ccd1"
ALARM = "#ff3b30"


class Level(NamedTuple):
    size: int
    cars: int
    steps: int
    arrival_rate: float
    rows: dict[int, int]  # of the lanes, with their directions: 1 is east
    columns: dict[int, int]  # 1 is south
    choices: int  # junctions at which a route may turn


LEVELS = {
    "easy": Level(7, 5, 20, 0.3, {3: 1}, {3: 1}, 0),
    "medium": Level(14, 10, 40, 0.2, {6: -1, 7: 1}, {6: 1, 7: -1}, 1),
    "hard": Level(18, 20, 80, 0.05, {4: -1, 5: 1, 12: -1, 13: 1}, {4: 1, 5: -1, 12: 1, 13: -1}, 2),
}


def routes_of(level: Level) -> list[list[list[int]]]:
    """Return the cells of each route, grouped by the entry where it starts."""
    lanes = (level.columns, level.rows)  # lanes[axis] run along that axis
    last = level.size - 1

    def onward(cell: tuple[int, int], axis: int, choices: int, passed: tuple | None) -> Iterator[list[int]]:
        """`passed` is the junction at which the route last chose."""
        if not (0 <= cell[0] <= last and 0 <= cell[1] <= last):
            yield []
            return
        here = (cell[0] // 2, cell[1] // 2)
        crossing = cell[axis] in lanes[1 - axis]
        undecided = crossing and choices and here != passed
        ahead = _moved(cell, axis, lanes[axis][cell[1 - axis]])
        # Going on is a choice too, once the junction has no other lane to turn into.
        goes_on = (choices - 1, here) if undecided and ahead[axis] not in lanes[1 - axis] else (choices, passed)
        rests = list(onward(ahead, axis, *goes_on))
        if undecided:
            rests += onward(_moved(cell, 1 - axis, lanes[1 - axis][cell[axis]]), 1 - axis, choices - 1, here)
        yield from ([cell[0] * level.size + cell[1], *rest] for rest in rests)

    starts = [(axis, lane, 0 if way > 0 else last) for axis in (1, 0) for lane, way in lanes[axis].items()]
    return [list(onward((lane, end) if axis else (end, lane), axis, level.choices, None)) for axis, lane, end in starts]


def _moved(cell: tuple[int, int], axis: int, way: int) -> tuple[int, int]:
    row, column = cell
    return (row + way, column) if axis == 0 else (row, column + way)


class Junction(BatchedEnv):
    """An agent is a slot, which one car after another takes.

    With `claims`, a car claims the cell that it would be in. Action 0 then brakes, since it is the fallback.
    """

    may_be_empty = reuses_names = True

    def __init__(
        self,
        options: BatchOptions,
        difficulty: str = "easy",
        vision: int = 0,
        arrival_rate: float | None = None,
        n_agents: int | None = None,
        max_cycles: int | None = None,
        claims: bool = False,
    ) -> None:
        self._level = level = level_of(LEVELS, difficulty)
        cars = whole_number("n_agents", level.cars if n_agents is None else n_agents, 1, 1000)
        self._steps = whole_number("max_cycles", level.steps if max_cycles is None else max_cycles, 1)
        self._rate = fraction("arrival_rate", level.arrival_rate if arrival_rate is None else arrival_rate)
        if not self._rate:
            raise UsageError("arrival_rate must be above 0, or no car would ever come.")
        by_entry = routes_of(level)
        routes = [route for own in by_entry for route in own]
        self._entries = len(by_entry)
        self._route_lengths = np.array([len(route) for route in routes])
        self._routes = np.array([route + route[-1:] * (self._route_lengths.max() - len(route)) for route in routes])
        self._views = views(level.size, whole_number("vision", vision, 0, 5))
        self._road = np.unique(self._routes)
        # For a cell, a one-hot of the road cell that it is, if any; and after that, its count of cars.
        self._looks = np.zeros((level.size**2 + 1, len(self._road) + 1), np.float32)
        self._looks[self._road, np.arange(len(self._road))] = 1
        self._has_claims = switch("claims", claims)
        seen: spaces.Space = spaces.Box(0, cars, (2 + self._views.shape[1] * self._looks.shape[1],), np.float32)
        if claims:
            seen = spaces.Dict({"car": seen, "claims": spaces.Box(-1, level.size**2, (2, 1), np.int64)})
        spec = EnvSpec.of(
            {f"car_{index}": (seen, spaces.Discrete(2)) for index in range(cars)},
            position_size=2 if options.positions else 0,
            state_size=len(self._road) if options.state else 0,
            fps=4,
        )
        super().__init__(spec, options)
        self._random = Streams(self.copies)
        self._route, self._place, self._age, self._last_action = np.zeros((4, self.copies, cars), np.int64)
        self._crashed = np.zeros(self.copies, bool)
        self._crashed_under_way = np.zeros(self.copies, bool)
        self._delivered = np.zeros(self.copies, np.int64)

    def _begin(self, copies: np.ndarray, seeds: np.ndarray) -> Observation:
        self._random.seed(copies, seeds)
        self._route[copies] = FREE
        self._crashed[copies] = self._crashed_under_way[copies] = False
        self._delivered[copies] = 0
        return self._blank(len(seeds))

    def _advance(self, copies: np.ndarray, actions: np.ndarray) -> TimeStep:
        route = self._route[copies]
        moves = as_type(1 - actions[..., 0] if self._has_claims else actions[..., 0], "int64")
        place = self._place[copies] + (moves == DRIVE)
        age = self._age[copies] + 1
        left = (route != FREE) & (place == self._route_lengths[route])
        route = self.xp.where(left, FREE, route)
        stayed = route != FREE
        route = self._with_new_cars(route, self._random.uniform(copies, 3 * self._entries))
        place = place * stayed
        age = age * stayed
        moves = moves * stayed
        present = route != FREE
        cells = self._routes[route, place]
        cars = counted(cells, present, len(self._looks))
        crashing = present & (cars[self._range(len(cars))[:, None], cells] > 1)

        self._route[copies] = route
        self._place[copies] = place
        self._age[copies] = age
        self._last_action[copies] = moves
        self._crashed[copies] |= crashing.any(1)
        self._crashed_under_way[copies] |= (crashing & (place > 0)).any(1)
        self._delivered[copies] += left.sum(1)
        seen = self._observation(route, moves, cells, cars)
        if self._has_claims:
            seen.leaves[1][..., 0] = self._claims(route, place)
        over = self._lengths[copies] + 1 >= self._steps
        seen.alive &= ~over[:, None]
        rewards = -(AGE_COST * age + CRASH_COST * crashing) * stayed
        return TimeStep(seen, rewards, left, stayed & over[:, None], over)

    def _with_new_cars(self, route: np.ndarray, draws: np.ndarray) -> np.ndarray:
        """Return `route` with the cars that arrive.

        Each entry has three `draws`: whether one comes, its slot and its route.
        """
        per_entry = len(self._routes) // self._entries
        comes = draws[:, 0::3] < self._rate
        ways = as_type(draws[:, 2::3] * per_entry, "int64")
        for entry in range(self._entries):
            free = (route == FREE).cumsum(1)
            slot = as_type(draws[:, 3 * entry + 1] * free[:, -1], "int64")[:, None]  # among the free
            taken = comes[:, entry, None] & (route == FREE) & (free == slot + 1)
            route = self.xp.where(taken, entry * per_entry + ways[:, entry, None], route)
        return route

    def _observation(self, route: np.ndarray, moves: np.ndarray, cells: np.ndarray, cars: np.ndarray) -> Observation:
        seen = self._blank(len(route))
        outside = len(self._looks) - 1
        seen.alive[:] = present = route != FREE
        visible = self.xp.where(present[..., None], self._views[cells], outside)  # [copy, car, visible cell]
        looks = self._looks[visible]
        own = seen.leaves[0]
        looks[..., -1] = cars[self._range(len(cars))[:, None, None], visible]
        own[..., 0] = moves
        own[..., 1] = route * present / (len(self._routes) - 1)
        own[..., 2:] = looks.reshape(*route.shape, -1)
        seen.masks[:] = present[..., None, None]
        if self.spec.position_size:
            seen.positions[:] = self._at(cells) * present[..., None]
        if self.spec.state_size:
            seen.global_state[:] = cars[:, self._road]
        return seen

    def _claims(self, route: np.ndarray, place: np.ndarray) -> np.ndarray:
        """[copy, car, action]: each cell plus 1, or 0 for none. Of cars that share a cell, only the first holds it."""
        is_leaving = place + 1 >= self._route_lengths[route]
        here = (1 + self._routes[route, place]) * (route != FREE)
        ahead = (1 + self._routes[route, np.where(is_leaving, place, place + 1)]) * ((route != FREE) & ~is_leaving)
        is_held = np.tril(here[:, :, None] == here[:, None], -1).any(2)
        return np.stack([here * ~is_held, ahead], -1)

    def figures(self, copies: np.ndarray) -> Figures:
        """A car that arrives on top of another crashes whatever it does. Any other crash is under way."""
        figures = {"crash_free": ~self._crashed[copies], "delivered": self._delivered[copies]}
        return figures | ({"crash_free_under_way": ~self._crashed_under_way[copies]} if self._has_claims else {})

    def _state_arrays(self) -> dict[str, np.ndarray]:
        cars = {"route": self._route, "place": self._place, "age": self._age, "last_action": self._last_action}
        cars |= {"crashed_under_way": self._crashed_under_way} if self._has_claims else {}
        return cars | {"random": self._random.counters, "crashed": self._crashed, "delivered": self._delivered}

    def _at(self, cells: np.ndarray) -> np.ndarray:
        return self.xp.stack([cells // self._level.size, cells % self._level.size], -1)

    def render(self, copy: int = 0) -> np.ndarray:
        level = self._level
        cars = np.flatnonzero(self._route[copy] != FREE).tolist()
        verdict = "there has been a crash" if self._crashed[copy] else "no crash"
        title = (
            f"junction   step {self._lengths[copy]} of {self._steps}   {self._delivered[copy]} delivered   {verdict}"
        )
        board = Board(level.size, title, GRASS)
        for middle in self._at(self._road):
            board.box(middle, 0.5, ROAD)
        for axis, (lanes, crossing) in enumerate(itertools.permutations((level.columns, level.rows))):
            between = [lane + 0.5 for lane in lanes if lane + 1 in lanes]
            for across, along in itertools.product(between, range(level.size) - crossing.keys()):
                dash = np.array([[along - 0.25, across], [along + 0.25, across]])
                board.line(dash[:, ::-1] if axis else dash, PAINT, 0.05)

        routes = self._route[copy, cars]
        places = self._place[copy, cars]
        cells = self._routes[routes, places]
        for car, route, place in zip(cars, routes, places, strict=True):  # the next few cells, so that turns show
            board.line(self._at(self._routes[route, place : place + 4]), colour_of(car), 0.09)
        for car, route, place, offset in zip(cars, routes, places, spread(cells), strict=True):
            middle = self._at(self._routes[route, place]) + offset
            heading = np.diff(self._at(self._routes[route, max(place - 1, 0) :][:2]), axis=0)[0]
            if self._last_action[copy, car] != DRIVE:
                board.box(middle - 0.42 * heading, np.where(heading, 0.08, 0.3), ALARM, 0.04)
            board.box(middle, np.where(heading, 0.42, 0.34), colour_of(car), 0.14)
            board.label(middle, car)
        for middle in self._at(np.flatnonzero(np.bincount(cells) > 1)):
            board.ring(middle, 0.85, ALARM, 0.12)
        return board.pixels()
