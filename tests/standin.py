"""A stand-in for a GPU: torch's meta device, with real numbers behind it, and as strict as CUDA is.

It has graphs, which repeat kernels and no Python, and a driver, which runs the simulator's one-lane code on the CPU.
Its graphs have the worst habits of every supported torch: see `Runtime`.
"""

import contextlib
import ctypes
import functools
import itertools
import sys
import types

import torch
from llvmlite import binding
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from marl.capture import graph
from marl.capture.tape import _tensors_in as tensors_in
from marl.tasks.walker import cuda, ptx

MAY_CROSS = {"aten::copy_", "aten::_to_copy"}
INDEXING = {"aten::index", "aten::index_put", "aten::index_put_", "aten::_index_put_impl_"}
PRODUCTS = {"aten::mm", "aten::addmm", "aten::bmm", "aten::baddbmm"}
WAITS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Real:
    name, device = "cuda", torch.device("cuda")

    @contextlib.contextmanager
    def sealed(self):
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")


class StandIn(TorchDispatchMode):
    """The numbers are hidden on the storages. Numpy cannot read them."""

    name, device = "meta", torch.device("meta")

    def __init__(self):
        super().__init__()
        self.has_float64, self.replays, self.readings = True, 0, 0
        self.launched = None  # in a list, the shapes that each kernel was given
        self.multiplies_into_slices = True  # Apple's GPU under macOS 14 does not, and says nothing
        self.runtime = Runtime()
        self._is_sealed, self._graph = False, None

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    @contextlib.contextmanager
    def sealed(self):
        """Whatever would make the host wait for the device raises."""
        before, self._is_sealed = self._is_sealed, True
        try:
            yield
        finally:
            self._is_sealed = before

    def begin_recording(self, graph):
        self._graph = graph
        self._overwritten = []

    def end_recording(self):
        """As on CUDA, nothing that was recorded takes effect."""
        self._graph = None
        with _disable_current_modes():
            for tensor, before in reversed(self._overwritten):
                tensor.copy_(before)

    def is_recording(self):
        return self._graph is not None

    def synchronize(self, *where):
        if self.is_recording():
            raise RuntimeError("operation not permitted when stream is capturing")

    def launch(self, kernel):
        kernel() if self._graph is None else self._graph.kernels.append(kernel)

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs, name, storages = dict(kwargs or {}), operation._schema.name, {}
        given = tensors_in([*args, *kwargs.values()])
        target = kwargs.get("device") or (given[0].device if name == "aten::copy_" else None)
        stays = any(each.is_meta for each in given) if target is None else target.type == "meta"
        if not stays and not any(each.is_meta for each in given):
            return operation(*args, **kwargs)
        self._check(operation, args, given, stays)
        if name in PRODUCTS:
            workspace = self.runtime.workspace_for(self._graph)
            if self._graph is not None:
                self._graph.workspaces.append(workspace)
            if "out" in kwargs and kwargs["out"].storage_offset() and not self.multiplies_into_slices:
                return kwargs["out"]

        def real(tensor):
            if not tensor.is_meta:
                return tensor
            hidden = tensor.untyped_storage().hidden
            storages[hidden._cdata] = tensor.untyped_storage()
            return viewing(hidden, tensor, "cpu")

        def disguised(tensor):
            if tensor.dtype == torch.float64 and not self.has_float64:
                raise TypeError(f"{name} made a float64")
            hidden = tensor.untyped_storage()
            if hidden._cdata not in storages:
                storages[hidden._cdata] = torch.UntypedStorage(hidden.nbytes(), device="meta")
                storages[hidden._cdata].hidden = hidden
            return viewing(storages[hidden._cdata], tensor, "meta")

        values, named = mapped(real, args), {key: mapped(real, each) for key, each in kwargs.items()}
        named |= {"device": torch.device("cpu")} if "device" in kwargs else {}
        is_view = torch.Tag.inplace_view in operation.tags
        if self._graph is not None and operation._schema.is_mutable and not is_view:
            self._note_writes(operation, values, named)
        result = operation(*values, **named)
        if self._graph is not None and not is_view:
            made = tensors_in(result)
            if operation._schema.is_mutable or any(each.untyped_storage()._cdata not in storages for each in made):
                self._graph.kernels.append(functools.partial(again, operation, values, named, result))
        if operation._schema.is_mutable and isinstance(result, torch.Tensor):
            if is_view:
                args[0].as_strided_(result.shape, result.stride(), result.storage_offset())
            return kwargs.get("out", args[0])
        return mapped(disguised, result) if stays else result

    def _check(self, operation, args, given, stays):
        name = operation._schema.name
        placed = [args[0], *args[2:3]] if name in INDEXING else given
        if name not in MAY_CROSS and any(not each.is_meta and each.dim() for each in placed):
            raise RuntimeError(f"{name} got tensors on two devices")
        indices = [each for each in args[1] if each is not None] if name in INDEXING else []
        by_mask = any(each.dtype == torch.bool and each.is_meta for each in indices)
        waits = by_mask if name in INDEXING else not stays or bool(WAITS.intersection(operation.tags))
        self.readings += waits
        if waits and self._graph is not None:
            self._graph.is_spoiled = True
        if waits and (self._is_sealed or self._graph is not None):
            raise RuntimeError(f"{name} reads back from the device")
        if torch.Tag.nondeterministic_seeded in operation.tags and self.runtime.generator_records and not self._graph:
            raise RuntimeError("Offset increment outside graph capture encountered unexpectedly.")
        uploads = name in MAY_CROSS | INDEXING and not all(each.is_meta for each in given)
        uploads |= name.startswith("aten::index_put") and not args[2].dim()  # CUDA makes a number on the host
        if uploads and self._graph is not None:
            raise RuntimeError(f"{name} copies from the host inside a graph")
        if self.launched is not None:
            self.launched.append((name, [each.shape for each in given]))

    def _note_writes(self, operation, values, named):
        for place, parameter in enumerate(operation._schema.arguments):
            if parameter.alias_info is not None and parameter.alias_info.is_write:
                written = tensors_in(values[place] if place < len(values) else named.get(parameter.name, ()))
                self._overwritten += [(each, each.clone()) for each in written]


