"""The forms of experience: the rollout that a collector hands back, and the transitions that replay samples."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from marl.batches import Array, Batch, in_numpy
from marl.envs.observations import ObservationLayout
from marl.nn import ActorInput, Noise
from marl.policy.mechanisms import Choice
from marl.policy.memory import State
from marl.policy.negotiation.deals.terms import Deal
from marl.rollout.logbook import Entries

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
    choices: dict[str, Choice]  # whatever was sampled beside those
    actions: Array  # [row, agent, action], encoded, as executed; zero for an absent agent
    rewards: Array  # [row, agent]: each agent's share, before any shaping
    bonuses: Array  # [row, agent]: what `observation_bonus` adds to it
    added_rewards: dict[str, Array]  # [row, agent]: those that the step itself gave, by name
    raw_rewards: Array  # [row, agent]: as the environment paid them
    terminated: Array  # [row, agent]
    truncated: Array  # [row, agent]
    ended: Array  # [row]: the episode is over
    needs_bootstrap: Array  # [row]: the next row cannot stand for what followed, so the next inputs have it
    deal: Deal | None = None
    costs: Array = None  # [row, agent, cost], under --cost-limit, and shared as the rewards are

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

    @classmethod
    def blank(cls, count: int, agents: int) -> "Episodes":
        shape = (count, agents)
        return cls(np.zeros(shape), np.zeros(shape, bool), np.zeros(count, int), np.full(count, None))

    def count(self, rows: Any, present: Array, rewards: Array, steps: Array = 1) -> None:
        """Add a step to those episodes in progress. With turns, an agent can be paid before it is present."""
        self.returns[rows] += rewards
        self.present[rows] |= present | (rewards != 0)
        self.lengths[rows] += steps

    def mean_returns_of(self, seats: np.ndarray | list[int]) -> np.ndarray:
        """[episode]: the mean over those of the agents that took part, or zero if none did."""
        return self.returns[:, seats].sum(1) / self.present[:, seats].sum(1).clip(1)

    def returns_of(self, seats: np.ndarray | list[int]) -> np.ndarray:
        """Only of the episodes in which any of those took part."""
        return self.mean_returns_of(seats)[self.present[:, seats].any(1)]

    def summaries(self, agents: list[str], scored: list[int]) -> Iterator[tuple[int, float, dict[str, float]]]:
        """Each one's length, the mean return of the `scored` seats, and the return of each agent that took part."""
        columns = self.lengths, self.mean_returns_of(scored), self.returns, self.present
        for length, mean, returns, present in zip(*map(np.ndarray.tolist, columns), strict=True):
            yield length, mean, dict(itertools.compress(zip(agents, returns, strict=True), present))


@dataclass
class Rollout:
    """A batch of experience. The four properties are what callbacks may rely on."""

    trajectory: Trajectory  # in tensors, on the device that collected it
    next_inputs: ActorInput  # what followed an episode's end, a truncation or a fragment's end
    episodes: Episodes  # those that finished
    steps: int  # environment steps, repeats included
    layout: ObservationLayout = field(repr=False)
    cut_short: bool = False  # whole episodes were asked for, and took too long
    filming_seconds: float = 0.0  # of the time that it took
    entries: Entries | None = None  # of the episodes, unless none has finished or a GPU played them
    # Copies whose earlier episodes were lost with their worker, so that this batch does not continue them.
    restarted: np.ndarray = field(default_factory=lambda: np.zeros(0, int))

    def __getstate__(self) -> dict[str, Any]:
        """It crosses between processes in numpy, which is pickled far sooner."""
        return vars(self) | in_numpy({"trajectory": self.trajectory, "next_inputs": self.next_inputs})

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, trajectory=state["trajectory"].to("cpu"), next_inputs=state["next_inputs"].to("cpu"))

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
        entries = [part.entries for part in parts if part.entries is not None]
        return cls(
            Trajectory.concatenate([part.trajectory for part in parts]),
            ActorInput.concatenate([part.next_inputs for part in parts]),
            Episodes.concatenate([part.episodes for part in parts]),
            sum(part.steps for part in parts),
            parts[0].layout,
            any(part.cut_short for part in parts),
            max(part.filming_seconds for part in parts),
            Entries.concatenate(entries) if entries else None,
        )


@dataclass
class BurnIn(Batch):
    """It comes with transitions that are the steps of `sequences` sequences, laid out as marl.policy.memory has it."""

    sequences: int
    inputs: ActorInput  # the steps before each sequence, which only warm a state up
    later_steps: Array  # [sample]: how many steps further on is the sample that its next input follows

    @property
    def last_rows(self) -> Array:
        """[sample]: the row of that sample."""
        return torch.arange(len(self.later_steps), device=self.later_steps.device) + self.sequences * self.later_steps


@dataclass
class Transitions(Batch):
    inputs: ActorInput
    actions: Array  # [sample, agent, action]
    rewards: Array  # [sample, n_step, agent]
    bonuses: Array  # [sample, n_step, agent]
    # [sample, n_step, agent], by name. The first step's are zero: they come with its choices, and not its action.
    added_rewards: dict[str, Array]
    acted: Array  # [sample, n_step, agent]: the agent took that step, and the sample reaches that far
    counted: Array  # [sample, n_step, agent]: and the agent has been there since the first
    next_inputs: ActorInput  # after the last step that the sample reaches
    bootstraps: Array  # [sample, agent]: the agent has a future there, real or cut off by a time limit
    truncated: Array  # [sample, agent]: cut off
    burn_in: BurnIn | None = None
    costs: Array = None  # [sample, n_step, agent, cost]

    @property
    def alive(self) -> Array:
        return self.inputs.alive
