"""Environments with counters, generators, clocks and simulators of their own."""

import functools
import random
import threading
import tomllib
from typing import ClassVar

import numpy as np
import pytest
import torch
from gymnasium import spaces

import marl
from marl.cli import main
from marl.envs.batched import BatchOptions
from marl.envs.survey import follows_seeds, survey
from marl.viz.report.comparison import grouped
from marl.viz.report.record import Record
from tests.coins import Coins, plain_loop
from tests.helpers import BRIEF, long, rows, weights

UNCOUNTED = {name: value for name, value in BRIEF.items() if name != "eval_episodes"}
LEARNS = {"algo": "ppo", "steps": 1200, "rollout_steps": 200, "rounds": 0, "eval_every": 10**9, "eval_episodes": 20}


class Shifts(Coins):
    """Each reset starts the next of four shifts, which pay 0, 4, 8 and 12. The coins still follow the seed."""

    shift = -1

    def reset(self, seed=None, options=None):
        self.shift = (self.shift + 1) % 4
        return super().reset(seed)

    def rewards_for(self, actions):
        return dict.fromkeys(actions, float(self.shift))


class Prices(Coins):
    """Each step reads on in a series that its own generator made, whatever the seed."""

    def __init__(self):
        self.series = iter(np.random.default_rng(7).permutation(np.arange(400) % 4).tolist() * 100)

    def flip(self):
        return 0

    def rewards_for(self, actions):
        return dict.fromkeys(actions, float(next(self.series)))


class Alternating(Shifts):
    def rewards_for(self, actions):
        return dict.fromkeys(actions, 3.0 * (self.shift % 2))


class PaidAtTheEnd(Shifts):
    """The shifts differ only after all the steps that a survey looks at."""

    def rewards_for(self, actions):
        return dict.fromkeys(actions, 4.0 * self.shift * (self.time == self.length))


@pytest.mark.parametrize("env", [Shifts, Prices, Alternating, PaidAtTheEnd])
def test_an_instance_that_moves_on_by_itself_is_scored_as_a_plain_loop_would_score_it(train, monkeypatch, env):
    monkeypatch.setattr("marl.envs.survey.STEPS", 3)
    run = train(env, **UNCOUNTED)
    assert run.mean_return == 6 and (result := marl.evaluate(run))["mean_return"] == 6
    assert result["interval"][0] < 5.7 and follows_seeds((env, {}), BatchOptions()) == (env is PaidAtTheEnd)
    assert follows_seeds((Coins, {}), BatchOptions())


class Global(Coins):
    def __init__(self, library, seeds=False):
        self.library, self.seeds = library, seeds

    def reset(self, seed=None, options=None):
        if self.seeds:
            {"numpy": np.random.seed, "python": random.seed, "torch": torch.manual_seed}[self.library](seed)
        return super().reset(seed)

    def flip(self):
        return int(
            {"numpy": np.random.rand, "python": random.random, "torch": lambda: torch.rand(())}[self.library]() < 0.5
        )


@pytest.mark.parametrize(("library", "seeds"), [("numpy", False), ("numpy", True), ("python", False), ("torch", True)])
def test_global_generators_follow_the_runs_seed_and_evaluation_leaves_them_alone(train, library, seeds):
    settings = BRIEF | {"env_kwargs": {"library": library, "seeds": seeds}, "eval_every": 40}
    before = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    first = train(Global, **settings)
    assert before == (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist())

    random.random(), np.random.rand(), torch.rand(1)
    second = train(Global, **settings | {"eval_episodes": 5})
    assert rows(first, "episodes") == rows(second, "episodes") and weights(first).equal(weights(second))
    assert rows(first, "episodes") != rows(train(Global, **settings, seed=1), "episodes")


@pytest.mark.slow
def test_a_worker_throws_the_same_global_dice_as_the_main_process(train):
    runs = [train(Global, env_kwargs={"library": "numpy"}, **BRIEF, workers=workers) for workers in (0, 1)]
    assert rows(runs[0], "episodes") == rows(runs[1], "episodes")


class Readings(Coins):
    def __init__(self, low, high, dtype, bounded):
        self.levels = np.array([low, high], dtype)
        self.sight = spaces.Box(*((low, high) if bounded else (-np.inf, np.inf)), (1,), dtype)

    def reading(self, coin):
        return self.levels[coin, None]


