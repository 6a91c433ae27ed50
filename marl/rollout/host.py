"""An environment that the host steps, as a collector sees it: tensors with a row for every copy, and masks."""

import functools
from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor

from marl.batches import Array, as_tensors, in_numpy
from marl.envs.batched import BatchedEnv, TimeStep
from marl.envs.foreign import ForeignEnv
from marl.envs.spec import Observation
from marl.rollout.opposition import Opposition
from marl.rollout.statistics import EpisodeStatistics


class HostEnv:
    """Only the copies that are asked for do any work. Every other keeps its observation, and is paid nothing."""

    def __init__(
        self, env: BatchedEnv, statistics: EpisodeStatistics, opposition: Opposition | None, device: torch.device
    ) -> None:
        self._env, self._statistics, self._opposition = env, statistics, opposition
        nobody = torch.zeros(env.copies, len(env.spec.agents), dtype=torch.bool, device=device)
        # The user's environment, or opponent, may use torch for itself.
        is_foreign = isinstance(env, ForeignEnv)
        self._own_mode = functools.partial(torch.inference_mode, False) if is_foreign or opposition else nullcontext
        self._nothing = nobody.float(), nobody, nobody, nobody.any(1)

    def reset(self, seen: Observation, which: Tensor) -> Observation:
        copies = in_numpy(which).nonzero()[0]
        new = self._env.begin(copies)
        self._statistics.start(copies)
        return self._merged(new if self._opposition is None else self._opposition.begun(copies, new), copies, seen)

    def in_units(self, actions: Tensor) -> np.ndarray:
        """Encoded actions as `step` takes them."""
        return self._env.spec.layout.to_flat(in_numpy(actions))

    def step(
        self, seen: Observation, actions: np.ndarray, which: Tensor, last: TimeStep | None = None
    ) -> tuple[TimeStep, int]:
        """Also returns how many stepped. The rest keep their endings from `last`, a step of the same decision."""
        copies = in_numpy(which).nonzero()[0]
        endings = self._nothing[1:] if last is None else (last.terminated, last.truncated, last.ended)
        if not len(copies):
            return TimeStep(seen, self._nothing[0], *endings), 0
        actions, present, others = actions.take(copies, 0), in_numpy(seen.alive).take(copies, 0), self._opposition
        with self._own_mode():
            if others is not None:
                actions, present = others.with_their_actions(copies, actions), others.present(copies)
            new = self._env.advance(copies, actions)
            self._statistics.count(copies, present, new)
        new = new if others is None else others.stepped(copies, new)
        pairs = zip((new.terminated, new.truncated, new.ended), endings, strict=True)
        flags = [_scattered(rows, copies, old) if np.count_nonzero(rows) else old for rows, old in pairs]
        rewards = _scattered(new.rewards, copies, self._nothing[0])
        return TimeStep(self._merged(new.observation, copies, seen), rewards, *flags), len(copies)

    def _merged(self, new: Observation, copies: np.ndarray, old: Observation) -> Observation:
        leaves = tuple(_scattered(rows, copies, whole) for rows, whole in zip(new.leaves, old.leaves, strict=True))
        names = ("alive", "masks", "positions", "global_state", "waiting")
        rest = [(getattr(new, name), getattr(old, name)) for name in names]
        return Observation(leaves, *[_scattered(rows, copies, whole) if rows.size else whole for rows, whole in rest])


def _scattered(rows: Array, copies: np.ndarray, old: Tensor) -> Tensor:
    if not old.is_cpu:
        return old.index_copy(0, *as_tensors((copies, rows), old.device))
    if len(rows) == old.shape[0]:
        return torch.from_numpy(rows)
    whole = old.numpy().copy()
    whole[copies] = rows
    return torch.from_numpy(whole)
