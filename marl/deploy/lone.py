"""One agent's step, cut where it must wait for its radio. Each part is pure, and runs the team's own code."""

import dataclasses
import functools
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from marl.batches import Array, Batch
from marl.envs.spec import Observation
from marl.nn import Actor, ActorInput
from marl.policy.memory import State
from marl.policy.negotiation.claims import settling
from marl.policy.negotiation.claims.resources import Options, Resources, agents_first
from marl.policy.negotiation.claims.settling import Plan, Stance
from marl.policy.negotiation.protocols import Proposal
from marl.policy.negotiation.topology import NOBODY, Fixed
from marl.policy.step import Carry, Decision, Intent, Percept, Step
from marl.rollout.exploration import Playing

Decided: TypeAlias = tuple[Decision, Intent]


def slots_of(team: Actor, seat: int) -> list[str | None] | None:
    """Whom an agent hears in each slot, or None if that goes by position."""
    agents = team.spec.agents
    if team.spec.has_claims:
        return [*agents[:seat], *agents[seat + 1 :]] or [None]
    topology = team.network.exchange.topology
    if not isinstance(topology, Fixed):
        return None
    heard = topology.heard[seat] + [NOBODY] * (topology.slots - len(topology.heard[seat]))
    return [None if other == NOBODY else agents[other] for other in heard]


@dataclasses.dataclass
class Opening(Batch):
    """What an agent has worked out before it hears anything."""

    inputs: ActorInput
    embeddings: Tensor
    state: State
    holds: Tensor  # [1] bool: it is only repeating its action, and has nothing to say
    options: Options | None  # under claims


@dataclasses.dataclass
class Said(Batch):
    """With no rounds, there is only the proposal."""

    proposal: Proposal
    offer: Array = None
    sent: Array = None  # all that goes out, once quantised
    sends: Array = None  # [1, 1] bool, under a talk cost


class LoneStep(nn.Module):
    """The parts of one agent's step that come before and after its rounds. Each is pure, as are a subclass's."""

    def __init__(self, playing: Playing) -> None:
        super().__init__()
        self.step = Step(playing.actor, playing.act_on, seed=playing.seed)
        self._network = playing.actor.network
        self.exchange = self._network.exchange
        self._noise = self._network.no_noise(torch.ones(1, 1, dtype=torch.bool), playing.seed or 0)
        self.rates = self._noise.rates.split(1, -1)  # of each round

    def finish(self, carry: Carry, percept: Percept, opening: Opening, decision: Decision, intent: Intent) -> Carry:
        return self.step.commit(carry, percept, opening.inputs, decision, intent, self._noise)[0]

    def _opened(self, carry: Carry, percept: Percept) -> tuple[Opening, Tensor]:
        """Also returns all that the agent knows, for its protocol."""
        inputs = self.step.with_member(self.step.inputs(carry, percept), self._noise)
        features = self.step.actor.preprocessor(inputs)
        embeddings, state = self._network.encoder(features, carry.state)
        private = self.step.with_private_input(self._noise, carry, inputs).private
        opening = Opening(inputs, embeddings, state, self.step.holds(carry, percept), features.options)
        return opening, self._network.for_the_protocol(embeddings, features, private)

    def decided(self, opening: Opening, said: Said, draws: Any) -> Decided:
        commits = self.exchange.protocol.commit(said.proposal)
        choices = self._network.choose(opening.embeddings, commits, opening.inputs, self._noise)
        decision = Decision(commits, choices, opening.state, self._noise.rates, None, None)
        return decision, self.step.intend(opening.inputs, decision, draws)


class LoneExchange(LoneStep):
    def propose(self, carry: Carry, percept: Percept) -> tuple[Opening, Said]:
        opening, known = self._opened(carry, percept)
        return opening, self._spoken(self.exchange.propose(known), opening.inputs.masks, self.exchange.rounds > 0)

    def revise(self, said: Said, masks: Tensor, heard: Tensor, audible: Tensor, rate: Tensor) -> Said:
        proposal, _ = self.exchange.revise(said.proposal, said.offer, heard, audible, rate)
        return self._spoken(proposal, masks, has_listeners=True)

    def commit(self, carry: Carry, percept: Percept, opening: Opening, said: Said, draws: Any) -> tuple[Carry, Tensor]:
        """Also returns the unsquashed action."""
        decision, intent = self.decided(opening, said, draws)
        return self.finish(carry, percept, opening, decision, intent), decision.commits

    def _spoken(self, proposal: Proposal, masks: Tensor, has_listeners: bool) -> Said:
        if not has_listeners:
            return Said(proposal)
        squash = functools.partial(self._network.head.squash_offer, masks=masks)
        offer, sent, logit = self.exchange.speak(proposal, squash)
        return Said(proposal, offer, sent, None if logit is None else logit > 0)