def mapped(function, tree):
    if isinstance(tree, list | tuple):
        return type(tree)([mapped(function, part) for part in tree])
    return function(tree) if isinstance(tree, torch.Tensor) else tree


def viewing(storage, like, device):
    empty = torch.empty(0, dtype=like.dtype, device=device)
    return empty.set_(storage, like.storage_offset(), like.shape, like.stride())


def again(operation, values, named, outputs):
    results = operation(*values, **named)
    for output, result in zip(tensors_in(outputs), tensors_in(results), strict=True):
        if output is not result:
            output.copy_(result)


class Runtime:
    """What torch keeps on behalf of all graphs.

    As from torch 2.13, destroying a graph frees the stream's cuBLAS workspace. As in 2.11, a spoiled recording leaves
    its pool held, the allocator filling that pool, and the generator recording.
    """

    def __init__(self):
        self.held = set()  # pools
        self.filling = set()  # those that new tensors may go to
        self.generator_records = False
        self._workspace = None
        self._numbers = itertools.count(1)

    def new_pool(self):
        return 0, next(self._numbers)

    def workspace_for(self, graph):
        """One that is made during a recording lies in that graph's pool."""
        if self._workspace is None:
            self._workspace = types.SimpleNamespace(pool=graph and graph.own_pool)
        return self._workspace

    def clear_workspaces(self):
        self._workspace = None

    def is_allocated(self, workspace):
        return workspace is self._workspace or workspace.pool in self.held

    def stop_filling(self, index, pool):
        if pool not in self.filling:
            raise RuntimeError("endAllocatePool: not currently recording to mempool_id")
        self.filling.remove(pool)

    def release(self, index, pool):
        self.held.remove(pool)  # a second release raises a KeyError, which nothing should catch


class Graph:
    def __init__(self, device):
        self.kernels = []
        self.workspaces = []
        self.own_pool = None
        self.is_spoiled = False
        self._has_ended = False
        self._device = device
        self._runtime = device.runtime

    def capture_begin(self, pool=None, *, capture_error_mode):
        self.own_pool = pool or self._runtime.new_pool()
        self._runtime.held.add(self.own_pool)
        self._runtime.filling.add(self.own_pool)
        self._runtime.generator_records = True
        self._device.begin_recording(self)

    def capture_end(self):
        self._device.end_recording()
        if self.is_spoiled:
            raise RuntimeError("operation failed due to a previous error during capture")
        self._runtime.stop_filling(0, self.own_pool)
        self._runtime.generator_records = False
        self._has_ended = True

    def pool(self):
        if not self._has_ended:
            raise RuntimeError("Called CUDAGraph::pool() without a preceding successful capture.")
        return self.own_pool

    def reset(self):
        if self._has_ended:
            self._has_ended = False
            self._runtime.clear_workspaces()
            self._runtime.release(0, self.own_pool)

    def __del__(self):
        self.reset()

    def replay(self):
        if not all(map(self._runtime.is_allocated, self.workspaces)):
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        self._device.replays += 1
        with _disable_current_modes(), torch.no_grad():
            for kernel in self.kernels:
                kernel()


