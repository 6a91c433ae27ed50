"""Machin as a backend, and as an independent check on our own updates."""

import copy
import functools
import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import marl
from marl.experiments import walker_ddpg, walker_ppo
from marl.integrations.machin.bridge import algorithms
from marl.training.configuring import build_config
from tests.helpers import BRIEF, ON_MADDPG, Rig, long, make_config, rows, weights
from tests.stage import COMINGS_AND_GOINGS, Stage

pytestmark = [pytest.mark.slow, ON_MADDPG]

GAME = "marl/rendezvous-v0"


@pytest.mark.parametrize(
    "settings",
    [
        {"algo": "maddpg", "steps": 3500},
        long({"algo": "mappo", "steps": 8000, "copies": 25, "rollout_steps": 500, "policy_lr": 2e-3}),
    ],
    ids=["maddpg", "mappo"],
)
@pytest.mark.long
def test_it_solves_rendezvous_but_not_with_its_offers_lost(train, settings):
    run = train(GAME, backend="machin", rounds=1, **settings)
    assert run.mean_return / 10 >= -0.01
    assert marl.evaluate(run, drop_rate=1)["mean_return"] / 10 <= -1 / 12 + 0.003


@pytest.mark.parametrize(
    ("settings", "name"), [({"algo": "ddpg"}, "DDPG"), ({"twin_critics": True}, "TD3"), ({"algo": "ppo"}, "PPO")]
)
def test_machins_own_class_updates_and_a_resumed_run_is_the_same(train, monkeypatch, settings, name):
    calls, kind = [], getattr(algorithms(), name)
    update = kind.update
    monkeypatch.setattr(kind, "update", lambda self, **flags: calls.append(flags) or update(self, **flags))
    settings = BRIEF | settings | {"backend": "machin", "lr_schedule": "constant", "target_delay": 3}
    before = random.getstate()
    whole = train(GAME, **settings)
    assert random.getstate() == before
    if name == "PPO":
        assert len(calls) == 3
    else:
        expected = [{"update_policy": n % 2 == 0, "update_target": n % 3 == 0} for n in range(1, 23)]
        assert calls == expected and rows(whole)[-1]["target_updates"] == 7
    resumed = marl.resume(train(GAME, **settings | {"steps": 80}), steps=120)
    assert weights(resumed).equal(weights(whole))
    assert set(marl.load_policy(whole).act({"agent_0": np.zeros(1), "agent_1": np.ones(1)})) == {"agent_0", "agent_1"}


@pytest.mark.parametrize("algo", ["maddpg", "mappo"])
def test_it_copes_with_masks_lost_offers_and_agents_that_come_and_go(train, algo):
    def make():
        return Stage(COMINGS_AND_GOINGS, spaces.Discrete(4), masks="info")

    run = train(make, **BRIEF, algo=algo, backend="machin", drop_rate=0.3, target_noise=0.1, fragments=True)
    assert rows(run)[-1]["policy_updates"] > 0 and weights(run).isfinite().all()


@pytest.mark.parametrize(
    ("preset", "flags"), [(walker_ddpg, "--warmup=100 --update-ratio=0.02"), (walker_ppo, "--rollout-steps=100")]
)
@pytest.mark.long
def test_the_presets_adapt_and_say_how(preset, flags, tmp_path, capsys):
    brief = "--backend machin --steps 300 --copies 2 --episode-limit 20 --eval-episodes 1 --workers 1"
    assert preset.main([*brief.split(), *flags.split(), "--out", str(tmp_path)]) == 0
    said = capsys.readouterr().err
    assert "--action-penalty 0" in said and ("--n-step 1" in said or "--no-normalise-values" in said)
    assert rows(tmp_path)[-1]["policy_updates"] > 0 and list(tmp_path.glob("gifs/best_*.gif"))


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"n_step": 3, "objective": "own"}, "--objective own, --n-step 3"),
        ({"teams": "by-name"}, "--teams by-name"),
        ({"algo": "ppo", "target_kl": 0.1}, "--target-kl 0.1"),
        ({"algo": "ppo", "normalise_values": True}, "--normalise-values"),
        ({"algo": "ppo", "action_penalty": 0.5}, "--action-penalty 0.5"),
    ],
)
def test_what_it_cannot_honour_is_refused_if_the_user_set_it(settings, named):
    with pytest.raises(marl.UsageError, match=f"cannot honour {named}\\."):
        make_config(backend="machin", **settings)
    notes = []
    build_config({"env": GAME, "backend": "machin"}, preset=settings, tell=notes.append)
    assert len(notes) == 1 and named not in notes[0]


