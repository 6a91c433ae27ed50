"""How a network reads its past: a GRU, or attention over a window of steps, newest first.

A state has a row for each sequence. The rows that go with it are whole time steps, one after another: row
`t * sequences + s` is step t of sequence s. So acting is a sequence of one step, and losses only ever see rows.

Attention  Mishra et al. (2018), A simple neural attentive meta-learner, arXiv:1707.03141
"""

from typing import TypeAlias

import torch
from torch import Tensor, nn
from torch.nn import functional

from marl.batches import Array
from marl.policy.groups import AgentGroups, GroupLinear, Stacked
from marl.policy.negotiation.protocols import IMPOSSIBLE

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
        parts = [2 * self.size, self.size]
        after = []
        sequences = len(hidden)
        columns = self.from_input(inputs), continues[..., None].float(), waiting[..., None]
        for given, kept, still in zip(*(each.split(sequences) for each in columns), strict=True):
            hidden = hidden * kept
            gates, candidate = given.split(parts, -1)
            own_gates, own = self.from_hidden(hidden).split(parts, -1)
            reset, update = (gates + own_gates).sigmoid().chunk(2, -1)
            hidden = torch.lerp(torch.addcmul(candidate, reset, own).tanh(), hidden, update.masked_fill(still, 1))
            after.append(hidden)
        return torch.cat(after) if len(after) > 1 else hidden


def recalled(embeddings: Tensor, earlier: Tensor, acts: Tensor) -> tuple[Tensor, Tensor]:
    """The `embeddings` [row, agent, 1, value] of an agent's last turns, newest first: before each row, and after."""
    states = [earlier]
    sequences = len(earlier)
    for embedding, moves in zip(embeddings.split(sequences), acts.split(sequences), strict=True):
        states.append(torch.cat([embedding, states[-1][:, :, :-1]], 2).where(moves[..., None, None], states[-1]))
    return torch.cat(states[:-1]), torch.cat(states[1:])


HEADS = 2


def attended(query: Tensor, keys: Tensor, values: Tensor, filled: Tensor) -> tuple[Tensor, Tensor]:
    """Each step's weighted value, [row, agent, step, unit], and the heads' mean weight of it. `query` has no step."""
    scores = (query[:, :, None] * keys).unflatten(-1, (HEADS, -1)).sum(-1) * (HEADS / keys.shape[-1]) ** 0.5
    weights = scores.masked_fill(~filled[..., None], IMPOSSIBLE).softmax(2) * filled[..., None].float()
    return (weights[..., None] * values.unflatten(-1, (HEADS, -1))).flatten(-2), weights.mean(-1)


class _Steps(Stacked):
    """Embeds each step with its age."""

    def __init__(self, groups: AgentGroups, steps: int, inputs: int, hidden: int) -> None:
        super().__init__(groups)
        self.steps = steps
        self.inputs = inputs
        self.size = HEADS * max(1, hidden // 2 // HEADS)
        self.ages = nn.Parameter(0.3 * torch.randn(self.groups, steps * self.size))
        self.embed = GroupLinear(groups, inputs, self.size)
        self.keys, self.values = (GroupLinear(groups, self.size, self.size, gain=1.0) for _ in range(2))

    def embedded(self, windows: Tensor) -> Tensor:
        """[row, agent, ..., step, input] to [row, agent, ..., step, unit]"""
        ages = self.ages.index_select(0, self.group_of).view(-1, *[1] * (windows.ndim - 4), self.steps, self.size)
        return (self.embed(windows) + ages).relu()


class Attention(_Steps):
    """Gated, dilated causal convolutions make the keys and the query.

    A value is of its own step alone. Were it convolved too, a weight would not say which step was read.
    """

    def __init__(self, groups: AgentGroups, steps: int, inputs: int, hidden: int) -> None:
        super().__init__(groups, steps, inputs, hidden)
        layers = (steps - 1).bit_length()  # each reaches twice as far, and the last spans the window
        self.convolutions = nn.ModuleList(GroupLinear(groups, 2 * self.size, 2 * self.size, 1.0) for _ in range(layers))
        self.query = GroupLinear(groups, self.size, self.size, gain=0.3)

    def forward(self, window: Tensor, filled: Tensor) -> tuple[Tensor, Tensor]:
        """What is read from [row, agent, step, input], and the weight of each step."""
        embedded = self.embedded(window)
        mixed = self.convolved(embedded, filled)
        parts, weights = attended(self.query(mixed[:, :, 0]), self.keys(mixed), self.values(embedded), filled)
        return parts.sum(2), weights

    def convolved(self, steps: Tensor, filled: Tensor) -> Tensor:
        kept = filled[..., None].float()
        for layer, convolution in enumerate(self.convolutions):
            earlier = functional.pad((steps * kept)[:, :, 2**layer :], (0, 0, 0, 2**layer))
            candidate, gate = convolution(torch.cat([steps, earlier], -1)).chunk(2, -1)
            steps = torch.addcmul(steps, candidate.tanh(), gate.sigmoid())
        return steps


class NeighbourAttention(_Steps):
    """One attention over all the steps of all the windows that have arrived."""

    def __init__(self, groups: AgentGroups, steps: int, inputs: int, hidden: int, embeddings: int) -> None:
        super().__init__(groups, steps, inputs, hidden)
        self.width = steps * (inputs + 1)  # of a window as it is sent
        self.query = GroupLinear(groups, embeddings, self.size, gain=0.3)

    @staticmethod
    def packed(window: Tensor, filled: Tensor) -> Tensor:
        """A step ends with 1 if it is filled and -1 if not, which even one bit tells apart."""
        return torch.cat([window, 2 * filled[..., None].float() - 1], -1).flatten(2)

    def forward(self, embeddings: Tensor, heard: Tensor) -> tuple[Tensor, Tensor]:
        """What is read from each of [row, agent, slot, value], and the weights [row, agent, slot, step]."""
        windows, flags = heard.unflatten(-1, (self.steps, -1)).split([self.inputs, 1], -1)
        embedded = self.embedded(windows).flatten(2, 3)
        shape = windows.shape[2:4]
        parts, weights = attended(
            self.query(embeddings), self.keys(embedded), self.values(embedded), flags.flatten(2) > 0
        )
        return parts.unflatten(2, shape).sum(3), weights.unflatten(2, shape)
