"""How a lone agent negotiates. What its brain gives it as an `opening`, or as `said`, it only hands back."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from marl.deploy.portable.role import Dice, Role
from marl.deploy.portable.wire import Wire
from marl.errors import UsageError


class Negotiator:
    """Takes an agent through a decision: `open`, `hear` for each of `rounds`, and `close`."""

    listens = True

    def __init__(self, role: Role, brain: Any, seed: int) -> None:
        self._role = role
        self._brain = brain
        self._dice = Dice(role, seed)
        self._wire = Wire(role)
        self.rounds = role.rounds
        self.neighbours = role.neighbours
        self._audible = set(role.neighbours)
        self._rivals = set(role.rivals)

    def open(self, carry: Any, percept: Any, deterministic: bool) -> bytes:
        self._opening, holds, self._said, levels, sends = self._brain.propose(carry, percept)
        self._holding = bool(holds)  # it is only repeating its action, and has nothing to say
        return self._packed(levels, sends, 0)

    def hear(self, offers: Mapping[str, object], turn: int) -> bytes:
        """An error leaves it as it was."""
        role = self._role
        bodies = {name: self._wire.body_of(offer, name) for name, offer in offers.items() if name in self._audible}
        senders = self._by_slot(bodies)
        if self._holding:
            return b""
        heard = np.zeros((1, 1, role.slots, role.width), np.float32)
        audible, rivals = np.zeros((2, *heard.shape[:3]), bool)
        if slots := list(senders):
            audible[0, 0, slots] = True
            rivals[0, 0, slots] = [sender in self._rivals for sender in senders.values()]
            heard[0, 0, slots] = self._wire.decode([bodies[sender] for sender in senders.values()])
        news = heard, audible, rivals, np.array([turn])
        self._said, levels, sends = self._brain.revise(self._opening, self._said, *news)
        return self._packed(levels, sends, turn + 1)

    def close(self, carry: Any, percept: Any, deterministic: bool) -> tuple[Any, Any, Any]:
        """The next carry, the flat action, and a number that is finite if all is well."""
        return self._brain.commit(carry, percept, self._opening, self._said, self._dice.throw(deterministic))

    def _packed(self, levels: Any, sends: Any, turn: int) -> bytes:
        """`sends` is None for an agent that always does."""
        if self._holding or levels is None or turn >= self._role.rounds or not (sends is None or sends):
            return b""
        return self._wire.pack(self._wire.encode(np.asarray(levels)[0, 0]))

    def _by_slot(self, senders: Collection[str]) -> dict[int, str]:
        role = self._role
        if role.senders is not None:
            return {slot: sender for slot, sender in enumerate(role.senders) if sender and sender in senders}
        if len(senders) > role.slots:
            raise UsageError(f"{role.name} hears its {role.slots} nearest, and was given {len(senders)} offers.")
        return dict(enumerate(senders))
