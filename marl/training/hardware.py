"""The device and the threads that a run works on."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from threadpoolctl import threadpool_limits

from marl import capture
from marl.config.settings import Config
from marl.errors import UsageError
from marl.processes import usable_cores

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
    """Every run computes inside this, so it also keeps convolutions to float32."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        # Torch and numpy's BLAS each have threads that spin while idle. Without room for both, they starve each other.
        with threadpool_limits(count if 2 * count <= usable_cores() else 1, "blas"), _without_tf32():
            yield
    finally:
        torch.set_num_threads(before)


@contextlib.contextmanager
def _without_tf32() -> Iterator[None]:
    """Unless it is told otherwise, cuDNN rounds what it multiplies to 10 bits.

    Torch has an old switch and newer ones, and raises on reading the old one while they disagree, so this sets all.
    """
    cudnn: Any = torch.backends.cudnn
    precisions = [(kind, kind.fp32_precision) for kind in (cudnn.conv, cudnn.rnn)]
    for kind, _ in precisions:
        kind.fp32_precision = "ieee"
    try:
        was_allowed = cudnn.allow_tf32
    except RuntimeError:  # it disagrees with those just set, so it is on
        was_allowed = True
    cudnn.allow_tf32 = False
    for kind, _ in precisions:
        kind.fp32_precision = "ieee"  # the old switch has reset them to follow torch's general setting
    try:
        yield
    finally:
        cudnn.allow_tf32 = was_allowed
        for kind, precision in precisions:
            kind.fp32_precision = precision
