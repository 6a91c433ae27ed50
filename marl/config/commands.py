"""The options of the commands other than `marl train`."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from marl.config.layers import read_values
from marl.config.options import (
    CODE,
    ENV,
    NONE,
    OPPONENTS,
    SWITCH,
    SWITCH_OR_NONE,
    TABLE,
    TEXT,
    count,
    one_of,
    option,
    several,
)
from marl.config.settings import RUN_FIELDS, Code
from marl.errors import UsageError

TALK_SETTINGS = ("rounds", "topology", "drop_rate", "range", "bits", "channel_noise", "delay", "talk_cost")


def _as_trained(name: str, help: str) -> Any:
    kind = RUN_FIELDS[name].metadata["kind"]
    return option(None, kind if kind.expects.startswith("none") else NONE | kind, f"{help}; none is as trained")


def _how_to_play() -> Any:
    return option(None, SWITCH_OR_NONE, "play a policy's best guess, not its samples; none is as its run was scored")


# fmt: off


@dataclass(frozen=True)
class LoadOptions:
    """Loading"""

    checkpoint: str | None = option(None, NONE | TEXT,
        "best, latest, first, or a name in checkpoints/; none is the best, or the latest where several teams learn")
    encoder: Code | None = option(None, NONE | CODE, "the run's own encoder, if it had one")
    protocol: Code | None = option(None, NONE | CODE, "the run's own protocol, if it had one")
    proposer: Code | None = option(None, NONE | CODE, "the run's own proposer, if it had one")
    reviser: Code | None = option(None, NONE | CODE, "the run's own reviser, if it had one")
    mechanism: Code | None = option(None, NONE | CODE, "the run's own mechanism, if it had one")
    rounds: int | None = _as_trained("rounds", "rounds of revision")
    topology: Code | Mapping[str, list[str]] | None = _as_trained("topology", "who hears whom")
    drop_rate: float | None = _as_trained("drop_rate", "chance that an offer is lost")
    range: float | None = _as_trained("range", "how far an offer carries")
    bits: int | None = _as_trained("bits", "for each value of an offer, where 32 sends it exactly")
    channel_noise: float | None = _as_trained("channel_noise", "deviation of the noise on each value heard")
    delay: int | None = _as_trained("delay", "decisions that an offer takes to arrive")
    talk_cost: float | None = _as_trained("talk_cost", "0 makes agents send always, whatever they have learned")

    @property
    def own_modules(self) -> dict[str, Code]:
        return self._given("encoder", "protocol", "proposer", "reviser", "mechanism")

    @property
    def changes(self) -> dict[str, Any]:
        return self._given(*TALK_SETTINGS)

    def _given(self, *names: str) -> dict[str, Any]:
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}


@dataclass(frozen=True)
class ExportOptions(LoadOptions):
    """Exporting"""

    agent: str | None = option(None, NONE | TEXT, "only this agent; in a .onnx file, what it hears is an input")
    deterministic: bool | None = _how_to_play()


@dataclass(frozen=True)
class PlayOptions(LoadOptions):
    env: tuple[Code, ...] = option((), several(ENV), "where to play, if not where the run was scored; repeatable")
    env_kwargs: tuple[Mapping[str, Any], ...] = option(({},), several(TABLE),
        "keyword arguments as JSON, over the run's own")
    seed: int = option(0, count(0), "chooses the episodes")
    deterministic: bool | None = _how_to_play()
    opponent: Mapping[str, Code | list[Code]] = option({}, OPPONENTS,
        "TEAM=WHO: random, a run folder or file.py:name plays that team; repeat it for a pool")


@dataclass(frozen=True)
class TournamentOptions:
    """Playing"""

    env: Code | None = option(None, NONE | ENV, "where to play, if not where the first run was scored")
    env_kwargs: Mapping[str, Any] = option({}, TABLE, "keyword arguments as JSON, over the run's own")
    episodes: int | None = option(None, NONE | count(2), "of each pairing; none is 50, or 500 of a built-in game")
    seed: int = option(0, count(0), "chooses the episodes")
    deterministic: bool | None = _how_to_play()
    out: str | None = option(None, NONE | TEXT, "the picture; none is tournament.png, in the run if there is only one")


@dataclass(frozen=True)
class AnalyseOptions(PlayOptions):
    """Analysing"""

    episodes: int | None = option(None, NONE | count(2), "for each condition; none is 20, or 500 of a built-in game")


@dataclass(frozen=True)
class ExploitOptions(PlayOptions):
    """Exploiting"""

    side: tuple[str, ...] = option((), several(TEXT), "only this team or, in a run of one team, this agent; repeatable")
    steps: int | None = option(None, NONE | count(1), "of each best response; none is about a seventh of the run's")
    episodes: int | None = option(None, NONE | count(2), "that measure a gain; none is up to 10,000, and fewer if long")


@dataclass(frozen=True)
class EvalOptions(PlayOptions):
    """Evaluating"""

    episodes: int | None = option(None, NONE | count(1), "in each environment; none is 100, or 500 of a built-in game")


@dataclass(frozen=True)
class WatchOptions(PlayOptions):
    """Recording"""

    episodes: int = option(1, count(1), "in each environment")
    out: str | None = option(None, NONE | TEXT, "the folder for the recordings; none is watch/ in the run")
    format: str = option("gif", one_of("gif", "mp4"), "gif or mp4")
    gif_strip: bool = option(True, SWITCH, "draw the negotiation under each frame")


@dataclass(frozen=True)
class ReplayOptions:
    """Replaying"""

    out: str | None = option(None, NONE | TEXT, "a .gif or an .mp4 file; none is watch/episode_N.gif in the run")
    gif_strip: bool = option(True, SWITCH, "draw the negotiation under each frame")
    env: tuple[Code, ...] = option((), several(ENV), "where the run's environment is now, if it has moved")
    env_kwargs: Mapping[str, Any] = option({}, TABLE, "any of its arguments that config.toml could not hold")


@dataclass(frozen=True)
class BrowseOptions:
    """Serving"""

    port: int = option(0, count(0, 65_535), "on 127.0.0.1; 0 takes one that is free")
    open: bool = option(True, SWITCH, "open the page in a browser, if this is a terminal on a desktop")


MOST_RUNS = 10_000

# fmt: off


@dataclass(frozen=True)
class SweepOptions:
    """The sweep"""

    grid: tuple[str, ...] = option((), several(TEXT),
        "NAME=A,B,C or NAME=[JSON list]: values of a setting; repeat it, and every combination runs")
    seeds: int | None = option(None, NONE | count(1, MOST_RUNS), "runs of each combination, from --seed up; none is 5")
    search: tuple[str, ...] = option((), several(TEXT),
        "NAME=LOW..HIGH, NAME=LOW..HIGH:log or NAME=A,B,C: what Optuna may try; repeatable")
    trials: int | None = option(None, NONE | count(1, MOST_RUNS), "runs in a search; none is 20")
    jobs: int | None = option(None, NONE | count(1), "runs side by side; none is as many as the cores hold")


# fmt: on


@dataclass(frozen=True)
class Span:
    low: float
    high: float
    log: bool


def read_axes(texts: Iterable[str], flag: str, fields: Mapping[str, Any]) -> dict[str, list[Any] | Span]:
    """By setting. Only a search may have spans."""
    axes: dict[str, list[Any] | Span] = {}
    for text in texts:
        name, _, values = (part.strip() for part in text.partition("="))
        name = name.removeprefix("--").replace("-", "_")
        if not values:
            raise UsageError(f"{flag} takes a setting and its values, such as rounds=0,1,2, not {text!r}.")
        if name in ("seed", "out", "cluster") or name in axes:
            hint = " Use --seeds." * (name == "seed")
            raise UsageError(f"{flag} cannot vary {name}{' twice' * (name in axes)}.{hint}")
        low, dots, high = values.partition("..")
        if dots and _is_number(low):
            if flag != "--search":
                raise UsageError(f"{flag} {text}: list the values, or use --search for a range.")
            axes[name] = _span(name, low, high, text, fields)
        else:
            axes[name] = _choices(name, values, text, fields)
    return axes


def _span(name: str, low: str, high: str, text: str, fields: Mapping[str, Any]) -> Span:
    ends = [read_values({name: end}, fields, " in --search")[name] for end in (low, high.removesuffix(":log"))]
    span = Span(ends[0], ends[1], high.endswith(":log"))
    if not all(isinstance(end, int | float) for end in ends) or span.low >= span.high or (span.log and span.low <= 0):
        raise UsageError(f"--search {text} needs a lower number and then a higher one, both above 0 for :log.")
    return span


def _choices(name: str, values: str, text: str, fields: Mapping[str, Any]) -> list[Any]:
    try:
        words = json.loads(values) if values.startswith("[") else [word.strip() for word in values.split(",")]
    except ValueError as error:
        raise UsageError(f"{text} is not a JSON list: {error}.") from None
    switches = {"true": True, "false": False}
    words = [switches.get(word.lower(), word) if isinstance(word, str) else word for word in words]
    choices = [read_values({name: word}, fields, f" in {text}")[name] for word in words]
    if len(choices) > MOST_RUNS:
        raise UsageError(f"{name} is given {len(choices):,} values, and the limit is {MOST_RUNS:,} runs.")
    if not choices or any(choice in choices[:index] for index, choice in enumerate(choices)):
        raise UsageError(f"{text} must list at least one value, and each only once.")
    return choices


def _is_number(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True
