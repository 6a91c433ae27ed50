"""The rounds of one decision, for every copy and agent at once: a protocol, plus a gather."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from marl.config.settings import PolicyConfig
from marl.policy.groups import AgentGroups
from marl.policy.negotiation.channel import EXACT, DelayLine, Quantiser
from marl.policy.negotiation.protocols import Proposal, Protocol, Shape, find_protocol
from marl.policy.negotiation.protocols.ensemble import Ensemble
from marl.policy.negotiation.rounds import ActorOutput, Noise, Rounds
from marl.policy.negotiation.sending import Gate
from marl.policy.negotiation.topology import Neighbours, make_topology

Squash: TypeAlias = Callable[[Tensor], Tensor]


class Exchange(Rounds):
    team_of: Tensor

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
        super().__init__(groups, config, anneals=config.protocol == "negotiate")
        self.delay = config.delay if config.rounds else 0
        self.hears_rivals = config.hears_rivals
        self.reader = reader
        speakers = groups.as_one_team() if config.talk_across_teams else groups
        self.topology = make_topology(config.topology, speakers, may_name_rivals=config.deals)
        self.slots = self.topology.slots
        self.register_buffer("team_of", torch.as_tensor(groups.team_of), persistent=False)

        self._shared = embeddings * config.share_observations if reader is None else reader.width  # sent with an offer
        beside = (self._shared if reader is None else reader.size) + self.hears_rivals
        shape = Shape(embeddings, actions, beside, self.slots, self.topology.ordered)
        members = [find_protocol(config.protocol)(groups, config, shape) for _ in range(config.ensemble)]
        self.protocol: Protocol | Ensemble = members[0] if config.ensemble == 1 else Ensemble(members)
        self.proposed = self.protocol.proposed  # values of an offer that are a proposal; a message follows them
        self.offer_size = self.proposed + config.message_size
        self.width = self.offer_size + self._shared

        lows = -torch.ones(self.offer_size)
        if self.proposed:
            lows[self.proposed - chances : self.proposed] = 0
        self.quantiser = None if config.bits == EXACT else Quantiser(config.bits, lows)
        self.gate = Gate(groups, config, embeddings + self.offer_size) if config.chooses_to_send else None

    def is_random(self, deterministic: bool) -> bool:
        return super().is_random(deterministic) or (self.gate is not None and not deterministic)

    def draw_choices(self, copies: int, rng: np.random.Generator | None) -> dict[str, np.ndarray]:
        return {} if self.gate is None else self.gate.draw_noise((copies, self._agents, self.rounds), rng)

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
            return ActorOutput(self.protocol.commit(proposal), rates=noise.rates)
        neighbours = self._neighbours(alive, positions, line)
        rivals = (self.team_of[neighbours.index] != self.team_of[:, None])[..., None] if self.hears_rivals else None
        output = ActorOutput(embeddings, speakers=neighbours.index)
        logits = []

        def take_round(proposal: Proposal, turn: int, rate: Tensor) -> Proposal:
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
            proposal, weights = self.revise(proposal, offer, heard, audible, rate)
            if weights is not None:
                output.attention.append(weights)
            return proposal

        proposal, output.rates = self._after_rounds(proposal, noise.rates, alive, take_round)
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
