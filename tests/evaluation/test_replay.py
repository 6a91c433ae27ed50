import json
import shutil

import numpy as np
import pytest
from gymnasium import spaces
from pettingzoo import ParallelEnv
from PIL import Image

import marl
from marl.cli import main
from marl.config.commands import ReplayOptions
from marl.evaluation.replaying import played_anew
from marl.rollout.logbook import check_of
from marl.runs.tapes import Shelf, Tapes
from marl.training.reruns import Parted, theatre_of
from marl.viz.recordings import list_gifs
from tests.helpers import BRIEF, ROOT, long, rows

RELAY = "marl/relay-v0"


class Tolls(ParallelEnv):
    """On step t, agent a's toll is t and b's is its action. From the step `unseeded` on, it shows noise or pays it."""

    metadata = {"name": "tolls"}  # noqa: RUF012
    possible_agents = ("a", "b")

    def __init__(self, unseeded=99, pays_noise=False):
        self.unseeded, self.pays_noise = unseeded, pays_noise

    def observation_space(self, agent):
        return spaces.Box(0, 1, (1,))

    def action_space(self, agent):
        return spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        self.rng, self.t, self.agents = np.random.default_rng(seed), 0, ["a", "b"]
        return self.seen(), {}

    def seen(self):
        rng = np.random.default_rng() if self.t >= self.unseeded and not self.pays_noise else self.rng
        return {agent: rng.random(1, np.float32) for agent in self.possible_agents}

    def step(self, actions):
        self.t += 1
        noise = np.random.default_rng().random() if self.t >= self.unseeded and self.pays_noise else 0
        rewards = {agent: actions[agent] + self.rng.random() + noise for agent in self.agents}
        self.agents = self.agents * (self.t < 6)
        infos = {"a": {"toll": self.t, "word": "<b>"}, "b": {"toll": actions["b"]}, "clock": self.t}
        return self.seen(), rewards, {"a": self.t == 6, "b": False}, {"a": False, "b": self.t == 6}, infos


def rerun(run, number, kind="training", **options):
    return theatre_of(run.path, ReplayOptions(**options)).rerun(kind, number)


def assert_replayed(run, kind="training", count=4, **options):
    logged = rows(run, "episodes" if kind == "training" else "evaluation_episodes")
    assert [row["episode"] for row in logged] == list(range(len(logged)))
    for number in {*np.random.default_rng(0).choice(len(logged), count).tolist(), len(logged) - 1}:
        again = rerun(run, number, kind, **options)
        scenes = list(again.scenes(draw=False))
        assert len(scenes) == 1 + logged[number]["length"]
        assert again.score == pytest.approx(logged[number]["return"], abs=1e-9)


TASKS = {
    "game": (RELAY, {}),
    "walkers": ("marl/multiwalker-v0", {"action_repeat": 2, "episode_limit": 31}),
    "pettingzoo": ("mpe/simple_spread-v4", {}),
    "gymnasium": ("CartPole-v1", {}),
}


@pytest.mark.parametrize(
    ("task", "workers"),
    [
        ("game", 2),
        ("walkers", 0),
        ("pettingzoo", 0),
        ("gymnasium", 2),
        *(long(*each) for each in zip(TASKS, (0, 2, 2, 0), strict=True)),
    ],
)
def test_the_replayed_return_is_the_logged_one_across_batches_and_a_resume(train, task, workers):
    env, settings = TASKS[task]
    run = train(env, **BRIEF | {"steps": 130, "rollout_steps": 28}, fragments=True, workers=workers, **settings)
    before = len(rows(run, "episodes"))
    marl.resume(run, steps=300, quiet=True)
    assert len(rows(run, "episodes")) > before
    assert_replayed(run, count=12)
    assert_replayed(run, "evaluation")


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        ("marl/junction-v0", {"algo": "maddpg", "warmup": 20, "update_every": 30}),
        ("marl/issues-v0", {"opponent": {"second": ["random", "marl.tasks.bargaining.tactics:ByTime"]}}),
        long("classic/tictactoe-v3", {"opponent": {"player_2": "random"}, "teams": "each"}),
        long("marl/paths-v0", {"env_kwargs": {"agents": 6, "steps": 12}}),
        long("marl/coins-v0", {"payments": 1}),
        long([RELAY, RELAY], {"env_kwargs": [{"max_cycles": 3}, {"max_cycles": 7}]}),
        long(RELAY, {"curriculum": [{"score": -99, "env_kwargs": {"max_cycles": 3}}], "eval_every": 40}),
    ],
)
def test_other_kinds_of_run_replay(train, env, settings):
    run = train(env, **BRIEF | {"steps": 200} | settings)
    assert_replayed(run, count=8)
    assert_replayed(run, "evaluation")


