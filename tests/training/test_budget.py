"""Batches, replay and memory, against the budget and the machine."""

import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gymnasium import spaces
from threadpoolctl import threadpool_info

import marl
from marl import processes
from marl.algorithms import Optimiser
from marl.cli import main
from marl.rollout import replay
from marl.rollout.replay import Replay
from marl.training import batching, hardware, sizing
from marl.training.evaluation import Evaluator
from tests.envs.test_conventions import Seeing
from tests.helpers import ALGORITHMS, BRIEF, ON_MADDPG, Rig, assert_same, long, rows, saved, weights
from tests.stage import COMINGS_AND_GOINGS, Stage

pytestmark = ON_MADDPG

GAME = "marl/rendezvous-v0"
SIX_AXES = ["rounds", "history", "hidden", "copies", "epochs", "n_step"]
LONG = {"env_kwargs": {"max_cycles": 1000}, "eval_episodes": 1, "eval_every": 10**6, "hidden": 8, "critic_hidden": 8}
LONG |= {"rounds": 0, "epochs": 1, "update_ratio": 0.02}


class Batches(marl.Callback):
    def __init__(self):
        self.sizes = []

    def on_rollout_end(self, training, rollout):
        self.sizes.append(rollout.steps)


@pytest.mark.parametrize(
    ("algo", "steps", "copies", "least_batches"),
    [("maddpg", 3000, 8, 15), ("mappo", 3000, 8, 2), long("maddpg", 20_000, 64, 50), long("mappo", 20_000, 64, 15)],
)
def test_long_episodes_are_cut_to_fit_the_budget(train, monkeypatch, capsys, algo, steps, copies, least_batches):
    rates, step = [], Optimiser.step
    monkeypatch.setattr(Optimiser, "step", lambda *arguments: rates.append(arguments[-1]) or step(*arguments))
    run = train(GAME, **LONG, algo=algo, steps=steps, copies=copies, fragments=False, callbacks=[batches := Batches()])
    assert steps <= run.steps < steps + copies and len(batches.sizes) >= least_batches and min(rates) > 0
    assert capsys.readouterr().err.count("batches are now cut after") == 1


def test_episodes_that_fit_stay_whole_and_no_update_comes_after_the_budget(train, capsys):
    settings = LONG | {"env_kwargs": {"max_cycles": 20}, "update_ratio": 0.01, "copies": 50}
    run = train(GAME, **settings, steps=19_100, callbacks=[batches := Batches()])
    assert batches.sizes == [1000] * 20 and "cut after" not in capsys.readouterr().err
    assert rows(run)[-1]["critic_updates"] == (19_100 - 1000) * 0.01


def test_a_rollout_longer_than_the_budget_is_shortened(train):
    assert train(GAME, **BRIEF | {"rollout_steps": 10**6, "steps": 300}, algo="ppo").steps == 300


@pytest.mark.slow
@pytest.mark.parametrize("algo", [long("maddpg"), "mappo"])
def test_a_run_in_fragments_resumes_exactly(train, tmp_path, algo):
    settings = LONG | {"algo": algo, "steps": 6000, "workers": 2, "copies": 4, "checkpoint_seconds": 0}
    settings |= {"eval_env": GAME}  # with its usual, short episodes

    class Crash(marl.Callback):
        def on_rollout_end(self, training, rollout):
            assert training.steps < 4500

    with pytest.raises(AssertionError):
        train(GAME, **settings, out=tmp_path / "cut", callbacks=[Crash()])
    assert weights(marl.resume(tmp_path / "cut")).equal(weights(train(GAME, **settings)))


@pytest.mark.slow
def test_episodes_that_outlast_a_tenth_of_the_minutes_are_cut(train, monkeypatch):
    monkeypatch.setattr(batching, "ALWAYS_ALLOWED_SECONDS", 0)
    slow = lambda: Stage({"a": (0, 10**6, "truncated")}, on_step=lambda *_: time.sleep(0.001))  # noqa: E731

    class Stop(Batches):
        def on_update_end(self, training, metrics):
            if len(self.sizes) == 2:
                training.stop()

    settings = BRIEF | {
        "steps": None,
        "minutes": 0.1,
        "workers": 0,
        "eval_env": Stage,
        "eval_env_kwargs": {"cast": {"a": (0, 1, "truncated")}},
    }
    train(slow, **settings | {"warmup": 10**6}, callbacks=[batches := Stop()])
    assert batches.sizes[0] <= 602 and batches.sizes[1] - batches.sizes[0] // 10 in (0, 1)


def test_the_time_trained_leaves_out_the_closing_score(train, monkeypatch, capsys):
    waits, conclude = [], Evaluator.conclude
    monkeypatch.setattr("marl.budget.time", SimpleNamespace(monotonic=lambda: sum(waits), perf_counter=lambda: 0))
    monkeypatch.setattr(Evaluator, "conclude", lambda *arguments: waits.append(57) or conclude(*arguments))

    class Slow(marl.Callback):
        def on_start(self, training):
            waits.append(125)

    train(GAME, **BRIEF, quiet=False, callbacks=[Slow()])
    assert waits == [125, 57] and "episodes in 2:05\n" in capsys.readouterr().out


