import re
import shutil

import numpy as np
import pettingzoo
import pytest
import torch
from gymnasium import spaces

import marl
from marl import UsageError
from marl.algorithms import PPO
from marl.algorithms.off_policy import randomly_shifted, shifted
from marl.batches import leaves_of
from marl.envs.batched import BatchOptions
from marl.envs.observations import Picture
from marl.envs.registry import build
from marl.envs.spec import EnvSpec
from marl.policy.convolutions import ConvNet
from marl.training.defaults import adapted_to_spaces, with_room
from marl.training.notices import notices
from tests.envs.test_adapter import Seeing
from tests.helpers import BRIEF, ON_MADDPG, ROOT, Rig, long, make_config, minibatch_of, rows, saved, weights
from tests.stage import BOX, COMINGS_AND_GOINGS, STEADY, Stage

pytestmark = ON_MADDPG

LOOKOUT = f"{ROOT}/envs/lookout.py:Lookout"
LAST, FIRST = spaces.Box(0, 255, (9, 7, 3), np.uint8), spaces.Box(-1, 1, (2, 6, 8))
MIXED = spaces.Dict(a=spaces.Discrete(3), b=FIRST, c=spaces.Box(0, 1, (2,)), d=LAST)
SPACES = {"a": MIXED, "b": MIXED, "c": LAST, "d": spaces.Box(0, 1, (4,))}


class Watching(Stage):
    """Unlike agents: pictures of either order beside vectors, a picture alone, and no picture."""

    def observation_space(self, agent):
        return SPACES[agent]

    def _report(self, agents):
        for space in SPACES.values():
            space.seed(int(self.rng.integers(2**31)))
        return {agent: SPACES[agent].sample() for agent in agents}, super()._report(agents)[1]


class Plain(PPO):
    recurrent = False


def watching():
    return Watching(COMINGS_AND_GOINGS, spaces.Discrete(3))


def spec_of(space, encoder="auto"):
    return EnvSpec.of({"a": (space, BOX)}).read_by(encoder)


@pytest.mark.parametrize(
    ("shape", "dtype", "kept"),
    [
        ((457, 120, 3), np.uint8, (457, 120, 3)),
        ((2, 64, 32), np.uint8, (64, 32, 2)),
        ((13, 13, 5), np.float32, (13, 13, 5)),
        ((8, 8, 111), np.int8, (8, 8, 111)),
        ((20, 7, 7), np.float32, (7, 7, 20)),
        ((4, 84, 84, 3), np.uint8, (84, 84, 12)),
        ((10, 10), np.uint8, (10, 10, 1)),
        ((84, 84), np.float32, (84, 84, 1)),
        ((5, 7), np.float32, None),  # a table of cars
        ((3, 3, 2), np.int8, None),
        ((400,), np.uint8, None),
    ],
)
def test_auto_finds_pictures_and_their_channels(shape, dtype, kept):
    picture = Picture.of(spaces.Box(0, 1, shape, dtype), "auto")
    assert (picture and picture.shape) == kept
    if kept:
        assert ConvNet(kept, 5)(torch.zeros(2, *kept), torch.ones(2, 2, kept[2])).shape == (2, 5)


def test_a_picture_keeps_its_dtype_and_its_pixels_and_the_rest_is_flat():
    layout, seen = spec_of(MIXED).observation_layout, MIXED.sample()
    layout.write(leaves := layout.zeros(1, 1), 0, 0, seen)
    vector, first, last = (leaf[0, 0] for leaf in leaves)
    assert vector.tolist() == [*np.eye(3)[seen["a"]], *seen["c"]]
    assert (first == seen["b"].transpose(1, 2, 0)).all() and (last == seen["d"]).all() and last.dtype == np.uint8
    assert (layout.flat(leaves)[0, 0] == spaces.flatten(MIXED, seen)).all()
    for wrong, complaint in (
        (seen["d"].transpose(2, 0, 1), r"shape \(3, 9, 7\)"),
        (seen["d"] / 256 + 1e-3, "cannot hold"),
    ):
        with pytest.raises(ValueError, match=complaint):
            layout.write(leaves, 0, 0, seen | {"d": wrong})


