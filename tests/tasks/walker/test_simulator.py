import copy
import os
import pickle
import shutil
import subprocess
import sys

import numpy as np
import pettingzoo
import pytest

import marl
from marl.envs.builtins import STOCK
from marl.tasks.walker import constants as c
from marl.tasks.walker import drawing
from tests.helpers import BRIEF, ROOT, rows, saved
from tests.tasks.walker.twins import BIPEDAL, MULTIWALKER

pytestmark = pytest.mark.slow

LEGS = "marl/bipedal-legs-fast-v0"


def play(batch, steps, first=0):
    """[step, copy, everything seen]. A copy's actions depend on its index and the step alone."""
    shape, seen = (len(batch.spec.agents), batch.spec.layout.flat_width), []
    for index in range(first, first + steps):
        step = batch.step(np.random.default_rng(index).uniform(-1, 1, (batch.copies, *shape)))
        seen.append(np.dstack([step.observations, step.rewards, step.terminated]).reshape(batch.copies, -1))
    return np.array(seen)


def started(name, copies, seed=0, **kwargs):
    batch = marl.make_batched(name, copies, seed, env_kwargs=kwargs)
    batch.reset()
    return batch


@pytest.mark.parametrize("name", STOCK)
def test_episodes_do_not_depend_on_the_number_of_copies_or_threads(name):
    reference = play(started(name, 70), 200)
    assert reference[:, 0, -1].any() or reference[:, 1:5, -1].any()  # resets are part of it
    for copies, threads in [(1, 1), (5, 2), (33, 1), (33, 3), (70, 2)]:
        np.testing.assert_array_equal(play(started(name, copies, threads=threads), 200), reference[:, :copies])
    assert (play(started(name, 1, seed=1), 200) != reference[:, :1]).any()


@pytest.mark.parametrize("name", STOCK)
def test_a_restored_state_plays_on_exactly(name):
    batch, other = started(name, 20), started(name, 20, seed=9)
    play(batch, 60)
    other.load_state_dict(batch.state_dict())
    np.testing.assert_array_equal(play(other, 150, first=60), play(batch, 150, first=60))
    with pytest.raises(marl.UsageError, match="number of copies"):
        started(name, 3).load_state_dict(batch.state_dict())


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda batch: pickle.loads(pickle.dumps(batch))])
def test_a_copied_environment_plays_on_exactly_and_apart(duplicate):
    batch = started(MULTIWALKER, 20, threads=2)
    play(batch, 30)
    np.testing.assert_array_equal(play(duplicate(batch), 150), play(batch, 150))
    env = pettingzoo.make("parallel", MULTIWALKER)
    np.testing.assert_equal(duplicate(env).reset(seed=1), env.reset(seed=1))


@pytest.mark.parametrize("walkers", [1, 2, 10, c.MAX_WALKERS])
def test_joints_hold_and_nothing_sinks_however_wild_the_actions(walkers):
    batch, rng = started(MULTIWALKER, 16, n_walkers=walkers, terminate_on_fall=False), np.random.default_rng(walkers)
    for index in range(300):
        if index % 7 == 0:
            actions = rng.choice([-1e6, -1, 0, 1], (16, walkers, 4))
        batch.step(actions)
        parts = batch.engine.bodies[:, c.FIRST_HULL :].reshape(16, walkers, c.PARTS)
        parts = parts[parts["present"][..., 0] > 0]
        assert np.linalg.norm(parts["position"][:, [1, 3]] - parts["position"][:, [2, 4]], axis=-1).max() < 1.5
        assert (parts["position"][..., 1] > batch.engine.heights.min() - 0.1)[parts["position"][..., 0] > 1].all()


def test_ten_walkers_take_under_50_kb_a_copy():
    state = started(MULTIWALKER, 4, n_walkers=10).state_dict()
    assert sum(array.nbytes for array in state.values()) / 4 < 50_000


@pytest.mark.parametrize(("name", "limit"), [(MULTIWALKER, "max_cycles"), (BIPEDAL, "max_episode_steps")])
def test_the_time_limit_truncates_on_the_same_step_as_the_stock_one(name, limit):
    for env in (name, STOCK[name]):
        batch = started(env, 1, **{limit: 5})
        steps = [batch.step(np.zeros((1, len(batch.spec.agents), 4))) for _ in range(5)]
        assert [step.truncated.all() for step in steps] == [False] * 4 + [True]
        assert not steps[-1].terminated.any()


