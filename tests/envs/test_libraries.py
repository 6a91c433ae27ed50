"""Other people's environments, as they come, and ours under other people's wrappers."""

import functools
import gc
import os
import pickle
import re
import shlex
from types import SimpleNamespace

import numpy as np
import pettingzoo
import pytest
from gymnasium.utils.env_checker import data_equivalence

import marl
from marl import UsageError
from marl.cli import main
from marl.config.layers import flag
from marl.envs import headless
from marl.envs.builtins import BUILTINS, LIBRARIES
from marl.envs.registry import _factory
from tests.helpers import ALGORITHMS, BRIEF, ROOT, long, python, rows
from tests.stage import Stage

LIMIT = 12
QUICK = BRIEF | {"steps": 40, "warmup": 10, "rollout_steps": 12, "episode_limit": LIMIT, "eval_episodes": 1}
CARS = {"controlled_vehicles": 2, "vehicles_count": 5}
CARS["action"] = {"type": "MultiAgentAction", "action_config": {"type": "DiscreteMetaAction"}}
CARS["observation"] = {"type": "MultiAgentObservation", "observation_config": {"type": "Kinematics"}}
CAMERA = {"type": "GrayscaleObservation", "observation_shape": (32, 16), "stack_size": 2, "weights": [0.3, 0.6, 0.1]}
GYMNASIUM = {
    "lbforaging:Foraging-8x8-2p-2f-v3": {},
    "lbforaging:Foraging-5x5-2p-1f-v3": {"env_kwargs": {"max_food_level": 1, "penalty": 0.1}},
    "rware:rware-tiny-2ag-v2": {},
    "highway_env:intersection-multi-agent-v1": {},
    "highway_env:highway-fast-v0": {"env_kwargs": {"config": CARS}, "env_agents": "several"},
}
CHEETAH = "gymnasium_robotics.envs.multiagent_mujoco.mamujoco_v1:parallel_env"


def taping(factory, tape):
    """Each episode's seed and actions, as the environment got them."""

    def make(**kwargs):
        env = factory(**kwargs)
        reset, step, episode = env.reset, env.step, []

        def noting_reset(seed=None, **rest):
            nonlocal episode
            tape.append(episode := [seed])
            return reset(seed=seed, **rest)

        env.reset, env.step = noting_reset, lambda action: episode.append(action) or step(action)
        return env

    return make


def plain_returns(env, seed, *actions):
    """By agent, in a loop that knows nothing of marl."""
    env.reset(seed=seed)
    totals, playing = np.zeros(2), np.ones(2, bool)
    for action in actions:
        assert playing.any()
        outcome = [list(part.values()) if isinstance(part, dict) else part for part in env.step(action)[1:4]]
        totals += playing * np.array(outcome[0])
        playing &= ~np.logical_or(*outcome[1:])
    assert len(actions) == LIMIT or not playing.any()
    return totals


