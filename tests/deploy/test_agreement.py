"""A collector, `Policy`, separate agents and onnxruntime take the same actions, whatever the configuration."""

import collections
import json

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from pettingzoo import ParallelEnv

import marl
from marl.deploy.agent import Agent
from marl.deploy.onnx import serialised
from marl.deploy.policy import Policy
from marl.envs.actions import to_flat
from marl.envs.batched import BatchOptions
from marl.envs.registry import build
from marl.nn import Actor
from tests.helpers import greedy_collector, long, make_config

NAMES, STEPS, CHOICES = ["a", "b", "c"], 16, 4
ACTIONS = spaces.Tuple([spaces.Box(-1, 1, (2,)), spaces.Discrete(CHOICES)])  # the first part shows any difference


class Improvised(ParallelEnv):
    """Who comes, goes, waits and is replaced follows from a number, and not from the actions."""

    metadata = {"name": "improvised"}  # noqa: RUF012
    possible_agents = NAMES

    def __init__(self, number, turns, comings, masks):
        self.number, self.turns, self.comings, self.masks = number, turns, comings, masks

    def observation_space(self, agent):
        return spaces.Box(-1, 1, (3,))

    def action_space(self, agent):
        return ACTIONS

    def reset(self, seed=None, options=None):
        self.rng, self.time, self.sent = np.random.default_rng(self.number), 0, []
        self.present = self.agents = list(NAMES)
        return self._observed(NAMES, [])

    def step(self, actions):
        assert set(actions) == set(self.agents)
        self.sent.append({name: to_flat(ACTIONS, action) for name, action in actions.items()})
        self.time += 1
        before = self.present
        gone = [name for name in before if self._happens(0.1)]
        come = [name for name in NAMES if (name in gone or name not in before) and self._happens(0.5)]
        self.present = [name for name in NAMES if name in come or (name in before and name not in gone)]
        if not self.present:
            self.present = come = gone[:1]
        self.agents = self.present
        if self.turns and self.rng.random() < 0.6:  # at other times all move, so that actions can be repeated
            self.agents = [name for name in self.present if name in come or self.rng.random() < 0.5] or self.present[:1]
        told = [name for name in NAMES if name in before or name in come]
        observations, infos = self._observed(told, come)
        rewards = {name: self.rng.normal() for name in before}
        if self.time == STEPS:
            self.agents, gone = [], told
        return observations, rewards, {name: name in gone for name in told}, dict.fromkeys(told, False), infos

    def _happens(self, chance):
        return self.comings and self.rng.random() < chance

    def _observed(self, names, newcomers):
        observations, infos = {}, {}
        for name in names:
            observations[name] = self.rng.uniform(-1, 1, 3).astype(np.float32)
            allowed = (np.arange(CHOICES) != self.rng.integers(3 * CHOICES)) | (not self.masks)
            mask = (None, allowed.astype(np.int8))
            infos[name] = {"position": self.rng.random(2), "action_mask": mask, "newcomer": name in newcomers}
        self.infos = infos
        return observations, infos


class Halving(marl.nn.Mechanism):
    choices = {"halve": 2}  # noqa: RUF012

    def apply(self, chosen, actions, masks):
        halved = torch.cat([actions[..., :2] * (1 - chosen["halve"][..., 1:] / 2), actions[..., 2:]], -1)
        return halved, {"thrift": chosen["halve"][..., 1]}


OPTIONS = {
    "turns": [False, True],
    "comings": [False, True, True],
    "masks": [False, True],
    "action_repeat": [1, 2, 3],
    "history": [1, 2, 3],
    "memory": ["stack", "gru", "attention"],
    "reward_split": ["own", 0.5, "mean"],
    "rounds": [0, 1, 2],
    "topology": ["full", "line", "nearest:1"],
    "range": [None, None, 0.6],
    "bits": [32, 32, 6],
    "delay": [0, 0, 1, 2],
    "talk_cost": [0, 0, 0.1],
    "share_parameters": [True, False],
    "mechanism": [None, None, Halving],
}


