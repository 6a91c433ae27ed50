"""Adam with each team's gradient clipped alone, and schedules."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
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
        self.vector = parameters[0].new_zeros(sum(map(Tensor.numel, parameters)))
        parts = self.vector.split([parameter.numel() for parameter in parameters])
        self._pairs = [(parameter, part.view_as(parameter)) for parameter, part in zip(parameters, parts, strict=True)]
        for parameter, part in self._pairs:
            parameter.data = part.copy_(parameter.detach())

    def get(self) -> Tensor:
        """It first takes in any parameter that has moved, which would otherwise silently stop changing."""
        for parameter, part in self._pairs:
            if parameter.data_ptr() != part.data_ptr():
                parameter.data = part.copy_(parameter.detach())
        return self.vector

    def span_of(self, part: nn.Module) -> slice:
        """Where the weights of one of its submodules lie in the vector."""
        first = next(part.parameters())
        start = next(view.storage_offset() for parameter, view in self._pairs if parameter is first)
        return slice(start, start + sum(map(Tensor.numel, part.parameters())))

    def soft_update(self, other: "WeightVector", rate: float) -> None:
        """How a target network follows its original."""
        self.get().lerp_(other.get(), rate)


class Optimiser(Stateful):
    """Adam, by torch's kernel. Its public function adds 2% to a walker's run, and its class 70 MB and a second.

    Gradients and moments are each one vector, in the order of the module's parameters.
    """

    saved: tuple[str, ...] = ("exp_avg", "exp_avg_sq", "steps")
    is_checked_later = False  # its owner calls `require_finite`, so that off the CPU a step need not wait
    share = 1.0  # of each learning rate that it is given
    _square_decay = 0.999

    def __init__(self, name: str, module: nn.Module, groups: AgentGroups, max_grad_norm: float | None) -> None:
        self.name = name
        self.steps = 0
        self.weights = WeightVector(module)
        self.exp_avg = torch.zeros_like(self.weights.get())
        self.exp_avg_sq = torch.zeros_like(self.exp_avg)
        self._limit = max_grad_norm
        self._parameters = list(module.parameters())
        self._learned = [parameter for parameter in self._parameters if parameter.requires_grad]
        self._counter = self.exp_avg.new_zeros(())  # the steps, as Adam takes them
        self._fault = self.exp_avg.new_zeros(2)  # off the CPU: the first loss and length that were not finite
        self._routine_step: Callable[..., None] | None = None
        # On a gradient, it keeps the moments of a dead unit from decaying into denormal numbers, which are slow.
        self._tiny = torch.cat(
            [each.new_full((each.numel(),), 1e-16 * each.requires_grad) for each in self._parameters]
        )
        # Weights that belong to no group serve every team, and are clipped as one more.
        self._teams = len(groups.teams)
        owners = group_of_each_weight(module)
        team_of = torch.as_tensor(groups.team_of_group)[owners].where(owners != NO_GROUP, self._teams)
        self._owners = owners.to(self.exp_avg.device)
        self._held: list[tuple[Tensor, Tensor, Tensor]] = []  # a state, where it may not change, and its values
        self._team_of = team_of.to(self.exp_avg.device)

    def minimise(self, loss: Tensor, learning_rate: float) -> float | Tensor:
        """One optimiser step. Returns the value of `loss`, which off the CPU is still a tensor."""
        self.step(loss.detach(), self.gradient(loss), learning_rate)
        return loss.item() if loss.is_cpu else loss.detach()

    def gradient(self, loss: Tensor, retain_graph: bool = False) -> Tensor:
        learned = iter(torch.autograd.grad(loss, self._learned, retain_graph=retain_graph, materialize_grads=True))
        parts = [next(learned) if part.requires_grad else torch.zeros_like(part) for part in self._parameters]
        return torch.cat([part.reshape(-1) for part in parts])

    def gradient_by_team(self, losses: Sequence[Tensor]) -> Tensor:
        """Each team's weights get the gradient of its own loss alone."""
        parts = [self.gradient(loss, True).where(self._team_of == team, 0) for team, loss in enumerate(losses)]
        return sum(parts[1:], parts[0])

    def step(self, loss: Tensor | float, gradient: Tensor, learning_rate: float) -> None:
        """A NaN raises, and never reaches the weights."""
        self.steps += 1
        self._counter.fill_(self.steps)
        self.weights.get()  # a graph would not notice a parameter that has moved
        if self._held:  # or their gradient would count towards the limit
            gradient = gradient.masked_fill(self._held[0][1], 0)
        (self._step if gradient.is_cpu else self._step_on_device)(loss, gradient, self.share * learning_rate)
        for state, is_held, values in self._held:
            state.copy_(values.where(is_held, state))

    @contextlib.contextmanager
    def only(self, group: int) -> Iterator[None]:
        """Inside this, the other groups keep their weights and their moments."""
        self._held = [
            (state, (owners != group) & (owners != NO_GROUP), state.clone()) for state, owners in self._with_owners()
        ]
        try:
            yield
        finally:
            self._held = []

    def _with_owners(self) -> list[tuple[Tensor, Tensor]]:
        """All that a step changes, the weights first, with the group that owns each number."""
        return [(vector, self._owners) for vector in (self.weights.get(), self.exp_avg, self.exp_avg_sq)]

    def _step_on_device(self, loss: Any, gradient: Tensor, learning_rate: float) -> None:
        if self._routine_step is None:
            self._routine_step = capture(self._step, gradient.device, changes=self._changing())
        step = self._routine_step if self._is_routine else self._step
        step(torch.as_tensor(loss).reshape(()).to(gradient), gradient, gradient.new_full((), learning_rate))
        if not self.is_checked_later:
            self.require_finite()

    def require_finite(self) -> None:
        """This waits for the device, so a run calls it once a batch."""
        self._require_finite(*self._fault.cpu().tolist())

    @property
    def _is_routine(self) -> bool:
        """This step is like any other, so a graph can make it."""
        return True

    def _changing(self) -> list[Tensor]:
        return [self.weights.vector, self.exp_avg, self.exp_avg_sq, self._fault]

    def _step(self, loss: Any, gradient: Tensor, learning_rate: float | Tensor) -> None:
        gradient, length = self._screened(loss, gradient)
        # On the CPU it is known whether there is anything to clip. A GPU is not asked.
        if self._limit is not None and (not gradient.is_cpu or length > self._limit):
            lengths = length if self._teams == 1 else self._lengths_by_team(gradient)
            gradient *= self._limit / lengths.clip(min=self._limit)
        self._descend(self.weights.vector, gradient.add_(self._tiny), learning_rate)

    def _screened(self, loss: Any, gradient: Tensor) -> tuple[Tensor, Any]:
        """The gradient and its length. On the CPU a NaN raises. Elsewhere it is noted, and from then on both are 0."""
        square = gradient.dot(gradient)
        if gradient.is_cpu:
            length = np.sqrt(square.item())
            self._require_finite(float(loss), length)
            return gradient, length
        self._fault.copy_(torch.stack([loss, square.sqrt()]).where(self._fault.isfinite().all(), self._fault))
        is_sound = self._fault.isfinite().all()
        return gradient.where(is_sound, 0), square.sqrt().where(is_sound, 0)

    def _require_finite(self, loss: float, length: float) -> None:
        if not math.isfinite(loss + length):
            what = f"loss is {loss}" if not math.isfinite(loss) else f"gradient's length is {length}"
            raise RunError(f"The {self.name} {what}. Try a lower --{self.name}-lr or --reward-scale.")

    def _lengths_by_team(self, gradient: Tensor) -> Tensor:
        """For each weight. One team's large gradient must not shrink another's."""
        return gradient.new_zeros(self._teams + 1).index_add_(0, self._team_of, gradient.square()).sqrt()[self._team_of]

    def _descend(self, weights: Tensor, gradient: Tensor, learning_rate: float | Tensor) -> None:
        tensors: Any = [weights], [gradient], [self.exp_avg], [self.exp_avg_sq], [], [self._counter]
        torch._fused_adam_(*tensors, lr=learning_rate, beta2=self._square_decay, **_ADAM)
