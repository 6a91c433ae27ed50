from dataclasses import dataclass

import numpy as np
import pytest
import torch
from gymnasium import spaces

from marl import tape
from marl.arrays import Arrays
from marl.negotiation.team import TeamPolicy
from tests.helpers import ALGORITHMS, BRIEF, rows
from tests.stage import COMINGS_AND_GOINGS, Stage


@dataclass
class Batch(Arrays):
    values: np.ndarray


def batch(rows, seed):
    return Batch(np.random.default_rng(seed).normal(size=(rows, 3)).astype(np.float32))


def test_a_tape_follows_new_inputs_and_weights_without_running_the_function_again():
    weight, calls = torch.ones(3, 2, requires_grad=True), []

    def function(given):
        calls.append(1)
        total = torch.zeros(2)
        total += (given.values @ weight).t_().relu().sum(1)  # a constant that is changed, and a view made in place
        return total, torch.autograd.grad(total.sum(), weight)[0]

    taped = tape.Taped(function, torch.device("cpu"), enabled=True)
    for seed in range(4):
        weight.data.normal_()
        values, hidden = batch(5, seed).values, batch(5, seed).values @ weight.detach().numpy()
        total, gradient = taped(batch(5, seed))
        np.testing.assert_allclose(total, hidden.clip(0).sum(0), atol=1e-5)
        np.testing.assert_allclose(gradient, values.T @ (hidden > 0), atol=1e-5)
    assert len(calls) == 1


@pytest.mark.parametrize(
    "function",
    [
        lambda given: given.values * given.values.max().item(),
        lambda given: given.values[given.values > 0],
        lambda given: given.values + torch.rand(3),
    ],
)
def test_what_a_tape_would_get_wrong_runs_as_written(function):
    taped = tape.Taped(function, torch.device("cpu"), enabled=True)
    for seed in range(3):
        torch.manual_seed(seed)
        result = taped(batch(4, seed))
        torch.manual_seed(seed)
        assert result.equal(function(batch(4, seed).to("cpu")))


@pytest.mark.parametrize("rows", [4, 1000])  # small sizes go through numpy
def test_arithmetic_with_numbers_counts_and_broadcasting(rows):
    def function(given):
        x = given.values
        mean = x.sum() / (x > 0).sum()
        return mean, (2 - x) * 3 / (x[:, :1].abs() + 0.5) - x[0], x.add(x, alpha=2), x.div(0.3, rounding_mode="floor")

    taped = tape.Taped(function, torch.device("cpu"), enabled=True)
    for seed in range(3):
        torch.testing.assert_close(taped(batch(rows, seed)), function(batch(rows, seed).to("cpu")))


def test_padding_serves_every_size_with_few_tapes():
    taped = tape.Taped(lambda given: given.values.exp(), torch.device("cpu"), enabled=True, kept=5)
    for size in range(1, 100):
        np.testing.assert_allclose(taped(batch(size, size), pad=True)[:size], np.exp(batch(size, size).values), 1e-6)
    assert len(taped._tapes) == 5 and len({tape.rounded_up(rows) for rows in range(1, 100)}) < 25


@pytest.mark.parametrize("algo", ALGORITHMS)
@pytest.mark.parametrize(
    "settings",
    [
        {"topology": "line", "pooled_critic": True, "twin_critics": True, "target_noise": 0.1, "n_step": 3},
        {"topology": "nearest:2", "drop_rate": 0.3, "share_parameters": False, "distribution": "beta"},
    ],
    ids=["line", "nearest"],
)
def test_a_taped_run_has_the_losses_of_a_plain_one(train, monkeypatch, algo, settings):
    def losses():
        space = spaces.Tuple([spaces.Box(-1, 3, (2,)), spaces.Discrete(3)])
        run = train(lambda: Stage(COMINGS_AND_GOINGS, space), **BRIEF, **settings, algo=algo, policy_lr=1e-5)
        return [(row["critic_loss"], row["policy_loss"]) for row in rows(run) if "policy_loss" in row]

    monkeypatch.setattr(tape, "_Untapeable", lambda why: AssertionError(why))  # so that it cannot fall back unseen
    taped = losses()
    monkeypatch.setattr(TeamPolicy, "can_be_taped", False)
    np.testing.assert_allclose(taped, losses(), rtol=2e-3, atol=2e-4)
    assert len(taped) >= 3


def test_a_long_tape_works_in_a_few_buffers_and_spares_what_is_still_needed():
    def function(given):
        early = given.values.exp()
        column, returned, value = early[:, :1], early.sin(), early.cos()
        for _ in range(20):
            value = value.tanh().cos()
        return returned, value.maximum(column)

    taped = tape.Taped(function, torch.device("cpu"), enabled=True)
    for seed in range(3):
        assert all(map(torch.equal, taped(batch(4, seed)), function(batch(4, seed).to("cpu"))))
    (recorded,) = taped._tapes.values()
    assert len(recorded._steps) > 40 and len({step.keywords["out"].data_ptr() for step in recorded._steps}) <= 5
