"""Limits and imitation, with default settings, on one core.

python experiments/shipping.py throttle --algo ppo --limit 1    against the best within that limit
python experiments/shipping.py intersection --limit 0.2         highway-env's, with that limit on crashes, or with none
python experiments/shipping.py highway --limit 0.1              the same, on its highway
python experiments/shipping.py lock [--alone]                   from its teacher; or by reward, in ten times the steps
python experiments/shipping.py mediocre --algo ppo              Pendulum, from a controller that is slow and rough
python experiments/shipping.py minari                           Pendulum, from a dataset of a better controller alone
"""

import argparse
import functools
import os
import tempfile
from pathlib import Path

import gymnasium
import numpy as np

import marl
from marl.runs.logs import read_rows

ENVS = Path(__file__).parents[1] / "envs"
LOCK_STEPS = 5000  # its lessons take 1,000 more


def throttle(train, given):
    run = train(f"{ENVS}/throttle.py:Throttle", algo=given.algo, cost_limit={"fuel": given.limit})
    result = marl.evaluate(run, episodes=2000)
    best = (10 * given.limit / 3) ** 0.5
    cost = result["limits"]["fuel"]["cost"]
    return f"{cost / given.limit:.1%} of the limit, and {result['mean_return'] / best:.1%} of the best return"


def driving(env, config, steps, train, given):
    """With half the usual cars, simulated in 3 steps a second. highway-env's defaults are far slower."""
    limit = {} if given.limit is None else {"crashed": given.limit}
    kwargs = {"config": {"simulation_frequency": 3, **config}}
    run = train(f"highway_env:{env}", env_kwargs=kwargs, cost_limit=limit, steps=steps)
    result = marl.evaluate(run, episodes=400)
    crashes = result["info"]["crashed"]["sum"]
    return f"crashes in {crashes:.1%} of new episodes, and a return of {result['mean_return']:.2f}"


def intersection(train, given):
    return driving("intersection-v2", {"initial_vehicle_count": 5, "spawn_probability": 0.2}, 35_000, train, given)


def highway(train, given):
    """Only speed is paid, for 10 seconds."""
    only_speed = {"collision_reward": 0, "right_lane_reward": 0}
    return driving("highway-fast-v0", {"vehicles_count": 10, "duration": 10, **only_speed}, 20_000, train, given)


def lock(train, given):
    how = {"steps": 10 * (LOCK_STEPS + 1000)} if given.alone else {"imitate": f"{ENVS}/lock.py:teacher"}
    return f"it opens {train(f'{ENVS}/lock.py:Lock', **{'steps': LOCK_STEPS} | how).mean_return:.1%} of locks"


def swing_up(observation, strength):
    """Pumps energy in until the pendulum is near the top, and then balances it."""
    cos, sin, speed = observation
    if cos > 0.85:
        return np.clip([-10 * np.arctan2(sin, cos) - 2 * speed], -2, 2)
    lacking = 15 * (1 - cos) - speed**2 / 2
    return np.clip([lacking * np.sign(speed)], -strength, strength)


def slow_controller(agent, observation):
    return swing_up(observation, strength=0.6)


def mediocre(train, given):
    run = train("Pendulum-v1", algo=given.algo, imitate=slow_controller, steps=30_000, eval_episodes=30)
    scores = [row["mean_return"] for row in read_rows(run.path, "evaluations")]
    teacher = np.mean([played(lambda seen: slow_controller(None, seen), seed)[2].sum() for seed in range(300)])
    ending = marl.evaluate(run, episodes=300)["mean_return"]
    return f"teacher {teacher:.0f}; the pupil's first {scores[0]:.0f}, lowest {min(scores):.0f} and last {ending:.0f}"


def played(act, seed):
    """An episode's observations, actions and rewards."""
    env = gymnasium.make("Pendulum-v1")
    observations, actions, rewards = [env.reset(seed=seed)[0]], [], []
    for _ in range(env.spec.max_episode_steps):
        actions.append(np.float32(act(observations[-1])))
        observation, reward, *_ = env.step(actions[-1])
        observations.append(observation)
        rewards.append(reward)
    return np.array(observations), np.array(actions), np.array(rewards)


def minari(train, given):
    import minari
    from minari.data_collector import EpisodeBuffer

    episodes = [played(lambda seen: swing_up(seen, strength=2), seed) for seed in range(100)]
    last = np.arange(200) == 199
    buffers = [
        EpisodeBuffer(observations=seen, actions=done, rewards=paid, terminations=last & False, truncations=last)
        for seen, done, paid in episodes
    ]
    rng = np.random.default_rng(0)
    random = np.mean([played(lambda seen: rng.uniform(-2, 2, 1), seed)[2].sum() for seed in range(100)])
    recorded = np.mean([paid.sum() for _, _, paid in episodes])
    with tempfile.TemporaryDirectory() as os.environ["MINARI_DATASETS_PATH"]:
        minari.create_dataset_from_buffers("pendulum/controller-v0", buffers, env="Pendulum-v1")
        run = train("Pendulum-v1", imitate="pendulum/controller-v0", steps=0)
    score = marl.evaluate(run, episodes=300)["mean_return"]
    return f"{score:.0f}: {(score - random) / (recorded - random):.1%} of the way from {random:.0f} to {recorded:.0f}"


if __name__ == "__main__":
    tasks = {task.__name__: task for task in (throttle, intersection, highway, lock, mediocre, minari)}
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("task", choices=tasks)
    parser.add_argument("--seeds", type=int, nargs="+", default=[7, 8, 9])
    parser.add_argument("--algo", default="mappo")
    parser.add_argument("--limit", type=float)
    parser.add_argument("--alone", action="store_true")
    given = parser.parse_args()
    for seed in given.seeds:
        with tempfile.TemporaryDirectory() as folder:
            usual = {"seed": seed, "out": f"{folder}/run", "quiet": True, "gifs": False}
            words = tasks[given.task](functools.partial(marl.train, **usual), given)
        print(f"{given.task}, {given.algo}, limit {given.limit}, seed {seed}: {words}", flush=True)
