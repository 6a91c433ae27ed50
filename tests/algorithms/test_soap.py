import copy

import numpy as np
import pytest
import torch

from marl.algorithms import Optimiser, soap
from marl.algorithms.soap import Soap
from marl.policy.groups import AgentGroups, GroupLinear

ONE, TWO = AgentGroups(["a"], ["a"], [0]), AgentGroups(["a", "b"], ["a", "b"], [0, 0])


def table(layer):
    return torch.cat([layer.weight, layer.bias[:, None]], 1).detach().double().numpy()


def descend(optimiser, layer, gradient, rate=0.01):
    """`gradient` is [output, input and bias]."""
    gradient = torch.as_tensor(gradient, dtype=torch.float32)
    optimiser.minimise((torch.cat([layer.weight, layer.bias[:, None]], 1) * gradient).sum(), rate)


def test_its_steps_are_adams_in_the_kronecker_product_of_the_two_bases():
    torch.manual_seed(0)
    rng, layer = np.random.default_rng(0), GroupLinear(ONE, 2, 3)
    optimiser, weights = Soap("policy", layer, ONE, None), table(layer).ravel()
    left, right, basis, mean, square = np.zeros((3, 3)), np.zeros((3, 3)), np.eye(9), np.zeros(9), np.zeros(9)
    for step in range(1, 91):
        gradient = rng.normal(size=(3, 3)) @ [[3, 1, 0], [0, 1, 0], [1, 0, 0.2]]
        descend(optimiser, layer, gradient)
        left, right = 0.99 * left + gradient @ gradient.T, 0.99 * right + gradient.T @ gradient
        if step in (2, 5, 10, 20, 40, 80):
            old, basis = basis, np.kron(np.linalg.eigh(left)[1], np.linalg.eigh(right)[1])
            square = (basis.T @ old) ** 2 @ square
        mean = 0.9 * mean + 0.1 * gradient.ravel()  # here it is never rotated
        square = 0.99 * square + 0.01 * (basis.T @ gradient.ravel()) ** 2
        weights -= 0.01 * basis @ (basis.T @ mean / (1 - 0.9**step) / np.sqrt(square / (1 - 0.99**step)))
    np.testing.assert_allclose(table(layer).ravel(), weights, atol=1e-4)


@pytest.mark.parametrize(("kind", "fits"), [(Soap, True), (Optimiser, False)])
def test_it_fits_the_difference_of_nearly_equal_inputs_where_adam_cannot(kind, fits):
    def unexplained(seed):
        torch.manual_seed(seed)
        layer = GroupLinear(ONE, 8, 1)
        optimiser = kind("critic", layer, ONE, None)
        for step in range(300):
            inputs = 2 * torch.randn(64, 1, 1) + 0.1 * torch.randn(64, 1, 8)
            targets = 2 * (inputs[..., :1] - inputs[..., 1:2])
            loss = optimiser.minimise((layer(inputs) - targets).square().mean(), 0.03 * (1 - step / 300))
        return loss / targets.var().item()

    assert (np.median([unexplained(seed) for seed in range(3)]) < 0.2) == fits


def test_a_teams_steps_depend_on_its_own_gradients_alone():
    torch.manual_seed(0)
    rng, both, alone = np.random.default_rng(1), GroupLinear(TWO, 2, 3), GroupLinear(ONE, 2, 3)
    alone.load_state_dict({name: each[3:] for name, each in both.state_dict().items()})
    shared, own = Soap("policy", both, TWO, None), Soap("policy", alone, ONE, None)
    for _ in range(45):
        gradient = rng.normal(size=(6, 3)) * np.repeat([100, 1], 3)[:, None]
        descend(shared, both, gradient)
        descend(own, alone, gradient[3:])
    np.testing.assert_allclose(table(both)[3:], table(alone), atol=1e-5)


def test_other_weights_and_very_wide_layers_get_adam_and_frozen_ones_stay(monkeypatch):
    monkeypatch.setattr(soap, "WIDEST", 3)
    torch.manual_seed(0)
    ours = torch.nn.Sequential(torch.nn.Linear(2, 4), GroupLinear(ONE, 4, 2), GroupLinear(ONE, 2, 2))
    ours[0].bias.requires_grad_(False)
    theirs = copy.deepcopy(ours)
    optimiser, adam = Soap("policy", ours, ONE, None), torch.optim.Adam(theirs.parameters(), 0.01, (0.9, 0.99))
    for _ in range(12):
        slopes = [torch.randn_like(each) for each in ours.parameters()]
        losses = [sum((a * b).sum() for a, b in zip(net.parameters(), slopes, strict=True)) for net in (ours, theirs)]
        optimiser.minimise(losses[0], 0.01)
        adam.zero_grad()
        losses[1].backward()
        adam.step()
    torch.testing.assert_close(ours[:2].state_dict(), theirs[:2].state_dict())
    assert not torch.allclose(ours[2].weight, theirs[2].weight, atol=1e-3)
