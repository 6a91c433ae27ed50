"""How agents learn to deal, each from its own return.

A party learns what terms are worth to it from the advantages that followed them. A chair then rehearses: it puts
terms to the others as they now judge, and learns which of them would bind and gain it the most.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor
from torch.nn import functional

from marl.algorithms.losses import live_mean, squared_error
from marl.batches import Batch
from marl.nn import Actor
from marl.policy.encoders import Features
from marl.policy.negotiation.deals.dealer import Dealer
from marl.policy.negotiation.deals.terms import PAYMENT, Terms, Trial, allowed
from marl.rollout.rollout import Trajectory

# A party is taken to accept with the chance sigmoid(margin / doubt). The doubt falls over the budget.
DOUBT = (0.2, 0.04)
LEAST_GUIDANCE = 0.2  # of prices. Without any, one that had slipped too low would never find its way back
SHORTFALL_COST = 3.0  # of each unit by which a party's margin is below zero, in the guide to prices


@dataclass
class Dealings(Batch):
    """What the losses read of a rollout."""

    played: Terms  # a deal that bound, or else what the agents did alone, with no chair and no payments
    is_bound: Tensor  # [row, agent] bool
    advantages: Tensor  # [row, agent], in units of the stakes
    tickets: Tensor  # [row, agent]
    rehearsals: tuple[Trial, Trial]


class Prospects(NamedTuple):
    """What a chair can expect of its terms, [row]. Each has a guide, which fades over the budget."""

    for_prices: Tensor
    for_actions: Tensor


def dealings_of(actor: Actor, trajectory: Trajectory, advantages: Tensor, rng: np.random.Generator) -> Dealings:
    """The `advantages` [row, agent] are in the units of the rewards."""
    dealer: Dealer = actor.network.dealer
    deal = trajectory.deal
    assert deal is not None and trajectory.noise.lots is not None
    binds = deal.is_bound.any(1, keepdim=True)
    played = Terms(
        is_chair=deal.is_chair & binds,
        is_party=deal.is_bound | (trajectory.inputs.alive & ~binds),
        actions=deal.actions.where(binds[..., None], trajectory.actions),
        payments=trajectory.added_rewards[PAYMENT],
    )
    first, second = (dealer.draw_trial(len(binds), rng).to(binds.device) for _ in range(2))
    return Dealings(
        played, deal.is_bound, advantages / dealer.judge.stakes.scale, trajectory.noise.lots.tickets, (first, second)
    )


def judging_loss(actor: Actor, known: Tensor, seen: Features, dealings: Dealings) -> Tensor:
    """Squared errors: of the usual advantage, and of what the actions played and the lack of a deal added to that."""
    judge = actor.network.dealer.judge
    worths = judge(known, dealings.played)
    learns = seen.alive & actor.learning
    took_part = learns & dealings.played.is_party
    added = dealings.advantages - worths.usual.detach() - dealings.played.payments / judge.stakes.scale
    return (
        squared_error(worths.usual, dealings.advantages, learns)
        + squared_error(worths.of_terms, added, took_part)
        + squared_error(worths.alone, added, took_part & ~dealings.is_bound)
    )


def chairing_loss(actor: Actor, known: Tensor, seen: Features, dealings: Dealings, progress: Tensor) -> Tensor:
    """From two rehearsals of each decision, with terms that are varied at random."""
    dealer: Dealer = actor.network.dealer
    is_chair, is_party = dealer.seated(seen, dealings.tickets)
    first, second = (
        dealer.draft(known, seen.masks, is_chair, is_party, dealer.noise_of(each)) for each in dealings.rehearsals
    )
    of_first, of_second = (_prospects(actor, known, seen, draft.terms, progress) for draft in (first, second))
    lead = (of_first.for_actions - of_second.for_actions).detach()  # [row]

    # Prices climb their slope, values move towards those of the better terms, and scores learn the lead itself.
    continuous = actor.spec.layout.continuous
    apart = (first.terms.actions - second.terms.actions)[..., :continuous] / (2 * dealer.exploring[2] ** 2)
    loss = -(of_first.for_prices + of_second.for_prices) / 2
    loss = loss - lead * (apart * first.means).sum((1, 2))
    loss = loss + (first.score - second.score - lead).square()
    return live_mean(loss, (is_chair & actor.learning).any(1) & (is_party.sum(1) > 1))


def _prospects(actor: Actor, known: Tensor, seen: Features, terms: Terms, progress: Tensor) -> Prospects:
    """The chair's margin, times the chance that the others accept.

    That is flat wherever they would surely refuse. So prices are guided by how far the others are from accepting.
    Among learners, actions are at first guided by the sum of everyone's margins, which is the room for a deal: a chair
    would seldom hit by chance on terms that several others must like at once.
    """
    dealer: Dealer = actor.network.dealer
    margins = dealer.judge.margins(known, terms) * terms.is_party
    own = (margins * terms.is_chair).sum(1)
    others = terms.is_party & ~terms.is_chair
    forbidden = (others & ~allowed(actor.spec.layout, terms.actions, seen.masks, seen.waiting)).sum(1)
    doubt = DOUBT[1] + (DOUBT[0] - DOUBT[1]) * (1 - progress)
    log_chance = (functional.logsigmoid(margins / doubt) * others).sum(1)
    expected = log_chance.exp() * own.relu() * (forbidden == 0)
    guidance = (1 - progress).square()
    less_shortfalls = own + SHORTFALL_COST * doubt * log_chance
    room = less_shortfalls if dealer.meets_opponents else margins.sum(1)
    return Prospects(
        for_prices=expected + guidance.clamp(min=LEAST_GUIDANCE) * less_shortfalls,
        for_actions=expected + guidance * (room - SHORTFALL_COST * forbidden),
    )
