import contextlib
import gc
import itertools
import os
from types import SimpleNamespace

for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
    os.environ[name] = "1"

gc.set_threshold(50_000)  # by default, much of a short test goes into searching the imports for garbage

import pytest  # noqa: E402
import torch  # noqa: E402

import marl  # noqa: E402
from tests.forks import forked_command, forked_worker  # noqa: E402
from tests.helpers import UNLESS_GIVEN  # noqa: E402

FURTHER_SEEDS = (5, 6)


def repeats_a_long_test(item):
    """A further seed brings a `long` mark of its own, so a second mark shows a test that is long on any seed."""
    seed = item.callspec.params.get("seed") if hasattr(item, "callspec") else None
    return seed in FURTHER_SEEDS and len(list(item.iter_markers("long"))) > 1


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A test that is long anyway keeps to one seed. One that trains a run is slow, unless it says otherwise."""
    items[:] = [item for item in items if not repeats_a_long_test(item)]
    for item in items:
        if "train" in item.fixturenames and not item.get_closest_marker("smoke"):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True)
def seeded_torch():
    torch.set_num_threads(1)
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def gpu_only_if_asked_for(request, monkeypatch):
    """Or every run would remark that it leaves one unused."""
    if "gpu" not in request.fixturenames and torch.cuda.is_available():
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.fixture(autouse=True)
def charts_only_if_asked_for(request, monkeypatch):
    """Drawing those of its report would take longer than most tests' runs."""
    if not request.node.get_closest_marker("charts"):
        monkeypatch.setattr("marl.viz.charts.Chart.svg", lambda chart: "")


@pytest.fixture
def new_interpreters():
    """Workers and a sweep's runs start as they do for users."""


@pytest.fixture(autouse=True)
def forked_unless_asked(request, monkeypatch):
    if "new_interpreters" not in request.fixturenames:
        monkeypatch.setattr("marl.rollout.workers._spawn", forked_worker)
        monkeypatch.setattr("marl.runs.job.subprocess", SimpleNamespace(Popen=forked_command, DEVNULL=None))


@pytest.fixture(params=["meta", "cuda"])
def gpu(request, monkeypatch):
    """The stand-in, and CUDA too where there is one. Either collects, however few the copies."""
    from tests.standin import Real, standing_in

    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    monkeypatch.setattr("marl.training.hardware.MANY_COPIES", 1)
    with standing_in(monkeypatch) if request.param == "meta" else contextlib.nullcontext(Real()) as device:
        yield device


@pytest.fixture
def standin(monkeypatch):
    from tests.standin import standing_in

    monkeypatch.setattr("marl.training.hardware.MANY_COPIES", 1)
    with standing_in(monkeypatch) as device:
        yield device


@pytest.fixture(
    params=[0, *(pytest.param(seed, marks=pytest.mark.long) for seed in FURTHER_SEEDS)], ids="seed{}".format
)
def seed(request):
    """For a test that learns a known answer. `make long` tries it on further seeds."""
    return request.param


@pytest.fixture
def learning_unpaid(monkeypatch):
    """For runs too brief to find a reward, which must still show that their policy can be updated."""
    monkeypatch.setattr("marl.algorithms.PPO._waits_for_a_reward", lambda learner, rewards, ended: False)


@pytest.fixture
def maddpg_unless_named(monkeypatch):
    """For tests that look into a replay, or count on batches of one episode."""
    monkeypatch.setitem(UNLESS_GIVEN, "algo", "maddpg")


@pytest.fixture
def train(request, tmp_path):
    """marl.train into a new folder, quietly and without GIFs unless asked, and with the test's `seed` if it has one."""
    numbers = itertools.count()
    usual = {"quiet": True, "gifs": False}
    if "seed" in request.fixturenames:
        usual["seed"] = request.getfixturevalue("seed")

    def run(env, **settings):
        named = {} if "config" in settings else UNLESS_GIVEN
        return marl.train(env, **{"out": tmp_path / f"run{next(numbers)}", **usual, **named, **settings})

    return run
