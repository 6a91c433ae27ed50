"""Three walkers learn to carry a load, by negotiating MAPPO on worker processes."""

import sys
from collections.abc import Sequence

from marl.cli import run_preset
from marl.limits import usable_cores

_CORES = 4 if usable_cores() >= 4 else 2  # they collect, and then they learn

_PRESET = {
    "env": "marl/multiwalker-v0",
    "algo": "mappo",
    "steps": None,
    "minutes": 10,
    "workers": _CORES,
    "threads": _CORES,
    "copies": 64 // _CORES,
    "rollout_steps": 10_000,
    "rounds": 1,
    "message_size": 4,
    "action_repeat": 2,
    "distribution": "squashed",
    "initial_std": 0.8,
    "epochs": 3,
    "minibatches": 8,
    "clip": 0.3,
    # A short horizon values speed over safety. With a longer one, the team settles for a slow gait.
    "discount": 0.97,
    "gae_lambda": 0.8,
    "optimiser": "soap",
    "policy_lr": 3e-3,
    "critic_lr": 3e-3,
    "pooled_critic": True,
    "critic_hidden": 48,
    "entropy": 0.022,
    "action_penalty": 0.002,
    "observation_bonus": "marl.envs.gait:running_form",
    "reward_floor": -30,  # any higher, and the team learns to dive
    "reward_scale": 0.1,
    "gif_every": 6000,
}


def main(arguments: Sequence[str] | None = None) -> int:
    return run_preset("walker_ppo", __doc__, _PRESET, arguments)


if __name__ == "__main__":
    sys.exit(main())