@pytest.mark.slow
@pytest.mark.parametrize("algo", [long("maddpg"), "mappo"])
@pytest.mark.parametrize("env", [long(env) if "intersection" in env else env for env in (*GYMNASIUM, CHEETAH)])
def test_returns_are_those_of_a_plain_loop(train, env, algo, monkeypatch, tmp_path, learning_unpaid):
    monkeypatch.chdir(tmp_path)  # MuJoCo writes its log there
    settings = GYMNASIUM.get(env, {"env_kwargs": {"scenario": "HalfCheetah", "agent_conf": "2x3"}})
    tape, factory = [], _factory(env)
    run = train(taping(factory, tape), **QUICK | {"copies": 1}, **settings, algo=algo, eval_deterministic=True)
    episodes = rows(run, "episodes")
    assert rows(run)[-1]["policy_updates"] and list(episodes[0]["returns"]) == ["agent_0", "agent_1"]
    plain = factory(**settings.get("env_kwargs", {}))
    # Two evaluations come last. Before them are the training episodes, and perhaps one that was never played.
    played = [episode for episode in tape[:-2] if len(episode) > 1][-len(episodes) :]
    for logged, episode in zip(episodes, played, strict=True):
        assert logged["length"] == len(episode) - 1
        np.testing.assert_allclose(list(logged["returns"].values()), plain_returns(plain, *episode), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("algo", ["maddpg", "mappo"])
def test_vmas_steps_all_its_copies_at_once_and_pays_what_a_plain_loop_is_paid(train, monkeypatch, algo):
    import vmas
    from vmas.simulator.environment import Environment

    tape, seed, step = [], Environment.seed, Environment.step
    with monkeypatch.context() as patch:
        patch.setattr(Environment, "seed", lambda self, number: tape.append([number]) or seed(self, number))
        patch.setattr(Environment, "step", lambda self, actions: tape[-1].append(actions) or step(self, actions))
        run = train(
            "vmas/navigation", **QUICK | {"copies": 4, "steps": 48}, algo=algo, env_kwargs={"shared_rew": False}
        )
    number, *actions = next(each for each in tape if len(each) > 1 and len(each[1]["agent_0"]) == 4)
    plain = vmas.make_env("navigation", 4, dict_spaces=True, shared_rew=False)
    plain.reset(seed=number)
    totals = sum(np.stack(list(plain.step(each)[1].values()), 1) for each in actions)
    logged = [list(episode["returns"].values()) for episode in rows(run, "episodes")]
    assert len(actions) == LIMIT and len(np.unique(totals)) == 16
    np.testing.assert_allclose(logged, totals, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "settings"),
    [
        ("vmas/balance", {"episode_limit": None, "steps": 400, "workers": 1}),  # its episodes end one by one
        ("vmas/navigation", {"env_kwargs": {"continuous_actions": False}, "topology": "nearest:1"}),
        ("envs/beacons.py:Beacons", {"gifs": True}),
    ],
)
def test_batched_environments_train(train, env, settings):
    run = train(env, **QUICK | settings, algo="mappo")
    assert rows(run)[-1]["policy_updates"] and bool(list(run.path.glob("gifs/*.gif"))) == ("gifs" in settings)


@pytest.mark.slow
def test_a_scenario_that_vmas_lacks_is_named():
    with pytest.raises(UsageError, match=r"no scenario balanse\. Did you mean balance"):
        marl.make_batched("vmas/balanse")


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [long(command) if package == "jaxmarl" or "intersection" in command else command for package, command in LIBRARIES],
    ids=[package for package, _ in LIBRARIES],
)
def test_each_command_that_envs_and_the_manual_show_trains(command, tmp_path, capsys):
    assert main(["envs"]) == 0 and command in capsys.readouterr().out
    assert f"`{command}`" in (ROOT / "docs/environments.md").read_text()
    small = {"steps": 4, "copies": 1, "episode_limit": 2, "eval_episodes": 1, "out": tmp_path}
    if command.startswith("marl.train("):
        eval(command, {"marl": SimpleNamespace(train=functools.partial(marl.train, **small, gifs=False))})
    else:
        assert (
            main([*shlex.split(command)[1:], *(f"{flag(name)}={each}" for name, each in small.items()), "--no-gifs"])
            == 0
        )
    assert (len(rows(tmp_path, "episodes")[0]["returns"]) == 1) == ("Grayscale" in command)


@pytest.mark.slow
@pytest.mark.parametrize("algo", ["maddpg", "mappo"])
def test_the_camera_of_highway_env_sees_the_road(train, monkeypatch, algo):
    monkeypatch.delenv("SDL_VIDEODRIVER", raising=False)
    settings = QUICK | {"copies": 1, "env_kwargs": {"config": {"observation": CAMERA, "vehicles_count": 5}}}
    run = train("highway_env:highway-fast-v0", **settings, algo=algo, save_observations=20)
    assert all(len(np.unique(each)) > 3 for each in np.load(run.path / "observations.npz")["observations"])


