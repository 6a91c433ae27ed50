"""How a lone agent takes part in a deal, once it has negotiated with its teammates.

Every agent sends a ticket, and the highest takes the chair. The chair sends its terms, and its parties vote. Each party
then tells the others, again and again, whom it knows to be ready, and is bound once that is everyone.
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

TICKETS, TERMS, VOTES = range(3)  # the rounds after those of talk
CONFIRMATIONS = 8  # further rounds. Parties can end up apart only if one misses the same news in all of these
_HEADING = struct.Struct("<HBfQ")  # the round, the chair's seat, its ticket, and a bit for each seat


class Notice(NamedTuple):
    """An offer about a deal."""

    chair: int
    ticket: float  # the chair's, which tells this deal from one of another decision
    seats: frozenset[int] = frozenset()  # with terms, their parties. After that, those who are known to be for them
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
    _own: Notice  # its ticket and, if it takes the chair, its terms
    _tabled: Notice | None  # the chair's, if it is a party to them
    _terms: Terms  # the same, unpacked
    _own_vote: str
    _ready: frozenset[int]  # the parties that it knows to be ready to be bound

    def __init__(self, team: Actor, seat: int, playing: Playing) -> None:
        super().__init__(team, seat, playing)
        self._spec = team.spec
        self._seat = seat
        self._talking = self.rounds
        self.rounds += VOTES + 1 + CONFIRMATIONS
        self.neighbours = [name for name in team.spec.agents if name != self._name and name not in team.unlearned]
        self.present: Collection[str] = self.neighbours  # those whom it would put its terms to, if they can hear it
        self._network = playing.actor.network
        self._dealer: Dealer = self._network.dealer
        self._listeners = set(filter(self._could_hear_it, map(team.spec.index, self.neighbours)))
        self._tickets = np.random.default_rng(playing.seed)  # as a `Policy` draws them
        self._clauses_size = 4 * len(team.spec.agents) * (team.spec.layout.width + 1)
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
        self._own = Notice(self._seat, float(self._tickets.random(len(self._spec.agents), np.float32)[self._seat]))
        self._tabled = None
        self._ready = frozenset()
        offer = super().open(carry, percept, deterministic)
        return offer if self._talking or self._holding else self._sent(self._own, 0)

    def hear(self, offers: Mapping[str, object], turn: int) -> bytes:
        """An error leaves it as it was."""
        stage = turn - self._talking
        if stage < TICKETS:
            offer = super().hear(offers, turn)
            return self._sent(self._own, turn + 1) if stage + 1 == TICKETS and not self._holding else offer
        if self._holding:
            return b""
        notices = self._read(offers, turn, self._clauses_size if stage == TERMS else 0)
        if stage == TICKETS:
            answer = self._terms_if_in_the_chair(notices)
        elif stage == TERMS:
            answer = self._vote_on(notices)
        else:
            answer = self._confirmation(notices, are_votes=stage == VOTES)
        return b"" if answer is None or turn + 1 == self.rounds else self._sent(answer, turn + 1)

    def close(self, carry: Carry, percept: Percept, deterministic: bool) -> tuple[Carry, Tensor]:
        """Also returns the unsquashed action that it would have taken alone."""
        draws = None if deterministic else self._playing.draw(1)
        return self._bind(carry, percept, self._opening, self._said, draws, self._terms if self._is_bound else None)

    def _could_hear_it(self, seat: int) -> bool:
        topology = self._dealer.topology
        return not isinstance(topology, Fixed) or self._seat in topology.heard[seat]

    def _terms_if_in_the_chair(self, tickets: list[Notice]) -> Notice | None:
        if _highest([self._own, *tickets]) is not self._own:
            return None
        parties = frozenset({self._seat, *self._listeners.intersection(map(self._spec.index, self.present))})
        clauses = self._draft(self._opening, self._said, self._marked({self._seat}), self._marked(parties))
        self._own = self._own._replace(seats=parties, clauses=clauses.numpy().astype("<f4").tobytes())
        return self._own

    def _vote_on(self, proposals: list[Notice]) -> Notice | None:
        """There are several if someone has missed the chair's ticket."""
        tabled = _highest([self._own, *proposals])
        if self._seat not in tabled.seats or len(tabled.seats) < 2:
            return None
        clauses = np.frombuffer(tabled.clauses, "<f4").reshape(1, len(self._spec.agents), -1).copy()
        self._terms = Terms(
            self._marked({tabled.chair}), self._marked(tabled.seats), clauses[..., :-1], clauses[..., -1]
        )
        is_allowed, is_willing = map(bool, self._vote(self._opening, self._said, self._terms))
        self._own_vote = vote_in_words(True, is_allowed, is_willing)
        self._tabled = tabled
        return Notice(tabled.chair, tabled.ticket, frozenset({self._seat} if is_allowed and is_willing else ()))

    def _confirmation(self, notices: list[Notice], are_votes: bool) -> Notice | None:
        """A party is ready once it has accepted. The chair needs every vote, so one that is lost refuses."""
        tabled = self._tabled
        if tabled is None or self._own_vote != "accepts":
            return None
        about_it = [each.seats for each in notices if (each.chair, each.ticket) == (tabled.chair, tabled.ticket)]
        told = frozenset({self._seat}).union(*about_it)
        if are_votes and (tabled.chair != self._seat or told == tabled.seats):
            self._ready = frozenset({self._seat})
        elif self._ready:
            self._ready |= told
        return Notice(tabled.chair, tabled.ticket, self._ready) if self._ready else None

    def _sent(self, notice: Notice, turn: int) -> bytes:
        return self._wire.pack(notice.packed(turn))

    def _read(self, offers: Mapping[str, object], turn: int, size: int) -> list[Notice]:
        """Each must have clauses of that `size` in bytes."""
        senders = [sender for sender in offers if sender != self._name]
        bodies = (self._wire.body_of(offers[sender], sender, _HEADING.size + size) for sender in senders)
        return [Notice.unpacked(body, sender, turn) for sender, body in zip(senders, bodies, strict=True)]

    def _marked(self, seats: Collection[int]) -> np.ndarray:
        """[1, agent] bool"""
        return np.array([[seat in seats for seat in range(len(self._spec.agents))]])

    def _known(self, opening: Opening, said: Said) -> Tensor:
        commit = self._exchange.protocol.commit(said.proposal)
        return self._dealer.with_identities(self._network.after_talking(opening.embeddings, commit))

    def _drafted(self, opening: Opening, said: Said, is_chair: Tensor, is_party: Tensor) -> Tensor:
        """[1, agent, action and payment]"""
        terms = self._dealer.draft(self._known(opening, said), opening.inputs.masks, is_chair, is_party, None).terms
        return torch.cat([terms.actions, terms.payments[..., None]], -1)

    def _voted(self, opening: Opening, said: Said, terms: Terms) -> tuple[Tensor, Tensor]:
        seen = opening.inputs
        is_allowed = allowed(self._spec.layout, terms.actions[:, self._seat, None], seen.masks, seen.waiting)
        return is_allowed, self._dealer.judge.margins(self._known(opening, said), terms) > 0

    def _bound(
        self, carry: Carry, percept: Percept, opening: Opening, said: Said, draws: Any, terms: Terms | None
    ) -> tuple[Carry, Tensor]:
        decision, intent = self.lone.decided(opening, said, draws)
        if terms is not None:
            own = terms.map(lambda each: each[:, self._seat, None])
            intent = dataclasses.replace(intent, actions=own.actions, rewards={PAYMENT: own.payments})
        return self.lone.finish(carry, percept, opening, decision, intent), decision.commits


def _highest(notices: list[Notice]) -> Notice:
    return max(notices, key=lambda each: (each.ticket, -each.chair))
