"""Teams that do not learn, self-play, and tournaments."""

import json
import shutil

import numpy as np
import pytest
from gymnasium import spaces
from PIL import Image

import marl
from marl.cli import main
from marl.evaluation.tournament import _ratings, _wins
from marl.training.opponent_pool import POOL
from tests.deploy.test_policy import Fixed, play
from tests.helpers import BRIEF, ON_MADDPG, long, rows, saved, weights
from tests.stage import COMINGS_AND_GOINGS, Stage

pytestmark = ON_MADDPG

TRADE, BARGAIN, EACH = "marl/trade-v0", "marl/bargain-v0", BRIEF | {"teams": "each"}
HERE = "tests.training.test_opponents"


def honest(agent, observation):
    return observation[:1]


def accepting(agent, observation):
    return 0


def half(run, team, name="latest"):
    """Of two teams' weights and statistics, one's."""
    return [each.chunk(2)[team].tolist() for each in saved(run, name)["state"]["policy"].values() if each.numel()]


def test_a_function_plays_its_team_and_the_best_checkpoint_is_the_learners(train):
    run = train(BARGAIN, **EACH | {"eval_every": 30}, opponent={"second": accepting}, policy_lr=0.02)
    evaluations = rows(run, "evaluations")
    assert all(each["length"]["max"] <= 2 and each["score"] == each["returns_by_team"]["first"] for each in evaluations)
    result = marl.evaluate(run, episodes=2)
    assert result["checkpoint"] == "best" and result["score"] == pytest.approx(
        max(each["score"] for each in evaluations)
    )
    assert main(["watch", str(run.path), "--opponent", "second=random"]) == 0


def test_a_random_opponent_covers_what_its_masks_allow(train):
    made = []
    train(lambda: made.append(Stage(actions=spaces.Discrete(6), masks="info")) or made[-1], **EACH, opponent="b=random")
    assert {step["b"] for env in made for step in env.sent} == set(range(6))  # and Stage checks each against its mask


@pytest.mark.parametrize(
    "settings", [{"memory": "gru", "history": 2, "hidden": 8}, {"action_repeat": 3, "algo": "ppo"}]
)
def test_a_frozen_team_acts_as_its_own_policy_does_whatever_the_learners_shape(train, settings):
    teams = {"teams": {"x": ["a", "b"], "y": ["c", "d"]}}
    cast = {"a": (0, 7, "truncated"), "b": (0, 7, "truncated"), "c": (0, 7, "truncated"), "d": (0, 7, "truncated")}
    cast |= {} if "action_repeat" in settings else {"d": COMINGS_AND_GOINGS["c"]}
    source = train(lambda: Stage(cast), **BRIEF | settings, **teams, policy_lr=0.01, topology="nearest:1")
    play(marl.load_policy(source), alone := Fixed(cast))
    made = []
    train(lambda: made.append(Fixed(cast)) or made[-1], **BRIEF, **teams, opponent={"y": source})
    theirs = [
        [step.get(name, [0, 0]) for step in env.sent for name in "cd"]
        for env in (alone, max(made, key=lambda env: len(env.sent)))
    ]
    np.testing.assert_allclose(theirs[1][: 3 * len(theirs[0])], theirs[0] * 3, atol=1e-5)


@pytest.mark.parametrize("talk", [long(False), True])
@pytest.mark.parametrize("algo", ["ddpg", "ppo"])
def test_a_run_outlives_its_opponents_and_resumes_exactly(train, algo, talk):
    settings = EACH | {"algo": algo, "talk_across_teams": talk, "lr_schedule": "constant", "fragments": True}
    source = train(BARGAIN, **settings, seed=1)
    whole, broken = (
        train(BARGAIN, **settings | {"steps": steps, "update_every": 20}, opponent=f"second={source.path}")
        for steps in (160, 80)
    )
    assert (half(whole, 1) == half(source, 1)) == talk  # one that is heard is a part of the policy, and stays as it was
    shutil.rmtree(source)
    assert weights(marl.resume(broken, steps=160, quiet=True)).equal(weights(whole))
    assert marl.evaluate(broken, episodes=2, checkpoint="latest") == marl.evaluate(
        whole, episodes=2, checkpoint="latest"
    )


@pytest.mark.slow
def test_workers_play_opponents_too(train):
    source = train(Stage, **EACH)
    run = train(Stage, **EACH, workers=1, opponent={"b": source, "c": lambda agent, seen: [0, 1]})
    assert rows(run)[-1]["return_by_team/c"] == 222


