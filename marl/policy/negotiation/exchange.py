"""The rounds of one decision, for every copy and agent at once: a protocol, plus a gather."""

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
from marl.policy.negotiation.channel import EXACT, Channel, DelayLine, Quantiser
from marl.policy.negotiation.protocols import Proposal, Protocol, Shape, find_protocol
from marl.policy.negotiation.sending import Gate
from marl.policy.negotiation.topology import Neighbours, make_topology

Squash: TypeAlias = Callable[[Tensor], Tensor]


@dataclass
class Noise(Batch):
    """Everything random in an actor. With this, a learner can rerun it exactly."""

    rates: Array  # [copy, agent, round]
    delivered: Array  # [copy, agent, round, slot] bool, with no slots if nothing is ever dropped
    interference: Array = None  # [copy, agent, round, slot, value], of deviation 1, on a noisy channel
    choices: dict[str, Array] = field(default_factory=dict)  # that decides each named choice: [copy, agent, ...]


@dataclass
class ActorOutput:
    """Each list has an entry for each round."""

    commit: Tensor  # [copy, agent, action], unsquashed
    choices: dict[str, Choice] = field(default_factory=dict)  # whatever is sampled beside the action
    send_logits: Tensor | None = None  # [copy, agent, round], under a talk cost
    proposals: list[Proposal] = field(default_factory=list)  # what the round began with
    offers: list[Tensor] = field(default_factory=list)  # as they went out: [copy, agent, value]
    expected: list[Tensor] = field(default_factory=list)  # who sent within reach: [copy, agent, slot]
    audible: list[Tensor] = field(default_factory=list)  # those of them whose offers arrived
    attention: list[Tensor] = field(default_factory=list)  # on shared windows: [copy, agent, slot, step]
    speakers: Tensor | None = None  # who is in each slot: [agent, slot], or [copy, agent, slot]