def settings_of(number):
    rng = np.random.default_rng([number, 1])
    return {name: values[rng.integers(len(values))] for name, values in OPTIONS.items()}


class Case:
    def __init__(self, number):
        self.settings = settings_of(number)
        settings = dict(self.settings)
        script = {name: settings.pop(name) for name in ("turns", "comings", "masks")}
        self.env, self.config = Improvised(number, **script), make_config(hidden=8, message_size=2, **settings)
        self.options = BatchOptions(positions=True, has_turns=script["turns"])
        with self.batch() as batch:
            self.actor = Actor(batch.spec, self.config).eval()
        with torch.no_grad():
            for name, parameter in self.actor.named_parameters():
                parameter.normal_(0, 0.1 if name.endswith("last.bias") else 1.2 / parameter.shape[-1] ** 0.5)

    def batch(self):
        return build(lambda: self.env, {}, self.options)

    def played(self, driver):
        driver(self)
        return [(step, name, flat) for step, sent in enumerate(self.env.sent) for name, flat in sorted(sent.items())]

    def assert_agree(self, *drivers):
        expected = self.played(by_collector)
        assert expected[-1][0] == STEPS - 1
        for driver in drivers:
            for (step, name, ours), (*which, theirs) in zip(expected, self.played(driver), strict=True):
                assert [step, name] == which
                message = f"{driver.__name__}, step {step}, {name}: {self.settings}"
                np.testing.assert_allclose(theirs, ours, atol=1e-4, err_msg=message)


def by_collector(case):
    with case.batch() as batch:
        greedy_collector(case.actor, batch).play_out()


def by_policy(case):
    env, policy = case.env, Policy(case.actor)
    (observations, infos), rewards, left = env.reset(), None, []
    while env.agents:
        actions = policy.act(observations, rewards, infos=infos, agents=env.agents, left=left)
        observations, rewards, terminated, _, infos = env.step(actions)
        left = [name for name in terminated if terminated[name]]


def by_team_graph(case, flags_departures=True):
    session = onnxruntime.InferenceSession(serialised(case.actor))
    memory = np.zeros(session.get_inputs()[3].shape, np.float32)
    with case.batch() as batch:
        step = batch.reset()
        for _ in range(STEPS):
            memory[step.terminated[0] | step.truncated[0], 0] = flags_departures
            positions = np.float32([case.env.infos.get(name, {"position": [0, 0]})["position"] for name in NAMES])
            inputs = {name: getattr(step, name)[0] for name in ("observations", "rewards", "alive", "waiting")}
            inputs |= {"memory": memory, "masks": step.action_masks[0], "positions": positions}
            actions, memory = session.run(None, {each.name: inputs[each.name] for each in session.get_inputs()})
            sent = case.env.sent
            step = batch.step(actions[None])
    case.env.sent = sent  # the batch has begun another episode


class GraphAgent:
    """One agent's graph, behind the interface of `Agent`."""

    def __init__(self, actor, name):
        self.session = onnxruntime.InferenceSession(serialised(actor, name))
        self.slots = json.loads(self.session.get_modelmeta().custom_metadata_map["marl"])["slots"]
        self.neighbours = Agent(actor, name).neighbours
        self.inputs = {
            each.name: np.zeros(each.shape, bool if "bool" in each.type else "f") for each in self.session.get_inputs()
        }

    def propose(self, observation, reward, info, early, waiting):
        inputs = self.inputs
        inputs["memory"][0, :2] = info["newcomer"], 1 if early else -1
        given = {"observations": observation, "rewards": reward or 0, "masks": info["action_mask"][1]}
        for name, value in (given | {"waiting": waiting, "audible": False}).items():
            if name in inputs:
                inputs[name][:] = value
        self.turn = 0
        return self._offer()

    def revise(self, offers):
        for slot, sender in enumerate(self.slots or offers):
            if len(offers.get(sender, "")):
                self.inputs["heard"][self.turn, slot], self.inputs["audible"][self.turn, slot] = offers[sender], True
        self.turn += 1
        return self._offer()

    def commit(self):
        flat, self.inputs["memory"] = self.outputs[:2]
        return flat[0, :2], int(flat[0, 2])

    def _offer(self):
        self.outputs = self.session.run(None, self.inputs)
        offers, sends = self.outputs[2:] or ([], [])
        return offers[self.turn] if self.turn < len(sends) and sends[self.turn] else b""


