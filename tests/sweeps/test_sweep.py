import json
import os
import re
import signal
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest

from marl.cli import main
from marl.config.layers import flag
from marl.sweeps.plan import Plan
from marl.sweeps.scheduler import Scheduler, Site, cores_used
from marl.sweeps.sources import Grid, Search
from marl.sweeps.summary import finished
from marl.viz.report.comparison import grouped
from marl.viz.report.record import Record
from tests.helpers import BRIEF, ROOT, make_config, rows, weights
from tests.rollout.test_workers import gone, wait_until
from tests.stage import Stage

GAME = "marl/rendezvous-v0"
FLAGS = [*(f"{flag(name)}={value}" for name, value in BRIEF.items()), "--no-gifs", "--jobs=2"]


@pytest.mark.slow
def test_a_grid_survives_an_interruption_and_answers_whether_negotiation_helps(train, tmp_path, capsys):
    settings = {"algo": "mappo", "steps": 10_000, "copies": 50, "eval_episodes": 100}
    call = ["sweep", "--env", GAME, "--grid", "rounds=0,1", "--seeds=2", "--jobs=2", "--no-gifs"]
    call += [*(f"{flag(name)}={value}" for name, value in settings.items()), f"--out={tmp_path}/sweep"]
    sweep = subprocess.Popen([sys.executable, "-m", "marl", *call], cwd=ROOT, stderr=subprocess.PIPE, text=True)
    run = tmp_path / "sweep/rounds-1_seed-0"
    wait_until(lambda: len(list(run.glob("checkpoints/step_*.safetensors"))) > 1)
    children = psutil.Process(sweep.pid).children()
    sweep.send_signal(signal.SIGINT)
    assert f"marl resume {tmp_path}/sweep" in sweep.communicate(timeout=60)[1] and sweep.returncode == 130
    assert children and all(map(gone, children)) and not (run / "result.json").exists()

    assert main(["resume", f"{tmp_path}/sweep"]) == 0
    gain = float(re.search(r"rounds 1 +2 .* \+(\S+) +too few seeds to tell\n", capsys.readouterr().out)[1])
    assert 0.6 < gain < 1  # silence costs 10 / 12 an episode
    row = json.loads((tmp_path / "sweep/comparison.json").read_text())["rows"][1]
    assert row["gain"] == pytest.approx(gain, 1e-3) and row["by_seed"]["0"] == Record.read(run).score
    assert main(["report", f"{tmp_path}/sweep", f"--export={tmp_path}/paper"]) == 0
    assert (tmp_path / "paper/comparison.csv").read_text() == (tmp_path / "sweep/comparison.csv").read_text()
    assert "gain over the first" in (tmp_path / "sweep/report.html").read_text()
    assert ", from step" in (run / "log.txt").read_text()
    assert weights(run).equal(weights(train(GAME, **settings, rounds=1)))

    before = (run / "log.txt").read_text()
    assert main(call) == 0 and (run / "log.txt").read_text() == before
    assert main([*call, "--history=2"]) == 2 and "holds another sweep" in capsys.readouterr().err


def fragile(switch):
    def strike(stage, observations, rewards):
        if os.path.exists(switch):
            raise KeyError("no such lever")

    return Stage(on_step=strike)


