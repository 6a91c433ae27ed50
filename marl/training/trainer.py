"""The training loop, the same for every algorithm."""

import dataclasses
import json
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from marl.algorithms import Algorithm
from marl.budget import Budget, Clock, Interval
from marl.config.settings import Config
from marl.envs.registry import is_batched
from marl.errors import UsageError
from marl.policy.actor import Actor
from marl.rollout.pool import Pool
from marl.rollout.rollout import Episodes
from marl.runs.opponents import scored_seats
from marl.training.batching import Batching
from marl.training.callbacks import Callback, Episode
from marl.training.console import Console
from marl.training.environments import labels, require_same_spaces
from marl.training.evaluation import Evaluator
from marl.training.interrupts import Interrupts
from marl.training.metrics import Averages, Unread
from marl.training.opponent_pool import JOININGS, OpponentPool

EVALUATIONS_PER_RUN = 10


class Training:
    """A run in progress. Callbacks may use `path`, `steps`, `episodes`, `progress`, `log`, `stop` and `change_env`."""

    path: Path  # set once everything else has been checked
    settings: Mapping[str, str] = {}  # then too: those in its config.toml that must not be edited

    def __init__(
        self,
        config: Config,
        actor: Actor,
        algorithm: Algorithm,
        pool: Pool,
        console: Console,
        opponent_pool: OpponentPool,
    ) -> None:
        self.config = config
        self.actor = actor
        self.pool = pool
        self.console = console
        self.algorithm = algorithm
        self.opponent_pool = opponent_pool
        self.evaluator = Evaluator(actor.spec, config, opponent_pool.opponents, algorithm.stochastic)
        self.env_labels = labels(config.environments)
        self.scored = scored_seats(actor, opponent_pool.opponents)
        self.budget = Budget(config.steps, config.minutes)
        self.clock = Clock()
        self.averages = Averages()
        self.interrupts = Interrupts()
        self._batching = Batching(config)
        self.callbacks: Sequence[Callback] = []
        self.episodes = self._batches = 0
        self.env_changes: dict[str, Any] = {}
        self.stopped_because = ""
        self.is_over = False
        self.reopened = False  # its last checkpoint says that it is over, and it has a new budget
        # Nobody can save what is inside the user's own environment, or inside an opponent that keeps state.
        self._savable = all(map(is_batched, config.env)) and not any(
            each.keeps_state for each in opponent_pool.opponents
        )
        self._mid_batch = False
        self._unclaimed: dict[str, Any] = {}

    @property
    def steps(self) -> int:
        return self.budget.steps

    @property
    def progress(self) -> float:
        """From 0 to 1."""
        return self.budget.progress

    @property
    def env_in_turn(self) -> int:
        return self._batches % len(self.env_labels)

    def log(self, name: str, value: float) -> None:
        """Add to the next row of metrics, which holds the mean of the values given."""
        if name in ("step", "seconds", "episodes"):
            raise UsageError(f"The metric {name} is the run's own. Log under another name.")
        if math.isfinite(value):
            self.averages.add(str(name), value)

    def stop(self, reason: str = "a callback asked") -> None:
        """End the run, as if its budget were spent, at the next point where it could evaluate."""
        self.stopped_because = reason

    def change_env(self, **kwargs: Any) -> None:
        """Change keyword arguments of the training environments, which then start new episodes."""
        try:
            changes = json.loads(json.dumps(self.env_changes | kwargs))
        except TypeError as error:
            raise UsageError(f"change_env takes JSON data, which a checkpoint can hold: {error}.") from None
        require_same_spaces(self.actor.spec, self.config, changes)
        self.env_changes = changes
        self._start_new_episodes()

    def run(self) -> None:
        """Train until the budget is spent. After Ctrl-C, finish in good order and raise KeyboardInterrupt."""
        evaluations = Interval(self.budget, self.config.eval_every, EVALUATIONS_PER_RUN)
        self._joinings = Interval(self.budget, None, JOININGS)
        # After Ctrl-C in the last evaluation, that evaluation is all that is left to do.
        collect = self.config.steps != 0 and not (self.steps and (self.progress >= 1 or self.stopped_because))
        with self.interrupts.held():
            self._tell("on_start")
        try:
            if collect and self.config.imitate is not None and not self.evaluator.has_played:
                self._evaluate(is_last=False)  # so the best checkpoint is never worse than the pupil as it was taught
            while not self.is_over:
                # Only between batches can everything be saved, so it is worth waiting for.
                with self.interrupts.put_off(self._savable):
                    self._take_batch(evaluations, collect)
                collect = True
        except KeyboardInterrupt:
            self._finish()
            raise
        else:
            self._finish()
        finally:
            self.console.end_progress()

    def _evaluate(self, is_last: bool) -> None:
        with self.clock.timing("evaluate"):
            evaluation = self.evaluator.play(self.actor.weights(), self.env_changes, self.steps, self.episodes, is_last)
        with self.interrupts.held():
            self._tell("on_evaluation", evaluation)

    def _take_batch(self, evaluations: Interval, collect: bool) -> None:
        """Collect, learn, and evaluate if it is time to."""
        self._mid_batch = True
        updates = Averages()
        overlap = self.algorithm.overlaps(self.config)
        try:
            if collect:
                self._collect(lambda: self._learn(updates) if overlap else None)
            if not overlap or self.progress >= 1:
                self._learn(updates)
        finally:
            with self.interrupts.held():
                self.opponent_pool.release()
        if self._joinings.due() and self.config.self_play:
            self.opponent_pool.remember(self.steps)

        over = self.progress >= 1 or bool(self.stopped_because)
        is_due = evaluations.due() and self.algorithm.has_learned
        if over or (is_due and self.evaluator.can_afford(self.steps, self.episodes)):
            self._evaluate(is_last=over)
        self.is_over = over or bool(self.stopped_because)
        with self.interrupts.held():
            self._mid_batch = False
            self._batches = self._batches + 1
            self._tell("on_update_end", updates.take())

    def _collect(self, meanwhile: Callable[[], None]) -> None:
        request = self._batching.within_budget(self.algorithm.request(self.budget), self.steps)
        seconds = self.budget.seconds_left
        progress = self.progress
        request = dataclasses.replace(
            request, env=self.env_in_turn, seconds=seconds, progress=progress, number=self._batches
        )
        with self.clock.timing("collect"):
            weights = self.opponent_pool.weights_to_collect(learns_at_once=self.algorithm.experience is None)
            rollout = self.pool.collect(weights, request, meanwhile)
        self.averages.add("time/step_ms", 1000 * self.clock.last, rollout.steps)
        with self.interrupts.held():
            self.budget.steps += rollout.steps
            self._note_turns(bool(rollout.trajectory.inputs.waiting.any()))
            if rollout.cut_short and self.progress < 1:
                self.console.notice(self._batching.change_to_fragments(request, rollout))
            with self.clock.timing("update"):
                self.algorithm.take(rollout)
            self._tell("on_rollout_end", rollout)
            for episode in self._each(rollout.episodes):
                self.episodes += 1
                self._tell("on_episode_end", episode)

    def _note_turns(self, has_turns: bool) -> None:
        """A ParallelEnv shows that only in play. Evaluations and saved policies must know it from their first step."""
        if has_turns and not self.actor.spec.has_turns:
            self.actor.spec = self.evaluator.actor.spec = dataclasses.replace(self.actor.spec, has_turns=True)

    def _learn(self, means: Averages) -> None:
        updates = self.algorithm.updates(self.budget)
        unread = Unread()
        try:
            while self.budget.seconds_left > 0:
                with self.interrupts.held(), self.clock.timing("update"):
                    self.opponent_pool.hold()
                    metrics = next(updates, StopIteration)
                if metrics is StopIteration:
                    return
                if not isinstance(metrics, Mapping):
                    raise UsageError(f"An update's metrics must be a dict of numbers, not {metrics!r}.")
                unread.add(metrics)
                self.log("time/update_ms", 1000 * self.clock.last)
        finally:
            with self.interrupts.held(), self.clock.timing("update"):
                self.algorithm.require_finite()
                for name, value in unread.read():
                    means.add(name, value)
                    self.log(name, value)
            if self.actor.device.type != "cpu":  # the updates were only queued until now
                self.averages.add_to_total("time/update_ms", 1000 * self.clock.last)

    def _finish(self) -> None:
        with self.interrupts.held():
            self._tell("on_finish")

    def _tell(self, event: str, *details: Any) -> None:
        for callback in self.callbacks:
            getattr(callback, event)(self, *details)

    def _each(self, episodes: Episodes) -> Iterator[Episode]:
        env = self.env_labels[self.env_in_turn]
        summaries = episodes.summaries(self.actor.spec.agents, self.scored)
        for summary, clip in zip(summaries, episodes.clips.tolist(), strict=True):
            yield Episode(self.episodes, env, *summary, clip)

    def _start_new_episodes(self) -> None:
        self.pool.restart(self.env_changes, self.steps)
        self.algorithm.cut_episodes()

    def state_dict(self) -> dict[str, Any]:
        states = {name: callback.state_dict() for name, callback in self._named_callbacks().items()}
        return {
            "policy": self.actor.state_dict(),
            "learner": self.algorithm.state_dict(),
            "experience": {} if (kept := self.algorithm.experience) is None else kept.state_dict(),
            "collectors": self.pool.state_dict() if self._savable and not self._mid_batch else None,
            "self_play": self.opponent_pool.state_dict() if self.config.self_play else None,
            "callbacks": self._unclaimed | {name: state for name, state in states.items() if state},
            "loop": {
                "batches": self._batches,
                "fragment": self._batching.fragment,
                "settings": self.settings,
                "stopped_because": self.stopped_because,
                "is_over": self.is_over,
                "averages": self.averages.state_dict(),
                "evaluator": self.evaluator.state_dict(),
                "times": dict(self.clock.totals),
                "torch_rng": torch.get_rng_state(),  # the user's algorithm may draw from it
            },
        }

    def load(self, saved: Mapping[str, Any]) -> None:
        """Carry on from a checkpoint."""
        state = saved["state"]
        loop = saved["state"]["loop"]
        self.actor.load_state_dict(state["policy"])
        self._note_turns(saved["env"]["has_turns"])
        self.algorithm.load_state_dict(state["learner"])
        replay_fits = self._load_replay(state["experience"])
        if self.config.self_play:
            self.opponent_pool.load_state_dict(state["self_play"])
        callbacks = self._named_callbacks()
        for name, callback in callbacks.items():
            if name in state["callbacks"]:
                callback.load_state_dict(state["callbacks"][name])
        # Kept for a later resume that is given those callbacks again.
        self._unclaimed = {name: own for name, own in state["callbacks"].items() if name not in callbacks}
        for name in self._unclaimed:
            self.console.notice(f"The run had a callback with state, {name}, and resumes without it.")
        self.averages.load_state_dict(loop["averages"])
        self.evaluator.load_state_dict(loop["evaluator"])
        self.clock.totals |= loop["times"]
        self.episodes = saved["episodes"]
        self._batches = loop["batches"]
        self.env_changes = saved["env_changes"]
        self._batching.fragment = loop["fragment"]
        self.budget.steps = saved["step"]
        self.stopped_because = loop["stopped_because"]
        self.is_over = loop["is_over"]
        if state["collectors"] is None or not (self._savable and replay_fits):
            self._start_new_episodes()
        else:
            if self.env_changes:
                self.pool.restart(self.env_changes, self.steps)
            self.pool.load_state_dict(state["collectors"])
        torch.set_rng_state(loop["torch_rng"])

    def _load_replay(self, saved: dict[str, Any]) -> bool:
        """Returns whether it ends where the checkpoint's episodes in progress stand."""
        if (replay := self.algorithm.experience) is None:
            return True
        if not saved:
            self.console.notice("The run's replay is missing or damaged, so it goes on with an empty one.")
            return False
        replay.load_state_dict(saved)
        return "back_to" not in saved or replay.wind_back(saved["back_to"])

    def _named_callbacks(self) -> dict[str, Callback]:
        seen: Counter[str] = Counter()
        named = {}
        for callback in self.callbacks:
            name = type(callback).__name__
            seen[name] += 1
            named[name if seen[name] == 1 else f"{name}#{seen[name]}"] = callback
        return named
