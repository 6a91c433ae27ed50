"""Three walkers learn to carry a load, by negotiating MAPPO on worker processes."""

import sys
from collections.abc import Sequence

from marl.cli import run_preset
from marl.config.automatic import FADING
from marl.processes import cores_for_a_preset

_CORES = cores_for_a_preset()

_PRESET = {
    "env": "marl/multiwalker-v0",
    "algo": "mappo",
    "steps": None,
    "minutes": 10,
    "workers": _CORES,
    "threads": _CORES,
    "copies": 256 // _CORES,
    "fragments": True,
    "rollout_steps": 16_384,
    "rounds": 1,
    "message_size": 4,
    "action_repeat": 2,
    "distribution": "squashed",
    "initial_std": 0.8,
    "epochs": 1,  # a new step costs little more than a second look at an old one
    "minibatches": 8,
    "clip": 0.3,
    # A short horizon values speed over safety. With a longer one, the team settles for a slow gait.
    "discount": 0.955,
    "gae_lambda": 0.85,
    "optimiser": "soap",
    "policy_lr": 5e-3,
    "critic_lr": 3e-3,
    "pooled_critic": True,
    "critic_hidden": 64,
    "entropy": 0.035,
    "entropy_schedule": "linear",
    "action_penalty": 0.001,
    # A team that fears a fall from the start learns to stand still.
    "reward_floor": -7,
    "shaping_curve": FADING,
    "reward_scale": 0.1,
    "gif_every": 25_000,
}
_ON_GPU = {
    "workers": 0,
    "threads": 1,
    "copies": 8192,
    "rollout_steps": 120_000,
    "epochs": 2,  # there are few rollouts of that size
    "minibatches": 12,
    "gif_every": 50_000,
}


def main(arguments: Sequence[str] | None = None) -> int:
    return run_preset("walker_ppo", __doc__, _PRESET, arguments, _ON_GPU)


if __name__ == "__main__":
    sys.exit(main())
