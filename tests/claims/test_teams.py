"""No weights can cause a clash, and every way of running a team takes the same actions."""

import dataclasses
import json

import numpy as np
import onnxruntime
import pytest
import torch

import marl
from marl import UsageError
from marl.deploy.agent import Agent
from marl.deploy.onnx import serialised
from marl.deploy.policy import Policy
from marl.policy.negotiation.claims import settling
from tests.claims.scenes import Scramble, apart, as_a_team, batch_of, random_team
from tests.helpers import greedy_collector, long

CHOICES = {
    "rounds": [0, 1, 3],
    "bits": [32, 32, 5],
    "history": [0, 0, 2],
    "memory": ["stack", "gru"],
    "share_parameters": [True, True, False],
    "private_input": [True, False],
}


def case(number, **sizes):
    rng = np.random.default_rng([number, 3])
    env = Scramble(number, unlike=number % 3 == 1, more=number % 4 == 1, **sizes)
    return env, random_team(env, **{name: each[rng.integers(len(each))] for name, each in CHOICES.items()})


def agents_of(env, actor):
    return {name: Agent(actor, name) for name in env.possible_agents}


@pytest.fixture
def uncaptured(monkeypatch):
    """Recording each agent's steps would take longer than these few."""
    monkeypatch.setattr("marl.nn.Actor.is_plain", False)


@pytest.mark.usefixtures("uncaptured")
@pytest.mark.parametrize("number", [*range(12), *map(long, range(12, 200))])
def test_nothing_clashes_as_a_team_or_apart_greedy_or_sampled_and_greedy_play_agrees(number):
    env, actor = case(number)
    with batch_of(env) as batch:
        greedy_collector(actor, batch).play_out()
    expected, agents = env.sent, agents_of(env, actor)
    assert as_a_team(env, Policy(actor)) == expected and apart(env, agents) == expected and env.clashes == 0
    for agent in agents.values():
        agent.deterministic = False
    assert apart(env, agents) and env.clashes == 0
    assert as_a_team(env, Policy(actor), deterministic=False) and env.clashes == 0


@pytest.mark.slow
def test_captured_agents_agree_with_their_team_in_a_crowd_that_outgrows_their_first_slots():
    env = Scramble(2, agents=20, options=12, claims=3, steps=4)
    actor = random_team(env)
    assert as_a_team(env, Policy(actor)) == apart(env, agents_of(env, actor)) and env.moves and env.clashes == 0


@pytest.mark.usefixtures("uncaptured")
def test_on_a_poor_radio_only_agents_that_never_heard_each_other_clash():
    env, rng = Scramble(4, agents=6, options=3, claims=2, steps=12), np.random.default_rng(0)
    agents = agents_of(env, random_team(env, rounds=1))
    apart(env, agents, lambda speaker, listener, turn: turn == 0 or rng.random() < 0.5)
    assert env.moves > 5 and env.clashes == 0
    apart(env, agents, lambda *_: False)
    assert env.clashes > 5


@pytest.mark.parametrize(("drop_rate", "clashes"), [(0, False), (1, True)])
def test_a_run_counts_its_clashes(train, drop_rate, clashes):
    env = Scramble(**(kwargs := {"number": 4, "agents": 6, "steps": 12}))
    run = train(Scramble, env_kwargs=kwargs, steps=24, copies=1, eval_episodes=1, drop_rate=drop_rate)
    as_a_team(env, marl.load_policy(run))
    counted = marl.evaluate(run, episodes=1)["clashes"]
    logged = json.loads((run.path / "metrics.jsonl").read_text().splitlines()[-1])["clashes"]
    assert (env.clashes > 0) == (counted > 0) == (logged > 0) == clashes and counted <= env.clashes


