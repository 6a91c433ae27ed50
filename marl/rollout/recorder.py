"""Turns a collector's decisions, which have a row for every copy, into a trajectory of those that were playing."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from marl.batches import Array, Batch, in_numpy, leaves_of, library_of, map_arrays, take
from marl.nn import ActorInput, Noise
from marl.policy.memory import State
from marl.policy.step import ActorStep
from marl.rollout.bonus import Bonus
from marl.rollout.rollout import Trajectory

PACKED_EVERY = 32  # decisions; it bounds the memory that the rows of waiting copies take


@dataclass
class Record(Batch):
    """One decision of every copy."""

    playing: Array
    inputs: ActorInput
    state: State
    noise: Noise
    commits: Array
    samples: Array
    actions: Array
    earned: Array
    terminated: Array
    truncated: Array
    next_leaves: tuple[Array, ...]
    ended: Array


class Recorder:
    """Turns records into a trajectory. What no decision waits for is worked out here, many decisions at a time."""

    def __init__(self, step: ActorStep, copies: Tensor, bonus: Bonus | None) -> None:
        self._step, self._copies, self._bonus = step, copies, bonus
        self._records: list[Record] = []
        self._next_inputs: list[ActorInput] = []
        self._packed: list[tuple[Trajectory, ActorInput]] = []

    def add(self, record: Record, next_inputs: ActorInput, cut_off: bool) -> None:
        self._records.append(record)
        self._next_inputs.append(next_inputs)
        if cut_off or len(self._records) == PACKED_EVERY:
            self._pack(cut_off)

    def by_copy(self) -> tuple[Trajectory, ActorInput]:
        if self._records:
            self._pack(cut_off=False)
        rows, next_inputs = map(list, zip(*self._packed, strict=True))
        self._packed.clear()
        copies = [part.copies for part in rows], [part.copies[part.needs_bootstrap] for part in rows]
        return _sorted(rows, copies[0]), _sorted(next_inputs, copies[1])

    def _pack(self, cut_off: bool) -> None:
        rows, copies = _joined(self._records), _for_packing(self._copies.repeat(len(self._records)))
        xp, needs_bootstrap = library_of(copies), rows.ended | rows.truncated.any(1)
        needs_bootstrap[-len(self._copies) :] |= cut_off
        by_decision = (needs_bootstrap & rows.playing).reshape(len(self._records), -1)
        decisions = np.array(in_numpy(by_decision.any(1)).nonzero()[0].tolist() or [0])
        next_inputs = _joined([self._next_inputs[each] for each in decisions])[_places(by_decision[decisions].ravel())]
        cut = _places(by_decision.ravel())
        past = rows.inputs.history.filled[cut], rows.inputs.continues[cut]
        next_inputs = next_inputs.with_no_more_past(*past, rows.truncated[cut])
        self._records, self._next_inputs = [], []
        if not rows.playing.all():
            played = _places(rows.playing)
            rows, copies, needs_bootstrap = rows[played], copies[played], needs_bootstrap[played]
        alive, bonus = rows.inputs.alive, self._bonus
        trajectory = Trajectory(
            copies=copies,
            inputs=rows.inputs,
            state=rows.state,
            noise=rows.noise,
            commits=rows.commits,
            samples=rows.samples,
            actions=rows.actions,
            rewards=_for_packing(self._step.shares(torch.as_tensor(rows.earned), torch.as_tensor(alive))),
            bonuses=xp.zeros_like(rows.earned) if bonus is None else bonus(rows.next_leaves, alive),
            raw_rewards=rows.earned,
            terminated=rows.terminated,
            truncated=rows.truncated,
            ended=rows.ended,
            needs_bootstrap=needs_bootstrap,
        )
        self._packed.append((trajectory, next_inputs))


def _for_packing(tensor: Tensor) -> Array:
    """On the CPU, numpy picks rows at less cost."""
    return tensor.numpy() if tensor.is_cpu else tensor


def _places(flags: Array) -> Array:
    return library_of(flags).where(flags)[0]


def _joined(parts: list[Any]) -> Any:
    """Batches of tensors as one."""
    # This is far quicker than walking all the parts in step.
    columns = (column for column in zip(*map(leaves_of, parts), strict=True) if column[0] is not None)
    return parts[0].map(lambda _: _for_packing(torch.cat(next(columns))))


def _sorted(parts: list[Any], keys: list[Array]) -> Any:
    """The batches as one, in order of their rows' keys. Each array is joined in turn, which halves the peak memory."""
    xp = library_of(keys[0])
    order = xp.argsort(xp.concatenate(keys), stable=True)
    return map_arrays(lambda *arrays: take(xp.concatenate(arrays), order), *parts)