def test_the_limits_and_what_cnn_takes():
    def picture(*shape):
        return spaces.Box(0, 255, shape, np.uint8)

    assert spec_of(picture(512, 512, 3)).convolved and spec_of(picture(3, 3, 2), "cnn").convolved
    for space, encoder, complaint in (
        (picture(600, 600, 3), "auto", "1,080,000 values, and the limit is 1,000,000"),
        (picture(200, 200, 3), "mlp", "limit is 50,000.*--encoder auto"),
        (picture(60_000), "auto", "limit is 50,000"),
        (BOX, "cnn", "needs an observation with a picture"),
    ):
        with pytest.raises(UsageError, match=complaint):
            spec_of(space, encoder)


def frames_convolved(network):
    counts = []
    for module in network.modules():
        if isinstance(module, ConvNet):
            module.register_forward_hook(lambda _, given, __: counts.append(len(given[0])))
    return counts


@pytest.mark.parametrize("memory", ["stack", "attention", "gru"])
def test_a_frame_is_held_once_and_convolved_once_and_an_absent_agents_not_at_all(memory):
    rig = Rig(watching, algo="ppo", history=4, memory=memory, copies=2, sequence_length=3)
    rollout = rig.collect(28)
    trajectory = rollout.trajectory
    assert [each.shape for each in leaves_of(trajectory) if getattr(each, "dtype", 0) == np.uint8] == [(28, 4, 9, 7, 3)]
    batch = rig.algorithm.estimate_advantages(trajectory.to("cpu"), rollout.next_inputs.to("cpu"))
    counts = frames_convolved(rig.actor)
    metrics = rig.algorithm.policy_loss(minibatch_of(batch, trajectory.sequences(3)))[1]
    assert sum(counts) == trajectory.inputs.alive.sum(0) @ [2, 2, 1, 0]
    assert metrics["ratio_error"] < 1e-4  # so the codes that it unrolls are those that it acted on


def connect_four():
    return pettingzoo.make("aec", "classic/connect_four-v3")


@pytest.mark.parametrize("size", [20, 500], ids=["a full ring", "room"])
@pytest.mark.parametrize("env", [lambda: Watching(STEADY), connect_four], ids=["together", "in turn"])
def test_replay_gives_each_step_the_codes_of_the_pictures_in_its_history(env, size):
    rig = Rig(env, history=5, copies=1, sequence_length=2, batch_size=128, replay_size=size)
    learner, encoder = rig.algorithm, rig.actor.network.encoder
    learner.replay.add(rig.collect(60))
    learner.replay._remembered = 9  # so that it also gives the frames, to check against
    batch = next(learner.sample(1)).to("cpu")
    features, past = rig.actor.preprocessor(batch.inputs), batch.inputs.history
    assert batch.inputs.leaves[-1].element_size() == 1 and past.filled[batch.alive].any()
    codes = encoder._frames(features, learner.burned_in(rig.actor.network, batch.burn_in))[0]
    for back in range(5):
        frames = tuple(each[:, :, back] for each in past.leaves[1:])
        expected = encoder.pictures(frames, features.statistics, past.filled[:, :, back] & batch.alive)
        torch.testing.assert_close(codes[:, :, back + 1], expected, atol=1e-4, rtol=0)


def test_a_shift_repeats_the_edge_and_moves_a_sequence_as_one():
    picture = np.arange(6).reshape(1, 1, 2, 3, 1)
    for convert in (np.array, torch.tensor):
        assert shifted(convert(picture), np.array([[[1, -1]]])).flatten().tolist() == [3, 3, 4, 3, 3, 4]
    rig = Rig(lambda: Watching(STEADY), copies=1, sequence_length=4, batch_size=32)
    rig.algorithm.replay.add(rig.collect(12))
    batch = next(rig.algorithm.sample(1))
    for inputs in (batch.inputs, batch.next_inputs, batch.burn_in.inputs):
        inputs.leaves[2][:] = np.arange(189).reshape(9, 7, 3)
    moved = randomly_shifted(batch, 2, np.random.default_rng(0))
    pictures = np.concatenate([each.leaves[2] for each in (moved.inputs, moved.next_inputs, moved.burn_in.inputs)])
    by_sequence = pictures.reshape(-1, 8, 3 * 189)
    assert (by_sequence == by_sequence[0]).all() and len(np.unique(by_sequence[0], axis=0)) == 8


