"""Where collectors run. `Pool` is all that training knows about that."""

import copy
import functools
import gc
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, Protocol, TypeAlias

import numpy as np
import torch

from marl.config.settings import Code, Config
from marl.envs.batched import BatchedEnv, BatchOptions
from marl.envs.device import DeviceEnv, require_agreement
from marl.envs.registry import build, is_batched
from marl.envs.spec import EnvSpec
from marl.errors import in_one_line, say
from marl.policy.actor import Actor
from marl.rollout.collector import Arena, Collector, CollectRequest
from marl.rollout.device import DeviceArena, Watcher
from marl.rollout.exploration import Exploration
from marl.rollout.host import EpisodeStatistics, HostArena
from marl.rollout.listener import Listener
from marl.rollout.logbook import Logbook
from marl.rollout.recorder import Bonus
from marl.rollout.rollout import Rollout
from marl.runs.opponents import Opponent, freeze_those_heard
from marl.seeds import Purpose, derive_seed, seeded_globals
from marl.viz.camera import Filming

TALK_BYTES = 2**24  # of the negotiation in a run's training episodes

# From an actor, a generator, and each copy's place from 0 to 1 among all the copies. Workers are sent one.
MakeExploration: TypeAlias = Callable[[Actor, np.random.Generator, np.ndarray], Exploration]


class Pool(Protocol):
    def collect(
        self, weights: dict[str, np.ndarray], request: CollectRequest, meanwhile: Callable[[], None]
    ) -> Rollout:
        """One rollout from all collectors, joined in a fixed order. `meanwhile` is called once, while they work."""

    def restart(self, changes: Mapping[str, Any], key: int) -> None:
        """Make the environments anew, with `changes` to their keyword arguments, and seeds that follow `key`."""

    def state_dict(self) -> dict[str, Any] | None:
        """Only for built-in environments. None if the episodes in progress cannot be continued."""

    def load_state_dict(self, state: dict[str, Any]) -> None: ...

    def close(self) -> None: ...


def count_copies(config: Config) -> int:
    return len(config.env) * max(config.workers, 1) * config.copies


def copies_of(config: Config, worker: int) -> np.ndarray:
    """[environment, copy]"""
    return np.arange(count_copies(config)).reshape(len(config.env), -1, config.copies)[:, worker]


def batch_options(spec: EnvSpec, config: Config, copies: int, seed: int, draw: bool) -> BatchOptions:
    """Options for one more batch that shows its agents what `spec` promises."""
    return BatchOptions.like(spec, copies=copies, seed=seed, episode_limit=config.episode_limit, draw=draw)


class LocalPool:
    """A collector for each training environment, in this process. Each worker holds one of these too."""

    def __init__(
        self,
        spec: EnvSpec,
        config: Config,
        explore: MakeExploration,
        opponents: Sequence[Opponent] = (),
        worker: int = 0,
        device: torch.device | None = None,
    ) -> None:
        """Those that can will collect on the `device`."""
        self._config = config
        self._worker = worker
        self._workers = max(config.workers, 1)
        self._actor = Actor(spec, config)
        freeze_those_heard(self._actor, opponents)
        self._explore = explore
        self._opponents = opponents
        self._actors = [self._actor] + ([] if device is None else [copy.deepcopy(self._actor).to(device)])
        self._device = device
        self._envs = ExitStack()
        self._collectors: list[Collector] = []
        self._open({})

    def collect(
        self, weights: dict[str, np.ndarray], request: CollectRequest, meanwhile: Callable[[], None] = lambda: None
    ) -> Rollout:
        for actor in self._actors:
            actor.load_weights(weights)
        steps, random_steps = (-(-total // self._workers) for total in (request.steps, request.random_steps))
        share = replace(request, steps=steps, random_steps=random_steps, most_steps=request.most_steps / self._workers)
        with seeded_globals(derive_seed(self._config.seed, Purpose.GLOBALS, self._worker, request.number)):
            rollout = self._collectors[request.env].collect(share)
        meanwhile()
        return rollout

    def restart(self, changes: Mapping[str, Any], key: int) -> None:
        self._envs.close()
        if self._device is not None:  # each old collector is a cycle, which holds its graphs and their memory
            self._collectors.clear()
            gc.collect()
        self._open(changes, key)

    def state_dict(self) -> dict[str, Any]:
        return {f"{self._worker}.{env}": collector.state_dict() for env, collector in enumerate(self._collectors)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for env, collector in enumerate(self._collectors):
            collector.load_state_dict(state[f"{self._worker}.{env}"])

    def close(self) -> None:
        self._envs.close()

    def _open(self, changes: Mapping[str, Any], *keys: int) -> None:
        config = self._config
        worker = self._worker
        actor = self._actor
        every = config.gif_every * config.gifs
        total = self._workers * config.copies
        filming = Filming(every, first=every * worker // self._workers, strip=config.gif_strip)
        places = np.linspace(0, 1, total)[worker :: self._workers] if total > 1 else np.array([0.5])
        bonus = None if config.observation_bonus is None else Bonus(config.observation_bonus, actor.spec)
        self._collectors = []
        with ExitStack() as stack, seeded_globals(derive_seed(config.seed, Purpose.GLOBALS, worker)):
            for index, (source, kwargs) in enumerate(config.environments):
                seed = derive_seed(config.seed, Purpose.COPIES, index, worker, *keys)
                options = batch_options(actor.spec, config, config.copies, seed, draw=every > 0)
                options = replace(options, device=self._device)
                make = functools.partial(_opened, stack, source, {**kwargs, **changes}, options)
                rng = np.random.default_rng(derive_seed(config.seed, Purpose.ACTING, index, worker, *keys))
                first_copy = int(copies_of(config, worker)[index, 0])
                arena: Arena
                if is_batched(source) and (there := self._on_device(source, make)) is not None:
                    exploration = self._explore(self._actors[-1], rng, places)
                    watcher = Watcher(make(1), actor, filming) if every else None
                    arena = DeviceArena(there, exploration.actor.device, watcher)
                else:
                    env = make(config.copies)
                    exploration = self._explore(actor if env.device is None else self._actors[-1], rng, places)
                    statistics = EpisodeStatistics(env, actor, filming)
                    arena = HostArena(
                        statistics, exploration, self._opponents, self._logbook_for(env), list(config.cost_limit)
                    )
                rounds_actions = arena.env.is_coarse
                self._collectors.append(Collector(arena, exploration, first_copy, bonus, rounds_actions=rounds_actions))
            self._envs = stack.pop_all()

    def _logbook_for(self, env: BatchedEnv) -> Logbook:
        """Observations that stay on a GPU could not be checked."""
        if env.device is not None or not self._config.record_megabytes:
            return Logbook(env)
        room = TALK_BYTES / self._workers / len(self._config.env)
        return Logbook(env, Listener(self._actor, env.copies, room, has_progress=True))

    def _on_device(self, name: str, make: Callable[[int], BatchedEnv]) -> DeviceEnv | None:
        if (device := self._device) is None:
            return None
        try:
            require_agreement(make, device)
            return DeviceEnv(make(self._config.copies), device)
        except Exception as error:  # a driver, a compiler and an absent library each fail in their own way
            say(f"{name} cannot run on {device}, so it runs slower, on the CPU: {in_one_line(error)}")
            self._device = None
            return None


def _opened(
    stack: ExitStack, source: Code, kwargs: Mapping[str, Any], options: BatchOptions, copies: int
) -> BatchedEnv:
    return stack.enter_context(build(source, kwargs, replace(options, copies=copies)))
