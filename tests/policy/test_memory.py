"""A recurrent state must be the same wherever it is computed: acting, unrolled by PPO, or burned in from replay."""

import numpy as np
import pytest
import torch
from torch import nn

import marl
from marl.algorithms.ddpg import target_noise
from marl.batches import map_arrays
from marl.policy.memory import GRU
from tests.helpers import BRIEF, ON_MADDPG, Rig, make_team, minibatch_of, negotiate, random_inputs
from tests.stage import COMINGS_AND_GOINGS, STEADY, Stage

pytestmark = ON_MADDPG

GRU_ONLY = {"memory": "gru", "history": 0, "hidden": 8}


@pytest.mark.parametrize("shared", [True, False])
def test_it_is_torchs_gru_and_starts_afresh_where_a_row_does_not_continue(shared):
    ours, inputs, start = (
        GRU(make_team(2, share_parameters=shared).groups, 3, 4),
        torch.randn(6, 5, 2, 3),
        torch.randn(5, 2, 4),
    )
    nn.init.normal_(ours.from_hidden.bias)
    continues = torch.ones(6, 5, 2, dtype=torch.bool)
    continues[4] = False
    hidden = ours(inputs.flatten(0, 1), continues.flatten(0, 1), start, torch.zeros(30, 2).bool()).unflatten(0, (6, 5))
    for agent in range(2):
        theirs = nn.GRU(3, 4)
        parts = [ours.from_input.weight, ours.from_hidden.weight, ours.from_input.bias, ours.from_hidden.bias]
        for parameter, part in zip(theirs.parameters(), parts, strict=True):
            parameter.data = part if shared else part.chunk(2)[agent]
        expected = torch.cat([theirs(inputs[:4, :, agent], start[None, :, agent])[0], theirs(inputs[4:, :, agent])[0]])
        torch.testing.assert_close(hidden[:, :, agent], expected)


def test_a_stateless_actor_carries_nothing():
    rig = Rig(Stage)
    assert rig.collect().trajectory.state == {} and not list(rig.actor.network.encoder.parameters())
    rig.algorithm.take(rig.collect())
    assert next(rig.algorithm.sample(1)).burn_in is None


def test_an_agents_memory_reaches_nobody_but_through_offers():
    team = make_team(3, **GRU_ONLY, rounds=1, topology="line")
    inputs, hidden = random_inputs(team, 1), torch.randn(1, 3, 8)
    noise = team.draw_noise(1, np.random.default_rng(0))
    jacobian = torch.autograd.functional.jacobian(lambda h: team(inputs, {"hidden": h}, noise)[0].commit, hidden)
    assert (jacobian[0, :, :, 0].abs().sum((1, 3)) > 0).tolist() == [[1, 1, 0], [1, 1, 1], [0, 1, 1]]
    inputs.continues[:] = False
    torch.testing.assert_close(team(inputs, {"hidden": hidden}, noise)[0].commit, negotiate(team, inputs).commit)


def moment(inputs, row):
    """(the episode's tag, the step)"""
    return tuple(inputs.leaves[0][row, :, :2].amax(0).tolist())


@torch.no_grad()
def lived(network, preprocessor, trajectory):
    """The state before and after each decision, by a plain loop that starts each agent's life from zeros."""
    before, after, state, inputs = {}, {}, network.initial_state(1), trajectory.inputs.to("cpu")
    for row in range(len(trajectory.copies)):
        fresh = row == 0 or trajectory.ended[row - 1] or trajectory.copies[row] != trajectory.copies[row - 1]
        state = {"hidden": state["hidden"] * (0 if fresh else inputs.alive[row - 1, :, None])}
        features = preprocessor(inputs[row : row + 1])
        features.continues = torch.ones_like(features.continues)
        before[moment(inputs, row)] = state["hidden"][0]
        state = network.states_after(features, state)
        after[moment(inputs, row)] = state["hidden"][0]
    return before, after


