"""Preallocated replay that stores each observation once, and rebuilds histories when it samples."""

import contextlib
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch

from marl.batches import Array, Batch, as_tensors, as_type, in_numpy, leaves_of, library_of, map_arrays, take
from marl.envs.spec import EnvSpec, Observation
from marl.errors import UsageError, say
from marl.policy.inputs import ActorInput, History
from marl.processes import free_memory
from marl.rollout.rollout import BurnIn, Rollout, Transitions
from marl.state import restored, state_of

Rows = TypeVar("Rows")
CPU = torch.device("cpu")
MOST_DRAWS = 200  # a sample that is still empty then adds nothing to a loss


@dataclass
class _Rows(Batch):
    seen: Observation
    actions: Array
    rewards: Array
    bonuses: Array
    added_rewards: dict[str, Array]
    terminated: np.ndarray
    truncated: np.ndarray
    member: Array  # of an ensemble, or None
    costs: Array  # or None


class Replay:
    """A ring of rows for each copy. What followed a step is simply the copy's next row.

    An episode's last observation gets a row in which nobody is alive. That row is never sampled, and no
    history or return reaches across it. The row at a copy's cursor holds what the copy sees now.

    On any device but the CPU the rows are tensors there, and sampling reads nothing back. Where to sample is
    drawn on the host, which keeps the cursors and knows the rows in which anybody is alive.
    """

    def __init__(
        self,
        spec: EnvSpec,
        size: int,
        copies: int,
        depth: int,
        n_step: int,
        device: torch.device = CPU,
        expected: int | None = None,
        added_rewards: Sequence[str] = (),
        members: int = 0,
        costs: int = 0,
    ) -> None:
        """It starts with room for the `expected` steps, and grows to its `size` before it forgets any."""
        self._spec = spec
        self._device = device
        self.depth = depth
        self.n_step = n_step
        self._added = added_rewards  # their names
        self._members = members
        self._costs = costs
        self._remembered = spec.observation_layout.remembered
        self.has_turns = False  # an agent has waited in some row
        self._longest = size // copies
        least = depth + n_step + 3
        if self._longest < least:
            raise UsageError(f"--replay-size must be at least {least * copies} for {copies} copies.")
        self.length = min(self._longest, int(1.25 * (expected or size) / copies) + least)
        self._cursors = np.zeros(copies, np.int64)  # rows ever written in each copy
        # Saving passes through main memory, so that needs the room too.
        rows = self.length * copies
        free = free_memory()
        needs = f"A replay of {rows:,} steps needs {self._bytes_for(self.length) / 2**30:.1f} GiB"
        if self._bytes_for(self.length) > free:
            advice = f"Lower --replay-size to {int(rows * free / self._bytes_for(self.length) / 2):,} or so."
            raise UsageError(f"{needs}, and {free / 2**30:.1f} GiB is free. {advice}")
        try:
            self._rows = self._allocated(self.length)
        except torch.OutOfMemoryError:
            raise UsageError(f"{needs}, more than {device} has free. Lower --replay-size.") from None
        self._is_occupied = np.zeros(rows, bool)

    @property
    def bytes_in_use(self) -> int:
        return _bytes(self._in_use())

    @property
    def is_empty(self) -> bool:
        return not self._cursors.any()

    def add(self, rollout: Rollout) -> None:
        trajectory = rollout.trajectory
        copies, ended, needs_bootstrap = in_numpy((trajectory.copies, trajectory.ended, trajectory.needs_bootstrap))
        self.has_turns = self.has_turns or bool(trajectory.inputs.waiting.any())
        widths = 1 + ended  # rows that each decision takes
        offsets = np.cumsum(widths) - widths
        places = self._cursors[copies] + offsets - offsets[np.searchsorted(copies, copies)]
        self._make_room(int(places.max(initial=0)) + 2)
        np.add.at(self._cursors, copies, widths)
        # A batch can be longer than the ring. Its oldest rows must not land on top of its newest.
        oldest = self._cursors[copies] - self.length + 1
        # Next inputs first: where the episode goes on, the next decision then fills in the same row.
        kept = (places + 1 >= oldest)[needs_bootstrap]
        following = self._index(copies, places + 1)[needs_bootstrap]
        self._write(self._rows.seen, following, rollout.next_inputs, kept)
        rows = _Rows(
            trajectory.inputs,
            trajectory.actions,
            trajectory.rewards,
            trajectory.bonuses,
            trajectory.added_rewards,
            trajectory.terminated,
            trajectory.truncated,
            trajectory.inputs.member,
            trajectory.costs,
        )
        self._write(self._rows, self._index(copies, places), rows, places >= oldest)

    def _write(self, into: Batch, places: np.ndarray, rows: Batch, kept: np.ndarray) -> None:
        rows = in_numpy(rows) if self._device == CPU else self._placed(rows)
        into[self._placed(places[kept])] = rows if kept.all() else rows[np.flatnonzero(kept)]
        self._note_occupied(places[kept])

    def _note_occupied(self, rows: np.ndarray) -> None:
        self._is_occupied[rows] = in_numpy(take(self._rows.seen.alive, self._placed(rows)).any(1))

    def _note_all_occupied(self) -> None:
        self._is_occupied = np.zeros(self.length * len(self._cursors), bool)
        occupied = in_numpy(self._in_use().seen.alive.any(2))  # [copy, place]
        self._is_occupied.reshape(len(self._cursors), -1)[:, : occupied.shape[1]] = occupied

    def cut(self, copies: np.ndarray | None = None) -> None:
        """End the episodes in progress as a time limit would, because their copies are about to start anew."""
        self._make_room(int(self._cursors.max()) + 1)
        rows = self._rows
        copies = np.arange(len(self._cursors)) if copies is None else copies
        going_on = self._is_occupied[self._index(copies, self._cursors[copies] - 1)]
        copies = copies[(self._cursors[copies] > 0) & going_on]
        last = self._index(copies, self._cursors[copies] - 1)
        now = self._index(copies, self._cursors[copies])
        rows.truncated[last] |= rows.seen.alive[last] & rows.seen.alive[now]
        rows.seen.alive[now] = False
        self._is_occupied[now] = False
        self._cursors[copies] += 1

    def state_dict(self) -> dict[str, Any]:
        facts = {"length": self.length, "has_turns": bool(self.has_turns)}
        return facts | {"cursors": self._cursors, "rows": state_of(self._in_use().numpy())}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """From a longer ring, it keeps the newest rows."""
        length = state["length"]
        reach = int(state["cursors"].max())
        self.has_turns = state["has_turns"]
        if reach + self.depth + 1 < length:
            self._make_room(reach)
        else:  # it has begun to forget, so its rows lie where that length put them
            self._longest = min(self._longest, length)
            self._resize(self._longest)
        restored(self._cursors, state["cursors"])
        if length == self.length or reach < min(length, self.length):
            restored(self._in_use(), state["rows"])
        else:
            self._load_newest(state["rows"], length)
        self._note_all_occupied()

    def _load_newest(self, rows: dict[str, Any], length: int) -> None:
        for copy, cursor in enumerate(self._cursors.tolist()):
            places = np.arange(max(0, cursor + 1 - self.length), cursor + 1)
            newest = self._blank_rows(len(places))
            restored(newest, map_arrays(operator.itemgetter((copy, places % length)), rows))
            self._rows[self._index(np.array(copy), places)] = self._placed(newest)

    def wind_back(self, cursors: np.ndarray) -> bool:
        """Forget the rows since then, and return True. A ring that has gone round has overwritten what it had."""
        can = int(self._cursors.max()) + self.depth + 1 < self.length
        if can:
            self._cursors[:] = cursors
        return can

    def _make_room(self, cursor: int) -> None:
        """For a copy to come this far with its first row's history still blank."""
        needed = cursor + self.depth + 2
        if self.length < min(needed, self._longest):
            length = min(max(needed, self.length * 3 // 2), self._longest)
            with contextlib.suppress(torch.OutOfMemoryError):
                if self._bytes_for(length) <= free_memory():
                    self._resize(length)
            if self.length < length:
                say(f"Memory is short, so replay stays at {self.length * len(self._cursors):,} steps.")
                self._longest = self.length

    def _resize(self, length: int) -> None:
        """Only before any row has been overwritten."""
        if length != self.length:
            old = self._in_use()
            self._rows = self._allocated(length)
            self.length = length
            self._in_use()[:] = old
            self._note_all_occupied()

    def _allocated(self, length: int) -> _Rows:
        count = length * len(self._cursors)
        if self._device == CPU:
            return self._blank_rows(count)
        return self._placed(self._blank_rows(1)).map(lambda row: row.new_zeros(count, *row.shape[1:]))

    def _bytes_for(self, length: int) -> int:
        return length * len(self._cursors) * _bytes(self._blank_rows(1))

    def _blank_rows(self, count: int) -> _Rows:
        shape = (count, len(self._spec.agents))
        return _Rows(
            seen=self._spec.blank(count),
            actions=np.zeros((*shape, self._spec.layout.width), np.float32),
            rewards=np.zeros(shape, np.float32),
            bonuses=np.zeros(shape, np.float32),
            added_rewards={name: np.zeros(shape, np.float32) for name in self._added},
            terminated=np.zeros(shape, bool),
            truncated=np.zeros(shape, bool),
            member=np.zeros((*shape, self._members), np.float32) if self._members else None,
            costs=np.zeros((*shape, self._costs), np.float32) if self._costs else None,
        )

    def _placed(self, batch: Rows) -> Rows:
        return batch if self._device == CPU else as_tensors(batch, self._device)

    def _in_use(self) -> _Rows:
        """Each copy's rows, not copied, as far as any has been written."""
        reach = int(self._cursors.max()) + 1
        return self._rows.map(lambda array: array.reshape(len(self._cursors), self.length, *array.shape[1:])[:, :reach])

    def sample(self, count: int, rng: np.random.Generator) -> Transitions:
        """It draws again where nobody was there to act, as in an episode's last observation."""
        copies, places = np.zeros((2, count), np.int64)
        missing = np.arange(count)
        oldest = self._oldest()
        for _ in range(MOST_DRAWS):
            copies[missing], places[missing] = drawn = self._draw(len(missing), oldest, rng)
            missing = missing[~self._is_occupied[self._index(*drawn)]]
            if not len(missing):
                break
        return self.transitions(*self._placed((copies, places)))

    def sample_sequences(self, sequences: int, length: int, burn_in: int, rng: np.random.Generator) -> Transitions:
        """They run on across episodes, and may hang over either end of a ring, so that every step is as likely."""
        oldest = self._oldest()
        # A history of pictures is remade from the rows before, so the first rows that the ring has are for that alone.
        remade = (oldest > 0) & bool(self._spec.convolved and self.depth)
        first_starts = np.where((self._cursors > oldest) & ~remade, oldest - length + 1, oldest)
        copy, start = self._placed(self._draw(sequences, first_starts, rng))
        places = (start + self._range(burn_in + length)[:, None] - burn_in).ravel()
        copies = library_of(copy).tile(copy, (burn_in + length,))
        first = burn_in * sequences
        steps_left = length - self._range(length * sequences) // sequences
        batch = self.transitions(copies[first:], places[first:], steps_left)
        before = self._inputs(copies[:first], places[:first])
        before.history.filled = before.history.filled & (self._placed(oldest)[copies] <= places)[:first, None, None]
        oldest, cursors = self._placed((np.maximum(oldest - self.depth * remade, 0), self._cursors))
        stored = ((oldest[copies] <= places) & (places < cursors[copies]))[:, None]
        has_past = (oldest[copies] < places)[:, None]
        for inputs, rows in ((before, slice(first)), (batch.inputs, slice(first, None))):
            inputs.alive &= stored[rows]
            inputs.continues &= has_past[rows]
        later_steps = (batch.acted.any(2).sum(1) - 1).clip(0)
        batch.burn_in = BurnIn(sequences, before, later_steps)
        return batch

    def transitions(self, copies: Array, places: Array, most: Array = None) -> Transitions:
        """Each sums up to `n_step` rewards, and no more than its `most`."""
        rows = self._rows
        sample = self._range(len(copies))
        ahead = places[:, None] + self._range(self.n_step + 1)
        window = self._index(copies[:, None], ahead)  # [sample, n_step + 1]
        alive = take(rows.seen.alive, window)
        steps = window[:, :-1]
        truncated = take(rows.truncated, steps)
        # All agents bootstrap from one row, so a sample stops at the first truncation of any of them.
        stops = truncated.any(2) | ~alive[:, 1:].any(2) | (ahead[:, 1:] == self._placed(self._cursors)[copies, None])
        stops[:, -1] = True
        last = _first(stops) if most is None else _first(stops).clip(max=most - 1)
        acted = alive[:, :-1] & (self._range(self.n_step) <= last[:, None])[..., None]
        terminated = take(rows.terminated, steps)
        counted = acted | False
        counted[:, 1:] &= ~terminated[:, :-1]
        counted = _unbroken(counted)

        cut_off = truncated[sample, last]
        is_later = (self._range(self.n_step) > 0)[:, None]
        next_inputs = self._inputs(copies, places + last + 1)
        if self._device != CPU or cut_off.any():
            next_inputs = next_inputs.with_no_more_past(*self._extent_of_past(copies, places + last), cut_off)
        inputs = self._inputs(copies, places)
        next_inputs.member = inputs.member  # the row after an episode, or at a cursor, has none of its own
        return Transitions(
            inputs=inputs,
            actions=take(rows.actions, steps[:, 0]),
            rewards=take(rows.rewards, steps),
            bonuses=take(rows.bonuses, steps),
            added_rewards={name: take(each, steps) * is_later for name, each in rows.added_rewards.items()},
            acted=acted,
            counted=counted,
            next_inputs=next_inputs,
            bootstraps=counted[sample, last] & ~terminated[sample, last],
            truncated=cut_off,
            costs=None if rows.costs is None else take(rows.costs, steps),
        )

    def _oldest(self) -> np.ndarray:
        """[copy]: the first row whose history is still whole."""
        return np.maximum(self._cursors - self.length + 1 + self.depth, 0)

    def _draw(self, count: int, first: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Copies and places, uniformly from each copy's `first` row up to its cursor."""
        ends = np.cumsum(self._cursors - first)
        picks = rng.integers(ends[-1], size=count)
        copies = np.searchsorted(ends, picks, side="right")
        return copies, self._cursors[copies] - (ends[copies] - picks)

    def _inputs(self, copies: Array, places: Array) -> ActorInput:
        rows = self._rows
        now = rows.seen[self._index(copies, places)]
        continues = self._were_there(copies, places, 1)[:, 0]
        member = None if rows.member is None else take(rows.member, self._index(copies, places))
        if self.has_turns and self.depth:
            return ActorInput.of(now, self._own_turns(copies, places, now.alive), continues, member)

        past = self._index(copies[:, None], places[:, None] - 1 - self._range(self.depth))  # [sample, depth]
        leaves = tuple(take(leaf, past) for leaf in rows.seen.leaves[: self._remembered])
        filled = continues[:, None] if self.depth == 1 else self._were_there(copies, places, self.depth)
        history = History(leaves, take(rows.actions, past), take(rows.rewards, past), filled | False)
        return ActorInput.of(now, history.map(lambda array: array.swapaxes(1, 2)), continues, member)

    def _extent_of_past(self, copies: Array, places: Array) -> tuple[Array, Array]:
        """The `history.filled` and the `continues` of those inputs, without the cost of the rest."""
        if self.has_turns and self.depth:
            inputs = self._inputs(copies, places)
            return inputs.history.filled, inputs.continues
        there = self._were_there(copies, places, max(self.depth, 1))
        return there[:, : self.depth].swapaxes(1, 2), there[:, 0]

    def _were_there(self, copies: Array, places: Array, depth: int) -> Array:
        """[sample, depth, agent]: the agent took part in each of the rows before, and in all since."""
        rows = self._rows
        past = self._index(copies[:, None], places[:, None] - 1 - self._range(depth))
        alive_now = take(rows.seen.alive, self._index(copies, places))[:, None]
        # An agent that is there after a termination is a newcomer of the same name.
        return _unbroken(take(rows.seen.alive, past) > (take(rows.terminated, past) & alive_now))

    def _own_turns(self, copies: Array, places: Array, alive: Array) -> History:
        """Each agent walks back by itself, past the rows in which it waited, and gathers what they paid."""
        rows = self._rows
        agents = self._range(alive.shape[1])
        copies = copies[:, None]
        xp = library_of(alive)
        oldest = (self._placed(self._cursors)[copies] - self.length + 1).clip(0)
        at = places[:, None] + 0 * agents
        there = xp.ones_like(alive)  # [sample, agent]
        turns = 0 * (at[..., None] + self._range(self.depth))
        filled = turns > 0
        rewards = as_type(turns, "float32")
        for entry in range(self.depth):
            walking = there | False
            while walking.any():  # nobody knows how long a wait can be, so this alone reads back
                at = at - 1 * walking
                here = self._index(copies, at), agents
                there &= ~walking | ((at >= oldest) & (rows.seen.alive[here] > (rows.terminated[here] & alive)))
                walking &= there
                rewards[..., entry] += xp.where(walking, rows.rewards[here], 0)
                walking &= rows.seen.waiting[here]
            turns[..., entry] = self._index(copies, at)
            filled[..., entry] = there
        own = turns, agents[:, None]
        return History(
            tuple(leaf[own] for leaf in rows.seen.leaves[: self._remembered]), rows.actions[own], rewards, filled
        )

    def _index(self, copies: Array, places: Array) -> Array:
        return copies * self.length + places % self.length

    def _range(self, count: int) -> Array:
        return np.arange(count) if self._device == CPU else torch.arange(count, device=self._device)


def _first(flags: Array) -> Array:
    """Of each row, the first that is true."""
    return as_type(flags, "uint8").argmax(1)


def _unbroken(flags: Array) -> Array:
    """Along the second axis, true until the first that is not."""
    return np.logical_and.accumulate(flags, 1) if isinstance(flags, np.ndarray) else (~flags).cumsum(1) == 0


def _bytes(rows: Batch) -> int:
    return sum(array.nbytes for array in leaves_of(rows) if array is not None)
