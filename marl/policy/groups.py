"""Which agents share weights, and layers that hold weights for every such group."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from itertools import groupby, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from marl import references
from marl.config.settings import PolicyConfig
from marl.envs.spec import EnvSpec
from marl.errors import UsageError, did_you_mean, in_one_line, say

RELU_GAIN = 2**0.5
NO_GROUP = -1
LONG_RUN = 8  # agents of one group in a row
SWARM = 24  # above this many agents, work that grows with their square is avoided


class AgentGroups:
    """A team is trained for the sum of its rewards. A group is teammates of one kind, which share weights."""

    def __init__(self, agents: Sequence[str], teams: Sequence[str], kinds: Iterable[Hashable]) -> None:
        self.agents = list(agents)
        self.team_of = _numbered(teams)  # [agent]
        self.teams = {name: np.flatnonzero(self.team_of == i) for i, name in enumerate(dict.fromkeys(teams))}
        self.group_of = _numbered(zip(teams, kinds, strict=True))  # [agent]
        self.first_agents = np.unique(self.group_of, return_index=True)[1]  # [group]
        self.team_of_group = self.team_of[self.first_agents]  # [group]

    @classmethod
    def of(cls, spec: EnvSpec, config: PolicyConfig) -> "AgentGroups":
        teams = teams_of(spec.agents, config.teams)
        layout = spec.observation_layout
        seen = spec.typed_observations if layout.typed else spec.observations
        kinds = map(repr, zip(seen, layout.dtypes, spec.actions, strict=True))
        return cls(spec.agents, teams, kinds if config.share_parameters else spec.agents)

    def __len__(self) -> int:
        return len(self.first_agents)

    def as_one_team(self) -> "AgentGroups":
        return AgentGroups(self.agents, ["team"] * len(self.agents), self.group_of.tolist())

    def teammates(self) -> np.ndarray:
        """[agent, agent] bool, true on the diagonal too."""
        return self.team_of[:, None] == self.team_of


def team_name(agent: str) -> str:
    return agent.rsplit("_", 1)[0]


def teams_of(agents: Sequence[str], teams: str | Mapping[str, Sequence[str]]) -> list[str]:
    """The name of each agent's team, as --teams has it."""
    if isinstance(teams, str):
        return [{"one": "team", "each": agent, "by-name": team_name(agent)}[teams] for agent in agents]
    listed = Counter(agent for members in teams.values() for agent in members)
    for agent in listed:
        if agent not in agents:
            raise UsageError(f"--teams names {agent}, who is not an agent.{did_you_mean(agent, agents)}")
    for agent in agents:
        if listed[agent] != 1:
            raise UsageError(f"--teams must name each agent once, and names {agent} {listed[agent]} times.")
    team_of = {agent: team for team, members in teams.items() for agent in members}
    return [team_of[agent] for agent in agents]


def _numbered(keys: Iterable[Hashable]) -> np.ndarray:
    """Number the distinct keys in order of first appearance."""
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys])


class TeamMean(nn.Module):
    """For each agent, the mean of its team's [..., agent] values where `counted`. Zero where none is."""

    members: Tensor  # [agent, team]

    def __init__(self, groups: AgentGroups) -> None:
        super().__init__()
        self.register_buffer("members", torch.eye(len(groups.teams))[groups.team_of], persistent=False)

    def forward(self, values: Tensor, counted: Tensor) -> Tensor:
        totals = values.where(counted, 0) @ self.members
        counts = counted.float() @ self.members
        return (totals / counts.clamp(min=1)) @ self.members.T

    def total(self, values: Tensor, counted: Tensor) -> Tensor:
        return values.where(counted, 0) @ self.members @ self.members.T


