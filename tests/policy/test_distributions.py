import numpy as np
import pytest
import torch
from gymnasium import spaces
from scipy import special, stats

from marl.policy.actor import Actor
from tests.helpers import make_config, make_team, sampled

MIXED = spaces.Tuple([spaces.Box(-1, 1, (1,)), spaces.MultiDiscrete([3, 2])])
COMMIT = torch.tensor([[[0.4, 1.0, 5.0, -1.0, 0.3, 0.9, 7.0]]])
MASKS = torch.tensor([[[[True, False, True], [True, True, False]]]])


def head(**settings):
    return Actor(make_team(1, MIXED).spec, make_config(initial_std=0.3, **settings)).head


def density(distribution):
    centre = np.tanh(0.4)
    if distribution == "gaussian":
        return stats.norm(centre, 0.3)
    half = (0.3**-2 - 3) / 2
    return stats.beta(1 + half * (1 + centre), 1 + half * (1 - centre), loc=-1, scale=2)


@pytest.mark.parametrize("distribution", ["gaussian", "beta"])
def test_log_probability_and_entropy_match_scipy(distribution):
    first, second = special.softmax([1.0, -1.0]), special.softmax([0.3, 0.9])
    sample, own = torch.tensor([[[-0.2, 0, 0, 1, 1, 0, 0]]]), head(distribution=distribution)
    log_prob, entropy = own.log_prob(COMMIT, MASKS, sample), own.entropy(COMMIT, MASKS)
    assert log_prob.item() == pytest.approx(density(distribution).logpdf(-0.2) + np.log(first[1] * second[0]), abs=1e-5)
    assert entropy.item() == pytest.approx(
        density(distribution).entropy() + stats.entropy(first) + stats.entropy(second), abs=1e-5
    )


@pytest.mark.parametrize("distribution", ["gaussian", "beta"])
@torch.no_grad()
def test_samples_follow_that_distribution(distribution):
    commit, masks = COMMIT.expand(5000, -1, -1), MASKS.expand(5000, -1, -1, -1)
    samples = sampled(head(distribution=distribution), commit, masks)[:, 0].numpy()
    assert stats.kstest(samples[:, 0], density(distribution).cdf).pvalue > 0.01
    assert samples[:, 1:].mean(0) == pytest.approx([0.881, 0, 0.119, 0.354, 0.646, 0], abs=0.02)
    assert not samples[:, [2, 6]].any()


@torch.no_grad()
def test_a_squashed_gaussian_is_one_before_the_tanh():
    squashed, before = head(distribution="squashed"), stats.norm(0.4, 0.3)
    commit, masks = COMMIT.expand(5000, -1, -1), MASKS.expand(5000, -1, -1, -1)
    samples = sampled(squashed, commit, masks)
    assert stats.kstest(samples[:, 0, 0].atanh(), before.cdf).pvalue > 0.01
    samples[:2, 0] = torch.tensor([[-0.2, 0, 0, 1, 1, 0, 0], [1.0, 0, 0, 1, 1, 0, 0]])
    log_probs = squashed.log_prob(commit, masks, samples)
    choices = np.log(special.softmax([1.0, -1.0])[1] * special.softmax([0.3, 0.9])[0])
    assert log_probs[0] == pytest.approx(before.logpdf(np.arctanh(-0.2)) + choices, abs=1e-5)
    assert log_probs.isfinite().all()


@torch.no_grad()
def test_a_squashed_ratio_stays_1_where_the_tanh_is_flat_and_the_action_cannot_change():
    squashed, far = head(distribution="squashed"), torch.tensor([30.0, 0, 0, 0, 0, 0, 0])
    sample = sampled(squashed, COMMIT + far, MASKS)
    before, after = (squashed.log_prob(COMMIT + k * far, MASKS, sample) for k in (1, 0.9))
    assert sample[0, 0, 0] > 0.999 and before == after > -10


def test_gumbel_softmax_peaks_as_often_as_the_policy_chooses_and_has_a_gradient():
    commit = COMMIT.repeat(2000, 1, 1).requires_grad_()
    gumbel = torch.tensor(np.random.default_rng(0).gumbel(size=(2000, 1, 2, 3)), dtype=torch.float32)
    actions = head().relaxed(commit, MASKS.expand(2000, -1, -1, -1), 1.0, gumbel)
    assert (actions[..., 1] > actions[..., 3]).float().mean() == pytest.approx(0.881, abs=0.02)
    assert not actions[..., [2, 6]].any()
    actions[..., 1].sum().backward()
    gradient = commit.grad.mean((0, 1))
    assert gradient[1] > 0 > gradient[3] and gradient[2] == 0


def test_the_greedy_action_skips_a_masked_favourite():
    assert head().greedy(COMMIT, MASKS)[0, 0].tolist() == pytest.approx([np.tanh(0.4), 1, 0, 0, 0, 1, 0])


@pytest.mark.parametrize("deviation", [0.1, 0.5, 1.0])
@pytest.mark.parametrize("z", [0.0, 0.5, -1.5, 4.0])
def test_a_squashed_entropy_is_that_of_the_action_and_opposes_saturation(deviation, z):
    squashed = make_team(1, spaces.Box(-1, 1, (1,)), distribution="squashed").head
    squashed.log_spread.data.fill_(np.log(deviation))
    before, commit = stats.norm(z, deviation), torch.tensor([[[z]]], requires_grad=True)
    exact = before.entropy() + before.expect(lambda u: -2 * np.log(np.cosh(u)), lb=z - 9, ub=z + 9)
    entropy = squashed.entropy(commit, torch.zeros(1, 1, 0, 0, dtype=torch.bool))
    assert entropy.item() == pytest.approx(exact, abs=0.02)
    assert z == 0 or torch.autograd.grad(entropy, commit)[0].item() * z < 0
