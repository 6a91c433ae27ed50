"""Collectors in other processes: what is sent to them, and both ends of the pipe.

Workers are fresh interpreters that never import the user's main script. Factories reach them by value,
through cloudpickle, so lambdas, notebooks and scripts with no `__main__` guard all work.
"""

import contextlib
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import Any, BinaryIO

import cloudpickle
import numpy as np
import torch

from marl import references
from marl.config.settings import Config
from marl.envs.registry import export_registrations, import_registrations
from marl.envs.spec import EnvSpec
from marl.errors import RunError, UsageError, in_one_line
from marl.processes import ONE_THREAD, apart, end_with_parent, kill
from marl.rollout.collector import CollectRequest
from marl.rollout.pool import LocalPool, MakeExploration
from marl.rollout.rollout import Rollout
from marl.runs.opponents import Opponent

START_SECONDS = 120  # on top of the timeout: importing torch and compiling the simulator take a while


class RemotePool(ABC):
    def __init__(
        self, spec: EnvSpec, config: Config, explore: MakeExploration, opponents: Sequence[Opponent] = ()
    ) -> None:
        self._timeout = config.worker_timeout
        registered = export_registrations()
        try:
            self._jobs = [
                pickle.dumps((registered, cloudpickle.dumps((spec, config, explore, opponents, worker))))
                for worker in range(max(config.workers, 1))
            ]
        except Exception as error:
            raise UsageError(
                f"The environment's factory cannot be sent to a worker ({in_one_line(error)}). "
                "Make what it needs inside the factory, or use --workers 0."
            ) from error

    def collect(
        self, weights: dict[str, np.ndarray], request: CollectRequest, meanwhile: Callable[[], None] = lambda: None
    ) -> Rollout:
        return Rollout.concatenate(self._answers(encode_call("collect", weights, request), meanwhile))

    def restart(self, changes: Mapping[str, Any], key: int) -> None:
        self._answers(encode_call("restart", changes, key), lambda: None)

    def state_dict(self) -> dict[str, Any] | None:
        states = self._answers(encode_call("state_dict"), lambda: None)
        return {name: part for state in states for name, part in state.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._answers(encode_call("load_state_dict", state), lambda: None)

    @abstractmethod
    def _answers(self, request: bytes, meanwhile: Callable[[], None]) -> list[Any]:
        """Each worker's, in order."""


def encode_call(method: str, *arguments: Any) -> bytes:
    """A call to a method of a worker's own pool."""
    return pickle.dumps((method, arguments))


def answer_in(reply: bytes, worker: int) -> Any:
    failure, answer = pickle.loads(reply)
    if failure is not None:
        raise failure(f"Worker {worker} failed: {answer}")
    return answer


def hung(worker: int, seconds: float) -> RunError:
    return RunError(
        f"Worker {worker} hung: it gave no answer in {seconds:g} seconds. "
        "If the environment is only slow, raise --worker-timeout."
    )


# glibc caches the scraps beside torch's aligned blocks. They split the room that a rollout frees, and waste 30 MB.
_STEADY_HEAP = {"GLIBC_TUNABLES": "glibc.malloc.tcache_count=0"}
# Before anything can print, take the two pipes for ourselves and point stdout at stderr.
_BOOTSTRAP = """
import gc, os, sys
inbox, outbox = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
os.dup2(2, 1)
sys.path[:] = sys.argv[1:]
from marl.errors import forgiving
with forgiving():
    gc.disable()  # importing torch makes no garbage, and looking for it takes a fifth of the time
    from marl.rollout.workers import serve
    gc.freeze()
    gc.enable()
    serve(inbox, outbox)
"""


class ProcessPool(RemotePool):
    def __init__(
        self, spec: EnvSpec, config: Config, explore: MakeExploration, opponents: Sequence[Opponent] = ()
    ) -> None:
        super().__init__(spec, config, explore, opponents)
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
            with contextlib.suppress(RunError, UsageError):
                self._ask_all([b""] * len(self._processes), 5)
        self._idle = False
        for process in self._processes:
            kill(process)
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
        env=_STEADY_HEAP | os.environ | ONE_THREAD | {"CUDA_VISIBLE_DEVICES": ""},
        **apart(),
    )


class Worker:
    """Its first request is its job, and an empty one is its last. Any other names a method of its own pool."""

    _pool: Any = None

    def reply(self, request: bytes) -> bytes:
        """(None, the result), or (the kind of error, its text)."""
        try:
            return pickle.dumps((None, self._answer(request)), pickle.HIGHEST_PROTOCOL)
        except (UsageError, RunError) as error:
            return pickle.dumps((type(error), str(error)))
        except Exception:
            return pickle.dumps((RunError, "\n" + traceback.format_exc().rstrip()))

    def _answer(self, request: bytes) -> Any:
        if self._pool is None:
            return self._take_job(request)
        method, arguments = pickle.loads(request) if request else ("close", ())
        return getattr(self._pool, method)(*arguments)

    def _take_job(self, request: bytes) -> None:
        torch.set_num_threads(1)
        with references.importing("The module that defines the environment"):
            registered, job = pickle.loads(request)
            spec, config, explore, opponents, worker = pickle.loads(job)
            import_registrations(registered)
        torch.manual_seed(config.seed + worker)  # for the user's own modules
        self._pool = LocalPool(spec, config, explore, opponents, worker)


def serve(inbox: BinaryIO, outbox: BinaryIO) -> None:
    """A subprocess's whole life. Its parent ends it."""
    requests = _listen(inbox)
    worker = Worker()
    while True:
        try:  # the reply gets no name, which would keep it in memory while the next is made
            pickle.dump(worker.reply(requests.get()), outbox, pickle.HIGHEST_PROTOCOL)
            outbox.flush()
        except BrokenPipeError:  # the parent has just died, so there is nobody to tell
            os._exit(1)


def _listen(inbox: BinaryIO) -> "queue.Queue[bytes]":
    """Read requests on a thread, which ends this process when the parent's end of the pipe closes."""
    end_with_parent(abruptly=True)  # this also reaches a worker that is stuck in C code, holding the GIL
    requests: queue.Queue[bytes] = queue.Queue()

    def listen() -> None:
        try:
            while True:
                requests.put(pickle.load(inbox))
        finally:
            os._exit(1)

    threading.Thread(target=listen, daemon=True).start()
    return requests
