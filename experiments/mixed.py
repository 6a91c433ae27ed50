"""How near rivals end to a mixed equilibrium, with PPO's defaults between rivals and with those of a team.

python experiments/mixed.py --seeds 11 12 13 14 15
"""

import argparse
import tempfile
from typing import Any

import numpy as np
from gymnasium import spaces

import marl

PENNIES = np.array([[1, -1], [-1, 1]])
WEIGHTED = np.array([[0, -1, 2], [1, 0, -1], [-2, 1, 0]])
GAMES = {  # each is [player, the row's choice, the column's]
    "matching pennies": np.stack([PENNIES, -PENNIES]),
    "weighted rock, paper, scissors": np.stack([WEIGHTED, -WEIGHTED]),
    "inspection": np.array([[[1, 1], [0, 2]], [[0, 1], [0, -2]]]),
}
SETTINGS = {"algo": "ppo", "teams": "each", "copies": 200, "rounds": 0, "quiet": True, "gifs": False}
AS_A_TEAM = {"optimism": 0, "entropy": 0.003, "clip_schedule": "constant"}


class Matrix(marl.VectorEnv):
    """A game of one move each. `payoffs` is [player, the row's choice, the column's choice]."""

    possible_agents = ("row", "column")

    def __init__(self, payoffs: list) -> None:
        self.payoffs = np.array(payoffs, float)

    def setup(self, copies: int) -> None:
        self.blank = np.zeros((copies, 2, 1), np.float32)

    def observation_space(self, agent: str) -> spaces.Space:
        return spaces.Box(0, 1, (1,))

    def action_space(self, agent: str) -> spaces.Space:
        return spaces.Discrete(len(self.payoffs[0]))

    def reset(self, copies: np.ndarray, seeds: np.ndarray) -> tuple:
        return self.blank, {}

    def step(self, actions: dict) -> tuple:
        return self.blank, self.payoffs[:, actions["row"], actions["column"]].T, True, False, {}


def exploitability(game: str, **settings: Any) -> float:
    """The most that either player gains by a best response to the other, as the run plays it."""
    with tempfile.TemporaryDirectory() as folder:
        run = marl.train(Matrix, env_kwargs={"payoffs": GAMES[game].tolist()}, out=folder, **SETTINGS, **settings)
        policy = marl.load_policy(run)
    policy.act({"row": [0.0], "column": [0.0]})
    chances = [np.array(own["proposals"][-1]) for own in policy.trace().values()]
    row, column = (own == own.max() if policy.deterministic else own for own in chances)
    first, second = GAMES[game]
    return max((first @ column).max() - row @ first @ column, (row @ second).max() - row @ second @ column)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[11, 12, 13, 14, 15])
    parser.add_argument("--steps", type=int, default=10_000)
    given = parser.parse_args()
    for game in GAMES:
        for name, settings in (("between rivals", {}), ("as a team", AS_A_TEAM)):
            gains = [exploitability(game, seed=seed, steps=given.steps, **settings) for seed in given.seeds]
            print(f"{game}, defaults {name}: {' '.join(f'{gain:.2f}' for gain in gains)}", flush=True)


if __name__ == "__main__":
    main()
