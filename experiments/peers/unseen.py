"""Default settings on five tasks that ours were not tuned on: today's, an earlier commit's, and Stable-Baselines3's.

python experiments/peers/unseen.py COMMIT [TASK...] [--seeds 1 2 3]

Each trains for a minute, and its last policy is scored. Run it under `taskset`, to give each the same core.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from statistics import median

import work
from compare import HERE, carry_out

# It uses only names that every release has.
PROGRAM = """
import json, sys, marl
env, kwargs, seed, minutes, episodes = json.loads(sys.argv[1])
run = marl.train(env, env_kwargs=kwargs, seed=seed, minutes=minutes, gifs=False, quiet=True)
print(marl.evaluate(run, checkpoint="latest", episodes=episodes)["mean_return"])
"""


def score_of_marl(source, task, seed):
    arguments = json.dumps([*work.UNSEEN[task], seed, work.UNSEEN_MINUTES, work.UNSEEN_EPISODES])
    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, "-c", PROGRAM, arguments]
        printed = subprocess.check_output(command, cwd=scratch, env=os.environ | {"PYTHONPATH": str(source)})
    return float(printed.split()[-1])


def compare(task, seeds, earlier):
    scorers = {
        "today": lambda seed: score_of_marl(HERE.parents[1], task, seed),
        "earlier": lambda seed: score_of_marl(earlier, task, seed),
        "sb3": lambda seed: carry_out("sb3", "unseen_score", task, str(seed)),
    }
    for library, scorer in scorers.items():
        own = list(map(scorer, seeds))
        print(f"{task}, {library}: {median(own):.4g} ({', '.join(f'{score:.4g}' for score in own)})", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("commit")
    parser.add_argument("tasks", nargs="*", default=list(work.UNSEEN))
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", given.commit, "marl"])
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        for name in given.tasks:
            compare(name, given.seeds, folder)
