"""Keeps report.html fresh."""

import time
from collections.abc import Mapping
from typing import Any

from marl.runs.report import write_report
from marl.training.callbacks.base import Callback
from marl.training.loop import Training

SECONDS_BETWEEN_REPORTS = 20


class Reporting(Callback):
    _written_at = -float("inf")

    def on_update_end(self, training: Training, metrics: Mapping[str, Any]) -> None:
        if time.monotonic() - self._written_at >= SECONDS_BETWEEN_REPORTS:
            self.on_finish(training)

    def on_finish(self, training: Training) -> None:
        with training.clock.timing("save"):
            write_report([training.path], training.path / "report.html")
        self._written_at = time.monotonic()
