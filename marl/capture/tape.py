"""Records the tensor operations of one call, and from then on only repeats them.

Small networks spend most of their time in Python, in autograd and in making views. A tape skips all three: it is
a flat list of kernels that write into a few fixed buffers. It records in milliseconds.
"""

import contextlib
import functools
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, UntypedStorage
from torch.utils._python_dispatch import TorchDispatchMode

from marl.batches import leaves_of, map_arrays
from marl.capture import kernels
from marl.capture.fusing import fuse
from marl.capture.operations import Operation, memory_of

_DEPENDS_ON_VALUES = {
    torch.Tag.data_dependent_output,
    torch.Tag.dynamic_output_shape,
    torch.Tag.nondeterministic_seeded,
}
_RECORDING = threading.RLock()  # torch notes in one global whether any thread is in a dispatch mode


class Tape:
    def __init__(self, inputs: Any, operations: list[Operation], outputs: Any) -> None:
        self._outputs = map_arrays(Tensor.detach, outputs)
        kept = _tensors_in(self._outputs)
        self._operations = fuse([part for each in _needed(operations, kept) for part in kernels.apart(each)], kept)
        read = {memory_of(tensor) for tensor in (*kept, *(given for each in self._operations for given in each.given))}
        leaves = enumerate(leaves_of(inputs))
        self._inputs = [
            (place, leaf.numpy()) for place, leaf in leaves if _has_values(leaf) and memory_of(leaf) in read
        ]
        reuse_memory(self._operations, kept)
        self.kernels = [operation.kernel() for operation in self._operations]
        self.plays = 0

    def compile(self) -> None:
        """The results stay the same to the bit."""
        from marl.capture.loops import compiled

        self.kernels, self._machine_code = compiled(self._operations, self.kernels)

    def play(self, leaves: list[Any]) -> Any:
        for place, own in self._inputs:
            given = leaves[place]
            own[...] = given if type(given) is np.ndarray else given.numpy()
        quickly = contextlib.nullcontext() if torch.is_inference_mode_enabled() else torch.inference_mode()
        with quickly, np.errstate(all="ignore"):  # callers look for NaN themselves
            for kernel in self.kernels:
                kernel()
        self.plays += 1
        return self._outputs


def record(function: Callable[..., Any], arguments: tuple) -> tuple[Tape, Any]:
    """The tape, and what the function itself returned."""
    with_gradients = torch.is_grad_enabled()
    # In inference mode, torch would show whole layers and not their kernels.
    with torch.inference_mode(False), torch.set_grad_enabled(with_gradients):
        inputs = map_arrays(lambda each: torch.as_tensor(each).clone(memory_format=torch.contiguous_format), arguments)
        with _RECORDING, _Recorder() as recorder:
            outputs = function(*inputs)
        expected = map_arrays(lambda tensor: tensor.detach().clone(), outputs)
        return Tape(inputs, recorder.operations, outputs), expected


def _has_values(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and leaf.numel() > 0


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.operations: list[Operation] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # otherwise torch imports its compiler, which takes seconds

    def __torch_dispatch__(self, operation: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if _DEPENDS_ON_VALUES.intersection(operation.tags) and not _indexes_by_position(operation, args):
            raise ValueError(f"{operation} is random, or depends on values")
        given, named = map_arrays(_as_it_is_now, (args, kwargs or {}))
        result = operation(*args, **kwargs or {})
        inputs = _tensors_in((given, *named.values()))
        outputs = [each.detach() for each in _tensors_in(result)]
        name = operation.overloadpacket.__name__
        memory = set(map(memory_of, inputs))
        if operation._schema.is_mutable and torch.Tag.inplace_view not in operation.tags:
            again = functools.partial(operation, *given, **named)
            self.operations.append(Operation(name, given, inputs, [], lambda: again, named))
        elif any(output.numel() and memory_of(output) not in memory for output in outputs):  # else a view, or nothing
            kernel = kernels.choose(outputs, operation, given, named)
            self.operations.append(Operation(name, given, inputs, outputs, kernel, named))
        return result


def _needed(operations: list[Operation], kept: list[Tensor]) -> list[Operation]:
    """Without those whose results nothing reads, or are still there from the recording because they are constant."""
    changed = set(map(memory_of, [*kept, *(tensor for each in operations if not each.made for tensor in each.given)]))
    constants: set[int] = set()
    varying = []
    for each in operations:
        made = set(map(memory_of, each.made))
        is_constant = each.name in kernels.CONSTANTS or constants.issuperset(map(memory_of, each.given))
        if made and is_constant and changed.isdisjoint(made):
            constants |= made
        else:
            varying.append(each)
    read = set(map(memory_of, kept))
    needed = []
    for each in reversed(varying):
        if not each.made or not read.isdisjoint(map(memory_of, each.made)):
            read.update(map(memory_of, each.given))
            needed.append(each)
    return needed[::-1]


def _indexes_by_position(operation: Any, args: tuple) -> bool:
    """Indexing is tagged for the sake of boolean masks."""
    return operation is torch.ops.aten.index.Tensor and all(i is None or i.dtype != torch.bool for i in args[1])


def _tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in leaves_of(tree) if isinstance(leaf, Tensor)]


def _as_it_is_now(leaf: Any) -> Any:
    """A tensor may later change its shape in place."""
    return leaf.detach() if isinstance(leaf, Tensor) else leaf


def reuse_memory(operations: Sequence[Operation], kept: Sequence[Tensor]) -> None:
    """Let operations share memory, so that what they work on stays in the processor's cache.

    Each new tensor moves onto the memory freed last, if any is of its size. `kept` are never freed.
    """
    origins = [[(tensor, memory_of(tensor)) for tensor in (*each.given, *each.made)] for each in operations]
    last_use = {origin: index for index, tensors in enumerate(origins) for _, origin in tensors}
    pinned = {memory_of(tensor) for tensor in kept}
    homes: dict[int, UntypedStorage] = {}  # by origin
    free: dict[int, list[UntypedStorage]] = defaultdict(list)  # by size
    for index, (operation, tensors) in enumerate(zip(operations, origins, strict=True)):
        given = {origin for _, origin in tensors[: len(operation.given)]}
        for tensor, origin in tensors[len(operation.given) :]:
            own = tensor.untyped_storage()
            if own.nbytes() and origin not in pinned and origin not in given and origin not in homes:
                homes[origin] = free[own.nbytes()].pop() if free[own.nbytes()] else own
        for tensor, origin in tensors:
            if origin in homes:
                tensor.set_(homes[origin], tensor.storage_offset(), tensor.shape, tensor.stride())
        for origin in dict.fromkeys(origin for _, origin in tensors):
            if last_use[origin] == index and origin in homes:
                free[homes[origin].nbytes()].append(homes.pop(origin))
