"""What `marl train --env ID --minutes M` does with no other setting. Run these on an idle machine.

python experiments/defaults.py score NAME... [--minutes 2] [--seeds 1 2 3] [--tuned]
    The closing score on the task of experiments/NAME.toml; with --tuned, that config's own in the same time.

python experiments/defaults.py slow [--minutes 2]
    Training on knights-archers-zombies, against the bare environment on the same cores.
"""

import argparse
import json
import tempfile
import time
import tomllib
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pettingzoo

import marl
from marl.processes import usable_cores

SLOW = "butterfly/knights_archers_zombies-v11"
BARE_SECONDS = 10


def trained(folder, **settings):
    """The run, and its last row of metrics."""
    run = marl.train(out=f"{folder}/run", quiet=True, gifs=False, **settings)
    return run, json.loads((run.path / "metrics.jsonl").read_text().splitlines()[-1])


def score(name, minutes, seed, is_tuned):
    path = Path(__file__).with_name(f"{name}.toml")
    task = {key: value for key, value in tomllib.loads(path.read_text()).items() if key in ("env", "env_kwargs")}
    with tempfile.TemporaryDirectory() as folder:
        run, _ = trained(folder, **({"config": path} if is_tuned else task), minutes=minutes, seed=seed)
    print(f"{name}, seed {seed}, {'tuned' if is_tuned else 'default'}: {run.mean_return:.4g} after {run.steps:,} steps")


def bare_steps_a_second(seed):
    env = pettingzoo.make("parallel", SLOW)
    env.reset(seed=seed)
    start = time.perf_counter()
    steps = 0
    while time.perf_counter() - start < BARE_SECONDS:
        env.step({agent: env.action_space(agent).sample() for agent in env.agents})
        steps += 1
        if not env.agents:
            env.reset()
    return steps / BARE_SECONDS


def bare_on_every_core():
    with ProcessPoolExecutor(cores := usable_cores()) as processes:
        return sum(processes.map(bare_steps_a_second, range(cores)))


class Stopwatch(marl.Callback):
    def on_start(self, training):
        self.started = time.perf_counter()

    def on_finish(self, training):
        self.finished = time.perf_counter()


def slow(minutes):
    """The bare environment is timed before and after, since a machine's speed drifts."""
    before = bare_on_every_core()
    with tempfile.TemporaryDirectory() as folder:
        run, row = trained(folder, env=SLOW, minutes=minutes, callbacks=[watch := Stopwatch()])
        ended = time.perf_counter()
    bare = (before + bare_on_every_core()) / 2
    rate = run.steps / (watch.finished - watch.started - row["time/evaluate_s"])
    evaluating = (row["time/evaluate_s"] + ended - watch.finished) / (ended - watch.started)
    print(f"Between evaluations, training makes {rate:.0f} steps a second: {rate / bare:.0%} of the bare {bare:.0f}.")
    print(f"Evaluations, the closing score and the report take {evaluating:.1%} of the run.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("what", choices=["score", "slow"])
    parser.add_argument("names", nargs="*")
    parser.add_argument("--minutes", type=float, default=2)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--tuned", action="store_true")
    given = parser.parse_args()
    if given.what == "slow":
        slow(given.minutes)
    for name in given.names:
        for seed in given.seeds:
            score(name, given.minutes, seed, given.tuned)
