"""Collecting on a GPU, against the CPU's collector."""

import functools
import io
import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch
from gymnasium import spaces
from PIL import Image

import marl
from marl.batches import PLAIN, in_numpy, leaves_of
from marl.experiments import walker_ddpg, walker_ppo
from marl.rollout.collector import CollectRequest
from marl.rollout.device import DeviceArena
from marl.rollout.pool import LocalPool
from marl.rollout.recorder import Recorder
from marl.tasks.games.guessing import Relay
from marl.training.configuring import exploration_of, saved_config
from marl.training.notices import UNUSED_GPU
from tests.helpers import BRIEF, Rig

pytestmark = pytest.mark.filterwarnings("ignore:.*to a meta parameter")

GAME, WALKERS = "marl/relay-v0", "marl/multiwalker-v0"
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def on_both(gpu, env, **settings):
    """A rig, and a function that collects as its `collect` does."""
    rig = Rig(env, **{"algo": "ppo", "copies": 5, "hidden": 16, "gifs": False} | settings)
    pool = LocalPool(rig.spec, rig.config, functools.partial(exploration_of, rig.config), device=gpu.device)
    return rig, pool


def assert_alike(here, there):
    assert (here.steps, here.cut_short) == (there.steps, there.cut_short)
    parts = [(each.trajectory, each.next_inputs, replace(each.episodes, clips=None)) for each in (here, there)]
    for own, other in zip(*map(leaves_of, in_numpy(parts)), strict=True):
        if type(own) not in PLAIN:
            assert (own.shape, own.dtype) == (other.shape, other.dtype)
            np.testing.assert_allclose(own, other, atol=1e-3)


CASES = [
    (GAME, {"action_repeat": 3, "history": 2, "reward_split": 0.5, "observation_bonus": {"0": 2.0}}),
    (GAME, {"memory": "gru", "delay": 1, "drop_rate": 0.3, "talk_cost": 0.1, "episode_limit": 4}),
    # Cars are often equally far away, and each device may then choose another as the nearest.
    ("marl/junction-v0", {"topology": "nearest:9", "action_repeat": 2, "env_kwargs": {"max_cycles": 9}}),
    ("marl/bargain-v0", {"history": 2}),
    ("marl/hunt-v0", {"algo": "qmix", "env_kwargs": {"n_agents": 1, "max_cycles": 6}}),
    slow(WALKERS, {"action_repeat": 2, "observation_bonus": "marl.tasks.gait:running_form", "episode_limit": 5}),
]


@pytest.mark.parametrize(("env", "settings"), CASES)
def test_it_collects_what_the_cpu_does(gpu, capsys, env, settings):
    rig, pool = on_both(gpu, env, **settings)
    if env == WALKERS:  # a contact magnifies the network's rounding, so only the dice may move them
        for parameter in rig.actor.parameters():
            torch.nn.init.zeros_(parameter)
    # Whole episodes come last: a GPU may draw for a few decisions in which nobody plays.
    for request in (
        CollectRequest(33, False, random_steps=12),
        CollectRequest(20, True, most_steps=22),
        CollectRequest(25, True),
    ):
        here, there = (each.collect(rig.actor.weights(), request) for each in (rig.pool, pool))
        assert there.trajectory.rewards.device.type == gpu.name and type(there.observations) is np.ndarray
        assert_alike(here, there)
        if request.whole_episodes and not here.cut_short:
            break
    assert not capsys.readouterr().err.count("slower")


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        *CASES,
        (GAME, {"distribution": "beta"}),
        (GAME, {"algo": "ddpg", "noise": "ou"}),
        (GAME, {"algo": "sac", "gifs": True}),
    ],
)
def test_a_decision_is_two_graphs_reads_nothing_back_and_keeps_its_shapes(standin, env, settings):
    (collector,), launched = on_both(standin, env, **settings)[1]._collectors, []
    playing, wanted = collector._everyone, collector._numbers.new_full((), 10**6)
    recorder = Recorder(collector._step, collector._numbers, None)
    with torch.no_grad():
        for _ in range(2):  # in which the graphs are checked
            collector.play_a_decision(playing, wanted, False, recorder)
        replays = standin.replays
        for _ in range(7):  # past the end of an episode
            standin.launched = []
            with standin.sealed():
                collector.play_a_decision(playing, wanted, False, recorder)
            launched.append(standin.launched)
    assert standin.replays == replays + 14 and all(each == launched[0] for each in launched)


