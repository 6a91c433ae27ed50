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
from marl.deploy.wire import require_round
from marl.nn import Actor
from marl.policy.negotiation.deals.dealer import Dealer
from marl.policy.negotiation.deals.terms import PAYMENT, Terms, allowed
from marl.policy.negotiation.topology import Fixed
from marl.policy.step import Carry, Percept
from marl.rollout.exploration import Playing
from marl.viz.trace import clause_of, vote_in_words

CONFIRMATIONS = 8  # rounds. Parties can end up apart only if one of them misses the same news in all of these
_HEADING = struct.Struct("<HBfQ")  # the round, the chair's seat, its ticket, and a bit for each seat


class Notice(NamedTuple):
    """An offer about a deal."""

    chair: int
    ticket: float  # the chair's, which tells this deal from one of another decision
    seats: frozenset[int]  # the parties to its terms; in a vote, the sender if it accepts; and then those who are ready
    clauses: bytes = b""  # of its terms: for each agent an encoded action and a payment, as floats

    def packed(self, turn: int) -> bytes:
        return _HEADING.pack(turn, self.chair, self.ticket, sum(1 << seat for seat in self.seats)) + self.clauses

    @classmethod
    def unpacked(cls, body: bytes, sender: str, turn: int) -> "Notice":
        theirs, chair, ticket, bits = _HEADING.unpack_from(body)
        require_round(sender, theirs, turn)
        seats = frozenset(seat for seat in range(bits.bit_length()) if bits >> seat & 1)
        return cls(chair, ticket, seats, body[_HEADING.size :])


