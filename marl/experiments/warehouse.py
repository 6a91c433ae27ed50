"""64 robots learn who should yield, by negotiating over the cells that they claim."""

import sys
from collections.abc import Sequence

from marl.cli import run_preset
from marl.processes import cores_for_a_preset

_CORES = cores_for_a_preset()

_PRESET = {
    "env": "marl/paths-v0",
    "algo": "mappo",
    "steps": None,
    "minutes": 10,
    "workers": _CORES,
    "threads": _CORES,
    "copies": 32 // _CORES,
    "rollout_steps": 512,
    "fragments": True,
    "epochs": 1,
    "minibatches": 8,
    "rounds": 2,
    "most_rounds": None,
    "message_size": 4,
    "history": 0,
    "normalise_observations": False,  # they are about 1 in size already
    "discount": 0.9,
    "gae_lambda": 0.9,
    "optimiser": "soap",
    "policy_lr": 0.015,
    "critic_lr": 3e-3,
    "entropy": 0.03,
    "entropy_schedule": "linear",
    "eval_every": 100_000,
    "eval_episodes": 16,
    "eval_deterministic": True,
}


def main(arguments: Sequence[str] | None = None) -> int:
    return run_preset("warehouse", __doc__, _PRESET, arguments)


if __name__ == "__main__":
    sys.exit(main())
