"""From `--device` to a device that works."""

import torch

from marl.errors import UsageError


def choose_device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        torch.zeros(1, dtype=torch.float64, device=name).cpu()
    except Exception as error:  # each backend has its own way of being absent
        reason = str(error).splitlines()[0].partition(". ")[0]
        raise UsageError(f"--device {name} cannot be used here: {reason}. Try --device cpu.") from error
    return torch.device(name)
