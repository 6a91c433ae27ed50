"""The simulator's entry points on the CPU, compiled once for each version of its source."""

import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from numba import types
from numba.core import event

from marl.compiling import cached
from marl.envs import streams
from marl.errors import say
from marl.tasks.walker import blocks, lanes, randomness
from marl.tasks.walker.constants import MAX_WALKERS
from marl.tasks.walker.structs import viewer
from marl.tasks.walker.world import with_room_for

_TABLE, _ROW, _INDICES, _COUNTERS = types.float32[:, ::1], types.float32[::1], types.int64[::1], types.uint64[::1]
_as_world = viewer(with_room_for(MAX_WALKERS))


class Kernels(NamedTuple):
    run_blocks: Callable[..., None]
    restart: Callable[..., None]
    draw_normals: Callable[..., None]


class _Announcer(event.Listener):
    said = False

    def on_start(self, event: Any) -> None:
        if not self.said:
            self.said = True
            say("Compiling the walker simulator. This takes half a minute, once.")

    def on_end(self, event: Any) -> None:
        pass


def fingerprint() -> int:
    """Numba notices edits to this file only, and under NUMBA_CPU_NAME it misses a change of SIMD width."""
    sources = b"".join(map(Path.read_bytes, [Path(streams.__file__), *sorted(Path(__file__).parent.glob("*.py"))]))
    return int.from_bytes(hashlib.sha256(sources + bytes([lanes.WIDTH])).digest()[:4])


@functools.cache
def kernels() -> Kernels:
    version = fingerprint()  # numba keys its cache on what a function closes over

    def run(*arguments: Any) -> int:
        blocks.run_blocks(_as_world(arguments[0]), *arguments[1:])
        return version

    def restart(*arguments: Any) -> int:
        blocks.restart(*arguments)
        return version

    def draw(*arguments: Any) -> int:
        randomness.draw_normals(*arguments)
        return version

    with event.install_listener("numba:compile", _Announcer()):
        return Kernels(
            _compile(run, types.uint8[::1], _TABLE, _TABLE, _INDICES, _INDICES, types.boolean, *[_TABLE] * 5),
            _compile(restart, _TABLE, _TABLE, _COUNTERS, _INDICES, _INDICES, _ROW),
            _compile(draw, _COUNTERS, _INDICES, _ROW, _TABLE),
        )


def _compile(function: Callable[..., int], *parameters: Any) -> Any:
    compiled = cached()(function)
    compiled.compile((types.StarArgTuple(parameters),))
    return compiled
