"""What both of Machin's learners need: the library, a team's figures, and state that a checkpoint can hold."""

import contextlib
import functools
import io
import math
import warnings
from collections.abc import Iterable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from marl.algorithms import Algorithm
from marl.envs import headless
from marl.errors import RunError, UsageError, in_one_line


@functools.cache
def algorithms() -> Any:
    """`machin.frame.algorithms`. Importing it starts pygame, prints advice about gym, and takes over warnings."""
    try:
        with headless.held(), contextlib.redirect_stderr(io.StringIO()), warnings.catch_warnings(action="ignore"):
            from machin.frame import algorithms
    except ImportError as error:
        install = 'pip install "marl-negotiate[machin]"'
        raise UsageError(f"Machin cannot be imported ({in_one_line(error)}). It needs moviepy<2: {install}") from error
    return algorithms


def team_mean(values: Tensor, alive: Tensor) -> Tensor:
    """[sample, agent] to [sample, 1]"""
    return values.where(alive, 0).sum(1, keepdim=True) / alive.sum(1, keepdim=True).clamp(min=1)


class Model(nn.Module):
    """One of our networks, called as Machin calls a model: with the entries of a state as keywords."""

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network = network
        self.input_device = self.output_device = next(network.parameters()).device


class MachinAlgorithm(Algorithm):
    # What its updates leave no choice in.
    fixed: ClassVar[dict[str, Any]] = {"teams": "one", "action_penalty": 0.0, "optimiser": "adam"}
    framework: Any

    def common_settings(self) -> dict[str, Any]:
        config = self.config
        return {
            "optimizer": torch.optim.Adam,
            "criterion": lambda first, second: nn.functional.mse_loss(first.flatten(), second.flatten()),
            "discount": config.discount,
            "gradient_max": config.max_grad_norm or math.inf,
        }

    def follow(self, progress: float) -> None:
        super().follow(progress)
        config = self.config
        actor, *critics = self.framework.optimizers
        for optimiser, rate in [(actor, config.policy_lr), *((critic, config.critic_lr) for critic in critics)]:
            optimiser.param_groups[0]["lr"] = self.learning_rate(rate)

    def state_dict(self) -> dict[str, Any]:
        """Machin's own `save` pickles whole modules."""
        moments = [optimiser.state_dict()["state"] for optimiser in self.framework.optimizers]
        return super().state_dict() | {"optimisers": moments}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict({name: part for name, part in state.items() if name != "optimisers"})
        for optimiser, moments in zip(self.framework.optimizers, state["optimisers"], strict=True):
            optimiser.load_state_dict(optimiser.state_dict() | {"state": moments})


def require_finite(losses: Iterable[float]) -> None:
    if not all(map(math.isfinite, losses)):
        raise RunError("One of Machin's losses is not finite. Try a lower --policy-lr, --critic-lr or --reward-scale.")
