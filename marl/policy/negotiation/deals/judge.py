"""How a party weighs terms. It predicts what they are worth to it, and accepts if that and its payment are enough."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from marl.config.settings import PolicyConfig
from marl.envs.actions import ActionLayout
from marl.policy.groups import AgentGroups, GroupLinear, GroupMLP, Stacked
from marl.policy.negotiation.deals.terms import Terms
from marl.policy.normaliser import RewardScale

# A party holds out for what it usually gets, less this much of its stakes. If it took any gain over acting alone, every
# chair would learn to ride free on the others, or to keep nearly all for itself.
SLACK = 0.6


class Worths(NamedTuple):
    """Each is [row, agent], in units of the agent's stakes."""

    usual: Tensor  # the advantage that it expects before it knows of any terms. That is its critic's error
    of_terms: Tensor  # what those actions would add to that
    alone: Tensor  # and what having no deal would


class Judge(Stacked):
    def __init__(self, groups: AgentGroups, config: PolicyConfig, layout: ActionLayout, known: int) -> None:
        super().__init__(groups)
        hidden = config.hidden
        clauses = len(groups.agents) * (layout.width + 2)
        self.seats = slice(None)  # of the agents that it acts for
        self.context = GroupLinear(groups, known, hidden)
        # What each clause is worth by itself is learned far sooner as a product than by a network that reads it.
        self.apart = GroupMLP(groups, [hidden, hidden, 2 + clauses], last_gain=0.1)
        self.together = GroupMLP(groups, [hidden + clauses, hidden, 1], last_gain=0.1)
        self.stakes = RewardScale(groups)  # of its advantages
        # It is a parameter so that it goes wherever the agent's weights do.
        self.holds_out = nn.Parameter(torch.ones(len(groups)), requires_grad=False)

    def keep_only(self, agent: int, group: int) -> None:
        super().keep_only(agent, group)
        self.seats = slice(agent, agent + 1)

    @torch.no_grad()
    def set_holding_out(self, agents: Tensor, holds_out: bool) -> None:
        """For those `agents`, [agent] bool."""
        is_theirs = torch.zeros_like(self.holds_out).index_add(0, self.group_of, agents.float()) > 0  # [group]
        self.holds_out.masked_fill_(is_theirs, float(holds_out))

    def forward(self, known: Tensor, terms: Terms) -> Worths:
        clauses = torch.cat([terms.actions, torch.stack([terms.is_chair, terms.is_party], -1).float()], -1)
        clauses = clauses.flatten(1)[:, None].expand(-1, known.shape[1], -1)
        context = self.context(known).relu()
        usual, alone, slopes = self.apart(context).split([1, 1, clauses.shape[2]], -1)
        together = self.together(torch.cat([context, clauses], -1))
        return Worths(usual[..., 0], (slopes * clauses).sum(-1) + together[..., 0], alone[..., 0])

    def margins(self, known: Tensor, terms: Terms) -> Tensor:
        """[row, agent]: by how much the terms are better than the least that it would accept."""
        with torch.no_grad():  # no chair may teach a party what to think
            worths = self(known, terms)
            holds_out = self.holds_out.index_select(0, self.group_of) * ~terms.is_chair[:, self.seats]
            least = worths.alone + holds_out * (-SLACK - worths.alone).relu()
        return worths.of_terms - least + terms.payments[:, self.seats] / self.stakes.scale
