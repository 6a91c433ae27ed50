"""Protocols that send learned messages and no proposal. Each is as deep as Negotiate, and has --message-size values.

CommNet  Sukhbaatar et al. (2016), Learning multiagent communication with backpropagation, arXiv:1605.07736
TarMAC   Das et al. (2019), TarMAC: targeted multi-agent communication, arXiv:1810.11187
"""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor, nn

from marl.config.settings import PolicyConfig
from marl.policy.groups import AgentGroups, GroupLinear
from marl.policy.negotiation.protocols import IMPOSSIBLE, Proposal, Shape


class _Messages(nn.Module):
    """h = relu(W [h, c, whether anything arrived] + h0), where c is what a subclass makes of the messages."""

    proposed = 0

    def __init__(self, groups: AgentGroups, config: PolicyConfig, shape: Shape, pooled: int) -> None:
        super().__init__()
        hidden = config.hidden
        self.context = GroupLinear(groups, shape.embeddings, hidden)
        self.first = GroupLinear(groups, hidden, hidden)
        self.decoder = GroupLinear(groups, hidden, shape.actions, gain=0.1)
        if config.rounds:
            self.speak = GroupLinear(groups, hidden, config.message_size, gain=1.0)
            self.think = GroupLinear(groups, hidden, hidden, gain=1.0)
            self.listen = GroupLinear(groups, pooled + 1, hidden)

    def propose(self, embeddings: Tensor) -> Proposal:
        first = self.first(self.context(embeddings).relu()).relu()
        return Proposal(first, embeddings, first)

    def send(self, proposal: Proposal, squash: Callable[[Tensor], Tensor]) -> Tensor:
        return self.speak(proposal.z).tanh()

    def revise(self, proposal: Proposal, offer: Tensor, heard: Tensor, audible: Tensor, rate: Tensor) -> Proposal:
        news = torch.cat([self.pool(proposal.z, heard, audible), audible.any(2, keepdim=True).float()], -1)
        return replace(proposal, z=(self.think(proposal.z) + self.listen(news) + proposal.prepared).relu())

    def commit(self, proposal: Proposal) -> Tensor:
        return self.decoder(proposal.z)

    def pool(self, hidden: Tensor, heard: Tensor, audible: Tensor) -> Tensor:
        """[copy, agent, slot, value] to [copy, agent, value]. Zeros if nothing arrived."""
        raise NotImplementedError


class CommNet(_Messages):
    """c is the mean of the messages that arrived."""

    name = "commnet"
    least_message = 1

    def __init__(self, groups: AgentGroups, config: PolicyConfig, shape: Shape) -> None:
        super().__init__(groups, config, shape, config.message_size + shape.shared)

    def pool(self, hidden: Tensor, heard: Tensor, audible: Tensor) -> Tensor:
        return heard.sum(2) / audible.float().sum(2, keepdim=True).clamp(min=1)


class TarMAC(_Messages):
    """A message is a key k and a value v, one to two. c = sum of softmax(q . k / sqrt(d)) v, for the listener's q."""

    name = "tarmac"
    least_message = 2

    def __init__(self, groups: AgentGroups, config: PolicyConfig, shape: Shape) -> None:
        self._key = max(1, config.message_size // 3)
        super().__init__(groups, config, shape, config.message_size - self._key + shape.shared)
        if config.rounds:
            self.query = GroupLinear(groups, config.hidden, self._key, gain=1.0)

    def pool(self, hidden: Tensor, heard: Tensor, audible: Tensor) -> Tensor:
        keys, values = heard.split([self._key, heard.shape[-1] - self._key], -1)
        scores = (keys * self.query(hidden)[:, :, None]).sum(-1) / self._key**0.5
        return (scores.masked_fill(~audible, IMPOSSIBLE).softmax(2)[..., None] * values).sum(2)