def test_the_log_has_each_episodes_seed_end_and_figures(train):
    run = train(Tolls, **BRIEF)
    row = rows(run, "episodes")[3]
    tolls = [int(scene.actions[1, 0]) for scene in list(rerun(run, 3, env=(Tolls,)).scenes(False))[1:]]
    assert row["end"] == "mixed" and row["info"].keys() == {"toll", "clock"}
    assert row["info"]["clock"] == {"sum": 21, "mean": 3.5, "final": 6}
    expected = {"sum": (21 + sum(tolls)) / 2, "mean": (21 + sum(tolls)) / 12, "final": (6 + tolls[-1]) / 2}
    assert row["info"]["toll"] == pytest.approx(expected)

    env = Tolls()
    env.reset(seed=row["seed"])
    paid = [env.step({"a": 0, "b": toll})[1]["b"] for toll in tolls]
    assert sum(paid) == pytest.approx(row["returns"]["b"])


@pytest.mark.parametrize(("unseeded", "pays_noise"), [(0, False), (4, False), (3, True)])
def test_it_says_at_which_step_an_environment_fails_to_repeat_itself(train, tmp_path, unseeded, pays_noise):
    run = train(Tolls, env_kwargs={"unseeded": unseeded, "pays_noise": pays_noise}, **BRIEF)
    steps = []
    for number in range(5):  # one check in 256 passes by chance
        with pytest.raises(Parted, match="parts from the recording at step") as caught:
            marl.replay(run, number, env=Tolls, out=tmp_path / "a.gif")
        steps.append(caught.value.step)
    assert min(steps) == unseeded and not (tmp_path / "a.gif").exists()


def test_a_check_notices_a_move_on_a_grid_and_ignores_the_other_copies():
    grids = np.eye(400, dtype=np.float32).reshape(400, 1, 400)
    checks = check_of([grids])
    assert np.mean(checks[1:] == checks[:-1]) < 0.02
    assert check_of([grids[7:8]])[0] == checks[7]


def test_the_negotiation_is_that_which_took_place(train):
    """With so much loss, and weights that have changed since, no other would do."""
    batches = []

    class Keeping(marl.Callback):
        def on_rollout_end(self, training, rollout):
            batches.append(rollout.trajectory.numpy())

    run = train(
        RELAY, **BRIEF | {"copies": 1, "rollout_steps": 4}, fragments=True, drop_rate=0.5, callbacks=[Keeping()]
    )
    commits = np.concatenate([batch.commits for batch in batches])[20:30]
    delivered = np.concatenate([batch.noise.delivered for batch in batches])[20:30]
    for scene, commit, arrived in zip(list(rerun(run, 2).scenes(False))[1:], commits, delivered, strict=True):
        proposed = [own["proposals"][-1] for own in scene.trace.values()]
        np.testing.assert_allclose(proposed, np.tanh(commit), atol=1e-3)
        assert [len(lost) for lost in scene.trace["agent_1"]["lost"]] == (~arrived[1]).sum(1).tolist()


@pytest.fixture(scope="module")
def relay(tmp_path_factory):
    return marl.train(RELAY, **BRIEF, quiet=True, out=tmp_path_factory.mktemp("replay") / "run")


@pytest.fixture
def own(relay, tmp_path):
    return shutil.copytree(relay.path, tmp_path / "own")


