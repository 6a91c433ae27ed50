import itertools
import json

import numpy as np
import pettingzoo
import pytest

import marl
from marl.tasks.bargaining import guessing, scenarios, tactics
from marl.tasks.bargaining import side as sides
from marl.tasks.bargaining.side import ACCEPT, ACTIONS, NEXT_BEST, THEIR_BEST
from marl.tasks.bargaining.tactics import AGREE, NOTHING
from tests.helpers import long

ALL = 3  # the action that asks for the most
HALF = 8
ITEMS = "marl/deal-or-no-deal-v0"


@pytest.fixture
def instance(tmp_path):
    (tmp_path / "instances.txt").write_text("1,2,3 8,1,0 4,0,2\n")
    return tmp_path / "instances.txt"


def played(env, moves, seed=0):
    """Returns who opened, and the last rewards and info."""
    env.reset(seed=seed)
    (opener,) = env.agents
    for move in moves:
        _, rewards, _, _, infos = env.step({env.agents[0]: move})
    assert not env.agents
    return opener, rewards, infos["first"]


def test_an_agreement_pays_each_its_own_points_and_is_judged_against_every_outcome(instance):
    env = pettingzoo.make("parallel", ITEMS, instances=instance)
    by_opener = {opener: rest for opener, *rest in (played(env, [ALL, ACCEPT], seed) for seed in range(4))}
    assert by_opener["first"][0] == {"first": 10, "second": 6}  # it leaves the balls, which are nothing to it
    assert by_opener["second"][0] == {"first": 2, "second": 10}
    facts = {
        "agreed": True,
        "pareto_optimal": True,
        "welfare": 16,
        "best_welfare": 16,
        "nash_product": 60,
        "best_nash_product": 60,
    }
    assert facts.items() <= by_opener["first"][1].items()
    assert by_opener["second"][1]["nash_product"] == 20


def test_an_outcome_that_wastes_something_is_not_pareto_optimal(instance):
    class Wasteful(tactics.Tactic):
        def move(self, turn, offer):
            return 23  # the first side takes everything

    batch = marl.make_batched(ITEMS, env_kwargs={"instances": instance})
    batch.begin(batch.everyone)
    batch.hand_over(0, 1, Wasteful)
    step = None
    while step is None or not step.ended[0]:
        step = batch.advance(batch.everyone, np.full((1, 2, 1), ACCEPT if batch._sides.latest[0, 0, 0] >= 0 else ALL))
    assert step.rewards.tolist() == [[10, 0]] and batch.infos(0)["pareto_optimal"] is False


def test_without_agreement_each_gets_its_reservation_value_at_the_deadline():
    env = pettingzoo.make("parallel", "marl/issues-v0", turns=7)
    _, rewards, info = played(env, [ALL] * 7, seed=3)
    assert [rewards["first"], rewards["second"]] == env.batch._scenarios[0].reservations.tolist() and all(
        rewards.values()
    )
    assert not info["agreed"] and "pareto_optimal" not in info and info["nash_product"] == 0


def test_an_uncertain_deadline_is_uniform_and_nobody_can_see_it():
    batch = marl.make_batched(ITEMS, copies=400, env_kwargs={"doubt": 0.4})
    seen = batch.begin(batch.everyone)
    copies = batch.everyone
    ended = []
    while len(copies):
        clocks = seen.leaves[0][:, 0, ACTIONS : ACTIONS + 4]
        assert (clocks == clocks[0]).all()
        step = batch.advance(copies, np.full((len(copies), 2, 1), ALL))
        assert step.ended.mean() == pytest.approx(clocks[0, 3], abs=0.07)
        ended.append(step.ended.sum())
        seen = step.observation[~step.ended]
        copies = copies[~step.ended]
    assert ended[:5] == [0] * 5 and len(ended) == 10 and min(ended[5:]) > 55


@pytest.mark.parametrize("number", range(8))
def test_each_offer_is_what_a_plain_search_finds(number):
    rng = np.random.default_rng(number)
    scenario = scenarios.drawn(rng, None, None)
    utilities = scenario.utilities[0]
    reservation = float(scenario.reservations[0])
    side = sides.blank(len(utilities) + 5)
    sides.seat(side, utilities)
    side.guesses[:] = rng.random(len(side.guesses))
    received = rng.integers(len(utilities), size=3)
    for outcome in received:
        sides.receive(side, outcome)
    sides.send(side, utilities.argmax())
    sides.choose_offers(side, len(utilities), reservation)

    assert (utilities.min(), utilities.max()) == (0, pytest.approx(1))
    for level, least in enumerate(np.linspace(utilities.max(), reservation, sides.LEVELS)):
        assert side.offers[3 + level] == max(np.flatnonzero(utilities >= least - 1e-7), key=side.guesses.__getitem__)
    assert side.offers[NEXT_BEST] == utilities.argsort()[-2]
    for action, outcome in ((ACCEPT, received[-1]), (THEIR_BEST, max(received, key=utilities.__getitem__))):
        assert side.offers[action] == (outcome if utilities[outcome] >= reservation else NOTHING)
    points = list(map(tuple, scenario.utilities.T))
    optimal = {a for a in points[:60] if not any(b != a and b[0] >= a[0] and b[1] >= a[1] for b in points[:60])}
    assert set(map(tuple, scenarios.frontier_of(scenario.utilities[:, :60]).T)) == optimal


