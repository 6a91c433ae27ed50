"""Takes an algorithm's losses to its optimisers: in micro-batches, on threads, and from a capture where it can."""

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import numpy as np
from torch import Tensor

from marl.algorithms.optimiser import Optimiser
from marl.batches import Batch
from marl.envs.spec import EnvSpec
from marl.policy.groups import SWARM

Metrics: TypeAlias = Mapping[str, float | Tensor]
DECISIONS = 4096  # of a swarm's agents, in a micro-batch
PICTURE_VALUES = 2**24  # likewise
LARGEST = {"ratio_error"}  # metrics that are the largest in a batch, and not its mean


@dataclass
class Losses:
    """What an algorithm makes of a batch. Every loss and metric is a mean over the agents that are `counted`."""

    by_optimiser: dict[str, Tensor]
    metrics: dict[str, Tensor]
    counted: Tensor  # [row, agent] bool
    by_team: Sequence[Tensor] = ()  # further losses of the policy, each of which trains only its own team


@dataclass
class Gradients(Batch):
    by_optimiser: dict[str, Tensor]
    losses: dict[str, Tensor]
    metrics: dict[str, Any]
    count: Tensor  # of the agents that those are means over


class Minibatch(Protocol):
    """The data of one optimiser step. Without a state to unroll, each row is a sequence of one step."""

    @property
    def shape(self) -> tuple[int, ...]:
        """Sequences, and the steps in each."""

    def micro_batch(self, sequences: slice) -> tuple:
        """The arguments of the losses, for those sequences."""


class Updater:
    def __init__(
        self,
        losses: Callable[..., Losses],
        optimisers: Sequence[Optimiser],
        spec: EnvSpec,
        capture: Callable[[Callable[..., Gradients]], Callable[..., Gradients]],
        threads: int = 1,
    ) -> None:
        self._losses = losses
        self._optimisers = {optimiser.name: optimiser for optimiser in optimisers}
        self._most_rows = rows_in_a_micro_batch(spec)
        self._differentiators = [capture(self._differentiate) for _ in range(threads)]
        self._threads = ThreadPoolExecutor(threads)

    def step(self, minibatch: Minibatch, **learning_rates: float) -> dict[str, Any]:
        """One step of each optimiser that is given a rate, by its name. Returns the metrics."""
        return self.apply(self.gradients(minibatch), **learning_rates)

    def gradients(self, minibatch: Minibatch) -> Gradients:
        """Each thread takes a share of the sequences. That scales better than threads inside each small product."""
        sequences = minibatch.shape[0]
        shares = _split(slice(0, sequences), min(len(self._differentiators), sequences))
        first, *rest = (functools.partial(self._of_share, minibatch, *each) for each in enumerate(shares))
        others = [self._threads.submit(job) for job in rest]
        gradients = functools.reduce(_mean, (other.result() for other in others), first())
        return Gradients(gradients.by_optimiser, gradients.losses, to_keep(gradients.metrics), gradients.count)

    def apply(self, gradients: Gradients, **learning_rates: float) -> dict[str, Any]:
        for name, rate in learning_rates.items():
            self._optimisers[name].step(gradients.losses[name], gradients.by_optimiser[name], rate)
        return gradients.metrics

    def _of_share(self, minibatch: Minibatch, thread: int, share: slice) -> Gradients:
        """A micro-batch at a time, so that memory stays bounded."""
        most = max(1, self._most_rows // minibatch.shape[1])
        first, *rest = _split(share, -(-(share.stop - share.start) // most))
        differentiate = self._differentiators[thread]
        total = differentiate(*minibatch.micro_batch(first))
        if rest:
            total = total.map(Tensor.clone)  # or the capture's next call overwrites it
        for sequences in rest:
            total = _mean(total, differentiate(*minibatch.micro_batch(sequences)))
        return total

    def _differentiate(self, *micro_batch: Any) -> Gradients:
        losses = self._losses(*micro_batch)
        gradients = {
            name: self._optimisers[name].gradient(loss, retain_graph=True) for name, loss in losses.by_optimiser.items()
        }
        if losses.by_team:
            gradients["policy"] = gradients["policy"] + self._optimisers["policy"].gradient_by_team(losses.by_team)
        return Gradients(gradients, losses.by_optimiser, losses.metrics, losses.counted.sum()).map(Tensor.detach)


def rows_in_a_micro_batch(spec: EnvSpec) -> int:
    agents = len(spec.agents)
    most = DECISIONS // agents if agents > SWARM else sys.maxsize
    if values := spec.observation_layout.picture_size:
        most = min(most, PICTURE_VALUES // (agents * values))
    return max(1, most)


def to_keep(metrics: Metrics) -> dict[str, Any]:
    """Safe from the next call of a capture: numbers on the CPU, and elsewhere copies that nobody has waited for."""
    return {
        name: (value.item() if value.is_cpu else value.detach().clone()) if isinstance(value, Tensor) else value
        for name, value in metrics.items()
    }


def _split(whole: slice, parts: int) -> list[slice]:
    if parts == 1:
        return [whole]
    return [slice(int(own[0]), int(own[-1]) + 1) for own in np.array_split(np.arange(whole.start, whole.stop), parts)]


def _mean(first: Gradients, second: Gradients) -> Gradients:
    """What one batch of them both would have given."""
    count = first.count + second.count
    weight = second.count / count.clamp(min=1)
    mean = first.map(lambda own, other: own.lerp(other, weight) if own.is_floating_point() else own, second)
    mean.count = count
    for name in LARGEST & first.metrics.keys():
        mean.metrics[name] = first.metrics[name].maximum(second.metrics[name])
    return mean
