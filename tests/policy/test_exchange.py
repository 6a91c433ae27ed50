import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from marl import UsageError
from tests.helpers import make_team, negotiate, random_inputs


def influence(team, inputs=None, copy=0):
    """[listener, speaker]: the listener's commit has a gradient in the speaker's observation or history."""
    inputs = inputs or random_inputs(team)
    leaves = [inputs.leaves[0].requires_grad_(), inputs.history.leaves[0].requires_grad_()]
    commit, found = negotiate(team, inputs).commit, []
    for agent in range(commit.shape[1]):
        seen, remembered = torch.autograd.grad(commit[copy, agent].sum(), leaves, retain_graph=True)
        reach = seen.abs().sum(2) + remembered.abs().sum((2, 3))
        assert reach.sum() == reach[copy].sum() or not reach[np.arange(len(reach)) != copy].any(), "copies leak"
        found.append(reach[copy] > 0)
    return torch.stack(found).numpy()


GAP = np.arange(7)[:, None] - np.arange(7)
HOPS = {
    "line": abs(GAP),
    "ring": np.minimum(abs(GAP), 7 - abs(GAP)),
    "full": (GAP != 0).astype(int),
    # Each hears the one before it, and the first hears the second.
    "nearest:1": np.where(GAP >= 0, GAP, 99) - 98 * np.outer(np.arange(7) == 0, np.arange(7) == 1),
}


@pytest.mark.parametrize("topology", HOPS)
@pytest.mark.parametrize("rounds", [0, 1, 2, 3])
@pytest.mark.parametrize("share_observations", [False, True])
def test_an_agent_depends_on_exactly_those_within_r_hops(topology, rounds, share_observations):
    team = make_team(7, topology=topology, rounds=rounds, share_observations=share_observations)
    np.testing.assert_array_equal(influence(team), HOPS[topology] <= rounds)


@pytest.mark.parametrize("topology", HOPS)
def test_a_copy_gives_the_same_alone_as_in_a_batch(topology):
    team = make_team(topology=topology, share_parameters=False)
    inputs = random_inputs(team)
    torch.testing.assert_close(negotiate(team, inputs[2:3]).commit, negotiate(team, inputs).commit[2:3])


@pytest.mark.parametrize("topology", HOPS)
@pytest.mark.parametrize("share_observations", [False, True])
def test_nothing_arrives_when_every_offer_is_dropped(topology, share_observations):
    team = make_team(topology=topology, drop_rate=1, share_observations=share_observations)
    np.testing.assert_array_equal(influence(team), np.eye(4))


def test_offers_are_dropped_at_the_stated_rate():
    team = make_team(drop_rate=0.3)
    arrived = torch.stack(negotiate(team, random_inputs(team, copies=500)).audible)
    assert arrived.float().mean() == pytest.approx(0.7, abs=0.015)


@pytest.mark.parametrize("topology", HOPS)
def test_an_absent_agent_is_not_heard(topology):
    team = make_team(topology=topology, rounds=3)
    inputs = random_inputs(team)
    inputs.alive[:, 1] = False
    before = negotiate(team, inputs).commit[:, [0, 2, 3]]
    assert not influence(team, inputs)[:, 1].any()
    with torch.no_grad():
        inputs.leaves[0][:, 1] = inputs.positions[:, 1] = 7
    torch.testing.assert_close(negotiate(team, inputs).commit[:, [0, 2, 3]], before, rtol=0, atol=0)


def test_a_line_does_not_relay_through_an_absent_agent():
    team = make_team(topology="line", rounds=3)
    inputs = random_inputs(team)
    inputs.alive[:, 1] = False
    assert influence(team, inputs)[2].tolist() == [False, False, True, True]


@pytest.mark.parametrize("topology", HOPS)
def test_no_offer_or_gradient_crosses_teams(topology):
    team = make_team(["red_0", "blue_0", "red_1", "blue_1"], teams="by-name", topology=topology)
    np.testing.assert_array_equal(influence(team), np.tile(np.eye(2), (2, 2)))
    negotiate(team, random_inputs(team)).commit[:, [0, 2]].sum().backward()
    red, blue = sum(p.grad.view(2, -1).abs().sum(1) for p in team.parameters() if p.grad is not None)
    assert red > 0 and blue == 0


@pytest.mark.parametrize(
    ("settings", "symmetric"),
    [
        ({"topology": "full"}, True),
        ({"topology": "nearest:2"}, True),
        ({"topology": "line"}, False),
        ({"topology": "full", "agent_ids": True}, False),
        ({"topology": "full", "share_parameters": False}, False),
    ],
)
def test_reversing_the_agents_reverses_the_actions_unless_they_can_tell(settings, symmetric):
    team = make_team(**settings)
    inputs = random_inputs(team)
    mirrored = inputs.map(lambda tensor: tensor.flip(1))
    same = torch.allclose(negotiate(team, mirrored).commit.flip(1), negotiate(team, inputs).commit, atol=1e-5)
    assert same == symmetric