class Party(Negotiator):
    def __init__(self, team: Actor, seat: int, playing: Playing) -> None:
        super().__init__(team, seat, playing)
        self._spec = team.spec
        self._seat = seat
        self._talking = self.rounds
        self.rounds += 2 + CONFIRMATIONS
        self.neighbours = [name for name in team.spec.agents if name != self._name and name not in team.unlearned]
        self.present: Collection[str] = self.neighbours  # those whom it would put its terms to, if they can hear it
        self._network = playing.actor.network
        self._dealer: Dealer = self._network.dealer
        self._listeners = set(filter(self._could_hear_it, map(team.spec.index, self.neighbours)))
        self._tickets = np.random.default_rng(playing.seed)  # as a `Policy` draws them
        self._draft, self._vote, self._bind = (
            capture(function, team.device, playing.actor.is_plain)
            for function in (self._drafted, self._voted, self._bound)
        )

    @property
    def deal(self) -> dict[str, Any] | None:
        """As in a policy's trace."""
        if self._tabled is None:
            return None
        return clause_of(self._spec, self._terms, self._seat, self._own_vote, self._is_bound)

    @property
    def _is_bound(self) -> bool:
        return self._tabled is not None and self._ready == self._tabled.seats

    def open(self, carry: Carry, percept: Percept, deterministic: bool) -> bytes:
        self._ticket = float(self._tickets.random(len(self._spec.agents), np.float32)[self._seat])
        self._tabled: Notice | None = None  # the chair's terms, if it is a party to them
        self._ready: frozenset[int] = frozenset()
        offer = super().open(carry, percept, deterministic)
        return offer if self._talking else self._own_terms()

    def hear(self, offers: Mapping[str, object], turn: int) -> bytes:
        """An error leaves it as it was."""
        if turn < self._talking:
            offer = super().hear(offers, turn)
            return offer if turn + 1 < self._talking else self._own_terms()
        if turn == self._talking:
            return b"" if self._holding else self._ballot(self._read(offers, turn, len(self._own.clauses)))
        tabled = self._tabled
        if tabled is None or self._own_vote != "accepts":
            return b""

        notices = [
            each for each in self._read(offers, turn) if (each.chair, each.ticket) == (tabled.chair, tabled.ticket)
        ]
        told = frozenset({self._seat}).union(*(each.seats for each in notices))
        if turn == self._talking + 1:  # the votes. The chair needs them all, so one that is lost refuses
            if tabled.chair != self._seat or told == tabled.seats:
                self._ready = frozenset({self._seat})
        elif self._ready:
            self._ready |= told
        has_news = self._ready and turn + 1 < self.rounds
        return self._sent(Notice(tabled.chair, tabled.ticket, self._ready), turn + 1) if has_news else b""

    def close(self, carry: Carry, percept: Percept, deterministic: bool) -> tuple[Carry, Tensor]:
        """Also returns the unsquashed action that it would have taken alone."""
        draws = None if deterministic else self._playing.draw(1)
        return self._bind(carry, percept, self._opening, self._said, draws, self._terms if self._is_bound else None)

    def _could_hear_it(self, seat: int) -> bool:
        topology = self._dealer.topology
        return not isinstance(topology, Fixed) or self._seat in topology.heard[seat]

    def _own_terms(self) -> bytes:
        if self._holding:
            return b""
        parties = frozenset({self._seat, *self._listeners.intersection(map(self._spec.index, self.present))})
        self._known, clauses = self._draft(self._opening, self._said, self._marked({self._seat}), self._marked(parties))
        self._own = Notice(self._seat, self._ticket, parties, clauses.numpy().astype("<f4").tobytes())
        return self._sent(self._own, self._talking)

    def _ballot(self, proposals: list[Notice]) -> bytes:
        tabled = max([self._own, *proposals], key=lambda each: (each.ticket, -each.chair))
        if self._seat not in tabled.seats or len(tabled.seats) < 2:
            return b""
        clauses = np.frombuffer(tabled.clauses, "<f4").reshape(1, len(self._spec.agents), -1).copy()
        self._terms = Terms(
            self._marked({tabled.chair}), self._marked(tabled.seats), clauses[..., :-1], clauses[..., -1]
        )
        is_allowed, is_willing = map(bool, self._vote(self._opening, self._known, self._terms))
        self._own_vote = vote_in_words(True, is_allowed, is_willing)
        self._tabled = tabled
        accepting = frozenset({self._seat} if is_allowed and is_willing else ())
        return self._sent(Notice(tabled.chair, tabled.ticket, accepting), self._talking + 1)

    def _sent(self, notice: Notice, turn: int) -> bytes:
        return self._wire.pack(notice.packed(turn))

    def _read(self, offers: Mapping[str, object], turn: int, clauses: int = 0) -> list[Notice]:
        """Each must have so many bytes of `clauses`."""
        senders = [sender for sender in offers if sender != self._name]
        bodies = (self._wire.body_of(offers[sender], sender, _HEADING.size + clauses) for sender in senders)
        return [Notice.unpacked(body, sender, turn) for sender, body in zip(senders, bodies, strict=True)]

    def _marked(self, seats: Collection[int]) -> np.ndarray:
        """[1, agent] bool"""
        return np.array([[seat in seats for seat in range(len(self._spec.agents))]])

    def _drafted(self, opening: Opening, said: Said, is_chair: Tensor, is_party: Tensor) -> tuple[Tensor, Tensor]:
        """What it knows, and its clause for each agent."""
        commit = self._exchange.protocol.commit(said.proposal)
        known = self._dealer.with_identities(self._network.after_talking(opening.embeddings, commit))
        terms = self._dealer.draft(known, opening.inputs.masks, is_chair, is_party, None).terms
        return known, torch.cat([terms.actions, terms.payments[..., None]], -1)

    def _voted(self, opening: Opening, known: Tensor, terms: Terms) -> tuple[Tensor, Tensor]:
        seen = opening.inputs
        is_allowed = allowed(self._spec.layout, terms.actions[:, self._seat, None], seen.masks, seen.waiting)
        return is_allowed, self._dealer.judge.margins(known, terms) > 0

    def _bound(
        self, carry: Carry, percept: Percept, opening: Opening, said: Said, draws: Any, terms: Terms | None
    ) -> tuple[Carry, Tensor]:
        decision, intent = self.lone.decided(opening, said, draws)
        if terms is not None:
            own = terms.map(lambda each: each[:, self._seat, None])
            intent = dataclasses.replace(intent, actions=own.actions, rewards={PAYMENT: own.payments})
        return self.lone.finish(carry, percept, opening, decision, intent), decision.commits