def test_a_batch_reads_back_as_often_however_long_it_is(standin):
    rig, pool = on_both(standin, GAME)
    readings = []
    for steps in (10, 20, 150):
        before = standin.readings
        pool.collect(rig.actor.weights(), CollectRequest(steps, False))
        readings.append(standin.readings - before)
    assert readings[1] == readings[2]


def test_a_restart_frees_the_old_collector_and_noise_starts_at_its_full_deviation(gpu):
    pool = on_both(gpu, GAME, algo="ddpg", noise="ou", copies=200)[1]
    old = weakref.ref(pool._collectors[0])
    pool.restart({}, 1)
    assert old() is None and pool._collectors[0].exploration._noise.std() == pytest.approx(1, abs=0.1)


def pixels(film):
    return np.array([Image.open(io.BytesIO(frame)).convert("RGB") for frame in film.drawn().frames])


@pytest.mark.parametrize("env", [GAME, slow(WALKERS)])
def test_the_first_copy_is_filmed_as_the_cpu_would_film_it(gpu, env):
    rig, pool = on_both(gpu, env, gifs=True, gif_every=10, action_repeat=2, episode_limit=3)
    here, there = (each.collect(rig.actor.weights(), CollectRequest(60, False)) for each in (rig.pool, pool))
    filmed = [np.flatnonzero(each.episodes.clips).tolist() for each in (here, there)]
    assert filmed == [[0, 10], [0, 10]] and there.filming_seconds > 0
    for own, other in zip(here.episodes.clips[[0, 10]], there.episodes.clips[[0, 10]], strict=True):
        own, other = (pixels(film) for film in (own, other))
        assert (own != other).mean() < 1e-3 < (own[0] != own[-1]).mean()


@pytest.mark.parametrize(
    ("broken", "cause"), [("policy", "The policy proposed a NaN"), ("env", "environment gave a NaN")]
)
def test_a_nan_is_reported_with_its_batch(gpu, broken, cause):
    rig, pool = on_both(gpu, GAME)
    weights = rig.actor.weights()
    if broken == "policy":
        weights = {name: each * np.nan if "network" in name else each for name, each in weights.items()}
    else:
        pool._collectors[0].arena.env.state["secrets"][3].fill_(np.nan)
    with pytest.raises(marl.RunError, match=cause):
        pool.collect(weights, CollectRequest(20, False))


def test_an_environment_that_disagrees_there_is_collected_on_the_cpu(standin, monkeypatch, capsys):
    monkeypatch.setattr(Relay, "target", lambda game, secrets: secrets[..., :1] + 0.01 * (game.xp is torch))
    rig, pool = on_both(standin, GAME)
    assert_alike(rig.collect(), pool.collect(rig.actor.weights(), CollectRequest(1, True)))
    assert capsys.readouterr().err.count("runs slower, on the CPU: RunError: a step there gives another result") == 1


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["does nothing", "CUDA_ERROR_LAUNCH_FAILED", "needs an extra"])
def test_so_is_the_simulator_whatever_goes_wrong_with_its_driver(standin, monkeypatch, capsys, fault):
    status = type("Status", (int,), {"name": fault})(fault != "does nothing")
    monkeypatch.setattr("tests.standin.Driver.cuLaunchKernel", lambda *arguments: (status,))
    if fault == "needs an extra":
        monkeypatch.setattr(
            "marl.tasks.walker.cuda.require_extra", lambda *names: marl.errors.require_extra("cuda", "It", "none")
        )
    rig, pool = on_both(standin, WALKERS, episode_limit=3)
    assert_alike(rig.collect(), pool.collect(rig.actor.weights(), CollectRequest(1, True)))
    said = capsys.readouterr().err
    assert "runs slower, on the CPU" in said and fault.replace("does nothing", "another result") in said