class Stacked(nn.Module):
    """Each of its own parameters is its groups' equal shares, one after another."""

    group_of: Tensor

    def __init__(self, groups: AgentGroups) -> None:
        super().__init__()
        self.groups = len(groups)
        self.register_buffer("group_of", torch.as_tensor(groups.group_of), persistent=False)

    def keep_only(self, agent: int, group: int) -> None:
        """Become the module of one agent. Any module with something for each agent or each group has this."""
        for parameter in self.parameters(recurse=False):
            parameter.data = parameter.data.unflatten(0, (self.groups, -1))[group]
        self.groups = 1
        self.group_of = self.group_of.new_zeros(1)


class GroupLinear(Stacked):
    """Maps [copy, row, ..., inputs] to [copy, row, ..., outputs] in one product. A row is an agent, or a group."""

    def __init__(self, groups: AgentGroups, inputs: int, outputs: int, gain: float | Tensor = RELU_GAIN) -> None:
        super().__init__(groups)
        weight = torch.randn(self.groups, outputs, inputs) * torch.as_tensor(gain).view(-1, 1) / inputs**0.5
        # Stacked along the outputs, so that with one group these are an ordinary layer's parameters.
        self.weight = nn.Parameter(weight.flatten(0, 1))
        self.bias = nn.Parameter(torch.zeros(self.groups * outputs))
        self._runs = [(group, len(list(run))) for group, run in groupby(groups.group_of.tolist())]

    def forward(self, inputs: Tensor) -> Tensor:
        if self.groups == 1:
            return functional.linear(inputs, self.weight, self.bias)
        weight = self.weight.view(self.groups, -1, inputs.shape[-1])
        bias = self.bias.view(self.groups, 1, -1)
        if inputs.shape[1] >= LONG_RUN * len(self._runs):  # too many agents to copy the weights for each
            parts = zip(inputs.split([length for _, length in self._runs], 1), self._runs, strict=True)
            return torch.cat([functional.linear(own, weight[group], bias[group, 0]) for own, (group, _) in parts], 1)
        if inputs.shape[1] != self.groups:
            weight = weight.index_select(0, self.group_of)
            bias = bias.index_select(0, self.group_of)
        by_row = inputs.transpose(0, 1)
        flat = torch.baddbmm(bias, by_row.flatten(1, -2), weight.mT)
        return flat.unflatten(1, by_row.shape[1:-1]).transpose(0, 1)


def activated(values: Tensor, norm: bool) -> Tensor:
    """ReLU, after a layer norm if asked."""
    if not norm:
        return values.relu()
    if not values.is_contiguous() and values.transpose(0, 1).is_contiguous():  # as groups leave it; saves two copies
        return activated(values.transpose(0, 1), norm).transpose(0, 1)
    return functional.layer_norm(values, values.shape[-1:]).relu_()


class GroupMLP(nn.Module):
    def __init__(self, groups: AgentGroups, sizes: list[int], last_gain: float | Tensor, norm: bool = False) -> None:
        super().__init__()
        self.hidden = nn.ModuleList(GroupLinear(groups, a, b) for a, b in pairwise(sizes[:-1]))
        self.last = GroupLinear(groups, sizes[-2], sizes[-1], last_gain)
        self.norm = norm

    def forward(self, values: Tensor) -> Tensor:
        for layer in self.hidden:
            values = activated(layer(values), self.norm)
        return self.last(values)


