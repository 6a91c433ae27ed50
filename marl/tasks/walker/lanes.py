"""SIMD values for numba: each holds one number per copy, for a block of WIDTH copies.

With these, physics that reads like scalar code runs a whole block in each instruction. There is no branching
on a copy: use `where` to choose, and `anywhere` to skip work that would change nothing in any copy.
"""

import operator
import os
from collections.abc import Callable
from typing import Annotated, Any, TypeAlias, TypeVar, cast

import numba
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.core.typing import signature
from numba.core.typing.templates import AttributeTemplate
from numba.extending import (
    infer_getattr,
    lower_builtin,
    lower_cast,
    lower_getattr_generic,
    models,
    register_model,
    type_callable,
)

ONE_LANE = "MARL_ONE_LANE"  # set in the process that compiles for a GPU, where each thread has one copy
WARP = 32  # threads; their cells lie side by side, so that they load together
_SIMD = 16 if binding.get_host_cpu_features().get("avx512f") else 8
WIDTH, CELL = (1, WARP) if ONE_LANE in os.environ else (_SIMD, _SIMD)  # results do not depend on either
FLOATS = ir.VectorType(ir.FloatType(), WIDTH)
BITS = ir.VectorType(ir.IntType(1), WIDTH)
INDEX = ir.IntType(32)

Function = TypeVar("Function", bound=Callable[..., Any])


class Native(types.Type):
    """A numba type that is one LLVM value."""

    def __init__(self, name: str, llvm: ir.Type) -> None:
        self.llvm = llvm
        super().__init__(name)


class LanesType(Native):
    def __init__(self) -> None:
        super().__init__("Lanes", FLOATS)

    def can_convert_from(self, context: Any, other: types.Type) -> Any:
        return numba.core.typeconv.Conversion.safe if isinstance(other, types.Number) else None

    def unify(self, context: Any, other: types.Type) -> types.Type | None:
        return self if isinstance(other, types.Number) else None


class MaskType(Native):
    def __init__(self) -> None:
        super().__init__("Mask", BITS)


class VectorType(Native):
    def __init__(self, size: int) -> None:
        self.size = size
        super().__init__(f"Vector{size}", ir.ArrayType(FLOATS, size))


def register(*kinds: type[Native]) -> None:
    for kind in kinds:
        register_model(kind)(lambda manager, native: models.PrimitiveModel(manager, native, native.llvm))


register(LanesType, MaskType, VectorType)
LANES = LanesType()
MASK = MaskType()
VEC = VectorType(2)

Lanes: TypeAlias = Annotated[Any, LANES]  # a float32 for each copy; plain numbers convert to it
Mask: TypeAlias = Annotated[Any, MASK]  # a bool for each copy
Vec: TypeAlias = Annotated[Any, VEC]  # a point or a direction for each copy, with .x and .y


_INTERNAL: dict[str, Any] = {
    "error_model": "numpy",
    "no_cpython_wrapper": True,
    "no_cfunc_wrapper": True,
    "_nrt": False,
}


def kernel(function: Function) -> Function:
    """Compile for use by other kernels only."""
    return cast(Function, numba.njit(**_INTERNAL)(function))


def inline(function: Function) -> Function:
    """A small kernel that is pasted into its callers."""
    return cast(Function, numba.njit(forceinline=True, **_INTERNAL)(function))


def primitive(name: str) -> Any:
    """A function that exists only inside kernels. `define` gives it meaning."""

    def stub(*arguments: Any) -> Any:
        raise TypeError(f"{name} works only inside a kernel")

    stub.__name__ = stub.__qualname__ = name
    return stub


def define(function: Any, arity: int, typer: Callable[..., Any], emit: Callable[..., Any], *kinds: Any) -> None:
    """`typer` maps argument types to a signature, or None. `emit` takes a builder and the LLVM arguments."""
    fixed: Any = [None, lambda a: typer(a), lambda a, b: typer(a, b), lambda a, b, c: typer(a, b, c)][arity]
    type_callable(function)(lambda context: fixed)
    lower_builtin(function, *kinds)(lambda context, builder, sig, arguments: emit(builder, *arguments))


def _exactly(function: Any, result: Any, parameters: tuple, emit: Callable[..., Any]) -> None:
    def typer(*given: Any) -> Any:
        fits = all(
            a == b or (b == LANES and isinstance(a, types.Number)) for a, b in zip(given, parameters, strict=True)
        )
        ours = getattr(function, "__module__", "") == __name__ or any(isinstance(kind, Native) for kind in given)
        return signature(result, *parameters) if fits and ours else None

    define(function, len(parameters), typer, emit, *parameters)


@lower_cast(types.Number, LanesType)
def _broadcast(context: Any, builder: Any, source: Any, target: Any, value: Any) -> Any:
    first = builder.insert_element(FLOATS(None), context.cast(builder, value, source, types.float32), INDEX(0))
    return builder.shuffle_vector(first, first, ir.VectorType(INDEX, WIDTH)(None))


