"""The worker's side of a pool, in a subprocess or a Ray actor. It writes no file and starts no process."""

import os
import pickle
import queue
import signal
import threading
import traceback
from typing import Any, BinaryIO

from marl import references
from marl.envs.registrations import import_registrations
from marl.errors import RunError, UsageError
from marl.processes import end_with_parent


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
        import torch

        from marl.experience.pool import LocalPool

        torch.set_num_threads(1)
        with references.importing("The module that defines the environment"):
            registered, job = pickle.loads(request)
            spec, config, worker = pickle.loads(job)
            import_registrations(registered)
        torch.manual_seed(config.seed + worker)  # for the user's own modules
        self._pool = LocalPool(spec, config, worker)


def serve(inbox: BinaryIO, outbox: BinaryIO) -> None:
    """A subprocess's whole life. Its parent ends it."""
    requests, worker = _listen(inbox), Worker()
    while True:
        reply = worker.reply(requests.get())
        try:
            pickle.dump(reply, outbox, pickle.HIGHEST_PROTOCOL)
            outbox.flush()
        except BrokenPipeError:  # the parent has just died, so there is nobody to tell
            os._exit(1)


def _listen(inbox: BinaryIO) -> "queue.Queue[bytes]":
    """Read requests on a thread, which ends this process when the parent's end of the pipe closes."""
    end_with_parent(signal.SIGKILL)  # this also reaches a worker that is stuck in C code, holding the GIL
    requests: queue.Queue[bytes] = queue.Queue()

    def listen() -> None:
        try:
            while True:
                requests.put(pickle.load(inbox))
        finally:
            os._exit(1)

    threading.Thread(target=listen, daemon=True).start()
    return requests
