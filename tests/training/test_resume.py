import collections
import errno
import os
import shutil
import signal
import threading

import numpy as np
import pytest
import torch
from gymnasium import spaces
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import marl
from marl.cli import main
from marl.runs import checkpoints
from marl.training.evaluation import Evaluator
from tests.helpers import ALGORITHMS, BRIEF, ON_MADDPG, long, python, rows, saved, weights
from tests.stage import Stage

pytestmark = ON_MADDPG

GAME = "marl/rendezvous-v0"
WALKERS = {"env": "marl/multiwalker-v0", "eval_env": "marl/multiwalker-v0", "episode_limit": 17}
LONGER = BRIEF | {"steps": 400, "eval_every": 100, "log_every": 40, "drop_rate": 0.2}
GRU = {"memory": "gru", "history": 0, "sequence_length": 4, "burn_in": 2}
STAGES = [{"score": -1e9, "env_kwargs": {"max_cycles": 7}}, {"score": -1e9, "env_kwargs": {"max_cycles": 5}}]


class Halt(marl.Callback):
    """Once past `step`, in the middle of a batch, calls `how`."""

    def __init__(self, step, how):
        self.step, self.how = step, how

    def on_rollout_end(self, training, rollout):
        if training.steps >= self.step:
            self.how()


class Stopper(marl.Callback):
    def on_rollout_end(self, training, rollout):
        training.stop()


def crash():
    raise ZeroDivisionError


def signal_self(*numbers):
    return lambda: [signal.raise_signal(number) for number in numbers]


def stopped(train, folder, step, how, env=GAME, **settings):
    with pytest.raises((KeyboardInterrupt, ZeroDivisionError)):
        train(env, **settings, out=folder, callbacks=[Halt(step, how)])
    return folder


def leaves(tree, path=""):
    tree = dict(enumerate(tree)) if isinstance(tree, tuple | list) else tree
    if not isinstance(tree, dict):
        return {path: np.asarray(tree).tolist()}
    return {key: leaf for name, part in tree.items() for key, leaf in leaves(part, f"{path}/{name}").items()}


def everything(run):
    """All of a run but its timings."""
    state = {key: leaf for key, leaf in leaves(saved(run)["state"]).items() if "/time" not in key}
    logged = [{name: row[name] for name in row if not name.startswith(("time/", "seconds"))} for row in rows(run)]
    result = (run.path / "result.json").read_text()
    return state, weights(run, "best").tolist(), rows(run, "episodes"), rows(run, "evaluations"), result, logged


def board_steps(run):
    return [event.step for event in EventAccumulator(str(run.path / "tensorboard")).Reload().Scalars("episodes")]


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"algo": "maddpg", "update_every": 14, "noise": "ou", "replay_size": 120, "n_step": 3, "target_noise": 0.1},
        {"algo": "ddpg", "update_every": 14, "curriculum": STAGES, "save_observations": 30, "stop_on_plateau": 99},
        {"algo": "ppo", "fragments": True, "rollout_steps": 26, "env": ["marl/recall-v0"] * 2, "optimiser": "soap"},
        {"algo": "maddpg", "workers": 1, "overlap": True, "update_every": 22, "action_repeat": 2, **WALKERS},
        long({"algo": "mappo", "workers": 2, "threads": 2, **WALKERS}),
        {"algo": "ddpg", "update_every": 14, "n_step": 2, **GRU},
        long({"algo": "maddpg", "update_every": 14, "workers": 1, **GRU}),
        {"algo": "ppo", "rollout_steps": 26, **GRU},
        long({"algo": "mappo", "fragments": True, "rollout_steps": 28, "workers": 2, **GRU}),
    ],
    ids=[
        "ddpg",
        "curriculum",
        "two games",
        "ddpg with a worker",
        "ppo with workers",
        *(f"{a} gru" for a in ALGORITHMS),
    ],
)
def test_a_resumed_run_equals_an_unbroken_one(train, tmp_path, settings):
    settings = LONGER | {"env": GAME} | settings
    unbroken = train(**settings)
    folder = stopped(train, tmp_path / "before", 130, signal_self(signal.SIGTERM), **settings)
    assert 130 <= saved(folder)["step"] < 250
    folder = folder.rename(tmp_path / "moved")
    with pytest.raises(ZeroDivisionError):  # a crash, well after its last checkpoint
        marl.resume(folder, callbacks=[Halt(390, crash)])
    resumed = marl.resume(folder)

    assert everything(resumed)[:-1] == everything(unbroken)[:-1]
    assert everything(resumed)[-1][-3:] == everything(unbroken)[-1][-3:]  # the signal added a row of metrics
    steps = [row["step"] for row in rows(resumed)]
    assert steps == sorted(set(steps)) == board_steps(resumed)


