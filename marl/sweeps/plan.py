"""What a sweep is to run, as given on the command line and as kept in sweep.toml."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from marl.config.commands import MOST_RUNS, Span, SweepOptions, read_axes
from marl.config.files import FORMAT_VERSION, read_toml, toml_of, version_of, with_exact_arguments
from marl.config.layers import build_options, read_values
from marl.config.settings import Config
from marl.errors import UsageError
from marl.runs.job import HOW_TO_RUN
from marl.runs.migrations import defaults_of, read_migrated
from marl.training.configuring import FIELDS, build_config, users_settings

FILE = "sweep.toml"
SEEDS = 5
TRIALS = 20
BUDGET = ("steps", "minutes")
MAY_CHANGE = (*HOW_TO_RUN, "cluster", "quiet")  # when a sweep resumes


@dataclass(frozen=True)
class Plan:
    options: SweepOptions
    settings: dict[str, Any]  # only those that the user chose, since defaults follow the algorithm
    version: int = FORMAT_VERSION  # of the format that it began in
    begun: Sequence[Mapping[str, Any]] = ()  # the settings of the runs that it has started

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "Plan":
        own = {field.name for field in dataclasses.fields(SweepOptions)}
        options = build_options(SweepOptions, {name: value for name, value in given.items() if name in own})
        if options.search and (options.grid or options.seeds):
            raise UsageError("--search runs each trial once. Then give its best settings to --grid and --seeds.")
        if options.trials and not options.search:
            raise UsageError("--trials needs --search.")
        plan = cls(options, users_settings({name: value for name, value in given.items() if name not in own}))
        if plan.axes.keys() & BUDGET and not given.keys() & BUDGET:  # like a flag, an axis replaces a file's budget
            plan.settings.update(dict.fromkeys(BUDGET))
        if plan.size > MOST_RUNS:
            raise UsageError(f"That grid and its seeds make {plan.size:,} runs, and the limit is {MOST_RUNS:,}.")
        return plan

    @classmethod
    def read(cls, folder: Path, changes: Mapping[str, Any]) -> "Plan":
        saved = read_migrated(folder / FILE)
        settings = read_values(saved.pop("settings", {}), FIELDS, f" in {folder / FILE}")
        settings |= read_values(changes, FIELDS)
        begun = tuple(map(read_toml, sorted(folder.glob("*/config.toml"))))
        return cls(build_options(SweepOptions, saved), settings, version_of(folder / FILE), begun)

    def to_toml(self) -> str:
        return toml_of(vars(self.options) | {"settings": with_exact_arguments(self.settings)})

    def essence(self) -> tuple:
        """Return the parts of the plan that decide its results, without those that only say where and how it runs."""
        settings = {name: value for name, value in self.settings.items() if name not in MAY_CHANGE}
        return self.axes, self.options.seeds or SEEDS, self.size, settings

    @property
    def axes(self) -> dict[str, Any]:
        search = self.options.search
        grid = self.options.grid
        return read_axes(search or grid, "--search" if search else "--grid", FIELDS)

    @property
    def size(self) -> int:
        if self.options.search:
            return self.options.trials or TRIALS
        return self._grid_size

    @property
    def _grid_size(self) -> int:
        return math.prod(map(len, self.axes.values())) * (self.options.seeds or SEEDS)

    def config(self, point: Mapping[str, Any], **how: Any) -> Config:
        """Build the config of the run at `point`. A cluster is for the sweep, not for each run's workers."""
        given = self.settings | {**point, "cluster": None}
        defaults = {"workers": 0} | defaults_of(self.version, given.get("algo"), self.begun)  # its runs share the cores
        return build_config(given, defaults, **how)

    def grid(self) -> Iterator[dict[str, Any]]:
        """Yield each run's settings seed by seed, so that a sweep that is cut short is still balanced."""
        first = self.settings.get("seed", 0)
        axes = self.axes
        for seed, *values in itertools.product(range(first, first + (self.options.seeds or SEEDS)), *axes.values()):
            yield {**dict(zip(axes, values, strict=True)), "seed": seed}

    def samples(self) -> Iterator[dict[str, Any]]:
        """Points to check before anything runs: a grid's combinations, or a search's ends and choices."""
        axes = self.axes
        if self.options.search:
            first = {name: axis.low if isinstance(axis, Span) else axis[0] for name, axis in axes.items()}
            yield first
            yield first | {name: axis.high for name, axis in axes.items() if isinstance(axis, Span)}
            choices = {name: axis for name, axis in axes.items() if not isinstance(axis, Span)}
            yield from (first | {name: value} for name, values in choices.items() for value in values[1:])
        else:
            yield from (dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values()))
