"""metrics.jsonl, episodes.jsonl and the TensorBoard logs."""

import json
import os
from pathlib import Path
from typing import Any

from tensorboardX import SummaryWriter


class Logs:
    def __init__(self, folder: Path) -> None:
        self._metrics = (folder / "metrics.jsonl").open("a", encoding="utf-8")
        self._episodes = (folder / "episodes.jsonl").open("a", encoding="utf-8")
        # The suffix keeps two writers opened within one second from sharing a file.
        self._board = SummaryWriter(
            str(folder.resolve() / "tensorboard"), flush_secs=10, filename_suffix=f".{os.getpid()}"
        )

    def write_metrics(self, step: int, metrics: dict[str, float]) -> None:
        self._metrics.write(json.dumps({"step": step, **metrics}) + "\n")
        self._metrics.flush()
        for name, value in metrics.items():
            self._board.add_scalar(name, value, step)

    def write_episodes(self, rows: list[dict[str, Any]]) -> None:
        self._episodes.writelines(json.dumps(row) + "\n" for row in rows)
        self._episodes.flush()

    def close(self) -> None:
        self._board.close()  # nothing else drains its queue
        self._metrics.close()
        self._episodes.close()
