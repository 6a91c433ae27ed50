"""The built-in environments on a GPU, against themselves on the CPU."""

import importlib.util
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch

from marl.batches import as_tensors, in_numpy, leaves_of
from marl.envs.batched import BatchOptions
from marl.envs.builtins import GAMES, STOCK
from marl.envs.device import DeviceEnv, DeviceStreams
from marl.envs.registry import build
from marl.envs.streams import Streams
from marl.tasks.walker import ptx
from tests.helpers import long

MULTIWALKER = "marl/multiwalker-v0"


def in_step(gpu, name, kwargs, copies, steps, compare, **options):
    """Both take the same random actions, in random subsets of the copies. Returns the episodes that ended."""
    host, twin = (build(name, kwargs, BatchOptions(copies, 3, **options)) for _ in range(2))
    there, rng, layout = DeviceEnv(twin, gpu.device), np.random.default_rng(0), host.spec.layout
    ended, episodes = np.ones(copies, bool), -copies
    for _ in range(steps):
        which, encoded = rng.random(copies) < 0.9, rng.uniform(-1, 1, (*host._alive.shape, layout.width)).astype("f")
        which[0] = True
        given = as_tensors((ended, which, encoded), gpu.device)
        with gpu.sealed():
            found = there.begin(given[0]).map(torch.clone), there.advance(given[1], there.in_units(given[2]))
        expected = [host.begin(ended.nonzero()[0])] if ended.any() else []
        expected.append(host.advance(which.nonzero()[0], layout.to_flat(encoded[which])))
        chosen = [in_numpy(found[0])[ended]] * int(ended.any()) + [in_numpy(found[1])[which]]
        for own, other in zip(leaves_of(chosen), leaves_of(expected), strict=True):
            if own is not None or other is not None:
                compare(own, other)
        episodes, ended = episodes + ended.sum(), which & in_numpy(found[1].ended)
    state = there.state_dict()
    for part, array in host.state_dict().items():
        assert state[part].dtype == array.dtype
        compare(state[part], array)
    return episodes


def nearly(own, other):
    assert own.shape == other.shape
    np.testing.assert_allclose(own, other, atol=1e-5) if own.dtype.kind == "f" else np.testing.assert_equal(own, other)


def to_the_bit(own, other):
    assert (own.dtype, own.shape, own.tobytes()) == (other.dtype, other.shape, other.tobytes())


def test_streams_give_the_same_numbers_in_signed_arithmetic():
    seeds, host = np.array([0, 1, 2**31 - 1, 2**62]), Streams(4)
    there = DeviceStreams(torch.zeros(4, dtype=torch.int64))
    host.seed(np.arange(4), seeds), there.seed(slice(None), torch.as_tensor(seeds))
    for count in (1, 50):
        to_the_bit(there.uniform(slice(None), count).numpy(), host.uniform(np.arange(4), count))


@pytest.mark.parametrize(
    ("name", "kwargs"),
    [
        *((name, {}) for name in GAMES),
        ("marl/relay-v0", {"hold": True, "chance": 0.5}),
        ("marl/junction-v0", {"difficulty": "medium", "vision": 1, "n_agents": 3}),
        ("marl/hunt-v0", {"vision": 1, "n_agents": 1}),
    ],
)
def test_a_game_plays_as_on_the_cpu_and_reads_nothing_back(gpu, name, kwargs):
    assert in_step(gpu, name, kwargs, 16, 16, nearly, positions=True, state=True, episode_limit=12) >= 8


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "kwargs"),
    [
        (MULTIWALKER, {}),
        (MULTIWALKER, {"terminate_on_fall": False, "shared_reward": False, "max_cycles": 120, "terrain_length": 40}),
        long(MULTIWALKER, {"n_walkers": 5, "remove_on_fall": False}),
        *(long(name, {}) for name in STOCK if name != MULTIWALKER),
    ],
)
def test_one_lane_gives_the_bits_of_simd_over_whole_episodes_and_their_resets(gpu, name, kwargs):
    assert in_step(gpu, name, kwargs, 37, 220, to_the_bit) >= 20


@pytest.mark.slow
def test_walkers_show_their_positions_and_state_and_take_little_memory(gpu):
    in_step(gpu, MULTIWALKER, {}, 5, 5, nearly, positions=True, state=True)
    env = build(MULTIWALKER, {}, BatchOptions(64))
    DeviceEnv(env, gpu.device)
    assert env.engine.memory.nbytes / 64 < 72_000


@pytest.mark.slow
def test_the_ptx_calls_nothing_outside_and_leaves_the_driver_no_choice_of_rounding():
    code = ptx.ptx_for(3)
    arithmetic = set(re.findall(r"\b(?:add|sub|mul|div|rcp|sqrt|rsqrt|fma|mad)\.[\w.]*f(?:32|64)\b", code))
    assert len(arithmetic) >= 5 and all(
        re.fullmatch(r"(add|sub|mul|div|rcp|sqrt)\.rn\.f\d\d", each) for each in arithmetic
    )
    assert ".extern" not in code and code.count(".entry") == 1


def find_ptxas():
    """On the path, or from one of NVIDIA's wheels."""
    wheels = getattr(importlib.util.find_spec("nvidia"), "submodule_search_locations", [])
    return shutil.which("ptxas") or next((each for folder in wheels for each in Path(folder).glob("*/bin/ptxas")), None)


@pytest.mark.slow
@pytest.mark.skipif(find_ptxas() is None, reason="there is no ptxas")
def test_the_ptx_assembles(tmp_path):
    (tmp_path / "walkers.ptx").write_text(ptx.ptx_for(3))
    command = [find_ptxas(), "-arch=sm_90", "-v", "walkers.ptx"]
    report = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert report.returncode == 0 and "registers" in report.stderr, report.stderr