class Drift(marl.VectorEnv):
    """Points on a line. A copy ends when one of them is far out."""

    possible_agents = ("a", "b")

    def __init__(self, device="cpu"):
        self.device = device

    def setup(self, copies):
        self.places = torch.zeros(copies, 2, 1, device=self.device)

    def observation_space(self, agent):
        return spaces.Box(-9, 9, (1,))

    def action_space(self, agent):
        return spaces.Box(-1, 1, (1,))

    def reset(self, copies, seeds):
        self.places[copies] = torch.as_tensor(seeds % 7 / 10, device=self.device).float()[:, None, None]
        return self.places, {}

    def step(self, actions):
        self.places = self.places + 0.3 + torch.stack([actions["a"], actions["b"]], 1)
        far = self.places[..., 0].abs().amax(1) > 1.5
        return dict(zip("ab", self.places.unbind(1), strict=True)), -self.places[..., 0].square(), far, False, {}


def test_a_users_torch_environment_is_given_the_device_and_its_observations_stay_there(gpu):
    rig, pool = on_both(gpu, Drift)
    env = pool._collectors[0].arena.env
    assert env.begin(np.arange(0)).leaves[0].device.type == gpu.name
    for request in (CollectRequest(33, False), CollectRequest(20, True), CollectRequest(9, False)):
        here, there = (each.collect(rig.actor.weights(), request) for each in (rig.pool, pool))
        assert there.trajectory.rewards.device.type == gpu.name and len(there.episodes.lengths) + request.steps > 9
        assert_alike(here, there)
    env._env.places[2].fill_(np.inf)
    with pytest.raises(marl.RunError, match="gave inf in the observation of a"):
        pool.collect(rig.actor.weights(), request)


@pytest.mark.slow
def test_so_is_vmas(gpu):
    rig, pool = on_both(gpu, "vmas/navigation", env_kwargs={"n_agents": 2, "collisions": False, "max_steps": 2})
    rollout = pool.collect(rig.actor.weights(), CollectRequest(15, False))
    assert rollout.trajectory.rewards.device.type == gpu.name and rollout.episodes.lengths.tolist() == [2] * 5


class Collectors(marl.Callback):
    def on_start(self, training):
        self.kinds = {type(each.arena) for each in getattr(training.pool, "_collectors", [])}


def test_a_gpu_collects_only_where_there_are_many_copies(train, standin, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    for module in ("hardware", "notices"):
        monkeypatch.setattr(f"marl.training.{module}.MANY_COPIES", 4)
    for device, copies, remark in (("meta", 4, None), ("meta", 3, "The GPU only learns"), ("cpu", 4, UNUSED_GPU)):
        train(GAME, **BRIEF | {"steps": 8, "copies": copies}, device=device, callbacks=[seen := Collectors()])
        said = capsys.readouterr().err
        assert (seen.kinds == {DeviceArena}) == (remark is None)
        assert remark in said if remark else "GPU" not in said


@pytest.mark.slow
@pytest.mark.parametrize("preset", [walker_ppo, walker_ddpg])
def test_a_preset_takes_thousands_of_copies_and_its_run_leaves_gifs(gpu, monkeypatch, tmp_path, capsys, preset):
    flags = f"--device {gpu.name} --steps 48 --rollout-steps 16 --minibatches 2 --warmup 16 --update-every 16 --quiet"
    flags += " --update-ratio 0.1 --batch-size 8 --episode-limit 4 --eval-episodes 1 --eval-every 1000 --gif-every 1000"
    assert preset.main([*flags.split(), "--copies=4", f"--out={tmp_path}"]) == 0
    assert saved_config(tmp_path).workers == 0 and list(tmp_path.glob("gifs/ep*.gif"))
    assert "slower" not in capsys.readouterr().err
    started = []
    monkeypatch.setattr("marl.training.run.start", lambda config, name: started.append((config.workers, config.copies)))
    for more in ([], ["--workers=2"]):
        preset.main([f"--device={gpu.name}", *more])
    assert started[0][0] == 0 and started[0][1] >= 4096 and started[1][1] <= 128
