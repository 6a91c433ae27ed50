"""Named fields for kernels, at offsets fixed when they compile.

A struct is a class with annotations: Lanes, Mask, Vec, int, another struct, or `Annotated[list[...], n]`.
Inside a kernel an instance is a bare pointer, so there is no reference counting and no bounds checking.
`dtype_of` shows numpy the same memory.
"""

import functools
import operator
import typing
from collections.abc import Callable
from typing import Annotated, Any, TypeAlias

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing import signature
from numba.core.typing.templates import AttributeTemplate
from numba.extending import (
    infer_getattr,
    intrinsic,
    lower_builtin,
    lower_getattr_generic,
    lower_setattr_generic,
    type_callable,
)

from marl.tasks.walker.lanes import CELL, FLOATS, INDEX, LANES, MASK, WIDTH, Native, VectorType, register

_intrinsic: Callable[[Any], Any] = intrinsic  # callers do not pass the typing context
_POINTER = FLOATS.as_pointer()  # memory is measured in cells of CELL floats
_ADDRESS = ir.IntType(64)


class _Place(Native):
    cells: int


class _Struct(_Place):
    def __init__(self, declared: type) -> None:
        self.fields: dict[str, tuple[Any, int]] = {}
        self.cells = 0
        for name, annotation in typing.get_type_hints(declared, include_extras=True).items():
            self.fields[name] = (_kind(annotation), self.cells)
            self.cells += _cells(_kind(annotation))
        super().__init__(f"{declared.__name__}{self.cells}", _POINTER)


class _List(_Place):
    def __init__(self, item: Any, count: int) -> None:
        self.item = item
        self.count = count
        self.cells = count * _cells(item)
        super().__init__(f"{item}[{count}]", _POINTER)


class _Rows(Native):
    def __init__(self) -> None:
        super().__init__("Rows", ir.VectorType(_ADDRESS, WIDTH))


register(_Struct, _List, _Rows)
_ROWS = _Rows()
Rows: TypeAlias = Annotated[Any, _ROWS]  # for each copy, a row of a float32 array: see `rows_of`


@functools.cache
def _kind(annotation: Any) -> Any:
    if annotation is int:
        return types.int64
    if typing.get_origin(annotation) is not Annotated:
        return _Struct(annotation)
    inner, note = typing.get_args(annotation)
    return _List(_kind(typing.get_args(inner)[0]), note) if isinstance(note, int) else note


def _cells(kind: Any) -> int:
    if isinstance(kind, _Place):
        return kind.cells
    return kind.size if isinstance(kind, VectorType) else 2 if kind == _ROWS else 1


def cells_of(declared: type) -> int:
    return _cells(_kind(declared))


def dtype_of(declared: type, copies: int | None = None) -> np.dtype:
    """The struct for a block, with its `copies` on each field's last axis, or for a single copy."""
    block = () if copies is None else (copies,)

    def convert(kind: Any) -> np.dtype:
        if isinstance(kind, _Struct):
            return np.dtype([(name, convert(field)) for name, (field, _) in kind.fields.items()])
        if isinstance(kind, _List):
            return np.dtype((convert(kind.item), (kind.count,)))
        if kind == types.int64:
            return np.dtype((np.int32, block))
        shape = (_cells(kind),) if _cells(kind) > 1 else ()
        return np.dtype((np.float32, shape + block))

    return convert(_kind(declared))


def allocate(declared: type, copies: int) -> np.ndarray:
    """Zeroed bytes for one struct, aligned for SIMD loads."""
    size = 4 * copies * cells_of(declared)
    alignment = 4 * copies
    memory = np.zeros(size + alignment, np.uint8)
    return memory[-memory.ctypes.data % alignment :][:size]


def viewer(declared: type) -> Any:
    """A function with which a kernel sees `allocate`d bytes as the struct."""

    def view(typing_context: Any, memory: Any) -> Any:
        def emit(context: Any, builder: Any, sig: Any, arguments: Any) -> Any:
            return builder.bitcast(context.make_array(memory)(context, builder, arguments[0]).data, _POINTER)

        return _kind(declared)(memory), emit

    return intrinsic(view)


def _get(builder: Any, kind: Any, pointer: Any) -> Any:
    if isinstance(kind, _Place):
        return pointer
    if kind == MASK:  # kept as 0 or 1, so that it saves like any number
        return builder.fcmp_ordered(">", builder.load(pointer), FLOATS(None))
    if isinstance(kind, VectorType):
        return cgutils.pack_array(builder, [builder.load(_offset(builder, pointer, k)) for k in range(kind.size)])
    if kind == types.int64:  # kept in 32 bits, like everything else
        return builder.sext(builder.load(builder.bitcast(pointer, INDEX.as_pointer())), _ADDRESS)
    if kind == _ROWS:  # its halves, since two cells are not next to each other for one thread of a GPU
        halves = (builder.load(_offset(builder, pointer, k)) for k in range(2))
        return builder.bitcast(builder.shuffle_vector(*halves, _span(0, 2 * WIDTH)), _ROWS.llvm)
    return builder.load(pointer)


def _set(builder: Any, kind: Any, pointer: Any, value: Any) -> None:
    if kind == MASK:
        builder.store(builder.select(value, FLOATS([1.0] * WIDTH), FLOATS(None)), pointer)
    elif isinstance(kind, VectorType):
        for k in range(kind.size):
            builder.store(builder.extract_value(value, k), _offset(builder, pointer, k))
    elif kind == types.int64:
        builder.store(builder.trunc(value, INDEX), builder.bitcast(pointer, INDEX.as_pointer()))
    elif kind == _ROWS:
        both = builder.bitcast(value, ir.VectorType(ir.FloatType(), 2 * WIDTH))
        for k in range(2):
            builder.store(builder.shuffle_vector(both, both, _span(k * WIDTH, WIDTH)), _offset(builder, pointer, k))
    else:
        builder.store(value, pointer)


