"""Declares a setting, and reads its value the same way from a flag, a file or a keyword."""

import dataclasses
import itertools
import json
import math
import numbers
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Kind:
    """A set of allowed values. `read` returns the clean value, or raises ValueError."""

    expects: str
    read: Callable[[Any], Any]
    hint: str  # the type of a keyword's value, for marl/__init__.pyi

    def __or__(self, other: "Kind") -> "Kind":
        def read(value: Any) -> Any:
            try:
                return self.read(value)
            except ValueError:
                return other.read(value)

        return Kind(f"{self.expects}, or {other.expects}", read, f"{self.hint} | {other.hint}")


def option(default: Any, kind: Kind, help: str) -> Any:
    metadata = {"kind": kind, "help": help}
    if isinstance(default, dict):
        return dataclasses.field(default_factory=default.copy, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


def _require(condition: Any, value: Any) -> Any:
    if not condition:
        raise ValueError(value)
    return value


def _number(value: Any) -> float:
    _require(isinstance(value, str | numbers.Real) and not isinstance(value, bool), value)
    return _require(math.isfinite(float(value)), float(value))


def count(least: int, most: int | None = None) -> Kind:
    def read(value: Any) -> int:
        _require(_number(value).is_integer(), value)
        exact = isinstance(value, numbers.Integral) or str(value).isdigit()  # a float would round a big seed
        whole = int(value) if exact else int(float(value))
        return _require(least <= whole <= (most or 2**63 - 1), whole)

    limits = f"of at least {least}" if most is None else f"from {least} to {most:,}"
    return Kind(f"a whole number {limits}", read, "int")


def number(expects: str = "a number", test: Callable[[float], bool] = lambda _: True) -> Kind:
    return Kind(expects, lambda value: _require(test(_number(value)), _number(value)), "float")


def one_of(*words: str) -> Kind:
    return Kind(" or ".join(words), lambda value: _require(isinstance(value, str) and value in words, value), "str")


def several(kind: Kind) -> Kind:
    """One value or a list of them, read as a tuple."""

    def read(value: Any) -> tuple:
        values = value if isinstance(value, list | tuple) else [value]
        return tuple(map(kind.read, values))

    return Kind(kind.expects, read, f"{kind.hint} | Sequence[{kind.hint}]")


def _parsed(value: Any) -> Any:
    return json.loads(value) if isinstance(value, str) else value


def _table(value: Any) -> dict[str, Any]:
    table = _parsed(value)
    return dict(_require(isinstance(table, Mapping) and all(isinstance(key, str) for key in table), table))


def _data(value: Any) -> dict[str, Any]:
    """As config.toml will give it back, so that a resumed run gets the same."""
    try:
        return json.loads(json.dumps(_table(value)))
    except TypeError:
        raise ValueError(value) from None


def _weights(value: Any) -> dict[str, float]:
    table = _parsed(value)
    _require(isinstance(table, Mapping), table)
    return {str(count(0).read(index)): _number(weight) for index, weight in table.items()}


def _stages(value: Any) -> list[dict[str, Any]]:
    stages = _parsed(value)
    _require(isinstance(stages, list | tuple), stages)
    tables = [_require(_table(stage).keys() == {"score", "env_kwargs"}, _table(stage)) for stage in stages]
    return [{"score": _number(table["score"]), "env_kwargs": _table(table["env_kwargs"])} for table in tables]


def _curve(value: Any) -> list[list[float]]:
    points = _parsed(value)
    _require(isinstance(points, list | tuple) and all(isinstance(point, list | tuple) for point in points), points)
    curve = [[FRACTION.read(x), FRACTION.read(y)] for x, y in points]
    return _require(curve and all(a[0] < b[0] for a, b in itertools.pairwise(curve)), curve)


def _teams(value: Any) -> dict[str, list[str]]:
    table = _table(value)
    _require(table and all(isinstance(each, list | tuple) and each for each in table.values()), table)
    return {team: list(map(str, agents)) for team, agents in table.items()}


def _opponents(value: Any) -> dict[str, Any]:
    if isinstance(value, Mapping):
        pairs = list(value.items())
    else:
        texts = value if isinstance(value, list | tuple) else [value]
        pairs = [_require(isinstance(text, str), text).split("=", 1) for text in texts]
    table: dict[str, list] = {}
    for team, given in pairs:
        several = _require(given, given) if isinstance(given, list | tuple) else [given]
        table.setdefault(_text(team), []).extend(who if callable(who) else _text(who) for who in several)
    return {team: own if len(own) > 1 else own[0] for team, own in table.items()}


def _limits(value: Any) -> dict[str, float]:
    if isinstance(value, Mapping):
        pairs = list(value.items())
    else:
        texts = value if isinstance(value, list | tuple) else [value]
        pairs = [_require(isinstance(text, str), text).rsplit("=", 1) for text in texts]
    table = {_text(key): _number(most) for key, most in pairs}
    return _require(len(table) == len(pairs), table)


def _text(value: Any) -> str:
    return os.fspath(_require(isinstance(value, str | os.PathLike) and str(value), value))


def _code(value: Any) -> Any:
    is_name = isinstance(value, str) and ":" in value and not value.lstrip().startswith(("{", "nearest:"))
    return _require(callable(value) or is_name, value)


POSITIVE = number("a number above 0", lambda value: value > 0)
NOT_NEGATIVE = number("a number of at least 0", lambda value: value >= 0)
FRACTION = number("a number from 0 to 1", lambda value: 0 <= value <= 1)
UP_TO_ONE = number("a number above 0 and at most 1", lambda value: 0 < value <= 1)
BITS = count(1, 16) | Kind("32", count(32, 32).read, "int")
SWITCH = Kind("true or false", lambda value: _require(isinstance(value, bool), value), "bool")
NONE = Kind("none", lambda value: _require(value is None or str(value).lower() == "none", None), "None")
SWITCH_OR_NONE = SWITCH | NONE
TEXT = Kind("text", _text, "str | PathLike[str]")
TABLE = Kind("a JSON object such as '{\"key\": 1}'", _table, "Mapping[str, Any]")
DATA = Kind(TABLE.expects, _data, TABLE.hint)
WEIGHTS = Kind("a JSON object of indices and weights, such as '{\"2\": 0.5}'", _weights, "Mapping[Any, float]")
TEAMS = Kind('a JSON object such as \'{"red": ["a", "b"], "blue": ["c"]}\'', _teams, "Mapping[str, Sequence[str]]")
OPPONENTS = Kind("TEAM=WHO", _opponents, "str | Sequence[str] | Mapping[str, Any]")
LIMITS = Kind("KEY=MAX, once for each key", _limits, "str | Sequence[str] | Mapping[str, float]")
STAGES = Kind(
    'a JSON list of stages, such as \'[{"score": 50, "env_kwargs": {"size": 9}}]\'',
    _stages,
    "Sequence[Mapping[str, Any]]",
)
CURVE = Kind(
    "a JSON list of [progress, share] in order, all from 0 to 1, such as '[[0, 1], [1, 0]]'",
    _curve,
    "Sequence[Sequence[float]]",
)
CODE = Kind("a function or its name (module:name, file.py:name)", _code, "str | Callable[..., Any]")
ENV = Kind("an environment's id, or a function that makes one", lambda v: v if callable(v) else _text(v), CODE.hint)
TEACHER = Kind("a function, or a folder or a name", ENV.read, "str | PathLike[str] | Callable[..., Any]")
ALGORITHM = Kind("an algorithm's name, or its class", ENV.read, "str | type[algorithms.Algorithm]")
PROTOCOL = Kind("a protocol's name, or a function that makes one", ENV.read, CODE.hint)
NEAREST = Kind("nearest:K", lambda value: _require(re.fullmatch(r"nearest:[1-9]\d*", str(value)), value), "str")
SCHEDULE = one_of("constant", "linear", "cosine")
