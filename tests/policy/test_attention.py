import json

import numpy as np
import pettingzoo
import pytest
import torch
from pettingzoo.utils import BaseParallelWrapper

import marl
from marl.policy.memory import attended
from marl.viz.trace import trace
from tests.helpers import BRIEF, long, make_team, negotiate, random_inputs


def test_weights_are_each_heads_softmax_over_the_filled_steps():
    query, filled = torch.tensor([[[1.0, -1]]]), torch.tensor([[[True, True, False]]])
    keys = torch.tensor([[[[0.0, 0], [np.log(3), np.log(4)], [9, -9]]]]).float()
    values = torch.tensor([[[[4.0, 5], [8, 10], [99, 99]]]])
    parts, weights = attended(query, keys, values, filled)
    assert parts.sum(2).flatten().tolist() == pytest.approx([0.25 * 4 + 0.75 * 8, 0.8 * 5 + 0.2 * 10])
    assert weights.flatten().tolist() == pytest.approx([(0.25 + 0.8) / 2, (0.75 + 0.2) / 2, 0])


@pytest.mark.parametrize("history", [1, 4, 7])
def test_a_convolved_step_depends_on_all_earlier_ones_and_on_no_later_one(history):
    attention = make_team(1, memory="attention", history=history).network.encoder.attention
    steps, filled = torch.randn(1, 1, history + 1, attention.size), torch.ones(1, 1, history + 1, dtype=torch.bool)
    slopes = torch.autograd.functional.jacobian(lambda each: attention.convolved(each, filled).sum(-1)[0, 0], steps)
    assert (slopes[:, 0, 0].abs().sum(-1) > 0).equal(torch.ones(history + 1, history + 1).triu() > 0)


@pytest.mark.parametrize("shares", [False, True])
def test_what_is_not_filled_counts_for_nothing_and_a_neighbours_past_counts_only_if_shared(shares):
    team = make_team(2, memory="attention", history=3, rounds=1, share_observations=shares)
    inputs = random_inputs(team)
    inputs.history.filled[:, :, 2] = False
    before = negotiate(team, inputs).commit
    inputs.history.leaves[0][:, :, 2] += 5
    assert negotiate(team, inputs).commit.equal(before)

    exchange = team.network.exchange
    exchange.tamper = lambda sent, _: sent * (torch.arange(exchange.width) >= exchange.offer_size)
    before = negotiate(team, inputs).commit
    inputs.history.rewards[:, 1, 1] += 5
    assert negotiate(team, inputs).commit[:, 0].equal(before[:, 0]) != shares


def test_the_trace_has_weights_over_time_and_over_the_neighbours_that_were_heard():
    team = make_team(3, memory="attention", history=2, share_observations=True, bits=1, drop_rate=1e-9)
    inputs, noise = random_inputs(team, 1), team.draw_noise(1, np.random.default_rng(0))
    inputs.history.filled[0, 1, 1] = noise.delivered[0, 0, 1, 1] = False
    traces = trace(team, inputs, {}, noise)
    assert sum(traces["agent_1"]["attention"]["time"][:2]) == pytest.approx(1)
    first, second = traces["agent_0"]["attention"]["neighbours"]
    assert (list(first), list(second)) == (["agent_1", "agent_2"], ["agent_1"])
    assert np.sum(list(first.values())) == pytest.approx(1) and first["agent_1"][2] == 0 < first["agent_2"][2]


def test_it_has_a_window_by_default_and_analyse_draws_both_kinds_of_weights(train):
    run = train("marl/relay-v0", **BRIEF, algo="ppo", memory="attention", share_observations=True)
    weights = marl.analyse(run, episodes=4)["attention"]
    assert np.shape(weights["by_step"]) == (10, 9) and weights["by_step"][0] == pytest.approx([1] + [0] * 8)
    assert (np.array(weights["by_speaker"]) > 0).tolist() == (np.eye(4, k=1) + np.eye(4, k=-1) > 0).tolist()
    assert "analysis/attention.png" in (run.path / "report.html").read_text()
    with pytest.raises(marl.UsageError, match="needs a --history"):
        train("marl/relay-v0", memory="attention", history=0)


class HandsTied(BaseParallelWrapper):
    """An agent has no choice until the cue is due. Otherwise QMIX passes it on in its own past actions."""

    def __init__(self):
        super().__init__(pettingzoo.make("parallel", "marl/delayed-cue-v0"))

    def action_masks(self, agent):
        return np.array([1, self.env.batch._lengths[0] >= 5])


@pytest.mark.slow
@pytest.mark.parametrize("algo", ["ppo", long("qmix")])
@pytest.mark.usefixtures("seed")
@pytest.mark.long
def test_attention_solves_the_delayed_cue_and_points_at_it(train, algo):
    settings = {"algo": algo, "memory": "attention", "rounds": 0, "eval_every": 10**6}
    settings |= (
        {"steps": 8000, "copies": 50, "rollout_steps": 600, "epochs": 4}
        if algo == "ppo"
        else {"steps": 3000, "batch_size": 64}
    )
    run = train("marl/delayed-cue-v0" if algo == "ppo" else HandsTied, **settings)
    assert run.mean_return >= 0.98
    marl.analyse(run, episodes=50)
    when_it_counts = json.loads((run.path / "analysis/analysis.json").read_text())["attention"]["by_step"][5]
    assert np.argmax(when_it_counts) == 5 and when_it_counts[5] > 2 / 6  # twice an even share: one head is enough
    # A short window is no control, since an agent can learn to pass the cue on in its own past actions.
    assert train("marl/delayed-cue-v0", **settings | {"memory": "stack", "history": 0}).mean_return <= 0.5 + 0.05
