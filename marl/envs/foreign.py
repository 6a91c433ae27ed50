"""What the adapters of other people's environments share."""

from abc import abstractmethod
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np

from marl.envs.batched import BatchedEnv, BatchOptions
from marl.envs.outcomes import not_exiting
from marl.envs.spec import EnvSpec
from marl.errors import UsageError

NO_POSITIONS = (
    '--range and nearest:K need each agent\'s position in infos[agent]["position"]. '
    "Add it to the environment, or do without them."
)


class ForeignEnv(BatchedEnv):
    reuses_names = True

    def __init__(self, spec: EnvSpec, options: BatchOptions) -> None:
        super().__init__(spec, options)
        self.opened = ExitStack()  # whatever must be closed with it
        self._draws = options.draw

    @abstractmethod
    def _frame(self, copy: int) -> Any:
        """As the environment gives it."""

    def render(self, copy: int = 0) -> np.ndarray | None:
        if not self._draws:
            return None
        try:
            with not_exiting("render()"):
                frame = self._frame(copy)
        except NotImplementedError:
            return None
        if not isinstance(frame, np.ndarray) or frame.ndim != 3 or frame.shape[2] < 3:
            return None
        return (frame[..., :3] * (255 if frame.dtype.kind == "f" and frame.max() <= 1 else 1)).astype(np.uint8)

    def close(self) -> None:
        self.opened.close()

    def _state_arrays(self) -> dict[str, np.ndarray]:
        raise UsageError("Only the state of a built-in environment can be saved.")


def declared_spec(env: Any, topology: str = "full") -> EnvSpec:
    """From the names that PettingZoo gives these things."""
    if not all(callable(getattr(env, name, None)) for name in ("observation_space", "action_space")):
        raise UsageError(f"{type(env).__name__} needs the methods observation_space(agent) and action_space(agent).")
    metadata = getattr(env, "metadata", {})
    return EnvSpec.of(
        {agent: (env.observation_space(agent), env.action_space(agent)) for agent in env.possible_agents},
        topology=metadata.get("topology", topology),
        fps=float(metadata.get("render_fps") or 30),
    )


def no_choice(agent: Any) -> UsageError:
    return UsageError(
        f"The action mask of {agent} allows no action. Leave one open, such as a no-op. "
        "If it is waiting for its turn, leave it out of env.agents."
    )


def checked_infos(infos: Any, method: str) -> Mapping:
    if isinstance(infos, Mapping):
        return infos
    if infos is None or (isinstance(infos, list | tuple) and not infos):
        return {}
    raise UsageError(f"{method} must return its infos as a dict, keyed by agent, not as a {type(infos).__name__}.")
