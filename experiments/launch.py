"""How the experiments start their runs, each in a process of its own."""

import subprocess
import sys


def python(*arguments):
    return subprocess.run([sys.executable, *map(str, arguments)], check=True, stdout=subprocess.PIPE).stdout


def command_for(task):
    """`task` is a config, the id of an environment, or a preset's name."""
    if task.endswith(".toml"):
        return ["marl", "train", "--config", task]
    if "/" in task:
        return ["marl", "train", "--env", task]
    return [f"marl.experiments.{task}"]


def trained(task, flags, seed, folder):
    """A finished folder is kept."""
    if not (folder / "result.json").exists():
        python("-m", *command_for(task), *flags, "--quiet", "--seed", seed, "--out", folder)
    return folder