def in_fragments(rig, count, steps):
    """Several rollouts, and all their rows by copy."""
    rollouts = [rig.collect(steps, whole_episodes=False) for _ in range(count)]
    joined = marl.Rollout.concatenate(rollouts).trajectory
    return rollouts, joined[np.argsort(joined.copies, kind="stable")]


@pytest.mark.parametrize("cast", [STEADY, COMINGS_AND_GOINGS])
def test_ppo_carries_the_actors_and_the_critics_state_across_fragments(cast):
    rig = Rig(lambda: Stage(cast), **GRU_ONLY, algo="mappo", copies=2)
    rollouts, everything = in_fragments(rig, 5, 8)
    expected = [
        lived(network, rig.actor.preprocessor, everything)[0] for network in (rig.actor.network, rig.algorithm.critic)
    ]
    for rollout in rollouts:
        trajectory = rollout.trajectory.to("cpu")
        batch = rig.algorithm.estimate_advantages(trajectory, rollout.next_inputs.to("cpu"))
        for state, by_moment in zip((batch.state, batch.critic_state), expected, strict=True):
            wanted = torch.stack([by_moment[moment(trajectory.inputs, row)] for row in range(8)])
            torch.testing.assert_close(state["hidden"] * trajectory.inputs.continues[..., None], wanted)


@torch.no_grad()
def test_ppo_bootstraps_from_the_state_after_a_fragments_last_row():
    rig = Rig(Stage, **GRU_ONLY, algo="ppo", copies=1, discount=1, gae_lambda=0, normalise_values=False)
    (first, second), _ = in_fragments(rig, 2, 3)
    returns = rig.algorithm.estimate_advantages(first.trajectory.to("cpu"), first.next_inputs.to("cpu")).returns
    later = rig.algorithm.estimate_advantages(second.trajectory.to("cpu"), second.next_inputs.to("cpu"))
    values = rig.algorithm.critic(later.features, later.critic_state)
    torch.testing.assert_close(returns[-1] - torch.as_tensor(first.rewards[-1]), values[0])


@torch.no_grad()
def test_a_ppo_minibatch_unrolls_its_sequences_to_the_values_of_single_steps():
    rig = Rig(lambda: Stage(COMINGS_AND_GOINGS), **GRU_ONLY, algo="ppo", copies=2)
    rollout, critic = rig.collect(20), rig.algorithm.critic
    batch = rig.algorithm.estimate_advantages(rollout.trajectory.to("cpu"), rollout.next_inputs.to("cpu"))
    sequences = rollout.trajectory.sequences(4)
    assert sequences[[0, 3, 4]].tolist() == [[0, 1, 2, 3], [12, 13, -1, -1], [14, 15, 16, 17]]
    picked = minibatch_of(batch, sequences[[3, 1, 6]])
    expected = critic(batch.features, batch.critic_state)[sequences[[3, 1, 6]].T.ravel()]
    alive = picked.features.alive
    assert alive.any(1).sum() == 10
    torch.testing.assert_close(critic(picked.features, picked.critic_state)[alive], expected[alive])


@pytest.mark.slow
@pytest.mark.parametrize("cast", [STEADY, COMINGS_AND_GOINGS])
@pytest.mark.parametrize(("burn_in", "n_step", "exact"), [(7, 1, True), (7, 3, True), (0, 1, False)])
def test_a_burn_in_as_long_as_an_episode_rebuilds_the_states_that_were_lived(cast, burn_in, n_step, exact):
    rig = Rig(lambda: Stage(cast), **GRU_ONLY, copies=2, burn_in=burn_in, n_step=n_step, sequence_length=4)
    (rollouts, everything), ddpg = in_fragments(rig, 4, 10), rig.algorithm
    for rollout in rollouts:
        ddpg.replay.add(rollout)
    batch, critic = next(ddpg.sample(1)).to("cpu"), ddpg.target_critics[0]
    features, (_, after) = rig.actor.preprocessor(batch.inputs), lived(critic, rig.actor.preprocessor, everything)
    unrolled = critic.states_after(features, ddpg.burned_in(critic, batch.burn_in))["hidden"]
    carried, errors = ddpg.next_state(critic, features, batch.burn_in)["hidden"], []
    for row in np.flatnonzero(batch.inputs.alive.any(1)):
        tag, time = moment(batch.next_inputs, row)
        errors.append((unrolled[row] - after[moment(batch.inputs, row)])[batch.inputs.alive[row]].abs().max())
        errors.append((carried[row] - after[tag, time - 1])[batch.next_inputs.continues[row]].abs().max())
    assert len(errors) > 100 and (max(errors) < 1e-5) == exact


