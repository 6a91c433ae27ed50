import itertools
from collections import Counter

import numpy as np
import pytest
import torch

import marl
from marl.envs.builtins import STOCK
from marl.training.environments import common_spec, require_same_spaces
from tests.helpers import BRIEF, ON_MADDPG, make_config, rows, saved
from tests.stage import COMINGS_AND_GOINGS, Stage

pytestmark = ON_MADDPG

GAME = "marl/rendezvous-v0"


class Listener(marl.Callback):
    saved = ("heard",)

    def __init__(self):
        self.heard = []

    def on_start(self, training):
        self.heard.append(f"start {training.steps}")

    def on_rollout_end(self, training, rollout):
        self.heard.append(f"rollout {rollout.observations.shape} {rollout.rewards[rollout.alive].sum():.0f}")
        training.log("mine", training.steps)

    def on_episode_end(self, training, episode):
        self.heard.append(f"episode {episode.number} {episode.length} {episode.mean_return} {episode.returns['a']}")

    def on_evaluation(self, training, evaluation):
        self.heard.append(f"evaluation {evaluation.mean_return}")

    def on_update_end(self, training, metrics):
        self.heard.append(f"update {'critic_loss' in metrics} {training.progress}")

    def on_finish(self, training):
        self.heard.append("finish")


def test_a_callback_hears_everything_in_order_and_keeps_its_state_through_a_resume(train):
    first, second = Listener(), Listener()
    run = train(
        "tests.stage:Stage", **BRIEF | {"steps": 12, "warmup": 6, "copies": 1}, update_ratio=1, callbacks=[first]
    )
    batch = ["rollout (6, 3, 3) 648", "episode {} 6 216.0 210.0"]
    assert first.heard == [
        "start 0",
        *[batch[0], batch[1].format(0), "update False 0.5"],
        *[batch[0], batch[1].format(1), "evaluation 216.0", "update True 1.0"],
        "finish",
    ]
    assert [row["mine"] for row in rows(run)] == [6, 12]
    marl.resume(run, steps=18, callbacks=[second])
    assert second.heard[:3] == first.heard[:3] and second.heard[-6:-3] == ["start 12", batch[0], batch[1].format(2)]


@pytest.mark.parametrize("callbacks", [[print], [Listener], Listener()])
def test_what_is_not_a_list_of_callbacks_is_refused(train, callbacks):
    with pytest.raises(marl.UsageError, match=r"list of marl\.Callback instances"):
        train(GAME, callbacks=callbacks)


@pytest.mark.parametrize("event", ["on_start", "on_rollout_end", "on_update_end"])
def test_a_callback_can_stop_a_run_and_it_is_still_evaluated(train, event):
    stopper = marl.Callback()
    setattr(stopper, event, lambda training, *_: training.stop())
    run = train(GAME, **BRIEF, callbacks=[stopper])
    assert run.steps == (40 if event == "on_update_end" else 20) == saved(run, "best")["step"]
    assert "eval_return" in rows(run)[-1]


def scripted(scores):
    """An environment whose successive instances pay `scores`, after one that is only looked at."""
    coming = itertools.chain([0], scores, itertools.repeat(0))

    def make():
        score = next(coming)
        return Stage(
            dict.fromkeys("abc", (0, 1, "truncated")),
            on_step=lambda _, __, paid: paid.update(dict.fromkeys(paid, score)),
        )

    return {"eval_env": make, "eval_episodes": 1, "eval_every": 12, "warmup": 0}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "evaluations"),
    [({"stop_at_score": 5}, 3), ({"stop_at_score": 99}, 10), ({"stop_on_plateau": 1}, 2), ({"stop_on_plateau": 2}, 5)],
)
def test_stopping_at_a_score_and_on_a_plateau(train, settings, evaluations):
    run = train(Stage, **BRIEF | scripted([2, 1, 5, 5, 4, 9]), **settings)
    assert len(rows(run, "evaluations")) == evaluations and run.steps == 12 * evaluations


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
def test_a_curriculum_moves_on_only_when_an_evaluation_passes(train, workers):
    stages = [{"score": -1e9, "env_kwargs": {"max_cycles": 20}}, {"score": 1, "env_kwargs": {"max_cycles": 3}}]
    run = train(GAME, **BRIEF | {"steps": 400, "eval_every": 80}, curriculum=stages, workers=workers, stop_at_score=0)
    assert {(row["step"] > 80, row["length"]) for row in rows(run, "episodes")} == {(False, 10), (True, 20)}
    assert [row["length"]["max"] for row in rows(run, "evaluations")] == [10, 20, 20, 20, 20]
    # The first stage's shorter episodes score higher, but say nothing of the last stage.
    assert saved(run, "best")["step"] > 80 and marl.evaluate(run, episodes=1)["length"]["max"] == 20


