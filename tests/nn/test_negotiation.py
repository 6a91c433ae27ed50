"""marl.nn.Negotiation, as someone with a loop of their own uses it."""

import numpy as np
import pytest
import torch

import marl
from marl.nn import Negotiation
from tests.policy.test_exchange import HOPS

POSITIONS = (torch.arange(7.0) ** 2).expand(1, 7)[..., None]


def reach(module, **more):
    jacobian = torch.autograd.functional.jacobian(lambda seen: module(seen, **more), torch.randn(1, 7, 3))
    return (jacobian[0, :, :, 0].abs().sum((1, 3)) > 0).numpy()


@pytest.mark.parametrize("topology", HOPS)
@pytest.mark.parametrize("rounds", [0, 2])
def test_an_agent_depends_on_those_within_r_hops(topology, rounds):
    module = Negotiation(observation_size=3, action_size=2, agents=7, rounds=rounds, topology=topology)
    assert module(torch.zeros(5, 7, 3), positions=POSITIONS.expand(5, -1, -1)).shape == (5, 7, 2)
    np.testing.assert_array_equal(reach(module, positions=POSITIONS), HOPS[topology] <= rounds)


def test_a_table_names_agents_by_index():
    assert np.argwhere(reach(Negotiation(3, 2, 7, 1, {5: [0]})) & ~np.eye(7, dtype=bool)).tolist() == [[5, 0]]


def test_an_absent_agent_is_not_heard_whatever_it_holds():
    module, seen, alive = Negotiation(3, 2, 3), torch.randn(4, 3, 3), torch.tensor([True, False, True]).expand(4, 3)
    before = module(seen, alive=alive)
    assert not before[:, 1].any() and not before.equal(module(seen))
    seen[:, 1] = torch.nan
    assert module(seen, alive=alive).equal(before)


def test_it_is_an_ordinary_module():
    first, second, seen = (
        Negotiation(3, 2, 4, share_parameters=False),
        Negotiation(3, 2, 4, share_parameters=False),
        torch.randn(5, 4, 3),
    )
    assert first(seen).equal(first(seen)) and not second(seen).equal(first(seen))
    second.load_state_dict(first.state_dict())
    torch.testing.assert_close(second.double()(seen.double()).float(), first(seen))


def test_lost_offers_follow_torchs_seed_and_can_be_lost_again():
    module, seen = Negotiation(3, 2, 4, drop_rate=0.5), torch.randn(5, 4, 3)
    torch.manual_seed(1)
    first, second = module(seen), module(seen)
    torch.manual_seed(1)
    noise = module.draw_noise(5)
    assert module(seen, noise=noise).equal(first) and module(seen, noise=noise).equal(first) and not second.equal(first)


@pytest.mark.parametrize(
    ("use", "complaint"),
    [
        (lambda: Negotiation(3, 2, 0), "agents must be a whole number"),
        (lambda: Negotiation(3, 2, 4, rounds=-1), "rounds .* from 0 to 1,000"),
        (lambda: Negotiation(3, 2, 4, topology="star"), "line or ring or full"),
        (lambda: Negotiation(3, 2, 4, topology={0: [4]}), "names 4, who is not an agent"),
        (lambda: Negotiation(3, 2, 4)(torch.zeros(4, 3)), r"must be \[batch, 4, 3\], not \[4, 3\]"),
        (
            lambda: Negotiation(3, 2, 4)(torch.zeros(5, 4, 3), torch.ones(4, dtype=bool)),
            r"alive must be a bool \[5, 4\]",
        ),
        (lambda: Negotiation(3, 2, 4, topology="nearest:1")(torch.zeros(5, 4, 3)), "needs positions"),
    ],
)
def test_mistakes_are_named(use, complaint):
    with pytest.raises(marl.UsageError, match=complaint):
        use()
