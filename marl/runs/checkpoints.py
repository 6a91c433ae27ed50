"""The checkpoints of a run folder."""

import json
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from marl.config.files import FORMAT_VERSION
from marl.errors import RunError, UsageError, did_you_mean
from marl.runs import tensorfile
from marl.runs.folder import replacing, write_text
from marl.runs.migrations import migrated_checkpoint
from marl.runs.tensorfile import Damaged

_SUFFIX = ".safetensors"


def path_of(folder: Path, name: str) -> Path:
    return folder / "checkpoints" / f"{name}{_SUFFIX}"


def name_for(step: int) -> str:
    return f"step_{step:012d}"


def newest_first(folder: Path) -> list[Path]:
    """The checkpoints that a run can resume from."""
    return sorted((folder / "checkpoints").glob(f"step_*{_SUFFIX}"), reverse=True)


def snapshot_for(step: int) -> str:
    return f"snapshot_{step:012d}"


def snapshots(folder: Path) -> dict[int, Path]:
    """The policies that a run with rivals keeps from along its course, by step and in order."""
    paths = sorted((folder / "checkpoints").glob(f"snapshot_{'[0-9]' * 12}{_SUFFIX}"))
    return {int(path.stem.partition("_")[2]): path for path in paths}


def most_crowded(steps: Sequence[int]) -> int:
    """The one whose loss leaves the smallest gap. It is never the first or the last."""
    return min(zip(steps, steps[1:], steps[2:], strict=False), key=lambda three: three[2] - three[0])[1]


def remove(path: Path) -> None:
    path.with_suffix(".json").unlink(missing_ok=True)
    path.unlink()


def save(folder: Path, name: str, facts: dict[str, Any], state: dict[str, Any]) -> None:
    """`facts` is JSON data, which is also written beside the file, for people."""
    for key in _spoiled({part: state[part] for part in ("policy", "learner") if part in state}):
        raise RunError(f"{key} holds a NaN or an infinity, so it was not saved.")
    facts = {"format_version": FORMAT_VERSION, **facts}
    with replacing(path_of(folder, name)) as file:
        tensorfile.write(file, facts, state)
    write_text(path_of(folder, name).with_suffix(".json"), json.dumps(facts, indent=1))


def _spoiled(tree: dict[str, Any]) -> Iterator[str]:
    for name, part in tree.items():
        if isinstance(part, dict):
            yield from (f"{name}/{key}" for key in _spoiled(part))
        elif isinstance(part, torch.Tensor) and not part.isfinite().all():
            yield name


def load_named(
    folder: Path, name: str | None, parts: Collection[str] | None, on_damage: Callable[[Path, str], None]
) -> dict[str, Any]:
    """A checkpoint by its file's name, or "latest", or the "first" snapshot. None is the best, else the latest.

    Where several would do, one that is damaged is passed to `on_damage`, and the next is used.
    """
    paths = [] if name == "latest" else [path_of(folder, name or "best")]
    paths += list(snapshots(folder).values())[:1] * (name == "first")
    paths = [path for path in paths + newest_first(folder) * (name in (None, "latest")) if path.is_file()]
    if not paths:
        known = [path.stem for path in (folder / "checkpoints").glob(f"*{_SUFFIX}")]
        if known and name not in (None, "latest"):
            raise UsageError(f"{folder} has no checkpoint called {name}.{did_you_mean(str(name), ['latest', *known])}")
        raise UsageError(f"{folder} is not a run folder with a checkpoint.")
    problems: list[tuple[Path, str]] = []
    for path in paths:
        try:
            saved = migrated_checkpoint(tensorfile.read(path, parts))
        except Damaged as error:
            problems.append((path, str(error)))
            continue
        for damaged, problem in problems:
            on_damage(damaged, f"{problem} Using {path.name} instead.")
        return {**saved, "path": path}
    raise Damaged("\n".join(problem for _, problem in problems))
