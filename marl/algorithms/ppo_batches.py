"""What PPO's updates read of a rollout, and the minibatches that they take of it."""

from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from marl.algorithms.choices import Credit
from marl.algorithms.dealing import Dealings
from marl.batches import Batch, as_tensors, map_arrays, take
from marl.capture import rounded_up
from marl.nn import Noise
from marl.policy.encoders import Features
from marl.policy.memory import State
from marl.rollout.rollout import PADDING


@dataclass
class PPOBatch(Batch):
    """A rollout, reduced to what the updates read."""

    features: Features
    noise: Noise
    samples: Tensor  # [row, agent, action]
    log_probs: Tensor  # [row, agent], under the policy that acted
    advantages: Tensor  # [row, agent], standardised within each team
    returns: Tensor  # [row, agent], in the critic's units
    credits: dict[str, Credit]  # the same for each named choice
    state: State  # the actor's, before each row; in a minibatch, before each sequence
    critic_state: State  # likewise
    dealings: Dealings | None = None


@dataclass
class PPOMinibatch:
    batch: PPOBatch
    rows: np.ndarray  # [sequence, step]
    is_padded: bool  # rollouts of whole episodes come in every size, and padding keeps their captures few

    @property
    def shape(self) -> tuple[int, ...]:
        return self.rows.shape

    def rows_of(self, sequences: slice) -> np.ndarray:
        """The rollout's rows in a micro-batch, step by step, and PADDING where it has none."""
        table = self.rows[sequences]
        if self.is_padded and (missing := rounded_up(len(table)) - len(table)):
            table = np.concatenate([table, np.full((missing, table.shape[1]), PADDING)])
        return table.T.ravel()

    def micro_batch(self, sequences: slice) -> tuple[PPOBatch]:
        batch = self.batch
        rows = self.rows_of(sequences)
        if isinstance(batch.samples, Tensor):
            rows = as_tensors(rows, batch.samples.device)
        picked = replace(batch, state={}, critic_state={})[rows]
        picked.features.alive &= (rows != PADDING)[:, None]  # nobody is alive in the padding, so it adds nothing
        states = batch.state, batch.critic_state
        first_rows = rows[: len(rows) // self.rows.shape[1]]
        picked.state, picked.critic_state = map_arrays(lambda part: take(part, first_rows), states)
        return (picked,)
