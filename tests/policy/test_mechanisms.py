"""A choice and a reward that no learner, collector or exporter knows of."""

import signal

import numpy as np
import pytest
import torch
from gymnasium import spaces

import marl
from marl.algorithms import DDPG, PPO
from marl.algorithms.choices import credits_of, score_function_loss
from marl.policy.mechanisms import Choice
from tests.helpers import BRIEF, Rig, long, make_config, rows, weights
from tests.training.test_resume import signal_self, stopped


class Shifts(marl.VectorEnv):
    """Action 1 is work. It pays 1 on a busy step, which the agent sees, and nothing on any other."""

    possible_agents = ("a", "b")

    def setup(self, copies):
        self.rng, self.busy, self.time = np.random.default_rng(0), np.zeros((copies, 2, 1), "f"), np.zeros(copies)

    def observation_space(self, agent):
        return spaces.Box(0, 1, (1,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, copies, seeds):
        self.time[copies] = 0
        return self.busy.copy(), {}

    def step(self, actions):
        rewards = self.busy[..., 0] * np.stack([actions["a"], actions["b"]], 1)
        self.busy, self.time = self.rng.integers(2, size=self.busy.shape).astype("f"), self.time + 1
        return self.busy.copy(), rewards, self.time >= 8, False, {}


class Rest(marl.nn.Mechanism):
    choices, pay = {"rest": 2}, 0.5

    def apply(self, chosen, actions, masks):
        rests = chosen["rest"][..., 1:]
        idle = torch.zeros_like(actions)
        idle[..., 0] = 1
        return actions.lerp(idle, rests), {"rest": self.pay * rests[..., 0]}


class Fined(Rest):
    pay = -0.5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algo", "mechanism", "rests_when_idle"),
    [
        ("mappo", Rest, 1),
        ("mappo", Fined, 0),
        ("maddpg", Rest, 1),
        long("maddpg", Fined, 0),
        *(long(algo, *case) for algo in ("ppo", "sac", "masac", "qmix") for case in [(Rest, 1), (Fined, 0)]),
    ],
)
@pytest.mark.long
def test_agents_rest_exactly_when_that_pays_more_than_work(train, seed, algo, mechanism, rests_when_idle):
    settings = {"steps": 2000, "rollout_steps": 128, "warmup": 200, "batch_size": 64, "update_ratio": 0.15}
    settings |= {"rounds": 1, "history": 0, "discount": 0.5, "policy_lr": 3e-3, "eval_deterministic": True}
    run = train(
        Shifts,
        **BRIEF | settings | {"epochs": 4, "hidden": 64, "critic_hidden": 128},
        algo=algo,
        mechanism=mechanism,
        seed=seed,
    )
    policy = marl.load_policy(run, mechanism=mechanism)
    actions = policy.act({"a": np.float32([0]), "b": np.float32([1])})
    assert [policy.trace()[agent]["choices"] for agent in "ab"] == [{"rest": rests_when_idle}, {"rest": 0}]
    assert actions["b"] == 1 and not (rests_when_idle and actions["a"])
    assert rows(run)[-1]["reward/rest"] == pytest.approx(0.25 * rests_when_idle, abs=0.12)


def test_a_step_records_the_choice_its_reward_and_the_action_that_it_led_to():
    rig = Rig(Shifts, algo="ppo", mechanism=Rest, reward_scale=2.0, copies=20)
    trajectory = rig.collect().trajectory
    rests = trajectory.choices["rest"].sample[..., 1] == 1
    assert 0.3 < rests.mean() < 0.7 and trajectory.samples[rests][:, 1].any()
    assert (trajectory.actions[rests] == [1, 0]).all() and (trajectory.actions == trajectory.samples)[~rests].all()
    assert not trajectory.raw_rewards[rests].any()
    np.testing.assert_allclose(rig.algorithm.shaped_rewards(trajectory), 2 * (trajectory.raw_rewards + 0.5 * rests))

    with torch.no_grad():  # whatever the weights become, a rerun chooses the same
        rig.actor.network.chooser.network.last.bias.copy_(torch.tensor([30.0, 0]))
        given = trajectory.to("cpu")
        rerun = rig.actor(given.inputs, given.state, given.noise)[0].choices["rest"]
    assert rerun.sample.equal(given.choices["rest"].sample)
    np.testing.assert_allclose(rerun.log_prob, -30 * rests, atol=1)


def test_replay_sums_the_rewards_of_later_choices_and_leaves_the_first_to_the_policys_loss():
    rig = Rig(Shifts, algo="ddpg", mechanism=Rest, n_step=3, copies=1)
    rig.algorithm.take(rollout := rig.collect())
    sampled = rig.algorithm.replay.transitions(np.zeros(5, int), np.arange(5)).added_rewards["rest"]
    paid = rollout.trajectory.added_rewards["rest"]
    assert paid.any() and not sampled[:, 0].any()
    np.testing.assert_array_equal(sampled[:, 1:], [paid[row + 1 : row + 3] for row in range(5)])


