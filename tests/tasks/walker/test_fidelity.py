"""The simulator against Box2D."""

import functools
import itertools
from collections import Counter

import numpy as np
import pytest

import marl
from marl.envs.builtins import STOCK
from marl.tasks.walker import constants as c
from marl.tasks.walker.obstacles import boxes_in
from tests.tasks.walker.twins import (
    BIPEDAL,
    HARDCORE,
    MULTIWALKER,
    at_random,
    by_heuristic,
    make_stock,
    put,
    read_bodies,
    read_ground,
    step_both,
    velocity_errors,
)

pytestmark = pytest.mark.slow

NOISELESS = {"position_noise": 0, "angle_noise": 0}
FOOT_SENSORS, LIDAR = [8, 13], range(14, 24)
CASES = [(name, actor) for name in (MULTIWALKER, BIPEDAL, HARDCORE) for actor in (at_random, by_heuristic)]


@functools.cache
def both(name, actor):
    return step_both(name, actor, 2000, **NOISELESS if name == MULTIWALKER else {})


def is_faithful(errors):
    return all(np.median(error) < 0.01 and np.percentile(error, 90) < 0.1 for error in errors.values())


@pytest.mark.parametrize(("name", "actor"), CASES)
def test_one_step_gives_each_body_the_velocities_that_box2d_does(name, actor):
    stock, ours, _, _ = both(name, actor)
    errors = velocity_errors(stock, ours)
    median, tail = np.max([np.percentile(error, [50, 90]) for error in errors.values()], axis=0)
    print(f"{name}, {actor.__name__}: the worst body's median is {median:.2g}, and its 90th percentile {tail:.2g}")
    assert len(errors) == (12 if name == MULTIWALKER else 10)
    assert is_faithful(errors), {key: np.percentile(error, [50, 90]) for key, error in errors.items()}


def test_that_measure_notices_motors_that_are_a_tenth_too_weak():
    stock, ours, _, _ = step_both(MULTIWALKER, at_random, 300, strength=0.9)
    assert not is_faithful(velocity_errors(stock, ours))


@pytest.mark.parametrize(("name", "actor"), CASES)
def test_the_same_state_gives_the_same_observations(name, actor):
    stock, _, simulator, _ = both(name, actor)
    kept = simulator.engine.bodies.copy()
    put(simulator, stock.bodies)
    observations, _, _ = simulator.engine.run(simulator.everyone, None)
    put(simulator, kept)
    going = ~stock.terminated.any(1)  # a fallen walker is gone from the state by now
    errors = np.abs(observations - stock.observations)[going]
    # A ray that grazes a corner can go either way.
    assert errors[..., :14].max() < 1e-5 and (errors > 1e-4).mean() < 1e-4
    if name == MULTIWALKER:
        assert (stock.observations[going][..., 14:24] < 0.1).any()  # some rays did stop at a leg


@pytest.mark.parametrize(("name", "actor"), CASES)
def test_one_step_gives_the_same_rewards_endings_and_foot_contacts(name, actor):
    stock, ours, _, acted = both(name, actor)
    assert stock.terminated.any() and (stock.terminated == ours.terminated).all()
    errors = np.abs(stock.rewards - ours.rewards)
    # Among obstacles, legs are wedged more often, and there Box2D's solver is furthest from converging.
    assert np.median(errors) < 1e-3 and np.percentile(errors, 99) < (0.025 if name == HARDCORE else 0.02)
    assert (stock.observations == ours.observations)[acted][:, FOOT_SENSORS].mean() > 0.98


@pytest.mark.parametrize(
    "kwargs",
    [
        {"n_walkers": 2, "shared_reward": False, "forward_reward": 3.0},
        {"n_walkers": 10, "fall_reward": -7.0, "terminate_reward": -31.0},
        {"n_walkers": 5, "terminate_on_fall": False},
        {"n_walkers": 5, "terminate_on_fall": False, "shared_reward": False, "remove_on_fall": False},
        {"terrain_length": 28},  # the load starts past the finishing line
    ],
    ids=str,
)
def test_keyword_arguments_mean_what_they_do_in_the_stock_environment(kwargs):
    steps = 20 if "terrain_length" in kwargs else 500
    stock, ours, _, acted = step_both(MULTIWALKER, at_random, steps, **NOISELESS, **kwargs)
    assert stock.terminated.any() and (stock.terminated == ours.terminated).all(1).mean() > 0.995
    assert np.percentile(np.abs(stock.rewards - ours.rewards)[acted], 99) < 0.05
    assert np.percentile(np.abs(stock.observations - ours.observations)[acted], 90, axis=0).max() < 0.05
    if kwargs.get("terminate_on_fall") is False:
        assert not acted.all()


