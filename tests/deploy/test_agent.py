import collections
import json

import numpy as np
import onnxruntime
import pettingzoo
import pytest
import torch
from gymnasium import spaces

import marl
from marl import UsageError
from marl.cli import main
from marl.deploy.agent import Agent
from marl.deploy.lone import slots_of
from marl.deploy.policy import Policy
from marl.envs.actions import to_flat
from tests.deploy.test_onnx import LONG, UNLIKE
from tests.helpers import BRIEF, ROOT, long, make_team, python, saved
from tests.policy.test_encoders import Seeing
from tests.policy.test_pictures import watching
from tests.stage import COMINGS_AND_GOINGS, Stage

SEEN = np.float32([0, 1, 2])
OWN = {"encoder": "tests.policy.test_encoders:Encoder", "protocol": "tests.policy.test_channel:Loudest"}


def junction():
    return pettingzoo.make("parallel", "marl/junction-v0", max_cycles=40)


def masked():
    return Stage(LONG, spaces.Discrete(6), "info")


CASES = {
    "line": (masked, {"topology": "line", "memory": "gru", "bits": 5}),
    "ring": (lambda: Stage(COMINGS_AND_GOINGS, UNLIKE), {"topology": "ring", "history": 3, "agent_ids": True}),
    "full": (
        junction,
        {"private_input": False, "memory": "gru", "protocol": "tarmac", "share_observations": True, "bits": 3},
    ),
    "nearest": (masked, {"topology": "nearest:1", "memory": "gru", "rounds": 3}),
    "table": (lambda: Stage(LONG), {"topology": {"a": ["c"], "c": ["a", "b"]}, "protocol": "commnet"}),
    "late and short": (
        lambda: Stage(LONG),
        {"delay": 2, "range": 0.6, "share_parameters": False, "reward_split": "mean"},
    ),
    "late names": (junction, {"delay": 1, "range": 3, "history_rewards": False}),
    "repeats": (lambda: Stage(LONG), {"action_repeat": 4, "history": 2}),
    "pictures": (watching, {"history": 2}),
    "attention": (masked, {"memory": "attention", "history": 3, "share_observations": True, "bits": 6}),
    "own parts": (Seeing, OWN),
    "silent": (Stage, {"rounds": 0}),
}
EXPORTED = list(map(long, ["line", "full", "ring", "nearest", "table", "attention"]))  # test_agreement.py has one too


class Exported:
    """The graph of one agent, behind an Agent's methods. Its offers are arrays."""

    def __init__(self, path):
        self.session = onnxruntime.InferenceSession(path)
        self.slots = json.loads(self.session.get_modelmeta().custom_metadata_map["marl"])["slots"]
        self.reset()

    def reset(self):
        given = self.session.get_inputs()
        self.inputs = {each.name: np.zeros(each.shape, bool if "bool" in each.type else np.float32) for each in given}

    def propose(self, observation, reward, info, early):
        if info.get("newcomer"):
            self.reset()
        self.inputs["observations"][0], self.inputs["rewards"][0] = observation, reward or 0
        if "masks" in self.inputs:
            self.inputs["masks"][0] = info.get("action_mask", True)
        self.turn, self.inputs["audible"][:] = 0, False
        return self.offer()

    def revise(self, offers):
        for slot, sender in enumerate(self.slots or offers):
            if offers.get(sender) is not None:
                self.inputs["heard"][self.turn, slot], self.inputs["audible"][self.turn, slot] = offers[sender], True
        self.turn += 1
        return self.offer()

    def offer(self):
        offers, sends = self.session.run(["offers", "sends"], self.inputs)
        return offers[self.turn] if sends[self.turn : self.turn + 1].any() else None

    def commit(self):
        (action,), self.inputs["memory"] = self.session.run(["actions", "next_memory"], self.inputs)
        return action


def largest_difference(policy, agents, env, muted=False):
    """Over an episode, between the team and separate agents, for whom this is the radio."""
    config, differences, before = policy._actor.config, [], None
    nearest = int(config.topology[8:]) if "nearest" in config.topology else None
    in_flight = [collections.deque([{}] * config.delay) for _ in range(config.rounds)]
    (observations, infos), rewards = env.reset(seed=3), {}
    for each in (policy, *agents.values()):
        each.reset()

    def arriving(name, sent):
        far = {other: np.linalg.norm(np.subtract(at, places[name])) for other, (_, at) in sent.items()}
        near = [other for other in sorted(far, key=far.get) if other != name and far[other] <= (config.range or 99)]
        return {other: sent[other][0] for other in near[: 0 if muted else nearest]}

    while env.agents:
        paid = rewards
        if config.reward_sharing and before:
            paid = dict.fromkeys(rewards, np.mean([rewards[name] for name in before]))
        for name in set(env.agents).difference(before or []):
            agents[name].reset()
        early, before = before != env.agents, list(env.agents)
        offers = {
            name: agents[name].propose(observations[name], paid.get(name), infos[name], early=early) for name in before
        }
        places = {name: infos[name].get("position", 0) for name in before}
        for line in in_flight:
            line.append({name: (offer, places[name]) for name, offer in offers.items()})
            sent = line.popleft()
            offers = {name: agents[name].revise(arriving(name, sent)) for name in before}
        actions = policy.act(observations, rewards, infos=infos, agents=before)
        for name, action in actions.items():
            space, own = env.action_space(name), agents[name].commit()
            expected = to_flat(space, action)
            own = own[: len(expected)] if isinstance(agents[name], Exported) else to_flat(space, own)
            differences.append(np.abs(own - expected).max())
        observations, rewards, _, _, infos = env.step(actions)
    return max(differences)


