import copy
from dataclasses import replace

import numpy as np
import pytest
import torch

from marl.algorithms import Optimiser
from marl.algorithms.actor_critic import ActorBatch
from marl.algorithms.ddpg import policy_loss_noise, target_noise
from marl.nn import Critic
from marl.nn.critics import any_truncated_early, bootstrap_values
from tests.helpers import ON_MADDPG, Rig, make_team, negotiate, random_inputs
from tests.policy.test_exchange import HOPS
from tests.stage import COMINGS_AND_GOINGS, STEADY, Stage

pytestmark = ON_MADDPG


def setup(cast=STEADY, **settings):
    rig = Rig(lambda: Stage(cast), replay_size=1000, **settings)
    rig.algorithm.replay.add(rig.collect())
    return rig.algorithm, rig.algorithm.replay.sample(32, np.random.default_rng(0)).to("cpu")


def target_q(learner, batch):
    noise = target_noise(learner.actor, len(batch.actions), learner.rng, learner.settings.target_noise).to("cpu")
    early = any_truncated_early(batch.next_inputs, batch.truncated)
    return learner.target_q(batch, learner.actor.preprocessor(batch.inputs), noise, early)


def critic_loss(learner, batch):
    return learner.critic_loss(batch, learner.actor.preprocessor(batch.inputs), target_q(learner, batch))[0]


def flat(module):
    return torch.cat([parameter.detach().flatten() for parameter in module.parameters()])


@pytest.mark.parametrize(
    ("settings", "policy_steps", "target_steps"),
    [
        ({}, [2, 4, 6], [2, 4, 6]),
        ({"policy_delay": 3}, [3, 6], [3, 6]),
        ({"target_delay": 5}, [2, 4, 6], [5]),
    ],
)
def test_policy_and_targets_move_on_exactly_the_delayed_updates(settings, policy_steps, target_steps):
    learner, batch = setup(**settings)
    parts = [learner.critics, learner.actor.network, learner.target_critics, learner.target_actor]
    moved = [[] for _ in parts]
    for update in range(1, 8):
        before = list(map(flat, parts))
        learner.update(batch)
        for part, old, record in zip(parts, before, moved, strict=True):
            record += [update] * (not torch.equal(flat(part), old))
    assert moved == [list(range(1, 8)), policy_steps, target_steps, target_steps]
    assert [learner.counts[f"{part}_updates"] for part in ("critic", "policy", "target")] == [
        7,
        len(policy_steps),
        len(target_steps),
    ]


@pytest.mark.slow
def test_targets_move_by_the_target_rate():
    learner, batch = setup(policy_delay=1, target_rate=0.25)
    before = flat(learner.target_critics)
    learner.update(batch)
    torch.testing.assert_close(flat(learner.target_critics), 0.75 * before + 0.25 * flat(learner.critics))


def test_the_critic_loss_by_hand():
    learner, batch = setup(
        {"a": (0, 1, "truncated"), "b": (0, 1, "both")}, twin_critics=True, discount=0.5, reward_scale=0.1
    )
    for critic, value in zip([*learner.critics, *learner.target_critics], [1.0, 2.0, 8.0, 6.0], strict=True):
        critic.head.network.last.weight.data.zero_()
        critic.head.network.last.bias.data.fill_(value)
    targets = np.array([1.0 + 0.5 * 6, 1.1])  # the lower twin; termination wins over truncation
    loss = critic_loss(learner, batch)
    assert loss.item() == pytest.approx(((1 - targets) ** 2).mean() + ((2 - targets) ** 2).mean())