def test_a_run_has_no_policy_for_a_team_that_an_opponent_played(train):
    run, seen = train(TRADE, **EACH, opponent=f"buyer={HERE}:honest"), np.float32([0.5, 0])
    assert list(marl.load_policy(run).act({"seller": seen, "buyer": seen})) == ["seller"]
    for call in (
        lambda: marl.load_policy(run).act({"buyer": seen}),
        lambda: marl.load_agent(run, "buyer"),
        lambda: train(TRADE, **EACH, opponent={"buyer": run}),
    ):
        with pytest.raises(marl.UsageError, match=r"[Aa]n opponent played"):
            call()


def test_init_from_takes_the_teams_that_match(train, capsys):
    source = train(TRADE, **EACH, opponent="buyer=random", normalise_observations=False, reward_scale=1)
    run = train(TRADE, **EACH | {"warmup": 999}, init_from=source, normalise_observations=False, reward_scale=1, seed=1)
    assert "no policy for the team buyer" in capsys.readouterr().err
    assert half(run, 0)[3:] == half(source, 0, "best")[3:] and half(run, 1)[3:] != half(source, 1, "best")[3:]
    with pytest.raises(marl.UsageError, match="None of this run's teams"):
        train(BARGAIN, **EACH, init_from=source)


@pytest.mark.parametrize(
    ("env", "opponent", "complaint"),
    [
        (TRADE, "byer=random", "Did you mean buyer"),
        (TRADE, "buyer", "TEAM=WHO"),
        (TRADE, "buyer=runs/nowhere:best", "random, a run folder or"),
        (TRADE, "buyer=runs/nowhere", "random, a run folder or"),
        (TRADE, ["buyer=random", "seller=random"], "every team"),
        (TRADE, {"buyer": lambda agent, seen: [1, 2]}, r"gave \[1, 2\] for buyer, which is not in Box"),
        (BARGAIN, {"second": lambda agent, seen: 0.5}, "not in Discrete"),
        ("classic/tictactoe-v3", {"player_2": accepting}, "its mask forbids"),
    ],
)
def test_an_opponent_that_cannot_play_is_refused(train, env, opponent, complaint):
    with pytest.raises(marl.UsageError, match=complaint):
        train(env, **EACH, opponent=opponent)


def test_a_run_that_does_not_fit_is_refused_as_an_opponent(train):
    source = train(TRADE, **EACH, talk_across_teams=True, message_size=2, anneal_mean=0.1, talk_cost=1)
    with pytest.raises(
        marl.UsageError, match=r"cannot exchange offers.*--message-size 2, --anneal-mean 0.1, --talk-cost 1"
    ):
        train(TRADE, **EACH, talk_across_teams=True, opponent={"buyer": source})
    with pytest.raises(marl.UsageError, match="with 2 agents"):
        train(BARGAIN, **EACH, opponent={"second": source})


def test_an_opponent_is_heard_only_if_both_talk_and_cannot_be_swapped_on_resuming(train, capsys):
    silent, talking = train(TRADE, **EACH), train(TRADE, **EACH, talk_across_teams=True)
    run = train(TRADE, **EACH, talk_across_teams=True, opponent=f"buyer={silent.path}:best")
    assert "No offers pass" in capsys.readouterr().err and saved(run)["unlearned"] == ["buyer"]
    with pytest.raises(marl.UsageError, match="cannot change --opponent"):
        marl.resume(run, steps=200, opponent=f"buyer={talking.path}:best")
    assert marl.evaluate(run, episodes=2, rounds=1, opponent={"buyer": talking})["rounds"] == 1
    for path in [*run.path.glob("*.jsonl"), *run.path.glob("checkpoints/[!o]*")]:  # as if killed at the very start
        path.unlink()
    assert marl.resume(run, quiet=True).steps == 120


def test_a_tournament_leaves_out_only_the_pairs_that_cannot_talk(train, tmp_path, capsys):
    runs = [train("marl/relay-v0", **BRIEF, message_size=size) for size in (1, 2)]
    returns = marl.tournament(runs, episodes=2, out=tmp_path / "t.png")["sides"]["first half"]["returns"]
    assert returns[0][1] is returns[1][0] is None and "do not play" in capsys.readouterr().err
    assert returns[1][1] == pytest.approx(marl.evaluate(runs[1], episodes=2)["mean_return"])


