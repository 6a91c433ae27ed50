"""Trains a walker task on several seeds, one run after another, and scores each on the stock environment.

python experiments/walkers.py walker_ppo                       a preset
python experiments/walkers.py experiments/bipedal.toml         a config
python experiments/walkers.py walker_ppo --steps 5e6 --rounds 0 --name silent

Other flags go to the training run. A seed whose folder is finished is only scored again.
"""

import argparse
import statistics
import subprocess
import sys
from pathlib import Path

import marl

EPISODES = 100


def main():
    parser = argparse.ArgumentParser(usage=__doc__, allow_abbrev=False)
    parser.add_argument("task")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--name", help="of the folder under runs/")
    options, flags = parser.parse_known_args()
    is_config = options.task.endswith(".toml")
    command = ["marl", "train", "--config", options.task] if is_config else [f"marl.experiments.{options.task}"]

    scores = []
    for seed in options.seeds:
        folder = Path("runs", options.name or Path(options.task).stem, f"seed_{seed}")
        if not (folder / "result.json").exists():
            arguments = [*command, *flags, "--quiet", "--seed", str(seed), "--out", str(folder)]
            subprocess.run([sys.executable, "-m", *arguments], check=True)
        result = marl.evaluate(folder, episodes=EPISODES)
        scores.append(result["mean_return"])
        print(
            f"seed {seed}: {scores[-1]:.1f} on {result['env']}, {result['distance']:.1f} m, "
            f"{result['fall_rate']:.0%} falls; the checkpoint of step {result['step']:,}",
            flush=True,
        )
    print(f"median: {statistics.median(scores):.1f}")


if __name__ == "__main__":
    main()
