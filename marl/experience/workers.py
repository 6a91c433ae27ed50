"""A pool of subprocesses: the parent's side.

Workers are fresh interpreters that never import the user's main script. Factories reach them by value,
through cloudpickle, so lambdas, notebooks and scripts with no `__main__` guard all work.
"""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import Any

import cloudpickle
import numpy as np

from marl.config.settings import Config
from marl.envs.registry import export_registrations
from marl.envs.spec import EnvSpec
from marl.errors import RunError, UsageError, in_one_line
from marl.experience.collector import Order
from marl.experience.rollout import Rollout

START_SECONDS = 120  # on top of the timeout: importing torch and compiling the simulator take a while
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")

# Before anything can print, take the two pipes for ourselves and point stdout at stderr.
_BOOTSTRAP = """
import os, sys
inbox, outbox = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
os.dup2(2, 1)
sys.path[:] = sys.argv[1:]
from marl.experience.worker import serve
serve(inbox, outbox)
"""


class ProcessPool:
    def __init__(self, spec: EnvSpec, config: Config) -> None:
        self._timeout = config.worker_timeout
        registered = export_registrations()
        try:
            jobs = [
                pickle.dumps((registered, cloudpickle.dumps((spec, config, worker))))
                for worker in range(config.workers)
            ]
        except Exception as error:
            raise UsageError(
                f"The environment's factory cannot be sent to a worker ({in_one_line(error)}). "
                "Make what it needs inside the factory, or use --workers 0."
            ) from error
        self._processes: list[subprocess.Popen] = []
        self._threads = ThreadPoolExecutor(config.workers)  # pipes have no timeouts, but waiting on threads does
        self._idle = False
        try:
            for _ in jobs:
                self._processes.append(_spawn())
            self._ask_all(jobs, self._timeout + START_SECONDS)
        except BaseException:
            self.close()
            raise

    def collect(
        self, weights: dict[str, np.ndarray], order: Order, meanwhile: Callable[[], None] = lambda: None
    ) -> Rollout:
        return Rollout.concatenate(self._call("collect", weights, order, meanwhile=meanwhile))

    def restart(self, changes: Mapping[str, Any], key: int) -> None:
        self._call("restart", changes, key)

    def state_dict(self) -> dict[str, Any]:
        return {name: part for state in self._call("state_dict") for name, part in state.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._call("load_state_dict", state)

    def close(self) -> None:
        if self._idle:  # let them close their environments
            self._idle = False
            with contextlib.suppress(RunError, UsageError):
                self._ask_all([b""] * len(self._processes), 5)
        for process in self._processes:
            process.kill()
            process.wait()
        self._threads.shutdown(wait=False)

    def _call(self, method: str, *arguments: Any, meanwhile: Callable[[], None] = lambda: None) -> list[Any]:
        """Call a method of each worker's own pool."""
        return self._ask_all([pickle.dumps((method, arguments))] * len(self._processes), self._timeout, meanwhile)

    def _ask_all(
        self, requests: list[bytes], timeout: float, meanwhile: Callable[[], None] = lambda: None
    ) -> list[Any]:
        self._idle = False
        answers = [self._threads.submit(self._ask, worker, request) for worker, request in enumerate(requests)]
        meanwhile()
        done, late = wait(answers, min(timeout, threading.TIMEOUT_MAX), FIRST_EXCEPTION)
        results = [answer.result() for answer in answers if answer in done]
        if late:
            raise RunError(
                f"Worker {min(map(answers.index, late))} hung: it gave no answer in {timeout:g} seconds. "
                "If the environment is only slow, raise --worker-timeout."
            )
        self._idle = True
        return results

    def _ask(self, worker: int, request: bytes) -> Any:
        process = self._processes[worker]
        assert process.stdin is not None and process.stdout is not None
        try:
            pickle.dump(request, process.stdin)
            process.stdin.flush()
            failure, answer = pickle.load(process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            code = process.wait()
            cause = f" ({signal.strsignal(-code)})" if code < 0 else ""
            raise RunError(f"Worker {worker} died with exit code {code}{cause}.") from None
        if failure is not None:
            raise failure(f"Worker {worker} failed: {answer}")
        return answer


def _spawn() -> subprocess.Popen:
    return subprocess.Popen(
        [sys.executable, "-B", "-u", "-c", _BOOTSTRAP, *map(str, sys.path)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | _ONE_THREAD | {"CUDA_VISIBLE_DEVICES": ""},
        start_new_session=True,  # Ctrl-C is the parent's to handle
    )
