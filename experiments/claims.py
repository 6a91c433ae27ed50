"""The small measurements of claims and of twins, on one core.

python experiments/claims.py assignment | twins [--seeds 1 2 3]
python experiments/claims.py radio --run RUN      a run of marl/paths-v0
"""

import argparse
import collections
import tempfile

import numpy as np
import pettingzoo
import torch
from gymnasium import spaces

import marl

QUIET = {"quiet": True, "gifs": False}
LOSSES = (0.05, 0.2)


class Volunteers(marl.VectorEnv):
    """Three twins are paid 1 if exactly one of them acts."""

    possible_agents = ("a", "b", "c")

    def observation_space(self, agent):
        return spaces.Box(0, 1, (1,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def setup(self, copies):
        self.seen = np.ones((copies, 3, 1), np.float32)

    def reset(self, copies, seeds):
        return self.seen, {}

    def step(self, actions):
        paid = (sum(actions.values()) == 1).astype(float)
        return self.seen, dict.fromkeys(actions, paid), True, False, {}


def assignment(seed, folder):
    run = marl.train("marl/assignment-v0", minutes=1, seed=seed, out=folder, **QUIET)
    for kwargs, rounds in [({}, None), ({}, 16), ({"n_agents": 32}, None), ({"n_agents": 16, "jobs": 8}, None)]:
        result = marl.evaluate(run, env_kwargs=kwargs, rounds=rounds)
        print(f"seed {seed}, {kwargs}, rounds {rounds}: {result['mean_return'] / result['info']['best']['final']:.1%}")


def twins(seed, folder):
    """Greedy play, with default settings. Each of the loader's seeds gives the twins other private inputs."""
    run = marl.train(Volunteers, steps=50_000, seed=seed, out=folder, **QUIET)
    seen = dict.fromkeys(Volunteers.possible_agents, np.ones(1, np.float32))
    successes = []
    for luck in range(10):
        policy = marl.load_policy(run, seed=luck)
        for _ in range(50):  # a first step each time, but with the sequence of private inputs moving on
            successes.append(sum(policy.act(seen, dict.fromkeys(seen, 0), deterministic=True).values()) == 1)
            policy._carry.history.filled.zero_()
    print(f"seed {seed}: exactly one twin acts {np.mean(successes):.1%} of the time")


def radio(run):
    """As a team, an offer is lost for all its listeners at once. Apart, it is lost for each on its own."""
    env = pettingzoo.make("parallel", "marl/paths-v0", agents=16, steps=250)
    agents = {name: marl.load_agent(run, name, agents=env.possible_agents) for name in env.possible_agents}
    for loss in (0, *LOSSES):
        result = marl.evaluate(run, drop_rate=loss, episodes=16)
        goals = result["info"]["goals_per_step"]["final"]
        clashes = round(16 * result["clashes"])
        print(f"a team at {loss:.0%}: {clashes} clashes in {16 * 256 * 64:,} decisions; {goals:.2f} goals a step")
    for loss in LOSSES:
        clashes = sum(clashes_apart(env, agents, loss, seed) for seed in range(2))
        print(f"apart at {loss:.0%}: {clashes} clashes in {2 * 250 * 16:,} decisions")


def clashes_apart(env, agents, loss, seed):
    rng = np.random.default_rng(seed)
    observations, _ = env.reset(seed=seed)
    clashes = 0
    while env.agents:
        offers = {name: agent.propose(observations[name]) for name, agent in agents.items()}
        for _ in range(agents["robot_0"].rounds):
            offers = {
                name: agent.revise({sender: offer for sender, offer in offers.items() if rng.random() >= loss})
                for name, agent in agents.items()
            }
        actions = {name: agent.commit() for name, agent in agents.items()}
        taken = collections.Counter(each for name in actions for each in observations[name]["claims"][actions[name]])
        clashes += sum(count - 1 for resource, count in taken.items() if resource >= 0)
        observations = env.step(actions)[0]
    return clashes


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("task", choices=["assignment", "twins", "radio"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--run")
    given = parser.parse_args()
    torch.set_num_threads(1)
    if given.task == "radio":
        radio(given.run)
    else:
        for seed in given.seeds:
            with tempfile.TemporaryDirectory() as folder:
                {"assignment": assignment, "twins": twins}[given.task](seed, f"{folder}/run")
