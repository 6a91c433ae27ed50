"""The engine on the CPU: the state of many copies, and the compiled entry points that move them."""

import functools
import hashlib
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.core import event

from marl.compiling import cached
from marl.envs import streams
from marl.errors import say
from marl.tasks.walker import blocks, blueprint, lanes, obstacles, randomness
from marl.tasks.walker.constants import MAX_WALKERS
from marl.tasks.walker.lanes import WIDTH
from marl.tasks.walker.randomness import PER_DRAW, QUANTILES
from marl.tasks.walker.sensors import OWN_SIZE, TEAM_SIZE
from marl.tasks.walker.structs import viewer
from marl.tasks.walker.world import with_room_for

_TABLE = types.float32[:, ::1]
_ROW = types.float32[::1]
_INDICES = types.int64[::1]
_COUNTERS = types.uint64[::1]
_as_world = viewer(with_room_for(MAX_WALKERS))


class Kernels(NamedTuple):
    run_blocks: Callable[..., None]
    restart: Callable[..., None]
    draw_normals: Callable[..., None]


class _Announcer(event.Listener):
    said = False

    def on_start(self, event: Any) -> None:
        if not self.said:
            self.said = True
            say("Compiling the walker simulator. This takes half a minute, once.")

    def on_end(self, event: Any) -> None:
        pass


def fingerprint() -> int:
    """Hash the simulator's source and SIMD width, as a key for numba's cache.

    Numba itself notices edits to this file only, and under NUMBA_CPU_NAME it misses a change of width.
    """
    sources = b"".join(map(Path.read_bytes, [Path(streams.__file__), *sorted(Path(__file__).parent.glob("*.py"))]))
    return int.from_bytes(hashlib.sha256(sources + bytes([lanes.WIDTH])).digest()[:4])


@functools.cache
def kernels() -> Kernels:
    version = fingerprint()  # numba keys its cache on what a function closes over

    def run(*arguments: Any) -> int:
        blocks.run_blocks(_as_world(arguments[0]), *arguments[1:])
        return version

    def restart(*arguments: Any) -> int:
        blocks.restart(*arguments)
        return version

    def draw(*arguments: Any) -> int:
        randomness.draw_normals(*arguments)
        return version

    with event.install_listener("numba:compile", _Announcer()):
        return Kernels(
            _compile(run, types.uint8[::1], _TABLE, _TABLE, _INDICES, _INDICES, types.boolean, *[_TABLE] * 5),
            _compile(restart, _TABLE, _TABLE, _COUNTERS, _INDICES, _INDICES, _ROW, types.int64),
            _compile(draw, _COUNTERS, _INDICES, _ROW, _TABLE),
        )


def _compile(function: Callable[..., int], *parameters: Any) -> Any:
    compiled = cached()(function)
    compiled.compile((types.StarArgTuple(parameters),))
    return compiled


class Engine:
    def __init__(self, copies: int, task: blueprint.Task, threads: int) -> None:
        self._arguments = (copies, task, threads)
        self._kernels = kernels()
        self.task = task
        noisy = TEAM_SIZE if task.has_load else 0  # entries of each walker's observation
        self.observed = task.walkers * (OWN_SIZE + noisy)
        self.normals = math.ceil(noisy * task.walkers / PER_DRAW) * PER_DRAW  # drawn on each step
        self.pose = blueprint.starting_pose(task.walkers, task.has_load).view(np.float32)
        self.table = np.tile(self.pose, (copies, 1))
        self.bodies = self.table.view(blueprint.BODY_STATE)  # [copy, body], with named fields
        lists = 2 + obstacles.SIDES * task.has_obstacles
        self.ground = np.zeros((copies, lists * task.vertices + 1), np.float32)  # as World.ground describes
        self.heights = self.ground[:, : task.vertices]
        self.counters = np.zeros(copies, np.uint64)  # of each copy's random stream
        self._worlds = [blueprint.new_world(task, MAX_WALKERS, WIDTH) for _ in range(threads)]
        self._threads = ThreadPoolExecutor(threads) if threads > 1 else None

    def __reduce__(self) -> tuple:
        """A copy is built anew: copied as they are, views would come apart and SIMD memory lose its alignment."""
        return Engine, self._arguments, (self.table, self.ground, self.counters)

    def __setstate__(self, state: tuple[np.ndarray, ...]) -> None:
        self.table[:], self.ground[:], self.counters[:] = state

    def on_device(self, chosen: Any) -> Any:
        from marl.tasks.walker.cuda import CudaEngine  # which needs torch

        return CudaEngine(self, chosen)

    def restart(self, copies: np.ndarray, seeds: np.ndarray) -> None:
        chosen = (np.ascontiguousarray(each, np.int64) for each in (copies, seeds))
        self._kernels.restart(self.table, self.ground, self.counters, *chosen, self.pose, self.task.vertices)

    def run(self, copies: np.ndarray, actions: np.ndarray | None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Step `copies`, or with no actions only look. Returns observations, rewards and terminations."""
        count = len(copies)
        walkers = self.task.walkers
        observations = np.empty((count, self.observed), np.float32)
        noise = np.empty((count, self.normals), np.float32)
        rewards, terminated = np.zeros((2, count, walkers), np.float32)
        flat = rewards if actions is None else np.array(actions, np.float32, order="C").reshape(count, -1)
        rows = np.minimum(np.arange(count + -count % WIDTH), count - 1)
        padded = copies[rows].astype(np.int64, copy=False)
        self._kernels.draw_normals(self.counters, padded[:count], QUANTILES, noise)

        def work(world: np.ndarray, part: slice) -> None:
            state = (world, self.table, self.ground, padded[part], rows[part])
            self._kernels.run_blocks(*state, actions is not None, flat, noise, observations, rewards, terminated)

        if self._threads is None or count <= WIDTH:
            work(self._worlds[0], slice(None))
        else:
            share = -(-len(rows) // WIDTH // len(self._worlds)) * WIDTH
            list(self._threads.map(work, self._worlds, [slice(k, k + share) for k in range(0, count, share)]))
        return observations.reshape(count, walkers, self.observed // walkers), rewards, terminated > 0

    def close(self) -> None:
        if self._threads is not None:
            self._threads.shutdown()
