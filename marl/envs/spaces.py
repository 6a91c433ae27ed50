"""Gymnasium spaces as plain data, so that they can be compared, saved and rebuilt with no environment."""

from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np
from gymnasium import spaces

from marl.errors import UsageError

Description: TypeAlias = dict[str, Any]

_NO_REAL_BOUND = 1e30  # some environments spell infinity as the largest float
FEWEST_LEVELS = 100
_WIDER = {"uint16": "int32", "uint32": "int64", "uint64": "int64"}  # torch can do little with these


def describe(space: spaces.Space, agent: str, *, is_action: bool = False, typed: bool = False) -> Description:
    """`space` as JSON data. An observation's Box keeps its bounds and its dtype only if `typed`."""
    if isinstance(space, spaces.Box):
        box: Description = {"type": "Box", "shape": list(space.shape)}
        if is_action:
            return box | _action_bounds(space, agent)
        return box | _observation_bounds(space) if typed else box
    if is_action and isinstance(space, spaces.Discrete | spaces.MultiDiscrete) and abs(space.start).max() > 2**23:
        raise UsageError(f"The actions of {agent} are numbered from too far out for float32. Start them near zero.")
    if isinstance(space, spaces.Discrete):
        return {"type": "Discrete", "n": int(space.n), "start": int(space.start)}
    if isinstance(space, spaces.MultiDiscrete):
        sizes = {"nvec": space.nvec.tolist(), "start": space.start.tolist()}
        return {"type": "MultiDiscrete", **sizes, "dtype": str(space.dtype)}
    if isinstance(space, spaces.MultiBinary):
        return {"type": "MultiBinary", "shape": list(space.shape)}
    if isinstance(space, spaces.Tuple):
        return {"type": "Tuple", "parts": [describe(part, agent, is_action=is_action, typed=typed) for part in space]}
    if isinstance(space, spaces.Dict):
        keys = sorted(space.spaces, key=str)  # equal Dict spaces can list their keys in different orders
        parts = [describe(space[key], agent, is_action=is_action, typed=typed) for key in keys]
        return {"type": "Dict", "keys": keys, "parts": parts}
    raise UsageError(
        f"The {'action' if is_action else 'observation'} space of {agent} holds a {type(space).__name__}, "
        "which is not supported. Express it with Box, Discrete, MultiDiscrete, MultiBinary, Dict or Tuple."
    )


def _action_bounds(space: spaces.Box, agent: str) -> Description:
    bounds = np.abs(np.array([space.low, space.high], np.float64))
    if not space.is_bounded() or (bounds >= _NO_REAL_BOUND).any():
        raise UsageError(f"The actions of {agent} are unbounded. Give its Box a finite low and high.")
    return {"low": space.low.tolist(), "high": space.high.tolist(), "dtype": str(space.dtype)}


def _observation_bounds(space: spaces.Box) -> Description:
    """Describe a Box's bounds in a dtype that torch computes with.

    A bound that is the same everywhere is one number.
    """
    dtype = np.dtype(np.float32 if space.low.dtype.kind == "f" else _WIDER.get(str(space.dtype), space.dtype))
    highest = space.high.clip(max=2**63 - 1) if space.dtype == np.uint64 else space.high
    with np.errstate(over="ignore"):
        low, high = space.low.astype(dtype), highest.astype(dtype)
    low, high = (bound.flat[0] if len(np.unique(bound)) == 1 else bound for bound in (low, high))
    return {"low": low.tolist(), "high": high.tolist(), "dtype": str(dtype)}


def is_narrow(spread: Any, size: Any) -> Any:
    """Whether float32 has only a few levels for values of this `size` that move by this `spread`."""
    return spread < FEWEST_LEVELS * np.finfo(np.float32).eps * size


def is_blurred_by_float32(space: spaces.Space) -> bool:
    """Whether some bounds in `space` are too close together and too far from zero for float32, as a timestamp's are."""
    for leaf in leaves(space):
        if isinstance(leaf, spaces.Box) and not np.can_cast(leaf.low.dtype, np.float32):
            moves = (leaf.high > leaf.low) & (np.maximum(abs(leaf.low), abs(leaf.high)) < _NO_REAL_BOUND)
            low, high = leaf.low[moves].astype(float), leaf.high[moves].astype(float)
            if is_narrow(high - low, np.abs(high)).any():
                return True
    return False


def rebuild(description: Description) -> spaces.Space:
    """The space that `describe` described."""
    match description:
        case {"type": "Box", "shape": shape, "low": low, "high": high, "dtype": dtype}:
            return spaces.Box(np.full(shape, low, dtype), np.full(shape, high, dtype), dtype=dtype)
        case {"type": "Box", "shape": shape}:
            return spaces.Box(-np.inf, np.inf, tuple(shape), np.float32)
        case {"type": "Discrete", "n": n, "start": start}:
            return spaces.Discrete(n, start=start)
        case {"type": "MultiDiscrete", "nvec": nvec, "start": start, "dtype": dtype}:
            return spaces.MultiDiscrete(nvec, dtype=dtype, start=start)
        case {"type": "MultiBinary", "shape": shape}:
            return spaces.MultiBinary(shape)
        case {"type": "Tuple", "parts": parts}:
            return spaces.Tuple(map(rebuild, parts))
        case {"type": "Dict", "keys": keys, "parts": parts}:
            return spaces.Dict(list(zip(keys, map(rebuild, parts), strict=True)))
    raise UsageError(f"Not a description of a space: {description}")


def leaves(space: spaces.Space) -> Iterator[spaces.Space]:
    """The simple spaces inside `space`, in the order in which they are flattened."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for part in space.values() if isinstance(space, spaces.Dict) else space:
            yield from leaves(part)
    else:
        yield space
