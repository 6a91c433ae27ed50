"""The interface between the training loop and whatever watches it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from marl.errors import UsageError
from marl.experience.clips import Clip
from marl.experience.rollout import Rollout
from marl.runs.tensorfile import is_plain
from marl.training.evaluation import Evaluation

if TYPE_CHECKING:
    from marl.training.loop import Training


@dataclass(slots=True)
class Episode:
    number: int
    env: str
    length: int
    mean_return: float  # over the agents that took part
    returns: dict[str, float]  # raw, by agent
    clip: Clip | None = field(repr=False)


class Callback:
    """Override what you need. Each batch calls the four in the middle, in this order.

    Attributes named in `saved` go into checkpoints, and come back when a run resumes.
    """

    saved: tuple[str, ...] = ()

    def state_dict(self) -> dict[str, Any]:
        state = {name: getattr(self, name) for name in self.saved if hasattr(self, name)}
        for name, value in state.items():
            if not is_plain(value):
                raise UsageError(
                    f"{type(self).__name__}.{name} cannot be saved. It may hold numbers, text, lists, tuples, dicts, "
                    "arrays of numbers and tensors, but no subclass of those."
                )
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, value in state.items():
            setattr(self, name, value)

    def on_start(self, training: "Training") -> None:
        """Before the first batch, of a resumed run too."""

    def on_rollout_end(self, training: "Training", rollout: Rollout) -> None:
        """A batch has been collected."""

    def on_episode_end(self, training: "Training", episode: Episode) -> None:
        """Once for each training episode that ended in it."""

    def on_evaluation(self, training: "Training", evaluation: Evaluation) -> None:
        """If one was due, after the batch's updates."""

    def on_update_end(self, training: "Training", metrics: Mapping[str, Any]) -> None:
        """All the work on a batch is done. `metrics` are the means over its updates, of which there may be none."""

    def on_finish(self, training: "Training") -> None:
        """Training is over, or was interrupted. This is not called after a failure."""
