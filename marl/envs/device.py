"""A built-in environment on a GPU. Every copy does the work, and a mask says in which it counts."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from marl.batches import as_tensors, in_numpy, leaves_of, where_rows
from marl.envs import streams
from marl.envs.batched import BatchedEnv, TimeStep
from marl.envs.spec import Observation
from marl.errors import RunError

Result = TypeVar("Result")
EVERY_COPY = slice(None)
_GOLDEN, *_FACTORS = np.array([streams.GOLDEN, *streams.FACTORS]).view(np.int64).tolist()
CHECKED_COPIES = 48
CHECKED_AFTER = 30  # steps, by which walkers are on the ground and under their load


class DeviceStreams(streams.Streams):
    """The same numbers from int64, since torch has no unsigned arithmetic."""

    counters: Any

    def __init__(self, counters: Tensor) -> None:
        self.counters = counters

    def seed(self, copies: Any, seeds: Any) -> None:
        self.counters[copies] = _scramble(seeds + _GOLDEN)

    def uniform(self, copies: Any, count: int) -> Any:
        steps = torch.arange(1, count + 1, device=self.counters.device)
        counters = self.counters[copies, None] + _GOLDEN * steps
        self.counters[copies] = counters[:, -1]
        return _shifted(_scramble(counters), 11).double() * 2.0**-53


def _scramble(bits: Tensor) -> Tensor:
    for shift, factor in zip(streams.SHIFTS, (*_FACTORS, 1), strict=True):
        bits = (bits ^ _shifted(bits, int(shift))) * factor
    return bits


def _shifted(bits: Tensor, places: int) -> Tensor:
    return (bits >> places) & (2 ** (64 - places) - 1)


def _signed(values: Any) -> Any:
    return values.view(np.int64) if values.dtype == np.uint64 else values


class DeviceEnv:
    """Takes `env` over, whose arrays become tensors. No call reads anything back, so none can look for a NaN."""

    def __init__(self, env: BatchedEnv, device: torch.device) -> None:
        self._env: Any = env
        self.spec = env.spec
        self.copies = env.copies
        self.is_coarse = env.is_coarse
        self._dtypes = {name: array.dtype for name, array in env._all_state().items()}
        self._chosen = torch.ones(env.copies, dtype=torch.bool, device=device)
        for name, part in vars(env).items():
            if isinstance(part, np.ndarray):
                setattr(env, name, as_tensors(part.copy(), device))
            elif isinstance(part, streams.Streams):
                setattr(env, name, DeviceStreams(as_tensors(_signed(part.counters), device)))
            elif hasattr(part, "on_device"):
                setattr(env, name, part.on_device(self._chosen))
        env.blank = env.spec.blank(env.copies).to(device)
        layout = env.spec.layout
        self._units = as_tensors((layout.source, layout.scale, layout.shift), device)
        self.state: dict[str, Any] = env._all_state()  # each [copy, ...]; they change in place
        spared = env._state_arrays() if env.skips_unchosen else {}
        self._masked: list[Any] = [part for name, part in self.state.items() if name not in spared]

    def begin(self, which: Tensor) -> Observation:
        """Only the rows of the copies in `which` mean anything, here and in `advance`."""
        return self._only_in(which, self._begin)

    def advance(self, which: Tensor, actions: Tensor) -> TimeStep:
        """With flat actions."""
        return self._only_in(which, lambda: self._advance(actions))

    def in_units(self, actions: Tensor) -> Tensor:
        """Encoded actions as flat ones."""
        layout = self.spec.layout
        source, scale, shift = self._units
        values = actions[..., : layout.continuous]
        if layout.heads:
            values = torch.cat([values, layout.chosen(actions)], -1)
        return (values.gather(2, source.expand(len(values), -1, -1)) * scale + shift).float()

    def state_dict(self) -> dict[str, np.ndarray]:
        """As the same environment has it on the CPU."""
        return {name: array.astype(self._dtypes[name]) for name, array in in_numpy(self.state).items()}

    def load_state_dict(self, state: Mapping[str, np.ndarray]) -> None:
        self._env.load_state_dict({name: torch.from_numpy(_signed(np.array(array))) for name, array in state.items()})

    def _only_in(self, which: Tensor, work: Callable[[], Result]) -> Result:
        self._chosen.copy_(which)
        before = [part.clone() for part in self._masked]
        result = work()
        for part, old in zip(self._masked, before, strict=True):
            part.copy_(where_rows(which, part, old))
        return result

    def _begin(self) -> Observation:
        seeds = self._env._seed_streams.uniform(EVERY_COPY, 1)[:, 0] * 2**31
        seen = self._env._begin(EVERY_COPY, seeds.long())
        self.state["lengths"].zero_()
        self.state["alive"].copy_(seen.alive)
        return seen

    def _advance(self, actions: Tensor) -> TimeStep:
        timestep = self._env._advance(EVERY_COPY, actions)
        self._env.settle(timestep, self.state["alive"], self.state["lengths"].add_(1))
        self.state["alive"].copy_(timestep.observation.alive)
        return timestep


def require_agreement(make: Callable[[int], BatchedEnv], device: torch.device) -> None:
    """Raise unless a reset and a step on `device` give what they do on the CPU. `make` is told the number of copies."""
    with make(CHECKED_COPIES) as host, make(CHECKED_COPIES) as twin:
        there = DeviceEnv(twin, device)
        rng = np.random.default_rng(0)
        layout = host.spec.layout
        everyone = torch.ones(CHECKED_COPIES, dtype=torch.bool, device=device)
        pairs: list[tuple] = [(host.begin(host.everyone), there.begin(everyone))]
        *earlier, last = map(layout.to_flat, rng.uniform(-1, 1, (CHECKED_AFTER, *host._alive.shape, layout.width)))
        for actions in earlier:
            host.step(actions)
        there.load_state_dict(host.state_dict())
        pairs.append((host.advance(host.everyone, last), there.advance(everyone, as_tensors(last, device))))
    expected, found = (leaves_of(in_numpy(side)) for side in zip(*pairs, strict=True))
    if not all(np.allclose(*pair, atol=1e-3) for pair in zip(expected, found, strict=True) if pair[0] is not None):
        raise RunError("a step there gives another result")
