"""The simulator as batched environments."""

import functools
import math
import numbers
from collections.abc import Callable
from typing import ClassVar

import numpy as np
from gymnasium import spaces

from marl.batches import Array, library_of, take
from marl.envs.batched import BatchedEnv, BatchOptions, TimeStep, switch, whole_number
from marl.envs.spec import ONE_AGENT, EnvSpec, Observation
from marl.envs.walker_metrics import WalkerMetrics
from marl.errors import UsageError
from marl.tasks import legs
from marl.tasks.walker import blueprint
from marl.tasks.walker import constants as c
from marl.tasks.walker.drawing import draw
from marl.tasks.walker.engine import Engine
from marl.tasks.walker.obstacles import boxes_in
from marl.tasks.walker.sensors import OWN_SIZE, TEAM_SIZE

_X, _ANGLE, _PRESENT = (blueprint.COLUMNS[name] for name in ("position", "angle", "present"))


def _spaces(observations: int, actions: int) -> tuple[spaces.Box, spaces.Box]:
    return spaces.Box(-np.inf, np.inf, (observations,), np.float32), spaces.Box(-1, 1, (actions,), np.float32)


def _origins(bodies: Array, kind: int) -> tuple[Array, Array]:
    """What the stock environments call the x and y of hulls or loads, from [..., column]."""
    xp = library_of(bodies)
    along, above = (0, 0) if kind == c.LOAD else blueprint.HULL["origin"].tolist()
    cos, sin = xp.cos(bodies[..., _ANGLE]), xp.sin(bodies[..., _ANGLE])
    return bodies[..., _X] + (along * cos - above * sin), bodies[..., _X + 1] + (along * sin + above * cos)