def stirred(train, make, settings):
    """A run whose weights are large enough for every offer to matter."""
    run = train(make, **BRIEF | {"steps": 40, "eval_deterministic": True}, algo="ppo", **settings)
    best = saved(run, "best")
    state = {name: each.clone() for name, each in best["state"]["policy"].items()}
    for name in state:
        if "listen" in name or "answer" in name or "decoder" in name:
            state[name] = 0.5 * torch.randn_like(state[name])
    facts = {name: value for name, value in best.items() if name not in ("state", "path")}
    marl.runs.checkpoints.save(run.path, "best", facts, {"policy": state})
    return run


@pytest.mark.parametrize("case", CASES)
def test_separate_agents_act_as_the_team_does(train, case):
    (make, settings), own = CASES[case], OWN if case == "own parts" else {}
    run, env = stirred(train, make, settings), make()
    policy, agents = marl.load_policy(run, **own), {a: marl.load_agent(run, a, **own) for a in env.possible_agents}
    assert largest_difference(policy, agents, env) < 1e-4
    assert (largest_difference(policy, agents, env, muted=True) > 1e-3) == (case != "silent")


@pytest.mark.slow
@pytest.mark.parametrize("case", EXPORTED)
def test_onnxruntime_agents_act_as_the_team_does(train, tmp_path, case):
    make, settings = CASES[case]
    run, env, agents = stirred(train, make, settings), make(), {}
    team, path = marl.load_policy(run)._actor, tmp_path / "agent.onnx"
    for seat, name in enumerate(env.possible_agents):
        if case == "ring" or not agents:  # in the others the agents are alike, and exporting is slow
            assert main(["export", str(run.path), str(path), "--agent", name]) == 0
            assert Exported(path).slots == slots_of(team, seat)
        agents[name] = Exported(path)
        agents[name].slots = slots_of(team, seat)
    assert largest_difference(marl.load_policy(run), agents, env) < 1e-4
    assert largest_difference(marl.load_policy(run), agents, env, muted=True) > 1e-3


def test_an_agent_that_chooses_to_keep_quiet_returns_no_bytes_and_still_matches_its_team():
    team = make_team(["a", "b", "c"], talk_cost=1, history=0, normalise_observations=False)
    with torch.no_grad():
        gate = team.network.exchange.gate
        gate.hidden[0].weight[0], gate.hidden[0].bias[0], gate.last.weight[:] = 0, 0, 0
        gate.hidden[0].weight[0, 1], gate.last.weight[0, 0], gate.last.bias[:] = 1, 1, -2.5  # from the third step on
    agents = {name: Agent(team, name) for name in "abc"}
    assert largest_difference(Policy(team), agents, Stage()) < 1e-5
    for step, size in ((2, 0), (3, 44)):
        agents["a"].reset()
        assert len(agents["a"].propose(np.float32([0, step, 0]))) == size


@pytest.mark.parametrize(("bits", "size"), [(1, 2), (3, 4), (16, 20), (32, 40)])
def test_an_offer_is_its_packed_values_and_four_bytes(bits, size):
    assert len(Agent(make_team(bits=bits), "agent_0").propose(SEEN)) == 4 + size  # two actions and eight of message


def test_any_damage_and_any_other_policy_are_refused_by_name_and_nothing_is_lost():
    team = make_team(2, bits=4, rounds=1)
    listener, undisturbed, offer = Agent(team, "agent_0"), Agent(team, "agent_0"), Agent(team, "agent_1").propose(SEEN)
    listener.propose(SEEN)
    undisturbed.propose(SEEN)
    flipped = [(int.from_bytes(offer) ^ 1 << bit).to_bytes(len(offer)) for bit in range(8 * len(offer))]
    for damaged in [*flipped, *(offer[:size] for size in range(1, len(offer))), offer + b"0", bytes(len(offer))]:
        with pytest.raises(UsageError, match="offer from agent_1 is damaged"):
            listener.revise({"agent_1": damaged})
    for other in (make_team(2, bits=4, rounds=1), make_team(2, rounds=1)):
        with pytest.raises(UsageError, match="offer from agent_1 is from another policy"):
            listener.revise({"agent_1": Agent(other, "agent_1").propose(SEEN)})
    for offers, complaint in (({"agent_1": "hi"}, "must be bytes"), ({"agent1": offer}, "mean agent_1"), ([], "dict")):
        with pytest.raises(UsageError, match=complaint):
            listener.revise(offers)
    assert listener.revise({"agent_1": offer}) == undisturbed.revise({"agent_1": offer})
    np.testing.assert_array_equal(listener.commit(), undisturbed.commit())


