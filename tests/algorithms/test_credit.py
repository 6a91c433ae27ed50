"""With shared rewards, an agent that has left still earns its share of what its team goes on to earn."""

import numpy as np
import pytest
from gymnasium import spaces

import marl
from tests.algorithms import test_ddpg, test_ppo
from tests.helpers import ON_MADDPG, Rig, long
from tests.stage import Stage

pytestmark = ON_MADDPG

# The rewards are 10 and 11 on the first step, and then b's alone: 21 and 31. The rival's must count for nothing.
CAST = {"red_a": (0, 1, "terminated"), "red_b": (0, 3, "terminated"), "blue_c": (0, 4, "terminated")}
SETTINGS = {"copies": 1, "discount": 0.5, "teams": "by-name"}


@pytest.mark.parametrize(
    ("split", "smoothing", "expected"),
    [
        ("own", 1, 10),
        ("mean", 1, 10.5 + 0.5 * 21 + 0.25 * 31),
        (0.5, 1, 10.25 + 0.5 * (0.5 * 21 + 0.25 * 31)),
        ("mean", 0, 10.5 + 0.5 * 1600),
        ("mean", 0.5, 10.5 + 0.5 * (800 + 0.5 * (21 + 0.5 * (800 + 0.5 * 31)))),
    ],
)
def test_ppos_return_by_hand(split, smoothing, expected):
    settings = SETTINGS | {"reward_split": split, "gae_lambda": smoothing, "normalise_values": False}
    ppo, trajectory, next_inputs = test_ppo.setup(lambda: Stage(CAST), 8, **settings)
    test_ppo.constant_critic(ppo, 1600)
    returns = ppo.estimate_advantages(trajectory, next_inputs).returns
    assert returns[[0, 4], 0].tolist() == pytest.approx([expected] * 2)
    assert returns[2, 1] == 31  # the last of its team


@pytest.mark.parametrize(
    ("split", "n_step", "expected"),
    [
        ("own", 2, 10),
        ("mean", 1, 10.5 + 0.5 * 1600),
        ("mean", 2, 10.5 + 0.5 * 21 + 0.25 * 1600),
        (0.5, 2, 10.25 + 0.5 * (0.5 * 21 + 0.25 * 1600)),
        ("mean", 4, 10.5 + 0.5 * 21 + 0.25 * 31),
    ],
)
def test_ddpgs_target_by_hand(split, n_step, expected):
    rig = Rig(lambda: Stage(CAST), **SETTINGS, reward_split=split, n_step=n_step)
    rig.algorithm.replay.add(rig.collect(8))
    last = rig.algorithm.target_critics[0].head.network.last
    last.weight.data.zero_(), last.bias.data.fill_(1600)
    targets = test_ddpg.target_q(
        rig.algorithm, rig.algorithm.replay.transitions(np.zeros(2, int), np.array([0, 2])).to("cpu")
    )
    assert (targets[0, 0].item(), targets[1, 1].item()) == pytest.approx((expected, 31))


class Sacrifice(Stage):
    """If a leaves on the first step, b earns 1 on each of the next two. If it stays, each earns 0.1 on all three."""

    def __init__(self):
        super().__init__(dict.fromkeys("ab", (0, 3, "terminated")), spaces.Discrete(2))

    def step(self, actions):
        if self.time == 0:
            self.cast = self.cast | {"a": (0, 1 if actions["a"] else 3, "terminated")}
        observations, rewards, *rest = super().step(actions)
        return observations, dict.fromkeys(rewards, 0.1 if self.cast["a"][1] == 3 else float(self.time > 1)), *rest


@pytest.mark.slow
@pytest.mark.parametrize("algo", [long("maddpg"), "ppo"])
@pytest.mark.parametrize(("split", "leaves"), [("mean", 1), ("own", 0)])
@pytest.mark.long
def test_a_sacrifice_is_learned_where_rewards_are_shared_and_only_there(train, algo, split, leaves):
    run = train(Sacrifice, algo=algo, steps=4000, rounds=0, share_parameters=False, reward_split=split, eval_episodes=1)
    assert marl.load_policy(run, "latest").act(Sacrifice().reset(0)[0])["a"] == leaves
