"""From a committed, unsquashed proposal to an encoded action, or to a distribution over actions.

Throughout, `commit` is [copy, agent, action] and `masks` is [copy, agent, *layout.mask_shape].
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Beta
from torch.nn import functional

from marl.batches import Array, Batch, as_type
from marl.config.settings import PolicyConfig
from marl.envs.actions import ActionLayout
from marl.policy.groups import AgentGroups, Stacked
from marl.policy.negotiation.protocols import IMPOSSIBLE

_NEARLY_UNIFORM = 1.0  # the least concentration at which a Beta starts
_INSIDE = 1 - 1e-6  # on the very edge, a Beta density has no logarithm and a tanh no inverse
_FLAT = 5.0  # much further out, a sample could not be recovered from its tanh, and ratios would explode
_DOUBT = 0.02  # that a pupil keeps
_GAMMA_TRIES = 5  # each succeeds 19 times in 20, or more
_LOG_ROOT_TAU = math.log(math.tau) / 2
# Gauss-Hermite quadrature over a standard Gaussian. It gives a squashed entropy to 0.02, up to a deviation of 1.
_NODES = (-2.85697, -1.355626, 0.0, 1.355626, 2.85697)
_NODE_WEIGHTS = (0.01125741, 0.2220759, 8 / 15, 0.2220759, 0.01125741)


@dataclass
class Draws(Batch):
    """The random numbers of an action. They come from numpy, so that a seed means the same on every device."""

    values: Any  # for the continuous part: [copy, agent, value], or a Beta's normal and uniform numbers
    follows: Array = None  # [copy, agent, head]: 1 where a choice follows the policy, and 0 where it is uniform
    gumbel: Array = None  # in the shape of the masks


class ActionHead(Stacked):
    """The greedy action is the peak or the median of every distribution here, so it is the same for all of them."""

    in_use: Tensor
    nodes: Tensor
    node_weights: Tensor

    def __init__(self, layout: ActionLayout, config: PolicyConfig, groups: AgentGroups) -> None:
        super().__init__(groups)
        self.layout = layout
        self.is_beta = config.distribution == "beta"
        self.is_squashed = config.distribution == "squashed"
        # A Gaussian's deviation, or a Beta's concentration k, for which the centred variance is 1 / (k + 3).
        spread = max(config.initial_std**-2 - 3, _NEARLY_UNIFORM) if self.is_beta else config.initial_std
        self.log_spread = nn.Parameter(torch.full((len(groups), layout.continuous), math.log(spread)))
        self.register_buffer("in_use", torch.as_tensor(layout.in_use).float(), persistent=False)
        self.register_buffer("nodes", 2 * torch.tensor(_NODES).view(-1, 1, 1, 1), persistent=False)
        self.register_buffer("node_weights", -2 * torch.tensor(_NODE_WEIGHTS), persistent=False)
        self._padded = not layout.in_use.all()
        self._is_plain_tanh = not (layout.heads or self._padded)

    def keep_only(self, agent: int, group: int) -> None:
        super().keep_only(agent, group)
        self.in_use = self.in_use[agent, None]

    def squash(self, commit: Tensor, masks: Tensor) -> Tensor:
        """The proposal as others hear it: tanh, and a masked softmax for each choice."""
        chances = self._softmax(self._logits(commit, masks)) * masks if self.layout.heads else None
        return self._joined(self._centre(commit), chances)

    def squash_offer(self, z: Tensor, masks: Tensor) -> Tensor:
        """A proposal with a message after it."""
        if self._is_plain_tanh:
            return z.tanh()
        action, message = z.split([self.layout.width, z.shape[-1] - self.layout.width], -1)
        return torch.cat([self.squash(action, masks), message.tanh()], -1)

    def greedy(self, commit: Tensor, masks: Tensor) -> Tensor:
        picks = self._highest(self._logits(commit, masks), masks) if self.layout.heads else None
        return self._joined(self._centre(commit), picks)

    def relaxed(self, commit: Tensor, masks: Tensor, temperature: float, gumbel: Tensor) -> Tensor:
        """An action that can be differentiated: each choice is a Gumbel-softmax sample.

        The samples stay soft. A critic's slope at a one-hot corner, which is all that a straight-through
        sample sees, need not point to the better choice.
        """
        picks = None
        if self.layout.heads:
            picks = self._softmax((self._logits(commit, masks) + gumbel) / temperature) * masks
        return self._joined(self._centre(commit), picks)

    def perturbed(self, commit: Tensor, normal: Tensor) -> Tensor:
        """The commit whose greedy action is a squashed Gaussian's sample, for that draw [copy, agent, value]."""
        return torch.cat(
            [torch.addcmul(self._mean(commit), normal, self._spread()), commit[..., normal.shape[-1] :]], -1
        )

    def draw(self, copies: int, rng: Any) -> Draws:
        """For `sample`. `rng` is a numpy generator or, in an ONNX graph, its like."""
        shape = (copies, *self.in_use.shape)
        if not self.is_beta:
            return self.draw_around(copies, rng.standard_normal(shape, np.float32), rng, epsilon=0.0)
        tries = (2, _GAMMA_TRIES, *shape)
        values = rng.standard_normal(tries, np.float32), rng.random(tries, np.float32)
        return self.draw_around(copies, values, rng, epsilon=0.0)

    def draw_around(self, copies: int, values: Any, rng: Any, epsilon: float) -> Draws:
        """With `values` for the continuous part. Each choice is sampled or, with the chance `epsilon`, uniform."""
        if not self.layout.heads:
            return Draws(values)
        rows = (copies, len(self.in_use))
        follows = rng.random((*rows, self.layout.heads)) >= epsilon
        gumbel = rng.gumbel(size=(*rows, *self.layout.mask_shape))
        return Draws(values, as_type(follows, "float32"), as_type(gumbel, "float32"))

    def noisy(self, commit: Tensor, masks: Tensor, draws: Draws) -> Tensor:
        """An exploring action: the drawn values are added to the greedy ones."""
        return self._joined(self._centre(commit) + draws.values, self._picks(commit, masks, draws))

    def sample(self, commit: Tensor, masks: Tensor, draws: Draws) -> Tensor:
        """A draw from the policy's distribution, not yet clipped."""
        if self.is_beta:
            first, second = map(gamma_draws, self._beta_shapes(self._centre(commit)), *draws.values)
            values = (first - second) / (first + second)
        else:
            values = torch.addcmul(self._mean(commit), draws.values, self._spread())
        return self._joined(values.tanh() if self.is_squashed else values, self._picks(commit, masks, draws))

    def log_prob(self, commit: Tensor, masks: Tensor, samples: Tensor) -> Tensor:
        """[copy, agent]. A squashed Gaussian's leaves out the tanh's slope, which no weight changes."""
        parts = []
        if self.layout.continuous:
            values = self._continuous(samples)
            if self.is_beta:  # stretched from [0, 1] to [-1, 1]
                densities = self._beta(commit).log_prob((values.clamp(-_INSIDE, _INSIDE) + 1) / 2) - math.log(2)
            else:  # by hand: torch's Normal would take the logarithm of the deviation again for every row
                values = values.clamp(-_INSIDE, _INSIDE).atanh() if self.is_squashed else values
                spread = self._spread()
                densities = (values - self._mean(commit)).square() * (-0.5 / spread.square()) - (
                    spread.log() + _LOG_ROOT_TAU
                )
            parts.append(self._summed(densities))
        if self.layout.heads:
            parts.append((self._log_chances(commit, masks) * self.layout.one_hots(samples)).sum((-2, -1)))
        return sum(parts[1:], parts[0])

    def entropy(self, commit: Tensor, masks: Tensor) -> Tensor:
        """[copy, agent]"""
        parts = []
        if self.layout.continuous:
            spread = self._spread()
            entropies = (
                self._beta(commit).entropy() + math.log(2) if self.is_beta else spread.log() + (_LOG_ROOT_TAU + 0.5)
            )
            if self.is_squashed:
                entropies = entropies + self._mean_log_slope(self._continuous(commit), spread)
            parts.append(self._summed(entropies).expand(commit.shape[:-1]))
        if self.layout.heads:
            logs = self._log_chances(commit, masks)
            parts.append(-(logs.exp() * logs).sum((-2, -1)))
        return sum(parts[1:], parts[0])

    def softened(self, labels: np.ndarray, masks: Tensor) -> Tensor:
        """A teacher's encoded actions, a little short of certainty and of the bounds, so that exploring can go on."""
        actions = torch.from_numpy(labels).to(masks.device)
        chances = None
        if self.layout.heads:
            uniform = self._softmax(self._logits(torch.zeros_like(actions), masks))
            chances = self.layout.one_hots(actions).lerp(uniform, _DOUBT) * masks
        return self._joined(self._continuous(actions).clamp(_DOUBT - 1, 1 - _DOUBT), chances)

    def imitation_loss(self, commit: Tensor, masks: Tensor, labels: Tensor) -> Tensor:
        """[copy, agent]: the squared error of the greedy values, and the cross-entropy of the choices."""
        parts = []
        if self.layout.continuous:
            parts.append(self._summed((self._centre(commit) - self._continuous(labels)).square()))
        if self.layout.heads:
            parts.append(-(self._log_chances(commit, masks) * self.layout.one_hots(labels)).sum((-2, -1)))
        return sum(parts[1:], parts[0])

    def distribution(self, commit: Tensor, masks: Tensor, sampled: bool) -> dict[str, tuple[Tensor, Tensor]]:
        """Each parameter as [copy, agent, entry], with where it is real. Only a `sampled` policy has a spread."""
        centre = self._centre(commit)
        parameters = {"centre": centre}
        if sampled and self.is_beta:
            parameters["alpha"], parameters["beta"] = self._beta_shapes(centre)
        elif sampled:
            parameters["std"] = self._spread().expand_as(centre)
        described = {name: (values, self.in_use > 0) for name, values in parameters.items()}
        return described | {"chances": (self._softmax(self._logits(commit, masks)).flatten(2), masks.flatten(2))}

    def _mean_log_slope(self, mean: Tensor, deviation: Tensor) -> Tensor:
        """E log(1 - tanh(u)^2) = log 4 + E v - 2 E softplus(v), where u is Gaussian and v = -2u."""
        centre = -2 * mean
        points = deviation * self.nodes + centre  # [node, copy, agent, action]
        return centre + math.log(4) + torch.tensordot(self.node_weights, functional.softplus(points), 1)

    def _summed(self, values: Tensor) -> Tensor:
        return (values * self.in_use if self._padded else values).sum(-1)

    def _log_chances(self, commit: Tensor, masks: Tensor) -> Tensor:
        logs = self.layout.within_heads(lambda logits: logits.log_softmax(-1), self._logits(commit, masks))
        return logs.masked_fill(~masks, 0)

    def _softmax(self, logits: Tensor) -> Tensor:
        return self.layout.within_heads(lambda own: own.softmax(-1), logits)

    def _highest(self, scores: Tensor, masks: Tensor) -> Tensor:
        """One-hot, or all zeros for a head that is only padding."""
        return self.layout.within_heads(one_hot_of_highest, scores) * masks

    def _beta(self, commit: Tensor) -> Beta:
        return Beta(*self._beta_shapes(self._centre(commit)), validate_args=False)

    def _centre(self, commit: Tensor) -> Tensor:
        return self._continuous(commit).tanh()

    def _mean(self, commit: Tensor) -> Tensor:
        """Of the Gaussian, which is before the tanh if that is squashed."""
        return self._continuous(commit).clamp(-_FLAT, _FLAT) if self.is_squashed else self._centre(commit)

    def _continuous(self, commit: Tensor) -> Tensor:
        return commit[..., : self.layout.continuous] if self.layout.heads else commit

    def _picks(self, commit: Tensor, masks: Tensor, draws: Draws) -> Tensor | None:
        if not self.layout.heads:
            return None
        scores = self.layout.one_hots(commit) * self.layout.for_each_choice(draws.follows) + draws.gumbel
        return self._highest(scores.masked_fill(~masks, IMPOSSIBLE), masks)

    def _logits(self, commit: Tensor, masks: Tensor) -> Tensor:
        return self.layout.one_hots(commit).masked_fill(~masks, IMPOSSIBLE)

    def _spread(self) -> Tensor:
        """[agent or 1, action]"""
        return self.log_spread.exp() if self.groups == 1 else self.log_spread.exp().index_select(0, self.group_of)

    def _beta_shapes(self, centre: Tensor) -> tuple[Tensor, Tensor]:
        half = self._spread() / 2
        return 1 + half * (1 + centre), 1 + half * (1 - centre)

    def _joined(self, continuous: Tensor, choices: Tensor | None) -> Tensor:
        continuous = continuous * self.in_use if self._padded else continuous
        return continuous if choices is None else torch.cat([continuous, choices.flatten(-2)], -1)


def gamma_draws(shapes: Tensor, normal: Tensor, uniform: Tensor) -> Tensor:
    """Marsaglia and Tsang (2000), for shapes of 1 or more. Both kinds of random numbers are [try, *shapes.shape]."""
    middle = shapes - 1 / 3
    cubes = (1 + normal / (9 * middle).sqrt()) ** 3
    accepted = uniform.log() < normal.square() / 2 + middle * (1 - cubes + cubes.log())  # never, with a NaN
    return middle * cubes.where(accepted, 1).gather(0, accepted.byte().argmax(0, keepdim=True))[0]


def one_hot_of_highest(scores: Tensor) -> Tensor:
    return torch.zeros_like(scores).scatter_(-1, scores.argmax(-1, keepdim=True), 1.0)
