"""What a tape is made of."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor

Kernel: TypeAlias = Callable[[], Any]


class Operation(NamedTuple):
    name: str
    arguments: tuple
    given: list[Tensor]
    made: list[Tensor]  # empty if it works in place
    kernel: Callable[[], Kernel]  # to be called once the tensors are where they will stay
    named: Mapping[str, Any] = {}  # its keyword arguments


def memory_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
