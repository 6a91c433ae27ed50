"""Exports every agent of a run, and plays them in a new environment with only numpy and onnxruntime, a process each.

python experiments/light.py RUN [--episodes 100] [--env-kwargs JSON]

They play the same episodes as the whole team does in torch. Run it on an idle machine, since it also times one agent.
"""

import argparse
import json
import pickle
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pettingzoo
import psutil

import marl
from marl.cli import main
from marl.training.configuring import saved_config

# It answers calls, and keeps the time that the agent itself takes over each decision.
ROBOT = """
import pickle, sys, time
from agent import load
agent, seconds = load(), []
while True:
    method, arguments = pickle.load(sys.stdin.buffer)
    seconds += [0] * (method == "propose")
    start = time.perf_counter()
    answer = (agent.rounds, seconds) if method == "facts" else getattr(agent, method)(*arguments)
    if method in ("propose", "revise", "commit"):
        seconds[-1] += time.perf_counter() - start
    pickle.dump(answer, sys.stdout.buffer)
    sys.stdout.flush()
"""


class Robot:
    def __init__(self, python, folder):
        start = time.perf_counter()
        self.process = subprocess.Popen(
            [python, "-c", ROBOT], cwd=folder, stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        self.rounds, _ = self.call("facts")
        self.seconds_to_start = time.perf_counter() - start

    def call(self, method, *arguments):
        pickle.dump((method, arguments), self.process.stdin)
        self.process.stdin.flush()
        return pickle.load(self.process.stdout)


class Robots:
    """With the interface of a policy."""

    def __init__(self, robots):
        self.robots = robots

    def reset(self):
        self.present = set()

    def act(self, observations, rewards, infos, agents):
        here = {name: self.robots[name] for name in agents}
        for name in here.keys() - self.present:
            here[name].call("reset")
        self.present = set(here)
        told = {name: (observations[name], rewards.get(name), infos[name]) for name in here}
        offers = {name: robot.call("propose", *told[name]) for name, robot in here.items()}
        for _ in range(next(iter(here.values())).rounds):
            offers = {name: robot.call("revise", offers) for name, robot in here.items()}
        return {name: robot.call("commit") for name, robot in here.items()}


def score(env, policy, episodes):
    returns = np.zeros(episodes)
    for seed in range(episodes):
        observations, infos = env.reset(seed=seed)
        policy.reset()
        rewards = {}
        while env.agents:
            observations, rewards, _, _, infos = env.step(
                policy.act(observations, rewards, infos=infos, agents=env.agents)
            )
            returns[seed] += sum(rewards.values()) / len(env.possible_agents)
    return f"{returns.mean():.4f} with a standard error of {returns.std(ddof=1) / episodes**0.5:.2g}"


def compare(run, episodes, kwargs, scratch):
    source, own = saved_config(run).environments[0]
    env = pettingzoo.make("parallel", source, **own | kwargs)
    subprocess.run([sys.executable, "-m", "venv", scratch / "venv"], check=True)
    subprocess.run(
        [python := scratch / "venv/bin/python", "-m", "pip", "install", "-q", "numpy", "onnxruntime"], check=True
    )
    robots = {}
    try:
        for name in env.possible_agents:
            assert main(["export", str(run), str(scratch / name), "--agent", name]) == 0
            robots[name] = Robot(python, scratch / name)
        print(f"The team in torch: {score(env, marl.load_policy(run, agents=env.possible_agents), episodes)}")
        print(f"Its agents apart: {score(env, Robots(robots), episodes)}")
        last = robots[env.possible_agents[-1]]
        milliseconds = 1000 * np.array(last.call("facts")[1])
        megabytes = psutil.Process(last.process.pid).memory_info().rss / 1e6
        print(f"One starts in {last.seconds_to_start:.2f} s, and takes {megabytes:.0f} MB.")
        print("It decides in {:.2f} ms (99th percentile {:.2f}).".format(*np.percentile(milliseconds, [50, 99])))
    finally:
        for robot in robots.values():
            robot.process.kill()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--episodes", type=int, default=100)
    parser.add_argument("--env-kwargs", type=json.loads, default={})
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        compare(given.run, given.episodes, given.env_kwargs, Path(scratch))
