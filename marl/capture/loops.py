"""Compiles each run of small operations on a tape into one function. A call costs them far more than their work.

Shapes and addresses are constants in it, and it is written as SIMD already, so LLVM has nothing to optimise.
"""

import contextlib
import ctypes
import itertools
from collections.abc import Iterator, Sequence

import torch
from llvmlite import binding, ir
from torch import Tensor

from marl.capture.formulas import KINDS, Assignment, assignments, is_float, is_true
from marl.capture.operations import Kernel, Operation

_WIDTH = 16  # values in a vector
_MOST_SINGLY = 2048  # values that are far apart in memory; torch is quicker on more
_INDEX = ir.IntType(64)


def compiled(operations: Sequence[Operation], kernels: Sequence[Kernel]) -> tuple[list[Kernel], object]:
    """Fewer kernels with the same effect, and the owner of their machine code."""
    module = ir.Module()
    steps: list[Kernel | str] = []
    pairs = zip(map(_worth_compiling, operations), kernels, strict=True)
    for is_small, run in itertools.groupby(pairs, lambda pair: bool(pair[0])):
        if not is_small:
            steps += [kernel for _, kernel in run]
            continue
        function = ir.Function(module, ir.FunctionType(ir.VoidType(), []), f"run_{len(steps)}")
        builder = ir.IRBuilder(function.append_basic_block())
        for assignment in itertools.chain.from_iterable(found for found, _ in run):
            _write(builder, assignment)
        builder.ret_void()
        steps.append(function.name)
    engine = _machine_code(module)
    callable_at = ctypes.CFUNCTYPE(None)
    return [callable_at(engine.get_function_address(each)) if isinstance(each, str) else each for each in steps], engine


def _worth_compiling(operation: Operation) -> list[Assignment]:
    found = assignments(operation)
    return found if all(each.out.numel() <= _MOST_SINGLY or _has_rows(_axes(each)) for each in found) else []


def _machine_code(module: ir.Module) -> binding.ExecutionEngine:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    target = binding.Target.from_triple(binding.get_process_triple())
    machine = target.create_target_machine(binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten(), 1)
    engine = binding.create_mcjit_compiler(binding.parse_assembly(str(module)), machine)
    engine.finalize_object()
    return engine


def _tensors(assignment: Assignment) -> list[Tensor]:
    return [assignment.out, *(each for each in assignment.operands if isinstance(each, Tensor))]


def _axes(assignment: Assignment) -> list[tuple[int, list[int]]]:
    """The length of each loop and every tensor's stride along it, from the outermost. There are as few as can be."""
    shape = assignment.out.shape
    strides = [list(each) for each in zip(*(part.expand(shape).stride() for part in _tensors(assignment)), strict=True)]
    axes: list[tuple[int, list[int]]] = []
    for size, steps in sorted(zip(shape, strides, strict=True), key=lambda axis: -axis[1][0]):
        if axes and axes[-1][1] == [size * step for step in steps]:
            axes[-1] = axes[-1][0] * size, steps
        elif size > 1:
            axes.append((size, steps))
    return axes or [(1, [0] * len(_tensors(assignment)))]


def _has_rows(axes: list[tuple[int, list[int]]]) -> bool:
    """Along the innermost loop, values are side by side or all the same."""
    steps = axes[-1][1]
    return steps[0] == 1 and max(steps) == 1


def _write(builder: ir.IRBuilder, assignment: Assignment) -> None:
    *outer, (size, steps) = axes = _axes(assignment)
    tensors = _tensors(assignment)
    most = _WIDTH if _has_rows(axes) else 1
    places = [_INDEX(each.data_ptr()).inttoptr(ir.PointerType()) for each in tensors]

    def moved(places: list[ir.Value], steps: list[int], count: ir.Value) -> list[ir.Value]:
        return [
            builder.gep(place, [builder.mul(count, _INDEX(step))], source_etype=KINDS[each.dtype]) if step else place
            for place, step, each in zip(places, steps, tensors, strict=True)
        ]

    with contextlib.ExitStack() as loops:
        for length, strides in outer:
            places = moved(places, strides, loops.enter_context(_loop(builder, 0, length, 1)))
        whole = size - size % most
        for start, stop, width in ((0, whole, most), (whole, size, size - whole)):
            if start < stop:
                with _loop(builder, start, stop, width) as count:
                    _write_vector(builder, assignment, moved(places, steps, count), steps, width)


def _write_vector(
    builder: ir.IRBuilder, assignment: Assignment, places: list[ir.Value], steps: list[int], width: int
) -> None:
    kind = assignment.kind
    sources = zip(places[1:], steps[1:], strict=True)
    values = []
    for operand in assignment.operands:
        if isinstance(operand, Tensor):
            place, step = next(sources)
            value = builder.load(place, align=1, typ=ir.VectorType(KINDS[operand.dtype], width if step else 1))
            if not step:
                value = builder.shuffle_vector(value, value, ir.VectorType(ir.IntType(32), width)([0] * width))
            values.append(_widened(builder, value, kind))
        else:
            number = torch.tensor(operand, dtype=kind).item()  # rounded as torch does
            values.append(ir.VectorType(KINDS[kind], width)([int(number) if kind == torch.bool else number] * width))
    result = assignment.formula(builder, *values)
    result = is_true(builder, result) if assignment.out.dtype == torch.bool else result
    builder.store(_widened(builder, result, assignment.out.dtype), places[0], align=1)


def _widened(builder: ir.IRBuilder, value: ir.Value, kind: torch.dtype) -> ir.Value:
    wanted = ir.VectorType(KINDS[kind], value.type.count)
    if is_float(value) or value.type == wanted:
        return value
    if value.type.element.width == 1:  # as a signed number, true would be -1
        value = builder.zext(value, ir.VectorType(KINDS[torch.bool], wanted.count))
    return builder.sitofp(value, wanted) if kind == torch.float32 else builder.zext(value, wanted)


@contextlib.contextmanager
def _loop(builder: ir.IRBuilder, start: int, stop: int, step: int) -> Iterator[ir.Value]:
    if start + step == stop:
        yield _INDEX(start)
        return
    before = builder.block
    body = builder.append_basic_block()
    builder.branch(body)
    builder.position_at_end(body)
    count = builder.phi(_INDEX)
    yield count
    following = builder.add(count, _INDEX(step))
    after = builder.append_basic_block()
    count.add_incoming(_INDEX(start), before)
    count.add_incoming(following, builder.block)
    builder.cbranch(builder.icmp_signed("<", following, _INDEX(stop)), body, after)
    builder.position_at_end(after)
