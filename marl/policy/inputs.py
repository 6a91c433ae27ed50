"""What an actor decides from: what each agent observes now, and its last few steps."""

from dataclasses import dataclass, replace

import numpy as np

from marl.batches import Array, Batch
from marl.envs.spec import EnvSpec, Observation


@dataclass
class History(Batch):
    """Each is [copy, agent, depth, ...], newest first. Where an entry is not `filled`, what it holds means nothing.

    An entry is a turn of the agent's own, with all that it has been paid from then until its next.
    """

    leaves: tuple[Array, ...]  # of the observation, without its pictures
    actions: Array  # encoded, as executed
    rewards: Array  # the agent's share
    filled: Array

    @classmethod
    def empty(cls, spec: EnvSpec, copies: int, depth: int) -> "History":
        shape = (copies, len(spec.agents), depth)
        actions = np.zeros((*shape, spec.layout.width), np.float32)
        rewards = np.zeros(shape, np.float32)
        layout = spec.observation_layout
        leaves = tuple(np.zeros((*shape, *slot.shape), slot.dtype) for slot in layout.slots[: layout.remembered])
        return cls(leaves, actions, rewards, np.zeros(shape, bool))


@dataclass
class ActorInput(Observation):
    history: History
    continues: Array  # [copy, agent] bool: the agent took part in the decision before. If not, it has no past
    member: Array = None  # [copy, agent, member], one-hot: which of its team's --ensemble plays this episode

    @classmethod
    def of(cls, seen: Observation, history: History, continues: Array, member: Array = None) -> "ActorInput":
        rest = seen.positions, seen.global_state, seen.waiting
        return cls(seen.leaves, seen.alive, seen.masks, *rest, history, continues, member)

    @classmethod
    def blank(cls, spec: EnvSpec, copies: int, depth: int) -> "ActorInput":
        """With every agent absent."""
        seen = spec.blank(copies)
        return cls.of(seen, History.empty(spec, copies, depth), seen.alive.copy())

    def as_if_staying(self, truncated: Array) -> "ActorInput":
        """With the agents that a time limit has just stopped still there, so that they can be valued."""
        return replace(self, alive=self.alive | truncated)

    def with_no_more_past(self, filled: Array, continues: Array, truncated: Array) -> "ActorInput":
        """For what follows a decision whose input had that much past.

        Where episodes are no longer than a history, only a `truncated` agent's last input is ever so full. No critic
        trains on that kind of input, so its value would be a wild guess that depends on the action just taken.
        """
        history = replace(self.history, filled=self.history.filled & (filled | ~truncated[..., None]))
        return replace(self, history=history, continues=self.continues & (continues | ~truncated))
