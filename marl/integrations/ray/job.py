"""A run as a Ray task. It works in a folder on its node, and sends home each file that changes."""

import contextlib
import shutil
import tempfile
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.experimental import internal_kv

from marl.config.settings import Config
from marl.errors import say
from marl.integrations.ray.parcel import Parcel
from marl.runs.folder import replacing
from marl.runs.job import LOG, LocalJob

SECONDS_BETWEEN_SENDINGS = 1
MAX_LOSSES = 3

# By path within the folder: (where the bytes start, the bytes), or None for a file that has been deleted.
Changes = dict[str, tuple[int, bytes] | None]


class RayJob:
    """A run on the cluster. If its node is lost, it resumes on another from the last checkpoint that was sent home."""

    _task: Any

    def __init__(self, config: Config, folder: Path, parcel: Parcel, cpus: int) -> None:
        self._config = config
        self._folder = folder
        self._parcel = parcel
        self._cpus = cpus
        self._losses = 0
        self._stopping = False
        self._stop_key = f"marl-stop-{uuid.uuid4()}"  # in the cluster's own store, which outlives any node
        self._status: int | None = None
        folder.mkdir(exist_ok=True)
        self._submit()

    def poll(self) -> int | None:
        if self._status is None and ray.wait([self._task], timeout=0)[0]:
            try:
                changes, self._status = ray.get(next(self._task))
            except (RayError, StopIteration) as error:
                self._after(error)
            else:
                self._has_started = True
                apply(changes, self._folder)
        return self._status

    def stop(self) -> None:
        """A run that has started is asked to save, and its last checkpoint still comes home."""
        self._stopping = True
        if self._has_started:
            internal_kv._internal_kv_put(self._stop_key, b"1")
        else:
            ray.cancel(self._task)
            self._status = 130

    def _submit(self) -> None:
        largest = max(node["Resources"].get("CPU", 0) for node in ray.nodes() if node["Alive"])
        options: dict[str, Any] = {"num_cpus": min(self._cpus, max(largest, 1)), "max_retries": 0}
        options["num_gpus"] = int(self._config.device != "cpu" and "GPU" in ray.cluster_resources())
        task: Any = ray.remote(max_calls=1, **options)(_carry_out)
        so_far = Watcher(self._folder).changes()
        self._has_started = False
        self._task = task.remote(self._config, self._parcel, self._folder.name, so_far, self._stop_key)

    def _after(self, error: Exception) -> None:
        self._losses += 1
        if self._stopping:
            self._status = 130
        elif isinstance(error, RayTaskError) or self._losses > MAX_LOSSES:
            with (self._folder / LOG).open("a", encoding="utf-8") as log:
                log.write(f"{error}\n")
            self._status = 1
        else:
            say(f"{self._folder.name} lost its node, and goes on from its last checkpoint.")
            self._submit()


def _carry_out(
    config: Config, parcel: Parcel, name: str, so_far: Changes, stop_key: str
) -> Iterator[tuple[Changes, int | None]]:
    scratch = Path(tempfile.mkdtemp(prefix="marl-run-"))
    folder = scratch / "runs" / name
    job = None
    status = None
    try:
        parcel.unpack(scratch / "code")
        apply(so_far, folder)
        folder.mkdir(parents=True, exist_ok=True)
        watcher = Watcher(folder)
        watcher.skip()
        job = LocalJob(config, folder)
        while status is None:
            time.sleep(SECONDS_BETWEEN_SENDINGS)
            if internal_kv._internal_kv_del(stop_key):
                job.stop()
            status = job.poll()
            yield watcher.changes(), status
    finally:
        while job is not None and job.poll() is None:  # cancelled
            job.stop()
            time.sleep(0.2)
        shutil.rmtree(scratch, ignore_errors=True)


class Watcher:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._seen: dict[str, tuple[int, int]] = {}
        self._sent: dict[str, int] = {}  # bytes of each log; after a resumed run has cut them, they only grow

    def skip(self) -> None:
        """Take the folder's present files as already copied."""
        self.changes()
        self._sent.clear()

    def changes(self) -> Changes:
        """Return what has changed, in the order to write it: logs, then checkpoints, then the result.

        The files are read in the opposite order, so that a checkpoint is never ahead of the logs.
        """
        paths = [path for path in self._folder.rglob("*") if path.name[0] != "." and not path.is_symlink()]
        paths.sort(key=lambda path: (path.name != "result.json", path.parent.name != "checkpoints"))
        changes: Changes = {}
        before = self._seen
        self._seen = {}
        for path in filter(Path.is_file, paths):
            name = path.relative_to(self._folder).as_posix()
            with contextlib.suppress(FileNotFoundError):  # an old checkpoint, just removed
                status = path.stat()
                if (stamp := (status.st_size, status.st_mtime_ns)) != before.get(name):
                    changes[name] = self._news(path, name)
                self._seen[name] = stamp
        return dict(reversed(changes.items())) | dict.fromkeys(before.keys() - self._seen.keys())

    def _news(self, path: Path, name: str) -> tuple[int, bytes]:
        with path.open("rb") as file:
            start = file.seek(self._sent.get(name, 0))
            content = file.read()
        if path.suffix == ".jsonl" or path.parent.name == "tensorboard":
            self._sent[name] = start + len(content)
        return start, content


def apply(changes: Changes, folder: Path) -> None:
    for name, change in changes.items():
        path = folder / name
        if change is None:
            path.unlink(missing_ok=True)
            continue
        path.parent.mkdir(parents=True, exist_ok=True)
        start, content = change
        with path.open("ab") if start else replacing(path) as file:
            file.write(content)
