import json

import numpy as np
import pytest
import torch
from gymnasium import spaces

import marl
from marl.algorithms.prices import Prices
from marl.cli import main
from tests.helpers import BRIEF, ROOT, Rig, long, rows, saved, weights

THROTTLE = f"{ROOT}/envs/throttle.py:Throttle"


class Shortcut(marl.VectorEnv):
    """Action 1 pays 1 and risks 1. Within a limit L on that risk, the best is to take it with the chance L."""

    possible_agents = ("a", "b")

    def __init__(self, toll=0.0):
        self.toll = toll

    def observation_space(self, agent):
        return spaces.Box(0, 1, (1,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def setup(self, copies):
        self.seen = np.ones((copies, 2, 1), np.float32)

    def reset(self, copies, seeds):
        return self.seen, {}

    def step(self, actions):
        infos = {agent: {"risk": own + self.toll, "calm": 1 - own} for agent, own in actions.items()}
        return self.seen, {agent: 1.0 * own for agent, own in actions.items()}, True, False, infos


@pytest.mark.parametrize("algo", ["ppo", "ddpg"])
def test_learning_takes_each_cost_at_its_price(algo):
    """Two steps are held together, and agents share their costs as they do their rewards."""
    settings = {"cost_limit": {"fuel": 1}, "reward_scale": 1, "action_repeat": 2, "reward_split": "mean", "copies": 2}
    rig = Rig(THROTTLE, algo=algo, **settings)
    rollout = rig.collect(20)
    batch = rollout.trajectory
    fuel = np.repeat(2 * (batch.actions[..., 0] ** 2).mean(1, keepdims=True), 2, 1)
    np.testing.assert_allclose(batch.costs[..., 0], fuel, atol=1e-6)
    if algo == "ddpg":
        rig.algorithm.replay.add(rollout)
        batch = rig.algorithm.replay.sample(8, np.random.default_rng(0))
        fuel = 2 * (batch.actions[..., 0] ** 2).mean(1)[:, None, None]
    rig.algorithm.prices.values.fill_(3)
    np.testing.assert_allclose(rig.algorithm.shaped_rewards(batch), batch.rewards - 3 * fuel, atol=1e-5)


@pytest.mark.parametrize("unit", [1e-3, 1e3])
def test_a_price_finds_the_one_that_keeps_the_limit_in_any_units(unit):
    """A team that pays p for each unit runs up 2 / p of them, after a delay."""
    prices = Prices(1, "cpu")
    prices.measure(torch.ones(1, 1), torch.full((1, 1, 1), unit))
    cost = 1.0
    for _ in range(200):
        cost += 0.2 * (2 / (unit * prices.values.item()) - cost)
        prices.follow(np.array([cost / 0.25 - 1]), 1 / 200)
    assert unit * prices.values.item() == pytest.approx(8, rel=0.02)


def test_a_price_settles_for_a_team_that_answers_late_and_steeply():
    prices = Prices(1, "cpu")
    prices.measure(torch.ones(1, 1), torch.ones(1, 1, 1))
    paid = [1.0] * 4  # four of a run's fifty measurements ago
    for _ in range(50):
        prices.follow(np.array([(2 / paid[-4]) ** 2 - 1]), 1 / 50)
        paid.append(prices.values.item())
    assert paid[-10:] == pytest.approx([2] * 10, rel=0.03)


@pytest.mark.parametrize("limit", [0.3, long(0.7), None])
def test_a_policy_mixes_its_choices_to_keep_a_limit(train, seed, limit):
    run = train(Shortcut, steps=30_000 if limit else 8000, rounds=0, cost_limit={"risk": limit} if limit else {})
    risk = marl.evaluate(run, env=Shortcut, episodes=1500)["info"]["risk"]["sum"]
    assert limit - 0.12 < risk <= limit + 0.01 if limit else risk > 0.9


@pytest.mark.long
@pytest.mark.parametrize("algo", ["ppo", "ddpg"])
def test_a_greedy_policy_keeps_its_limit_and_earns_nearly_the_best(train, seed, algo):
    result = marl.evaluate(train(THROTTLE, algo=algo, steps=50_000, cost_limit="fuel=1"), episodes=1000)
    assert result["deterministic"] and 0.88 < result["limits"]["fuel"]["cost"] <= 1.01
    assert result["mean_return"] > 0.9 * (10 / 3) ** 0.5


class Scripted(marl.Callback):
    """Sets the chance of the shortcut before each evaluation."""

    def __init__(self, *chances):
        self.chances = iter(chances)

    def on_rollout_end(self, training, rollout):
        chance = next(self.chances)
        state = training.actor.state_dict()
        (name,) = [name for name in state if name.endswith("proposer.last.bias")]
        state[name.replace("bias", "weight")].zero_()
        state[name].copy_(torch.tensor([1 - chance, chance]).log().view_as(state[name]))


def scripted(train, *chances, **settings):
    sizes = {"steps": 40 * len(chances), "eval_every": 40, "eval_episodes": 100, "policy_lr": 1e-9, "rounds": 0}
    return train(Shortcut, **BRIEF | sizes, eval_deterministic=False, callbacks=[Scripted(*chances)], **settings)


@pytest.mark.parametrize(
    ("settings", "best"),
    [
        ({}, 2),
        ({"cost_limit": "risk=0.5"}, 3),
        ({"best_by": "calm"}, 1),
        ({"best_by": "-risk"}, 1),
        ({"cost_limit": ["risk=0.9", "calm=0.5"]}, 4),
    ],
)
@pytest.mark.usefixtures("learning_unpaid")  # or an unpaid rollout would undo the script
def test_the_best_checkpoint_is_the_best_of_those_that_keep_every_limit(train, settings, best):
    run = scripted(train, 0.02, 0.98, 0.35, 0.7, 0.2, **settings)
    assert saved(run, "best")["step"] == 40 * best and run.keeps_limits


@pytest.mark.charts
def test_if_none_keeps_its_limit_the_run_says_so_first(train, tmp_path, capsys):
    run = scripted(train, 0.9, 0.1, 0.6, cost_limit={"risk": 0.5}, env_kwargs={"toll": 1}, quiet=False)
    assert saved(run, "best")["step"] == 80 and not run.keeps_limits
    assert next(iter(json.loads((run.path / "result.json").read_text()).items())) == ("keeps_limits", False)
    words = "NOT KEPT: risk is 1"
    closing = capsys.readouterr().out.strip().rpartition("\n\n")[2]
    assert words in closing.splitlines()[0] and "No checkpoint kept every limit" in closing
    page = (run.path / "report.html").read_text().partition("</h1>")[2]
    assert words in page[:80] and "An agent&#x27;s risk in an episode" in page

    other = scripted(train, 0.1, 0.1, cost_limit={"risk": 1.5}, env_kwargs={"toll": 1})
    assert main(["report", str(run.path), str(other.path), "--out", str(tmp_path / "both.html")]) == 0
    assert "What a limit on risk costs" in (tmp_path / "both.html").read_text()


@pytest.mark.parametrize("settings", [{"cost_limit": "riks=1"}, {"best_by": "-riks"}])
def test_a_key_that_never_appears_is_refused_with_those_that_do(train, tmp_path, settings):
    with pytest.raises(marl.UsageError, match=r"riks never appeared.*Did you mean risk\? There are: calm, risk\."):
        train(Shortcut, **settings)
    assert not list(tmp_path.iterdir())


def test_a_limit_that_is_not_one_is_refused(train):
    for limit in ("risk", "risk=high", ["risk=1", "risk=2"], "=1"):
        with pytest.raises(marl.UsageError, match="KEY=MAX"):
            train(Shortcut, cost_limit=limit)
    with pytest.raises(marl.UsageError, match="judge one team"):
        train(Shortcut, cost_limit="risk=1", teams="each")


class Interrupting(marl.Callback):
    def on_update_end(self, training, metrics):
        if training.steps >= 120:
            raise KeyboardInterrupt


@pytest.mark.parametrize("algo", ["mappo", long("maddpg")])
def test_a_resumed_run_goes_on_with_its_prices(train, tmp_path, algo):
    settings = BRIEF | {
        "steps": 300,
        "algo": algo,
        "cost_limit": {"delivered": 1},
        "env_kwargs": {"difficulty": "easy"},
    }
    whole = train("marl/junction-v0", **settings)
    with pytest.raises(KeyboardInterrupt):
        train("marl/junction-v0", **settings, callbacks=[Interrupting()])
    resumed = marl.resume(tmp_path / "run1", quiet=True)
    assert torch.equal(weights(whole), weights(resumed)) and any(row.get("price/delivered") for row in rows(whole))
