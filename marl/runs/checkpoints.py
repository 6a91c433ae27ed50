"""Checkpoints: tensors in safetensors, and everything else as JSON in the same file's header."""

import json
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch

from marl.config.files import FORMAT_VERSION, check_version
from marl.errors import RunError, UsageError
from marl.runs.folder import replacing


def path_of(folder: Path, name: str) -> Path:
    return folder / "checkpoints" / f"{name}.safetensors"


def save(folder: Path, name: str, facts: dict[str, Any], state: dict[str, Any]) -> None:
    """`facts` is JSON data, also written beside the file for people. `state` nests dicts, tensors and JSON."""
    facts = {"format_version": FORMAT_VERSION, **facts}
    tensors: dict[str, torch.Tensor] = {}
    header = json.dumps({**facts, "state": _set_aside(state, "", tensors)})
    for key, tensor in tensors.items():
        if not tensor.isfinite().all():
            raise RunError(f"{key} holds a NaN or an infinity, so it was not saved.")
    with replacing(path_of(folder, name)) as file:
        file.write(safetensors.torch.save(tensors, {"marl": header}))
    with replacing(path_of(folder, name).with_suffix(".json")) as file:
        file.write(json.dumps(facts, indent=1).encode())


def load(path: Path) -> dict[str, Any]:
    """The facts, with the state under "state"."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            header = json.loads(file.metadata()["marl"])
            check_version(header.get("format_version"), path)
            return {**header, "state": _put_back(header["state"], file)}
    except (safetensors.SafetensorError, OSError, KeyError, TypeError, json.JSONDecodeError) as error:
        raise UsageError(f"{path} is damaged, or is not a checkpoint: {error}") from error


def _set_aside(value: Any, key: str, tensors: dict[str, torch.Tensor]) -> Any:
    if isinstance(value, torch.Tensor):
        tensors[key] = value.detach().to("cpu", copy=True).contiguous()
        return {"__tensor__": key}
    if isinstance(value, dict):
        return {name: _set_aside(item, f"{key}/{name}".lstrip("/"), tensors) for name, item in value.items()}
    return value


def _put_back(value: Any, file: Any) -> Any:
    if not isinstance(value, dict):
        return value
    if "__tensor__" in value:
        return file.get_tensor(value["__tensor__"]).clone()
    return {name: _put_back(item, file) for name, item in value.items()}
