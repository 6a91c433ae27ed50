import numpy as np
import onnxruntime
import pettingzoo
import pytest
from gymnasium import spaces

import marl
from marl.cli import main
from marl.envs.actions import to_flat
from tests.helpers import BRIEF, ROOT, long
from tests.policy.test_encoders import Seeing
from tests.policy.test_pictures import Watching
from tests.stage import COMINGS_AND_GOINGS, Stage

pytestmark = pytest.mark.slow

UNLIKE = {
    "a": spaces.Box(2, 5, (3,)),
    "b": spaces.Tuple([spaces.Discrete(3, start=-1), spaces.Box(-1, 0, (1,))]),
    "c": spaces.MultiDiscrete([2, 4]),
    "d": spaces.Box(2, 5, (3,)),
}
LONG = {"a": (0, 9, "terminated"), "b": (0, 30, "truncated"), "c": (4, 30, "truncated")}
CASES = {
    "walkers": (lambda: pettingzoo.make("parallel", "marl/multiwalker-v0"), {"action_repeat": 2}),
    "unlike agents": (lambda: Stage(COMINGS_AND_GOINGS, UNLIKE), {"history": 3, "reward_split": 0.5}),
    "masks": (lambda: Stage(LONG, spaces.Discrete(6), "info"), {"topology": "nearest:1", "action_repeat": 3}),
    "gru": (lambda: Stage(LONG), {"memory": "gru", "history": 0, "action_repeat": 2, "algo": "ppo"}),
    "no rewards": (lambda: Stage(LONG), {"memory": "gru", "history_rewards": False, "share_parameters": False}),
    "encoder": (Seeing, {"encoder": "tests.policy.test_encoders:Encoder", "history": 2}),
    "pictures": (
        lambda: Watching(COMINGS_AND_GOINGS),
        {"memory": "attention", "history": 2, "share_observations": True, "rounds": 1},
    ),
    "whole numbers": (lambda: Stage(LONG, spaces.Box(-400, 900, (2,), np.int32)), {}),
    "silent": (Stage, {"rounds": 0, "history": 0}),
}
FURTHER = ("masks", "gru", "walkers", "no rewards", "encoder", "silent", "whole numbers")


def largest_difference(run, path, env, own, remember=True):
    policy, session = marl.load_policy(run, **own), onnxruntime.InferenceSession(path)
    inputs = {
        each.name: np.zeros(each.shape, bool if "bool" in each.type else np.float32) for each in session.get_inputs()
    }
    (observations, infos), rewards, differences = env.reset(seed=0), {}, []
    while env.agents:
        for index, agent in enumerate(env.possible_agents):
            inputs["alive"][index], inputs["rewards"][index] = agent in env.agents, rewards.get(agent, 0)
            space = env.observation_space(agent)
            space = spaces.Dict(sorted(space.items())) if isinstance(space, spaces.Dict) else space
            seen = spaces.flatten(space, observations[agent]) if agent in observations else []
            inputs["observations"][index] = np.pad(seen, (0, inputs["observations"].shape[1] - len(seen)))
            if "masks" in inputs:
                inputs["masks"][index] = infos.get(agent, {}).get("action_mask", True)
            if "positions" in inputs:
                inputs["positions"][index] = infos.get(agent, {}).get("position", 0)
        flat, memory = session.run(["actions", "next_memory"], inputs)
        inputs["memory"] = memory * remember
        actions = policy.act(observations, rewards, infos=infos, agents=env.agents)
        for agent, action in actions.items():
            expected = to_flat(env.action_space(agent), action)
            differences.append(np.abs(flat[env.possible_agents.index(agent), : len(expected)] - expected).max())
        observations, rewards, _, _, infos = env.step(actions)
    return max(differences)


@pytest.mark.parametrize("case", [long(case) if case in FURTHER else case for case in CASES])
def test_onnxruntime_acts_as_the_policy_does_over_an_episode(train, tmp_path, case):
    (make, settings), path = CASES[case], tmp_path / "policy.onnx"
    run = train(make, **BRIEF, **settings, policy_lr=0.01)
    own = {role: settings[role] for role in settings.keys() & {"encoder"}}
    assert main(["export", str(run.path), str(path), *(f"--{role}={name}" for role, name in own.items())]) == 0
    assert largest_difference(run, path, make(), own) < 1e-4 and str(ROOT).encode() not in path.read_bytes()
    assert (largest_difference(run, path, make(), own, remember=False) > 1e-3) == (case != "silent")


def test_its_inputs_are_those_of_the_release_that_wrote_the_run(tmp_path):
    assert main(["export", str(ROOT / "tests/fixtures/format_1_masks"), str(tmp_path / "a.onnx")]) == 0
    inputs = [(each.name, each.shape) for each in onnxruntime.InferenceSession(tmp_path / "a.onnx").get_inputs()]
    assert inputs == [
        *[("observations", [4, 3]), ("rewards", [4]), ("alive", [4])],
        *[("memory", [4, 21]), ("masks", [4, 1, 6]), ("positions", [4, 2])],
    ]


def test_a_file_that_is_not_onnx_is_never_overwritten(train, capsys):
    run = train(Stage, **BRIEF)
    before = (config := run.path / "config.toml").read_bytes()
    for flags in ([], ["--agent", "a"]):
        assert main(["export", str(run.path), str(config), *flags]) == 2
    assert "config.toml.onnx" in capsys.readouterr().err and config.read_bytes() == before


def test_a_missing_extra_gives_the_install_command(monkeypatch, capsys):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    assert main(["export", "run", "a.onnx"]) == 2 and 'pip install "marl-negotiate[onnx]"' in capsys.readouterr().err
