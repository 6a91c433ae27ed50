"""Lets other people's environments draw with no display, and close without breaking each other."""

import contextlib
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from unittest import mock

# SDL would otherwise open a window, probe for sound cards and swallow SIGTERM.
# Some environments take the exact name "dummy" as leave to draw nothing, even for a camera that agents look through.
_DEFAULTS = {"SDL_VIDEODRIVER": "offscreen,dummy", "SDL_AUDIODRIVER": "dummy", "SDL_NO_SIGNAL_HANDLERS": "1"}

_holders = 0
_ours: dict[str, str] = {}  # those that the user had not set


def is_held() -> bool:
    return _holders > 0


@contextlib.contextmanager
def held() -> Iterator[None]:
    """Set SDL to draw offscreen while any environment is open.

    After the last, the user can open a real window again.
    """
    global _holders, _ours
    if not _holders:
        _ours = {name: value for name, value in _DEFAULTS.items() if name not in os.environ}
        os.environ.update(_ours)
    _holders += 1
    try:
        yield
    finally:
        _holders -= 1
        if not _holders:
            _put_back()


def close_without_quitting(close: Callable[[], object]) -> None:
    """Call `close` with pygame.quit() disabled, since quitting would break the environments that are still open."""
    pygame = sys.modules.get("pygame")
    if pygame is None:
        close()
        return
    with mock.patch.object(pygame, "quit"), mock.patch.object(pygame.display, "quit"):
        close()


def advice_on(error: BaseException) -> str:
    """Return advice on a failure to draw, with a leading space, or "" if there is none."""
    story = "".join(traceback.format_exception(error)).lower()
    if "mujoco" in story and any(word in story for word in ("opengl", "glfw", "gladload", "egl", "osmesa")):
        return " With no display, MuJoCo needs MUJOCO_GL=egl (on a GPU) or MUJOCO_GL=osmesa (with libosmesa6)."
    return " It needs OpenGL and a display: try xvfb-run." if "pyglet" in story else ""


def _put_back() -> None:
    for name, value in _ours.items():
        if os.environ.get(name) == value:
            del os.environ[name]
    pygame = sys.modules.get("pygame")
    drivers = _ours.get("SDL_VIDEODRIVER", "").split(",")
    if pygame is not None and pygame.display.get_init() and pygame.display.get_driver() in drivers:
        pygame.display.quit()
