"""The text that stands for a function in settings and reports. It is the same in every process."""

import dataclasses
import enum
import functools
import hashlib
import inspect
import re
import sys
from collections import deque
from collections.abc import Callable, Mapping, Set
from types import SimpleNamespace
from typing import Any

import numpy as np

LONGEST_ARGUMENTS = 80  # characters

_DEEPEST = 12
_ADDRESS = re.compile(r"( at)? 0x[0-9a-fA-F]{6,}")


def describe(thing: str | Callable[..., Any]) -> str:
    """The reference to `thing`. That of a lambda, a nested function or a partial is readable, but `load` refuses it."""
    if isinstance(thing, str):
        return thing
    if not isinstance(thing, functools.partial):
        return _name_of(thing)
    function, arguments = _call_of(thing, ())
    if len(arguments) > LONGEST_ARGUMENTS:
        ending = f"...{_digest(arguments.encode(errors='backslashreplace'))}"
        arguments = arguments[: LONGEST_ARGUMENTS - len(ending)] + ending
    return f"{function}({arguments})"


def _name_of(thing: Any) -> str:
    module = getattr(thing, "__module__", None) or "unknown"
    if module == "__main__":
        module = getattr(sys.modules[module], "__file__", module)
    return f"{module}:{getattr(thing, '__qualname__', f'<{type(thing).__name__}>')}"


def _call_of(partial: functools.partial, within: tuple[int, ...]) -> tuple[str, str]:
    """The function's name, and its arguments in full."""
    function: Any = partial
    args: tuple[Any, ...] = ()
    keywords: dict[str, Any] = {}
    while isinstance(function, functools.partial):
        args = function.args + args
        keywords = function.keywords | keywords
        function = function.func
    return _name_of(function), ", ".join([*(_text(each, within) for each in args), *_named(keywords, within)])


def _named(values: Mapping[str, Any], within: tuple[int, ...]) -> list[str]:
    return sorted(f"{name}={_text(value, within)}" for name, value in values.items())


def _text(value: Any, within: tuple[int, ...]) -> str:
    """Describe a value. `within` has the ids of the containers around it, so that a cycle ends."""
    if isinstance(value, np.generic):
        return repr(value.item())
    if value is None or isinstance(value, int | float | str | bytes | enum.Enum):
        return repr(value)
    if id(value) in within or len(within) > _DEEPEST:
        return "..."
    within = (*within, id(value))
    if isinstance(value, functools.partial):
        return "{}({})".format(*_call_of(value, within))
    if isinstance(value, Mapping):
        return _listed("{}", sorted(f"{_text(key, within)}: {_text(part, within)}" for key, part in value.items()))
    if isinstance(value, Set):  # the order of strings in one differs between processes
        return _listed("{}", sorted(_text(part, within) for part in value))
    if isinstance(value, list | tuple | deque):
        return _listed("()" if isinstance(value, tuple) else "[]", [_text(part, within) for part in value])
    if inspect.isroutine(value) or inspect.isclass(value):
        return _name_of(value)
    if hasattr(type(value), "__array__"):
        return _array_text(value, within)
    return _object_text(value, within)


def _listed(brackets: str, parts: list[str]) -> str:
    return brackets[0] + ", ".join(parts) + brackets[1]


def _array_text(value: Any, within: tuple[int, ...]) -> str:
    """Describe an array by its values, or by their digest. Its own repr would round them, and leave most out."""
    array = np.asarray(value.numpy(force=True) if hasattr(type(value), "detach") else value)
    if array.size <= 8 or array.dtype.hasobject:
        return _text(array.tolist(), within)
    return f"<{array.dtype} {array.shape} {_digest(array.ravel().view(np.uint8))}>"


def _object_text(value: Any, within: tuple[int, ...]) -> str:
    kind = type(value)
    if dataclasses.is_dataclass(kind):
        attributes = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(kind)}
    elif isinstance(value, SimpleNamespace) or kind.__repr__ is object.__repr__ or kind.__module__ == "argparse":
        # What is private is more often a handle or a cache than a setting.
        names = [*getattr(value, "__dict__", ()), *getattr(kind, "__slots__", ())]
        attributes = {name: getattr(value, name, None) for name in names if not name.startswith("_")}
    else:
        return " ".join(_ADDRESS.sub("", repr(value)).split())
    return kind.__name__ + _listed("()", _named(attributes, within))


def _digest(data: Any) -> str:
    return hashlib.sha256(data).hexdigest()[:12]
