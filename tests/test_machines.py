"""Closed pipes, full disks, damaged logs, and machines that lack what this one has."""

import errno
import functools
import importlib.util
import json
import os
import shutil
import signal
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import marl
from marl import processes
from marl.cli import main
from marl.experiments import walker_ddpg
from marl.runs import checkpoints
from marl.runs.job import LocalJob
from marl.runs.logs import TABLES
from marl.tasks.walker import engine, lanes
from tests.helpers import BRIEF, ROOT, make_config, python, rows, weights
from tests.sweeps.test_sweep import wait_until

GAME = "marl/rendezvous-v0"
SMALL = ["--steps=120", "--copies=2", "--warmup=30", "--eval-episodes=2", "--hidden=8", "--critic-hidden=8"]
CHATTY = """
import atexit, ctypes, os, sys
from tests.stage import Stage
print("imported")
atexit.register(print, "leaving")
def chat(*_):
    print("stepped", flush=True)
    print("stepped", file=sys.stderr)
    ctypes.CDLL(None).puts(b"from C")
def make():
    return Stage(on_step=chat)
"""


@pytest.fixture
def chatty(tmp_path):
    (tmp_path / "chatty.py").write_text(CHATTY)
    return f"--env={tmp_path}/chatty.py:make"


def into_a_closed_pipe(*arguments):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer) as pipe:
        return subprocess.run([sys.executable, *arguments], cwd=ROOT, stdout=pipe, stderr=pipe, timeout=200).returncode


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 1])
def test_a_closed_pipe_ends_no_run(tmp_path, chatty, workers):
    assert (
        into_a_closed_pipe("-m", "marl", "train", chatty, *SMALL, f"--workers={workers}", f"--out={tmp_path}/run") == 0
    )
    assert (tmp_path / "run/result.json").is_file()


@pytest.mark.long
def test_nor_does_it_change_a_commands_status(tmp_path):
    script = f"import marl; marl.train({GAME!r}, steps=50, eval_episodes=1, out={str(tmp_path)!r})"
    assert into_a_closed_pipe("-c", script) == 0
    for arguments, status in ((["envs"], 0), (["--help"], 0), (["trian"], 2), (["eval", str(tmp_path), "--json"], 0)):
        assert into_a_closed_pipe("-m", "marl", *arguments) == status


@pytest.mark.slow
def test_an_environments_prints_stay_out_of_json(tmp_path, chatty):
    assert python("-m", "marl", "train", chatty, *SMALL, f"--out={tmp_path}/run").returncode == 0
    done = python("-m", "marl", "eval", tmp_path / "run", "--json", "--episodes=2")
    assert json.loads(done.stdout)["mean_return"] == 216
    assert {"imported", "stepped", "from C", "leaving"} <= set(done.stderr.splitlines())


def with_files_of_at_most(size, *arguments):
    """The system refuses a longer write, as it does on a full disk."""
    script = f"""
import resource, sys, marl.cli, marl.training.run, marl.evaluation.inspection
sys.dont_write_bytecode = True
resource.setrlimit(resource.RLIMIT_FSIZE, ({size}, {size}))
sys.exit(marl.cli.main({list(map(str, arguments))}))
"""
    return python("-c", script)


@pytest.mark.slow
@pytest.mark.parametrize("size", [0, 5000])  # too little for config.toml, and for the first checkpoint
def test_a_disk_that_is_full_at_step_0_leaves_nothing_in_the_way(tmp_path, size):
    (tmp_path / "notes.txt").write_text("mine")
    call = ["train", f"--env={GAME}", *SMALL, f"--out={tmp_path}"]
    done = with_files_of_at_most(size, *call)
    assert done.returncode in (1, 2) and "File too large" in done.stderr and "Traceback" not in done.stderr
    assert main(call) == 0 and (tmp_path / "notes.txt").read_text() == "mine"


def test_a_run_that_was_killed_before_its_first_checkpoint_resumes_from_the_start(train, tmp_path):
    whole, folder = train(GAME, **BRIEF), tmp_path / "killed"
    folder.mkdir()
    shutil.copy(whole.path / "config.toml", folder)
    assert weights(marl.resume(folder)).equal(weights(whole))
    shutil.rmtree(folder / "checkpoints")  # but logs are never thrown away for want of one
    with pytest.raises(marl.UsageError, match="not a run folder with a checkpoint"):
        marl.resume(folder)
    assert rows(folder)


@pytest.mark.parametrize("options", [[], ["--format=mp4"]])
def test_watch_says_that_the_disk_is_full(train, monkeypatch, capsys, options):
    run, calls = train(GAME, **BRIEF), []

    def full(descriptor):
        if len(calls) % 2:  # the trace fits
            raise OSError(errno.ENOSPC, "No space left on device")
        calls.append(descriptor)

    monkeypatch.setattr(os, "fsync", full)
    assert main(["watch", str(run.path), *options]) == 1
    assert capsys.readouterr().err.endswith("error: The disk is full: [Errno 28] No space left on device.\n")
    assert [path.suffix for path in (run.path / "watch").iterdir()] == [".json"]


def damaged(tree):
    """Every way to lose one part of it, or to have something else there."""
    yield from (None, "text", [], float("nan"), 10**400)
    for key, part in tree.items() if isinstance(tree, dict) else enumerate(tree) if isinstance(tree, list) else ():
        for other in damaged(part):
            yield {**tree, key: other} if isinstance(tree, dict) else [*tree[:key], other, *tree[key + 1 :]]
        if isinstance(tree, dict):
            yield {name: each for name, each in tree.items() if name != key}


