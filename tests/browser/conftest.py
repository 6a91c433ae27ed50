import contextlib
import shutil
import threading

import pytest

import marl
from marl.browser.projector import Projector
from marl.browser.server import serving
from tests.helpers import BRIEF


@pytest.fixture(scope="session")
def relay(tmp_path_factory):
    """Sixty episodes of ten steps, on a radio that loses half."""
    settings = BRIEF | {"steps": 600, "rollout_steps": 100, "eval_every": 200, "drop_rate": 0.5, "gifs": False}
    return marl.train("marl/relay-v0", **settings, quiet=True, out=tmp_path_factory.mktemp("browser") / "relay").path


@pytest.fixture
def own(relay, tmp_path):
    return shutil.copytree(relay, tmp_path / "own")


@pytest.fixture
def serve():
    """Returns the address of a page on those runs."""
    with contextlib.ExitStack() as stack:

        def start(*folders):
            projector = Projector()
            (thread := threading.Thread(target=projector.work)).start()
            stack.callback(thread.join)
            stack.callback(projector.stop)
            return stack.enter_context(serving(folders, projector))

        yield start
