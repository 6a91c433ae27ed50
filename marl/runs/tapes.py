"""The recordings in a run's episodes/ folder: all that is needed, beside a row of the log, to play an episode again."""

import bisect
import json
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from marl.batches import Batch
from marl.config.files import FORMAT_VERSION
from marl.runs import tensorfile
from marl.runs.folder import replacing, write_text
from marl.runs.logs import MALFORMED

KINDS = ("training", "evaluation")
SIXTEENTHS = 16  # actions that are whole multiples of one of these are kept as small integers
EXTREMES = 100  # of the best episodes, and of the worst, that outlast any thinning
AFTER_THINNING = 0.75  # of the cap


@dataclass
class Tapes(Batch):
    """The steps of each episode follow those of the one before."""

    numbers: np.ndarray  # [episode], as in the log
    envs: np.ndarray  # [episode]: which of the run's environments
    scores: np.ndarray  # [episode]
    lengths: np.ndarray  # [episode], and zero for one that was not recorded from its start
    first_checks: np.ndarray  # [episode]: a byte that depends on the first observation
    talk: np.ndarray  # [episode] of None, or of records of its decisions: see marl.rollout.listener
    actions: np.ndarray  # [step, agent, action], flat
    checks: np.ndarray  # [step]: a byte that depends on the observation and the rewards that followed

    def only(self, chosen: np.ndarray) -> "Tapes":
        """`chosen` is [episode] bool."""
        steps = chosen.repeat(self.lengths)
        by_step = ("actions", "checks")
        return Tapes(**{name: part[steps if name in by_step else chosen] for name, part in vars(self).items()})