@pytest.mark.slow
@pytest.mark.parametrize("part", ["collectors", "experience"])
def test_that_comparison_notices_a_part_that_was_not_restored(train, tmp_path, monkeypatch, part):
    settings = LONGER | {"update_every": 14}
    folder = stopped(train, tmp_path / "run", 130, signal_self(signal.SIGINT), **settings)
    owner = {"collectors": "marl.rollout.pool.LocalPool", "experience": "marl.rollout.replay.Replay"}[part]
    monkeypatch.setattr(f"{owner}.load_state_dict", lambda *_: None)
    assert not weights(marl.resume(folder)).equal(weights(train(GAME, **settings)))


@pytest.mark.slow
@pytest.mark.parametrize(("env", "signals"), [("tests.stage:Stage", 1), (GAME, 2)])
def test_where_episodes_cannot_be_saved_new_ones_start_and_replay_keeps_them_apart(train, tmp_path, env, signals):
    settings = LONGER | {"update_every": 8, "n_step": 3}
    folder = stopped(train, tmp_path / "run", 128, signal_self(*[signal.SIGINT] * signals), env, **settings)
    assert saved(folder)["step"] == 128 and saved(folder)["state"]["collectors"] is None
    run = marl.resume(folder)
    assert run.steps == 400 and rows(run)[-1]["critic_updates"] == (400 - 30) // 4
    replay = saved(run)["state"]["experience"]["rows"]
    alive, ends = replay["seen"]["alive"][0, :, 0], replay["truncated"][0, :, 0]
    lengths = np.diff(np.flatnonzero(np.r_[True, ~alive])) - 1
    full = rows(run, "episodes")[0]["length"]
    assert lengths[64 // full] == 64 % full and lengths.max() == full
    assert (ends[:-2] == (alive[:-2] & ~alive[1:-1])).all()


def test_a_new_budget_extends_a_run_and_a_spent_one_only_scores_it_again(train, capsys):
    run = train(GAME, **BRIEF)
    assert marl.resume(run) == run and "is over" in capsys.readouterr().err
    assert main(["resume", str(run.path), "--steps", "2e2"]) == 0
    assert rows(run)[-1]["step"] == 200 and "steps = 200\n" in (run.path / "config.toml").read_text()
    before = rows(run)[-1]["seconds"]
    assert marl.resume(run, minutes=0.01).steps > 200 and rows(run)[-1]["seconds"] >= before + 0.59


def test_a_run_that_stopped_itself_stays_stopped_until_it_gets_a_new_budget(train, tmp_path):
    folder = stopped(train, tmp_path / "run", 100, signal_self(signal.SIGINT), **LONGER, stop_at_score=-1e9)
    assert marl.resume(folder).steps == 100 and marl.resume(folder, steps=999).steps == 200


@pytest.mark.slow
@pytest.mark.parametrize("callbacks", [[], [Stopper()]], ids=["spent", "stopped"])
def test_a_new_budget_outlasts_a_crash_before_the_next_checkpoint(train, callbacks):
    run = train(GAME, **BRIEF, callbacks=callbacks)
    with pytest.raises(ZeroDivisionError):
        marl.resume(run, steps=300, callbacks=[Halt(0, crash)])
    assert marl.resume(run).steps == 300


def paying(goals, size):
    return Stage(on_step=lambda _, __, rewards: rewards.update(dict.fromkeys(rewards, goals.get(3, 0) * size)))


def test_arguments_that_toml_has_no_type_for_come_back_as_they_were(train):
    run = train(paying, env_kwargs={"goals": {3: 1.0}, "size": np.float32(2)}, **BRIEF)
    assert run.mean_return == marl.resume(run, steps=160).mean_return == 12
    assert marl.evaluate(run, episodes=1)["mean_return"] == 12
    with pytest.raises(marl.UsageError, match="cannot change --env-kwargs"):
        marl.resume(run, env_kwargs={"goals": {"3": 1.0}, "size": 2.0})


def test_arguments_that_toml_cannot_hold_are_named_and_must_be_given_again(train, capsys):
    kwargs = {"goals": collections.OrderedDict({3: 1.0}), "size": 2}
    run = train(paying, env_kwargs=kwargs, **BRIEF)
    assert run.mean_return == 12 and "cannot hold goals" in capsys.readouterr().err
    for forgetful in (lambda: marl.resume(run, steps=200), lambda: marl.evaluate(run, episodes=1)):
        with pytest.raises(marl.UsageError, match="could not hold the environment's argument goals"):
            forgetful()
    assert marl.resume(run, steps=160, env_kwargs=kwargs).mean_return == 12
    assert marl.evaluate(run, episodes=1, env_kwargs={"goals": {3: 1.0}})["mean_return"] == 12
    with pytest.raises(marl.UsageError, match="cannot change --env-kwargs"):
        marl.resume(run, env_kwargs=kwargs | {"size": 3.0})


def test_another_gymnasium_id_is_not_taken_for_moved_code(train):
    run = train("gymnasium:CartPole-v1", **BRIEF)
    with pytest.raises(marl.UsageError, match="only says where"):
        marl.resume(run, env="gymnasium:CartPole-v0")


def test_a_budget_that_was_overshot_can_be_given_again(train):
    assert marl.resume(train(GAME, **BRIEF | {"steps": 110}), steps=110).steps == 120


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


@pytest.mark.parametrize(
    ("settings", "edit", "complaint"),
    [
        ({"steps": 50}, None, "already taken 120"),
        ({"rounds": 1}, None, "cannot change --rounds.*--init-from"),
        ({"step": 500}, None, "Did you mean steps"),
        ({"env": "marl/recall-v0"}, None, "--env only says where the run's own code is now"),
        ({"eval_env": GAME}, None, "--eval-env only says where"),
        ({}, ("rendezvous", "recall"), r'now has "marl/recall-v0" for env, and the run trained with "marl/rendez'),
        ({}, ("\nhidden = 16", "\nhidden = 20"), "now has 20 for hidden, and the run trained with 16"),
        ({}, ("rounds = 2", "rounds = 3"), "now has 3 for rounds.*Put that back, or.*--init-from"),
        ({"steps": 500}, ("discount = 0.98", "discount = 0.5"), "now has 0.5 for discount"),
        ({}, ('algo = "maddpg"', 'algo = "ddpg"'), 'now has "ddpg" for algo'),
        ({}, ("seed = 0", "seed = 1"), "now has 1 for seed"),
        ({}, ("[env_kwargs]", "[env_kwargs]\nmax_cycles = 3"), "for env_kwargs"),
        ({"replay_size": 600_000}, None, "can only lower --replay-size"),
        ({}, ("replay_size = 500000", "replay_size = 600000"), "now has 600000 for replay_size"),
        ({}, ("format_version = 3", "format_version = 4"), "format version 4, and this marl reads 3"),
    ],
)
def test_a_resume_that_cannot_work_is_refused_and_touches_nothing(train, settings, edit, complaint):
    folder = train(GAME, **BRIEF).path
    if edit:
        (folder / "config.toml").write_text((folder / "config.toml").read_text().replace(*edit))
    before = contents(folder)
    with pytest.raises(marl.UsageError, match=complaint):
        marl.resume(folder, **settings)
    assert contents(folder) == before


def test_how_a_run_is_watched_and_how_long_it_lasts_may_be_edited(train):
    path = train(GAME, **BRIEF).path / "config.toml"
    path.write_text(path.read_text().replace("steps = 120", "steps = 160").replace("gif_every = 0", "gif_every = 9"))
    assert marl.resume(path.parent).steps == 160


def test_code_that_has_changed_under_a_run_is_refused(train):
    run = train(lambda: Stage(), **BRIEF, critic=lambda inputs, outputs: torch.nn.Linear(inputs, outputs))
    deeper = lambda inputs, outputs: torch.nn.Sequential(torch.nn.Linear(inputs, outputs))  # noqa: E731
    with pytest.raises(marl.UsageError, match=r"differ in their actions for a: Box.* against Discrete\(2\)"):
        marl.resume(run, env=lambda: Stage(actions=spaces.Discrete(2)), critic=deeper)
    with pytest.raises(marl.UsageError, match="does not fit the run's config"):
        marl.resume(run, env=lambda: Stage(), critic=deeper)


@pytest.mark.parametrize("algo", ["maddpg", "mappo"])
def test_ctrl_c_in_the_last_evaluation_costs_no_batch(train, tmp_path, monkeypatch, algo):
    whole = train(GAME, **BRIEF, algo=algo)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Evaluator, "play", lambda *_: signal_self(signal.SIGINT, signal.SIGINT)())
        train(GAME, **BRIEF, algo=algo, out=tmp_path / "cut")
    run = marl.resume(tmp_path / "cut")
    assert (run.steps, run.mean_return) == (whole.steps, whole.mean_return) and weights(run).equal(weights(whole))
    assert saved(run)["state"]["loop"]["is_over"] and len(rows(run, "evaluations")) == 1


