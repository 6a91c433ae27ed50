import numpy as np
import pytest
import torch
from gymnasium import spaces

from marl.policy.inputs import ActorInput
from tests.helpers import ON_MADDPG, Rig
from tests.stage import COMINGS_AND_GOINGS, Stage

pytestmark = ON_MADDPG

TAG, TIME = 0, 1


@pytest.mark.parametrize(
    ("settings", "shares"),
    [
        ({"reward_split": "own"}, [10, 11, 12, 13]),
        ({"reward_split": "mean"}, [11.5] * 4),
        ({"reward_split": 0.25}, [10.375, 11.125, 11.875, 12.625]),
        ({"reward_split": "mean", "teams": "by-name"}, [11, 12, 11, 12]),
        ({"reward_split": "own", "reward_floor": 12, "reward_scale": 0.1}, [10, 11, 12, 13]),
    ],
)
def test_unequal_rewards_reach_the_right_history(settings, shares):
    cast = dict.fromkeys(["red_0", "blue_0", "red_1", "blue_1"], (0, 2, "truncated"))
    rollout = Rig(lambda: Stage(cast), copies=1, **settings).collect()
    assert rollout.trajectory.inputs.history.rewards[1, :, 0].tolist() == shares
    assert rollout.episodes.returns.tolist() == [[30, 32, 34, 36]]  # raw, whatever the split


def test_the_teams_mean_leaves_out_agents_that_did_not_act():
    trajectory = Rig(lambda: Stage(COMINGS_AND_GOINGS), copies=1, reward_split="mean").collect().trajectory
    assert trajectory.rewards[:3].tolist() == [[10.5, 10.5, 0, 0], [0, 21, 0, 0], [0, 31.5, 31.5, 0]]


def test_histories_hold_an_agents_own_steps_of_this_episode_newest_first():
    trajectory = Rig(lambda: Stage(COMINGS_AND_GOINGS), copies=3, history=3).collect(60).trajectory
    for row, agent in np.argwhere(trajectory.inputs.alive):
        now, history = trajectory.inputs.leaves[0][row, agent], trajectory.inputs.history[row, agent]
        age = int(now[TIME]) - list(COMINGS_AND_GOINGS.values())[agent][0]
        assert history.filled.tolist() == [back < age for back in range(3)]
        assert trajectory.inputs.continues[row, agent] == (age > 0)
        for back in range(1, min(age, 3) + 1):
            time, entry = now[TIME] - back, history[back - 1]
            assert [*entry.leaves[0], *entry.actions, entry.rewards] == [
                now[TAG],
                time,
                agent,
                *trajectory.actions[row - back, agent],
                10 * (time + 1) + agent,
            ]


def test_absent_agents_add_nothing_to_an_episodes_figures():
    cast = {**COMINGS_AND_GOINGS, "never": (99, 99, "terminated")}
    episodes = Rig(lambda: Stage(cast), copies=1).collect().episodes
    assert episodes.returns.tolist() == [[10, 104, 260, 73, 0]]
    assert episodes.mean_returns_of([0, 1, 2, 3]).tolist() == [447 / 4]


def uneven():
    """Episodes of 2 to 9 steps."""

    def reschedule(stage, observations, rewards):
        stage.cast = {"a": (0, 2 + int(8 * stage.tag), "truncated")}

    return Stage({"a": (0, 9, "truncated")}, on_step=reschedule)


def test_whole_episodes_are_whole_and_none_is_dropped():
    rig, tags = Rig(uneven, copies=4), []
    for _ in range(3):
        rollout = rig.collect(30)
        seen = rollout.trajectory.inputs.leaves[0][:, 0]
        assert rollout.steps == len(seen) == rollout.episodes.lengths.sum() >= 30
        for episode in np.split(seen, np.flatnonzero(rollout.trajectory.ended)[:-1] + 1):
            assert episode[:, TIME].tolist() == list(range(2 + int(8 * episode[0, TAG])))
            tags.extend(set(episode[:, TAG]))
    assert len(tags) == len(set(tags))