@pytest.mark.slow
def test_a_failed_run_is_named_left_out_and_tried_again(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(ROOT)
    (tmp_path / "broken").touch()
    kwargs = json.dumps([{"switch": str(tmp_path / name)} for name in ("broken", "sound")])
    call = [
        "sweep",
        "--env=tests.sweeps.test_sweep:fragile",
        f"--grid=env-kwargs={kwargs}",
        "--seeds=1",
        *FLAGS,
        "--algo=maddpg",
        "--warmup=999",
    ]
    assert main([*call, f"--out={tmp_path}/sweep"]) == 1
    error = capsys.readouterr().err
    assert "failed: KeyError: 'no such lever'" in error and "1 of 2 runs failed" in error
    assert error.count("maddpg does not use --rollout-steps") == 1 and "first policy update" in error
    assert (tmp_path / "sweep/report.html").is_file() and len(list(tmp_path.glob("sweep/*/result.json"))) == 1
    (tmp_path / "broken").unlink()
    assert main(["resume", f"{tmp_path}/sweep"]) == 0
    assert "2 runs compared" in (tmp_path / "sweep/report.html").read_text()


@pytest.mark.slow
def test_a_search_trains_what_optuna_chose(tmp_path, capsys):
    axes = ["--search=policy_lr=1e-4..1e-2:log", "--search=hidden=8..12", "--search=twin_critics=true,false"]
    assert main(["sweep", "--env", GAME, "--algo=maddpg", *axes, "--trials=2", *FLAGS, f"--out={tmp_path}"]) == 0
    scores = {}
    for trial in json.loads((tmp_path / "trials.json").read_text())["trials"]:
        config = make_config(GAME, config=tmp_path / trial["name"] / "config.toml")
        assert {name: config.values[name] for name in trial["point"]} == trial["point"]
        assert 1e-4 <= config.policy_lr <= 1e-2 and 8 <= config.hidden <= 12 and rows(tmp_path / trial["name"])
        scores[trial["name"]] = json.loads((tmp_path / trial["name"] / "result.json").read_text())["mean_return"]
    assert len(scores) == 2 and re.search(f"best +{max(scores, key=scores.get)}", capsys.readouterr().out)


REPORT = rows(ROOT / "tests/fixtures/format_1_mappo", "evaluations")[0]


class Pretend:
    """A job that scores -|discount - 0.3|, in one evaluation each time that it is looked at."""

    def __init__(self, config, folder):
        self.config, self.folder, self.looks, self.stopped = config, folder, 0, False
        folder.mkdir(exist_ok=True)
        (folder / "config.toml").write_text("")
        (folder / "evaluations.jsonl").write_text("")

    def poll(self):
        row = REPORT | {"format_version": 1, "step": self.looks, "mean_return": -abs(self.config.discount - 0.3)}
        if self.stopped:
            return 130
        if self.looks == 6:
            (self.folder / "result.json").write_text(json.dumps(row | {"reports": [row]}))
            return 0
        self.looks += 1
        with (self.folder / "evaluations.jsonl").open("a") as file:
            print(json.dumps(row), file=file)

    def stop(self):
        self.stopped = True


@pytest.fixture
def no_waiting(monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda _: None)


def test_a_search_prunes_the_bad_closes_in_on_the_good_and_resumes(tmp_path, no_waiting):
    plan = Plan.of({"env": GAME, "search": "discount=0..1", "trials": 60})

    def launch(config, folder):
        if folder.name == "trial_012" and not folder.exists():
            folder.mkdir()
            raise KeyboardInterrupt
        launched.append(folder.name)
        return Pretend(config, folder)

    launched, first = [], Search(plan, tmp_path)
    with pytest.raises(KeyboardInterrupt):
        Scheduler(plan, first, Site(launch, lambda: 1), lambda _: None).run()
    again = Search(plan, tmp_path)
    Scheduler(plan, again, Site(launch, lambda: 1), lambda _: None).run()
    assert launched == [f"trial_{number:03d}" for number in range(60)]
    assert [trial.point for trial in again.trials[:13]] == [trial.point for trial in first.trials]

    errors = np.array([abs(trial.point["discount"] - 0.3) for trial in again.trials])
    done = np.array([trial.state == "done" for trial in again.trials])
    for number in range(3, 60):
        assert done[number] == (errors[number] <= np.median(errors[:number][done[:number]]))
    assert 10 < done.sum() < 50 and np.median(errors[30:]) < 0.12  # blind guesses would have 0.25


@pytest.mark.parametrize(("given", "most"), [({}, 5), ({"workers": 2}, 2), ({"workers": 9}, 1), ({"jobs": 7}, 7)])
def test_runs_side_by_side_fit_the_cores(tmp_path, no_waiting, given, most):
    plan, jobs, counts = Plan.of({"env": GAME, "seeds": 9, **given}), [], []

    def launch(config, folder):
        jobs.append(Pretend(config, folder))
        counts.append(sum(not (job.folder / "result.json").exists() for job in jobs))
        return jobs[-1]

    Scheduler(plan, Grid(plan, tmp_path), Site(launch, lambda: 5), lambda _: None).run()
    assert max(counts) == most and [job.config.seed for job in jobs] == list(range(9))
    assert cores_used(make_config(algo="ddpg", workers=1, overlap=True)) == 2
    assert cores_used(make_config(workers=1, collect_ahead=True)) == 2


def test_each_combination_gets_its_own_algorithms_defaults_and_survives_its_file(tmp_path):
    given = {"env": GAME, "grid": ["algo=ddpg,ppo", "drop-rate=0,1"], "seed": 7, "seeds": 2, "max_grad_norm": None}
    (tmp_path / "sweep.toml").write_text(Plan.of(given).to_toml())
    plan = Plan.read(tmp_path, {})
    assert plan == Plan.of(given)
    configs = [plan.config(point) for point in plan.grid()]
    assert [(c.seed, c.steps, c.drop_rate, c.max_grad_norm) for c in configs] == [
        (seed, steps, rate, None) for seed in (7, 8) for steps in (50_000, 200_000) for rate in (0, 1)
    ]


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--grid round=0,1", "Did you mean rounds"),
        ("--grid rounds", "such as rounds=0,1,2"),
        ("--grid rounds=0,-1", "from 0 to 1,000"),
        ("--grid rounds=1,1.0", "each only once"),
        ("--grid rounds=0..2", "use --search"),
        ("--grid rounds=0 --grid rounds=1", "twice"),
        ("--grid seed=0,1", "Use --seeds"),
        ("--grid env=CartPole-v1,CartPol", "Unknown environment CartPol"),
        ("--grid env_kwargs=[{", "not a JSON list"),
        ("--search discount=0..1:log", "above 0 for :log"),
        ("--search discount=1..0", "a lower number"),
        ("--search rounds=0..2 --seeds 3", "each trial once"),
        ("--trials 3", "needs --search"),
        ("--init-from nowhere", "not a run folder"),
        ("--critic nowhere.py:make", "no file nowhere.py"),
        ('--topology {"agent_0":["bob"]}', "bob, who is not an agent"),
        ("--algo ddpg --search noise_min=0.1..0.6", "above --noise-max"),
        ("--device cuda:99", "cannot be used"),
        ("--cluster local --init-from elsewhere", "only on this disk"),
    ],
)
def test_a_mistake_is_told_before_anything_runs(flags, complaint, tmp_path, capsys):
    assert main(["sweep", "--env", GAME, *flags.split(), f"--out={tmp_path}/sweep"]) == 2
    assert complaint in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_a_folder_with_other_peoples_runs_is_refused(tmp_path, capsys):
    (tmp_path / "seed-0/checkpoints").mkdir(parents=True)
    assert main(["sweep", "--env", GAME, f"--out={tmp_path}"]) == 2
    assert "already holds seed-0" in capsys.readouterr().err and len(list(tmp_path.rglob("*"))) == 2


