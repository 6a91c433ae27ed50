"""Takes a run folder to its end in a subprocess, from wherever it has got to."""

import os
import subprocess
import sys
from pathlib import Path
from typing import Protocol

from marl.config.files import to_toml
from marl.config.layers import flag
from marl.config.settings import Config
from marl.processes import ONE_THREAD, apart, ask_to_stop, end_with_parent
from marl.runs.checkpoints import newest_first
from marl.runs.folder import clear

LOG = "log.txt"
HOW_TO_RUN = ("device", "threads", "worker_timeout", "wandb")  # what a sweep may change when it resumes


class Job(Protocol):
    def poll(self) -> int | None:
        """The run's exit status, or None while it goes on."""

    def stop(self) -> None:
        """Ask it to end soon, in a state that can be resumed."""


class LocalJob:
    def __init__(self, config: Config, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        if newest_first(folder):
            arguments = ["resume", str(folder), *(f"{flag(name)}={getattr(config, name)}" for name in HOW_TO_RUN)]
        else:  # it never started, or ended before it had saved anything
            clear(folder)
            (folder / ".job.toml").write_text(to_toml(config, without=config.adjustable), encoding="utf-8")
            arguments = ["train", f"--config={folder / '.job.toml'}", f"--out={folder}"]
        with (folder / LOG).open("ab") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "marl", *arguments],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=os.environ | (ONE_THREAD if config.threads == 1 else {}),
                preexec_fn=end_with_parent if os.name == "posix" else None,
                **apart(),
            )

    def poll(self) -> int | None:
        return self._process.poll()

    def stop(self) -> None:
        ask_to_stop(self._process)