def test_a_newer_checkpoint_is_refused_and_not_taken_for_damaged(train, monkeypatch):
    run = train(GAME, **LONGER)
    monkeypatch.setattr(checkpoints, "FORMAT_VERSION", 4)
    checkpoints.save(run.path, checkpoints.name_for(999), {}, {})
    with pytest.raises(marl.UsageError, match=r"step_0+999.safetensors has format version 4"):
        marl.resume(run)


def test_a_lambda_has_to_be_passed_again(train):
    run = train(lambda: Stage(), **BRIEF)
    with pytest.raises(marl.UsageError, match="pass the function itself"):
        marl.resume(run, steps=150)
    assert marl.resume(run, env=lambda: Stage(), steps=150).steps >= 150


def flip(at):
    return lambda data: data[:at] + bytes([data[at] ^ 1]) + data[at:][1:]


@pytest.mark.slow
@pytest.mark.parametrize(
    "damage",
    [long(lambda data: b""), lambda data: data[:-9], flip(-5000), long(lambda data: data.replace(b"400", b"401", 1))],
    ids=["empty", "cut", "a bit of a tensor", "a digit of the header"],
)
def test_a_damaged_checkpoint_is_named_and_the_one_before_it_used(train, capsys, damage):
    run = train(GAME, **LONGER, checkpoint_seconds=0, gifs=True, gif_every=1, gif_strip=False)
    expected, gifs, kept = everything(run), sorted(run.path.glob("gifs/*")), checkpoints.newest_first(run.path)
    assert [path.stem for path in kept] == [checkpoints.name_for(step) for step in (400, 380, 360)]
    kept[0].write_bytes(damage(kept[0].read_bytes()))
    with (run.path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 4')

    assert everything(marl.resume(run)) == expected and set(run.path.glob("gifs/*")) <= set(gifs)
    said = capsys.readouterr().err
    assert f"{kept[0]} is damaged" in said and f"Using {kept[1].name}" in said
    assert kept[0].with_suffix(".damaged").exists()


def test_with_every_checkpoint_damaged_each_is_named(train):
    run = train(GAME, **BRIEF)
    for path in checkpoints.newest_first(run.path):
        path.write_bytes(b"?")
    with pytest.raises(marl.UsageError, match=r"(?s)step_0+120.* is damaged.*step_0+\.safetensors is damaged"):
        marl.resume(run)


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["marl.runs.tensorfile.write", "marl.runs.logs.Logs.write"])
def test_a_full_disk_stops_the_run_with_the_earlier_checkpoints_whole(train, tmp_path, monkeypatch, victim):
    def full(file, *_):
        if hasattr(file, "flush"):
            file.write(b"half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    fill = Halt(200, lambda: monkeypatch.setattr(victim, full))
    with pytest.raises(marl.RunError, match="The disk is full"):
        train(GAME, **LONGER, checkpoint_seconds=0, keep_checkpoints=1, out=tmp_path / "run", callbacks=[fill])
    monkeypatch.undo()
    assert saved(tmp_path / "run")["step"] == 180 and not list(tmp_path.rglob("*.partial"))
    assert everything(marl.resume(tmp_path / "run")) == everything(train(GAME, **LONGER, algo="maddpg"))


@pytest.mark.slow
def test_two_processes_cannot_write_one_run(train, tmp_path):
    attempts = []
    intruder = Halt(120, lambda: attempts.append(python("-m", "marl", "resume", tmp_path)))
    train(GAME, **BRIEF, out=tmp_path, callbacks=[intruder])
    assert [(each.returncode, each.stderr) for each in attempts] == [
        (2, f"error: Another process is writing {tmp_path}. Stop it first.\n")
    ]


def test_a_run_can_be_made_and_resumed_off_the_main_thread(train):
    runs = []
    thread = threading.Thread(target=lambda: runs.append(marl.resume(train(GAME, **BRIEF), steps=160)))
    thread.start()
    thread.join()
    assert runs[0].steps == 160


@pytest.mark.slow
@pytest.mark.parametrize("algo", ["maddpg", "ppo"])
def test_init_from_starts_a_new_run_from_trained_weights(train, capsys, algo):
    source = train(GAME, **BRIEF)
    frozen = {"warmup": 999, "policy_lr": 1e-30, "seed": 5}
    run = train(GAME, **BRIEF | frozen, algo=algo, init_from=source)
    theirs, ours = saved(source, "best")["state"], saved(run)["state"]
    assert ours["policy"]["network.exchange.protocol.context.weight"].equal(
        theirs["policy"]["network.exchange.protocol.context.weight"]
    )
    assert ours["policy"]["preprocessor.normaliser.count"] == 2 * theirs["policy"]["preprocessor.normaliser.count"]
    assert ("only its policy is taken" in capsys.readouterr().err) == (algo == "ppo")
    if algo == "maddpg":
        assert leaves(ours["learner"]["critics"]) == leaves(theirs["learner"]["critics"])
        assert ours["learner"]["counts"]["critic_updates"] == 0
    shutil.rmtree(source)
    assert marl.resume(run, steps=200).steps == 200


@pytest.mark.parametrize(
    ("env", "settings", "complaint"),
    [(GAME, {"history": 3}, "It trained with --history 1"), ("marl/recall-v0", {}, "differ in their")],
)
def test_init_from_refuses_weights_that_do_not_fit(train, tmp_path, env, settings, complaint):
    with pytest.raises(marl.UsageError, match=complaint):
        train(env, **BRIEF, **settings, init_from=train(GAME, **BRIEF), out=tmp_path / "new")
    assert not (tmp_path / "new").exists()
