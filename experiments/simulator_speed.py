"""The walker simulator against the stock environments, on one core. Run it on an idle machine.

python experiments/simulator_speed.py
"""

import statistics
import time
import tracemalloc

import gymnasium
import numpy as np
import pettingzoo

import marl

COPIES, REPEATS = 512, 9
rng = np.random.default_rng(0)


def random_actions(*shape):
    return rng.uniform(-1, 1, (*shape, 4)).astype(np.float32)


def rate(step, actions, copies=1):
    start = time.perf_counter()
    for action in actions:
        step(action)
    return copies * len(actions) / (time.perf_counter() - start)


def simulated(name, copies, **kwargs):
    """A function that times some steps. The copies have played long enough to be at all stages of an episode."""
    batch = marl.make_batched(name, copies, env_kwargs=kwargs)
    batch.reset()
    shape = (copies, len(batch.spec.agents))
    rate(batch.step, random_actions(300, *shape))
    return lambda: rate(batch.step, random_actions(50, *shape), copies)


def stock_multiwalker():
    env = pettingzoo.make("parallel", "sisl/multiwalker-v10")
    env.reset(seed=0)

    def step(actions):
        env.step(dict(zip(env.agents, actions, strict=True)))
        if not env.agents:
            env.reset()

    return lambda: rate(step, random_actions(500, 3))


def stock_bipedal():
    env = gymnasium.wrappers.Autoreset(gymnasium.make("BipedalWalker-v3"))
    env.reset(seed=0)
    return lambda: rate(env.step, random_actions(2000))


def compare(name, stock, ours):
    rates = [(stock(), ours()) for _ in range(REPEATS)]  # in turns, so that both meet the same noise
    slow, fast = map(statistics.median, zip(*rates, strict=True))
    print(f"{name}: {slow:,.0f} and {fast:,.0f} steps/s, {statistics.median(b / a for a, b in rates):.0f} times")


def scaling(sizes):
    for copies, walkers in sizes:
        timer = simulated("marl/multiwalker-v0", copies, n_walkers=walkers)
        each = 1e6 / statistics.median(timer() for _ in range(3)) / walkers
        print(f"{copies:>5} copies of {walkers:>2} walkers: {each:.1f} microseconds a walker and step")


def peak_bytes(copies, walkers):
    actions = random_actions(copies, walkers)
    tracemalloc.start()
    batch = marl.make_batched("marl/multiwalker-v0", copies, env_kwargs={"n_walkers": walkers})
    batch.reset()
    batch.step(actions)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak


if __name__ == "__main__":
    compare("multiwalker", stock_multiwalker(), simulated("marl/multiwalker-v0", COPIES))
    compare("bipedal", stock_bipedal(), simulated("marl/bipedal-v0", COPIES))
    scaling([(64, 3), (256, 3), (1024, 3), (2048, 3), (256, 2), (256, 5), (256, 10)])
    for walkers in (3, 10):
        print(f"{walkers} walkers: {(peak_bytes(2000, walkers) - peak_bytes(1000, walkers)) / 1e6:.1f} KB a copy")
    threaded = simulated("marl/multiwalker-v0", COPIES, threads=2)
    print(f"2 threads: {statistics.median(threaded() for _ in range(REPEATS)):,.0f} steps/s")
