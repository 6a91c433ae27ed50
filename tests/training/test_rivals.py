"""Each team learns for itself alone. The games' answers are in docs/rivals.md."""

import json

import numpy as np
import pettingzoo
import pytest
import torch
from gymnasium import spaces

import marl
from marl.algorithms.actor_critic import ActorBatch
from marl.algorithms.ddpg import policy_loss_noise
from marl.cli import main
from tests.deploy.test_agent import largest_difference, stirred
from tests.helpers import BRIEF, ON_MADDPG, Rig, long, make_team, minibatch_of, negotiate, random_inputs, rows, saved
from tests.policy.test_channel import RADIO, heard_by
from tests.policy.test_exchange import influence
from tests.stage import Stage

pytestmark = ON_MADDPG

RIVALS = {"teams": "each", "talk_across_teams": True}
ONE_STEP = {"history": 0, "rounds": 1, "eval_every": 10**9, "eval_episodes": 2}
BUDGETS = {"ppo": {"steps": 40_000, "copies": 500}, "ddpg": {"steps": 8000, "copies": 50}}
both_families = pytest.mark.parametrize("algo", BUDGETS)


class Liar(Stage):
    """a sees a coin, and wins when b guesses it wrongly."""

    def __init__(self):
        super().__init__(dict.fromkeys("ab", (0, 10, "truncated")), spaces.Discrete(2), on_step=Liar.pay)

    def _report(self, agents):
        self.coins = [*getattr(self, "coins", [])[-1:], int(self.rng.integers(2))]
        return {"a": np.float32([self.coins[-1], 0, 0]), "b": np.float32([0, 1, 0])}, {}

    def pay(self, observations, rewards):
        rewards["b"] = 1.0 if self.sent[-1]["b"] == self.coins[0] else -1.0
        rewards["a"] = -rewards["b"]


@pytest.mark.slow
@pytest.mark.parametrize("algo", ["ddpg", long("ppo")])
@pytest.mark.parametrize(("bias", "error", "margin"), [long(0, 0, 0.01), (0.1, 0.031, 0.006), long(0.4, 1 / 12, 0.006)])
@pytest.mark.usefixtures("seed")
def test_cheap_talk_tells_as_much_as_theory_allows(train, algo, bias, error, margin):
    run = train("marl/cheap-talk-v0", env_kwargs={"bias": bias}, algo=algo, **BUDGETS[algo], **RIVALS, **ONE_STEP)
    assert -marl.evaluate(run, episodes=3000)["returns_by_team"]["listener"] == pytest.approx(error, abs=margin)


@pytest.mark.long
def test_on_one_team_the_speaker_gives_away_more_than_it_would_choose_to(train):
    run = train("marl/cheap-talk-v0", env_kwargs={"bias": 0.1}, algo="ppo", **BUDGETS["ppo"], **ONE_STEP)
    assert -marl.evaluate(run)["returns_by_agent"]["listener"] < 0.015


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "hits"), [(RIVALS, 0), ({"share_parameters": False, "teams": "one"}, 10)], ids=["rivals", "team"]
)
@pytest.mark.usefixtures("seed")
@pytest.mark.long
def test_a_liar_does_not_betray_itself_unless_it_is_a_teammate(train, settings, hits):
    run = train(Liar, steps=4000, rounds=1, discount=0, eval_every=10**9, **settings)
    assert marl.evaluate(run, episodes=500)["returns_by_agent"] == pytest.approx({"a": -hits, "b": hits}, abs=1)


@pytest.mark.slow
@pytest.mark.usefixtures("seed")
@pytest.mark.long
def test_bargaining_ends_at_once_at_the_split_of_backward_induction(train):
    run = train("marl/bargain-v0", algo="ppo", teams="each", rounds=0, discount=1, **BUDGETS["ppo"], eval_episodes=2)
    assert marl.evaluate(run, episodes=500)["info"]["offers"]["final"] < 1.15  # as it plays, by sampling
    result = marl.evaluate(run, episodes=2, deterministic=True)
    assert result["info"]["offers"]["final"] == 1
    assert result["returns_by_team"] == pytest.approx({"first": 0.7, "second": 0.3}, abs=0.1001)


