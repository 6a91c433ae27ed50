"""`marl replay`: a run's episode, played again from its recording."""

import dataclasses
import os
import re
from pathlib import Path
from typing import Any

from marl.config.commands import PlayOptions, ReplayOptions
from marl.config.layers import build_options
from marl.errors import UsageError, say
from marl.evaluation.inspection import Stage
from marl.runs.folder import existing
from marl.runs.opponents import scored_seats
from marl.training.archive import noted
from marl.training.hardware import using_threads
from marl.training.reruns import Rerun, Theatre, theatre_of
from marl.viz.camera import Filming
from marl.viz.recordings import require_mp4, write_gif, write_mp4

EVALUATION = "eval-"  # before the number of an evaluation's episode


def replay(run: str | os.PathLike, episode: int | str, **options: Any) -> dict[str, Any]:
    """Draw an episode of episodes.jsonl or, as "eval-N", of evaluation_episodes.jsonl. Returns what `--json` prints.

    Every flag of `marl replay` is a keyword. Raises RunError if the environment does not repeat the episode.
    """
    chosen = build_options(ReplayOptions, options)
    folder = existing(run)
    path = folder / "watch" / f"episode_{episode}.gif" if chosen.out is None else Path(chosen.out).expanduser()
    if path.suffix not in (".gif", ".mp4"):
        raise UsageError(f"--out must name a .gif or an .mp4 file, not {path}.")
    if path.suffix == ".mp4":
        require_mp4()
    rerun = theatre_of(folder, chosen).rerun(*kind_and_number(str(episode)))
    clip = rerun.clip(chosen.gif_strip)
    if rerun.trouble:
        say(f"{rerun.trouble} So the file shows only the negotiation.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        (write_mp4 if path.suffix == ".mp4" else write_gif)(path, clip)
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}. Choose another --out.") from None
    replayed = {"return": rerun.score, "has_negotiation": rerun.tape.talk[0] is not None, "file": str(path)}
    return {**rerun.row, **replayed}


def kind_and_number(episode: str) -> tuple[str, int]:
    if not (match := re.fullmatch(rf"({EVALUATION})?([0-9]{{1,18}})", episode)):
        raise UsageError(f"An episode is a number, or {EVALUATION}NUMBER for one of an evaluation, not {episode!r}.")
    return "evaluation" if match[1] else "training", int(match[2])


def played_anew(theatre: Theatre, checkpoint: str, seed: int) -> Rerun:
    """What a checkpoint does in the run's first environment, on the seed of an episode."""
    with using_threads(1):
        stage = Stage.of(theatre.folder, PlayOptions(checkpoint=checkpoint))
        source, kwargs = theatre.config.environments[0]
        environment = source, {**kwargs, **stage.saved["env_changes"]}
        plan = dataclasses.replace(stage.plan(1, Filming()), talk_bytes=1, episode_seed=seed)
        actor = stage.actors()[0]
        played = plan.play(actor, environment)
    ((length, score, returns),) = played.episodes.summaries(theatre.spec.agents, scored_seats(actor, plan.opponents))
    row = {
        "step": stage.saved["step"],
        "length": length,
        "return": score,
        "returns": returns,
        **next(noted(played.entries)),
    }
    assert played.entries.tapes is not None
    return Rerun(theatre, environment, row, played.entries.tapes)
