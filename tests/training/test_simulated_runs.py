"""A run on the walker simulator: where it is evaluated, and how its episodes become GIFs."""

import json
import pickle

import numpy as np
import pytest

import marl
from marl.envs.batched import BatchOptions
from marl.envs.registry import build
from marl.nn import Actor
from marl.runs import checkpoints, tensorfile
from marl.training import gifs
from marl.training.environments import common_spec
from marl.training.evaluation import Evaluator
from marl.viz import recordings
from marl.viz.camera import Filming, Footage
from tests.helpers import BRIEF, ON_MADDPG, greedy_collector, make_config, rows
from tests.viz.test_gifs import play

pytestmark = ON_MADDPG

WALKERS, STOCK = "marl/multiwalker-v0", "sisl/multiwalker-v10"
SHORT = BRIEF | {"steps": 24, "warmup": 10, "episode_limit": 4, "gifs": True}


def test_it_chooses_on_the_simulator_and_closes_on_the_stock_environment(train):
    run = train(WALKERS, **SHORT | {"eval_episodes": None}, gif_every=6, eval_gifs=True)
    (closing,) = json.loads((run.path / "result.json").read_text())["reports"]
    assert [(each["env"], each["episodes"]) for each in rows(run, "evaluations")] == [(WALKERS, 200)]
    assert (closing["env"], closing["episodes"]) == (STOCK, 100)
    skies = {path.name[:4]: tuple(play(path)[0][0][0, 0]) for path in run.path.glob("gifs/*")}
    assert skies.keys() == {"best", "eval", "epis", "high", "lowe"} and np.ptp(list(skies.values()), axis=0).max() < 4


@pytest.mark.parametrize(
    ("settings", "episodes"),
    [
        ({"minutes": 10}, 200),
        ({"minutes": 2}, 50),
        ({"minutes": 0.1}, 10),
        ({"eval_episodes": 7}, 7),
        ({"eval_env": STOCK}, 10),
    ],
)
def test_a_short_run_evaluates_on_fewer_episodes(settings, episodes):
    config = make_config(WALKERS, **settings)
    assert Evaluator(common_spec(config), config, ()).episodes == episodes


@pytest.mark.parametrize("most_frames", [1000, 3])
def test_states_drawn_later_give_the_frames_that_drawing_at_once_does(monkeypatch, most_frames):
    monkeypatch.setattr(recordings, "MAX_FRAMES", most_frames)
    config = make_config(WALKERS, topology="line", drop_rate=0.5, action_repeat=2)
    actor = Actor(common_spec(config), config)

    def filmed(at_once):
        with build(WALKERS, {}, BatchOptions(copies=2, episode_limit=9)) as env:
            return greedy_collector(actor, env, Filming(1, traces=at_once)).play_out().clips

    later, at_once = pickle.loads(pickle.dumps(filmed(False))), filmed(True)
    assert isinstance(later[0], Footage) and at_once[0].frames != at_once[1].frames
    for footage, clip in zip(later, at_once, strict=True):
        assert footage.drawn().frames == clip.frames and footage.drawn().seconds().tolist() == clip.seconds().tolist()


@pytest.mark.parametrize(("minutes", "share", "drawn"), [(None, 0, 6), (100, 0, 1), (100, 0.01, 6)])
def test_drawing_takes_only_its_share_of_minutes_and_says_what_it_costs(
    train, monkeypatch, capsys, minutes, share, drawn
):
    monkeypatch.setattr(gifs, "MOST_DRAWING", share)
    for name in ("MUCH", "SECONDS_BEFORE_JUDGING"):
        monkeypatch.setattr(gifs, name, 0)
    run = train(WALKERS, **SHORT, eval_env=WALKERS, gif_every=1, minutes=minutes)
    said = capsys.readouterr().err
    assert len(list(run.path.glob("gifs/episode_*"))) == drawn and said.count("Recording takes") == 1
    assert ("5 of 6 filmed episodes got no GIF" in said) == (drawn < 6)


def test_a_run_says_why_it_left_no_gif_of_training(train, capsys):
    train(WALKERS, **SHORT | {"episode_limit": 13}, eval_env=WALKERS, gif_every=1, update_every=12)
    assert "no episode that was being filmed had ended" in capsys.readouterr().err


@pytest.mark.parametrize("net_return", [-1e9, 1e9])
def test_a_resumed_run_judges_its_earlier_best_anew(train, net_return):
    run = train(WALKERS, **SHORT | {"gifs": False}, eval_env=WALKERS)
    path = checkpoints.path_of(run.path, "best")
    saved = tensorfile.read(path)
    checkpoints.save(
        run.path, "best", {k: v for k, v in saved.items() if k != "state"} | {"net_return": net_return}, saved["state"]
    )
    marl.resume(run, steps=96)
    scores = {each["step"]: each["mean_return"] for each in rows(run, "evaluations")}
    assert tensorfile.read(path)["step"] == max(scores, key=scores.get) and len(set(scores.values())) == 2


def test_a_picture_that_cannot_be_drawn_costs_no_run(train, monkeypatch, capsys):
    monkeypatch.setattr("marl.tasks.walker.envs.draw", lambda *_, **__: 1 / 0)
    run = train(WALKERS, **SHORT, eval_env=WALKERS, gif_every=1)
    assert "No GIFs" in capsys.readouterr().err and (run.path / "result.json").exists()
