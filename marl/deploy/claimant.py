"""How a lone agent negotiates and settles its claims. It runs the team's code on itself and those that it has heard."""

import dataclasses
import struct
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from marl.batches import Array, Batch
from marl.capture import capture
from marl.deploy.negotiator import LoneStep, Opening, Said
from marl.deploy.wire import Wire, require_round
from marl.envs.claims import shared_fallback
from marl.nn import Actor
from marl.policy.negotiation.claims import settling
from marl.policy.negotiation.claims.resources import Resources, agents_first
from marl.policy.negotiation.claims.settling import Plan, Stance
from marl.policy.step import Carry, Decision, Intent, Percept
from marl.rollout.exploration import Playing

FEWEST_SLOTS = 16  # more are added by doubling, so that few captures are needed


@dataclasses.dataclass
class News(Batch):
    """What an agent has of the others in a round."""

    numbers: Array  # [1, 1 + slot, option, claim]: its own claims and those of all that it has heard, numbered
    values: Array  # [1, slot, value]: an offer, or what a stance tells
    audible: Array  # [1, slot] bool: those arrived in this round


@dataclasses.dataclass
class Bidding(Batch):
    """What does not change while it settles."""

    decision: Decision
    intent: Intent
    plan: Plan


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

    def bid(self, opening: Opening, said: Said, draws: Any) -> tuple[Bidding, Stance]:
        assert opening.options is not None
        decision, intent = self.decided(opening, said, draws)
        bids = self.exchange.protocol.bids(said.proposal)
        plan = Plan.of(opening.options, decision.commits, intent.actions, bids, self.exchange.seats)
        return Bidding(decision, intent, plan), settling.opening(plan)

    def answer(self, plan: Plan, stance: Stance, news: News) -> Stance:
        wanted, bid = settling.read(torch.cat([settling.told(stance), news.values], 1), len(stance.wanted))
        audible = torch.cat([torch.ones_like(news.audible[:, :1]), news.audible], 1)
        heard = settling.heard(Resources(news.numbers), wanted, bid, audible, missed=~audible)
        return settling.answered(plan, stance, *(each[..., :1] for each in heard))

    def commit(self, carry: Carry, percept: Percept, opening: Opening, bidding: Bidding, stance: Stance) -> Carry:
        intent = dataclasses.replace(bidding.intent, actions=agents_first(settling.outcome(stance)).float())
        return self.finish(carry, percept, opening, bidding.decision, intent)


