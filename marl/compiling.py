"""Compiles with numba, and keeps the result on disk where there is anywhere to keep it."""

import functools
from collections.abc import Callable
from typing import Any

import numba

from marl.errors import say


def cached(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """A decorator. The compiled function lets other threads run."""

    def decorate(function: Callable[..., Any]) -> Any:
        compiled = numba.njit(nogil=True, **options)(function)
        try:
            compiled.enable_caching()  # beside the source or, if that is read-only, in the user's cache folder
        except RuntimeError:
            _say_that_nothing_is_kept()
        return compiled

    return decorate


@functools.cache
def _say_that_nothing_is_kept() -> None:
    say("No folder is writable, so every start compiles again. Set NUMBA_CACHE_DIR.")