@pytest.mark.parametrize(
    ("stages", "complaint"),
    [
        ([{"score": 0, "env_kwargs": {"n_agents": 5}}], "changes the environment's agents"),
        ([{"score": 0, "env_kwargs": {"max_cycle": 5}}], "Did you mean max_cycles"),
        ([{"score": 0}], "a JSON list of stages"),
    ],
)
def test_a_curriculum_that_cannot_work_is_refused_at_the_start(train, tmp_path, stages, complaint):
    with pytest.raises(marl.UsageError, match=complaint):
        train("marl/relay-v0", curriculum=stages)
    assert not list(tmp_path.iterdir())


def test_a_curriculum_is_also_tried_on_the_environment_that_scores_it(monkeypatch):
    monkeypatch.setitem(STOCK, GAME, "marl/bipedal-legs-v0")
    spec = common_spec(make_config(GAME, eval_env=GAME))
    with pytest.raises(marl.UsageError, match="Cannot evaluate on marl/bipedal-legs-v0"):
        require_same_spaces(spec, make_config(GAME), {"max_cycles": 5})
    require_same_spaces(spec, make_config(GAME, eval_env=GAME), {"max_cycles": 5})


@pytest.mark.slow
@pytest.mark.parametrize("size", [200, 5000])
def test_the_saved_observations_are_a_uniform_sample(train, size):
    steps = itertools.count()

    def stamp(stage, observations, rewards):
        number = next(steps)
        for observation in observations.values():
            observation[0] = number

    settings = BRIEF | {"steps": 1400, "warmup": 9999, "eval_env": lambda: Stage(COMINGS_AND_GOINGS)}
    run = train(lambda: Stage(COMINGS_AND_GOINGS, on_step=stamp), **settings, save_observations=size)
    sample = np.load(run.path / "observations.npz")
    assert sample["observations"].shape == (min(size, 1400), 4, 3)
    stamps = (sample["observations"][..., 0] * sample["alive"]).max(1)
    counts, _ = np.histogram(stamps[stamps > 1], 4, (0, 1400))
    assert counts.min() > 0.6 * counts.mean()


class Hoarder(marl.Callback):
    saved = ("things", "late")

    def __init__(self, things=None):
        self.things = things

    def on_update_end(self, training, metrics):
        self.late = np.arange(training.steps)


def test_a_callbacks_state_comes_back_as_it_was_even_after_a_resume_without_it(train, capsys):
    things = {
        3: np.float32(1.5),
        (1, "a"): [torch.ones(2), None],
        "d": {"__kind__": float("inf"), "a/b": np.eye(2) > 0},
    }
    run, fresh = train(GAME, **BRIEF, callbacks=[Hoarder(things)]), Hoarder()
    marl.resume(run, steps=140)
    assert "Hoarder, and resumes without it" in capsys.readouterr().err
    marl.resume(run, callbacks=[fresh])
    assert repr(fresh.things) == repr(things) and fresh.late.tolist() == list(range(120))


@pytest.mark.parametrize("things", [Counter(), [{1, 2}], np.array(["a"])])
def test_state_that_would_not_come_back_is_refused_before_training(train, things):
    with pytest.raises(marl.UsageError, match=r"Hoarder\.things cannot be saved"):
        train(GAME, steps=10**9, callbacks=[Hoarder(things)])


def test_a_callback_cannot_spoil_the_metrics(train):
    logger = marl.Callback()
    logger.on_update_end = lambda training, _: training.log("mine", float("nan"))
    assert "mine" not in rows(train(GAME, **BRIEF, callbacks=[logger]))[-1]
    logger.on_update_end = lambda training, _: training.log("step", 1)
    with pytest.raises(marl.UsageError, match="step is the run's own"):
        train(GAME, **BRIEF, callbacks=[logger])
