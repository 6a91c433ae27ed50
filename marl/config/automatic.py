"""Every default that a run chooses for itself, with its reason. `marl/training/defaults.py` finds out the facts.

A choice never replaces a setting that was given, or one that an earlier choice made.
"""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from marl.config.layers import spelled
from marl.config.settings import Choice, Config

# Where pictures or a swarm make steps large, these settings are lowered to hold so many bytes.
ROOM = {"replay_size": 2**30, "rollout_steps": 2**28, "batch_size": 2**26}
LONGEST_FRAGMENT = 256  # steps between updates, in place of whole episodes
# Under claims.
DECISIONS_AT_ONCE = 1024
DECISIONS_IN_A_ROLLOUT = 16_384
ROLLOUT_STEPS_WITH_CLAIMS = (16, 512)  # at least, and at most
# Rewards are sparse if random play is paid fewer times than this, in so many steps.
TRIAL_REWARDS = 10
TRIAL_STEPS = 2000
# The copies of all the workers together, by how they step.
COPIES = {"built in": 256, "vectorised": 256, "one by one": 32}
STEPS_FOR_A_COPY = 1000  # of the budget, so that each finishes some episodes
FEWEST_IN_A_WORKER = 4
MOST_WORKERS = {"built in": 4, "vectorised": 4, "one by one": 8}  # more would each have too few copies
SLOW_STEP = 2e-3  # seconds
EVALUATION_SHARE = 0.08
SHARE_UNDER_LIMITS = 0.5  # a few episodes cannot tell whether a limit is kept
FADING = [[0.3, 1.0], [0.6, 0.9], [0.85, 0.6], [1.0, 0.0]]  # how much of a floor applies, over the budget


@dataclass(frozen=True)
class Facts:
    """What a new run can see of its task and its machine."""

    are_alike: bool  # several agents share one policy, and a centralised critic
    is_one_body: bool  # agents that could share a policy are the limbs of one robot
    is_continuous: bool  # some action is
    is_sparse: bool
    is_fine_grained: bool  # continuous motion, in steps that are short and change little
    softened_fall: float | None  # a floor for rewards, if random play ends on a penalty that dwarfs the rest
    is_brief_steering: bool  # in short episodes, things move with momentum, and every step is paid
    stepping: Literal["built in", "vectorised", "one by one"]
    step_seconds: float  # of one copy that steps on its own, and otherwise 0
    cores: int
    suits_workers: bool  # they are worth starting, and nothing in this process needs to see the environment


def with_choice(config: Config, choice: Choice) -> Config:
    """The config remembers as much of the choice as changed it."""
    values = config.values
    changes = {name: value for name, value in choice.settings.items() if config.is_free(name)}
    made = dataclasses.replace(
        choice, settings=changes, changed=[name for name in changes if changes[name] != values[name]]
    )
    return dataclasses.replace(config.with_values(changes), choices=(*config.choices, made))


def in_words(choice: Choice) -> str:
    used = ", ".join(spelled(name, choice.settings[name]) for name in choice.changed)
    return f"{choice.reason}, so this run uses {used}."


def for_a_game(name: str, defaults: Mapping[str, Any]) -> Choice:
    return Choice(f"{name} is a game between rivals", defaults)


def for_deals() -> Choice:
    settings = {"deals": True, "teams": "each", "epochs": 4, "policy_lr": 2e-3, "gae_lambda": 0.7}
    return Choice("Deals are made between rivals", settings)


def for_silence() -> Choice:
    return Choice("No agent has a teammate to hear it", {"rounds": 0})


def for_a_start(policy: Mapping[str, Any]) -> Choice:
    names = ("distribution", "initial_std", "history", "rounds", "hidden")
    return Choice("It starts from another run's policy", {name: policy[name] for name in names})


def for_a_pupil(is_recorded: bool) -> Choice:
    """In recordings, the last action foretells the next. A pupil that saw it would learn to repeat itself."""
    history = {"history": 0} if is_recorded else {}
    return Choice("It starts by imitating, and explores close to what it was shown", {"initial_std": 0.3, **history})


def for_a_pupils_critics() -> Choice:
    settings = {"twin_critics": True, "target_noise": 0.2, "n_step": 3}
    return Choice("A critic overrates the actions that a pupil has never tried", settings)


def for_limits_from_replay() -> Choice:
    return Choice("A policy that follows every turn of its critic keeps no limit", {"policy_lr": 1e-4})


def for_limits(samples_choices: bool) -> Choice:
    """The best policy within a limit may have to mix its choices, which only sampling can."""
    return Choice("A limit is kept for one way of playing", {"eval_deterministic": not samples_choices})