def test_fragments_have_a_fixed_length_and_carry_on_where_they_stopped():
    rig = Rig(Stage, copies=2)
    first, second = rig.collect(8, whole_episodes=False), rig.collect(8, whole_episodes=False)
    assert first.trajectory.inputs.leaves[0][:, 0, TIME].tolist() == [0, 1, 2, 3] * 2
    assert second.trajectory.inputs.leaves[0][:, 0, TIME].tolist() == [4, 5, 0, 1] * 2
    assert second.next_inputs.leaves[0][:, 0, TIME].tolist() == [6, 2] * 2  # the true last one, then the cut
    assert isinstance(first.next_inputs, ActorInput) and first.next_inputs.history.leaves[0][
        :, 0, 0, TIME
    ].tolist() == [3, 3]


def test_action_repeat_holds_an_action_sums_rewards_and_counts_real_steps():
    stages = []
    rollout = Rig(lambda: stages.append(Stage()) or stages[-1], copies=1, action_repeat=4).collect()
    sent = [actions["a"].tolist() for actions in stages[-1].sent]
    assert sent == [sent[0]] * 4 + [sent[4]] * 2 and sent[0] != sent[4]
    assert rollout.trajectory.rewards[:, 0].tolist() == [100, 110]
    assert rollout.steps == 6


def test_action_repeat_stops_early_when_agents_come_or_go():
    trajectory = Rig(lambda: Stage(COMINGS_AND_GOINGS), copies=1, action_repeat=3).collect().trajectory
    assert trajectory.inputs.leaves[0][..., TIME].max(1).tolist() == [0, 1, 2, 4, 6]


def exploration(**settings):
    """[copy, step] of the noise added to one action."""
    trajectory = Rig(lambda: Stage({"a": (0, 1500, "truncated")}), copies=3, rounds=0, **settings).collect().trajectory
    return (trajectory.samples - np.tanh(trajectory.commits))[:, 0, 0].reshape(3, -1)


@pytest.mark.slow
@pytest.mark.parametrize(("noise", "correlation"), [("gaussian", 0), ("ou", 0.85)])
def test_each_copy_explores_at_its_own_level(noise, correlation):
    added = exploration(noise=noise, noise_min=0.1, noise_max=0.5)
    assert added.std(1) == pytest.approx([0.1, 0.3, 0.5], rel=0.15)
    assert np.corrcoef(added[2, 1:], added[2, :-1])[0, 1] == pytest.approx(correlation, abs=0.06)


def test_warmup_actions_are_uniform_whatever_the_policy():
    space = spaces.Tuple([spaces.Box(-1, 1, (1,)), spaces.Discrete(3)])
    actions = Rig(lambda: Stage(actions=space)).collect(1000, random_steps=10**6).trajectory.actions.reshape(-1, 4)
    assert np.histogram(actions[:, 0], 4, (-1, 1))[0] / len(actions) == pytest.approx([0.25] * 4, abs=0.03)
    assert actions[:, 1:].mean(0) == pytest.approx([1 / 3] * 3, abs=0.03)


def test_random_actions_end_with_the_warmup_even_mid_episode():
    trajectory = Rig(Stage, copies=2, noise_min=0, noise_max=0).collect(random_steps=8).trajectory
    assert (abs(trajectory.samples - np.tanh(trajectory.commits)) < 1e-6).all((1, 2)).tolist() == (
        [False] * 4 + [True] * 2
    ) * 2


def test_an_endless_episode_is_cut_when_the_runs_time_is_up():
    rollout = Rig(lambda: Stage({"a": (0, -1, "")}), copies=2).collect(seconds=-1)
    assert rollout.steps == 2 and rollout.trajectory.needs_bootstrap.all()


def test_an_environment_and_a_bonus_may_use_autograd():
    def slope(*_):
        point = torch.ones((), requires_grad=True)
        return torch.autograd.grad(point**2, point)[0].item()

    rig = Rig(lambda: Stage(on_step=slope), observation_bonus=lambda seen: slope() + 0 * seen[..., 0])
    assert (rig.collect().trajectory.bonuses == 2).all()