READINGS = {
    "gains": {"low": 2e-10, "high": 6e-10, "dtype": "float32", "bounded": False},
    "farads": {"low": -1e-24, "high": 1e-24, "dtype": "float64", "bounded": True},
    "milliseconds": {"low": 1_700_000_000_000, "high": 1_700_000_000_040, "dtype": "int64", "bounded": True},
    "latitudes": {"low": 48.8583701, "high": 48.8583708, "dtype": "float64", "bounded": False},
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "settings"),
    [*((name, {}) for name in READINGS), long("latitudes", {"algo": "maddpg", "warmup": 200, "discount": 0})],
)
def test_readings_of_any_size_can_be_told_apart(train, name, settings):
    run = train(Readings, env_kwargs=READINGS[name], **LEARNS | settings)
    policy = marl.load_policy(run)
    assert run.mean_return == plain_loop(Readings(**READINGS[name]), policy.act, 5, policy.reset).mean() == 4
    assert marl.resume(run, steps=1400).mean_return == 4


@pytest.mark.long
def test_a_graph_takes_float64_where_float32_would_not_do(train, tmp_path):
    import onnxruntime

    run = train(Readings, env_kwargs=READINGS["milliseconds"], **LEARNS)
    assert main(["export", str(run.path), str(tmp_path / "a.onnx")]) == 0
    session = onnxruntime.InferenceSession(tmp_path / "a.onnx")
    with marl.make_batched(Readings, env_kwargs=READINGS["milliseconds"]) as batch:
        step, memory, paid = batch.reset(), np.zeros(session.get_inputs()[3].shape), 0
        for _ in range(4):
            given = {"observations": step.observations[0], "rewards": step.rewards[0], "alive": step.alive[0]}
            actions, memory = session.run(None, given | {"memory": memory, "masks": step.action_masks[0]})
            step = batch.step(actions[None])
            paid += step.rewards.sum()
    assert paid == 8


def test_ordinary_float64_readings_stay_in_float32(train):
    run = train(Readings, env_kwargs={"low": 0.1, "high": 0.7, "dtype": "float64", "bounded": False}, **BRIEF)
    assert not marl.load_policy(run)._actor.spec.float64


class Counted(Coins):
    steps = 0

    def __init__(self, length, unless_greedy=False):
        self.length, self.unless_greedy = length, unless_greedy

    def flip(self):
        return 0 if self.unless_greedy else super().flip()

    def rewards_for(self, actions):
        Counted.steps += 1
        if self.unless_greedy and actions["a"] != actions["b"]:
            self.time = self.length
        return super().rewards_for(actions)


@pytest.mark.parametrize(
    "kwargs", [{"length": np.inf}, long({"length": 300}), long({"length": np.inf, "unless_greedy": True})], ids=str
)
def test_evaluation_takes_a_few_episodes_however_long_they_are(train, monkeypatch, kwargs):
    monkeypatch.setattr("marl.training.evaluation.CLOSING_STEPS", 500)
    monkeypatch.setattr("marl.training.evaluation.EXTRA_STEPS", 50)
    monkeypatch.setattr(Counted, "steps", 0)
    settings = UNCOUNTED | {"steps": 400, "eval_every": None, "algo": "ppo", "fragments": True, "episode_limit": 500}
    run = train(Counted, env_kwargs=kwargs, **settings, teams="one")
    # Ten evaluations of ten episodes, and a closing score of a hundred, would take a hundred times as many.
    assert Counted.steps <= 400 + 8 * 500
    assert len(rows(run, "evaluations")) >= 1


class OneSimulation(Coins):
    """All its instances drive one simulation, as libsumo's do. With two, each waits for a time that has gone by."""

    clock = 0

    def reset(self, seed=None, options=None):
        OneSimulation.clock = 0
        return super().reset(seed)

    def rewards_for(self, actions):
        OneSimulation.clock += 1
        while OneSimulation.clock != self.time:
            OneSimulation.clock += 1
        return dict.fromkeys(actions, 1.0)


class OneLicence(Coins):
    """A second instance waits for the first to close."""

    licence = threading.Lock()

    def __init__(self):
        self.licence.acquire()

    def rewards_for(self, actions):
        return dict.fromkeys(actions, 1.0)

    def close(self):
        self.licence.release()


