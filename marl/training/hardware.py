"""The device and the threads that a run works on."""

import contextlib
from collections.abc import Iterator

import torch
from threadpoolctl import threadpool_limits

from marl import capture
from marl.config.settings import Config
from marl.errors import UsageError
from marl.limits import usable_cores

MANY_COPIES = 256  # with fewer, most of a GPU would idle through each step, and the CPU is quicker


def choose_device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        torch.zeros(1, device=name).cpu()
    except Exception as error:  # each backend has its own way of being absent
        reason = str(error).splitlines()[0].partition(". ")[0]
        raise UsageError(f"--device {name} cannot be used here: {reason}. Try --device cpu.") from error
    return torch.device(name)


def collects_there(config: Config, device: torch.device) -> bool:
    is_local = not config.workers and config.cluster is None and config.backend == "marl"
    return device.type in capture.GRAPHED and config.copies >= MANY_COPIES and is_local


@contextlib.contextmanager
def using_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        # Torch and numpy's BLAS each have threads that spin while idle. Without room for both, they starve each other.
        with threadpool_limits(count if 2 * count <= usable_cores() else 1, "blas"):
            yield
    finally:
        torch.set_num_threads(before)
