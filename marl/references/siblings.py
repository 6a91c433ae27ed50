"""Lets a file import the modules beside it, even where another folder has modules of the same names.

A sibling keeps its plain name where it can. Where that name leads to another of the user's files, the sibling is
imported under a package that stands for its folder. Only the importer's place tells which of the two is meant, and
an import inside a function may run at any time, so the first such clash installs a hook that stays.
"""

import builtins
import functools
import hashlib
import importlib
import importlib.machinery
import importlib.util
import inspect
import os
import site
import sys
import sysconfig
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

PREFIX = "_marl_folder_"

_names_in: dict[Path, set[str]] = {}  # what can be imported from each folder


def make_importable(folder: Path) -> None:
    """Let the modules in `folder` be imported, as when a file there is run, but after installed and standard ones."""
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    _names_in[folder] = _importable_names(folder)
    if clashes_of(folder):
        _hook_imports()


def clashes_of(folder: Path) -> list[str]:
    """Return the folder's modules and packages whose plain names lead to another of the user's files."""
    return sorted(name for name in _names_in.get(folder, ()) if _clashes(folder, name))


def home_of(namespace: Mapping[str, Any]) -> Path | None:
    """The folder that holds the module with these globals, or its outermost package."""
    file = namespace.get("__file__")
    return _home(file, namespace.get("__package__") or "") if isinstance(file, str) else None


@functools.cache
def _home(file: str, package: str) -> Path | None:
    depth = sum(not part.startswith(PREFIX) for part in package.split(".") if part)
    parents = Path(os.path.abspath(file)).parents
    return parents[depth].resolve() if depth < len(parents) else None


def _importable_names(folder: Path) -> set[str]:
    """List what could be imported from `folder`. Subfolders all count, unopened, since one may hold a million files."""
    names = (entry.name if entry.is_dir() else inspect.getmodulename(entry.name) or "" for entry in folder.iterdir())
    return {name for name in names if name.isidentifier() and not name.startswith("__") and name != "marl"}


def _clashes(folder: Path, name: str) -> bool:
    if f"{_package_name(folder)}.{name}" in sys.modules:
        return True
    spec = getattr(sys.modules[name], "__spec__", None) if name in sys.modules else importlib.util.find_spec(name)
    if spec is None:
        return False
    if spec.submodule_search_locations:
        return _is_anothers(folder, name, next(iter(spec.submodule_search_locations)), spec.has_location)
    return spec.has_location and _is_anothers(folder, name, str(spec.origin), has_source=True)


@functools.cache
def _is_anothers(folder: Path, name: str, place: str, has_source: bool) -> bool:
    """Whether `place`, where the plain `name` leads, is the user's own and hides the module in `folder`."""
    home = Path(place).parent.resolve()
    if home == folder or _is_installed(name, home):
        return False
    if folder.is_relative_to(home / name):  # maze/maze.py means the package around it
        return False
    own = importlib.machinery.PathFinder.find_spec(name, [str(folder)])
    if own is not None and own.has_location:
        return True
    return not has_source and any((folder / name).glob("*.py"))  # to Python too, one with no __init__.py comes last


def _is_installed(name: str, home: Path) -> bool:
    libraries = [Path(each).resolve() for each in (*site.getsitepackages(), site.getusersitepackages())]
    standard = [Path(sysconfig.get_path(each)).resolve() for each in ("stdlib", "platstdlib")]
    if home.name in ("site-packages", "dist-packages", "lib-dynload", "DLLs"):
        return True
    if any(map(home.is_relative_to, libraries + standard)):
        return True
    # An editable install is either a line in a .pth file or a finder.
    for file in (file for library in libraries for file in library.glob("*.pth")):
        if str(home) in map(os.path.realpath, filter(os.path.isabs, file.read_text(errors="replace").splitlines())):
            return True
    editable = (finder for finder in sys.meta_path if "editable" in getattr(finder, "__module__", ""))
    return any(finder.find_spec(name, None) for finder in editable)


@functools.cache
def _package_name(folder: Path) -> str:
    return PREFIX + hashlib.sha256(bytes(folder)).hexdigest()[:8]


def _package_for(name: str, importer: Mapping[str, Any]) -> str | None:
    """The package under which this importer finds that module, unless its plain name will do."""
    folder = home_of(importer)
    outermost = name.partition(".")[0]
    if folder is None or outermost not in _names_in.get(folder, ()) or not _clashes(folder, outermost):
        return None
    package = _package_name(folder)
    if package not in sys.modules:
        spec = importlib.machinery.ModuleSpec(package, None, is_package=True)
        spec.submodule_search_locations = [str(folder)]
        sys.modules[package] = importlib.util.module_from_spec(spec)
    return package


@functools.cache  # so that it is done once
def _hook_imports() -> None:
    plain_import = builtins.__import__
    plain_import_module = importlib.import_module

    def import_statement(
        name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> ModuleType:
        # C code, such as pickle, passes an empty list, and then looks in sys.modules for the very name that it gave.
        package = None if level or fromlist == [] else _package_for(name, globals or sys._getframe(1).f_globals)
        if package is None:
            return plain_import(name, globals, locals, fromlist, level)
        module = plain_import(f"{package}.{name}", globals, locals, fromlist, 0)
        return module if fromlist else sys.modules[f"{package}.{name.partition('.')[0]}"]

    def import_module(name: str, package: str | None = None) -> ModuleType:
        own = _package_for(name, sys._getframe(1).f_globals)
        return plain_import_module(name if own is None else f"{own}.{name}", package)

    builtins.__import__ = import_statement
    importlib.import_module = import_module
