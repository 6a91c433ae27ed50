"""What replay hands to an update."""

from dataclasses import dataclass, replace

import numpy as np

from marl.batches import Array, Batch
from marl.policy.inputs import ActorInput


@dataclass
class BurnIn(Batch):
    """It comes with transitions that are the steps of `sequences` sequences, laid out as marl.policy.memory has it."""

    sequences: int
    inputs: ActorInput  # the steps before each sequence, which only warm a state up
    last_rows: Array  # [sample]: the sample that its next input follows


@dataclass
class Transitions(Batch):
    inputs: ActorInput
    actions: Array  # [sample, agent, action]
    rewards: Array  # [sample, n_step, agent]
    bonuses: Array  # [sample, n_step, agent]
    acted: Array  # [sample, n_step, agent]: the agent took that step, and the sample reaches that far
    counted: Array  # [sample, n_step, agent]: and the agent has been there since the first
    next_inputs: ActorInput  # after the last step that the sample reaches
    bootstraps: Array  # [sample, agent]: the agent has a future there, real or cut off by a time limit
    truncated: Array  # [sample, agent]: cut off
    burn_in: BurnIn | None = None

    @property
    def alive(self) -> Array:
        return self.inputs.alive

    def pieces(self, most: int) -> list["Transitions"]:
        """Of about equal sizes, and no more than `most` rows unless one sequence has more."""
        rows, burn_in = len(self.actions), self.burn_in
        sequences = rows if burn_in is None else burn_in.sequences
        count = -(-sequences // max(1, most // (rows // sequences)))
        if count == 1:
            return [self]
        pieces = []
        for own in np.array_split(np.arange(sequences), count):
            picked = np.arange(rows).reshape(-1, sequences)[:, own].ravel()
            pieces.append(replace(self, burn_in=None)[picked])
            if burn_in is not None:
                before = np.arange(len(burn_in.inputs.alive)).reshape(-1, sequences)[:, own].ravel()
                steps, columns = burn_in.last_rows[picked] // sequences, burn_in.last_rows[picked] % sequences
                pieces[-1].burn_in = BurnIn(len(own), burn_in.inputs[before], steps * len(own) + columns - int(own[0]))
        return pieces
