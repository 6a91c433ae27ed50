"""Attention over a window of steps: an agent's own, and those that its neighbours share. Windows run newest first.

Mishra et al. (2018), A simple neural attentive meta-learner, arXiv:1707.03141
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from marl.policy.groups import AgentGroups, GroupLinear, Stacked
from marl.policy.negotiation.protocols import IMPOSSIBLE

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
        self.steps, self.inputs, self.size = steps, inputs, HEADS * max(1, hidden // 2 // HEADS)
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
        embedded, shape = self.embedded(windows).flatten(2, 3), windows.shape[2:4]
        parts, weights = attended(
            self.query(embeddings), self.keys(embedded), self.values(embedded), flags.flatten(2) > 0
        )
        return parts.unflatten(2, shape).sum(3), weights.unflatten(2, shape)
