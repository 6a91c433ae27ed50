import itertools
import time

import numpy as np
import pytest
import torch
from gymnasium import spaces
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

import marl
from marl import RunError
from tests.helpers import ALGORITHMS, BRIEF, ON_MADDPG, rows, saved, weights
from tests.stage import Stage

pytestmark = ON_MADDPG

GAME = "marl/rendezvous-v0"


@pytest.mark.parametrize("update_every", ["episode", 4])
def test_no_update_in_warmup_and_then_the_stated_ratio_and_delays(train, update_every):
    settings = {"steps": 300, "warmup": 130, "update_ratio": 0.5, "policy_delay": 3, "target_delay": 4}
    logged = rows(train(GAME, **BRIEF | settings, log_every=1, update_every=update_every))
    assert [row["step"] for row in logged] == list(range(0, 301, 20 if update_every == "episode" else 4))[1:]
    for row in logged:
        updates = max(0, row["step"] - 130) // 2
        assert (row["critic_updates"], row["policy_updates"], row["target_updates"]) == (
            updates,
            updates // 3,
            updates // 4,
        )


def test_weights_are_untouched_until_the_warmup_ends(train):
    def learned(steps):
        state = saved(train(GAME, **BRIEF | {"steps": steps, "warmup": 100}))["state"]
        return [state["policy"]["network.exchange.protocol.context.weight"], *state["learner"]["critics"].values()]

    assert all(map(torch.equal, learned(20), learned(100)))
    assert not any(map(torch.equal, learned(20), learned(140)))


@pytest.mark.slow
@pytest.mark.parametrize("algo", ALGORITHMS)
@pytest.mark.smoke
def test_one_seed_gives_one_result_whatever_is_logged_or_evaluated(train, algo):
    def result(**settings):
        run = train(GAME, **BRIEF | settings, algo=algo, drop_rate=0.2)
        return weights(run).tolist(), rows(run, "episodes")

    assert result(seed=1) == result(seed=1, eval_every=20, log_every=50, gifs=True, gif_every=5) != result(seed=2)


def test_a_run_leaves_the_callers_torch_as_it_was(train):
    state = torch.get_rng_state()
    marl.load_policy(train(GAME, **BRIEF, threads=2))
    assert torch.get_num_threads() == 1 and torch.equal(torch.get_rng_state(), state)


@pytest.mark.smoke
def test_the_logs_agree_and_shaping_never_reaches_a_score(train):
    run = train(
        Stage, **BRIEF, reward_floor=30, reward_scale=0.01, reward_split="mean", observation_bonus={1: 5}, log_every=50
    )
    last = rows(run)[-1]
    assert last["step"] == run.steps == saved(run)["step"] == sum(row["length"] for row in rows(run, "episodes"))
    assert run.mean_return == last["return"] == last["eval_return"] == 216
    assert {tuple(row["returns"].values()) for row in rows(run, "episodes")} == {(210, 216, 222)}
    board = EventAccumulator(str(run.path / "tensorboard")).Reload()
    wanted = ["return_by_agent/c", "episode_length", "critic_loss", "policy_loss", "action/min", "action/max"]
    for tag in [
        *wanted,
        "action/saturation",
        "round_shift/1",
        "round_shift/2",
        "time/step_ms",
        "time/update_ms",
    ]:
        assert (board.Scalars(tag)[-1].step, board.Scalars(tag)[-1].value) == (
            run.steps,
            pytest.approx(last[tag]),
        )


@pytest.mark.smoke
def test_the_best_checkpoint_is_the_best_evaluation(train):
    run = train(GAME, **BRIEF | {"steps": 600, "eval_every": 60}, policy_lr=0.03, lr_schedule="constant")
    scores = {row["step"]: row["eval_return"] for row in rows(run) if "eval_return" in row}
    assert saved(run, "best")["step"] == max(scores, key=scores.get) != run.steps
    assert saved(run, "best")["eval_return"] == pytest.approx(max(scores.values()))


def test_a_budget_in_minutes_ends_the_run(train):
    run = train(GAME, **BRIEF | {"steps": None}, minutes=0.01)
    assert rows(run)[-1]["seconds"] >= 0.6 and rows(run)[-1]["step"] == run.steps


