"""The engine on a GPU, with a thread for each copy."""

import ctypes
import functools
import importlib
from typing import Any

import numpy as np
import torch
from torch import Tensor

from marl.errors import RunError, require_extra
from marl.tasks.walker import blueprint
from marl.tasks.walker.engine import Engine
from marl.tasks.walker.lanes import WARP
from marl.tasks.walker.ptx import ENTRY, LOOK, RESTART, STEP, ptx_for
from marl.tasks.walker.randomness import QUANTILES


class CudaEngine:
    """Carries on from an `Engine`'s state. Its calls are given every copy, and work on those that are `chosen`."""

    def __init__(self, host: Engine, chosen: Tensor) -> None:
        self.task = host.task
        self._chosen = chosen
        self._sizes = (host.normals, host.observed)
        count = len(chosen)
        placed = functools.partial(torch.asarray, device=chosen.device, copy=True)
        self._kernel = _loaded(host.task.walkers, chosen.device)
        self.table = placed(host.table)
        self.ground = placed(host.ground)
        self.counters = placed(host.counters.view(np.int64))
        world = placed(blueprint.new_world(host.task, host.task.walkers, 1).view(np.float32))
        self.memory = world[:, None].repeat(-(-count // WARP), 1, WARP)  # [warp, cell, thread]
        self._everyone = torch.arange(count, device=chosen.device)
        self._constants = placed(host.pose), placed(QUANTILES)

    def restart(self, copies: slice, seeds: Tensor) -> None:
        self._launch(RESTART, seeds.long().contiguous(), *[self.table] * 5)  # it reads none of those five

    def run(self, copies: slice, actions: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        count = len(self.table)
        walkers = self.task.walkers
        noise, observations, rewards, terminated = (
            self.table.new_zeros(count, n) for n in (*self._sizes, walkers, walkers)
        )
        job, moves = (LOOK, self.table) if actions is None else (STEP, actions.float().contiguous())
        self._launch(job, self._everyone, moves, noise, observations, rewards, terminated)
        return observations.view(count, walkers, -1), rewards, terminated > 0

    def close(self) -> None:
        pass

    def _launch(self, job: int, seeds: Tensor, *of_a_step: Tensor) -> None:
        numbers = (job, *self.ground.shape, *self._sizes, self.task.vertices)
        device = self.table.device
        tensors = self._chosen, self._everyone, seeds, self.counters, self.memory, *self._constants
        pointers = [each.data_ptr() for each in (*tensors, self.table, self.ground, *of_a_step)]
        arguments = (*numbers, *pointers), (ctypes.c_longlong,) * len(numbers) + (ctypes.c_void_p,) * len(pointers)
        with torch.cuda.device(device):
            stream = torch.cuda.current_stream().cuda_stream  # torch's, so that a graph takes the launch in
            _call("cuLaunchKernel", self._kernel, len(self.memory), 1, 1, WARP, 1, 1, 0, stream, arguments, 0)


@functools.cache
def _loaded(walkers: int, device: torch.device) -> Any:
    require_extra("cuda", "The simulator on a GPU", "cuda", "cuda.bindings")
    code = ptx_for(walkers).encode() + b"\0"
    with torch.cuda.device(device):
        torch.cuda.synchronize()  # which makes torch's context the driver's current one
        return _call("cuModuleGetFunction", _call("cuModuleLoadData", code), ENTRY.encode())


def _call(name: str, *arguments: Any) -> Any:
    status, *results = getattr(importlib.import_module("cuda.bindings.driver"), name)(*arguments)
    if status:
        raise RunError(f"{name} failed with {status.name}")
    return results[0] if results else None
