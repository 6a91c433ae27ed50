"""config.toml, and the format version that every saved file carries.

TOML has no null, tuple or array, and only text for keys. Such values become tagged tables.
"""

import itertools
import os
import re
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import tomli_w

from marl import references
from marl.config.automatic import in_words
from marl.config.settings import ARGUMENTS, Config
from marl.errors import UsageError

FORMAT_VERSION = 3
_NO_SETTINGS = ("format_version", "inexact", "fingerprint")


def check_version(version: Any, path: str | os.PathLike) -> None:
    if type(version) is not int or version < 1:
        raise UsageError(f"{path} has no valid format_version: {version!r}.")
    if version > FORMAT_VERSION:
        raise UsageError(f"{path} has format version {version}, and this marl reads {FORMAT_VERSION}. Upgrade marl.")


def read_toml(path: str | os.PathLike) -> dict[str, Any]:
    return {name: value for name, value in _read(path).items() if name not in _NO_SETTINGS}


def version_of(path: str | os.PathLike) -> int:
    return _read(path)["format_version"]


def inexact_in(path: str | os.PathLike) -> list[str]:
    """The environments' arguments that this config.toml could not hold."""
    return _read(path).get("inexact", [])


def fingerprint_in(path: str | os.PathLike) -> str:
    return _read(path).get("fingerprint", "")


def opening_comments(path: str | os.PathLike) -> str:
    """In a run's config.toml, they give the reasons for its own choices."""
    lines = Path(path).read_text(encoding="utf-8-sig").splitlines(keepends=True)
    return "".join(itertools.takewhile(lambda line: line.startswith("#"), lines))


def _read(path: str | os.PathLike) -> dict[str, Any]:
    try:
        values = tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UsageError(f"Cannot read the config {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise UsageError(f"Cannot read the config {path}: save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{path} is not valid TOML: {error}.") from None
    check_version(values.setdefault("format_version", FORMAT_VERSION), path)
    return restored(values)


def to_toml(config: Config, inexact: Iterable[str] = (), without: Iterable[str] = ()) -> str:
    """Everything but `out`, so that `--config` with this text starts a new run."""
    settings = {name: value for name, value in config.values.items() if name not in ("out", *without)}
    names = sorted({*inexact, *inexact_arguments(config)})
    notes = {"inexact": names, "fingerprint": config.fingerprint}
    reasons = "".join(f"# {' '.join(in_words(choice).split())}\n" for choice in config.choices if choice.changed)
    return reasons + toml_of(settings | {name: note for name, note in notes.items() if note})


def inexact_arguments(config: Config) -> list[str]:
    """Those that hold an object, of which config.toml has only a description."""
    tables = (*config.env_kwargs, *config.eval_env_kwargs)
    return sorted({name for table in tables for name, value in table.items() if not survives(value)})


def with_exact_arguments(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {name: tuple(map(exactly, value)) if name in ARGUMENTS else value for name, value in settings.items()}


def toml_of(settings: Mapping[str, Any]) -> str:
    values: dict[str, Any] = {"format_version": FORMAT_VERSION}
    for name, value in with_exact_arguments(settings).items():
        single = isinstance(value, tuple) and len(value) == 1
        values[name] = "none" if value is None else as_toml(value[0] if single else value)
    return tomli_w.dumps(values)


_NULL = {"__none__": True}
MOST_VALUES = 10_000  # of an array. A larger one is data, and no setting


def as_toml(value: Any) -> Any:
    """The nearest thing that TOML has."""
    if value is None:
        return _NULL
    if isinstance(value, bool | int | float | str):
        return value.item() if hasattr(value, "item") else value
    if isinstance(value, Mapping):
        return {str(key): as_toml(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_toml(item) for item in value]
    if callable(value):
        return references.describe(value)
    if hasattr(value, "tolist") and np.size(value) <= MOST_VALUES:
        return as_toml(value.tolist())
    return re.sub(r" at 0x[0-9a-fA-F]+", "", str(value))  # an address would make every run's settings differ


def exactly(value: Any) -> Any:
    """Tagged, so that `restored` gives an environment the argument that it trained with."""
    if type(value) is tuple:
        return {"__tuple__": [exactly(item) for item in value]}
    if type(value) is list:
        return [exactly(item) for item in value]
    if type(value) is dict and not all(type(key) is str for key in value):
        return {"__items__": [[exactly(key), exactly(item)] for key, item in value.items()]}
    if type(value) is dict:
        return {key: exactly(item) for key, item in value.items()}
    if isinstance(value, PurePath):
        return {"__path__": str(value)}
    if _is_small_array(value):
        return {"__array__": value.ravel().tolist(), "shape": list(value.shape), "dtype": str(value.dtype)}
    return value


def survives(value: Any) -> bool:
    """Whether `restored` gives back what `exactly` was given."""
    if type(value) in (dict, list, tuple):
        return all(map(survives, value.items() if type(value) is dict else value))
    is_plain = value is None or type(value) in (bool, int, float, str) or isinstance(value, np.number | np.bool_)
    return is_plain or isinstance(value, PurePath) or _is_small_array(value)


def restored(value: Any) -> Any:
    match value:
        case {"__none__": True}:
            return None
        case {"__tuple__": list(items)}:
            return tuple(restored(items))
        case {"__items__": list(items)}:
            return dict(restored(items))
        case {"__path__": str(path)}:
            return Path(path)
        case {"__array__": list(values), "shape": list(shape), "dtype": str(dtype)}:
            return np.array(values, dtype).reshape(shape)
        case dict():
            return {key: restored(item) for key, item in value.items()}
        case list():
            return [restored(item) for item in value]
    return value


def _is_small_array(value: Any) -> bool:
    return type(value) is np.ndarray and value.dtype.kind in "biuf" and value.size <= MOST_VALUES
