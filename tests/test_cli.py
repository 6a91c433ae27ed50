import re
import shutil
import sys
from pathlib import Path

import pytest

from marl.cli import main
from marl.config.layers import flag
from marl.config.settings import SECTIONS
from marl.experiments import walker_ddpg, walker_ppo
from marl.training.configuring import FIELDS
from tests.helpers import ROOT, python, rows, weights

GAME = ["train", "--env", "marl/rendezvous-v0", "--steps", "200", "--warmup", "100"]


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["train"], "Name an environment"),
        (["train", "--env", "CartPole"], "Did you mean CartPole-v"),
        ([*GAME, "--round", "1"], "Did you mean --rounds"),
        ([*GAME, "--policy-delay", "0"], "--policy-delay.* at least 1"),
        ([*GAME, "--env-kwargs", "{n: 1}"], "JSON"),
        (["train", "--env", "CartPole-v1", "--env-kwargs", '{"n": 1}'], "unexpected keyword argument 'n'"),
        (["train", "--env", "CartPole-v1", "--topology", "nearest:1"], "position"),
        (["train", "--env", "CartPole-v1", "--use-state"], r"env.state\(\)"),
        ([*GAME, "--env", "marl/relay-v0"], "differ in their agents"),
        ([*GAME, "--config", "missing.toml"], "Cannot read the config missing.toml"),
        ([*GAME, "--device", "cuda:99"], "--device cuda:99 cannot be used"),
        ([*GAME, "--algo", "ddpg", "--replay-size", "1e13", "--steps", "1e13"], "Lower --replay-size"),
        ([*GAME, "--warmpu", "1"], "Did you mean --warmup"),
        (["train", "--help", "radios"], "--help takes run, .*not radios"),
        (["trian"], "invalid choice"),
    ],
)
def test_a_mistake_exits_with_2_in_one_line_and_writes_nothing(arguments, complaint, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(arguments) == 2
    error = capsys.readouterr().err
    assert re.search(complaint, error) and len(error.splitlines()) == 1
    assert not list(tmp_path.iterdir())


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_run_tells_its_story_is_never_overwritten_and_repeats_from_its_config(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main([*GAME, "--seed", "4"]) == 0
    (folder,) = Path("runs").iterdir()
    said = capsys.readouterr().out
    for words in ("agent_0, agent_1", "teams", "full", "cpu", str(folder), "100%", "score", ".gif"):
        assert words in said
    assert "\x1b" not in said

    before = contents(folder)
    assert main([*GAME, "--out", str(folder)]) == 2
    assert "already holds a run" in capsys.readouterr().err and contents(folder) == before

    assert main(["train", "--config", str(folder / "config.toml"), "--out", "again"]) == 0
    assert weights("again").equal(weights(folder))


def test_a_terminal_gets_a_progress_bar(capsys, tmp_path, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert main([*GAME, "--out", str(tmp_path)]) == 0
    assert "━━━" in capsys.readouterr().out


def flags_in(text):
    return set(re.findall(r"^  (--[a-z-]+)", text, re.MULTILINE))


def help_of(capsys, *arguments, command=main):
    with pytest.raises(SystemExit, match="0"):
        command(arguments)
    return capsys.readouterr().out


def test_help_shows_the_first_flags_and_an_example_that_works_without_importing_torch(tmp_path):
    result = python("-X", "importtime", "-m", "marl", "train", "--help")
    assert 15 <= len(flags_in(result.stdout)) <= 25 and len(result.stdout.splitlines()) < 60
    assert "marl.cli" in result.stderr and "torch" not in result.stderr
    example = re.search(r"For example:\n  marl (.*)", result.stdout)[1]
    assert main([*example.split(), "--steps=10", "--eval-episodes=1", "--no-gifs", f"--out={tmp_path}"]) == 0


def test_every_other_flag_is_under_a_topic(capsys):
    topics = {name: flags_in(help_of(capsys, "train", "--help", name)) for name in [*SECTIONS, "ddpg", "ppo", "sac"]}
    assert (
        set().union(*topics.values())
        == flags_in(help_of(capsys, "train", "--help", "all"))
        == {"--config", *map(flag, FIELDS)}
    )
    assert "--warmup" in topics["ddpg"] - topics["ppo"] - topics["run"]
    assert {"--grid", "--env"} <= flags_in(help_of(capsys, "sweep", "--help"))
    assert re.search(r"--warmup X .*\(2000\)", help_of(capsys, "--help", "ddpg", command=walker_ddpg.main))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("preset", "flags", "agents"),
    [
        (walker_ddpg, ["--warmup", "100", "--update-ratio", "0.02"], 3),
        (walker_ddpg, ["--warmup", "100", "--update-ratio", "0.02", "--env", "BipedalWalker-v3"], 1),
        (walker_ppo, ["--rollout-steps", "100"], 3),
    ],
)
def test_the_walker_presets_run_and_leave_gifs(preset, flags, agents, tmp_path):
    brief = ["--steps", "300", "--copies", "2", "--episode-limit", "40", "--eval-episodes", "1"]
    assert preset.main([*brief, *flags, "--out", str(tmp_path)]) == 0
    assert rows(tmp_path)[-1]["policy_updates"] > 0
    assert len(rows(tmp_path, "episodes")[0]["returns"]) == agents
    assert len(list(tmp_path.glob("gifs/best_*.gif"))) == 1


@pytest.mark.slow
def test_a_wheel_holds_the_whole_package_and_nothing_else(tmp_path):
    source = tmp_path / "source"
    for name in ("marl", "envs", "experiments", "tests"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    built = python("-m", "pip", "install", "--no-deps", "--no-compile", "--target", tmp_path / "site", source)
    assert built.returncode == 0, built.stderr
    installed = {path.relative_to(tmp_path / "site") for path in (tmp_path / "site").rglob("*.py")}
    assert installed == {path.relative_to(ROOT) for path in ROOT.glob("marl/**/*.py")}
