"""How a lone agent negotiates: its step, cut where it must wait for its radio, and its offers as bytes."""

import dataclasses
import functools
import itertools
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from marl.batches import Array, Batch
from marl.capture import capture
from marl.deploy.wire import Wire
from marl.errors import UsageError
from marl.nn import Actor, ActorInput
from marl.policy.memory import State
from marl.policy.negotiation.claims.resources import Options
from marl.policy.negotiation.protocols import Proposal
from marl.policy.negotiation.topology import NOBODY, Fixed
from marl.policy.step import Carry, Decision, Intent, Percept, Step
from marl.rollout.exploration import Playing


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
    """After the last round there is only the proposal."""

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

    def decided(self, opening: Opening, said: Said, draws: Any) -> tuple[Decision, Intent]:
        commits = self.exchange.protocol.commit(said.proposal)
        choices = self._network.choose(opening.embeddings, commits, opening.inputs, self._noise)
        decision = Decision(commits, choices, opening.state, self._noise.rates, None, None)
        return decision, self.step.intend(opening.inputs, decision, draws)


class LoneExchange(LoneStep):
    def propose(self, carry: Carry, percept: Percept) -> tuple[Opening, Said]:
        opening, known = self._opened(carry, percept)
        return opening, self._spoken(self.exchange.propose(known), opening.inputs.masks, self.exchange.rounds > 0)

    def revise(self, said: Said, masks: Tensor, heard: Tensor, audible: Tensor, rate: Tensor, goes_on: bool) -> Said:
        proposal, _ = self.exchange.revise(said.proposal, said.offer, heard, audible, rate)
        return self._spoken(proposal, masks, goes_on)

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


class Negotiator:
    """Takes an `Agent` through a decision: `open`, `hear` for each of `rounds`, and `close`."""

    listens = True

    def __init__(self, team: Actor, seat: int, playing: Playing) -> None:
        """`playing` has the agent's own actor."""
        agents = team.spec.agents
        self.rounds = team.config.rounds
        self._name = agents[seat]
        teammates = team.groups.teammates()[seat]
        self._rivals = set(itertools.compress(agents, ~teammates))
        audible = (teammates | team.config.talk_across_teams) & (np.arange(len(agents)) != seat)
        self._slots = slots_of(team, seat)
        heard = np.array(agents)[audible].tolist() if self._slots is None else filter(None, self._slots)
        self.neighbours: list[str] = list(dict.fromkeys(heard))
        self._audible = set(self.neighbours)
        self._wire = Wire(team)
        self._playing = playing
        self.lone = LoneExchange(playing)
        self._exchange = self.lone.exchange
        self._propose, self._revise, self._commit = (
            capture(function, team.device, playing.actor.is_plain)
            for function in (self._proposed, self._revised, self.lone.commit)
        )

    def open(self, carry: Carry, percept: Percept, deterministic: bool) -> bytes:
        self._opening, self._said, self._levels = self._propose(carry, percept)
        self._holding = bool(self._opening.holds)
        return self._packed()

    def hear(self, offers: Mapping[str, object], turn: int) -> bytes:
        """An error leaves it as it was."""
        bodies = {name: self._wire.body_of(offer, name) for name, offer in offers.items() if name in self._audible}
        senders = self._by_slot(bodies)
        if self._holding or turn >= self._exchange.rounds:
            return b""
        levels = np.zeros((1, 1, self._exchange.slots, self._wire.width), np.float32)
        audible, rivals = np.zeros((2, *levels.shape[:3]), bool)
        if slots := list(senders):
            audible[0, 0, slots] = True
            rivals[0, 0, slots] = [sender in self._rivals for sender in senders.values()]
            levels[0, 0, slots] = self._wire.decode([bodies[sender] for sender in senders.values()])
        news = levels, audible, rivals, self.lone.rates[turn]
        goes_on = turn + 1 < self._exchange.rounds
        self._said, self._levels = self._revise(self._said, self._opening.inputs.masks, news, goes_on)
        return self._packed()

    def close(self, carry: Carry, percept: Percept, deterministic: bool) -> tuple[Carry, Tensor]:
        """Also returns the unsquashed action."""
        draws = None if deterministic else self._playing.draw(1)
        return self._commit(carry, percept, self._opening, self._said, draws)

    def _proposed(self, carry: Carry, percept: Percept) -> tuple[Opening, Said, Tensor | None]:
        opening, said = self.lone.propose(carry, percept)
        return opening, said, self._wire.levels_of(said.sent)

    def _revised(self, said: Said, masks: Tensor, news: tuple, goes_on: bool) -> tuple[Said, Tensor | None]:
        exchange = self._exchange
        levels, audible, rivals, rate = news
        heard = exchange.received(
            self._wire.values_of(levels), audible, rivals[..., None] if exchange.hears_rivals else None
        )
        said = self.lone.revise(said, masks, heard, audible, rate, goes_on)
        return said, self._wire.levels_of(said.sent)

    def _packed(self) -> bytes:
        is_silent = self._holding or self._levels is None or not (self._said.sends is None or self._said.sends)
        return b"" if is_silent else self._wire.pack(self._wire.encode(self._levels.numpy()[0, 0]))

    def _by_slot(self, senders: Collection[str]) -> dict[int, str]:
        if self._slots is not None:
            return {slot: sender for slot, sender in enumerate(self._slots) if sender is not None and sender in senders}
        if len(senders) > (slots := self._exchange.slots):
            raise UsageError(f"{self._name} hears its {slots} nearest, and was given {len(senders)} offers.")
        return dict(enumerate(senders))
