"""Plays episodes for the page, one at a time and in the main thread, where environments expect to be drawn."""

import contextlib
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, TypeVar

from marl.browser.scenes import described, scenes_of
from marl.errors import RunError, UsageError, in_one_line
from marl.training.reruns import Rerun

Result = TypeVar("Result")
KEPT = 4  # showings
FRESH_SECONDS = 30  # after which a showing is made anew, since a run that is still training changes
FORGOTTEN_SECONDS = 1.5  # without a request for its scenes, after which it gives way to any other


@dataclass
class Showing:
    """An episode, as far as it has been played."""

    about: dict[str, Any] | None = None
    scenes: list[dict[str, Any]] = field(default_factory=list)
    remark: str = ""  # why it has no pictures
    problem: str = ""  # why it stops here
    is_over: threading.Event = field(default_factory=threading.Event)
    is_awaited: bool = False  # to its end
    made_at: float = field(default_factory=time.monotonic)
    asked_at: float = field(default_factory=time.monotonic)

    def part(self, first: int, most: int | None = None) -> dict[str, Any]:
        self.asked_at = time.monotonic()
        is_over = self.is_over.is_set()
        scenes = self.scenes[first:][:most]
        is_over = is_over and first + len(scenes) >= len(self.scenes)
        words = {"remark": self.remark, "problem": self.problem if is_over else ""}
        return {"about": self.about, "scenes": scenes, "is_over": is_over, **words}


class Projector:
    def __init__(self) -> None:
        self._jobs: queue.Queue[Callable[[], None] | None] = queue.Queue()
        self._showings: dict[str, Showing] = {}
        self._lock = threading.Lock()

    def work(self) -> None:
        """Until `stop`."""
        while True:
            with contextlib.suppress(queue.Empty):
                if (job := self._jobs.get(timeout=0.5)) is None:  # on Windows, Ctrl-C would not end a longer wait
                    return
                job()

    def stop(self) -> None:
        self._jobs.put(None)

    def carry_out(self, work: Callable[[], Result]) -> Result:
        future: Future[Result] = Future()

        def job() -> None:
            try:
                future.set_result(work())
            except (Exception, SystemExit) as error:
                future.set_exception(UsageError(in_words(error)))

        self._jobs.put(job)
        return future.result()

    def showing(self, name: str, make: Callable[[], Rerun], is_starting: bool) -> Showing:
        with self._lock:
            showing = self._showings.pop(name, None)
            if showing is None or (is_starting and _is_stale(showing)):
                showing = new = Showing()
                self._jobs.put(lambda: self._play(name, new, make))
            self._showings = dict([*self._showings.items(), (name, showing)][-KEPT:])
            return showing

    def _play(self, name: str, showing: Showing, make: Callable[[], Rerun]) -> None:
        try:
            rerun = make()
            showing.about = described(rerun)
            for scene in scenes_of(rerun):
                showing.scenes.append(scene)
                showing.remark = rerun.trouble
                is_forgotten = time.monotonic() - showing.asked_at > FORGOTTEN_SECONDS and not showing.is_awaited
                if is_forgotten and not self._jobs.empty():
                    with self._lock:
                        self._showings.pop(name, None)
                    showing.problem = "It gave way to another episode. Open it again."
                    return
        except (Exception, SystemExit) as error:  # an environment may raise anything, and the page must go on
            showing.problem = in_words(error)
        finally:
            showing.is_over.set()


def _is_stale(showing: Showing) -> bool:
    age = time.monotonic() - showing.made_at
    return showing.is_over.is_set() and age > FRESH_SECONDS


def in_words(error: BaseException) -> str:
    return str(error) if isinstance(error, UsageError | RunError) else in_one_line(error)
