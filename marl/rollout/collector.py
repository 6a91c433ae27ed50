"""The loop that plays a batch of copies, on the CPU or a GPU. Training, workers and evaluation all use it.

Every decision is made for every copy, on arrays of one shape. A mask says which copies are still playing.
"""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from marl.batches import Array, as_tensors, library_of, map_arrays
from marl.envs.batched import TimeStep
from marl.envs.spec import EnvSpec, Observation
from marl.policy.step import Carry, Percept, Record
from marl.rollout.exploration import Exploration, Player, Uniform
from marl.rollout.logbook import Entries
from marl.rollout.recorder import PACKED_EVERY, Bonus, Recorder
from marl.rollout.rollout import Episodes, Rollout
from marl.runs.tapes import SIXTEENTHS
from marl.state import Stateful


@dataclass(frozen=True)
class CollectRequest:
    steps: int  # at least this many; a pool shares them among its collectors
    whole_episodes: bool  # then each copy plays its episode out
    random_steps: int = 0  # the first so many are random
    env: int = 0  # which of a pool's environments
    seconds: float = math.inf  # the run's time is up after this, so stop wherever the episodes are
    progress: float = 0.0  # the share of the run's budget that is spent
    number: int = 0  # of the batch, within its run
    # Episodes are played out no further than this many steps in all, or for no longer than this.
    most_steps: float = math.inf
    patience: float = math.inf

    def is_cut_off(self, taken: int, seconds: float) -> bool:
        """Collecting must stop wherever the episodes are."""
        enough = not self.whole_episodes or taken >= self.most_steps or seconds > self.patience
        return seconds > self.seconds or (taken >= self.steps and enough)

    def steps_until_a_change(self, taken: int) -> float:
        """Until the random steps are over, or else the batch may be."""
        most = max(self.steps, self.most_steps) if self.whole_episodes else self.steps
        return (min(most, self.random_steps) if taken < self.random_steps else most) - taken


