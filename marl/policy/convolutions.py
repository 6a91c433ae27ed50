"""An embedding for each agent's pictures, from networks sized to them."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from marl.envs.spec import EnvSpec
from marl.policy.groups import AgentGroups, PerGroup
from marl.policy.normaliser import LIMIT

FINAL_SIDE = 7  # a picture is halved until about this many cells a side are left
PATCHED_FROM = 48  # pixels on its shorter side, from which its first layer reads whole patches
WIDTHS = (16, 32)  # filters in the first layer, and in each later one
AT_ONCE = 2**21  # values; their floats then stay in the processor's cache


class ConvNet(nn.Module):
    """[frame, height, width, channel] to [frame, outputs], with no activation at the end."""

    def __init__(self, shape: tuple[int, int, int], outputs: int) -> None:
        super().__init__()
        height, width, channels = shape
        self.layers = nn.ModuleList()
        while not self.layers or height * width > (FINAL_SIDE + 1) ** 2:
            kernel = 3
            stride = 1 + (height * width > (FINAL_SIDE + 1) ** 2)
            padding = (1, 1)
            if not self.layers and min(height, width) >= PATCHED_FROM:
                kernel = 4
                stride = 4
                padding = ((-height % 4 + 1) // 2, (-width % 4 + 1) // 2)
            filters = WIDTHS[1] if self.layers or channels > WIDTHS[0] else WIDTHS[0]
            self.layers.append(nn.Conv2d(channels, filters, kernel, stride, padding))
            height, width = (
                (side + 2 * pad - kernel) // stride + 1 for side, pad in zip((height, width), padding, strict=True)
            )
            channels = filters
        self.last = nn.Linear(height * width * channels, outputs)
        for layer in (*self.layers, self.last):
            nn.init.kaiming_normal_(layer.weight)
            nn.init.zeros_(layer.bias)

    def forward(self, frames: Tensor, statistics: Tensor) -> Tensor:
        """`statistics` [frame, 2, channel] are a factor and an offset."""
        factor, offset = statistics.repeat(1, 1, frames.shape[2]).split(1, 1)  # a whole line at once is quicker
        lines = torch.addcmul(offset, frames.flatten(2).float(), factor).clamp_(-LIMIT, LIMIT)
        values = lines.view(frames.shape).permute(0, 3, 1, 2)  # channels stay last in memory
        for layer in self.layers:
            values = layer(values).relu_()
        return self.last(values.permute(0, 2, 3, 1).flatten(1))


class PictureEncoder(PerGroup):
    """The layer norm of the sum of a network for each of an agent's pictures. Absent agents' are not convolved."""

    is_users = False
    members: Any  # for each group, a list of networks

    def __init__(self, spec: EnvSpec, groups: AgentGroups, outputs: int) -> None:
        own = [[part for part in spec.observation_layout.parts[agent] if part.picture] for agent in groups.first_agents]
        shapes = [([part.picture.shape for part in parts if part.picture], outputs) for parts in own]
        super().__init__(groups, "encoder", _networks, shapes, outputs)
        self._size = outputs
        self._slots = [[part.slot - 1 for part in parts] for parts in own]

    def keep_only(self, agent: int, group: int) -> None:
        super().keep_only(agent, group)
        self._slots = [self._slots[group]]

    def forward(self, pictures: tuple[Tensor, ...], statistics: tuple[Tensor, ...], alive: Tensor) -> Tensor:  # type: ignore[override]
        """[row, agent, embedding]"""
        # Off the CPU and in a graph, shapes must not depend on values.
        parts = []
        skips = alive.device.type == "cpu" and not torch.compiler.is_exporting()
        for networks, slots, seats in zip(self.members, self._slots, self._agents, strict=True):
            agents = torch.tensor(seats).to(alive.device)
            there = alive[:, agents].flatten()
            embeddings = statistics[0].new_zeros(len(there), self._size)
            picked = there.nonzero()[:, 0] if skips else torch.arange(len(there), device=alive.device)
            frames = picked // len(seats) * alive.shape[1] + agents[picked % len(seats)]
            found = [
                _in_micro_batches(net, pictures[i], statistics[i], frames)
                for net, i in zip(networks, slots, strict=True)
            ]
            if found:
                embedding = functional.layer_norm(sum(found[1:], found[0]), (self._size,))
                embeddings = embeddings.index_copy(0, picked, embedding) if skips else embedding * there[:, None]
            parts.append(embeddings.unflatten(0, (len(alive), len(seats))))
        return parts[0] if len(parts) == 1 else self._joined(parts, alive.shape[1])


def _networks(shapes: list[tuple[int, int, int]], outputs: int) -> nn.Module:
    return nn.ModuleList(ConvNet(shape, outputs) for shape in shapes)


def _in_micro_batches(network: nn.Module, pictures: Tensor, statistics: Tensor, frames: Tensor) -> Tensor:
    pictures = pictures.flatten(0, 1)
    statistics = statistics.flatten(0, 1)
    micro_batches = frames.split(max(1, AT_ONCE // pictures.shape[1:].numel()))
    return torch.cat([network(pictures.index_select(0, own), statistics[own]) for own in micro_batches])