class _Simulated(BatchedEnv):
    draws_poses = skips_unchosen = is_coarse = True

    def __init__(self, spec: EnvSpec, options: BatchOptions, engine: Engine, length: int) -> None:
        super().__init__(spec, options)
        self.engine = engine
        self._length = length

    def render(self, copy: int = 0) -> np.ndarray:
        return self.painter(copy)(self.pose(copy))

    def pose(self, copy: int) -> np.ndarray:
        return self.engine.bodies[copy]

    def painter(self, copy: int) -> Callable[[np.ndarray], np.ndarray]:
        engine = self.engine
        boxes = boxes_in(engine.ground[copy], engine.task.vertices)
        return functools.partial(draw, heights=engine.heights[copy].copy(), boxes=boxes)

    def walker_metrics(self, copy: int) -> WalkerMetrics:
        bodies = self.engine.bodies[copy]
        leader = c.LOAD if self.engine.task.has_load else c.FIRST_HULL
        x = float(_origins(self.engine.table[copy].reshape(len(bodies), -1)[leader], leader)[0])
        start = c.FLAT_START * c.EDGE_WIDTH / 2 + c.WALKER_SPACING * (self.engine.task.walkers - 1) / 2
        struck = bodies["struck"][c.LOAD] or bodies["struck"][c.FIRST_HULL :: c.PARTS].any()
        return WalkerMetrics(x - start, bool(struck or x < 0))

    def close(self) -> None:
        self.engine.close()

    def _state_arrays(self) -> dict[str, np.ndarray]:
        return {"bodies": self.engine.table, "ground": self.engine.ground, "noise": self.engine.counters}

    def _timestep(
        self, copies: np.ndarray, observations: np.ndarray, rewards: np.ndarray, ended: np.ndarray
    ) -> TimeStep:
        acted = take(self._alive, copies)
        out_of_time = take(self._lengths, copies)[:, None] >= self._length - 1
        seen = self._observation(copies, observations, acted & ~(ended | out_of_time))
        if self.xp is not np or np.count_nonzero(acted) < acted.size:
            for values in (seen.leaves[0], seen.positions):
                values[:] = self.xp.where(acted[..., None], values, 0)
        return TimeStep(seen, rewards, ended, acted & out_of_time)

    def _observation(self, copies: np.ndarray, observations: Array, alive: Array = None) -> Observation:
        xp = self.xp
        shape = observations.shape[:2]
        device = observations.device
        positions = xp.zeros((*shape, self.spec.position_size), dtype=xp.float32, device=device)
        state = observations[:, 0, :0]
        nobody = xp.zeros(shape, dtype=bool, device=device)
        if self.spec.position_size or self.spec.state_size:
            bodies = self.engine.table[copies].reshape(shape[0], -1, blueprint.BODY_STATE.itemsize // 4)
            hulls = bodies[:, c.FIRST_HULL :: c.PARTS]
            if self.spec.position_size:
                positions[..., 0], positions[..., 1] = _origins(hulls, c.FIRST_HULL)
            if self.spec.state_size:
                own = observations[..., :OWN_SIZE] * hulls[..., _PRESENT, None]
                state = xp.hstack([own.reshape(shape[0], -1), bodies[:, c.LOAD, _X : _ANGLE + 1]])
        masks = xp.zeros((*shape, 0, 0), dtype=bool, device=device)
        return Observation((observations,), ~nobody if alive is None else alive, masks, positions, state, nobody)


class Multiwalker(_Simulated):
    """`sisl/multiwalker-v10`, with the same keyword arguments. `threads` splits the copies among threads."""

    def __init__(
        self,
        options: BatchOptions,
        n_walkers: int = 3,
        position_noise: float = 1e-3,
        angle_noise: float = 1e-3,
        forward_reward: float = 1.0,
        terminate_reward: float = -100.0,
        fall_reward: float = -10.0,
        shared_reward: bool = True,
        terminate_on_fall: bool = True,
        remove_on_fall: bool = True,
        terrain_length: int = c.TERRAIN_LENGTH,
        max_cycles: int = 500,
        threads: int = 1,
    ) -> None:
        walkers = whole_number("n_walkers", n_walkers, 1, c.MAX_WALKERS)
        rules = {
            "position_noise": position_noise,
            "angle_noise": angle_noise,
            "forward_reward": forward_reward,
            "terminate_reward": terminate_reward,
            "fall_reward": fall_reward,
            "shared_reward": shared_reward,
            "terminate_on_fall": terminate_on_fall,
            "remove_on_fall": remove_on_fall,
        }
        for name, value in rules.items():
            is_number = isinstance(value, numbers.Real | np.bool_) and math.isfinite(value)
            is_switch = name == "shared_reward" or name.endswith("on_fall")
            if not is_number or (value < 0 and name.endswith("noise")) or (is_switch and not 0 <= value <= 1):
                raise UsageError(f"{name} cannot be {value!r}.")
        rules["local_ratio"] = 1 - rules.pop("shared_reward")
        spec = EnvSpec.of(
            {f"walker_{index}": _spaces(OWN_SIZE + TEAM_SIZE, 4) for index in range(walkers)},
            position_size=2 if options.positions else 0,
            state_size=OWN_SIZE * walkers + 3 if options.state else 0,
            topology="line",
            fps=c.FPS,
        )
        vertices = whole_number("terrain_length", terrain_length, 2)
        length = whole_number("max_cycles", max_cycles, 1)
        engine = Engine(
            options.copies, blueprint.Task(walkers, True, vertices, rules), whole_number("threads", threads, 1)
        )
        super().__init__(spec, options, engine, length)

    def _begin(self, copies: np.ndarray, seeds: np.ndarray) -> Observation:
        self.engine.restart(copies, seeds)
        return self._observation(copies, self.engine.run(copies, None)[0])

    def _advance(self, copies: np.ndarray, actions: np.ndarray) -> TimeStep:
        return self._timestep(copies, *self.engine.run(copies, actions))


class Bipedal(_Simulated):
    """`BipedalWalker-v3`."""

    seen: ClassVar = {ONE_AGENT: list(range(OWN_SIZE))}
    moved: ClassVar = {ONE_AGENT: [0, 1, 2, 3]}

    def __init__(
        self, options: BatchOptions, hardcore: bool = False, max_episode_steps: int = 1600, threads: int = 1
    ) -> None:
        spec = EnvSpec.of(
            {agent: _spaces(len(self.seen[agent]), len(self.moved[agent])) for agent in self.seen},
            topology="line" if len(self.seen) > 1 else "full",
            fps=c.FPS,
        )
        length = whole_number("max_episode_steps", max_episode_steps, 1)
        task = blueprint.Task(1, False, c.TERRAIN_LENGTH, {}, switch("hardcore", hardcore))
        engine = Engine(options.copies, task, whole_number("threads", threads, 1))
        super().__init__(spec, options, engine, length)
        self._columns = np.array(list(self.seen.values()))

    def _begin(self, copies: np.ndarray, seeds: np.ndarray) -> Observation:
        self.engine.restart(copies, seeds)
        still = self.xp.zeros((len(seeds), 4), device=seeds.device)  # the stock reset takes a step too
        return self._observation(copies, self.engine.run(copies, still)[0][:, 0, self._columns])

    def _advance(self, copies: np.ndarray, actions: np.ndarray) -> TimeStep:
        observations, rewards, ended = self.engine.run(copies, actions)
        return self._timestep(copies, observations[:, 0, self._columns], rewards, ended)


class BipedalHardcore(Bipedal):
    """`BipedalWalkerHardcore-v3`."""

    def __init__(self, options: BatchOptions, max_episode_steps: int = 2000, threads: int = 1) -> None:
        super().__init__(options, True, max_episode_steps, threads)


class BipedalLegs(Bipedal):
    """`marl/bipedal-legs-v0`."""

    seen = legs.SEEN
    moved = legs.MOVED
