"""Chooses the defaults that depend on the environment, on its habits in random play, or on the run to start from."""

import dataclasses
import hashlib
import inspect
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from marl.algorithms import PPO, OnPolicy
from marl.batches import PLAIN
from marl.config.layers import flag, spelled
from marl.config.settings import Code, Config
from marl.envs.batched import BatchOptions
from marl.envs.observations import PictureMisfit
from marl.envs.registry import is_batched
from marl.envs.spec import EnvSpec
from marl.envs.survey import (
    DISTURBED,
    FEW_STEPS,
    Habits,
    Moment,
    first_steps,
    needs_float64,
    opened,
    shows_twins,
    survey,
)
from marl.errors import UsageError, say
from marl.policy.groups import SWARM, AgentGroups, teams_of
from marl.rollout.pool import count_copies
from marl.runs.actors import load_start
from marl.runs.opponents import Opponent
from marl.training.configuring import (
    CLAIMS,
    FIELDS,
    FOR_REPLAY,
    MIXING,
    SPARSE,
    algorithm_of,
    config_of,
    find_algorithm,
)
from marl.training.environments import common_spec, pays_often
from marl.training.stakes import require_a_moving_mean, rival_teams

# Where pictures or a swarm make steps large, these defaults are lowered to hold so many bytes.
ROOM = {"replay_size": 2**30, "rollout_steps": 2**28, "batch_size": 2**26}
LONGEST_FRAGMENT = 256  # steps between updates, in place of whole episodes
# Under claims.
DECISIONS_AT_ONCE = 1024
DECISIONS_IN_A_ROLLOUT = 16_384
ROLLOUT_STEPS = (16, 512)  # at least, and at most
TRIAL_STEPS = 2000  # of random play
TRIAL_REWARDS = 10  # fewer than these in that trial are sparse


def settled(config: Config, opponents: Sequence[Opponent]) -> tuple[Config, EnvSpec]:
    """For a new run. Nothing here depends on the machine, so a seed still gives one result."""
    config, spec, moments = _with_habits(*adapted_to_spaces(config, opponents))
    config = _for_rivals(spec, _with_teams(spec, config))
    config = _with_private_input(spec, config, moments, opponents)
    for name in ("stop_at_score", "curriculum"):
        if getattr(config, name) is not None:
            require_a_moving_mean(spec, config, flag(name))
    return config, spec


def adapted_to_spaces(config: Config, opponents: Sequence[Opponent]) -> tuple[Config, EnvSpec]:
    """To the environment's spaces, to how often it pays, and to the teams that were named."""
    start = None if config.init_from is None else load_start(config.init_from)
    config = _like_its_start(config, start)
    try:
        spec = common_spec(config, opponents, reads_claims=start is None or start["env"]["has_claims"])
    except UsageError as error:
        if config.encoder != "auto" or not isinstance(error.__cause__, PictureMisfit):
            raise
        return _flattened(config, opponents, str(error))
    if start is not None:
        spec = spec.read_like(EnvSpec(**start["env"]))
    if spec.has_claims:
        config = _for_claims(spec, config)
        return with_room(spec, config) if spec.convolved else config, spec
    if spec.convolved and config.history and not (kind := algorithm_of(config)).recurrent:
        reason = f"A history of pictures needs sequences unrolled, which {kind.__name__} does not do. See --history 0."
        if config.encoder != "auto":
            raise UsageError(reason)
        return _flattened(config, opponents, reason)
    return with_room(spec, _for_rivals(spec, _for_sparse_rewards(spec, config))), spec


