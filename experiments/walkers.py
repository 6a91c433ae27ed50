"""Trains a walker task on several seeds, and scores each on the stock environment.

python experiments/walkers.py walker_ppo --seeds-of COMMIT 5   a preset, on seeds that nobody picked
python experiments/walkers.py experiments/bipedal.toml         a config
python experiments/walkers.py marl/multiwalker-v0 --minutes 3  the defaults

Other flags go to the training runs. A seed whose folder is finished is only scored again.
"""

import argparse
import json
import statistics
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import three_ways
from launch import python, trained

EPISODES = 100


def seeds_of(commit, count):
    """Its hash, four hexadecimal digits at a time. Nobody can know them before the settings are committed."""
    digits = subprocess.check_output(["git", "rev-parse", "--verify", f"{commit}^{{commit}}"], text=True).strip()
    return [int(digits[4 * index : 4 * index + 4], 16) for index in range(int(count))]


def scored(folder, checkpoint):
    flags = ["--checkpoint", checkpoint, "--episodes", EPISODES, "--json"]
    return json.loads(python("-m", "marl", "eval", folder, *flags))


def score(folder):
    end = json.loads((folder / "metrics.jsonl").read_text().splitlines()[-1])
    best_is_last = json.loads((folder / "result.json").read_text())["step"] == end["step"]
    with ThreadPoolExecutor(2) as cores:
        results = list(cores.map(scored, [folder] * 2, ["best"] if best_is_last else ["best", "latest"]))
    best, last = results[0], results[-1]
    print(
        f"{folder}: {best['mean_return']:.1f} on {best['env']}, {best['distance']:.1f} m, "
        f"{best['fall_rate']:.0%} falls; the checkpoint of step {best['step']:,} of {end['step']:,}. "
        f"The last scores {last['mean_return']:.1f}. Evaluating took {end['time/evaluate_s'] / end['seconds']:.1%}",
        flush=True,
    )
    return best["mean_return"]


def main():
    parser = argparse.ArgumentParser(usage=__doc__, allow_abbrev=False)
    parser.add_argument("task")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--seeds-of", nargs=2, metavar=("COMMIT", "COUNT"), help="take up to 10 seeds from its hash")
    parser.add_argument("--name", help="of the folder under runs/")
    parser.add_argument("--three-ways", action="store_true", help="as three_ways.py does")
    options, flags = parser.parse_known_args()
    seeds = seeds_of(*options.seeds_of) if options.seeds_of else options.seeds
    if options.three_ways:
        three_ways.compare(options.task, flags, seeds, options.name)
        return
    root = Path("runs", options.name or Path(options.task).stem)
    # One at a time: a budget in minutes needs the machine to itself.
    scores = [score(trained(options.task, flags, seed, root / f"seed_{seed}")) for seed in seeds]
    print(f"median: {statistics.median(scores):.1f}; worst: {min(scores):.1f}")


if __name__ == "__main__":
    main()