@pytest.mark.slow
@pytest.mark.parametrize(("number", "rounds"), [(1, 2), *(long(number, settling.ROUNDS) for number in range(1, 8))])
def test_onnxruntime_takes_the_teams_actions(number, rounds, monkeypatch):
    monkeypatch.setattr("marl.policy.negotiation.claims.contest.Contest.settling", rounds)  # each takes time to export
    env, actor = case(number, agents=5)
    expected = as_a_team(env, Policy(actor))
    session = onnxruntime.InferenceSession(serialised(actor))
    memory = np.zeros(session.get_inputs()[3].shape, np.float32)
    with batch_of(env) as batch:
        step = batch.reset()
        for wanted in expected:
            inputs = {name: getattr(step, name)[0] for name in ("observations", "rewards", "alive")}
            actions, memory = session.run(None, inputs | {"memory": memory, "masks": step.action_masks[0]})
            assert {name: actions[env.possible_agents.index(name), 0] for name in wanted} == wanted
            step = batch.step(actions[None])
    assert env.time == 0 and any(map(any, (each.values() for each in expected)))


class GraphAgent:
    def __init__(self, actor, name):
        self.session = onnxruntime.InferenceSession(serialised(actor, name))
        self.rng = np.random.default_rng(actor.spec.index(name))
        self.slots = json.loads(self.session.get_modelmeta().custom_metadata_map["marl"])["slots"]
        self.reset()
        self.rounds = len(self.inputs["heard"])

    def reset(self):
        given = self.session.get_inputs()
        self.inputs = {each.name: np.zeros(each.shape, bool if "bool" in each.type else "f") for each in given}

    def propose(self, observation, reward):
        self.inputs["observations"][0] = np.concatenate([np.ravel(value) for _, value in sorted(observation.items())])
        self.inputs["masks"][0], self.inputs["audible"][:], self.turn = observation["action_mask"], False, 0
        if "dice" in self.inputs:
            self.inputs["dice"][:] = self.rng.random(self.inputs["dice"].shape)
        return self.session.run(["offers"], self.inputs)[0][0]

    def revise(self, offers):
        for slot, sender in enumerate(self.slots):
            if sender in offers:
                self.inputs["heard"][self.turn, slot], self.inputs["audible"][self.turn, slot] = offers[sender], True
        self.turn += 1
        return self.session.run(["offers"], self.inputs)[0][min(self.turn, self.rounds - 1)]

    def commit(self):
        actions, self.inputs["memory"] = self.session.run(["actions", "next_memory"], self.inputs)
        return int(actions[0, 0])


@pytest.mark.slow
@pytest.mark.usefixtures("uncaptured")
@pytest.mark.parametrize("rounds", [2, long(settling.ROUNDS)])
@pytest.mark.long
def test_the_graphs_of_separate_agents_act_as_those_do_even_on_a_poor_radio(rounds, monkeypatch):
    monkeypatch.setattr("marl.policy.negotiation.claims.contest.Contest.settling", rounds)
    env = Scramble(6, agents=2, options=3, claims=2, steps=40)
    actor = random_team(env, rounds=1)

    def played(kind):
        rng = np.random.default_rng(0)
        return apart(env, {name: kind(actor, name) for name in env.possible_agents}, lambda *_: rng.random() < 0.7)

    assert played(GraphAgent) == played(Agent) and env.moves > 10


@pytest.mark.long
def test_the_graphs_of_agents_that_sample_keep_to_what_they_have_announced():
    env = Scramble(6, agents=2, options=4, claims=2, steps=150)
    actor = random_team(env, scale=0.1, rounds=1)
    greedy = as_a_team(env, Policy(actor))
    actor.deterministic = False
    assert apart(env, {name: GraphAgent(actor, name) for name in env.possible_agents}) != greedy
    assert env.moves > 50 and env.clashes == 0


def test_the_number_of_options_may_change_from_step_to_step(train):
    run = train(Scramble, env_kwargs={"agents": 2, "options": 3, "claims": 1}, steps=2, copies=1, eval_episodes=1)
    inputs = []
    for counts in ([3, 3, 3, 3], [3, 5, 3, 5]):
        policy, agent = marl.load_policy(run), marl.load_agent(run, "a_0")
        agent.deterministic = True
        for count in counts:
            observation = Scramble(agents=2, options=count, claims=1).reset()[0]["a_0"]
            agent.propose(observation)
            for _ in range(agent.rounds):
                agent.revise({})
            assert policy.act({"a_0": observation}, deterministic=True)["a_0"] == agent.commit()
            assert len(policy.trace()["a_0"]["bids"]) == count
            inputs.append(float(policy._latest.noise.private[0, 0]))
    assert inputs[:4] == inputs[4:] and len(set(inputs)) == 4


