"""Adam in the eigenbasis of each layer's gradients. Where inputs are correlated, as a history's are, it learns sooner.

SOAP  Vyas et al. (2024), SOAP: improving and stabilizing Shampoo using Adam, arXiv:2409.11321
"""

import itertools

import torch
from torch import Tensor, nn

from marl.algorithms.optimiser import Optimiser
from marl.policy.groups import AgentGroups, GroupLinear
from marl.state import Stateful

DECAY = 0.99  # of the covariances, and of Adam's second moment
FIRST_TURNS = (2, 5, 10, 20)
TURN_EVERY = 40  # steps, after those first ones, at which the bases are found anew
WIDEST = 1024  # a wider layer's eigenvectors would cost more than they save


class _Layer(Stateful):
    """A layer's part of the optimiser's vectors, as [group, output, input], with the bias as one more input."""

    saved = ("covariances", "bases")

    def __init__(self, start: int, shape: torch.Size, gradient: Tensor, change: Tensor) -> None:
        self._place = slice(start, start + shape.numel())
        self._shape = shape
        # Each list has the outputs' side, and then the inputs'.
        self.bases = [torch.eye(size, device=gradient.device).repeat(shape[0], 1, 1) for size in shape[1:]]
        self.covariances = [torch.zeros_like(basis) for basis in self.bases]
        # To make these views anew on every step would take a tenth of its time.
        self._gradient = self.of(gradient)
        self._change = self.of(change)
        self._gradient_transposed = self._gradient.mT
        self._bases_transposed = [basis.mT for basis in self.bases]

    def of(self, vector: Tensor) -> Tensor:
        return vector[self._place].view(self._shape)

    def measure(self) -> None:
        self.covariances[0].baddbmm_(self._gradient, self._gradient_transposed, beta=DECAY)
        self.covariances[1].baddbmm_(self._gradient_transposed, self._gradient, beta=DECAY)

    def turn(self, mean: Tensor, square: Tensor) -> None:
        """To the covariances' eigenvectors, taking Adam's moments along."""
        # On the CPU, which has float64. A GPU's solver would make the host wait too.
        new = [torch.linalg.eigh(each.cpu().double()).eigenvectors.to(each) for each in self.covariances]
        left = new[0].mT @ self.bases[0]
        right = self.bases[1].mT @ new[1]
        mean.copy_(left @ mean @ right)
        square.copy_(left.square() @ square @ right.square())
        for basis, own in zip(self.bases, new, strict=True):
            basis.copy_(own)

    def rotate_gradient(self) -> None:
        _multiply_into(self._gradient, torch.bmm(self._bases_transposed[0], self._gradient), self.bases[1])

    def rotate_change_back(self) -> None:
        _multiply_into(self._change, torch.bmm(self.bases[0], self._change), self._bases_transposed[1])


def _multiply_into(out: Tensor, left: Tensor, right: Tensor) -> None:
    """[group, row, inner] times [group, inner, column], into a slice of a longer vector."""
    if out.is_cpu or out.is_cuda:
        torch.bmm(left, right, out=out)
    else:
        out.copy_(torch.bmm(left, right))  # under macOS 14, Apple's GPU never writes a product into a slice


class Soap(Optimiser):
    """Its moments list the built-in dense layers first, rotated. Any other weight follows, and gets plain Adam."""

    saved = ("_layers",)
    _square_decay = DECAY

    def __init__(self, name: str, module: nn.Module, groups: AgentGroups, max_grad_norm: float | None) -> None:
        super().__init__(name, module, groups, max_grad_norm)
        everything = torch.arange(len(self.exp_avg))
        places = dict(zip(self._parameters, everything.split([*map(Tensor.numel, self._parameters)]), strict=True))
        tables = []
        for layer in (each for each in module.modules() if isinstance(each, GroupLinear) and each.weight.numel()):
            rows = layer.groups, len(layer.bias) // layer.groups
            if max(rows[1], layer.weight.shape[1]) <= WIDEST:
                tables.append(torch.cat([places.pop(each).view(*rows, -1) for each in (layer.weight, layer.bias)], 2))
        self._order = torch.cat([*map(Tensor.flatten, tables), *places.values()]).to(self.exp_avg.device)
        self._gradient = torch.zeros_like(self.exp_avg)
        self._change = torch.zeros_like(self.exp_avg)
        starts = itertools.accumulate(map(Tensor.numel, tables), initial=0)
        self._layers = [
            _Layer(start, table.shape, self._gradient, self._change)
            for table, start in zip(tables, starts, strict=False)
        ]

    @property
    def _is_routine(self) -> bool:
        return self.steps not in FIRST_TURNS and self.steps % TURN_EVERY > 0

    def _changing(self) -> list[Tensor]:
        return super()._changing() + [each for layer in self._layers for each in layer.covariances]

    def _with_owners(self) -> list[tuple[Tensor, Tensor]]:
        owners = self._owners[self._order]
        states = [(self.weights.get(), self._owners), (self.exp_avg, owners), (self.exp_avg_sq, owners)]
        for layer in self._layers:
            states += [(matrix, layer.of(owners)[:, :1, :1]) for matrix in (*layer.covariances, *layer.bases)]
        return states

    def _descend(self, weights: Tensor, gradient: Tensor, learning_rate: float | Tensor) -> None:
        torch.index_select(gradient, 0, self._order, out=self._gradient)
        turns = not self._is_routine
        for layer in self._layers:
            layer.measure()
            if turns:
                layer.turn(layer.of(self.exp_avg), layer.of(self.exp_avg_sq))
            layer.rotate_gradient()
        super()._descend(self._change.zero_(), self._gradient, learning_rate)
        for layer in self._layers:
            layer.rotate_change_back()
        weights.index_add_(0, self._order, self._change)
