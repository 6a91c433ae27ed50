"""Adam with each team's gradient clipped alone, and schedules."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from marl.capture import capture
from marl.errors import RunError
from marl.policy.groups import NO_GROUP, AgentGroups, group_of_each_weight
from marl.state import Stateful

_ADAM: dict = {"beta1": 0.9, "eps": 1e-8, "weight_decay": 0.0, "amsgrad": False, "maximize": False}


def scheduled(value: float, schedule: str, progress: float) -> float:
    """`value` at `progress`, which runs from 0 to 1 over the budget."""
    progress = min(progress, 1.0)
    return value * {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}[schedule]


class WeightVector:
    """A module's parameters as views of one vector. Calls on a small network's many would cost more than arithmetic."""

    def __init__(self, module: nn.Module) -> None:
        parameters = list(module.parameters())
        self._vector = parameters[0].new_zeros(sum(map(Tensor.numel, parameters)))
        parts = self._vector.split([parameter.numel() for parameter in parameters])
        self._pairs = [(parameter, part.view_as(parameter)) for parameter, part in zip(parameters, parts, strict=True)]
        for parameter, part in self._pairs:
            parameter.data = part.copy_(parameter.detach())

    def get(self) -> Tensor:
        """It first takes in any parameter that has moved, which would otherwise silently stop changing."""
        for parameter, part in self._pairs:
            if parameter.data_ptr() != part.data_ptr():
                parameter.data = part.copy_(parameter.detach())
        return self._vector

    def move_towards(self, other: "WeightVector", rate: float) -> None:
        """How a target network follows its original."""
        self.get().lerp_(other.get(), rate)


class Optimiser(Stateful):
    """torch.optim's Adam, through its kernel: the class imports torch's compiler, for a second and 70 MB.

    Gradients and moments are each one vector, in the order of the module's parameters.
    """

    saved: tuple[str, ...] = ("exp_avg", "exp_avg_sq", "steps")
    is_checked_later = False  # its owner calls `require_finite`, so that off the CPU a step need not wait
    _square_decay = 0.999

    def __init__(self, name: str, module: nn.Module, groups: AgentGroups, max_grad_norm: float | None) -> None:
        self.name, self._limit, self.steps = name, max_grad_norm, 0
        self._parameters = list(module.parameters())
        self._learned = [parameter for parameter in self._parameters if parameter.requires_grad]
        owners, device = group_of_each_weight(module), self._parameters[0].device
        self.weights = WeightVector(module)
        self.exp_avg, self.exp_avg_sq = (torch.zeros(len(owners), device=device) for _ in range(2))
        self._counter, self._rate = (torch.zeros((), device=device) for _ in range(2))
        self._fault = torch.zeros(2, device=device)  # off the CPU: the first loss and length that were not finite
        self._queued: Callable[..., None] | None = None
        # On a gradient, it keeps the moments of a dead unit from decaying into denormal numbers, which are slow.
        self._tiny = torch.cat(
            [each.new_full((each.numel(),), 1e-16 * each.requires_grad) for each in self._parameters]
        )
        # Weights that belong to no group serve every team, and are clipped as one more.
        self._teams = len(groups.teams)
        self._team_of = torch.as_tensor(groups.team_of_group)[owners].where(owners != NO_GROUP, self._teams).to(device)

    def minimise(self, loss: Tensor, learning_rate: float) -> float | Tensor:
        """One optimiser step. Returns the value of `loss`, which off the CPU is still a tensor."""
        return self.step(loss, self.gradient(loss), learning_rate)

    def gradient_by_team(self, losses: Sequence[Tensor]) -> Tensor:
        """Each team's weights get the gradient of its own loss alone."""
        parts = [self.gradient(loss, True).where(self._team_of == team, 0) for team, loss in enumerate(losses)]
        return sum(parts[1:], parts[0])

    def gradient(self, loss: Tensor, retain_graph: bool = False) -> Tensor:
        learned = iter(torch.autograd.grad(loss, self._learned, retain_graph=retain_graph, materialize_grads=True))
        parts = [next(learned) if part.requires_grad else torch.zeros_like(part) for part in self._parameters]
        return torch.cat([part.reshape(-1) for part in parts])

    def step(self, loss: Tensor | float, gradient: Tensor, learning_rate: float) -> float | Tensor:
        """A NaN raises, and never reaches the weights."""
        if not gradient.is_cpu:
            return self._queue(torch.as_tensor(loss).detach().reshape(()).to(gradient), gradient, learning_rate)
        value, length = loss.item() if isinstance(loss, Tensor) else loss, gradient.dot(gradient).item() ** 0.5
        self._require_finite(value, length)
        if self._limit is not None and length > self._limit:
            gradient *= self._limit / length if self._teams == 1 else self._team_factors(gradient, self._limit)
        self._count()
        self._descend(self.weights.get(), gradient.add_(self._tiny), learning_rate)
        return value

    def require_finite(self) -> None:
        """This waits for the device, so a run calls it once a batch."""
        self._require_finite(*self._fault.cpu().tolist())

    def _require_finite(self, value: float, length: float) -> None:
        if not math.isfinite(value + length):
            what = f"loss is {value}" if not math.isfinite(value) else f"gradient's length is {length}"
            raise RunError(f"The {self.name} {what}. Try a lower --{self.name}-lr or --reward-scale.")

    def _count(self) -> None:
        self.steps += 1
        self._counter.fill_(self.steps)

    def _queue(self, loss: Tensor, gradient: Tensor, learning_rate: float) -> Tensor:
        self._count()
        self._rate.fill_(learning_rate)
        self.weights.get()  # a graph would not notice a parameter that has moved
        self._queued = self._queued or capture(self._step_unseen, gradient.device, changes=self._changing())
        (self._queued if self._is_routine else self._step_unseen)(loss, gradient)
        if not self.is_checked_later:
            self.require_finite()
        return loss

    @property
    def _is_routine(self) -> bool:
        """This step is like any other, so a graph can make it."""
        return True

    def _changing(self) -> list[Tensor]:
        return [self.weights.get(), self.exp_avg, self.exp_avg_sq, self._fault]

    def _step_unseen(self, loss: Tensor, gradient: Tensor) -> None:
        """With no branch on a value."""
        length = gradient.dot(gradient).sqrt()
        self._fault.copy_(torch.stack([loss, length]).where(self._fault.isfinite().all(), self._fault))
        if self._limit is not None:
            alone = (self._limit / length).clamp(max=1)
            gradient = gradient * (alone if self._teams == 1 else self._team_factors(gradient, self._limit))
        self._descend(self.weights.get(), gradient.where(self._fault.isfinite().all(), 0) + self._tiny, self._rate)

    def _descend(self, weights: Tensor, gradient: Tensor, learning_rate: float | Tensor) -> None:
        tensors = [weights], [gradient], [self.exp_avg], [self.exp_avg_sq]
        torch._fused_adam_(*tensors, [], [self._counter], lr=learning_rate, beta2=self._square_decay, **_ADAM)

    def _team_factors(self, gradient: Tensor, limit: float) -> Tensor:
        """One team's large gradient must not shrink another's."""
        lengths = gradient.new_zeros(self._teams + 1).index_add_(0, self._team_of, gradient.square()).sqrt()
        return (limit / lengths).clamp(max=1)[self._team_of]
