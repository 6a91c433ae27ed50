import json
import os
import signal
import subprocess
import sys
import threading
import time

import gymnasium
import psutil
import pytest
from gymnasium.envs.classic_control import CartPoleEnv

import marl
from marl.cli import main
from marl.rollout import workers
from tests.helpers import BRIEF, ON_MADDPG, ROOT, long, python, rows, saved, weights
from tests.stage import Stage

pytestmark = [pytest.mark.slow, ON_MADDPG]

GAME = "marl/rendezvous-v0"


def faulty(fault, parent, lock):
    """After 100 steps, one worker meets `fault`."""
    steps = []

    def strike(stage, observations, rewards):
        steps.append(1)
        if os.getpid() == parent or len(steps) != 100:
            return
        try:
            os.mkdir(lock)
        except FileExistsError:
            return
        if fault == "raise":
            raise KeyError("no such lever")
        if fault == "nan":
            rewards["a"] = float("nan")
        if fault == "exit":
            os._exit(7)
        if fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if fault == "hang":
            sum(range(10**14))  # in C, holding the GIL

    return Stage(on_step=strike)


def faulty_flags(fault, tmp_path, parent):
    kwargs = json.dumps({"fault": fault, "parent": parent, "lock": str(tmp_path / "lock")})
    flags = "--algo mappo --workers 2 --copies 1 --rollout-steps 40 --eval-every 40 --eval-episodes 1"
    return [
        "train",
        "--reward-split=mean",
        "--env",
        "tests.rollout.test_workers:faulty",
        "--env-kwargs",
        kwargs,
        "--steps=1e6",
        *flags.split(),
        "--out",
        str(tmp_path / "run"),
    ]


def wait_until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("algo", ["maddpg", "mappo"])
def test_one_worker_is_the_collector_in_another_process(train, algo):
    local, remote = (train(GAME, **BRIEF, algo=algo, workers=count) for count in (0, 1))
    assert weights(local).equal(weights(remote)) and rows(local, "episodes") == rows(remote, "episodes")


@pytest.mark.parametrize("settings", [{"algo": "mappo"}, {"algo": "ddpg", "update_every": 12}])
def test_two_workers_repeat_exactly_and_play_different_episodes(train, settings):
    first, second = (train(GAME, **BRIEF, **settings, workers=2) for _ in range(2))
    assert weights(first).equal(weights(second))
    returns = [row["return"] for row in rows(first, "episodes")]
    assert len(set(returns)) == len(returns) >= 12


@pytest.mark.usefixtures("new_interpreters")
def test_a_worker_is_single_threaded_writes_no_file_and_starts_no_process(train, tmp_path):
    parent, watched = os.getpid(), []

    def watch(event, arguments):
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        assert not writes and event not in ("subprocess.Popen", "os.fork", "os.mkdir"), (event, arguments)

    def make(render_mode=None):
        import pettingzoo
        import torch

        if os.getpid() != parent and not watched:
            assert torch.get_num_threads() == 1
            print("an environment may print")
            watched.append(sys.addaudithook(watch))
        return pettingzoo.make("parallel", GAME, render_mode=render_mode)

    run = train(make, **BRIEF, workers=1, gifs=True, gif_every=4)
    assert len(list(run.path.glob("gifs/episode_*"))) == 3


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("raise", ["failed", "Traceback", "in strike", "KeyError: 'no such lever'"]),
        ("nan", ["failed", "nan in the reward of a"]),
        ("exit", ["died with exit code 7"]),
        ("kill", ["died with exit code -9 (Killed"]),
        ("hang", ["hung", "--worker-timeout"]),
    ],
)
def test_a_fault_ends_the_run_with_1_and_keeps_the_checkpoint(fault, words, tmp_path, capsys, monkeypatch):
    started, spawn = [], workers._spawn
    monkeypatch.setattr(workers, "_spawn", lambda: started.append(spawn()) or started[-1])
    timeout = ["--worker-timeout", "4"] * (fault == "hang")
    assert main([*faulty_flags(fault, tmp_path, os.getpid()), *timeout]) == 1
    error = capsys.readouterr().err
    assert error.startswith(("error: Worker 0 ", "error: Worker 1 ")) and all(word in error for word in words)
    assert saved(tmp_path / "run")["step"] > 0 and marl.load_policy(tmp_path / "run").agents == [
        "a",
        "b",
        "c",
    ]
    assert len(started) == 2 and all(worker.poll() is not None for worker in started)


@pytest.mark.parametrize(
    ("fault", "sent"),
    [long("none", signal.SIGINT), ("hang", signal.SIGINT), long("none", signal.SIGTERM), ("hang", signal.SIGKILL)],
)
def test_a_signal_leaves_no_worker_behind(fault, sent, tmp_path):
    command = [sys.executable, "-m", "marl", *faulty_flags(fault, tmp_path, parent=0), "--eval-every", "1e6"]
    with subprocess.Popen(
        command,
        cwd=ROOT,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as run:
        try:
            wait_until((tmp_path / "lock").exists)
            children = psutil.Process(run.pid).children()
            os.killpg(run.pid, sent)  # as a terminal does
            _, error = run.communicate(timeout=60)
        finally:
            run.kill()
    assert len(children) == 2
    wait_until(lambda: all(map(gone, children)), 20)
    if sent != signal.SIGKILL:
        assert run.returncode == 130 and len(error.splitlines()) == 1
        assert saved(tmp_path / "run")["step"] == rows(tmp_path / "run")[-1]["step"] > 0


SCRIPT = """
import gymnasium, marl

class Halved(gymnasium.RewardWrapper):
    def reward(self, reward):
        return reward / 2

def make():
    return Halved(gymnasium.make("CartPole-v1", max_episode_steps=4))

print(marl.train({env}, algo="ppo", steps=8, rollout_steps=8, workers=1, quiet=True, gifs=False).mean_return)
"""


@pytest.mark.parametrize(
    "how", [["script.py"], long(["-c", SCRIPT.format(env="lambda: make()")])], ids=["script", "notebook"]
)
def test_a_factory_defined_in_main_works_with_no_guard(tmp_path, how):
    (tmp_path / "script.py").write_text(SCRIPT.format(env="make"))
    result = python(*how, cwd=tmp_path)
    assert (result.stdout, result.stderr) == ("2.0\n", "")


@pytest.mark.parametrize(("env", "how"), [('"script.py:make"', ["script.py"]), ("make", ["-c", "import script"])])
def test_where_a_guard_is_needed_that_is_explained(tmp_path, env, how):
    (tmp_path / "script.py").write_text(SCRIPT.format(env=env))
    result = python(*how, cwd=tmp_path)
    assert result.returncode == 1 and 'under `if __name__ == "__main__":`' in result.stderr
    assert not (tmp_path / "runs").exists()


def test_a_factory_that_cannot_travel_is_refused(train):
    lock = threading.Lock()
    with pytest.raises(marl.UsageError, match="cannot be sent to a worker"):
        train(lambda: lock and Stage(), **BRIEF, workers=1)


@pytest.mark.usefixtures("new_interpreters")
def test_an_id_registered_by_the_user_reaches_the_workers(train, monkeypatch):
    entry = gymnasium.envs.registration.EnvSpec("Mine-v0", lambda: CartPoleEnv(), max_episode_steps=3)
    monkeypatch.setitem(gymnasium.registry, "Mine-v0", entry)
    assert train("Mine-v0", **BRIEF, workers=1, worker_timeout=1e12).mean_return == 3
