"""Their losses against values worked out by hand, and QMIX's paper's game."""

import math

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import marl
from marl.algorithms.actor_critic import ActorBatch
from marl.algorithms.losses import squared_error
from tests.helpers import BRIEF, Rig, long, rows, sampled, weights
from tests.policy.test_channel import RADIO
from tests.policy.test_encoders import Encoder, Seeing
from tests.stage import COMINGS_AND_GOINGS, Stage

CHOICE = spaces.Discrete(4)


def setup(algo, stage, **settings):
    """Six steps in order. Agent i is paid 10 * step + i."""
    rig = Rig(stage, algo=algo, copies=1, rounds=0, discount=0.5, reward_scale=1, **settings)
    rig.algorithm.replay.add(rig.collect())
    batch = rig.algorithm.replay.transitions(np.zeros(6, int), np.arange(6)).to("cpu")
    return rig.algorithm, batch, rig.actor.preprocessor(batch.inputs)


def fix(layer, *values):
    nn.init.zeros_(layer.weight)
    layer.bias.data[:] = torch.tensor(values)


def test_hysteresis_weighs_only_the_errors_that_would_lower_a_value():
    predictions, targets = torch.tensor([[1.0, 1]]), torch.tensor([[3.0, -2]])
    assert squared_error(predictions, targets, torch.ones(1, 2).bool(), 0.1).item() == pytest.approx((4 + 0.9) / 2)
    learner, batch, features = setup("ddpg", Stage, hysteresis=0.25)
    fix(learner.critics[0].head.network.last, 2)
    losses = [learner.critic_loss(batch, features, torch.full((6, 3), target))[0].item() for target in (0.0, 4.0)]
    assert losses == [1, 4]


def test_sacs_target_and_losses():
    learner, batch, features = setup("sac", lambda: Stage(actions=CHOICE, masks="info"), initial_temperature=0.5)
    fix(learner.actor.network.exchange.protocol.proposer.last, 0, 0, 0, 0)  # even between the two that a mask allows
    for critics, values in ((learner.target_critics, (7, 3)), (learner.critics, (-1, 5))):
        for critic, value in zip(critics, values, strict=True):
            fix(critic.head.network.last, value)
    noise = learner._draw_noise(6).to("cpu")
    target = learner.target_q(batch, features, noise, False)
    assert target[1].tolist() == pytest.approx([20 + agent + 0.5 * (3 + 0.5 * math.log(2)) for agent in range(3)])
    loss = learner.policy_loss(ActorBatch(features, batch.actions, None), noise)
    assert loss.item() == pytest.approx(1 - 0.5 * math.log(2))
    entropies = torch.full((6, 3), math.log(2))
    assert learner.temperature_loss(entropies, features).item() == pytest.approx(math.log(0.5) * 0.7 * math.log(2))


def test_sacs_samples_are_those_that_it_acts_with_and_carry_the_spreads_gradient():
    learner, _, features = setup("sac", Stage, initial_std=0.3)
    head, commit = learner.actor.head, torch.full((4000, 3, 2), 0.5)
    masks = features.masks[:1].expand(4000, -1, -1, -1)
    soft, acted = (
        learner.soft_actions(commit, masks, learner._draw_noise(4000).to("cpu")),
        sampled(head, commit, masks, learner.rng),
    )
    for each in (soft, acted):
        assert [each.atanh().mean().item(), each.atanh().std().item()] == pytest.approx([0.5, 0.3], abs=0.01)
    assert torch.autograd.grad(soft.square().sum(), head.log_spread)[0].all()
    assert learner.temperature_loss(torch.zeros(6, 3), features).item() == pytest.approx(math.log(0.1) * 2)


class Sum(nn.Module):
    def forward(self, features, state, values):
        return values.sum(1, keepdim=True).expand_as(values)


def test_qmixs_target_takes_the_allowed_choice_that_the_actor_prefers_at_the_targets_value():
    cast = dict.fromkeys("abc", (0, 6, "terminated"))
    learner, batch, features = setup("qmix", lambda: Stage(cast, CHOICE, "info"))
    fix(learner.actor.network.exchange.protocol.proposer.last, 1, 2, 3, 4)
    fix(learner.target_actor.exchange.protocol.proposer.last, 800, 40, 2, 0.1)
    learner.target_mixer = Sum()
    target = learner.target_q(batch, features, learner.actor.draw_noise(6, learner.rng))
    preferred = [[max(np.flatnonzero(mask)) for mask in row[:, 0]] for row in batch.next_inputs.masks.numpy()[:5]]
    later = [sum([800, 40, 2, 0.1][choice] for choice in row) for row in preferred]
    assert len(set(later)) > 1
    expected = [10 * step + 1 + 0.5 * value for step, value in enumerate([*later, 0], 1)]
    assert target.T.tolist() == [pytest.approx(expected)] * 3


