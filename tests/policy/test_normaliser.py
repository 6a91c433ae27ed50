import numpy as np
import torch

from marl.policy.normaliser import Normaliser
from tests.helpers import make_team


def test_statistics_are_those_of_each_groups_live_samples():
    rng = np.random.default_rng(0)
    values, alive = rng.normal(100, 3, (90, 3, 2)).astype(np.float32), rng.random((90, 3)) < 0.7
    normaliser = Normaliser(make_team(["a_0", "b_0", "a_1"], teams="by-name").groups, 2)
    for part in np.split(np.arange(90), [1, 1, 30]):
        normaliser.update(torch.tensor(values[part]), torch.tensor(alive[part]))
    for agents in ([0, 2], [1]):
        seen = values[:, agents][alive[:, agents]].astype(float)
        expected = (values[:, agents] - seen.mean(0)) / seen.std(0)
        np.testing.assert_allclose(normaliser(torch.tensor(values))[:, agents], expected, atol=1e-4)


def test_a_constant_feature_is_centred_and_not_magnified():
    normaliser = Normaliser(make_team(1).groups, 2)
    constant = torch.tensor([0.0, 0.3]).expand(50, 1, 2)
    normaliser.update(constant, torch.ones(50, 1, dtype=torch.bool))
    torch.testing.assert_close(normaliser(constant + 0.5), torch.full((50, 1, 2), 0.5))


def test_with_a_memory_the_past_weighs_no_more_than_that_many_batches():
    normaliser, alive = Normaliser(make_team(1).groups, 1), torch.ones(5, 1, dtype=torch.bool)
    for value in [0.0] * 50 + [8.0]:
        normaliser.update(torch.full((5, 1, 1), value), alive, memory=3)
    assert (normaliser.mean.item(), normaliser.variance.item()) == (2, 12)
