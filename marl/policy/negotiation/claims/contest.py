"""The exchange under claims: rounds of talk about options, and then rounds that settle."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from marl.config.layers import flag
from marl.config.settings import PolicyConfig
from marl.envs.claims import ClaimsLayout
from marl.errors import UsageError
from marl.policy.groups import AgentGroups
from marl.policy.mechanisms import Choice
from marl.policy.negotiation.channel import EXACT, Quantiser
from marl.policy.negotiation.claims import settling
from marl.policy.negotiation.claims.protocol import OptionProtocol
from marl.policy.negotiation.claims.resources import Options, Resources, agents_first, agents_last
from marl.policy.negotiation.protocols import Proposal
from marl.policy.negotiation.rounds import ActorOutput, Noise, Rounds

SETTLED = "settled"  # the name of the choice of an agent's bids and later choices. Its sample is what it was granted
LEAST_CHANCE = 1e-30  # so that each has a logarithm

_BY_CLAIMS = "agents hear those whose claims overlap their own"
_OWN_PROTOCOL = "agents talk about their options, by a protocol of its own"
# The value that each of these settings must keep, and why.
_FIXED = {
    "topology": ("full", _BY_CLAIMS),
    "range": (None, _BY_CLAIMS),
    "protocol": ("negotiate", _OWN_PROTOCOL),
    "proposer": (None, _OWN_PROTOCOL),
    "reviser": (None, _OWN_PROTOCOL),
    "share_observations": (False, _OWN_PROTOCOL),
    "ensemble": (1, _OWN_PROTOCOL),
    "deals": (False, "a chair's terms could give one resource to two agents"),
    "delay": (0, "an offer that comes late cannot prevent a clash"),
    "talk_cost": (0, "an agent that keeps quiet cannot prevent a clash"),
    "action_repeat": (1, "an action that is repeated would take resources that nobody has settled"),
}


class Settlement(NamedTuple):
    """How a decision was settled. Each is [row, agent, option], and they are stacked as its choice's `pinned`."""

    bids: Tensor
    ranks: Tensor  # the highest is the first choice
    was_tried: Tensor
    granted: Tensor  # one-hot


def require_suitable(config: PolicyConfig) -> None:
    for name, (value, reason) in _FIXED.items():
        if getattr(config, name) != value:
            raise UsageError(f"This environment has claims, which cannot be used with {flag(name)}: {reason}.")


