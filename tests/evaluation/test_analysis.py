import json

import numpy as np
import pytest
from PIL import Image

import marl
from marl.cli import main
from marl.evaluation.analysis import explained
from tests.helpers import BRIEF
from tests.stage import COMINGS_AND_GOINGS, Stage

RELAY = {"algo": "ppo", "steps": 15_000, "copies": 50, "rounds": 1, "history": 0}


@pytest.mark.slow
def test_it_finds_who_listens_to_whom_on_relay(train, capsys):
    run = train("marl/relay-v0", **RELAY)
    assert main(["analyse", str(run.path), "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    returns = {name: each["mean_return"] / 10 for name, each in result["returns"].items()}
    # One listener of four is told. Told another number, it errs by twice the variance; told nothing, by once.
    assert result["listens"] and returns["intact"] == pytest.approx(-2 / 12, abs=0.015)
    assert returns["shuffled"] == pytest.approx(-4 / 12, abs=0.03) and returns["muted"] < returns["intact"] - 0.06
    assert returns["shuffled"] < returns["message_alone"] and returns["shuffled"] < returns["proposal_alone"]
    influence = np.array(result["influence"])
    assert influence[1, 0] > 0.5 and np.count_nonzero(influence > 0.05) == 1 and not influence[2:, 0].any()
    assert result["readable"][0][0] > 0.95 and result["readable"][1] == [None]
    assert result["rounds_changed"][0] > 0.2
    by_bits, by_loss = ([each["mean_return"] for each in result[name]] for name in ("by_bits", "by_loss"))
    assert by_bits[0] < by_bits[-1] == by_loss[0] and by_loss == sorted(by_loss, reverse=True)

    report = (run.path / "report.html").read_text()
    for name in ("returns", "radio", "influence", "readable"):
        assert f"analysis/{name}.png" in report and np.asarray(Image.open(run.path / f"analysis/{name}.png")).std() > 0


@pytest.mark.long
def test_it_finds_no_listening_in_a_team_that_never_heard_anything(train):
    result = marl.analyse(train("marl/relay-v0", **RELAY, drop_rate=1))
    assert not result["listens"] and not np.any(result["influence"])
    assert {each["change"] for each in result["returns"].values()} == {0}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "settings"),
    [
        ("marl/junction-v0", {"memory": "gru", "delay": 1, "talk_cost": 0.1, "protocol": "tarmac"}),
        (lambda: Stage(COMINGS_AND_GOINGS), {"message_size": 0, "action_repeat": 2, "topology": "nearest:1"}),
    ],
)
@pytest.mark.long
def test_it_takes_any_team_and_gives_the_same_again(train, env, settings):
    run = train(env, **BRIEF, **settings)
    first, second = (marl.analyse(run, episodes=3, env=env) for _ in range(2))
    assert json.dumps(first, allow_nan=False) == json.dumps(second)
    (run.path / "analysis/analysis.json").write_text("{")
    assert main(["report", str(run.path)]) == 0 and "cannot be read" in (run.path / "report.html").read_text()


def test_a_silent_team_has_nothing_to_analyse(train, capsys):
    assert main(["analyse", str(train("marl/relay-v0", **BRIEF, rounds=0).path)]) == 2
    assert "no offers" in capsys.readouterr().err


def test_what_a_message_holds_is_read_even_if_it_is_bent_and_nothing_else_is():
    rng = np.random.default_rng(0)
    said, unsaid = rng.uniform(-1, 1, (2, 2000))
    scores = explained(said[:, None], np.stack([said, said**2, unsaid, said + unsaid, 0 * said], 1), rng)
    assert scores[:4] == pytest.approx([1, 1, 0, 0.5], abs=0.05) and scores[4] is None
