import copy
import json
import shutil

import numpy as np
import pytest
import safetensors.torch
from gymnasium import spaces
from torch import nn

import marl
from marl import UsageError
from marl.deploy.policy import Policy
from marl.envs.actions import to_flat
from tests.helpers import BRIEF, greedy_collector, long, make_team, saved
from tests.stage import BOX, COMINGS_AND_GOINGS, STEADY, Stage

SEEN = {f"agent_{i}": np.float32([i, 1, 2]) for i in range(3)}
PAID = dict.fromkeys(SEEN, 1.0)


class Fixed(Stage):
    def reset(self, seed=None, options=None):
        return super().reset(7)


def play(policy, env):
    policy.reset()
    (observations, infos), rewards = env.reset(), None
    while env.agents:
        observations, rewards, _, _, infos = env.step(policy.act(observations, rewards, infos=infos, agents=env.agents))
    return np.concatenate([to_flat(env.actions[a], action) for step in env.sent for a, action in step.items()])


GRU_WITHOUT_REWARDS = {"memory": "gru", "history_rewards": False}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("action_repeat", "more"), [(1, {}), (3, GRU_WITHOUT_REWARDS), long(3, {}), long(1, GRU_WITHOUT_REWARDS)], ids=str
)
@pytest.mark.parametrize(
    "stage", [(STEADY, BOX), (COMINGS_AND_GOINGS, BOX), (COMINGS_AND_GOINGS, spaces.Discrete(6), "info")]
)
def test_a_loaded_policy_acts_as_it_does_in_a_collector(train, stage, action_repeat, more):
    settings = {"history": 2, "reward_split": "mean", "action_repeat": action_repeat, **more}
    policy = marl.load_policy(train(lambda: Stage(*stage), **BRIEF, **settings))
    collected = Fixed(*stage)
    with marl.make_batched(lambda: collected) as batch:
        greedy_collector(policy._actor, batch).play_out()
    expected = np.concatenate([to_flat(stage[1], action) for step in collected.sent for action in step.values()])
    for _ in range(2):  # the second shows that reset() forgets
        np.testing.assert_allclose(play(policy, Fixed(*stage)), expected, atol=1e-6)


def test_histories_need_rewards_and_a_refused_call_changes_nothing():
    team = make_team(3)
    policy, undisturbed = Policy(team), Policy(team)
    policy.act(SEEN), undisturbed.act(SEEN)
    for rewards, complaint in [
        (None, "got none for agent_0"),
        ({"agent_0": 1}, "agent_1"),
        (PAID | {"agent_2": np.nan}, "NaN"),
    ]:
        with pytest.raises(UsageError, match=complaint):
            policy.act(SEEN, rewards)
    np.testing.assert_equal(policy.act(SEEN, PAID), undisturbed.act(SEEN, PAID))


def test_a_copy_of_a_policy_that_has_acted_acts_as_it_does():
    policy = Policy(make_team(3))
    policy.act(SEEN), policy.act(SEEN, PAID)
    twin, other = copy.deepcopy(policy), {agent: -seen for agent, seen in SEEN.items()}
    np.testing.assert_equal(twin.act(other, PAID), policy.act(other, PAID))


def test_without_history_no_rewards_are_needed():
    policy = Policy(make_team(3, history=0))
    np.testing.assert_equal(policy.act(SEEN), policy.act(SEEN))
    assert (policy.act(SEEN, deterministic=False)["agent_0"] != policy.act(SEEN)["agent_0"]).all()


@pytest.mark.parametrize("settings", [{"history_rewards": False}, {"history": 0, "memory": "gru"}])
def test_a_policy_can_remember_without_rewards(settings):
    team = make_team(3, **settings)
    unpaid, paid = Policy(team), Policy(team)
    first = unpaid.act(SEEN), paid.act(SEEN)
    np.testing.assert_equal(second := unpaid.act(SEEN), paid.act(SEEN, PAID))
    assert (second["agent_0"] != first[0]["agent_0"]).all()


def test_one_that_leaves_with_no_word_of_its_reward_does_not_move_its_teams_mean():
    team, results = make_team(3, reward_split="mean"), []
    for last in ({}, {"agent_2": 2.0}, {"agent_2": 0.0}):
        policy = Policy(team)
        policy.act(SEEN)
        results.append(
            policy.act(SEEN, {"agent_0": 1.0, "agent_1": 3.0} | last, agents=["agent_0"])["agent_0"].tolist()
        )
    assert results[0] == results[1] != results[2]