class Contest(Rounds):
    """An offer is lost, or made noisy, for all of its listeners at once. Otherwise the work would grow with pairs."""

    seats: Tensor
    slots = 1
    settling = settling.ROUNDS

    def __init__(self, groups: AgentGroups, config: PolicyConfig, layout: ClaimsLayout, embeddings: int) -> None:
        super().__init__(groups, config, anneals=True)
        require_suitable(config)
        if len(groups.teams) > 1:
            raise UsageError(
                "Claims are settled within one team, since rivals would all bid the most. Use --teams one."
            )
        self._layout = layout
        self.gate = None
        self.ids = layout.options * layout.claims  # in every offer
        self.protocol = OptionProtocol(
            groups, layout, embeddings, config.hidden // 2, config.message_size, config.rounds
        )
        self.width = layout.options * self.protocol.said
        lows = torch.tensor([0.0] + [-1.0] * (self.protocol.said - 1)).repeat_interleave(layout.options)
        self.quantiser = None if config.bits == EXACT else Quantiser(config.bits, lows)
        self.register_buffer("seats", torch.arange(len(groups.agents)), persistent=False)

    def keep_only(self, agent: int, group: int) -> None:
        self.seats = self.seats[agent, None]

    def is_random(self, deterministic: bool) -> bool:
        return super().is_random(deterministic) or not deterministic

    def draw_noise(self, copies: int, rng: np.random.Generator, deterministic: bool = False) -> Noise:
        noise = super().draw_noise(copies, rng, deterministic)
        if not deterministic:
            shape = (copies, self._agents, self._layout.options)
            noise.whims = np.stack([rng.gumbel(size=shape), rng.standard_normal(shape)], -1, dtype=np.float32)
        return noise

    def bits_in(self, offers: int, decisions: int) -> int:
        stances = decisions * self.settling
        return super().bits_in(offers, decisions) + EXACT * (self.ids * (offers + stances) + settling.TOLD * stances)

    def forward(self, embeddings: Tensor, options: Options, noise: Noise) -> ActorOutput:
        """The talk. If `noise` is from a step's record, the output also has the choice that was made in settling."""
        protocol = self.protocol
        resources = Resources(options.numbers)
        output = ActorOutput(embeddings)

        def take_round(proposal: Proposal, turn: int, rate: Tensor) -> Proposal:
            offer, sent = self.speak(proposal)
            output.proposals.append(proposal)
            output.offers.append(sent)
            if self.tamper is not None:
                sent = self.tamper(sent, turn)
            if noise.interference is not None:
                sent = self.channel.noisy(sent, noise.interference[:, :, turn, 0], None)
            if noise.delivered.shape[3]:
                sent = sent * noise.delivered[:, :, turn]
            return protocol.revise(proposal, offer, self.hear(sent, resources), rate)

        first = protocol.propose(embeddings, options)
        proposal, output.rates = self._after_rounds(first, noise.rates, options.allowed[:, :, 0], take_round)
        output.commit = protocol.commit(proposal)
        output.bids = protocol.bids(proposal)
        if SETTLED in noise.choices:
            output.choices[SETTLED] = _choice(output.commit, output.bids, options, noise.choices[SETTLED])
        return output

    def speak(self, proposal: Proposal) -> tuple[Tensor, Tensor]:
        """An agent's offer, and the same as it goes out: [row, agent, value], with all the options' chances first."""
        offer = self.protocol.send(proposal)
        sent = agents_first(offer.flatten(0, 1))
        return offer, sent if self.quantiser is None else self.quantiser(sent)

    def hear(self, sent: Tensor, resources: Resources) -> Tensor:
        """An offer that has not arrived is all zeros."""
        return self.protocol.pooled(agents_last(sent).unflatten(0, (self.protocol.said, -1)), resources)

    def settle(self, options: Options, logits: Tensor, bids: Tensor, first: Tensor, noise: Noise) -> Choice:
        """`first` is each agent's first choice, one-hot."""
        scores = logits if noise.whims is None else logits + noise.whims[..., 0]
        drawn = bids if noise.whims is None else bids + noise.whims[..., 1]
        plan = settling.Plan.of(options, scores, first, drawn, self.seats)
        resources = Resources(options.numbers)
        stance = settling.opening(plan)
        for radio in self._radio_while_settling(noise):
            stance = settling.answered(plan, stance, *settling.heard(resources, stance.wanted, stance.bid, *radio))

        was_tried = plan.ranks >= (plan.ranks * ~stance.refused).amax(0).clamp(min=1)
        facts = (agents_first(each).float() for each in (plan.ranks, was_tried, settling.outcome(stance)))
        return _choice(logits, bids, options, torch.stack(Settlement(drawn, *facts), -1))

    def _radio_while_settling(self, noise: Noise) -> list[tuple[Tensor, ...]]:
        """For each round, whose offers arrive, and who is missed because an earlier one of theirs did."""
        if not noise.delivered.shape[3]:
            return [()] * self.settling
        talking, arriving = noise.delivered[..., 0].split([noise.rates.shape[2], self.settling], 2)
        is_known = (talking & (noise.rates > 0)).any(2)
        radio: list[tuple[Tensor, ...]] = []
        for audible in arriving.unbind(2):
            radio.append((audible, is_known & ~audible))
            is_known = is_known | audible
        return radio


def _choice(logits: Tensor, bids: Tensor, options: Options, pinned: Tensor) -> Choice:
    """Later choices are drawn without replacement, and bids are Gaussian. Only those that were tried can matter."""
    drawn, ranks, was_tried, granted = Settlement(*pinned.unbind(-1))
    order = ranks.argsort(2)  # from the last choice to the first, which is the action's own
    chances = options.chances(logits).gather(2, order).clamp(min=LEAST_CHANCE)
    later_choices = ((chances / chances.cumsum(2)).log() * was_tried.gather(2, order))[:, :, :-1]
    counted_bids = was_tried.maximum((torch.arange(ranks.shape[2], device=ranks.device) == 0).float())
    log_prob = later_choices.sum(2) - ((drawn - bids).square() * counted_bids).sum(2) / 2
    return Choice(granted, log_prob, options.allowed[:, :, 0], pinned)
