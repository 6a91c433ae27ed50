"""Agents that wait: what they are paid reaches their return and their last action."""

import numpy as np
import onnxruntime
import pettingzoo
import pytest
import torch
from gymnasium import spaces
from pettingzoo import ParallelEnv
from pettingzoo.utils.conversions import turn_based_aec_to_parallel

import marl
from marl.cli import main
from marl.deploy.agent import Agent
from marl.deploy.policy import Policy
from tests.helpers import ALGORITHMS, BRIEF, Rig, saved

NOUGHTS, NAMES = "classic/tictactoe-v3", ["a", "b"]


class Alternating(ParallelEnv):
    """Ten moves in all, `run` at a time by one agent. A move pays the one that made it, on the step after."""

    def __init__(self, run=1, reports="both"):
        self.possible_agents, self.run, self.reports = NAMES, run, reports

    def observation_space(self, agent):
        return spaces.Box(0, 10, (1,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.time, self.agents, self.owed = 0, ["a"], {}
        return {"a": np.zeros(1, np.float32)}, {}

    def step(self, actions):
        assert list(actions) == self.agents
        self.time += 1
        paid, self.owed, over = self.owed, {name: 1.0 + action for name, action in actions.items()}, self.time == 10
        self.agents = [] if over else [NAMES[self.time // self.run % 2]]
        shown = NAMES if self.reports == "both" else self.agents
        paid = dict.fromkeys(NAMES, 0.0) | paid if self.reports == "both" else paid
        return dict.fromkeys(shown, np.float32([self.time])), paid, dict.fromkeys(NAMES, over), {}, {}


def test_what_is_paid_to_one_who_waits_is_in_its_return_from_the_first_step():
    batch = marl.make_batched(Alternating)
    step, total = batch.reset(), 0
    for time in range(1, 11):
        step = batch.step(np.zeros((1, 2, 1)))
        total += step.rewards[0]
        assert time == 10 or (step.alive[0, time % 2] and step.waiting[0, 1 - time % 2] and step.alive.sum() == 1)
    assert total.tolist() == [5, 4] and step.terminated.all()


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_turns_are_found_out_even_if_only_the_mover_is_ever_reported(train, workers):
    def make():
        return Alternating(reports="mover")

    run = train(make, **BRIEF, teams="each", workers=workers)
    returns = marl.evaluate(run, env=make, episodes=2)["returns_by_agent"]
    assert saved(run)["env"]["has_turns"] and returns["a"] >= 5 and returns["b"] >= 4


def test_turns_are_found_out_when_nothing_is_paid_and_the_game_never_ends(train):
    class Unpaid(Alternating):
        def step(self, actions):
            return super().step(actions)[0], dict.fromkeys(NAMES, 0.0), {}, {}, {}

    assert saved(train(Unpaid, **BRIEF, episode_limit=6))["env"]["has_turns"]


def test_pay_that_comes_before_a_first_move_is_in_the_return(train):
    class Early(Alternating):
        def step(self, actions):
            seen, _, *rest = super().step(actions)
            return seen, {name: float(name not in actions) for name in NAMES}, *rest

    assert marl.evaluate(train(Early, **BRIEF), env=Early, episodes=2)["returns_by_agent"] == {"a": 5, "b": 5}


def test_one_who_vanishes_is_gone_even_if_a_later_agent_of_its_name_is_paid_as_it_joins():
    class Visiting(Alternating):
        def reset(self, seed=None, options=None):
            self.time, self.agents = 0, NAMES
            return dict.fromkeys(NAMES, np.zeros(1, "f")), {}

        def step(self, actions):
            self.time += 1
            self.agents = NAMES if self.time % 4 in (0, 3) else ["a"]
            shown = {*actions, *self.agents}
            return dict.fromkeys(shown, np.zeros(1, "f")), dict.fromkeys(shown, -0.1), {}, {}, {}

    batch = marl.make_batched(Visiting)
    batch.reset()
    steps = [batch.step(np.zeros((1, 2, 1))) for _ in range(12)]
    assert [step.terminated[0, 1] for step in steps] == [True, False, False, False] * 3
    assert not any(step.waiting.any() for step in steps)


def test_a_lone_agent_never_repeats_an_action_across_a_wait(train):
    agent = marl.load_agent(train("marl/bargain-v0", **BRIEF, action_repeat=2, rounds=1), "first")
    for _ in range(2):
        assert agent.propose(np.zeros(14), 0)
        agent.revise({})
        agent.commit()


@pytest.mark.slow
@pytest.mark.parametrize("algo", ["ddpg", "ppo"])
def test_a_reward_that_comes_while_waiting_teaches_the_move_that_earned_it(train, algo):
    settings = {"algo": algo, "teams": "each", "rounds": 0, "steps": 3000, "discount": 0.7, "eval_episodes": 1}
    settings |= {"rollout_steps": 200} if algo == "ppo" else {"warmup": 300}
    assert marl.evaluate(train(Alternating, **settings), episodes=1)["returns_by_agent"] == {"a": 10, "b": 8}


@pytest.mark.parametrize("run", [1, 3])
def test_a_history_holds_an_agents_own_turns_in_a_rollout_and_in_replay(run):
    rig = Rig(lambda: Alternating(run), algo="ddpg", history=2, copies=2, teams="each")
    rollout = rig.collect(60, random_steps=60)
    rig.algorithm.take(rollout)
    rows, inputs = rollout.trajectory, rollout.trajectory.inputs
    last, before = (4, 2) if run == 1 else (2, 1)  # a's moves before the sixth step
    assert inputs.history.leaves[0][6, 0, :, 0].tolist() == [last, before]
    assert inputs.history.rewards[6, 0, 0] == rows.rewards[last:6, 0].sum() > 0
    assert not rows.actions[inputs.waiting].any()
    own = np.flatnonzero(rows.copies == 0)
    places = own + np.cumsum(rows.ended[own]) - rows.ended[own]
    again = rig.algorithm.replay.transitions(0 * places, places).inputs
    vectors = [rig.actor.preprocessor(each.to("cpu")).vector for each in (inputs[own], again)]
    torch.testing.assert_close(*vectors)


@pytest.mark.parametrize("algo", ALGORITHMS)
def test_pettingzoos_turn_based_games_train_within_their_masks(train, algo, capsys):
    run = train(NOUGHTS, **BRIEF, algo=algo, teams="each", memory="gru", sequence_length=4)
    result = marl.evaluate(run, episodes=20, opponent="player_2=random")
    # An illegal move would cost its player 1, and pay the other nothing.
    assert sum(result["returns_by_team"].values()) == 0 and 5 <= result["length"]["min"] <= result["length"]["max"] <= 9
    assert "slower" not in capsys.readouterr().err


def test_pettingzoos_own_parallel_wrapper_for_turns_is_seen_through():
    batch = marl.make_batched(lambda: turn_based_aec_to_parallel(pettingzoo.make("aec", NOUGHTS)))
    assert batch.reset().waiting.tolist() == [[False, True]]


def test_a_policy_and_lone_agents_move_as_in_training_whether_or_not_they_hear_of_the_one_who_waits():
    rig = Rig(NOUGHTS, algo="ppo", teams="each", memory="gru", history=2, copies=1)
    for parameter in rig.actor.parameters():
        torch.nn.init.normal_(parameter, 0, 0.3)
    rows = rig.collect().trajectory
    moves, commits = rows.actions.sum(1).argmax(1), torch.from_numpy(rows.commits)
    expected = rig.actor.head.greedy(commits, torch.from_numpy(rows.inputs.masks))[rows.inputs.acts].argmax(1).tolist()
    env, told, untold = pettingzoo.make("aec", NOUGHTS), Policy(rig.actor), Policy(rig.actor)
    agents = {name: Agent(rig.actor, name) for name in env.possible_agents}
    env.reset()
    for row, move in enumerate(moves.tolist()):
        mover, (seen, reward, *_) = env.agent_selection, env.last()
        everyone = {name: env.observe(name) for name in env.agents}
        agents[mover].propose(seen, reward)
        for _ in range(agents[mover].rounds):
            agents[mover].revise({})
        chosen = told.act(everyone, env.rewards, agents=[mover]), untold.act({mover: seen}, {mover: reward})
        assert chosen[0] == chosen[1] == {mover: agents[mover].commit()} == {mover: expected[row]}
        seat = rig.spec.index(mover)
        for each in (told, untold):  # the rollout sampled its moves, and histories must hold those
            each._carry.history.actions[0, seat, 0] = torch.from_numpy(rows.actions[row, seat])
        with torch.inference_mode():
            agents[mover]._carry.history.actions[0, 0, 0] = torch.from_numpy(rows.actions[row, seat])
        env.step(move)


def test_one_who_waits_can_speak(train):
    run = train("marl/bargain-v0", **BRIEF, teams="each", talk_across_teams=True)
    env, policy, second = (
        pettingzoo.make("parallel", "marl/bargain-v0"),
        marl.load_policy(run),
        marl.load_agent(run, "second"),
    )
    seen = env.reset(seed=0)[0]
    assert (
        list(policy.act(seen, agents=env.agents)) == ["first"] and policy.trace()["first"]["heard"] == [["second"]] * 2
    )
    assert second.propose(seen["second"], waiting=True) and second.revise({}) and not second.revise({})
    assert second.commit() is None


@pytest.mark.slow
def test_onnxruntime_takes_turns_as_the_policy_does(train, tmp_path):
    run, env = train(Alternating, **BRIEF, memory="gru", history=2, policy_lr=0.01), Alternating(3)
    assert main(["export", str(run.path), str(tmp_path / "a.onnx")]) == 0
    session, policy = onnxruntime.InferenceSession(tmp_path / "a.onnx"), marl.load_policy(run)
    inputs = {
        each.name: np.ones(each.shape, bool) if "bool" in each.type else np.zeros(each.shape, "f")
        for each in session.get_inputs()
    }
    env.reset()
    rewards = {}
    while env.agents:
        inputs["observations"][:], inputs["rewards"][:] = env.time, [rewards.get(name, 0) for name in NAMES]
        inputs["waiting"][:] = [name not in env.agents for name in NAMES]
        flat, inputs["memory"] = session.run(None, inputs)
        actions = policy.act(dict.fromkeys(NAMES, np.float32([env.time])), rewards, agents=env.agents)
        assert flat[~inputs["waiting"]].item() == actions[env.agents[0]]
        np.testing.assert_allclose(inputs["memory"][:, -16:], policy._carry.state["hidden"][0], atol=1e-5)
        rewards = env.step(actions)[1]


def test_a_saved_bargain_knows_whose_turn_it_is():
    played, fresh = (marl.make_batched("marl/bargain-v0") for _ in range(2))
    played.reset(), fresh.reset()
    played.step(np.float32([[[3], [0]]]))
    fresh.load_state_dict(played.state_dict())
    with pytest.raises(marl.UsageError):
        fresh.step(np.float32([[[0], [99]]]))
    assert fresh.step(np.float32([[[99], [0]]])).rewards.tolist() == [pytest.approx([0.7, 0.3])]


class Rota(Alternating):
    """`rota` has those who act on each step, and `pay` what that step gives. Only those who act next are observed."""

    def __init__(self, rota, pay):
        self.possible_agents = ["a", "b", "c"]
        self.rota = rota
        self.pay = pay

    def reset(self, seed=None, options=None):
        self.time = 0
        return self.look(), {}

    def look(self):
        self.agents = list(self.rota[self.time]) if self.time < len(self.rota) else []
        return dict.fromkeys(self.agents, np.zeros(1, np.float32))

    def step(self, actions):
        self.time += 1
        return self.look(), self.pay[self.time - 1], dict.fromkeys(actions, not self.agents), {}, {}


def returns_of(*scripts):
    """Of each script's first episode, when they are the copies of one batch."""
    envs = (Rota(*script) for script in scripts)
    batch = marl.make_batched(lambda: next(envs), copies=len(scripts))
    batch.reset()
    steps = [batch.step(np.zeros((len(scripts), 3, 1))).rewards for _ in range(max(len(rota) for rota, _ in scripts))]
    return [sum(steps[: len(rota)])[copy].tolist() for copy, (rota, _) in enumerate(scripts)]


@pytest.mark.parametrize(
    ("rota", "pay", "expected"),
    [
        ("abcab", [{"b": 1}, {"c": 2}, {"a": 4}, {"b": 8}, {"b": 16}], [4, 25, 2]),
        ("aaaba", [{"b": 1}, {"b": 2, "c": None}, {"b": 4}, {"a": 8}, {}], [8, 7, 0]),
        (["ab", "ab", "a", "b", "a"], [{"a": 1}, {"b": 2}, {"b": 4}, {"a": 8}, {}], [9, 6, 0]),
    ],
)
def test_nothing_that_is_paid_before_turns_are_found_out_is_lost(rota, pay, expected):
    assert returns_of((rota, pay)) == [expected]


def test_a_copy_that_ends_as_another_shows_turns_is_paid_in_full():
    assert returns_of(("ab", [{"b": 1}, {"b": 2}]), ("aba", [{}, {}, {}]))[0] == [0, 3, 0]


def test_one_who_only_joins_is_not_paid_for_joining():
    assert returns_of((["a", "a", "ab"], [{"b": 1}, {"b": 2}, {"b": 4}])) == [[0, 4, 0]]
