"""Copies of data that an environment may change: what it has shown, and the arguments that it is made with."""

import argparse
import copy
import dataclasses
import functools
import sys
from collections import UserDict, UserList, deque
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np

LARGEST_ARRAY = 2**18  # bytes
MOST_IN_ARRAYS = 2**22  # bytes in one argument, which may be a data set of many small arrays

_ATOMS = frozenset({bool, int, float, str, bytes, type(None)})
_CONTAINERS = (dict, list, deque, set, bytearray, UserDict, UserList, SimpleNamespace, argparse.Namespace)


def snapshot(value: Any, depth: int = 8) -> Any:
    """Copy the arrays and containers in an observation, a mask or an info. `depth` stops at one that holds itself."""
    if type(value) in _ATOMS or not depth:
        return value
    if isinstance(value, np.ndarray):
        return value.copy()
    if isinstance(value, Mapping):
        return {key: snapshot(part, depth - 1) for key, part in value.items()}
    if isinstance(value, list):
        return [snapshot(part, depth - 1) for part in value]
    if isinstance(value, tuple):
        parts = (snapshot(part, depth - 1) for part in value)
        return value._make(parts) if hasattr(value, "_make") else tuple(parts)
    is_tensor = hasattr(type(value), "detach") and hasattr(type(value), "clone")
    return value.detach().clone() if is_tensor else value


def are_equal(first: Any, second: Any) -> bool:
    """Whether two snapshots hold the same values."""
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(are_equal(first[key], second[key]) for key in first)
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(are_equal, first, second))
    return np.array_equal(first, second)


def call_with_copies(factory: Callable[..., Any], kwargs: Mapping[str, Any]) -> Any:
    copier = _Copier()
    if isinstance(factory, functools.partial):
        factory = copier.argument(factory)
    return factory(**{name: copier.argument(value) for name, value in kwargs.items()})


class _Copier:
    """Copies plain data. Anything else, such as a client, a queue or a large array, is there to be shared."""

    def __init__(self) -> None:
        self._made: dict[int, Any] = {}  # so that two names for one thing stay so
        self._room = MOST_IN_ARRAYS

    def argument(self, value: Any) -> Any:
        self._room = MOST_IN_ARRAYS
        return self._copy(value)

    def _copy(self, value: Any) -> Any:
        if type(value) in _ATOMS:
            return value
        if id(value) not in self._made:
            self._made[id(value)] = self._new(value)
        return self._made[id(value)]

    def _new(self, value: Any) -> Any:
        if isinstance(value, functools.partial):
            return self._partial(value)
        if type(value) is tuple:
            return tuple(map(self._copy, value))
        if isinstance(value, tuple) and hasattr(value, "_make"):
            return value._make(map(self._copy, value))
        if isinstance(value, _CONTAINERS) or dataclasses.is_dataclass(type(value)):
            return self._container(value)
        if isinstance(value, np.ndarray) and not isinstance(value, np.memmap):
            return value.copy(order="K") if self._has_room_for(value.nbytes) else value
        torch = sys.modules.get("torch")
        if torch is not None and type(value) is torch.Tensor and not (value.requires_grad or value.is_sparse):
            is_shared = value.is_cpu and value.is_shared()
            return value.clone() if not is_shared and self._has_room_for(value.nbytes) else value
        return value

    def _has_room_for(self, size: int) -> bool:
        if size > min(LARGEST_ARRAY, self._room):
            return False
        self._room -= size
        return True

    def _partial(self, value: functools.partial) -> functools.partial:
        function = self._copy(value.func) if isinstance(value.func, functools.partial) else value.func
        args = tuple(map(self.argument, value.args))
        keywords = {name: self.argument(each) for name, each in value.keywords.items()}
        made: Any = copy.copy(value)
        made.__setstate__((function, args, keywords, dict(vars(value))))
        return made

    def _container(self, value: Any) -> Any:
        made = self._made[id(value)] = copy.copy(value)  # before its parts, one of which may lead back to it
        if made is value:  # it is immutable
            return value
        if isinstance(value, dict):
            for key, part in value.items():
                dict.__setitem__(made, key, self._copy(part))
        elif isinstance(value, list | deque):
            for index, part in enumerate(value):
                made[index] = self._copy(part)
        attributes = getattr(value, "__dict__", {}) if type(value).__dictoffset__ else {}
        if attributes is value:  # a dict whose keys are also its attributes
            object.__setattr__(made, "__dict__", made)
            return made
        fields = dataclasses.fields(value) if dataclasses.is_dataclass(type(value)) else ()
        for name in [*attributes, *(field.name for field in fields if hasattr(value, field.name))]:
            object.__setattr__(made, name, self._copy(getattr(value, name)))  # which a frozen dataclass allows too
        return made
