"""Tells apart environments that share a name."""

import hashlib
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from marl.batches import PLAIN
from marl.config.settings import Code
from marl.envs.survey import Habits


def fingerprint_of(found: Sequence[Habits], factories: Sequence[Code]) -> str:
    """It is empty if nothing sets them apart."""
    marks = [_marks(habits, factory) for habits, factory in zip(found, factories, strict=True)]
    return hashlib.sha256(repr(marks).encode()).hexdigest()[:8] if any(marks) else ""


def _marks(habits: Habits, factory: Code) -> list[Any]:
    """What tells this environment from another of its name. The seeds of one experiment must have the same."""
    carried = _carried_by(factory)
    marks = [value for name, value in carried if "seed" not in name.lower()]
    if habits.repeats and len(marks) == len(carried):  # roughly enough that another machine's rounding does not show
        seen = sum(np.abs(leaf.astype(float)).sum() for leaf in habits.moments[0].observations)
        paid = sum(np.abs(moment.rewards.astype(float)).sum() for moment in habits.moments)
        marks.append(f"{len(habits.moments)} {seen:.4g} {paid:.4g}")
    return marks


def _carried_by(factory: Code) -> list[tuple[str, Any]]:
    """The settings in a lambda or a nested function, which its name does not show."""
    if not (inspect.isfunction(factory) and "<" in factory.__qualname__):
        return []
    try:
        outer = inspect.getclosurevars(factory)
    except ValueError:  # it names a variable that has no value yet, such as the run that is being made
        return []
    defaults = [(name, each.default) for name, each in inspect.signature(factory).parameters.items()]
    constants = [("", value) for value in factory.__code__.co_consts if value is not None]
    named = [*constants, *defaults, *outer.nonlocals.items(), *outer.globals.items()]
    return [(name, value) for name, value in named if _is_a_setting(value)]


def _is_a_setting(value: Any) -> bool:
    """A list is left out: it is more often a log."""
    if isinstance(value, tuple | Mapping):
        return all(map(_is_a_setting, value.items() if isinstance(value, Mapping) else value))
    return isinstance(value, (*PLAIN, np.number))
