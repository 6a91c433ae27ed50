"""A separate agent's network, as the pure functions that `marl.deploy.portable` calls. Each returns a tuple."""

import dataclasses
import itertools
import zlib
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from marl.deploy.lone import Decided, LoneContest, LoneExchange, News, Opening, Said, Units, slots_of
from marl.deploy.portable.role import Role
from marl.envs.spec import Observation
from marl.nn import Actor
from marl.policy.negotiation.claims import settling
from marl.policy.negotiation.claims.settling import Plan, Stance
from marl.policy.negotiation.deals.terms import PAYMENT, Terms, allowed
from marl.policy.negotiation.topology import Fixed
from marl.policy.step import Carry, Percept
from marl.rollout.exploration import Playing

FEWEST_SLOTS = 16  # for contenders. More are added by doubling, so that few captures are needed
Perceived: TypeAlias = tuple[Observation, Tensor, Tensor]  # with the reward, and the steps that have elapsed
Thrown: TypeAlias = tuple[Tensor, ...]  # whether to sample, and then the random numbers


class _LoadedDice:
    """Stands in for a generator. It gives the numbers that have been thrown, and notes what it was asked for."""

    def __init__(self, throws: Sequence[Tensor] = ()) -> None:
        self._throws = iter(throws)
        self.asked: list[tuple[str, list[int]]] = []

    def __getattr__(self, method: str) -> Any:
        def throw(size: Sequence[int], dtype: Any = None) -> Tensor:
            self.asked.append((method, list(size)))
            thrown = next(self._throws, None)
            return torch.zeros(size) if thrown is None else thrown

        return throw


class _PlayingAsThrown(Playing):
    def act_on(self, commits: Tensor, masks: Tensor, thrown: Any) -> Tensor:
        samples, *throws = thrown
        sampled = self.head.sample(commits, masks, self.head.draw(1, _LoadedDice(throws)))
        return sampled.where(samples, self.head.greedy(commits, masks))


class Brain(nn.Module):
    parts: tuple[str, ...]  # the names of its functions
    lone: Any

    def __init__(self, team: Actor, seat: int, seed: int, lone: type[LoneExchange | LoneContest]) -> None:
        super().__init__()
        self.actor = team.alone(seat)
        self.lone = lone(_PlayingAsThrown(self.actor, None, seed=seed))
        self.role = _role_of(team, seat, self.actor)
        self._exchange = self.lone.exchange
        self._units = Units(self.actor)
        self._rates = torch.cat([torch.zeros(1, 1, 0), *self.lone.rates], 2)  # [1, 1, round]
        self._stays = torch.zeros(1, 1, dtype=torch.bool)

    def _percept(self, perceived: Perceived) -> Percept:
        seen, reward, elapsed = perceived
        return Percept(seen, reward, self._stays, elapsed)

    def _rate_of(self, turn: Tensor) -> Tensor:
        return self._rates.index_select(2, turn)

    def _levels_of(self, values: Tensor | None) -> Tensor | None:
        """What stands for them on the wire."""
        quantiser = self._exchange.quantiser
        return values if values is None or quantiser is None else quantiser.levels(values)

    def _values_of(self, levels: Tensor) -> Tensor:
        quantiser = self._exchange.quantiser
        return levels if quantiser is None else quantiser.values(levels)

    def _ending(self, carry: Carry, commits: Tensor) -> tuple[Carry, Tensor, Tensor]:
        return carry, self._units(carry.actions[0]), commits.sum(2)


class Negotiating(Brain):
    parts: tuple[str, ...] = ("propose", "revise", "commit")

    def __init__(self, team: Actor, seat: int, seed: int) -> None:
        super().__init__(team, seat, seed, LoneExchange)

    def propose(self, carry: Carry, perceived: Perceived) -> tuple:
        opening, said = self.lone.propose(carry, self._percept(perceived))
        return opening, opening.holds, said, self._levels_of(said.sent), said.sends

    def revise(
        self, opening: Opening, said: Said, levels: Tensor, audible: Tensor, rivals: Tensor, turn: Tensor
    ) -> tuple:
        exchange = self._exchange
        heard = exchange.received(
            self._values_of(levels), audible, rivals[..., None] if exchange.hears_rivals else None
        )
        said = self.lone.revise(said, opening.inputs.masks, heard, audible, self._rate_of(turn))
        return said, self._levels_of(said.sent), said.sends

    def commit(self, carry: Carry, perceived: Perceived, opening: Opening, said: Said, thrown: Thrown) -> tuple:
        return self._ending(*self.lone.commit(carry, self._percept(perceived), opening, said, thrown))


