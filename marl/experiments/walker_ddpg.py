"""Three walkers learn to carry a load, by negotiating MADDPG."""

import sys
from collections.abc import Sequence

from marl.cli import run_preset
from marl.processes import usable_cores

_WORKERS = 2 if usable_cores() > 2 else 1  # with two, the learner never waits

_PRESET = {
    "env": "marl/multiwalker-v0",
    "algo": "maddpg",
    "steps": None,
    "minutes": 10,
    "workers": _WORKERS,
    "copies": 128 // _WORKERS,
    "overlap": True,
    "rounds": 1,
    "message_size": 4,
    "hidden": 64,
    "action_repeat": 2,
    "warmup": 2000,
    "update_every": 4096,
    "update_ratio": 1 / 512,
    "batch_size": 384,
    "replay_size": 320_000,
    "n_step": 3,
    # A short horizon values speed over safety. With a longer one, the team settles for a slow gait.
    "discount": 0.93,
    "optimiser": "soap",
    "policy_lr": 2e-3,
    "critic_lr": 3e-3,
    "pooled_critic": True,
    "critic_hidden": 96,
    "policy_delay": 2,
    "target_noise": 0.2,
    "target_rate": 0.08,
    "objective": "team",
    "action_penalty": 0.03,
    # Wild copies soon fall. Only calm ones show the critic the long runs that are scored.
    "noise_min": 0.05,
    "noise_max": 0.55,
    # A team that fears a fall from the start learns to stand still. By the end, a fall costs about 18.
    "reward_floor": -2,
    "shaping_curve": [[0.3, 1.0], [1.0, 0.85]],
    "reward_scale": 1,
    "eval_gifs": True,  # and none of training, since copies that explore mostly fall
}
_ON_GPU = {
    "workers": 0,
    "copies": 4096,
    "overlap": False,
    "warmup": 30_000,
    "update_every": 30_000,
    "update_ratio": 1 / 1024,
    "batch_size": 1024,
    "replay_size": 1_000_000,
}


def main(arguments: Sequence[str] | None = None) -> int:
    return run_preset("walker_ddpg", __doc__, _PRESET, arguments, _ON_GPU)


if __name__ == "__main__":
    sys.exit(main())
