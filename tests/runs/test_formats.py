"""Run folders as released versions wrote them. Never write these again: add more for each new format."""

import copy
import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

import marl
from marl.algorithms import Optimiser
from marl.cli import main
from marl.config.commands import PlayOptions
from marl.evaluation import inspection
from marl.rollout.pool import LocalPool
from marl.rollout.replay import Replay
from marl.runs import checkpoints, tensorfile
from marl.seeds import Purpose, derive_seed
from marl.viz.camera import Filming
from marl.viz.report.comparison import grouped
from marl.viz.report.record import Record
from tests.fixtures.write import actions_in
from tests.helpers import ROOT, rows

FIXTURES = ROOT / "tests/fixtures"
TRAINED = ["format_1_maddpg", "format_1_mappo"]  # until they could play rendezvous
BRIEFLY_TRAINED = sorted(str(path.parent.relative_to(FIXTURES)) for path in FIXTURES.rglob("behaviour.json"))
FORMAT_1 = [name for name in BRIEFLY_TRAINED if "format_1" in name]
OLD_BONUS = "marl.envs.gait:good_form"  # that module is marl.tasks.gait


@pytest.fixture
def folder(name, tmp_path):
    return shutil.copytree(FIXTURES / name, tmp_path / "run")


def behaviour(folder):
    return json.loads((folder / "behaviour.json").read_text())


def test_none_has_gone_missing():
    assert len(BRIEFLY_TRAINED) >= 26


@pytest.mark.parametrize("name", BRIEFLY_TRAINED)
def test_it_takes_the_actions_that_it_took(folder):
    then = behaviour(folder)
    np.testing.assert_allclose(actions_in(then["calls"], folder, "best"), then["actions"], atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMAT_1)
def test_it_resumes_and_takes_more_steps(folder):
    steps = behaviour(folder)["steps"]
    assert marl.resume(folder, steps=steps).steps >= steps


def drift(folder):
    """Between the policy after training on, and the one that its release reached."""
    then = behaviour(folder)
    marl.resume(folder, steps=then["steps"])
    return np.abs(np.subtract(actions_in(then["calls"], folder, "latest"), then["later_actions"])).max()


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in BRIEFLY_TRAINED if name not in FORMAT_1])
def test_it_trains_on_to_the_policy_that_its_release_reached(folder, name, monkeypatch):
    """That takes the same weights, targets, optimisers, replay, random streams and episodes in progress."""
    if name == "format_2_masks":  # an agent is truncated on its first step, which that release bootstrapped otherwise
        monkeypatch.setattr(marl.nn.ActorInput, "with_no_more_past", lambda inputs, *_: inputs)
    assert drift(folder) < 2e-3


@pytest.mark.slow
@pytest.mark.parametrize("name", ["format_2_unshared"])
@pytest.mark.parametrize("lost", [Optimiser, Replay, LocalPool])
def test_that_notices_a_part_that_was_lost(folder, monkeypatch, lost):
    monkeypatch.setattr(lost, "load_state_dict", lambda *_: None)
    assert drift(folder) > 0.01


@pytest.mark.slow
@pytest.mark.parametrize("name", [*BRIEFLY_TRAINED, *TRAINED])
def test_every_array_that_it_saved_is_there_after_resuming(folder, name):
    old = tensorfile.read(checkpoints.newest_first(folder)[0])["state"]
    states = []

    class Noting(marl.Callback):
        def on_start(self, training):
            states.append(copy.deepcopy(training.state_dict()))

    marl.resume(folder, callbacks=[Noting()])
    assert states[0]["learner"].pop("value_bounds")["extremes"].abs().min() > 1e19  # which bind nothing
    if "format_1" in name:  # it has no statistics of rewards. They must leave its histories as they were
        added = [
            states[0]["policy"].pop(f"preprocessor.reward_scale.{key}") for key in ("count", "mean_square", "scale")
        ]
        assert [set(each.tolist()) for each in added] == [{0}, {0}, {1}]
        if states[0]["experience"]:  # nor did anyone wait for a turn
            assert not states[0]["experience"]["rows"]["seen"].pop("waiting").any()
    # Where episodes in progress cannot be saved, replay gets a row that closes them.
    for part in ("policy", "learner", "experience")[: 2 + bool(old["collectors"])]:
        assert contents(states[0][part]) == contents(old[part])


def contents(tree):
    """Its arrays, under whatever names."""
    if isinstance(tree, dict | list | tuple):
        return sorted(each for part in (tree.values() if isinstance(tree, dict) else tree) for each in contents(part))
    return [(tuple(tree.shape), np.asarray(tree).tobytes())] if hasattr(tree, "shape") else []


