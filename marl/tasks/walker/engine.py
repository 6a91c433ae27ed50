"""The state of many copies, and the calls that move them on the CPU."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from marl.tasks.walker import blueprint
from marl.tasks.walker.compiled import kernels
from marl.tasks.walker.constants import MAX_WALKERS
from marl.tasks.walker.lanes import WIDTH
from marl.tasks.walker.randomness import PER_DRAW, QUANTILES
from marl.tasks.walker.sensors import OWN_SIZE, TEAM_SIZE


class Engine:
    def __init__(self, copies: int, task: blueprint.Task, threads: int) -> None:
        self._arguments, self._kernels = (copies, task, threads), kernels()
        self.task, self.observed = task, task.walkers * (OWN_SIZE + TEAM_SIZE * task.has_load)
        self.normals = -(-TEAM_SIZE * task.walkers * task.has_load // PER_DRAW) * PER_DRAW  # drawn on each step
        self.pose = blueprint.starting_pose(task.walkers, task.has_load).view(np.float32)
        self.table = np.tile(self.pose, (copies, 1))
        self.bodies = self.table.view(blueprint.BODY_STATE)  # [copy, body], with named fields
        self.ground = np.zeros((copies, 2 * task.vertices + 1), np.float32)  # as World.ground describes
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
        self._kernels.restart(self.table, self.ground, self.counters, *chosen, self.pose)

    def run(self, copies: np.ndarray, actions: np.ndarray | None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Step `copies`, or with no actions only look. Returns observations, rewards and terminations."""
        count, walkers = len(copies), self.task.walkers
        observations, noise = np.empty((count, self.observed), np.float32), np.empty((count, self.normals), np.float32)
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
