"""Compiles with numba, and keeps the result on disk where there is anywhere to keep it."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba

from marl.errors import say


def cached(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """Return a decorator that compiles a function with numba and caches it on disk. The result releases the GIL."""

    def decorate(function: Callable[..., Any]) -> Any:
        compiled = numba.njit(nogil=True, **options)(function)
        try:
            compiled.enable_caching()  # beside the source or, if that is read-only, in the user's cache folder
        except RuntimeError:
            _say_that_nothing_is_kept()
        return compiled

    return decorate


def cached_text(name: str, make: Callable[[], str]) -> str:
    """Return the text that `make` gives, cached under `name` in the folder of numba's cache."""
    if (folder := cached()(cached_text).stats.cache_path) is None:
        return make()
    path = Path(folder, f"{numba.__version__}-{name}")
    if not path.exists():
        draft = path.with_suffix(f".{os.getpid()}")  # another process must never read half of it
        draft.write_text(make())
        draft.replace(path)
    return path.read_text()


@functools.cache
def _say_that_nothing_is_kept() -> None:
    say("No folder is writable, so every start compiles again. Set NUMBA_CACHE_DIR.")
