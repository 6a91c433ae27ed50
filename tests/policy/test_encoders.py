"""Observations as the user's own encoder gets them."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import marl
from marl.envs.batched import BatchOptions
from marl.envs.registry import build
from marl.nn import Critic
from tests.helpers import ALGORITHMS, BRIEF, ON_MADDPG, Rig, make_team, random_inputs, saved, weights
from tests.stage import COMINGS_AND_GOINGS, Stage
from tests.training.test_resume import leaves

pytestmark = ON_MADDPG

PICTURE = spaces.Box(0, 255, (4, 5, 3), np.uint8)
NESTED = spaces.Dict(
    picture=PICTURE,
    rest=spaces.Tuple([spaces.Discrete(3, start=5), spaces.Box(-1, 1, (2, 1), np.float64), spaces.MultiBinary(2)]),
    counts=spaces.MultiDiscrete([[2, 3]]),
    wide=spaces.Box(0, 60_000, (1,), np.uint16),
)
SPACES = {"a": NESTED, "b": PICTURE, "c": NESTED, "d": spaces.Discrete(4)}


class Seeing(Stage):
    """Unlike agents that come and go, and see random members of their spaces."""

    def __init__(self):
        super().__init__(COMINGS_AND_GOINGS)
        self.shown = []

    def observation_space(self, agent):
        return SPACES[agent]

    def _report(self, agents):
        for agent in agents:
            SPACES[agent].seed(int(self.rng.integers(2**31)))
        self.shown.append({agent: SPACES[agent].sample() for agent in agents})
        return self.shown[-1], {agent: {} for agent in agents}


class Encoder(nn.Module):
    """It would fail on any other shape or dtype."""

    def __init__(self, space, outputs):
        super().__init__()
        self.space = space
        self.convolution, self.embedding = nn.Conv2d(3, outputs, (4, 5)), nn.Embedding(4, outputs)

    def forward(self, observations):
        if isinstance(self.space, spaces.Discrete):
            return self.embedding(observations)
        if isinstance(self.space, spaces.Box):
            assert observations.dtype == torch.uint8 and self.space == PICTURE
            return self.convolution(observations.permute(0, 3, 1, 2) / 255).flatten(1)
        choice, box, bits = observations["rest"]
        assert (box.shape[1:], box.dtype, bits.dtype) == ((2, 1), torch.float32, torch.int8)
        codes = self.convolution(observations["picture"].permute(0, 3, 1, 2) / 255).flatten(1) + box[:, 0] + bits[:, 1:]
        return (
            codes
            + self.embedding(choice - 5)
            + self.embedding(observations["counts"][:, 0, 1])
            + observations["wide"] / 6e4
        )


def test_typed_leaves_hold_what_was_shown_and_flatten_as_gymnasium_does():
    env = Seeing()
    with build(lambda: env, {}, BatchOptions(encoder="own")) as batch:
        leaves, layout = batch.begin(batch.everyone).leaves, batch.spec.observation_layout
    assert len(leaves) == 6  # a's, which b and d find room in
    counts, picture, choice, box, bits, wide = (leaves[part.slot][0, 0] for part in layout.parts[0])
    shown = env.shown[0]["a"]
    np.testing.assert_equal(
        [counts, picture, choice, bits, wide], [shown["counts"], shown["picture"], *shown["rest"][::2], shown["wide"]]
    )
    assert [each.dtype for each in (counts, picture, box, wide)] == [np.int64, np.uint8, np.float32, np.int32]
    in_order = spaces.Dict(sorted(NESTED.items()))
    np.testing.assert_allclose(layout.flat(leaves)[0, 0], spaces.flatten(in_order, shown), rtol=1e-6)
    np.testing.assert_array_equal(layout.flat(leaves)[0, 1, :60], env.shown[0]["b"].ravel())


@pytest.mark.slow
@pytest.mark.parametrize("algo", ALGORITHMS)
def test_each_network_trains_an_encoder_of_its_own(train, algo):
    run = train(Seeing, **BRIEF, algo=algo, encoder=Encoder, history=2, save_observations=5)
    first, last = (leaves(saved(run, name)["state"]) for name in ("step_000000000000", "latest"))
    names = [name for name in last if name.endswith("members.1.convolution.weight") and "target" not in name]
    assert [name.split("/")[1] for name in names] == ["policy", "learner"] and last[names[0]] != last[names[1]]
    assert all(np.abs(np.subtract(first[name], last[name])).max() > 1e-4 for name in names)
    assert np.load(run.path / "observations.npz")["observations"].shape == (5, 4, spaces.flatdim(NESTED))
    with pytest.raises(marl.UsageError, match="its own encoder"):
        marl.load_policy(run)
    assert set(marl.load_policy(run, encoder=Encoder).act(Seeing().reset(0)[0])) == {"a", "b"}


@pytest.mark.slow
def test_bytes_stay_bytes_through_a_worker_replay_and_a_checkpoint(train):
    name = "tests.policy.test_encoders"
    run = marl.resume(train(f"{name}:Seeing", **BRIEF, encoder=f"{name}:Encoder", workers=1), steps=160)
    leaves = saved(run)["state"]["experience"]["rows"]["seen"]["leaves"]
    assert [leaf.dtype for leaf in leaves if leaf.shape[3:] == PICTURE.shape] == [np.uint8]
    assert np.isfinite(marl.evaluate(run, episodes=1)["mean_return"])


def test_a_target_network_has_its_own_encoder_which_follows():
    rig = Rig(Seeing, encoder=Encoder, policy_delay=1, target_rate=0.25, hidden=8)
    learned, target = (
        net.encoder.frames.members[1].convolution.bias for net in (rig.actor.network, rig.algorithm.target_actor)
    )
    before = target.clone()
    rig.algorithm.take(rig.collect())
    rig.algorithm.update(next(rig.algorithm.sample(1)))
    assert not learned.equal(before)
    torch.testing.assert_close(target, 0.75 * before + 0.25 * learned)


@pytest.mark.parametrize("pooled", [False, True])
def test_one_teams_values_train_no_weight_of_anothers_critic(pooled):
    team = make_team(["red_0", "blue_0", "red_1"], teams="by-name", memory="gru", pooled_critic=pooled)
    critic = Critic(team, team.config, centralised=True, judges_actions=False)
    critic(team.preprocessor(random_inputs(team)), critic.initial_state(5))[:, [0, 2]].sum().backward()
    red, blue = sum(parameter.grad.view(2, -1).abs().sum(1) for parameter in critic.parameters())
    assert red > 0 and blue == 0


class Direction(nn.Linear):
    def __init__(self, space, outputs):
        super().__init__(3, outputs)

    def forward(self, observations):
        return super().forward(observations / observations.norm(dim=1, keepdim=True))


@pytest.mark.parametrize("algo", ["maddpg", "ppo"])
def test_absent_agents_and_short_histories_cannot_make_an_encoders_gradient_nan(train, algo):
    cast = COMINGS_AND_GOINGS | {"never": (99, 99, "terminated")}
    run = train(lambda: Stage(cast), **BRIEF, algo=algo, encoder=Direction, share_parameters=False)
    assert weights(run).isfinite().all()


class Mislabelled(gymnasium.Env):
    observation_space, action_space = spaces.Box(0, 255, (2,), np.uint8), spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        return np.array([1, 0.5]), {}


def test_values_that_their_dtype_cannot_hold_are_refused_for_an_encoder_and_read_as_they_are_for_the_mlp(train):
    with marl.make_batched(Mislabelled) as batch:
        assert batch.reset().observations.tolist() == [[[1, 0.5]]]
    with pytest.raises(marl.UsageError, match=r"its dtype is uint8, which cannot hold 0\.5"):
        train(Mislabelled, encoder=Encoder)


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"encoder": lambda space, outputs: nn.LazyLinear(outputs)}, "has a lazy layer. Call it once"),
        ({"encoder": "cnm"}, "must be auto or mlp or cnn, or a function"),
        ({"encoder": lambda space: nn.Identity()}, "Cannot make a torch module from your encoder: TypeError"),
        (
            {"encoder": lambda space, outputs: nn.Identity()},
            r"Your encoder returned the shape \(\d+, 3\), not \(\d+, 16\)",
        ),
    ],
)
def test_an_encoder_that_cannot_work_is_named(train, settings, complaint):
    with pytest.raises(marl.UsageError, match=complaint):
        train(Stage, **BRIEF, **settings)


class Remembering(nn.Linear):
    last = 0.0

    def forward(self, inputs):
        result, self.last = super().forward(inputs) + self.last, float(inputs.detach().std())
        return result


class Trembling(nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs + 0.1 * torch.randn_like(inputs))


class AlongTheBatch(nn.GRU):
    def forward(self, inputs):
        return super().forward(inputs)[0]


@pytest.mark.slow
@pytest.mark.parametrize("algo", ["maddpg", "ppo"])
@pytest.mark.parametrize("role", ["proposer", "critic"])
@pytest.mark.parametrize("module", [nn.Linear, Remembering, Trembling, AlongTheBatch])
def test_a_module_that_learning_cannot_rerun_is_named_once(train, capsys, algo, role, module):
    train("marl/relay-v0", **BRIEF | {"steps": 80}, algo=algo, **{role: module})
    said = capsys.readouterr().err
    assert said.count(f"Your {role} gave two answers") == (module is not nn.Linear)
    assert said.count("PPO's first ratio") == (module is not nn.Linear and (algo, role) == ("ppo", "proposer"))


def test_a_sound_encoder_gets_no_warning_from_frames_that_are_still_empty(train, capsys):
    train(Seeing, **BRIEF, encoder=Encoder, algo="ppo")
    assert "two answers" not in capsys.readouterr().err
