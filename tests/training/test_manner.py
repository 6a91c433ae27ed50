"""A run finds out whether to play greedily or by sampling, and everything that plays it follows that."""

import json
import shutil

import numpy as np
import pytest
from gymnasium import spaces

import marl
from marl.cli import main
from marl.runs.statistics import Comparison, compare_paired
from marl.training.evaluation import should_sample
from tests.coins import Blind, Coins, Matrix, plain_loop, zero_sum
from tests.helpers import BRIEF, ROOT, long, saved

QUICK = {"algo": "ppo", "steps": 1200, "rollout_steps": 200, "epochs": 4, "rounds": 1, "eval_every": 10**9}
LOWER, SAME, UNCLEAR, HIGHER = Comparison


class Apart(Blind):
    """Twins are paid for choosing differently. Greedy twins earn 0, and sampling ones half of the 4 steps."""

    def rewards_for(self, actions):
        return dict.fromkeys(actions, float(actions["a"] != actions["b"]))


class FarApart(Blind):
    """The same with positions on a line, which samples always part."""

    choices = spaces.Box(-1, 1, (1,))

    def rewards_for(self, actions):
        return dict.fromkeys(actions, float(abs(actions["a"][0] - actions["b"][0])))


class Penalties(Blind):
    """The keeper, b, wins by diving to the side that a shoots at. Both must mix evenly."""

    length = 1

    def rewards_for(self, actions):
        saved = 1.0 if actions["a"] == actions["b"] else -1.0
        return {"a": -saved, "b": saved}


def as_separate_agents(run, env, episodes):
    agents = {name: marl.load_agent(run, name) for name in env.possible_agents}

    def act(observations, rewards):
        offers = {name: agent.propose(observations[name], rewards.get(name)) for name, agent in agents.items()}
        for _ in range(agents["a"].rounds):
            offers = {name: agent.revise(offers) for name, agent in agents.items()}
        return {name: agent.commit() for name, agent in agents.items()}

    return plain_loop(env, act, episodes, lambda: [agent.reset() for agent in agents.values()])


def as_graphs(run, env, episodes, folder):
    """Each agent has a graph, and a session, of its own."""
    import onnxruntime

    sessions, memories = {}, {}
    for name in env.possible_agents:
        assert main(["export", str(run.path), str(folder / f"{name}.onnx"), "--agent", name]) == 0
        sessions[name] = onnxruntime.InferenceSession(folder / f"{name}.onnx")

    def blank(session):
        kinds = {"tensor(bool)": bool, "tensor(float)": np.float32}
        return {each.name: np.full(each.shape, each.name == "masks", kinds[each.type]) for each in session.get_inputs()}

    def act(observations, rewards):
        actions = {}
        for name, session in sessions.items():
            given = {"observations": observations[name][None], "rewards": np.float32([rewards.get(name, 0)])}
            action, memory = session.run(["actions", "next_memory"], blank(session) | given | memories.get(name, {}))
            actions[name], memories[name] = action[0] if env.choices.shape else action.item(), {"memory": memory}
        return actions

    return plain_loop(env, act, episodes, memories.clear)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "settings", "deterministic", "score", "margin"),
    [
        (Coins, {}, True, 4, 0),
        (Apart, {"private_input": False}, False, 2, 0.35),
        (Penalties, {"steps": 6000}, False, 0, 0.35),
    ],
    ids=["greedy", "sampled", "mixed"],
)
def test_every_way_of_playing_a_run_gives_its_score(train, tmp_path, env, settings, deterministic, score, margin):
    run = train(env, **QUICK | settings)
    result, policy = json.loads((run.path / "result.json").read_text()), marl.load_policy(run)
    assert result["deterministic"] is policy.deterministic is deterministic
    table = marl.tournament([run, f"{run.path}:latest"], episodes=100, out=tmp_path / "t.png")["sides"]
    scores = {
        "closing": result["reports"][0]["returns_by_agent"]["a"],
        "eval": marl.evaluate(run)["returns_by_agent"]["a"],
        "policy": plain_loop(env(), policy.act, 100, policy.reset)[:, 0].mean(),
        "agents": as_separate_agents(run, env(), 100)[:, 0].mean(),
        "tournament": next(iter(table.values()))["returns"][0][1],
    }
    assert scores == pytest.approx(dict.fromkeys(scores, score), abs=margin)
    if not deterministic:  # the control: told to be greedy, it does not get that score
        assert abs(marl.evaluate(run, deterministic=True, episodes=2)["returns_by_agent"]["a"] - score) >= 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "settings"), [(Apart, {}), long(FarApart, {}), long(FarApart, {"distribution": "beta"})]
)
@pytest.mark.long
def test_the_graphs_of_twins_sample_and_do_not_draw_alike(train, tmp_path, env, settings):
    run = train(env, **BRIEF | {"eval_episodes": 20}, algo="ppo", rounds=0, **settings)
    expected = marl.evaluate(run, episodes=300)["mean_return"]
    assert expected > 1 and as_graphs(run, env(), 300, tmp_path).mean() == pytest.approx(expected, abs=0.3)