def for_zero_sum(teams: str | Mapping[str, list[str]]) -> Choice:
    reason = "In random play, whatever one agent gains the others lose. They are rivals"
    return Choice(reason, {"teams": teams}, is_surprising=True)


def for_twins(may_share_a_gradient: bool) -> Choice:
    """Against its teammates' actions from replay, a twin could never learn to do what they are not about to."""
    objective = {"objective": "team"} if may_share_a_gradient else {}
    return Choice("Teammates can see the same", {"private_input": True, **objective})


def for_mixing(config: Config, has_turns: bool) -> Choice:
    """Plain PPO circles a mixed equilibrium ever more widely, and ends easy to exploit."""
    settings = {"optimism": 1.0, "entropy": 0.1, "clip_schedule": "linear"}
    if has_turns and config.is_free("entropy"):  # most such games have a best move, which lasting entropy would blur
        settings["entropy_schedule"] = "linear"
    return Choice("Rivals that choose may need to mix their choices", settings)


def for_claims(config: Config, agents: int, is_built_in: bool) -> Choice:
    """Each agent's decision is a sample. Many agents share each step, so one pass over a rollout is enough."""
    fewest, most = ROLLOUT_STEPS_WITH_CLAIMS
    settings: dict[str, Any] = {"teams": "one", "message_size": 4, "most_rounds": 2 * config.rounds or None}
    settings |= {"rollout_steps": min(max(DECISIONS_IN_A_ROLLOUT // agents, fewest), most), "fragments": True}
    settings |= {"epochs": 1, "minibatches": 8, "optimiser": "soap", "policy_lr": 0.01, "critic_lr": 3e-3}
    settings |= {"discount": 0.95, "gae_lambda": 0.85, "entropy": 0.02, "entropy_schedule": "linear"}
    if config.memory != "attention":
        settings["history"] = 0
    if is_built_in:
        settings["copies"] = max(1, DECISIONS_AT_ONCE // agents)
    return Choice("This environment has claims", settings)


def for_room(config: Config, flags: set[str], step_bytes: int, copies: int) -> Choice:
    """`flags` are those of the run's algorithm."""
    now = config.algo_flags
    most = {name: max(room // step_bytes, 1) for name, room in ROOM.items()}
    most["replay_size"] = max(most["replay_size"], copies * (config.history + now["n_step"] + 3))
    settings: dict[str, Any] = {
        name: most[name] for name in ROOM if name in flags and config.is_free(name) and most[name] < now[name]
    }
    # Whole episodes of every copy would outgrow that room.
    if "rollout_steps" in settings:
        settings["fragments"] = True
    if "replay_size" in settings:
        settings["update_every"] = min(most["batch_size"], LONGEST_FRAGMENT)
    return Choice(f"A step takes {step_bytes / 2**10:,.0f} KiB", settings, is_surprising=True)


def for_one_to_a_process(config: Config, problem: str, copies: int, cores: int) -> Choice:
    may_use_the_cores = config.steps is None and config.is_free("workers")
    workers = min(cores, MOST_WORKERS["one by one"]) if may_use_the_cores else max(config.workers, 1)
    return Choice(problem, {"copies": copies, "workers": workers}, is_surprising=True)


def for_sparse_rewards(config: Config, is_alone: bool) -> Choice:
    """Small rollouts that hold no reward would use up the policy's entropy on noise.

    A team that `is_alone` has no rivals to mix its choices against, and no opponent whose width it must have.
    """
    settings = {"steps": 500_000, "rollout_steps": 4096, "epochs": 4, "entropy": 0.02, "discount": 0.99}
    if is_alone:
        settings |= {"entropy": 0.01, "hidden": 128, **_lean_policy(config)}
    return Choice(f"Random play is paid on under {TRIAL_REWARDS} of {TRIAL_STEPS:,} steps", settings)


def for_falls(config: Config, floor: float) -> Choice:
    """A team that fears a fall from the start learns to stand still. By the end, the penalty is whole again.

    A short horizon values speed over safety, and lasting noise keeps the team from settling on its first gait.
    """
    settings = {"reward_floor": floor, "shaping_curve": FADING, "discount": 0.955, "most_discount": None}
    settings |= {"gae_lambda": 0.85, "clip": 0.3}
    if config.is_free("entropy", "entropy_schedule"):
        settings |= {"entropy": 0.035, "entropy_schedule": "linear"}
    return Choice("Random play ends on a penalty that dwarfs every other reward", settings)


def for_brief_steering(widens: bool) -> Choice:
    """One step's reward says most of what an action was worth. Momentum averages out all but the widest noise."""
    settings: dict[str, Any] = {"discount": 0.9, "gae_lambda": 0.2, "epochs": 4}
    if widens:
        settings |= {"initial_std": 2.5, "action_penalty": 0.01}
    return Choice("Episodes are short, things move with momentum, and every step is paid", settings)


def for_limbs(config: Config) -> Choice:
    settings = {"share_parameters": False, **_lean_policy(config)}
    return Choice("The agents seem to be different limbs of one body", settings)


def _lean_policy(config: Config) -> dict[str, Any]:
    """One with no history and one round has less to learn, which takes fewer rewards and less time."""
    settings = {}
    if config.is_free("history", "memory"):
        settings["history"] = 0
    if config.is_free("rounds", "most_rounds"):
        settings["rounds"] = 1
    return settings


def for_one_team(config: Config, facts: Facts) -> Iterator[Choice]:
    """Under PPO. Settings that were tuned together are left out together, if one of them was given."""
    if config.is_free("optimiser", "policy_lr"):
        settings = {"optimiser": "soap", "policy_lr": 3e-3, "critic_lr": 3e-3, "most_kl": 0.04}
        yield Choice("One team learns, and can take bold steps while they stay safe", settings)
    if facts.is_one_body and config.is_free("share_parameters", "agent_ids"):
        yield for_limbs(config)
    elif facts.are_alike and config.is_free("swarm_critic", "critic"):
        yield Choice("The agents are alike", {"pooled_critic": True})
    if facts.is_fine_grained and facts.stepping != "vectorised":  # whose copies cannot wait for each other
        yield Choice("Its steps are short, and change little", {"action_repeat": 2})
    floor = facts.softened_fall if config.is_free("reward_floor", "shaping_curve", "observation_bonus") else None
    if floor is not None:
        yield for_falls(config, floor)
    # Policies that meet as rivals must have one distribution, or they could not exchange offers.
    is_squashed = facts.is_continuous and config.is_free("distribution", "initial_std") and not config.opponent
    if facts.is_brief_steering:
        yield for_brief_steering(widens=is_squashed)
    if facts.is_sparse:
        yield for_sparse_rewards(config, is_alone=not config.opponent)
    elif not facts.is_brief_steering:
        rising = {"most_discount": 0.995} if "discount" in config.adjustable else {}
        yield Choice("Rewards come often, and a short horizon learns soonest", {"discount": 0.97, **rising})
    if "rollout_steps" in config.adjustable and config.is_free("fragments"):
        largest, epochs = (4096, 8) if facts.stepping == "one by one" else (16_384, 6)  # dear steps are used more
        most = largest if config.adjustable >= {"epochs", "minibatches"} else None  # growth would change those
        settings = {"rollout_steps": 1024, "most_rollout_steps": most, "fragments": True, "epochs": epochs}
        yield Choice("Small rollouts learn soonest, and large ones most finely", settings)
    if is_squashed:
        yield Choice("Actions are continuous and bounded", {"distribution": "squashed", "initial_std": 0.8})
    if facts.is_continuous and config.adjustable >= {"entropy", "entropy_schedule"} and floor is None:
        yield Choice("Continuous actions tend to stop exploring too soon", {"most_entropy": 0.1})


def for_speed(config: Config, facts: Facts, can_collect_ahead: bool, has_fragments: bool) -> Iterator[Choice]:
    """Only a budget in minutes brings workers. One in steps gives the same result whatever the number of cores.

    Many copies suit only a run that `has_fragments` by its own choice. Whole episodes of them all would be too long.
    """
    workers = config.workers
    is_timed = config.steps is None
    if is_timed and facts.cores > 1 and facts.suits_workers and config.is_free("workers"):
        workers = min(facts.cores, MOST_WORKERS[facts.stepping])
        threads = {"threads": workers} if facts.stepping == "built in" else {}  # there updates take most of the time
        yield Choice(f"The budget is in minutes, and there are {facts.cores} cores", {"workers": workers, **threads})
    is_in_a_hurry = is_timed and facts.stepping != "built in"
    if is_in_a_hurry and workers > 0 and can_collect_ahead:
        yield Choice("Workers would wait for each update", {"collect_ahead": True})

    is_slow = facts.step_seconds > SLOW_STEP
    if has_fragments and not (is_timed and is_slow):
        affordable = (config.steps or math.inf) / STEPS_FOR_A_COPY
        copies = round(min(COPIES[facts.stepping], max(affordable, Config.copies)) / max(workers, 1))
        yield Choice("Copies share each pass through the policy", {"copies": max(copies, FEWEST_IN_A_WORKER)})
    if is_slow or is_in_a_hurry:
        reason = f"A step takes {1000 * facts.step_seconds:.2g} ms" if is_slow else "Evaluations use up the minutes"
        yield Choice(reason, {"eval_share": SHARE_UNDER_LIMITS if config.cost_limit else EVALUATION_SHARE})