@pytest.mark.parametrize("objective", ["own", "team"])
@pytest.mark.parametrize("share_parameters", [True, False])
@pytest.mark.parametrize("pooled_critic", [True, False])
def test_the_policy_gradient_equals_a_loop_over_agents(objective, share_parameters, pooled_critic):
    cast = dict.fromkeys(["red_0", "blue_0", "red_1"], (0, 4, "truncated"))
    settings = {
        "teams": "by-name",
        "anneal_std": 0,
        "action_penalty": 0,
        "share_parameters": share_parameters,
    }
    learner, batch = setup(cast, objective=objective, pooled_critic=pooled_critic, **settings)
    features, new = learner.actor.preprocessor(batch.inputs), negotiate(learner.actor, batch.inputs).commit.tanh()
    expected = 0
    for agent, team in enumerate([[0, 2], [1], [0, 2]]):
        actions, replaced = batch.actions.clone(), team if objective == "team" else [agent]
        actions[:, replaced] = new[:, replaced]
        expected -= learner.critics[0](features, {}, actions)[:, agent].mean() / 3
    weight = learner.actor.network.exchange.protocol.context.weight
    actual = learner.policy_loss(
        ActorBatch(features, batch.actions, None), policy_loss_noise(learner.actor, 32, learner.rng).to("cpu")
    )
    torch.testing.assert_close(
        torch.autograd.grad(actual, weight), torch.autograd.grad(expected, weight), atol=1e-8, rtol=1e-3
    )


def test_target_smoothing_adds_bounded_noise_to_the_target_action():
    learner, batch = setup(target_noise=0.1, algo="ddpg")
    seen = []
    learner.target_critics[0].register_forward_hook(lambda module, inputs, output: seen.append(inputs[2]))
    critic_loss(learner, batch)
    batch.next_inputs.alive[:] = True
    noise = (seen[0] - negotiate(learner.actor, batch.next_inputs).commit.tanh()).detach()
    assert noise.std() == pytest.approx(0.1, rel=0.15) and noise.abs().max() <= 0.2501


@pytest.mark.parametrize("algo", ["ddpg", "maddpg"])
def test_what_is_stored_for_an_absent_agent_changes_no_update(algo):
    results = []
    for junk in (0.0, 9.0):
        torch.manual_seed(0)
        learner, batch = setup(COMINGS_AND_GOINGS, algo=algo, policy_delay=1)
        batch.inputs.leaves[0][~batch.inputs.alive] = batch.inputs.history.leaves[0][~batch.inputs.alive] = junk
        batch.rewards[~batch.counted] = junk
        batch.next_inputs.leaves[0][~(batch.next_inputs.alive | batch.truncated)] = junk
        results.append((learner.update(batch), flat(learner.actor).tolist()))
    assert results[0] == results[1]


@pytest.mark.parametrize("algo", ["ddpg", "maddpg"])
@pytest.mark.parametrize("live", [0, 1])
def test_an_update_with_one_live_sample_or_none_is_finite(algo, live):
    learner, batch = setup(algo=algo, policy_delay=1)
    batch.inputs.alive.view(-1)[live:] = False
    assert np.isfinite(list(learner.update(batch).values())).all() and flat(learner.actor).isfinite().all()


def test_a_restored_learner_makes_the_same_updates():
    (first, batch), (second, _) = setup(), setup()
    for _ in range(3):
        first.update(batch)
    second.actor.load_state_dict(first.actor.state_dict())
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    assert [first.update(batch) for _ in range(3)] == [second.update(batch) for _ in range(3)]


@pytest.mark.parametrize("topology", HOPS)
@pytest.mark.parametrize("rounds", [0, 1, 2])
@pytest.mark.parametrize(("centralised", "pooled"), [(False, False), (True, False), (True, True)])
def test_a_local_critic_sees_r_hops_and_a_centralised_one_sees_all(topology, rounds, centralised, pooled):
    team = make_team(7, topology=topology, rounds=rounds, pooled_critic=pooled)
    critic, features = Critic(team, team.config, centralised, False), team.preprocessor(random_inputs(team, 1))
    jacobian = torch.autograd.functional.jacobian(lambda x: critic(replace(features, vector=x), {}), features.vector)
    np.testing.assert_array_equal(jacobian[0, :, 0].abs().sum(-1) > 0, (HOPS[topology] <= rounds) | centralised)