class Constant(nn.Module):
    def __init__(self, outputs, value):
        super().__init__()
        self.value = nn.Parameter(torch.full((outputs,), value))

    def forward(self, context, *rest):
        return self.value.expand(*context.shape[:2], -1)


def test_rounds_blend_unsquashed_proposals_at_an_annealed_rate():
    team = make_team(
        rounds=3,
        anneal_mean=0.5,
        proposer=lambda i, o: Constant(o, 2.0),
        reviser=lambda s: Constant(s.offer, -4.0),
    )
    nn.init.constant_(team.network.exchange.protocol.proposer.members[0].value, 2)
    nn.init.constant_(team.network.exchange.protocol.reviser.members[0].value, -4)
    output = negotiate(team, random_inputs(team))
    # (2 - 4) / 2 = -1, then (-1 - 0.5 * 4) / 1.5 = -2, then (-2 - 0.25 * 4) / 1.25 = -2.4
    assert [offer[0, 0, 0].item() for offer in output.offers] == pytest.approx(np.tanh([2, -1, -2]))
    torch.testing.assert_close(output.commit, torch.full_like(output.commit, -2.4))


def test_rates_are_drawn_per_copy_and_agent_and_never_rise():
    rates = (
        make_team(rounds=3, anneal_mean=0.8, anneal_std=0.05).draw_noise(2000, np.random.default_rng(0)).numpy().rates
    )
    factors = rates[..., 1:] / rates[..., :-1]
    assert (rates[..., 0] == 1).all() and factors.max() <= 1
    assert (factors.mean(), factors.std()) == pytest.approx((0.8, 0.05), abs=0.002)
    assert abs(np.corrcoef(rates[:, 0, 1], rates[:, 1, 1])[0, 1]) < 0.07


def test_the_silent_baseline_carries_nothing_for_negotiation():
    names = {name: tuple(p.shape) for name, p in make_team(rounds=0).named_parameters()}
    assert not any("reviser" in name for name in names)
    assert names["network.exchange.protocol.proposer.last.bias"] == (2,)


def test_masks_hold_in_every_round():
    team = make_team(action=spaces.Discrete(4), rounds=3, message_size=0)
    inputs = random_inputs(team)
    inputs.masks[..., 2] = False
    proposals = team.proposals(negotiate(team, inputs), inputs.masks)
    assert not proposals[..., 2].any()
    torch.testing.assert_close(proposals.sum(-1), torch.ones(4, 5, 4))


@pytest.mark.parametrize("as_function", [False, True])
def test_a_topology_of_ones_own(as_function):
    table = {"agent_1": ["agent_0"], "agent_2": ["agent_0", "agent_1"]}
    team = make_team(3, rounds=1, topology=(lambda agents: table) if as_function else table)
    np.testing.assert_array_equal(influence(team), np.tril(np.ones((3, 3))))


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"topology": {"red_0": ["blu_0"]}}, "Did you mean blue_0"),
        ({"topology": {"red_0": ["blue_0"]}, "teams": "by-name"}, "another team"),
        ({"topology": lambda agents: [[1], [0]]}, "map each agent"),
        ({"proposer": lambda inputs, outputs: 3}, "your proposer"),
    ],
)
def test_bad_parts_are_refused(settings, complaint):
    with pytest.raises(UsageError, match=complaint):
        make_team(["red_0", "blue_0"], **settings)


def test_own_modules_follow_their_agents_across_interleaved_teams():
    values = iter([1.0, 5.0])
    team = make_team(
        ["a_0", "b_0", "b_1", "a_1"],
        teams="by-name",
        rounds=0,
        proposer=lambda i, o: Constant(o, next(values)),
    )
    assert negotiate(team, random_inputs(team)).commit[0, :, 0].round().tolist() == [1, 5, 5, 1]


def work_of_a_step(agents, rounds, topology):
    team = make_team(agents, rounds=rounds, topology=topology)
    with FlopCounterMode(display=False) as counter:
        negotiate(team, random_inputs(team, copies=1))
    return counter.get_total_flops()


def test_the_work_on_a_line_is_linear_in_agents_and_in_rounds():
    assert work_of_a_step(100, 2, "line") == 10 * work_of_a_step(10, 2, "line")
    assert work_of_a_step(100, 2, "full") > 20 * work_of_a_step(10, 2, "full")
    one, two, eight = (work_of_a_step(10, rounds, "line") for rounds in (1, 2, 8))
    assert eight - one == 7 * (two - one) > 0