def test_one_that_waits_keeps_what_it_holds_and_must_be_observed():
    actor = eager_team(2)
    actor.spec = dataclasses.replace(actor.spec, has_turns=True)
    policy = Policy(actor)
    assert policy.act(facing([0, 1], [1, 9]), agents=["a_0"]) == {"a_0": 0}
    assert policy.act(facing([0, 1], [1, 9])) == {"a_0": 1, "a_1": 1}
    with pytest.raises(UsageError, match="a_1 is waiting for its turn and has no observation"):
        policy.act(facing([0, 1]))
    seen = actor.spec.blank(1)
    seen.alive[0, 1] = seen.waiting[0, 1] = True  # as an environment's adapter leaves it
    with pytest.raises(UsageError, match="a_1 is waiting for its turn and has no observation"):
        actor.spec.require_safe_fallbacks(seen)


def test_ids_are_only_compared():
    env = Scramble(7, agents=6)
    policy, (observations, _) = Policy(random_team(env, scale=3)), env.reset()
    actions, before = policy.act(observations), policy.trace()
    for own in observations.values():
        own["claims"] = np.where(own["claims"] < 0, -1, 10**6 - own["claims"])
    policy.reset()
    assert policy.act(observations) == actions
    for name, own in policy.trace().items():
        np.testing.assert_allclose(own["proposals"], before[name]["proposals"], atol=1e-5)


def facing(*cells):
    """Observations of agents that each hold their first cell, and could take their second."""
    options = {"options": np.float32([[0, 0], [1, 1]]), "action_mask": np.ones(2, np.int8)}
    return {f"a_{seat}": {"claims": np.array(own)[:, None], **options} for seat, own in enumerate(cells)}


def eager_team(agents=3):
    """Each proposes to leave its fallback."""
    actor = random_team(Scramble(agents=agents, options=2, claims=1), scale=0.01, rounds=1)
    with torch.no_grad():
        actor.network.exchange.protocol.proposer.weight[0] = 0
        for layer in (actor.network.exchange.protocol.feature, actor.network.exchange.protocol.own):
            layer.weight[:, 0] = 1
        actor.network.exchange.protocol.proposer.weight[0, 0] = 3
    return actor


def test_the_trace_says_who_heard_whom_and_who_yielded():
    policy = Policy(eager_team())
    actions = policy.act(facing([0, 9], [1, 9], [2, 8]))
    trace = policy.trace()
    loser, winner = sorted(["a_0", "a_1"], key=actions.get)
    assert [own["heard"] for own in trace.values()] == [[["a_1"]], [["a_0"]], [[]]]
    assert {name: own["granted"] for name, own in trace.items()} == actions == {loser: 0, winner: 1, "a_2": 1}
    assert {name: own["yielded_to"] for name, own in trace.items()} == {loser: winner, winner: None, "a_2": None}
    assert trace[winner]["bids"][1] >= trace[loser]["bids"][1] - 1 / settling.LEVELS_PER_UNIT
    assert all(own["proposed"] == own["asked_for"] == 1 for own in trace.values())


def test_a_lone_agent_refuses_what_would_be_unsafe_and_carries_on():
    first, second = (Agent(actor, name) for actor in [eager_team(2)] for name in ("a_0", "a_1"))
    offers = [agent.propose(own) for agent, own in zip((first, second), facing([0, 9], [0, 9]).values(), strict=True)]
    with pytest.raises(UsageError, match="fallbacks of a_0 and a_1 both claim the resource 0"):
        first.revise({"a_1": offers[1]})
    second.reset()
    offer = second.propose(facing([0, 9], [1, 9])["a_1"])
    with pytest.raises(UsageError, match="from a_1 is damaged"):
        first.revise({"a_1": offer[:-1] + bytes([offer[-1] ^ 1])})
    first.revise({"a_1": offer})
    stance = second.revise({})
    first.revise({})
    with pytest.raises(UsageError, match="is for round 2, and this is round 3"):
        first.revise({"a_1": stance})
    for _ in range(first.rounds - 2):
        first.revise({})
    assert first.rounds == 1 + settling.ROUNDS and first.commit() == 0  # it has missed a_1 ever since
