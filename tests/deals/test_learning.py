"""The losses of deals against values worked out by hand, and games with known answers."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch

import marl
from marl.algorithms import dealing
from marl.policy.negotiation.deals.judge import SLACK, Worths
from marl.policy.negotiation.deals.terms import Terms
from tests.deals.scenes import dealers
from tests.helpers import Rig, long, random_inputs

SMALL = {"steps": 10_000, "rollout_steps": 500, "hidden": 32, "critic_hidden": 16, "eval_every": 10**6}


def report_of(run):
    return json.loads((run.path / "result.json").read_text())["reports"][0]


def with_worths(monkeypatch, actor, usual, of_terms, alone):
    worths = Worths(*(torch.tensor([each]) for each in (usual, of_terms, alone)))
    monkeypatch.setattr(actor.network.dealer.judge, "forward", lambda *_: worths)
    actor.network.dealer.judge.stakes.scale.fill_(2)


def terms_with(payments):
    return Terms(
        torch.tensor([[True, False, False]]),
        torch.ones(1, 3, dtype=torch.bool),
        torch.zeros(1, 3, 2),
        torch.tensor([payments]),
    )


def test_a_party_holds_out_for_nearly_its_usual_return_and_a_chair_only_for_more_than_it_gets_alone(monkeypatch):
    actor = dealers(3, "continuous")
    with_worths(monkeypatch, actor, usual=[9.0, 9, 9], of_terms=[1.0, -1, 0.5], alone=[-3.0, -3, 0.25])
    dealer = actor.network.dealer
    terms = terms_with([-3.0, 2, 1])
    assert dealer.judge.margins(None, terms)[0].tolist() == pytest.approx(
        [1 - 1.5 + 3, -1 + 1 + SLACK, 0.5 + 0.5 - 0.25]
    )
    dealer.freeze(torch.tensor([True, False, False]))  # now nobody could learn from a refusal
    assert dealer.judge.margins(None, terms)[0, 1] == pytest.approx(-1 + 1 + 3)


@pytest.mark.parametrize("binds", [True, False])
def test_the_judging_loss_leaves_out_the_payment_and_learns_of_acting_alone_only_from_that(monkeypatch, binds):
    actor = dealers(3, "continuous")
    with_worths(monkeypatch, actor, usual=[1.0, 0, 0], of_terms=[0.5, 0.5, 0.5], alone=[-1.0, -1, -1])
    played = terms_with([-2.0, 2, 0] if binds else [0.0, 0, 0])
    dealings = dealing.Dealings(played, torch.full((1, 3), binds), torch.tensor([[3.0, 1, -2]]), None, None)
    added = np.array([3, 0, -2] if binds else [2, 1, -2])
    expected = np.mean(np.square([2, 1, -2])) + np.mean((added - 0.5) ** 2) + (not binds) * np.mean((added + 1) ** 2)
    assert dealing.judging_loss(actor, None, random_inputs(actor, 1), dealings) == pytest.approx(expected)


def test_an_agents_return_trains_no_other_agents_weights_and_a_chair_trains_no_judge():
    rig = Rig("marl/pollution-v0", payments=2, copies=64, hidden=8)
    rollout = rig.collect(64)
    batch = rig.algorithm.estimate_advantages(rollout.trajectory.to("cpu"), rollout.next_inputs.to("cpu"))
    owners = marl.policy.groups.group_of_each_weight(rig.actor.network)

    def gradient(batch):
        return rig.algorithm.policy_optimiser.gradient(rig.algorithm.policy_loss(batch)[0])

    richer = torch.tensor([0.0, 3.0]) * torch.rand(64, 1)
    other = replace(
        batch,
        advantages=batch.advantages + richer,
        dealings=replace(batch.dealings, advantages=batch.dealings.advantages + richer),
    )
    moved = gradient(other) != gradient(batch)
    assert moved[owners == 1].any() and not moved[owners == 0].any()

    dealer = rig.actor.network.dealer
    known = rig.actor.network(batch.features, {}, batch.noise)[0].known
    dealing.chairing_loss(rig.actor, known, batch.features, batch.dealings, torch.zeros(())).backward()
    assert all(each.grad is None for each in dealer.judge.parameters())
    assert all(each.grad.any() for each in dealer.chair.parameters())


def test_an_agent_learns_from_its_reward_and_its_payment():
    rig = Rig("marl/dilemma-v0", payments=2, copies=64, reward_scale=1.0)
    trajectory = rig.collect(64).trajectory
    paid = trajectory.deal.payments * trajectory.deal.is_bound
    assert paid.any()
    np.testing.assert_allclose(rig.algorithm.shaped_rewards(trajectory), trajectory.raw_rewards + paid, atol=1e-6)


@pytest.mark.parametrize(
    ("game", "kwargs", "selfish", "best"),
    [
        ("dilemma", {}, -2, -1),
        long("public-goods", {}, 0, 0.5),
        long("public-goods", {"multiplier": 3}, 0, 2),  # the others would still gain if the chair rode free
        long("public-goods", {"continuous": True}, 0, 0.5),
        long("stag-hunt", {}, 3, 4),
    ],
)
def test_deals_reach_the_best_total_where_rivals_alone_do_not(train, seed, game, kwargs, selfish, best):
    settings = SMALL | {"env_kwargs": kwargs} | ({} if game == "dilemma" else {"steps": 30_000})
    report = report_of(train(f"marl/{game}-v0", deals=True, **settings))
    assert report["mean_return"] > best - 0.1 * (best - selfish) and report["deal_rate"] > 0.9
    assert all(own["gain"] > 0.8 * (best - selfish) for own in report["over_acting_alone"].values())
    assert train(f"marl/{game}-v0", **settings).mean_return < selfish + 0.1 * (best - selfish)


@pytest.mark.parametrize("payments", [4, long(40), long(0)])
def test_a_harm_is_bought_off_only_with_payments_and_at_a_price_that_suits_both(train, seed, payments):
    report = report_of(train("marl/pollution-v0", deals=True, payments=payments, **SMALL | {"steps": 20_000}))
    paid = report["payments_by_agent"]
    assert report["returns_by_agent"] == (
        {"factory": -1, "neighbour": 0} if payments else {"factory": 0, "neighbour": -3}
    )
    assert paid["factory"] == pytest.approx(-paid["neighbour"])
    assert 1 < paid["factory"] < 3 if payments else paid["factory"] == 0


@pytest.mark.long
def test_in_a_zero_sum_game_deals_give_neither_side_anything(train):
    report = report_of(train("marl/pennies-v0", payments=2, eval_episodes=4000))
    assert all(abs(own["gain"]) < 0.05 for own in report["over_acting_alone"].values())
    assert all(abs(each) < 0.1 for each in report["returns_by_agent"].values())


@pytest.mark.long
@pytest.mark.parametrize(("game", "payments", "selfish", "best"), [("coins", 3, 0, 6.93), ("commons", 0, 6.9, 24.38)])
def test_deals_help_in_games_that_unfold_over_time(train, game, payments, selfish, best):
    assert train(f"marl/{game}-v0", deals=True, payments=payments).mean_return > selfish + 0.7 * (best - selfish)
    assert train(f"marl/{game}-v0").mean_return < selfish + 0.1 * (best - selfish)