def test_a_recurrent_target_equals_that_of_single_steps_from_the_lived_states():
    rig = Rig(Stage, **GRU_ONLY, copies=1, burn_in=6, sequence_length=4, discount=0.5, reward_scale=1e-3)
    rollout, ddpg = rig.collect(12), rig.algorithm
    ddpg.replay.add(rollout)
    batch, preprocessor = next(ddpg.sample(1)).to("cpu"), rig.actor.preprocessor
    noise = target_noise(rig.actor, len(batch.actions), ddpg.rng, 0).to("cpu")
    targets = ddpg.target_q(batch, preprocessor(batch.inputs), noise, False)
    rows = np.flatnonzero(batch.inputs.alive.any(1))
    networks = [ddpg.target_actor, ddpg.target_critics[0]]
    after = [lived(network, preprocessor, rollout.trajectory)[1] for network in networks]
    states = [{"hidden": torch.stack([own[moment(batch.inputs, row)] for row in rows])} for own in after]
    later = preprocessor(batch.next_inputs.as_if_staying(batch.truncated)[rows])
    actions = networks[0](later, states[0], noise.exchange[rows])[0].commit.tanh()
    torch.testing.assert_close(
        targets[rows], 1e-3 * batch.rewards[rows, 0] + 0.5 * networks[1](later, states[1], actions)
    )


@pytest.mark.parametrize("size", [1000, 24])  # one has wrapped
def test_sequences_hold_every_stored_step_equally_often_and_nothing_else(size):
    rig = Rig(Stage, **GRU_ONLY, copies=2, replay_size=size)
    for _ in range(4):
        rig.algorithm.replay.add(rig.collect(8, whole_episodes=False))
    replay, rng = rig.algorithm.replay, np.random.default_rng(0)
    inputs = replay.sample_sequences(20_000, 4, 2, rng).inputs
    steps, counts = np.unique(inputs.leaves[0][inputs.alive.any(1), 0, :2], axis=0, return_counts=True)
    np.testing.assert_array_equal(steps, np.unique(replay.sample(2000, rng).inputs.leaves[0][:, 0, :2], axis=0))
    assert counts.tolist() == pytest.approx([counts.mean()] * len(counts), rel=0.08)


def test_a_copy_that_waits_for_the_others_starts_its_next_episode_with_no_past():
    def uneven(stage, observations, rewards):
        stage.cast = {"a": (0, 2 + int(40 * stage.tag), "truncated")}

    rig = Rig(lambda: Stage({"a": (0, 99, "truncated")}, on_step=uneven), memory="gru", history=2, copies=4)
    for trajectory in (rig.collect().trajectory for _ in range(3)):
        time = trajectory.inputs.leaves[0][:, 0, 1]
        assert trajectory.inputs.continues[:, 0].tolist() == (time > 0).tolist()
        assert trajectory.inputs.history.filled[:, 0].sum(1).tolist() == time.clip(max=2).tolist()
        expected = lived(rig.actor.network, rig.actor.preprocessor, trajectory)[0]
        inputs, hidden = map_arrays(torch.as_tensor, (trajectory.inputs, trajectory.state["hidden"]))
        wanted = torch.stack([expected[moment(inputs, row)] for row in range(len(time))])
        torch.testing.assert_close(hidden * inputs.continues[..., None], wanted)


def test_machin_cannot_unroll_it_and_says_so(train):
    with pytest.raises(marl.UsageError, match="machin cannot train --memory gru"):
        train(Stage, **BRIEF, memory="gru", backend="machin")
