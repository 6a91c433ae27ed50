"""What a collector hands back."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from marl.batches import Array, Batch, in_numpy
from marl.envs.observations import ObservationLayout
from marl.nn import ActorInput, Noise
from marl.policy.memory import State

PADDING = -1


@dataclass
class Trajectory(Batch):
    """One row per decision. The rows of one copy are together and in order."""

    copies: Array  # [row]: which copy, numbered across workers and environments
    inputs: ActorInput
    state: State  # the actor's, before the decision
    noise: Noise
    commits: Array  # [row, agent, action]: the proposals that the samples were drawn around
    samples: Array  # [row, agent, action], encoded, before clipping
    actions: Array  # [row, agent, action], encoded, as executed; zero for an absent agent
    rewards: Array  # [row, agent]: each agent's share, before any shaping
    bonuses: Array  # [row, agent]: what `observation_bonus` adds to it
    raw_rewards: Array  # [row, agent]: as the environment paid them
    terminated: Array  # [row, agent]
    truncated: Array  # [row, agent]
    ended: Array  # [row]: the episode is over
    needs_bootstrap: Array  # [row]: the next row cannot stand for what followed, so the next inputs have it

    def sequences(self, length: int | None = None) -> np.ndarray:
        """[sequence, step]: each copy's rows, cut into runs of `length` or left whole, and filled up with PADDING."""
        copies = in_numpy(self.copies)
        rows = np.arange(len(copies))
        places = rows - np.searchsorted(copies, copies)  # within the copy
        steps = places if length is None else places % length
        table = np.full((np.count_nonzero(steps == 0), length or steps.max() + 1), PADDING)
        table[np.cumsum(steps == 0) - 1, steps] = rows
        return table


@dataclass
class Episodes(Batch):
    returns: np.ndarray  # [episode, agent]: raw
    present: np.ndarray  # [episode, agent]: the agent took part
    lengths: np.ndarray  # [episode], in environment steps
    clips: np.ndarray  # [episode] of Clip or Footage, or None where not recorded

    def mean_returns_of(self, seats: np.ndarray | list[int]) -> np.ndarray:
        """[episode]: the mean over those of the agents that took part, or zero if none did."""
        return self.returns[:, seats].sum(1) / self.present[:, seats].sum(1).clip(1)

    def returns_of(self, seats: np.ndarray | list[int]) -> np.ndarray:
        """Only of the episodes in which any of those took part."""
        return self.mean_returns_of(seats)[self.present[:, seats].any(1)]


@dataclass
class Rollout:
    """A batch of experience. The four properties are what callbacks may rely on."""

    trajectory: Trajectory  # in numpy, which can cross between processes, unless it was collected on a GPU
    next_inputs: ActorInput  # what followed an episode's end, a truncation or a fragment's end
    episodes: Episodes  # those that finished
    steps: int  # environment steps, repeats included
    layout: ObservationLayout = field(repr=False)
    cut_short: bool = False  # whole episodes were asked for, and took too long
    has_turns: bool = False  # as the environment's spec now has it
    filming_seconds: float = 0.0  # of the time that it took
    # Copies whose earlier episodes were lost with their worker, so that this batch does not continue them.
    restarted: np.ndarray = field(default_factory=lambda: np.zeros(0, int))

    @property
    def observations(self) -> np.ndarray:
        """[decision, agent, feature], flat."""
        return self.layout.flat(in_numpy(self.trajectory.inputs.leaves))

    @property
    def actions(self) -> np.ndarray:
        """[decision, agent, action]: scaled to [-1, 1], then one-hot."""
        return in_numpy(self.trajectory.actions)

    @property
    def rewards(self) -> np.ndarray:
        """[decision, agent], raw."""
        return in_numpy(self.trajectory.raw_rewards)

    @property
    def alive(self) -> np.ndarray:
        """[decision, agent]: present, if only to wait for its turn."""
        return in_numpy(self.trajectory.inputs.alive)

    @classmethod
    def concatenate(cls, parts: Sequence["Rollout"]) -> "Rollout":
        return cls(
            Trajectory.concatenate([part.trajectory for part in parts]),
            ActorInput.concatenate([part.next_inputs for part in parts]),
            Episodes.concatenate([part.episodes for part in parts]),
            sum(part.steps for part in parts),
            parts[0].layout,
            any(part.cut_short for part in parts),
            any(part.has_turns for part in parts),
            max(part.filming_seconds for part in parts),
        )
