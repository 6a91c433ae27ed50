"""The checkpoints of a run folder.

A replay is far larger than all the rest, so a run keeps only its newest, in a file of its own. A checkpoint holds
where the replay stood, and an earlier one is resumed by winding the newest back.
"""

import json
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from marl.config.files import FORMAT_VERSION
from marl.errors import RunError, UsageError, did_you_mean, say
from marl.policy.negotiation.topology import is_plain_topology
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


def run_and_checkpoint(text: str) -> tuple[Path, str | None] | None:
    """Split RUN or RUN:CHECKPOINT into a folder and a name. Returns None if there is no such folder."""
    run, _, name = text.rpartition(":")
    if Path(text).expanduser().is_dir():
        return Path(text).expanduser(), None
    return (Path(run).expanduser(), name) if run and (Path(run).expanduser() / "checkpoints").is_dir() else None


def most_crowded(steps: Sequence[int]) -> int:
    """Return the step whose removal leaves the smallest gap. It is never the first or the last."""
    return min(zip(steps, steps[1:], steps[2:], strict=False), key=lambda three: three[2] - three[0])[1]


def remove(path: Path) -> None:
    path.with_suffix(".json").unlink(missing_ok=True)
    path.unlink()


def save(folder: Path, name: str, facts: dict[str, Any], state: dict[str, Any]) -> None:
    """Write a checkpoint, and its replay if it has one.

    `facts` is JSON data, which is also written beside it for people.
    """
    weights: dict[str, Any] = {part: state[part] for part in ("policy", "learner") if part in state}
    if key := next(_not_finite(weights), None):
        raise RunError(f"{key} holds a NaN or an infinity, so it was not saved.")
    facts = {"format_version": FORMAT_VERSION, **facts}
    replay = state.get("experience")
    if replay:
        with replacing(folder / "replay" / f"{name}{_SUFFIX}") as file:
            tensorfile.write(file, {"format_version": FORMAT_VERSION}, replay)
        state = state | {"experience": {"cursors": replay["cursors"]}}
    with replacing(path_of(folder, name)) as file:
        tensorfile.write(file, facts, state)
    write_text(path_of(folder, name).with_suffix(".json"), json.dumps(facts, indent=1))
    if replay:
        for path in _replays(folder):
            if path.stem != name:
                path.unlink()


def _replays(folder: Path) -> list[Path]:
    """List the run's replays, oldest first. There are two only if it was killed as it saved."""
    return sorted((folder / "replay").glob(f"step_*{_SUFFIX}"))


def _replay_for(checkpoint: Path, cursors: np.ndarray) -> dict[str, Any]:
    """Load the checkpoint's replay, or else a later one with the cursors to wind back to.

    Returns {} if none is whole.
    """
    for path in _replays(checkpoint.parent.parent):
        if path.name >= checkpoint.name:
            try:
                replay = tensorfile.read(path, mapped=True)["state"]
            except Damaged as error:
                say(str(error))
                continue
            return replay if path.name == checkpoint.name else replay | {"back_to": cursors}
    return {}


def _not_finite(tree: dict[str, Any]) -> Iterator[str]:
    """Yield the path of each tensor that holds a NaN or an infinity."""
    for name, part in tree.items():
        if isinstance(part, dict):
            yield from (f"{name}/{key}" for key in _not_finite(part))
        elif isinstance(part, torch.Tensor) and not part.isfinite().all():
            yield name


def load_named(
    folder: Path, name: str | None, parts: Collection[str] | None, on_damage: Callable[[Path, str], None]
) -> dict[str, Any]:
    """A checkpoint by its file's name, or "latest", or the "first" snapshot. None is the best, else the latest.

    Where several would do, one that is damaged is passed to `on_damage`, and the next is used.
    """
    paths = [] if name == "latest" else [path_of(folder, name or "best")]
    if name == "first":
        paths += list(snapshots(folder).values())[:1]
    if name in (None, "latest"):
        paths += newest_first(folder)
    paths = [path for path in paths if path.is_file()]
    if not paths:
        known = [path.stem for path in (folder / "checkpoints").glob(f"*{_SUFFIX}")]
        if known and name not in (None, "latest"):
            raise UsageError(f"{folder} has no checkpoint called {name}.{did_you_mean(str(name), ['latest', *known])}")
        raise UsageError(f"{folder} is not a run folder with a checkpoint.")
    problems: list[tuple[Path, str]] = []
    for path in paths:
        try:
            saved = migrated_checkpoint(tensorfile.read(path, parts) | {"path": path})
        except Damaged as error:
            problems.append((path, str(error)))
            continue
        for damaged, problem in problems:
            on_damage(damaged, f"{problem} Using {path.name} instead.")
        _require_no_code(saved)
        if (replay := saved["state"].get("experience")) and "rows" not in replay:
            saved["state"]["experience"] = _replay_for(path, replay["cursors"])
        return saved
    raise Damaged("\n".join(problem for _, problem in problems))


def _require_no_code(saved: dict[str, Any]) -> None:
    """Refuse a checkpoint whose topology names code.

    Other fields that can name code are only compared, never loaded.
    """
    for topology in (saved["policy"].get("topology"), saved["env"].get("topology")):
        if not (topology is None or is_plain_topology(topology)):
            raise UsageError(f"{saved['path']} names code for its topology, {topology!r}. A checkpoint runs no code.")
