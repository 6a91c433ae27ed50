"""What holds of a deal for any weights."""

import collections
import itertools

import numpy as np
import pytest
import torch

import marl
from marl.deploy.policy import Policy
from marl.envs.actions import to_flat
from tests.deals.scenes import ACTIONS, apart, dealers, decide_apart, observations_for
from tests.helpers import long, negotiate, random_inputs


@pytest.fixture(autouse=True)
def uncaptured(monkeypatch, request):
    """Recording takes longer than most of these tests."""
    if "captured" not in request.node.name:
        monkeypatch.setattr(marl.nn.Actor, "is_plain", False)


def deals_of(actor, rows=400, seed=0, deterministic=True):
    inputs = random_inputs(actor, rows, seed)
    rng = np.random.default_rng(seed)
    inputs.alive &= torch.as_tensor(rng.random(inputs.alive.shape) < 0.8)
    inputs.masks &= torch.as_tensor((rng.random(inputs.masks.shape) < 0.8) | (np.arange(inputs.masks.shape[3]) == 0))
    return inputs, negotiate(actor, inputs, seed, deterministic).deal.map(torch.Tensor.detach)


@pytest.mark.parametrize("deterministic", [True, False])
@pytest.mark.parametrize(
    ("action", "settings"),
    [("discrete", {}), ("continuous", {"drop_rate": 0.1}), ("mixed", {"topology": "line", "teams": "one"})],
)
def test_a_deal_binds_all_of_its_parties_or_none_and_its_payments_add_up_to_zero(action, settings, deterministic):
    actor = dealers(4, action, payments=0.3, **settings)
    inputs, deal = deals_of(actor, deterministic=deterministic)
    binds = deal.is_bound.any(1)
    assert 10 < binds.sum() < 390
    assert (deal.is_chair.sum(1) == inputs.alive.any(1)).all() and not (deal.is_party & ~inputs.alive).any()
    assert deal.is_bound[binds].equal(deal.is_party[binds]) and deal.accepts[binds].equal(deal.is_party[binds])
    assert (deal.is_party & ~deal.accepts)[~binds & (deal.is_party.sum(1) > 1)].any(1).all()
    assert deal.is_party[binds].sum(1).min() == 2 and not (deal.accepts & ~deal.delivered).any()
    assert 0.2 < deal.payments.abs().max() <= 0.3 + 1e-6 and deal.payments.sum(1).abs().max() < 1e-6
    assert not deal.payments[~deal.is_party].any()
    assert not (actor.spec.layout.one_hots(deal.actions) * ~inputs.masks)[deal.is_bound].any()


def test_the_parties_are_those_who_hear_the_chair():
    table = {"agent_0": ["agent_1"], "agent_1": [], "agent_2": ["agent_0", "agent_1"]}
    actor = dealers(topology=table)
    deal = negotiate(actor, random_inputs(actor, 50)).deal
    found = {
        int(chair.int().argmax()): parties.tolist() for chair, parties in zip(deal.is_chair, deal.is_party, strict=True)
    }
    assert found == {0: [True, False, True], 1: [True, True, True], 2: [False, False, True]}


def test_a_lost_offer_is_a_refusal_at_the_rate_that_the_radio_loses_them():
    for drop_rate, expected in ((0, 1), (0.2, 0.8**4), (1, 0)):  # the terms and the vote, for each of two others
        actor = dealers(3, "continuous", eagerness=100, drop_rate=drop_rate)
        assert negotiate(actor, random_inputs(actor, 2000)).deal.is_bound.float().mean() == pytest.approx(
            expected, abs=0.03
        )


def test_nobody_decides_from_anothers_observation_or_mask():
    actor = dealers()
    inputs, before = deals_of(actor)
    inputs.leaves[0][:, 2] += 1
    inputs.masks[:, 2] = True
    after = negotiate(actor, inputs).deal
    rows = ~before.is_chair[:, 2]
    assert after.actions[rows].equal(before.actions[rows]) and after.payments[rows].equal(before.payments[rows])
    assert after.accepts[rows, :2].equal(before.accepts[rows, :2])
    assert not after.accepts[rows, 2].equal(before.accepts[rows, 2])
    assert not after.payments[~rows].equal(before.payments[~rows])


def test_the_chair_changes_even_between_episodes_of_one_step():
    actor = dealers()
    policy = Policy(actor)
    observations = observations_for(actor, np.random.default_rng(0))
    chairs = collections.Counter()
    for _ in range(90):
        policy.reset()
        policy.act(observations)
        chairs[policy.trace()["agent_0"]["deal"]["chair"]] += 1
    assert len(chairs) == 3 and min(chairs.values()) >= 18