def test_a_late_choice_is_credited_with_what_its_team_gains_when_it_takes_effect():
    rig = Rig(
        "marl/relay-v0", algo="ppo", talk_cost=0.1, delay=1, copies=2, episode_limit=3, env_kwargs={"n_agents": 2}
    )
    advantages = torch.arange(12.0).view(6, 2)  # two episodes; a row's team total is 4 * row + 1
    credit = credits_of(rig.collect().trajectory.to("cpu"), advantages, advantages, rig.algorithm._team_mean, 0.5)
    assert credit["send"].advantages.T.tolist() == [[2.5, 4.5, 0, 8.5, 10.5, 0]] * 2


@pytest.mark.parametrize(("for_team", "delay"), [(False, 0), (True, 0), (False, 1)])
def test_the_score_function_loss(for_team, delay):
    log_probs, gains = -torch.tensor([[1.0], [2], [3], [4]]), torch.tensor([[4.0], [8], [12], [16]])
    cost = torch.tensor([[1.0], [5], [10], [15]])  # at 2 a unit, its mean is 15.5, and 6 over the first two rows
    choice = Choice(None, log_probs, torch.ones(4, 1, dtype=torch.bool), None, None, cost, for_team, delay)
    loss = score_function_loss({"x": choice}, gains, 10 * gains - 1.5, torch.full((4, 1), 2.0), 2, 0.5, 0.0)
    by_hand = {
        (False, 0): 15.5 + (4 + 16 + 36 + 64) / 4,
        (True, 0): 15.5 + (38.5 + 2 * 78.5 + 3 * 118.5 + 4 * 158.5) / 4,
        (False, 1): 6 + 0.5 * (12 + 2 * 16) / 2,
    }
    assert float(loss) == pytest.approx(by_hand[for_team, delay])


@pytest.mark.slow
@pytest.mark.parametrize("algo", ["ppo", "qmix", long("ddpg")])
def test_a_run_with_one_resumes_exactly_and_opens_only_with_it(train, tmp_path, algo):
    settings = BRIEF | {"algo": algo, "mechanism": Rest, "lr_schedule": "constant", "steps": 160, "update_every": 40}
    settings |= {"fragments": True}
    run = stopped(train, tmp_path / "run", 80, signal_self(signal.SIGTERM), env="marl/levers-v0", **settings)
    marl.resume(run, mechanism=Rest)
    assert weights(run).equal(weights(train("marl/levers-v0", **settings)))
    with pytest.raises(marl.UsageError, match="trained with its own mechanism"):
        marl.load_policy(run)


def mechanism_with(**parts):
    return type("Odd", (Rest,), parts)


@pytest.mark.parametrize(
    ("mechanism", "cause"),
    [
        (dict, "not a subclass of marl.nn.Mechanism"),
        (mechanism_with(choices={}), "two options or more"),
        (mechanism_with(choices={"rest": 1}), "two options or more"),
        (mechanism_with(choices={"send": 2}), "cannot call a choice send"),
        (mechanism_with(apply=lambda self, chosen, actions, masks: None), "must return actions and rewards"),
        (mechanism_with(apply=lambda self, chosen, actions, masks: (actions, chosen)), r"shape \(\d+, 2, 2\), not"),
        (mechanism_with(pay=np.nan), "NaN"),
    ],
)
def test_a_faulty_one_is_named(train, mechanism, cause):
    with pytest.raises((marl.UsageError, marl.RunError), match=cause):
        train(Shifts, **BRIEF, algo="ppo", mechanism=mechanism)


@pytest.mark.parametrize("base", [PPO, DDPG])
@pytest.mark.parametrize(
    ("settings", "promise"), [({"mechanism": Rest}, "learns_choices"), ({"talk_cost": 0.1}, "learns_to_send")]
)
def test_a_policy_loss_of_ones_own_must_say_that_it_trains_choices(base, settings, promise):
    methods = {"policy_loss": lambda *arguments: base.policy_loss(*arguments)}
    with pytest.raises(marl.UsageError, match=f"needs a loss for .*{promise}"):
        make_config(algo=type("Own", (base,), methods), **settings)
    make_config(algo=type("Own", (base,), methods | {promise: True}), **settings)


def test_it_is_given_and_gives_only_actions_that_can_be_taken():
    def apply(self, chosen, actions, masks):
        return 10 * actions, {"energy": actions.abs().amax(-1)}

    network = Rig("marl/rendezvous-v0", algo="ppo", mechanism=mechanism_with(apply=apply)).actor.network
    choices = {"rest": Choice(torch.zeros(1, 2, 2), None, None, None)}
    actions, rewards = network.carry_out(choices, torch.tensor([[[-3.0], [0.5]]]), None, torch.ones(1, 2, dtype=bool))
    assert actions.tolist() == [[[-1], [1]]] and rewards["energy"].tolist() == [[1, 0.5]]