def test_the_baseline_stays_first_when_its_first_seed_fails(tmp_path, capsys):
    plan = Plan.of({"env": GAME, "grid": "rounds=0,1", "seeds": 2})
    trials = Grid(plan, tmp_path).trials
    for trial in trials[1:]:
        trial.state = "done"
    assert [tuple(trial.point.values()) for trial in finished(plan, trials)] == [(0, 1), (1, 0), (1, 1)]
    trials[2].state = "failed"
    assert len(finished(plan, trials)) == 2 and "gains are over the next" in capsys.readouterr().err


def test_a_budget_axis_joins_a_flags_budget_and_replaces_a_files(tmp_path):
    (tmp_path / "a.toml").write_text("minutes = 3")
    for given, minutes in (({"minutes": 10}, 10), ({"config": tmp_path / "a.toml"}, None)):
        plan = Plan.of({"env": GAME, "grid": "steps=5,6", **given})
        assert [(c.steps, c.minutes) for c in map(plan.config, plan.samples())] == [(5, minutes), (6, minutes)]


def test_an_axis_that_reports_usually_ignore_makes_groups(tmp_path):
    def groups(*runs):
        return list(grouped([Record(tmp_path, {"seed": s, "threads": t}, [], [], None) for s, t in runs]))

    assert groups((0, 1), (1, 2)) == ["all"] and groups((0, 1), (0, 2)) == ["threads 1", "threads 2"]
