import threading

import gymnasium
import numpy as np
import pettingzoo
import pytest
from gymnasium import spaces

import marl
from marl import UsageError
from marl.envs.actions import ActionLayout, mask_rows, to_flat, to_native
from marl.envs.registry import export_registrations
from tests.stage import COMINGS_AND_GOINGS, Stage

LOPSIDED = spaces.Box(np.float32([[-3, 0.1], [5, -1e-3]]), np.float32([[-1, 0.7], [5, 1e4]]))
SPACES = {
    "lopsided": LOPSIDED,
    "scalar": spaces.Box(0.1, 0.3, (), np.float64),
    "whole": spaces.Box(-2, 5, (2,), np.int32),
    "discrete": spaces.Discrete(4, start=-7),
    "multi": spaces.MultiDiscrete([[2, 5], [3, 1]], start=[[1, -2], [0, 9]]),
    "binary": spaces.MultiBinary([2, 2]),
    "nested": spaces.Dict(z=spaces.Discrete(3, start=2), a=spaces.Tuple([LOPSIDED, spaces.MultiBinary(2)])),
}


def test_every_encoded_action_becomes_a_member_of_its_space_and_reaches_its_bounds():
    layout, rng = ActionLayout(list(SPACES.values())), np.random.default_rng(0)
    continuous = rng.uniform(-2, 2, (300, len(SPACES), layout.continuous)).clip(-1, 1)
    scores = rng.random((300, *layout.exists.shape)) * layout.exists
    flat = layout.to_flat(np.concatenate([continuous, scores.reshape(300, len(SPACES), -1)], -1))
    for agent, space in enumerate(SPACES.values()):
        natives = [to_native(space, row) for row in flat[:, agent]]
        assert all(space.contains(native) for native in natives)
        values = np.array([to_flat(space, native) for native in natives])
        np.testing.assert_allclose(values.min(0), layout.low[agent, : values.shape[1]], atol=1e-6)
        np.testing.assert_allclose(values.max(0), layout.high[agent, : values.shape[1]], atol=1e-6)


def test_an_encoded_action_by_hand():
    layout = ActionLayout([spaces.Tuple([spaces.Discrete(3, start=5), spaces.Box(2, 10, (1,))])])
    assert layout.to_flat(np.array([[[0.5, 0, 0, 1]]])).tolist() == [[[7, 8]]]


@pytest.mark.parametrize(
    ("space", "mask", "expected"),
    [
        (spaces.Discrete(3), [1, 0, 1], [[1, 0, 1]]),
        (spaces.MultiDiscrete([2, 3]), (np.array([0, 1]), np.array([1, 1, 0])), [[0, 1], [1, 1, 0]]),
        (spaces.MultiDiscrete([2, 3]), np.array([0, 1, 1, 1, 0]), [[0, 1], [1, 1, 0]]),
        (spaces.MultiBinary(3), np.array([0, 1, 2]), [[1, 0], [0, 1], [1, 1]]),
        (
            spaces.Dict(a=LOPSIDED, b=spaces.Discrete(2), c=spaces.Discrete(2)),
            {"c": [0, 1]},
            [[1, 1], [0, 1]],
        ),
        (spaces.Tuple([spaces.Discrete(2), LOPSIDED]), (np.array([1, 0]), None), [[1, 0]]),
    ],
)
def test_masks_in_gymnasiums_forms(space, mask, expected):
    assert [row.tolist() for row in mask_rows(space, mask)] == expected


def test_a_batch_reports_comings_and_goings_and_resets_itself():
    batch = marl.make_batched(lambda: Stage(COMINGS_AND_GOINGS), copies=2)
    steps = [batch.reset()] + [batch.step(np.zeros((2, 4, 2), np.float32)) for _ in range(7)]

    def who(field):
        return ["".join(np.array(list("abcd"))[getattr(step, field)[1]]) for step in steps]

    assert who("alive") == ["ab", "b", "bc", "bc", "c", "c", "cd", "ab"]
    assert who("terminated") == ["", "a", "", "", "", "", "", "c"]
    assert who("truncated") == ["", "", "", "", "b", "", "", "d"]
    assert steps[2].rewards[0].tolist() == [0, 21, 0, 0]  # c has only just joined
    assert steps[7].ended.all() and not steps[6].ended.any()
    assert steps[7].final_observations[0, :, 1].tolist() == [0, 0, 7, 7]
    assert steps[7].observations[0, 0, 0] != steps[6].observations[0, 2, 0] and not steps[7].observations[..., 1].any()


