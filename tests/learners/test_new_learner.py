"""A new algorithm is one file, and a row in a table."""

import marl
from marl.config.algorithms import ALGORITHMS, Algo
from tests.helpers import BRIEF, rows

LEARNER = """
import torch
from marl.state import Stateful

class Counter(Stateful):
    networks, saved = (), ("counts",)

    def __init__(self, policy, config, centralised, seed):
        self.counts = {"policy_updates": 0}

    def updates(self, moves, sequels, progress):
        self.counts["policy_updates"] += 1
        yield {"rows_seen": len(moves.rewards), "threads": torch.get_num_threads()}
"""


def test_a_new_learner_trains_logs_and_resumes(train, tmp_path, monkeypatch):
    (tmp_path / "counter.py").write_text(LEARNER)
    monkeypatch.setitem(ALGORITHMS, "ddpg", Algo(f"{tmp_path}/counter.py:Counter", on_policy=True, centralised=False))
    run = marl.resume(train("marl/relay-v0", **BRIEF, algo="ddpg", threads=2), steps=200)
    assert [(row["policy_updates"], row["rows_seen"]) for row in rows(run)] == [(n, 40) for n in range(1, 6)]
    assert {row["threads"] for row in rows(run)} == {2}