@pytest.mark.parametrize("seed", range(3))
def test_the_mixer_is_monotonic_in_a_teams_values_and_blind_to_its_rivals(seed):
    torch.manual_seed(seed)
    learner, _, features = setup("qmix", lambda: Stage(actions=CHOICE), teams={"x": ["a", "c"], "y": ["b"]})
    for parameter in learner.mixer.parameters():
        nn.init.normal_(parameter, 0, 0.1)
    slopes = torch.autograd.functional.jacobian(lambda q: learner.mixer(features, {}, q).sum(0), 3 * torch.randn(6, 3))
    teammates = torch.tensor(learner.actor.groups.teammates())[:, None].expand_as(slopes)
    assert (slopes[teammates] > 0).all() and not slopes[~teammates].any()


class TwoSteps(Stage):
    """a's first move picks a game. One pays 7; the other 8 if both then take action 1, and otherwise 1 or 0."""

    def __init__(self):
        super().__init__(dict.fromkeys("ab", (0, 2, "terminated")), spaces.Discrete(2), on_step=TwoSteps.pay)

    def _report(self, agents):
        return dict.fromkeys(agents, np.eye(3, dtype="f")[1 + self.sent[-1]["a"] if self.time == 1 else 0]), {}

    def pay(self, observations, rewards):
        paid = 0 if self.time == 1 else [0, 1, 8][sum(self.sent[-1].values())] if self.sent[-2]["a"] else 7
        rewards.update(a=paid, b=paid)


@pytest.mark.slow
@pytest.mark.parametrize("mixes", [True, False])
@pytest.mark.usefixtures("seed")
@pytest.mark.long
def test_qmix_earns_8_on_the_two_step_game_where_a_sum_of_values_earns_7(train, monkeypatch, mixes):
    if not mixes:
        monkeypatch.setattr(
            "marl.algorithms.qmix.Mixer.forward", lambda self, *given: Sum()(*given) + 0 * self.rest.bias.sum()
        )
    settings = {"rounds": 0, "history": 0, "agent_ids": True, "epsilon": 1, "steps": 4000, "critic_hidden": 32}
    run = train(TwoSteps, algo="qmix", **settings, eval_episodes=1)
    assert rows(run, "evaluations")[-1]["mean_return"] == 7 + mixes


@pytest.mark.parametrize("algo", [long("sac"), "masac", "qmix"])
def test_they_take_the_whole_radio_a_memory_and_masks_and_resume_exactly(train, capsys, algo):
    settings = BRIEF | RADIO | {"algo": algo, "memory": "gru", "sequence_length": 4, "burn_in": 2, "update_every": 20}
    settings |= {"epsilon": 1}  # which, like a talk cost, would otherwise follow the budget
    whole, half = (
        train("marl/junction-v0", **settings | {"steps": steps, "talk_cost": 0}, lr_schedule="constant")
        for steps in (120, 60)
    )
    assert weights(marl.resume(half, steps=120, quiet=True)).equal(weights(whole))
    run = train(lambda: Stage(COMINGS_AND_GOINGS, CHOICE, "info"), **settings)
    said = capsys.readouterr().err
    assert rows(run)[-1]["updates"] > 0 and "slower" not in said and "no effect" not in said


def test_they_take_an_encoder(train):
    def choosing():
        env = Seeing()
        env.actions = dict.fromkeys(env.actions, CHOICE)
        return env

    for algo, env in (("masac", Seeing), ("qmix", choosing)):
        assert rows(train(env, **BRIEF, algo=algo, encoder=Encoder))[-1]["updates"] > 0


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"algo": "qmix"}, "needs discrete actions"),
        ({"algo": "sac", "distribution": "beta"}, "squashed, not beta"),
        ({"algo": "sac", "backend": "machin"}, "cannot run SAC"),
    ],
)
def test_what_they_cannot_do_is_refused(train, settings, complaint):
    with pytest.raises(marl.UsageError, match=complaint):
        train(Stage, **BRIEF, **settings)


def test_the_temperature_of_a_team_that_is_held_still_does_not_move():
    rig = Rig(Stage, algo="masac", teams="each", batch_size=8, policy_delay=1)
    rig.actor.learning[1] = False
    rig.algorithm.take(rig.collect(12))
    rig.algorithm.update(next(rig.algorithm.sample(1)))
    assert ((rig.algorithm.temperature().exp() - 0.1).abs() > 1e-5).tolist() == [True, False, True]
