"""Reads settings by their declarations, and lays one source of them over another."""

import json
from collections.abc import Mapping
from typing import Any, TypeVar

from marl.errors import UsageError, did_you_mean

Options = TypeVar("Options")

# What a resumed run may be given: a budget, how to run, and code that has moved or that a file cannot name.
RESUME_SETTINGS = (
    *("steps", "minutes"),
    *("device", "threads", "worker_timeout", "cluster", "wandb", "quiet"),
    *("env", "eval_env", "algo", "encoder", "protocol", "proposer", "reviser", "critic", "observation_bonus"),
    *("mechanism", "opponent"),
)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def layered(lower: Mapping[str, Any], upper: Mapping[str, Any]) -> dict[str, Any]:
    has_budget = upper.get("steps") is not None or upper.get("minutes")  # which replaces the whole one beneath it
    return {**lower, **({"steps": None, "minutes": None} if has_budget else {}), **upper}


def spelled(name: str, value: Any) -> str:
    """As it would be typed."""
    if isinstance(value, Mapping | list):
        return f"{flag(name)} '{json.dumps(value)}'"
    if isinstance(value, bool):
        return flag(name if value else f"no_{name}")
    return f"{flag(name)} {'none' if value is None else f'{value:g}' if isinstance(value, float) else value}"


def build_options(declared: type[Options], given: Mapping[str, Any]) -> Options:
    return declared(**read_values(given, vars(declared)["__dataclass_fields__"]))


def read_values(raw: Mapping[str, Any], fields: Mapping[str, Any], where: str = "") -> dict[str, Any]:
    values = {}
    for name, value in raw.items():
        if name not in fields:
            hint = did_you_mean(name, fields)
            if isinstance(value, Mapping) and fields.keys() & value.keys():
                hint = " Settings go at the top level, under no [heading]."
            raise UsageError(f"Unknown setting {name}{where}.{hint}")
        kind = fields[name].metadata["kind"]
        try:
            values[name] = kind.read(value)
        except (ValueError, OverflowError):
            shown = value[0] if isinstance(value, list) and len(value) == 1 else value
            raise UsageError(f"{name} ({flag(name)}){where} must be {kind.expects}, not {shown!r}.") from None
    return values
