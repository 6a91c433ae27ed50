"""Against the real library, in both directions."""

import numpy as np
import pytest

import marl
from marl.tasks.bargaining import scenarios, tactics
from marl.tasks.bargaining.outsiders import Outsider
from marl.tasks.bargaining.side import ACCEPT
from marl.tasks.bargaining.tactics import AGREE, NOTHING

pytestmark = pytest.mark.slow
TINY = {
    "steps": 100,
    "copies": 4,
    "rollout_steps": 100,
    "eval_episodes": 4,
    "hidden": 8,
    "env_kwargs": {"issues": 2, "turns": 10},
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    opponents = ["second=negmas.sao:BoulwareTBNegotiator", "second=negmas.sao:MiCRONegotiator"]
    return marl.train(
        "marl/issues-v0",
        opponent=opponents,
        out=tmp_path_factory.mktemp("negmas") / "run",
        quiet=True,
        gifs=False,
        **TINY,
    )


def brief_for(opens, seed=3):
    return tactics.Brief(scenarios.drawn(np.random.default_rng(seed), 3, 4), 1, opens, 40, np.random.default_rng(0))


@pytest.mark.parametrize("opens", [True, False])
def test_its_micro_moves_as_ours_does(opens):
    from negmas.sao import MiCRONegotiator

    brief = brief_for(opens)
    worst_first = brief.scenario.utilities[1].argsort().tolist()
    offers = [NOTHING] * opens + worst_first[:6] + worst_first[-3:-2]
    theirs, ours = (
        [each.move(turn, offer) for turn, offer in enumerate(offers)]
        for each in (Outsider(MiCRONegotiator, brief), tactics.Micro(brief))
    )
    assert theirs == ours and theirs[-1] == AGREE


def test_its_boulware_follows_our_clock():
    from negmas.sao import BoulwareTBNegotiator

    brief = brief_for(opens=False)
    utilities = brief.scenario.utilities[1]
    boulware = Outsider(BoulwareTBNegotiator, brief)
    asked = [utilities[boulware.move(turn, utilities.argmin())] for turn in range(1, 40, 2)]
    expected = 1 - (1 - brief.scenario.reservations[1]) * (np.arange(2, 41, 2) / 41) ** 4
    np.testing.assert_allclose(asked, expected, atol=0.07)


@pytest.mark.parametrize("opens", [True, False])
def test_a_run_sees_in_negmas_just_what_it_would_in_its_own_task(run, opens):
    from negmas import SAOMechanism, make_issue, make_os
    from negmas.preferences import MappingUtilityFunction
    from negmas.sao import MiCRONegotiator

    from marl.integrations.negmas import Negotiator

    batch = marl.make_batched("marl/issues-v0", env_kwargs={"issues": 3, "values": 4, "turns": 12})
    seen = batch.begin(batch.everyone)
    while seen.waiting[0, 0] == opens:
        seen = batch.begin(batch.everyone)
    batch.hand_over(0, 1, MiCRONegotiator)
    expected = []
    while seen.alive.any():
        expected += [seen.leaves[0][0, 0]] * (not seen.waiting[0, 0])
        seen = batch.advance(batch.everyone, np.ones((1, 2, 1))).observation

    scenario = batch._scenarios[0]
    space = make_os([make_issue(4)] * 3)
    outcomes = list(map(tuple, scenario.outcomes.tolist()))
    found = []
    ours = Negotiator(run)
    ours._policy.act = lambda seen, rewards: found.append(np.hstack(list(seen["first"].values()))) or {"first": 1}
    mechanism = SAOMechanism(outcome_space=space, n_steps=6)
    for seat in (0, 1) if opens else (1, 0):
        table = dict(zip(outcomes, scenario.utilities[seat].tolist(), strict=True))
        ufun = MappingUtilityFunction(table, outcome_space=space, reserved_value=float(scenario.reservations[seat]))
        mechanism.add([ours, MiCRONegotiator()][seat], ufun=ufun)
    mechanism.run()
    assert len(found) == 6
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("limits", [{}, {"time_limit": 1000}])
def test_it_bargains_over_a_continuous_issue_and_never_accepts_less_than_its_reservation(run, limits):
    from negmas import SAOMechanism, make_issue, make_os
    from negmas.preferences import MappingUtilityFunction
    from negmas.sao import RandomNegotiator

    from marl.integrations.negmas import Negotiator

    space = make_os([make_issue((0.0, 1.0)), make_issue(["now", "later"])])
    ufun = MappingUtilityFunction(lambda outcome: outcome[0], outcome_space=space, reserved_value=0.7)
    ours = Negotiator(run)
    ours._policy.act = lambda seen, rewards: {"first": ACCEPT if seen["first"]["action_mask"][ACCEPT] else 13}
    mechanism = SAOMechanism(outcome_space=space, n_steps=12, **limits)
    mechanism.add(
        RandomNegotiator(p_acceptance=0, p_ending=0, p_rejection=1),
        ufun=MappingUtilityFunction(lambda outcome: 1, outcome_space=space),
    )
    mechanism.add(ours, ufun=ufun)
    state = mechanism.run()
    assert not state.has_error and all(offer[0] >= 0.7 for offer in mechanism.negotiator_offers(ours.id))
    acceptable = [offer for sender, offer in mechanism.trace if sender != ours.id and offer[0] >= 0.7]
    assert acceptable == ([] if state.agreement is None else [state.agreement])


def test_each_is_refused_where_it_cannot_bargain(train):
    from marl.integrations.negmas import Negotiator

    with pytest.raises(marl.UsageError, match="can only bargain"):
        train("marl/dilemma-v0", opponent="agent_1=negmas.sao:MiCRONegotiator")
    with pytest.raises(marl.UsageError, match="must need no argument but ufun"):
        Outsider(Negotiator, brief_for(opens=True))
    with pytest.raises(marl.UsageError, match="is not a run of marl/issues-v0"):
        Negotiator("tests/fixtures/format_2_sampled")
