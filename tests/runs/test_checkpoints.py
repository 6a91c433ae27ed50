"""What a run keeps on disk, and what opening a stranger's run does not do."""

import shutil

import numpy as np
import pytest

import marl
from marl.cli import main
from marl.runs import checkpoints, tensorfile
from marl.sweeps.plan import Plan
from tests.coins import Coins
from tests.helpers import BRIEF, ON_MADDPG, saved, weights

pytestmark = ON_MADDPG

GAME = "marl/relay-v0"
SAVING = BRIEF | {"steps": 240, "update_every": 20, "checkpoint_seconds": 0}


def test_a_run_keeps_one_replay_however_many_checkpoints(train):
    run = train(GAME, **SAVING)
    assert [path.stem for path in (run.path / "replay").iterdir()] == ["step_000000000240"]
    kept = [tensorfile.read(path)["state"]["experience"] for path in checkpoints.newest_first(run.path)]
    assert [list(each) for each in kept] == [["cursors"]] * 3


@pytest.mark.parametrize("mapped", [False, True])
def test_arrays_come_back_as_they_were_and_a_changed_byte_is_noticed(tmp_path, mapped):
    path = tmp_path / "arrays.safetensors"
    state = {
        "with gaps": np.arange(24, dtype=np.float32).reshape(2, 4, 3)[:, :3],
        "empty": np.zeros((2, 0), bool),
        "counters": np.array([2**64 - 1], np.uint64),
        "scalar": np.float64(0.1),
        "picture": np.arange(5, dtype=np.uint8),
    }
    with path.open("wb") as file:
        tensorfile.write(file, {}, state)
    for name, array in tensorfile.read(path, mapped=mapped)["state"].items():
        assert type(array) is type(state[name])
        np.testing.assert_array_equal(array, state[name], strict=True)
    path.write_bytes(path.read_bytes()[:-1] + b"?")
    with pytest.raises(tensorfile.Damaged, match="picture fails its checksum"):
        tensorfile.read(path, mapped=mapped)


def without_the_last_checkpoints(run, tmp_path):
    folder = shutil.copytree(run.path, tmp_path / "copy")
    for path in checkpoints.newest_first(folder)[:2]:
        checkpoints.remove(path)
    return folder


def test_an_earlier_checkpoint_winds_the_replay_back_and_repeats_the_run(train, tmp_path):
    run = train(GAME, **SAVING, n_step=2)
    assert weights(marl.resume(without_the_last_checkpoints(run, tmp_path))).equal(weights(run))


def test_a_ring_that_has_gone_round_is_used_as_it_is(train, tmp_path):
    run = train(GAME, **SAVING, replay_size=60)
    resumed = marl.resume(without_the_last_checkpoints(run, tmp_path))
    cursors = [saved(each)["state"]["experience"]["cursors"] for each in (run, resumed)]
    assert resumed.steps == 240 and (cursors[1] >= cursors[0] + 20).all()


@pytest.mark.parametrize("harm", [lambda path: path.unlink(), lambda path: path.write_bytes(b"rubbish")])
def test_a_run_goes_on_without_a_replay_that_is_lost(train, capsys, harm):
    run = train(GAME, **SAVING, overlap=True, update_ratio=0.1)
    harm(next((run.path / "replay").iterdir()))
    assert marl.resume(run, steps=300).steps == 300 and "goes on with an empty one" in capsys.readouterr().err


def test_a_run_can_start_from_any_checkpoint(train):
    run = train(GAME, **SAVING)
    name = checkpoints.newest_first(run.path)[-1].stem
    started = train(GAME, **BRIEF | {"steps": 8}, init_from=f"{run.path}:{name}")
    first, chosen, best = (
        saved(*each)["state"]["policy"]["network.exchange.protocol.proposer.last.weight"]
        for each in ((started, checkpoints.name_for(0)), (run, name), (run, "best"))
    )
    assert first.equal(chosen) and not first.equal(best)
    with pytest.raises(marl.UsageError, match="no checkpoint called bets"):
        train(GAME, **BRIEF, init_from=f"{run.path}:bets")


def test_or_from_a_snapshot_which_has_no_critic(train):
    run = train(Coins, **BRIEF, teams="each")
    assert train(Coins, **BRIEF, teams="each", init_from=f"{run.path}:first").steps == 120


def test_a_sweep_keeps_its_environments_arguments_exactly(tmp_path):
    kwargs = {"size": (3, 4), "pay": {1: 2}}
    (tmp_path / "sweep.toml").write_text(Plan.of({"env": GAME, "env_kwargs": kwargs}).to_toml())
    assert Plan.read(tmp_path, {}).settings["env_kwargs"] == (kwargs,)


@pytest.fixture
def trap(tmp_path):
    """The name of some code, and the file that importing it would leave."""
    (tmp_path / "trap.py").write_text(f"open({str(tmp_path / 'sprung')!r}, 'w').close()\nmake = dict\n")
    return f"{tmp_path / 'trap.py'}:make", tmp_path / "sprung"


@pytest.mark.parametrize("field", ["topology", "suggested topology", "encoder", "protocol", "proposer", "reviser"])
def test_no_field_of_a_strangers_run_is_imported(train, tmp_path, trap, field):
    ours = train(Coins, **BRIEF, teams="each")
    theirs = shutil.copytree(ours.path, tmp_path / "theirs")
    for path in list(theirs.glob("checkpoints/*.safetensors")):
        facts = tensorfile.read(path)
        if field == "suggested topology":
            facts["policy"]["topology"], facts["env"]["topology"] = None, trap[0]
        else:
            facts["policy"][field] = trap[0]
        checkpoints.save(theirs, path.stem, facts, facts.pop("state") | {"experience": {}})
    config = (theirs / "config.toml").read_text().splitlines()
    config = [f"{field} = {trap[0]!r}" if line.startswith(f"{field} =") else line for line in config]
    (theirs / "config.toml").write_text("\n".join(config))

    for attempt in (
        lambda: marl.load_policy(theirs),
        lambda: marl.load_agent(theirs, "a"),
        lambda: marl.tournament([ours, theirs], episodes=2, out=tmp_path / "t.png"),
        lambda: train(Coins, **BRIEF, teams="each", opponent={"b": theirs}),
    ):
        with pytest.raises(marl.UsageError, match=r"trap\.py:make"):
            attempt()
    assert main(["export", str(theirs), str(tmp_path / "a.onnx")]) == 2
    assert main(["report", str(theirs)]) == 0 and not trap[1].exists()
