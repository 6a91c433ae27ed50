"""What every exchange shares: how many rounds it takes, at what rates, and with what noise."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from marl.batches import Array, Batch
from marl.config.settings import PolicyConfig
from marl.policy.groups import AgentGroups
from marl.policy.mechanisms import Choice
from marl.policy.negotiation.channel import Channel, Quantiser
from marl.policy.negotiation.deals.terms import Deal, Lots
from marl.policy.negotiation.protocols import Proposal

LEAST_RATE = 0.01  # a round at a lower one is not worth taking
STILL = 0.001  # a proposal has stopped once a round moves none of its values further

# From a proposal, a round's number and its rate [copy, agent, 1], to the revised proposal.
Round: TypeAlias = Callable[[Proposal, int, Tensor], Proposal]


@dataclass
class Noise(Batch):
    """Everything random in an actor. With this, a learner can rerun it exactly."""

    rates: Array  # [copy, agent, round], and zero for a round that is not taken
    delivered: Array  # [copy, agent, round, slot] bool, with no slots if nothing is ever dropped
    interference: Array = None  # [copy, agent, round, slot, value], of deviation 1, on a noisy channel
    choices: dict[str, Array] = field(default_factory=dict)  # that decides each named choice: [copy, agent, ...]
    private: Array = None  # [copy, agent, 1], from 0 to 1, under --private-input
    whims: Array = None  # [copy, agent, option, 2], when claims are explored: on its ranking, and on its bids
    lots: Lots | None = None  # under deals
    member: Array = None  # [copy, agent, member], one-hot: of an ensemble, for an episode that starts now


@dataclass
class ActorOutput:
    """Each list has an entry for each round."""

    commit: Tensor  # [copy, agent, action], unsquashed
    choices: dict[str, Choice] = field(default_factory=dict)  # whatever is sampled beside the action
    rates: Array = None  # those of the noise, but zero once the proposals have stopped moving
    bids: Tensor | None = None  # [copy, agent, option], under claims
    known: Tensor | None = None  # [copy, agent, feature], under deals: what an agent proposes and votes from
    deal: Deal | None = None
    send_logits: Tensor | None = None  # [copy, agent, round], under a talk cost
    proposals: list[Proposal] = field(default_factory=list)  # what the round began with
    offers: list[Tensor] = field(default_factory=list)  # as they went out: [copy, agent, value]
    expected: list[Tensor] = field(default_factory=list)  # who sent within reach: [copy, agent, slot]
    audible: list[Tensor] = field(default_factory=list)  # those of them whose offers arrived
    attention: list[Tensor] = field(default_factory=list)  # on shared windows: [copy, agent, slot, step]
    speakers: Tensor | None = None  # who is in each slot: [agent, slot], or [copy, agent, slot]


class Rounds(nn.Module):
    """A team takes `rounds` in play. In training, each decision draws its number from there up to --most-rounds."""

    slots: int  # on which an offer can be lost, for each agent
    width: int  # values in an offer
    quantiser: Quantiser | None
    gate: Any  # which chooses whether to send
    delay = 0
    proposed = 0  # the first values of an offer, if it has a proposal and then a message
    settling = 0  # further rounds, which revise nothing
    # For analysis: changes what is about to arrive, [copy, speaker, value], in a round.
    tamper: Callable[[Tensor, int], Tensor] | None = None

    def __init__(self, groups: AgentGroups, config: PolicyConfig, anneals: bool) -> None:
        """A protocol that `anneals` revises less at a lower rate."""
        super().__init__()
        self.channel = Channel(config)
        self._bits = config.bits
        self._agents = len(groups.agents)
        self._anneal_mean = config.anneal_mean
        self._anneal_std = config.anneal_std
        self._most = max(config.rounds, config.most_rounds or 0) if config.rounds else 0
        if anneals and not config.delay:  # offers in flight have a place for every round
            rates = (config.anneal_mean**turn for turn in range(self._most))
            self._most = len(list(itertools.takewhile(lambda rate: rate >= LEAST_RATE, rates)))
        self.rounds = self._fewest = min(config.rounds, self._most)

    def ask_for(self, rounds: int) -> None:
        """In a trained team. It stops at the most that it has learned to use, since after those its proposals drift."""
        self.rounds = self._most = min(rounds, self._most)

    @property
    def may_stop_early(self) -> bool:
        """Past the rounds that it always takes, a team stops once its proposals do."""
        return self.rounds > self._fewest

    def is_random(self, deterministic: bool) -> bool:
        """If not, all noise of one size is the same."""
        return self.channel.drop_rate > 0 or self.channel.rival_noise > 0 or (self._most > 1 and not deterministic)

    def draw_noise(self, copies: int, rng: np.random.Generator, deterministic: bool = False) -> Noise:
        """Offers are lost even when acting deterministically: the radio is no better then."""
        rounds = self.rounds if deterministic else self._most
        shape = (copies, self._agents, rounds)
        rates = np.ones(shape, np.float32)
        if rounds > 1:
            factors = rates * self._anneal_mean
            if not deterministic:
                factors = (factors + self._anneal_std * rng.standard_normal(shape, np.float32)).clip(0, 1)
            rates[..., 1:] = factors[..., 1:].cumprod(-1)
        if rounds > self.rounds:
            rates *= np.arange(rounds) < rng.integers(self.rounds, rounds + 1, (copies, 1, 1))
        return Noise(
            rates,
            self.channel.draw_deliveries((copies, self._agents, rounds + self.settling), self.slots, rng),
            self.channel.draw_interference((*shape, self.slots, self.width), rng),
            self.draw_choices(copies, None if deterministic else rng),
        )

    def draw_choices(self, copies: int, rng: np.random.Generator | None) -> dict[str, np.ndarray]:
        return {}

    def no_noise(self, alive: Tensor) -> Noise:
        """Deterministic, on a channel that loses nothing."""
        shape = (*alive.shape, self.rounds)
        rates = (self._anneal_mean ** torch.arange(self.rounds, device=alive.device)).expand(shape)
        delivered = alive.new_zeros(*alive.shape, self.rounds + self.settling, 0)
        return Noise(rates, delivered, None, zeros_for(self.draw_choices(1, None), alive))

    def bits_in(self, offers: int, decisions: int) -> int:
        """All that agents send in so many decisions, in which they made so many offers. Headers are left out."""
        return offers * self.width * self._bits

    def _after_rounds(self, proposal: Proposal, rates: Tensor, alive: Tensor, take: Round) -> tuple[Proposal, Tensor]:
        """Also returns the rates at which they were taken."""
        for turn in range(rates.shape[2]):
            rate = rates[:, :, turn, None]
            revised = take(proposal, turn, rate)
            if turn >= self._fewest:  # not every protocol heeds a rate of zero
                revised = replace(revised, z=revised.z.where(rate > 0, proposal.z))
            if self.may_stop_early and turn + 1 >= self._fewest:
                moved = ((revised.z - proposal.z).abs().amax(2) * alive).amax(1)  # [copy]
                is_to_come = torch.arange(rates.shape[2], device=rates.device) > turn
                rates = rates.masked_fill((moved < STILL)[:, None, None] & is_to_come, 0)
                if not torch.compiler.is_exporting() and not rates[:, :, turn + 1 :].any():
                    return revised, rates
            proposal = revised
        return proposal, rates


def zeros_for(choices: dict[str, np.ndarray], alive: Tensor) -> dict[str, Tensor]:
    """No noise for those choices, in as many rows and agents as `alive` has."""
    return {name: torch.zeros(*alive.shape, *each.shape[2:], device=alive.device) for name, each in choices.items()}
