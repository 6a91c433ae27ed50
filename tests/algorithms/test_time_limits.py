"""A critic is asked about the state after a time limit, on which it never trains."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

import marl
from marl.algorithms import PPO
from marl.algorithms.ddpg import target_noise
from marl.algorithms.returns import ValueBounds
from marl.policy.groups import AgentGroups
from tests.coins import Coins
from tests.helpers import BRIEF, ON_MADDPG, Rig, long, rows
from tests.stage import Stage

pytestmark = ON_MADDPG


def noise_for(learner):
    return target_noise(learner.actor, 64, learner.rng, 0) if learner.name == "ddpg" else learner._draw_noise(64)


def test_the_bounds_are_each_teams_extreme_reward_on_every_step():
    bounds = ValueBounds(AgentGroups("abc", ["red", "red", "blue"], "aaa"), 0.9, torch.device("cpu"))
    assert bounds.limits().abs().min() > 1e20
    bounds.measure(torch.tensor([[1.0, -2, 3]]))
    bounds.measure(torch.tensor([[0.5, 0, 4]]))
    np.testing.assert_allclose(bounds.limits(), [[-20, -20, 0], [10, 10, 40]], rtol=1e-6)


@pytest.mark.parametrize(("length", "depth", "filled"), [(1, 1, 0), (2, 1, 1), (2, 3, 1), (3, 3, 2), (4, 3, 3)])
def test_the_last_input_has_no_more_past_than_any_that_is_trained_on(length, depth, filled):
    rig = Rig(lambda: Stage(dict.fromkeys("ab", (0, length, "truncated"))), history=depth, copies=1, replay_size=99)
    rig.algorithm.take(rollout := rig.collect())
    stored = rig.algorithm.replay.transitions(np.zeros(1, int), np.array([length - 1])).next_inputs
    for last in (rollout.next_inputs, stored):
        assert last.history.filled[0, 0].tolist() == [back < filled for back in range(depth)]
        assert last.continues[0, 0] == (length > 1) and last.leaves[0][0, 0, 1] == length


class Aim(Coins):
    """Each loses its squared miss of its coin, and every end is flagged as a time limit."""

    choices, truncates = spaces.Box(-1, 1, (1,)), True
    sight = spaces.Box(-np.inf, np.inf, (2,))

    def __init__(self, length=1, has_clock=False):
        self.length, self.has_clock = length, has_clock

    def reading(self, coin):
        return np.float32([coin, self.time * self.has_clock])

    def rewards_for(self, actions):
        return {agent: -(float(action[0] - self.coins[agent] + 0.5) ** 2) for agent, action in actions.items()}


@pytest.mark.parametrize("algo", ["ppo", "ddpg", "sac", "qmix"])
@pytest.mark.parametrize("guess", [-1e6, 1e6])
def test_no_target_believes_a_wild_guess(algo, guess):
    """Six steps pay at most 62 each, and never less than nothing."""
    rig = Rig(lambda: Stage(actions=spaces.Discrete(2)), algo=algo, copies=2, reward_scale=1, discount=0.5, warmup=0)
    learner = rig.algorithm
    learner._measure_rewards((rollout := rig.collect()).trajectory)
    with torch.no_grad():
        for name, network in learner.networks.items():
            if "critic" in name or "mixer" in name:
                for part in (
                    each for key, each in network.named_parameters() if key.endswith(("last.bias", "rest.bias"))
                ):
                    part.fill_(guess)
    if algo == "ppo":
        batch = learner.estimate_advantages(rollout.trajectory.to("cpu"), rollout.next_inputs.to("cpu"))
        targets = learner.value_scale.undo(batch.returns[..., None])
    else:
        learner.take(rollout)
        batch = learner.replay.sample(64, learner.rng).to("cpu")
        features = rig.actor.preprocessor(batch.inputs)
        noise = (rig.actor.draw_noise(64, learner.rng),) if algo == "qmix" else (noise_for(learner).to("cpu"), False)
        targets = learner.target_q(batch, features, *noise)
    assert targets.min() >= 10 - 1e-3 and targets.max() <= 124 + 0.2 * (algo == "sac") + 1e-3
    assert guess < 0 or targets.max() > 120  # the last step's 62, and half of the most that could follow


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kwargs", "settings"),
    [
        ({}, {}),
        ({"length": 2, "has_clock": True}, {"history": 3}),
        long({"has_clock": True}, {}),
        long({}, {"memory": "gru"}),
    ],
)
@pytest.mark.long
def test_where_every_end_is_a_time_limit_the_critic_stays_sane_and_the_team_learns(train, kwargs, settings):
    brisk = {"steps": 12_000, "rollout_steps": 200, "copies": 50, "epochs": 4, "rounds": 0, "eval_every": 10**9}
    run = train(Aim, env_kwargs=kwargs, algo="ppo", **brisk, **settings)
    values = [row["value"] for row in rows(run)]
    assert run.mean_return > -0.01 and min(values) > -25 and max(values) <= 0


class Steady(Coins):
    length, truncates = 1, True

    def rewards_for(self, actions):
        return dict.fromkeys(actions, 1.0)


@pytest.mark.slow
@pytest.mark.parametrize(("truncates", "value"), [(True, 2), (False, 1)])
def test_a_real_time_limit_is_still_bootstrapped(train, monkeypatch, truncates, value):
    monkeypatch.setattr(Steady, "truncates", truncates)
    run = train(Steady, **BRIEF | {"steps": 800, "epochs": 4}, algo="ppo", discount=0.5)
    assert rows(run)[-1]["value"] == pytest.approx(value, abs=0.05)


class Curious(PPO):
    def shaped_rewards(self, batch):
        return super().shaped_rewards(batch) + 4


@pytest.mark.slow
def test_rewards_that_a_subclass_adds_are_not_bounded_away(train):
    run = train(Steady, **BRIEF | {"steps": 800, "epochs": 4}, algo=Curious, discount=0.5)
    assert rows(run)[-1]["value"] == pytest.approx(10, abs=0.3)


@pytest.mark.slow
@pytest.mark.parametrize("rounds", [1, long(2)])
@pytest.mark.long
def test_cheap_talk_that_ends_by_truncation_still_reaches_theory(train, rounds):
    rivals = {"algo": "ppo", "teams": "each", "talk_across_teams": True, "eval_every": 10**9}
    run = train("marl/cheap-talk-v0", env_kwargs={"truncates": True}, **rivals, steps=40_000, copies=500, rounds=rounds)
    assert -marl.evaluate(run, episodes=3000)["returns_by_team"]["listener"] == pytest.approx(0.031, abs=0.01)
