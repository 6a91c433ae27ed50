"""Deals through the commands: what is refused, what is shown, and who else can take part."""

import dataclasses
import json

import numpy as np
import pytest
import torch
from PIL import ImageColor

import marl
from marl.cli import main
from marl.deploy.onnx import serialised
from marl.deploy.policy import Policy
from marl.evaluation.deals import who_dealt
from marl.policy.negotiation.deals.terms import Deal
from marl.viz import strip
from tests.deals.scenes import dealers, observations_for
from tests.helpers import BRIEF, Rig, long, make_config, set_by_hand, weights

TINY = {name: value for name, value in BRIEF.items() if name not in ("warmup", "batch_size")}


@pytest.mark.parametrize(
    ("env", "settings", "complaint"),
    [
        ("dilemma", {"algo": "maddpg"}, "MADDPG cannot train --deals"),
        ("dilemma", {"backend": "machin", "teams": "one"}, "cannot train --deals"),
        ("dilemma", {"delay": 1}, "a vote would arrive after"),
        ("dilemma", {"mechanism": "rest.py:Rest"}, "could change an action that has been agreed"),
        ("dilemma", {"deals": False, "payments": 1}, "cannot be used with --no-deals"),
        ("dilemma", {"payments": -1}, "at least 0"),
        ("dilemma", {"opponent": "agent_1=random"}, "needs two agents that can make them"),
        ("assignment", {}, "claims, which cannot be used with --deals"),
        ("public-goods", {"env_kwargs": {"n_agents": 65}}, "from 2 to 64 agents"),
    ],
)
def test_what_cannot_work_is_refused_with_its_reason(tmp_path, env, settings, complaint):
    with pytest.raises(marl.UsageError, match=complaint):
        marl.train(f"marl/{env}-v0", out=tmp_path / "run", **{"deals": True} | settings)
    assert not (tmp_path / "run").exists()


def test_deals_bring_rivals_and_ppo_unless_the_user_says_otherwise():
    config = make_config(payments=1)
    assert (config.deals, config.algo, config.teams, config.rounds) == (True, "mappo", "each", 0)
    config = make_config(deals=True, algo="ppo", teams="one", minutes=1)
    assert (config.algo, config.teams, config.rounds, config.steps) == ("ppo", "one", 2, None)


@pytest.mark.charts
@pytest.mark.slow
def test_a_run_shows_its_deals_and_can_be_an_opponent_that_keeps_to_its_own(train, capsys):
    run = train("marl/pollution-v0", payments=4, gifs=True, **TINY)
    assert (
        main(["eval", str(run.path), "--episodes", "20"]) == main(["analyse", str(run.path), "--episodes", "20"]) == 0
    )
    printed = capsys.readouterr().out
    assert all(
        words in printed for words in ("of proposals bind", "factory proposes", "is refused by", "over acting alone")
    )
    assert "deals.png" in (run.path / "report.html").read_text() and list(run.path.glob("gifs/*.gif"))
    with pytest.raises(marl.UsageError, match="--deals ties its weights"):
        marl.load_policy(run, agents=["factory", "neighbour", "other"])

    against = train("marl/pollution-v0", payments=4, opponent={"factory": run.path}, seed=1, **TINY)
    theirs, ours = (marl.load_policy(each)._actor.network.dealer.judge for each in (run, against))
    assert ours.context.bias[:16].equal(theirs.context.bias[:16]) and ours.holds_out.tolist() == [1, 0]


def test_scores_against_others_count_the_payments(train, tmp_path):
    run = set_by_hand(
        train("marl/pollution-v0", payments=4, **TINY),
        planner=[[0, 1, 1, 0]] * 2,
        pricer=[[9e3, -9e3]] * 2,
        together=[1e4, 1e4],
    )
    result = marl.evaluate(run, opponent={"neighbour": run.path}, episodes=20)
    assert (result["mean_return"], result["score"]) == (-1, 3)
    sides = marl.tournament([f"{run.path}:latest", f"{run.path}:first"], episodes=4, out=tmp_path / "t.png")["sides"]
    assert (sides["factory"]["returns"][0][0], sides["neighbour"]["returns"][0][0]) == (3, -4)


def test_deals_can_be_added_to_agents_that_have_learned_to_act_alone(train):
    alone = set_by_hand(train("marl/dilemma-v0", **TINY), proposer=[[-9, 9]] * 2)
    (report,) = marl.evaluate(train("marl/dilemma-v0", deals=True, init_from=alone.path, **TINY), episodes=4)["reports"]
    assert report["returns_by_team"]["agent_0"] - report["over_acting_alone"]["agent_0"]["gain"] == -1