def test_a_truncated_agent_is_valued_as_if_it_stayed_and_the_others_without_it():
    inputs = random_inputs(make_team(3), 2)
    inputs.alive[:] = torch.tensor([[True, True, False], [False, False, False]])
    truncated = torch.tensor([[False, False, True], [True, True, False]])
    head_count = bootstrap_values(
        lambda seen: seen.alive.sum(1, keepdim=True) * seen.alive.float(),
        inputs,
        truncated,
        any_truncated_early(inputs, truncated),
    )
    assert head_count.tolist() == [[2, 2, 3], [2, 2, 0]]


def test_each_teams_gradient_is_clipped_alone():
    team = make_team(["red_0", "blue_0"], teams="by-name", rounds=0)
    optimiser = Optimiser("policy", team.network, team.groups, max_grad_norm=1.0)
    bias = team.network.exchange.protocol.proposer.last.bias  # two entries for red, then two for blue
    loss = bias @ torch.tensor([30.0, 40.0, 0.3, 0.0])
    optimiser.step(loss, optimiser.gradient(loss), 0.0)
    assert optimiser.exp_avg[optimiser.exp_avg > 1e-9].tolist() == pytest.approx([0.06, 0.08, 0.03])


@pytest.mark.slow
def test_the_optimiser_is_torchs_adam():
    team = make_team()
    twin, inputs = copy.deepcopy(team), random_inputs(team)
    ours, theirs = Optimiser("policy", team.network, team.groups, None), torch.optim.Adam(twin.parameters(), 0.003)
    for _ in range(20):
        loss = (negotiate(team, inputs).commit - 1).square().mean()
        ours.step(loss, ours.gradient(loss), 0.003)
        theirs.zero_grad()
        (negotiate(twin, inputs).commit - 1).square().mean().backward()
        theirs.step()
    torch.testing.assert_close(negotiate(team, inputs).commit, negotiate(twin, inputs).commit, atol=1e-3, rtol=0)


def test_an_ordinary_layer_belongs_to_no_team_and_is_clipped_whole():
    team = make_team(["red_0", "blue_0"], teams="by-name", rounds=0)
    team.network.ordinary = torch.nn.Linear(1, 2)
    optimiser = Optimiser("policy", team.network, team.groups, max_grad_norm=1.0)
    red, ordinary = team.network.exchange.protocol.proposer.last.bias[0], team.network.ordinary.bias
    optimiser.minimise(0.5 * red + ordinary @ torch.tensor([30.0, 40.0]), 0.0)
    assert optimiser.exp_avg[optimiser.exp_avg > 1e-9].tolist() == pytest.approx([0.05, 0.06, 0.08])


def test_weights_go_on_changing_after_they_have_been_moved_and_frozen_ones_never_do():
    team = make_team(proposer=torch.nn.Linear)
    frozen = team.network.exchange.protocol.proposer.members[0].bias.requires_grad_(False).zero_()
    optimiser = Optimiser("policy", team.network, team.groups, None)
    for _ in range(3):
        for parameter in team.parameters():
            parameter.data = 2 * parameter.data
        before = flat(team)
        optimiser.minimise(negotiate(team, random_inputs(team)).commit.square().sum(), 0.01)
        assert 0.005 < (flat(team) - before).abs().max() < 0.011 and not frozen.any()


@pytest.mark.parametrize("judges_actions", [False, True])
def test_a_pooled_critic_averages_over_live_teammates_only(judges_actions):
    whole, pair = (
        make_team(names, teams="by-name", pooled_critic=True)
        for names in (["a_0", "a_1", "a_2", "b_0"], ["a_0", "a_2"])
    )
    large, small = (Critic(team, team.config, True, judges_actions) for team in (whole, pair))
    small.load_state_dict({name: weight.chunk(2)[0] for name, weight in large.state_dict().items()})
    inputs, actions = random_inputs(whole), torch.randn(5, 4, 2)
    inputs.alive[:, 1] = False
    features = whole.preprocessor(inputs)
    theirs = replace(features, vector=features.vector[:, [0, 2]], alive=features.alive[:, [0, 2]])
    given = (actions, actions[:, [0, 2]]) if judges_actions else (None, None)
    torch.testing.assert_close(large(features, {}, given[0])[:, [0, 2]], small(theirs, {}, given[1]))
