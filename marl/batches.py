"""Named batches: dataclasses of arrays that share their first axis."""

import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self, TypeAlias

import numpy as np

# A tensor, except in an environment, in the CPU's replay and between processes, where it is a numpy array.
Array: TypeAlias = Any

PLAIN = (type(None), bool, int, float, str)  # values that a tree carries along unchanged


class Batch:
    """Lets a dataclass be indexed and joined like one array. A field is an array, or a tuple, dict or batch of them."""

    def map(self, function: Callable[..., Array], *others: Self) -> Self:
        """Apply `function` to each array, together with the matching arrays of `others`."""
        return map_arrays(function, self, *others)

    def __getitem__(self, rows: Any) -> Self:
        return self.map(lambda array: take(array, rows))

    def __setitem__(self, rows: Any, source: Self) -> None:
        self.map(lambda array, new: array.__setitem__(rows, new), source)

    def copy(self) -> Self:
        return self.map(np.copy)

    def to(self, device: Any) -> Self:
        """The same batch as tensors on `device`."""
        return as_tensors(self, device)

    def numpy(self) -> Self:
        return in_numpy(self)

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        if len(parts) == 1:
            return parts[0]
        return parts[0].map(lambda *arrays: library_of(arrays[0]).concatenate(arrays), *parts[1:])


def library_of(array: Array) -> Any:
    """numpy or torch, for code that keeps to what the two spell alike."""
    return np if isinstance(array, np.ndarray) else sys.modules["torch"]


def as_type(array: Array, dtype: str) -> Array:
    library = library_of(array)
    return library.asarray(array, dtype=getattr(library, dtype))


def in_numpy(tree: Any) -> Any:
    return map_arrays(lambda array: array if isinstance(array, np.ndarray) else array.cpu().numpy(), tree)


def take(array: Array, rows: Any) -> Array:
    """`array[rows]`. For rows given by number, numpy has a way that is several times as quick."""
    if type(rows) is not np.ndarray or rows.dtype == bool:
        return array[rows]
    if type(array) is np.ndarray:
        return array.take(rows, 0) if array.flags.c_contiguous else array[rows]
    if array.is_cpu and not array.requires_grad:
        return library_of(array).from_numpy(take(array.numpy(), rows))
    return array[rows]


def where_rows(holds: Array, old: Array, new: Array) -> Array:
    """Of tensors. `holds` has their first axes."""
    holds = holds.view(*holds.shape, *[1] * (old.ndim - holds.ndim))
    return (holds & old) | (~holds & new) if old.dtype == holds.dtype else old.where(holds, new)  # for onnxruntime


def map_arrays(function: Callable[..., Array], tree: Any, *others: Any) -> Any:
    kind = type(tree)
    if kind is tuple or kind is list:
        return kind([map_arrays(function, *parts) for parts in zip(tree, *others, strict=True)])
    if kind is dict:
        return {name: map_arrays(function, part, *[each[name] for each in others]) for name, part in tree.items()}
    if not issubclass(kind, Batch):
        return tree if kind in PLAIN else function(tree, *others)
    if not others:
        return kind(*[map_arrays(function, part) for part in vars(tree).values()])
    fields = vars(tree).items()
    return kind(*[map_arrays(function, part, *[getattr(each, name) for each in others]) for name, part in fields])


def leaves_of(tree: Any) -> list[Any]:
    """The arrays and the plain values in a tree, in the order in which `map_arrays` meets them."""
    leaves: list[Any] = []
    _gather([tree], leaves)
    return leaves


def _gather(parts: Iterable[Any], leaves: list[Any]) -> None:
    for part in parts:
        kind = type(part)
        if kind is tuple or kind is list:
            _gather(part, leaves)
        elif kind is dict or issubclass(kind, Batch):
            _gather((part if kind is dict else vars(part)).values(), leaves)
        else:
            leaves.append(part)


def as_tensors(tree: Any, device: Any) -> Any:
    import torch

    if str(device) == "cpu":  # at a third of the cost
        return map_arrays(
            lambda array: torch.from_numpy(array) if type(array) is np.ndarray else torch.as_tensor(array).cpu(), tree
        )
    pins = torch.device(device).type == "cuda"

    def placed(array: Array) -> Array:
        tensor = torch.as_tensor(array)
        # From pinned memory the copy joins the GPU's queue, and nobody waits for it.
        return (tensor.contiguous().pin_memory() if pins and tensor.is_cpu else tensor).to(device, non_blocking=pins)

    return map_arrays(placed, tree)
