import numpy as np
import pytest
import torch
from gymnasium import spaces

import marl
from marl.algorithms import MAPPO
from marl.policy.groups import group_of_each_weight
from tests.helpers import BRIEF, Rig, long, weights
from tests.stage import Stage


def rig_with_a_rollout(**settings):
    settings = {"algo": "happo", "epochs": 2, "minibatches": 2, "policy_lr": 0.01, "hidden": 8, **settings}
    rig = Rig(lambda: Stage(actions=spaces.Discrete(3)), **settings)
    rollout = rig.collect()
    rig.algorithm.follow(0)
    return rig, rollout.trajectory.to("cpu"), rollout.next_inputs.to("cpu")


@pytest.mark.parametrize("optimiser", ["adam", "soap"])
def test_agents_move_one_at_a_time_and_the_critic_only_in_the_first_turn(optimiser):
    rig, trajectory, next_inputs = rig_with_a_rollout(optimiser=optimiser)
    learner, owners = rig.algorithm, group_of_each_weight(rig.actor.network)
    orders = set()
    for _ in range(4):  # from the second time on, every agent has momentum
        moved, before = [], learner.policy_optimiser.weights.get().clone()
        for _ in learner.learn(trajectory, next_inputs):
            after = learner.policy_optimiser.weights.get().clone()
            moved.append(owners[after != before].unique().item())
            before = after
        assert sorted(moved[::4]) == [0, 1, 2] and moved == np.repeat(moved[::4], 4).tolist()
        orders.add(tuple(moved))
    assert len(orders) > 1
    assert learner.critic_optimiser.steps == learner.policy_optimiser.steps == 4 * 4


@pytest.mark.parametrize("rounds", [0, 1])
def test_each_turns_advantage_is_the_teams_times_the_joint_ratio_so_far(monkeypatch, rounds):
    rig, trajectory, next_inputs = rig_with_a_rollout(rounds=rounds)
    turns = []

    def descend(learner, batch, *rest, usual=MAPPO.descend):
        with torch.no_grad():
            logits = rig.actor(trajectory.inputs, {}, trajectory.noise)[0].commit
        turns.append((batch.advantages, (logits.softmax(-1) * trajectory.samples).sum(-1).prod(1)))
        return usual(learner, batch, *rest)

    monkeypatch.setattr(MAPPO, "descend", descend)
    list(rig.algorithm.learn(trajectory, next_inputs))
    (first, chances_at_first), *later = turns
    assert torch.equal(first[:, 0], first[:, 2]) and len(later) == 2
    for advantages, chances in later:
        assert (chances / chances_at_first - 1).abs().max() > 0.05
        torch.testing.assert_close(advantages, first * (chances / chances_at_first)[:, None], rtol=1e-3, atol=1e-5)


class Triplets(Stage):
    """They see nothing, and are paid if no two choose the same. By chance that happens 2 times in 9."""

    def __init__(self):
        super().__init__(dict.fromkeys("abc", (0, 1, "terminated")), spaces.Discrete(3))

    def step(self, actions):
        observations, rewards, *rest = super().step(actions)
        return observations, dict.fromkeys(rewards, float(len(set(actions.values())) == 3)), *rest

    def _report(self, agents):
        return {agent: np.zeros(3, np.float32) for agent in agents}, {agent: {} for agent in agents}


@pytest.mark.parametrize(("settings", "learns"), [({}, True), long({"share_parameters": True}, False)])
def test_silent_agents_learn_to_differ_which_shared_weights_cannot(train, seed, settings, learns):
    run = train(Triplets, algo="happo", rounds=0, steps=1500, rollout_steps=150, epochs=2, hidden=16, **settings)
    assert run.mean_return > 0.95 if learns else run.mean_return < 0.4


def test_a_resumed_run_repeats_an_unbroken_one(train):
    settings = BRIEF | {"algo": "happo", "lr_schedule": "constant", "most_kl": 1e-6}
    run = train("marl/relay-v0", **settings | {"steps": 80})
    assert torch.equal(
        weights(marl.resume(run, steps=160)), weights(train("marl/relay-v0", **settings | {"steps": 160}))
    )
