"""Where collectors run. `Pool` is all that training knows about that."""

from contextlib import ExitStack
from dataclasses import replace
from typing import Protocol

import numpy as np

from marl.config.settings import Config
from marl.envs.batched import BatchOptions
from marl.envs.registry import build
from marl.envs.spec import EnvSpec
from marl.envs.streams import Purpose, derive_seed
from marl.experience.behaviours import Exploring, Sampling
from marl.experience.collector import Collector, Order
from marl.experience.rollout import Rollout
from marl.experience.scorekeeper import Scorekeeper
from marl.negotiation.team import TeamPolicy


class Pool(Protocol):
    def collect(self, weights: dict[str, np.ndarray], order: Order) -> Rollout:
        """One rollout from all collectors, joined in a fixed order."""

    def close(self) -> None: ...


def count_lanes(config: Config) -> int:
    return len(config.env) * max(config.workers, 1) * config.copies


def batch_options(spec: EnvSpec, config: Config, copies: int, seed: int, draw: bool) -> BatchOptions:
    """Options for one more batch that shows its agents what `spec` promises."""
    return BatchOptions(copies, seed, config.episode_limit, draw, spec.position_size > 0, spec.state_size > 0)


class LocalPool:
    """A collector for each training environment, in this process. Each worker holds one of these too."""

    def __init__(self, spec: EnvSpec, config: Config, worker: int = 0) -> None:
        self._workers = max(config.workers, 1)
        self._policy = TeamPolicy(spec, config)
        self._collectors = []
        film_every = config.gif_every * config.gifs
        with ExitStack() as stack:
            for index, (source, kwargs) in enumerate(config.environments):
                seed = derive_seed(config.seed, Purpose.COPIES, index, worker)
                options = batch_options(spec, config, config.copies, seed, draw=film_every > 0)
                env = stack.enter_context(build(source, kwargs, options))
                seed = derive_seed(config.seed, Purpose.ACTING, index, worker)
                behaviour = (
                    Sampling(self._policy, seed)
                    if config.on_policy
                    else Exploring(self._policy, seed, config, self._noise_levels(config, worker))
                )
                scores = Scorekeeper(env, film_every, film_first=film_every * worker // self._workers)
                first_lane = (index * self._workers + worker) * config.copies
                self._collectors.append(Collector(env, behaviour, scores, first_lane))
            self._envs = stack.pop_all()

    def collect(self, weights: dict[str, np.ndarray], order: Order) -> Rollout:
        self._policy.load_weights(weights)
        steps, random_steps = (-(-total // self._workers) for total in (order.steps, order.random_steps))
        return self._collectors[order.env].collect(replace(order, steps=steps, random_steps=random_steps))

    def close(self) -> None:
        self._envs.close()

    def _noise_levels(self, config: Config, worker: int) -> np.ndarray:
        total = self._workers * config.copies
        if total == 1:
            return np.array([(config.noise_min + config.noise_max) / 2])
        return np.linspace(config.noise_min, config.noise_max, total)[worker :: self._workers]