def constant(critic, value):
    critic.head.network.last.weight.data.zero_()
    critic.head.network.last.bias.data.fill_(value)


@pytest.mark.parametrize(("ending", "target"), [("truncated", 10.5 + 0.5 * 8), ("terminated", 10.5)])
def test_ddpg_learns_the_teams_mean_reward_and_bootstraps_a_time_limit(ending, target):
    rig = Rig(lambda: Stage({"a": (0, 1, ending), "b": (0, 1, ending)}), backend="machin", discount=0.5)
    replay, learner = rig.algorithm.replay, rig.algorithm
    replay.add(rig.collect())
    constant(learner.critics[0], 1)
    constant(learner.target_critics[0], 8)
    assert learner.update(replay.sample(4, learner.rng).to("cpu"))["critic_loss"] == pytest.approx((1 - target) ** 2)


@pytest.mark.parametrize(("ending", "last"), [("truncated", 20.5 + 0.5 * 8), ("terminated", 20.5)])
def test_ppo_returns_and_advantages_by_hand(ending, last):
    cast = {"a": (0, 2, ending), "b": (0, 2, ending)}
    rig = Rig(lambda: Stage(cast), algo="ppo", backend="machin", discount=0.5, gae_lambda=0.8, copies=2)
    learner, rollout = rig.algorithm, rig.collect()
    constant(learner.critic, 8)
    learner.store(rollout.trajectory.to("cpu"), rollout.next_inputs.to("cpu"))
    stored = learner.framework.replay_buffer.buffer
    assert [each["value"] for each in stored] == pytest.approx([10.5 + 0.5 * last, last] * 2)
    assert [each["gae"] for each in stored] == pytest.approx([10.5 + 0.5 * 8 - 8 + 0.4 * (last - 8), last - 8] * 2)


def test_ppos_entropy_weight_is_a_bonus(train):
    def spread(entropy):
        run = train(GAME, **BRIEF, algo="ppo", backend="machin", entropy=entropy)
        return marl.load_policy(run, checkpoint="latest")._actor.head.log_spread.item()

    assert spread(100) > max(np.log(0.5), spread(0))


# Below, Machin gets plain torch networks that share nothing with ours but their first weights.


def plain(layer, group, groups, outputs=slice(None)):
    weight, bias = (part.detach().chunk(groups)[group][outputs] for part in (layer.weight, layer.bias))
    linear = nn.Linear(weight.shape[1], weight.shape[0])
    linear.load_state_dict({"weight": weight, "bias": bias})
    return linear


class PlainActor(nn.Module):
    input_device = output_device = "cpu"

    def __init__(self, network, agent, agents):
        super().__init__()
        protocol = network.exchange.protocol
        a, b, c = (
            plain(x, agent, agents) for x in (protocol.context, protocol.proposer.hidden[0], protocol.proposer.last)
        )
        self.layers = nn.Sequential(a, nn.ReLU(), b, nn.ReLU(), c, nn.Tanh())

    def forward(self, state):
        return self.layers(state)


class PlainCritic(nn.Module):
    input_device = output_device = "cpu"
    as_one_row = False

    def __init__(self, critic, agent, agents):
        super().__init__()
        layers = []
        for layer in critic.head.network.hidden:
            layers += [plain(layer, agent, agents), nn.LayerNorm(16, elementwise_affine=False), nn.ReLU()]
        self.layers = nn.Sequential(*layers, plain(critic.head.network.last, agent, agents, slice(agent, agent + 1)))

    def forward(self, state, action):
        values = self.layers(torch.cat([state, action], 1))
        return values[None] if self.as_one_row else values


