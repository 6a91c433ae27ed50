"""Sampled choices beside the action, and the rewards that come with them.

A choice is made by adding noise to logits. The noise is an input, so a learner can make the same choice again.
"""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from torch import Tensor, nn
from torch.nn import functional

from marl import references
from marl.batches import Batch
from marl.config.settings import Code
from marl.errors import UsageError, in_one_line
from marl.policy.groups import AgentGroups, GroupMLP

CERTAIN = 1e9  # noise that no logit outweighs


@dataclass
class Choice(Batch):
    """All that a learner knows of a choice. It is trained as an action is, whatever it means."""

    sample: Tensor  # [row, agent, ...]: what was chosen
    log_prob: Tensor  # [row, agent]
    counts: Tensor  # [row, agent] bool: who chose
    pinned: Tensor  # the noise under which the same is chosen again, whatever the weights become
    entropy: Tensor | None = None  # [row, agent], if a bonus for it should keep the agent exploring
    cost: Tensor | None = None  # [row, agent]: a price whose mean is known, so that it is minimised directly
    for_team: bool = False  # it is judged by the whole team's return, and not by its chooser's
    delay: int = 0  # decisions until it has any effect


class Mechanism:
    """The base of a --mechanism. A subclass names its `choices`, and says in `apply` what they do."""

    choices: ClassVar[Mapping[str, int]] = {}  # how many options each has

    def apply(self, chosen: dict[str, Tensor], actions: Tensor, masks: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """Returns the encoded actions to take, and rewards by name, each [row, agent].

        Each of `chosen` is one-hot, [row, agent, option]. `actions` are the policy's, [row, agent, action].
        """
        return actions, {}


class Chooser(nn.Module):
    """Makes the choices of a mechanism, from what an agent knows and from the action that it has negotiated."""

    def __init__(self, mechanism: Code, groups: AgentGroups, inputs: int, hidden: int) -> None:
        super().__init__()
        self._mechanism = _checked(mechanism)()
        self.options = dict(self._mechanism.choices)
        self._agents = len(groups.agents)
        self.network = GroupMLP(groups, [inputs, hidden, sum(self.options.values())], last_gain=0.1)

    def draw_noise(self, rows: int, rng: np.random.Generator | None) -> dict[str, np.ndarray]:
        """Gumbel noise. With no generator it is zero, and the likeliest option is taken."""
        draw = np.zeros if rng is None else lambda shape: rng.gumbel(size=shape)
        return {name: draw((rows, self._agents, size)).astype(np.float32) for name, size in self.options.items()}

    def forward(self, known: Tensor, acts: Tensor, noise: dict[str, Tensor]) -> dict[str, Choice]:
        all_logits = self.network(known)
        choices = {}
        for name, logits in zip(self.options, all_logits.split(list(self.options.values()), -1), strict=True):
            sample = functional.one_hot((logits + noise[name]).argmax(-1), logits.shape[-1]).float()
            log_probs = logits.log_softmax(-1)
            entropy = -(log_probs.exp() * log_probs).sum(-1)
            choices[name] = Choice(sample, (log_probs * sample).sum(-1), acts, CERTAIN * sample, entropy)
        return choices

    def carry_out(
        self, choices: dict[str, Choice], actions: Tensor, masks: Tensor, acts: Tensor
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """The mechanism's `apply`, checked. Only an agent that acts is rewarded."""
        try:
            changed, rewards = self._mechanism.apply(
                {name: choices[name].sample for name in self.options}, actions.clamp(-1, 1), masks
            )
            shapes = [(changed.shape, actions.shape), *((each.shape, acts.shape) for each in rewards.values())]
        except Exception as error:
            raise UsageError(f"Your mechanism's apply must return actions and rewards: {in_one_line(error)}") from error
        for given, expected in shapes:
            if given != expected:
                raise UsageError(f"Your mechanism's apply returned the shape {tuple(given)}, not {tuple(expected)}.")
        return changed.float().clamp(-1, 1), {name: each.float().where(acts, 0) for name, each in rewards.items()}


def _checked(mechanism: Code) -> type[Mechanism]:
    kind = references.load(mechanism)
    if not (inspect.isclass(kind) and issubclass(kind, Mechanism)):
        raise UsageError(f"{references.describe(mechanism)} is not a subclass of marl.nn.Mechanism.")
    choices = kind.choices if isinstance(kind.choices, Mapping) else {}
    if not choices or not all(
        isinstance(name, str) and type(size) is int and size > 1 for name, size in choices.items()
    ):
        raise UsageError(f'{kind.__name__}.choices must give each name two options or more, as in {{"rest": 2}}.')
    if "send" in choices:
        raise UsageError(f"{kind.__name__} cannot call a choice send, which is the name of --talk-cost's.")
    return kind
