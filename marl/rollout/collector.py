"""The loop that plays a batch of copies. Training, workers and evaluation all use it.

Every decision is made for every copy, on tensors of one shape. A mask says which copies are still playing.
"""

import functools
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from marl.batches import in_numpy
from marl.envs.batched import BatchedEnv, TimeStep
from marl.nn import ActorInput
from marl.policy.step import ActorStep, Decision
from marl.rollout.bonus import Bonus
from marl.rollout.exploration import Exploration
from marl.rollout.host import HostEnv
from marl.rollout.opposition import Opposition
from marl.rollout.recorder import Record, Recorder
from marl.rollout.rollout import Episodes, Rollout
from marl.rollout.statistics import EpisodeStatistics
from marl.runs.opponents import Opponent, scored_seats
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


class Collector(Stateful):
    saved: tuple[str, ...] = ("env", "exploration", "statistics", "_inputs", "_state")

    def __init__(
        self,
        env: BatchedEnv,
        exploration: Exploration,
        statistics: EpisodeStatistics,
        first_copy: int = 0,
        bonus: Bonus | None = None,
        opponents: Sequence[Opponent] = (),
    ) -> None:
        self.env, self.exploration, self.statistics, self._bonus = env, exploration, statistics, bonus
        actor = exploration.actor
        self._opposition = None
        if outside := [opponent for opponent in opponents if not opponent.is_heard]:
            rng = np.random.default_rng(exploration.rng.integers(2**63))
            self._opposition = Opposition(env, actor, outside, rng)
            self.saved, statistics.hidden = (*self.saved, "_opposition"), self._opposition.hidden
        statistics.scored = scored_seats(actor, opponents)
        self.steps_played = 0  # by `play_out`
        self._host = HostEnv(env, statistics, self._opposition, actor.device)
        self._step, self._repeat = ActorStep(actor), actor.config.action_repeat
        self._copies = torch.arange(env.copies, device=actor.device) + first_copy
        self._everyone = torch.ones_like(self._copies, dtype=torch.bool)
        self._inputs = ActorInput.blank(env.spec, env.copies, actor.config.history).to(actor.device)
        self._state = actor.initial_state(env.copies)
        # Small operations are quicker in inference mode. The user's modules might keep a tensor for training.
        self._quickly = functools.partial(torch.inference_mode, actor.can_be_captured and self._copies.is_cpu)
        self._restart(self._everyone)

    def collect(self, request: CollectRequest) -> Rollout:
        playing, taken, start = self._everyone, 0, time.monotonic()
        self.exploration.progress = request.progress
        recorder = Recorder(self._step, self._copies, self._bonus)
        episodes = [self.statistics.finish(np.zeros(0, int))]
        while True:
            with self._quickly():
                record, steps = self._decide(playing, at_random=taken < request.random_steps)
            taken += steps
            cut_off = request.is_cut_off(taken, time.monotonic() - start)
            recorder.add(record, self._inputs, cut_off)
            if len(ended := (in_numpy(record.ended) & in_numpy(playing)).nonzero()[0]):
                episodes.append(self.statistics.finish(ended))
                if taken < request.steps or not self.env.lockstep:
                    self._restart(record.ended)
                playing = playing & ~record.ended if taken >= request.steps else playing
            if cut_off or (len(ended) and not playing.any()):
                break
        if self.env.lockstep and not playing.all():  # an episode begun any sooner would have run on unseen
            self._restart(~playing)
        layout, cut_short = self.env.spec.observation_layout, request.whole_episodes and bool(playing.any())
        whole, filming = Episodes.concatenate(episodes), self.statistics.camera.take_seconds()
        return Rollout(*recorder.by_copy(), whole, taken, layout, cut_short, self.env.spec.has_turns, filming)

    def play_out(self, most_steps: float = math.inf) -> Episodes:
        """Finish the episode in each copy, keeping only the scores. The collector is then spent until `restart`.

        After `most_steps`, it finishes only as far as the first copy that is still playing. To keep all that happen to
        have ended would favour short episodes.
        """
        playing, kept = self._everyone, self.env.copies
        limit = self.steps_played + most_steps
        while playing.any():
            with self._quickly():
                record, steps = self._decide(playing, at_random=False)
                playing = playing & ~record.ended
                self.steps_played += steps
                if self.steps_played > limit and playing.any() and not self.env.lockstep:
                    kept = int(playing.nonzero()[0]) + 1
                    playing[kept:] = False
        return self.statistics.finish(self.env.everyone[:kept])

    def restart(self) -> None:
        self._restart(self._everyone)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        with self._quickly():
            self._inputs = self._inputs.map(torch.clone)  # they are restored in place, and may share memory
            super().load_state_dict(state)

    def _restart(self, which: Tensor) -> None:
        seen = self._host.reset(self._inputs, which)
        with self._quickly():
            self._inputs = self._inputs.restarted(seen, which)
            self.exploration.reset(which)

    def _decide(self, playing: Tensor, at_random: bool) -> tuple[Record, int]:
        """One decision in every copy, and the environment steps that those `playing` took."""
        inputs, state = self._inputs, self._state
        self._step.has_turns = self._step.has_turns or bool(np.count_nonzero(in_numpy(inputs.waiting)))
        choice = self.exploration.choose(inputs, state, at_random)
        self.statistics.listen(inputs, state, choice.noise, playing, at_random)
        decision = self._step.decided(inputs, choice.samples, choice.state)
        if playing is not self._everyone:  # a copy that waits is about to start an episode, and must gather no past
            decision.acted = decision.acted & playing.unsqueeze(1)
        decision, timestep, steps = self._hold(decision, playing)
        self._inputs, self._state = self._step.next_input(decision, timestep.observation), decision.state
        if self.env.reuses_names and np.count_nonzero(in_numpy(timestep.terminated)):
            self._inputs = self._inputs.without_past(timestep.terminated & self._inputs.alive)
        record = Record(
            playing=playing,
            inputs=inputs,
            state=state,
            noise=choice.noise,
            commits=choice.commits,
            samples=choice.samples,
            actions=decision.actions,
            earned=decision.earned,
            terminated=timestep.terminated,
            truncated=timestep.truncated,
            next_leaves=() if self._bonus is None else self._inputs.leaves,
            ended=timestep.ended,
        )
        return record, steps

    def _hold(self, decision: Decision, holding: Tensor) -> tuple[Decision, TimeStep, int]:
        """Step each copy for as long as its decision holds."""
        actions = self._host.in_units(decision.actions)
        timestep, steps = self._host.step(self._inputs, actions, holding)
        decision = self._step.paid(decision, timestep.rewards)
        for _ in range(self._repeat - 1):
            holding = holding & self._step.holds(decision, timestep.observation)
            if self.env.reuses_names or self._opposition:  # then who is alive does not show every ending
                holding = holding & ~(timestep.ended | timestep.terminated.any(1))
            timestep, count = self._host.step(timestep.observation, actions, holding, timestep)
            if not count:
                break
            decision, steps = self._step.paid(decision, timestep.rewards), steps + count
        return decision, timestep, steps
