"""Looks at a run's environments before any work is done."""

import dataclasses

from marl import references
from marl.config.settings import Config
from marl.envs.batched import BatchOptions
from marl.envs.registry import build
from marl.envs.spec import EnvSpec
from marl.errors import UsageError
from marl.negotiation.topology import needs_positions


def labels(config: Config) -> list[str]:
    """A distinct name for each training environment."""
    names = [references.describe(source) for source in config.env]
    return [name if names.count(name) == 1 else f"{name}#{index}" for index, name in enumerate(names)]


def common_spec(config: Config) -> EnvSpec:
    """The spec that all the environments share."""
    specs = _specs(config, needs_positions(config.topology))
    if config.topology is None and needs_positions(specs[0].topology):
        specs = _specs(config, positions=True)
    for label, spec in zip(labels(config), specs, strict=True):
        for field in dataclasses.fields(EnvSpec):
            if field.compare and getattr(spec, field.name) != getattr(specs[0], field.name):
                raise UsageError(
                    f"{label} and {labels(config)[0]} differ in their {field.name}. "
                    "Environments trained on in turn need the same agents and spaces."
                )
    return specs[0]


def _specs(config: Config, positions: bool) -> list[EnvSpec]:
    specs = []
    for source, kwargs in config.environments:
        with build(source, kwargs, BatchOptions(positions=positions, state=config.use_state)) as env:
            env.begin(env.everyone)  # a first observation that does not fit its space is refused here
            specs.append(env.spec)
    return specs
