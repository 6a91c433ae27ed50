import numpy as np
import pytest

import marl
from marl.tasks.gait import good_form, running_form
from tests.helpers import BRIEF, Rig, long, make_config
from tests.stage import COMINGS_AND_GOINGS, Stage


def test_a_function_sees_the_next_observation_and_pays_only_those_who_acted():
    rig = Rig(lambda: Stage(COMINGS_AND_GOINGS), copies=1, observation_bonus=lambda seen: seen[..., 1] ** 2 + 1)
    trajectory = rig.collect().trajectory
    np.testing.assert_array_equal(trajectory.bonuses, (np.arange(1, 8)[:, None] ** 2 + 1) * trajectory.inputs.alive)


@pytest.mark.parametrize(
    ("bonus", "complaint"),
    [
        (lambda seen: seen.sum(), r"returned the shape \(\), not \(1, 3\)"),
        (lambda seen: seen[..., 9], "IndexError"),
        (lambda seen: seen.fill(0), "read-only"),
        ("nowhere.py:bonus", "no file nowhere.py"),
        ('{"speed": 1}', "indices and weights"),
    ],
)
def test_a_bonus_that_cannot_work_is_refused_at_the_start(train, tmp_path, bonus, complaint):
    with pytest.raises(marl.UsageError, match=complaint):
        train(Stage, **BRIEF, observation_bonus=bonus)
    assert not list(tmp_path.iterdir())


def test_a_resumed_run_takes_its_function_again_but_no_other_weights(train):
    run = train(Stage, **BRIEF, observation_bonus=lambda seen: seen[..., 0])
    assert marl.resume(run, steps=150, observation_bonus=lambda seen: seen[..., 0]).steps >= 150
    with pytest.raises(marl.UsageError, match="only says where"):
        marl.resume(run, steps=200, observation_bonus={0: 1})
    assert make_config(config=run.path / "config.toml").steps == 150


@pytest.mark.parametrize("walkers", [long(1), 3, 4])
def test_the_walkers_bonus_is_whole_where_they_start_and_fades_as_they_stray(walkers):
    with marl.make_batched("marl/multiwalker-v0", env_kwargs={"n_walkers": walkers, "position_noise": 0}) as env:
        env.reset()
        seen = env.step(np.zeros((1, walkers, 4), np.float32)).observations.repeat(3, 0)
    seen[..., 2], seen[..., [4, 9]], seen[..., [6, 11]] = 0.5, [0.9, 0], [0.5, -0.2]
    running, upright = 1.5 * 1.7, (0.2 + 0.25) / 2  # a thigh is half raised, and a knee half folded
    seen[..., 28] += np.array([0, 0.1, -0.3])[:, None]
    np.testing.assert_allclose(
        good_form(seen), np.repeat([[1], [0.75], [0]], walkers, 1) * running + upright, atol=0.05
    )
    np.testing.assert_allclose(good_form(seen[..., :24]), running + upright, atol=1e-6)  # a walker with no load
    assert not good_form(seen[..., :5]).any()


def test_the_presets_bonus_charges_only_a_slow_walker_for_the_splits():
    seen = np.zeros((3, 1, 24))
    seen[..., [4, 9, 6, 11]] = 0.5, -0.5, 0.2, 0.2  # hips a radian apart, and straight knees: 0.45 for upright
    seen[:, 0, 2] = 0, 0.5, 1
    np.testing.assert_allclose(running_form(seen)[:, 0], [1.0 * -0.55, 3 + 0.5 * -0.55, 15])