def test_with_turns_a_policy_must_be_shown_those_who_wait():
    actor = dealers(2, "continuous", eagerness=100)
    actor.spec = dataclasses.replace(actor.spec, has_turns=True)
    policy = Policy(actor)
    observations = observations_for(actor, np.random.default_rng(0))
    with pytest.raises(marl.UsageError, match="waits for its turn is a party"):
        policy.act({"agent_0": observations["agent_0"]})
    assert (
        list(policy.act(observations, agents=["agent_0"])) == ["agent_0"] and policy.trace()["agent_1"]["deal"]["binds"]
    )
    with pytest.raises(marl.UsageError, match="waits for its turn is a party"):
        policy.act({"agent_1": observations["agent_1"]}, {"agent_1": 0}, agents=["agent_1"])


def test_an_opponent_neither_explores_nor_accepts_on_a_whim():
    rig = Rig("marl/dilemma-v0", payments=2, copies=200)
    rig.pool._actor.freeze([0], is_greedy=True)
    with torch.no_grad():
        rig.actor.network.dealer.judge.together.last.bias.fill_(-100)
    trajectory = rig.collect(200).trajectory
    deal = trajectory.deal
    assert not deal.accepts[:, 0].any() and deal.accepts[:, 1].any()
    kinds = [len(np.unique(deal.actions[deal.is_chair[:, seat]], axis=0)) for seat in range(2)]
    assert kinds == [1, 4] and [len(np.unique(trajectory.samples[:, seat], axis=0)) for seat in range(2)] == [1, 2]


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        ("marl/coins-v0", {"workers": 1, "memory": "gru"}),
        long("marl/bargain-v0", {"talk_across_teams": True, "self_play": True}),
        long("marl/junction-v0", {"teams": "one", "topology": "nearest:2", "action_repeat": 2, "ensemble": 2}),
    ],
)
def test_a_run_with_deals_resumes_exactly(train, env, settings):
    settings = TINY | {"payments": 1, "fragments": True, "rollout_steps": 40, "checkpoint_seconds": 0} | settings

    class Interrupting(marl.Callback):
        def on_update_end(self, training, metrics):
            if training.steps >= 80:
                training.stop()

    whole = train(env, **settings)
    assert weights(marl.resume(train(env, callbacks=[Interrupting()], **settings), steps=TINY["steps"])).equal(
        weights(whole)
    )


def test_who_dealt_counts_refusals_and_payments_by_chair():
    spec = dealers(2).spec
    yes = np.ones((4, 2), bool)
    accepts = np.array([[1, 1], [1, 1], [1, 0], [1, 1]], bool)
    actions = np.eye(3)[[[0, 1], [0, 1], [2, 2], [1, 1]]]
    payments = np.array([[-1, 1], [-2, 2], [5, -5], [0.5, -0.5]])
    deals = Deal(
        np.eye(2, dtype=bool)[[0, 0, 0, 1]], yes, actions, payments, yes, yes, accepts, yes & accepts.all(1)[:, None]
    )
    found = who_dealt(spec, deals, [0, 1])
    assert (found["deal_rate"], found["refusals"], found["payments"]) == (
        0.75,
        [[0, 1 / 3], [0, 0]],
        [[-1.5, 1.5], [0.5, -0.5]],
    )
    terms = {"actions": {"agent_0": [0], "agent_1": [1]}, "payments": {"agent_0": -1.5, "agent_1": 1.5}}
    assert found["proposals"]["agent_0"][0] == {"share": 2 / 3, "deal_rate": 1, **terms}


@pytest.mark.parametrize(
    ("eagerness", "shown", "hidden"), [(100, strip.HEARD, strip.LOST), (-100, strip.LOST, strip.HEARD)]
)
def test_the_strip_shows_each_vote(eagerness, shown, hidden, monkeypatch):
    monkeypatch.setattr(marl.nn.Actor, "is_plain", False)
    actor = dealers(3, "continuous", eagerness)
    policy = Policy(actor)
    policy.act(observations_for(actor, np.random.default_rng(0)))
    trace = json.loads(json.dumps(policy.trace()))
    for width in (400, 130):  # with panels, and with columns
        pixels = np.asarray(strip.draw_strip(width, actor.spec, trace, "", ""))[strip.TOP :]
        assert [(pixels == ImageColor.getrgb(colour)).all(2).any() for colour in (shown, hidden)] == [True, False]


@pytest.mark.long
def test_a_teams_graph_strikes_the_deal_of_whichever_chair_it_draws():
    import onnxruntime

    actor = dealers(2, "continuous", eagerness=100)
    policy = Policy(actor)
    observations = observations_for(actor, np.random.default_rng(0))
    session = onnxruntime.InferenceSession(serialised(actor))
    feed = {each.name: np.zeros(each.shape, np.float32) for each in session.get_inputs()}
    feed |= {"observations": np.stack(list(observations.values())), "alive": np.ones(2, bool)}
    expected = [np.stack(list((policy.reset() or policy.act(observations)).values())) for _ in range(20)]
    found = [session.run(["actions"], feed)[0] for _ in range(30)]
    assert len(np.unique(found, axis=0)) == 2
    np.testing.assert_allclose(np.unique(found, axis=0), np.unique(expected, axis=0), atol=1e-4)
    with pytest.raises(marl.UsageError, match="Export the whole team"):
        serialised(actor, "agent_0")
