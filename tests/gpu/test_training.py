"""Training off the CPU: on CUDA where there is one, and always on the stand-in."""

import functools

import numpy as np
import pytest
import torch
from gymnasium import spaces
from scipy import stats

import marl
from marl.algorithms import Optimiser
from marl.algorithms.soap import Soap
from marl.batches import in_numpy, leaves_of
from marl.budget import Budget
from marl.policy.distributions import gamma_draws
from marl.rollout.replay import Replay
from marl.rollout.rollout import Rollout
from marl.training.configuring import algorithm_of
from tests.helpers import BRIEF, Rig, long, make_team, rows, weights
from tests.policy.test_pictures import watching
from tests.stage import COMINGS_AND_GOINGS, Stage

pytestmark = pytest.mark.filterwarnings("ignore:.*to a meta parameter")  # on the stand-in, that copy is real

GAME = "marl/relay-v0"


def awkward():
    return Stage(COMINGS_AND_GOINGS, spaces.Discrete(4), masks="info")


EVERY_KIND = [
    (GAME, {"algo": "maddpg", "twin_critics": True, "target_noise": 0.1, "n_step": 2, "history": 2}),
    (awkward, {"algo": "ddpg", "topology": "nearest:1", "drop_rate": 0.2}),
    (GAME, {"algo": "mappo", "optimiser": "soap", "rollout_steps": 20, "minibatches": 3, "pooled_critic": True}),
    (awkward, {"algo": "ppo", "share_parameters": False, "optimiser": "adam"}),
    (awkward, {"algo": "maddpg", "memory": "gru", "sequence_length": 4, "reward_split": "mean"}),
    (
        GAME,
        {
            "algo": "ppo",
            "memory": "gru",
            "rollout_steps": 14,
            "policy_lr": 1e-3,
            "reward_split": 0.5,
            "delay": 1,
            "talk_cost": 0.1,
        },
    ),
    (watching, {"algo": "qmix", "random_shift": 1, "sequence_length": 2, "rounds": 1, "update_ratio": 0.1}),
    (awkward, {"algo": "masac", "memory": "attention", "history": 2, "share_observations": True, "rounds": 1}),
    (watching, {"algo": "mappo", "swarm_critic": True, "topology": "nearest:1", "minibatches": 1, "rounds": 1}),
    ("marl/levers-v0", {"algo": "qmix", "talk_cost": 0.1, "bits": 4}),
    ("marl/trade-v0", {"algo": "sac", "talk_across_teams": True, "max_grad_norm": 0.01}),
    ("marl/coins-v0", {"algo": "mappo", "payments": 1, "ensemble": 2, "minibatches": 2, "policy_lr": 1e-3}),
]
CLAIMING = ("marl/assignment-v0", {"algo": "mappo", "minibatches": 2, "optimiser": "adam", "policy_lr": 1e-3})


def for_both(settings):
    """Batches of a fixed length, so that both devices draw the same random numbers."""
    return BRIEF | {"steps": 60, "fragments": True, "update_every": 10} | settings


@pytest.fixture
def same_draws(monkeypatch):
    monkeypatch.setattr("marl.algorithms.ddpg.ActionNoise.reset", lambda noise, copies: None)


def test_the_stand_in_is_strict(gpu):
    there = torch.as_tensor(np.arange(3.0), device=gpu.device)
    there[1:].mul_(2)
    assert there.cpu().tolist() == [0, 2, 4]
    with pytest.raises(RuntimeError, match="two devices"):
        there + torch.ones(3)
    with pytest.raises(TypeError):
        there.numpy()
    for reading in (there.cpu, there[0].item, there.nonzero, lambda: there[there > 0], lambda: bool(there.any())):
        with gpu.sealed(), pytest.raises(RuntimeError):
            reading()


class Placement(marl.Callback):
    def on_finish(self, training):
        self.devices = {training.actor.device.type}
        if replay := getattr(training.algorithm, "replay", None):
            batch = replay.sample(4, np.random.default_rng(0))
            self.devices |= {part.device.type for part in leaves_of(batch) if part is not None}


@pytest.mark.slow
@pytest.mark.parametrize(("env", "settings"), [*EVERY_KIND[:4], *(long(*kind) for kind in EVERY_KIND[4:]), CLAIMING])
def test_a_gpu_learns_and_logs_what_the_cpu_does(train, gpu, same_draws, capsys, env, settings):
    there = train(env, **for_both(settings), device=gpu.name, callbacks=[placement := Placement()])
    here = train(env, **for_both(settings))
    assert placement.devices == {gpu.name} and "slower" not in capsys.readouterr().err
    torch.testing.assert_close(weights(there), weights(here), atol=2e-3, rtol=1e-3)
    logged = [[row["critic_loss"] for row in rows(run) if "critic_loss" in row] for run in (there, here)]
    assert logged[0] and logged[0] == pytest.approx(logged[1], rel=0.02, abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("env", "settings"), EVERY_KIND)
