"""Trains a walker task on several seeds, and scores each on the stock environment.

python experiments/walkers.py walker_ppo                       a preset
python experiments/walkers.py experiments/bipedal.toml         a config
python experiments/walkers.py experiments/legs.toml --three-ways

Other flags go to the training runs. A seed whose folder is finished is only scored again.
"""

import argparse
import json
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

EPISODES = 100
WAYS = {"negotiating": [], "silent": ["--rounds", "0"], "offers_lost": ["--drop-rate", "1"]}


def python(*arguments):
    return subprocess.run([sys.executable, "-m", *map(str, arguments)], check=True, stdout=subprocess.PIPE).stdout


def train_and_score(command, folder, seed):
    if not (folder / "result.json").exists():
        python(*command, "--quiet", "--seed", seed, "--out", folder)
    result = json.loads(python("marl", "eval", folder, "--episodes", EPISODES, "--json"))
    steps = json.loads((folder / "metrics.jsonl").read_text().splitlines()[-1])["step"]
    print(
        f"{folder}: {result['mean_return']:.1f} on {result['env']}, {result['distance']:.1f} m, "
        f"{result['fall_rate']:.0%} falls; the checkpoint of step {result['step']:,} of {steps:,}",
        flush=True,
    )
    return result["mean_return"]


def main():
    parser = argparse.ArgumentParser(usage=__doc__, allow_abbrev=False)
    parser.add_argument("task")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--name", help="of the folder under runs/")
    parser.add_argument("--three-ways", action="store_true", help="negotiating, silent, and with every offer lost")
    options, flags = parser.parse_known_args()
    is_config = options.task.endswith(".toml")
    command = ["marl", "train", "--config", options.task] if is_config else [f"marl.experiments.{options.task}"]
    root = Path("runs", options.name or Path(options.task).stem)

    # A budget in minutes needs the machine to itself. The three ways count steps, and take a core each.
    with ThreadPoolExecutor(2 if options.three_ways else 1) as cores:
        scores = {
            way: [
                cores.submit(train_and_score, [*command, *flags, *more], root / way / f"seed_{seed}", seed)
                for seed in options.seeds
            ]
            for way, more in (WAYS if options.three_ways else {"": []}).items()
        }
    for way, futures in scores.items():
        print(f"{way} median: {statistics.median(future.result() for future in futures):.1f}".strip())


if __name__ == "__main__":
    main()
