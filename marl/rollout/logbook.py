"""Notes each episode's seed, end and figures, and records what is needed to play it again."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from marl.batches import Batch
from marl.envs.batched import BatchedEnv, TimeStep
from marl.envs.figures import Figures
from marl.envs.streams import GOLDEN, scramble
from marl.policy.step import Record
from marl.rollout.listener import NOT_HEARD, Listener
from marl.rollout.tallies import Tallies
from marl.runs.tapes import Tapes

ENDS = (None, "terminated", "truncated", "mixed")  # by two bits: some agent was terminated; some was truncated
UNKNOWN = -1  # the seed of an episode that began before it was being noted
FIRST_ROOM = 32  # steps


@dataclass
class Notes(Batch):
    seeds: np.ndarray  # [episode]
    ends: np.ndarray  # [episode], into ENDS
    opponents: np.ndarray  # [episode, opponent] bool: who played, of those that are a part of the environment
    infos: np.ndarray  # [episode] of None or of dicts: by name, the `sum`, the `mean` and the `final` value

    def sums_of(self, name: str) -> np.ndarray:
        """[episode]: an agent's sum of that figure, which is zero where it never came."""
        return np.array([info[name]["sum"] if info and name in info else 0.0 for info in self.infos])


@dataclass
class Entries(Batch):
    """Of the episodes that have finished, in that order."""

    notes: Notes
    tapes: Tapes | None  # whose numbers, environments and scores are yet to be filled in


def check_of(leaves: Sequence[np.ndarray]) -> np.ndarray:
    """[row]: a byte that nearly any change to those arrays would change. Each copy's depends on its own rows alone."""
    total = np.zeros(len(leaves[0]), np.uint32)
    for leaf in leaves:
        if leaf.size:
            words = np.ascontiguousarray(leaf).reshape(len(leaf), -1).view(f"u{min(leaf.itemsize, 4)}")
            total += np.einsum("rw,w->r", words, _odd_numbers(words.shape[1]))  # for integers, twice as fast as @
    return ((total * np.uint32(0x9E3779B1)) >> 24).astype(np.uint8)


def check_after(timestep: TimeStep) -> np.ndarray:
    return check_of([timestep.rewards, *timestep.observation.leaves])


@functools.cache
def _odd_numbers(count: int) -> np.ndarray:
    return scramble(GOLDEN * np.arange(count, 2 * count, dtype=np.uint64)).astype(np.uint32) | 1


class Logbook:
    def __init__(self, env: BatchedEnv, listener: Listener | None = None) -> None:
        """Without a `listener`, it keeps only notes."""
        self._env = env
        self._listener = listener
        env.notes_figures = True
        agents = len(env.spec.agents)
        self._seeds = np.full(env.copies, UNKNOWN)
        self._ends = np.zeros(env.copies, np.uint8)
        self._steps = np.zeros(env.copies, np.int64)
        self._first_checks = np.zeros(env.copies, np.uint8)
        self._tallies = Tallies(env.copies, agents)
        self._actions = np.zeros((env.copies, FIRST_ROOM, agents, env.spec.layout.flat_width), np.float32)
        self._checks = np.zeros((env.copies, FIRST_ROOM), np.uint8)
        self._finished: list[Entries] = []
        self._tickets: list[np.ndarray] = []

    def begin(self, copies: np.ndarray, leaves: Sequence[np.ndarray], progress: float) -> None:
        self._seeds[copies] = self._env.episode_seeds[copies]
        self._ends[copies] = self._steps[copies] = 0
        self._tallies.begin(copies)
        if self._listener is not None:
            self._first_checks[copies] = check_of(leaves)
            self._listener.follow(progress)
            self._listener.begin(copies)

    def hear(self, record: Record, playing: np.ndarray) -> None:
        if self._listener is not None:
            self._listener.hear(record, playing, self._steps)

    def step(self, copies: np.ndarray, actions: np.ndarray, timestep: TimeStep, figures: Figures) -> None:
        """`actions` are flat."""
        for bit, flags in ((1, timestep.terminated), (2, timestep.truncated)):
            if np.count_nonzero(flags):
                self._ends[copies[flags.any(1)]] |= bit
        self._tallies.add(copies, figures)
        if self._listener is not None:
            steps = self._steps[copies]
            self._make_room(int(steps.max()) + 1)
            self._actions[copies, steps] = actions
            self._checks[copies, steps] = check_after(timestep)
            self._steps[copies] = steps + 1

    def finish(self, copies: np.ndarray, counted: np.ndarray, opponents: np.ndarray) -> None:
        """A figure's sum is the mean over the agents that are `counted` [row, agent]."""
        notes = Notes(self._seeds[copies], self._ends[copies], opponents, self._tallies.infos(copies, counted))
        self._finished.append(Entries(notes, None if self._listener is None else self._tapes(copies)))
        if self._listener is not None:
            self._tickets.append(self._listener.tickets[copies])

    def take(self) -> Entries | None:
        """Call it before the actor's weights change."""
        entries = Entries.concatenate(self._finished) if self._finished else None
        if self._listener is not None:
            talk = self._listener.take(np.concatenate([np.full(0, NOT_HEARD), *self._tickets]))
            if entries is not None and entries.tapes is not None:
                entries.tapes.talk = talk
        self._finished = []
        self._tickets = []
        return entries

    def state_dict(self) -> dict[str, Any]:
        notes = {"seeds": self._seeds, "ends": self._ends, "tallies": self._tallies.state_dict()}
        tapes = self._tapes(self._env.everyone)
        kept = ("lengths", "first_checks", "actions", "checks") if self._listener is not None else ()
        return notes | {name: getattr(tapes, name) for name in kept}

    def load_state_dict(self, state: Mapping[str, Any] | None) -> None:
        """A checkpoint may have none, or no actions. Its episodes in progress can then never be played again."""
        state = state or {}
        self._ends[:] = state.get("ends", 0)
        self._tallies.load_state_dict(state.get("tallies", {}))
        self._seeds[:] = state.get("seeds", UNKNOWN)
        if self._listener is None:
            return
        self._listener.forget()
        if "actions" not in state:
            self._seeds[:] = UNKNOWN
            return
        self._steps[:] = state["lengths"]
        self._first_checks[:] = state["first_checks"]
        self._make_room(int(self._steps.max()))
        taken = np.arange(self._checks.shape[1]) < self._steps[:, None]
        self._actions[taken] = state["actions"]
        self._checks[taken] = state["checks"]

    def _tapes(self, copies: np.ndarray) -> Tapes:
        lengths = np.where(self._seeds[copies] == UNKNOWN, 0, self._steps[copies])
        room = self._checks.shape[1]
        places = np.arange(lengths.sum()) + (copies * room + lengths - lengths.cumsum()).repeat(lengths)
        actions = self._actions.reshape(-1, *self._actions.shape[2:]).take(places, 0)
        blank = np.zeros(len(copies), np.int64)
        talk = np.full(len(copies), None)
        return Tapes(blank, blank, blank, lengths, self._first_checks[copies], talk, actions, self._checks.take(places))

    def _make_room(self, steps: int) -> None:
        while self._checks.shape[1] < steps:
            self._actions = np.concatenate([self._actions, np.zeros_like(self._actions)], 1)
            self._checks = np.concatenate([self._checks, np.zeros_like(self._checks)], 1)
