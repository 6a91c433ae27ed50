import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch.nn.utils import parameters_to_vector

from marl.algorithms import MAPPO
from marl.algorithms.updater import Gradients, _mean
from tests.helpers import BRIEF, Rig, rows
from tests.stage import COMINGS_AND_GOINGS, Stage

MIXED = spaces.Tuple([spaces.Box(-1, 3, (2,)), spaces.Discrete(3)])
RANDOM_EXCHANGE = {"rounds": 3, "anneal_std": 0.2, "drop_rate": 0.4, "history": 2}


def setup(env, steps=1, whole_episodes=True, **settings):
    rig = Rig(env, **{"algo": "mappo", **settings})
    rollout = rig.collect(steps, whole_episodes)
    rig.algorithm.follow(0)
    return (
        rig.algorithm,
        rollout.trajectory.to("cpu"),
        rollout.next_inputs.to("cpu"),
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"algo": "ppo"},
        {"algo": "ppo", "distribution": "squashed"},
        {"algo": "mappo", "distribution": "beta", "topology": "nearest:2"},
        {"algo": "mappo", "workers": 1, "fragments": True},
        {"algo": "ppo", "memory": "gru", "sequence_length": 3},
        {"algo": "mappo", "memory": "gru", "history": 0, "workers": 2, "fragments": True, "rollout_steps": 36},
    ],
)
def test_the_first_ratio_of_every_batch_is_one(train, settings):
    run = train(
        lambda: Stage(COMINGS_AND_GOINGS, MIXED),
        **BRIEF | {"steps": 400, "epochs": 3} | RANDOM_EXCHANGE | settings,
    )
    assert len(rows(run)) >= 10 and max(row["ratio_error"] for row in rows(run)) < 1e-5


@pytest.mark.parametrize("forgotten", ["rates", "delivered"])
def test_that_takes_the_stored_noise(forgotten):
    learner, trajectory, next_inputs = setup(Stage, **RANDOM_EXCHANGE)
    getattr(trajectory.noise, forgotten).fill_(1)
    assert next(learner.learn(trajectory, next_inputs))["ratio_error"] > 1e-3


def constant_critic(learner, value):
    learner.critic.head.network.last.weight.data.zero_()
    learner.critic.head.network.last.bias.data.fill_(value)


def test_returns_bootstrap_truncations_only_and_never_span_episodes():
    settings = {"copies": 1, "discount": 0.5, "gae_lambda": 1, "normalise_values": False}
    learner, trajectory, next_inputs = setup(lambda: Stage(COMINGS_AND_GOINGS), 14, **settings)
    constant_critic(learner, 1600)
    returns = learner.estimate_advantages(trajectory, next_inputs).returns
    by_agent = [returns[:, agent][trajectory.inputs.alive[:, agent]].tolist() for agent in range(4)]
    assert by_agent == [
        [10] * 2,
        [134.375, 246.75, 451.5, 841] * 2,
        [78.25, 92.5, 101, 98, 72] * 2,
        [873] * 2,
    ]


def test_a_fragment_bootstraps_at_its_cut_and_not_from_the_next_copy():
    learner, trajectory, next_inputs = setup(
        Stage, 4, False, copies=2, discount=0.5, gae_lambda=1, normalise_values=False
    )
    constant_critic(learner, 1600)
    assert learner.estimate_advantages(trajectory, next_inputs).returns[:, 0].tolist() == [420, 820] * 2


def test_advantages_are_standardised_within_teams_and_returns_within_groups():
    cast = {"red_0": (0, 3, "truncated"), "red_1": (1, 5, "terminated"), "blue_0": (0, 9, "terminated")}
    learner, trajectory, next_inputs = setup(lambda: Stage(cast), teams="by-name")
    batch = learner.estimate_advantages(trajectory, next_inputs)
    for team in ([0, 1], [2]):
        for values in (batch.advantages, batch.returns):
            live = values[:, team][trajectory.inputs.alive[:, team]]
            assert (live.mean(), live.std(correction=0)) == pytest.approx((0, 1), abs=1e-4)


