"""The games between rivals, with deals and without, at their default settings and on one core.

python experiments/deals.py GAME... [--seeds 1 2 3 4 5] [--alone] [--exploit]
python experiments/deals.py best      the most that agents can earn in the two longer games, by dynamic programming
python experiments/deals.py speed     a step of eight agents with deals, against one without
"""

import argparse
import itertools
import json
import tempfile
import time

import numpy as np
import pettingzoo
import torch

import marl
from marl.tasks.games import coins, commons

QUIET = {"quiet": True, "gifs": False}
PAYMENTS = {"pollution": 4, "coins": 3, "pennies": 2}  # the other games have none
STEPS = 20  # of an episode in the longer games


def play(game, seed, has_deals, exploits):
    settings = {"deals": True, "payments": PAYMENTS.get(game, 0)} if has_deals else {}
    with tempfile.TemporaryDirectory() as folder:
        run = marl.train(f"marl/{game}-v0", seed=seed, out=f"{folder}/run", **settings, **QUIET)
        (report,) = json.loads((run.path / "result.json").read_text())["reports"]
        figures = {
            name: report.get(name) for name in ("mean_return", "returns_by_agent", "deal_rate", "payments_by_agent")
        }
        figures["over_acting_alone"] = {team: own["gain"] for team, own in report.get("over_acting_alone", {}).items()}
        figures["exploit"] = marl.exploit(run)["gains"] if exploits else None
    rounded = json.loads(json.dumps(figures), parse_float=lambda text: round(float(text), 3))
    print(f"{game}, seed {seed}, {'deals' if has_deals else 'alone'}: {rounded}", flush=True)


def best_with_coins():
    """A state is both agents' cells, the coin's, and its owner. Together they gain 1 by its owner's taking it."""
    places = np.stack(np.divmod(np.arange(coins.CELLS), coins.SIDE), -1)
    moved = ((places[:, None] + coins.STEPS) % coins.SIDE @ [coins.SIDE, 1]).T  # [action, cell]
    *cells, coin = np.ogrid[: coins.CELLS, : coins.CELLS, : coins.CELLS]
    is_free = (coin != cells[0]) & (coin != cells[1])

    def with_a_new_coin(values):
        return (values.mean(3) * is_free).sum(2, keepdims=True) / is_free.sum(2, keepdims=True)

    values = np.zeros((*is_free.shape, 2))
    for _ in range(STEPS):
        paid = [1.0 * (cells[owner] == coin) + (1 - coins.LOSS) * (cells[1 - owner] == coin) for owner in (0, 1)]
        arrived = np.where(is_free[..., None], values, np.stack(paid, -1) + with_a_new_coin(values)[..., None])
        values = np.max([arrived[first][:, second] for first, second in itertools.product(moved, moved)], 0)
    return with_a_new_coin(values).mean() / 2


def best_with_fish(boats=4):
    stocks = np.linspace(0, commons.FULL_STOCK * boats, 2401)
    catches = np.arange(boats * commons.MOST_CAUGHT + 1)[:, None]
    values = np.zeros_like(stocks)
    for _ in range(STEPS):
        values = (np.minimum(catches, stocks) + np.interp(commons.GROWTH * (stocks - catches), stocks, values)).max(0)
    return values[-1] / boats


def speed():
    """Both take turns, so that they meet the same machine. `act` is timed once its capture has been compiled."""
    kwargs = {"n_agents": 8}
    observations, _ = pettingzoo.make("parallel", "marl/public-goods-v0", **kwargs).reset(seed=0)
    for name, talk in (("silent rivals", {}), ("rivals that talk", {"talk_across_teams": True})):
        with tempfile.TemporaryDirectory() as folder:
            policies = []
            for deals in ({}, {"deals": True}, {"payments": 1}):
                settings = {"env_kwargs": kwargs, "steps": 1000, "out": f"{folder}/{len(policies)}", **talk, **deals}
                policies.append(marl.load_policy(marl.train("marl/public-goods-v0", **settings, **QUIET)))
        times = np.array([[seconds_to_act(policy, observations) for policy in policies] for _ in range(2000)])[1000:]
        plain, *others = np.median(times, 0)
        ratios = " and ".join(f"{each / plain:.2f}" for each in others)
        print(f"{name}: {1000 * plain:.2f} ms a step; with deals, and with payments too, {ratios} times that")


def seconds_to_act(policy, observations):
    rewards = dict.fromkeys(observations, 0.0)
    start = time.perf_counter()
    policy.act(observations, rewards, deterministic=True)
    return time.perf_counter() - start


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("games", nargs="+")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3, 4, 5])
    parser.add_argument("--alone", action="store_true", help="train without deals")
    parser.add_argument("--exploit", action="store_true")
    given = parser.parse_args()
    torch.set_num_threads(1)
    if given.games == ["best"]:
        print(f"for each agent: coins {best_with_coins():.2f}, commons {best_with_fish():.2f}")
    elif given.games == ["speed"]:
        speed()
    else:
        for game, seed in itertools.product(given.games, given.seeds):
            play(game, seed, not given.alone, given.exploit)
