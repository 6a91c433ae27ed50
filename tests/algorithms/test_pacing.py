"""Growing rollouts, the brake, the horizon, the floor under entropy, and collecting ahead."""

import pytest
import torch
from gymnasium import spaces

import marl
from marl.algorithms.pacing import EntropyFloor, Horizon, Pace
from tests.helpers import BRIEF, Rig, long, rows
from tests.stage import COMINGS_AND_GOINGS, Stage

GAME = "marl/rendezvous-v0"


@pytest.mark.parametrize(
    ("steps", "most", "expected"),
    [
        (15_999, 16_000, (1000, 8, 4)),
        (16_000, 16_000, (2000, 6, 6)),
        (64_000, 16_000, (4000, 4, 8)),
        (10**9, 16_000, (16_000, 2, 16)),
        (10**9, 7999, (4000, 4, 8)),
        (10**9, None, (1000, 8, 4)),
    ],
)
def test_rollouts_double_each_time_the_run_is_four_times_as_long(steps, most, expected):
    assert Pace(1000, 8, 4).grown(steps, most) == Pace(*expected)


class Batches(marl.Callback):
    def __init__(self):
        self.steps, self.updates = [], []

    def on_rollout_end(self, training, rollout):
        self.steps.append(rollout.steps)

    def on_update_end(self, training, metrics):
        self.updates.append(training.algorithm.counts["updates"] - sum(self.updates))


def test_a_run_follows_that(train, monkeypatch):
    monkeypatch.setattr("marl.algorithms.pacing.FIRST_GROWTH", 2)
    settings = {"rollout_steps": 10, "most_rollout_steps": 40, "fragments": True, "epochs": 1, "minibatches": 2}
    train(GAME, **BRIEF | settings | {"steps": 160}, callbacks=[batches := Batches()])
    assert batches.steps == [10, 10, 20, 20, 20, 40, 40] and batches.updates == [2, 2, 3, 3, 3, 4, 4]


def test_the_brake_tames_a_rate_that_is_far_too_high(train):
    settings = BRIEF | {"steps": 800, "epochs": 2, "policy_lr": 0.05, "lr_schedule": "constant", "optimiser": "soap"}
    free, braked = ([row["kl"] for row in rows(train(GAME, **settings, most_kl=most))][-8:] for most in (None, 0.01))
    assert sum(braked) / 8 < 0.03 < sum(free) / 8


def test_the_horizon_grows_to_half_an_episode_that_terminates_and_never_shrinks():
    horizon = Horizon(0.9, 0.995)
    for length, share, expected in [(1000, 0.0, 0.9), (100, 1.0, 0.98), (10, 1.0, 0.98), (5000, 0.5, 0.995)]:
        for _ in range(60):
            horizon.follow(length, share)
        assert horizon.discount == pytest.approx(expected, abs=1e-6)


class Late(Stage):
    """Action 1 pays 1 at once. Action 0 pays nothing until the end, and then 8, which a short horizon cannot see."""

    def __init__(self):
        super().__init__({"a": (0, 12, "terminated")}, spaces.Discrete(2))

    def step(self, actions):
        self.first = actions["a"] if self.time == 0 else self.first
        observations, _, *rest = super().step(actions)
        observations["a"][2] = self.first
        reward = self.first * (self.time == 1) + 8 * (1 - self.first) * (self.time == 12)
        return observations, {"a": float(reward)}, *rest


@pytest.mark.parametrize(("most", "earned"), [(0.99, 8), long(None, 1)])
def test_so_a_run_learns_to_wait_for_what_its_first_horizon_hides(train, monkeypatch, seed, most, earned):
    monkeypatch.setattr("marl.algorithms.pacing.FORESIGHT", 2)
    settings = {"discount": 0.7, "gae_lambda": 1, "rounds": 0, "history": 0, "rollout_steps": 240, "epochs": 3}
    assert train(Late, steps=7200, most_discount=most, eval_episodes=2, **settings).mean_return == earned


def test_the_entropy_bonus_rises_only_while_entropy_is_below_its_floor():
    floor = EntropyFloor(most_weight=0.1, dimensions=3)
    floor.follow(2.0, progress=0)
    for entropy, expected in [(1.05, 0), (1.0, 0.1), (1.05, 0)]:  # a quarter of the way, the floor is 2 - 3.9 / 4
        for _ in range(30):
            floor.follow(entropy, progress=0.25)
        assert floor.weight == pytest.approx(expected, abs=1e-3)


def test_so_a_run_keeps_exploring(train, monkeypatch):
    monkeypatch.setattr("marl.algorithms.pacing.NARROWING", 0.05)
    settings = BRIEF | {"steps": 1600, "epochs": 2, "policy_lr": 0.02}
    free, held = (rows(train(GAME, **settings, most_entropy=most))[-1]["entropy"] for most in (None, 1))
    assert held > free + 0.2


@pytest.mark.parametrize("memory", ["stack", "gru"])
def test_a_rollout_of_older_weights_is_weighed_by_its_chance_now(memory):
    settings = {"memory": memory, "sequence_length": 3, "drop_rate": 0.3, "normalise_values": False}
    rig = Rig(lambda: Stage(COMINGS_AND_GOINGS, spaces.Discrete(3)), collect_ahead=True, **settings)
    rollout = rig.collect()
    trajectory, next_inputs = rollout.trajectory.to("cpu"), rollout.next_inputs.to("cpu")
    learner, acts = rig.algorithm, trajectory.inputs.alive
    learner.follow(0)
    carried = {name: part.clone() for name, part in learner.critic_state.items()}
    fresh = learner.estimate_advantages(trajectory, next_inputs)
    torch.testing.assert_close(
        fresh.log_probs[acts], (trajectory.commits.log_softmax(-1) * trajectory.samples).sum(-1)[acts]
    )

    for parameter in rig.actor.network.parameters():
        parameter.data += 0.15 * torch.randn_like(parameter)
    learner.critic_state = carried
    stale = learner.estimate_advantages(trajectory, next_inputs)
    ratios = (stale.log_probs - fresh.log_probs).exp()[acts]
    assert ratios.max() > 2 and ratios.min() < 0.8
    torch.testing.assert_close(stale.advantages[acts], fresh.advantages[acts] * ratios.clamp(max=2))
    learner.critic_state = carried
    assert next(learner.learn(trajectory, next_inputs))["ratio_error"] < 1e-4


@pytest.mark.long
def test_workers_that_collect_ahead_still_learn(train, seed):
    settings = {"steps": 6000, "rollout_steps": 250, "epochs": 4, "copies": 25, "rounds": 1}
    assert train(GAME, workers=1, collect_ahead=True, **settings).mean_return > -0.5


@pytest.mark.parametrize("other", ["self_play", "deals"])
def test_collecting_ahead_is_refused_where_it_cannot_work(other):
    with pytest.raises(marl.UsageError, match="--collect-ahead cannot be used"):
        marl.train("marl/dilemma-v0", collect_ahead=True, **{other: True})