def test_senders_that_the_topology_forbids_and_empty_offers_count_as_nothing():
    team = make_team(3, topology="line", rounds=1)

    def action(offers):
        agent = Agent(team, "agent_0")
        agent.propose(SEEN)
        agent.revise(offers)
        return agent.commit().tolist()

    offer = Agent(team, "agent_1").propose(SEEN)
    assert action({}) == action({"agent_2": offer, "agent_0": offer, "agent_1": b""}) != action({"agent_1": offer})


def test_steps_out_of_order_and_bad_input_are_refused():
    with pytest.raises(UsageError, match="Did you mean agent_0"):
        Agent(make_team(), "agent0")
    team = make_team(topology="nearest:1", rounds=1)
    agent = Agent(team, "agent_0")
    for call, complaint in (
        (agent.commit, "after propose"),
        (lambda: agent.revise({}), "after propose"),
        (lambda: agent.propose([np.nan, 0, 0]), "NaN"),
        (lambda: agent.propose([1, 2]), "agent_0"),
        (lambda: agent.propose(SEEN) and agent.propose(SEEN), "twice"),
        (agent.commit, "even if nothing arrived"),
        (lambda: agent.revise({a: Agent(team, a).propose(SEEN) for a in team.spec.agents}), "its 1 nearest"),
        (lambda: (agent.revise({}), agent.commit(), agent.propose(SEEN)), "remembers rewards"),
    ):
        with pytest.raises(UsageError, match=complaint):
            call()


def test_an_agent_runs_with_no_environment_imported(train):
    run = train("marl/junction-v0", **BRIEF)
    code = f"import marl, sys; marl.load_agent({str(run.path)!r}, 'car_0').propose([0] * 16); print(*sys.modules)"
    done = python("-c", code)
    assert done.returncode == 0, done.stderr
    assert not [
        name for name in done.stdout.split() if name.startswith(("marl.tasks.games.", "numba", "Box2D", "pygame"))
    ]


def test_a_released_run_gives_agents_too():
    run, env = ROOT / "tests/fixtures/format_1_masks", Stage(COMINGS_AND_GOINGS, spaces.Discrete(6), "info")
    agents = {name: marl.load_agent(run, name) for name in env.possible_agents}
    assert largest_difference(marl.load_policy(run), agents, env) == 0


@pytest.mark.long
def test_the_udp_example_plays_as_the_team_does(train):
    run, env = stirred(train, "marl/rendezvous-v0", {"delay": 1}), pettingzoo.make("parallel", "marl/rendezvous-v0")

    def as_a_team(**radio):
        policy, observations, rewards, total = marl.load_policy(run, **radio), env.reset(seed=0)[0], None, 0
        while env.agents:
            observations, rewards, *_ = env.step(policy.act(observations, rewards))
            total += sum(rewards.values()) / 2
        return total

    assert abs(as_a_team() - as_a_team(delay=0)) > 0.01
    # With no delay every offer comes, so a long deadline costs nothing and a busy machine changes nothing.
    for flags, radio in ((["--deadline", 60], {"delay": 0}), (["--deadline", 0.2, "--delay", 1], {})):
        done = python("examples/udp.py", run.path, "--env", "marl/rendezvous-v0", "--episodes", 1, *flags)
        assert json.loads(done.stdout)["return"] == pytest.approx(as_a_team(**radio), abs=1e-4), done.stderr


@pytest.mark.parametrize("action", [spaces.Discrete(3), spaces.Box(-1, 1, (1,))])
def test_an_agent_samples_as_its_team_does_with_luck_of_its_own(action):
    team = make_team(2, action, rounds=0, history=0, share_parameters=False, initial_std=0.2)
    with torch.no_grad():
        for parameter in team.head.parameters():
            parameter[1] += 1

    def alone(name, seed=0):
        agent = Agent(team, name, seed)
        return np.ravel([(agent.propose(SEEN), agent.commit(deterministic=False))[1] for _ in range(300)])

    policy, second = Policy(team), alone("agent_1")
    together = np.ravel([policy.act({"agent_1": SEEN}, deterministic=False)["agent_1"] for _ in range(300)])
    assert second.mean() == pytest.approx(together.mean(), abs=0.2) and second.std() == pytest.approx(
        together.std(), 0.15
    )
    assert (second == alone("agent_1")).all() and abs(np.corrcoef(second, alone("agent_0"))[0, 1]) < 0.2
