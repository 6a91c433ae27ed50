"""The user's protocol, behind our interface."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from torch import Tensor

from marl.config.settings import PolicyConfig
from marl.errors import UsageError
from marl.policy.groups import AgentGroups, PerGroup
from marl.policy.negotiation.protocols import Proposal, Shape


@dataclass(frozen=True)
class ProtocolSizes:
    codes: int  # the size of an agent's embedding
    hidden: int
    message: int
    heard: int  # a message, any shared embeddings and, between teams, 1 for a rival
    neighbours: int
    actions: int


class OwnProtocol(PerGroup):
    """The user's module has the four steps as methods, and keeps whatever it likes in one tensor between them."""

    proposed = 0
    least_message = 1

    def __init__(self, groups: AgentGroups, config: PolicyConfig, shape: Shape) -> None:
        message = config.message_size
        self.sizes = ProtocolSizes(
            shape.embeddings, config.hidden, message, message + shape.shared, shape.slots, shape.actions
        )
        super().__init__(groups, "protocol", config.protocol, [(self.sizes,)] * len(groups), None)
        for name in ("propose", "send", "revise", "commit"):
            if not callable(getattr(self.members[0], name, None)):
                raise UsageError(f"Your protocol has no method {name}. It needs propose, send, revise and commit.")

    def propose(self, embeddings: Tensor) -> Proposal:
        return Proposal(self(embeddings), embeddings, embeddings)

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
