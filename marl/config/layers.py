"""Builds a checked Config: flags or keywords over a file, over a preset, over the defaults."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from marl.config.files import read_toml
from marl.config.settings import MACHIN_DDPG, MACHIN_PPO, PPO_DEFAULTS, Config
from marl.errors import UsageError, did_you_mean, say

Options = TypeVar("Options")

FIELDS = {field.name: field for field in dataclasses.fields(Config)}
# What a resumed run may be given: a budget, how to run, and code that has moved or that a file cannot name.
RESUME_SETTINGS = (
    *("steps", "minutes"),
    *("device", "threads", "worker_timeout", "cluster", "wandb", "quiet"),
    *("env", "eval_env", "proposer", "reviser", "critic", "observation_bonus"),
)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def build_config(
    given: Mapping[str, Any], preset: Mapping[str, Any] | None = None, tell: Callable[[str], None] = say
) -> Config:
    """`given` holds what the user set, and may name a file under "config"."""
    chosen = users_settings(given)
    values = layered(read_values(preset or {}), chosen)
    config = Config(**values)
    if config.on_policy:
        config = Config(**(PPO_DEFAULTS | values))
    _check_together(config)
    return _for_machin(config, chosen, tell) if config.backend == "machin" else config


def users_settings(given: Mapping[str, Any]) -> dict[str, Any]:
    """`given`, over the file that it may name."""
    given = dict(given)
    path = given.pop("config", None)
    return layered({} if path is None else read_values(read_toml(path), f" in {path}"), read_values(given))


def layered(lower: Mapping[str, Any], upper: Mapping[str, Any]) -> dict[str, Any]:
    has_budget = upper.get("steps") or upper.get("minutes")  # which replaces the whole budget beneath it
    return {**lower, **({"steps": None, "minutes": None} if has_budget else {}), **upper}


def _for_machin(config: Config, chosen: Mapping[str, Any], tell: Callable[[str], None]) -> Config:
    fixed = MACHIN_PPO if config.on_policy else MACHIN_DDPG
    changes = {name: value for name, value in fixed.items() if getattr(config, name) != value}
    if refused := [name for name in changes if name in chosen]:
        asked, possible = (", ".join(spelled(name, each[name]) for name in refused) for each in (chosen, fixed))
        raise UsageError(f"--backend machin cannot honour {asked}. It has only {possible}.")
    if changes:
        tell(f"Machin needs {', '.join(spelled(*pair) for pair in changes.items())}, so the run uses that.")
    return dataclasses.replace(config, **changes)


def spelled(name: str, value: Any) -> str:
    """As it would be typed."""
    if isinstance(value, bool):
        return flag(name if value else f"no_{name}")
    return f"{flag(name)} {'none' if value is None else f'{value:g}' if isinstance(value, float) else value}"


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
