"""Builds a checked Config: flags or keywords over a file, over a preset, over the algorithm's defaults and ours."""

import dataclasses
import inspect
import operator
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from marl import references
from marl.algorithms import DDPG, HAPPO, PPO, QMIX, Algorithm
from marl.batches import PLAIN
from marl.config import automatic
from marl.config.files import inexact_in, version_of
from marl.config.layers import flag, layered, read_values, spelled
from marl.config.settings import ARGUMENTS, RUN_FIELDS, Code, Config
from marl.envs.builtins import BUILTINS
from marl.errors import UsageError, did_you_mean, say
from marl.integrations.machin.ddpg import MachinDDPG
from marl.integrations.machin.ppo import MachinPPO
from marl.policy.negotiation.protocols import find_protocol
from marl.rollout.exploration import Exploration
from marl.runs.migrations import lacking_in, read_migrated
from marl.training.hardware import choose_device, collects_there

ATTENDED = 8  # steps of history under --memory attention, unless the user says

_TYPES: dict[str, list[type]] = {"bool": [bool], "int": [int], "float": [int, float], "str": [str]}
ALGORITHMS: dict[str, type[Algorithm]] = references.named_classes("marl.algorithms")
ALGORITHM_FIELDS = {field.name: field for kind in ALGORITHMS.values() for field in dataclasses.fields(kind.Settings)}
FIELDS = RUN_FIELDS | ALGORITHM_FIELDS


def find_algorithm(algo: Code) -> type[Algorithm]:
    if isinstance(algo, str) and ":" not in algo:
        if algo not in ALGORITHMS:
            hint = f" Name its class: {algo}:Class" if algo.endswith(".py") else did_you_mean(algo, ALGORITHMS)
            raise UsageError(f"--algo must be {' or '.join(ALGORITHMS)}, or file.py:Class, not {algo!r}.{hint}")
        return ALGORITHMS[algo]
    kind = references.load(algo)
    if not (inspect.isclass(kind) and issubclass(kind, Algorithm)):
        raise UsageError(f"{references.describe(algo)} is not a subclass of marl.algorithms.OnPolicy or OffPolicy.")
    if inspect.isabstract(kind):
        raise UsageError(
            f"{references.describe(algo)} has yet to define {', '.join(sorted(kind.__abstractmethods__))}."
        )
    return kind


def algorithm_of(config: Config) -> type[Algorithm]:
    """The class that makes the updates."""
    kind = find_algorithm(config.algo)
    return _machins(kind) if config.backend == "machin" else kind


def exploration_of(config: Config, actor: Any, *rest: Any) -> Exploration:
    """A worker finds the algorithm for itself: a class from a file cannot be sent to it."""
    kind = find_algorithm(config.algo)
    return kind.exploration(actor, kind.settings_in(config), *rest)


def build_config(
    given: Mapping[str, Any], preset: Mapping[str, Any] | None = None, tell: Callable[[str], None] = say
) -> Config:
    """`given` holds what the user set, and may name a file under "config"."""
    chosen = users_settings(given)
    values = layered(_shared_out(read_values(preset or {}, FIELDS), chosen), chosen)
    kind = find_algorithm(values.get("algo", Config.algo))
    own = {field.name: field.default for field in dataclasses.fields(kind.Settings) if field.name in kind.flags()}
    own |= {"history": ATTENDED} if values.get("memory") == "attention" else {}
    config = config_of(read_values({**own, **kind.defaults}, FIELDS, f" in {kind.__name__}") | values)
    adjustable = FIELDS.keys() - values.keys() - _insisted_on_by(kind)
    config = _for_games_and_deals(dataclasses.replace(config, adjustable=frozenset(adjustable)))
    kind = find_algorithm(config.algo)
    _check_together(config, kind)
    config = dataclasses.replace(config, algo_kwargs={**_own_defaults(kind), **config.algo_kwargs})
    if config.backend == "machin":
        config = _for_machin(config, _machins(kind).fixed, chosen, tell)
    _check_learnable(config, algorithm_of(config))
    return config


def _insisted_on_by(kind: type[Algorithm]) -> set[str]:
    """The defaults that an algorithm of the user's own has changed, in `defaults` or in its `Settings`."""
    usual = {name: field.default for name, field in ALGORITHM_FIELDS.items()} | PPO.defaults
    own = {field.name: field.default for field in dataclasses.fields(kind.Settings)} | dict(kind.defaults)
    return {name for name, value in own.items() if name not in usual or usual[name] != value}


def _for_games_and_deals(config: Config) -> Config:
    """These choices need no look at the environment, and the checks depend on them."""
    env = next(iter(config.env), None)
    choices = []
    if isinstance(env, str) and env in BUILTINS and BUILTINS[env].defaults:
        choices.append(automatic.for_a_game(env, BUILTINS[env].defaults))
    if config.deals or config.payments:
        choices.append(automatic.for_deals())
    for choice in choices:
        usable = {*RUN_FIELDS, *find_algorithm(config.algo).flags()}
        settings = {name: value for name, value in choice.settings.items() if name in usable}
        config = automatic.with_choice(config, dataclasses.replace(choice, settings=settings))
    if choices and config.teams == "each" and not config.talk_across_teams:
        config = automatic.with_choice(config, automatic.for_silence())
    return config


