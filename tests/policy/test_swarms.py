import functools

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from marl.algorithms import OffPolicy, base
from marl.envs.batched import BatchOptions
from marl.envs.registry import build
from marl.nn import Critic
from marl.nn.critics import CentralHead, LocalHead, PooledHead, SwarmHead
from marl.policy.groups import AgentGroups, GroupLinear
from marl.policy.negotiation.topology import Nearest
from tests.helpers import BRIEF, Rig, make_config, make_team, random_inputs, rows
from tests.stage import COMINGS_AND_GOINGS, Stage

BATTLE = "magent2.environments.battle_v4:parallel_env"


def crowd(agents, actions=spaces.Discrete(3)):  # noqa: B008
    return lambda: Stage({f"a_{i}": (0, 3 + i % 3, "terminated") for i in range(agents)}, actions)


@pytest.mark.parametrize("seed", range(12))
def test_the_grid_finds_the_neighbours_that_sorting_all_distances_finds(seed):
    rng, agents = np.random.default_rng(seed), 60
    teams = rng.integers(1 + seed % 3, size=agents)
    positions = rng.normal(size=(4, agents, 1 + seed % 3)) ** (1 + seed % 2 * 4) * rng.choice([1e-3, 1, 1e4])
    positions = (positions.round() if seed % 4 == 0 else positions).astype(np.float32)  # with ties
    speakers = rng.permutation(positions, axis=1) * 2 if seed > 7 else positions  # as they stood earlier
    alive = rng.random((4, agents)) < np.array([[1], [0.5], [0.05], [0]])
    found = Nearest(4, AgentGroups(range(agents), teams, teams))(*map(torch.as_tensor, (alive, positions, speakers)))
    for row, agent in np.argwhere(alive):
        others = np.flatnonzero(alive[row] & (teams == teams[agent]) & (np.arange(agents) != agent))
        squares = np.square(speakers[row, others].astype(float) - positions[row, agent]).sum(-1)
        expected = others[squares.argsort(kind="stable")[:4]]
        assert found.index[row, agent][found.audible[row, agent]].tolist() == expected.tolist()


def test_long_runs_of_a_group_get_that_groups_weights():
    kinds = [0] * 12 + [1] * 10 + [0] * 9
    layer, inputs = GroupLinear(AgentGroups(range(31), [0] * 31, kinds), 3, 2), torch.randn(2, 31, 4, 3)
    torch.nn.init.normal_(layer.bias)
    expected = (
        torch.einsum("raki,aoi->rako", inputs, layer.weight.view(2, 2, 3)[kinds]) + layer.bias.view(2, 1, 2)[kinds]
    )
    torch.testing.assert_close(layer(inputs), expected)


@pytest.mark.parametrize(
    ("agents", "centralised", "settings", "head"),
    [
        (24, True, {}, CentralHead),
        (25, True, {}, SwarmHead),
        (25, False, {}, SwarmHead),
        (25, True, {"pooled_critic": True}, PooledHead),
        (25, False, {"swarm_critic": False}, LocalHead),
        (3, True, {"swarm_critic": True}, SwarmHead),
    ],
)
def test_a_large_team_gets_a_swarm_critic(agents, centralised, settings, head):
    assert type(Critic(make_team(agents, topology="ring"), make_config(**settings), centralised, True).head) is head


@pytest.mark.parametrize("centralised", [True, False])
def test_what_a_swarm_critic_sees_and_which_actions_its_slope_passes_through(centralised):
    team = make_team(5, topology="nearest:1", history=0)
    critic = Critic(team, make_config(swarm_critic=True), centralised, judges_actions=True)
    features, old = team.preprocessor(random_inputs(team, 1)), torch.randn(1, 5, 2, requires_grad=True)
    new = old.detach().clone().requires_grad_()
    features.vector.requires_grad_()

    def reaches(values, inputs):
        return (torch.autograd.grad(values[0, 3], inputs, retain_graph=True)[0][0].abs().sum(-1) > 0).tolist()

    values, own = critic(features, {}, old), critic.of_new_actions(features, {}, new, old.detach(), team=False)
    torch.testing.assert_close(own, values)
    assert reaches(values, features.vector) == ([True] * 5 if centralised else [False, False, True, True, False])
    assert reaches(own, new) == [False, False, False, True, False]
    assert reaches(values, old) == ([True] * 5 if centralised else reaches(own, new))


