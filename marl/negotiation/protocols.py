"""What an agent sends, and what it does with what it hears.

A protocol is written for one agent: it treats [copy, agent] as a batch, and is handed whatever has arrived.
"""

import typing
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from marl import references
from marl.batches import Batch
from marl.config.settings import Code, PolicyConfig
from marl.errors import UsageError, did_you_mean
from marl.groups import AgentGroups, GroupLinear, GroupMLP, PerGroup

IMPOSSIBLE = -1e9  # a logit; unlike -inf, it leaves a softmax over nothing finite


@dataclass(frozen=True)
class Sizes:
    context: int
    offer: int  # the proposal, then the message
    heard: int  # an offer, any shared codes and, between teams, 1 for a rival
    neighbours: int


@dataclass(frozen=True)
class Proposal(Batch):
    """Where an agent stands between two rounds."""

    z: Tensor  # [copy, agent, value]: an unsquashed action and message, or a baseline's hidden state
    codes: Tensor  # [copy, agent, code]: what the agent knows
    prepared: Tensor  # the part of a revision that depends on that alone
    window: Tensor | None = None  # what it shares in place of its codes, under --memory attention


@dataclass(frozen=True)
class Shape:
    """What a protocol is built around."""

    codes: int
    actions: int
    shared: int  # values that arrive after each offer: codes, and whether it is a rival's
    slots: int  # for neighbours
    ordered: bool  # a slot has a meaning: left or right


class Protocol(typing.Protocol):
    """A class in this package that has a `name` is a value of --protocol."""

    least_message: ClassVar[int]  # the --message-size that it needs
    proposed: int  # values of its offer that are a proposal. A message follows them

    def __init__(self, groups: AgentGroups, config: PolicyConfig, shape: Shape) -> None: ...

    def propose(self, codes: Tensor) -> Proposal: ...

    def send(self, proposal: Proposal, squash: Callable[[Tensor], Tensor]) -> Tensor:
        """The offer, within -1 and 1. `squash` makes that of an action with a message after it."""

    def revise(self, proposal: Proposal, offer: Tensor, heard: Tensor, audible: Tensor, rate: Tensor) -> Proposal: ...

    def commit(self, proposal: Proposal) -> Tensor:
        """The unsquashed action, were it to stop here."""


def find_protocol(protocol: Code) -> Any:
    """The class of a `Protocol`."""
    if references.is_code(protocol):
        return OwnProtocol
    if protocol not in (known := references.named_classes("marl.negotiation")):
        hint = did_you_mean(str(protocol), known)
        raise UsageError(f"--protocol must be {' or '.join(known)}, or file.py:name, not {protocol!r}.{hint}")
    return known[str(protocol)]


class Negotiate(nn.Module):
    """An agent offers its proposed action with a message, and blends in a revision at each round's rate."""

    name, least_message = "negotiate", 0

    def __init__(self, groups: AgentGroups, config: PolicyConfig, shape: Shape) -> None:
        super().__init__()
        self.proposed, self.revises, codes = shape.actions, config.rounds > 0, shape.codes
        parts = [shape.actions, config.message_size * self.revises]
        hidden, offer = config.hidden, sum(parts)
        # Actions start near the middle of their range. Messages start loud, so that listening pays at once.
        gain = torch.tensor([0.1, 1.0]).repeat_interleave(torch.tensor(parts))

        self.context = GroupLinear(groups, codes, hidden)
        self.proposer = (
            GroupMLP(groups, [hidden, hidden, offer], gain)
            if config.proposer is None
            else PerGroup(groups, "proposer", config.proposer, [(hidden, offer)] * len(groups), offer)
        )
        if self.revises:
            sizes = Sizes(hidden, offer, offer + shape.shared, shape.slots)
            self.reviser = (
                (OrderedReviser if shape.ordered else AttentiveReviser)(groups, sizes, gain)
                if config.reviser is None
                else OwnReviser(groups, "reviser", config.reviser, [(sizes,)] * len(groups), offer)
            )

    def propose(self, codes: Tensor) -> Proposal:
        context = self.context(codes).relu()
        return Proposal(self.proposer(context), codes, self.reviser.prepare(context) if self.revises else context)

    def send(self, proposal: Proposal, squash: Callable[[Tensor], Tensor]) -> Tensor:
        return squash(proposal.z)

    def revise(self, proposal: Proposal, offer: Tensor, heard: Tensor, audible: Tensor, rate: Tensor) -> Proposal:
        revision = self.reviser(proposal.prepared, offer, heard, audible, rate)
        return replace(proposal, z=torch.lerp(proposal.z, revision, rate / (1 + rate)))

    def commit(self, proposal: Proposal) -> Tensor:
        return proposal.z[..., : self.proposed].contiguous()  # or all that follows would stride over the messages


