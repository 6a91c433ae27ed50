"""What a report reads of a run."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from marl.config.files import as_toml, check_version, fingerprint_in
from marl.errors import UsageError
from marl.runs.logs import MALFORMED, read_rows
from marl.runs.migrations import completed_config, read_migrated
from marl.runs.wording import in_words, score_of, scores_of


def as_text(value: Any) -> str:
    return (
        value
        if isinstance(value, str)
        else json.dumps(_with_text_keys(value), ensure_ascii=False, default=as_toml, sort_keys=True)
    )


def _with_text_keys(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _with_text_keys(item) for key, item in value.items()}
    return list(map(_with_text_keys, value)) if isinstance(value, list | tuple) else value


@dataclass(frozen=True)
class Record:
    folder: Path
    config: dict[str, Any]
    metrics: list[dict[str, Any]]
    evaluations: list[dict[str, Any]]
    result: dict[str, Any] | None  # once the run has finished
    fingerprint: str = ""  # of its environments, unless they are built in or its format is an earlier one

    @classmethod
    def read(cls, folder: Path) -> "Record":
        config = completed_config(read_migrated(folder / "config.toml"))
        result = None
        path = folder / "result.json"
        if path.is_file():
            try:
                result = json.loads(path.read_bytes())
                check_version(result.get("format_version"), path)
                # Using each part raises if one is missing or has the wrong type.
                _ = 0.0 + result["step"] + result["mean_return"]
                for report in result["reports"]:
                    in_words(report)
            except UsageError:
                raise
            except MALFORMED as error:
                raise UsageError(f"{path} is damaged: {error!r}. `marl resume` writes it again.") from None
        logs = read_rows(folder, "metrics"), read_rows(folder, "evaluations")
        return cls(folder, config, *logs, result, fingerprint_in(folder / "config.toml"))

    @property
    def name(self) -> str:
        return self.folder.resolve().name

    @property
    def last(self) -> dict[str, Any]:
        return self.metrics[-1] if self.metrics else {}

    @property
    def reports(self) -> list[dict[str, Any]]:
        """A report for each environment, from the closing score or, until there is one, the latest evaluation."""
        if self.result:
            return self.result["reports"]
        return [row for row in self.evaluations if row["step"] == self.evaluations[-1]["step"]]

    @property
    def score(self) -> float | None:
        if self.result:
            return score_of(self.result)
        return scores_of(self.reports)[-1] if self.reports else None

    @property
    def teacher_score(self) -> float | None:
        return (self.result or {}).get("teacher", {}).get("mean_return")

    def curve(self, metric: str) -> tuple[np.ndarray, np.ndarray]:
        points = np.array([(row["step"], row[metric]) for row in self.metrics if metric in row], float).reshape(-1, 2)
        steps, values = points[np.isfinite(points[:, 1])].T
        return steps, values

    def metrics_under(self, prefix: str) -> list[str]:
        return list(dict.fromkeys(name for row in self.metrics for name in row if name.startswith(prefix)))
