"""One deal on each decision: who takes the chair, what it proposes, and whether that binds."""

import numpy as np
import torch
from torch import Tensor, nn

from marl.config.settings import PolicyConfig
from marl.envs.actions import ActionLayout
from marl.errors import UsageError
from marl.policy.encoders import Features
from marl.policy.groups import AgentGroups
from marl.policy.negotiation.channel import EXACT, Channel
from marl.policy.negotiation.deals.chair import Chair, Draft
from marl.policy.negotiation.deals.judge import Judge
from marl.policy.negotiation.deals.terms import Deal, Lots, Trial, allowed
from marl.policy.negotiation.topology import make_topology

MOST_AGENTS = 64
# How agents explore, at the start of training and at its end. It must fall, since a promise is worth less where later
# deals may be broken off.
LEFT_ALONE = (0.15, 0.02)  # the share of decisions with no deal, or they would forget how to act alone
TRIED = (0.4, 0.05)  # the share on which they accept varied terms, or they would never learn what those are worth
VARIED = (0.9, 0.2)  # there, the chance that a party's choices are random, and the deviation of its values
AT_RANDOM = 1e6  # noise that no score outweighs


class Dealer(nn.Module):
    """An agent decides from what it knows itself, and from the terms. Nothing else passes between agents."""

    identities: Tensor  # [agent, agent]: one-hot, so that agents which share weights know which clause is theirs
    exploring: Tensor  # the three figures above, as they are now
    explores: Tensor  # [agent] bool: false for an opponent, which deals as it does in use

    def __init__(self, groups: AgentGroups, config: PolicyConfig, layout: ActionLayout, known: int) -> None:
        super().__init__()
        agents = len(groups.agents)
        if not 2 <= agents <= MOST_AGENTS:
            raise UsageError(f"--deals needs from 2 to {MOST_AGENTS} agents, who must all accept, and not {agents}.")
        self.channel = Channel(config)
        self.topology = make_topology(config.topology, groups.as_one_team())
        self.chair = Chair(groups, config, layout, known + agents)
        self.judge = Judge(groups, config, layout, known + agents)
        self.bits = EXACT * (
            layout.width + 2
        )  # for each agent on each decision: its ticket, and its clause of the terms
        self.meets_opponents = False
        self._agents = agents
        self._layout = layout
        self._is_heard_by_all = config.topology == "full" and config.range is None
        self.register_buffer("identities", torch.eye(agents), persistent=False)
        self.register_buffer("exploring", torch.zeros(3))  # it is saved, so that it reaches workers with the weights
        self.register_buffer("explores", torch.ones(agents, dtype=torch.bool), persistent=False)
        self.follow(0)

    def keep_only(self, agent: int, group: int) -> None:
        self.identities = self.identities[agent, None]

    def follow(self, progress: float) -> None:
        for figure, (first, last) in zip(self.exploring, (LEFT_ALONE, TRIED, VARIED), strict=True):
            figure.fill_(last + (first - last) * (1 - progress) ** 2)

    def freeze(self, is_frozen: Tensor) -> None:
        """Those agents, [agent] bool, no longer learn."""
        self.explores &= ~is_frozen
        self.meets_opponents = True
        self.settle_manners()

    def settle_manners(self) -> None:
        """Learners hold out only among themselves, since a refusal would teach a frozen agent nothing.

        Call this again after they have taken over other weights.
        """
        self.judge.set_holding_out(self.explores, not self.meets_opponents)

    def draw_lots(self, rows: int, rng: np.random.Generator, deterministic: bool) -> Lots:
        """In numpy. The chair is drawn, and offers are lost, even in deterministic play."""
        shape = (rows, self._agents)
        tickets = rng.random(shape, np.float32)
        delivered = self.channel.draw_deliveries(shape, 2, rng).all(-1)  # the terms, and the vote
        if deterministic:
            return Lots(tickets, delivered)
        return Lots(tickets, delivered, rng.random((rows, 1), np.float32), self.draw_trial(rows, rng))

    def draw_trial(self, rows: int, rng: np.random.Generator) -> Trial:
        shape = (rows, self._agents)
        return Trial(rng.standard_normal((*shape, self._layout.width), np.float32), rng.random((*shape, 1), np.float32))

    def forward(self, known: Tensor, seen: Features, lots: Lots) -> Deal:
        """`known` is as `with_identities` gives it."""
        is_chair, is_party = self.seated(seen, lots.tickets)
        delivered = lots.delivered
        noise = None
        if lots.trial is not None:
            left_alone, tried, _ = self.exploring.unbind()
            delivered = delivered & (lots.whim >= left_alone)
            is_trying = (lots.whim > 1 - tried) & self.explores
            noise = self.noise_of(lots.trial) * (is_trying & is_chair).any(1)[:, None, None]
        terms = self.draft(known, seen.masks, is_chair, is_party, noise).terms

        is_willing = self.judge.margins(known, terms) > 0
        if lots.trial is not None:
            is_willing = is_willing | is_trying
        delivered = is_party & (delivered | is_chair)
        is_allowed = is_party & allowed(self._layout, terms.actions, seen.masks, seen.waiting)
        accepts = delivered & is_allowed & is_willing
        binds = accepts.sum(1, keepdim=True) == is_party.sum(1, keepdim=True).clamp(min=2)
        return Deal(is_chair, is_party, terms.actions, terms.payments, delivered, is_allowed, accepts, is_party & binds)

    def with_identities(self, known: Tensor) -> Tensor:
        return torch.cat([known, self.identities.expand(len(known), -1, -1)], -1)

    def draft(self, known: Tensor, masks: Tensor, is_chair: Tensor, is_party: Tensor, noise: Tensor | None) -> Draft:
        return self.chair(known, masks, self.judge.stakes.scale, is_chair, is_party, noise)

    def noise_of(self, trial: Trial) -> Tensor:
        """[row, agent, action]"""
        varied = self.exploring[2]
        values, scores = trial.normal.split([self._layout.continuous, self._layout.width - self._layout.continuous], -1)
        return torch.cat([values * varied, scores * (AT_RANDOM * (trial.uniform < varied))], -1)

    def seated(self, seen: Features, tickets: Tensor) -> tuple[Tensor, Tensor]:
        """Who is in the chair, and who is a party: each [row, agent] bool."""
        chair = tickets.where(seen.alive, -1).argmax(1, keepdim=True)
        is_chair = seen.alive & (torch.arange(self._agents, device=chair.device) == chair)
        if self._is_heard_by_all:
            return is_chair, seen.alive | is_chair
        heard = self.channel.in_range(self.topology(seen.alive, seen.positions), seen.positions, seen.positions)
        hears_the_chair = (heard.audible & (heard.index == chair[..., None])).any(2)
        return is_chair, is_chair | (seen.alive & hears_the_chair)
