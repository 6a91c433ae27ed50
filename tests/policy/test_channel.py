"""What arrives, and that nothing else does."""

import itertools

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import marl
from marl.policy.negotiation.channel import Quantiser
from tests.helpers import ALGORITHMS, BRIEF, make_team, negotiate, random_inputs, rows
from tests.policy.test_exchange import HOPS, influence

PROTOCOLS = ["negotiate", "commnet", "tarmac", "tests.policy.test_channel:Loudest"]
RADIO = {"drop_rate": 0.2, "range": 1.5, "bits": 3, "channel_noise": 0.1, "delay": 2, "talk_cost": 0.01}


class Loudest(nn.Module):
    """A user's protocol, which takes the largest of each value heard."""

    def __init__(self, sizes):
        super().__init__()
        self.first, self.say = nn.Linear(sizes.codes, sizes.hidden), nn.Linear(sizes.hidden, sizes.message)
        self.hear, self.act = nn.Linear(sizes.heard, sizes.hidden), nn.Linear(sizes.hidden, sizes.actions)

    def propose(self, codes):
        return self.first(codes).tanh()

    def send(self, state):
        return self.say(state)

    def revise(self, state, heard, audible):
        return (state + self.hear(heard.where(audible[..., None], -1).amax(2))).tanh()

    def commit(self, state):
        return self.act(state)


def heard_by(team, inputs, **manner):
    """[round, copy, agent, slot, value], and whether each slot was audible."""
    protocol, news = team.network.exchange.protocol, []
    revise = protocol.revise
    protocol.revise = lambda *given: news.append(given[2:4]) or revise(*given)
    negotiate(team, inputs, **manner)
    del protocol.revise
    return [torch.stack(each).detach() for each in zip(*news, strict=True)]


def over_time(team, inputs):
    """The rows of `inputs` are one copy's decisions, in order."""
    noise = team.draw_noise(len(inputs.alive), np.random.default_rng(0), deterministic=True)
    return team(inputs, team.initial_state(1), noise)[0]


def test_levels_are_the_middles_of_equal_steps_and_gradients_pass_them():
    values = torch.tensor([[-1, 0.0], [-0.01, 0.3], [0.49, 0.51], [1, 1]], requires_grad=True)
    sent = Quantiser(2, torch.tensor([-1.0, 0]))(values)
    assert sent.tolist() == [[-0.75, 0.125], [-0.25, 0.375], [0.25, 0.625], [0.75, 0.875]]
    assert torch.autograd.grad(sent.sum(), values)[0].eq(1).all()


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("bits", [1, 3])
def test_every_value_heard_is_one_of_the_levels_shared_observations_too(protocol, bits):
    action = spaces.Tuple([spaces.Box(-1, 1, (1,)), spaces.Discrete(3)])
    team = make_team(action=action, bits=bits, share_observations=True, protocol=protocol)
    heard = heard_by(team, random_inputs(team, copies=200), deterministic=False)[0].flatten(0, 3)
    assert max(len(values.unique()) for values in heard.T) == 2**bits


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_change_too_small_for_the_bits_does_not_reach_the_listener(protocol):
    for bits, reaches in ((2, False), (32, True)):
        team = make_team(2, bits=bits, share_observations=True, protocol=protocol)
        inputs = random_inputs(team, copies=1)
        before = negotiate(team, inputs).commit
        inputs.leaves[0][:, 0] += 1e-4
        assert (negotiate(team, inputs).commit != before).any(-1).tolist() == [[True, reaches]]


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("topology", HOPS)
def test_every_protocol_reaches_r_hops_through_the_bits_and_none_when_all_is_lost(protocol, topology):
    settings = {"protocol": protocol, "topology": topology, "rounds": 2, "bits": 8, "share_observations": True}
    np.testing.assert_array_equal(influence(make_team(7, **settings)), HOPS[topology] <= 2)
    np.testing.assert_array_equal(influence(make_team(7, **settings, drop_rate=1)), np.eye(7))


@pytest.mark.parametrize("topology", ["full", "line", "nearest:2"])
def test_an_offer_carries_as_far_as_the_range_and_no_further(topology):
    team = make_team(topology=topology, rounds=1, range=3, share_observations=True)  # they stand at 0, 1, 4 and 9
    assert influence(team).astype(int).tolist() == [[1, 1, 0, 0], [1, 1, 1, 0], [0, 1, 1, 0], [0, 0, 0, 1]]


def test_noise_has_the_stated_deviation_and_is_each_listeners_own():
    team = make_team(3, rounds=1, channel_noise=0.3, share_observations=True)
    inputs = random_inputs(team, copies=500)
    heard, sent = heard_by(team, inputs)[0][0], negotiate(team, inputs).offers[0].detach()
    first, second = heard[:, 1, 0] - sent[:, 0], heard[:, 2, 0] - sent[:, 0]
    assert first.std(0).tolist() == pytest.approx([0.3] * first.shape[1], abs=0.04)
    assert abs(np.corrcoef(first.flatten(), second.flatten())[0, 1]) < 0.03


