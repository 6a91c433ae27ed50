"""marl against other libraries. Each is installed from the package index into its own environment in runs/peers/.

python experiments/peers/compare.py speed [TASK...]     one process at a time: run it on an idle machine
python experiments/peers/compare.py score [LIBRARY...]  10 minutes each, two at a time
python experiments/peers/compare.py vmas [SCENARIO...]  20 minutes of BenchMARL, and our config, on each of their seeds
python experiments/peers/compare.py jaxmarl [TASK...]   JaxMARL on every core, and then our defaults in half its time

Each side has one thread, except in ppo_bipedal_two_cores and against JaxMARL.
A speed is the median of the turns, and so is a ratio.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

from marl.processes import ONE_THREAD

HERE = Path(__file__).resolve().parent
PEERS = {
    "machin": "machin==0.4.2 moviepy<2",
    "sb3": "stable-baselines3==2.9.2 supersuit==3.11.0 gymnasium[box2d]==1.4.0 pettingzoo[sisl]==1.28.0 "
    "gymnasium-robotics==1.4.2 mpe2==1.2.0",
    "benchmarl": "benchmarl==1.5.2 torchrl==0.11.1 pettingzoo==1.24.3 Box2D==2.3.10 pygame pymunk<7 scipy vmas==1.5.2",
}
RACES = {  # the peer, what is counted, and how often the two take turns
    "maddpg_update": ("machin", "updates", 5),
    "td3_update": ("sb3", "updates", 5),
    "ppo_bipedal": ("sb3", "steps", 3),
    "ppo_bipedal_two_cores": ("sb3", "steps", 3),
    "ppo_spread": ("jaxmarl", "steps", 3),
    "mappo_multiwalker": ("benchmarl", "steps", 3),
    "maddpg_multiwalker": ("benchmarl", "steps", 3),
}


def python_with(library):
    if library in ("marl", "jaxmarl"):  # the second is among our extras
        return sys.executable
    folder, packages = Path("runs/peers", library).absolute(), f"torch==2.13.0 {PEERS[library]}"
    python, receipt = folder / "bin/python", folder / "installed.txt"
    if not receipt.exists() or receipt.read_text() != packages:
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([python, "-m", "pip", "install", "-q", *packages.split()], check=True)
        receipt.write_text(packages)
    return python


def carry_out(library, task, *arguments):
    command = [python_with(library), HERE / f"with_{library}.py", task, *arguments]
    variables = os.environ | ONE_THREAD | {"SDL_VIDEODRIVER": "dummy", "PYGAME_HIDE_SUPPORT_PROMPT": "1"}
    with tempfile.TemporaryDirectory() as scratch:
        result = subprocess.run(command, cwd=scratch, env=variables, capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"{library} failed at {task}:\n{result.stderr}")
    return json.loads(result.stdout.splitlines()[-1])


def speed(task):
    peer, unit, rounds = RACES[task]
    pairs = [(carry_out(peer, task), carry_out("marl", task)) for _ in range(rounds)]
    (theirs, ours), ratios = map(median, zip(*pairs, strict=True)), [own / other for other, own in pairs]
    medians = f"{peer} {theirs:.1f} {unit} a second, marl {ours:.1f}: {median(ratios):.2f} times"
    print(f"{task}: {medians} (each turn: {', '.join(f'{ratio:.2f}' for ratio in ratios)})", flush=True)


def score(library):
    result = carry_out(library, "multiwalker_score")
    print(f"{library}: {result['score']:.1f} after {result['steps']:,} steps", flush=True)


def vmas(scenario):
    for library, seeds in (("benchmarl", "012"), ("marl", "12345")):
        for seed in seeds:
            words = "{score:.4g} after {steps:,} steps and {minutes:.1f} minutes"
            result = carry_out(library, "vmas_score", scenario, seed)
            print(f"{scenario}, {library}, seed {seed}: {words.format(**result)}", flush=True)


def jaxmarl(task):
    words = "{score:.4g} after {steps:,} steps and {seconds:.0f} s"
    for seed in "123":
        theirs = carry_out("jaxmarl", task, seed)
        ours = carry_out("marl", task, seed, str(theirs["seconds"] / 2))
        print(f"{task}, seed {seed}: JaxMARL {words.format(**theirs)}; marl {words.format(**ours)}", flush=True)


def main():
    measures = {
        "speed": (speed, RACES, 1),
        "score": (score, ["marl", "benchmarl", "sb3"], 2),
        "vmas": (vmas, ["balance", "navigation"], 2),
        "jaxmarl": (jaxmarl, ["spread", "smax"], 1),
    }
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("what", choices=measures)
    parser.add_argument("only", nargs="*")
    options = parser.parse_args()
    measure, known, at_once = measures[options.what]
    if unknown := set(options.only) - set(known):
        parser.error(f"{', '.join(unknown)}: choose from {', '.join(known)}")
    if at_once > 1:
        python_with("benchmarl")  # or two might install it at once
    with ThreadPoolExecutor(at_once) as cores:
        list(cores.map(measure, options.only or known))


if __name__ == "__main__":
    main()