def test_the_legs_see_and_move_the_parts_of_the_one_body():
    whole, legs = play(started(BIPEDAL, 3), 100), play(started(LEGS, 3), 100).reshape(100, 3, 2, -1)
    np.testing.assert_array_equal(legs[:, :, 0], np.delete(whole, range(9, 14), -1))
    np.testing.assert_array_equal(legs[:, :, 1], np.delete(whole, range(4, 9), -1))


def test_state_is_the_stock_one():
    envs = [pettingzoo.make("parallel", name, terrain_length=20) for name in (MULTIWALKER, STOCK[MULTIWALKER])]  # flat
    for env in envs:
        env.reset(seed=0)
    np.testing.assert_allclose(envs[0].state(), envs[1].state(), atol=1e-4)


@pytest.mark.parametrize(
    ("name", "kwargs", "complaint"),
    [
        (MULTIWALKER, {"walkers": 4}, "does not support the argument walkers. Did you mean n_walkers"),
        (MULTIWALKER, {"n_walkers": 41}, "n_walkers must be a whole number from 1 to 40"),
        (MULTIWALKER, {"n_walkers": 2.5}, "n_walkers"),
        (MULTIWALKER, {"position_noise": -1}, "position_noise cannot be -1"),
        (MULTIWALKER, {"shared_reward": "no"}, "shared_reward cannot be 'no'"),
        (MULTIWALKER, {"fall_reward": float("nan")}, "fall_reward"),
        (MULTIWALKER, {"threads": 0}, "threads"),
        (BIPEDAL, {"hardcore": 2}, "hardcore must be true or false"),
    ],
)
def test_bad_arguments_are_refused_by_name(name, kwargs, complaint):
    with pytest.raises(marl.UsageError, match=complaint):
        marl.make_batched(name, env_kwargs=kwargs)


@pytest.mark.parametrize("walkers", [2, 3, 10])
def test_a_picture_shows_every_walker_of_the_chosen_copy(walkers):
    batch = started(MULTIWALKER, 2, n_walkers=walkers)
    play(batch, 20)
    picture = batch.render(1)
    assert picture.dtype == np.uint8 and (picture != batch.render(0)).any()
    columns = np.flatnonzero(np.any([(picture == colour).all(-1).any(0) for colour in drawing.COLOURS], 0))
    assert 1 + (np.diff(columns) > 8).sum() == walkers


def test_a_run_on_the_simulator_is_scored_on_the_stock_environment(train, monkeypatch):
    from pettingzoo.sisl.multiwalker.multiwalker_base import MultiWalkerEnv

    monkeypatch.setattr(MultiWalkerEnv, "get_last_rewards", lambda self: dict.fromkeys(range(self.n_walkers), 7.0))
    settings = BRIEF | {"env_kwargs": {"n_walkers": 2, "max_cycles": 6, "threads": 2}, "use_state": True}
    run = train(MULTIWALKER, **settings)
    assert run.mean_return == 6 * 7
    assert rows(run)[-1]["return"] < 10 and saved(run, "best")["eval_return"] < 10
    assert train(MULTIWALKER, **settings, eval_env=MULTIWALKER, eval_env_kwargs=settings["env_kwargs"]).mean_return < 10


@pytest.mark.long
def test_an_install_that_cannot_be_written_to_compiles_once_and_says_so(tmp_path):
    shutil.copytree(ROOT / "marl", tmp_path / "marl", ignore=shutil.ignore_patterns("__pycache__"))
    (tmp_path / "marl/tasks/walker/__pycache__").touch()  # unlike permissions, a file in the way stops root too
    variables = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"}
    variables |= {"HOME": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path / "cache")}
    program = f"import marl; print(marl.__file__, marl.make_batched({BIPEDAL!r}).reset().observations.tolist())"
    first, second = (
        subprocess.run([sys.executable, "-c", program], cwd=tmp_path, env=variables, capture_output=True, text=True)
        for _ in range(2)
    )
    assert first.returncode == 0 and first.stdout.startswith(str(tmp_path)) and first.stdout == second.stdout
    assert "Compiling" in first.stderr and "Compiling" not in second.stderr


def test_a_fallen_walker_is_drawn_where_it_lies():
    def red(picture):
        return int((picture == (0xD9, 0x53, 0x4F)).all(-1).sum())

    with marl.make_batched("marl/multiwalker-v0", draw=True) as batch:
        batch.reset()
        assert red(batch.render()) == 0
        while not batch.advance(batch.everyone, np.ones((1, 3, 4), np.float32)).ended[0]:
            pass
        assert red(batch.render()) > 200
