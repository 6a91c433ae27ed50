"""Settles the defaults that depend on the environment, or on the run that this one starts from."""

import dataclasses
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

from marl.algorithms import PPO
from marl.config.layers import flag, spelled
from marl.config.settings import Config
from marl.envs.observations import PictureMisfit
from marl.envs.spec import EnvSpec
from marl.errors import UsageError, say
from marl.policy.groups import SWARM, teams_of
from marl.rollout.pool import count_copies
from marl.runs.actors import load_start
from marl.runs.opponents import Opponent
from marl.training.configuring import FIELDS, MIXING, SPARSE, algorithm_of, config_of
from marl.training.environments import common_spec, pays_often
from marl.training.habits import with_habits
from marl.training.stakes import require_a_moving_mean, rival_teams

# Where pictures or a swarm make steps large, these defaults are lowered to hold so many bytes.
ROOM = {"replay_size": 2**30, "rollout_steps": 2**28, "batch_size": 2**26}
LONGEST_FRAGMENT = 256  # steps between updates, in place of whole episodes
TRIAL_STEPS, TRIAL_REWARDS = 2000, 10  # of random play. Fewer rewards than that are sparse


def settled(config: Config, opponents: Sequence[Opponent]) -> tuple[Config, EnvSpec]:
    """For a new run. Nothing here depends on the machine, so a seed still gives one result."""
    config, spec = with_habits(*fitted(config, opponents))
    config = _for_rivals(spec, _with_teams(spec, config))
    for name in ("stop_at_score", "curriculum"):
        if getattr(config, name) is not None:
            require_a_moving_mean(spec, config, flag(name))
    return config, spec


def fitted(config: Config, opponents: Sequence[Opponent]) -> tuple[Config, EnvSpec]:
    """To the environment's spaces, to how often it pays, and to the teams that were named."""
    start = None if config.init_from is None else load_start(config.init_from)
    config = _like_its_start(config, start)
    try:
        spec = common_spec(config, opponents)
    except UsageError as error:
        if config.encoder != "auto" or not isinstance(error.__cause__, PictureMisfit):
            raise
        return _flattened(config, opponents, str(error))
    if spec.convolved and config.history and not (kind := algorithm_of(config)).recurrent:
        reason = f"A history of pictures needs sequences unrolled, which {kind.__name__} does not do. See --history 0."
        if config.encoder != "auto":
            raise UsageError(reason)
        return _flattened(config, opponents, reason)
    if start is not None:
        spec = spec.read_like(EnvSpec(**start["env"]))
    return with_room(spec, _for_rivals(spec, _for_sparse_rewards(spec, config))), spec


def _with_teams(spec: EnvSpec, config: Config) -> Config:
    if "teams" not in config.adjustable or len(spec.agents) == 1 or (teams := rival_teams(spec, config)) is None:
        return config
    reason = "In random play, whatever one agent gains the others lose"
    if config.backend == "machin":
        raise UsageError(f"{reason}, and --backend machin trains only one team. To do that anyway, add --teams one.")
    typed = teams if isinstance(teams, str) else f"'{json.dumps(teams)}'"
    say(f"{reason}. So they are rivals, and this run uses --teams {typed}.")
    return dataclasses.replace(config, teams=teams)


def _for_rivals(spec: EnvSpec, config: Config) -> Config:
    learners = set(teams_of(spec.agents, config.teams)).difference(config.opponent)
    if len(learners) < 2 or spec.layout.continuous or config.algo not in ("ppo", "mappo"):
        return config
    changes = {
        name: value
        for name, value in MIXING.items()
        if name in config.adjustable and config.algo_flags[name] == FIELDS[name].default
    }
    if changes:
        used = ", ".join(spelled(*pair) for pair in changes.items())
        say(f"Rivals that choose may need to mix their choices, so this run's defaults become {used}.")
    return dataclasses.replace(config, algo_flags={**config.algo_flags, **changes})


def _for_sparse_rewards(spec: EnvSpec, config: Config) -> Config:
    free, flags = config.adjustable, config.values
    is_ours = ("algo" in free or config.algo in ("ppo", "mappo")) and config.backend == "marl"
    is_plain = config.init_from is None and config.observation_bonus is None and not spec.layout.continuous
    changes = {name: value for name, value in SPARSE.items() if name in free and value != flags[name]}
    if not (changes and is_ours and is_plain) or (config.steps or math.inf) < 25 * TRIAL_STEPS:
        return config
    if pays_often(spec, config, TRIAL_REWARDS, TRIAL_STEPS):
        return config
    used = ", ".join(spelled(*pair) for pair in changes.items())
    say(f"Random play is paid on under {TRIAL_REWARDS} of {TRIAL_STEPS:,} steps, so this run's defaults become {used}.")
    usual = {name: value for name, value in PPO.defaults.items() if name in free}
    return dataclasses.replace(config_of(flags | usual | changes), adjustable=free)


def _flattened(config: Config, opponents: Sequence[Opponent], reason: str) -> tuple[Config, EnvSpec]:
    say(f"{reason.rstrip('.')}. So this run flattens its pictures, as --encoder mlp does.")
    return fitted(dataclasses.replace(config, encoder="mlp"), opponents)


def _like_its_start(config: Config, saved: Mapping[str, Any] | None) -> Config:
    """So that the weights of --init-from have a place."""
    if saved is None:
        return config
    if config.encoder == "auto" and saved["policy"]["encoder"] in ("mlp", "cnn"):
        config = dataclasses.replace(config, encoder=saved["policy"]["encoder"])
    if config.swarm_critic is None and saved["format_version"] == 1 and len(saved["env"]["agents"]) > SWARM:
        config = dataclasses.replace(config, swarm_critic=False)
    return config


def with_room(spec: EnvSpec, config: Config) -> Config:
    if not (spec.convolved or (len(spec.agents) > SWARM and config.swarm_critic is not False)):
        return config
    step = len(spec.agents) * (spec.observation_layout.nbytes + 4 * (spec.layout.width + 4))
    flags, free = config.algo_flags, config.adjustable & algorithm_of(config).flags()
    most = {name: max(room // step, 1) for name, room in ROOM.items()}
    most["replay_size"] = max(most["replay_size"], count_copies(config) * (config.history + flags["n_step"] + 3))
    changes: dict[str, Any] = {name: most[name] for name in most if name in free and most[name] < flags[name]}
    # Whole episodes of every copy would outgrow that room.
    if "rollout_steps" in changes and "fragments" in free:
        changes["fragments"] = True
    if "replay_size" in changes and "update_every" in free:
        changes["update_every"] = min(most["batch_size"], LONGEST_FRAGMENT)
    if changes:
        used = ", ".join(spelled(*pair) for pair in changes.items())
        say(f"A step takes {step / 2**10:,.0f} KiB, so in place of the defaults this run uses {used}.")
    return dataclasses.replace(config, algo_flags={**flags, **changes})
