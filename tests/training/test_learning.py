"""Tasks with a known best score. Each has a control that cannot reach it.

A score is the mean over 500 episodes on seeds that did not choose the checkpoint. Each margin above a
bound is about three standard errors of that mean.
"""

import pettingzoo
import pytest

import marl
from tests.helpers import long, rows
from tests.stage import Stage

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("seed")]


def per_step(train, game, algo, ddpg_steps, ppo_steps, **settings):
    budget = {"steps": ppo_steps, "copies": 50} if "ppo" in algo else {"steps": ddpg_steps}
    return train(f"marl/{game}-v0", algo=algo, **budget, **settings).mean_return / 10


@pytest.mark.parametrize("algo", ["maddpg", "masac", *map(long, ["ddpg", "ppo", "mappo", "sac"])])
def test_rendezvous_needs_one_round(train, algo):
    assert per_step(train, "rendezvous", algo, 4000, 15_000, rounds=1) >= -0.01
    assert -0.095 <= per_step(train, "rendezvous", algo, 3000, 10_000, rounds=0) <= -1 / 12 + 0.003


def test_rendezvous_needs_the_offers_and_not_just_the_depth(train):
    assert -0.095 <= per_step(train, "rendezvous", "maddpg", 3000, None, rounds=1, drop_rate=1) <= -1 / 12 + 0.003


@pytest.mark.parametrize("rounds", [long(0), 1])
@pytest.mark.long
def test_rendezvous_through_workers_and_then_through_pettingzoo(train, rounds):
    policy = marl.load_policy(
        train("marl/rendezvous-v0", algo="mappo", steps=15_000, copies=25, workers=2, rounds=rounds)
    )
    env, total = pettingzoo.make("parallel", "marl/rendezvous-v0"), 0
    for seed in range(100):
        policy.reset()
        observations, rewards = env.reset(seed=seed)[0], None
        while env.agents:
            observations, rewards, *_ = env.step(policy.act(observations, rewards))
            total += sum(rewards.values()) / 2000
    assert total >= -0.01 if rounds else total <= -1 / 12 + 0.006


@pytest.mark.parametrize("algo", ["ddpg", long("ppo"), long("sac")])
@pytest.mark.parametrize("rounds", [0, 1, long(2), long(3)])
def test_relay_climbs_one_stair_a_round(train, algo, rounds):
    best = -(3 - rounds) / 12
    score = per_step(train, "relay", algo, 3000 + 700 * rounds, 10_000 + 5000 * rounds, rounds=rounds)
    assert best - 0.02 <= score <= best * (1 - 0.04)


@pytest.mark.parametrize("algo", ["ddpg", "ppo", *map(long, ["maddpg", "mappo", "sac", "qmix"])])
def test_recall_needs_history(train, algo):
    assert per_step(train, "recall", algo, 5000, 6000, rounds=0, history=1) >= 0.94
    assert per_step(train, "recall", algo, 2000, 3000, rounds=0, history=0) <= 0.5 + 0.05


@pytest.mark.parametrize("algo", ["ppo", *map(long, ["ddpg", "maddpg", "mappo", "masac", "qmix"])])
def test_a_cue_five_steps_early_needs_the_gru(train, algo):
    settings = {"algo": algo, "history": 0} | ({"steps": 8000, "copies": 50} if "ppo" in algo else {"steps": 3000})
    assert train("marl/delayed-cue-v0", **settings, memory="gru").mean_return >= 0.98
    assert train("marl/delayed-cue-v0", **settings).mean_return <= 0.5 + 0.05


@pytest.mark.long
def test_levers_needs_talk(train):
    settings = {"algo": "mappo", "copies": 500, "history": 0, "policy_lr": 3e-3, "eval_episodes": 2000}
    assert train("marl/levers-v0", **settings, steps=100_000, rounds=1).mean_return >= 0.9
    # Pulling at random already earns 0.672, so a silent team is slow to settle on a good best guess.
    patient = {"steps": 200_000, "entropy": 0, "eval_every": 4000}
    assert 0.62 <= train("marl/levers-v0", **settings, **patient, rounds=0).mean_return <= 0.674 + 0.01


@pytest.mark.long
def test_levers_needs_talk_under_masac_too(train):
    assert train("marl/levers-v0", algo="masac", steps=100_000).mean_return >= 0.9
    assert (
        train("marl/levers-v0", algo="masac", steps=100_000, rounds=0, eval_episodes=4000).mean_return <= 0.674 + 0.01
    )


@pytest.mark.long
def test_levers_needs_talk_under_qmix_too(train):
    settings = {"algo": "qmix", "copies": 500, "history": 0, "policy_lr": 3e-3, "critic_hidden": 32, "epsilon": 0.02}
    settings |= {"update_ratio": 0.025, "batch_size": 256, "replay_size": 5000}  # old conventions mislead
    settings |= {"eval_episodes": 2000, "eval_every": 10**6}
    assert train("marl/levers-v0", **settings, steps=100_000, rounds=1).mean_return >= 0.9
    assert train("marl/levers-v0", **settings, steps=100_000, rounds=0).mean_return <= 0.674 + 0.01


def paying_one(ending):
    def pay(stage, observations, rewards):
        observations["a"][1], rewards["a"] = 0, 1.0  # and hide the clock

    return Stage({"a": (0, 4, ending)}, on_step=pay)


# With no clock, each step ends the episode one time in four: V = 1 + 0.75 * 0.8 * V.
@pytest.mark.parametrize(("ending", "value"), [("truncated", 1 / (1 - 0.8)), ("terminated", 2.5)])
@pytest.mark.parametrize("settings", [{"algo": "ddpg"}, {"algo": "maddpg", "n_step": 3}, {"algo": "ppo"}], ids=str)
def test_a_time_limit_bootstraps_and_a_termination_does_not(train, settings, ending, value):
    small = {"rounds": 0, "history": 0, "discount": 0.8, "critic_hidden": 32, "steps": 1500, "eval_episodes": 1}
    # The policy climbs the critic's errors, which lifts the value. A long warm-up keeps those errors small.
    ddpg = {"warmup": 750, "target_rate": 0.3, "batch_size": 64, "critic_lr": 0.01}
    ppo = {"rollout_steps": 32, "minibatches": 1, "gae_lambda": 0, "normalise_values": False, "critic_lr": 0.01}
    run = train(lambda: paying_one(ending), **small, **settings, **(ppo if settings["algo"] == "ppo" else ddpg))
    learned = rows(run)[-1]["value"]
    if ending == "terminated" and "n_step" in settings:
        value = (
            (2.44 + 2.44 + 1.8 + 1) / 4 / (1 - 0.8**3 / 4)
        )  # windows of 3, 3, 2 and 1 rewards; only the first bootstraps
    assert learned == pytest.approx(value, rel=0.06)
