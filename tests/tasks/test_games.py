import collections
import itertools
import re
from math import comb

import numpy as np
import pettingzoo
import pytest
from pettingzoo.test import parallel_api_test, parallel_seed_test

import marl
from marl.envs.builtins import BUILTINS, GAMES


def mean_reward(game, strategy, steps=10):
    """`strategy` maps [copy, agent] observations, last actions and last rewards to actions."""
    batch = marl.make_batched(game, copies=2000)
    step, total = batch.reset(), 0
    actions = np.zeros_like(step.rewards)
    for _ in range(steps):
        actions = strategy(step.observations[..., 0], actions, step.rewards) + np.zeros_like(actions)
        step = batch.step(actions[..., None])
        total += step.rewards.mean()
    assert step.ended.all()
    return total / steps


@pytest.mark.parametrize(
    ("game", "strategy", "expected"),
    [
        ("rendezvous", lambda seen, *_: seen / 2, -1 / 12),
        ("rendezvous", lambda seen, *_: seen.mean(1, keepdims=True), 0),
        ("relay", lambda seen, *_: seen, -3 / 12),
        ("relay", lambda seen, *_: seen[:, :1] * [1, 1, 1, 0], -1 / 12),
        ("levers", lambda seen, *_: seen // 100, 1 - comb(400, 5) / comb(500, 5)),
        ("levers", lambda seen, *_: (seen[..., None] > seen[:, None]).sum(-1), 1),
        ("recall", lambda seen, *_: seen, 0.5),
        ("recall", lambda _, actions, rewards: np.where(rewards, actions, 1 - actions), 0.95),
    ],
)
def test_the_known_strategies_get_the_known_scores(game, strategy, expected):
    exact = expected in (0, 1)
    tolerance = 1e-6 if exact else 0.02 if game == "recall" else 0.004
    assert mean_reward(f"marl/{game}-v0", strategy) == pytest.approx(expected, abs=tolerance)


@pytest.mark.parametrize(("memory", "expected"), [(5, 1), (4, 0.5)])
def test_the_cue_pays_only_those_who_remember_it_for_five_steps(memory, expected):
    past = collections.deque(maxlen=memory + 1)
    score = 6 * mean_reward("marl/delayed-cue-v0", lambda seen, *_: past.append(seen) or sum(past) > 0, steps=6)
    assert score == pytest.approx(expected, abs=0.025)


def test_assignment_pays_a_job_that_one_agent_took_and_knows_the_best():
    env = pettingzoo.make("parallel", "marl/assignment-v0", n_agents=4, jobs=3)
    values = np.array([own["options"][:, 0] for own in env.reset(seed=0)[0].values()])
    _, rewards, _, _, infos = env.step(dict(zip(env.agents, [2, 3, 3, 0], strict=True)))
    assert list(rewards.values()) == [values[0, 2], 0, 0, 0]
    best = max(values[range(4), jobs].mean() for jobs in itertools.permutations(range(4)))
    assert infos["agent_0"]["best"] == pytest.approx(best)


@pytest.mark.parametrize(
    ("game", "actions", "rewards"),
    [
        ("dilemma", [[0, 0], [0, 1], [1, 1]], [[-2, -2], [0, -3], [-1, -1]]),
        ("stag-hunt", [[0, 0], [0, 1], [1, 1]], [[3, 3], [3, 0], [4, 4]]),
        ("pennies", [[0, 0], [0, 1], [1, 1]], [[1, -1], [-1, 1], [1, -1]]),
        ("pollution", [[0, 1], [1, 0]], [[0, -3], [-1, 0]]),
        ("public-goods", [[1, 1, 1, 1], [0, 1, 1, 1]], [[0.5] * 4, [1.125, 0.125, 0.125, 0.125]]),
    ],
)
def test_the_games_of_one_step_pay_as_their_tables_say(game, actions, rewards):
    batch = marl.make_batched(f"marl/{game}-v0", copies=len(actions))
    batch.reset()
    step = batch.step(np.array(actions)[..., None])
    assert step.rewards.tolist() == rewards and step.terminated.all()


@pytest.mark.parametrize(("catch", "length", "total"), [(1, 20, 20), (3, 3, 3 + 3 + 2.4 * 1.2 / 4)])
def test_the_commons_bears_one_fish_each_and_is_soon_exhausted_by_three(catch, length, total):
    env = pettingzoo.make("parallel", "marl/commons-v0")
    env.reset(seed=0)
    paid = []
    while env.agents:
        paid.append(env.step(dict.fromkeys(env.agents, catch))[1]["boat_0"])
    assert (len(paid), sum(paid)) == (length, pytest.approx(total))


def test_a_coin_pays_whoever_steps_on_it_and_costs_its_owner_if_that_is_the_other():
    batch = marl.make_batched("marl/coins-v0", copies=300)
    rng = np.random.default_rng(0)
    step = batch.reset()
    for _ in range(5):
        seen = step.observations
        actions = rng.integers(4, size=(300, 2))
        takes = seen[..., 9:18].argmax(2) == np.array([6, 3, 2, 1])[actions]  # up, down, left, right, wrapping round
        step = batch.step(actions[..., None])
        assert (seen[..., 18].sum(1) == 1).all() and not seen[..., 9].any()
        np.testing.assert_equal(step.rewards, takes - 2 * seen[..., 18] * takes[:, ::-1])
    assert set(step.rewards.ravel()) == {-2, -1, 0, 1}


# PettingZoo's tests forbid a name to be used again, as the junction's rules ask, and know nothing of waiting.
@pytest.mark.parametrize("name", [name for name in BUILTINS if not re.search("junction|bargain|issues|no-deal", name)])
def test_built_ins_are_ordinary_pettingzoo_environments(name):
    few = {"agents": 4} if name == "marl/paths-v0" else {}
    parallel_api_test(pettingzoo.make("parallel", name, **few), num_cycles=50)
    parallel_seed_test(lambda: pettingzoo.make("parallel", name, **few), num_cycles=50)


@pytest.mark.parametrize("name", GAMES)
def test_a_game_draws_the_move_that_was_made(name):
    pictures = []
    for action in (0, 1):
        batch = marl.make_batched(name, draw=True)
        batch.begin(batch.everyone)
        for _ in range(5 if re.search("junction|spread|tag-|reference", name) else 1):  # these start slowly
            batch.advance(batch.everyone, np.full((1, len(batch.spec.agents), 1), action, np.float32))
        pictures.append(batch.render())
    assert pictures[0].dtype == np.uint8 and (pictures[0] != pictures[1]).any()


@pytest.mark.parametrize(
    ("kwargs", "complaint"), [({"agents": 3}, "Did you mean n_agents"), ({"n_agents": 1}, "at least 2")]
)
def test_bad_arguments_are_refused_by_name(kwargs, complaint):
    with pytest.raises(marl.UsageError, match=complaint):
        marl.make_batched("marl/relay-v0", env_kwargs=kwargs)
