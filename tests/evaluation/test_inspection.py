"""marl eval and marl watch."""

import json

import imageio_ffmpeg
import numpy as np
import pettingzoo
import pytest

import marl
from marl.cli import main
from marl.envs.builtins import STOCK
from tests.helpers import BRIEF, rows, saved
from tests.stage import COMINGS_AND_GOINGS, Stage
from tests.viz.test_gifs import play

GAME = "marl/rendezvous-v0"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return marl.train(
        GAME, algo="maddpg", steps=4000, rounds=1, out=tmp_path_factory.mktemp("run"), quiet=True, gifs=False
    )


class Telling(Stage):
    def step(self, actions):
        *rest, infos = super().step(actions)
        return *rest, {agent: {"time": np.int8(self.time), "late": self.time > 5, "word": "x"} for agent in infos}


def test_a_report_by_hand(train):
    result = marl.evaluate(train(lambda: Stage(COMINGS_AND_GOINGS), **BRIEF), env=lambda: Telling(COMINGS_AND_GOINGS))
    assert result["returns_by_agent"] == {"a": 10, "b": 104, "c": 260, "d": 73}
    assert result["mean_return"] == result["best_return"] == 111.75 and result["interval"] == [111.75] * 2
    assert (result["episodes"], result["std_return"], result["length"]["max"]) == (100, 0, 7)
    assert result["endings"] == {"terminated": 0, "truncated": 0, "mixed": 1}
    assert result["info"] == {
        "late": {"mean": pytest.approx(2 / 7), "final": 1, "sum": (0 + 0 + 2 + 2) / 4},
        "time": {"mean": 4, "final": 7, "sum": (1 + 10 + 27 + 13) / 4},
    }


@pytest.mark.long
def test_a_team_that_cannot_talk_falls_below_the_silent_bound(trained):
    assert marl.evaluate(trained)["mean_return"] > -0.1
    for silenced in ({"rounds": 0}, {"drop_rate": 1}):
        assert marl.evaluate(trained, **silenced)["mean_return"] < -10 / 12 + 0.05


def test_seeds_are_fixed_and_differ_from_those_that_chose_the_checkpoint(trained):
    def score(**options):
        return marl.evaluate(trained, **options)["mean_return"]

    assert score() == score(seed=0) != score(seed=1)
    assert score(deterministic=False) == score(deterministic=False) < score() - 0.5
    assert score() not in (saved(trained, "best")["eval_return"], trained.mean_return)


def test_the_interval_is_that_of_the_mean(trained):
    result = marl.evaluate(trained, rounds=0)
    low, high = result["interval"]
    assert low < result["mean_return"] < high
    assert high - low == pytest.approx(2 * 1.96 * result["std_return"] / 500**0.5, rel=0.01)


def closing(run):
    return json.loads((run.path / "result.json").read_text())["reports"][0]


def test_closing_scores_have_luck_of_their_own_and_evaluations_share_theirs(train):
    class Lottery(Stage):
        def reset(self, seed=None, options=None):
            self.prize = np.random.default_rng(seed).random()
            return super().reset(seed, options)

        def step(self, actions):
            observations, rewards, *rest = super().step(actions)
            return observations, dict.fromkeys(rewards, self.prize), *rest

    runs = [train(Lottery, **BRIEF | {"eval_episodes": None}, seed=seed) for seed in (0, 1, 0)]
    assert runs[0].mean_return == runs[2].mean_return != runs[1].mean_return
    assert rows(runs[0], "evaluations") == rows(runs[1], "evaluations")
    assert (closing(runs[0])["episodes"], rows(runs[0], "evaluations")[0]["episodes"]) == (100, 10)


def test_the_command_prints_words_or_json(trained, capsys):
    assert main(["eval", str(trained.path), "--episodes", "1", "--json", "--env-kwargs", '{"max_cycles": 3}']) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["length"]["mean"] == 3 and result["interval"] is None
    assert main(["eval", str(trained.path), "--env", GAME, "--env", GAME, "--checkpoint", "latest"]) == 0
    text = capsys.readouterr().out
    assert text.count("95% interval") == 2 and "step_000000004000" in text and "100% truncated" in text


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["--env", "marl/recall-v0"], "differ in their"),
        (["--checkpoint", "bets"], "Did you mean best"),
        (["--episodes", "0"], "at least 1"),
        (["--drop_rate", "1"], "Did you mean --drop-rate"),
        (["--env-kwargs", "{}", "--env-kwargs", "{}"], "once for each of the 1"),
    ],
)
@pytest.mark.parametrize("command", ["eval", "watch"])
def test_mistakes_exit_with_2(trained, capsys, command, arguments, complaint):
    assert main([command, str(trained.path), *arguments]) == 2 and complaint in capsys.readouterr().err


