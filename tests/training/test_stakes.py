"""Agents that nobody has put into teams, and whose returns a run's score is made of."""

import itertools
import tomllib

import numpy as np
import pytest

import marl
from marl.viz.report.analysis import in_words
from tests.coins import Blind, Coins, Matrix, plain_loop
from tests.helpers import BRIEF, rows, saved

PPO = {"algo": "ppo", "steps": 1600, "rollout_steps": 200, "rounds": 0, "eval_every": 10**9}


class Tug(Coins):
    """Whoever names its coin takes 1 from the other side."""

    def __init__(self, agents=("a", "b"), upkeep=0.0, quiet_steps=0):
        self.possible_agents, self.upkeep, self.quiet_steps = agents, upkeep, quiet_steps

    def rewards_for(self, actions):
        self.quiet_steps -= 1
        signs = {agent: 1 if agent.startswith("a") else -1 for agent in actions}
        pull = sum(signs[agent] * hit for agent, hit in super().rewards_for(actions).items())
        return {agent: sign * pull * (self.quiet_steps < 0) - self.upkeep for agent, sign in signs.items()}


class Prize(Coins):
    """One of them wins 1: at the end, or in a race as soon as a names its coin."""

    def __init__(self, race=False):
        self.race = race

    def rewards_for(self, actions):
        hits = super().rewards_for(actions)
        if self.race and hits["a"]:
            self.time = self.length
        return {"a": hits["b"] * (self.time >= self.length), "b": (1 - hits["b"]) * (self.time >= self.length)}


def teams_of(run):
    return tomllib.loads((run.path / "config.toml").read_text())["teams"]


@pytest.mark.slow
def test_in_a_zero_sum_game_each_learns_for_itself(train):
    policy = marl.load_policy(train(Tug, **PPO, history=0))
    assert plain_loop(Coins(), policy.act, 30, policy.reset).mean() == 4


def test_one_team_is_always_obeyed_when_it_is_asked_for(train):
    assert teams_of(train(Tug, **BRIEF, teams="one")) == "one"


@pytest.mark.parametrize(
    ("env", "kwargs", "teams"),
    [
        (Tug, {"upkeep": 0.1}, "each"),
        (Tug, {"agents": ["a_0", "b_0", "a_1", "b_1"]}, "by-name"),
        (Tug, {"agents": ["ann", "bob", "amy"]}, {"team_0": ["ann", "amy"], "team_1": ["bob"]}),
        (Prize, {}, "each"),
        ("classic/tictactoe-v3", {}, "each"),
        (Coins, {}, "one"),
        ("marl/trade-v0", {}, "one"),
    ],
)
def test_random_play_shows_who_is_on_which_side(train, env, kwargs, teams):
    assert teams_of(train(env, env_kwargs=kwargs, **BRIEF | {"steps": 40})) == teams


def test_a_race_for_one_prize_could_be_either_and_is_refused_until_the_user_says(train):
    with pytest.raises(marl.UsageError, match=r"always share a return of 1 .* --teams each"):
        train(Prize, env_kwargs={"race": True}, **BRIEF)
    assert train(Prize, env_kwargs={"race": True}, **BRIEF, teams="one").mean_return == 0.5


def test_a_zero_sum_that_shows_only_in_training_stops_the_run(train):
    with pytest.raises(marl.UsageError, match=r"always add up to zero.* --teams each"):
        train(Tug, env_kwargs={"quiet_steps": 210}, **BRIEF | PPO)


@pytest.mark.parametrize("settings", [{"stop_at_score": 1}, {"curriculum": [{"score": 1, "env_kwargs": {}}]}])
def test_nothing_waits_for_a_mean_that_cannot_move(train, settings):
    with pytest.raises(marl.UsageError, match="cannot move between rivals"):
        train(Tug, **BRIEF, **settings)
    assert train(Tug, **BRIEF, **settings, opponent={"b": "random"}).steps


DILEMMA = {"env": Matrix, "env_kwargs": {"payoffs": [[[-1, -3], [0, -2]], [[-1, 0], [-3, -2]]]}}


