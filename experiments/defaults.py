"""What `marl train --env ID --minutes M` does with no other setting. Run these on an idle machine.

python experiments/defaults.py score NAME... [--minutes 2] [--seeds 1 2 3]
    On the task of experiments/NAME.toml: the closing scores of random play, the defaults and that config.

python experiments/defaults.py slow [--minutes 2] [--seeds 1 2 3]
    Training on knights-archers-zombies, against the bare environment on the same cores.
"""

import argparse
import json
import statistics
import tempfile
import time
import tomllib
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pettingzoo

import marl
from marl.envs.batched import BatchOptions
from marl.envs.survey import opened, random_play
from marl.processes import usable_cores

SLOW = "butterfly/knights_archers_zombies-v11"
BARE_SECONDS = 10
RANDOM_EPISODES = 30


def trained(folder, **settings):
    """The run, and its last row of metrics."""
    run = marl.train(out=f"{folder}/run", quiet=True, gifs=False, **settings)
    return run, json.loads((run.path / "metrics.jsonl").read_text().splitlines()[-1])


def random_score(env, env_kwargs=None):
    with opened((env, env_kwargs or {}), BatchOptions()) as task:
        returns = [0.0]
        for moment in random_play(task, seed=0):
            returns[-1] += moment.rewards.mean()
            if moment.ended and len(returns) == RANDOM_EPISODES:
                return statistics.mean(returns)
            if moment.ended:
                returns.append(0.0)


def closing_score(**settings):
    with tempfile.TemporaryDirectory() as folder:
        return trained(folder, steps=None, **settings)[0].mean_return


def score(name, minutes, seeds):
    path = Path(__file__).with_name(f"{name}.toml")
    task = {key: value for key, value in tomllib.loads(path.read_text()).items() if key in ("env", "env_kwargs")}
    random = random_score(**task)
    plain = [closing_score(**task, minutes=minutes, seed=seed) for seed in seeds]
    tuned = [closing_score(config=path, minutes=minutes, seed=seed) for seed in seeds]
    share = (statistics.median(plain) - random) / (statistics.median(tuned) - random)
    words = [", ".join(f"{each:.4g}" for each in scores) for scores in (plain, tuned)]
    print(f"{name}: random {random:.4g}; default {words[0]}; tuned {words[1]}. That is {share:.0%} of the way.")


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


def slow(minutes, seed):
    """The bare environment is timed before and after, since a machine's speed drifts."""
    before = bare_on_every_core()
    with tempfile.TemporaryDirectory() as folder:
        run, row = trained(folder, env=SLOW, minutes=minutes, seed=seed, callbacks=[watch := Stopwatch()])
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
    given = parser.parse_args()
    if given.what == "slow":
        for seed in given.seeds:
            slow(given.minutes, seed)
    for name in given.names:
        score(name, given.minutes, given.seeds)
