"""Builds a checked Config: flags or keywords over a file, over a preset, over the defaults."""

import dataclasses
from collections.abc import Mapping
from typing import Any, TypeVar

from marl.config.files import read_toml
from marl.config.settings import PPO_DEFAULTS, Config
from marl.errors import UsageError, did_you_mean

Options = TypeVar("Options")

FIELDS = {field.name: field for field in dataclasses.fields(Config)}
# What a resumed run may be given: a budget, how to run, and code that has moved or that a file cannot name.
RESUME_SETTINGS: tuple[str, ...] = ("steps", "minutes", "device", "threads", "worker_timeout", "quiet")
RESUME_SETTINGS += ("env", "eval_env", "proposer", "reviser", "critic")


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def build_config(given: Mapping[str, Any], preset: Mapping[str, Any] | None = None) -> Config:
    """`given` holds what the user set, and may name a file under "config"."""
    given = dict(given)
    path = given.pop("config", None)
    from_file = {} if path is None else read_values(read_toml(path), f" in {path}")
    values: dict[str, Any] = {}
    for layer in (read_values(preset or {}), from_file, read_values(given)):
        if layer.get("steps") or layer.get("minutes"):  # a budget replaces the whole budget beneath it
            values |= {"steps": None, "minutes": None}
        values |= layer
    config = Config(**values)
    if config.on_policy:
        config = Config(**(PPO_DEFAULTS | values))
    _check_together(config)
    return config


def build_options(declared: type[Options], given: Mapping[str, Any]) -> Options:
    return declared(**read_values(given, fields=vars(declared)["__dataclass_fields__"]))


def read_values(raw: Mapping[str, Any], where: str = "", fields: Mapping[str, Any] = FIELDS) -> dict[str, Any]:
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


def _check_together(config: Config) -> None:
    if not config.env:
        raise UsageError("Name an environment with --env. `marl envs` lists some.")
    if any(config.eval_env_kwargs) and not config.eval_env:
        raise UsageError("--eval-env-kwargs needs --eval-env.")
    for name in ("env", "eval_env"):
        envs, kwargs = getattr(config, name), getattr(config, f"{name}_kwargs")
        if len(kwargs) not in (1, len(envs) or 1):
            raise UsageError(f"Give {flag(name)}-kwargs once, or once for each of the {len(envs)} environments.")
    if config.steps is None and config.minutes is None:
        raise UsageError("Give the run a budget: --steps or --minutes.")
    if config.noise_min > config.noise_max:
        raise UsageError(f"--noise-min ({config.noise_min}) is above --noise-max ({config.noise_max}).")
    if config.use_state and not config.centralised:
        raise UsageError("--use-state needs a centralised critic: --algo maddpg or mappo.")