class Meetings(marl.Callback):
    """Notes, for each batch, which teams collected with other weights than the run's own."""

    def on_start(self, training):
        self.past, collect = [], training.pool.collect
        self.on_update_end(training, {})
        training.pool.collect = lambda given, *rest: self.compare(given) or collect(given, *rest)

    def on_update_end(self, training, metrics):
        self.own = training.actor.weights()

    def compare(self, given):
        name = "network.exchange.protocol.context.weight"
        self.past.append([bool(each.any()) for each in np.split(given[name] != self.own[name], 2)])


@pytest.mark.parametrize("algo", ["ddpg", "ppo"])
@pytest.mark.long
def test_self_play_meets_a_bounded_pool_that_survives_a_resume(train, algo):
    settings = EACH | {"algo": algo, "self_play": True, "talk_across_teams": True, "steps": 600, "fragments": True}
    settings |= {"rollout_steps": 20, "update_every": 20, "update_ratio": 0.1, "minibatches": 2, "log_every": 20}
    whole = train(BARGAIN, **settings, callbacks=[met := Meetings()])
    assert min(met.past.count(each) for each in ([False, False], [True, False], [False, True])) >= 3
    assert [True, True] not in met.past and max(row.get("ratio_error", 0) for row in rows(whole)) < 1e-4
    pool = sorted(map(int, saved(whole)["state"]["self_play"]["pool"]))
    assert len(pool) == POOL and pool[0] <= 40 and np.diff(pool).max() <= 100

    class Halfway(marl.Callback):
        def on_update_end(self, training, metrics):
            if training.steps >= 300:
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(BARGAIN, **settings, callbacks=[Halfway()], out=whole.path.with_name("broken"))
    assert weights(marl.resume(whole.path.with_name("broken"), quiet=True)).equal(weights(whole))


def test_a_tournament_plays_each_pairing_as_eval_would(train, tmp_path, capsys):
    first, second = (train(TRADE, **EACH | {"hidden": 8 * seed}, seed=seed, policy_lr=0.01) for seed in (1, 2))
    players = [str(first.path), f"{second.path}:best"]
    assert main(["tournament", *players, "--json", "--out", str(tmp_path / "t.png")]) == 0
    result = json.loads(capsys.readouterr().out)
    alone = marl.evaluate(first, opponent=f"buyer={players[1]}")
    assert result["sides"]["seller"]["returns"][0][1] == pytest.approx(alone["returns_by_team"]["seller"])
    assert result["sides"]["buyer"]["intervals"][1][0] == pytest.approx(alone["intervals_by_team"]["buyer"])
    assert result["sides"]["buyer"]["returns"][0][0] == pytest.approx(marl.evaluate(first)["returns_by_team"]["buyer"])
    assert sum(result["ratings"]) == pytest.approx(0, abs=1e-6) and np.asarray(Image.open(tmp_path / "t.png")).std() > 0


def test_one_run_plays_its_own_past(train, capsys):
    run = train(Stage, **EACH | {"eval_every": 60}, talk_across_teams=True)
    assert main(["tournament", str(run.path), "--episodes", "2"]) == 0
    assert capsys.readouterr().out.count("step 120") == 4 and (run.path / "tournament.png").exists()
    for players in ([train(Stage, **BRIEF).path], [run.path, "nowhere"], [run.path, f"{run.path}:worst"]):
        assert main(["tournament", *map(str, players)]) == 2


@pytest.mark.long
def test_cross_play_shows_that_separately_trained_agents_have_their_own_language(train, tmp_path):
    settings = {"algo": "ppo", "steps": 15_000, "copies": 50, "rounds": 1, "protocol": "commnet"}
    runs = [train("marl/rendezvous-v0", **settings, seed=seed) for seed in (0, 1)]
    result = marl.tournament(runs, out=tmp_path / "t.png")
    returns = np.array(result["sides"]["first half"]["returns"]) / 10
    assert result["cooperative"] and returns.diagonal().min() > -0.01 and max(returns[0, 1], returns[1, 0]) < -0.03


def test_three_wins_to_one_are_191_points_on_elos_scale():
    ours, theirs = np.tile([1.0, 1, 1, 0], 1000), np.tile([0.0, 0, 0, 1], 1000)
    first, second, absent = _ratings(_wins([[ours, None], [theirs, ours], [None, None]]))
    assert first - second == pytest.approx(400 * np.log10(3), abs=0.2) and absent is None
