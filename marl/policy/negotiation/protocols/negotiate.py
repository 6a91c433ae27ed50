"""Our protocol: propose, hear the neighbours' offers, revise."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from marl.config.settings import PolicyConfig
from marl.policy.groups import AgentGroups, GroupLinear, GroupMLP, PerGroup
from marl.policy.negotiation.protocols import IMPOSSIBLE, Proposal, Shape


@dataclass(frozen=True)
class Sizes:
    context: int
    offer: int  # the proposal, then the message
    heard: int  # an offer, any shared embeddings and, between teams, 1 for a rival
    neighbours: int


class Negotiate(nn.Module):
    """An agent offers its proposed action with a message, and blends in a revision at each round's rate."""

    name = "negotiate"
    least_message = 0

    def __init__(self, groups: AgentGroups, config: PolicyConfig, shape: Shape) -> None:
        super().__init__()
        self.proposed = shape.actions
        self.revises = config.rounds > 0
        embeddings = shape.embeddings
        parts = [shape.actions, config.message_size * self.revises]
        hidden = config.hidden
        offer = sum(parts)
        # Actions start near the middle of their range. Messages start loud, so that listening pays at once.
        gain = torch.tensor([0.1, 1.0]).repeat_interleave(torch.tensor(parts))

        self.context = GroupLinear(groups, embeddings, hidden)
        self.proposer = (
            GroupMLP(groups, [hidden, hidden, offer], gain)
            if config.proposer is None
            else PerGroup(groups, "proposer", config.proposer, [(hidden, offer)] * len(groups), offer)
        )
        if self.revises:
            sizes = Sizes(hidden, offer, offer + shape.shared, shape.slots)
            self.reviser = (
                (OrderedReviser if shape.ordered else AttentiveReviser)(groups, sizes, gain)
                if config.reviser is None
                else OwnReviser(groups, "reviser", config.reviser, [(sizes,)] * len(groups), offer)
            )

    def propose(self, embeddings: Tensor) -> Proposal:
        context = self.context(embeddings).relu()
        return Proposal(self.proposer(context), embeddings, self.reviser.prepare(context) if self.revises else context)

    def send(self, proposal: Proposal, squash: Callable[[Tensor], Tensor]) -> Tensor:
        return squash(proposal.z)

    def revise(self, proposal: Proposal, offer: Tensor, heard: Tensor, audible: Tensor, rate: Tensor) -> Proposal:
        revision = self.reviser(proposal.prepared, offer, heard, audible, rate)
        return replace(proposal, z=torch.lerp(proposal.z, revision, rate / (1 + rate)))

    def commit(self, proposal: Proposal) -> Tensor:
        return proposal.z[..., : self.proposed].contiguous()  # or all that follows would stride over the messages


class OrderedReviser(nn.Module):
    """Reads its neighbours side by side, so it knows left from right."""

    def __init__(self, groups: AgentGroups, sizes: Sizes, gain: Tensor) -> None:
        super().__init__()
        self.prepare = GroupLinear(groups, sizes.context, sizes.context, gain=1.0)
        self.listen = GroupLinear(groups, sizes.offer + sizes.neighbours * (sizes.heard + 1) + 1, sizes.context)
        self.answer = GroupLinear(groups, sizes.context, sizes.offer, gain)

    def forward(self, prepared: Tensor, offer: Tensor, heard: Tensor, audible: Tensor, rate: Tensor) -> Tensor:
        news = torch.cat([offer, heard.flatten(2), audible.float(), rate], -1)
        return self.answer((prepared + self.listen(news)).relu_())


class AttentiveReviser(nn.Module):
    """Compares each offer with its own, then pools the comparisons, so their order cannot matter."""

    def __init__(self, groups: AgentGroups, sizes: Sizes, gain: Tensor) -> None:
        super().__init__()
        self._widths = [sizes.context, sizes.context // 2]  # of its own layer, and of a comparison
        self.prepare = GroupLinear(groups, sizes.context, sum(self._widths), gain=1.0)
        self.reflect = GroupLinear(groups, sizes.offer + 1, sum(self._widths), gain=1.0)
        self.compare = GroupLinear(groups, sizes.heard, self._widths[1])
        self.attend = GroupLinear(groups, self._widths[1], 1, gain=0.1)
        self.listen = GroupLinear(groups, self._widths[1], sizes.context, gain=1.0)
        self.answer = GroupLinear(groups, sizes.context, sizes.offer, gain)

    def forward(self, prepared: Tensor, offer: Tensor, heard: Tensor, audible: Tensor, rate: Tensor) -> Tensor:
        own, query = (prepared + self.reflect(torch.cat([offer, rate], -1))).split(self._widths, -1)
        pairs = (query[:, :, None] + self.compare(heard)).relu_()  # [copy, agent, slot, feature]
        weights = audible[..., None].float()
        if heard.shape[2] > 1:
            weights = weights * self.attend(pairs).masked_fill(~audible[..., None], IMPOSSIBLE).softmax(2)
        return self.answer((own + self.listen((weights * pairs).sum(2))).relu_())


class OwnReviser(PerGroup):
    def prepare(self, context: Tensor) -> Tensor:
        return context