def test_the_bargain_pays_by_its_rules_and_backward_induction_has_no_ties():
    env = pettingzoo.make("parallel", "marl/bargain-v0")

    def solved(offers):
        env.reset(seed=0)
        for move in offers:
            rewards = env.step({env.agents[0]: move})[1]
        if not env.agents:
            return [rewards["first"], rewards["second"]], offers
        mover = len(offers) % 2
        moves = [0, 1] if len(offers) == 3 else range(10)  # all refusals of the last offer are one
        worse, best = sorted((solved([*offers, move]) for move in moves), key=lambda each: each[0][mover])[-2:]
        assert best[0][mover] > worse[0][mover] + 0.003
        return best

    shares, path = solved([])
    assert shares == pytest.approx([0.7, 0.3]) and path == [3, 0]


@pytest.mark.parametrize(("lie", "surplus"), [(False, 1 / 6), (True, 9 / 64)])
def test_trade_gives_the_known_surplus_to_honest_prices_and_to_the_linear_equilibrium(lie, surplus):
    batch = marl.make_batched("marl/trade-v0", copies=20_000)
    own = batch.reset().observations[..., :1]
    rewards = batch.step(2 / 3 * own + [[1 / 4], [1 / 12]] if lie else own).rewards
    assert rewards.sum(1).mean() == pytest.approx(surplus, abs=0.005) and rewards.min() > -1e-6


def test_offers_reach_rivals_with_noise_and_a_mark_and_the_listeners_gradient_stops_there():
    team = make_team(["red_0", "red_1", "blue_0"], teams="by-name", talk_across_teams=True, rounds=1)
    inputs = random_inputs(team, copies=500)
    heard, sent = heard_by(team, inputs)[0][0, :, 0], negotiate(team, inputs).offers[0].detach()
    assert heard[:, 0, :-1].equal(sent[:, 1]) and (heard[:, 1, :-1] - sent[:, 2]).std() == pytest.approx(0.2, abs=0.01)
    assert heard[0, :, -1].tolist() == [0, 1]
    assert influence(team).astype(int).tolist() == [[1, 1, 0], [1, 1, 0], [0, 0, 1]]


@both_families
@pytest.mark.parametrize("radio", [{}, {"delay": 1, "bits": 4, "sequence_length": 4}], ids=["plain", "late"])
def test_a_teams_gradient_follows_its_own_stake_in_a_rivals_action_and_never_the_rivals(algo, radio):
    rig = Rig(Liar, algo=algo, **RIVALS, **radio, copies=2, batch_size=16)
    learner, rollout = rig.algorithm, rig.collect(40)
    learner.follow(0)
    own = learner.policy_optimiser._team_of == 0
    if algo == "ppo":
        batch = learner.estimate_advantages(rollout.trajectory.to("cpu"), rollout.next_inputs.to("cpu"))
        batch = minibatch_of(batch, rollout.trajectory.sequences(4))
    else:
        learner.take(rollout)
        sample = next(learner.sample(1)).to("cpu")
        batch = ActorBatch(rig.actor.preprocessor(sample.inputs), sample.actions, sample.burn_in)
        noise = policy_loss_noise(rig.actor, 16, learner.rng).to("cpu")

    def gradient(turned=None, persuading=True):
        """Of a's weights, with one team's stake turned upside down."""
        stakes = batch.advantages.T if algo == "ppo" else learner.critics[0].head.network.last.weight.data.chunk(2)
        if turned is not None:
            stakes[turned].neg_()
        if not persuading:
            return learner.policy_optimiser.gradient(
                learner.policy_loss(batch)[0] if algo == "ppo" else learner.policy_loss(batch, noise)
            )[own]
        updater, given = (learner.updater, [batch]) if algo == "ppo" else (learner.policy_updater, [sample, noise])
        return updater._differentiate(*given).by_optimiser["policy"][own]

    first = gradient()
    persuasion = first - gradient(persuading=False)
    assert gradient(turned=1).equal(first) and persuasion.abs().max() > 1e-6
    torch.testing.assert_close(gradient(turned=0) - gradient(persuading=False), -persuasion, atol=1e-7, rtol=1e-3)


