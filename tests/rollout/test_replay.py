from dataclasses import replace

import numpy as np
import pytest

from marl import UsageError
from marl.rollout.replay import Replay, _bytes
from tests.helpers import ON_MADDPG, Rig, assert_same
from tests.stage import COMINGS_AND_GOINGS, STEADY, Stage

pytestmark = ON_MADDPG


def meant(inputs):
    """With zeros in the entries of its history that are not filled."""
    filled = inputs.history.filled
    return replace(inputs, history=inputs.history.map(lambda array: (array.T * filled.T).T))


def moment(inputs):
    """(the episode's tag, the step)"""
    return tuple(inputs.leaves[0][:, :2].max(0))


@pytest.mark.slow
@pytest.mark.parametrize("cast", [STEADY, COMINGS_AND_GOINGS])
@pytest.mark.parametrize(("steps", "whole_episodes"), [(1, True), (1, False), (15, False), (150, True), (150, False)])
@pytest.mark.parametrize("size", [45, 5000])  # one wraps many times, and is shorter than some batches
def test_sampled_transitions_are_those_that_the_agents_lived(cast, steps, whole_episodes, size):
    rig = Rig(lambda: Stage(cast), copies=3, history=3, topology="nearest:1", use_state=True, reward_split=0.5)
    replay, rng, decisions, inputs_at = (
        Replay(rig.spec, size, copies=3, depth=3, n_step=1),
        np.random.default_rng(0),
        {},
        {},
    )
    for _ in range(20 if steps < 100 else 3):
        rollout = rig.collect(steps, whole_episodes)
        replay.add(rollout)
        decisions |= {
            moment(rollout.trajectory.inputs[row]): rollout.trajectory[row]
            for row in range(len(rollout.trajectory.copies))
        }
        for source in (rollout.next_inputs, rollout.trajectory.inputs):
            inputs_at |= {moment(source[row]): source[row] for row in range(len(source.alive))}
        batch = replay.sample(12, rng)
        for sample in (batch[row] for row in range(12)):
            tag, time = moment(sample.inputs)
            decision = decisions[tag, time]
            assert_same(meant(sample.inputs), meant(decision.inputs))
            assert_same(meant(sample.next_inputs), meant(inputs_at[tag, time + 1]))
            np.testing.assert_array_equal(sample.actions, decision.actions)
            np.testing.assert_array_equal(sample.rewards[0], decision.rewards)
            np.testing.assert_array_equal(sample.bootstraps, decision.inputs.alive & ~decision.terminated)


def test_n_step_windows_stop_at_truncations_and_episode_ends():
    rig = Rig(lambda: Stage(COMINGS_AND_GOINGS), copies=1)
    replay = Replay(rig.spec, 100, copies=1, depth=1, n_step=3)
    replay.add(rig.collect(14))
    batch = replay.transitions(np.zeros(7, int), np.arange(7))
    assert batch.next_inputs.leaves[0][..., 1].max(1).tolist() == [3, 4, 4, 4, 7, 7, 7]
    assert batch.counted.sum(1).tolist() == [
        [1, 3, 0, 0], [0, 3, 0, 0], [0, 2, 2, 0], [0, 1, 1, 0], [0, 0, 3, 0], [0, 0, 2, 0], [0, 0, 1, 1],
    ]  # fmt: skip
    assert batch.bootstraps.tolist() == [
        [0, 1, 0, 0], [0, 1, 0, 0], [0, 1, 1, 0], [0, 1, 1, 0], [0, 0, 0, 0], [0, 0, 0, 0], [0, 0, 0, 1],
    ]  # fmt: skip


def test_n_step_windows_stop_at_the_newest_step():
    rig = Rig(Stage, copies=1)
    replay = Replay(rig.spec, 100, copies=1, depth=1, n_step=5)
    replay.add(rig.collect(3, whole_episodes=False))
    batch = replay.transitions(np.zeros(3, int), np.arange(3))
    assert batch.counted[..., 0].sum(1).tolist() == [3, 2, 1] and batch.bootstraps.all()


def test_every_step_is_sampled_equally_often():
    rig = Rig(Stage, copies=2)
    replay = Replay(rig.spec, 100, copies=2, depth=1, n_step=1)
    replay.add(rig.collect(16, whole_episodes=False))
    seen = replay.sample(16_000, np.random.default_rng(0)).inputs.leaves[0][:, 0, :2]
    assert np.unique(seen, axis=0, return_counts=True)[1].tolist() == pytest.approx([1000] * 16, abs=110)


def test_memory_holds_one_observation_a_step_whatever_the_history():
    spec = Rig(Stage).spec
    # For each of 3 agents: 3 observed numbers, 2 actions and a reward as float32, and 4 flags.
    assert {_bytes(Replay(spec, 1000, 1, depth, 1)._rows) for depth in (0, 1, 50)} == {1000 * 3 * (7 * 4 + 4)}


@pytest.mark.parametrize(("size", "complaint"), [(10**13, "GiB is free. Lower --replay-size"), (8, "at least 20")])
def test_a_replay_that_cannot_work_is_refused(size, complaint):
    with pytest.raises(UsageError, match=complaint):
        Replay(Rig(Stage).spec, size, copies=4, depth=1, n_step=1)
