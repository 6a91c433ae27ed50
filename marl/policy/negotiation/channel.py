"""What arrives of what is sent."""

import numpy as np
import torch
from torch import Tensor, nn

from marl.config.settings import PolicyConfig
from marl.policy.negotiation.topology import Neighbours

EXACT = 32  # bits: a float32


class Quantiser(nn.Module):
    """Each value takes the middle of one of 2^bits equal steps of its range. Gradients pass as if it did not.

    An offer's values lie between their `lows` and 1. Shared embeddings have no bounds, so their steps are a sigmoid's.
    """

    lows: Tensor

    def __init__(self, bits: int, lows: Tensor) -> None:
        super().__init__()
        self._steps = 2**bits
        self._bounded = len(lows)
        self.register_buffer("lows", lows, persistent=False)

    def forward(self, values: Tensor) -> Tensor:
        exact = values.detach()
        return self.values(self.levels(exact)) + (values - exact)

    def levels(self, values: Tensor) -> Tensor:
        """Whole numbers from 0, as floats."""
        shares = (values[..., : self._bounded] - self.lows) / (1 - self.lows)
        if values.shape[-1] > self._bounded:
            shares = torch.cat([shares, values[..., self._bounded :].sigmoid()], -1)
        return (shares * self._steps).floor().clamp(0, self._steps - 1)

    def values(self, levels: Tensor) -> Tensor:
        shares = (levels + 0.5) / self._steps
        values = self.lows + shares[..., : self._bounded] * (1 - self.lows)
        if levels.shape[-1] == self._bounded:
            return values
        return torch.cat([values, (shares / (1 - shares))[..., self._bounded :].log()], -1)


class Channel:
    def __init__(self, config: PolicyConfig) -> None:
        self.drop_rate = config.drop_rate
        self.range = config.range
        self.noise = config.channel_noise
        self.rival_noise = (self.noise**2 + config.rival_noise**2 * config.hears_rivals) ** 0.5  # all of it

    def draw_deliveries(self, shape: tuple[int, ...], slots: int, rng: np.random.Generator) -> np.ndarray:
        """[*shape, slot] bool. A channel that loses nothing needs no slots."""
        return rng.random((*shape, slots)) >= self.drop_rate if self.drop_rate else np.empty((*shape, 0), bool)

    def draw_interference(self, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray | None:
        return rng.standard_normal(shape, np.float32) if self.rival_noise else None

    def in_range(self, neighbours: Neighbours, listeners: Tensor, speakers: Tensor) -> Neighbours:
        """Both are positions, [copy, agent, axis]."""
        if self.range is None:
            return neighbours
        squares = (neighbours.gather(speakers) - listeners[:, :, None]).square().sum(-1)
        return Neighbours(neighbours.index, neighbours.audible & (squares <= self.range**2 * (1 + 1e-6)))

    def noisy(self, heard: Tensor, interference: Tensor, rivals: Tensor | None) -> Tensor:
        """[copy, agent, slot, value]. `rivals` [..., slot, 1] is true where the speaker is on another team."""
        deviation = self.noise if rivals is None else torch.where(rivals, self.rival_noise, self.noise)
        return heard + interference * deviation


class DelayLine:
    """Holds values back for some decisions. Rows are sequences, as marl.policy.memory lays them out.

    What is in flight is lost when nobody continues from the decision before, as at an episode's start.
    """

    def __init__(self, state: dict[str, Tensor], continues: Tensor) -> None:
        self._before = state
        self._kept = continues.any(1).float()[:, None, None]
        self.state: dict[str, Tensor] = {}  # after each row

    def __call__(self, name: str, values: Tensor) -> Tensor:
        """[row, agent, value] in, and those of `delay` decisions earlier out; zeros if there were none."""
        stages = [values]
        for waiting in self._before[name].unbind(2):
            stages.append(torch.cat([waiting, stages[-1][: len(values) - len(waiting)]]) * self._kept)
        self.state[name] = torch.stack(stages[:-1], 2)
        return stages[-1]
