"""Who could hear whom."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from marl import references
from marl.errors import UsageError, did_you_mean, in_one_line
from marl.policy.groups import SWARM, AgentGroups

NOBODY = -1


@dataclass
class Neighbours:
    index: Tensor  # [agent, slot], or [copy, agent, slot] where it changes from step to step
    audible: Tensor  # [copy, agent, slot] bool: the slot holds a live teammate

    def gather(self, values: Tensor) -> Tensor:
        """[copy, agent, feature] -> [copy, agent, slot, feature]"""
        if self.index.ndim == 2:
            return values.index_select(1, self.index.flatten()).unflatten(1, self.index.shape)
        firsts = torch.arange(len(values), device=values.device)[:, None, None] * values.shape[1]
        return values.flatten(0, 1).index_select(0, (self.index + firsts).flatten()).unflatten(0, self.index.shape)


class Fixed(nn.Module):
    """A table of the agents that each agent hears. Where `ordered`, a slot has a meaning: left or right."""

    index: Tensor
    filled: Tensor

    def __init__(self, heard: list[list[int]], ordered: bool = False) -> None:
        super().__init__()
        self.heard = heard
        self.ordered = ordered
        self.slots = max(1, *map(len, heard))
        table = torch.tensor([row + [NOBODY] * (self.slots - len(row)) for row in heard])
        self.register_buffer("index", table.clamp(min=0), persistent=False)
        self.register_buffer("filled", table != NOBODY, persistent=False)

    def forward(self, alive: Tensor, positions: Tensor, speakers: Tensor | None = None) -> Neighbours:
        return Neighbours(
            self.index, alive.index_select(1, self.index.flatten()).unflatten(1, self.index.shape) & self.filled
        )


class Nearest(nn.Module):
    """The nearest live teammates, found again on every step."""

    ordered = False
    team_of: Tensor

    def __init__(self, count: int, groups: AgentGroups) -> None:
        super().__init__()
        self.slots = max(1, min(count, max(map(len, groups.teams.values())) - 1))
        self.register_buffer("team_of", torch.as_tensor(groups.team_of), persistent=False)

    @property
    def teammates(self) -> Tensor:
        """[agent, other] bool"""
        seats = torch.arange(len(self.team_of), device=self.team_of.device)
        return (self.team_of[:, None] == self.team_of) & (seats[:, None] != seats)

    def forward(self, alive: Tensor, positions: Tensor, speakers: Tensor | None = None) -> Neighbours:
        """`alive` and `speakers` say who spoke and from where, if that was on an earlier step."""
        speakers = positions if speakers is None else speakers
        if len(self.team_of) > SWARM and alive.device.type == "cpu" and not torch.compiler.is_exporting():
            from marl.policy.negotiation.search import nearest_teammates  # numba takes half a second to load

            listens = alive if speakers is positions else torch.ones_like(alive)
            index = nearest_teammates(positions.float(), listens, speakers.float(), alive, self.team_of, self.slots)
            return Neighbours(index.clamp(min=0), index != NOBODY)
        distances = (positions[:, :, None] - speakers[:, None]).square().sum(-1)
        distances = distances.masked_fill(~(self.teammates & alive[:, None]), torch.inf)
        nearest, index = distances.topk(self.slots, largest=False)
        return Neighbours(index, nearest.isfinite())


def needs_positions(topology: Any) -> bool:
    return isinstance(topology, str) and topology.startswith("nearest:")


def is_plain_topology(topology: Any) -> bool:
    """As opposed to a function that makes one, or its name."""
    return isinstance(topology, Mapping) or topology in ("line", "ring", "full") or needs_positions(topology)


def settle(topology: Any, agents: Sequence[str]) -> str | dict[str, list[str]]:
    """A topology as plain data: a name, or a table for the user's own."""
    if isinstance(topology, str) and is_plain_topology(topology):
        return topology
    if not is_plain_topology(topology):
        make = references.load(topology)
        try:
            topology = make(list(agents))
        except Exception as error:
            raise UsageError(f"The topology function failed: {in_one_line(error)}") from error
    if not isinstance(topology, Mapping) or not all(isinstance(v, list | tuple | set) for v in topology.values()):
        raise UsageError("A topology must map each agent's name to a list of the names that it hears.")
    table = {str(agent): sorted(set(map(str, heard))) for agent, heard in topology.items()}
    for name in (name for agent, heard in table.items() for name in (agent, *heard)):
        if name not in agents:
            raise UsageError(f"The topology names {name}, who is not an agent.{did_you_mean(name, agents)}")
    return table


def make_topology(topology: Any, groups: AgentGroups, may_name_rivals: bool = False) -> Fixed | Nearest:
    """Of teammates. A table that `may_name_rivals` has them for the sake of deals, and here they are left out."""
    topology = settle(topology, groups.agents)
    if isinstance(topology, dict):
        return Fixed(_from_names(topology, groups, may_name_rivals))
    if needs_positions(topology):
        return Nearest(int(topology.partition(":")[2]), groups)
    heard: list[list[int]] = [[] for _ in groups.agents]
    for team in map(np.ndarray.tolist, groups.teams.values()):
        ends = (team[-1], team[0]) if topology == "ring" and len(team) > 1 else (NOBODY, NOBODY)
        row = [ends[0], *team, ends[1]]
        for seat, agent in enumerate(team):
            heard[agent] = team[:seat] + team[seat + 1 :] if topology == "full" else [row[seat], row[seat + 2]]
    return Fixed(heard, ordered=topology != "full")


def _from_names(table: dict[str, list[str]], groups: AgentGroups, may_name_rivals: bool) -> list[list[int]]:
    seats = {agent: seat for seat, agent in enumerate(groups.agents)}
    heard = [[seats[other] for other in table.get(agent, [])] for agent in seats]
    if may_name_rivals:
        return [[other for other in heard[seat] if own[other]] for seat, own in enumerate(groups.teammates())]
    for agent, others in enumerate(heard):
        for other in others:
            if groups.team_of[other] != groups.team_of[agent]:
                names = groups.agents
                raise UsageError(
                    f"{names[agent]} cannot hear {names[other]}, who is on another team. See --talk-across-teams."
                )
    return heard
