"""Names for the user's own code: `package.module:name` and `path/to/file.py:name`."""

import contextlib
import functools
import hashlib
import importlib
import importlib.util
import os
import pkgutil
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from marl.errors import UsageError, did_you_mean, in_one_line
from marl.references import siblings
from marl.references.descriptions import describe as describe

# On another machine, this variable names a folder with copies of the files that references name.
SHIPPED = "MARL_SHIPPED_CODE"

_being_imported: list[str] = []


def load(reference: str | Callable[..., Any]) -> Callable[..., Any]:
    """The function or class that `reference` names."""
    if callable(reference):
        return reference
    where, _, name = reference.rpartition(":")
    if not where or not all(part.isidentifier() for part in name.split(".")):
        raise UsageError(
            f"Cannot import {reference}. Name a top-level function as package.module:name or "
            "path/to/file.py:name, or pass the function itself to marl.train."
        )
    module = _import(where)
    try:
        found = functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        public = [key for key in vars(module) if not key.startswith("_")]
        raise UsageError(f"{where} has nothing called {name}.{did_you_mean(name, public)}") from None
    if not callable(found):
        raise UsageError(f"{reference} is not a function or a class.")
    return found


@functools.cache
def named_classes(package: str) -> dict[str, Any]:
    """Find every class in one of our packages that sets a `name`, so that a new one needs no row in a table."""
    files = pkgutil.iter_modules(importlib.import_module(package).__path__)
    found = [each for file in files for each in vars(importlib.import_module(f"{package}.{file.name}")).values()]
    return {name: kind for kind in found if isinstance(kind, type) and isinstance(name := vars(kind).get("name"), str)}


def is_code(thing: object) -> bool:
    """Whether `thing` is code or names some. Gymnasium's `module:Name-v0` has a colon too, but is a registered id."""
    if isinstance(thing, str):
        return ":" in thing and not re.fullmatch(r"[\w.]+:[\w/.-]+-v\d+", thing)
    return callable(thing)


def refuse_training_on_import() -> None:
    """Stop a file that names itself as its environment from starting runs without end."""
    if _being_imported:
        raise UsageError(
            f"{_being_imported[-1]} starts training as soon as it is imported. "
            'Put its call to marl.train under `if __name__ == "__main__":`.'
        )


@contextlib.contextmanager
def importing(what: str) -> Iterator[None]:
    _being_imported.append(what)
    try:
        yield
    finally:
        _being_imported.pop()


def _import(where: str) -> ModuleType:
    if "" not in sys.path:  # the `marl` command should find what `python -m marl` finds
        sys.path.append("")
    try:
        with importing(where):
            return _import_file(_found(where)) if where.endswith(".py") else importlib.import_module(where)
    except UsageError:
        raise
    except (Exception, SystemExit) as error:  # a script may read the command line, and exit
        raise UsageError(f"Cannot import {where}: {in_one_line(error)}") from error


def shipped_name(where: str) -> str:
    return f"{hashlib.sha256(where.encode()).hexdigest()[:8]}/{Path(where).name}"


def _found(where: str) -> Path:
    if SHIPPED in os.environ and (copy := Path(os.environ[SHIPPED], shipped_name(where))).is_file():
        return copy
    return Path(where)


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise UsageError(f"There is no file {path}.{did_you_mean(str(path), map(str, path.parent.glob('*.py')))}")
    path = path.resolve()
    siblings.make_importable(path.parent)
    # Keyed by content too, so that a notebook sees an edit.
    name = f"{path.stem}_{hashlib.sha256(bytes(path) + path.read_bytes()).hexdigest()[:8]}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None and spec.loader is not None
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
