"""Claims a run folder, and writes files in it that are never seen half done."""

import contextlib
import itertools
import os
import re
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import filelock

from marl.errors import UsageError, is_full_disk

CONTENTS = (
    "config.toml",
    "metrics.jsonl",
    "episodes.jsonl",
    "evaluations.jsonl",
    "evaluation_episodes.jsonl",
    "episodes",
    "tensorboard",
    "checkpoints",
    "replay",
    "gifs",
    "report.html",
    "result.json",
    "observations.npz",
    "views.png",
)


def require_unused(out: str) -> None:
    folder = Path(out).expanduser()
    if folder.exists() and not folder.is_dir():
        raise UsageError(f"--out {out} is a file. Name a folder.")
    if found := [name for name in (*CONTENTS, "sweep.toml") if os.path.lexists(folder / name)]:
        raise UsageError(f"{out} already holds a run ({found[0]}). Choose another --out.")


def create(out: str | None, name: str, config_text: str, config_name: str = "config.toml") -> Path:
    """Make the folder and its config. Of two runs that want one folder, only one gets it."""
    if out is not None:
        candidates: Iterator[Path] = iter([Path(out).expanduser()])
    else:
        stem = f"{re.sub(r'[^A-Za-z0-9_]+', '-', name).strip('-')}-{time.strftime('%Y%m%d-%H%M%S')}"
        candidates = (Path("runs", f"{stem}-{n}" if n > 1 else stem) for n in itertools.count(1))
    for folder in candidates:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with (
                contextlib.suppress(FileExistsError),
                (folder / config_name).open("x", encoding="utf-8") as file,
            ):
                file.write(config_text)
                return folder
        except OSError as error:
            if is_full_disk(error):
                (folder / config_name).unlink(missing_ok=True)
            raise UsageError(f"Cannot write the run folder {folder}: {error.strerror}.") from None
    raise UsageError(f"{out} already holds a run. Choose another --out.")


def clear(folder: Path) -> None:
    """Delete everything that a run writes, and nothing else."""
    for path in (folder / name for name in CONTENTS):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)


@contextlib.contextmanager
def writing(folder: Path) -> Iterator[None]:
    """Keep other processes from writing the run. The system releases the lock, however this one ends."""
    lock = filelock.FileLock(folder / ".lock")
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise UsageError(f"Another process is writing {folder}. Stop it first.") from None
    except OSError as error:
        raise UsageError(f"Cannot write the run folder {folder}: {error.strerror}.") from None
    try:
        yield
    finally:
        lock.release()


def existing(run: str | os.PathLike) -> Path:
    folder = Path(run).expanduser()
    if not (folder / "config.toml").is_file():
        raise UsageError(f"{folder} is not a run folder: it has no config.toml.")
    return folder


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Yield a file to write, which takes the place of `path` only once it is whole and on disk."""
    path.parent.mkdir(exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")  # `marl report` may run beside a run
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode(errors="replace"))  # a file's name may not be Unicode