class PerGroup(nn.Module):
    """The user's own module, made once for each group, so that no weights cross teams."""

    is_users = True

    def __init__(
        self, groups: AgentGroups, role: str, factory: str | Callable, arguments: Sequence[tuple], outputs: int | None
    ) -> None:
        """`arguments` has the factory's for each group."""
        super().__init__()
        make = references.load(factory)
        self.role = role
        self.outputs = outputs
        try:
            self.members = nn.ModuleList([make(*own) for own in arguments]).eval()  # reruns must be exact
        except Exception as error:
            raise UsageError(f"Cannot make a torch module from your {role}: {in_one_line(error)}") from error
        if any(map(nn.parameter.is_lazy, self.members.parameters())):
            raise UsageError(
                f"Your {role} has a lazy layer. Call it once before you return it, so that it has weights."
            )
        self._agents = [np.flatnonzero(groups.group_of == group).tolist() for group in range(len(groups))]
        self._order = np.argsort(np.concatenate(self._agents)).tolist()

    def forward(self, *inputs: Tensor) -> Tensor:
        parts = [self._of_group(group, own) for group, own in enumerate(self._split(inputs))]
        return self._joined(parts, inputs[0].shape[1])

    def keep_only(self, agent: int, group: int) -> None:
        self.members = self.members[group : group + 1]
        self._agents = [[0]]
        self._order = [0]

    def _joined(self, parts: list[Tensor], rows: int) -> Tensor:
        joined = torch.cat(parts, 1)
        return joined if rows == len(parts) else joined.index_select(1, torch.tensor(self._order).to(joined.device))

    @torch.no_grad()
    def repeats(self, inputs: Sequence[Tensor]) -> bool:
        """Whether it gives the same again, with the copies and the agents in reverse."""
        own = self._split(inputs)[0]
        mirrored = [each.flip(0, 1) for each in own]
        first = self._of_group(0, own)
        second = self._of_group(0, mirrored).flip(0, 1)
        return torch.allclose(
            first, second, rtol=1e-3, atol=1e-4 * float(first.nan_to_num().abs().max()), equal_nan=True
        )

    def _split(self, inputs: Sequence[Tensor]) -> list[list[Tensor]]:
        """By group. The second axis holds either groups or agents."""
        groups = len(self.members)
        rows = [[group] for group in range(groups)] if inputs[0].shape[1] == groups else self._agents
        return [[each[:, own] for each in inputs] for own in rows]

    def _of_group(self, group: int, inputs: list[Tensor]) -> Tensor:
        return self._checked(self.members[group](*inputs), *inputs[0].shape[:2], outputs=self.outputs)

    def _checked(self, result: Any, *batch: int, outputs: int | None, part: str = "") -> Tensor:
        """With no `outputs`, any number will do."""
        if not isinstance(result, Tensor):
            raise UsageError(f"Your {part or self.role} returned a {type(result).__name__}, not a tensor.")
        if result.shape != (expected := (*batch, *(result.shape[-1:] if outputs is None else [outputs]))):
            raise UsageError(f"Your {part or self.role} returned the shape {tuple(result.shape)}, not {expected}.")
        return result


def warn_of_unrepeatable(networks: Iterable[nn.Module]) -> None:
    """Test each of the user's modules on its first real input, and say so if learning could not rerun it."""
    pending = {part for network in networks for part in network.modules() if isinstance(part, PerGroup)}
    pending = {part for part in pending if part.is_users}
    named: set[str] = set()

    def check(module: Any, inputs: tuple) -> None:
        if module in pending:
            pending.remove(module)
            if module.role not in named and not module.repeats(inputs):
                named.add(module.role)
                say(
                    f"Your {module.role} gave two answers to one input: it is random, keeps state, or mixes copies or "
                    "agents. Learning reruns it on stored steps, and will go wrong. For recurrence, use --memory gru."
                )

    for module in pending:
        module.register_forward_pre_hook(check)


def group_of_each_weight(module: nn.Module) -> Tensor:
    """The group that owns each number in `module.parameters()`, flattened. An ordinary layer is NO_GROUP's."""
    owners: dict[Tensor, Tensor] = {}
    for part in module.modules():
        if isinstance(part, Stacked):
            for parameter in part.parameters(recurse=False):
                owners[parameter] = torch.arange(part.groups).repeat_interleave(parameter.numel() // part.groups)
        elif isinstance(part, PerGroup):
            for group, member in enumerate(part.members):
                owners |= {parameter: torch.tensor(group) for parameter in member.parameters()}
    return torch.cat([owners.get(each, torch.tensor(NO_GROUP)).expand(each.numel()) for each in module.parameters()])
