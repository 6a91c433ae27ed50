"""The quickest way to repeat a recorded operation."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from marl.capture.operations import Kernel, Operation

CONSTANTS = ("zeros", "zeros_like", "new_zeros", "ones_like", "empty_like", "scalar_tensor", "arange")
_FEW = 1024  # values; a call then costs more than its work, and numpy's are cheaper
_SOFTMAXES = ("_softmax", "_log_softmax", "_softmax_backward_data", "_log_softmax_backward_data")
_SIMD_WIDTH = 16  # values


def choose(outputs: list[Tensor], operation: Any, given: tuple, named: dict[str, Any]) -> Callable[[], Kernel]:
    """Call while `outputs` hold what `operation` gave. Call the result once the tensors are where they will stay."""
    name = operation.overloadpacket.__name__
    if name in _SOFTMAXES and (short := _short_softmax(outputs[0], operation, given)):
        return short
    kernel = _into(outputs, operation, given, named)
    return lambda: (None if named else _through_numpy(name, outputs[0], given)) or kernel


def apart(operation: Operation) -> list[Operation]:
    """A product with a bias as the two steps that it takes, so that the second can be compiled with what follows."""
    if operation.name not in ("addmm", "baddbmm") or operation.named or operation.made[0].dtype != torch.float32:
        return [operation]
    bias, left, right = operation.given
    (out,) = operation.made
    return [
        Operation("mm", (left, right), [left, right], [out], lambda: _product(out, left, right)),
        Operation("add_", (out, bias), [out, bias], [], lambda: functools.partial(out.add_, bias)),
    ]


def _into(outputs: list[Tensor], operation: Any, given: tuple, named: dict[str, Any]) -> Kernel:
    name = operation.overloadpacket.__name__
    if name == "native_layer_norm" and given[2] is None and given[3] is None:
        # Torch uses SIMD for it only when it has a weight and a bias, so give it ones that change nothing.
        given = (*given[:2], given[0].new_ones(given[1]), given[0].new_zeros(given[1]), *given[4:])

    def compute_and_copy() -> None:
        result = operation(*given, **named)
        parts = [result] if isinstance(result, Tensor) else [part for part in result if part is not None]
        for output, part in zip(outputs, parts, strict=True):
            output.copy_(part)

    if len(outputs) > 1:
        return compute_and_copy
    if name in ("clone", "_to_copy"):
        return functools.partial(outputs[0].copy_, given[0])
    if name in CONSTANTS:
        return functools.partial(outputs[0].copy_, outputs[0].clone())
    if operation is torch.ops.aten.sum.default and not named:
        return functools.partial(torch.sum, given[0], tuple(range(given[0].ndim)), out=outputs[0])
    if name == "relu":
        return functools.partial(torch.clamp_min, given[0], 0, out=outputs[0])
    for owner, attribute, keyword in [(torch, name, "out"), (operation.overloadpacket, "grad_input", "grad_input")]:
        function: Any = getattr(owner, attribute, None)  # the very overload: finding it anew costs more than the work
        trial = torch.empty_like(outputs[0])
        try:
            function(*given, **named, **{keyword: trial})
        except (TypeError, RuntimeError):
            continue
        if trial.equal(outputs[0]):
            return functools.partial(function, *given, **named, **{keyword: outputs[0]})
    return compute_and_copy


def _short_softmax(out: Tensor, operation: Any, given: tuple) -> Callable[[], Kernel] | None:
    """Torch takes a softmax over a few choices one value at a time. With those on the first axis, it uses SIMD."""
    *tensors, axis, last = given
    if out.numel() < _FEW or max(out.shape[axis], out.stride(axis)) >= _SIMD_WIDTH or out.dtype != torch.float32:
        return None
    inputs = [out.new_empty(out.movedim(axis, 0).shape) for _ in tensors]

    def placed() -> Kernel:
        *sources, target = (each.movedim(axis, 0).numpy() for each in (*tensors, out))
        pairs = [(own.numpy(), source) for own, source in zip(inputs, sources, strict=True)]

        def across_rows() -> None:
            for own, source in pairs:
                own[...] = source
            target[...] = operation(*inputs, 0, last).numpy()

        return across_rows

    return placed


def _through_numpy(name: str, out: Tensor, given: tuple) -> Kernel | None:
    """None, unless numpy is the quicker."""
    if out.dtype != torch.float32:
        return None
    match name, given:
        case "mm" | "bmm", [left, right]:
            return _product(out, left, right)
        case "sum", [values] if values.numel() <= _FEW:
            return functools.partial(np.add.reduce, values.numpy(), None, None, out.numpy())
        case "index_select", [values, axis, index] if index.ndim == 1 and out.numel() <= 16 * _FEW:
            return functools.partial(values.numpy().take, index.numpy(), axis, out.numpy(), "clip")  # unbuffered
    return None


def _product(out: Tensor, left: Tensor, right: Tensor) -> Kernel:
    """Through numpy, whose BLAS is quicker on small matrices than torch's, above all on AMD processors."""
    if left.shape[-1] == 1:  # an outer product, for which numpy has only a slow loop
        return functools.partial(torch.mul, left, right, out=out)
    return functools.partial(np.matmul, left.numpy(), right.numpy(), out=out.numpy())
