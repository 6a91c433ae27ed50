import functools
import importlib
import inspect
import re
import shutil
import subprocess

import pytest

import marl
from marl.cli import main
from marl.training.configuring import build_config
from tests.docs import reader
from tests.forks import SERVER
from tests.helpers import ROOT, rows
from tests.sealed import run_sealed

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def follow(page, folder):
    shutil.copytree(ROOT / "envs", folder / "envs")
    if re.search("--cluster|--wandb|cluster=|wandb=", page.read_text()):
        return run_sealed(ROOT / "tests/docs/reader.py", page, cwd=folder)
    process = SERVER.Process(target=reader.read_in, args=(folder, page))
    process.start()
    process.join(timeout=400)
    process.kill()
    return subprocess.CompletedProcess(page, process.exitcode, stderr=(folder / "stderr.txt").read_text())


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if re.search(r"```\w", page.read_text())], ids=lambda p: p.name
)
def test_its_code_blocks_run(page, tmp_path):
    result = follow(page, tmp_path)
    assert result.returncode == 0, result.stderr


@pytest.mark.slow
def test_a_wrong_code_block_fails(tmp_path):
    (tmp_path / "page.md").write_text("```sh\nmarl envs\nmarl eval runs/never\n```\n")
    assert "AssertionError: marl eval runs/never" in follow(tmp_path / "page.md", tmp_path).stderr


MECHANISM, LOOP, ALGORITHM = re.findall(
    r"^```python\n(.*?)^```$", (ROOT / "docs/extending.md").read_text(), re.DOTALL | re.MULTILINE
)


@pytest.mark.parametrize("example", [MECHANISM, LOOP, ALGORITHM], ids=["mechanism", "loop", "algorithm"])
def test_an_example_is_short_and_imports_only_public_names(example):
    assert len(example.splitlines()) < 60
    for module, names in re.findall(r"^from (marl\S*) import (.*)", example, re.MULTILINE):
        assert set(names.split(", ")) <= set(importlib.import_module(module).__all__)


@pytest.mark.slow
@pytest.mark.parametrize("rounds", [0, 1])
def test_the_loop_of_ones_own_learns_rendezvous_if_it_has_a_round(rounds):
    exec(LOOP.replace("rounds=1", f"rounds={rounds}"), names := {})
    assert names["rewards"].mean() > -0.02 if rounds else names["rewards"].mean() < -0.07


@pytest.mark.slow
@pytest.mark.parametrize("rounds", [0, 1])
def test_the_algorithm_in_one_file_learns_rendezvous_if_it_has_a_round(train, tmp_path, rounds):
    (tmp_path / "reinforce.py").write_text(ALGORITHM)
    run = train("marl/rendezvous-v0", algo=f"{tmp_path}/reinforce.py:Reinforce", steps=40_000, copies=25, rounds=rounds)
    assert run.mean_return / 10 > -0.02 if rounds else run.mean_return / 10 < -1 / 12 + 0.003


@pytest.mark.slow
@pytest.mark.parametrize(("pay", "least", "most"), [(1.0, 0.9, 1.0), (-1.0, -0.1, 0.0)])
def test_the_mechanism_in_one_file_learns_to_rest_only_if_that_pays(train, tmp_path, pay, least, most):
    (tmp_path / "rest.py").write_text(MECHANISM.replace("0.02", str(pay)))
    run = train("marl/rendezvous-v0", algo="mappo", mechanism=f"{tmp_path}/rest.py:Rest", steps=8000, copies=25)
    assert least <= rows(run)[-1]["reward/rest"] <= most


def test_the_reference_has_every_public_name_and_true_signatures():
    text, modules = (ROOT / "docs/api.md").read_text(), (marl, marl.nn, marl.algorithms)
    public = {name: getattr(module, name) for module in modules for name in module.__all__}
    calls = dict(re.findall(r"`([\w.]+)(\(.*?\))`", text))
    assert public.keys() <= {*re.findall(r"`(\w+)`", text), *calls}
    for name, written in calls.items():
        owner, *method = name.split(".")
        parameters = inspect.signature(functools.reduce(getattr, method, public[owner])).parameters.values()
        bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
        assert written == str(inspect.Signature(bare)), name


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere_and_the_readme_lists_every_page():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists() and (not anchor or anchor in anchors(target)), (page.name, path, anchor)
        assert page == PAGES[0] or f"(docs/{page.name})" in PAGES[0].read_text()


def test_every_flag_that_the_manual_names_exists(capsys):
    for command in ("sweep", "eval", "exploit", "watch", "resume", "export", "report", "replay", "browse"):
        with pytest.raises(SystemExit):
            main([command, "--help", "all"])
    scripts = "".join(path.read_text() for path in ROOT.glob("ex[ap]*/**/*.py"))
    known = set(re.findall(r"--[a-z][\w-]+", capsys.readouterr().out + scripts))
    for page in PAGES:
        assert not set(re.findall(r"(?<![\w-])--[a-z][\w-]+", page.read_text())) - known, page.name


@pytest.mark.parametrize("path", sorted(ROOT.glob("experiments/*.toml")), ids=lambda path: path.name)
def test_each_experiments_config_is_valid(path):
    assert build_config({"config": path}, preset={"env": "marl/multiwalker-v0"}).env
