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
    "hidden": 48,
    "action_repeat": 2,
    "warmup": 2000,
    "update_every": 4096,
    "update_ratio": 1 / 320,  # a batch's updates take about as long as collecting the next
    "batch_size": 192,
    "replay_size": 600_000,
    "n_step": 4,
    "discount": 0.975,
    "optimiser": "soap",
    "policy_lr": 2.5e-3,
    "critic_lr": 3e-3,
    "pooled_critic": True,
    "critic_hidden": 96,
    "policy_delay": 3,
    "target_noise": 0.2,
    "target_rate": 0.08,
    "objective": "team",
    # Wild copies soon fall. Only calm ones show the critic the long runs that are scored.
    "noise_min": 0.05,
    "noise_max": 0.7,
    "observation_bonus": "marl.tasks.gait:running_form",
    "reward_floor": -30,
    "reward_scale": 0.1,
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
