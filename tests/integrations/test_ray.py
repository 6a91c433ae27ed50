import ipaddress
import json

import numpy as np
import pytest

from marl.cli import main
from marl.integrations.ray.job import Watcher, apply
from marl.integrations.ray.parcel import Parcel
from tests.helpers import ROOT, rows, weights
from tests.sealed import namespace, run_sealed

pytestmark = pytest.mark.slow

GAME = """
import time
from neighbour import CAST
from tests.stage import Stage

def make_env(pause=0):
    return Stage(CAST, on_step=lambda *_: time.sleep(pause))
"""


@pytest.mark.long
def test_two_nodes_with_no_shared_code(tmp_path):
    """One test, since a cluster is slow to start."""
    (tmp_path / "code").mkdir()
    (tmp_path / "code/game.py").write_text(GAME)
    (tmp_path / "code/neighbour.py").write_text("CAST = dict.fromkeys('ab', (0, 7, 'truncated'))")
    result = run_sealed(ROOT / "tests/integrations/two_nodes.py", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    facts = json.loads((tmp_path / "facts.json").read_text())
    addresses = [ipaddress.ip_address(each.removeprefix("::ffff:")) for each in facts["listening"]]
    assert addresses and all(address.is_loopback for address in addresses)

    assert weights(tmp_path / "on_ray").equal(weights(tmp_path / "in_processes"))
    assert rows(tmp_path / "on_ray", "episodes") == rows(tmp_path / "in_processes", "episodes")

    # A node died after the third batch. Every batch still came whole, and one worker's copies started anew.
    assert [batch["steps"] for batch in facts["batches"]] == [16] * 7 + [8]
    restarts = [(number, batch["restarted"]) for number, batch in enumerate(facts["batches"]) if batch["restarted"]]
    assert len(restarts) == 1 and restarts[0][0] >= 3 and restarts[0][1] in ([0, 1], [2, 3])
    assert "was lost. Another takes its place" in result.stderr
    before, after = np.load(tmp_path / "transitions.npy")  # of (the episode's tag, the step, the agent)
    np.testing.assert_array_equal(after, before + np.array([0, 1, 0]))

    run = tmp_path / "sweep/seed-0"
    assert facts["interrupted"] == 130 and facts["saved_on_interrupt"] >= facts["saved_before"] > 0
    assert f"Interrupted at step {facts['saved_on_interrupt']}, and saved" in facts["log"]
    assert facts["sweep"] == 0 and "lost its node, and goes on" in result.stderr
    assert ", from step" in (run / "log.txt").read_text() and (tmp_path / "sweep/report.html").is_file()
    steps = [row["step"] for row in rows(run)]
    assert steps == sorted(set(steps)) and steps[-1] >= 400 and weights(run).isfinite().all()


LOCAL = """
import os, pathlib, psutil, marl
from tests.helpers import BRIEF
from tests.stage import Stage

def crash(*_):
    assert os.environ["HOME"] == home
    if os.getpid() != main:  # which only surveys it
        os._exit(1)

class Look(marl.Callback):
    def on_start(self, training):
        children = psutil.Process().children(recursive=True)
        sockets = [each for child in children for each in child.net_connections("tcp") if each.status == "LISTEN"]
        print({each.laddr.ip.removeprefix("::ffff:") for each in sockets})
        (asker,) = [c for c in children if "UsageStatsHead" in " ".join(c.cmdline())]
        print(pathlib.Path(asker.environ()["HOME"], "ray_bootstrap_config.yaml").is_file())

home, main = os.environ["HOME"], os.getpid()
os.remove(os.path.join(home, "ray_bootstrap_config.yaml"))
import marl.integrations.ray.pool as pool
pool.MAX_LOSSES_IN_A_ROW = 1
marl.train(lambda: Stage(on_step=crash), **BRIEF, cluster="local", quiet=True, callbacks=[Look()])
"""


@pytest.mark.skipif(not namespace(), reason="it takes away the file that keeps Ray from calling out")
def test_a_local_cluster_keeps_to_itself_and_gives_up_on_an_environment_that_always_crashes(tmp_path):
    result = run_sealed("-c", LOCAL, cwd=tmp_path, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="1")
    assert result.stdout.splitlines()[:2] == ["{'127.0.0.1'}", "True"], result.stderr
    assert "RunError: Worker 0 was lost 2 times in a row" in result.stderr


def test_a_mirror_follows_a_log_that_is_cut_and_then_grows_and_sends_only_what_is_new(tmp_path):
    here, there = tmp_path / "here", tmp_path / "there"
    for folder in (here, there):
        apply({"metrics.jsonl": (0, b"1234"), "checkpoints/old": (0, b"x")}, folder)
    watcher = Watcher(there)
    watcher.skip()
    (there / "checkpoints/old").unlink()
    for log, sent in ((b"12abc", (0, b"12abc")), (b"12abcde", (5, b"de"))):
        (there / "metrics.jsonl").write_bytes(log)
        changes = watcher.changes()
        apply(changes, here)
        assert changes["metrics.jsonl"] == sent and (here / "metrics.jsonl").read_bytes() == log
    assert not watcher.changes() and not (here / "checkpoints/old").exists()


def test_an_address_that_is_not_one_is_refused(capsys, tmp_path):
    assert main(["train", "--env=marl/relay-v0", "--cluster=locale", f"--out={tmp_path}/run"]) == 2
    assert "local, auto or HOST:PORT" in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_a_node_with_another_version_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"this machine has 0\.0\.1"):
        Parcel("0.0.1", {}).unpack(tmp_path)