@pytest.mark.parametrize("protocol", PROTOCOLS[:3])
@pytest.mark.parametrize("topology", ["line", "full"])
def test_a_lost_offer_is_not_a_zero(protocol, topology):
    team = make_team(2, rounds=1, protocol=protocol, topology=topology, drop_rate=0.5)
    team.network.exchange.tamper = lambda sent, turn: sent * 0
    output = negotiate(team, random_inputs(team, copies=1).map(lambda each: each.expand(40, *each.shape[1:])))
    arrived, commits = output.audible[0][:, 0].any(-1), output.commit[:, 0]
    assert (commits[arrived][0] - commits[~arrived][0]).abs().max() > 1e-3


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("delay", [1, 3])
def test_a_late_offer_carries_the_gradient_to_the_decision_that_sent_it(protocol, delay):
    team = make_team(2, rounds=1, delay=delay, bits=4, history=0, protocol=protocol, share_observations=True)
    inputs = random_inputs(team, copies=6)
    seen = inputs.leaves[0].requires_grad_()
    reach = torch.autograd.grad(over_time(team, inputs).commit[4, 0].sum(), seen)[0].abs().sum(-1)
    assert reach.nonzero().tolist() == [[4 - delay, 1], [4, 0]]


def test_an_offer_arrives_in_its_own_round_even_from_one_who_has_left_but_not_in_the_next_episode():
    team = make_team(2, rounds=2, delay=1)
    inputs, news = random_inputs(team, copies=5), []
    inputs.alive[2, 1], inputs.continues[4] = False, False
    revise = team.network.exchange.protocol.revise
    team.network.exchange.protocol.revise = lambda *given: news.append(given[2]) or revise(*given)
    output = over_time(team, inputs)
    for heard, sent, audible in zip(news, output.offers, output.audible, strict=True):
        assert audible[:, 0, 0].tolist() == [False, True, True, False, False]
        assert heard[1:3, 0, 0].equal(sent[:2, 1])


@pytest.mark.parametrize("delay", [0, 1])
def test_an_agent_that_keeps_quiet_is_not_heard(delay):
    team = make_team(2, rounds=1, talk_cost=1, delay=delay, share_observations=True)
    nn.init.zeros_(team.network.exchange.gate.last.bias)
    nn.init.normal_(team.network.exchange.gate.last.weight)
    output = over_time(team, random_inputs(team, copies=60))
    sends = output.send_logits[: 60 - delay, 1, 0] > 0
    assert sends.any() and not sends.all() and output.audible[0][delay:, 0, 0].equal(sends)


def test_commnet_takes_the_mean_and_tarmac_attends_by_key():
    heard, audible = torch.tensor([[[[1.0, 2, 4], [-1, 4, 0], [0, 0, 0]]]]), torch.tensor([[[True, True, False]]])
    commnet, tarmac = (make_team(protocol=name, message_size=3).network.exchange.protocol for name in PROTOCOLS[1:3])
    assert commnet.pool(None, heard, audible).tolist() == [[[0, 3, 2]]]
    nn.init.zeros_(tarmac.query.weight)
    nn.init.constant_(tarmac.query.bias, np.log(3) / 2)  # the keys are 1 and -1, so the weights are 3 to 1
    assert tarmac.pool(torch.zeros(1, 1, 64), heard, audible).flatten().tolist() == pytest.approx([2.5, 3])


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_an_evaluation_counts_the_bits_that_an_agent_sends(train, protocol):
    run = train("marl/relay-v0", **BRIEF, protocol=protocol, bits=4, message_size=5, rounds=2)
    assert marl.evaluate(run, episodes=2)["bits_per_step"] == 2 * 4 * (5 + (protocol == "negotiate"))
    assert marl.evaluate(run, episodes=2, bits=32, rounds=1)["bits_per_step"] == 32 * (5 + (protocol == "negotiate"))


@pytest.mark.parametrize(("algo", "protocol"), list(zip(ALGORITHMS * 2, PROTOCOLS + PROTOCOLS[::-1], strict=True)))
def test_the_whole_radio_at_once_trains_and_ppo_reruns_it_exactly(train, capsys, algo, protocol):
    settings = BRIEF | RADIO | {"sequence_length": 6, "share_observations": True, "topology": "nearest:2"}
    run = train("marl/junction-v0", **settings, algo=algo, protocol=protocol)
    assert rows(run)[-1]["policy_updates"] > 0 and "slower" not in capsys.readouterr().err
    assert max(row.get("ratio_error", 0) for row in rows(run)) < 1e-4


def test_each_part_of_the_radio_changes_an_evaluation(train):
    run = train("marl/relay-v0", **BRIEF, talk_cost=0.01, policy_lr=0.01)
    changes = [{}, {"range": 0.5}, {"topology": "ring"}, *({name: RADIO[name]} for name in list(RADIO)[2:5])]
    scores = [marl.evaluate(run, episodes=5, **each)["mean_return"] for each in changes]
    assert all(first != second for first, second in itertools.combinations(scores, 2))
    assert scores[1] == marl.evaluate(run, episodes=5, drop_rate=1)["mean_return"]


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"bits": 0}, "--bits"),
        ({"bits": 20}, "--bits"),
        ({"talk_cost": 1}, "never learned whether to send"),
        ({"topology": "full"}, "tell left from right"),
    ],
)
def test_a_radio_that_cannot_be_is_refused(train, changes, complaint):
    with pytest.raises(marl.UsageError, match=complaint):
        marl.load_policy(train("marl/relay-v0", **BRIEF), **changes)


def test_a_protocol_that_lacks_a_step_or_gives_the_wrong_shape_is_refused():
    with pytest.raises(marl.UsageError, match="has no method propose"):
        make_team(protocol=lambda sizes: nn.Linear(1, 1))
    team = make_team(protocol=type("Wide", (Loudest,), {"send": lambda self, state: state}))
    with pytest.raises(marl.UsageError, match=r"protocol's send returned the shape \(5, 4, 64\)"):
        negotiate(team, random_inputs(team))
