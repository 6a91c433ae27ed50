"""Records the kernels of one call on a GPU, and from then on launches them all at once."""

import contextlib
import functools
import gc
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from marl.batches import as_tensors, leaves_of, map_arrays

# Later releases may free a failed recording's memory themselves, and to free it twice would corrupt the allocator.
FAILURE_KEEPS_MEMORY = torch.__version__ < "2.14.0.dev0"  # torch compares these as versions


class Graph:
    """`function` must have run before, so that whatever torch sets up on first use is no part of the graph."""

    def __init__(self, function: Callable[..., Any], arguments: tuple, device: torch.device) -> None:
        inputs = map_arrays(Tensor.clone, as_tensors(arguments, device))
        self._device = device
        self._inputs = [(place, leaf) for place, leaf in enumerate(leaves_of(inputs)) if isinstance(leaf, Tensor)]
        self._graph = torch.cuda.CUDAGraph()
        with _without_collecting(), _aside(device), _own_workspaces(), _recording(self._graph):
            self._outputs = map_arrays(Tensor.detach, function(*inputs))

    def play(self, leaves: list[Any]) -> Any:
        for place, own in self._inputs:
            if own.numel():
                own.copy_(as_tensors(leaves[place], self._device))
        self._graph.replay()
        return self._outputs


def warmed_up(work: Callable[[], Any], device: torch.device) -> Any:
    """Do it on the stream that will record it, since torch sets some things up for each stream."""
    with _aside(device):
        return work()


@contextlib.contextmanager
def _own_workspaces() -> Iterator[None]:
    """Make cuBLAS take its scratch memory from the graph being recorded, so that the two are freed together.

    Otherwise all the graphs of a stream share that memory, and from torch 2.13 destroying any of them frees it.
    """
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()  # or eager work would go on using this graph's


@contextlib.contextmanager
def _recording(graph: torch.cuda.CUDAGraph) -> Iterator[None]:
    """Like `torch.cuda.graph`, which does not clean up after a failure, and hides its cause behind a later error."""
    torch.cuda.empty_cache()  # the memory of destroyed graphs cannot be reclaimed during a recording
    pool = torch.cuda.graph_pool_handle()
    try:
        # Other threads, such as one that writes logs, may go on calling CUDA.
        graph.capture_begin(pool=pool, capture_error_mode="thread_local")
        yield
        graph.capture_end()
    except BaseException:
        _abandon(graph, pool)
        raise


def _abandon(graph: torch.cuda.CUDAGraph, pool: tuple[int, int]) -> None:
    """Take the stream, the allocator and the random generator out of a recording that failed."""
    if torch.cuda.is_current_stream_capturing():
        with contextlib.suppress(RuntimeError):  # CUDA ends a spoiled recording, and then reports it
            graph.capture_end()
    if not _has_ended(graph):
        _release(pool)
        _reset_generator()
    graph.reset()


def _has_ended(graph: torch.cuda.CUDAGraph) -> bool:
    """Whether torch saw the recording through, and so will clean up after it."""
    try:
        graph.pool()
    except RuntimeError:
        return False
    return True


def _release(pool: tuple[int, int]) -> None:
    """Each step raises if torch has already taken it, or never got as far as needing it."""
    index = torch.cuda.current_device()
    with contextlib.suppress(RuntimeError):
        torch._C._cuda_endAllocateToPool(index, pool)
    if FAILURE_KEEPS_MEMORY:
        with contextlib.suppress(RuntimeError):
            torch._C._cuda_releasePool(index, pool)


def _reset_generator() -> None:
    """Before torch 2.13, the generator refuses every eager draw until some recording ends well."""
    counter = torch.zeros(1, device=torch.cuda.current_stream().device)
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(capture_error_mode="thread_local")
    counter.add_(1)  # torch warns of an empty graph
    graph.capture_end()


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
