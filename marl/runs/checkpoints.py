"""Checkpoints: tensors in safetensors, and everything else as JSON in the same file's header."""

import json
import struct
import zlib
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import safetensors
import torch

from marl.config.files import FORMAT_VERSION, check_version
from marl.errors import RunError, UsageError, did_you_mean
from marl.runs.folder import replacing

_SUFFIX = ".safetensors"


class Damaged(UsageError):
    pass


def path_of(folder: Path, name: str) -> Path:
    return folder / "checkpoints" / f"{name}{_SUFFIX}"


def name_for(step: int) -> str:
    return f"step_{step:012d}"


def newest_first(folder: Path) -> list[Path]:
    """The checkpoints that a run can resume from."""
    return sorted((folder / "checkpoints").glob(f"step_*{_SUFFIX}"), reverse=True)


def remove(path: Path) -> None:
    path.with_suffix(".json").unlink(missing_ok=True)
    path.unlink()


def save(folder: Path, name: str, facts: dict[str, Any], state: dict[str, Any]) -> None:
    """`facts` is JSON data, also written beside the file for people. `state` nests dicts, arrays and JSON."""
    facts = {"format_version": FORMAT_VERSION, **facts}
    arrays: dict[str, np.ndarray] = {}
    header = json.dumps({**facts, "state": _set_aside(state, "", arrays)})
    with replacing(path_of(folder, name)) as file:
        _write_safetensors(file, arrays, {"marl": header, "crc32": str(zlib.crc32(header.encode()))})
    with replacing(path_of(folder, name).with_suffix(".json")) as file:
        file.write(json.dumps(facts, indent=1).encode())


def load(path: Path, parts: Collection[str] | None = None) -> dict[str, Any]:
    """The facts, with the state under "state": all of it, or only `parts`."""
    try:
        with safetensors.safe_open(path, "np") as file:
            text = file.metadata()["marl"]
            header = json.loads(text)
            if type(header.get("format_version")) is int:  # first, since a newer format may be checked otherwise
                check_version(header["format_version"], path)
            if file.metadata()["crc32"] != str(zlib.crc32(text.encode())):
                raise Damaged(f"{path} is damaged: its header fails its checksum.")
            state = {name: part for name, part in header["state"].items() if parts is None or name in parts}
            return {**header, "state": _put_back(state, file, path)}
    except (safetensors.SafetensorError, OSError, KeyError, TypeError, AttributeError, json.JSONDecodeError) as error:
        raise Damaged(f"{path} is damaged, or is not a checkpoint: {error}") from error


def load_named(
    folder: Path, name: str | None, parts: Collection[str] | None, on_damage: Callable[[Path, str], None]
) -> dict[str, Any]:
    """A checkpoint by its file's name, or "latest". None is the best, else the latest.

    Where several would do, one that is damaged is passed to `on_damage`, and the next is used.
    """
    paths = [] if name == "latest" else [path_of(folder, name or "best")]
    paths = [path for path in paths + newest_first(folder) * (name in (None, "latest")) if path.is_file()]
    if not paths:
        known = [path.stem for path in (folder / "checkpoints").glob(f"*{_SUFFIX}")]
        if known and name not in (None, "latest"):
            raise UsageError(f"{folder} has no checkpoint called {name}.{did_you_mean(str(name), ['latest', *known])}")
        raise UsageError(f"{folder} is not a run folder with a checkpoint.")
    problems: list[tuple[Path, str]] = []
    for path in paths:
        try:
            saved = load(path, parts)
        except Damaged as error:
            problems.append((path, str(error)))
            continue
        for damaged, problem in problems:
            on_damage(damaged, f"{problem} Using {path.name} instead.")
        return {**saved, "path": path}
    raise Damaged("\n".join(problem for _, problem in problems))


def _write_safetensors(file: BinaryIO, arrays: dict[str, np.ndarray], metadata: dict[str, str]) -> None:
    """The library's own writer would first copy everything, a replay included."""
    ordered = sorted(arrays.items(), key=lambda item: -item[1].itemsize)  # so that every array is aligned
    index: dict[str, Any] = {"__metadata__": metadata}
    offset = 0
    for key, array in ordered:
        dtype = "BOOL" if array.dtype == bool else f"{array.dtype.kind.upper()}{8 * array.itemsize}"
        index[key] = {"dtype": dtype, "shape": array.shape, "data_offsets": [offset, offset + array.nbytes]}
        offset += array.nbytes
    text = json.dumps(index).encode()
    text += b" " * (-len(text) % 8)
    file.write(struct.pack("<Q", len(text)) + text)
    for _, array in ordered:
        file.write(_bytes_of(array))


def _bytes_of(array: np.ndarray) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


def _set_aside(value: Any, key: str, arrays: dict[str, np.ndarray]) -> Any:
    if isinstance(value, dict):
        return {name: _set_aside(item, f"{key}/{name}".lstrip("/"), arrays) for name, item in value.items()}
    if isinstance(value, torch.Tensor):
        if not value.isfinite().all():
            raise RunError(f"{key} holds a NaN or an infinity, so it was not saved.")
        return {**_set_aside(value.detach().cpu().numpy(), key, arrays), "torch": True}
    if isinstance(value, np.ndarray):
        arrays[key] = np.asarray(value, order="C")
        return {"__array__": key, "crc32": zlib.crc32(_bytes_of(arrays[key]))}
    return value


def _put_back(value: Any, file: Any, path: Path) -> Any:
    if not isinstance(value, dict):
        return value
    if "__array__" not in value:
        return {name: _put_back(item, file, path) for name, item in value.items()}
    array = file.get_tensor(value["__array__"])
    if zlib.crc32(_bytes_of(array)) != value["crc32"]:
        raise Damaged(f"{path} is damaged: {value['__array__']} fails its checksum.")
    return torch.tensor(array) if value.get("torch") else array
