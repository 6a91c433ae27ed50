"""Writes marl/__init__.pyi from the settings' declarations: python -m tests.stub"""

import dataclasses
import subprocess
import sys

import marl
from marl.config.commands import AnalyseOptions, EvalOptions, ExploitOptions, ReplayOptions, TournamentOptions
from marl.config.layers import RESUME_SETTINGS
from marl.training.configuring import FIELDS
from tests.helpers import ROOT

PATH = ROOT / "marl/__init__.pyi"
FOLDER, CALLBACKS = "str | PathLike[str]", "callbacks: Sequence[Callback] = ..."


def keywords(fields):
    return [f"{each.name}: {' | '.join(hints(each.metadata['kind'].hint))} = ..." for each in fields]


def hints(union):
    """Each member once, with None last. A union inside brackets is one member."""
    members, depth = [""], 0
    for part in union.split(" | "):
        members[-1] += " | " * (depth > 0) + part
        depth += part.count("[") - part.count("]")
        members += [""] * (depth == 0)
    return sorted(dict.fromkeys(members[:-1]), key=lambda member: member == "None")


def function(name, parameters, result):
    return f'def {name}({", ".join(parameters)}) -> {result}:\n    """{getattr(marl, name).__doc__}"""\n'


def stub():
    (env,), settings = keywords([FIELDS["env"]]), keywords(each for each in FIELDS.values() if each.name != "env")
    again = keywords(FIELDS[name] for name in (*RESUME_SETTINGS, "replay_size", "env_kwargs", "eval_env_kwargs"))
    written = {
        "train": ([env.replace(" =", " | None ="), "*", CALLBACKS, f"config: {FOLDER} | None = ...", *settings], "Run"),
        "resume": ([f"run: {FOLDER}", "*", CALLBACKS, *again], "Run"),
        "evaluate": ([f"run: {FOLDER}", "*", *keywords(dataclasses.fields(EvalOptions))], "dict[str, Any]"),
        "analyse": ([f"run: {FOLDER}", "*", *keywords(dataclasses.fields(AnalyseOptions))], "dict[str, Any]"),
        "exploit": ([f"run: {FOLDER}", "*", *keywords(dataclasses.fields(ExploitOptions))], "dict[str, Any]"),
        "replay": (
            [f"run: {FOLDER}", "episode: int | str", "*", *keywords(dataclasses.fields(ReplayOptions))],
            "dict[str, Any]",
        ),
        "tournament": (
            [f"runs: {FOLDER} | Sequence[{FOLDER}]", "*", *keywords(dataclasses.fields(TournamentOptions))],
            "dict[str, Any]",
        ),
    }
    lines = [
        "# Written by `python -m tests.stub`, so that editors and type checkers know every keyword.",
        "from collections.abc import Callable, Mapping, Sequence\nfrom os import PathLike\nfrom typing import Any",
        "from marl import algorithms as algorithms, nn as nn",
        *(f"from {getattr(marl, name).__module__} import {name}" for name in marl.__all__ if name not in written),
        f"__all__ = {sorted(marl.__all__)}\n__version__: str",
        *(function(name, *signature) for name, signature in written.items()),
    ]
    text = "\n".join(lines)
    for command in (["check", "--fix", "--select=I,RUF022", "--quiet"], ["format"]):
        ruff = [sys.executable, "-m", "ruff", *command, f"--stdin-filename={PATH}"]
        text = subprocess.run(ruff, input=text, capture_output=True, text=True, check=True, cwd=ROOT).stdout
    return text


if __name__ == "__main__":
    PATH.write_text(stub())