def _for_claims(spec: EnvSpec, config: Config) -> Config:
    """Rollouts and copies are sized by the agents' decisions, since each agent's is a sample."""
    agents = len(spec.agents)
    kind = find_algorithm(CLAIMS["algo"]) if "algo" in config.adjustable else algorithm_of(config)
    if not (issubclass(kind, OnPolicy) and kind.learns_choices) or config.backend != "marl":
        raise UsageError(
            f"This environment has claims, which {config.algo_name} on the backend {config.backend} cannot train: an "
            "agent learns to bid and to yield from its contenders' advantages. Use --algo mappo or ppo."
        )
    if config.critic is not None:
        raise UsageError("This environment has claims, whose critic reads the agents' options. Leave --critic out.")
    wanted = CLAIMS | {"most_rounds": 2 * config.rounds or None}
    wanted["rollout_steps"] = int(np.clip(DECISIONS_IN_A_ROLLOUT // agents, *ROLLOUT_STEPS))
    if all(map(is_batched, config.env)):
        wanted["copies"] = max(1, DECISIONS_AT_ONCE // agents)
    if config.memory == "attention":
        del wanted["history"]
    changes = {name: wanted[name] for name in wanted if name in config.adjustable and name not in kind.defaults}
    if used := [spelled(name, value) for name, value in changes.items() if value != config.values[name]]:
        say(f"This environment has claims, so this run's defaults become {', '.join(used)}.")
    usual = {name: value for name, value in kind.defaults.items() if name in config.adjustable}
    changes |= {"topology": config.topology or "full", "private_input": config.private_input is not False}
    return dataclasses.replace(config_of(config.values | usual | changes), adjustable=config.adjustable - {"teams"})


def _with_private_input(spec: EnvSpec, config: Config, moments: list[Moment], opponents: Sequence[Opponent]) -> Config:
    """Anywhere else it would only be noise. Weights that the run takes over have their own say."""
    if config.private_input is not None:
        return config
    if heard := [opponent.saved for opponent in opponents if opponent.is_heard and opponent.saved]:
        return dataclasses.replace(config, private_input=heard[0]["policy"]["private_input"])
    groups = AgentGroups.of(spec, config)
    could_be_twins = bool(config.rounds) and not config.agent_ids and len(groups) < len(spec.agents)
    if could_be_twins and not moments:
        with opened(config.environments[0], BatchOptions.like(spec, episode_limit=config.episode_limit)) as env:
            moments = first_steps(env, least=FEW_STEPS)
    if not (could_be_twins and shows_twins(moments, groups.group_of)):
        return dataclasses.replace(config, private_input=False)
    # Against its teammates' actions from replay, a twin could never learn to do what they are not about to.
    kind = algorithm_of(config)
    is_free = kind.centralised and "objective" in kind.flags() & config.adjustable
    flags = {**config.algo_flags, **({"objective": "team"} if is_free else {})}
    return dataclasses.replace(config, private_input=True, algo_flags=flags)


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
    # Most games with turns have a best move, which a lasting bonus for entropy would blur. Only there does it fall.
    if not (spec.has_turns and "entropy" in changes):
        changes.pop("entropy_schedule", None)
    if changes:
        used = ", ".join(spelled(*pair) for pair in changes.items())
        say(f"Rivals that choose may need to mix their choices, so this run's defaults become {used}.")
    return dataclasses.replace(config, algo_flags={**config.algo_flags, **changes})


def _for_sparse_rewards(spec: EnvSpec, config: Config) -> Config:
    free = config.adjustable
    if not free >= FOR_REPLAY:  # whoever sets a flag of replay's expects an algorithm that has one
        free -= {"algo"}
    flags = config.values
    can_use_ppo = ("algo" in free or config.algo in ("ppo", "mappo")) and config.backend == "marl"
    is_plain = config.init_from is None and config.observation_bonus is None and not spec.layout.continuous
    changes = {name: value for name, value in SPARSE.items() if name in free and value != flags[name]}
    if not (changes and can_use_ppo and is_plain) or (config.steps or math.inf) < 25 * TRIAL_STEPS:
        return config
    if pays_often(spec, config, TRIAL_REWARDS, TRIAL_STEPS):
        return config
    used = ", ".join(spelled(*pair) for pair in changes.items())
    say(f"Random play is paid on under {TRIAL_REWARDS} of {TRIAL_STEPS:,} steps, so this run's defaults become {used}.")
    usual = {name: value for name, value in PPO.defaults.items() if name in free}
    return dataclasses.replace(config_of(flags | usual | changes), adjustable=free)


def _flattened(config: Config, opponents: Sequence[Opponent], reason: str) -> tuple[Config, EnvSpec]:
    say(f"{reason.rstrip('.')}. So this run flattens its pictures, as --encoder mlp does.")
    return adapted_to_spaces(dataclasses.replace(config, encoder="mlp"), opponents)


def _like_its_start(config: Config, saved: Mapping[str, Any] | None) -> Config:
    """So that the weights of --init-from have a place."""
    if saved is None:
        return config
    if config.private_input is None:
        config = dataclasses.replace(config, private_input=saved["policy"]["private_input"])
    if config.encoder == "auto" and saved["policy"]["encoder"] in ("mlp", "cnn"):
        config = dataclasses.replace(config, encoder=saved["policy"]["encoder"])
    if (
        config.swarm_critic is None
        and not saved.get("may_have_swarm_critic", True)
        and len(saved["env"]["agents"]) > SWARM
    ):
        config = dataclasses.replace(config, swarm_critic=False)
    return config


def with_room(spec: EnvSpec, config: Config) -> Config:
    if not (spec.convolved or (len(spec.agents) > SWARM and config.swarm_critic is not False)):
        return config
    step = len(spec.agents) * (spec.observation_layout.nbytes + 4 * (spec.layout.width + 4))
    flags = config.algo_flags
    free = config.adjustable & algorithm_of(config).flags()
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


def _with_habits(config: Config, spec: EnvSpec) -> tuple[Config, EnvSpec, list[Moment]]:
    """Built-in environments have none to find. Also returns the steps that were played."""
    options = BatchOptions.like(spec, episode_limit=config.episode_limit, float64=True)
    is_alone = config.copies == 1 and bool(config.workers) and len(config.env) == 1
    foreign = [environment for environment in config.environments if not is_batched(environment[0])]
    found = [survey(environment, options, try_two=not is_alone) for environment in foreign]
    if not found:
        return config, spec, []

    has_turns = any(habits.has_turns for habits in found)
    # Weights that it starts from have their own way of reading observations.
    float64 = spec.float64 or (not config.init_from and any(needs_float64(habits.moments) for habits in found))
    marks = [_marks(habits, source) for habits, (source, _) in zip(found, foreign, strict=True)]
    if any(marks):
        config = dataclasses.replace(config, fingerprint=hashlib.sha256(repr(marks).encode()).hexdigest()[:8])
    for habits in found:
        if habits.crowding:
            config = _one_to_a_process(config, habits)
    spec = dataclasses.replace(spec, has_turns=has_turns or spec.has_turns, float64=float64)
    return config, spec, [moment for habits in found for moment in habits.moments]


def _one_to_a_process(config: Config, habits: Habits) -> Config:
    """The workers train, and this process evaluates."""
    problem = f"Two instances of the environment cannot be open in one process: {habits.crowding}."
    if len(config.env) > 1:
        raise UsageError(f"{problem} So a run can train on only one --env.")
    copies = config.copies if habits.is_vectorised else 1
    workers = max(config.workers, 1)
    # Instances that disturb each other may only share dice, so that is no reason to refuse what the user asked for.
    for name, needed in (("copies", copies), ("workers", workers)):
        if getattr(config, name) != needed and name not in config.adjustable and habits.crowding != DISTURBED:
            raise UsageError(f"{problem} To train on it, use --copies {copies} --workers 1, or more workers.")
    if (copies, workers) != (config.copies, config.workers):
        say(f"{problem} So this run uses --copies {copies} --workers {workers}. More workers collect more at once.")
    return dataclasses.replace(config, copies=copies, workers=workers)


def _marks(habits: Habits, factory: Code) -> list[Any]:
    """What tells this environment from another of its name. The seeds of one experiment must have the same."""
    carried = _carried_by(factory)
    marks = [value for name, value in carried if "seed" not in name.lower()]
    if habits.repeats and len(marks) == len(carried):  # roughly enough that another machine's rounding does not show
        seen = sum(np.abs(leaf.astype(float)).sum() for leaf in habits.moments[0].observations)
        paid = sum(np.abs(moment.rewards.astype(float)).sum() for moment in habits.moments)
        marks.append(f"{len(habits.moments)} {seen:.4g} {paid:.4g}")
    return marks


def _carried_by(factory: Code) -> list[tuple[str, Any]]:
    """The settings in a lambda or a nested function, which its name does not show."""
    if not (inspect.isfunction(factory) and "<" in factory.__qualname__):
        return []
    try:
        outer = inspect.getclosurevars(factory)
    except ValueError:  # it names a variable that has no value yet, such as the run that is being made
        return []
    defaults = [(name, each.default) for name, each in inspect.signature(factory).parameters.items()]
    constants = [("", value) for value in factory.__code__.co_consts if value is not None]
    named = [*constants, *defaults, *outer.nonlocals.items(), *outer.globals.items()]
    return [(name, value) for name, value in named if _is_a_setting(value)]


def _is_a_setting(value: Any) -> bool:
    """A list is left out: it is more often a log."""
    if isinstance(value, tuple | Mapping):
        return all(map(_is_a_setting, value.items() if isinstance(value, Mapping) else value))
    return isinstance(value, (*PLAIN, np.number))
