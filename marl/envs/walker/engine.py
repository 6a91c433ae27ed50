"""The state of many copies, and the calls that move them."""

from concurrent.futures import ThreadPoolExecutor
from statistics import NormalDist

import numpy as np

from marl.envs.streams import Streams
from marl.envs.walker import blueprint
from marl.envs.walker import constants as c
from marl.envs.walker.compiled import kernels
from marl.envs.walker.lanes import WIDTH
from marl.envs.walker.sensors import OWN_SIZE, TEAM_SIZE

# Sensor noise is looked up by quantile, which is far cheaper than a logarithm and a cosine for each number.
_QUANTILES = np.array([NormalDist().inv_cdf((k + 0.5) / 2**16) for k in range(2**16)], np.float32)


class Engine:
    def __init__(
        self, copies: int, walkers: int, has_load: bool, vertices: int, rules: dict[str, float], threads: int
    ) -> None:
        self._arguments = (copies, walkers, has_load, vertices, rules, threads)
        self.walkers, self.has_load = walkers, has_load
        self._kernels = kernels()
        self._start = blueprint.starting_pose(walkers, has_load).view(np.float32)
        self.table = np.tile(self._start, (copies, 1))
        self.bodies = self.table.view(blueprint.BODY_STATE)  # [copy, body], with named fields
        self.ground = np.zeros((copies, 2 * vertices + 1), np.float32)  # as World.ground describes
        self.heights = self.ground[:, :vertices]
        self.random = Streams(copies)
        rules = {**rules, "finish_line": (vertices - c.RUN_OFF) * c.EDGE_WIDTH}
        self._worlds = [blueprint.new_world(walkers, has_load, vertices, rules) for _ in range(threads)]
        self._threads = ThreadPoolExecutor(threads) if threads > 1 else None

    def __reduce__(self) -> tuple:
        """A copy is built anew: copied as they are, views would come apart and SIMD memory lose its alignment."""
        return Engine, self._arguments, (self.table, self.ground, self.random)

    def __setstate__(self, state: tuple[np.ndarray, np.ndarray, Streams]) -> None:
        self.table[:], self.ground[:], self.random.counters[:] = state[0], state[1], state[2].counters

    def restart(self, copies: np.ndarray, seeds: np.ndarray) -> None:
        self.random.seed(copies, seeds)
        uniforms = self.random.uniform(copies, self.ground.shape[1])
        self.table[copies] = self._start
        self.bodies["drive"][copies, c.FIRST_HULL :: c.PARTS] = c.START_PUSH * (2 * uniforms[:, -1:] - 1)
        self._kernels.lay_grounds(self.ground, np.ascontiguousarray(copies, np.int64), uniforms)

    def run(self, copies: np.ndarray, actions: np.ndarray | None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Step `copies`, or with no actions only look. Returns observations, rewards and terminations."""
        count, size = len(copies), OWN_SIZE + TEAM_SIZE * self.has_load
        observations = np.empty((count, self.walkers * size), np.float32)
        rewards, terminated = np.zeros((2, count, self.walkers), np.float32)
        noise = self._noise(copies) if self.has_load else rewards
        flat = rewards if actions is None else np.array(actions, np.float32, order="C").reshape(count, -1)
        rows = np.minimum(np.arange(count + -count % WIDTH), count - 1)
        padded = copies[rows].astype(np.int64, copy=False)

        def work(world: np.ndarray, part: slice) -> None:
            state = (world, self.table, self.ground, padded[part], rows[part])
            self._kernels.run_blocks(*state, actions is not None, flat, noise, observations, rewards, terminated)

        if self._threads is None or count <= WIDTH:
            work(self._worlds[0], slice(None))
        else:
            share = -(-len(rows) // WIDTH // len(self._worlds)) * WIDTH
            list(self._threads.map(work, self._worlds, [slice(k, k + share) for k in range(0, count, share)]))
        return observations.reshape(count, self.walkers, size), rewards, terminated > 0

    def close(self) -> None:
        if self._threads is not None:
            self._threads.shutdown()

    def _noise(self, copies: np.ndarray) -> np.ndarray:
        """At least TEAM_SIZE standard normal numbers for each walker."""
        return _QUANTILES.take(self.random.bits(copies, -(-TEAM_SIZE * self.walkers // 4)).view(np.uint16))
