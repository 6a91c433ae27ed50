"""Multi-agent reinforcement learning in which agents negotiate their actions on every step.

The public interface is `__all__`, here and in `marl.nn` and `marl.algorithms`. Everything else is internal.
"""

import importlib
from typing import Any

from marl.envs.registry import make_batched, register_builtins
from marl.envs.split import split_body
from marl.envs.vector import VectorEnv
from marl.errors import RunError, UsageError

__version__ = "0.1.0"

# Importing torch takes seconds, so the names that need it load on first use. Editors find them in __init__.pyi.
_NEEDS_TORCH = {
    "Agent": "marl.deploy.agent",
    "Callback": "marl.training.callbacks",
    "Episode": "marl.training.callbacks",
    "Evaluation": "marl.training.evaluation",
    "Policy": "marl.deploy.policy",
    "Rollout": "marl.rollout.rollout",
    "Run": "marl.training.run",
    "Training": "marl.training.trainer",
    "analyse": "marl.evaluation.analysis",
    "evaluate": "marl.evaluation.inspection",
    "exploit": "marl.evaluation.exploit",
    "load_agent": "marl.deploy.agent",
    "load_policy": "marl.deploy.policy",
    "replay": "marl.evaluation.replaying",
    "resume": "marl.training.run",
    "tournament": "marl.evaluation.tournament",
    "train": "marl.training.run",
}
_PACKAGES = ("algorithms", "nn")

__all__ = ["RunError", "UsageError", "VectorEnv", "make_batched", "split_body"]
__all__ += _NEEDS_TORCH


def __getattr__(name: str) -> Any:
    if name in _PACKAGES:
        return importlib.import_module(f"marl.{name}")
    if name in _NEEDS_TORCH:
        return getattr(importlib.import_module(_NEEDS_TORCH[name]), name)
    raise AttributeError(f"module 'marl' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__, *_PACKAGES})


register_builtins()
