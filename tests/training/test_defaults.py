"""What a run chooses for itself."""

import functools
import subprocess
import threading
import time
from itertools import pairwise

import numpy as np
import pytest
import torch
from gymnasium import spaces
from pettingzoo import ParallelEnv

import marl
from marl.algorithms import MAPPO
from marl.config.files import read_toml
from marl.config.settings import Config
from marl.runs.job import LocalJob
from marl.sweeps.plan import Plan
from marl.sweeps.sweep import _checked
from marl.training.configuring import build_config
from marl.training.console import Console
from marl.training.defaults import settled
from marl.training.episode_metrics import report
from tests.helpers import ROOT, make_config, rows, weights
from tests.stage import BOX, Stage

PAYING = "tests.training.test_defaults:paying"
GAME = "marl/rendezvous-v0"


class Limbs(ParallelEnv):
    """Each observes four values. The first limb lists those that all feel first, and the second lists them last."""

    metadata = {}  # noqa: RUF012
    possible_agents = ["front", "back"]  # noqa: RUF012

    def __init__(self, felt_by_all=2, has_one_reward=True, length=200):
        self.felt_by_all = felt_by_all
        self.has_one_reward = has_one_reward
        self.length = length

    def observation_space(self, agent):
        return spaces.Box(0, 1, (4,))

    def action_space(self, agent):
        return BOX

    def reset(self, seed=None, options=None):
        self.rng = np.random.default_rng(seed)
        self.agents = list(self.possible_agents)
        self.steps = 0
        return self.observations(), {agent: {} for agent in self.agents}

    def observations(self):
        front, back = self.rng.random((2, 4), np.float32)
        back[: self.felt_by_all] = front[: self.felt_by_all]
        return {"front": front, "back": back[::-1].copy()}

    def step(self, actions):
        self.steps += 1
        is_over = self.steps == self.length
        self.agents = [] if is_over else self.agents
        rewards = {"front": 1.0, "back": 1.0 if self.has_one_reward else 2.0}
        infos = {agent: {} for agent in rewards}
        return self.observations(), rewards, dict.fromkeys(rewards, False), dict.fromkeys(rewards, is_over), infos


def paying(every=1, continuous=False, length=1000, seconds=0):
    def pay(stage, observations, rewards):
        rewards.update(dict.fromkeys(rewards, 0.0) | {"a": float(stage.time % every == 0)})
        if seconds:
            time.sleep(seconds)

    cast = dict.fromkeys("ab", (0, length, "truncated"))
    return Stage(cast, BOX if continuous else spaces.Discrete(3), on_step=pay)


@pytest.fixture
def short_trial(monkeypatch):
    monkeypatch.setattr("marl.training.defaults.TRIAL_STEPS", 40)
    monkeypatch.setattr("marl.training.stakes.MOST_STEPS", 40)


@pytest.fixture
def six_cores(monkeypatch):
    monkeypatch.setattr("marl.training.defaults.usable_cores", lambda: 6)


def chosen(env=GAME, **settings):
    return settled(make_config(env, **settings), [])[0].values


def differences(first, second):
    return {name for name in first if first[name] != second[name]}


@pytest.mark.parametrize("env", [GAME, PAYING])
def test_no_choice_jumps_with_the_budget(env, short_trial):
    budgets = [10, 5000, 49_999, 50_000, 10**9]
    settings = [chosen(env, steps=steps, env_kwargs={"every": 99} if env == PAYING else {}) for steps in budgets]
    assert differences(*settings[2:4]) == {"steps"}
    assert set().union(*(differences(settings[0], each) for each in settings)) == {"steps", "copies"}
    copies = [chosen(steps=steps)["copies"] for steps in range(7000, 20_000, 900)]
    assert {later - earlier for earlier, later in pairwise(copies)} == {0, 1}


@pytest.mark.parametrize(
    "given", [{"batch_size": 64}, {"algo": "mappo"}, {"seed": 3}, {"hidden": 32}, {"gifs": False}, {"clip": 0.1}]
)
def test_no_choice_changes_with_an_unrelated_flag(given):
    assert differences(chosen(), chosen(**given)) == given.keys() - {"algo"}


def test_sparse_rewards_are_told_from_dense_ones():
    dense, sparse = (chosen(functools.partial(paying, every)) for every in (200, 201))  # five rewards in an episode
    assert {"steps", "rollout_steps", "entropy", "discount", "hidden"} <= differences(dense, sparse)
    assert sparse["rollout_steps"] > dense["rollout_steps"]


