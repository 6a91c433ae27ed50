"""Types in every code block of one page, in order, with tiny budgets: python reader.py PAGE.md"""

import importlib
import os
import re
import shlex
import subprocess
import sys
import types
from pathlib import Path

import marl
from marl import cli
from marl.browser.projector import Projector
from marl.config.layers import flag
from marl.runs import job
from marl.viz.charts import Chart
from tests.helpers import BRIEF, ROOT
from tests.sealed import PRIVATE

TINY = BRIEF | {"steps": 60, "episode_limit": 20, "update_every": 20, "minibatches": 2}
TINY_FLAGS = [f"{flag(name)}={value}" for name, value in TINY.items()]
INSTALLING = ("python -m venv ", "pip install ")  # test_cli.py installs the package


def shell(line):
    words = shlex.split(line, comments=True)
    if not words or line.startswith(INSTALLING):
        return 0
    match words:
        case ["make", target]:
            return subprocess.call(["make", "--dry-run", "-C", ROOT, target])
        case ["python", "-m", preset, *flags]:
            return importlib.import_module(preset).main([*flags, *TINY_FLAGS])
        case ["marl", "train", *flags]:
            return cli.main(["train", *flags, *TINY_FLAGS])
        case ["marl", "sweep", *flags]:
            few = "--trials=2" if "--search" in flags else "--seeds=1"
            return cli.main(["sweep", *flags, *TINY_FLAGS, few, "--no-gifs"])
        case ["marl", "resume", *flags]:
            return cli.main(["resume", *flags, *["--steps=200"] * ("--steps" in flags)])
        case ["marl", "exploit", *flags]:
            return cli.main(["exploit", *flags, "--steps=250", "--episodes=4"])
        case ["marl", "browse", *arguments]:
            Projector.work = lambda projector: None  # which would wait for Ctrl-C
            return cli.main(["browse", *arguments])
        case ["marl", *arguments]:
            return cli.main(arguments)
    raise ValueError(f"No way to run {line}")


def run_here(command, **options):
    """A sweep's run, without the seconds that a new Python takes. tests/sweeps/ starts real ones."""
    status = cli.main(command[3:])
    return types.SimpleNamespace(poll=lambda: status)


def read(page):
    job.subprocess, Chart.svg = types.SimpleNamespace(Popen=run_here, DEVNULL=None), lambda chart: ""
    train, resume = marl.train, marl.resume
    marl.train = lambda *arguments, **settings: train(*arguments, **settings | TINY)
    marl.resume = lambda run, **settings: resume(run, **settings | {"steps": 200} if "steps" in settings else settings)
    for language, block in re.findall(r"^```(\w+)\n(.*?)^```$", page.read_text(), re.DOTALL | re.MULTILINE):
        if named := re.match(r"# (\S+\.(toml|py))\n", block):  # a file
            Path(named[1]).write_text(block)
        elif language == "python":
            exec(compile(block, page, "exec"), {"__name__": "__main__"})
        else:
            assert language == "sh", language
            for line in block.splitlines():
                assert shell(line) == 0, line


def read_in(folder, page):
    os.chdir(folder)
    os.environ.update(PRIVATE, HOME=str(folder))
    with open("stderr.txt", "w") as log:
        os.dup2(log.fileno(), 2)
    read(page)


if __name__ == "__main__":
    read(Path(sys.argv[1]))
