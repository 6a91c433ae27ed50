"""Joins a cluster, or starts one on this machine that talks to nothing outside it."""

import contextlib
import logging
import os
import secrets
import site
import socket
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from marl.errors import UsageError, in_one_line
from marl.processes import usable_cores

_QUIET: dict[str, Any] = {"logging_level": logging.ERROR}
_HOMES = ("HOME", "USERPROFILE")  # Windows reads the second


@contextlib.contextmanager
def connected(address: str, least_cpus: int) -> Iterator[None]:
    """Stay connected to the cluster at `address`. A program that has called `ray.init` itself keeps that connection."""
    import ray

    if ray.is_initialized():
        yield
        return
    with contextlib.ExitStack() as stack:
        stack.callback(ray.shutdown)
        if address == "local":
            _start_local(max(least_cpus, usable_cores()), stack)
        else:
            _join(address)
        yield


def _join(address: str) -> None:
    import ray

    try:
        if address != "auto":  # Ray itself would keep trying for many minutes
            host, _, port = address.removeprefix("ray://").rpartition(":")
            if not host or not port.isdigit():
                raise UsageError(f"--cluster must be local, auto or HOST:PORT, not {address!r}.")
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        ray.init(address, **_QUIET)
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(f"Cannot join the Ray cluster at {address}: {in_one_line(error)}") from error


def _start_local(cpus: int, stack: contextlib.ExitStack) -> None:
    import ray

    # Even with usage statistics off, Ray asks the clouds' metadata servers which cloud it is on, unless it finds
    # this file in its home folder. So it gets a home of its own, and its workers get the real one back.
    home = stack.enter_context(tempfile.TemporaryDirectory(prefix="marl-ray-"))
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")
    workers = {"env_vars": dict.fromkeys(_HOMES, str(Path.home()))}
    private = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}  # the second means loopback
    private |= _where_the_token_is() | dict.fromkeys(_HOMES, home)
    with (
        mock.patch.dict(os.environ, private, PYTHONUSERBASE=site.getuserbase()),
        mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
    ):
        ray.init("local", num_cpus=cpus, include_dashboard=False, runtime_env=workers, **_QUIET)


def _where_the_token_is() -> dict[str, str]:
    """Return the variable that leads both home folders to one token, which is made where Ray would make it."""
    if os.environ.keys() & {"RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"}:
        return {}
    path = Path.home() / ".ray" / "auth_token"
    try:
        path.parent.mkdir(mode=0o700, exist_ok=True)
        if not path.exists():
            path.touch(mode=0o600)
            path.write_text(secrets.token_hex(32))
    except OSError as error:
        raise UsageError(f"Cannot write Ray's token to {path}: {error.strerror}. Set RAY_AUTH_TOKEN.") from None
    return {"RAY_AUTH_TOKEN_PATH": str(path)}