def _llvm(name: str) -> Callable[..., Any]:
    def emit(builder: Any, value: Any) -> Any:
        kind = ir.FunctionType(FLOATS, [FLOATS])
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}.v{WIDTH}f32"), [value])

    return emit


def _arithmetic(instruction: str) -> Callable[..., Any]:
    """Emit an instruction with no fast-math flags.

    Even a fused multiply-add rounds fresh and cached code differently.
    """
    return lambda builder, *values: getattr(builder, instruction)(*values)


def _each(emit: Callable[..., Any]) -> Callable[..., Any]:
    """`emit` on each entry of the vector arguments."""

    def emit_each(builder: Any, *values: Any) -> Any:
        size = max(value.type.count for value in values if isinstance(value.type, ir.ArrayType))
        entries = [
            emit(builder, *(builder.extract_value(v, k) if isinstance(v.type, ir.ArrayType) else v for v in values))
            for k in range(size)
        ]
        return cgutils.pack_array(builder, entries)

    return emit_each


def _dot(builder: Any, first: Any, second: Any) -> Any:
    """Emit a dot product as two running sums, which halves how long the last product waits."""
    sums: list[Any] = []
    for k in range(first.type.count):
        term = builder.fmul(builder.extract_value(first, k), builder.extract_value(second, k))
        sums.append(term if k < 2 else builder.fadd(sums[k - 2], term))
    return builder.fadd(sums[-2], sums[-1])


where, anywhere, lanes, vec, dot = map(primitive, ("where", "anywhere", "lanes", "vec", "dot"))
sqrt, floor, lower, higher = map(primitive, ("sqrt", "floor", "lower", "higher"))

_TWO = (LANES, LANES)
_OPERATORS = {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}
for _name, _instruction in _OPERATORS.items():
    for _operator in (getattr(operator, _name), getattr(operator, f"i{_name}")):
        _exactly(_operator, LANES, _TWO, _arithmetic(_instruction))
for _name, _symbol in {"lt": "<", "le": "<=", "gt": ">", "ge": ">="}.items():
    _exactly(getattr(operator, _name), MASK, _TWO, lambda builder, a, b, s=_symbol: builder.fcmp_ordered(s, a, b))
for _operator, _instruction in {
    operator.and_: "and_",
    operator.iand: "and_",
    operator.or_: "or_",
    operator.ior: "or_",
}.items():
    _exactly(_operator, MASK, (MASK, MASK), lambda builder, a, b, i=_instruction: getattr(builder, i)(a, b))
_exactly(operator.invert, MASK, (MASK,), lambda builder, mask: builder.xor(mask, BITS([1] * WIDTH)))
_exactly(operator.neg, LANES, (LANES,), _arithmetic("fneg"))
_exactly(abs, LANES, (LANES,), _llvm("fabs"))
_exactly(sqrt, LANES, (LANES,), _llvm("sqrt"))
_exactly(floor, LANES, (LANES,), _llvm("floor"))
_exactly(lanes, LANES, (LANES,), lambda builder, value: value)
_exactly(lower, LANES, _TWO, lambda builder, a, b: builder.select(builder.fcmp_ordered("<", a, b), a, b))
_exactly(higher, LANES, _TWO, lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b))
_exactly(vec, VEC, _TWO, lambda builder, x, y: cgutils.pack_array(builder, [x, y]))
_exactly(where, LANES, (MASK, *_TWO), ir.IRBuilder.select)
_exactly(where, MASK, (MASK, MASK, MASK), ir.IRBuilder.select)
_exactly(
    anywhere,
    types.boolean,
    (MASK,),
    lambda builder, mask: cgutils.is_true(builder, builder.bitcast(mask, ir.IntType(WIDTH))),
)

for _vector in map(VectorType, (2, 7)):  # points, and a mechanism's velocities
    for _name in ("add", "iadd", "sub", "isub"):
        _exactly(getattr(operator, _name), _vector, (_vector, _vector), _each(_arithmetic("f" + _name[-3:])))
    _exactly(operator.mul, _vector, (LANES, _vector), _each(_arithmetic("fmul")))
    _exactly(operator.neg, _vector, (_vector,), _each(_arithmetic("fneg")))
    _exactly(where, _vector, (MASK, _vector, _vector), _each(ir.IRBuilder.select))
    _exactly(dot, LANES, (_vector, _vector), _dot)


@infer_getattr
class _Coordinates(AttributeTemplate):
    key = VEC

    def generic_resolve(self, vector: VectorType, name: str) -> Any:  # type: ignore[override]
        return LANES if name in ("x", "y") else None


@lower_getattr_generic(VEC)
def _coordinate(context: Any, builder: Any, vector: VectorType, value: Any, name: str) -> Any:
    return builder.extract_value(value, "xy".index(name))
