"""Looks at a run's environments before any work is done."""

import dataclasses

from marl import references
from marl.config.settings import Config
from marl.envs.batched import BatchOptions
from marl.envs.registry import build
from marl.envs.spec import EnvSpec
from marl.envs.streams import Purpose, derive_seed
from marl.errors import UsageError
from marl.experience.behaviours import Greedy
from marl.experience.collector import Collector, Order
from marl.experience.pool import batch_options
from marl.experience.scorekeeper import Scorekeeper
from marl.negotiation.history import View
from marl.negotiation.team import TeamPolicy
from marl.negotiation.topology import needs_positions

GLANCE_COPIES, GLANCE_STEPS = 2, 64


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


def first_impressions(spec: EnvSpec, config: Config) -> View:
    """What a few random steps show, on copies of their own."""
    views, seed = [], derive_seed(config.seed, Purpose.GLANCE)
    order = Order(GLANCE_STEPS, whole_episodes=False, random_steps=GLANCE_STEPS)
    for source, kwargs in config.environments:
        with build(source, kwargs, batch_options(spec, config, GLANCE_COPIES, seed, draw=False)) as env:
            collector = Collector(env, Greedy(TeamPolicy(spec, config), seed), Scorekeeper(env))
            views.append(collector.collect(order).moves.views)
    return View.concatenate(views)


def _specs(config: Config, positions: bool) -> list[EnvSpec]:
    specs = []
    for source, kwargs in config.environments:
        with build(source, kwargs, BatchOptions(positions=positions, state=config.use_state)) as env:
            env.begin(env.everyone)  # a first observation that does not fit its space is refused here
            specs.append(dataclasses.replace(env.spec, masks_in_infos=env.masks_in_infos))
    return specs
