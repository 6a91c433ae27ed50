"""A tree of plain data and arrays as one safetensors file: the arrays in its body, and JSON in its header."""

import json
import struct
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import safetensors
import torch

from marl.config.files import check_version
from marl.errors import UsageError

_KIND = "__kind__"


class Damaged(UsageError):
    """The file is missing, cut short, or fails a checksum."""


def write(file: BinaryIO, facts: dict[str, Any], state: dict[str, Any]) -> None:
    """Write `facts`, which is JSON data, and `state`, which is any tree that `is_plain`."""
    arrays: dict[str, np.ndarray] = {}
    header = json.dumps({**facts, "state": _encode(state, "", arrays)})
    _write_safetensors(file, arrays, {"marl": header, "crc32": str(zlib.crc32(header.encode()))})


def read(path: Path, parts: Collection[str] | None = None, mapped: bool = False) -> dict[str, Any]:
    """Return the facts, with the state under "state": all of it, or only the keys in `parts`.

    If `mapped`, the arrays are views of the file, so that restoring a replay does not need its memory twice.
    """
    try:
        # The library maps a file for torch, and copies from it for numpy.
        with safetensors.safe_open(path, "pt" if mapped else "np") as file:
            header = _checked_header(file.metadata(), path)
            state = {name: part for name, part in header["state"].items() if parts is None or name in parts}
            return {**header, "state": _decode(state, file, path)}
    except UsageError:
        raise
    except (safetensors.SafetensorError, OSError, KeyError, TypeError, AttributeError, ValueError) as error:
        raise Damaged(f"{path} is damaged, or marl did not write it: {error}") from error


def _checked_header(metadata: dict[str, str], path: Path) -> dict[str, Any]:
    text = metadata["marl"]
    header = json.loads(text)
    # The version comes first, since a newer format may have another checksum.
    if type(header.get("format_version")) is int:
        check_version(header["format_version"], path)
    if metadata["crc32"] != str(zlib.crc32(text.encode())):
        raise Damaged(f"{path} is damaged: its header fails its checksum.")
    return header


def _write_safetensors(file: BinaryIO, arrays: dict[str, np.ndarray], metadata: dict[str, str]) -> None:
    """Stream `arrays` to `file` in the safetensors format.

    The library's writer takes only contiguous arrays. A replay that is not yet full has gaps between its copies,
    so saving it that way would need its memory twice.
    """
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
        file.writelines(_chunks_of(array))


def _chunks_of(array: np.ndarray) -> Iterator[memoryview]:
    """Yield an array's bytes in order. One that is not contiguous is copied only a row at a time."""
    chunks = array if array.ndim > 1 and not array.flags.c_contiguous else [array]
    for chunk in chunks:
        yield np.ascontiguousarray(chunk).reshape(-1).view(np.uint8).data


def _checksum(array: np.ndarray) -> int:
    checksum = 0
    for chunk in _chunks_of(array):
        checksum = zlib.crc32(chunk, checksum)
    return checksum


def is_plain(value: Any) -> bool:
    """Whether a checkpoint can hold `value` and give it back with the same types."""
    if type(value) in (dict, list, tuple):
        return all(map(is_plain, value.items() if isinstance(value, dict) else value))
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biuf"
    return value is None or type(value) in (bool, int, float, str, torch.Tensor)


def _encode(value: Any, key: str, arrays: dict[str, np.ndarray]) -> Any:
    """Return `value` as JSON data, and move its arrays into `arrays` under their paths from `key`.

    Whatever JSON has no type for becomes a dict whose "__kind__" names the type.
    """
    if isinstance(value, dict) and all(type(name) is str and "/" not in name and name != _KIND for name in value):
        return {name: _encode(item, f"{key}/{name}" if key else name, arrays) for name, item in value.items()}
    if isinstance(value, dict | list | tuple):
        items = value.items() if isinstance(value, dict) else value
        parts = [_encode(item, f"{key}/{index}", arrays) for index, item in enumerate(items)]
        if isinstance(value, list):
            return parts
        return {_KIND: "dict" if isinstance(value, dict) else "tuple", "items": parts}
    if isinstance(value, torch.Tensor):
        return {**_encode(value.detach().cpu().numpy(), key, arrays), _KIND: "tensor"}
    if isinstance(value, np.ndarray | np.generic):
        arrays[key] = np.asarray(value)
        kind = "array" if isinstance(value, np.ndarray) else "scalar"
        return {_KIND: kind, "key": key, "crc32": _checksum(arrays[key])}
    if not (value is None or isinstance(value, bool | int | float | str)):
        raise UsageError(f"A checkpoint cannot hold {key}, which is a {type(value).__name__}. Give that a state_dict.")
    return value


def _decode(value: Any, file: Any, path: Path) -> Any:
    """Undo `_encode`, taking each array from the open safetensors `file` and checking it."""
    if isinstance(value, list):
        return [_decode(item, file, path) for item in value]
    if not isinstance(value, dict):
        return value
    if _KIND not in value:
        return {name: _decode(item, file, path) for name, item in value.items()}
    if "items" in value:
        return {"dict": dict, "tuple": tuple}[value[_KIND]](_decode(value["items"], file, path))
    array = np.asarray(file.get_tensor(value["key"]))
    if _checksum(array) != value["crc32"]:
        raise Damaged(f"{path} is damaged: {value['key']} fails its checksum.")
    if value[_KIND] == "tensor":
        return torch.tensor(array)
    return array[()] if value[_KIND] == "scalar" else array