@pytest.mark.parametrize(
    ("given", "kept"),
    [
        ({"policy_lr": 1e-4}, {"optimiser": "adam", "most_kl": None}),
        ({"optimiser": "adam"}, {"policy_lr": 1e-3}),
        ({"rollout_steps": 500}, {"fragments": False, "most_rollout_steps": None, "copies": 8}),
        ({"epochs": 3}, {"most_rollout_steps": None}),
        ({"initial_std": 0.1}, {"distribution": "gaussian"}),
        ({"algo": "maddpg"}, {"optimiser": "adam", "discount": 0.98, "copies": 8, "steps": 50_000}),
    ],
)
def test_what_was_given_stays_and_so_does_what_goes_with_it(given, kept):
    assert (given | kept).items() <= chosen(**given).items()
    assert not kept.items() <= chosen().items()


class Patient(MAPPO):
    defaults = MAPPO.defaults | {"discount": 0.999}


def test_an_algorithms_own_defaults_stay():
    assert differences(chosen(), chosen(algo=Patient)) == {"algo", "discount", "most_discount"}


class Slow(Stage):
    def __init__(self):
        super().__init__(on_step=lambda *_: time.sleep(1e-3))


class Unpicklable:
    def __init__(self):
        self.lock = threading.Lock()

    def __call__(self, observations):
        return 0 * observations[..., 0]


def test_only_a_budget_in_minutes_uses_the_cores(six_cores):
    def cores(env, **settings):
        values = chosen(env, **settings)
        return values["workers"], values["threads"], values["collect_ahead"]

    log = []
    assert cores(GAME, steps=10**8) == cores(PAYING, steps=10**8, minutes=1) == (0, 1, False)
    assert cores(GAME, minutes=1) == (4, 4, False)
    assert cores(PAYING, minutes=1) == (6, 1, True)
    assert cores(PAYING, minutes=1, workers=0) == (0, 1, False)
    assert cores(lambda: log.append(1) or paying(seconds=1e-3), minutes=1) == (0, 1, False)  # or the log would be lost
    assert cores(Slow, minutes=1) == (6, 1, True)
    assert cores(PAYING, minutes=1, observation_bonus=Unpicklable()) == (0, 1, False)


def test_every_choice_is_printed_and_stored_and_the_config_repeats_its_run(train, capsys):
    run = train(GAME, steps=1500, quiet=False, eval_episodes=2, eval_every=10**6)
    printed = capsys.readouterr().out
    text = (run.path / "config.toml").read_text()
    reasons = [line.removeprefix("# ") for line in text.splitlines() if line.startswith("#")]
    assert all(reason in printed for reason in reasons)
    unchosen = make_config(GAME, steps=1500, gifs=False, eval_episodes=2, eval_every=10**6).values
    stored = build_config({"config": run.path / "config.toml"}).values
    changed = differences(unchosen, stored) - {"topology", "private_input"}  # those were none, for the run to fill in
    assert len(changed) > 5 and all(f"--{name.replace('_', '-')}" in " ".join(reasons) for name in changed)

    assert torch.equal(weights(train(None, config=run.path / "config.toml")), weights(run))
    marl.resume(run, steps=1600)
    assert reasons[0] in (run.path / "config.toml").read_text()


def test_a_run_starts_from_a_policy_with_other_defaults(train):
    brief = {"steps": 100, "eval_episodes": 1}
    start = train(GAME, algo="maddpg", history=0, **brief)
    settings = read_toml(train(GAME, init_from=start, **brief).path / "config.toml")
    assert (settings["algo"], settings["history"], settings["distribution"]) == ("mappo", 0, "gaussian")


def test_only_a_slow_environment_has_its_evaluations_cut():
    quick, slow = (chosen(PAYING, env_kwargs={"seconds": seconds, "length": 5}) for seconds in (0, 0.003))
    assert differences(quick, slow) == {"env_kwargs", "eval_share"}


@pytest.mark.parametrize(("share", "is_within"), [(0.08, True), (None, False)])
def test_evaluations_keep_to_their_share_of_the_steps(train, monkeypatch, share, is_within):
    played = []
    monkeypatch.setattr("marl.training.evaluation.report", spy(played))
    run = train(paying, env_kwargs={"length": 5}, steps=4000, eval_share=share, epochs=1, rounds=0)
    assert len(rows(run, "evaluations")) > 1
    assert (sum(played) <= 0.08 * run.steps) == is_within


def spy(
    played,
):
    def counting(episodes, *rest):
        played.append(episodes.episodes.lengths.sum())
        return report(episodes, *rest)

    return counting


