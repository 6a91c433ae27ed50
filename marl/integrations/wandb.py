"""Mirrors a run to Weights & Biases. Whatever goes wrong in here, the run goes on."""

import contextlib
import json
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from marl.config.files import read_toml
from marl.errors import in_one_line, say
from marl.runs.logs import BINS
from marl.runs.wording import score_of
from marl.viz.recordings import list_gifs

PATIENCE = 60  # seconds for a login, a first answer or the last upload


class WandbMirror:
    def __init__(self, project: str, folder: Path) -> None:
        self._folder = folder
        self._run = None
        self._shown = set(list_gifs(folder))  # by the call that this one resumes
        self._broken = False
        with self._surviving():
            self._run = _open(project, folder)

    def write(self, step: int, metrics: Mapping[str, float], histograms: Mapping[str, np.ndarray]) -> None:
        if self._run is not None and not self._broken:
            with self._surviving():
                import wandb

                shapes = {name: wandb.Histogram(values.tolist(), num_bins=BINS) for name, values in histograms.items()}
                self._run.log({"step": step, **metrics, **shapes})
                self._show_gifs(self._run)

    def close(self) -> None:
        if self._run is None:
            return
        result = self._folder / "result.json"
        with self._surviving():
            try:
                self._show_gifs(self._run)
                if result.is_file():
                    self._run.summary["score"] = score_of(json.loads(result.read_bytes()))
            finally:
                self._run.finish(exit_code=0 if result.is_file() else 1)

    def _show_gifs(self, run: Any) -> None:
        import wandb

        for gif in list_gifs(self._folder):
            if gif not in self._shown:
                self._shown.add(gif)
                video = wandb.Video(str(gif.path), caption=f"return {gif.score:g}", format="gif")
                run.log({"step": gif.step, f"gifs/{gif.prefix.rstrip('_') or 'training'}": video})

    @contextlib.contextmanager
    def _surviving(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._broken:
                say(f"W&B failed, and the run goes on without it: {in_one_line(error)}")
            self._broken = True


def _open(project: str, folder: Path) -> Any:
    import wandb

    identity = folder / "wandb" / "id"  # so that a resumed run goes on with the same one
    if not identity.is_file():
        identity.parent.mkdir(exist_ok=True)
        identity.write_text(uuid.uuid4().hex[:12])
    entity, _, project = project.rpartition("/")
    waits: dict[str, Any] = dict.fromkeys(("login_timeout", "init_timeout", "finish_timeout"), PATIENCE)
    run = wandb.init(
        entity=entity or None,
        project=project,
        dir=folder,
        id=identity.read_text(),
        name=folder.resolve().name,
        resume="allow",
        reinit="create_new",  # the calling program may have a run of its own
        config=read_toml(folder / "config.toml"),
        settings=wandb.Settings(console="off", quiet=True, **waits),
    )
    # W&B's own step must never fall, but ours does when a run resumes from an earlier checkpoint.
    run.define_metric("*", step_metric="step")
    return run
