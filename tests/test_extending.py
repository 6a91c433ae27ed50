"""Each kind of part is one new file. A built-in game also has a row in the table of environments."""

import shutil

import pytest

from tests.helpers import ROOT, python

FILES = {
    "marl/tasks/games/echo.py": """
from marl.tasks.games.memory import Recall

class Echo(Recall):
    pass
""",
    "marl/algorithms/timid.py": """
from dataclasses import dataclass
from marl.algorithms.ppo import PPO
from marl.config.options import FRACTION, option

class Timid(PPO):
    name = "timid"

    @dataclass(frozen=True)
    class Settings(PPO.Settings):
        shyness: float = option(0.5, FRACTION, "a new flag")

    def learn(self, *batch):
        print("shyness", self.settings.shyness)
        return super().learn(*batch)
""",
    "marl/policy/negotiation/protocols/loudest.py": """
from marl.policy.negotiation.protocols.baselines import CommNet

class Loudest(CommNet):
    name = "loudest"

    def pool(self, hidden, heard, audible):
        print("pooled")
        return heard.amax(2)
""",
    "eyes.py": """
import torch

def make(space, outputs):
    print("encoder made")
    return torch.nn.Linear(space.shape[0], outputs)
""",
    "main.py": """
import marl
from marl.cli import main

class Greeting(marl.Callback):
    def on_start(self, training):
        print("called back")

parts = {"algo": "timid", "shyness": 0.25, "protocol": "loudest", "encoder": "eyes.py:make"}
marl.train("marl/echo-v0", **parts, callbacks=[Greeting()], steps=40, rollout_steps=40, eval_episodes=1, gifs=False)
main(["envs"])
main(["train", "--env", "marl/echo-v0", "--protocol", "lodest"])
""",
}
ROW = '"marl/echo-v0": _game("games.echo:Echo", "a new game"),'


@pytest.mark.slow
def test_a_game_needs_one_row_and_an_algorithm_a_protocol_an_encoder_and_a_callback_need_no_edit(tmp_path):
    shutil.copytree(ROOT / "marl", tmp_path / "marl", ignore=shutil.ignore_patterns("*.nb[ic]"))
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    table = tmp_path / "marl/envs/builtins.py"
    table.write_text(table.read_text().replace("BUILTINS = {", "BUILTINS = {" + ROW))
    result = python("main.py", cwd=tmp_path)
    assert "Did you mean loudest" in result.stderr and result.returncode == 0, result.stderr
    assert all(
        word in result.stdout for word in ("shyness 0.25", "pooled", "encoder made", "called back", "a new game")
    )


def test_the_table_of_environments_imports_none_of_them_and_no_torch():
    imported = python("-c", "import marl, sys; print(*sys.modules)").stdout.split()
    assert "marl.envs.builtins" in imported
    assert not [name for name in imported if name.startswith(("marl.tasks", "torch", "numba"))]