def test_each_copy_has_its_own_repeatable_seeds():
    def tags(copies, seed):
        batch = marl.make_batched(Stage, copies, seed)
        return np.array([batch.reset().observations[:, 0, 0] for _ in range(3)])

    np.testing.assert_array_equal(tags(2, 5), tags(4, 5)[:, :2])
    assert len(np.unique([tags(4, 5), tags(4, 6)])) == 24


def test_a_gymnasium_environment_is_one_agent_with_its_own_dynamics():
    batch, reference = marl.make_batched("Pendulum-v1"), gymnasium.make("Pendulum-v1")
    cosine, sine, speed = batch.reset().observations[0, 0]
    reference.reset()
    reference.unwrapped.state = np.array([np.arctan2(sine, cosine), speed])
    observation, reward, *_ = reference.step(np.float32([1.5]))
    step = batch.step(np.float32([[[1.5]]]))
    assert [*step.observations[0, 0], step.rewards[0, 0]] == pytest.approx([*observation, reward], abs=1e-5)


class Seeing(gymnasium.Env):
    def __init__(self, space, observation=None):
        self.observation_space, self.action_space, self.observation = space, spaces.Discrete(2), observation

    def reset(self, seed=None, options=None):
        return self.observation, {}


@pytest.mark.parametrize("order", [1, -1])
def test_observations_flatten_the_same_whatever_the_order_of_keys(order):
    parts = [
        ("a", spaces.Discrete(3, start=4)),
        ("b", spaces.Tuple([spaces.Box(0, 9, (2, 1)), spaces.MultiBinary(1)])),
    ]
    batch = marl.make_batched(lambda: Seeing(spaces.Dict(parts[::order]), {"b": ([[7], [8]], [1]), "a": 5}))
    assert batch.reset().observations.tolist() == [[[0, 1, 0, 7, 8, 1]]]


SHARED = Stage()


@pytest.mark.parametrize(
    ("env", "complaint"),
    [
        (lambda: Stage(actions=spaces.Box(-np.inf, 1, (1,))), "actions of a are unbounded. Give"),
        (lambda: Stage(actions=spaces.Tuple([spaces.Box(0, np.finfo("f").max, (1,))])), "unbounded"),
        (lambda: Stage(actions=spaces.Text(4)), "Text, which is not supported. Express"),
        (lambda: Seeing(spaces.Sequence(spaces.Discrete(2))), "Sequence, which is not supported"),
        (
            lambda: Seeing(spaces.Box(0, 255, (210, 160, 3))),
            "100,800 values to flatten, and the limit is 50,000. Shrink",
        ),
        (lambda: Seeing(spaces.Box(0, 1, (3,)), np.zeros(2)), "does not fit its space.*2 values, not 3"),
        (lambda: Seeing(spaces.Discrete(3), -1), r"-1 is not in Discrete\(3\)"),
        (lambda: Seeing(spaces.MultiDiscrete([3, 3]), [3, 2]), "is not in MultiDiscrete"),
        (lambda: Stage(actions=spaces.Discrete(3, start=20_000_001)), "Start them near zero"),
        (lambda: SHARED, "same environment twice"),
        (lambda: None, "returned a NoneType"),
        (SHARED, "a function that makes one"),
        ("multiwalker_v9", "Did you mean sisl/multiwalker-v10"),
        ("pettingzoo.mpe.simple_spread_v3", "Did you mean mpe/simple_spread-v4"),
        ("CartPol-v1", "Did you mean CartPole-v1"),
        ("marl/rendevous-v0", "Did you mean marl/rendezvous-v0"),
        ("envs/meat.py:make_env", "no file envs/meat.py. Did you mean envs/meet.py"),
        ("envs/meet.py:make", "Did you mean make_env"),
        ("envs/meet.py", "Name the function"),
        ("no_such_module:make", "No module named"),
    ],
)
def test_what_cannot_work_is_refused_with_a_way_out(env, complaint):
    with pytest.raises(UsageError, match=complaint):
        marl.make_batched(env, copies=2).reset()


