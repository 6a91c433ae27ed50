"""The lessons before a run. `marl/algorithms/anchor.py` keeps the run from then forgetting them."""

import contextlib
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from marl import references
from marl.config.settings import Code, Config
from marl.envs.batched import BatchedEnv
from marl.envs.registry import build
from marl.errors import UsageError
from marl.nn import Actor
from marl.rollout.collector import Collector, CollectRequest
from marl.rollout.pool import batch_options
from marl.rollout.rollout import PADDING, Rollout, Trajectory
from marl.runs import checkpoints
from marl.runs.actors import load_saved
from marl.runs.opponents import Opponent
from marl.seeds import Purpose, derive_seed, seeded_globals
from marl.training.callbacks import Callback
from marl.training.environments import side_copies
from marl.training.imitation import recordings
from marl.training.imitation.classroom import Asked, Classroom, Following, Teacher
from marl.training.imitation.pupil import Lessons, Pupil
from marl.training.trainer import Training

COPIES = 8
ROUNDS = 5  # of collecting and practising. After the first, a teacher that can be asked lets the pupil lead
LESSON_SHARE = 0.2  # lessons take steps, or time, in this proportion to the run's budget
LESSON_STEPS = (1000, 20_000)  # at least, and at most
MOST_RECORDED = 100_000  # steps
MOST_BYTES = 2**29  # of the observations in all the lessons


def kind_of_teacher(who: Code) -> tuple[str, Any]:
    """Whether it is "code", a "run", a run's "episodes" or a dataset of "minari", and where that is."""
    if callable(who):
        return "code", who
    path = Path(who).expanduser()
    if path.name in ("episodes", "episodes.jsonl") and (path.parent / "config.toml").is_file():
        return "episodes", path.parent
    for folder in (path, path / "data"):
        if (folder / "metadata.json").is_file():
            return "minari", folder
    if run := checkpoints.run_and_checkpoint(who):
        return "run", run
    if references.is_code(who):
        return "code", who
    if re.fullmatch(r"[\w-]+(/[\w-]+)*-v\d+", who):
        return "minari", who
    raise UsageError(f"--imitate must be file.py:function, a run, RUN/episodes or a Minari dataset, not {who}.")


def is_recorded(who: Code) -> bool:
    return kind_of_teacher(who)[0] in ("episodes", "minari")


class Imitation(Callback):
    saved = ("teacher",)

    def __init__(self) -> None:
        self.teacher: dict[str, Any] = {}  # its `mean_return` over so many `episodes`, and the lessons' `steps`

    def teach(self, training: Training) -> None:
        """Call it before a new run."""
        config = training.config
        actor = training.actor
        pupil = Pupil(actor, training.scored, derive_seed(config.seed, Purpose.IMITATION))
        seconds = 60 * (config.minutes or math.inf) * LESSON_SHARE
        lessons: list[Lessons] = []
        with _school(training) as school:
            for turn in range(ROUNDS):
                if turn and training.budget.seconds > seconds:
                    break
                if not turn or school.can_be_asked or actor.is_stateful:  # whose stored states have gone stale
                    rollout, labels = school.collect(actor, is_first=not turn, seconds=seconds / ROUNDS)
                    self._note(rollout, training.scored, school.can_be_asked)
                    lessons = [*lessons * school.can_be_asked, _lessons_in(rollout.trajectory, labels, actor, config)]
                loss = pupil.practise(Lessons.concatenate(lessons))
                training.console.line(f"Lesson {turn + 1} ends with a loss of {loss:.3g}.")
        training.algorithm.start_from_the_actor()

    def _note(self, rollout: Rollout, scored: list[int], took_steps: bool) -> None:
        if not self.teacher:
            returns = rollout.episodes.mean_returns_of(scored)
            score = float(returns.mean()) if len(returns) else None
            self.teacher = {"mean_return": score, "episodes": len(returns), "steps": 0}
        self.teacher["steps"] += rollout.steps * took_steps


def _lessons_in(trajectory: Trajectory, labels: np.ndarray, actor: Actor, config: Config) -> Lessons:
    """The actor's statistics take them in."""
    inputs = trajectory.inputs
    actor.preprocessor.update(inputs, trajectory.rewards if config.measures_rewards else None)
    table = trajectory.sequences(config.sequence_length if actor.is_stateful else 1)
    softened = actor.head.softened(labels, inputs.masks.to(actor.device))
    return Lessons(inputs, trajectory.noise, softened, trajectory.state, (table != PADDING).sum(1)).numpy()


@dataclass
class _School:
    classroom: Classroom
    following: Following
    steps: int  # in a round
    can_be_asked: bool

    def __post_init__(self) -> None:
        self._collector = Collector(self.classroom, self.following)

    def collect(self, actor: Actor, is_first: bool, seconds: float) -> tuple[Rollout, np.ndarray]:
        """With its labels. In the first round the teacher leads, and plays its episodes out so as to have a score."""
        self.following.actor.load_weights(actor.weights())
        self.following.follows = is_first or not self.can_be_asked
        most = self.steps + LESSON_STEPS[1]
        request = CollectRequest(self.steps, self.following.follows, most_steps=most, seconds=seconds)
        return self._collector.collect(request), self.classroom.take_labels()


@contextlib.contextmanager
def _school(training: Training) -> Iterator[_School]:
    config = training.config
    actor = Actor(training.actor.spec, config)  # on the CPU
    spec = actor.spec
    assert config.imitate is not None
    kind, where = kind_of_teacher(config.imitate)
    seed = derive_seed(config.seed, Purpose.IMITATION)
    rng = np.random.default_rng(seed)
    room = MOST_BYTES // (len(spec.agents) * (1 + config.history) * max(spec.observation_layout.nbytes, 1))
    env: BatchedEnv
    teacher: Teacher
    with contextlib.ExitStack() as stack:
        stack.enter_context(seeded_globals(seed))
        if can_be_asked := kind in ("code", "run"):
            source, kwargs = config.environments[0]
            options = batch_options(spec, config, side_copies(config, source, COPIES), seed, draw=False)
            env = stack.enter_context(build(source, kwargs, options))
            teacher = Asked(env, actor, [_as_opponent(kind, where, config, env, training.scored)], rng)
            wanted = LESSON_STEPS[1] if config.steps in (None, 0) else LESSON_SHARE * config.steps
            steps = int(min(np.clip(wanted, *LESSON_STEPS), room)) // ROUNDS
        else:
            episodes = recordings.of_a_run(where, actor) if kind == "episodes" else recordings.of_minari(where, spec)
            recorded = recordings.gathered(episodes, min(MOST_RECORDED, room), str(config.imitate))
            env = teacher = recordings.Playback(spec, recorded, min(len(recorded.lengths), 8 * COPIES))
            steps = len(recorded.actions)
        following = Following(actor, rng, env.copies)
        opponents = [replace(each, is_heard=False) for each in training.opponent_pool.opponents if can_be_asked]
        yield _School(Classroom(env, following, teacher, opponents), following, steps, can_be_asked)


def _as_opponent(kind: str, where: Any, config: Config, env: BatchedEnv, seats: list[int]) -> Opponent:
    """It is asked as an opponent would be, for the seats that learn."""
    if kind == "code" and env.takes_on(references.load(where)):
        raise UsageError(
            f"{references.describe(where)} does not act by this environment's actions, so it cannot teach."
        )
    saved = load_saved(*where) if kind == "run" else None
    assert config.imitate is not None
    return Opponent("the teacher", config.imitate, saved, config.own_modules, seats=tuple(seats))
