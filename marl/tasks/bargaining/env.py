"""marl/issues-v0 and marl/deal-or-no-deal-v0. In turn, each side accepts the last offer, or makes its own."""

import os
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from marl.envs.batched import BatchedEnv, BatchOptions, TimeStep, fraction, whole_number
from marl.envs.figures import Figures, FigureSheet
from marl.envs.spec import EnvSpec, Observation
from marl.errors import UsageError
from marl.tasks.bargaining import guessing, scenarios
from marl.tasks.bargaining import side as sides
from marl.tasks.bargaining.drawing import paint
from marl.tasks.bargaining.outsiders import Outsider
from marl.tasks.bargaining.scenarios import Scenario, frontier_of, is_dominated
from marl.tasks.bargaining.side import ACCEPT, ACTIONS, FEATURES, NOTHING, RECEIVED, Clock, Side
from marl.tasks.bargaining.tactics import AGREE, Brief, Tactic, is_a_bargainer

AGENTS = ("first", "second")
SPACE = spaces.Dict(
    {"action_mask": spaces.MultiBinary(ACTIONS), "features": spaces.Box(-1, 1, (FEATURES,), np.float32)}
)
TURNS = (6, 200)  # at least, and at most, where they are drawn
MOST_OUTCOMES = 100_000


class Bargaining(BatchedEnv):
    """Either side may open. Each is paid its utility for what they agree on, or else its reservation value."""

    def __init__(self, options: BatchOptions, outcomes: int, turns: int | None, doubt: float) -> None:
        """The deadline may come early, by up to the share `doubt` of the turns. Nobody knows whether it will."""
        self._given_turns = None if turns is None else whole_number("turns", turns, 2)
        self._doubt = fraction("doubt", doubt)
        pair = SPACE, spaces.Discrete(ACTIONS)
        super().__init__(EnvSpec.of(dict.fromkeys(AGENTS, pair), has_turns=True, fps=4), options)
        self._sides = sides.blank(self.copies, 2, outcomes)
        self._side = [
            [Side(*(part[copy, seat] for part in self._sides)) for seat in range(2)] for copy in range(self.copies)
        ]
        self._seeds, self._opener, self._turns, self._deadline = np.zeros((4, self.copies), np.int64)
        self._agreed = np.zeros(self.copies, bool)
        self._is_over = np.zeros(self.copies, bool)
        self._scenarios: list[Any] = [None] * self.copies  # each follows from its seed
        self._tactics: list[dict[int, Tactic]] = [{} for _ in range(self.copies)]  # by seat

    @abstractmethod
    def _drawn(self, rng: np.random.Generator) -> Scenario: ...

    @abstractmethod
    def _guess_anew(self, copy: int, seat: int, offer: int) -> None:
        """After an offer that this side has not had before, or after NOTHING at the start."""

    def takes_on(self, opponent: Any) -> bool:
        return is_a_bargainer(opponent)

    def hand_over(self, copy: int, seat: int, opponent: Any) -> None:
        rng = np.random.default_rng([self._seeds[copy], 1 + seat])
        brief = Brief(self._scenarios[copy], seat, seat == self._opener[copy], int(self._turns[copy]), rng)
        self._tactics[copy][seat] = opponent(brief) if issubclass(opponent, Tactic) else Outsider(opponent, brief)

    def _begin(self, copies: np.ndarray, seeds: np.ndarray) -> Observation:
        self._seeds[copies] = seeds
        self._agreed[copies] = self._is_over[copies] = False
        for copy, seed in zip(copies.tolist(), seeds.tolist(), strict=True):
            rng = np.random.default_rng(seed)
            self._scenarios[copy] = scenario = self._drawn(rng)
            self._tactics[copy] = {}
            self._opener[copy] = rng.integers(2)
            self._turns[copy] = turns = self._given_turns or round(np.exp(rng.uniform(*np.log(TURNS))))
            self._deadline[copy] = rng.integers(self._earliest(turns), turns + 1)
            for seat, utilities in enumerate(scenario.utilities):
                sides.seat(self._side[copy][seat], utilities)
                self._guess_anew(copy, seat, NOTHING)
        return self._observation(copies, np.zeros_like(copies))

    def _advance(self, copies: np.ndarray, actions: np.ndarray) -> TimeStep:
        turns = self._lengths[copies]
        movers = (self._opener[copies] + turns) % 2
        chosen = actions[np.arange(len(copies)), movers, 0].astype(int)
        rewards = np.zeros((len(copies), 2), np.float32)
        for row, (copy, turn, mover, action) in enumerate(np.stack([copies, turns, movers, chosen], 1).tolist()):
            offer = int(self._side[copy][mover].latest[RECEIVED])
            move = self._move_of(copy, mover, turn, offer, action)
            if move == AGREE:
                self._agreed[copy] = self._is_over[copy] = True
                rewards[row] = self._sides.utilities[copy, :, offer]
            elif move == NOTHING or turn + 1 >= self._deadline[copy]:
                self._is_over[copy] = True
                rewards[row] = self._scenarios[copy].reservations
            else:
                self._offer(copy, mover, move)
        seen = self._observation(copies, turns + 1)
        seen.alive &= ~self._is_over[copies, None]
        seen.waiting &= seen.alive
        return TimeStep(seen, rewards, terminated=~seen.alive, truncated=np.zeros_like(seen.alive))

    def _move_of(self, copy: int, mover: int, turn: int, offer: int, action: int) -> int:
        """An outcome, AGREE or NOTHING. An action that its mask forbids ends the talks."""
        if mover in self._tactics[copy]:
            return int(self._tactics[copy][mover].move(turn, offer))
        outcome = int(self._side[copy][mover].offers[action])
        return AGREE if action == ACCEPT and outcome != NOTHING else outcome

    def _offer(self, copy: int, mover: int, outcome: int) -> None:
        listener = self._side[copy][1 - mover]
        sides.send(self._side[copy][mover], outcome)
        sides.receive(listener, outcome)
        if listener.times_received[outcome] == 1 and 1 - mover not in self._tactics[copy]:
            self._guess_anew(copy, 1 - mover, outcome)

    def _earliest(self, turns: int) -> int:
        return max(2, turns - int(self._doubt * turns))

    def _clock(self, copy: int, turn: int) -> Clock:
        turns = int(self._turns[copy])
        left = max(turns - 1 - turn, 0)
        safe = self._earliest(turns) - 1 - turn
        return Clock((turn + 1) / turns, float(left), float(max(safe, 0)), 0.0 if safe > 0 else 1 / (1 + left))

    def _observation(self, copies: np.ndarray, turns: np.ndarray) -> Observation:
        seen = self.spec.blank(len(copies))
        rows = seen.leaves[0]
        masks = seen.masks[:, :, 0]
        for row, (copy, turn) in enumerate(zip(copies.tolist(), turns.tolist(), strict=True)):
            scenario = self._scenarios[copy]
            clock = self._clock(copy, turn)
            for seat, side in enumerate(self._side[copy]):
                if seat in self._tactics[copy]:
                    masks[row, seat] = True
                else:
                    reservation = float(scenario.reservations[seat])
                    sides.observe(
                        side, len(scenario.outcomes), reservation, clock, rows[row, seat, ACTIONS:], masks[row, seat]
                    )
        rows[..., :ACTIONS] = masks
        seen.alive[:] = True
        seen.waiting[:] = np.arange(2) != (self._opener[copies] + turns)[:, None] % 2
        return seen

    def _utilities(self, copy: int) -> np.ndarray:
        """[side, outcome]"""
        return self._sides.utilities[copy, :, : len(self._scenarios[copy].outcomes)]

    def _last_offer(self, copy: int) -> int:
        last_mover = (self._opener[copy] + self._lengths[copy] - self._is_over[copy]) % 2
        return int(self._sides.latest[copy, last_mover, RECEIVED])

    def _result(self, copy: int) -> np.ndarray:
        """[side]"""
        return (
            self._utilities(copy)[:, self._last_offer(copy)]
            if self._agreed[copy]
            else self._scenarios[copy].reservations
        )

    def infos(self, copy: int) -> Mapping:
        """At the end. The Nash product is that of the two gains over the reservation values."""
        if not self._is_over[copy]:
            return {}
        utilities = self._utilities(copy)
        result = self._result(copy)
        reservations = self._scenarios[copy].reservations
        facts = {
            "agreed": bool(self._agreed[copy]),
            "welfare": float(result.sum()),
            "best_welfare": float(max(utilities.sum(0).max(), reservations.sum())),
            "nash_product": float((result - reservations).clip(0).prod()),
            "best_nash_product": float((utilities - reservations[:, None]).clip(0).prod(0).max()),
        }
        is_optimal = not is_dominated(result[:, None], by=utilities)[0]
        return facts | ({"pareto_optimal": is_optimal} if self._agreed[copy] else {})

    def figures(self, copies: np.ndarray) -> Figures:
        sheet = FigureSheet(self.spec.agents, len(copies))
        for row in np.flatnonzero(self._is_over[copies]).tolist():
            sheet.read(row, self.infos(copies[row]))
        return sheet.figures

    def bargain(self, copy: int) -> dict[str, Any]:
        utilities = self._utilities(copy)
        sent = self._sides.times_sent[copy, :, : utilities.shape[1]] > 0
        points = {
            "frontier": frontier_of(utilities),
            "reservations": self._scenarios[copy].reservations,
            "result": self._result(copy),
        }
        points |= {agent: utilities[:, own] for agent, own in zip(AGENTS, sent, strict=True)}
        return {name: each.astype(float).round(3).tolist() for name, each in points.items()}

    def render(self, copy: int = 0) -> np.ndarray:
        utilities = self._utilities(copy)
        ending = "agreed: {:.3g} and {:.3g}".format(*self._result(copy)) if self._agreed[copy] else "no deal"
        title = f"turn {self._lengths[copy]} of {self._turns[copy]}   {ending * bool(self._is_over[copy])}"
        sent = self._sides.times_sent[copy, :, : utilities.shape[1]] > 0
        reservations = self._scenarios[copy].reservations
        return paint(title, utilities, reservations, sent, self._last_offer(copy), bool(self._agreed[copy]))

    def load_state_dict(self, state: Mapping[str, np.ndarray]) -> None:
        super().load_state_dict(state)
        self._scenarios = [self._drawn(np.random.default_rng(seed)) for seed in self._seeds.tolist()]
        self._waiting[:] = self._observation(self.everyone, self._lengths).waiting

    def _state_arrays(self) -> dict[str, np.ndarray]:
        table = {"scenarios": self._seeds, "opener": self._opener, "turns": self._turns, "deadline": self._deadline}
        return table | {"agreed": self._agreed, "is_over": self._is_over} | self._sides._asdict()


