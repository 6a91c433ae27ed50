"""A pool of subprocesses: the worker's side. It writes no file and starts no process."""

import ctypes
import os
import pickle
import queue
import signal
import sys
import threading
import traceback
from typing import BinaryIO

from marl import references
from marl.envs.registry import import_registrations
from marl.errors import RunError, UsageError

_PR_SET_PDEATHSIG = 1


def serve(inbox: BinaryIO, outbox: BinaryIO) -> None:
    """Answer each request with (None, result), or with (the kind of error, its text)."""
    requests = _listen(inbox)
    try:
        import torch

        from marl.experience.pool import LocalPool

        torch.set_num_threads(1)
        with references.importing("The module that defines the environment"):
            registered, job = pickle.loads(requests.get())
            spec, config, worker = pickle.loads(job)
            import_registrations(registered)
        torch.manual_seed(config.seed + worker)  # for the user's own modules
        pool = LocalPool(spec, config, worker)
        _send(outbox, None, None)
        while request := requests.get():
            method, arguments = pickle.loads(request)
            _send(outbox, None, getattr(pool, method)(*arguments))
        pool.close()
        _send(outbox, None, None)
    except (UsageError, RunError) as error:
        _send(outbox, type(error), str(error))
    except Exception:
        _send(outbox, RunError, "\n" + traceback.format_exc().rstrip())
    os._exit(0)  # the listener is still blocked on its pipe, which a normal exit would trip over


def _send(outbox: BinaryIO, failure: type | None, answer: object) -> None:
    try:
        pickle.dump((failure, answer), outbox, pickle.HIGHEST_PROTOCOL)
        outbox.flush()
    except BrokenPipeError:  # the parent has just died, so there is nobody to tell
        os._exit(1)


def _listen(inbox: BinaryIO) -> "queue.Queue[bytes]":
    """Read requests on a thread, which ends this process when the parent's end of the pipe closes."""
    if sys.platform == "linux":  # this also reaches a worker that is stuck in C code, holding the GIL
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    requests: queue.Queue[bytes] = queue.Queue()

    def listen() -> None:
        try:
            while True:
                requests.put(pickle.load(inbox))
        finally:
            os._exit(1)

    threading.Thread(target=listen, daemon=True).start()
    return requests