def test_a_policy_plays_what_binds_and_remembers_the_payment_with_the_reward():
    actor = dealers(2, eagerness=100)
    policy = Policy(actor)
    observations = {agent: {"observation": np.ones(3), "action_mask": np.ones(3)} for agent in actor.spec.agents}
    actions = policy.act(observations)
    deals = {agent: own["deal"] for agent, own in policy.trace().items()}
    assert all(deal["binds"] and deal["action"] == actions[agent] and deal["payment"] for agent, deal in deals.items())
    policy.act(observations, {"agent_0": 5.0, "agent_1": -7.0})
    expected = [5 + deals["agent_0"]["payment"], -7 + deals["agent_1"]["payment"]]
    assert policy._latest.inputs.history.rewards[0, :, 0].tolist() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("action", "settings"),
    [
        ("discrete", {}),
        ("mixed", {"topology": "line", "talk_across_teams": True, "rounds": 1, "rival_noise": 0}),
        ("continuous", {"teams": "one", "action_repeat": 2, "memory": "gru"}),
        pytest.param("discrete", {"payments": 0}, marks=pytest.mark.slow, id="captured"),
    ],
)
def test_separate_agents_strike_the_same_deals_as_the_team(action, settings):
    actor = dealers(3, action, **settings)
    policy = Policy(actor)
    agents = apart(actor)
    rng = np.random.default_rng(0)
    outcomes = set()
    for step in range(24):
        observations = observations_for(actor, rng)
        rewards = dict(zip(agents, rng.normal(size=3).tolist(), strict=True))
        together = policy.act(observations, rewards)
        separately = decide_apart(agents, observations, rewards)
        for name, agent in agents.items():
            np.testing.assert_allclose(
                *(to_flat(ACTIONS[action], each[name]) for each in (together, separately)), atol=1e-4
            )
            if step % settings.get("action_repeat", 1) == 0:
                expected = policy.trace()[name]["deal"]
                assert (agent.deal is None) == (expected is None)
                for key, value in (expected or {}).items():
                    assert agent.deal[key] == pytest.approx(value, abs=1e-4)
                outcomes.add(expected and expected["binds"])
    assert {True, False} <= outcomes


def bound_apart(agents, arrives, /, **keywords):
    for agent in agents.values():
        agent.reset()
    decide_apart(agents, dict.fromkeys(agents, np.ones(3, np.float32)), None, arrives, **keywords)
    return [bool(agent.deal and agent.deal["binds"]) for agent in agents.values()]


def test_apart_no_one_lost_offer_or_blackout_binds_only_some_and_a_lost_vote_refuses():
    agents = apart(dealers(3, "continuous", eagerness=100))
    rounds = range(agents["agent_0"].rounds)
    assert all(bound_apart(agents, lambda *link: True))
    for lost in itertools.product(rounds[:5], agents, agents):
        assert len(set(bound_apart(agents, lambda *link, lost=lost: link != lost))) == 1
    for start in rounds:
        assert bound_apart(agents, lambda turn, *_, start=start: turn < start) == [start > 3] * 3
    for lost in rounds:
        assert bound_apart(agents, lambda turn, *_, lost=lost: turn != lost) == [lost not in (1, 2)] * 3
    for name in agents:
        assert not any(bound_apart(agents, lambda _, sender, listener, name=name: sender != name))
        assert not any(bound_apart(agents, lambda _, sender, listener, name=name: listener != name))


@pytest.mark.parametrize("decisions", [60, long(2000)])
def test_apart_on_a_poor_radio_deals_still_bind_all_or_none(decisions):
    agents = apart(dealers(3, "continuous", eagerness=100))
    rng = np.random.default_rng(0)
    bound = np.array([bound_apart(agents, lambda *link: rng.random() > 0.2) for _ in range(decisions)])
    assert (bound.all(1) == bound.any(1)).all() and bound.mean() == pytest.approx(0.8**4, abs=0.15)


def test_apart_those_who_are_left_deal_once_they_are_told_who_is_there():
    agents = apart(dealers(3, "continuous", eagerness=100))
    del agents["agent_1"]
    assert not any(bound_apart(agents, lambda *link: True))
    assert all(bound_apart(agents, lambda *link: True, agents=list(agents)))
    assert sum(agent.deal["payment"] for agent in agents.values()) == pytest.approx(0)


def test_apart_an_offer_of_another_round_is_refused_and_nothing_is_lost():
    first, second = apart(dealers(2, "continuous", eagerness=100)).values()
    offers = {agent.name: agent.propose(np.ones(3)) for agent in (first, second)}
    offers = {agent.name: agent.revise(offers) for agent in (first, second)}
    assert sum(map(bool, offers.values())) == 1  # only the chair gives its terms away
    votes = {agent.name: agent.revise(offers) for agent in (first, second)}
    offers = {agent.name: agent.revise(votes) for agent in (first, second)}
    with pytest.raises(marl.UsageError, match="agent_1 is for round 3, and this is round 4"):
        first.revise(votes)
    for _ in range(first.rounds - 3):
        offers = {agent.name: agent.revise(offers) for agent in (first, second)}
    first.commit()
    assert first.deal["binds"]