class Arena(Stateful, ABC):
    """An environment as the collector sees it: a row for every copy, and a mask `which` [copy] of those that work.

    Its arrays are the environment's own kind: numpy on the host, and tensors on a GPU.
    """

    env: Any
    is_remote: bool  # to read anything from it means waiting, so the collector looks only after many decisions

    @abstractmethod
    def placed(self, tree: Any) -> Any:
        """Arrays or tensors as its own kind."""

    @property
    def spec(self) -> EnvSpec:
        return self.env.spec

    @abstractmethod
    def begin(self, which: Array, seen: Observation) -> Observation:
        """`seen`, with a new episode in those copies."""

    @abstractmethod
    def advance(self, which: Array, actions: Array, so_far: TimeStep) -> TimeStep:
        """Step those copies with encoded actions, and add their rewards to those `so_far`. The rest stand still."""

    @abstractmethod
    def finish(self, which: Array) -> None:
        """The episodes of those copies have just ended."""

    @abstractmethod
    def watch(self, record: Record, playing: Array, at_random: bool) -> None:
        """Called with each decision, before it is carried out."""

    @abstractmethod
    def take_episodes(self) -> list[Episodes]:
        """Those that have finished since the last call."""

    @abstractmethod
    def take_filming_seconds(self) -> float: ...

    def take_entries(self) -> Entries | None:
        """Those of the same episodes, if it keeps a logbook."""
        return None

    def captured(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """A function of tensors that calls `begin`, `advance` and `finish`, in the quickest form that it can take."""
        return function


class Collector(Stateful):
    saved = ("arena", "exploration", "_carry", "_percept")

    def __init__(
        self,
        arena: Arena,
        exploration: Exploration,
        first_copy: int = 0,
        bonus: Bonus | None = None,
        is_brief: bool = False,
        rounds_actions: bool = False,
    ) -> None:
        """It `rounds_actions` to sixteenths as the environment gets them."""
        self._rounds_actions = rounds_actions
        actor = exploration.actor
        copies = arena.env.copies
        self.arena = arena
        self.exploration = exploration
        self.steps_played = 0  # by `play_out`
        self._bonus = bonus
        self._player = Player(exploration, is_brief=is_brief)
        self._random_player = Player(Uniform(exploration), is_brief=is_brief)
        self._step = self._player.step
        self._repeat = actor.config.action_repeat
        self._follow = arena.captured(self._followed)
        self._begin = arena.captured(self._begun)

        self._numbers = arena.placed(np.arange(copies) + first_copy)
        self._everyone = arena.placed(np.ones(copies, bool))
        nobody = np.zeros((copies, len(arena.spec.agents)), bool)
        no_rewards = nobody.astype(np.float32)
        self._nothing = arena.placed((no_rewards, nobody, nobody, nobody[:, 0]))  # no rewards, and no endings
        self._carry = self._step.start(copies)
        self._percept = arena.placed(Percept(arena.spec.blank(copies), no_rewards, nobody, self._repeat))
        self.restart()

    def collect(self, request: CollectRequest) -> Rollout:
        start = time.monotonic()
        self.exploration.progress = request.progress
        recorder = Recorder(self._step, self._numbers, self._bonus)
        episodes = [Episodes.blank(0, len(self.arena.spec.agents))]
        playing = self._everyone
        wanted = self.arena.placed(np.array(request.steps))  # the steps that are still to be taken
        taken = decisions = 0
        while True:
            for _ in range(self._decisions_before_looking(request, taken, decisions)):
                playing, wanted = self.play_a_decision(playing, wanted, taken < request.random_steps, recorder)
                decisions += 1
            taken = request.steps - int(wanted)
            episodes += self.arena.take_episodes()
            if request.is_cut_off(taken, time.monotonic() - start) or not playing.any():
                break
        self.restart(~playing)  # only now, since a VectorEnv's episode would have run on unseen
        return Rollout(
            *recorder.by_copy(),
            episodes=Episodes.concatenate(episodes),
            steps=taken,
            layout=self.arena.spec.observation_layout,
            cut_short=request.whole_episodes and bool(playing.any()),
            filming_seconds=self.arena.take_filming_seconds(),
            entries=self.arena.take_entries(),
        )

    def play_a_decision(
        self, playing: Array, wanted: Array, at_random: bool, recorder: Recorder
    ) -> tuple[Array, Array]:
        """Returns the copies that play on, and the steps that are still wanted."""
        record = self._decide(playing, at_random)
        outcome, self._percept, playing_on, wanted = self._follow(self._carry, self._percept, playing, wanted)
        self._reset_exploration(outcome.ended & playing_on)
        recorder.add(playing, record, self._carry, outcome)
        return playing_on, wanted

    def play_out(self, most_steps: float = math.inf) -> Episodes:
        """Finish the episode in each copy, keeping only the scores. The collector is then spent until `restart`.

        After `most_steps`, it finishes only as far as the first copy that is still playing. To keep all that happen to
        have ended would favour short episodes.
        """
        playing = kept = self._everyone
        limit = self.steps_played + most_steps
        while playing.any():
            self._decide(playing, at_random=False)
            outcome, steps = self._held(self._carry, self._percept, playing)
            self._percept = Percept.after(outcome, self._repeat)
            self.steps_played += int(steps)
            playing = playing & ~outcome.ended
            if self.steps_played > limit and playing.any() and not self.arena.env.lockstep:
                kept = self._numbers <= self._numbers[playing][0]
                playing = playing & kept
        self.arena.finish(kept)
        return Episodes.concatenate(self.arena.take_episodes())

    def restart(self, which: Array | None = None) -> None:
        """Begin a new episode in those copies, or in all."""
        which = self._everyone if which is None else which
        self._percept = self._begin(which, self._percept)
        self._reset_exploration(which)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # They are restored in place, and their parts may share memory.
        self._carry, self._percept = map_arrays(_own_copy, (self._carry, self._percept))
        super().load_state_dict(state)

    def _reset_exploration(self, which: Array) -> None:
        if self.arena.is_remote or which.any():
            self.exploration.reset(as_tensors(which, self._step.actor.device))

    def _decide(self, playing: Array, at_random: bool) -> Record:
        self._carry, _, record = (self._random_player if at_random else self._player)(self._carry, self._percept)
        self.arena.watch(record, playing, at_random)
        return record

    def _followed(
        self, carry: Carry, percept: Percept, playing: Array, wanted: Array
    ) -> tuple[TimeStep, Percept, Array, Array]:
        """Carry a decision out. Returns what it led to, and the next `percept`, `playing` and `wanted`."""
        outcome, steps = self._held(carry, percept, playing)
        self.arena.finish(outcome.ended)
        wanted = wanted - steps
        restarting = outcome.ended & (wanted > 0)
        percept = self._begun(restarting, Percept.after(outcome, self._repeat))
        return outcome, percept, (playing & ~outcome.ended) | restarting, wanted

    def _held(self, carry: Carry, percept: Percept, playing: Array) -> tuple[TimeStep, Array]:
        """Step each copy for as long as its action holds, and count the steps.

        A copy that must decide early waits for the others, so that the policy runs once for all of them.
        """
        carry = self.arena.placed(replace(carry, history=None, state={}))  # type: ignore[arg-type]
        actions = carry.actions
        if self._rounds_actions:
            actions = (actions * SIXTEENTHS).round() / SIXTEENTHS + 0.0  # which leaves no negative zero
        outcome = self.arena.advance(playing, actions, TimeStep(percept.seen, *self._nothing))
        holding = playing
        steps = playing.sum()
        for elapsed in range(1, self._repeat):
            holding = holding & ~outcome.ended & self._step.holds(carry, Percept.after(outcome, elapsed))
            if not (self.arena.is_remote or holding.any()):
                break
            outcome = self.arena.advance(holding, actions, outcome)
            steps = steps + holding.sum()
        return outcome, steps

    def _begun(self, which: Array, percept: Percept) -> Percept:
        if not (self.arena.is_remote or which.any()):
            return percept
        return replace(percept, seen=self.arena.begin(which, percept.seen), departed=percept.departed | which[:, None])

    def _decisions_before_looking(self, request: CollectRequest, taken: int, made: int) -> int:
        if not self.arena.is_remote:
            return 1
        room = min(request.steps_until_a_change(taken) / (len(self._numbers) * self._repeat), PACKED_EVERY)
        # Nobody knows when the last episode will end. Doubling wastes less than half on copies that only wait.
        return max(1, math.ceil(min(room, made) if request.whole_episodes else room))


def _own_copy(array: Array) -> Array:
    return library_of(array).asarray(array, copy=True)