@pytest.mark.parametrize(("version", "algo"), [(3, "mappo"), (2, "maddpg"), (1, "maddpg")])
def test_a_sweeps_runs_get_what_a_lone_run_would_but_for_the_cores(version, algo, six_cores, tmp_path, monkeypatch):
    plan = Plan.of({"env": PAYING, "minutes": 1})
    monkeypatch.setattr(subprocess, "Popen", lambda *arguments, **options: None)
    LocalJob(config := Plan(plan.options, plan.settings, version).config({}), tmp_path)
    in_the_job = settled(build_config({"config": tmp_path / ".job.toml"}), [])[0]
    assert in_the_job == settled(config, [])[0] and (in_the_job.algo, in_the_job.workers) == (algo, 0)
    if version == 3:
        assert in_the_job.values == chosen(PAYING, minutes=1, workers=0)


def test_an_older_sweep_goes_on_as_its_first_run_did_where_rewards_were_sparse():
    first = {"algo": "mappo", "steps": 500_000, "minutes": "none", "optimiser": "soap", "rollout_steps": 4000}
    plan = Plan.of({"env": PAYING})
    later = settled(Plan(plan.options, plan.settings, 2, [first]).config({}), [])[0].values
    assert (first | {"minutes": None, "most_kl": None, "most_rollout_steps": None}).items() <= later.items()


def test_a_sweep_says_where_its_groups_differ_unasked(capsys):
    _checked(Plan.of({"env": paying, "grid": "algo=mappo,qmix", "steps": 1000}), Console(quiet=True))
    assert "also differ in --optimiser, --policy-lr" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("env", "kwargs", "gae_lambda", "spread"),
    [
        ("marl/spread-v0", {"continuous_actions": True}, 0.2, 2.5),
        ("marl/speaker-listener-v0", {}, 0.2, None),
        ("marl/spread-v0", {"continuous_actions": True, "max_cycles": 200}, 0.9, 0.8),
        ("envs/meet.py:make_env", {}, 0.9, 0.8),  # an action sets a speed, so there is no momentum
    ],
)
def test_only_brief_steering_with_momentum_gets_short_credit_and_wide_noise(env, kwargs, gae_lambda, spread):
    config, _ = settled(build_config({"env": env.replace("envs/", f"{ROOT}/envs/"), "env_kwargs": kwargs}), [])
    assert config.algo_flags["gae_lambda"] == gae_lambda
    assert config.initial_std == (spread or Config.initial_std)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "given", "repeat", "is_softened"),
    [
        ("marl/multiwalker-v0", {}, 2, True),
        ("marl/multiwalker-v0", {"action_repeat": 1, "reward_floor": None}, 1, False),
        ("marl/multiwalker-v0", {"env_kwargs": {"terminate_reward": -1, "fall_reward": 0}}, 1, False),
        ("Pendulum-v1", {}, 1, False),
        ("marl/rendezvous-v0", {"env_kwargs": {"max_cycles": 100}}, 1, False),
    ],
)
def test_only_fine_grained_motion_repeats_actions_and_only_a_hard_fall_is_softened(env, given, repeat, is_softened):
    config, _ = settled(build_config({"env": env, **given}), [])
    assert config.action_repeat == repeat and (config.reward_floor is not None) == is_softened
    if is_softened:
        assert -7 < config.reward_floor < -6 and config.shaping_curve[-1] == [1, 0]  # a fall costs 100 to 110


@pytest.mark.parametrize(("given", "bonus"), [({}, (0.035, None)), ({"reward_floor": -20}, (0.003, 0.1))])
def test_walkers_keep_exploring_whoever_sets_their_floor(given, bonus):
    flags = settled(build_config({"env": "marl/multiwalker-v0", **given}), [])[0].algo_flags
    assert (flags["entropy"], flags["most_entropy"]) == bonus


@pytest.mark.parametrize(
    ("body", "given", "shares"),
    [
        ({}, {}, False),
        ({}, {"share_parameters": True}, True),
        ({}, {"agent_ids": True}, True),
        ({"felt_by_all": 0}, {}, True),
        ({"has_one_reward": False}, {}, True),
        ({"length": 100}, {}, True),
    ],
)
def test_only_the_limbs_of_one_body_get_weights_of_their_own(body, given, shares):
    config, _ = settled(build_config({"env": Limbs, "env_kwargs": body, **given}), [])
    assert config.share_parameters == config.pooled_critic == shares


@pytest.mark.parametrize(
    ("given", "history", "rounds"),
    [({}, 0, 1), ({"memory": "attention"}, 8, 1), ({"most_rounds": 4}, 0, 2), ({"history": 3, "rounds": 0}, 3, 0)],
)
def test_limbs_have_no_history_and_one_round_unless_a_given_setting_needs_more(given, history, rounds):
    config, _ = settled(build_config({"env": Limbs, **given}), [])
    assert (config.history, config.rounds) == (history, rounds)
