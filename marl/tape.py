"""Records the tensor operations of one call, and from then on only repeats them.

Small networks spend most of their time in Python, in autograd and in making views. A tape skips all three: it is
a flat list of kernels that write into the tensors of the recorded call. It needs no compiler, and records in
milliseconds.
"""

import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from marl.arrays import Arrays

_DEPENDS_ON_VALUES = {
    torch.Tag.data_dependent_output,
    torch.Tag.dynamic_output_shape,
    torch.Tag.nondeterministic_seeded,
}


def rounded_up(rows: int) -> int:
    """To one of a few sizes. Padding costs more as a batch grows, so the larger ones are closer together."""
    unit = 1 << max(0, rows.bit_length() - (3 if rows < 256 else 4))
    return -(-rows // unit) * unit


class Taped:
    """`function` of batches of arrays, which it gets as tensors. It returns tensors, in any container.

    It must change nothing, draw no random numbers, and branch only on shapes and on arguments that are not
    batches. It may read weights, if they change only in place. The next call overwrites what this one returns.
    """

    def __init__(self, function: Callable[..., Any], device: torch.device, enabled: bool, kept: int = 32) -> None:
        self._function, self._device, self._kept = function, device, kept
        self._enabled = enabled and device.type == "cpu"
        self._tapes: dict[Hashable, _Tape] = {}

    def __call__(self, *arguments: Any, pad: bool = False) -> Any:
        """With `pad`, one tape serves several sizes: the batches get more rows, and so may the results."""
        if self._enabled:
            arrays = list(_arrays_in(arguments))
            rows = rounded_up(len(arrays[0])) if pad else len(arrays[0])
            key = (rows, *(each for each in arguments if not isinstance(each, Arrays)))
            try:
                tape = self._tapes.pop(key) if key in self._tapes else _Tape(self._function, arguments, rows)
                self._tapes[key] = tape
                if len(self._tapes) > self._kept:
                    del self._tapes[next(iter(self._tapes))]  # the one unused for longest
                return tape.play(arrays)
            except _Untapeable:
                self._enabled = False
        return self._function(*(each.to(self._device) if isinstance(each, Arrays) else each for each in arguments))


class _Untapeable(Exception):
    pass


class _Tape:
    def __init__(self, function: Callable[..., Any], arguments: tuple, rows: int) -> None:
        def own(array: Any) -> Tensor:
            given = torch.as_tensor(array)
            return given[torch.arange(rows) % len(given)].contiguous()

        inputs = [each.map(own) if isinstance(each, Arrays) else each for each in arguments]
        with _Recorder() as recorder:
            outputs = function(*inputs)
        self._inputs = [tensor.numpy() for tensor in _arrays_in(inputs)]
        self._steps, self._outputs = recorder.steps, tree_map_only(Tensor, Tensor.detach, outputs)

    def play(self, arrays: list[Any]) -> Any:
        for own, array in zip(self._inputs, arrays, strict=True):
            own[: len(array)] = np.asarray(array)
        with torch.inference_mode(), np.errstate(all="ignore"):  # callers look for NaN themselves
            for step in self._steps:
                step()
        return self._outputs


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.steps: list[Callable[[], Any]] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # otherwise torch imports its compiler, which takes seconds

    def __torch_dispatch__(self, operation: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if _DEPENDS_ON_VALUES.intersection(operation.tags) and not _indexes_by_position(operation, args):
            raise _Untapeable(str(operation))
        given, named = tree_map_only(Tensor, Tensor.detach, (args, kwargs or {}))  # their shapes as they are now
        result = operation(*args, **kwargs or {})
        outputs = [each.detach() for each in tree_leaves(result) if isinstance(each, Tensor)]
        memory = {_memory(each) for each in tree_leaves((given, named)) if isinstance(each, Tensor)}
        if operation._schema.is_mutable and torch.Tag.inplace_view not in operation.tags:
            self.steps.append(functools.partial(operation, *given, **named))
        elif any(output.numel() and _memory(output) not in memory for output in outputs):  # else a view, or nothing
            self.steps.append(_into(outputs, operation, given, named))
        return result


def _into(outputs: list[Tensor], operation: Any, given: tuple, named: dict[str, Any]) -> Callable[[], Any]:
    """The quickest way to repeat `operation` into `outputs` that gives what it gave."""
    name = operation.overloadpacket.__name__

    def compute_and_copy() -> None:
        result = operation(*given, **named)
        parts = [result] if isinstance(result, Tensor) else [part for part in result if part is not None]
        for output, part in zip(outputs, parts, strict=True):
            output.copy_(part)

    if len(outputs) > 1:
        return compute_and_copy
    if name in ("clone", "_to_copy"):
        return functools.partial(outputs[0].copy_, given[0])
    if name in ("zeros", "zeros_like", "new_zeros", "ones_like", "scalar_tensor", "arange"):
        return functools.partial(outputs[0].copy_, outputs[0].clone())
    if name in ("mm", "addmm") and not named and outputs[0].dtype == torch.float32:
        return _product(outputs[0], given[-2], given[-1], given[0] if name == "addmm" else None)
    if name == "relu":
        return functools.partial(torch.clamp_min, given[0], 0, out=outputs[0])
    ways: list[tuple[Any, str]] = [(getattr(torch, name, None), "out"), (operation.overloadpacket, "grad_input")]
    for function, keyword in ways:
        trial = torch.empty_like(outputs[0])
        try:
            function(*given, **named, **{keyword: trial})
        except (TypeError, RuntimeError):
            continue
        if trial.equal(outputs[0]):
            return functools.partial(function, *given, **named, **{keyword: outputs[0]})
    return compute_and_copy


def _product(out: Tensor, left: Tensor, right: Tensor, bias: Tensor | None) -> Callable[[], Any]:
    """Through numpy, whose BLAS is quicker on small matrices than torch's, above all on AMD processors."""
    multiply = functools.partial(np.matmul, left.numpy(), right.numpy(), out=out.numpy())
    return multiply if bias is None else lambda: (multiply(), out.add_(bias))


def _indexes_by_position(operation: Any, args: tuple) -> bool:
    """Indexing is tagged for the sake of boolean masks."""
    return operation is torch.ops.aten.index.Tensor and all(i is None or i.dtype != torch.bool for i in args[1])


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _arrays_in(parts: Any) -> Iterator[Any]:
    for part in parts:
        if isinstance(part, Arrays):
            for field in vars(part).values():
                yield from _arrays_in([field]) if isinstance(field, Arrays) else [field]
