"""Several policies for each team, of which one plays a whole episode. A rival must then do well against them all.

Lowe et al. (2017), Multi-agent actor-critic for mixed cooperative-competitive environments, arXiv:1706.02275
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from marl.policy.negotiation.protocols import Proposal


class Ensemble(nn.Module):
    """Its members are protocols with weights of their own. An agent's embedding starts with its member, one-hot.

    They all work on every row, so that shapes stay fixed. Only the one that plays there counts, and gets a gradient.
    """

    def __init__(self, members: list[Any]) -> None:
        super().__init__()
        self.members: Any = nn.ModuleList(members)
        self.proposed = members[0].proposed

    def propose(self, embeddings: Tensor) -> Proposal:
        proposals = [member.propose(embeddings) for member in self.members]
        z = self._playing(embeddings, (each.z for each in proposals))
        return Proposal(z, embeddings, self._playing(embeddings, (each.prepared for each in proposals)))

    def send(self, proposal: Proposal, squash: Callable[[Tensor], Tensor]) -> Tensor:
        return self._playing(proposal.embeddings, (member.send(proposal, squash) for member in self.members))

    def revise(self, proposal: Proposal, offer: Tensor, heard: Tensor, audible: Tensor, rate: Tensor) -> Proposal:
        revised = (member.revise(proposal, offer, heard, audible, rate).z for member in self.members)
        return replace(proposal, z=self._playing(proposal.embeddings, revised))

    def commit(self, proposal: Proposal) -> Tensor:
        return self._playing(proposal.embeddings, (member.commit(proposal) for member in self.members))

    def _playing(self, embeddings: Tensor, results: Iterable[Tensor]) -> Tensor:
        """Of each member's result [copy, agent, value], that of the one that plays."""
        return (torch.stack(list(results), 2) * embeddings[..., : len(self.members), None].detach()).sum(2)