def _span(first: int, count: int) -> ir.Constant:
    return ir.VectorType(INDEX, count)(list(range(first, first + count)))


def _offset(builder: Any, pointer: Any, cells: Any) -> Any:
    count = _ADDRESS(cells) if isinstance(cells, int) else cells
    return builder.gep(pointer, [builder.mul(count, _ADDRESS(CELL // WIDTH))], inbounds=True)


@infer_getattr
class _Fields(AttributeTemplate):
    key = _Struct

    def generic_resolve(self, struct: _Struct, name: str) -> Any:  # type: ignore[override]
        return struct.fields[name][0] if name in struct.fields else None


@lower_getattr_generic(_Struct)
def _get_field(context: Any, builder: Any, struct: _Struct, pointer: Any, name: str) -> Any:
    kind, cells = struct.fields[name]
    return _get(builder, kind, _offset(builder, pointer, cells))


@lower_setattr_generic(_Struct)
def _set_field(context: Any, builder: Any, sig: Any, arguments: Any, name: str) -> None:
    kind, cells = sig.args[0].fields[name]
    value = context.cast(builder, arguments[1], sig.args[1], kind)
    _set(builder, kind, _offset(builder, arguments[0], cells), value)


def _item(container: Any, index: Any) -> tuple[Any, Any] | None:
    """The types of an index and of what it selects. `numbers[:]` is a whole list of Lanes as one vector."""
    if container == _ROWS:
        return (types.int64 if isinstance(index, types.Integer) else LANES), LANES
    if not isinstance(container, _List):
        return None
    return (index, VectorType(container.count)) if isinstance(index, types.SliceType) else (types.int64, container.item)


def _item_pointer(builder: Any, sig: Any, arguments: Any) -> Any:
    if isinstance(sig.args[1], types.SliceType):
        return arguments[0]
    return _offset(builder, arguments[0], builder.mul(arguments[1], _ADDRESS(_cells(sig.args[0].item))))


def _columns(builder: Any, rows: Any, column: Any) -> list[Any]:
    """A pointer into each copy's row. `column` is an integer, or Lanes that hold whole numbers."""
    columns = builder.fptosi(column, ir.VectorType(INDEX, WIDTH)) if column.type == FLOATS else None
    return [
        builder.gep(
            builder.inttoptr(builder.extract_element(rows, INDEX(lane)), ir.FloatType().as_pointer()),
            [column if columns is None else builder.extract_element(columns, INDEX(lane))],
        )
        for lane in range(WIDTH)
    ]


@type_callable(len)
def _type_len(context: Any) -> Any:
    return lambda items: types.int64 if isinstance(items, _List) else None


@lower_builtin(len, _List)
def _length(context: Any, builder: Any, sig: Any, arguments: Any) -> Any:
    return _ADDRESS(sig.args[0].count)


@type_callable(operator.getitem)
def _type_getitem(context: Any) -> Any:
    return lambda container, index: (found := _item(container, index)) and signature(found[1], container, found[0])


@type_callable(operator.setitem)
def _type_setitem(context: Any) -> Any:
    return lambda container, index, value: (
        (found := _item(container, index)) and signature(types.none, container, *found)
    )


@lower_builtin(operator.getitem, _List, types.Any)
def _get_item(context: Any, builder: Any, sig: Any, arguments: Any) -> Any:
    return _get(builder, sig.return_type, _item_pointer(builder, sig, arguments))


@lower_builtin(operator.setitem, _List, types.Any, types.Any)
def _set_item(context: Any, builder: Any, sig: Any, arguments: Any) -> None:
    _set(builder, sig.args[2], _item_pointer(builder, sig, arguments), arguments[2])


@lower_builtin(operator.getitem, _Rows, types.Any)
def _gather(context: Any, builder: Any, sig: Any, arguments: Any) -> Any:
    values = FLOATS(None)
    for lane, pointer in enumerate(_columns(builder, *arguments)):
        values = builder.insert_element(values, builder.load(pointer), INDEX(lane))
    return values


@lower_builtin(operator.setitem, _Rows, types.Any, types.Any)
def _scatter(context: Any, builder: Any, sig: Any, arguments: Any) -> None:
    for lane, pointer in enumerate(_columns(builder, *arguments[:2])):
        builder.store(builder.extract_element(arguments[2], INDEX(lane)), pointer)


@_intrinsic
def rows_of(typing_context: Any, table: Any, indices: Any) -> Any:
    """The rows of a C-ordered float32 `table` at WIDTH int64 `indices`."""

    def emit(context: Any, builder: Any, sig: Any, arguments: Any) -> Any:
        array, chosen = (
            context.make_array(kind)(context, builder, a) for kind, a in zip(sig.args, arguments, strict=True)
        )
        start = builder.ptrtoint(array.data, _ADDRESS)
        stride = builder.extract_value(array.strides, 0)
        rows = _ROWS.llvm(None)
        for lane in range(WIDTH):
            offset = builder.mul(builder.load(builder.gep(chosen.data, [INDEX(lane)])), stride)
            rows = builder.insert_element(rows, builder.add(start, offset), INDEX(lane))
        return rows

    return _ROWS(table, indices), emit


@_intrinsic
def cells(typing_context: Any, struct: Any) -> Any:
    """A struct as a plain list of Lanes, to copy it without naming each field."""
    return _List(LANES, struct.cells)(struct), lambda context, builder, sig, arguments: arguments[0]
