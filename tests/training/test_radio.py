"""Learning over a poor radio, on games whose answers are known. Scores are as in test_learning.py."""

import numpy as np
import pettingzoo
import pytest

import marl
from tests.helpers import long
from tests.training.test_learning import per_step

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("seed")]
both_families = pytest.mark.parametrize("algo", [long("ddpg"), "ppo"])


@both_families
@pytest.mark.parametrize("bits", [long(1), 2])
@pytest.mark.long
def test_the_error_on_rendezvous_comes_near_what_the_bits_allow_and_no_lower(train, algo, bits):
    bound, settings = 4.0**-bits / 12, {"rounds": 1, "message_size": 0, "history": 0, "bits": bits}
    # One bit fewer would give four times the bound.
    assert 0.96 * bound <= -per_step(train, "rendezvous", algo, 6000, 40_000, **settings) <= 1.6 * bound


@both_families
@pytest.mark.long
def test_a_range_of_two_places_tells_two_of_three_listeners(train, algo):
    score = per_step(train, "relay", algo, 4000, 15_000, topology="full", rounds=1, range=2)
    assert -1 / 12 - 0.02 <= score <= -1 / 12 * 0.96


@both_families
@pytest.mark.long
def test_an_offer_two_steps_late_helps_on_all_but_two_steps_if_the_number_holds(train, algo):
    settings = {"rounds": 1, "history": 0, "delay": 2, "sequence_length": 10, "eval_episodes": 2000}
    best = -2 / 10 / 12
    score = per_step(train, "rendezvous", algo, 3000, 15_000, **settings, env_kwargs={"hold": True})
    assert best - 0.01 <= score <= 0.94 * best
    assert per_step(train, "rendezvous", algo, 2000, 6000, **settings) <= -1 / 12 + 0.003


@both_families
@pytest.mark.long
def test_a_speaker_that_pays_to_talk_keeps_quiet_unless_its_number_matters(train, algo):
    game = {"n_agents": 2, "chance": 0.2}
    budget = {"steps": 6000} if algo == "ddpg" else {"steps": 50_000, "copies": 50}
    run = train("marl/relay-v0", algo=algo, **budget, env_kwargs=game, rounds=1, history=0, talk_cost=0.02)
    speaker, env = marl.load_agent(run, "agent_0"), pettingzoo.make("parallel", "marl/relay-v0", **game)

    def speaks(number):
        speaker.reset()
        return bool(speaker.propose(np.float32([number])))

    assert not speaks(0) and all(map(speaks, [-1, -0.6, 0.6, 1]))
    assert np.mean([env.reset(seed=seed)[0]["agent_0"] != 0 for seed in range(500)]) == pytest.approx(0.2, abs=0.05)
    score, always = (marl.evaluate(run, **radio) for radio in ({}, {"talk_cost": 0}))
    assert score["mean_return"] / 10 > -0.2 / 6 / 4  # a quarter of the error of saying nothing
    assert score["bits_per_step"] < 0.12 * always["bits_per_step"]  # one of two agents, on one step in five


@pytest.mark.parametrize("protocol", [long("commnet"), "tarmac", long("tests.policy.test_channel:Loudest")])
def test_other_protocols_learn_to_meet_too(train, protocol):
    assert per_step(train, "rendezvous", "ppo", None, 15_000, rounds=1, protocol=protocol) >= -0.01
