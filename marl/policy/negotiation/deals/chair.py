"""The networks with which a chair draws up its terms: first an action for each party, and then a price for that."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from marl.config.settings import PolicyConfig
from marl.envs.actions import ActionLayout
from marl.policy.distributions import one_hot_of_highest
from marl.policy.groups import AgentGroups, GroupLinear, GroupMLP
from marl.policy.negotiation.deals.terms import Terms
from marl.policy.negotiation.protocols import IMPOSSIBLE


class Draft(NamedTuple):
    terms: Terms  # gradients flow through its payments
    means: Tensor  # [row, agent, value]: the continuous part of its actions, before any noise
    score: Tensor  # [row]: what the chair expects of their discrete part, but for a constant


class Chair(nn.Module):
    """Every agent has one, and that of the agent in the chair counts. It knows no mask but its own."""

    in_use: Tensor
    exists: Tensor

    def __init__(self, groups: AgentGroups, config: PolicyConfig, layout: ActionLayout, known: int) -> None:
        super().__init__()
        agents = len(groups.agents)
        hidden = config.hidden
        self.seats = slice(None)  # of the agents that it acts for
        self._layout = layout
        self._most_payment = config.payments
        self.context = GroupLinear(groups, known + agents, hidden)
        self.planner = GroupMLP(groups, [hidden, hidden, agents * layout.width], last_gain=0.1)
        self.pricer = None
        if config.payments:
            self.pricer = GroupMLP(groups, [hidden + agents * layout.width, hidden, agents], last_gain=0.1)
        self.register_buffer("in_use", torch.as_tensor(layout.in_use).float(), persistent=False)
        self.register_buffer("exists", torch.as_tensor(layout.exists), persistent=False)

    def keep_only(self, agent: int, group: int) -> None:
        self.seats = slice(agent, agent + 1)

    def forward(
        self, known: Tensor, masks: Tensor, stakes: Tensor, is_chair: Tensor, is_party: Tensor, noise: Tensor | None
    ) -> Draft:
        """The first three have a row for each agent that it acts for, and the rest one for every agent.

        Any `noise`, [row, agent, action], is added to the values and to the scores of the choices.
        """
        layout = self._layout
        parties = is_party.float()[..., None]
        chairs = is_chair[:, self.seats, None].float()
        context = self.context(_beside(known, parties.flatten(1))).relu()
        plan = (self.planner(context) * chairs).sum(1).unflatten(1, (parties.shape[1], -1))
        means, scores = plan.split([layout.continuous, layout.width - layout.continuous], -1)
        means = means.tanh() * self.in_use * parties
        drawn = torch.cat([means, scores], -1).detach()
        drawn = drawn if noise is None else drawn + noise

        values = drawn[..., : layout.continuous].clamp(-1, 1) * self.in_use
        picks = self._picks(drawn, self.exists & (masks | ~is_chair[..., None, None])) if layout.heads else scores
        actions = torch.cat([values, picks], -1) * parties
        payments = torch.zeros_like(parties[..., 0])
        if self.pricer is not None:
            prices = (self.pricer(_beside(context, actions.flatten(1))) * (chairs * stakes[:, None])).sum(1)
            payments = self._balanced(prices, is_chair, is_party)
        return Draft(Terms(is_chair, is_party, actions, payments), means, (scores * picks * parties).sum((1, 2)))

    def _picks(self, drawn: Tensor, masks: Tensor) -> Tensor:
        scores = self._layout.one_hots(drawn).masked_fill(~masks, IMPOSSIBLE)
        return (self._layout.within_heads(one_hot_of_highest, scores) * masks).flatten(2)

    def _balanced(self, prices: Tensor, is_chair: Tensor, is_party: Tensor) -> Tensor:
        """Payments within the limit that add up to zero. The chair pays all the others, and shrinks them if it must."""
        others = (prices / self._most_payment).tanh() * (is_party & ~is_chair)
        total = others.sum(1, keepdim=True)
        return self._most_payment * ((others - total * is_chair) / total.abs().clamp(min=1))


def _beside(own: Tensor, common: Tensor) -> Tensor:
    """[row, agent, input] and [row, input] as one."""
    return torch.cat([own, common[:, None].expand(-1, own.shape[1], -1)], -1)