class Issues(Bargaining):
    def __init__(
        self,
        options: BatchOptions,
        issues: int | None = None,
        values: int | None = None,
        turns: int | None = None,
        doubt: float = 0.0,
    ) -> None:
        """Whichever of the first three is not given is drawn for each episode."""
        self._issues = None if issues is None else whole_number("issues", issues, 1, 16)
        self._values = None if values is None else whole_number("values", values, 2)
        fewest = (self._values or scenarios.VALUES[0]) ** (self._issues or 1)
        if fewest > MOST_OUTCOMES:
            raise UsageError(f"Those issues and values make {fewest:,} outcomes, and the limit is {MOST_OUTCOMES:,}.")
        super().__init__(options, max(fewest, scenarios.OUTCOMES[1]), turns, doubt)
        shape = (self._issues or scenarios.ISSUES[1], self._values or scenarios.LONE_VALUES)
        self._counts = np.zeros((self.copies, 2, *shape), np.float32)

    def _drawn(self, rng: np.random.Generator) -> Scenario:
        return scenarios.drawn(rng, self._issues, self._values)

    def _guess_anew(self, copy: int, seat: int, offer: int) -> None:
        guessing.by_frequency(self._side[copy][seat], self._scenarios[copy].outcomes, self._counts[copy, seat], offer)

    def _state_arrays(self) -> dict[str, np.ndarray]:
        return super()._state_arrays() | {"counts": self._counts}


class DealOrNoDeal(Bargaining):
    def __init__(
        self, options: BatchOptions, instances: str | os.PathLike | None = None, turns: int = 10, doubt: float = 0.0
    ) -> None:
        """`instances` is a file in OpenSpiel's format. Without it, an episode draws any that the rules allow."""
        self._instances = scenarios.every_split() if instances is None else scenarios.read_splits(instances)
        super().__init__(options, int((self._instances[:, 0] + 1).prod(1).max()), turns, doubt)

    def _drawn(self, rng: np.random.Generator) -> Scenario:
        pool, *values = self._instances[rng.integers(len(self._instances))]
        return scenarios.split_of(pool, np.array(values))

    def _guess_anew(self, copy: int, seat: int, offer: int) -> None:
        guessing.by_valuation(self._side[copy][seat], self._scenarios[copy], seat)
