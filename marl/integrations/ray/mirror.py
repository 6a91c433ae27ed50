"""Keeps a copy of a run folder up to date, across machines."""

import contextlib
from pathlib import Path

from marl.runs.folder import replacing

# By path within the folder: (where the bytes start, the bytes), or None for a file that has been deleted.
Changes = dict[str, tuple[int, bytes] | None]


class Watcher:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._seen: dict[str, tuple[int, int]] = {}
        self._sent: dict[str, int] = {}  # bytes of each log; after a resumed run has cut them, they only grow

    def skip(self) -> None:
        """The copy already has what is here now."""
        self.changes()
        self._sent.clear()

    def changes(self) -> Changes:
        """In the order to write them: logs, then the checkpoints that they lead up to, then the result.

        They are read in the opposite order, so that nothing is ever ahead of what it rests on.
        """
        paths = [path for path in self._folder.rglob("*") if path.name[0] != "." and not path.is_symlink()]
        paths.sort(key=lambda path: (path.name != "result.json", path.parent.name != "checkpoints"))
        changes: Changes = {}
        before, self._seen = self._seen, {}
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
            start, content = file.seek(self._sent.get(name, 0)), file.read()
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
