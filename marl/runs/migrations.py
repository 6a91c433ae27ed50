"""Brings what an earlier format saved up to today's. Files on disk are never rewritten."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from marl.config.files import read_toml
from marl.references import is_code

# What a config that lacks a setting meant.
_NO_LONGER_DEFAULTS = {"encoder": "mlp", "swarm_critic": False, "optimiser": "adam"}
_ADDED_SETTINGS = {"backend": "marl", "algo_kwargs": {}, "memory": "stack", "history_rewards": True}
_ADDED_SETTINGS |= _NO_LONGER_DEFAULTS
_ADDED_SETTINGS |= {"sequence_length": 16, "burn_in": 8, "env_agents": "auto", "protocol": "negotiate"}
_ADDED_SETTINGS |= {"range": "none", "bits": 32, "channel_noise": 0.0, "delay": 0, "talk_cost": 0.0}
_ADDED_SETTINGS |= {"talk_across_teams": False, "rival_noise": 0.2, "opponent": {}, "self_play": False}
_ADDED_SETTINGS |= {"hysteresis": 1.0, "initial_temperature": 0.1, "entropy_target": 0.3, "random_shift": 0}
_ADDED_SETTINGS |= {"optimism": 0.0, "mechanism": "none", "most_rounds": "none", "private_input": False}
_ADDED_SETTINGS |= {"deals": False, "payments": 0.0, "ensemble": 1}
_ADDED_SETTINGS |= {"eval_share": "none", "most_rollout_steps": "none", "most_kl": "none", "collect_ahead": False}
_ADDED_SETTINGS |= {"most_discount": "none", "most_entropy": "none", "record_megabytes": 2000.0}
_ADDED_SETTINGS |= {"cost_limit": {}, "best_by": "none", "imitate": "none"}


UNKNOWN_REWARD = 1e20  # stands for one of any size, since a checkpoint holds no infinity
# Modules that a config may name, and where they are now.
_MOVED_MODULES = {
    r"marl\.envs\.(gait|legs|walker)\b": r"marl.tasks.\1",
    r"marl\.envs\.games\.(hunt|junction)\b": r"marl.tasks.\1",
    r"marl\.envs\.games\.(cue|recall)\b": "marl.tasks.games.memory",
    r"marl\.envs\.games\.bargain\b": "marl.tasks.games.rivals",
    r"marl\.envs\.games\b": "marl.tasks.games",
}


def read_migrated(path: str | os.PathLike) -> dict[str, Any]:
    """The settings in a run's config or a sweep's, with today's names for the modules that have moved."""
    return _with_new_names(read_toml(path))


def _with_new_names(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _with_new_names(part) for name, part in value.items()}
    if isinstance(value, list):
        return [_with_new_names(part) for part in value]
    if isinstance(value, str):
        for old, new in _MOVED_MODULES.items():
            value = re.sub(old, new, value)
    return value


def completed_config(values: Mapping[str, Any]) -> dict[str, Any]:
    return {**values, **{name: value for name, value in _ADDED_SETTINGS.items() if name not in values}}


def lacking_in(version: int) -> dict[str, Any]:
    """The settings that a config of that format lacks, and for which a default or a preset now differs."""
    lacking: dict[str, Any] = {"optimism": 0.0, "private_input": False} if version < 3 else {}
    return lacking | (_NO_LONGER_DEFAULTS if version == 1 else {})


