"""Checks and times everything that runs on a GPU, beside the CPU. It needs the extras dev and cuda.

python experiments/gpu.py [tests] [simulator] [updates] [presets]

It goes on past a failure, and lists them all at the end.
"""

import contextlib
import itertools
import json
import multiprocessing
import subprocess
import sys
import tempfile
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import torch

import marl
from marl.budget import Budget
from marl.capture import capture
from marl.envs.device import DeviceEnv
from marl.errors import in_one_line
from marl.experiments import walker_ddpg, walker_ppo
from marl.nn import Actor
from marl.rollout.collector import CollectRequest
from marl.rollout.pool import LocalPool
from marl.training.configuring import algorithm_of, build_config, exploration_of
from marl.training.environments import common_spec

GPU, CPU, WALKERS = torch.device("cuda"), torch.device("cpu"), "marl/multiwalker-v0"
STEPS, UPDATES, MINUTES = 100, 200, 2
failures = []


@contextlib.contextmanager
def attempting(what):
    """A machine with a GPU is scarce, so one failure must not cost the other results."""
    try:
        yield
    except Exception as error:
        traceback.print_exc()
        failures.append(f"{what}: {in_one_line(error)}")


def per_second(work, times):
    """After as many calls again, in which graphs are made and walkers spread over their episodes."""
    for _ in range(2):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(times):
            work()
    torch.cuda.synchronize()
    return times / (time.perf_counter() - start)


def tests():
    subprocess.run(
        [sys.executable, "-m", "pytest", "-q", Path(__file__).parents[1] / "tests/gpu", "-k", "cuda or ptx"], check=True
    )


def simulator(sizes=(256, 1024, 4096, 16_384, 65_536)):
    """Random actions, with resets."""
    with attempting("simulator on the CPU"), marl.make_batched(WALKERS, 256) as env:
        env.reset()
        rng = np.random.default_rng(0)
        speed = 256 * per_second(lambda: env.step(rng.uniform(-1, 1, (256, 3, 4))), STEPS)
        print(f"simulator, one CPU core: {speed:,.0f} steps a second")
    for copies in sizes:
        with attempting(f"simulator, {copies:,} copies"):
            time_simulator(copies)


def time_simulator(copies):
    there = DeviceEnv(marl.make_batched(WALKERS, copies), GPU)
    everyone = torch.ones(copies, dtype=torch.bool, device=GPU)
    there.begin(everyone)

    def step(actions):
        return there.begin(there.advance(everyone, actions).ended).alive

    graphed = capture(step, GPU, changes=list(there.state.values()))
    speed = copies * per_second(lambda: graphed(2 * torch.rand(copies, 3, 4, device=GPU) - 1), STEPS)
    print(f"simulator, {copies:,} copies on the GPU: {speed:,.0f} steps a second", flush=True)


def updates_a_second(settings, device):
    config = build_config({**settings, "workers": 0, "threads": 1, "copies": 64, "epochs": 10**6})
    actor = Actor(common_spec(config), config)
    pool = LocalPool(actor.spec, config, lambda *rest: exploration_of(config, *rest))
    rollout = pool.collect(actor.weights(), CollectRequest(config.algo_flags["rollout_steps"], whole_episodes=False))
    algorithm, budget = algorithm_of(config)(actor.to(device), config), Budget(10**12, None)
    algorithm.take(rollout)
    budget.steps = 10**9
    stream = algorithm.updates(budget)
    return per_second(lambda: next(stream), UPDATES)


def updates():
    """The CPU's presets have the small ones."""
    for preset, size in itertools.product((walker_ddpg, walker_ppo), ("small", "large")):
        with attempting(f"{preset.__name__}, {size} updates"):
            time_updates(preset, size)


def time_updates(preset, size):
    settings = preset._PRESET | (preset._ON_GPU if size == "large" else {})
    cpu = updates_a_second(settings, CPU)
    graphs = updates_a_second(settings, GPU)
    with mock.patch("marl.capture.GRAPHED", ()):
        eager = updates_a_second(settings, GPU)
    torch.set_float32_matmul_precision("high")
    try:
        rounded = updates_a_second(settings, GPU)
    finally:
        torch.set_float32_matmul_precision("highest")
    print(
        f"{preset.__name__}, {size} updates a second: {cpu:,.0f} on the CPU, {eager:,.0f} eagerly, "
        f"{graphs:,.0f} from graphs ({graphs / eager:.1f} times that), {rounded:,.0f} with TF32 too",
        flush=True,
    )


def presets(*flags):
    for preset, device in itertools.product((walker_ppo, walker_ddpg), (GPU, CPU)):
        with attempting(f"{preset.__name__} on {device}"):
            time_preset(preset, device, flags)


def time_preset(preset, device, flags):
    with tempfile.TemporaryDirectory() as folder:
        minutes = MINUTES if device == GPU else MINUTES / 4
        if status := preset.main([f"--device={device}", f"--minutes={minutes}", f"--out={folder}", "--quiet", *flags]):
            raise RuntimeError(f"the run ended with status {status}")
        end = json.loads(Path(folder, "metrics.jsonl").read_text().splitlines()[-1])
        score = marl.evaluate(folder, episodes=STEPS)["mean_return"] if device == GPU else None
    scored = "" if score is None else f", and {score:.1f} on the stock environment after {minutes} minutes"
    print(f"{preset.__name__} on {device}: {end['step'] / end['seconds']:,.0f} steps a second{scored}", flush=True)


STAGES = {stage.__name__: stage for stage in (tests, simulator, updates, presets)}


def failures_of(name):
    torch.set_num_threads(1)
    with attempting(name):
        STAGES[name]()
    return failures


def in_a_new_process(name):
    """A fault that ends the CUDA context, or the process, would otherwise fail every later stage too."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(failures_of, name).result()


def main(names):
    if not set(names) <= STAGES.keys():
        sys.exit(__doc__)
    if not torch.cuda.is_available():
        sys.exit("Torch finds no GPU here.")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}", flush=True)
    for name in names or STAGES:
        with attempting(name):
            failures.extend(in_a_new_process(name))
    if failures:
        sys.exit("\n".join(["These failed:", *failures]))


if __name__ == "__main__":
    main(sys.argv[1:])