@pytest.mark.parametrize("own", [None, "offscreen", "dummy"])
def test_going_headless_leaves_the_users_variables_alone(monkeypatch, own):
    gc.collect()  # Environments that other tests left open hold the variables until they are collected.
    monkeypatch.delenv("SDL_VIDEODRIVER", raising=False)
    if own:
        monkeypatch.setenv("SDL_VIDEODRIVER", own)
    with marl.make_batched(Stage):
        assert os.environ["SDL_VIDEODRIVER"] == (own or "offscreen,dummy")
    assert os.environ.get("SDL_VIDEODRIVER") == own and not headless.is_held()


@pytest.mark.slow
def test_where_mujoco_cannot_draw_the_note_says_what_to_set(monkeypatch, tmp_path):
    for name in ("DISPLAY", "WAYLAND_DISPLAY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("MUJOCO_GL", "glfw")
    flags = ["--env=InvertedPendulum-v5", "--algo=ppo", "--steps=10", "--copies=1", "--eval-episodes=1"]
    done = python("-m", "marl", "train", *flags, f"--out={tmp_path}")
    assert done.returncode == 0 and "No GIFs" in done.stderr and "MUJOCO_GL=osmesa" in done.stderr


class OnceInAProcess(Stage):
    is_open = False

    def __init__(self):
        if OnceInAProcess.is_open:
            raise RuntimeError("the simulator is open already")
        super().__init__()
        OnceInAProcess.is_open = True

    def close(self):
        OnceInAProcess.is_open = False


ONCE = "tests.envs.test_libraries:OnceInAProcess"


@pytest.mark.slow
@pytest.mark.parametrize("algo", ALGORITHMS[1::2])
def test_a_simulator_that_opens_once_trains_and_is_evaluated(train, algo):
    run = train(ONCE, **BRIEF | {"copies": 1}, workers=1, algo=algo)
    assert run.mean_return == marl.evaluate(run, episodes=3)["mean_return"] == 216


def test_and_says_how_before_it_trains_if_more_copies_are_asked_for(train, tmp_path):
    with pytest.raises(UsageError, match=r"open already.*use --copies 1 --workers 1"):
        train(ONCE, **BRIEF)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [name for name in BUILTINS if not re.search("junction|bargain|assignment|paths|issues|no-deal", name)]
)
def test_ours_work_under_supersuit(name):
    """It takes only Boxes, and those who act at a reset to be everyone: so no claims, arrivals or turns."""
    import supersuit

    env = supersuit.black_death_v3(pettingzoo.make("parallel", name))
    env.reset(seed=0)
    for agent in env.agents:
        env.action_space(agent).seed(0)
    for _ in range(120):
        if not env.agents:
            env.reset()
        env.step({agent: env.action_space(agent).sample() for agent in env.agents})

    alike = pettingzoo.make("parallel", name)
    if re.search("/tag|speaker", name):  # their agents' spaces differ
        alike = supersuit.pad_action_space_v0(supersuit.pad_observations_v0(alike))
    one = supersuit.pettingzoo_env_to_vec_env_v1(alike)
    many = supersuit.concat_vec_envs_v1(one, 32)
    seen, rewards = many.reset()[0], many.step(np.stack([one.action_space.sample()] * many.num_envs))[1]
    has_no_chance = bool(re.search("dilemma|stag|goods|pollution|pennies|commons", name))
    assert (len(np.unique(np.hstack([seen.reshape(32, -1), rewards.reshape(32, -1)]), axis=0)) == 1) == has_no_chance


def test_a_finished_environment_takes_an_empty_step_and_a_seeded_copy_repeats():
    env = pettingzoo.make("parallel", "marl/rendezvous-v0", max_cycles=1)
    env.reset(seed=1)
    env.step(dict.fromkeys(env.agents, np.zeros(1)))
    assert env.step({}) == ({}, {}, {}, {}, {})
    assert data_equivalence(pickle.loads(pickle.dumps(env)).reset(), env.reset())
