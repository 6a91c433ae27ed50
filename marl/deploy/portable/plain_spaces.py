"""Observations, masks and actions for one agent, by its spaces' descriptions, where Gymnasium is not installed."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np

Space: TypeAlias = Mapping[str, Any]


def flat_observation(space: Space, value: Any) -> Iterator[np.ndarray]:
    """Its parts in order, with discrete values one-hot. Raises if it does not fit."""
    if "parts" in space:
        for part, own in _parts_of(space, value):
            yield from flat_observation(part, own)
        return
    values = np.asarray(value).ravel()
    if len(values) != _size(space):
        raise ValueError(f"it has {len(values)} values, not {_size(space)}")
    if "start" not in space:
        yield values
        return
    for chosen, start, count in zip(values, np.ravel(space["start"]), _counts(space), strict=True):
        if not 0 <= int(chosen) - start < count:
            raise ValueError(f"{chosen} is not from {start} to {start + count - 1}")
        yield np.arange(count) == int(chosen) - start


def allowed_choices(space: Space, mask: Any) -> list[np.ndarray]:
    """For each discrete entry of an action, from a mask as Gymnasium's `sample` takes it, or from one row, or None."""
    if "keys" in space and isinstance(mask, Mapping):
        mask = [mask.get(key) for key in space["keys"]]
    elif "keys" in space or mask is None or len(mask) != len(space.get("parts", ())):
        return _in_rows(space, mask)
    return [row for part, own in zip(space["parts"], mask, strict=True) for row in allowed_choices(part, own)]


def native_action(space: Space, flat: Iterator[float]) -> Any:
    if "parts" in space:
        parts = [native_action(part, flat) for part in space["parts"]]
        return dict(zip(space["keys"], parts, strict=True)) if "keys" in space else tuple(parts)
    if space["type"] == "Discrete":
        return int(next(flat))
    values = np.fromiter(flat, float, _size(space)).reshape(_shape(space))
    if space["type"] == "Box":  # last, since rounding to another dtype can step over a bound
        values = values.clip(space["low"], space["high"])
    return np.asarray(values, space.get("dtype", "int8"))


def _in_rows(space: Space, mask: Any) -> list[np.ndarray]:
    counts = _counts(space)
    if mask is None or not counts:
        return [np.ones(count, bool) for count in counts]
    values = np.concatenate(_unnested(mask))
    if space["type"] == "MultiBinary" and len(values) == len(counts):  # 0 and 1 force a bit; 2 frees it
        return list(np.stack([values != 1, values != 0], -1))
    if len(values) != sum(counts):
        raise ValueError(f"it has {len(values)} entries, and needs {sum(counts)}")
    return np.split(values != 0, np.cumsum(counts[:-1])) if len(counts) > 1 else [values != 0]


def _unnested(mask: Any) -> list[np.ndarray]:
    if isinstance(mask, tuple | list):
        return [row for part in mask for row in _unnested(part)]
    return [np.ravel(mask)]


def _parts_of(space: Space, value: Any) -> Iterator[tuple[Space, Any]]:
    values = [value[key] for key in space["keys"]] if "keys" in space else value
    return zip(space["parts"], values, strict=True)


def _counts(space: Space) -> list[int]:
    """Of the choices in each discrete entry."""
    if "parts" in space:
        return [count for part in space["parts"] for count in _counts(part)]
    if space["type"] == "MultiBinary":
        return [2] * _size(space)
    return np.ravel(space.get("n", space.get("nvec", []))).tolist()


def _shape(space: Space) -> tuple[int, ...]:
    return tuple(space["shape"]) if "shape" in space else np.shape(space["start"])


def _size(space: Space) -> int:
    return math.prod(_shape(space))
