"""What a network carries from one decision to the next.

A state has a row for each sequence. The rows that go with it are whole time steps, one after another: row
`t * sequences + s` is step t of sequence s. So acting is a sequence of one step, and losses only ever see rows.
"""

from typing import TypeAlias

import torch
from torch import Tensor, nn

from marl.batches import Array
from marl.policy.groups import AgentGroups, GroupLinear

State: TypeAlias = dict[str, Array]  # each [sequence, agent, ...]; empty where there is nothing to carry

_REMEMBERING = 2.0  # the update gate's first bias: a unit then keeps 88% a step, so a distant cue still has a gradient


class GRU(nn.Module):
    """Cho et al. (2014), arXiv:1406.1078, with torch's equations and weights for each group."""

    def __init__(self, groups: AgentGroups, inputs: int, size: int) -> None:
        super().__init__()
        self.size = size
        self.from_input = GroupLinear(groups, inputs, 3 * size, gain=1.0)  # reset, update, candidate
        self.from_hidden = GroupLinear(groups, size, 3 * size, gain=1.0)
        nn.init.constant_(self.from_input.bias.view(-1, 3, size)[:, 1], _REMEMBERING)

    def forward(self, inputs: Tensor, continues: Tensor, hidden: Tensor, waiting: Tensor) -> Tensor:
        """The hidden state after each row. It is zeroed where a row continues none, and stands still while waiting."""
        parts, after, sequences = [2 * self.size, self.size], [], len(hidden)
        columns = self.from_input(inputs), continues[..., None].float(), waiting[..., None]
        for given, kept, still in zip(*(each.split(sequences) for each in columns), strict=True):
            hidden = hidden * kept
            (gates, candidate), (own_gates, own) = given.split(parts, -1), self.from_hidden(hidden).split(parts, -1)
            reset, update = (gates + own_gates).sigmoid().chunk(2, -1)
            hidden = torch.lerp(torch.addcmul(candidate, reset, own).tanh(), hidden, update.masked_fill(still, 1))
            after.append(hidden)
        return torch.cat(after) if len(after) > 1 else hidden


def recalled(embeddings: Tensor, earlier: Tensor, acts: Tensor) -> tuple[Tensor, Tensor]:
    """The `embeddings` [row, agent, 1, value] of an agent's last turns, newest first: before each row, and after."""
    states, sequences = [earlier], len(earlier)
    for embedding, moves in zip(embeddings.split(sequences), acts.split(sequences), strict=True):
        states.append(torch.cat([embedding, states[-1][:, :, :-1]], 2).where(moves[..., None, None], states[-1]))
    return torch.cat(states[:-1]), torch.cat(states[1:])