@pytest.mark.slow
@pytest.mark.parametrize("table", TABLES)
@pytest.mark.long
def test_no_damaged_line_in_a_log_gives_a_traceback(train, capsys, table):
    run = train(GAME, **BRIEF)
    path, last = run.path / f"{table}.jsonl", rows(run, table)[-1]
    whole, lines = path.read_bytes(), [b"\xff\x00", b"[" * 10**5, *(json.dumps(row).encode() for row in damaged(last))]
    for line in lines if table != "episodes" else ():  # which no report reads
        path.write_bytes(whole + line + b"\n")
        assert main(["report", str(run.path)]) == 0, line
    path.write_bytes(b"\n".join([*lines, whole]))
    assert marl.resume(run, steps=160).steps == 160 and f"Line 1 of {path} is damaged" in capsys.readouterr().err
    assert whole in path.read_bytes()


def test_nor_does_a_damaged_result(train, capsys):
    path = train(GAME, **BRIEF).path / "result.json"
    for result in damaged(json.loads(path.read_text())):
        path.write_text(json.dumps(result))
        assert main(["report", str(path.parent)]) in (0, 2), result


NO_POSIX = """
import os, signal
for name in ("SIGKILL", "SIGHUP", "SIGALRM", "SIGPIPE", "SIGUSR2"):
    delattr(signal, name)
del os.sched_getaffinity, os.killpg, os.setsid
# Windows can send a process group only this, which arrives as SIGBREAK.
signal.CTRL_BREAK_EVENT = signal.SIGBREAK = signal.SIGUSR1
"""


@pytest.fixture
def no_posix(tmp_path, monkeypatch):
    """In every process that is started from here on."""
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text(NO_POSIX)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    assert python("-c", "import signal; signal.SIGKILL").returncode == 1


@pytest.mark.slow
def test_workers_need_no_name_that_windows_lacks(no_posix, tmp_path):
    done = python("-m", "marl", "train", f"--env={GAME}", *SMALL, "--workers=2", f"--out={tmp_path}/run")
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
@pytest.mark.usefixtures("new_interpreters")
def test_a_sweeps_run_is_stopped_by_the_signal_that_windows_can_catch(no_posix, tmp_path, monkeypatch):
    monkeypatch.setattr(signal, "CTRL_BREAK_EVENT", signal.SIGUSR1, raising=False)
    monkeypatch.setattr(subprocess.Popen, "terminate", subprocess.Popen.kill)  # as it is there
    folder = tmp_path / "run"
    job = LocalJob(make_config(GAME, **BRIEF | {"steps": 10**7}, log_every=50), folder)
    try:
        wait_until(lambda: (folder / "metrics.jsonl").is_file() and (folder / "metrics.jsonl").stat().st_size)
    finally:
        job.stop()
    wait_until(lambda: job.poll() is not None)
    assert job.poll() == 130 and checkpoints.newest_first(folder)[0].stem == checkpoints.name_for(
        rows(folder)[-1]["step"]
    )


def test_on_windows_a_child_gets_a_process_group_of_its_own(monkeypatch):
    monkeypatch.setattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 512, raising=False)
    assert processes.apart()["creationflags"] == 512


def test_a_local_cluster_hides_both_names_of_the_home_folder(monkeypatch, tmp_path):
    import ray

    from marl.integrations.ray.connection import connected

    seen = {}
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(ray, "is_initialized", lambda: False)
    monkeypatch.setattr(
        ray, "init", lambda *_, runtime_env, **__: seen.update(os.environ, workers=runtime_env["env_vars"])
    )
    with connected("local", 1):
        assert seen["USERPROFILE"] == seen["HOME"] and Path(seen["HOME"], "ray_bootstrap_config.yaml").is_file()
    assert seen["workers"] == {"HOME": str(tmp_path), "USERPROFILE": str(tmp_path)}


def test_a_sweep_refuses_ray_client_before_it_writes_anything(capsys, tmp_path):
    assert main(["sweep", f"--env={GAME}", "--cluster=ray://127.0.0.1:10001", f"--out={tmp_path}/sweep"]) == 2
    assert "--cluster auto" in capsys.readouterr().err and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("system", "machine", "version", "wanted"),
    [
        *[("linux", "x86_64", "3.13", True), ("darwin", "arm64", "3.11", True), ("win32", "AMD64", "3.12", True)],
        *[("linux", "aarch64", "3.12", False), ("win32", "ARM64", "3.12", False), ("linux", "x86_64", "3.14", False)],
    ],
)
def test_box2d_is_required_only_where_it_has_wheels(system, machine, version, wanted):
    needs = map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    there = {"sys_platform": system, "platform_machine": machine, "python_version": version}
    assert any("box2d" in str(each) and (not each.marker or each.marker.evaluate(there)) for each in needs) == wanted


@pytest.mark.slow
def test_without_box2d_a_preset_scores_on_the_simulator_and_says_so(monkeypatch, capsys, tmp_path):
    for name in [name for name in sys.modules if name.startswith("Box2D")] + ["Box2D"]:
        monkeypatch.setitem(sys.modules, name, None)
    assert importlib.util.find_spec("Box2D") is None
    assert walker_ddpg.main([*SMALL, "--workers=0", "--episode-limit=20", f"--out={tmp_path}"]) == 0
    assert rows(tmp_path, "evaluations")[0]["env"] == "marl/multiwalker-v0" and list(tmp_path.glob("gifs/best*"))
    assert main(["eval", str(tmp_path), "--episodes=2"]) == 0
    assert capsys.readouterr().err.count("Box2D is not installed, so scores") == 2


def test_the_simulators_cache_is_kept_apart_for_each_simd_width(monkeypatch):
    of_width = functools.partial(monkeypatch.setattr, lanes, "WIDTH")
    assert len({of_width(width) or engine.fingerprint() for width in (8, 16, 8)}) == 2