def test_an_episode_that_never_ends_is_truncated(train):
    run = train(lambda: Stage({"a": (0, -1, "")}), **BRIEF, episode_limit=25)
    assert {row["length"] for row in rows(run, "episodes")} == {25}


@pytest.mark.parametrize(("what", "value"), [("observation", np.nan), ("reward", -np.inf)])
def test_a_bad_number_from_the_environment_is_traced_and_the_checkpoint_kept(train, tmp_path, what, value):
    steps = itertools.count()

    def spoil(stage, observations, rewards):
        if next(steps) > 200 and stage.time == 3:
            (observations if what == "observation" else rewards)["b"] *= value

    with pytest.raises(RunError, match=f"environment gave {value} in the {what} of b, on step 3"):
        train(lambda: Stage(on_step=spoil), **BRIEF | {"steps": 999, "eval_every": 50}, out=tmp_path)
    assert saved(tmp_path)["step"] > 100 and weights(tmp_path).isfinite().all()


@pytest.mark.parametrize("algo", ["ddpg", "mappo"])
def test_a_bad_loss_is_named_and_the_checkpoint_kept(train, tmp_path, algo):
    calls = itertools.count()

    class Souring(nn.Linear):
        def forward(self, inputs):
            return super().forward(inputs) * (np.nan if next(calls) > 60 else 1)

    with pytest.raises(RunError, match=r"The (critic|policy) loss is nan"):
        train(GAME, **BRIEF | {"steps": 999, "eval_every": 40}, algo=algo, critic=Souring, out=tmp_path)
    assert saved(tmp_path)["step"] > 0 and weights(tmp_path).isfinite().all()


def test_a_run_too_short_to_learn_says_so(train, capsys):
    train(GAME, **BRIEF | {"warmup": 500})
    assert "nothing was learned" in capsys.readouterr().err


@pytest.mark.parametrize("settings", [{"algo": "maddpg"}, {"algo": "ppo"}, {"algo": "ppo", "distribution": "beta"}])
def test_tensorboard_has_a_histogram_of_each_action_and_parameter(train, settings):
    space = spaces.Tuple([spaces.Box(10, 20, (2,)), spaces.Discrete(3)])
    run = train(lambda: Stage(actions=space), **BRIEF, **settings)
    board = EventAccumulator(str(run.path / "tensorboard")).Reload()
    parameters = {"maddpg": [], "ppo": ["std"], "beta": ["alpha", "beta"]}[[*settings.values()][-1]]
    assert set(board.Tags()["histograms"]) == {
        *(f"actions/{entry}" for entry in range(3)),
        *(f"distribution/{name}" for name in ["centre", "chances", *parameters]),
    }
    last = board.Histograms("actions/1")[-1].histogram_value
    assert 10 <= last.min < last.max <= 20 and sum(last.bucket) == last.num > 0


def test_the_time_spent_is_split_by_task(train):
    def slowly(*_):
        time.sleep(0.005)

    last = rows(train(lambda: Stage(on_step=slowly), **BRIEF))[-1]
    times = [last[f"time/{task}_s"] for task in ("collect", "evaluate", "update", "save")]
    assert times[0] > 120 * 0.005 and times[1] > 12 * 0.005 and min(times) > 0 and sum(times) < last["seconds"]


@pytest.mark.slow
def test_overlap_makes_the_same_updates_a_batch_later_with_or_without_a_worker(train):
    settings = BRIEF | {"update_every": 20, "warmup": 20, "update_ratio": 0.5, "log_every": 1, "overlap": True}
    local, remote = (train(GAME, **settings, workers=workers) for workers in (0, 1))
    assert [row["critic_updates"] for row in rows(local)] == [0, 0, 10, 20, 30, 50]
    assert weights(local).equal(weights(remote))


def test_a_bonus_on_an_entry_that_is_not_there_gets_a_notice(train, capsys):
    train(GAME, **BRIEF, observation_bonus={0: 1, 7: 1})
    assert "nothing from entry 7:" in capsys.readouterr().err
