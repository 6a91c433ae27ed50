"""Is it the talk that helps, or the depth that a round adds? Trains a task three ways, two runs at a time.

python experiments/three_ways.py experiments/legs.toml
python experiments/three_ways.py walker_ppo --steps 18000000 --workers 0 --threads 1 --copies 128 --no-gifs

Other flags go to the training runs. Finished ones are kept, and the comparison is runs/NAME/report.html.
"""

import argparse
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from launch import python, trained

# Gains are over the first, which is as deep as the second and as silent as the third.
WAYS = {"offers_lost": ["--drop-rate", 1], "negotiating": [], "no_rounds": ["--rounds", 0]}


def compare(task, flags, seeds, name):
    root = Path("runs", name or f"{Path(task).stem}_three_ways")
    with ThreadPoolExecutor(2) as cores:
        runs = [
            cores.submit(trained, task, [*flags, *more], seed, root / f"{way}_{seed}")
            for seed in seeds
            for way, more in WAYS.items()
        ]
    folders = [run.result() for run in runs]
    python("-m", "marl", "report", *folders, "--out", root / "report.html", "--export", root / "export")
    print((root / "export/comparison.csv").read_text(encoding="utf-8"))


def main():
    parser = argparse.ArgumentParser(usage=__doc__, allow_abbrev=False)
    parser.add_argument("task")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3, 4, 5])
    parser.add_argument("--name", help="of the folder under runs/")
    options, flags = parser.parse_known_args()
    compare(options.task, flags, options.seeds, options.name)


if __name__ == "__main__":
    main()
