"""What workers gain and what the adapter costs, on the stock multiwalker. Run it on an idle machine.

python experiments/collection_speed.py
"""

import contextlib
import functools
import statistics
import time

import numpy as np
import pettingzoo
import torch

import marl
from marl.policy.actor import Actor
from marl.rollout.collector import CollectRequest
from marl.rollout.workers import ProcessPool
from marl.training.configuring import build_config, exploration_of
from marl.training.environments import common_spec
from marl.training.hardware import using_threads

ENV, COPIES, BATCH = "sisl/multiwalker-v10", 8, 8192


def rate(work):
    start = time.perf_counter()
    return work() / (time.perf_counter() - start)


def compare(name, first, second, repeats):
    """Each function does some work and returns its steps. They take turns, so both meet the same noise."""
    rates = [(rate(first), rate(second)) for _ in range(repeats)]
    slow, fast = (statistics.median(column) for column in zip(*rates, strict=True))
    print(f"{name}: {slow:,.0f} and {fast:,.0f} steps/s, ratio {statistics.median(b / a for a, b in rates):.3f}")


def workers():
    with contextlib.ExitStack() as stack:
        collectors = []
        for count in (1, 2):
            config = build_config({"env": ENV, "algo": "mappo", "workers": count, "copies": COPIES, "rounds": 1})
            spec = common_spec(config)
            torch.manual_seed(0)
            weights = Actor(spec, config).weights()
            pool = ProcessPool(spec, config, functools.partial(exploration_of, config))
            stack.enter_context(contextlib.closing(pool))
            collect = functools.partial(pool.collect, weights, CollectRequest(BATCH, whole_episodes=True))
            collectors.append(lambda collect=collect: collect().steps)
        compare("whole episodes, 1 worker and 2", *collectors, repeats=5)


def adapter():
    actions = np.random.default_rng(0).uniform(-1, 1, (50, COPIES, 3, 4)).astype(np.float32)
    envs, batch = [pettingzoo.make("parallel", ENV) for _ in range(COPIES)], marl.make_batched(ENV, COPIES)
    batch.reset()
    for seed, env in enumerate(envs):
        env.reset(seed=seed)

    def bare():
        for step in actions:
            for env, action in zip(envs, step, strict=True):
                env.step(dict(zip(env.agents, action, strict=True)))
                if not env.agents:
                    env.reset()
        return len(actions) * COPIES

    def adapted():
        for step in actions:
            batch.step(step)
        return len(actions) * COPIES

    compare("random actions, adapted and bare", adapted, bare, repeats=31)


if __name__ == "__main__":
    with using_threads(1):
        workers()
        adapter()