@pytest.mark.parametrize("name", [MULTIWALKER, BIPEDAL])
def test_an_episode_starts_in_the_stock_pose(name):
    env, simulator = make_stock(name), marl.make_batched(name)
    observations, _ = env.reset(seed=0)
    ours, theirs = (np.delete(seen, LIDAR, 1) for seen in (simulator.reset().observations[0], [*observations.values()]))
    np.testing.assert_allclose(ours, theirs, atol=0.01)
    np.testing.assert_allclose(simulator.engine.bodies[0]["position"][2:], read_bodies(env)["position"][2:], atol=0.01)


def test_the_ground_and_the_sensor_noise_are_as_rough_as_the_stock_ones():
    kwargs = {"position_noise": 0.1, "angle_noise": 0.3}
    env, simulator = make_stock(MULTIWALKER, **kwargs), marl.make_batched(MULTIWALKER, 2000, env_kwargs=kwargs)
    firsts = [(env.reset(seed=seed)[0]["walker_1"], env.unwrapped.env.terrain_y) for seed in range(300)]
    seen, heights = map(np.array, zip(*firsts, strict=True))
    ours = simulator.reset().observations[:, 1]
    np.testing.assert_allclose(ours[:, 24:].std(0), seen[:, 24:].std(0), rtol=0.15)
    np.testing.assert_allclose(ours[:, 24:].std(0), [0.1] * 6 + [0.3], rtol=0.05)

    def roughness(heights):
        slopes = np.diff(heights)[:, c.FLAT_START :]
        return heights.std(), slopes.std(), np.diff(slopes).std(), (slopes == 0).mean()

    np.testing.assert_allclose(roughness(simulator.engine.heights), roughness(heights), rtol=0.04)


def test_that_measure_notices_missing_obstacles():
    stock, _, simulator, _ = both(HARDCORE, at_random)
    assert stock.bodies["rubbing"].any(1).mean() > 0.15  # so they were touched
    bare = marl.make_batched(BIPEDAL, simulator.copies)
    bare.engine.ground[:] = simulator.engine.ground[:, : bare.engine.ground.shape[1]]
    put(bare, stock.bodies)
    errors = np.abs(bare.engine.run(bare.everyone, None)[0] - stock.observations)
    assert (errors[..., LIDAR] > 1e-2).mean() > 0.1


def test_obstacles_are_the_stock_ones_and_as_common():
    def features(heights, boxes):
        """Each box's size with the ground around it, and each stretch between two boxes."""
        boxes = boxes[boxes[:, 1] < 185 * c.EDGE_WIDTH] / c.EDGE_WIDTH
        for (left, right, bottom, top), later in itertools.pairwise(boxes):
            around = heights[round(left) : round(right) + 1] / c.EDGE_WIDTH - top
            yield "box", *np.rint(4 * np.array([right - left, top - bottom, *around])).astype(int).tolist()
            yield "gap", round(later[0] - right)

    env, simulator = make_stock(HARDCORE), marl.make_batched(HARDCORE, 400)
    simulator.reset()
    ours = Counter(each for row in simulator.engine.ground for each in features(row[:200], boxes_in(row, 200)))
    theirs, levels = Counter(), []
    for seed in range(400):
        env.reset(seed=seed)
        heights, *sides = read_ground(env)
        theirs.update(features(heights, boxes_in(np.hstack([np.zeros(401), *sides]), 200)))
        levels.append(heights)
    assert ours.keys() == theirs.keys() and len(ours) > 12
    assert all(abs(ours[kind] - theirs[kind]) < 5 * theirs[kind] ** 0.5 for kind in theirs)
    assert simulator.engine.heights.std() == pytest.approx(np.std(levels), rel=0.06)


def random_episodes(name, count, limit):
    """[episode] of the length and the last reward, which tells a fall from a dropped load and from a time limit."""
    rng, playing = np.random.default_rng(0), np.arange(count)
    lengths, last_rewards = np.zeros((2, count))
    with marl.make_batched(name, count) as batch:
        batch.reset()
        while len(playing) and lengths.max() < limit:
            actions = rng.uniform(-1, 1, (len(playing), len(batch.spec.agents), 4)).astype(np.float32)
            timestep = batch.advance(playing, actions)
            lengths[playing] += 1
            last_rewards[playing] = timestep.rewards.mean(1)
            playing = playing[~timestep.ended]
    return lengths, last_rewards


@pytest.mark.long
@pytest.mark.parametrize("name", [MULTIWALKER, BIPEDAL])
def test_random_episodes_last_as_long_and_end_in_the_same_ways(name):
    def measures(lengths, last_rewards):
        return lengths, lengths < 60, lengths < 80, last_rewards < -50, last_rewards < -101.7

    stock, ours = random_episodes(STOCK[name], 300, limit=200), random_episodes(name, 3000, limit=200)
    for theirs, mine in zip(measures(*stock), measures(*ours), strict=True):
        assert abs(theirs.mean() - mine.mean()) <= 3 * mine.std() * (1 / len(theirs) + 1 / len(mine)) ** 0.5
