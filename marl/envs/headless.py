"""Lets pygame environments draw with no display, and close without breaking each other."""

import os
import sys
from collections.abc import Callable
from unittest import mock

# SDL would otherwise open a window, probe for sound cards and swallow SIGTERM.
_SETTINGS = {"SDL_VIDEODRIVER": "dummy", "SDL_AUDIODRIVER": "dummy", "SDL_NO_SIGNAL_HANDLERS": "1"}

_holders = 0
_original: dict[str, str | None] = {}


def hold() -> None:
    """Call before making environments, and pair with `release`."""
    global _holders
    if _holders == 0:
        _original.update({name: os.environ.get(name) for name in _SETTINGS})
        os.environ.update(_SETTINGS)
    _holders += 1


def close_without_quitting(close: Callable[[], object]) -> None:
    """Environments call pygame.quit() as they close, which would pull pygame from under all the others."""
    pygame = sys.modules.get("pygame")
    if pygame is None:
        close()
        return
    with mock.patch.object(pygame, "quit"), mock.patch.object(pygame.display, "quit"):
        close()


def release() -> None:
    """Once no environment is left, put things back, so that the user can open a real window."""
    global _holders
    _holders -= 1
    if _holders:
        return
    for name, value in _original.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    pygame = sys.modules.get("pygame")
    ours = _original["SDL_VIDEODRIVER"] != "dummy"
    if ours and pygame is not None and pygame.display.get_init() and pygame.display.get_driver() == "dummy":
        pygame.display.quit()