def test_an_update_reads_nothing_back_and_launches_the_same_shapes_on_any_data(standin, monkeypatch, env, settings):
    monkeypatch.setattr("marl.algorithms.soap.FIRST_TURNS", ())  # finding its bases anew does read
    rig = Rig(env, **for_both(settings) | {"epochs": 9, "minibatches": 1, "policy_delay": 1, "warmup": 0})
    algorithm, budget = algorithm_of(rig.config)(rig.actor.to(standin.device), rig.config), Budget(10**6, None)
    algorithm.take(rig.collect(24, whole_episodes=False))
    budget.steps, launched = 10**4, []
    updates = algorithm.updates(budget)
    next(updates), next(updates)  # in which the graphs are checked
    if algorithm.experience is not None:
        monkeypatch.setattr("marl.algorithms.off_policy.SAMPLED_AT_ONCE", 0)  # so that sampling is part of each
        updates = algorithm.updates(budget)
    for _ in range(2):
        standin.launched, replays = [], standin.replays
        with standin.sealed():
            next(updates)
        launched.append(standin.launched)
    assert launched[0] == launched[1]
    if env is not watching:  # all the arithmetic is in graphs
        assert standin.replays >= replays + 3
        assert not {"aten::mm", "aten::addmm", "aten::bmm", "aten::_fused_adam_"} & {name for name, _ in launched[0]}


@pytest.mark.slow
@pytest.mark.parametrize("algo", ["maddpg", "mappo"])
def test_a_checkpoint_crosses_devices_both_ways(train, gpu, same_draws, algo):
    settings = for_both({"algo": algo, "lr_schedule": "constant", "rollout_steps": 14, "update_every": 14, "steps": 84})
    run = train(GAME, **settings | {"steps": 28})
    marl.resume(run, steps=56, device=gpu.name)
    marl.resume(run, steps=84, device="cpu")
    torch.testing.assert_close(weights(run), weights(train(GAME, **settings)), atol=2e-3, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{"algo": "masac", "optimiser": "soap"}, {"algo": "mappo"}])
def test_a_device_without_float64_learns_the_same(train, standin, same_draws, monkeypatch, settings):
    monkeypatch.setattr("marl.policy.normaliser.WITHOUT_FLOAT64", ("meta",))
    monkeypatch.setattr("marl.capture.GRAPHED", ())  # as on Apple's
    standin.has_float64, settings = False, for_both(settings) | {"reward_scale": "auto", "drop_rate": 0.1, "rounds": 2}
    with pytest.raises(TypeError):
        torch.zeros(1, dtype=torch.float64, device="meta")
    there = train(GAME, **settings, device="meta")
    torch.testing.assert_close(weights(there), weights(train(GAME, **settings)), atol=2e-3, rtol=1e-3)


def test_soap_takes_the_cpus_steps_on_a_device_that_cannot_multiply_into_a_slice(standin, monkeypatch):
    monkeypatch.setattr("marl.capture.GRAPHED", ())  # as on Apple's
    standin.multiplies_into_slices = False

    def weights_after_two_steps(device):
        torch.manual_seed(0)
        team = make_team(rounds=0, hidden=4).to(device)
        optimiser = Soap("policy", team.network, team.groups, None)
        for _ in range(2):  # the second finds new bases
            gradient = torch.randn(len(optimiser.exp_avg))
            optimiser.step(0.0, gradient.to(device), 0.1)
        return optimiser.weights.get().cpu()

    torch.testing.assert_close(weights_after_two_steps(standin.device), weights_after_two_steps("cpu"))


@pytest.mark.parametrize("bad", ["loss", "gradient"])
def test_a_nan_never_reaches_the_weights_and_is_reported_later(gpu, bad):
    team = make_team().to(gpu.device)
    optimiser = Optimiser("policy", team.network, team.groups, 1.0)
    optimiser.is_checked_later = True
    for step in range(5):
        values = {"loss": 1.0, "gradient": 0.1} | ({bad: np.nan} if step == 3 else {})
        loss = optimiser.exp_avg.new_full((1,), values["loss"])
        optimiser.step(loss, torch.full_like(optimiser.exp_avg, values["gradient"]), 0.01)
        if step < 3:
            optimiser.require_finite()
    assert optimiser.weights.get().isfinite().all()
    with pytest.raises(marl.RunError, match=f"The policy {bad}.* is nan"):
        optimiser.require_finite()
    with pytest.raises(marl.RunError, match="loss is nan"):  # nobody would look later at one that a user made
        Optimiser("policy", team.network, team.groups, None).step(np.nan, optimiser.exp_avg.clone(), 0.01)


