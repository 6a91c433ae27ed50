"""Default training on slow environments, against the bare environment on the same cores. Run it on an idle machine.

python experiments/slow.py zombies|mobile|sumo ... [--minutes 1] [--seeds 1 2 3]

`mobile` needs: pip install mobile-env. `sumo` needs: pip install sumo-rl eclipse-sumo libsumo
"""

import argparse
import importlib.resources
import json
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import gymnasium
import pettingzoo

import marl
from marl.processes import usable_cores

BARE_SECONDS = 5


def zombies():
    return pettingzoo.make("parallel", "butterfly/knights_archers_zombies-v11")


def mobile():
    return gymnasium.make("mobile_env:mobile-medium-ma-v0")


def sumo():
    """One junction in Cologne, in the morning's rush hour."""
    os.environ["LIBSUMO_AS_TRACI"] = "1"
    importlib.import_module("sumo")  # it tells sumo_rl where SUMO is
    cologne = importlib.resources.files("sumo_rl") / "nets/RESCO/cologne1/cologne1"
    files = {"net_file": f"{cologne}.net.xml", "route_file": f"{cologne}.rou.xml"}
    return gymnasium.make("sumo-rl-v0", **files, begin_time=25_200, num_seconds=3600, sumo_warnings=False)


TASKS = {make.__name__: make for make in (zombies, mobile, sumo)}


def step_at_random(env):
    if isinstance(env, gymnasium.Env):
        _, _, terminated, truncated, _ = env.step(env.action_space.sample())
        has_ended = terminated or truncated
    else:
        env.step({agent: env.action_space(agent).sample() for agent in env.agents})
        has_ended = not env.agents
    if has_ended:
        env.reset()


def bare_steps_a_second(make, seed):
    env = make()
    env.reset(seed=seed)
    start = time.perf_counter()
    steps = 0
    while time.perf_counter() - start < BARE_SECONDS:
        step_at_random(env)
        steps += 1
    return steps / BARE_SECONDS


def bare_on_every_core(make):
    with ProcessPoolExecutor(cores := usable_cores()) as processes:
        return sum(processes.map(bare_steps_a_second, [make] * cores, range(cores)))


class Stopwatch(marl.Callback):
    def on_start(self, training):
        self.started = time.perf_counter()

    def on_finish(self, training):
        self.finished = time.perf_counter()


def measure(make, minutes, seed):
    """The bare environment is timed before and after, since a machine's speed drifts."""
    watch = Stopwatch()
    before = bare_on_every_core(make)
    with tempfile.TemporaryDirectory() as folder:
        run = marl.train(make, minutes=minutes, seed=seed, out=folder, callbacks=[watch], quiet=True, gifs=False)
        ended = time.perf_counter()
        last_row = json.loads((run.path / "metrics.jsonl").read_text().splitlines()[-1])
    bare = (before + bare_on_every_core(make)) / 2

    evaluations = last_row["time/evaluate_s"]
    rate = run.steps / (watch.finished - watch.started - evaluations)
    evaluating = (evaluations + ended - watch.finished) / (ended - watch.started)
    print(
        f"{make.__name__}, seed {seed}: between evaluations, {rate:.0f} steps a second, which is {rate / bare:.0%} of "
        f"the bare {bare:.0f}. Evaluations, the closing score and the report take {evaluating:.1%} of the run.",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("tasks", nargs="+", choices=TASKS)
    parser.add_argument("--minutes", type=float, default=1)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    given = parser.parse_args()
    for name in given.tasks:
        for seed in given.seeds:
            measure(TASKS[name], given.minutes, seed)