def for_device(preset: Mapping[str, Any], on_gpu: Mapping[str, Any], given: Mapping[str, Any]) -> Mapping[str, Any]:
    """The preset that suits where `given` will have it collect."""
    if not on_gpu or (device := users_settings(given).get("device", "cpu")) == "cpu":
        return preset
    config = build_config(given, many := {**preset, **on_gpu}, tell=lambda notice: None)
    return many if collects_there(config, choose_device(device)) else preset


def saved_config(folder: Path) -> Config:
    """A run's settings as they were written. None of the code that they name is imported."""
    return config_of(_settings_in(folder / "config.toml"))


def require_exact(path: str | Path, taken: Iterable[Iterable[str]]) -> None:
    """`taken` are the environments' arguments that come from that config, and not from the caller."""
    if lost := sorted(set(inexact_in(path)).intersection(name for table in taken for name in table)):
        raise UsageError(
            f"{path} could not hold the environment's argument {', '.join(lost)}, so the task would be another. "
            "Give it again, in env_kwargs or eval_env_kwargs from Python."
        )


def users_settings(given: Mapping[str, Any]) -> dict[str, Any]:
    """`given`, over the file that it may name."""
    given = dict(given)
    path = given.pop("config", None)
    in_file = {} if path is None else _settings_in(path)
    for name in ARGUMENTS:
        if name in in_file and name not in given:
            require_exact(path, in_file[name])
    return layered(in_file, read_values(given, FIELDS))


def _settings_in(path: str | Path) -> dict[str, Any]:
    return read_values(lacking_in(version_of(path)) | read_migrated(path), FIELDS, f" in {path}")


