"""Plays a recorded episode again, and checks at every step that it is the same episode."""

import bisect
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from marl import references
from marl.config.commands import ReplayOptions
from marl.config.settings import Config, Environment
from marl.envs.batched import BatchedEnv, BatchOptions, TimeStep
from marl.envs.headless import advice_on
from marl.envs.registry import build, is_batched
from marl.envs.spec import EnvSpec, Observation
from marl.errors import RunError, UsageError, in_one_line
from marl.policy.groups import teams_of
from marl.rollout.logbook import check_after, check_of
from marl.runs.actors import load_saved
from marl.runs.logs import MALFORMED, episode_row
from marl.runs.opponents import Opponent, find_opponents
from marl.runs.tapes import Shelf, Tapes
from marl.seeds import seeded_globals
from marl.training.configuring import require_exact, saved_config
from marl.training.environments import evaluation_environments, selection_environments
from marl.viz.camera import NOT_KEPT, Caption
from marl.viz.recordings import Clip
from marl.viz.trace import trace_of

TABLES = {"training": "episodes", "evaluation": "evaluation_episodes"}
NO_PICTURE = 'The environment draws no picture with render_mode="rgb_array".'


class Parted(RunError):
    """The environment does not repeat the episode."""

    def __init__(self, step: int, how: str, is_built_in: bool) -> None:
        when = f"at step {step}" if step else "at step 0, its start"
        cause = "It was recorded on another machine or release" if is_built_in else "It does not follow from its seed"
        super().__init__(f"The replay parts from the recording {when}, with {how}. {cause}, or has been changed.")
        self.step = step


@dataclass(frozen=True)
class Scene:
    """An episode after so many steps. The first has no actions."""

    step: int
    returns: np.ndarray  # [agent]
    before: Observation | None = None  # what the actions were chosen on
    actions: np.ndarray | None = None  # [agent, action], flat
    outcome: TimeStep | None = None
    trace: dict[str, Any] | None = None  # if the negotiation was kept


@dataclass(frozen=True)
class Theatre:
    """Where a run's episodes are played again."""

    folder: Path
    config: Config
    spec: EnvSpec
    opponents: Sequence[Opponent]

    def rerun(self, kind: str, number: int) -> "Rerun":
        """Raises UsageError with the reason if that episode cannot be played."""
        row = episode_row(self.folder, TABLES[kind], number)
        if not row:
            raise UsageError(f"{self.folder / TABLES[kind]}.jsonl has no episode {number}.")
        if (tape := Shelf(self.folder).find(kind, number)) is None:
            raise UsageError(self.why_not_recorded(kind, row))
        try:
            environment = self._environments(kind, row)[tape.envs[0]]
            _ = +row["seed"], +row["return"], [+each for each in row["returns"].values()]  # raises unless it is whole
        except MALFORMED as error:
            raise UsageError(f"The row of episode {number} is damaged, or is not of this run: {error!r}") from None
        return Rerun(self, environment, row, tape)

    def why_not_recorded(self, kind: str, row: Mapping[str, Any]) -> str:
        start = f"Episode {row['episode']} cannot be played"
        if not self.config.record_megabytes:
            return f"{start}: the run has --record-megabytes 0."
        if row.get("seed") is None:
            return f"{start}: it has no seed or actions, since it began under an earlier release or on a GPU."
        if (every := Shelf(self.folder).every) is not None and (row["episode"] % every or every == 1):
            return (
                f"{start}: its recording is gone, to keep within --record-megabytes {self.config.record_megabytes:g}. "
                f"The run has kept its best episodes, its worst, and those whose numbers are multiples of {every}."
            )
        return f"{start}: episodes/ has no recording of it. A run that is still training writes those a little later."

    def _environments(self, kind: str, row: Mapping[str, Any]) -> list[Environment]:
        changes = row.get("env_changes", {})
        if kind == "training":
            return [(source, {**kwargs, **changes}) for source, kwargs in self.config.environments]
        return (evaluation_environments if row.get("closing") else selection_environments)(self.config, changes)


