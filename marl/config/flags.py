"""Command-line flags and their help, made from the settings' declarations."""

import argparse
import dataclasses
import re
import textwrap
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NoReturn

from marl.config.layers import flag, spelled
from marl.config.options import LIMITS, OPPONENTS, SWITCH, SWITCH_OR_NONE
from marl.config.settings import RUN_FIELDS, SECTIONS
from marl.errors import UsageError, did_you_mean

# What --help shows of a run's settings.
FIRST_FLAGS = (
    *("env", "env_kwargs", "algo", "steps", "minutes", "seed", "out", "copies", "workers", "device"),
    *("rounds", "topology", "message_size", "drop_rate", "history", "memory", "teams"),
    *("discount", "policy_lr", "eval_episodes", "gif_every"),
)

# Returns the built-in algorithms by name. That imports torch, so it is called only when their flags are needed.
FindAlgorithms = Callable[[], Mapping[str, Any]]


class Parser(argparse.ArgumentParser):
    """It raises UsageError for a mistake, and leaves out of its result the flags that were not given."""

    preset: Mapping[str, Any] | None = None  # set by `take_settings`
    _has_algorithms = False

    def __init__(self, **options: Any) -> None:
        # A flag that was not given must stay out of the result, so that a file or a preset can set it.
        super().__init__(**options, allow_abbrev=False, argument_default=argparse.SUPPRESS)
        self._negative_number_matcher = re.compile(r"-\.?\d")  # argparse would take -1e2 for a flag

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See {self.prog} --help.")

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        known, unknown = super().parse_known_args(args, namespace)
        if unknown and self.preset is not None and not self._has_algorithms:
            self._has_algorithms = True
            kinds = self.find_algorithms().values()
            fields = {field.name: field for kind in kinds for field in dataclasses.fields(kind.Settings)}
            _add_flags(self, fields.values())
            return self.parse_known_args(args, namespace)
        if unknown:
            word = unknown[0].partition("=")[0]
            hint = did_you_mean(word, self._option_string_actions) if word.startswith("-") else ""
            raise UsageError(f"Unknown argument {word}.{hint}")
        return known, unknown

    def take_settings(
        self, preset: Mapping[str, Any], example: str, find_algorithms: FindAlgorithms, own: Iterable[Any] = ()
    ) -> None:
        """Add a flag for every setting of a run, after those of the sections that are the command's `own`."""
        self.find_algorithms = find_algorithms
        self.preset = preset
        self.example = example
        self.own = list(own)
        self.add_argument("-h", "--help", nargs="?", const="", action=_Help)
        self.add_argument("--config")
        for fields in (*map(dataclasses.fields, self.own), RUN_FIELDS.values()):
            _add_flags(self, fields)


class _Help(argparse.Action):
    """Prints the flags to start with or, after `--help TOPIC`, the flags of that topic."""

    def __call__(self, parser: Any, namespace: Any, topic: Any, option_string: Any = None) -> None:
        topics = f"{', '.join(SECTIONS)}, an algorithm such as ddpg or ppo, or all"
        more = textwrap.fill(f"The other flags are under --help TOPIC, where TOPIC is {topics}.")
        page = argparse.ArgumentParser(parser.prog, "%(prog)s [FLAGS]", parser.description, add_help=False)
        page.formatter_class = argparse.RawDescriptionHelpFormatter
        page.epilog = None if topic else f"For example:\n  {parser.prog} {parser.example}\n\n{more}"
        page.add_argument("--config", metavar="FILE.toml", help="read settings from a file; flags win over it")
        sections = _titled(parser.own) if topic in ("", "all") else {}
        if topic:
            sections |= _topic(topic, topics, parser.find_algorithms)
        else:
            sections["The flags to start with"] = [RUN_FIELDS[name] for name in FIRST_FLAGS]
        for title, fields in sections.items():
            _add_flags(page.add_argument_group(title), fields, parser.preset)
        page.print_help()
        parser.exit()


def _titled(sections: Iterable[Any]) -> dict[Any, Any]:
    return {section.__doc__: dataclasses.fields(section) for section in sections}


def _topic(topic: str, topics: str, find_algorithms: FindAlgorithms) -> dict[Any, Any]:
    """Return the fields of a help topic, by the title of their section."""
    if topic in SECTIONS:
        return _titled([SECTIONS[topic]])
    algorithms = find_algorithms()
    sections = _titled(SECTIONS.values() if topic == "all" else [])
    if topic not in (*algorithms, "all"):
        raise UsageError(f"--help takes {topics}, not {topic}.")
    for settings in dict.fromkeys(kind.Settings for name, kind in algorithms.items() if topic in (name, "all")):
        names = [name for name, kind in algorithms.items() if kind.Settings is settings]
        defaults = ", ".join(spelled(*pair) for pair in algorithms[names[0]].defaults.items())
        shown = {field.name for fields in sections.values() for field in fields}
        title = f"--algo {' and '.join(names)}"
        if defaults:
            title += f", whose defaults include {defaults}"
        sections[title] = [field for field in dataclasses.fields(settings) if field.name not in shown]
    return sections


def add_flag(parser: Any, field: dataclasses.Field, help: str) -> None:
    repeats = isinstance(field.default, tuple) or field.metadata["kind"] in (OPPONENTS, LIMITS)
    style: dict[str, Any] = {"metavar": "X", "action": "append" if repeats else "store"}
    if field.metadata["kind"] in (SWITCH, SWITCH_OR_NONE):
        style = {"action": argparse.BooleanOptionalAction}
    parser.add_argument(flag(field.name), help=help, **style)


def _add_flags(parser: Any, fields: Iterable[dataclasses.Field], preset: Mapping[str, Any] | None = None) -> None:
    for field in fields:
        value = (preset or {}).get(field.name, field.default)
        hidden = isinstance(value, tuple) or value is dataclasses.MISSING
        default = "" if hidden else f" ({value if isinstance(value, str) else str(value).lower()})"
        add_flag(parser, field, field.metadata["help"] + default)


def add_section(parser: argparse.ArgumentParser, section: Any) -> None:
    _add_flags(parser.add_argument_group(section.__doc__), dataclasses.fields(section))
