"""What a deal is made of: the random numbers that go into it, its terms, and how it turned out."""

from dataclasses import dataclass

import torch
from torch import Tensor

from marl.batches import Array, Batch
from marl.envs.actions import ActionLayout

PAYMENT = "payment"  # the name of the reward


@dataclass
class Trial(Batch):
    """The random numbers by which terms are varied."""

    normal: Array  # [row, agent, action]
    uniform: Array  # [row, agent, 1]


@dataclass
class Lots(Batch):
    """The random numbers of a deal. The last two are only for training."""

    tickets: Array  # [row, agent], from 0 to 1. The highest of those that are present takes the chair
    delivered: Array  # [row, agent] bool: the terms would reach that agent, and its vote would reach the chair
    whim: Array = None  # [row, 1], from 0 to 1. At the lowest there is no deal, and at the highest a trial is accepted
    trial: Trial | None = None


@dataclass
class Terms(Batch):
    """What the chair proposes. Everything is zero for an agent that is not a party."""

    is_chair: Array  # [row, agent] bool
    is_party: Array  # [row, agent] bool: the chair, and whoever hears it
    actions: Array  # [row, agent, action], encoded
    payments: Array  # [row, agent], positive for one who receives


@dataclass
class Deal(Terms):
    """With its outcome. Each of these is [row, agent] bool, and false for an agent that is not a party."""

    delivered: Array
    is_allowed: Array  # its mask allows what is proposed for it
    accepts: Array
    is_bound: Array

    def carried_out(self, actions: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """The actions that are played in place of those that agents would take alone, and the payments by name."""
        return self.actions.where(self.is_bound[..., None], actions), {PAYMENT: self.payments.where(self.is_bound, 0)}


def allowed(layout: ActionLayout, actions: Tensor, masks: Tensor, waiting: Tensor) -> Tensor:
    """[row, agent] bool. An agent that waits for its turn takes no action, so none can be forbidden."""
    if not layout.heads:
        return torch.ones_like(waiting)
    return waiting | ((layout.one_hots(actions) * ~masks).sum((2, 3)) == 0)
