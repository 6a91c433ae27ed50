"""Three walkers learn to carry a load, by negotiating MADDPG."""

import sys
from collections.abc import Sequence

from marl.cli import run_preset

_PRESET = {
    "env": "marl/multiwalker-v0",
    "algo": "maddpg",
    "steps": None,
    "minutes": 10,
    "rounds": 1,
    "copies": 16,
    "warmup": 2000,
    "update_every": 64,
    "update_ratio": 0.125,
    "batch_size": 256,
    "n_step": 10,
    "discount": 0.99,
    "twin_critics": True,
    "target_noise": 0.1,
    "target_rate": 0.01,
    "objective": "team",
    "policy_lr": 5e-4,
    "critic_lr": 1e-3,
    "noise_min": 0.3,
    "noise_max": 0.7,
    "reward_floor": -20,
    "reward_scale": 0.1,
    "eval_episodes": 6,
    "gif_every": 500,
}


def main(arguments: Sequence[str] | None = None) -> int:
    return run_preset("walker_ddpg", __doc__, _PRESET, arguments)


if __name__ == "__main__":
    sys.exit(main())