def largest_gap(agents, updates, target_rate, standing_still):
    """Between our weights and Machin's after the same updates, as a share of how far they moved."""
    cast = dict.fromkeys("abc"[:agents], (0, 4, "terminated"))
    silent = {"rounds": 0, "history": 0, "share_parameters": False, "action_penalty": 0, "max_grad_norm": None}
    pace = {"policy_delay": 1, "target_rate": target_rate, "lr_schedule": "constant", "discount": 0.9}
    rig = Rig(
        lambda: Stage(cast),
        **silent,
        **pace,
        hidden=16,
        critic_hidden=16,
        reward_scale=0.01,
        algo="maddpg" if agents > 1 else "ddpg",
    )
    replay, ours = rig.algorithm.replay, rig.algorithm
    replay.add(rig.collect(random_steps=100))
    batch = replay.transitions(np.arange(8).repeat(4), np.tile(np.arange(4), 8))
    if standing_still:
        batch = replace(batch, next_inputs=batch.inputs)

    def networks(exchange, critic):
        return [
            [kind(net, i, agents) for i in range(agents)]
            for kind, net in ((PlainActor, exchange), (PlainCritic, critic))
        ]

    actors, critics = networks(rig.actor.network, ours.critics[0])
    models = [actors, copy.deepcopy(actors), critics, copy.deepcopy(critics)]
    start = copy.deepcopy(models)
    rates = {"actor_learning_rate": 1e-3, "critic_learning_rate": 2e-3, "update_rate": target_rate, "discount": 0.9}
    given = batch.to("cpu")
    now, after = (rig.actor.preprocessor(inputs).vector for inputs in (given.inputs, given.next_inputs))
    episodes = [
        [
            {
                "state": {"state": now[row, i, None]},
                "action": {"action": given.actions[row, i, None]},
                "next_state": {"state": after[row, i, None]},
                "reward": 0.01 * float(batch.rewards[row, 0, i]),
                "terminal": not batch.bootstraps[row, i],
            }
            for row in range(32)
        ]
        for i in range(agents)
    ]
    if agents == 1:
        theirs = algorithms().DDPG(
            *(each[0] for each in models), torch.optim.Adam, lambda q, y: (q - y).square().mean(), **rates
        )
        theirs.store_episode(episodes[0])
    else:
        adam = functools.partial(torch.optim.Adam, eps=agents * 1e-8)  # our loss is the agents' mean, not their sum
        theirs = algorithms().MADDPG(*models, adam, nn.MSELoss(), use_jit=False, pool_size=1, **rates)
        theirs._create_sample_method = lambda _: "all"  # it would draw with replacement
        theirs.store_episodes(episodes)
    for _ in range(updates):
        ours.update(given)
        theirs.update()
    if agents > 1:
        theirs.pool.terminate()

    learned = networks(rig.actor.network, ours.critics[0])
    targets = networks(ours.target_actor, ours.target_critics[0])
    gaps = []
    for groups in zip([learned[0], targets[0], learned[1], targets[1]], models, start, strict=True):
        a, b, first = (nn.utils.parameters_to_vector(nn.ModuleList(group).parameters()) for group in groups)
        gaps.append(((a - b).norm() / (b - first).norm()).item())
    return max(gaps)


def test_our_silent_ddpg_matches_machins_once_its_actor_learns_from_the_whole_batch(monkeypatch):
    assert largest_gap(1, updates=10, target_rate=0.1, standing_still=False) > 0.1
    monkeypatch.setattr(PlainCritic, "as_one_row", True)
    assert largest_gap(1, updates=10, target_rate=0.1, standing_still=False) < 0.002


@pytest.mark.parametrize(("updates", "target_rate"), [(1, 0.1), (10, 1.0)])
def test_our_silent_maddpg_matches_machins_where_its_two_departures_do_not_matter(updates, target_rate):
    assert largest_gap(3, updates, target_rate, standing_still=True) < 0.002


@pytest.mark.parametrize(("target_rate", "standing_still"), [(1.0, False), (0.1, True)], ids=["next state", "targets"])
def test_each_of_machins_departures_shows(target_rate, standing_still):
    assert largest_gap(3, 10, target_rate, standing_still) > 0.002