def defaults_of(version: int, algo: Any, begun: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Those that have changed since. A sweep saves only what the user chose, and its runs must stay alike.

    Some depended on the environment, and the runs that it has `begun` show how. `algo` is None if it was not given.
    """
    if version > 2:
        return {}
    model = next((settings for settings in begun if algo in (None, settings["algo"])), {})
    algo = algo or model.get("algo", "maddpg")
    usual = {"algo": algo, "teams": "one", "clip_schedule": "constant", "copies": 8, "eval_deterministic": True}
    usual |= {"steps": 200_000 if algo in ("ppo", "mappo") else 50_000, "eval_share": None}
    if algo in ("ppo", "mappo"):
        usual |= {"rollout_steps": 1000, "fragments": False, "epochs": 8, "entropy": 0.003, "discount": 0.98}
        usual |= {"optimiser": "adam", "policy_lr": 1e-3, "distribution": "gaussian", "most_kl": None}
        usual |= {"most_discount": None, "most_entropy": None, "pooled_critic": False}
        usual |= {"action_repeat": 1, "reward_floor": None}
    elif is_code(algo):  # its class has defaults of its own
        del usual["steps"]
    if version == 1:
        usual |= {"reward_scale": 1.0} | ({"action_penalty": 1e-3} if algo in ("ddpg", "maddpg") else {})
    as_begun = {name: model[name] for name in usual if name in model and name != "steps"}
    return (
        lacking_in(version) | usual | as_begun | ({"steps": model["steps"]} if model.get("minutes") == "none" else {})
    )


def migrated_checkpoint(saved: dict[str, Any]) -> dict[str, Any]:
    """Whichever parts of the state were read. No array is copied, so a replay stays on disk."""
    for migrate in (_from_format_1, _from_format_2)[saved["format_version"] - 1 :]:
        saved = migrate(saved)
    return saved


def _from_format_2(saved: dict[str, Any]) -> dict[str, Any]:
    state = dict(saved["state"])
    if "learner" in state:  # nobody noted the extremes of the rewards that its critic learned from
        extremes = torch.tensor([[-UNKNOWN_REWARD], [UNKNOWN_REWARD]]).repeat(1, len(saved["env"]["agents"]))
        state["learner"] = {**state["learner"], "value_bounds": {"extremes": extremes, "is_measured": True}}
    deterministic = _played_greedily(saved["path"])
    if "loop" in state:
        evaluator = {"deterministic": deterministic, "count": 0, "last_step": saved["step"], "length": None}
        state["loop"] = {**state["loop"], "evaluator": evaluator}
    if state.get("collectors"):
        state["collectors"] = {name: _with_a_carry(each) for name, each in state["collectors"].items()}
    if "critic_state" in state.get("learner", {}):
        state["learner"]["critic_state"] = _actor_state(state["learner"]["critic_state"])
    if "rows" in (replay := state.get("experience") or {}):
        state["experience"] = {**replay, "rows": {**replay["rows"], "added_rewards": {}}}
    env = {"has_turns": False, **saved["env"], "has_claims": False}
    env["packs_choices"] = False  # its weights are for padded choices
    saved = {**saved, "policy": {**saved["policy"], "private_input": False}}
    # Format 1 lacks these, and so does format 2's copy of an opponent of format 1.
    return {"opponents": [], "unlearned": [], **saved, "env": env, "deterministic": deterministic, "state": state}


def _with_a_carry(collector: Mapping[str, Any]) -> dict[str, Any]:
    """It held the input of its next decision, in which the last one's rewards were already paid."""
    seen = dict(collector["inputs"])
    history = seen.pop("history")
    present = seen.pop("continues")
    zeros = np.zeros(present.shape, np.float32)
    actions = np.zeros((*present.shape, history["actions"].shape[-1]), np.float32)
    carry = {"history": history, "present": present, "actions": actions, "remaining": zeros}
    carry["luck"] = np.zeros((*present.shape, 0), np.float32)
    arena = {name: collector[name] for name in ("env", "statistics")}
    if "opposition" in collector:
        policies = [_opponent_with_a_carry(each) for each in collector["opposition"]["policies"]]
        arena["opposition"] = {**collector["opposition"], "policies": policies}
    return {
        "arena": arena,
        "exploration": collector["exploration"],
        "carry": carry | {"state": _actor_state(collector["state"])},
        "percept": {"seen": seen, "rewards": zeros, "departed": zeros > 0, "elapsed": 1},
    }


def _opponent_with_a_carry(policy: Mapping[str, Any]) -> dict[str, Any]:
    """Its latest decision was not yet in its history. One that was being repeated is made anew."""
    decision = policy["decision"]
    history = decision["history"]
    present = decision["acted"]
    waited = decision["waited"]

    def pushed(newest: torch.Tensor, older: torch.Tensor) -> torch.Tensor:
        moved = torch.cat([newest[:, :, None], older], 2)[:, :, :-1]
        return older.where(waited.view(*waited.shape, *[1] * (older.ndim - 2)), moved)

    history = {
        "leaves": tuple(map(pushed, decision["leaves"], history["leaves"])),
        "actions": pushed(decision["actions"], history["actions"]),
        "rewards": pushed(decision["earned"], history["rewards"]),
        "filled": pushed(present, history["filled"] & present[..., None]),
    }
    carry = {"history": history, "present": present, "actions": decision["actions"], "remaining": 0 * decision["held"]}
    carry["state"] = _actor_state(decision["state"])
    carry["luck"] = torch.zeros(*present.shape, 0)
    return {"carry": carry, "rewards": policy["rewards"], "newcomers": policy["newcomers"]}


def _actor_state(state: Mapping[str, Any]) -> dict[str, Any]:
    return {"pictures" if name == "codes" else name: part for name, part in state.items()}


def _played_greedily(checkpoint: Path) -> bool:
    """Only the config said how a run was scored. Its opponents were always greedy."""
    config = checkpoint.parent.parent / "config.toml"
    if checkpoint.name.startswith("opponent_") or not config.is_file():
        return True
    return read_toml(config).get("eval_deterministic") is not False


def _from_format_1(saved: dict[str, Any]) -> dict[str, Any]:
    steps = {"policy": _actor, "learner": _algorithm, "experience": _experience, "collectors": _collectors}
    state = {name: steps[name](part) if name in steps and part else part for name, part in saved["state"].items()}
    if "policy" in state:  # its histories held rewards unscaled
        nothing = torch.zeros(len(saved["env"]["agents"]), dtype=torch.float64)
        unmeasured = {"count": nothing, "mean_square": nothing, "scale": nothing.float() + 1}
        state["policy"] |= {f"preprocessor.reward_scale.{name}": each for name, each in unmeasured.items()}
    if "loop" in state:
        state["loop"] = {"fragment": 0, "settings": {}, "torch_rng": torch.get_rng_state(), **state["loop"]}
    return {**saved, "may_have_swarm_critic": False, "policy": {"encoder": "mlp", **saved["policy"]}, "state": state}


def _actor(weights: Mapping[str, Any]) -> dict[str, Any]:
    statistics = {
        f"preprocessor.{name[len('senses.') :]}": each for name, each in weights.items() if name.startswith("senses.")
    }
    learned = {name[len("exchange.") :]: each for name, each in weights.items() if name.startswith("exchange.")}
    return statistics | {f"network.{name}": each for name, each in _actor_network(learned).items()}


def _actor_network(weights: Mapping[str, Any]) -> dict[str, Any]:
    def renamed(name: str) -> str:
        module, rest = name.split(".", 1)
        return name if module == "head" else f"exchange.protocol.{'context' if module == 'encoder' else module}.{rest}"

    return {renamed(name): each for name, each in weights.items()}


def _critic(name: str) -> str:
    module, rest = name.split(".", 1)
    if module.isdigit():  # one of twins
        return f"{module}.{_critic(rest)}"
    return f"head.{'embed' if module == 'encoder' else module}.{rest}"


def _algorithm(old: Mapping[str, Any]) -> dict[str, Any]:
    new = dict(old)
    for name in old.keys() & {"critic", "critics", "target_critics"}:
        new[name] = {_critic(key): each for key, each in old[name].items()}
    for name in old.keys() & {"policy_optimiser", "critic_optimiser"}:
        new[name] = {"exp_avg": old[name]["mean"], "exp_avg_sq": old[name]["square"], "steps": old[name]["steps"]}
    if "target_exchange" in old:
        new["target_actor"] = _actor_network(new.pop("target_exchange"))
    if "value_scale" in old:
        new |= {"critic_state": {}, "_patience": 2}
    new["counts"] = {"updates": old["counts"]["critic_updates"], **old["counts"]}
    return new


def _observation(old: Mapping[str, Any]) -> dict[str, Any]:
    kept = {name: old[name] for name in ("alive", "masks", "positions")}
    waiting = np.broadcast_to(False, old["alive"].shape)
    return {"leaves": (old["observations"],), "global_state": old["state"], "waiting": waiting, **kept}


def _experience(old: Mapping[str, Any]) -> dict[str, Any]:
    rows = dict(old["replay"]["rows"])
    rows["seen"] = _observation(rows.pop("sight"))
    return {**old["replay"], "has_turns": False, "rows": rows}


def _collectors(old: Mapping[str, Any]) -> dict[str, Any]:
    return {name: _collector(each) for name, each in old.items()}


def _collector(old: Mapping[str, Any]) -> dict[str, Any]:
    view = old["view"]
    entries = view["history"]
    size = view["observations"].shape[-1]  # an entry was (observation, action, reward, 1)
    history = {"leaves": (entries[..., :size],), "actions": entries[..., size:-2], "rewards": entries[..., -2]}
    history["filled"] = entries[..., -1] > 0
    # Only a recurrent actor reads `continues`, and format 1 had none.
    inputs = {**_observation(view), "history": history, "continues": history["filled"].any(-1)}
    return {
        "env": old["env"],
        "exploration": old["behaviour"],
        "statistics": old["scores"],
        "inputs": inputs,
        "state": {},
    }
