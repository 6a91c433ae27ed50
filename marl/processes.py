"""What differs between operating systems: the cores and memory of this process, and starting and stopping others."""

import ctypes
import signal
import subprocess
import sys
from typing import Any

import psutil

ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
# Linux's numbers.
_PR_SET_PDEATHSIG = 1
_SIGKILL = 9
_SIGTERM = 15


def usable_cores() -> int:
    """The number of cores that this process may use, within its affinity and any container's quota."""
    import loky  # which takes a while, and most commands never ask

    return loky.cpu_count()


def cores_for_a_preset() -> int:
    """They collect, and then they learn. Two or four share a preset's copies evenly."""
    return 4 if usable_cores() >= 4 else 2


def free_memory() -> int:
    """The bytes that the machine has free, counting cached files as free. A container's limit does not lower it."""
    return psutil.virtual_memory().available


def apart() -> dict[str, Any]:
    """Return the options of `Popen` that keep Ctrl-C from reaching a child, so that its parent handles it."""
    return {"start_new_session": True, "creationflags": getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0)}


def ask_to_stop(process: subprocess.Popen) -> None:
    """Send a signal that the process can catch. On Windows it could not catch `terminate`."""
    process.send_signal(getattr(signal, "CTRL_BREAK_EVENT", signal.SIGTERM))


def kill(process: subprocess.Popen) -> None:
    if hasattr(signal, "SIGKILL"):
        process.kill()
    else:
        process.terminate()
    process.wait()


def stop_signals() -> list[int]:
    return [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGBREAK") if hasattr(signal, name)]


def end_with_parent(abruptly: bool = False) -> None:
    """On Linux, have this process signalled when its parent dies, even if the parent is killed."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, _SIGKILL if abruptly else _SIGTERM)