class Exchange(nn.Module):
    team_of: Tensor
    # For analysis: changes what is about to arrive, [copy, speaker, value], in a round.
    tamper: Callable[[Tensor, int], Tensor] | None = None

    def __init__(
        self,
        groups: AgentGroups,
        config: PolicyConfig,
        embeddings: int,
        actions: int,
        chances: int = 0,
        reader: Any = None,
    ) -> None:
        """The last `chances` of the `actions` are probabilities. A `reader` attends over shared windows."""
        super().__init__()
        self.rounds = config.rounds
        self.delay = config.delay if config.rounds else 0
        self.hears_rivals = config.hears_rivals
        self._agents = len(groups.agents)
        self._anneal_mean = config.anneal_mean
        self._anneal_std = config.anneal_std
        self.reader = reader
        self.topology = make_topology(config.topology, groups.as_one_team() if config.talk_across_teams else groups)
        self.channel = Channel(config)
        self.register_buffer("team_of", torch.as_tensor(groups.team_of), persistent=False)

        self._shared = embeddings * config.share_observations if reader is None else reader.width  # sent with an offer
        beside = (self._shared if reader is None else reader.size) + self.hears_rivals
        shape = Shape(embeddings, actions, beside, self.topology.slots, self.topology.ordered)
        self.protocol: Protocol = find_protocol(config.protocol)(groups, config, shape)
        self.proposed = self.protocol.proposed  # values of an offer that are a proposal; a message follows them
        self.offer_size = self.proposed + config.message_size
        self.width = self.offer_size + self._shared

        lows = -torch.ones(self.offer_size)
        if self.proposed:
            lows[self.proposed - chances : self.proposed] = 0
        self.quantiser = None if config.bits == EXACT else Quantiser(config.bits, lows)
        self.gate = Gate(groups, config, embeddings + self.offer_size) if config.chooses_to_send else None

    def is_random(self, deterministic: bool) -> bool:
        """If not, all noise of one size is the same."""
        sampled = self.rounds > 1 or self.gate is not None
        return self.channel.drop_rate > 0 or self.channel.rival_noise > 0 or (sampled and not deterministic)

    def draw_noise(self, copies: int, rng: np.random.Generator, deterministic: bool = False) -> Noise:
        """Offers are lost even when acting deterministically: the radio is no better then."""
        shape = (copies, self._agents, self.rounds)
        rates = np.ones(shape, np.float32)
        if self.rounds > 1:
            factors = rates * self._anneal_mean
            if not deterministic:
                factors = (factors + self._anneal_std * rng.standard_normal(shape, np.float32)).clip(0, 1)
            rates[..., 1:] = factors[..., 1:].cumprod(-1)
        return Noise(
            rates,
            self.channel.draw_deliveries(shape, self.topology.slots, rng),
            self.channel.draw_interference((*shape, self.topology.slots, self.width), rng),
            self.draw_choices(copies, None if deterministic else rng),
        )

    def draw_choices(self, copies: int, rng: np.random.Generator | None) -> dict[str, np.ndarray]:
        return {} if self.gate is None else self.gate.draw_noise((copies, self._agents, self.rounds), rng)

    def no_noise(self, alive: Tensor) -> Noise:
        """Deterministic, on a channel that loses nothing."""
        shape = (*alive.shape, self.rounds)
        rates = (self._anneal_mean ** torch.arange(self.rounds, device=alive.device)).expand(shape)
        return Noise(rates, alive.new_zeros(*shape, 0), None, zeros_for(self.draw_choices(1, None), alive))

    def initial_state(self, sequences: int, axes: int, like: Tensor) -> dict[str, Tensor]:
        """Offers in flight: who spoke and from where, and for each round what was said and whether."""
        widths = {"speakers": 1 + axes} | {f"round_{turn}": self.width + 1 for turn in range(self.rounds)}
        shape = (sequences, self._agents, self.delay)
        return {name: like.new_zeros(*shape, width) for name, width in widths.items()} if self.delay else {}

    def forward(
        self,
        embeddings: Tensor,
        alive: Tensor,
        positions: Tensor,
        noise: Noise,
        squash: Squash,
        line: DelayLine | None = None,
        persuading: bool = False,
    ) -> ActorOutput:
        """A gradient passes from a listener to a rival only when `persuading`: it must then be that rival's own."""
        proposal = self.propose(embeddings)
        if not self.rounds:
            return ActorOutput(self.protocol.commit(proposal))
        neighbours = self._neighbours(alive, positions, line)
        rivals = (self.team_of[neighbours.index] != self.team_of[:, None])[..., None] if self.hears_rivals else None
        output = ActorOutput(embeddings, speakers=neighbours.index)
        logits = []
        for turn in range(self.rounds):
            offer, sent, logit = self.speak(proposal, squash)
            output.proposals.append(proposal)
            output.offers.append(sent)
            logits.append(logit)

            sends = None if logit is None else Gate.sends(logit, noise, turn)
            heard, expected = self._arriving(sent, sends, neighbours, line, turn)
            audible = expected & noise.delivered[:, :, turn] if noise.delivered.shape[-1] else expected
            output.expected.append(expected)
            output.audible.append(audible)

            if rivals is not None and not persuading:
                heard = heard.detach().where(rivals, heard)
            if noise.interference is not None:
                heard = self.channel.noisy(heard, noise.interference[:, :, turn], rivals)
            heard = self.received(heard, audible, rivals)
            proposal, weights = self.revise(proposal, offer, heard, audible, noise.rates[:, :, turn, None])
            if weights is not None:
                output.attention.append(weights)
        output.commit = self.protocol.commit(proposal)
        if self.gate is not None:
            output.send_logits = torch.stack(logits, -1)  # type: ignore[arg-type]
            output.choices = self.gate.choices(output.send_logits, noise, alive)
        return output

    def propose(self, embeddings: Tensor) -> Proposal:
        if self.reader is None:
            return self.protocol.propose(embeddings)
        embeddings, window = embeddings.split([embeddings.shape[-1] - self._shared, self._shared], -1)
        return replace(self.protocol.propose(embeddings), window=window)

    def speak(self, proposal: Proposal, squash: Squash) -> tuple[Tensor, Tensor, Tensor | None]:
        """An agent's offer, all that goes out for it, and the logit of sending that if there is a choice."""
        offer = self.protocol.send(proposal, squash)
        shared = proposal.embeddings if proposal.window is None else proposal.window
        sent = torch.cat([offer, shared], -1) if self._shared else offer
        logit = None if self.gate is None else self.gate.logit(proposal.embeddings, offer)
        return offer, sent if self.quantiser is None else self.quantiser(sent), logit

    def received(self, heard: Tensor, audible: Tensor, rivals: Tensor | None) -> Tensor:
        """What a protocol is handed: zeros where nothing arrived and, between teams, a last 1 for a rival's offer."""
        if rivals is not None:
            heard = torch.cat([heard, rivals.expand(*heard.shape[:-1], 1).float()], -1)
        return heard * audible[..., None].float()

    def revise(
        self, proposal: Proposal, offer: Tensor, heard: Tensor, audible: Tensor, rate: Tensor
    ) -> tuple[Proposal, Tensor | None]:
        """Also returns the weights of any attention on shared windows."""
        weights = None
        if self.reader is not None:
            offers, windows, rivals = heard.split([self.offer_size, self._shared, int(self.hears_rivals)], -1)
            read, weights = self.reader(proposal.embeddings, windows)
            heard = torch.cat([offers, read, rivals], -1)
        return replace(self.protocol.revise(proposal, offer, heard, audible, rate), window=proposal.window), weights

    def _neighbours(self, alive: Tensor, positions: Tensor, line: DelayLine | None) -> Neighbours:
        spoke = alive
        places = positions
        if line is not None:  # an offer is heard from where its speaker then stood, even if that has since left
            speakers = line("speakers", torch.cat([alive[..., None].float(), positions], -1))
            spoke = speakers[..., 0] > 0
            places = speakers[..., 1:]
        return self.channel.in_range(self.topology(spoke, positions, places), positions, places)

    def _arriving(
        self, sent: Tensor, sends: Tensor | None, neighbours: Neighbours, line: DelayLine | None, turn: int
    ) -> tuple[Tensor, Tensor]:
        """The offer in each of an agent's slots, and whether it was sent. `sends` is None if all always are."""
        flags = None if sends is None else sends[..., None].float()
        if line is not None:
            both = torch.cat([sent, torch.ones_like(sent[..., :1]) if flags is None else flags], -1)
            sent, delayed_flags = line(f"round_{turn}", both).split([self.width, 1], -1)
            flags = None if flags is None else delayed_flags
        if self.tamper is not None:
            sent = self.tamper(sent, turn)
        expected = neighbours.audible if flags is None else neighbours.audible & (neighbours.gather(flags)[..., 0] > 0)
        return neighbours.gather(sent), expected


def zeros_for(choices: dict[str, np.ndarray], alive: Tensor) -> dict[str, Tensor]:
    """No noise for those choices, in as many rows and agents as `alive` has."""
    return {name: torch.zeros(*alive.shape, *each.shape[2:], device=alive.device) for name, each in choices.items()}
