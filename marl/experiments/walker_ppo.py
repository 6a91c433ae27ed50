"""Three walkers learn to carry a load, by negotiating MAPPO on worker processes."""

import sys
from collections.abc import Sequence

from marl.cli import run_preset
from marl.processes import cores_for_a_preset

_CORES = cores_for_a_preset()

_PRESET = {
    "env": "marl/multiwalker-v0",
    "algo": "mappo",
    "steps": None,
    "minutes": 10,
    "workers": _CORES,
    "threads": _CORES,
    "copies": 128 // _CORES,
    # Little more than one early episode in each copy: restarting copies would keep the others waiting.
    "rollout_steps": 10_000,
    "rounds": 1,
    "message_size": 4,
    "action_repeat": 2,
    "distribution": "squashed",
    "initial_std": 0.8,
    "epochs": 2,
    "minibatches": 12,
    "clip": 0.3,
    # A short horizon values speed over safety. With a longer one, the team settles for a slow gait.
    "discount": 0.975,
    "gae_lambda": 0.8,
    "optimiser": "soap",
    "policy_lr": 3e-3,
    "critic_lr": 3e-3,
    "pooled_critic": True,
    "critic_hidden": 96,
    "entropy": 0.035,
    "entropy_schedule": "linear",
    "action_penalty": 0.002,
    "observation_bonus": "marl.tasks.gait:running_form",
    "reward_scale": 0.1,
    "gif_every": 6000,
}
# Playing thousands of episodes out would leave most copies waiting, and give few batches.
_ON_GPU = {"workers": 0, "threads": 1, "copies": 8192, "rollout_steps": 120_000, "fragments": True, "gif_every": 50_000}


def main(arguments: Sequence[str] | None = None) -> int:
    return run_preset("walker_ppo", __doc__, _PRESET, arguments, _ON_GPU)


if __name__ == "__main__":
    sys.exit(main())