@pytest.mark.parametrize("name", ["marl/issues-v0", ITEMS])
def test_a_side_sees_nothing_of_the_others_utilities_until_it_offers(name):
    batch = marl.make_batched(name, env_kwargs={"turns": 10})
    draws = [batch._drawn(np.random.default_rng(seed)) for seed in range(300)]
    first = draws[0]
    other = next(each for each in draws[1:] if each.sizes.tolist() == first.sizes.tolist()) if name == ITEMS else None
    theirs = first.worths[1] ** 2 if other is None else other.worths[1]
    seen = []
    for worths, reservation in ((first.worths[1], 0), (theirs, 0.3)):
        scenario = scenarios.Scenario(first.sizes, np.stack([first.worths[0], worths]), np.float32([0, reservation]))
        batch._drawn = lambda rng, scenario=scenario: scenario
        batch.seed(0)
        seen.append(batch.begin(batch.everyone).leaves[0][0])
    assert (seen[0][0] == seen[1][0]).all() and (seen[0][1] != seen[1][1]).any()


def test_guesses_come_to_follow_what_the_other_side_wants():
    correlations = []
    for seed in range(20):
        scenario = scenarios.drawn(np.random.default_rng(seed), 4, 4)
        side = sides.blank(256)
        sides.seat(side, scenario.utilities[0])
        counts = np.zeros((4, 4), np.float32)
        guessing.by_frequency(side, scenario.outcomes, counts, NOTHING)
        before = np.corrcoef(side.guesses, scenario.utilities[1])[0, 1]
        for outcome in np.argsort(-scenario.utilities[1])[:15]:
            sides.receive(side, outcome)
            guessing.by_frequency(side, scenario.outcomes, counts, outcome)
        correlations.append((before, np.corrcoef(side.guesses, scenario.utilities[1])[0, 1]))
    before, after = np.mean(correlations, 0)
    assert before < 0.6 and after > 0.8


def test_the_rules_of_deal_or_no_deal_allow_just_these_instances():
    pools, first, second = scenarios.every_split().transpose(1, 0, 2)
    assert set(pools.sum(1)) == {5, 6, 7} and pools.min() == 1
    assert ((pools * first).sum(1) == 10).all() and ((pools * second).sum(1) == 10).all()
    assert (first + second).all() and (first * second).any(1).all()
    assert [[1, 2, 3], [8, 1, 0], [4, 0, 2]] in scenarios.every_split().tolist()


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("", "holds no instances"),
        ("1,2,3 8,1,0", "Line 1 .* must be a pool"),
        ("\n1,2,3 8,1,1 4,0,2", "Line 2 .* worth 10"),
        ("1,2,3 8.5,1,0 4,0,2", "must be a pool"),
    ],
)
def test_a_bad_file_of_instances_is_refused_by_line(instance, text, complaint):
    instance.write_text(text)
    with pytest.raises(marl.UsageError, match=complaint):
        marl.make_batched(ITEMS, env_kwargs={"instances": instance})


def test_micro_concedes_one_outcome_for_each_new_offer_and_no_tactic_goes_below_its_reservation():
    rng = np.random.default_rng(0)
    brief = tactics.Brief(scenarios.drawn(np.random.default_rng(3), 3, 4), 1, True, 60, rng)
    utilities = brief.scenario.utilities[1]
    ranking = np.argsort(-utilities)
    micro = tactics.Micro(brief)
    moves = [micro.move(turn, offer) for turn, offer in enumerate([NOTHING, ranking[-1], ranking[-2], ranking[-2]])]
    assert moves[:3] == ranking[:3].tolist() and moves[3] in moves[:3] and micro.move(4, ranking[3]) == AGREE
    for kind, turn in itertools.product((tactics.ByTime, tactics.Tough), range(60)):
        move = kind(brief).move(turn, ranking[-1])
        assert move != AGREE and utilities[move] >= brief.scenario.reservations[1] > 0


def test_an_episode_in_progress_is_saved_and_restored():
    first, second = (marl.make_batched("marl/issues-v0", copies=3, seed=seed) for seed in (0, 1))
    first.reset()
    for _ in range(3):
        first.step(np.full((3, 2, 1), NEXT_BEST))
    second.load_state_dict(first.state_dict())
    for _ in range(20):
        np.testing.assert_equal(*(vars(each.step(np.full((3, 2, 1), HALF))) for each in (first, second)))


@pytest.mark.charts
@pytest.mark.parametrize("steps", [200, long(250_000)])
def test_self_play_is_reported_against_the_frontier_and_serves_any_scenario(train, steps):
    brief = {"copies": 8, "eval_episodes": 8, "hidden": 8, "gifs": True, "rollout_steps": 200} if steps < 1000 else {}
    run = train(ITEMS, steps=steps, **brief)
    (report,) = json.loads((run.path / "result.json").read_text())["reports"]
    assert len(report["bargains"]) == 8 and "Pareto frontier" in (run.path / "report.html").read_text()
    if not brief:
        assert report["info"]["agreed"]["final"] > 0.9 and report["info"]["pareto_optimal"]["final"] > 0.85
    other = marl.evaluate(run, env="marl/issues-v0", env_kwargs={"issues": 7, "values": 3, "turns": 10}, episodes=4)
    assert 0 < other["info"]["welfare"]["final"] <= other["info"]["best_welfare"]["final"]
