"""How a lone agent negotiates and settles its claims, among itself and those that it has heard."""

import struct
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from marl.deploy.portable.role import Dice, Role
from marl.deploy.portable.wire import Wire, require_round
from marl.envs.outcomes import shared_fallback


class Claimant:
    """Takes an agent through a decision, as a `Negotiator` does.

    Every offer holds its round and all its agent's claims, so that one that is missed later can be allowed for.
    """

    def __init__(self, role: Role, brain: Any, seed: int) -> None:
        self._role = role
        self._brain = brain
        self._dice = Dice(role, seed)
        self._wire = Wire(role)
        self.rounds = role.rounds + role.settling
        self.neighbours = role.neighbours
        self._heading = struct.Struct(f"<H{role.options * role.claims}i")  # the round, and the ids that it claims

    def open(self, carry: Any, percept: Any, deterministic: bool) -> bytes:
        self._thrown = self._dice.throw(deterministic)
        self._opening, ids, self._said, levels = self._brain.propose(carry, percept)
        self._ids = np.asarray(ids).tolist()
        self._wanted = set(self._ids) - {-1}
        self._held = set(self._ids[: self._role.claims]) - {-1}
        self._contenders: dict[str, tuple[int, ...]] = {}  # the ids that each claims
        self._strangers = {self._role.name}  # who want nothing that it does
        self._last_heard: dict[str, bytes] | None = None  # if that left its stance as it was
        self._numbers: np.ndarray | None = None  # until it meets another contender
        self.listens = True  # until it has been granted an option
        return self._after_talking(levels, 0)

    def hear(self, offers: Mapping[str, object], turn: int) -> bytes:
        """An error leaves it as it was."""
        if not self.listens:
            return self._packed(turn + 1, self._told)
        role = self._role
        is_talk = turn < role.rounds
        bodies = self._from_contenders(offers, turn, self._wire.size if is_talk else 4 * role.stance_size)
        if is_talk:
            news = self._news(bodies, self._wire.decode, role.width)
            self._said, levels = self._brain.revise(self._said, *news, np.array([turn]))
            return self._after_talking(levels, turn + 1)
        if bodies != self._last_heard:
            before = self._told, self._refused
            news = self._news(bodies, _decode_stances, role.stance_size)
            self._take_stance(*self._brain.answer(self._plan, self._stance, *news))
            self._last_heard = bodies if before == (self._told, self._refused) else None
        return self._packed(turn + 1, self._told)

    def close(self, carry: Any, percept: Any, deterministic: bool) -> tuple[Any, Any, Any]:
        return self._brain.commit(carry, percept, self._opening, self._decided, self._stance)

    def _after_talking(self, levels: Any, turn: int) -> bytes:
        if turn < self._role.rounds:
            return self._packed(turn, self._wire.encode(np.asarray(levels)[0, 0]))
        self._decided, self._plan, *stance = self._brain.bid(self._opening, self._said, self._thrown)
        self._take_stance(*stance)
        return self._packed(turn, self._told)

    def _take_stance(self, stance: Any, told: Any, refused: Any, is_granted: Any) -> None:
        self._stance = stance
        self._told: bytes = np.asarray(told).astype("<f4").tobytes()
        self._refused: bytes = np.asarray(refused).tobytes()
        self.listens = not is_granted

    def _packed(self, turn: int, values: bytes) -> bytes:
        return self._wire.pack(self._heading.pack(turn, *self._ids) + values) if turn < self.rounds else b""

    def _from_contenders(self, offers: Mapping[str, object], turn: int, size: int) -> dict[str, bytes]:
        """The values in the offers of those who want something that it does."""
        start = self._heading.size
        bodies = {}
        strangers = []
        for sender in [sender for sender in offers if sender not in self._strangers]:
            body = self._wire.body_of(offers[sender], sender, start + size)
            theirs, *ids = self._heading.unpack_from(body)
            require_round(sender, theirs, turn)
            if self._wanted.isdisjoint(ids):
                strangers.append(sender)
            elif shared := self._held.intersection(ids[: self._role.claims]):
                raise shared_fallback(self._role.name, sender, min(shared))
            else:
                bodies[sender] = body
        self._strangers.update(strangers)
        for sender in bodies:
            if sender not in self._contenders:
                self._contenders[sender] = self._heading.unpack_from(bodies[sender])[1:]
                self._numbers = self._last_heard = None
        return {sender: body[start:] for sender, body in bodies.items()}

    def _news(self, bodies: dict[str, bytes], decode: Callable[..., np.ndarray], width: int) -> tuple[np.ndarray, ...]:
        """The claims that it knows of, and for each slot the values of this round and whether those arrived."""
        if self._numbers is None:
            self._numbers = self._numbered()
        slots = self._numbers.shape[1] - 1
        values = np.zeros((1, slots, width), np.float32)
        audible = np.zeros((1, slots), bool)
        if bodies:
            audible[0, : len(self._contenders)] = [sender in bodies for sender in self._contenders]
            values[audible] = decode([bodies[sender] for sender in self._contenders if sender in bodies])
        return self._numbers, values, audible

    def _numbered(self) -> np.ndarray:
        """Only its own resources need telling apart, so each is numbered by its place. All the rest share a number."""
        places = {resource: place for place, resource in enumerate(self._ids) if resource >= 0}
        unwanted = len(self._ids)
        slots = next(count for count in self._role.slot_counts if count >= len(self._contenders))
        numbers = np.full((1 + slots, len(self._ids)), unwanted, np.int64)
        numbers[0] = [places.get(resource, place) for place, resource in enumerate(self._ids)]
        for slot, ids in enumerate(self._contenders.values(), 1):
            numbers[slot] = [places.get(resource, unwanted) for resource in ids]
        return numbers.reshape(1, -1, self._role.options, self._role.claims)


def _decode_stances(bodies: list[bytes]) -> np.ndarray:
    return np.frombuffer(b"".join(bodies), "<f4").reshape(len(bodies), -1)
