"""Three walkers learn to carry a load, by negotiating MAPPO on worker processes."""

import sys
from collections.abc import Sequence

from marl.cli import run_preset

_PRESET = {
    "env": "marl/multiwalker-v0",
    "algo": "mappo",
    "steps": None,
    "minutes": 10,
    "rounds": 1,
    "workers": 2,
    "copies": 8,
    "rollout_steps": 2048,
    "epochs": 5,
    "minibatches": 8,
    "discount": 0.99,
    "gae_lambda": 0.95,
    "policy_lr": 7e-4,
    "critic_lr": 1e-3,
    "entropy": 0.005,
    "initial_std": 0.65,
    "reward_floor": -5,
    "reward_scale": 0.1,
    "eval_episodes": 6,
    "gif_every": 500,
}


def main(arguments: Sequence[str] | None = None) -> int:
    return run_preset("walker_ppo", __doc__, _PRESET, arguments)


if __name__ == "__main__":
    sys.exit(main())
