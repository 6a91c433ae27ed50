"""The command line. It imports torch only once there is work to do."""

import argparse
import dataclasses
import re
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import marl
from marl.config.layers import FIELDS, build_config, flag
from marl.config.options import SWITCH
from marl.config.settings import PPO_DEFAULTS, SECTIONS
from marl.envs.registry import DESCRIPTIONS
from marl.errors import RunError, UsageError, did_you_mean


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # A flag that was not given must stay out of the result, so that a file or a preset can set it.
        super().__init__(**options, allow_abbrev=False, argument_default=argparse.SUPPRESS)
        self._negative_number_matcher = re.compile(r"-\.?\d")  # argparse would take -1e2 for a flag

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See {self.prog} --help.")

    def read(self, arguments: Sequence[str] | None) -> dict[str, Any]:
        known, unknown = self.parse_known_args(arguments)
        if unknown:
            word = unknown[0].partition("=")[0]
            hint = did_you_mean(word, [*map(flag, FIELDS), "--config"]) if word.startswith("-") else ""
            raise UsageError(f"Unknown argument {word}.{hint}")
        return vars(known)


def _add_settings(parser: argparse.ArgumentParser, preset: Mapping[str, Any]) -> None:
    parser.usage = "%(prog)s [FLAGS]"
    parser.add_argument("--config", metavar="FILE.toml", help="read settings from a file; flags win over it")
    added = set()
    for section in SECTIONS:
        group = parser.add_argument_group(section.__doc__)
        for field in dataclasses.fields(section):
            if field.name in added:
                continue
            added.add(field.name)
            style: dict[str, Any] = {
                "metavar": "X",
                "action": "append" if isinstance(field.default, tuple) else "store",
            }
            if field.metadata["kind"] is SWITCH:
                style = {"action": argparse.BooleanOptionalAction}
            group.add_argument(flag(field.name), help=field.metadata["help"] + _default(field, preset), **style)


def _default(field: dataclasses.Field, preset: Mapping[str, Any]) -> str:
    value = preset.get(field.name, field.default)
    if isinstance(value, tuple):
        return ""
    under_ppo = f"; PPO: {PPO_DEFAULTS[field.name]}" if field.name in PPO_DEFAULTS and not preset else ""
    return f" ({value if isinstance(value, str) else str(value).lower()}{under_ppo})"


def _train(given: Mapping[str, Any], preset: Mapping[str, Any], name: str | None = None) -> None:
    config = build_config(given, preset)
    from marl.training.run import start

    start(config, name)


def _list_envs() -> None:
    for name, description in DESCRIPTIONS.items():
        print(f"{name:<28}{description}")
    print("\nAlso: PettingZoo ids (sisl/multiwalker-v10), Gymnasium ids (CartPole-v1), module:factory, file.py:factory")


def _exit_status(work: Callable[[], None]) -> int:
    try:
        work()
    except (UsageError, RunError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        return 130
    except Exception:  # most likely the environment's own code, whose author needs the traceback
        traceback.print_exc()
        return 1
    return 0


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _Parser(prog="marl", description="Train agents that negotiate their actions.")
    parser.add_argument("--version", action="version", version=f"marl {marl.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    _add_settings(commands.add_parser("train", help="train on any environment"), {})
    commands.add_parser("envs", help="list the built-in environments")

    def work() -> None:
        given = parser.read(arguments)
        if given.pop("command") == "envs":
            _list_envs()
        else:
            _train(given, {})

    return _exit_status(work)


def run_preset(name: str, about: str | None, preset: Mapping[str, Any], arguments: Sequence[str] | None) -> int:
    """`marl train`, with other defaults."""
    parser = _Parser(prog=f"python -m marl.experiments.{name}", description=about)
    _add_settings(parser, preset)
    return _exit_status(lambda: _train(parser.read(arguments), preset, name))
