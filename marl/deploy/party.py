"""How a lone agent takes part in a deal, once it has negotiated with its teammates.

Every agent sends the terms that it would propose, with a ticket. The highest ticket is the chair's, and its parties
vote. Each party then tells the others, again and again, whom it knows to be ready, and is bound once that is everyone.
"""

import dataclasses
import struct
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from marl.capture import capture
from marl.deploy.negotiator import Negotiator, Opening, Said
from marl.errors import UsageError
from marl.nn import Actor
from marl.policy.negotiation.deals.terms import PAYMENT, Terms, allowed
from marl.policy.negotiation.topology import Fixed
from marl.policy.step import Carry, Percept
from marl.rollout.exploration import Playing
from marl.viz.trace import clause_of, vote_in_words

CONFIRMATIONS = 8  # rounds. Parties can end up apart only if one of them misses the same news in all of these
_HEADING = struct.Struct("<HBfQ")


class Heading(NamedTuple):
    turn: int
    chair: int  # its seat
    ticket: float  # the chair's, which tells this deal from one of another decision
    seats: int  # a bit for each: the parties to its terms, itself if it accepts, or those that it knows to be ready


class Party(Negotiator):
    def __init__(self, team: Actor, seat: int, playing: Playing) -> None:
        super().__init__(team, seat, playing)
        self._seat = seat
        self._seats = {name: seat for seat, name in enumerate(team.spec.agents) if name not in team.unlearned}
        self._talking = self.rounds
        self.rounds += 2 + CONFIRMATIONS
        self.neighbours = [name for name in self._seats if name != self._name]
        self._network = playing.actor.network
        self._dealer: Any = self._network.dealer
        self._agents = team.spec.agents
        self._spec = team.spec
        self._tickets = np.random.default_rng(playing.seed)  # as a `Policy` draws them
        self._listeners = {self._seats[name] for name in self._seats if self._could_hear_it(self._seats[name])}
        self._draft, self._vote, self._bind = (
            capture(function, team.device, playing.actor.is_plain)
            for function in (self._drafted, self._voted, self._bound)
        )
        self.present: Collection[str] = self._agents  # those whom it would put its terms to

    @property
    def deal(self) -> dict[str, Any] | None:
        """As in a policy's trace."""
        if self._chair is None:
            return None
        return clause_of(self._spec, self._terms, self._seat, self._said_of_it, self._ready == self._chair.seats)

    def open(self, carry: Carry, percept: Percept, deterministic: bool) -> bytes:
        self._ticket = float(self._tickets.random(len(self._agents), np.float32)[self._seat])
        self._chair: Heading | None = None  # of the terms that it is a party to
        self._ready = 0
        offer = super().open(carry, percept, deterministic)
        return offer if self._talking else self._proposal()

    def hear(self, offers: Mapping[str, object], turn: int) -> bytes:
        """An error leaves it as it was."""
        stage = turn - self._talking
        if stage < 0:
            offer = super().hear(offers, turn)
            return offer if stage < -1 else self._proposal()
        if stage == 0:
            return b"" if self._holding else self._ballot(self._read(offers, turn, len(self._own_terms)))
        if self._chair is None or self._said_of_it != "accepts":
            return b""
        told = 0
        for heading, _ in self._read(offers, turn, 0):
            told |= heading.seats * ((heading.chair, heading.ticket) == (self._chair.chair, self._chair.ticket))
        if stage > 1:
            self._ready |= told * bool(self._ready)
        elif self._chair.chair != self._seat or told | 1 << self._seat == self._chair.seats:  # a lost vote refuses
            self._ready = 1 << self._seat
        return self._told(turn + 1, self._ready) if self._ready and turn + 1 < self.rounds else b""

    def close(self, carry: Carry, percept: Percept, deterministic: bool) -> tuple[Carry, Tensor]:
        """Also returns the unsquashed action that it would have taken alone."""
        draws = None if deterministic else self._playing.draw(1)
        terms = self._terms if self._chair is not None and self._ready == self._chair.seats else None
        return self._bind(carry, percept, self._opening, self._said, draws, terms)

    def _could_hear_it(self, seat: int) -> bool:
        topology = self._dealer.topology
        return not isinstance(topology, Fixed) or self._seat in topology.heard[seat]

    def _proposal(self) -> bytes:
        if self._holding:
            return b""
        seats = {self._seat} | self._listeners.intersection(self._seats.get(name) for name in self.present)
        self._own = Heading(self._talking, self._seat, self._ticket, sum(1 << seat for seat in seats))
        self._known, clauses = self._draft(self._opening, self._said, *self._seated(self._own))
        self._own_terms = clauses.numpy().astype("<f4").tobytes()
        return self._wire.pack(_HEADING.pack(*self._own) + self._own_terms)

    def _ballot(self, proposals: list[tuple[Heading, bytes]]) -> bytes:
        chair, body = max([(self._own, self._own_terms), *proposals], key=lambda each: (each[0].ticket, -each[0].chair))
        if not chair.seats >> self._seat & 1 or chair.seats.bit_count() < 2:
            return b""
        clauses = np.frombuffer(body, "<f4").reshape(1, len(self._agents), -1).copy()
        self._terms = Terms(*self._seated(chair), clauses[..., :-1], clauses[..., -1])
        says_yes, is_allowed = self._vote(self._opening, self._known, self._terms)
        self._said_of_it = vote_in_words(True, bool(is_allowed), bool(says_yes))
        self._chair = chair
        return self._told(self._talking + 1, (self._said_of_it == "accepts") << self._seat)

    def _told(self, turn: int, seats: int) -> bytes:
        assert self._chair is not None
        return self._wire.pack(_HEADING.pack(turn, self._chair.chair, self._chair.ticket, seats))

    def _read(self, offers: Mapping[str, object], turn: int, size: int) -> list[tuple[Heading, bytes]]:
        read = []
        for sender in offers.keys() - {self._name}:
            body = self._wire.body_of(offers[sender], sender, _HEADING.size + size)
            heading = Heading(*_HEADING.unpack_from(body))
            if heading.turn != turn:
                raise UsageError(
                    f"The offer from {sender} is for round {heading.turn + 1}, and this is round {turn + 1}."
                )
            read.append((heading, body[_HEADING.size :]))
        return read

    def _seated(self, heading: Heading) -> tuple[np.ndarray, np.ndarray]:
        """Who is in the chair, and who is a party: each [1, agent] bool."""
        seats = range(len(self._agents))
        return np.array([[seat == heading.chair for seat in seats]]), np.array(
            [[heading.seats >> seat & 1 for seat in seats]], bool
        )

    def _drafted(self, opening: Opening, said: Said, is_chair: Tensor, is_party: Tensor) -> tuple[Tensor, Tensor]:
        """What it knows, and for each agent an action and a payment."""
        commit = self._exchange.protocol.commit(said.proposal)
        known = self._dealer.with_identities(self._network.after_talking(opening.embeddings, commit))
        terms = self._dealer.draft(known, opening.inputs.masks, is_chair, is_party, None).terms
        return known, torch.cat([terms.actions, terms.payments[..., None]], -1)

    def _voted(self, opening: Opening, known: Tensor, terms: Terms) -> tuple[Tensor, Tensor]:
        own = terms.actions[:, self._seat, None]
        return self._dealer.judge.margins(known, terms) > 0, allowed(
            self._spec.layout, own, opening.inputs.masks, opening.inputs.waiting
        )

    def _bound(
        self, carry: Carry, percept: Percept, opening: Opening, said: Said, draws: Any, terms: Terms | None
    ) -> tuple[Carry, Tensor]:
        decision, intent = self.lone.decided(opening, said, draws)
        if terms is not None:
            own = terms.map(lambda each: each[:, self._seat, None])
            intent = dataclasses.replace(intent, actions=own.actions, rewards={PAYMENT: own.payments})
        return self.lone.finish(carry, percept, opening, decision, intent), decision.commits