class OneWorld(Coins):
    """Instances share their clock, and so silently end each other's episodes."""

    world: ClassVar = {}
    time = property(lambda self: self.world["time"], lambda self, time: self.world.update(time=time))

    def rewards_for(self, actions):
        return dict.fromkeys(actions, 1.0)


@pytest.mark.slow
@pytest.mark.parametrize(("env", "reason"), [(OneSimulation, "hang"), long(OneLicence, "hang"), (OneWorld, "disturb")])
def test_a_simulator_that_opens_once_gets_a_process_to_itself(train, monkeypatch, capsys, env, reason):
    monkeypatch.setattr("marl.envs.survey.PATIENCE_SECONDS", 0.2)
    run = train(env, **{name: value for name, value in BRIEF.items() if name != "copies"})
    assert f"they {reason}" in (notes := capsys.readouterr().err) and "uses --copies 1, --workers 1" in notes
    assert run.mean_return == marl.evaluate(run, episodes=3)["mean_return"] == 4
    assert {episode["return"] for episode in rows(run, "episodes")} == {4}


def test_copies_that_only_share_global_dice_stay_side_by_side(train):
    run = train(Global, env_kwargs={"library": "numpy", "seeds": True}, **BRIEF)
    assert tomllib.loads((run.path / "config.toml").read_text())["workers"] == 0


class Unseeded(Coins):
    length, possible_agents = 1, ("a",)

    def flip(self):
        return int(np.random.default_rng().integers(2))


def test_dice_that_nothing_seeds_are_not_taken_for_a_shared_simulator():
    assert not any(survey((Unseeded, {}), BatchOptions(), try_two=True).crowding for _ in range(30))


class Salary(Coins):
    def __init__(self, amount):
        self.amount = amount

    def rewards_for(self, actions):
        return dict.fromkeys(actions, self.amount)


class LateBonus(Coins):
    """Random play never finds out what it pays."""

    def __init__(self, amount):
        self.amount = amount


def edited(amount, path):
    path.write_text(f"from tests.training.test_habits import Salary\n\ndef make():\n    return Salary({amount})\n")
    return f"{path}:make"


@pytest.mark.parametrize(
    "factory",
    [lambda amount, _: functools.partial(Salary, amount), lambda amount, _: lambda: LateBonus(amount), edited],
    ids=["partial", "closure", "edited file"],
)
@pytest.mark.long
def test_a_report_tells_environments_apart_and_keeps_seeds_together(train, tmp_path, factory):
    runs = [
        train(factory(amount, tmp_path / "task.py"), **BRIEF | {"steps": 40}, seed=seed)
        for seed, amount in enumerate([0.5, 0.5, 20.0])
    ]
    groups = grouped([Record.read(run.path) for run in runs])
    assert [[record.config["seed"] for record in group] for group in groups.values()] == [[0, 1], [2]]


def test_a_factory_that_carries_the_seed_is_still_one_environment(train):
    runs = [train(lambda seed=seed: Salary(1 + seed / 10), **BRIEF | {"steps": 40}, seed=seed) for seed in range(2)]
    assert list(grouped([Record.read(run.path) for run in runs])) == ["all"]


class NoScreen(Coins):
    def __init__(self, fails_in, render_mode=None):
        self.fails_in = render_mode and fails_in

    def reset(self, seed=None, options=None):
        if self.fails_in == "reset":
            raise OSError("no screen")
        return super().reset(seed)

    def rewards_for(self, actions):
        if self.fails_in == "step":
            raise OSError("no screen")
        return dict.fromkeys(actions, 1.0)


@pytest.mark.parametrize(("fails_in", "more"), [("reset", {}), ("step", {"gif_every": 2, "eval_gifs": True})])
def test_an_environment_that_fails_when_it_draws_loses_only_its_gifs(train, capsys, fails_in, more):
    run = train(NoScreen, env_kwargs={"fails_in": fails_in}, **BRIEF, gifs=True, **more)
    assert "No GIFs: once asked to draw, the environment raised OSError: no screen" in capsys.readouterr().err
    assert run.mean_return == 4 and all((run.path / name).is_file() for name in ("result.json", "report.html"))
    assert marl.resume(run, steps=160).mean_return == 4
