"""Where a sweep's next run comes from."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from marl.config.files import FORMAT_VERSION, check_version
from marl.errors import UsageError
from marl.runs.folder import write_text
from marl.runs.logs import MALFORMED, read_rows
from marl.runs.wording import scores_of
from marl.sweeps.plan import Plan
from marl.viz.report.record import Record

TRIALS_FILE = "trials.json"


@dataclass
class Trial:
    folder: Path
    point: dict[str, Any]  # the settings that set it apart
    state: str = "waiting"  # then done, failed or pruned

    @property
    def is_finished(self) -> bool:
        return (self.folder / "result.json").is_file()


class Source(Protocol):
    trials: list[Trial]

    def __iter__(self) -> Iterator[Trial]:
        """Yield the trials that are still to run. Each is chosen only when it is asked for."""

    def should_prune(self, trial: Trial) -> bool: ...

    def settle(self, trial: Trial) -> None:
        """Take note that the trial's state is final."""


class Grid:
    def __init__(self, plan: Plan, folder: Path) -> None:
        points = list(plan.grid())
        names = [_name(point) for point in points]
        if len({name.lower() for name in names}) < len(names):  # values that only differ in what a name leaves out
            names = [f"{number}_{name}" for number, name in enumerate(names)]
        self.trials = [Trial(folder / name, point) for name, point in zip(names, points, strict=True)]
        for trial in self.trials:
            trial.state = "done" if trial.is_finished else "waiting"

    def __iter__(self) -> Iterator[Trial]:
        return (trial for trial in self.trials if trial.state == "waiting")

    def should_prune(self, trial: Trial) -> bool:
        return False

    def settle(self, trial: Trial) -> None:
        pass  # its folder says it all


class Search:
    """trials.json and the run folders are the whole record. Optuna's study is rebuilt from them."""

    def __init__(self, plan: Plan, folder: Path) -> None:
        from marl.integrations.optuna import Study

        self._folder = folder
        self._size = plan.size
        self._path = folder / TRIALS_FILE
        self.trials = saved_trials(folder)
        self._study = Study(plan.axes, seed=plan.settings.get("seed", 0) + len(self.trials))
        self._looked_at: dict[Path, int] = {}
        for trial in self.trials:
            trial.state = "waiting" if trial.state == "failed" else trial.state
            self._study.ask(trial.folder.name, trial.point)
            if trial.state != "waiting":
                self._tell(trial)

    def __iter__(self) -> Iterator[Trial]:
        yield from [trial for trial in self.trials if trial.state == "waiting"]
        while len(self.trials) < self._size:
            name = f"trial_{len(self.trials):03d}"
            self.trials.append(Trial(self._folder / name, self._study.ask(name)))
            self._save()
            yield self.trials[-1]

    def should_prune(self, trial: Trial) -> bool:
        path = trial.folder / "evaluations.jsonl"
        size = path.stat().st_size if path.is_file() else 0
        if size == self._looked_at.get(path, 0):
            return False
        self._looked_at[path] = size
        self._study.report(trial.folder.name, scores_of(read_rows(trial.folder, "evaluations")))
        return self._study.should_prune(trial.folder.name)

    def settle(self, trial: Trial) -> None:
        self._save()
        self._tell(trial)

    def _tell(self, trial: Trial) -> None:
        self._study.report(trial.folder.name, scores_of(read_rows(trial.folder, "evaluations")))
        score = Record.read(trial.folder).score if trial.state == "done" else None
        self._study.tell(trial.folder.name, score, pruned=trial.state == "pruned")

    def _save(self) -> None:
        trials = [{"name": trial.folder.name, "point": trial.point, "state": trial.state} for trial in self.trials]
        write_text(self._path, json.dumps({"format_version": FORMAT_VERSION, "trials": trials}, indent=1))


def saved_trials(folder: Path) -> list[Trial]:
    if not (path := folder / TRIALS_FILE).is_file():
        return []
    try:
        saved = json.loads(path.read_bytes())
        check_version(saved.get("format_version"), path)
        return [Trial(folder / each["name"], dict(each["point"]), each["state"]) for each in saved["trials"]]
    except UsageError:
        raise
    except MALFORMED as error:
        raise UsageError(f"{path} is damaged: {error!r}.") from None


def _name(point: Mapping[str, Any]) -> str:
    words = (f"{name}-{re.sub(r'[^A-Za-z0-9.+-]+', '-', str(value))[:40].strip('-')}" for name, value in point.items())
    return "_".join(words)[-200:]
