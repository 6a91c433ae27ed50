"""Scores `marl train --env ID --minutes M`, with no other setting, against a config that was tuned for the task.

python experiments/defaults.py NAME... [--minutes 1] [--seeds 1 2 3] [--env ID]

The configs are experiments/NAME.toml as the previous release had them. Run it on cores that are idle.
"""

import argparse
import statistics
import subprocess
import tempfile
import tomllib
from pathlib import Path

import marl
from marl.envs.batched import BatchOptions
from marl.envs.survey import opened, random_play

TUNED_AT = "3c2748c"
RANDOM_EPISODES = 30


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
        return marl.train(out=folder, steps=None, quiet=True, gifs=False, **settings).mean_return


def compare(name, minutes, seeds, env):
    text = subprocess.check_output(["git", "show", f"{TUNED_AT}:experiments/{name}.toml"], text=True)
    task = {key: value for key, value in tomllib.loads(text).items() if key in ("env", "env_kwargs")}
    if env is not None:
        task["env"] = env
    random = random_score(**task)
    plain = [closing_score(**task, minutes=minutes, seed=seed) for seed in seeds]
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, f"{name}.toml")
        config.write_text(text)
        tuned = [closing_score(config=config, **task, minutes=minutes, seed=seed) for seed in seeds]
    share = (statistics.median(plain) - random) / (statistics.median(tuned) - random)
    words = [", ".join(f"{each:.4g}" for each in scores) for scores in (plain, tuned)]
    print(f"{name}: random {random:.4g}; default {words[0]}; tuned {words[1]}. {share:.0%} of the way.", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("names", nargs="+")
    parser.add_argument("--minutes", type=float, default=1)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--env", help="in place of the config's, for both")
    given = parser.parse_args()
    for name in given.names:
        compare(name, given.minutes, given.seeds, given.env)
