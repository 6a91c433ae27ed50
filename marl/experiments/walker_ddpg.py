"""Three walkers learn to carry a load, by negotiating MADDPG."""

import sys
from collections.abc import Sequence

from marl.cli import run_preset

_PRESET = {
    "env": "marl/multiwalker-v0",
    "algo": "maddpg",
    "steps": None,
    "minutes": 10,
    "workers": 1,
    "overlap": True,
    "copies": 128,
    "rounds": 1,
    "message_size": 4,
    "hidden": 48,
    "action_repeat": 2,
    "warmup": 2000,
    "update_every": 2048,
    "update_ratio": 1 / 64,
    "replay_size": 300_000,
    "n_step": 5,
    "discount": 0.975,
    "pooled_critic": True,
    "critic_hidden": 96,
    "critic_lr": 1.5e-3,
    "target_noise": 0.1,
    "target_rate": 0.03,
    "objective": "team",
    "action_penalty": 0.01,
    "noise_min": 0.2,
    "noise_max": 0.6,
    # Entry 2 is the hull's forward speed, which tells a walker more about its own gait than the load's does.
    "observation_bonus": {2: 3.0},
    "reward_floor": -15,
    "reward_scale": 0.2,
    "eval_episodes": 16,
    "gif_every": 2500,
}


def main(arguments: Sequence[str] | None = None) -> int:
    return run_preset("walker_ddpg", __doc__, _PRESET, arguments)


if __name__ == "__main__":
    sys.exit(main())
