"""The operations that are cheap enough to write out value by value, in LLVM's terms.

Only those that every processor and library rounds alike, so that compiling a tape changes no result: not exp, log,
tanh, or a sum of floats.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import torch
from llvmlite import ir
from torch import Tensor

from marl.capture.operations import Operation

LARGEST = 32_768  # values; past this a call costs nothing beside its work, and torch can use threads
KINDS = {torch.bool: ir.IntType(8), torch.int64: ir.IntType(64), torch.float32: ir.FloatType()}  # narrowest first

Formula: TypeAlias = Callable[..., ir.Value]  # of a builder, and of vectors that are all of one kind


class Assignment(NamedTuple):
    """out[...] = formula(*operands), with broadcasting."""

    out: Tensor
    formula: Formula
    operands: Sequence[Tensor | float]

    @property
    def kind(self) -> torch.dtype:
        """What it is worked out in."""
        return max(map(_kind_of, (self.out, *self.operands)), key=list(KINDS).index)


def assignments(operation: Operation) -> list[Assignment]:
    """What has the same effect, or nothing if torch must do it."""
    tensors = [*operation.given, *operation.made]
    if not tensors or not all(each.dtype in KINDS and each.numel() <= LARGEST for each in tensors):
        return []
    found = _translated(operation, operation.made[0] if operation.made else operation.given[0])
    if any((each.kind, each.out.dtype) == (torch.float32, torch.int64) for each in found):
        return []  # processors differ on the whole number of a NaN
    return [each for each in found if each.out.numel()]


def compare(builder: ir.IRBuilder, sign: str, left: ir.Value, right: ir.Value) -> ir.Value:
    """A NaN is only ever unequal."""
    if not is_float(left):
        return builder.icmp_signed(sign, left, right)
    return (builder.fcmp_unordered if sign == "!=" else builder.fcmp_ordered)(sign, left, right)


def is_true(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    return compare(builder, "!=", value, value.type(None))


def is_float(value: ir.Value) -> bool:
    return value.type.element == ir.FloatType()


def _translated(operation: Operation, out: Tensor) -> list[Assignment]:
    name = operation.name.removesuffix("_")
    arguments = operation.arguments
    if operation.named and name not in ("_to_copy", "clone"):
        return []
    match name, arguments:
        case ("_to_copy" | "clone", [source]) | ("copy" | "fill", [_, source]):
            return [_copy(out, source)]
        case "cat", [parts, *axis] if out.numel():
            parts = [part for part in parts if part.numel()]
            places = out.split([part.shape[axis[0] if axis else 0] for part in parts], *axis)
            return list(map(_copy, places, parts))
        case "select_backward", [slope, _, axis, index]:
            return [_copy(out, 0), _copy(out.select(axis, index), slope)]
        case "slice_backward", [slope, _, axis, *span]:
            return [_copy(out, 0), _copy(out.movedim(axis, 0)[slice(*span)].movedim(0, axis), slope)]
        case "sum", [flags] if flags.dtype == torch.bool:
            count = out.expand(flags.shape)
            return [_copy(out, 0), Assignment(count, _FORMULAS["add", 2], (count, flags))]
        case "pow", [Tensor() as base, int() | float() as power] if power in (1, 2):
            return [Assignment(out, _FORMULAS["mul", 2], (base, base if power == 2 else 1))]
        case "reciprocal", [values]:
            name = "div"
            arguments = (1, values)
        case "relu", [values]:
            name = "clamp"
            arguments = (values, 0)
        case "clamp", [values, None, most]:
            name = "minimum"
            arguments = (values, most)
        case _ if name.startswith("bitwise") and out.dtype == torch.bool:
            name = name.replace("bitwise", "logical")
    formula = _FORMULAS.get((name, len(arguments)))
    is_plain = all(isinstance(each, Tensor | int | float) for each in arguments)
    return [Assignment(out, formula, arguments)] if formula and is_plain else []


def _copy(out: Tensor, source: Tensor | float) -> Assignment:
    return Assignment(out, lambda _, value: value, [source])


def _kind_of(operand: Tensor | float) -> torch.dtype:
    if isinstance(operand, Tensor):
        return operand.dtype
    return {bool: torch.bool, int: torch.int64, float: torch.float32}[type(operand)]


def _arithmetic(name: str) -> Formula:
    return lambda b, x, y: getattr(b, f"f{name}" if is_float(x) else name)(x, y)


def _comparison(sign: str) -> Formula:
    return lambda b, x, y: compare(b, sign, x, y)


def _extreme(sign: str) -> Formula:
    """A NaN on either side wins."""
    return lambda b, x, y: b.select(b.or_(compare(b, sign, x, y), compare(b, "!=", x, x)), x, y)


_least = _extreme("<")
_most = _extreme(">")
_minus = _arithmetic("sub")
_SIGNS = {"lt": "<", "le": "<=", "eq": "==", "ne": "!=", "ge": ">=", "gt": ">"}
_FORMULAS: dict[tuple[str, int], Formula] = {  # by name and number of arguments
    **{(name, 2): _arithmetic(name) for name in ("add", "sub", "mul", "div")},
    **{(name, 2): _comparison(sign) for name, sign in _SIGNS.items()},
    ("rsub", 2): lambda b, x, y: _minus(b, y, x),
    ("neg", 1): lambda b, x: b.fneg(x) if is_float(x) else b.neg(x),
    ("minimum", 2): _least,
    ("maximum", 2): _most,
    ("clamp", 2): _most,
    ("clamp", 3): lambda b, x, low, high: _least(b, _most(b, x, low), high),
    ("logical_not", 1): lambda b, x: compare(b, "==", x, x.type(None)),
    ("logical_and", 2): lambda b, x, y: b.and_(is_true(b, x), is_true(b, y)),
    ("logical_or", 2): lambda b, x, y: b.or_(is_true(b, x), is_true(b, y)),
    ("where", 3): lambda b, mask, x, y: b.select(is_true(b, mask), x, y),
    ("masked_fill", 3): lambda b, x, mask, y: b.select(is_true(b, mask), y, x),
    ("threshold_backward", 3): lambda b, slope, x, edge: b.select(compare(b, "<=", x, edge), x.type(None), slope),
}