def test_the_kl_stop_leaves_a_batch_early():
    def updates(target_kl):
        learner, trajectory, next_inputs = setup(Stage, epochs=10, minibatches=2, target_kl=target_kl)
        return [metrics["kl"] for metrics in learner.learn(trajectory, next_inputs)]

    assert len(updates(None)) == 20
    assert 1 <= len(updates(1e-4)) < 20


@pytest.mark.parametrize(("progress", "weight"), [(0, 0.5), (0.5, 0.25)])
def test_the_entropy_bonus_follows_its_schedule(progress, weight):
    learner, trajectory, next_inputs = setup(Stage, entropy=0.5, entropy_schedule="linear", initial_std=0.5)
    learner.follow(progress)
    loss, _ = learner.policy_loss(learner.estimate_advantages(trajectory, next_inputs))
    assert loss.item() == pytest.approx(-weight * np.log(2 * np.pi * np.e * 0.25), abs=1e-5)  # two dimensions


@pytest.mark.slow
@pytest.mark.parametrize("algo", ["ppo", "mappo"])
@pytest.mark.parametrize("live", [0, 1])
def test_updates_with_one_live_sample_or_none_are_finite(algo, live):
    learner, trajectory, next_inputs = setup(lambda: Stage(actions=MIXED), algo=algo, epochs=1)
    trajectory.inputs.alive.view(-1)[live:] = False
    assert all(np.isfinite(list(metrics.values())).all() for metrics in learner.learn(trajectory, next_inputs))
    assert all(tensor.isfinite().all() for tensor in learner.actor.state_dict().values())


@pytest.mark.slow
@pytest.mark.parametrize("algo", ["ppo", "mappo"])
def test_what_is_stored_for_an_absent_agent_changes_no_update(algo):
    results = []
    for junk in (0.0, 9.0):
        torch.manual_seed(0)
        learner, trajectory, next_inputs = setup(lambda: Stage(COMINGS_AND_GOINGS), algo=algo, epochs=1)
        for stored in (trajectory.inputs.leaves[0], trajectory.rewards, trajectory.samples, trajectory.commits):
            stored[~trajectory.inputs.alive] = junk
        results.append(
            (
                list(learner.learn(trajectory, next_inputs)),
                [w.tolist() for w in learner.actor.weights().values()],
            )
        )
    assert results[0] == results[1]


@pytest.mark.slow
@pytest.mark.parametrize("normalise", [True, False])
def test_the_first_batch_is_already_learned_in_normalised_units(train, normalise):
    class Offset(gymnasium.Env):
        observation_space, action_space = spaces.Box(99, 101, (1,)), spaces.Discrete(2)

        def reset(self, seed=None, options=None):
            self.side = np.random.default_rng(seed).integers(2)
            return [99 + 2 * self.side], {}

        def step(self, action):
            return [100], float(action == self.side), True, False, {}

    run = train(Offset, algo="ppo", steps=1000, rounds=0, eval_episodes=100, normalise_observations=normalise)
    assert (run.mean_return == 1) == normalise


@pytest.mark.slow
def test_threads_and_padding_change_no_update(monkeypatch):
    def metrics(**settings):
        torch.manual_seed(0)
        learner, trajectory, next_inputs = setup(lambda: Stage(COMINGS_AND_GOINGS), copies=11, epochs=2, **settings)
        return [[row[name] for name in sorted(row)] for row in learner.learn(trajectory, next_inputs)][1:]

    padded, threaded = metrics(), metrics(threads=3)
    monkeypatch.setattr("marl.algorithms.ppo_batches.rounded_up", int)
    np.testing.assert_allclose([padded, threaded], [metrics()] * 2, rtol=1e-3, atol=1e-5)


def test_the_action_penalty_is_the_mean_square_of_the_unsquashed_actions():
    learner, trajectory, next_inputs = setup(Stage, action_penalty=100, entropy=0)
    learner.follow(0)
    loss, _ = learner.policy_loss(learner.estimate_advantages(trajectory, next_inputs))
    assert loss.item() == pytest.approx(100 * trajectory.commits.square().mean().item(), rel=1e-3)


