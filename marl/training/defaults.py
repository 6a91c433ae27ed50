"""Finds out what `marl/config/automatic.py` needs to know: from spaces, random play, and the run to start from."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import cloudpickle

from marl.algorithms import DDPG, PPO, OnPolicy
from marl.algorithms.actor_critic import ActorCritic
from marl.config import automatic
from marl.config.automatic import TRIAL_REWARDS, TRIAL_STEPS, Facts, with_choice
from marl.config.files import inexact_arguments
from marl.config.layers import flag
from marl.config.settings import Choice, Config
from marl.envs.batched import BatchOptions
from marl.envs.observations import PictureMisfit
from marl.envs.registry import is_batched
from marl.envs.spec import EnvSpec
from marl.envs.survey import DISTURBED, FEW_STEPS, Habits, first_steps, needs_float64, opened, shows_twins, survey
from marl.errors import UsageError
from marl.policy.groups import SWARM, AgentGroups, teams_of
from marl.processes import usable_cores
from marl.rollout.pool import count_copies
from marl.runs.actors import load_start
from marl.runs.opponents import Opponent
from marl.training.configuring import algorithm_of, can_collect_ahead
from marl.training.environments import common_spec, pays_often
from marl.training.fingerprints import fingerprint_of
from marl.training.imitation.course import is_recorded
from marl.training.limits import require_figures
from marl.training.motion import Motion, motion_of
from marl.training.stakes import require_a_moving_mean, rival_teams

WORTH_A_WORKER = 2e-4  # seconds for a step of an environment that is given as an object


def settled(config: Config, opponents: Sequence[Opponent], surveys: bool = True) -> tuple[Config, EnvSpec]:
    """For a new run. The most particular choices come first. Unless it `surveys`, it leaves out the slowest checks."""
    config, spec = adapted_to_spaces(config, opponents)
    habits: list[Habits] = []
    if surveys:
        config, spec, habits = _with_habits(config, spec)
        config = _with_private_input(spec, _with_teams(spec, config), habits, opponents)
        for name in ("stop_at_score", "curriculum"):
            if getattr(config, name) is not None:
                require_a_moving_mean(spec, config, flag(name))
        require_figures(spec, config)
    if config.cost_limit:
        samples_choices = algorithm_of(config).stochastic and spec.layout.heads > 0
        config = with_choice(config, automatic.for_limits(samples_choices))
        if issubclass(algorithm_of(config), ActorCritic):
            config = with_choice(config, automatic.for_limits_from_replay())
    return _for_learning(spec, config, habits, surveys), spec


def adapted_to_spaces(config: Config, opponents: Sequence[Opponent]) -> tuple[Config, EnvSpec]:
    start = None if config.init_from is None else load_start(config.init_from)
    config = _like_its_start(config, start)
    if config.imitate is not None:
        has_no_memory = config.memory != "attention"
        config = with_choice(config, automatic.for_a_pupil(is_recorded(config.imitate) and has_no_memory))
        if issubclass(algorithm_of(config), DDPG):
            config = with_choice(config, automatic.for_a_pupils_critics())
    try:
        spec = common_spec(config, opponents, reads_claims=start is None or start["env"]["has_claims"])
    except UsageError as error:
        if config.encoder != "auto" or not isinstance(error.__cause__, PictureMisfit):
            raise
        return _flattened(config, opponents, str(error))
    if start is not None:
        spec = spec.read_like(EnvSpec(**start["env"]))
    if spec.has_claims:
        return _for_claims(spec, with_room(spec, config) if spec.convolved else config), spec
    if spec.convolved and config.history and not (kind := algorithm_of(config)).recurrent:
        reason = f"A history of pictures needs sequences unrolled, which {kind.__name__} does not do. See --history 0."
        if config.encoder != "auto":
            raise UsageError(reason)
        return _flattened(config, opponents, reason)
    return with_room(spec, config), spec


def with_room(spec: EnvSpec, config: Config) -> Config:
    if not _has_large_steps(spec, config):
        return config
    step_bytes = len(spec.agents) * (spec.observation_layout.nbytes + 4 * (spec.layout.width + 4))
    return with_choice(
        config, automatic.for_room(config, algorithm_of(config).flags(), step_bytes, count_copies(config))
    )


def _has_large_steps(spec: EnvSpec, config: Config) -> bool:
    return bool(spec.convolved) or (len(spec.agents) > SWARM and config.swarm_critic is not False)


def _for_learning(spec: EnvSpec, config: Config, habits: list[Habits], surveys: bool) -> Config:
    is_ppo = issubclass(algorithm_of(config), PPO)
    learners = set(teams_of(spec.agents, config.teams)).difference(config.opponent)
    is_plain = is_ppo and not (spec.has_claims or config.deals or _has_large_steps(spec, config))
    could_be_sparse = is_ppo and not spec.has_claims and config.init_from is None and config.observation_bonus is None
    # A policy that it starts from, or meets, has its own pace. And a teacher does not fall.
    starts_afresh = config.init_from is None and config.imitate is None and not config.opponent
    could_move = is_plain and len(learners) == 1 and starts_afresh and not spec.has_turns
    motion = motion_of(spec, config) if surveys and could_move else Motion()
    facts = _facts(spec, config, habits, surveys and could_be_sparse, motion)

    choices: list[Choice] = []
    if is_ppo and len(learners) > 1 and not spec.layout.continuous:
        choices.append(automatic.for_mixing(config, spec.has_turns))
    if is_plain and len(learners) == 1:
        choices += automatic.for_one_team(config, facts)
    elif facts.is_sparse:
        choices.append(automatic.for_sparse_rewards(config, is_alone=False))
    for choice in choices:
        config = with_choice(config, choice)

    has_fragments = any("fragments" in choice.settings for choice in choices)
    may_lag = is_ppo and len(learners) == 1 and can_collect_ahead(config)  # rivals would answer an outdated rival
    for choice in automatic.for_speed(config, facts, may_lag, has_fragments):
        config = with_choice(config, choice)
    return config


def _facts(spec: EnvSpec, config: Config, habits: list[Habits], could_be_sparse: bool, motion: Motion) -> Facts:
    stepping: Any = "one by one"
    if all(map(is_batched, config.env)):
        stepping = "built in"
    elif habits and all(each.is_vectorised for each in habits):
        stepping = "vectorised"
    step_seconds = max((each.step_seconds for each in habits if not each.is_vectorised), default=0.0)

    # A caller may be watching an object that it passed, of which a worker would have only a copy.
    is_named = all(isinstance(source, str) for source in config.env)
    can_move = (is_named or step_seconds > WORTH_A_WORKER) and not inexact_arguments(config)
    is_wanted = config.cluster is None and config.steps is None
    stays_on_a_gpu = config.device != "cpu" and stepping != "one by one"
    return Facts(
        are_alike=len(AgentGroups.of(spec, config)) == 1 < len(spec.agents) and algorithm_of(config).centralised,
        is_one_body=motion.is_one_body and len(AgentGroups.of(spec, config)) < len(spec.agents),
        is_continuous=bool(spec.layout.continuous),
        is_sparse=could_be_sparse and not pays_often(spec, config, TRIAL_REWARDS, TRIAL_STEPS),
        is_fine_grained=motion.is_fine_grained,
        softened_fall=motion.softened_fall,
        is_brief_steering=motion.is_brief_steering,
        stepping=stepping,
        step_seconds=step_seconds,
        cores=usable_cores() if config.minutes else 1,
        suits_workers=is_wanted and can_move and not stays_on_a_gpu and _can_be_sent(config),
    )


def _can_be_sent(config: Config) -> bool:
    """A closure or a partial function may hold the list that its environments write to."""
    if any(getattr(source, "__closure__", None) or isinstance(source, functools.partial) for source in config.env):
        return False
    try:
        cloudpickle.dumps(config)
    except Exception:  # each object that cannot be pickled says so in its own way
        return False
    return True


def _for_claims(spec: EnvSpec, config: Config) -> Config:
    kind = algorithm_of(config)
    if not (issubclass(kind, OnPolicy) and kind.learns_choices) or config.backend != "marl":
        raise UsageError(
            f"This environment has claims, which {config.algo_name} on the backend {config.backend} cannot train: an "
            "agent learns to bid and to yield from its contenders' advantages. Use --algo mappo or ppo."
        )
    if config.critic is not None:
        raise UsageError("This environment has claims, whose critic reads the agents' options. Leave --critic out.")
    config = with_choice(config, automatic.for_claims(config, len(spec.agents), all(map(is_batched, config.env))))
    return dataclasses.replace(
        config, topology=config.topology or "full", private_input=config.private_input is not False
    )


def _with_private_input(spec: EnvSpec, config: Config, habits: list[Habits], opponents: Sequence[Opponent]) -> Config:
    """Anywhere else it would only be noise. Weights that the run takes over have their own say."""
    if config.private_input is not None:
        return config
    if heard := [opponent.saved for opponent in opponents if opponent.is_heard and opponent.saved]:
        return dataclasses.replace(config, private_input=heard[0]["policy"]["private_input"])
    groups = AgentGroups.of(spec, config)
    could_be_twins = bool(config.rounds) and not config.agent_ids and len(groups) < len(spec.agents)
    moments = [moment for each in habits for moment in each.moments]
    if could_be_twins and not moments:
        with opened(config.environments[0], BatchOptions.like(spec, episode_limit=config.episode_limit)) as env:
            moments = first_steps(env, least=FEW_STEPS)
    if not (could_be_twins and shows_twins(moments, groups.group_of)):
        return dataclasses.replace(config, private_input=False)
    kind = algorithm_of(config)
    config = dataclasses.replace(config, adjustable=config.adjustable | {"private_input"})  # none asks for this choice
    return with_choice(config, automatic.for_twins(kind.centralised and "objective" in kind.flags()))


def _with_teams(spec: EnvSpec, config: Config) -> Config:
    if not config.is_free("teams") or len(spec.agents) == 1 or (teams := rival_teams(spec, config)) is None:
        return config
    choice = automatic.for_zero_sum(teams)
    if config.backend == "machin":
        raise UsageError(
            f"{choice.reason}, and --backend machin trains only one team. To do that anyway, add --teams one."
        )
    return with_choice(config, choice)


def _flattened(config: Config, opponents: Sequence[Opponent], reason: str) -> tuple[Config, EnvSpec]:
    config = dataclasses.replace(config, adjustable=config.adjustable | {"encoder"})  # auto asks for this choice
    choice = Choice(f"{reason.rstrip('.')}. Its pictures must be flattened", {"encoder": "mlp"}, is_surprising=True)
    return adapted_to_spaces(with_choice(config, choice), opponents)


def _like_its_start(config: Config, saved: Mapping[str, Any] | None) -> Config:
    """So that the weights of --init-from have a place, and mean what they did."""
    if saved is None:
        return config
    policy = saved["policy"]
    if config.private_input is None:
        config = dataclasses.replace(config, private_input=policy["private_input"])
    if config.encoder == "auto" and policy["encoder"] in ("mlp", "cnn"):
        config = dataclasses.replace(config, encoder=policy["encoder"])
    is_a_swarm = len(saved["env"]["agents"]) > SWARM
    if config.swarm_critic is None and is_a_swarm and not saved.get("may_have_swarm_critic", True):
        config = dataclasses.replace(config, swarm_critic=False)
    return with_choice(config, automatic.for_a_start(policy))


def _with_habits(config: Config, spec: EnvSpec) -> tuple[Config, EnvSpec, list[Habits]]:
    """Built-in environments have none to find."""
    options = BatchOptions.like(spec, episode_limit=config.episode_limit, float64=True)
    is_alone = config.copies == 1 and bool(config.workers) and len(config.env) == 1
    foreign = [environment for environment in config.environments if not is_batched(environment[0])]
    found = [survey(environment, options, try_two=not is_alone) for environment in foreign]
    if not found:
        return config, spec, []

    has_turns = any(habits.has_turns for habits in found)
    # Weights that it starts from have their own way of reading observations.
    float64 = spec.float64 or (not config.init_from and any(needs_float64(habits.moments) for habits in found))
    config = dataclasses.replace(config, fingerprint=fingerprint_of(found, [source for source, _ in foreign]))
    for habits in found:
        if habits.crowding:
            config = _one_to_a_process(config, habits)
    return config, dataclasses.replace(spec, has_turns=has_turns or spec.has_turns, float64=float64), found


def _one_to_a_process(config: Config, habits: Habits) -> Config:
    """The workers train, and this process evaluates."""
    problem = f"Two instances of the environment cannot be open in one process: {habits.crowding}"
    if len(config.env) > 1:
        raise UsageError(f"{problem}. So a run can train on only one --env.")
    copies = config.copies if habits.is_vectorised else 1
    workers = max(config.workers, 1)
    # Instances that disturb each other may only share dice, so that is no reason to refuse what the user asked for.
    for name, needed in (("copies", copies), ("workers", workers)):
        if getattr(config, name) != needed and name not in config.adjustable and habits.crowding != DISTURBED:
            raise UsageError(f"{problem}. To train on it, use --copies {copies} --workers 1, or more workers.")
    choice = automatic.for_one_to_a_process(config, problem, copies, usable_cores())
    return with_choice(dataclasses.replace(config, adjustable=config.adjustable | {"copies", "workers"}), choice)