@both_families
def test_rivals_train_over_the_whole_radio_and_the_run_says_how_they_talk(train, capsys, algo):
    run = train(Stage, **BRIEF | RADIO | RIVALS, sequence_length=6, algo=algo, quiet=False)
    said = capsys.readouterr()
    assert (
        "with noise of 0.2" in said.out and "team a " in said.out and "eval b" in said.out and "slower" not in said.err
    )
    assert max(row.get("ratio_error", 0) for row in rows(run)) < 1e-4


def test_separate_agents_hear_rivals_as_the_team_does(train):
    run = stirred(train, Stage, {"teams": {"x": ["a", "c"], "y": ["b"]}, "talk_across_teams": True, "rival_noise": 0})
    agents = {name: marl.load_agent(run, name, "best") for name in "abc"}
    assert largest_difference(marl.load_policy(run, "best"), agents, Stage()) < 1e-4
    assert largest_difference(marl.load_policy(run, "best"), agents, Stage(), muted=True) > 1e-3


def test_each_team_has_its_curve_and_its_score_and_the_latest_checkpoint_is_the_default(train, capsys):
    run = train(Stage, **BRIEF | {"eval_every": 12}, teams='{"x": ["a", "c"], "<y>": ["b"]}')
    # Six steps pay 10 to 60, and the agent's number.
    assert rows(run)[-1]["return_by_team/x"] == rows(run)[-1]["eval_return_by_team/<y>"] == 216
    assert main(["eval", str(run.path), "--episodes", "2"]) == 0
    assert "step_000000000120" in (out := capsys.readouterr().out) and out.index("team x") < out.index("mean return")
    page = (run.path / "report.html").read_text()
    assert page.index("team &lt;y&gt;") < page.index("score per agent") and saved(run, "best")["eval_return"] == 216
    other = train(Stage, **BRIEF | {"eval_every": 12}, teams='{"x": ["a", "c"], "<y>": ["b"]}', seed=1)
    assert main(["report", str(run.path), str(other.path), "--out", str(run.path / "both.html")]) == 0
    assert "Evaluation return of x" in (run.path / "both.html").read_text()
    kept = sorted(json.loads(path.read_text())["step"] for path in run.path.glob("checkpoints/snapshot_*.json"))
    assert len(kept) == 6 and kept[0] == saved(run, "first")["step"] <= 48 and kept[-1] == 120


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"teams": {"x": ["a"], "y": ["b"]}}, "names c 0 times"),
        ({"teams": {"x": ["a", "b"], "y": ["b", "c"]}}, "names b 2 times"),
        ({"teams": {"x": ["a", "b", "cc"]}}, "Did you mean c"),
        ({"teams": {"x": "abc"}}, "--teams"),
        ({"self_play": True}, "two teams that learn"),
    ],
)
def test_teams_that_cannot_be_are_refused(train, tmp_path, settings, complaint):
    with pytest.raises(marl.UsageError, match=complaint):
        train(Stage, **BRIEF, **settings)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("game", "given", "schedule"),
    [("bargain", {}, "linear"), ("bargain", {"entropy": 0.05}, "constant"), ("recall", {}, "constant")],
)
def test_the_default_bonus_for_entropy_falls_only_between_rivals_that_take_turns(train, game, given, schedule):
    run = train(f"marl/{game}-v0", **BRIEF, algo="ppo", teams="each", **given)
    assert f'entropy_schedule = "{schedule}"' in (run.path / "config.toml").read_text()