def by_agents(case, kind=Agent):
    """The caller is their radio, and tells them of their shares and of when their team decides early."""
    env, config = case.env, case.config
    agents = {name: kind(case.actor, name) for name in NAMES}
    (observations, infos), rewards, terminated = env.reset(), {}, {}
    in_flight = collections.deque([None] * config.delay)  # for each decision: where all stood, and their offers
    held, before, last_actions, has_waited = 0, [], {}, False
    while env.agents:
        present, places = env.present, {name: infos[name]["position"] for name in env.present}
        is_forbidden = any(not infos[name]["action_mask"][1][choice] for name, (_, choice) in last_actions.items())
        waits = env.agents != present
        early = present != before or any(terminated.values()) or waits or has_waited or is_forbidden
        decides = early or held >= config.action_repeat
        if not any(name in before and not terminated[name] for name in present):
            in_flight = collections.deque([None] * config.delay)
        mean = np.mean(list(rewards.values()) or [0])
        shares = {name: own + config.reward_sharing * (mean - own) for name, own in rewards.items()}
        offers = {
            name: agents[name].propose(
                observations[name], shares.get(name), infos[name], early=early, waiting=name not in env.agents
            )
            for name in present
        }
        said = (places, [])
        if decides:
            in_flight.append(said)
        arriving = in_flight.popleft() if decides else None
        for turn in range(config.rounds):
            said[1].append(offers)
            offers = {
                name: agents[name].revise(heard_by(name, agents[name], places[name], arriving, turn, config))
                for name in present
            }
        actions = {name: agents[name].commit() for name in present}
        last_actions = {name: actions[name] for name in env.agents}
        held, before, has_waited = 1 if decides else held + 1, present, waits
        observations, rewards, terminated, _, infos = env.step(last_actions)


def heard_by(name, agent, place, arriving, turn, config):
    if arriving is None:
        return {}
    places, offers = arriving
    distances = {other: np.linalg.norm(places[other] - place) for other in agent.neighbours if other in places}
    speakers = sorted(distances, key=distances.get)[: 1 if config.topology == "nearest:1" else None]
    return {other: offers[turn][other] for other in speakers if distances[other] <= (config.range or np.inf)}


def by_agent_graphs(case):
    by_agents(case, GraphAgent)


@pytest.mark.parametrize("number", [*range(16), 71, 293, *map(long, range(100, 280))])
def test_a_policy_and_separate_agents_act_as_the_collector_does(number):
    Case(number).assert_agree(by_policy, by_agents)


IN_EVERY_RUN = [293, 37, 259, 262]  # exporting takes seconds


def test_the_cases_that_are_exported_have_every_option_between_them():
    cases = [settings_of(number) for number in IN_EVERY_RUN]
    assert all({case[name] for case in cases} == set(values) for name, values in OPTIONS.items())


@pytest.mark.slow
@pytest.mark.parametrize("number", [*IN_EVERY_RUN, *map(long, range(1000, 1010))])
@pytest.mark.long
def test_so_does_onnxruntime(number):
    Case(number).assert_agree(by_team_graph)


@pytest.mark.slow
@pytest.mark.parametrize("number", [37, *map(long, [293, *range(1000, 1004)])])
@pytest.mark.long
def test_so_do_the_graphs_of_separate_agents(number):
    Case(number).assert_agree(by_agent_graphs)


@pytest.mark.long
def test_a_graph_that_is_not_told_of_newcomers_acts_otherwise():
    def untold(case):
        by_team_graph(case, flags_departures=False)

    with pytest.raises(AssertionError, match="untold, step"):
        Case(IN_EVERY_RUN[0]).assert_agree(untold)