class OrderedReviser(nn.Module):
    """Reads its neighbours side by side, so it knows left from right."""

    def __init__(self, groups: AgentGroups, sizes: Sizes, gain: Tensor) -> None:
        super().__init__()
        self.prepare = GroupLinear(groups, sizes.context, sizes.context, gain=1.0)
        self.listen = GroupLinear(groups, sizes.offer + sizes.neighbours * (sizes.heard + 1) + 1, sizes.context)
        self.answer = GroupLinear(groups, sizes.context, sizes.offer, gain)

    def forward(self, prepared: Tensor, offer: Tensor, heard: Tensor, audible: Tensor, rate: Tensor) -> Tensor:
        news = torch.cat([offer, heard.flatten(2), audible.float(), rate], -1)
        return self.answer((prepared + self.listen(news)).relu_())


class AttentiveReviser(nn.Module):
    """Compares each offer with its own, then pools the comparisons, so their order cannot matter."""

    def __init__(self, groups: AgentGroups, sizes: Sizes, gain: Tensor) -> None:
        super().__init__()
        self._widths = [sizes.context, sizes.context // 2]  # of its own layer, and of a comparison
        self.prepare = GroupLinear(groups, sizes.context, sum(self._widths), gain=1.0)
        self.reflect = GroupLinear(groups, sizes.offer + 1, sum(self._widths), gain=1.0)
        self.compare = GroupLinear(groups, sizes.heard, self._widths[1])
        self.attend = GroupLinear(groups, self._widths[1], 1, gain=0.1)
        self.listen = GroupLinear(groups, self._widths[1], sizes.context, gain=1.0)
        self.answer = GroupLinear(groups, sizes.context, sizes.offer, gain)

    def forward(self, prepared: Tensor, offer: Tensor, heard: Tensor, audible: Tensor, rate: Tensor) -> Tensor:
        own, query = (prepared + self.reflect(torch.cat([offer, rate], -1))).split(self._widths, -1)
        pairs = (query[:, :, None] + self.compare(heard)).relu_()  # [copy, agent, slot, feature]
        weights = audible[..., None].float()
        if heard.shape[2] > 1:
            weights = weights * self.attend(pairs).masked_fill(~audible[..., None], IMPOSSIBLE).softmax(2)
        return self.answer((own + self.listen((weights * pairs).sum(2))).relu_())


class OwnReviser(PerGroup):
    def prepare(self, context: Tensor) -> Tensor:
        return context


@dataclass(frozen=True)
class ProtocolSizes:
    codes: int  # what an agent knows
    hidden: int
    message: int
    heard: int  # a message, any shared codes and, between teams, 1 for a rival
    neighbours: int
    actions: int


class OwnProtocol(PerGroup):
    """The user's module has the four steps as methods, and keeps whatever it likes in one tensor between them."""

    proposed, least_message = 0, 1

    def __init__(self, groups: AgentGroups, config: PolicyConfig, shape: Shape) -> None:
        message = config.message_size
        self.sizes = ProtocolSizes(
            shape.codes, config.hidden, message, message + shape.shared, shape.slots, shape.actions
        )
        super().__init__(groups, "protocol", config.protocol, [(self.sizes,)] * len(groups), None)
        for name in ("propose", "send", "revise", "commit"):
            if not callable(getattr(self.members[0], name, None)):
                raise UsageError(f"Your protocol has no method {name}. It needs propose, send, revise and commit.")

    def propose(self, codes: Tensor) -> Proposal:
        return Proposal(self(codes), codes, codes)

    def send(self, proposal: Proposal, squash: Callable[[Tensor], Tensor]) -> Tensor:
        return self._step("send", self.sizes.message, proposal.z).tanh()

    def revise(self, proposal: Proposal, offer: Tensor, heard: Tensor, audible: Tensor, rate: Tensor) -> Proposal:
        return replace(proposal, z=self._step("revise", None, proposal.z, heard, audible))

    def commit(self, proposal: Proposal) -> Tensor:
        return self._step("commit", self.sizes.actions, proposal.z)

    def _of_group(self, group: int, inputs: list[Tensor], name: str = "propose", outputs: int | None = None) -> Tensor:
        result = getattr(self.members[group], name)(*inputs)
        return self._checked(result, *inputs[0].shape[:2], outputs=outputs, part=f"protocol's {name}")

    def _step(self, name: str, outputs: int | None, *inputs: Tensor) -> Tensor:
        parts = [self._of_group(group, own, name, outputs) for group, own in enumerate(self._split(inputs))]
        return self._joined(parts, inputs[0].shape[1])
