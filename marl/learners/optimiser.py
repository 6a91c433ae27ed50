"""Adam, gradient clipping and target averaging, each as one operation on one flat buffer."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from marl.errors import RunError
from marl.negotiation.layers import group_of_each_weight
from marl.negotiation.roster import Roster


def scheduled(value: float, schedule: str, progress: float) -> float:
    """`value` at `progress`, which runs from 0 to 1 over the budget."""
    progress = min(progress, 1.0)
    return value * {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}[schedule]


def flatten(module: nn.Module) -> Tensor:
    """One buffer, of which the module's parameters become views."""
    flat = nn.utils.parameters_to_vector(module.parameters()).detach()
    nn.utils.vector_to_parameters(flat, module.parameters())
    return flat


class Optimiser:
    def __init__(self, name: str, module: nn.Module, roster: Roster, max_grad_norm: float | None) -> None:
        self.name, self._limit = name, max_grad_norm
        self.flat = flatten(module)
        self._parameters = list(module.parameters())
        self._learned = [parameter for parameter in self._parameters if parameter.requires_grad]
        self._adam = torch.optim.Adam([self.flat], fused=True)
        self._teams = len(roster.teams)
        self._team_of = torch.as_tensor(roster.team_of_group)[group_of_each_weight(module, roster.groups)].to(
            self.flat.device
        )

    def step(self, loss: Tensor, learning_rate: float) -> float:
        """Descend on `loss` and return its value. A NaN raises before it can reach the weights."""
        learned = iter(torch.autograd.grad(loss, self._learned, materialize_grads=True))
        parts = [next(learned) if part.requires_grad else torch.zeros_like(part) for part in self._parameters]
        gradient = torch.cat([part.reshape(-1) for part in parts])
        value, length = loss.item(), gradient.norm().item()
        if not math.isfinite(value + length):
            what = f"loss is {value}" if not math.isfinite(value) else f"gradient's length is {length}"
            raise RunError(f"The {self.name} {what}. Try a lower --{self.name}-lr or --reward-scale.")
        if self._limit is not None and length > self._limit:
            gradient *= self._limit / length if self._teams == 1 else self._team_factors(gradient, self._limit)
        self.flat.grad = gradient
        self._adam.param_groups[0]["lr"] = learning_rate
        self._adam.step()
        return value

    def _team_factors(self, gradient: Tensor, limit: float) -> Tensor:
        """Each team is clipped alone: one team's large gradient must not shrink another's."""
        lengths = gradient.new_zeros(self._teams).index_add_(0, self._team_of, gradient.square()).sqrt()
        return (limit / lengths).clamp(max=1)[self._team_of]

    def state_dict(self) -> dict[str, Any]:
        return dict(self._adam.state.get(self.flat, {}))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._adam.state[self.flat] = {name: value.to(self.flat.device, copy=True) for name, value in state.items()}
