import importlib.util

import pytest

from marl.cli import main
from tests.helpers import python

EXTRAS = ["machin", "moviepy", "gym", "ray", "optuna", "wandb", "onnx", "onnxscript", "mpe2", "imageio_ffmpeg", "vmas"]
EXTRAS += ["jaxmarl"]


@pytest.fixture
def no_extras(monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name, *more: None if name in EXTRAS else find(name, *more))


def test_an_unknown_id_is_not_blamed_on_a_missing_extra(no_extras, capsys):
    assert main(["train", "--env=SimpleTemperature-v0"]) == 2
    assert "Unknown environment SimpleTemperature-v0" in capsys.readouterr().err


@pytest.mark.slow
def test_training_and_the_sweeps_code_import_no_extra(tmp_path):
    script = f"""
import sys, marl, marl.cli, marl.sweeps.sweep
marl.load_policy(marl.train("marl/relay-v0", steps=50, warmup=10, eval_episodes=1, quiet=True, out={str(tmp_path)!r}))
print(sorted(sys.modules.keys() & {EXTRAS}))
"""
    assert python("-c", script).stdout == "[]\n"


@pytest.mark.parametrize(
    ("arguments", "extra"),
    [
        ("train --backend machin", "machin"),
        ("train --cluster local", "ray"),
        ("train --wandb trial", "wandb"),
        ("train --env mpe/simple_spread-v4", "mpe"),
        ("train --env pettingzoo.mpe.simple_spread_v3", "mpe"),
        ("train --env vmas/balance", "vmas"),
        ("train --env jaxmarl/hanabi", "jaxmarl"),
        ("sweep --cluster local", "ray"),
        ("sweep --grid backend=marl,machin", "machin"),
        ("sweep --search rounds=0..2", "tune"),
    ],
)
def test_a_missing_extra_gives_its_install_command(arguments, extra, no_extras, capsys, tmp_path):
    assert main([*arguments.split(), "--env=marl/relay-v0", f"--out={tmp_path}/run"]) == 2
    assert f'pip install "marl-negotiate[{extra}]"' in capsys.readouterr().err and not list(tmp_path.iterdir())
