"""`capture(function)`: plain PyTorch, run in the quickest way that gives its result."""

from collections.abc import Callable, Hashable
from typing import Any

import torch

from marl.batches import PLAIN, as_tensors, leaves_of
from marl.errors import in_one_line, say

# Kernels round differently, and a ReLU or an argmax on its edge can fall either way. A wrong replay is far further out.
_RELATIVE, _ABSOLUTE = 0.02, 1e-3
COMPILED_AFTER = 500  # plays of a tape; compiling it takes about as long as it would have saved in those


def capture(function: Callable[..., Any], device: torch.device, enabled: bool = True, kept: int = 32) -> "Captured":
    """`function` gets its arrays as tensors on `device`. On the CPU it is recorded on a tape, and then replayed.

    So it must change nothing, draw no random numbers, and branch only on shapes and on plain arguments. It may read
    weights, if they change only in place. The next call overwrites what this one returns. `kept` tapes are kept.
    """
    return Captured(function, device, enabled and device.type == "cpu", kept)


class Captured:
    def __init__(self, function: Callable[..., Any], device: torch.device, enabled: bool, kept: int) -> None:
        self._function, self._device, self._enabled, self._kept = function, device, enabled, kept
        self._tapes: dict[Hashable, Any] = {}
        self._proven = False  # a tape has followed inputs other than those that it was recorded on

    def __call__(self, *arguments: Any) -> Any:
        if not self._enabled:
            return self._eager(arguments)
        try:
            return self._replay(arguments)
        except Exception as error:  # a tape leans on torch's private names, which may change
            result = self._eager(arguments)  # this raises if the fault is the function's own
            self._enabled, self._tapes = False, {}
            say(f"{self._function.__qualname__} cannot be captured, so it runs slower: {in_one_line(error)}")
            return result

    def __getstate__(self) -> dict[str, Any]:
        """A copy records its own tapes: those are views of memory, which copying would pull apart."""
        return vars(self) | {"_tapes": {}}

    def _eager(self, arguments: tuple) -> Any:
        return self._function(*as_tensors(arguments, self._device))

    def _replay(self, arguments: tuple) -> Any:
        leaves = leaves_of(arguments)
        key = tuple([leaf if type(leaf) in PLAIN else (leaf.shape, leaf.dtype) for leaf in leaves])
        tape, expected = self._tapes.pop(key, None), None
        if tape is None:
            from marl.capture.tape import record

            if len(self._tapes) >= self._kept:
                del self._tapes[next(iter(self._tapes))]  # the one unused for longest
            tape, expected = record(self._function, arguments)
        elif not self._proven:
            expected, self._proven = self._eager(arguments), True
        if tape.plays == COMPILED_AFTER:
            tape.compile()
            expected = self._eager(arguments)
        self._tapes[key] = tape
        result = tape.play(leaves)
        if expected is not None and not all(map(_agree, leaves_of(result), leaves_of(expected))):
            raise ValueError("its replay gives another result")
        return result


def _agree(replayed: Any, eager: Any) -> bool:
    if type(eager) in PLAIN:
        return replayed == eager
    finite = eager.isfinite()
    replayed, eager = replayed[finite].float(), eager.detach()[finite].float()
    return bool((replayed - eager).norm() <= _RELATIVE * eager.norm() + _ABSOLUTE)


def rounded_up(rows: int) -> int:
    """To one of a few sizes, each with its tape. Padding costs more as a batch grows, so large ones are closer."""
    unit = 1 << max(0, rows.bit_length() - (3 if rows < 256 else 4))
    return -(-rows // unit) * unit