def test_a_run_stops_at_the_end_of_the_batch_that_had_a_nan(train, gpu, monkeypatch):
    monkeypatch.setattr("marl.algorithms.ppo.squared_error", lambda values, *rest: (values * np.nan).mean())
    with pytest.raises(marl.RunError, match=r"(?s)critic loss is nan.*stopped at step 40;"):
        train(GAME, **for_both({"algo": "ppo", "steps": 200}), device=gpu.name)


@pytest.mark.parametrize("shape", [1.0, 2.5, 40.0])
def test_gamma_draws_have_that_distribution(shape):
    draws = gamma_draws(torch.full((20_000,), shape), torch.randn(5, 20_000), torch.rand(5, 20_000)).numpy()
    assert stats.kstest(draws, stats.gamma(shape).cdf).pvalue > 0.01
    assert stats.kstest(draws, stats.gamma(1.05 * shape).cdf).pvalue < 0.001


@pytest.mark.parametrize(
    ("env", "settings"), [(awkward, {"n_step": 3}), ("marl/bargain-v0", {}), ("marl/junction-v0", {"n_step": 2})]
)
def test_replay_there_gives_the_samples_that_it_gives_here(gpu, same_draws, env, settings):
    rig = Rig(env, algo="ddpg", copies=3, history=2, **settings)
    make = functools.partial(Replay, rig.spec, 60, 3, 2, settings.get("n_step", 1))
    replays = make(), make(gpu.device)
    for batch in range(4):  # until the rings have wrapped
        rollout: Rollout = rig.collect(25, whole_episodes=False)
        samples = []
        for replay in replays:
            replay.cut(np.arange(batch % 2))
            replay.add(rollout)
            rng = np.random.default_rng(batch)
            samples.append(leaves_of(in_numpy((replay.sample(40, rng), replay.sample_sequences(9, 3, 2, rng)))))
        for here, there in zip(*samples, strict=True):
            np.testing.assert_array_equal(here, there)


def test_replay_stops_growing_when_the_device_is_full_and_keeps_its_rows(standin, monkeypatch, capsys):
    rig = Rig(GAME, algo="ddpg", copies=2)
    replay = Replay(rig.spec, 1000, 2, 1, 1, standin.device, expected=10)
    length = replay.length

    def full(length):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(replay, "_allocated", full)
    replay.add(rig.collect(60, whole_episodes=False))
    assert replay.length == length and "Memory is short" in capsys.readouterr().err
    assert replay.sample(8, np.random.default_rng(0)).alive.all()


def test_samples_are_uniform_over_the_rows_in_which_somebody_acts(gpu, monkeypatch):
    rig = Rig("marl/levers-v0", algo="ddpg", copies=4)  # every other row is an episode's last
    replay = Replay(rig.spec, 1000, 4, 1, 1, gpu.device)
    replay.add(rig.collect(20, whole_episodes=False))
    monkeypatch.setattr(replay, "transitions", lambda *drawn: in_numpy(drawn))
    copies, places = replay.sample(20_000, np.random.default_rng(0))
    counts = np.bincount(10 * copies + places)
    assert not counts[1::2].any() and len(counts[::2]) == 20 and stats.chisquare(counts[::2]).pvalue > 0.01


@pytest.mark.parametrize("algo", ["ppo", "sac", "qmix"])
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_an_updates_metrics_outlast_the_next_update(standin, algo, device):
    rig = Rig("marl/levers-v0", **for_both({"algo": algo, "warmup": 0, "policy_delay": 1, "minibatches": 3}))
    algorithm, budget = algorithm_of(rig.config)(rig.actor.to(device), rig.config), Budget(10**6, None)
    algorithm.take(rig.collect(24, whole_episodes=False))
    budget.steps = 12
    pairs = [(metrics, {name: float(each) for name, each in metrics.items()}) for metrics in algorithm.updates(budget)]
    assert len(pairs) == 3
    for metrics, then in pairs:
        assert {name: float(each) for name, each in metrics.items()} == then
