"""Pools of opponents, opponents that keep state, and ensembles."""

import numpy as np
import pytest
import torch

import marl
from marl.algorithms.ddpg import policy_loss_noise
from marl.deploy.agent import Agent
from marl.deploy.policy import Policy
from tests.helpers import BRIEF, Rig, long, make_config, make_team, weights

FEW = {"steps": 250, "rollout_steps": 250, "hidden": 8, "eval_episodes": 2}
BOATS = {"n_agents": 2, "steps": 4}


def none(agent, observation):
    return 0


def one(agent, observation):
    return 1


class Counting:
    """It catches nothing, then one, then two, and then three."""

    def __init__(self):
        self.steps = 0

    def __call__(self, agent, observation):
        self.steps += 1
        return self.steps - 1


class Needy:
    def __init__(self, temper):
        pass


def test_a_team_may_be_given_several_opponents():
    expected = {"a": ["random", "x.py:f"], "b": "random"}
    assert make_config(opponent=["a=random", "b=random", "a=x.py:f"]).opponent == expected
    assert make_config(opponent=expected).opponent == expected


def test_each_episode_draws_one_opponent_for_its_whole_length_and_a_class_starts_afresh(train):
    class Returns(marl.Callback):
        def on_start(self, training):
            self.theirs = []

        def on_episode_end(self, training, episode):
            self.theirs.append(episode.returns["boat_1"])

    settings = FEW | {"env_kwargs": BOATS, "steps": 1200, "copies": 10, "init_from": None, "fragments": False}
    frozen = train("marl/commons-v0", **FEW, env_kwargs=BOATS)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("marl.tasks.games.commons.FULL_STOCK", 100)
        run = train(
            "marl/commons-v0", opponent={"boat_1": [none, one, Counting]}, callbacks=[seen := Returns()], **settings
        )
    returns, counts = np.unique(seen.theirs, return_counts=True)
    assert returns.tolist() == [0, 4, 6] and counts.min() > 0.25 * counts.sum()

    mixed = marl.evaluate(run, opponent={"boat_1": [none, frozen.path, "random"]}, episodes=60)
    assert 0 < mixed["returns_by_agent"]["boat_1"] < 12


def test_a_run_against_a_pool_resumes_exactly_from_its_own_copies(train):
    frozen = train("marl/coins-v0", **FEW, copies=5)
    settings = FEW | {
        "copies": 5,
        "rollout_steps": 35,
        "lr_schedule": "constant",
        "opponent": {"agent_1": ["random", frozen.path]},
    }
    whole = train("marl/coins-v0", **settings | {"steps": 210})
    half = train("marl/coins-v0", **settings | {"steps": 70})
    frozen.path.rename(frozen.path.with_name("moved"))
    assert weights(marl.resume(half, steps=210)).equal(weights(whole))


@pytest.mark.parametrize(("kind", "complaint"), [(Needy, "must take no arguments"), (dict, "needs a method __call__")])
def test_a_class_that_cannot_play_is_refused(train, kind, complaint):
    with pytest.raises(marl.UsageError, match=complaint):
        train("marl/dilemma-v0", opponent={"agent_1": kind})


def test_a_team_draws_one_member_for_each_episode_and_replay_keeps_it():
    teams = {"red": ["agent_0", "agent_1"], "blue": ["agent_2", "agent_3"]}
    rig = Rig("marl/relay-v0", algo="maddpg", teams=teams, topology="full", ensemble=3, copies=12, hidden=8)
    rollout = rig.collect(480)
    members = rollout.trajectory.inputs.member.argmax(2).reshape(48, 10, 4)  # [episode, step, agent]
    assert (members == members[:, :1]).all() and (members[..., 0] == members[..., 1]).all()
    assert len(np.unique(members[:, 0], axis=0)) >= 8 and (members[0::4] != members[1::4]).any()

    rig.algorithm.take(rollout)
    stored = rig.algorithm.replay.transitions(np.repeat(np.arange(12), 10), np.tile(np.arange(11, 21), 12))
    for inputs in (stored.inputs, stored.next_inputs):
        np.testing.assert_equal(inputs.member.argmax(2), members[1::4].reshape(-1, 4))


def test_a_member_learns_only_from_the_episodes_that_it_played():
    rig = Rig("marl/rendezvous-v0", algo="maddpg", ensemble=2, copies=8, hidden=8)
    rig.algorithm.take(rig.collect(80))
    batch = rig.algorithm.replay.sample(64, np.random.default_rng(0))
    batch = batch[batch.inputs.member[:, 0, 1] > 0].to("cpu")
    noise = policy_loss_noise(rig.actor, len(batch.actions), np.random.default_rng(0)).to("cpu")
    rig.algorithm._policy_losses(batch, noise).by_optimiser["policy"].backward()
    learned = [bool(member.context.weight.grad.any()) for member in rig.actor.network.exchange.protocol.members]
    assert learned == [False, True]


def test_a_policy_draws_a_member_at_each_reset_and_separate_agents_take_theirs_from_their_seed(monkeypatch):
    monkeypatch.setattr(marl.nn.Actor, "is_plain", False)
    team = make_team(2, ensemble=2, rounds=0, history=0, topology="full")
    seen = dict.fromkeys(team.spec.agents, np.ones(3, np.float32))
    policy = Policy(team)
    episodes = np.array(
        [[policy.reset() or policy.act(seen)["agent_0"], policy.act(seen)["agent_0"]] for _ in range(12)]
    )
    assert (episodes[:, 0] == episodes[:, 1]).all()
    agents = [Agent(team, "agent_0", seed) for seed in range(3)]
    alone = [(agent.propose(seen["agent_0"]), agent.commit())[1] for agent in agents]
    assert (alone[0] == alone[2]).all()
    torch.testing.assert_close(np.unique(episodes[:, 0], axis=0), np.unique(alone, axis=0))


@pytest.mark.parametrize("algo", ["maddpg", *map(long, ["mappo", "masac", "qmix"])])
def test_an_ensemble_trains_and_resumes_exactly(train, algo):
    settings = BRIEF | {
        "algo": algo,
        "ensemble": 2,
        "lr_schedule": "constant",
        "optimism": 0.0,
        "clip_schedule": "constant",
    }
    whole = train("marl/coins-v0", **settings | {"steps": 160})
    assert weights(marl.resume(train("marl/coins-v0", **settings | {"steps": 80}), steps=160)).equal(weights(whole))


@pytest.mark.long
def test_every_member_of_an_ensemble_learns(train):
    run = train("marl/rendezvous-v0", algo="maddpg", ensemble=3, steps=30_000)
    assert run.mean_return / 10 > -0.02  # silence gives -1/12, and so would one member in three that had not learned
