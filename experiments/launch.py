"""How the experiments start their runs, each in a process of its own."""

import subprocess
import sys


def python(*arguments):
    return subprocess.run([sys.executable, *map(str, arguments)], check=True, stdout=subprocess.PIPE).stdout


def trained(task, flags, seed, folder):
    """`task` is a config, or a preset's name. A finished folder is kept."""
    command = ["marl", "train", "--config", task] if task.endswith(".toml") else [f"marl.experiments.{task}"]
    if not (folder / "result.json").exists():
        python("-m", *command, *flags, "--quiet", "--seed", seed, "--out", folder)
    return folder