def _shared_out(preset: dict[str, Any], chosen: Mapping[str, Any]) -> dict[str, Any]:
    """A preset's workers follow the machine's cores. Fewer of them still step all the copies that it was tuned with."""
    own = preset.get("workers", 0)
    asked = max(chosen.get("workers", own), 1)
    return preset | {"copies": preset["copies"] * own // asked} if asked < own and "copies" in preset else preset


def config_of(values: Mapping[str, Any]) -> Config:
    flags = {name: values.get(name, field.default) for name, field in ALGORITHM_FIELDS.items()}
    return Config(**{name: value for name, value in values.items() if name not in flags}, algo_flags=flags)


def _own_defaults(kind: type[Algorithm]) -> dict[str, Any]:
    """They go into config.toml, so that editing the algorithm's file changes no run that has started."""
    own = {field.name: field.default for field in dataclasses.fields(kind.Settings) if field.name not in kind.flags()}
    return {name: value for name, value in own.items() if type(value) in PLAIN}


def _machins(kind: type[Algorithm]) -> type[MachinDDPG] | type[MachinPPO]:
    if kind not in ALGORITHMS.values() or not issubclass(kind, DDPG | PPO) or kind is HAPPO:
        raise UsageError(f"--backend machin has its own DDPG and PPO, and cannot run {kind.__name__}.")
    return MachinDDPG if issubclass(kind, DDPG) else MachinPPO


def _for_machin(
    config: Config, fixed: Mapping[str, Any], chosen: Mapping[str, Any], tell: Callable[[str], None]
) -> Config:
    changes = {name: value for name, value in fixed.items() if config.values[name] != value}
    if refused := [name for name in changes if name in chosen]:
        asked, possible = (", ".join(spelled(name, each[name]) for name in refused) for each in (chosen, fixed))
        raise UsageError(f"--backend machin cannot honour {asked}. It has only {possible}.")
    if changes:
        tell(f"Machin needs {', '.join(spelled(*pair) for pair in changes.items())}, so the run uses that.")
    return dataclasses.replace(config.with_values(changes), adjustable=config.adjustable.difference(fixed))


def _check_together(config: Config, kind: type[Algorithm]) -> None:
    if not config.env:
        raise UsageError("Name an environment with --env. `marl envs` lists some.")
    if any(config.eval_env_kwargs) and not config.eval_env:
        raise UsageError("--eval-env-kwargs needs --eval-env.")
    for name in ("env", "eval_env"):
        envs = getattr(config, name)
        kwargs = getattr(config, f"{name}_kwargs")
        if len(kwargs) not in (1, len(envs) or 1):
            raise UsageError(f"Give {flag(name)}-kwargs once, or once for each of the {len(envs)} environments.")
    if config.steps is None and config.minutes is None:
        raise UsageError("Give the run a budget: --steps or --minutes.")
    if config.steps == 0 and config.imitate is None:
        raise UsageError("steps (--steps) must be a whole number of at least 1, or else 0 with --imitate.")
    if config.imitate is not None and (config.deals or config.backend == "machin" or issubclass(kind, QMIX)):
        raise UsageError(
            "--imitate cannot be used with --deals, whose terms no teacher gives; with qmix, whose outputs are values; "
            "or with --backend machin."
        )
    if config.use_state and not kind.centralised:
        raise UsageError("--use-state needs a centralised critic: --algo mappo, happo, maddpg, masac or qmix.")
    if config.memory == "attention" and not config.history:
        raise UsageError("--memory attention needs a --history to attend over.")
    if config.algo_flags["collect_ahead"] and "collect_ahead" in kind.flags() and not can_collect_ahead(config):
        raise UsageError(
            "--collect-ahead cannot be used with --self-play or --deals, which need the weights that acted."
        )
    if config.most_rounds not in (None, config.rounds) and config.rounds:
        _check_most_rounds(config)
    if config.deals or config.payments:
        _check_deals(config)
    _check_algo_kwargs(config.algo_kwargs, kind)
    kind.settings_in(config)  # which may have checks of its own


def can_collect_ahead(config: Config) -> bool:
    return not (config.self_play or config.deals)


def _check_most_rounds(config: Config) -> None:
    if config.rounds > (config.most_rounds or 0):
        raise UsageError(f"--most-rounds must be at least --rounds, which is {config.rounds}.")
    if config.delay or config.talk_cost:
        raise UsageError("--most-rounds cannot be used with --delay or --talk-cost, which fix the rounds.")


def _check_deals(config: Config) -> None:
    if not config.deals:
        raise UsageError("--payments are a part of a deal, so they cannot be used with --no-deals.")
    if config.delay:
        raise UsageError("--deals cannot be used with --delay: a vote would arrive after the action that it was about.")
    if config.mechanism is not None:
        raise UsageError("--deals cannot be used with --mechanism, which could change an action that has been agreed.")


def _check_learnable(config: Config, kind: type[Algorithm]) -> None:
    if config.deals and not (issubclass(kind, PPO) and kind.learns_choices):
        raise UsageError(
            f"{kind.__name__} cannot train --deals, in which each party learns from the terms that were really put to "
            "it. Use --algo mappo or ppo, on the backend marl."
        )
    needs = [
        (config.recurrent and not kind.recurrent, "--memory gru", "sequences unrolled", "recurrent"),
        (config.stateful and not kind.recurrent, "--delay", "sequences unrolled", "recurrent"),
        (config.chooses_to_send and not kind.learns_to_send, "--talk-cost", "a loss for sending", "learns_to_send"),
        (config.mechanism and not kind.learns_choices, "--mechanism", "a loss for its choices", "learns_choices"),
        (config.hears_rivals and not kind.persuades, "--talk-across-teams", "a loss for each speaker", "persuades"),
    ]
    for _, what, work, attribute in filter(operator.itemgetter(0), needs):
        if config.backend == "machin":
            raise UsageError(f"--backend machin cannot train {what}.")
        raise UsageError(f"{what} needs {work}. If {kind.__name__} has that, give it {attribute} = True.")
    if config.delay * bool(config.rounds) >= config.sequence_length:
        raise UsageError(f"A gradient crosses --delay {config.delay} only in a longer --sequence-length.")
    if config.rounds and "burn_in" in kind.flags() and config.delay > config.algo_flags["burn_in"]:
        raise UsageError(f"--delay {config.delay} needs at least as long a --burn-in.")
    if config.protocol != "negotiate":
        for name in {"proposer", "reviser"} & config.own_modules.keys():
            raise UsageError(f"{flag(name)} is a part of --protocol negotiate, and of no other.")
        if config.message_size < (least := find_protocol(config.protocol).least_message) and config.rounds:
            raise UsageError(f"That --protocol sends only messages, and needs a --message-size of at least {least}.")


def _check_algo_kwargs(given: Mapping[str, Any], kind: type[Algorithm]) -> None:
    own = {field.name: field for field in dataclasses.fields(kind.Settings) if field.name not in kind.flags()}
    for name, value in given.items():
        if name not in own:
            hint = did_you_mean(name, own) or f" It takes {', '.join(own) or 'none'}."
            hint = f" Give it as {flag(name)}." if name in kind.flags() or name in RUN_FIELDS else hint
            raise UsageError(f"{kind.__name__} takes no {name} in --algo-kwargs.{hint}")
        expected = str(getattr(own[name].type, "__name__", own[name].type))  # an annotation may be text
        allowed = _TYPES.get(expected)
        if allowed and type(value) not in allowed:
            raise UsageError(f"{name} in --algo-kwargs must be of the type {expected}, not {value!r}.")
    for name, field in own.items():
        if name not in given and field.default is field.default_factory is dataclasses.MISSING:
            raise UsageError(f"{kind.__name__} needs {name} in --algo-kwargs.")