class Claimant:
    """Takes an `Agent` through a decision, as a `Negotiator` does.

    Every offer holds its round and all its agent's claims, so that one that is missed later can be allowed for.
    """

    def __init__(self, team: Actor, seat: int, playing: Playing) -> None:
        self._name = team.spec.agents[seat]
        self.neighbours = [name for name in team.spec.agents if name != self._name]
        self.lone = lone = LoneContest(playing)
        self._talking = lone.exchange.rounds
        self.rounds = self._talking + lone.exchange.settling
        self._wire = Wire(team)
        self._heading = struct.Struct(f"<H{lone.exchange.ids}i")  # the round, and the ids that it claims
        self._playing = playing
        self._propose, self._revise, self._bid, self._answer, self._commit = (
            capture(function, team.device, playing.actor.is_plain)
            for function in (self._proposed, self._revised, self._first_bid, self._answered, lone.commit)
        )

    def open(self, carry: Carry, percept: Percept, deterministic: bool) -> bytes:
        self._draws = None if deterministic else self._playing.draw(1)
        self._opening, self._said, levels = self._propose(carry, percept)
        self._claims = self._opening.options.claims.numpy()
        self._ids = (self._claims.ravel() - 1).tolist()
        self._wanted = set(self._ids) - {-1}
        self._held = set(self._ids[: self._claims.shape[3]]) - {-1}
        self._contenders: dict[str, tuple[int, ...]] = {}  # the ids that each claims
        self._strangers = {self._name}  # who want nothing that it does
        self._last_heard: dict[str, bytes] | None = None  # if that left its stance as it was
        self._numbers: np.ndarray | None = None  # for `News`, until it meets another contender
        self.listens = True  # until it has been granted an option
        return self._after_talking(levels, 0)

    def hear(self, offers: Mapping[str, object], turn: int) -> bytes:
        """An error leaves it as it was."""
        if not self.listens:
            return self._packed(turn + 1, self._told)
        is_talk = turn < self._talking
        bodies = self._from_contenders(offers, turn, self._wire.size if is_talk else 4 * settling.TOLD)
        if is_talk:
            news = self._news(bodies, self._wire.decode, self._wire.width)
            self._said, levels = self._revise(self._said, news, self.lone.rates[turn])
            return self._after_talking(levels, turn + 1)
        if bodies != self._last_heard:
            before = self._told, self._stance.refused.numpy().tobytes()
            news = self._news(bodies, _decode_stances, settling.TOLD)
            self._take_stance(*self._answer(self._bidding.plan, self._stance, news))
            self._last_heard = bodies if before == (self._told, self._stance.refused.numpy().tobytes()) else None
        return self._packed(turn + 1, self._told)

    def close(self, carry: Carry, percept: Percept, deterministic: bool) -> tuple[Carry, Tensor]:
        """Also returns the logits."""
        return self._commit(carry, percept, self._opening, self._bidding, self._stance), self._bidding.decision.commits

    def _after_talking(self, levels: Tensor, turn: int) -> bytes:
        if turn < self._talking:
            return self._packed(turn, self._wire.encode(levels.numpy()[0, 0]))
        self._bidding, *stance = self._bid(self._opening, self._said, self._draws)
        self._take_stance(*stance)
        return self._packed(turn, self._told)

    def _take_stance(self, stance: Stance, told: Tensor) -> None:
        self._stance = stance
        self._told = told.numpy().astype("<f4").tobytes()
        self.listens = stance.bid.item() != settling.TAKEN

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
            elif shared := self._held.intersection(ids[: self._claims.shape[3]]):
                raise shared_fallback(self._name, sender, min(shared))
            else:
                bodies[sender] = body
        self._strangers.update(strangers)
        for sender in bodies:
            if sender not in self._contenders:
                self._contenders[sender] = self._heading.unpack_from(bodies[sender])[1:]
                self._numbers = self._last_heard = None
        return {sender: body[start:] for sender, body in bodies.items()}

    def _news(self, bodies: dict[str, bytes], decode: Any, width: int) -> News:
        if self._numbers is None:
            self._numbers = self._numbered()
        slots = self._numbers.shape[1] - 1
        news = News(self._numbers, np.zeros((1, slots, width), np.float32), np.zeros((1, slots), bool))
        if bodies:
            news.audible[0, : len(self._contenders)] = [sender in bodies for sender in self._contenders]
            news.values[news.audible] = decode([bodies[sender] for sender in self._contenders if sender in bodies])
        return news

    def _numbered(self) -> np.ndarray:
        """Only its own resources need telling apart, so each is numbered by its place. All the rest share a number."""
        places = {resource: place for place, resource in enumerate(self._ids) if resource >= 0}
        unwanted = len(self._ids)
        slots = max(FEWEST_SLOTS, 1 << len(self._contenders).bit_length())
        numbers = np.full((1 + slots, len(self._ids)), unwanted)
        numbers[0] = [places.get(resource, place) for place, resource in enumerate(self._ids)]
        for slot, ids in enumerate(self._contenders.values(), 1):
            numbers[slot] = [places.get(resource, unwanted) for resource in ids]
        return numbers.reshape(1, -1, *self._claims.shape[2:])

    def _proposed(self, carry: Carry, percept: Percept) -> tuple[Opening, Said, Tensor | None]:
        opening, said = self.lone.propose(carry, percept)
        return opening, said, self._wire.levels_of(said.sent)

    def _revised(self, said: Said, news: News, rate: Tensor) -> tuple[Said, Tensor | None]:
        said = self.lone.revise(said, dataclasses.replace(news, values=self._wire.values_of(news.values)), rate)
        return said, self._wire.levels_of(said.sent)

    def _first_bid(self, opening: Opening, said: Said, draws: Any) -> tuple[Bidding, Stance, Tensor]:
        bidding, stance = self.lone.bid(opening, said, draws)
        return bidding, stance, settling.told(stance)

    def _answered(self, plan: Plan, stance: Stance, news: News) -> tuple[Stance, Tensor]:
        stance = self.lone.answer(plan, stance, news)
        return stance, settling.told(stance)


def _decode_stances(bodies: list[bytes]) -> np.ndarray:
    return np.frombuffer(b"".join(bodies), "<f4").reshape(len(bodies), -1)