@pytest.mark.parametrize(
    ("actions", "complaint"),
    [
        (np.zeros((1, 2)), r"\(1, 2, 1\), not \(1, 2\)"),
        ([[[0], [2]]], "agent_1 in copy 0 is not in"),
        ([[[0.5], [0]]], "agent_0"),
    ],
)
def test_bad_actions_are_refused(actions, complaint):
    batch = marl.make_batched("marl/recall-v0")
    batch.reset()
    with pytest.raises(UsageError, match=complaint):
        batch.step(actions)


def test_a_mask_that_allows_nothing_is_an_error():
    with pytest.raises(UsageError, match="mask of a allows no action"):
        marl.make_batched(lambda: Stage(actions=spaces.Discrete(1), masks="info")).reset()


@pytest.mark.parametrize("draw", [False, True])
def test_a_factory_gets_render_mode_only_when_frames_are_wanted(draw):
    given = []
    marl.make_batched(lambda **kwargs: given.append(kwargs) or Stage(), draw=draw)
    assert given == [{"render_mode": "rgb_array"} if draw else {}]


def test_a_factory_that_fails_with_a_render_mode_is_called_without_and_the_cause_is_told_once(capsys):
    def make(render_mode=None):
        if render_mode:
            raise OSError("no screen for a factory")
        return Stage()

    marl.make_batched(make, copies=2, draw=True).reset()
    assert capsys.readouterr().err.count("it raised OSError: no screen for a factory") == 1


def test_an_id_that_cannot_be_pickled_is_not_sent_to_workers(monkeypatch):
    lock = threading.Lock()
    monkeypatch.setitem(gymnasium.registry, "Locked-v0", gymnasium.envs.registration.EnvSpec("Locked-v0", lambda: lock))
    sent = export_registrations()[0]
    assert "CartPole-v1" in sent and "Locked-v0" not in sent


def test_closing_one_pygame_environment_leaves_the_others_drawing():
    with marl.make_batched("mpe/simple_reference-v3", draw=True) as kept:
        kept.reset()
        before = kept.render()
        with marl.make_batched("mpe/simple_reference-v3", draw=True) as other:
            other.reset()
            other.render()
        assert before.std() > 0
        np.testing.assert_array_equal(kept.render(), before)


def test_the_legs_drive_one_body_and_each_sees_only_its_own_joints():
    legs, whole = pettingzoo.make("parallel", "marl/bipedal-legs-v0"), gymnasium.make("BipedalWalker-v3")
    legs.reset(seed=3)
    whole.reset(seed=3)
    for action in np.random.default_rng(0).uniform(-1, 1, (10, 4)).astype(np.float32):
        seen, rewards, *_ = legs.step({"leg_0": action[:2], "leg_1": action[2:]})
        observation, reward, *_ = whole.step(action)
        assert seen["leg_0"].tolist() == np.delete(observation, range(9, 14)).tolist()
        assert seen["leg_1"].tolist() == np.delete(observation, range(4, 9)).tolist()
        assert rewards == {"leg_0": reward, "leg_1": reward}


def test_a_body_must_be_split_without_overlap():
    with pytest.raises(UsageError, match="each index from 0 to 0 to one agent"):
        marl.split_body(gymnasium.make("Pendulum-v1"), observations={"a": [0], "b": [1]}, actions={"a": [0], "b": [0]})


@pytest.mark.parametrize(
    ("spoil", "complaint"),
    [
        (lambda r: r[:4], "five dicts"),
        (lambda r: (r[0], 1.0, *r[2:]), "five dicts"),
        (lambda r: (r[0], {0: 1}, *r[2:]), "by agent"),
    ],
)
def test_a_malformed_step_is_named(spoil, complaint):
    class Spoiled(Stage):
        def step(self, actions):
            return spoil(super().step(actions))

    batch = marl.make_batched(Spoiled)
    batch.reset()
    with pytest.raises(UsageError, match=complaint):
        batch.step(np.zeros((1, 3, 2)))
