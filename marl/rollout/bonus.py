"""What `observation_bonus` adds to each agent's reward, for learning only."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from marl import references
from marl.batches import Array, as_tensors, in_numpy
from marl.config.settings import Code
from marl.envs.spec import EnvSpec
from marl.errors import RunError, UsageError, in_one_line
from marl.tasks import gait


class Bonus:
    def __init__(self, setting: Mapping[str, float] | Code, spec: EnvSpec) -> None:
        self._function: Callable[[np.ndarray], np.ndarray]
        self._layout = spec.observation_layout
        if isinstance(setting, Mapping):
            weights = np.array([setting.get(str(i), 0) for i in range(spec.observation_size)], np.float32)
            self._function = lambda observations: observations @ weights
        else:
            self._function = references.load(setting)
        is_flat = not (self._layout.typed or self._layout.pictures)
        self._takes_tensors = is_flat and getattr(self._function, "__module__", "") == gait.__name__

    def __call__(self, leaves: Sequence[Array], acted: Array) -> Array:
        """[copy, agent] from the observations that a decision led to. The function sees them flat."""
        if isinstance(acted, np.ndarray):
            return self._checked(leaves, acted)
        if self._takes_tensors:
            return acted * self._function(leaves[0])
        return as_tensors(self._checked(*in_numpy((leaves, acted))), acted.device)

    def _checked(self, leaves: Sequence[np.ndarray], acted: np.ndarray) -> np.ndarray:
        shown = self._layout.flat(leaves).view()
        shown.flags.writeable = False  # the policy is about to act on them
        try:
            bonuses = np.asarray(self._function(shown), np.float32)
        except Exception as error:
            raise UsageError(f"--observation-bonus failed on the shape {shown.shape}: {in_one_line(error)}") from error
        if bonuses.shape != acted.shape:
            raise UsageError(f"--observation-bonus returned the shape {bonuses.shape}, not {acted.shape}.")
        bonuses = np.where(acted, bonuses, 0)
        if not np.isfinite(bonuses).all():
            raise RunError("--observation-bonus returned a NaN or an infinity.")
        return bonuses
