"""What the default settings reach on Pendulum and CartPole: python experiments/classic_control.py"""

import tempfile

import gymnasium
import numpy as np

import marl

TASKS = {"Pendulum-v1": "ddpg", "CartPole-v1": "ppo"}
SEEDS = [0, 1, 2]
EPISODES = 100


def play(policy, env, seed):
    policy.reset()
    (observation, _), rewards, total, done = env.reset(seed=seed), None, 0.0, False
    while not done:
        action = policy.act({"agent_0": observation}, rewards)["agent_0"]
        observation, reward, terminated, truncated, _ = env.step(action)
        rewards, total, done = {"agent_0": reward}, total + reward, terminated or truncated
    return total


if __name__ == "__main__":
    for task, algo in TASKS.items():
        for seed in SEEDS:
            with tempfile.TemporaryDirectory() as out:
                run = marl.train(task, algo=algo, seed=seed, out=out, quiet=True, gifs=False)
                policy, env = marl.load_policy(run), gymnasium.make(task)
            score = np.mean([play(policy, env, episode) for episode in range(EPISODES)])
            print(f"{task} {algo} seed {seed}: {score:.1f} after {run.steps:,} steps", flush=True)