def test_replay_takes_no_more_than_the_budget_can_fill(train, monkeypatch):
    monkeypatch.setattr(replay, "free_memory", lambda: 2**28)
    picture = lambda: Seeing(spaces.Box(0, 255, (96, 96, 3), np.uint8), np.zeros((96, 96, 3), np.uint8))  # noqa: E731
    small = BRIEF | {"hidden": 2, "critic_hidden": 2, "warmup": 116, "history": 0, "encoder": "mlp"}
    assert rows(train(picture, **small))[-1]["critic_updates"]
    with pytest.raises(marl.UsageError, match=r"replay of 500,000 steps needs 154\.\d GiB"):
        train(picture, **small | {"steps": None, "minutes": 1})


@pytest.mark.parametrize("size", [90, 900])
def test_a_replay_that_grows_is_the_same_as_one_that_began_at_its_size(size):
    rig = Rig(lambda: Stage(COMINGS_AND_GOINGS), copies=3, history=2)
    grown, whole = (Replay(rig.spec, size, 3, 2, 3, expected=expected) for expected in (1, None))
    assert grown.length < 10
    for turn in range(12):
        rollout = rig.collect(turn + 1, whole_episodes=turn % 3 == 0)
        samples = []
        for each in (grown, whole):
            each.add(rollout)
            samples.append(each.sample(50, np.random.default_rng(turn)))
        for sample in samples:  # what lies past a sample's end means nothing
            sample.rewards *= sample.acted
        assert_same(*samples)
    assert grown.length == 30 if size == 90 else 30 < grown.length < 300


@pytest.mark.parametrize("size", [400, 60])  # the first has not wrapped
def test_the_advice_to_lower_the_replay_can_be_followed_and_keeps_the_newest_steps(train, monkeypatch, capsys, size):
    run = train(GAME, **BRIEF, replay_size=size)
    old = saved(run)["state"]["experience"]
    monkeypatch.setattr(replay, "free_memory", lambda: 1500)
    assert main(["resume", str(run.path)]) == 2 and "Lower --replay-size" in capsys.readouterr().err

    class Looking(marl.Callback):
        def on_start(self, training):
            self.new = training.algorithm.replay.state_dict()

    marl.resume(run, replay_size=20, callbacks=[looking := Looking()])
    places = np.arange(old["cursors"][0] - 9, old["cursors"][0] + 1)
    for name in ("actions", "rewards", "truncated"):
        np.testing.assert_array_equal(
            looking.new["rows"][name][:, places % 10], old["rows"][name][:, places % old["length"]]
        )
    assert main(["resume", str(run.path), "--steps=200", "--replay-size=18"]) == 0
    assert marl.resume(run, steps=240).steps == 240 and saved(run)["state"]["experience"]["length"] == 9


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("train --hidden 1000000", "from 2 to 65,536"),
        ("train --rounds 100000", "from 0 to 1,000"),
        ("train --history 100000", "from 0 to 10,000"),
        ("train --copies 10000000", "from 1 to 1,000,000"),
        ("train --workers 5000", "from 0 to 4,096"),
        ("sweep --seeds 1000000", "from 1 to 10,000"),
        ("sweep" + "".join(f" --grid {name}=2,3,4,5,6,7,8,9,10,11" for name in SIX_AXES), "5,000,000 runs"),
        ("train --hidden 60000", "most of all for its networks"),
        ("train --critic-hidden 60000", "most of all for its networks"),
        ("train --workers 4000", "most of all for its workers"),
        ("sweep --workers 4000", "most of all for its workers"),
        ("train --copies 1000000 --history 5000", "most of all for its rollouts"),
        ("train --algo ppo --rollout-steps 1e10 --steps 1e11 --minibatches 1000", "most of all for its rollouts"),
        ("train --algo maddpg --batch-size 1e8", "most of all for its updates"),
        ("train --save-observations 1e10", "lower --save-observations"),
    ],
)
def test_a_size_that_cannot_fit_is_refused_before_anything_is_built(
    monkeypatch, capsys, tmp_path, arguments, complaint
):
    monkeypatch.setattr(sizing, "free_memory", lambda: 2**34)
    monkeypatch.setattr("marl.training.run.Actor", None)
    assert main([*arguments.split(), "--env", GAME, f"--out={tmp_path}/run"]) == 2
    assert complaint in capsys.readouterr().err and not list(tmp_path.iterdir())


@pytest.mark.parametrize("algo", ALGORITHMS)
@pytest.mark.parametrize(
    "settings",
    [{"hidden": 300}, {"critic_hidden": 400}, {"history": 200}, {"memory": "gru", "share_parameters": False}],
    ids=str,
)
def test_the_estimate_of_weights_is_near_and_low(algo, settings):
    rig = Rig("marl/relay-v0", algo=algo, **settings)
    critic = rig.algorithm.critic if "ppo" in algo else rig.algorithm.critics
    count = sum(each.numel() for network in (rig.actor, critic) for each in network.parameters())
    assert 0.3 * count < sizing.weights(rig.spec, rig.config, type(rig.algorithm)) <= count


def test_only_the_cores_that_the_process_may_run_on_count(monkeypatch):
    monkeypatch.setattr("os.cpu_count", lambda: 64)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {4, 5, 6}, raising=False)
    monkeypatch.setattr("loky.backend.context._cpu_count_cgroup", lambda cores: 8)  # a container's quota
    assert processes.usable_cores() == 3
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(64)))
    assert processes.usable_cores() == 8


@pytest.mark.parametrize(("cores", "for_blas"), [(2, 1), (3, 1), (4, 2)])
def test_torch_and_blas_both_get_threads_only_where_both_have_cores(monkeypatch, cores, for_blas):
    monkeypatch.setattr(hardware, "usable_cores", lambda: cores)
    with hardware.using_threads(2):
        assert torch.get_num_threads() == 2
        assert {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"} == {for_blas}
