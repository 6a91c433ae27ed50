"""The presets' updates on one core: from a tape, eagerly, and through torch.compile. Run it on an idle machine.

python experiments/update_speed.py
"""

import functools
import itertools
import os
import statistics
import tempfile
import time
from unittest import mock

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from marl.budget import Budget
from marl.capture import capture
from marl.experiments import walker_ddpg, walker_ppo
from marl.nn import Actor
from marl.rollout.collector import CollectRequest
from marl.rollout.pool import LocalPool
from marl.training.configuring import algorithm_of, build_config, exploration_of
from marl.training.environments import common_spec
from marl.training.hardware import using_threads

UPDATES, REPEATS = 20, 15
CPU = torch.device("cpu")


def compiled(function):
    """Loss and gradient as one graph, which is all that a tape holds."""
    return torch.compile(function, fullgraph=True, dynamic=False)


WAYS = {
    "tape": lambda function: capture(function, CPU),
    "eager": lambda function: capture(function, CPU, enabled=False),
    "torch.compile": lambda function: capture(compiled(function), CPU, enabled=False),
}


def updater(config, way):
    """A function that makes UPDATES updates, sampling included, and the seconds that the first four took."""
    spec, budget = common_spec(config), Budget(10**12, None)
    actor = Actor(spec, config)
    with mock.patch("marl.algorithms.base.capture", lambda function, **_: WAYS[way](function)):
        algorithm = algorithm_of(config)(actor, config)
    pool = LocalPool(spec, config, functools.partial(exploration_of, config))
    algorithm.take(pool.collect(actor.weights(), CollectRequest(32_000, whole_episodes=False)))
    budget.steps = 10**9
    updates = algorithm.updates(budget)
    return lambda: list(itertools.islice(updates, UPDATES)), seconds(lambda: list(itertools.islice(updates, 4)))


def seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def measure(preset):
    config = build_config({"workers": 0, "threads": 1, "epochs": 10**6}, preset._PRESET)
    updaters, square = {way: updater(config, way) for way in WAYS}, np.ones((1024, 1024), np.float32)
    with FlopCounterMode(display=False) as counter:
        updaters["eager"][0]()
    works = [*(work for work, _ in updaters.values()), lambda: square @ square]
    *times, product = map(statistics.median, zip(*([*map(seconds, works)] for _ in range(REPEATS)), strict=True))
    for (way, (_, start)), took in zip(updaters.items(), times, strict=True):
        share = counter.get_total_flops() / took / (2 * 1024**3 / product)
        print(
            f"{preset.__name__}, {way}: {1000 * took / UPDATES:.2f} ms an update, "
            f"{share:.0%} of the matrix-product rate; {start:.1f} s for the first four"
        )


if __name__ == "__main__":
    with using_threads(1), tempfile.TemporaryDirectory() as cache:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache  # as on a user's first run
        torch._dynamo.config.trace_autograd_ops = True
        measure(walker_ddpg)
        measure(walker_ppo)