@functools.cache
def on_the_cpu(walkers):
    """The GPU's entry point, and the two numbers that stand for its thread's place."""
    place, code = (ctypes.c_int32 * 2)(), ptx.one_lane_code(walkers).replace("define ptx_kernel", "define")
    for index, register in enumerate(("ctaid", "tid")):
        address = ctypes.addressof(place) + 4 * index
        code = code.replace(
            f"call i32 @llvm.nvvm.read.ptx.sreg.{register}.x()", f"load i32, ptr inttoptr (i64 {address} to ptr)"
        )
    target, module = binding.Target.from_default_triple(), binding.parse_assembly(code)
    # Not for this very processor: with AVX-512, LLVM 22 aborts on a call that passes a mask of one lane.
    engine = binding.create_mcjit_compiler(module, target.create_target_machine(opt=1))
    engine.finalize_object()
    return engine, place


class Driver(types.ModuleType):
    """The part of cuda.bindings.driver that the simulator calls."""

    def __init__(self, device):
        super().__init__("cuda.bindings.driver")
        self._device = device

    def cuModuleLoadData(self, code):
        return 0, on_the_cpu(int(code.rstrip(b"\0")))

    def cuModuleGetFunction(self, module, name):
        return 0, (module[0].get_function_address(name.decode()), module[1])

    def cuLaunchKernel(self, function, warps, _y, _z, threads, _ty, _tz, shared, stream, arguments, extra):
        (address, place), (values, kinds) = function, arguments
        entry = ctypes.CFUNCTYPE(None, *kinds)(address)

        def kernel():
            for place[0] in range(warps):
                for place[1] in range(threads):
                    entry(*values)

        self._device.launch(kernel)
        return (0,)


@contextlib.contextmanager
def standing_in(monkeypatch):
    device, real_address = StandIn(), torch.Tensor.data_ptr
    stream = types.SimpleNamespace(cuda_stream=0, device=device.device)

    def address(tensor):
        if not tensor.is_meta:
            return real_address(tensor)
        return tensor.untyped_storage().hidden.data_ptr() + tensor.storage_offset() * tensor.element_size()

    def tensor(data, device=None, make=torch.tensor, **options):  # on meta, torch would drop the data
        return make(data, **options).to(device)

    doubles = {
        "CUDAGraph": lambda: Graph(device),
        "graph_pool_handle": device.runtime.new_pool,
        "is_current_stream_capturing": device.is_recording,
        "current_device": lambda: 0,
        "empty_cache": lambda: None,
        "current_stream": lambda *where: stream,
        "synchronize": device.synchronize,
        "stream": contextlib.nullcontext,
        "device": contextlib.nullcontext,
    }
    for name, double in doubles.items():
        monkeypatch.setattr(torch.cuda, name, double)
    private_doubles = {
        "_cuda_clearCublasWorkspaces": device.runtime.clear_workspaces,
        "_cuda_endAllocateToPool": device.runtime.stop_filling,
        "_cuda_releasePool": device.runtime.release,
    }
    for name, double in private_doubles.items():
        monkeypatch.setattr(torch._C, name, double, raising=False)  # a build for the CPU lacks some
    monkeypatch.setattr(graph, "FAILURE_KEEPS_MEMORY", True)
    monkeypatch.setattr(torch.Tensor, "data_ptr", address)
    monkeypatch.setattr(torch, "tensor", tensor)
    monkeypatch.setattr(graph, "side_stream", lambda where: stream)
    monkeypatch.setattr("marl.capture.GRAPHED", ("meta",))
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", Driver(device))
    monkeypatch.setattr(cuda, "require_extra", lambda *names: None)
    monkeypatch.setattr(cuda, "ptx_for", str)
    monkeypatch.setattr(cuda, "_loaded", cuda._loaded.__wrapped__)
    with device:
        yield device
