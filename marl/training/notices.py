"""Settings that are valid, but unlikely to do what was meant."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

import torch

from marl.config.automatic import in_words
from marl.config.files import inexact_arguments
from marl.config.layers import flag
from marl.config.settings import Config
from marl.envs.builtins import STOCK
from marl.envs.joint import COULD_BE_SEVERAL
from marl.envs.registry import is_batched, stock_is_missing
from marl.envs.spec import EnvSpec
from marl.policy.groups import SWARM, teams_of
from marl.policy.negotiation.topology import settle
from marl.rollout.pool import count_copies
from marl.training.configuring import FIELDS, find_algorithm
from marl.training.hardware import MANY_COPIES

ON_THE_SIMULATOR = "Box2D is not installed, so scores and GIFs are the simulator's, not the stock environment's."
UNUSED_GPU = "This machine has a GPU, which this run does not use. To use it, add --device cuda."
PRESETS = "For settings that learn it in minutes, run python -m marl.experiments.walker_ddpg, or walker_ppo."


def notices(config: Config, spec: EnvSpec) -> Iterator[str]:
    yield from (in_words(choice) for choice in config.choices if choice.changed and choice.is_surprising)
    if spec.could_be_several and config.env_agents == "auto":
        yield COULD_BE_SEVERAL
    if not config.eval_env and any(map(stock_is_missing, config.env)):
        yield ON_THE_SIMULATOR
    yield from _idle_gpu(config)
    yield from _faster_twins(config)
    yield from _idle(config, spec)
    if (
        config.topology == "full"
        and not spec.has_claims
        and config.rounds
        and (largest := max(Counter(teams_of(spec.agents, config.teams)).values())) > SWARM
    ):
        yield (
            f"Under --topology full, each of {largest} agents hears all the others, which is slow. "
            "With nearest:4, ring or line, the cost is linear in the agents."
        )
    if config.hears_rivals and len(spec.agents) > SWARM:
        yield "With --talk-across-teams, a critic reads every agent side by side, which is slow for so many."
    if config.hears_rivals and config.share_observations:
        yield "With --share-observations, rivals see all that a speaker sees, whatever it chooses to say."
    if config.steps and count_copies(config) > config.steps:
        yield f"One step of all {count_copies(config):,} copies takes more than the budget. Lower --copies."
    if inexact := ", ".join(inexact_arguments(config)):
        yield f"config.toml cannot hold {inexact}. So marl.resume and marl.evaluate will need env_kwargs again."
    weights = config.observation_bonus if isinstance(config.observation_bonus, Mapping) else {}
    if lacking := [entry for entry in weights if int(entry) >= spec.observation_size]:
        yield f"--observation-bonus gets nothing from entry {', '.join(lacking)}: an observation is shorter than that."


def _idle_gpu(config: Config) -> Iterator[str]:
    if not torch.cuda.is_available():
        return
    if config.device == "cpu":
        yield UNUSED_GPU
    elif any(map(is_batched, config.env)) and (config.workers or config.copies < MANY_COPIES):
        yield f"The GPU only learns. With --workers 0 and --copies {MANY_COPIES} or more, it steps the environment too."


def _faster_twins(config: Config) -> Iterator[str]:
    for twin, stock in STOCK.items():
        if stock in config.env:
            presets = f" {PRESETS}" * (twin == "marl/multiwalker-v0")
            yield f"--env {twin} is the same task on a far faster simulator, and is scored on {stock}.{presets}"


def _idle(config: Config, spec: EnvSpec) -> Iterator[str]:
    """Each setting that was changed and can have no effect is named once, with the first reason for that."""
    defaults = {name: field.default for name, field in FIELDS.items()} | {
        "topology": settle(spec.topology, spec.agents),
        **find_algorithm(config.algo).defaults,
    }
    given = {name: value for name, value in config.values.items() if name not in config.adjustable}
    changed = [name for name, value in given.items() if value != defaults[name] and value is not None]
    used = find_algorithm(config.algo).flags()
    by_reason = defaultdict(list)
    if unused := [flag(name) for name in changed if name in config.algo_flags and name not in used]:
        hint = " To learn from replay, add --algo maddpg." * ("algo" in config.adjustable)
        yield f"{config.algo_name} does not use {', '.join(unused)}.{hint}"
    for name in changed:
        reasons = [reason for holds, reason, names in _reasons(config, spec) if holds and name in names.split()]
        if reasons and flag(name) not in unused:
            by_reason[reasons[0]].append(flag(f"no_{name}" if config.values[name] is False else name))
    for reason, flags in by_reason.items():
        yield f"{', '.join(flags)} {'has' if len(flags) == 1 else 'have'} no effect {reason}."


def _reasons(config: Config, spec: EnvSpec) -> list[tuple[bool, str, str]]:
    """Whether each holds, its words, and the settings that it leaves idle."""
    kind = find_algorithm(config.algo)
    layout = spec.layout
    alone = len(spec.agents) == 1
    talk = "bits channel_noise delay talk_cost share_observations"
    spread = "distribution initial_std"
    unshaped = config.reward_floor is None and config.observation_bonus is None
    return [
        (
            not kind.stochastic and config.eval_deterministic is not False,
            f"under {config.algo_name}, which never samples",
            spread,
        ),
        (not kind.centralised, f"under {config.algo_name}, whose critics are local", "pooled_critic"),
        (
            config.algo == "qmix",
            "under qmix, which has a mixer for a critic",
            "pooled_critic swarm_critic critic action_penalty",
        ),
        (spec.has_claims, "with claims, which have a critic of their own", "pooled_critic swarm_critic"),
        (config.critic is not None, "with your own --critic", "pooled_critic swarm_critic critic_hidden"),
        (alone, "with one agent", f"topology drop_rate range {talk} teams reward_split share_parameters agent_ids"),
        (len(set(teams_of(spec.agents, config.teams))) == 1, "with one team", "talk_across_teams rival_noise"),
        (not config.hears_rivals, "unless offers reach rivals", "rival_noise"),
        (not alone and config.env_agents == "one", "on an environment that lists its own agents", "env_agents"),
        (not (config.rounds or spec.has_claims or config.deals), "with --rounds 0", "topology drop_rate range"),
        (
            not (config.rounds or spec.has_claims),
            "with --rounds 0",
            f"{talk} message_size reviser talk_across_teams most_rounds",
        ),
        (config.protocol != "negotiate", "under a protocol that has no proposals to blend", "anneal_mean anneal_std"),
        (max(config.rounds, config.most_rounds or 0) < 2, "with fewer than two --rounds", "anneal_mean anneal_std"),
        (not layout.continuous, "on discrete actions", f"{spread} noise noise_min noise_max target_noise"),
        (not layout.heads, "on continuous actions", "epsilon gumbel_temperature entropy_target"),
        (not config.history, "with --history 0", "history_rewards"),
        (
            not (config.stateful or (spec.convolved and config.history)),
            "without --memory gru or a --delay",
            "sequence_length burn_in",
        ),
        (not spec.convolved, "without pictures to convolve", "random_shift"),
        (config.hears_rivals, "when offers reach rivals", "swarm_critic"),
        (config.has_own_encoder, "with your own --encoder", "normalise_observations"),
        (unshaped, "without a --reward-floor or an --observation-bonus to shape", "shaping_curve"),
        (not config.algo_flags["entropy"], "with --entropy 0", "entropy_schedule"),
        (not config.workers and config.cluster is None, "without --workers", "worker_timeout collect_ahead"),
        (not config.gifs, "with --no-gifs", "gif_every eval_gifs gif_strip"),
    ]