@pytest.mark.parametrize("name", ["format_1_mappo"])
def test_it_is_compared_with_a_new_run_by_their_real_differences_only(folder, tmp_path):
    new = marl.train(config=folder / "config.toml", steps=40, gifs=False, out=tmp_path / "new")
    assert list(grouped([Record.read(folder), Record.read(new.path)])) == ["steps 4800", "steps 40"]


@pytest.mark.parametrize("name", TRAINED)
def test_it_scores_what_it_scored_when_it_was_written(folder):
    (written,) = json.loads((folder / "result.json").read_text())["reports"]
    assert written["mean_return"] > -0.6  # untrained, or silent, is below -0.83
    stage = inspection.Stage.of(folder, PlayOptions())
    same_episodes = replace(stage.plan(written["episodes"], Filming()), seed=derive_seed(Purpose.FINAL_SCORE))
    returns = same_episodes.play(stage.actors()[0], stage.environments[0]).episodes.returns
    assert returns.mean() == pytest.approx(written["mean_return"], rel=1e-3)


@pytest.mark.parametrize("name", TRAINED)
def test_it_acts_and_trains_on(folder):
    actions = marl.load_policy(folder).act({"agent_0": [0.8], "agent_1": [0.0]})
    np.testing.assert_allclose(list(actions.values()), 0.4, atol=0.25)
    before = rows(folder)
    run = marl.resume(folder, steps=before[-1]["step"] + 200)
    assert rows(run)[: len(before)] == before and rows(run)[-1]["policy_updates"] > before[-1]["policy_updates"]
    assert run.mean_return > -0.6


@pytest.mark.parametrize("name", TRAINED)
def test_its_config_its_weights_and_its_logs_are_still_of_use(folder, tmp_path):
    assert main(["report", str(folder)]) == main(["eval", str(folder), "--checkpoint", "latest"]) == 0
    assert marl.train(config=folder / "config.toml", init_from=folder, steps=40, out=tmp_path / "new").steps >= 40


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sweep_format_1", "sweep_format_2"])
def test_a_sweep_finishes_its_runs_and_compares_them(folder):
    score = (folder / "rounds-1_seed-0/result.json").read_text()
    for path in ("rounds-1_seed-0/result.json", "report.html"):
        (folder / path).unlink()
    assert main(["resume", str(folder)]) == 0
    again = (folder / "rounds-1_seed-0/result.json").read_text()
    before, after = (json.loads(each) for each in (score, again))
    assert after["step"] == before["step"] and len(after["reports"]) == len(before["reports"])
    if before["format_version"] > 1:  # Format 1 named no checkpoint, and its closing score played other episodes.
        assert after["checkpoint"] == before["checkpoint"]
        assert after["mean_return"] == pytest.approx(before["mean_return"], abs=1e-4)
    assert "rounds-0_seed-0" in (folder / "report.html").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sweep_format_1", "sweep_format_2"])
def test_a_sweep_starts_its_later_runs_with_the_defaults_of_its_first(folder, name):
    before = Record.read(folder / "rounds-1_seed-0").config
    shutil.rmtree(folder / "rounds-1_seed-0")
    assert main(["resume", str(folder)]) == 0
    assert Record.read(folder / "rounds-1_seed-0").config == before
    assert before["reward_scale"] == (1 if name == "sweep_format_1" else "auto")


@pytest.mark.parametrize("name", ["format_1_mappo"])
def test_an_edit_of_its_policy_is_refused(folder):
    path = folder / "config.toml"
    path.write_text(path.read_text().replace("drop_rate = 0.0", "drop_rate = 0.5"))
    with pytest.raises(marl.UsageError, match=r"now has 0\.5 for drop_rate"):
        marl.resume(folder)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["format_1_walkers"])
def test_a_config_that_names_a_moved_module_opens_and_resumes(folder):
    assert OLD_BONUS in (folder / "config.toml").read_text()
    assert Record.read(folder).config["observation_bonus"] == "marl.tasks.gait:good_form"
    steps = behaviour(folder)["steps"]
    assert marl.resume(folder, steps=steps).steps >= steps


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sweep_format_2"])
def test_a_sweep_that_names_a_moved_module_opens_and_resumes(folder):
    path = folder / "sweep.toml"
    path.write_text(path.read_text().replace("[settings]", f'[settings]\nobservation_bonus = "{OLD_BONUS}"'))
    shutil.rmtree(folder / "rounds-1_seed-0")
    assert main(["resume", str(folder)]) == 0
    record = Record.read(folder / "rounds-1_seed-0")
    assert record.result is not None
    assert record.config["observation_bonus"] == "marl.tasks.gait:good_form"