class Dealing(Negotiating):
    """A clause is an encoded action, and then a payment."""

    parts = (*Negotiating.parts, "draft", "vote")

    def __init__(self, team: Actor, seat: int, seed: int) -> None:
        super().__init__(team, seat, seed)
        self._seat = seat
        agents = team.spec.agents
        parties = [name for name in agents if name != agents[seat] and name not in team.unlearned]
        topology = self.actor.network.dealer.topology
        is_fixed = isinstance(topology, Fixed)
        listeners = [name for name in parties if not is_fixed or seat in topology.heard[agents.index(name)]]
        self.role = dataclasses.replace(self.role, kind="party", parties=parties, listeners=listeners)

    def draft(self, opening: Opening, said: Said, is_chair: Tensor, is_party: Tensor) -> tuple:
        dealer = self.actor.network.dealer
        terms = dealer.draft(self._known(opening, said), opening.inputs.masks, is_chair, is_party, None).terms
        return (torch.cat([terms.actions, terms.payments[..., None]], -1),)

    def vote(self, opening: Opening, said: Said, is_chair: Tensor, is_party: Tensor, clauses: Tensor) -> tuple:
        """Whether it could do what it is asked, whether it would, and that action, flat."""
        seen = opening.inputs
        terms = Terms(is_chair, is_party, clauses[..., :-1], clauses[..., -1])
        own = terms.actions[:, self._seat, None]
        is_allowed = allowed(self.actor.spec.layout, own, seen.masks, seen.waiting)
        is_willing = self.actor.network.dealer.judge.margins(self._known(opening, said), terms) > 0
        return is_allowed, is_willing, self._units(own[0])

    def commit(  # type: ignore[override]
        self,
        carry: Carry,
        perceived: Perceived,
        opening: Opening,
        said: Said,
        thrown: Thrown,
        clause: Tensor,
        binds: Tensor,
    ) -> tuple:
        decision, intent = self.lone.decided(opening, said, thrown)
        actions = clause[..., :-1].where(binds, intent.actions)
        intent = dataclasses.replace(intent, actions=actions, rewards={PAYMENT: clause[..., -1].where(binds, 0)})
        return self._ending(
            self.lone.finish(carry, self._percept(perceived), opening, decision, intent), decision.commits
        )

    def _known(self, opening: Opening, said: Said) -> Tensor:
        network = self.actor.network
        commit = self._exchange.protocol.commit(said.proposal)
        return network.dealer.with_identities(network.after_talking(opening.embeddings, commit))


class Claiming(Brain):
    """`numbers`, `values` and `audible` are those of `News`."""

    parts = ("propose", "revise", "bid", "answer", "commit")

    def __init__(self, team: Actor, seat: int, seed: int) -> None:
        super().__init__(team, seat, seed, LoneContest)
        layout = team.spec.observation_layout.claims
        assert layout is not None
        doublings = (max(len(team.spec.agents) - 2, 0) // FEWEST_SLOTS).bit_length()
        self.role = dataclasses.replace(
            self.role,
            kind="claimant",
            settling=self._exchange.settling,
            options=layout.options,
            claims=layout.claims,
            stance_size=settling.TOLD,
            slot_counts=tuple(FEWEST_SLOTS << each for each in range(doublings + 1)),
        )

    def propose(self, carry: Carry, perceived: Perceived) -> tuple:
        opening, said = self.lone.propose(carry, self._percept(perceived))
        return opening, opening.options.claims.flatten() - 1, said, self._levels_of(said.sent)

    def revise(self, said: Said, numbers: Tensor, levels: Tensor, audible: Tensor, turn: Tensor) -> tuple:
        said = self.lone.revise(said, News(numbers, self._values_of(levels), audible), self._rate_of(turn))
        return said, self._levels_of(said.sent)

    def bid(self, opening: Opening, said: Said, thrown: Thrown) -> tuple:
        decided, plan, stance = self.lone.bid(opening, said, thrown)
        return decided, plan, *_taking(stance)

    def answer(self, plan: Plan, stance: Stance, numbers: Tensor, values: Tensor, audible: Tensor) -> tuple:
        return _taking(self.lone.answer(plan, stance, News(numbers, values, audible)))

    def commit(self, carry: Carry, perceived: Perceived, opening: Opening, decided: Decided, stance: Stance) -> tuple:
        carry = self.lone.commit(carry, self._percept(perceived), opening, decided, stance)
        return self._ending(carry, decided[0].commits)


def _taking(stance: Stance) -> tuple[Stance, Tensor, Tensor, Tensor]:
    """With what it tells the others, the options that it has been refused, and whether it has been granted one."""
    return stance, settling.told(stance), stance.refused, stance.bid == settling.TAKEN


def brain_of(team: Actor, seat: int, seed: int) -> Brain:
    kind = Claiming if team.spec.has_claims else Dealing if team.config.deals else Negotiating
    return kind(team, seat, seed)


def _role_of(team: Actor, seat: int, alone: Actor) -> Role:
    spec = team.spec
    config = team.config
    exchange = team.network.exchange
    teammates = team.groups.teammates()[seat]
    audible = (teammates | config.talk_across_teams) & (np.arange(len(spec.agents)) != seat)
    senders = slots_of(team, seat)
    heard = itertools.compress(spec.agents, audible) if senders is None else filter(None, senders)
    weights = b"".join(each.detach().numpy().tobytes() for each in team.network.parameters())
    alone.head.draw(1, dice := _LoadedDice())
    return Role(
        name=spec.agents[seat],
        agents=list(spec.agents),
        kind="negotiator",
        deterministic=team.deterministic,
        has_turns=spec.has_turns,
        action_repeat=config.action_repeat,
        needs_rewards=bool(config.history and config.history_rewards),
        dice=dice.asked,
        policy=zlib.crc32(weights, config.bits) & 0xFFFF,
        bits=config.bits,
        width=exchange.width,
        rounds=exchange.rounds,
        idle_rounds=max(config.rounds - exchange.rounds, 0),
        neighbours=list(dict.fromkeys(heard)),
        rivals=list(itertools.compress(spec.agents, ~teammates)),
        slots=exchange.slots,
        senders=senders,
        action=spec.actions[seat],
        action_size=int(spec.layout.has_entry[seat].sum()),
        action_width=spec.layout.width,
    )