class Shelf:
    """Each file holds consecutive episodes of one kind, and is named after the first."""

    def __init__(self, run: Path) -> None:
        self._folder = run / "episodes"
        self._note = self._folder / "thinned.json"

    @property
    def every(self) -> int | None:
        """Once the cap has been reached, the episodes whose numbers are multiples of this are still all there."""
        try:
            return int(json.loads(self._note.read_bytes())["every"])
        except (OSError, *MALFORMED):
            return None

    def files(self, kind: str) -> list[Path]:
        return sorted(self._folder.glob(f"{kind}_{'[0-9]' * 12}.safetensors"))

    def size(self) -> int:
        return sum(path.stat().st_size for kind in KINDS for path in self.files(kind))

    def add(self, kind: str, tapes: Tapes) -> int:
        """Returns the bytes that they take."""
        path = self._folder / f"{kind}_{tapes.numbers[0]:012d}.safetensors"
        return _write(path, tapes if tapes.lengths.all() else tapes.only(tapes.lengths > 0))

    def find(self, kind: str, number: int) -> Tapes | None:
        """Raises Damaged if its file is."""
        (path,) = self._places_of(kind, [number])
        tapes = None if path is None else _read(path)
        return tapes.only(tapes.numbers == number) if tapes is not None and number in tapes.numbers else None

    def has(self, kind: str, numbers: list[int]) -> list[bool]:
        places = self._places_of(kind, numbers)
        listed = {path: _listed_in(path).get("numbers", ()) for path in set(places) if path is not None}
        return [path is not None and number in listed[path] for path, number in zip(places, numbers, strict=True)]

    def _places_of(self, kind: str, numbers: list[int]) -> list[Path | None]:
        """The only file that could hold each."""
        files = self.files(kind)
        places = [bisect.bisect_right(files, number, key=_first_in) for number in numbers]
        return [files[place - 1] if place else None for place in places]

    def contents(self, kind: str) -> dict[Path, dict[str, np.ndarray]]:
        """The `numbers` and the `scores` in each file that is whole."""
        return {path: listed for path in self.files(kind) if (listed := _listed_in(path))}

    def drop_from(self, kind: str, number: int) -> None:
        """A resumed run gives those numbers to new episodes."""
        for path in reversed(self.files(kind)):
            if _first_in(path) >= number:
                path.unlink()
                continue
            if listed := _listed_in(path):
                _keep_in(path, listed["numbers"] < number)
            return

    def thin(self, most_bytes: float) -> None:
        """Keep the best episodes, the worst, and as many as fit of an even sample."""
        every = self.every or 1
        while True:
            write_text(self._note, json.dumps({"every": every}))
            last = max(self._thin_to(kind, every) for kind in KINDS)
            if self.size() <= AFTER_THINNING * most_bytes or every > last:
                return
            every *= 2

    def _thin_to(self, kind: str, every: int) -> int:
        """Returns the last number that there was."""
        if not (contents := self.contents(kind)):
            return 0
        numbers, scores = joined(contents)
        count = min(max(int(numbers.max()) // every // 4, 1), EXTREMES)
        ranked = numbers[scores.argsort(stable=True)]
        extremes = np.concatenate([ranked[:count], ranked[-count:]])
        for path, listed in contents.items():
            _keep_in(path, (listed["numbers"] % every == 0) | np.isin(listed["numbers"], extremes))
        return int(numbers.max())


def _listed_in(path: Path) -> dict[str, np.ndarray]:
    """The `numbers` and `scores` of a file's episodes, or nothing if it is damaged."""
    try:
        return tensorfile.read(path, parts=("numbers", "scores"))["state"]
    except tensorfile.Damaged:
        return {}


def joined(contents: dict[Path, dict[str, np.ndarray]]) -> tuple[np.ndarray, np.ndarray]:
    """The numbers and the scores of all those files."""
    numbers, scores = (np.concatenate([each[name] for each in contents.values()]) for name in ("numbers", "scores"))
    return numbers, scores


def _first_in(path: Path) -> int:
    return int(path.stem.rpartition("_")[2])


def _keep_in(path: Path, chosen: np.ndarray) -> None:
    if not chosen.all():
        try:
            _write(path, _read(path).only(chosen))
        except tensorfile.Damaged:  # nothing in it could be played anyway
            path.unlink()


def _write(path: Path, tapes: Tapes) -> int:
    if not len(tapes.numbers):
        path.unlink(missing_ok=True)
        return 0
    state: dict[str, Any] = vars(tapes) | _packed_actions(tapes.actions) | _packed_talk(tapes.talk)
    state |= {name: _deflated(state[name]) for name in ("envs", "lengths")}
    with replacing(path) as file:
        tensorfile.write(file, {"format_version": FORMAT_VERSION}, state)
        return file.tell()


def _read(path: Path) -> Tapes:
    state = tensorfile.read(path)["state"]
    try:
        plain = {name: state[name] for name in ("numbers", "scores", "first_checks", "checks")}
        inflated = {name: _inflated(state[name]) for name in ("envs", "lengths")}
        return Tapes(**plain, **inflated, actions=_unpacked_actions(state), talk=_unpacked_talk(state))
    except (*MALFORMED, zlib.error) as error:
        raise tensorfile.Damaged(f"{path} is damaged, or is not a recording: {error!r}") from error


def _packed_actions(actions: np.ndarray) -> dict[str, Any]:
    """A repeated action is kept once, and all in the narrowest type that gives back every bit."""
    bits = actions.reshape(len(actions), -1).view(np.uint32)
    is_new = np.append(True, (bits[1:] != bits[:-1]).any(1))
    kept = actions.compress(is_new, 0)
    for dtype in (np.int8, np.int16):
        with np.errstate(invalid="ignore", over="ignore"):
            narrow = (kept * SIXTEENTHS).astype(dtype)
        if np.array_equal(_widened(narrow).view(np.uint32), kept.view(np.uint32)):
            kept = narrow
            break
    return {"actions": _deflated(kept), "is_new": _deflated(np.packbits(is_new))}


def _unpacked_actions(state: dict[str, Any]) -> np.ndarray:
    is_new = np.unpackbits(_inflated(state["is_new"]), count=len(state["checks"]))
    return _widened(_inflated(state["actions"]))[is_new.cumsum(dtype=np.int64) - 1]


def _widened(actions: np.ndarray) -> np.ndarray:
    return actions if actions.dtype == np.float32 else actions * np.float32(1 / SIXTEENTHS)


def _packed_talk(talk: np.ndarray) -> dict[str, Any]:
    """Field by field, since many fields hardly change."""
    kept = [(episode, records) for episode, records in enumerate(talk.tolist()) if records is not None]
    counts = np.zeros(len(talk), np.int32)
    if not kept:
        return {"talk": {}, "decisions": _deflated(counts)}
    episodes, parts = zip(*kept, strict=True)
    counts[list(episodes)] = list(map(len, parts))
    records = np.frombuffer(b"".join(part.tobytes() for part in parts), parts[0].dtype)
    return {"talk": {name: _deflated(records[name]) for name in parts[0].dtype.names}, "decisions": _deflated(counts)}


def _unpacked_talk(state: dict[str, Any]) -> np.ndarray:
    counts = _inflated(state["decisions"])
    talk = np.full(len(counts), None)
    if state["talk"]:
        records = as_records({name: _inflated(field) for name, field in state["talk"].items()})
        ends = counts.cumsum()
        for episode in np.flatnonzero(counts).tolist():
            talk[episode] = records[ends[episode] - counts[episode] : ends[episode]]
    return talk


def as_records(fields: dict[str, np.ndarray]) -> np.ndarray:
    """Arrays that share their first axis, as one array with named fields."""
    rows = len(next(iter(fields.values())))
    records = np.empty(rows, [(name, each.dtype, each.shape[1:]) for name, each in fields.items()])
    for name, each in fields.items():
        records[name] = each
    return records


def _deflated(array: np.ndarray) -> dict[str, Any]:
    """Exploration is noise, in which a search for repeats would find none and take most of the time."""
    compressor = zlib.compressobj(strategy=zlib.Z_RLE)
    data = compressor.compress(array.tobytes()) + compressor.flush()
    return {"dtype": array.dtype.str, "shape": list(array.shape), "data": np.frombuffer(data, np.uint8)}


def _inflated(packed: dict[str, Any]) -> np.ndarray:
    return np.frombuffer(zlib.decompress(packed["data"]), packed["dtype"]).reshape(packed["shape"])
