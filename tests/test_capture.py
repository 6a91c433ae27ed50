import os
import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from gymnasium import spaces

from marl.batches import Batch
from marl.capture import capture, kernels, rounded_up
from marl.policy.actor import Actor
from tests.helpers import BRIEF, long, rows, weights
from tests.stage import COMINGS_AND_GOINGS, Stage

CPU = torch.device("cpu")


@dataclass
class Values(Batch):
    values: np.ndarray


def batch(rows, seed):
    return Values(np.random.default_rng(seed).normal(size=(rows, 3)).astype(np.float32))


def test_a_tape_follows_new_inputs_and_weights_without_running_the_function_again():
    weight, calls = torch.ones(3, 2, requires_grad=True), []

    def function(given):
        calls.append(1)
        total = torch.zeros(2)
        total += (given.values @ weight).t_().relu().sum(1)  # a constant that is changed, and a view made in place
        return total, torch.autograd.grad(total.sum(), weight)[0]

    taped = capture(function, CPU)
    for seed in range(4):
        weight.data.normal_()
        values, hidden = batch(5, seed).values, batch(5, seed).values @ weight.detach().numpy()
        total, gradient = taped(batch(5, seed))
        np.testing.assert_allclose(total, hidden.clip(0).sum(0), atol=1e-5)
        np.testing.assert_allclose(gradient, values.T @ (hidden > 0), atol=1e-5)
    assert len(calls) == 2  # once to record it, and once to check the tape on other inputs


@pytest.mark.parametrize(
    "function",
    [
        lambda given: given.values * given.values.max().item(),
        lambda given: given.values[given.values > 0],
        lambda given: given.values + torch.rand(3),
    ],
)
def test_what_a_tape_would_get_wrong_runs_as_written(function, capsys):
    taped = capture(function, CPU)
    for seed in range(3):
        torch.manual_seed(seed)
        result = taped(batch(4, seed))
        torch.manual_seed(seed)
        assert result.equal(function(batch(4, seed).to("cpu")))
    assert capsys.readouterr().err.count("cannot be captured") == 1


@pytest.mark.parametrize(
    "other",
    [np.ones((4, 1), np.float32), np.ones((1, 3), np.float32), np.ones((4, 3)), np.ones((4, 3), bool)],
    ids=["columns", "rows", "float64", "bool"],
)
def test_any_other_shape_or_dtype_gets_a_tape_of_its_own(other, capsys):
    taped = capture(lambda first, second: (first.values.sum(), second.values.sum()), CPU)
    for second in (batch(4, 0), batch(4, 1), Values(other)):  # past the checks of the first tape
        total = taped(batch(4, 0), second)[1]
    torch.testing.assert_close(total, torch.as_tensor(other).sum())
    assert not capsys.readouterr().err


def test_a_kernel_that_is_wrong_is_caught_on_its_first_replay(monkeypatch, capsys):
    monkeypatch.setattr(kernels, "_product", lambda out, left, right: out.zero_)
    values = batch(4, 0).values
    np.testing.assert_allclose(capture(lambda x: x @ x.T, CPU)(values), values @ values.T, atol=1e-6)
    assert "gives another result" in capsys.readouterr().err


def test_a_value_that_a_tape_took_for_a_constant_is_caught_on_the_next_call(capsys):
    taped = capture(lambda given: given.values * float(given.values.numpy()[0, 0]), CPU)
    for seed in range(3):
        values = batch(4, seed).values
        np.testing.assert_allclose(taped(Values(values)), values * values[0, 0], 1e-6)
    assert "gives another result" in capsys.readouterr().err


def test_without_torchs_private_names_it_runs_eagerly(monkeypatch, capsys):
    monkeypatch.delitem(sys.modules, "marl.capture.tape", raising=False)
    monkeypatch.setitem(sys.modules, "torch.utils._python_dispatch", None)
    np.testing.assert_allclose(capture(lambda given: given.values * 3, CPU)(batch(4, 0)), batch(4, 0).values * 3)
    assert "ModuleNotFoundError" in capsys.readouterr().err


def test_the_functions_own_error_is_raised_as_it_is(capsys):
    with pytest.raises(ZeroDivisionError):
        capture(lambda given: 1 / 0, CPU)(batch(4, 0))
    assert not capsys.readouterr().err


