"""Lets a tape's steps share memory, so that what they work on stays in the processor's cache."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor, UntypedStorage


class Use(NamedTuple):
    """The tensors of one step."""

    given: list[Tensor]
    made: list[Tensor]


def memory_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def reuse_memory(uses: Sequence[Use], kept: Sequence[Tensor]) -> None:
    """Move each tensor that a step makes onto the memory freed last, if any is of its size. `kept` are never freed."""
    origins = [[(tensor, memory_of(tensor)) for tensor in (*use.given, *use.made)] for use in uses]
    last_use = {origin: step for step, tensors in enumerate(origins) for _, origin in tensors}
    pinned = {memory_of(tensor) for tensor in kept}
    homes: dict[int, UntypedStorage] = {}  # by origin
    free: dict[int, list[UntypedStorage]] = defaultdict(list)  # by size
    for step, (use, tensors) in enumerate(zip(uses, origins, strict=True)):
        given = {origin for _, origin in tensors[: len(use.given)]}
        for tensor, origin in tensors[len(use.given) :]:
            own = tensor.untyped_storage()
            if own.nbytes() and origin not in pinned and origin not in given and origin not in homes:
                homes[origin] = free[own.nbytes()].pop() if free[own.nbytes()] else own
        for tensor, origin in tensors:
            if origin in homes:
                tensor.set_(homes[origin], tensor.storage_offset(), tensor.shape, tensor.stride())
        for origin in dict.fromkeys(origin for _, origin in tensors):
            if last_use[origin] == step and origin in homes:
                free[homes[origin].nbytes()].append(homes.pop(origin))