@dataclass
class Rerun:
    theatre: Theatre
    environment: Environment
    row: Mapping[str, Any]  # as in the log
    tape: Tapes  # of this episode alone
    trouble: str = ""  # why there are no pictures, once that is known
    score: float = 0.0  # of its latest scene
    env: BatchedEnv = field(init=False)  # while its scenes last

    def scenes(self, draw: bool) -> Iterator[Scene]:
        """Each is yielded only once it has been found to be as recorded. Raises Parted at the first that is not."""
        theatre = self.theatre
        tape = self.tape
        options = BatchOptions.like(theatre.spec, episode_limit=theatre.config.episode_limit, state=False, draw=draw)
        with seeded_globals(self.row["seed"]), build(*self.environment, options) as self.env:
            env = self.env
            if difference := theatre.spec.difference_to_a_policy(env.spec):
                raise UsageError(f"The run and its environment now differ in their {difference}.")
            seen = self._begin()
            self._require(check_of(seen.leaves)[0] == tape.first_checks[0], 0, "another observation")
            returns = np.zeros(len(env.spec.agents))
            took_part = np.zeros(len(returns), bool)
            is_scored = self.scored()
            yield Scene(0, returns)

            for step, (actions, check) in enumerate(zip(tape.actions, tape.checks, strict=True), 1):
                outcome = env.advance(env.everyone, actions[None].copy())
                returns = returns + outcome.rewards[0]
                took_part |= seen.alive[0] | (outcome.rewards[0] != 0)
                is_last = step == len(tape.actions)
                self._require(check_after(outcome)[0] == check, step, "other rewards or observations")
                self._require(outcome.ended[0] == is_last, step, "no end" if is_last else "an early end")
                if is_last:
                    self._require(self._are_as_logged(returns), step, "other returns than those in the log")
                self.score = float(returns[is_scored].sum() / max((took_part & is_scored).sum(), 1))
                yield Scene(step, returns, seen, actions, outcome, self._trace_at(step - 1))
                seen = outcome.observation

    def picture(self, scene: Scene) -> np.ndarray | None:
        """Of the scene that has just been yielded."""
        if self.trouble:
            return None
        try:
            if self.env.draws_traces:
                return self.env.painter(0)(self.env.pose(0), scene.trace or {})
            picture = self.env.render(0)
        except Exception as error:  # the rest is still worth seeing
            self.trouble = f"The environment's render() raised {in_one_line(error)}{advice_on(error)}"
            return None
        self.trouble = NO_PICTURE if picture is None else ""
        return picture

    def clip(self, has_strip: bool, keeps_all: bool = True) -> Clip:
        """Of an environment that cannot draw, it has only the strips."""
        spec = self.theatre.spec
        talk = self.tape.talk[0]
        slots = talk["speakers"].shape[-1] if talk is not None and "speakers" in talk.dtype.names else 1
        caption = Caption.of(spec, self.theatre.config, slots)
        clip = Clip(spec.fps, keeps_all)
        for scene in self.scenes(draw=True):
            if not (clip.wants_frame or scene.step == len(self.tape.actions)):
                clip.add(None)
                continue
            picture = self.picture(scene)
            heard = NOT_KEPT if scene.step and scene.trace is None else scene.trace or {}
            strip = caption.strip(scene.step, self.score, heard) if has_strip or picture is None else None
            clip.add(np.zeros((1, 480, 3), np.uint8) if picture is None else picture, strip)
        return clip

    def _begin(self) -> Observation:
        env = self.env
        env.fixed_seed = self.row["seed"]
        seen = env.begin(env.everyone)
        outside = [opponent for opponent in self.theatre.opponents if not opponent.is_heard]
        for opponent in map(outside.__getitem__, self.row.get("opponents", ())):
            if opponent.is_code and is_batched(self.environment[0]):
                script = references.load(opponent.who)
                for seat in self._seats_of(opponent.team) if env.takes_on(script) else ():
                    env.hand_over(0, seat, script)
        return seen

    def _seats_of(self, team: str) -> list[int]:
        teams = teams_of(self.theatre.spec.agents, self.theatre.config.teams)
        return [seat for seat, own in enumerate(teams) if own == team]

    def scored(self) -> np.ndarray:
        """[agent] bool: no opponent plays it."""
        theirs = [seat for opponent in self.theatre.opponents for seat in self._seats_of(opponent.team)]
        return ~np.isin(np.arange(len(self.theatre.spec.agents)), theirs)

    def _trace_at(self, steps_taken: int) -> dict[str, Any] | None:
        """That of the decision in force."""
        if (talk := self.tape.talk[0]) is None:
            return None
        latest = bisect.bisect_right(talk["step"], steps_taken) - 1
        if latest < 0 or steps_taken - talk["step"][latest] >= self.theatre.config.action_repeat:
            return None
        return trace_of(self.theatre.spec, talk[latest])

    def _are_as_logged(self, returns: np.ndarray) -> bool:
        pairs = zip(self.theatre.spec.agents, returns.tolist(), strict=True)
        return all(math.isclose(own, self.row["returns"].get(agent, 0), abs_tol=1e-9) for agent, own in pairs)

    def _require(self, is_as_recorded: Any, step: int, how: str) -> None:
        if not is_as_recorded:
            raise Parted(step, how, is_batched(self.environment[0]))


def theatre_of(folder: Path, options: ReplayOptions) -> Theatre:
    config = saved_config(folder)
    if options.env:
        if len(options.env) != len(config.env):
            raise UsageError(f"--env says where the run's own environments are now, and it had {len(config.env)}.")
        config = replace(config, env=options.env)
    own = [*config.env_kwargs, *config.eval_env_kwargs]
    require_exact(folder / "config.toml", [table.keys() - options.env_kwargs.keys() for table in own])
    config = replace(config, env_kwargs=tuple({**each, **options.env_kwargs} for each in config.env_kwargs))
    spec = EnvSpec(**load_saved(folder, "latest", parts=())["env"])
    return Theatre(folder, config, spec, find_opponents(config.opponent, config, folder))