@pytest.mark.parametrize("command", ["eval", "watch", "resume", "report"])
def test_a_folder_that_is_no_run_is_refused_and_left_empty(tmp_path, capsys, command):
    assert main([command, str(tmp_path)]) == 2 and "not a run folder" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_a_silent_team_cannot_be_made_to_talk(train):
    with pytest.raises(marl.UsageError, match="trained with --rounds 0"):
        marl.evaluate(train(GAME, **BRIEF, rounds=0), rounds=1)


@pytest.mark.slow
def test_each_evaluation_environment_keeps_its_own_best_checkpoint(train):
    settings = {"steps": 900, "eval_every": 60, "policy_lr": 0.03, "lr_schedule": "constant", "eval_episodes": 1}
    run = train(GAME, **BRIEF | settings, eval_env=[GAME] * 2, eval_env_kwargs=[{"max_cycles": 1}, {"max_cycles": 30}])
    bests = [max(rows(run, "evaluations")[env::2], key=lambda row: row["mean_return"]) for env in (0, 1)]
    assert [saved(run, f"best_env{env}")["step"] for env in (0, 1)] == [best["step"] for best in bests]
    assert bests[0]["step"] != bests[1]["step"] and marl.load_policy(run, "best_env1").agents


@pytest.mark.parametrize("env", [*STOCK, *STOCK.values()])
def test_walkers_report_the_distance_that_their_rewards_paid_for(env):
    with marl.make_batched(env) as batch:
        batch.reset()
        total, actions = 0.0, np.resize(np.float32([-1, 1]), (1, *batch.spec.layout.in_use.shape))
        for _ in range(500):
            timestep = batch.advance(batch.everyone, actions)
            if timestep.ended[0]:
                break
            total += timestep.rewards.mean() + 0.112 * ("multi" not in env)  # the effort
            walked, tilt = batch.walker_metrics(0), np.abs(timestep.observation.leaves[0][..., 0]).mean()
        assert abs(walked.metres) > 0.3 and total + 5 * tilt == pytest.approx(130 / 30 * walked.metres, abs=0.1)
        assert not walked.fell and batch.walker_metrics(0).fell


def test_watch_records_the_episodes_that_eval_plays_with_their_traces(trained, tmp_path):
    arguments = ["watch", str(trained.path), "--episodes", "3", "--seed", "4", "--out", str(tmp_path)]
    assert main(arguments) == 0
    gifs = sorted(tmp_path.glob("*.gif"))
    traces = [json.loads(path.with_suffix(".json").read_text()) for path in gifs]
    assert [len(play(path)) for path in gifs] == [11] * 3 and [len(trace["steps"]) for trace in traces] == [10] * 3
    expected = marl.evaluate(trained, episodes=3, seed=4)["mean_return"]
    assert np.mean([trace["return"] for trace in traces]) == pytest.approx(expected, abs=1e-5)
    step = traces[0]["steps"][0]
    assert step["agent_0"]["heard"] == [["agent_1"]]
    assert step["agent_0"]["proposals"][-1] == pytest.approx(step["agent_1"]["proposals"][-1], abs=0.2)
    assert main([*arguments, "--rounds", "0"]) == main(arguments) == 0 and len(list(tmp_path.glob("*.gif"))) == 9


def test_watch_writes_an_mp4_at_the_real_speed(trained, tmp_path):
    assert main(["watch", str(trained.path), "--format", "mp4", "--out", str(tmp_path)]) == 0
    (path,) = tmp_path.glob("*.mp4")
    facts, *frames = imageio_ffmpeg.read_frames(path)
    assert len(frames) == 11 and facts["fps"] == pettingzoo.make("parallel", GAME).metadata["render_fps"]


def test_watch_keeps_the_trace_of_an_environment_that_cannot_draw(train, capsys):
    run = train("tests.stage:Stage", **BRIEF)
    assert main(["watch", str(run.path)]) == 1 and "draws no picture" in capsys.readouterr().err
    assert len(json.loads(next(run.path.glob("watch/*.json")).read_text())["steps"]) == 6


def test_the_runs_arguments_and_modules_carry_over_to_the_same_task_only(train, capsys):
    run = train(GAME, **BRIEF, env_kwargs={"max_cycles": 3}, proposer="torch.nn:Linear")
    assert marl.evaluate(run, env=GAME, episodes=1)["length"]["max"] == 3
    assert marl.evaluate(run, env=lambda: pettingzoo.make("parallel", GAME), episodes=1)["length"]["max"] == 10
    assert "played with its defaults" in capsys.readouterr().err