class Tally(TorchDispatchMode):
    values = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        self.values += sum(each.numel() for each in tree_leaves(result) if isinstance(each, torch.Tensor))
        return result


def uncaptured(capture, function, device, **options):
    return capture(function, device, enabled=False)


def an_update(rig, rollout):
    learner = rig.algorithm
    if isinstance(learner, OffPolicy):
        learner.take(rollout)
        return learner.update(next(learner.sample(1)).to("cpu"))
    return next(learner.learn(rollout.trajectory.to("cpu"), rollout.next_inputs.to("cpu")))


@pytest.mark.parametrize("algo", ["ddpg", "maddpg", "masac", "qmix", "ppo", "mappo"])
def test_the_values_that_an_update_computes_grow_no_faster_than_the_agents(monkeypatch, algo):
    def values(agents, **more):
        rig = Rig(crowd(agents), **BRIEF | more, algo=algo, topology="nearest:4", policy_delay=1)
        rollout = rig.collect(10)
        with Tally() as tally:
            an_update(rig, rollout)
        return tally.values

    monkeypatch.setattr("marl.algorithms.base.capture", functools.partial(uncaptured, base.capture))
    assert values(150) <= 5 * values(30)
    if algo == "maddpg":
        assert values(150, swarm_critic=False) > 10 * values(30, swarm_critic=False)


@pytest.mark.parametrize("memory", ["stack", "gru"])
@pytest.mark.parametrize("algo", ["maddpg", "qmix", "mappo"])
def test_an_update_in_micro_batches_is_the_update_of_the_whole(monkeypatch, algo, memory):
    def gradients(rows):
        torch.manual_seed(0)
        monkeypatch.setattr("marl.algorithms.updater.rows_in_a_micro_batch", lambda _: rows)
        actions = spaces.Discrete(3) if algo == "qmix" else spaces.Box(-1, 1, (2,))
        settings = {"algo": algo, "memory": memory, "rounds": 1, "sequence_length": 2, "n_step": 2, "policy_delay": 1}
        rig = Rig(lambda: Stage(COMINGS_AND_GOINGS, actions), **BRIEF, **settings, minibatches=1, critic_lr=1e-9)
        rig.actor.learning[2] = False  # as an opponent's, which weighs nothing in a mean
        an_update(rig, rig.collect(14))
        return torch.cat([rig.algorithm.policy_optimiser.exp_avg, rig.algorithm.critic_optimiser.exp_avg])

    torch.testing.assert_close(gradients(4), gradients(1000), rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize(("topology", "said"), [("full", True), ("nearest:4", False)])
def test_a_swarm_is_told_that_hearing_everyone_is_slow(train, capsys, topology, said):
    train(crowd(25), **BRIEF | {"steps": 40}, topology=topology)
    notices = capsys.readouterr().err
    assert ("each of 25 agents hears all the others" in notices) == said and "slower" not in notices


def test_magents_positions_follow_its_agents_when_some_have_died():
    with build(BATTLE, {"map_size": 20}, BatchOptions(positions=True, encoder="auto")) as batch:
        red, _ = np.char.startswith(batch.spec.agents, "red"), batch.begin(batch.everyone)
        for action in [7, 17] * 16:  # red steps right and strikes right, and blue stands
            seen = batch.advance(batch.everyone, np.where(red, action, 6).astype("f")[None, :, None]).observation
    assert 1 < seen.alive.sum() < len(red)
    for agent, other in np.argwhere(seen.alive.T & seen.alive):
        x, y = (seen.positions[0, other] - seen.positions[0, agent]).astype(int)
        if x**2 + y**2 <= 25:
            assert seen.leaves[1][0, agent, 6 + y, 6 + x, 1 if red[agent] == red[other] else 3] == 1


def test_the_battle_config_trains(train):
    run = train(
        None,
        config="experiments/battle.toml",
        env_kwargs={"map_size": 20, "max_cycles": 10},
        steps=40,
        rollout_steps=20,
    )
    assert rows(run)[-1]["updates"] > 0
