"""Turns a collector's decisions, which have a row for every copy, into a trajectory of those that were playing."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from marl import references
from marl.batches import PLAIN, Array, Batch, as_tensors, in_numpy, leaves_of, library_of, map_arrays, take
from marl.config.settings import Code
from marl.envs.batched import TimeStep
from marl.envs.spec import EnvSpec
from marl.errors import RunError, UsageError, in_one_line
from marl.nn import ActorInput
from marl.policy.step import Carry, Percept, Record, Step
from marl.rollout.rollout import Trajectory
from marl.tasks import gait

PACKED_EVERY = 32  # decisions; it bounds the memory that the rows of waiting copies take


class Bonus:
    """What `observation_bonus` adds to each agent's reward, for learning only."""

    def __init__(self, setting: Mapping[str, float] | Code, spec: EnvSpec) -> None:
        self._function: Callable[[Any], Any]
        self._layout = spec.observation_layout
        if isinstance(setting, Mapping):
            weights = np.array([setting.get(str(i), 0) for i in range(spec.observation_size)], np.float32)
            self._function = lambda observations: observations @ weights
        else:
            self._function = references.load(setting)
        self._takes_tensors = self._layout.is_flat and getattr(self._function, "__module__", "") == gait.__name__

    def __call__(self, leaves: Sequence[Tensor], present: Tensor) -> Tensor:
        """[row, agent] from the observations that a decision led to. The function sees them flat, in numpy."""
        if self._takes_tensors and not present.is_cpu:
            return present * self._function(leaves[0])
        return as_tensors(self._checked(*in_numpy((leaves, present))), present.device)

    def _checked(self, leaves: Sequence[np.ndarray], present: np.ndarray) -> np.ndarray:
        shown = self._layout.flat(leaves).view()
        shown.flags.writeable = False  # the policy is about to act on them
        try:
            bonuses = np.asarray(self._function(shown), np.float32)
        except Exception as error:
            raise UsageError(f"--observation-bonus failed on the shape {shown.shape}: {in_one_line(error)}") from error
        if bonuses.shape != present.shape:
            raise UsageError(f"--observation-bonus returned the shape {bonuses.shape}, not {present.shape}.")
        bonuses = np.where(present, bonuses, 0)
        if not np.isfinite(bonuses).all():
            raise RunError("--observation-bonus returned a NaN or an infinity.")
        return bonuses


@dataclass
class _Rows(Batch):
    """Decisions, and what they led to."""

    copies: Array
    playing: Array
    record: Record
    actions: Array
    rewards: Array
    terminated: Array
    truncated: Array
    ended: Array
    next_leaves: tuple[Array, ...]  # only for a bonus
    costs: Array


class Recorder:
    """What no decision waits for is worked out here, for many decisions at a time."""

    def __init__(self, step: Step, copies: Array, bonus: Bonus | None) -> None:
        self._step = step
        self._copies = copies
        self._bonus = bonus
        self._rows: list[_Rows] = []
        self._afterwards: list[tuple[Carry, TimeStep]] = []
        self._packed: list[tuple[Trajectory, ActorInput]] = []

    def add(self, playing: Array, record: Record, carry: Carry, outcome: TimeStep) -> None:
        """`carry` is that after the decision."""
        if len(self._rows) == PACKED_EVERY:
            self._pack(is_last=False)
        next_leaves = () if self._bonus is None else outcome.observation.leaves
        endings = outcome.terminated, outcome.truncated, outcome.ended
        led_to = outcome.rewards, *endings, next_leaves, outcome.costs
        self._rows.append(_Rows(self._copies, playing, record, carry.actions, *led_to))
        self._afterwards.append((carry, outcome))

    def by_copy(self) -> tuple[Trajectory, ActorInput]:
        """The trajectory, and what followed each of its rows that needs a bootstrap."""
        self._pack(is_last=True)
        parts, next_inputs = map(list, zip(*self._packed, strict=True))
        self._packed.clear()
        copies_of_next = [part.copies[part.needs_bootstrap] for part in parts]
        return _sorted(parts, [part.copies for part in parts]), _sorted(next_inputs, copies_of_next)

    def _pack(self, is_last: bool) -> None:
        rows = self._joined(self._rows)
        needs_bootstrap = rows.ended | rows.truncated.any(1)
        needs_bootstrap[-len(self._copies) :] |= is_last
        needs_bootstrap &= rows.playing
        next_inputs = self._next_inputs(rows, needs_bootstrap)
        self._rows = []
        self._afterwards = []
        if not rows.playing.all():
            rows, needs_bootstrap = _picked((rows, needs_bootstrap), np.flatnonzero(in_numpy(rows.playing)))
        record = rows.record
        alive = record.inputs.alive
        trajectory = Trajectory(
            copies=rows.copies,
            inputs=record.inputs,
            state=record.state,
            noise=record.noise,
            commits=record.commits,
            samples=record.samples,
            choices=record.choices,
            actions=rows.actions,
            rewards=self._step.shares(rows.rewards, alive),
            bonuses=torch.zeros_like(rows.rewards) if self._bonus is None else self._bonus(rows.next_leaves, alive),
            added_rewards=record.rewards,
            raw_rewards=rows.rewards,
            terminated=rows.terminated,
            truncated=rows.truncated,
            ended=rows.ended,
            needs_bootstrap=needs_bootstrap,
            deal=record.deal,
            costs=None if rows.costs is None else self._shared(rows.costs, alive),
        )
        self._packed.append((trajectory, next_inputs))

    def _shared(self, costs: Tensor, alive: Tensor) -> Tensor:
        return torch.stack([self._step.shares(each * alive, alive) for each in costs.unbind(2)], 2)

    def _next_inputs(self, rows: _Rows, needs_bootstrap: Tensor) -> ActorInput:
        """What the step would have decided from next, had the episode and the batch gone on."""
        by_decision = in_numpy(needs_bootstrap).reshape(len(self._rows), -1)
        decisions = np.flatnonzero(by_decision.any(1)).tolist() or [0]
        needed = np.flatnonzero(by_decision[decisions])
        carry, outcome = _picked(self._joined([self._afterwards[decision] for decision in decisions]), needed)
        before = rows.record.inputs
        filled, continues = _picked((before.history.filled, before.continues), np.flatnonzero(by_decision))
        return self._step.inputs(carry, Percept.after(outcome)).with_no_more_past(filled, continues, outcome.truncated)

    def _joined(self, parts: list[Any]) -> Any:
        """Trees as one, of tensors. This is far quicker than walking all the parts in step."""
        columns = (column for column in zip(*map(leaves_of, parts), strict=True) if type(column[0]) not in PLAIN)
        joined = map_arrays(lambda first: library_of(first).concatenate(next(columns)), parts[0])
        return as_tensors(joined, self._step.actor.device)


def _picked(tree: Any, rows: np.ndarray) -> Any:
    first = leaves_of(tree)[0]
    rows = rows if first.is_cpu else as_tensors(rows, first.device)
    return map_arrays(lambda array: take(array, rows), tree)


def _sorted(parts: list[Any], keys: list[Tensor]) -> Any:
    """The batches as one, in order of their rows' keys. Each array is joined in turn, which halves the peak memory."""
    order = np.argsort(in_numpy(torch.cat(keys)), stable=True)
    return map_arrays(lambda *arrays: _picked(torch.cat(arrays), order), *parts)