@pytest.mark.parametrize("rows", [4, 1000])  # small sums go through numpy
def test_arithmetic_with_numbers_counts_and_broadcasting(rows):
    def function(given):
        x = given.values
        mean = x.sum() / (x > 0).sum()
        return mean, (2 - x) * 3 / (x[:, :1].abs() + 0.5) - x[0], x.add(x, alpha=2), x.div(0.3, rounding_mode="floor")

    taped = capture(function, CPU)
    for seed in range(3):
        torch.testing.assert_close(taped(batch(rows, seed)), function(batch(rows, seed).to("cpu")))


@pytest.mark.parametrize("rows", [1, 7, 1000])
def test_small_operations_give_what_torch_gives_in_every_type_and_keep_a_nan(rows, monkeypatch, capsys):
    monkeypatch.setattr("marl.capture.COMPILED_AFTER", 2)

    def function(given):
        x = given.values.requires_grad_()
        a, b = x[:, :1], x[0]
        some, count = (a > b) | (x <= 0.25), (x >= b).sum()
        loss = (1 - x.tanh().square().where(some, 0)).minimum(-b).sum() / count.clamp(min=1)
        changed = x.detach().clone().mul_(some).sub_(2).add_(b.detach()).div_(3).clamp_(min=-0.7)
        counts = count / 4, count * 0.5, count + 1, 3 - count, count > 2.5, count.clamp(min=2.5), some * 2, some + some
        floats = x.clamp(min=0), x.clamp(max=0), x**3, x**1, 2**x, x.sum(0), some * 0.1, changed
        return loss, *torch.autograd.grad(loss, x), some & (x < 1), some.logical_and(x == a), *counts, *floats

    taped = capture(lambda given: function(Values(given.values.clone())), CPU)
    for seed in range(4):
        given = batch(rows, seed)
        given.values[0, 1] = np.nan if seed == 2 else 0.25
        torch.testing.assert_close(taped(given), function(given.to("cpu")), equal_nan=True)
    assert not capsys.readouterr().err


@pytest.mark.parametrize("softmax", [torch.softmax, torch.log_softmax])
@pytest.mark.parametrize(("shape", "axis"), [((400, 3, 1, 5), -1), ((300, 3, 4, 1), 2), ((200, 7, 2), 1)])
def test_a_softmax_over_a_few_choices_has_the_values_and_slopes_of_torch_in_float64(softmax, shape, axis, capsys):
    def function(given):
        logits = given.values.clone().requires_grad_()
        result = softmax(logits, axis)
        return result, *torch.autograd.grad(result, logits, given.values.cos())

    taped, rng = capture(function, CPU), np.random.default_rng(0)
    for _ in range(3):
        values = 5 * rng.standard_normal(shape, np.float32)
        values[0, 0, 0], values[1, 0, 0] = -1e9, np.nan  # a choice that is masked, and one that has gone wrong
        exact = [each.float() for each in function(Values(torch.as_tensor(values).double()))]
        torch.testing.assert_close(list(taped(Values(values))), exact, equal_nan=True)
    assert "across_rows" in kernel_names(taped)
    assert not capsys.readouterr().err


def norm_and_slope(given, also=lambda between: torch.zeros(())):
    values = given.values.clone().requires_grad_()
    normed = torch.nn.functional.layer_norm(values, values.shape[-1:])
    seen = []
    normed.register_hook(lambda between: seen.append(between))
    result = normed.relu_()
    (slope,) = torch.autograd.grad(result, values, given.values.cos())
    return result, slope, also(seen[0])


@pytest.mark.parametrize("shape", [(128, 64), (3, 100, 37), (4096, 2)])
def test_a_fused_layer_norm_has_the_values_and_slopes_of_torch_in_float64(shape):
    taped, rng = capture(norm_and_slope, CPU), np.random.default_rng(0)
    for offset in (0, 30):
        values = (offset + 3 * rng.normal(size=shape)).astype(np.float32)
        values[1], values[2, ..., 0] = 2, np.nan  # a row with no variance, and one that has gone wrong
        exact = [each.float() for each in norm_and_slope(Values(torch.as_tensor(values).double()))]
        tolerance = 1e-4 if shape[-1] > 2 else 0.1  # two close units are magnified up to 300 times
        torch.testing.assert_close(list(taped(Values(values))), exact, equal_nan=True, atol=tolerance, rtol=1e-4)
    assert kernel_names(taped) >= {"normed_relu", "normed_relu_slope"}


