"""How a lone agent takes part in a deal, once it has negotiated with its teammates.

Every agent sends a ticket, and the highest takes the chair. The chair sends its terms, and its parties vote. Each party
then tells the others, again and again, whom it knows to be ready, and is bound once that is everyone.
"""

import struct
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from marl.deploy.portable.negotiator import Negotiator
from marl.deploy.portable.role import Role
from marl.deploy.portable.wire import require_round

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
    _clause: dict[str, Any]  # what those say of it, and its vote
    _ready: frozenset[int]  # the parties that it knows to be ready to be bound

    def __init__(self, role: Role, brain: Any, seed: int) -> None:
        super().__init__(role, brain, seed)
        self._seat = role.seat
        self.rounds += VOTES + 1 + CONFIRMATIONS
        self.neighbours = role.parties
        self.present: Collection[str] = role.parties  # those whom it would put its terms to, if they can hear it
        self._tickets = np.random.default_rng(seed)  # as a `Policy` draws them
        self._clauses = np.zeros((1, len(role.agents), role.action_width + 1), np.float32)  # and then a payment

    @property
    def deal(self) -> dict[str, Any] | None:
        """As in a policy's trace."""
        return None if self._tabled is None else self._clause | {"binds": self._is_bound}

    @property
    def _is_bound(self) -> bool:
        return self._tabled is not None and self._ready == self._tabled.seats

    def open(self, carry: Any, percept: Any, deterministic: bool) -> bytes:
        self._own = Notice(self._seat, float(self._tickets.random(len(self._role.agents), np.float32)[self._seat]))
        self._tabled = None
        self._ready = frozenset()
        offer = super().open(carry, percept, deterministic)
        return offer if self._role.rounds or self._holding else self._sent(self._own, 0)

    def hear(self, offers: Mapping[str, object], turn: int) -> bytes:
        """An error leaves it as it was."""
        stage = turn - self._role.rounds
        if stage < TICKETS:
            offer = super().hear(offers, turn)
            return self._sent(self._own, turn + 1) if stage + 1 == TICKETS and not self._holding else offer
        if self._holding:
            return b""
        notices = self._read(offers, turn, self._clauses.nbytes if stage == TERMS else 0)
        if stage == TICKETS:
            answer = self._terms_if_in_the_chair(notices)
        elif stage == TERMS:
            answer = self._vote_on(notices)
        else:
            answer = self._confirmation(notices, are_votes=stage == VOTES)
        return b"" if answer is None or turn + 1 == self.rounds else self._sent(answer, turn + 1)

    def close(self, carry: Any, percept: Any, deterministic: bool) -> tuple[Any, Any, Any]:
        clause = self._clauses[:, self._seat, None], np.array([self._is_bound])
        return self._brain.commit(carry, percept, self._opening, self._said, self._dice.throw(deterministic), *clause)

    def _terms_if_in_the_chair(self, tickets: list[Notice]) -> Notice | None:
        if _highest([self._own, *tickets]) is not self._own:
            return None
        listeners = set(self._role.listeners).intersection(self.present)
        parties = frozenset({self._seat, *map(self._role.agents.index, listeners)})
        (clauses,) = self._brain.draft(self._opening, self._said, self._marked({self._seat}), self._marked(parties))
        self._own = self._own._replace(seats=parties, clauses=np.asarray(clauses).astype("<f4").tobytes())
        return self._own

    def _vote_on(self, proposals: list[Notice]) -> Notice | None:
        """There are several if someone has missed the chair's ticket."""
        tabled = _highest([self._own, *proposals])
        if self._seat not in tabled.seats or len(tabled.seats) < 2:
            return None
        self._clauses = np.frombuffer(tabled.clauses, "<f4").reshape(self._clauses.shape).copy()
        terms = self._marked({tabled.chair}), self._marked(tabled.seats), self._clauses
        is_allowed, is_willing, flat = self._brain.vote(self._opening, self._said, *terms)
        action = np.asarray(flat)[0, : self._role.action_size].tolist()
        self._clause = {
            "chair": self._role.agents[tabled.chair],
            "action": int(action[0]) if self._role.action["type"] == "Discrete" else action,
            "payment": float(self._clauses[0, self._seat, -1]),
            "vote": ("accepts" if is_willing else "refuses") if is_allowed else "forbidden",
        }
        self._tabled = tabled
        return Notice(tabled.chair, tabled.ticket, frozenset({self._seat} if is_allowed and is_willing else ()))

    def _confirmation(self, notices: list[Notice], are_votes: bool) -> Notice | None:
        """A party is ready once it has accepted. The chair needs every vote, so one that is lost refuses."""
        tabled = self._tabled
        if tabled is None or self._clause["vote"] != "accepts":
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
        senders = [sender for sender in offers if sender != self._role.name]
        bodies = (self._wire.body_of(offers[sender], sender, _HEADING.size + size) for sender in senders)
        return [Notice.unpacked(body, sender, turn) for sender, body in zip(senders, bodies, strict=True)]

    def _marked(self, seats: Collection[int]) -> np.ndarray:
        """[1, agent] bool"""
        return np.array([[seat in seats for seat in range(len(self._role.agents))]])


def _highest(notices: list[Notice]) -> Notice:
    return max(notices, key=lambda each: (each.ticket, -each.chair))