@pytest.mark.parametrize(
    "settings",
    [
        {"algo": "maddpg", "random_shift": 1},
        {"algo": "mappo", "memory": "gru", "teams": "each", "self_play": True},
        {"algo": "sac", "memory": "attention", "history": 2, "share_observations": True, "bits": 4},
        {"algo": "qmix", "history": 0, "random_shift": 1},
    ],
    ids=lambda each: each["algo"],
)
def test_every_family_trains_on_pictures_and_shows_them(train, capsys, settings):
    run = train(watching, **BRIEF | {"steps": 60}, **settings)
    said = capsys.readouterr().err
    assert rows(run)[-1]["updates"] > 0 and "slower" not in said and "--random-shift" not in said
    assert "views.png" in (run.path / "report.html").read_text() and (run.path / "views.png").is_file()
    if "ppo" not in settings["algo"]:
        assert saved(run)["state"]["experience"]["rows"]["seen"]["leaves"][2].dtype == np.uint8
    assert rows(marl.resume(run, env=watching, steps=90, quiet=True))[-1]["step"] >= 90


def test_weights_that_read_pictures_flattened_go_on_doing_so_and_can_meet_ones_that_convolve(train, tmp_path):
    brief = BRIEF | {"algo": "ppo", "teams": "each", "steps": 40}
    flat, convolved = train(LOOKOUT, **brief, encoder="mlp"), train(LOOKOUT, **brief)
    assert len(weights(train(LOOKOUT, **brief, init_from=flat))) == len(weights(flat)) != len(weights(convolved))
    for ours, theirs in ((flat, convolved), (convolved, flat)):
        assert marl.evaluate(ours, opponent={"lookout": theirs}, episodes=3)["episodes"] == 3
    shutil.copy(ROOT / "tests/fixtures/format_1_mappo/config.toml", old := tmp_path / "old.toml")
    assert (
        saved(train(LOOKOUT, **brief, config=old, env_kwargs={}, topology="full", use_state=False))["env"]["convolved"]
        == ""
    )


def test_large_steps_lower_the_defaults_but_not_what_the_user_chose():
    spec = EnvSpec.of(dict.fromkeys(range(20), (spaces.Box(0, 255, (457, 120, 3), np.uint8), BOX))).read_by("auto")
    flags = with_room(spec, make_config(batch_size=128)).algo_flags
    assert (flags["replay_size"], flags["update_every"], flags["batch_size"]) == (326, 20, 128)  # 3.29 MB a step
    for chosen in ({}, {"fragments": False}):
        flags = with_room(spec, make_config(algo="ppo", **chosen)).algo_flags
        assert (flags["rollout_steps"], flags["fragments"]) == (81, not chosen)


@pytest.mark.parametrize(
    ("seen", "settings", "note"),
    [
        (np.zeros((8, 6), np.uint8), {}, ""),
        (np.full((8, 6, 1), 0.5), {}, "cannot hold 0.5"),
        (np.zeros((6, 8, 1), np.uint8), {}, "the shape (6, 8, 1)"),
        (np.zeros((8, 6, 1), np.uint8), {"algo": Plain}, "Plain does not do"),
    ],
)
def test_auto_flattens_what_it_cannot_convolve_and_says_why(capsys, seen, settings, note):
    def env():
        return Seeing(spaces.Box(0, 255, (8, 6, 1), np.uint8), seen)

    config, spec = adapted_to_spaces(make_config(env, **settings, steps=100), [])
    assert (config.encoder, spec.convolved) == (("mlp", "") if note else ("auto", "auto"))
    if note:
        assert any(note in each for each in notices(config, spec))
        with pytest.raises(UsageError, match=re.escape(note)):
            adapted_to_spaces(make_config(env, **settings, encoder="cnn"), [])


def test_pistonballs_pictures_move_though_it_was_given_no_render_mode():
    with build("butterfly/pistonball-v6", {"n_pistons": 4}, BatchOptions(encoder="auto")) as batch:
        first = batch.begin(batch.everyone).leaves[1]
        later = batch.advance(batch.everyone, np.ones((1, 4, 1), np.float32)).observation.leaves[1]
    assert first.shape == (1, 4, 457, 120, 3) and (first != later).any()


@pytest.mark.slow
@pytest.mark.parametrize(("algo", "steps"), [("ppo", 4000), long("qmix", 2500)])
@pytest.mark.usefixtures("seed")
@pytest.mark.long
def test_the_driver_acts_on_the_lookouts_picture_only_through_offers(train, algo, steps):
    settings = {"algo": algo, "steps": steps, "rounds": 1, "history": 0, "eval_episodes": 300, "eval_every": 10**6}
    settings |= {"rollout_steps": 200, "epochs": 4} if algo == "ppo" else {"warmup": 500, "batch_size": 64}
    assert train(LOOKOUT, **settings).mean_return >= 0.95
    assert train(LOOKOUT, **settings, drop_rate=1).mean_return <= 0.25 + 0.08