@pytest.mark.parametrize(("env", "algo"), [(FarApart, "ppo"), (Apart, "maddpg"), (Apart, "qmix")])
def test_twins_that_only_samples_part_are_scored_on_samples_unless_the_user_says(train, env, algo):
    settings = BRIEF | {"algo": algo, "eval_episodes": 10, "private_input": False}
    assert train(env, **settings).mean_return > 1 and train(env, **settings, eval_deterministic=True).mean_return == 0


def test_a_run_of_format_2_plays_as_its_config_says_that_it_was_scored(tmp_path):
    for name, deterministic in (("sampled", False), ("radio", True)):
        folder = shutil.copytree(ROOT / f"tests/fixtures/format_2_{name}", tmp_path / name)
        assert marl.load_policy(folder).deterministic is deterministic
        assert marl.evaluate(folder, episodes=2)["deterministic"] is deterministic


@pytest.mark.parametrize("told", [None, True])
def test_an_opponent_plays_as_its_own_run_does(train, told):
    mixing = train(Penalties, **BRIEF, algo="ppo", teams="each", eval_deterministic=False)
    ours = train(Penalties, **BRIEF, algo="ppo", teams="each", eval_deterministic=True, opponent={"b": mixing})
    assert saved(ours, "opponent_0")["deterministic"] is False
    result = marl.evaluate(ours, episodes=30, deterministic=told)
    assert (result["std_return"] > 0.5) == (told is None)


@pytest.mark.parametrize(
    ("gains", "samples"),
    [
        ([HIGHER], True),
        ([UNCLEAR], False),
        ([SAME, SAME], False),
        ([SAME, LOWER], False),
        ([UNCLEAR, LOWER], False),
        ([HIGHER, LOWER], True),
        ([UNCLEAR, SAME], True),
    ],
)
def test_a_lone_team_needs_a_reason_to_sample_and_rivals_a_reason_not_to(gains, samples):
    assert should_sample(gains, may_mix=len(gains) > 1) is samples
    assert should_sample(gains, may_mix=False) is (HIGHER in gains)  # as with rivals whose actions are continuous


def test_a_paired_comparison_sees_through_shared_luck_and_seldom_sees_what_is_not_there():
    rng = np.random.default_rng(0)
    luck = 100 * rng.normal(size=10)
    assert compare_paired(luck + 1 + 0.1 * rng.normal(size=10), np.r_[luck, 1e9]) is HIGHER
    assert compare_paired(luck, luck) is SAME and compare_paired(luck[:1] - 1, luck) is LOWER
    verdicts = [compare_paired(*rng.normal(size=(2, 10))) for _ in range(2000)]
    assert verdicts.count(LOWER) / 2000 == pytest.approx(0.05, abs=0.015)


def most_to_gain(run, payoffs):
    """By either player's best response to the other's chances, in deviations of the payoffs."""
    policy, (first, second) = marl.load_policy(run), np.array(payoffs)
    assert not policy.deterministic
    policy.act({"row": [0.0], "column": [0.0]})
    row, column = (np.array(own["proposals"][-1]) for own in policy.trace().values())
    gains = (first @ column).max() - row @ first @ column, (row @ second).max() - row @ second @ column
    return max(gains) / first.std()


PENNIES = zero_sum([[1, -1], [-1, 1]])
INSPECTION = [[[1, 1], [0, 2]], [[0, 1], [0, -2]]]  # the row works or shirks, and the column inspects or trusts
MIXED = {"algo": "ppo", "teams": "each", "steps": 10_000, "copies": 200, "rounds": 0, "eval_every": 10**9}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("payoffs", "seed"),
    [
        (PENNIES, 0),
        (zero_sum([[0, -1, 2], [1, 0, -1], [-2, 1, 0]]), 0),
        long(zero_sum([[3, -1], [-1, 1]]), 0),
        *(long(payoffs, seed) for payoffs in (PENNIES, INSPECTION) for seed in (1, 2)),
    ],
)
def test_rivals_end_near_a_mixed_equilibrium(train, payoffs, seed):
    assert most_to_gain(train(Matrix, env_kwargs={"payoffs": payoffs}, seed=seed, **MIXED), payoffs) < 0.25


@pytest.mark.slow
def test_with_a_teams_defaults_they_circle_it_and_are_easy_to_exploit(train):
    plain = {"optimism": 0, "entropy": 0.003, "clip_schedule": "constant", "eval_deterministic": False}
    assert most_to_gain(train(Matrix, env_kwargs={"payoffs": PENNIES}, **MIXED, **plain), PENNIES) > 0.5


@pytest.mark.slow
def test_rivals_with_a_pure_equilibrium_play_it_greedily(train):
    dilemma = [[[-1, -3], [0, -2]], [[-1, 0], [-3, -2]]]
    run = train(Matrix, env_kwargs={"payoffs": dilemma}, **MIXED | {"steps": 4000})
    assert run.returns_by_team == {"row": -2, "column": -2} and marl.load_policy(run).deterministic
