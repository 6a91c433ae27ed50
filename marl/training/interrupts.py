"""Lets Ctrl-C stop a run at once, except in the middle of an update or a save."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from typing import Any

from marl.processes import stop_signals


class Interrupts:
    """While entered, SIGINT, SIGTERM and Windows' SIGBREAK raise KeyboardInterrupt."""

    def __init__(self) -> None:
        self._holding = self._pending = self._patient = self._asked = False
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> "Interrupts":
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.signal(number, self._handle) for number in stop_signals()}
        return self

    def __exit__(self, *exception: Any) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    @property
    def is_waiting(self) -> bool:
        """One has come and was put off, so work that can be left out should be."""
        return self._asked or self._pending

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Put an interrupt off until the block is done."""
        outer = self._holding
        self._holding = True
        try:
            yield
        finally:
            self._holding = outer
        if self._pending and not outer:
            self._pending = False
            raise KeyboardInterrupt

    @contextlib.contextmanager
    def put_off(self, patient: bool) -> Iterator[None]:
        """If `patient`, a first interrupt waits for the block to be done, and a second does not."""
        self._patient = patient
        try:
            yield
        finally:
            asked = self._asked
            self._patient = False
            self._asked = False
        if asked:
            raise KeyboardInterrupt

    def _handle(self, number: int, frame: Any) -> None:
        if self._patient and not self._asked:
            self._asked = True
            if os.isatty(2):
                os.write(2, b"\nStopping after this batch. Press Ctrl-C again to stop at once.\n")
        elif self._holding:
            self._pending = True
        else:
            raise KeyboardInterrupt