def test_rewards_of_the_absent_and_the_newly_joined_are_ignored():
    team, results = make_team(3, reward_split="mean"), []
    for extra in ({}, {"agent_1": 50.0, "agent_2": np.nan}, {"agent_0": 50.0}):
        policy = Policy(team)
        policy.act(SEEN, agents=["agent_0"])
        results.append(policy.act(SEEN, {"agent_0": 1.0} | extra, agents=["agent_0", "agent_1"])["agent_0"].tolist())
    assert results[0] == results[1] != results[2]


@pytest.mark.parametrize(
    "observations", [np.zeros(3), {"bob": np.zeros(3)}, {"agent_0": np.zeros(2)}, {"agent_0": [np.inf] * 3}]
)
def test_bad_observations_are_refused(observations):
    with pytest.raises(UsageError, match="agent_0"):
        Policy(make_team(3)).act(observations)


def test_a_trace_lists_every_round_and_ends_in_the_action():
    policy = Policy(make_team(3, topology="line", rounds=2, message_size=5))
    actions = policy.act(SEEN)
    trace = json.loads(json.dumps(policy.trace()))
    assert trace["agent_1"]["heard"] == [["agent_0", "agent_2"]] * 2 and trace["agent_0"]["heard"] == [["agent_1"]] * 2
    assert trace["agent_2"]["rates"] == pytest.approx([1, 0.8])
    assert np.shape(trace["agent_2"]["messages"]) == (2, 5)
    first, second, last = trace["agent_2"]["proposals"]
    assert first != second != last == pytest.approx(actions["agent_2"].tolist())


class Averaging(nn.Module):
    def __init__(self, sizes):
        super().__init__()
        self.layer = nn.Linear(sizes.context + sizes.heard, sizes.offer)

    def forward(self, context, offer, heard, audible, rate):
        return self.layer(
            nn.functional.pad(context, (0, heard.shape[-1])) + nn.functional.pad(heard.mean(2), (context.shape[-1], 0))
        )


@pytest.mark.slow
@pytest.mark.parametrize("algo", ["maddpg", "ppo"])
def test_own_parts_are_trained_and_must_be_passed_again(train, algo):
    made = []
    parts = {"proposer": nn.Linear, "reviser": Averaging}

    def critic(inputs, outputs):
        made.append(nn.Linear(inputs, outputs))
        nn.init.zeros_(made[-1].bias)
        return made[-1]

    run = train(
        "marl/relay-v0",
        **BRIEF,
        algo=algo,
        critic=critic,
        topology=lambda agents: {agents[1]: agents[:1]},
        **parts,
    )
    assert made[0].bias.any()
    with pytest.raises(UsageError, match=r"its own reviser.*Averaging"):
        marl.load_policy(run, proposer=nn.Linear)
    policy = marl.load_policy(run, **parts)
    policy.act({agent: [0.5] for agent in policy.agents})
    assert [entry["heard"][0] for entry in policy.trace().values()] == [[], ["agent_0"], [], []]


def test_loading_prefers_the_best_falls_back_and_names_what_is_wrong(train, tmp_path):
    folder = shutil.move(train("marl/rendezvous-v0", **BRIEF), tmp_path / "moved")
    best = folder / "checkpoints" / "best.safetensors"
    assert json.loads(best.with_suffix(".json").read_text())["eval_return"] == saved(folder, "best")["eval_return"]
    best.write_bytes(best.read_bytes()[:-9])
    with pytest.raises(UsageError, match=r"best\.safetensors is damaged"):
        marl.load_policy(folder, "best")
    safetensors.torch.save_file({}, best, {"marl": '{"format_version": 99}'})
    with pytest.raises(UsageError, match="format version 99"):
        marl.load_policy(folder)
    best.unlink()
    assert marl.load_policy(folder).agents == ["agent_0", "agent_1"]
    with pytest.raises(UsageError, match="not a run folder"):
        marl.load_policy(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("masks", ["info", "info, beside a Dict"])
def test_masks_in_infos_are_required_and_an_empty_one_means_the_agent_has_left(train, masks):
    def make():
        return Stage(COMINGS_AND_GOINGS, spaces.Discrete(6), masks)

    policy, env = marl.load_policy(train(make, **BRIEF)), make()
    observations, infos = env.reset(0)
    with pytest.raises(UsageError, match="infos=infos"):
        policy.act(observations)
    observations, rewards, _, _, infos = env.step(policy.act(observations, infos=infos))
    assert set(observations) == {"a", "b"} and set(policy.act(observations, rewards, infos=infos)) == {"b"}