@dataclasses.dataclass
class News(Batch):
    """What an agent has of the others in a round."""

    numbers: Array  # [1, 1 + slot, option, claim]: its own claims and those of all that it has heard, numbered
    values: Array  # [1, slot, value]: an offer, or what a stance tells
    audible: Array  # [1, slot] bool: those arrived in this round


class LoneContest(LoneStep):
    def propose(self, carry: Carry, percept: Percept) -> tuple[Opening, Said]:
        opening, known = self._opened(carry, percept)
        proposal = self.exchange.protocol.propose(known, opening.options)
        return opening, Said(proposal, *self.exchange.speak(proposal))

    def revise(self, said: Said, news: News, rate: Tensor) -> Said:
        offers = torch.cat([said.sent, news.values * news.audible[..., None]], 1)
        heard = self.exchange.hear(offers, Resources(news.numbers))[..., :1]
        proposal = self.exchange.protocol.revise(said.proposal, said.offer, heard, rate)
        return Said(proposal, *self.exchange.speak(proposal))

    def bid(self, opening: Opening, said: Said, draws: Any) -> tuple[Decided, Plan, Stance]:
        assert opening.options is not None
        decision, intent = self.decided(opening, said, draws)
        bids = self.exchange.protocol.bids(said.proposal)
        plan = Plan.of(opening.options, decision.commits, intent.actions, bids, self.exchange.seats)
        return (decision, intent), plan, settling.opening(plan)

    def answer(self, plan: Plan, stance: Stance, news: News) -> Stance:
        wanted, bid = settling.read(torch.cat([settling.told(stance), news.values], 1), len(stance.wanted))
        audible = torch.cat([torch.ones_like(news.audible[:, :1]), news.audible], 1)
        heard = settling.heard(Resources(news.numbers), wanted, bid, audible, missed=~audible)
        return settling.answered(plan, stance, *(each[..., :1] for each in heard))

    def commit(self, carry: Carry, percept: Percept, opening: Opening, decided: Decided, stance: Stance) -> Carry:
        decision, intent = decided
        intent = dataclasses.replace(intent, actions=agents_first(settling.outcome(stance)).float())
        return self.finish(carry, percept, opening, decision, intent)


def seen_in(actor: Actor, flat: Tensor, alive: Tensor, masks: Tensor, places: Tensor, waiting: Tensor) -> Observation:
    """One copy, from flat observations [agent, feature] and padded masks."""
    layout = actor.spec.layout
    masks = layout.from_padded(masks) & torch.as_tensor(layout.exists[actor.seats]) & alive[:, None, None]
    return Observation(actor.leaves_of(flat), alive, masks, places, places, waiting).map(lambda each: each[None])


class Units(nn.Module):
    """Turns encoded actions [agent, action] into flat ones, in the environment's own units."""

    def __init__(self, actor: Actor) -> None:
        super().__init__()
        self._layout = layout = actor.spec.layout
        units = (layout.scale, layout.shift, layout.low, layout.high)
        self._units = [torch.as_tensor(each[actor.seats], dtype=torch.float32) for each in units]
        self._source = torch.as_tensor(layout.source[actor.seats])
        self._is_rounded = torch.as_tensor(layout.is_rounded[actor.seats])

    def forward(self, encoded: Tensor) -> Tensor:
        layout = self._layout
        values = encoded[:, : layout.continuous]
        if layout.heads:
            values = torch.cat([values, layout.chosen(encoded).float()], -1)
        scale, shift, low, high = self._units
        values = values.gather(1, self._source) * scale + shift
        if layout.is_rounded.any():
            values = values.round().where(self._is_rounded, values)
        return values.maximum(low).minimum(high)
