"""How many rounds a team takes, and how twins part."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

import marl
from marl.deploy.agent import Agent
from marl.deploy.policy import Policy
from tests.helpers import BRIEF, long, make_team, negotiate, random_inputs, saved

SEEN = {f"agent_{seat}": np.float32([seat, 1, 2]) for seat in range(4)}


class Volunteers(marl.VectorEnv):
    """Twins who see the same are paid 1 if exactly one of them acts."""

    def __init__(self, twins=3):
        self.possible_agents = [f"twin_{seat}" for seat in range(twins)]

    def observation_space(self, agent):
        return spaces.Box(0, 1, (1,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def setup(self, copies):
        self.seen = dict.fromkeys(self.possible_agents, np.ones((copies, 1), np.float32))

    def reset(self, copies, seeds):
        return self.seen, {}

    def step(self, actions):
        paid = (sum(actions.values()) == 1).astype(float)
        return self.seen, dict.fromkeys(actions, paid), np.ones(len(paid), bool), np.zeros(len(paid), bool), {}


@pytest.mark.parametrize(
    ("settings", "least", "most"),
    [
        ({}, 0.9, 1),
        ({"private_input": False}, 0, 0),
        long({"algo": "maddpg", "steps": 10_000, "copies": 8}, 0.9, 1),
        *(long({"protocol": protocol}, 0.9, 1) for protocol in ("commnet", "tarmac")),
    ],
    ids=str,
)
@pytest.mark.usefixtures("seed")
def test_twins_part_by_their_private_inputs_even_in_greedy_play(train, settings, least, most):
    usual = {"algo": "mappo", "steps": 3000 if most == 0 else 30_000, "copies": 250}
    run = train(Volunteers, eval_every=10**6, eval_episodes=4, **usual | settings)
    actor = marl.load_policy(run)._actor
    inputs = random_inputs(actor, copies=1000)
    inputs.leaves[0][:], inputs.history.filled[:] = 1, False
    with torch.no_grad():
        acts = negotiate(actor, inputs).commit.argmax(2)  # with random inputs, and not with one team's sequence
    assert least <= (acts.sum(1) == 1).float().mean() <= most
    assert marl.evaluate(run, episodes=4, deterministic=True)["mean_return"] == most


@pytest.mark.parametrize(
    ("env", "settings", "expected"),
    [
        (Volunteers, {}, True),
        ("marl/recall-v0", {}, True),
        ("marl/rendezvous-v0", {}, False),
        ("marl/rendezvous-v0", {"private_input": True}, True),
        (Volunteers, {"rounds": 0}, False),
        (Volunteers, {"share_parameters": False}, False),
    ],
)
def test_agents_get_one_where_twins_can_talk(train, env, settings, expected):
    assert saved(train(env, **BRIEF | {"steps": 2}, **settings))["policy"]["private_input"] is expected


def test_a_trained_teams_inputs_repeat_with_each_episode_and_change_with_the_step_the_seat_and_the_seed():
    team = make_team(private_input=True, history=0)

    def drawn(policy):
        policy.reset()
        return np.array([policy.act(SEEN) and policy._latest.noise.private.flatten().tolist() for _ in range(400)])

    policy = Policy(team)
    inputs = drawn(policy)
    assert (inputs == drawn(policy)).all() and (inputs[0] != drawn(Policy(team, seed=1))[0]).all()
    assert np.diff(np.sort(inputs[0])).min() > 0.14 and inputs.min() >= 0 and inputs.max() < 1
    assert np.bincount(inputs.argmax(1)) / 400 == pytest.approx([1 / 4] * 4, abs=0.07)


@pytest.mark.parametrize("protocol", ["negotiate", "tarmac"])
def test_a_decision_that_draws_fewer_rounds_is_that_of_a_team_with_so_many(protocol):
    team = make_team(rounds=1, most_rounds=3, anneal_std=0, protocol=protocol)
    inputs = random_inputs(team, copies=60)
    output = negotiate(team, inputs, deterministic=False)
    taken = (output.rates[:, 0] > 0).sum(1)
    assert set(taken.tolist()) == {1, 2, 3}
    for rounds in (3, 2, 1):
        team.network.exchange.ask_for(rounds)
        torch.testing.assert_close(output.commit[taken == rounds], negotiate(team, inputs).commit[taken == rounds])


@pytest.mark.parametrize(("mean", "rounds"), [(0.8, 21), (0.5, 7), (0, 1), (1, 40)])
def test_rounds_stop_once_the_rate_is_under_a_hundredth(mean, rounds):
    team = make_team(rounds=40, anneal_mean=mean, history=0)
    policy, agent = Policy(team), Agent(team, "agent_0")
    policy.act(SEEN)
    offers = [agent.propose(SEEN["agent_0"]), *(agent.revise({}) for _ in range(agent.rounds))]
    assert len(policy.trace()["agent_0"]["rates"]) == sum(map(bool, offers)) == rounds and agent.rounds == 40


def test_further_rounds_stop_in_each_copy_once_its_proposals_do():
    team = make_team(rounds=1, most_rounds=60, anneal_mean=1, history=0)
    with torch.no_grad():
        team.network.exchange.protocol.reviser.reflect.weight.mul_(0.1)  # or its proposals might never settle
    inputs = random_inputs(team, copies=8)
    team.network.exchange.ask_for(60)
    early = negotiate(team, inputs)
    team.network.exchange._fewest = 60
    taken = (early.rates[:, 0] > 0).sum(1)
    assert 2 < taken.min() < taken.max() == len(early.offers) < 40
    torch.testing.assert_close(early.commit, negotiate(team, inputs).commit, atol=0.01, rtol=0)


@pytest.mark.parametrize("protocol", ["negotiate", long("tarmac")])
@pytest.mark.usefixtures("seed")
@pytest.mark.long
def test_more_rounds_buy_more_hops_as_far_as_it_has_learned_and_never_hurt(train, capsys, protocol):
    settings = {"algo": "mappo", "steps": 30_000, "copies": 100, "history": 0, "discount": 0, "eval_every": 10**6}
    run = train("marl/relay-v0", rounds=1, most_rounds=3, protocol=protocol, eval_episodes=9, **settings)
    results = [marl.evaluate(run, rounds=rounds, episodes=200) for rounds in (1, 2, 3, 16)]
    assert [each["mean_return"] / 10 for each in results] == pytest.approx([-2 / 12, -1 / 12, 0, 0], abs=0.025)
    assert [each["rounds_used"] for each in results] == pytest.approx([1, 2, 3, 3], abs=0.01)
    assert "has learned to use 3 rounds at most" in capsys.readouterr().err


@pytest.mark.parametrize("settings", [{"rounds": 5}, {"delay": 1}, {"talk_cost": 0.1}])
def test_most_rounds_is_refused_where_it_cannot_work(settings):
    with pytest.raises(marl.UsageError, match="--most-rounds"):
        make_team(most_rounds=4, **settings)
