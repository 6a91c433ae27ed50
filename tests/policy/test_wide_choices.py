"""Choices of very unequal sizes are packed, not padded to the widest."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

import marl
from marl.cli import main
from marl.envs.actions import ActionLayout
from marl.policy.distributions import ActionHead
from marl.policy.groups import AgentGroups
from tests.coins import Coins
from tests.helpers import BRIEF, ROOT, long, make_config, sampled

WIDE = spaces.MultiDiscrete([300, 2, 2, 3, 2])
UNLIKE = [spaces.Discrete(500), spaces.Tuple([spaces.Box(-1, 1, (2,)), spaces.MultiBinary(30)])]


@pytest.mark.parametrize(
    ("actions", "width"),
    [
        ([spaces.MultiDiscrete([1000] + [2] * 20)], 1040),
        (UNLIKE, 2 + 500 + 58),
        ([spaces.MultiDiscrete([9, 2, 2])], 27),
    ],
)
def test_an_action_has_an_entry_for_each_choice_and_little_more(actions, width):
    assert ActionLayout(actions).width == width


@pytest.mark.parametrize("actions", [[WIDE, WIDE], UNLIKE])
@torch.no_grad()
def test_packed_choices_give_what_padded_ones_do(actions):
    packed, padded = ActionLayout(actions), ActionLayout(actions, may_pack=False)
    heads = [ActionHead(each, make_config(), AgentGroups("ab", "tt", "ab")) for each in (packed, padded)]

    def pack(encoded):
        return torch.cat([encoded[..., : padded.continuous], packed.from_padded(padded.one_hots(encoded))[:, :, 0]], -1)

    commit, masks = torch.randn(7, 2, padded.width), (torch.rand(7, *padded.exists.shape) < 0.7)
    masks[..., 1] = True
    masks &= torch.as_tensor(padded.exists)
    ours = pack(commit), packed.from_padded(masks)
    np.testing.assert_array_equal(packed.padded(ours[1].numpy()), masks)
    for method in ("greedy", "squash"):
        torch.testing.assert_close(getattr(heads[0], method)(*ours), pack(getattr(heads[1], method)(commit, masks)))
    sample = sampled(heads[1], commit, masks)
    torch.testing.assert_close(heads[0].log_prob(*ours, pack(sample)), heads[1].log_prob(commit, masks, sample))
    torch.testing.assert_close(heads[0].entropy(*ours), heads[1].entropy(commit, masks))
    np.testing.assert_array_equal(packed.to_flat(pack(sample).numpy()), padded.to_flat(sample.numpy()))
    draws = heads[0].draw_around(len(commit), 0.0, np.random.default_rng(0), epsilon=0.5).to("cpu")
    drawn = packed.one_hots(heads[0].noisy(*ours, draws))
    assert not (drawn * ~ours[1]).any() and drawn.sum() == masks.any(-1).sum() * 1.0


class Console(Coins):
    """Its second choice names the coin. Of the wide one, only the last ten are allowed."""

    choices = WIDE

    def action_masks(self, agent):
        return np.r_[np.arange(300) >= 290, np.ones(9)]

    def rewards_for(self, actions):
        assert all(WIDE.contains(action) and action[0] >= 290 for action in actions.values())
        return super().rewards_for({agent: action[1] for agent, action in actions.items()})


@pytest.mark.slow
@pytest.mark.parametrize(("algo", "least"), [("ppo", 4), ("sac", 0), long("maddpg", 0), long("qmix", 0)])
def test_a_team_trains_on_them_within_its_masks(train, algo, least):
    budget = {"steps": 2000, "rollout_steps": 200, "epochs": 4, "hidden": 32} if least else {}
    assert train(Console, **BRIEF | budget | {"eval_episodes": 10}, algo=algo).mean_return >= least


@pytest.mark.slow
def test_a_graph_and_a_batch_still_show_masks_by_entry_and_choice(train, tmp_path):
    import onnxruntime

    run = train(Console, **BRIEF, algo="ppo", eval_deterministic=True, history=0)
    assert main(["export", str(run.path), str(tmp_path / "a.onnx")]) == 0
    session = onnxruntime.InferenceSession(tmp_path / "a.onnx")
    with marl.make_batched(Console) as batch:
        step = batch.reset()
    assert step.action_masks.shape == (1, 2, 5, 300)
    given = {"observations": step.observations[0], "rewards": step.rewards[0], "alive": step.alive[0]}
    given |= {"masks": step.action_masks[0], "memory": np.zeros(session.get_inputs()[3].shape, np.float32)}
    infos = {agent: {"action_mask": Console().action_masks(agent)} for agent in "ab"}
    expected = marl.load_policy(run).act(dict(zip("ab", step.observations[0], strict=True)), infos=infos)
    np.testing.assert_array_equal(session.run(None, given)[0], list(expected.values()))


def test_a_padded_policy_of_format_2_can_start_a_run_and_play_against_a_packed_one(train):
    old = ROOT / "tests/fixtures/format_2_wide"
    settings = BRIEF | {"algo": "ppo", "rounds": 0, "history": 0, "hidden": 8, "critic_hidden": 8}
    started = train("tests.fixtures.parts:wide_choice", **settings, init_from=old)
    opposed = train("tests.fixtures.parts:wide_choice", **settings, teams="each", opponent={"b": old})
    assert [marl.load_policy(run)._actor.spec.layout.width for run in (started, opposed)] == [320, 54]