@pytest.mark.parametrize(
    ("settings", "said"),
    [(DILEMMA, 1), (DILEMMA | {"teams": "one"}, 0), ({"env": "marl/junction-v0"}, 0), ({"env": Coins}, 0)],
)
def test_only_opposed_interests_are_remarked_on(train, capsys, settings, said):
    train(**BRIEF | {"steps": 240, "algo": "ppo"} | settings)
    assert capsys.readouterr().err.count("trained for their sum") == said


class Rent(Blind):
    def rewards_for(self, actions):
        return {"a": 1.0, "b": -1.0}


def test_no_score_averages_over_an_opponent(train):
    run = train(Rent, **BRIEF, teams="each", opponent={"b": "random"}, rounds=1)
    result = marl.evaluate(run, episodes=2)
    scores = [
        run.mean_return,
        result["mean_return"],
        result["score"],
        *result["interval"],
        saved(run, "best")["eval_return"],
    ]
    scores += [rows(run)[-1]["return"], rows(run)[-1]["eval_return"], rows(run, "episodes")[0]["return"]]
    assert scores == [4] * 9 and run.returns_by_team == {"a": 4, "b": -4}
    assert marl.analyse(run, episodes=2)["returns"]["intact"]["mean_return"] == 4


class Spied(Coins):
    """In a zero-sum game between two pairs, a_1 scores by naming the coin that only a_0 sees."""

    possible_agents = ("a_0", "a_1", "b_0")

    def rewards_for(self, actions):
        hit = float(actions["a_1"] == self.coins["a_0"])
        return {"a_0": hit, "a_1": hit, "b_0": -2 * hit}


@pytest.mark.long
def test_analysis_sees_talk_that_the_mean_over_rivals_hides(train):
    run = train(Spied, **PPO | {"rounds": 1, "steps": 4000}, teams="by-name", share_parameters=False, history=0)
    result = marl.analyse(run, episodes=30)
    shuffled = result["returns"]["shuffled"]
    assert result["listens"] and shuffled["change"] == pytest.approx(0, abs=1e-6)
    assert shuffled["by_team"]["a"]["change"] < -1 and "a: muted" in in_words(result)


class Scripted(marl.Callback):
    """Sets how good the policy is before each evaluation, by what its environment pays."""

    def __init__(self, levels):
        self.levels = iter(levels)

    def on_rollout_end(self, training, rollout):
        noise = np.random.default_rng(training.steps).permutation(np.linspace(-1.5, 1.5, 10))
        Lucky.level, Lucky.noise = next(self.levels), itertools.cycle(noise)


class Lucky(Coins):
    """Episodes differ greatly by their seed, and a little by chance."""

    length, level, noise = 1, 0.0, itertools.repeat(0)

    def rewards_for(self, actions):
        return dict.fromkeys(actions, Lucky.level + 100 * self.rng.random() + next(Lucky.noise))


@pytest.mark.parametrize(
    ("levels", "best"),
    [([0, 9, 8.9, 8.8], 4), ([0, 9, 8.9, 5], 3), ([9, 8.8, 8.6, *np.arange(8.4, 5, -0.2)], range(2, 7))],
    ids=["level", "fall", "slow decline"],
)
@pytest.mark.long
def test_the_later_checkpoint_is_the_best_unless_it_is_clearly_below_the_peak(train, levels, best):
    settings = BRIEF | {"algo": "ppo", "rollout_steps": 10, "eval_every": 10, "eval_episodes": 10, "teams": "one"}
    run = train(Lucky, **settings | {"steps": 10 * len(levels)}, eval_deterministic=True, callbacks=[Scripted(levels)])
    assert saved(run, "best")["step"] // 10 in np.atleast_1d(best)


@pytest.mark.long
def test_rivals_reach_a_plateau_only_once_neither_gains(train):
    settings = PPO | {"steps": 4000, "eval_every": 100, "rollout_steps": 100, "epochs": 1, "eval_episodes": 100}
    run = train(Tug, **settings, stop_on_plateau=3, eval_deterministic=False)
    # Their mean is always 0, which would have stopped the run at its fourth evaluation.
    assert run.steps > 600 and saved(run, "best")["step"] == run.steps
    stuck = train(Tug, **settings | {"eval_episodes": 10}, stop_on_plateau=3, policy_lr=1e-12)
    assert stuck.steps < 600
