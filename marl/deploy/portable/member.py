"""A separate agent's interface: it sees its own observation, and hears what the caller's radio brings."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from marl.deploy.portable.claimant import Claimant
from marl.deploy.portable.negotiator import Negotiator
from marl.deploy.portable.party import Party
from marl.deploy.portable.role import Role
from marl.deploy.portable.wire import BYTES
from marl.envs.outcomes import as_reward, is_newcomer
from marl.errors import RunError, UsageError, did_you_mean


def negotiator_for(role: Role, brain: Any, seed: int) -> Claimant | Negotiator:
    if role.kind == "claimant":
        return Claimant(role, brain, seed)
    return (Party if role.kind == "party" else Negotiator)(role, brain, seed)


class Member(ABC):
    """On each step: `propose`, then `revise` for each of `rounds`, then `commit`."""

    def __init__(self, role: Role, negotiator: Claimant | Negotiator) -> None:
        self._role = role
        self._negotiator = negotiator
        self._team = set(role.agents)
        self.name = role.name
        self.agents = list(role.agents)
        self.deterministic = role.deterministic
        self.rounds = negotiator.rounds + role.idle_rounds
        self.neighbours = list(negotiator.neighbours)  # those whose offers it may use
        self.reset()

    @abstractmethod
    def _first_carry(self) -> Any: ...

    @abstractmethod
    def _seen(self, observation: Any, info: Mapping | None, waiting: bool) -> Any:
        """An observation as its brain takes it. Raises UsageError if it does not fit."""

    @abstractmethod
    def _native(self, flat: np.ndarray) -> Any:
        """An action as a member of its space."""

    def reset(self) -> None:
        """Before each episode, and whenever a new agent takes this name."""
        self._carry = self._first_carry()
        self._has_decided = False
        self._turn: int | None = None  # revisions made, while a decision is open
        self.deal: dict[str, Any] | None = None  # that its last `commit` was a party to

    def propose(
        self,
        observation: Any,
        reward: float | None = None,
        info: Mapping | None = None,
        *,
        early: bool | None = None,
        waiting: bool = False,
        agents: Iterable[Any] | None = None,
    ) -> bytes:
        """The first offer. `reward` came with this observation.

        `early` ends an action repeat, as its team would. An agent that is `waiting` for its turn only talks.
        Under deals, `agents` are those that it can put terms to, if some have left or are out of reach.
        """
        if self._turn is not None:
            raise UsageError("propose() was called twice with no commit() between. To start over, call reset().")
        if waiting and not self._role.has_turns:
            raise UsageError(f"{self.name} trained in an environment with no turns, so it has never waited.")
        seen = self._seen(observation, info, waiting)
        if is_newcomer(info):
            self.reset()
        if early is None:  # with turns, it cannot tell whether another has waited since it last acted
            early = self._role.has_turns
        elapsed = np.array([[self._role.action_repeat if early else 1]], np.float32)
        self._percept = seen, self._paid(reward), elapsed
        self._is_waiting = waiting
        if isinstance(self._negotiator, Party):
            self._negotiator.present = self.agents if agents is None else list(map(self._known, agents))
        offer = self._negotiator.open(self._carry, self._percept, self.deterministic)
        self._turn = 0
        return offer

    def revise(self, offers: Mapping[str, bytes]) -> bytes:
        """The next offer, given whatever has arrived, by sender. After an error, call it again without that offer."""
        if self._turn is None or self._turn == self.rounds:
            raise UsageError(f"revise() comes after propose(), once for each of the {self.rounds} rounds.")
        offer = b""
        if self._turn < self._negotiator.rounds:
            offer = self._negotiator.hear(self._arrived(offers) if self._negotiator.listens else {}, self._turn)
        self._turn += 1
        return offer

    def commit(self, *, deterministic: bool | None = None) -> Any:
        """The action, as a member of the agent's space. None while it is waiting.

        It is greedy or sampled as its run was scored, unless `deterministic` says which. Claims have been settled by
        now, so there it holds from the next decision on.
        """
        deterministic = self.deterministic if deterministic is None else deterministic
        if self._turn != self.rounds:
            raise UsageError(f"commit() comes after propose() and {self.rounds} of revise(), even if nothing arrived.")
        if isinstance(self._negotiator, Claimant):
            self.deterministic = deterministic
        carry, flat, soundness = self._negotiator.close(self._carry, self._percept, deterministic)
        if not math.isfinite(soundness.item()):
            raise RunError(f"{self.name} proposed a NaN or an infinity.")
        self._carry = carry
        self._has_decided = True
        self._turn = None
        self.deal = self._negotiator.deal if isinstance(self._negotiator, Party) else None
        return None if self._is_waiting else self._native(np.array(np.asarray(flat)[0]))

    def _known(self, agent: Any) -> str:
        if str(agent) not in self._team:
            raise UsageError(f"{agent} is not in this team.{did_you_mean(str(agent), self.agents)}")
        return str(agent)

    def _paid(self, reward: float | None) -> np.ndarray:
        if not (self._role.needs_rewards and self._has_decided):
            return np.zeros((1, 1), np.float32)
        if reward is None:
            raise UsageError(
                f"{self.name} remembers rewards, and got none. Call propose(observation, reward) after the first step, "
                "and reset() before a new episode. A policy trained with --no-history-rewards needs none."
            )
        if not math.isfinite(value := as_reward(reward, self.name)):
            raise UsageError(f"The reward of {self.name} is a NaN or an infinity.")
        return np.full((1, 1), value, np.float32)

    def _arrived(self, offers: Mapping[str, bytes]) -> Mapping[str, bytes]:
        """By name, without those that are empty."""
        if not isinstance(offers, Mapping):
            raise UsageError(f"revise() takes a dict of offers by sender, not a {type(offers).__name__}.")
        if not offers.keys() <= self._team:
            offers = {str(sender): offer for sender, offer in offers.items()}
            for sender in offers.keys() - self._team:
                hint = did_you_mean(sender, self.agents)
                raise UsageError(f"An offer came from {sender}, who is not in this team.{hint}")
        if set(map(type, offers.values())) == {bytes} and all(offers.values()):
            return offers  # as is usual, and a large team's would take long to go through
        return {sender: offer for sender, offer in offers.items() if not (isinstance(offer, BYTES) and not offer)}