def test_an_observation_bonus_reaches_returns_and_no_history():
    settings = {"copies": 1, "discount": 0, "normalise_values": False, "reward_floor": 25, "reward_scale": 2}
    learner, trajectory, next_inputs = setup(Stage, observation_bonus={1: 0.5, "2": 100}, **settings)
    assert learner.estimate_advantages(trajectory, next_inputs).returns[:3, 1].tolist() == pytest.approx(
        [251, 252, 265]
    )
    assert trajectory.inputs.history.rewards[1:3, 1, 0].tolist() == [11, 21]


def unpaid_stage(pay=()):
    """It pays only while the list has something in it."""
    return Stage(on_step=lambda env, observations, rewards: pay or rewards.update(dict.fromkeys(rewards, 0.0)))


def learn_a_fragment_as_though_resumed(rig):
    learner = type(rig.algorithm)(rig.actor, rig.config)
    learner.load_state_dict(rig.algorithm.state_dict())
    rig.algorithm = learner
    rollout = rig.collect(2, False)
    learner.follow(0)
    list(learner.learn(rollout.trajectory.to("cpu"), rollout.next_inputs.to("cpu")))


def weights_of_policy_and_critic(rig):
    return [parameters_to_vector(each.parameters()) for each in (rig.actor.network, rig.algorithm.critic)]


class Heir(MAPPO):
    pass


class WithItsOwnLoss(MAPPO):
    def policy_loss(self, batch):
        return super().policy_loss(batch)


@pytest.mark.parametrize("algo", ["mappo", Heir, WithItsOwnLoss])
def test_the_policy_waits_from_an_unpaid_episode_until_the_next_reward_while_the_critic_learns(algo):
    episodes = [  # each is three fragments, of which "$" is paid; and which of them move the policy
        ("...", [False, False, False]),
        (".$.", [False, True, True]),
        ("...", [True, True, True]),  # the last move is back to where the reward left it
        ("...", [False, False, False]),  # one lucky reward must not hand the policy to the critic's noise for good
        ("..$", [False, False, True]),
        ("..$", [True, True, True]),  # while every episode is paid, early or late, all of its steps are learned
        ("$..", [True, True, True]),
        ("..$", [True, True, True]),
        ("...", [True, True, True]),
    ]
    pay = []
    rig = Rig(lambda: unpaid_stage(pay), algo=algo, epochs=1, copies=1)
    for fragments, moves in episodes:
        for fragment, policy_moves in zip(fragments, moves, strict=True):
            pay[:] = fragment.strip(".")
            before = weights_of_policy_and_critic(rig)
            learn_a_fragment_as_though_resumed(rig)
            after = weights_of_policy_and_critic(rig)
            moved = [not torch.equal(*pair) for pair in zip(before, after, strict=True)]
            assert moved == [policy_moves or algo is WithItsOwnLoss, True]


@pytest.mark.parametrize(("reward", "goes_back"), [(1.0, True), (-1.0, False)])
def test_an_unpaid_episode_undoes_the_updates_since_a_reward_but_not_since_a_penalty(reward, goes_back):
    pay = [reward]

    def paying(env, observations, rewards):
        rewards.update(dict.fromkeys(rewards, pay[0]))

    rig = Rig(lambda: Stage(on_step=paying), algo="mappo", epochs=1, copies=1)
    weights = []
    for amount in (0, 0, reward, 0, 0, 0):  # two episodes, of three fragments each
        pay[0] = amount
        learn_a_fragment_as_though_resumed(rig)
        weights.append(parameters_to_vector(rig.actor.network.parameters()))
    assert not torch.equal(weights[4], weights[2])
    assert torch.equal(weights[5], weights[2 if goes_back else 4])


def test_a_run_that_is_never_paid_says_so(train, capsys):
    train(unpaid_stage, **BRIEF | {"algo": "ppo"})
    assert "ran out before the first reward, so nothing was learned" in capsys.readouterr().err


def test_shares_of_a_minibatch_give_the_mean_loss_but_the_largest_ratio_error():
    def share(value, count):
        metrics = {"kl": torch.tensor(value), "ratio_error": torch.tensor(value)}
        return Gradients({}, {}, metrics, torch.tensor(count))

    assert _mean(share(4.0, 1), share(0.0, 3)).metrics == {"kl": 1, "ratio_error": 4}