def test_steps_are_not_fused_if_what_lies_between_them_is_needed():
    taped = capture(lambda given: norm_and_slope(given, torch.exp), CPU)
    for seed in range(2):
        given = Values(np.random.default_rng(seed).normal(size=(128, 64)).astype(np.float32))
        torch.testing.assert_close(taped(given), norm_and_slope(given.to("cpu"), torch.exp))
    assert "normed_relu" in kernel_names(taped) and "normed_relu_slope" not in kernel_names(taped)


def kernel_names(taped):
    (recorded,) = taped._recordings.values()
    return {getattr(getattr(step, "func", step), "__name__", "") for step in recorded.kernels}


@pytest.mark.long
def test_a_run_that_compiles_the_fused_steps_ends_as_one_that_finds_them_cached(tmp_path):
    flags = "--env marl/relay-v0 --steps 200 --warmup 100 --critic-hidden 100 --eval-episodes 1 --no-gifs --quiet"
    for name in ("fresh", "cached"):
        command = [sys.executable, "-m", "marl", "train", *flags.split(), "--out", tmp_path / name]
        subprocess.run(command, check=True, env=os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")})
    assert len(list((tmp_path / "cache").glob("*/layer_norm.*.nbc"))) == 2
    torch.testing.assert_close(weights(tmp_path / "fresh"), weights(tmp_path / "cached"), rtol=0, atol=0)


def test_padding_makes_the_sizes_few_and_only_the_latest_tapes_are_kept():
    taped, sizes = capture(lambda given: given.values.exp(), CPU, kept=5), [rounded_up(rows) for rows in range(1, 100)]
    for size in sizes:
        np.testing.assert_allclose(taped(batch(size, size)), np.exp(batch(size, size).values), 1e-6)
    assert len(taped._recordings) == 5 and len(set(sizes)) < 25 and (sizes >= np.arange(1, 100)).all()


@pytest.mark.slow
@pytest.mark.parametrize("algo", ["maddpg", "mappo", long("ddpg"), long("ppo")])
@pytest.mark.parametrize(
    "settings",
    [
        {"topology": "line", "pooled_critic": True, "twin_critics": True, "target_noise": 0.1, "n_step": 3},
        {"topology": "nearest:2", "drop_rate": 0.3, "share_parameters": False, "distribution": "beta"},
        {"memory": "gru", "sequence_length": 4, "burn_in": 2, "reward_split": "mean", "distribution": "squashed"},
    ],
    ids=["line", "nearest", "gru"],
)
def test_a_taped_run_has_the_losses_of_a_plain_one(train, monkeypatch, capsys, algo, settings):
    def losses():
        space = spaces.Tuple([spaces.Box(-1, 3, (2,)), spaces.Discrete(3)])
        run = train(lambda: Stage(COMINGS_AND_GOINGS, space), **BRIEF, **settings, algo=algo, policy_lr=1e-5)
        return [(row["critic_loss"], row["policy_loss"]) for row in rows(run) if "policy_loss" in row]

    taped = losses()
    assert "cannot be captured" not in capsys.readouterr().err
    monkeypatch.setattr(Actor, "can_be_captured", False)
    np.testing.assert_allclose(taped, losses(), rtol=2e-3, atol=2e-4)
    assert len(taped) >= 3


def test_a_long_tape_works_in_a_few_buffers_and_spares_what_is_still_needed():
    def function(given):
        early = given.values.exp()
        column, returned, value = early[:, :1], early.sin(), early.cos()
        for _ in range(20):
            value = value.tanh().cos()
        return returned, value.maximum(column)

    taped = capture(function, CPU)
    for seed in range(3):
        assert all(map(torch.equal, taped(batch(4, seed)), function(batch(4, seed).to("cpu"))))
    (recorded,) = taped._recordings.values()
    assert len(recorded.kernels) > 40 and len({step.keywords["out"].data_ptr() for step in recorded.kernels}) <= 5
