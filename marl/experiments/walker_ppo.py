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
    # About one episode in each copy: a batch lasts as long as its longest, so restarting copies would stretch it.
    "copies": 48,
    "rollout_steps": 6000,
    "rounds": 1,
    "message_size": 4,
    "action_repeat": 2,
    "distribution": "squashed",
    "initial_std": 0.8,
    "epochs": 3,
    "minibatches": 12,
    # A short horizon values speed over safety. With a longer one, the team settles for a slow gait.
    "discount": 0.95,
    "gae_lambda": 0.85,
    "policy_lr": 2e-3,
    "entropy": 0.01,
    "entropy_schedule": "linear",
    "action_penalty": 0.002,
    "observation_bonus": "marl.envs.gait:good_form",
    "reward_floor": -20,
    # Falls cost more at first, or the team learns to dive; little while it gains speed; more again to make it safe.
    "shaping_curve": [[0, 0.6], [0.05, 0.85], [0.15, 1], [0.5, 1], [0.75, 0.2]],
    "reward_scale": 0.1,
    "eval_every": 2_500_000,
    "eval_episodes": 8,
    "gif_every": 6000,
}


def main(arguments: Sequence[str] | None = None) -> int:
    return run_preset("walker_ppo", __doc__, _PRESET, arguments)


if __name__ == "__main__":
    sys.exit(main())
