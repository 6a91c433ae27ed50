"""What an agent sends, and what it does with what it hears.

A protocol is written for one agent: it treats [copy, agent] as a batch, and is handed whatever has arrived.
"""

import typing
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor

from marl import references
from marl.batches import Batch
from marl.config.settings import Code, PolicyConfig
from marl.errors import UsageError, did_you_mean
from marl.policy.groups import AgentGroups

IMPOSSIBLE = -1e9  # a logit; unlike -inf, it leaves a softmax over nothing finite


@dataclass(frozen=True)
class Proposal(Batch):
    """Where an agent stands between two rounds."""

    z: Tensor  # [copy, agent, value]: an unsquashed action and message, or a baseline's hidden state
    embeddings: Tensor  # [copy, agent, embedding]: what the agent knows
    prepared: Tensor  # the part of a revision that depends on that alone
    window: Tensor | None = None  # what it shares in place of its embeddings, under --memory attention


@dataclass(frozen=True)
class Shape:
    """What a protocol is built around."""

    embeddings: int
    actions: int
    shared: int  # values that arrive after each offer: embeddings, and whether it is a rival's
    slots: int  # for neighbours
    ordered: bool  # a slot has a meaning: left or right


class Protocol(typing.Protocol):
    """A class in this package that has a `name` is a value of --protocol."""

    least_message: ClassVar[int]  # the --message-size that it needs
    proposed: int  # values of its offer that are a proposal. A message follows them

    def __init__(self, groups: AgentGroups, config: PolicyConfig, shape: Shape) -> None: ...

    def propose(self, embeddings: Tensor) -> Proposal: ...

    def send(self, proposal: Proposal, squash: Callable[[Tensor], Tensor]) -> Tensor:
        """The offer, within -1 and 1. `squash` makes that of an action with a message after it."""

    def revise(self, proposal: Proposal, offer: Tensor, heard: Tensor, audible: Tensor, rate: Tensor) -> Proposal: ...

    def commit(self, proposal: Proposal) -> Tensor:
        """The unsquashed action, were it to stop here."""


def find_protocol(protocol: Code) -> Any:
    """The class of a `Protocol`."""
    if references.is_code(protocol):
        from marl.policy.negotiation.protocols.own import OwnProtocol

        return OwnProtocol
    if protocol not in (known := references.named_classes(__name__)):
        hint = did_you_mean(str(protocol), known)
        raise UsageError(f"--protocol must be {' or '.join(known)}, or file.py:name, not {protocol!r}.{hint}")
    return known[str(protocol)]
