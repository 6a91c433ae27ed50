"""The rounds of one decision, for every copy and agent at once: a protocol, plus a gather."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from marl.batches import Array, Batch
from marl.config.settings import PolicyConfig
from marl.policy.groups import AgentGroups, GroupMLP
from marl.policy.negotiation.channel import EXACT, Channel, DelayLine, Quantiser
from marl.policy.negotiation.protocols import Proposal, Protocol, Shape, find_protocol
from marl.policy.negotiation.topology import make_topology

Squash: TypeAlias = Callable[[Tensor], Tensor]
TALKATIVE = 2.0  # the first logit of sending: an agent must be heard before it can learn what that is worth
CERTAIN = 1e9


@dataclass
class Noise(Batch):
    """Everything random in an exchange. With this, a learner can rerun it exactly."""

    rates: Array  # [copy, agent, round]
    delivered: Array  # [copy, agent, round, slot] bool, with no slots if nothing is ever dropped
    static: Array = None  # [copy, agent, round, slot, value], of deviation 1, on a noisy channel
    thresholds: Array = None  # [copy, agent, round], under a talk cost: an agent sends if its logit is higher

    def as_sent(self, logits: Tensor) -> "Noise":
        """With the choices that these logits made, whatever the weights become."""
        return replace(self, thresholds=torch.where(logits > self.thresholds, -CERTAIN, CERTAIN))


@dataclass
class ActorOutput:
    """Each list has an entry for each round."""

    commit: Tensor  # [copy, agent, action], unsquashed
    proposals: list[Proposal] = field(default_factory=list)  # what it began with
    offers: list[Tensor] = field(default_factory=list)  # as they went out: [copy, agent, value]
    logits: list[Tensor] = field(default_factory=list)  # of sending them, under a talk cost: [copy, agent]
    expected: list[Tensor] = field(default_factory=list)  # who sent within reach: [copy, agent, slot]
    audible: list[Tensor] = field(default_factory=list)  # those of them whose offers arrived
    attention: list[Tensor] = field(default_factory=list)  # on shared windows: [copy, agent, slot, step]
    speakers: Tensor | None = None  # who is in each slot: [agent, slot], or [copy, agent, slot]

    @property
    def send_logits(self) -> Tensor:
        """[copy, agent, round]"""
        return torch.stack(self.logits, -1)


class Exchange(nn.Module):
    team_of: Tensor
    # For analysis: changes what is about to arrive, [copy, speaker, value], in a round.
    tamper: Callable[[Tensor, int], Tensor] | None = None

    def __init__(
        self, groups: AgentGroups, config: PolicyConfig, codes: int, actions: int, chances: int = 0, reader: Any = None
    ) -> None:
        """The last `chances` of the `actions` are probabilities. A `reader` attends over shared windows."""
        super().__init__()
        self.rounds, self.delay, self._agents = config.rounds, config.delay * bool(config.rounds), len(groups.agents)
        self._anneal_mean, self._anneal_std = config.anneal_mean, config.anneal_std
        self._shared, self.reader = codes * config.share_observations if reader is None else reader.width, reader
        self.hears_rivals = config.hears_rivals
        self.topology = make_topology(config.topology, groups.as_one_team() if config.talk_across_teams else groups)
        self.channel = Channel(config)
        self.register_buffer("team_of", torch.as_tensor(groups.team_of), persistent=False)
        beside = (self._shared if reader is None else reader.size) + self.hears_rivals
        shape = Shape(codes, actions, beside, self.topology.slots, self.topology.ordered)
        self.protocol: Protocol = find_protocol(config.protocol)(groups, config, shape)

        self.proposed = self.protocol.proposed  # values of an offer that are a proposal; a message follows them
        lows = -torch.ones(self.proposed + config.message_size)
        lows[self.proposed - chances * bool(self.proposed) : self.proposed] = 0
        self.offer_size, self.width = len(lows), len(lows) + self._shared
        self.quantiser = None if config.bits == EXACT else Quantiser(config.bits, lows)
        self.gate = GroupMLP(groups, [codes + len(lows), config.hidden, 1], 0.1) if config.chooses_to_send else None
        if self.gate is not None:
            nn.init.constant_(self.gate.last.bias, TALKATIVE)

    def is_random(self, deterministic: bool) -> bool:
        """If not, all noise of one size is the same."""
        sampled = self.rounds > 1 or self.gate is not None
        return self.channel.drop_rate > 0 or self.channel.rival_noise > 0 or (sampled and not deterministic)

    def draw_noise(self, copies: int, rng: np.random.Generator, deterministic: bool = False) -> Noise:
        """Offers are lost even when acting deterministically: the radio is no better then."""
        shape, slots = (copies, self._agents, self.rounds), self.topology.slots
        rates = np.ones(shape, np.float32)
        if self.rounds > 1:
            factors = rates * self._anneal_mean
            if not deterministic:
                factors = (factors + self._anneal_std * rng.standard_normal(shape, np.float32)).clip(0, 1)
            rates[..., 1:] = factors[..., 1:].cumprod(-1)
        noise = Noise(rates, self.channel.draw_deliveries(shape, slots, rng))
        noise.static = self.channel.draw_static((*shape, slots, self.width), rng)
        if self.gate is not None:
            noise.thresholds = (np.zeros(shape) if deterministic else rng.logistic(size=shape)).astype(np.float32)
        return noise

    def no_noise(self, alive: Tensor) -> Noise:
        """Deterministic, on a channel that loses nothing."""
        shape = (*alive.shape, self.rounds)
        rates = (self._anneal_mean ** torch.arange(self.rounds, device=alive.device)).expand(shape)
        return Noise(rates, alive.new_zeros(*shape, 0), None, None if self.gate is None else torch.zeros_like(rates))

    def initial_state(self, sequences: int, axes: int, like: Tensor) -> dict[str, Tensor]:
        """Offers in flight: who spoke and from where, and for each round what was said and whether."""
        widths = {"speakers": 1 + axes} | {f"round_{turn}": self.width + 1 for turn in range(self.rounds)}
        shape = (sequences, self._agents, self.delay)
        return {name: like.new_zeros(*shape, width) for name, width in widths.items()} if self.delay else {}

    def propose(self, codes: Tensor) -> Proposal:
        if self.reader is None:
            return self.protocol.propose(codes)
        codes, window = codes.split([codes.shape[-1] - self._shared, self._shared], -1)
        return replace(self.protocol.propose(codes), window=window)

    def revise(
        self, proposal: Proposal, offer: Tensor, heard: Tensor, audible: Tensor, rate: Tensor
    ) -> tuple[Proposal, Tensor | None]:
        """Also returns the weights of any attention on shared windows."""
        weights = None
        if self.reader is not None:
            offers, windows, rivals = heard.split([self.offer_size, self._shared, int(self.hears_rivals)], -1)
            read, weights = self.reader(proposal.codes, windows)
            heard = torch.cat([offers, read, rivals], -1)
        return replace(self.protocol.revise(proposal, offer, heard, audible, rate), window=proposal.window), weights

    def speak(self, proposal: Proposal, squash: Squash) -> tuple[Tensor, Tensor, Tensor | None]:
        """An agent's offer, all that goes out for it, and the logit of sending that if there is a choice."""
        offer = self.protocol.send(proposal, squash)
        shared = proposal.codes if proposal.window is None else proposal.window
        sent = torch.cat([offer, shared], -1) if self._shared else offer
        logit = None if self.gate is None else self.gate(torch.cat([proposal.codes, offer.detach()], -1)).squeeze(-1)
        return offer, sent if self.quantiser is None else self.quantiser(sent), logit

    def received(self, heard: Tensor, audible: Tensor, rivals: Tensor | None) -> Tensor:
        """What a protocol is handed: zeros where nothing arrived and, between teams, a last 1 for a rival's offer."""
        if rivals is not None:
            heard = torch.cat([heard, rivals.expand(*heard.shape[:-1], 1).float()], -1)
        return heard * audible[..., None].float()

    def forward(
        self,
        codes: Tensor,
        alive: Tensor,
        positions: Tensor,
        noise: Noise,
        squash: Squash,
        line: DelayLine | None = None,
        persuading: bool = False,
    ) -> ActorOutput:
        """A gradient passes from a listener to a rival only when `persuading`: it must then be that rival's own."""
        proposal = self.propose(codes)
        if not self.rounds:
            return ActorOutput(self.protocol.commit(proposal))
        spoke, places = alive, positions
        if line is not None:  # an offer is heard from where its speaker then stood, even if that has since left
            speakers = line("speakers", torch.cat([alive[..., None].float(), positions], -1))
            spoke, places = speakers[..., 0] > 0, speakers[..., 1:]
        neighbours = self.channel.in_range(self.topology(spoke, positions, places), positions, places)
        output = ActorOutput(codes, speakers=neighbours.index)
        rivals = (self.team_of[neighbours.index] != self.team_of[:, None])[..., None] if self.hears_rivals else None
        for turn in range(self.rounds):
            offer, sent, logit = self.speak(proposal, squash)
            output.proposals.append(proposal)
            output.offers.append(sent)
            sends = None
            if logit is not None:
                output.logits.append(logit)
                sends = (logit > noise.thresholds[:, :, turn])[..., None].float()
            if line is not None:
                both = torch.cat([sent, torch.ones_like(alive[..., None].float()) if sends is None else sends], -1)
                sent, arriving = line(f"round_{turn}", both).split([self.width, 1], -1)
                sends = None if sends is None else arriving
            if self.tamper is not None:
                sent = self.tamper(sent, turn)
            expected = (
                neighbours.audible if sends is None else neighbours.audible & (neighbours.gather(sends)[..., 0] > 0)
            )
            audible = expected & noise.delivered[:, :, turn] if noise.delivered.shape[-1] else expected
            heard = neighbours.gather(sent)
            if rivals is not None and not persuading:
                heard = heard.detach().where(rivals, heard)
            heard = self.channel.noisy(heard, None if noise.static is None else noise.static[:, :, turn], rivals)
            heard = self.received(heard, audible, rivals)
            proposal, weights = self.revise(proposal, offer, heard, audible, noise.rates[:, :, turn, None])
            output.attention += [] if weights is None else [weights]
            output.expected.append(expected)
            output.audible.append(audible)
        output.commit = self.protocol.commit(proposal)
        return output
