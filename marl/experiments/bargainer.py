"""One policy learns to bargain over any issues, against scripted sides of many tempers."""

import sys
from collections.abc import Sequence

from marl.cli import run_preset
from marl.processes import cores_for_a_preset

_CORES = cores_for_a_preset()
_TACTICS = "marl.tasks.bargaining.tactics"

_PRESET = {
    "env": "marl/issues-v0",
    "opponent": {"second": [f"{_TACTICS}:{name}" for name in ("ByTime", "ByTime", "Tough", "Micro")]},
    "steps": None,
    "minutes": 3,
    "workers": _CORES,
    "threads": _CORES,
    "copies": 256 // _CORES,
    "rollout_steps": 16_000,
    "eval_deterministic": True,
}


def main(arguments: Sequence[str] | None = None) -> int:
    return run_preset("bargainer", __doc__, _PRESET, arguments)


if __name__ == "__main__":
    sys.exit(main())
