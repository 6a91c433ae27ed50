"""Run folders as released versions wrote them. Never write these again: add one for each new format."""

import json
import shutil

import numpy as np
import pytest

import marl
from marl.cli import main
from tests.helpers import ROOT, rows

FOLDERS = sorted((ROOT / "tests/fixtures").glob("format_*"))


@pytest.fixture(params=FOLDERS, ids=lambda folder: folder.name)
def folder(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "run")


def test_there_is_one_for_each_family():
    assert {folder.name for folder in FOLDERS} >= {"format_1_maddpg", "format_1_mappo"}


def test_it_scores_what_it_scored_when_it_was_written(folder):
    written = json.loads((folder / "result.json").read_text())["mean_return"]
    assert written > -0.6  # untrained, or silent, is below -0.83
    assert marl.resume(folder).mean_return == pytest.approx(written, rel=1e-3)


def test_it_acts_and_trains_on(folder):
    actions = marl.load_policy(folder).act({"agent_0": [0.8], "agent_1": [0.0]})
    np.testing.assert_allclose(list(actions.values()), 0.4, atol=0.25)
    before = rows(folder)
    run = marl.resume(folder, steps=before[-1]["step"] + 200)
    assert rows(run)[: len(before)] == before and rows(run)[-1]["policy_updates"] > before[-1]["policy_updates"]
    assert run.mean_return > -0.6


def test_its_config_its_weights_and_its_logs_are_still_of_use(folder, tmp_path):
    assert main(["report", str(folder)]) == main(["eval", str(folder), "--checkpoint", "latest"]) == 0
    assert marl.train(config=folder / "config.toml", init_from=folder, steps=40, out=tmp_path / "new").steps >= 40
