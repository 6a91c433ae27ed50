"""Three walkers learn to carry a load, by negotiating MAPPO on worker processes."""

import sys
from collections.abc import Sequence

from marl.cli import run_preset

_PRESET = {
    "env": "marl/multiwalker-v0",
    "algo": "mappo",
    "steps": None,
    "minutes": 10,
    "workers": 2,
    "threads": 2,
    "copies": 40,
    "rollout_steps": 20_000,
    "rounds": 1,
    "message_size": 4,
    "action_repeat": 2,
    "distribution": "squashed",
    "initial_std": 0.8,
    "epochs": 3,
    "minibatches": 8,
    "discount": 0.98,
    "policy_lr": 2e-3,
    "entropy": 0.01,
    "entropy_schedule": "linear",
    "action_penalty": 0.002,
    # Entry 2 is the hull's forward speed, which tells a walker more about its own gait than the load's does.
    # Entry 28 is how far the load is ahead of it, against running out from under that.
    "observation_bonus": {2: 3.0, 28: 1.5},
    "reward_floor": -25,
    # Falls cost in full at first, or the team learns to dive; and more again at the end, when a gait is made safe.
    "shaping_curve": [[0.025, 0], [0.08, 1], [0.5, 1], [1, 0.6]],
    "reward_scale": 0.1,
    "eval_episodes": 8,
    "gif_every": 6000,
}


def main(arguments: Sequence[str] | None = None) -> int:
    return run_preset("walker_ppo", __doc__, _PRESET, arguments)


if __name__ == "__main__":
    sys.exit(main())
