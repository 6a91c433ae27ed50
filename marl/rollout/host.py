"""An environment that the host steps, in numpy. Only the copies that are asked for do any work."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from marl.batches import Array, as_tensors, in_numpy
from marl.envs.batched import BatchedEnv, TimeStep
from marl.envs.figures import Figures
from marl.envs.spec import Observation
from marl.errors import RunError
from marl.nn import Actor
from marl.policy.step import Record
from marl.rollout.collector import Arena
from marl.rollout.exploration import Exploration, require_finite
from marl.rollout.logbook import Entries, Logbook
from marl.rollout.opposition import Opposition
from marl.rollout.rollout import Episodes
from marl.runs.opponents import Opponent, scored_seats
from marl.state import Stateful
from marl.viz.camera import Camera, Filming


class EpisodeStatistics(Stateful):
    """Follows the episode in each copy: its raw returns, its length and, for some, its frames."""

    saved = ("_running", "_started")

    def __init__(self, env: BatchedEnv, actor: Actor, filming: Filming) -> None:
        agents = len(env.spec.agents)
        self.env = env
        self.camera = Camera(env, actor, filming)
        self.hidden = np.zeros(agents, bool)  # the agents that the actor never sees
        self.scored = list(range(agents))  # the seats that no opponent plays
        self._running = Episodes.blank(env.copies, agents)
        self._started = 0

    def start(self, copies: np.ndarray) -> None:
        self._running[copies] = Episodes.blank(len(copies), len(self.hidden))
        self.camera.start(copies, self._started)
        self._started += len(copies)

    def listen(self, record: Record, playing: np.ndarray, at_random: bool) -> None:
        """Call on every decision."""
        self.camera.listen(record.inputs, record.state, record.noise, at_random)

    def count(self, copies: np.ndarray, present: np.ndarray, timestep: TimeStep) -> None:
        """Call after every environment step."""
        self._running.count(copies, present, timestep.rewards)
        if self.camera.rolling:
            scores = self._running.mean_returns_of(self.scored).tolist()
            for copy in sorted(self.camera.rolling.keys() & copies.tolist()):
                self.camera.shoot(copy, scores[copy])

    def finish(self, copies: np.ndarray) -> Episodes:
        episodes = self._running[copies]
        if self.camera.rolling:
            episodes.clips[:] = [self.camera.finish(copy) for copy in copies.tolist()]
        return episodes

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.camera.rolling.clear()  # frames are not saved


class HostArena(Arena):
    saved: tuple[str, ...] = ("env", "statistics")
    is_remote = False

    def __init__(
        self,
        statistics: EpisodeStatistics,
        exploration: Exploration,
        opponents: Sequence[Opponent] = (),
        logbook: Logbook | None = None,
        costs: Sequence[str] = (),
    ) -> None:
        """The `costs` are keys of the infos, which only an arena with a logbook reads."""
        self._costs = costs
        self._exploration = exploration
        self._logbook = logbook
        self.env = statistics.env
        self.statistics = statistics
        self._finished: list[Episodes] = []
        self._opposition = None
        statistics.scored = scored_seats(exploration.actor, opponents)
        self._is_scored = np.isin(np.arange(len(self.spec.agents)), statistics.scored)
        if outside := [opponent for opponent in opponents if not opponent.is_heard]:
            rng = np.random.default_rng(exploration.rng.integers(2**63))
            self._opposition = Opposition(self.env, exploration.actor, outside, rng)
            self.saved = (*self.saved, "_opposition")
            statistics.hidden = self._opposition.hidden

    def placed(self, tree: Any) -> Any:
        return in_numpy(tree)

    def begin(self, which: np.ndarray, seen: Observation) -> Observation:
        copies = which.nonzero()[0]
        new = self.env.begin(copies)
        self.statistics.start(copies)
        if self._logbook is not None:
            self._logbook.begin(copies, new.leaves, self._exploration.progress)
        return _merged(new if self._opposition is None else self._opposition.begun(copies, new), copies, seen)

    def advance(self, which: np.ndarray, actions: np.ndarray, so_far: TimeStep) -> TimeStep:
        copies = which.nonzero()[0]
        others = self._opposition
        flat = self.spec.layout.to_flat(actions.take(copies, 0))
        present = so_far.observation.alive.take(copies, 0)
        if others is not None:
            flat = others.with_their_actions(copies, flat)
            present = others.present(copies)
        new = self.env.advance(copies, flat)
        self.statistics.count(copies, present, new)
        figures = {} if self._logbook is None else self.env.figures(copies)
        if self._logbook is not None:
            self._logbook.step(copies, flat, new, figures)
        if others is not None:
            new = others.stepped(copies, new)
        return TimeStep(
            observation=_merged(new.observation, copies, so_far.observation),
            rewards=_scattered(so_far.rewards.take(copies, 0) + new.rewards, copies, so_far.rewards),
            terminated=_scattered(new.terminated, copies, so_far.terminated),
            truncated=_scattered(new.truncated, copies, so_far.truncated),
            ended=_scattered(new.ended, copies, so_far.ended),
            costs=self._with_costs(so_far, copies, figures) if self._costs else None,
        )

    def _with_costs(self, so_far: TimeStep, copies: np.ndarray, figures: Figures) -> np.ndarray:
        costs = np.zeros((*so_far.rewards.shape, len(self._costs)), np.float32)
        for column, name in enumerate(self._costs):
            if name in figures:
                costs[copies, :, column] = figures[name].reshape(len(copies), -1)
                if np.isinf(costs).any():
                    raise RunError(f"The environment gave an infinity for the cost {name}.")
        return np.nan_to_num(costs, copy=False) + (0 if so_far.costs is None else so_far.costs)

    def finish(self, which: np.ndarray) -> None:
        if not len(copies := which.nonzero()[0]):
            return
        self._finished.append(episodes := self.statistics.finish(copies))
        if self._logbook is not None:
            others = self._opposition
            opponents = np.zeros((len(copies), 0), bool) if others is None else others.playing_in(copies)
            self._logbook.finish(copies, episodes.present & self._is_scored, opponents)

    def watch(self, record: Record, playing: np.ndarray, at_random: bool) -> None:
        require_finite(record)
        self.statistics.listen(record, playing, at_random)
        if self._logbook is not None and not at_random:
            self._logbook.hear(record, playing)

    def take_episodes(self) -> list[Episodes]:
        finished = self._finished
        self._finished = []
        return finished

    def take_filming_seconds(self) -> float:
        return self.statistics.camera.take_seconds()

    def take_entries(self) -> Entries | None:
        return None if self._logbook is None else self._logbook.take()

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | ({} if self._logbook is None else {"logbook": self._logbook.state_dict()})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        if self._logbook is not None:
            self._logbook.load_state_dict(state.get("logbook"))  # a GPU keeps none


def _merged(new: Observation, copies: np.ndarray, old: Observation) -> Observation:
    if len(copies) == len(old.alive):
        return new
    return new.map(lambda rows, whole: _scattered(rows, copies, whole), old)


def _scattered(rows: Array, copies: np.ndarray, old: Array) -> Array:
    """`old`, with those rows for those copies. A VectorEnv's observations may be tensors on a GPU."""
    if len(rows) == len(old):
        return rows
    if not isinstance(old, np.ndarray):
        return old.index_copy(0, *as_tensors((copies, rows), old.device))
    whole = old.copy()
    whole[copies] = rows
    return whole
