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
from collections.abc import Callable
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import Any

from marl.config.settings import Config
from marl.envs.spec import EnvSpec
from marl.errors import RunError, UsageError
from marl.experience.remote import START_SECONDS, RemotePool, answer_in, hung
from marl.processes import ONE_THREAD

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


class ProcessPool(RemotePool):
    def __init__(self, spec: EnvSpec, config: Config) -> None:
        super().__init__(spec, config)
        self._processes: list[subprocess.Popen] = []
        self._threads = ThreadPoolExecutor(len(self._jobs))  # pipes have no timeouts, but waiting on threads does
        self._idle = False
        try:
            for _ in self._jobs:
                self._processes.append(_spawn())
            self._ask_all(self._jobs, self._timeout + START_SECONDS)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        if self._idle:  # let them close their environments
            self._idle = False
            with contextlib.suppress(RunError, UsageError):
                self._ask_all([b""] * len(self._processes), 5)
        for process in self._processes:
            process.kill()
            process.wait()
        self._threads.shutdown(wait=False)

    def _answers(self, request: bytes, meanwhile: Callable[[], None]) -> list[Any]:
        return self._ask_all([request] * len(self._processes), self._timeout, meanwhile)

    def _ask_all(
        self, requests: list[bytes], timeout: float, meanwhile: Callable[[], None] = lambda: None
    ) -> list[Any]:
        self._idle = False
        answers = [self._threads.submit(self._ask, worker, request) for worker, request in enumerate(requests)]
        meanwhile()
        done, late = wait(answers, min(timeout, threading.TIMEOUT_MAX), FIRST_EXCEPTION)
        results = [answer.result() for answer in answers if answer in done]
        if late:
            raise hung(min(map(answers.index, late)), timeout)
        self._idle = True
        return results

    def _ask(self, worker: int, request: bytes) -> Any:
        process = self._processes[worker]
        assert process.stdin is not None and process.stdout is not None
        try:
            pickle.dump(request, process.stdin)
            process.stdin.flush()
            reply = pickle.load(process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            code = process.wait()
            cause = f" ({signal.strsignal(-code)})" if code < 0 else ""
            raise RunError(f"Worker {worker} died with exit code {code}{cause}.") from None
        return answer_in(reply, worker)


def _spawn() -> subprocess.Popen:
    return subprocess.Popen(
        [sys.executable, "-B", "-u", "-c", _BOOTSTRAP, *map(str, sys.path)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | ONE_THREAD | {"CUDA_VISIBLE_DEVICES": ""},
        start_new_session=True,  # Ctrl-C is the parent's to handle
    )
