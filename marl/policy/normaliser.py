"""Running statistics of observations, returns and rewards."""

import math
from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor, nn

from marl.batches import Array, as_tensors
from marl.envs.observations import Slot
from marl.policy.groups import AgentGroups

LIMIT = 10.0  # on a normalised observation, in deviations
TINIEST = 1e-36  # float32 holds nothing much smaller
MEASURED_ROWS = 32
MEASURED_VALUES = 2**20  # of a batch of pictures
WITHOUT_FLOAT64 = ("mps",)  # types of device


class _Precise(nn.Module):
    """Its running sums are in float64. On a device that has none they stay on the CPU, and a batch goes to them."""

    def _apply(self, move: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        stays = move(torch.zeros(0)).device.type in WITHOUT_FLOAT64
        return super()._apply(lambda part: part if stays and part.dtype == torch.float64 else move(part), recurse)


class Normaliser(_Precise):
    """Statistics are kept per group: per agent, they would tell agents that share weights apart."""

    count: Tensor  # [group, 1]
    mean: Tensor  # [group, feature]
    variance: Tensor  # [group, feature]
    shift: Tensor  # [agent, feature], in float32 and ready to use
    scale: Tensor  # [agent, feature]
    group_of: Tensor
    least_movement = 1e-7  # as a share of a value. Anything less is its rounding

    def __init__(self, groups: AgentGroups, features: int) -> None:
        super().__init__()
        self.register_buffer("count", torch.zeros(len(groups), 1, dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(len(groups), features, dtype=torch.float64))
        self.register_buffer("variance", torch.ones(len(groups), features, dtype=torch.float64))
        self.register_buffer("shift", torch.zeros(len(groups.agents), features))
        self.register_buffer("scale", torch.ones(len(groups.agents), features))
        self.register_buffer("group_of", torch.as_tensor(groups.group_of), persistent=False)

    def forward(self, values: Tensor) -> Tensor:
        """[..., agent, feature]"""
        return (values - self.shift) / self.scale

    def keep_only(self, agent: int, group: int) -> None:
        self.shift = self.shift[agent, None]
        self.scale = self.scale[agent, None]

    def undo(self, values: Tensor) -> Tensor:
        return values * self.scale + self.shift

    @torch.no_grad()
    def update(self, values: Array, alive: Array, memory: float = math.inf) -> None:
        """Take in [sample, agent, feature] where `alive` [sample, agent]. The past weighs up to `memory` of these."""
        values, alive, group_of = as_tensors((values, alive, self.group_of), self.mean.device)

        def by_group(per_agent: Tensor) -> Tensor:
            return self.mean.new_zeros(len(self.mean), per_agent.shape[1]).index_add_(0, group_of, per_agent)

        offsets = (
            values.to(torch.float64, copy=True).sub_(self.mean[group_of]).mul_(alive[..., None])
        )  # from the old mean
        new = by_group(alive.sum(0, dtype=torch.float64)[:, None])
        self.count.copy_(self.count.minimum(memory * new).where(new > 0, self.count))
        total = self.count + new
        moved = by_group(offsets.sum(0)) / total.clamp(min=1)
        squares = self.variance * self.count + by_group(offsets.square_().sum(0))
        variance = (squares / total.clamp(min=1) - moved.square()).clamp(min=0)
        self.variance.copy_(variance.where(total > 0, self.variance))
        self.mean += moved
        self.count.copy_(total)
        self.shift.copy_(self.mean[group_of].float())
        deviation = self.variance.sqrt()
        # A feature that has never moved is only centred: dividing by nearly zero would magnify rounding.
        least = self.least_movement * self.mean.abs() + TINIEST
        self.scale.copy_(deviation.where(deviation > least, 1)[group_of].float())


class Float64Normaliser(Normaliser):
    """For values that move by too little of their size for float32. It can hold them once their mean is taken off."""

    least_movement = 1e-12

    def forward(self, values: Tensor) -> Tensor:
        return (values - self.mean[self.group_of]).float() / self.scale

    def keep_only(self, agent: int, group: int) -> None:
        super().keep_only(agent, group)
        self.group_of = self.group_of[agent, None]

    def update(self, values: Array, alive: Array, memory: float = math.inf) -> None:
        """Deviations are summed around the old mean, and would be lost in rounding if that were still zero."""
        values, alive = as_tensors((values, alive), self.mean.device)
        for group in (self.count[:, 0] == 0).nonzero()[:, 0].tolist():
            if len(own := values[alive & (self.group_of == group)]):
                self.mean[group] = own[0]
        super().update(values, alive, memory)


class PictureNormaliser(Normaliser):
    """One mean and one deviation for each channel, from a sample of each batch's pixels."""

    def __init__(self, groups: AgentGroups, slot: Slot) -> None:
        super().__init__(groups, slot.shape[-1])
        self.scale.fill_(255 if slot.dtype == "uint8" else 1)  # until there are statistics

    def statistics(self) -> Tensor:
        """[agent, 2, channel]: a factor and an offset."""
        return torch.stack([1 / self.scale, -self.shift / self.scale], 1)

    def update_from(self, pictures: Array, alive: Array) -> None:
        """[row, agent, height, width, channel]"""
        rows = slice(None, None, -(-len(alive) // MEASURED_ROWS))
        stride = math.ceil((math.prod(pictures[rows].shape) / MEASURED_VALUES) ** 0.5)
        pictures, alive = as_tensors((pictures[rows, :, ::stride, ::stride], alive[rows]), self.mean.device)
        pixels = pictures.flatten(2, 3).transpose(1, 2)  # [row, pixel, agent, channel]
        self.update(pixels.flatten(0, 1), alive.repeat_interleave(pixels.shape[1], 0))


class RewardScale(_Precise):
    """The root mean square of each team's rewards. Zeros are left out, or a rare reward would seem enormous."""

    count: Tensor  # [agent]: like the next two, the same throughout a team
    mean_square: Tensor
    scale: Tensor  # in float32; 1 until there has been a reward
    teammates: Tensor  # [agent, team]

    def __init__(self, groups: AgentGroups) -> None:
        super().__init__()
        for name in ("count", "mean_square"):
            self.register_buffer(name, torch.zeros(len(groups.agents), dtype=torch.float64))
        self.register_buffer("scale", torch.ones(len(groups.agents)))
        self.register_buffer("teammates", torch.eye(len(groups.teams)).double()[groups.team_of], persistent=False)

    @torch.no_grad()
    def update(self, rewards: Array) -> None:
        """[sample, agent]"""
        rewards = as_tensors(rewards, self.count.device)
        totals = torch.stack([rewards.count_nonzero(0).double(), rewards.double().square().sum(0)])
        new, squares = totals @ self.teammates @ self.teammates.T
        self.count += new
        self.mean_square += (squares - new * self.mean_square) / self.count.clamp(min=1)
        self.scale.copy_(self.mean_square.sqrt().where(self.count > 0, 1).float())

    def keep_only(self, agent: int, group: int) -> None:
        self.scale = self.scale[agent, None]

    def hold_if_unmeasured(self) -> None:
        """For weights that have learned to read rewards as they come."""
        if not self.count.any():
            self.count.fill_(1e18)
            self.mean_square.fill_(1)
