"""What the user is told: the two kinds of error, notes, and the streams that carry them."""

import contextlib
import difflib
import errno
import importlib.util
import os
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO


class UsageError(ValueError):
    """A mistake in the call, the config or the environment's spaces. The command line exits with 2."""


class RunError(RuntimeError):
    """A failure while running. The command line exits with 1."""


def is_full_disk(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def say(note: str) -> None:
    """Print a note: something that the user should know, and that stops nothing."""
    print(f"note: {note}", file=sys.stderr, flush=True)


def require_extra(extra: str, what: str, *modules: str) -> None:
    if not all(map(importlib.util.find_spec, modules)):
        raise UsageError(f'{what} needs an extra: pip install "marl-negotiate[{extra}]"')


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """Return a sentence that names the known word nearest to `word`, with a leading space, or "" if none is near."""
    by_lower_case = {name.lower(): name for name in known}
    nearest = difflib.get_close_matches(word.lower(), by_lower_case, n=1, cutoff=0.5)
    return f" Did you mean {by_lower_case[nearest[0]]}?" if nearest else ""


def in_one_line(error: BaseException) -> str:
    """Describe an exception from someone else's code in one line, with the place that raised it."""
    frames = traceback.extract_tb(error.__traceback__)[1:]
    place = f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {' '.join(str(error).split())}{place}"


class _Forgiving:
    """A stream that discards what is written once its pipe has closed."""

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def write(self, text: str) -> int:
        self._try(self.stream.write, text)
        return len(text)

    def flush(self) -> None:
        self._try(self.stream.flush)

    def _try(self, method: Callable[..., Any], *arguments: Any) -> None:
        try:
            method(*arguments)
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EINVAL):  # Windows says the second
                raise
            with open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), self.stream.fileno())


@contextlib.contextmanager
def forgiving() -> Iterator[None]:
    """Keep a closed pipe on stdout or stderr from ending a run, whether we print or the environment does."""
    out, err = (
        each if each is None or type(each) is _Forgiving else _Forgiving(each) for each in (sys.stdout, sys.stderr)
    )
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            yield
        finally:
            for stream in filter(None, (out, err)):
                stream.flush()


@contextlib.contextmanager
def reserved_stdout() -> Iterator[Any]:
    """Yield the only stream that reaches stdout, so that other people's prints stay out of our JSON.

    Everything else goes to stderr, including what C code prints and what is printed as Python exits.
    """
    reserved: Any = sys.stdout
    if getattr(reserved, "stream", reserved) is sys.__stdout__:
        reserved = _Forgiving(os.fdopen(os.dup(1), "w"))
        os.dup2(2, 1)
    with contextlib.redirect_stdout(sys.stderr):
        yield reserved
    reserved.flush()
