"""Runs a test's script where it can reach nothing but loopback."""

import functools
import os
import subprocess
import sys

from tests.helpers import ROOT

# Where no namespace can be made, these still keep Ray and W&B on loopback.
PRIVATE = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
}
_LOOPBACK_UP = """
import fcntl, os, socket, struct, sys
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 1))  # SIOCSIFFLAGS, IFF_UP
os.execvp(sys.argv[1], sys.argv[1:])
"""


@functools.cache
def namespace():
    prefix = ["unshare", "--map-root-user", "--net", sys.executable, "-c", _LOOPBACK_UP]
    try:
        return prefix if subprocess.run([*prefix, "true"], capture_output=True).returncode == 0 else []
    except FileNotFoundError:
        return []


def run_sealed(*arguments, cwd, **variables):
    """Python, with a home of its own. The file in it keeps Ray from asking metadata servers which cloud this is."""
    home = cwd / "home"
    home.mkdir(exist_ok=True)
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("WANDB_", "RAY_"))}
    environment = inherited | PRIVATE | {"HOME": str(home), "PYTHONPATH": str(ROOT)} | variables
    command = [*namespace(), sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=400)