@pytest.mark.slow
def test_the_command_draws_the_start_and_every_step(relay, tmp_path, capsys):
    assert main(["replay", str(relay.path), "5", "--out", str(tmp_path / "a.gif"), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["return"] == pytest.approx(rows(relay, "episodes")[5]["return"])
    assert Image.open(tmp_path / "a.gif").n_frames == 11
    assert b"ftyp" in open(marl.replay(relay, "eval-0", out=tmp_path / "a.mp4")["file"], "rb").read(16)  # noqa: SIM115


def test_a_fast_environment_loses_no_frame_and_one_that_cannot_draw_shows_its_rounds(train, monkeypatch, capsys):
    monkeypatch.setitem(Tolls.metadata, "render_fps", 100)
    result = marl.replay(train(Tolls, **BRIEF), 1, env=Tolls)
    assert Image.open(result["file"]).n_frames == 7 and "only the negotiation" in capsys.readouterr().err


@pytest.mark.slow
def test_a_runs_gifs_include_its_best_and_its_worst_episode(relay):
    ranked = sorted(rows(relay, "episodes"), key=lambda row: row["return"])
    gifs = {gif.prefix: gif.episode for gif in list_gifs(relay.path)}
    assert (gifs["lowest_"], gifs["highest_"]) == (ranked[0]["episode"], ranked[-1]["episode"])


@pytest.mark.slow
def test_a_checkpoint_plays_the_seed_of_an_episode(relay):
    seed = rows(relay, "episodes")[2]["seed"]
    anew = list(played_anew(theatre_of(relay.path, ReplayOptions()), "best", seed).scenes(False))
    recorded = list(rerun(relay, 2).scenes(False))
    np.testing.assert_array_equal(anew[1].before.leaves[0], recorded[1].before.leaves[0])
    assert anew[1].trace and (anew[1].actions != recorded[1].actions).all()


@pytest.mark.slow
def test_what_cannot_be_played_is_refused_with_the_reason(own):
    for episode, reason in ((99, "has no episode 99"), ("last", "is a number"), (-1, "is a number")):
        with pytest.raises(marl.UsageError, match=reason):
            marl.replay(own, episode)
    with pytest.raises(marl.UsageError, match=r"\.gif or an \.mp4"):
        marl.replay(own, 0, out=own / "config.toml")

    logged = rows(own, "episodes")
    logged[0]["returns"]["agent_0"] += 0.01
    (own / "episodes.jsonl").write_text("".join(json.dumps(row) + "\n" for row in logged))
    with pytest.raises(marl.RunError, match="at step 10, with other returns than those in the log"):
        marl.replay(own, 0)

    path = Shelf(own).files("training")[0]
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(marl.UsageError, match="is damaged"):
        marl.replay(own, 1)
    path.unlink()
    with pytest.raises(marl.UsageError, match="has no recording of it"):
        marl.replay(own, 1)


def test_an_older_run_says_why_its_episodes_cannot_be_played():
    with pytest.raises(marl.UsageError, match="began under an earlier release"):
        marl.replay(next((ROOT / "tests/fixtures").rglob("episodes.jsonl")).parent, 0)


def test_past_the_cap_it_keeps_the_best_the_worst_and_an_even_sample(train, capsys):
    run = train(RELAY, **BRIEF | {"steps": 2000, "copies": 20, "rollout_steps": 400}, record_megabytes=0.12)
    shelf, logged = Shelf(run.path), rows(run, "episodes")
    assert shelf.size() <= 120_000 and shelf.every > 1 and "an even sample" in capsys.readouterr().err
    kept = np.array(shelf.has("training", list(range(len(logged)))))
    returns = [row["return"] for row in logged]
    assert kept[:: shelf.every].all() and kept[[np.argmin(returns), np.argmax(returns)]].all() and not kept.all()
    assert marl.replay(run, int(np.argmin(returns)))["return"] == pytest.approx(min(returns))
    with pytest.raises(marl.UsageError, match=f"is gone.*multiples of {shelf.every}"):
        marl.replay(run, int(kept.argmin()))


def test_recording_changes_nothing_else(train):
    on, off = (train(RELAY, **BRIEF, record_megabytes=size) for size in (100, 0))
    assert rows(on, "episodes") == rows(off, "episodes") and not (off.path / "episodes").exists()
    with pytest.raises(marl.UsageError, match="--record-megabytes 0"):
        marl.replay(off, 0)


def test_a_resume_from_an_earlier_checkpoint_replaces_the_later_recordings(train):
    run = train("CartPole-v1", **BRIEF | {"steps": 300}, checkpoint_seconds=0)
    for path in sorted(run.path.glob("checkpoints/step_*.safetensors"))[-2:]:
        path.unlink()
    marl.resume(run, quiet=True)
    assert_replayed(run, count=40)


@pytest.mark.parametrize("values", [[0, 1, 7], [0, 300, -5], [0.1, -0.0, 3e38], [0.0625, -1, -0.0]])
def test_a_file_gives_back_every_bit_of_the_actions(tmp_path, values):
    lengths = np.array([3, 0, 5, 1])
    actions = np.random.default_rng(0).choice(np.float32(values), (9, 1, 2))
    blank, checks = np.zeros(4, int), np.arange(9, dtype=np.uint8)
    shelf = Shelf(tmp_path)
    shelf.add("training", Tapes(np.arange(4), blank, blank, lengths, blank, np.full(4, None), actions, checks))
    assert shelf.find("training", 2).actions.tobytes() == actions[3:8].tobytes()
    assert shelf.has("training", [0, 1, 2, 4]) == [True, False, True, False]
