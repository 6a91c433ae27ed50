import functools
import subprocess

import pytest
from gymnasium import spaces

from marl.runs.job import LocalJob
from marl.sweeps.plan import Plan
from marl.sweeps.sweep import _checked
from marl.training.configuring import SPARSE, build_config
from marl.training.console import Console
from marl.training.defaults import adapted_to_spaces
from tests.helpers import make_config
from tests.stage import BOX, Stage


def paying(every=10**6, continuous=False):
    def pay(stage, observations, rewards):
        rewards.update(dict.fromkeys(rewards, 0.0) | {"a": float(stage.time % every == 0)})

    cast = dict.fromkeys("ab", (0, 1000, "truncated"))
    return Stage(cast, BOX if continuous else spaces.Discrete(3), on_step=pay)


@pytest.fixture
def short_trial(monkeypatch):
    monkeypatch.setattr("marl.training.defaults.TRIAL_STEPS", 40)


def changed(config):
    return {
        name: value for name, value in adapted_to_spaces(config, [])[0].values.items() if value != config.values[name]
    }


def test_sparse_rewards_bring_defaults_of_their_own_and_say_so(capsys):
    assert changed(make_config(functools.partial(paying, 200))) == {}  # two copies, and five rewards in each
    assert changed(make_config(functools.partial(paying, 201))) == SPARSE | {"max_grad_norm": 0.5, "action_penalty": 0}
    assert capsys.readouterr().err.count("under 10 of 2,000 steps, so this run's defaults become --algo mappo, ") == 1


@pytest.mark.parametrize(
    "settings",
    [
        {"algo": "maddpg"},
        {"update_ratio": 0.25},
        {"steps": 999},
        {"observation_bonus": {0: 1}},
        {"env_kwargs": {"continuous": True}},
    ],
)
def test_they_leave_alone_a_run_that_they_do_not_suit(settings, short_trial):
    assert changed(make_config(paying, **settings)) == {}


def test_what_the_user_chose_stays(short_trial):
    config = make_config(paying, algo="ppo", minutes=1, entropy=0.003, optimiser="adam")
    assert changed(config).keys() == {"rollout_steps", "epochs", "policy_lr"}


@pytest.mark.parametrize(
    ("given", "version", "algo"), [({}, 3, "mappo"), ({"update_ratio": 0.25}, 3, "maddpg"), ({}, 1, "maddpg")]
)
def test_a_sweeps_runs_get_what_a_lone_run_would(given, version, algo, short_trial, tmp_path, monkeypatch):
    plan = Plan.of({"env": "tests.training.test_sparse_defaults:paying", **given})
    monkeypatch.setattr(subprocess, "Popen", lambda *arguments, **options: None)
    LocalJob(config := Plan(plan.options, plan.settings, version).config({}), tmp_path)
    in_the_job = adapted_to_spaces(build_config({"config": tmp_path / ".job.toml"}), [])[0]
    assert in_the_job == adapted_to_spaces(config, [])[0] and in_the_job.algo == algo


def test_a_sweep_says_where_its_groups_differ_unasked(short_trial, capsys):
    _checked(Plan.of({"env": paying, "grid": "algo=mappo,qmix", "epochs": 2, "steps": 1000}), Console(quiet=True))
    assert "also differ in --rollout-steps, --entropy, --optimiser, --policy-lr" in capsys.readouterr().err
