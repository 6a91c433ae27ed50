"""Records the kernels of one call on a GPU, and from then on launches them all at once."""

import contextlib
import functools
import gc
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from marl.batches import as_tensors, leaves_of, map_arrays


class Graph:
    """`function` must have run before, so that whatever torch sets up on first use is no part of the graph."""

    def __init__(self, function: Callable[..., Any], arguments: tuple, device: torch.device) -> None:
        inputs, self._device = map_arrays(Tensor.clone, as_tensors(arguments, device)), device
        self._inputs = [(place, leaf) for place, leaf in enumerate(leaves_of(inputs)) if isinstance(leaf, Tensor)]
        self._graph = torch.cuda.CUDAGraph()
        # Other threads, such as one that writes logs, may go on calling CUDA.
        recording = torch.cuda.graph(self._graph, stream=side_stream(device), capture_error_mode="thread_local")
        with _without_collecting(), _aside(device), recording:
            self._outputs = map_arrays(Tensor.detach, function(*inputs))

    def play(self, leaves: list[Any]) -> Any:
        for place, own in self._inputs:
            if own.numel():
                own.copy_(as_tensors(leaves[place], self._device))
        self._graph.replay()
        return self._outputs


def warmed_up(work: Callable[[], Any], device: torch.device) -> Any:
    """Do it on the stream that will record it, for which cuBLAS then has its memory."""
    with _aside(device):
        return work()


@contextlib.contextmanager
def _without_collecting() -> Iterator[None]:
    """To destroy an old graph would spoil the one that is being recorded."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@contextlib.contextmanager
def _aside(device: torch.device) -> Iterator[None]:
    """However the work ends, torch is back on its own stream afterwards, with nothing left running on this one."""
    torch.cuda.synchronize(device)
    try:
        with torch.cuda.device(device), torch.cuda.stream(side_stream(device)):
            yield
    finally:
        torch.cuda.synchronize(device)


@functools.cache
def side_stream(device: torch.device) -> Any:
    return torch.cuda.Stream(device)
