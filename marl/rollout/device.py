"""The collector's loop on a GPU. A decision reads nothing back: the host looks only after a run of them."""

import math
import time
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from marl.batches import Batch, in_numpy, leaves_of, map_arrays, where_rows
from marl.capture import capture
from marl.envs.batched import TimeStep
from marl.envs.device import DeviceEnv
from marl.errors import RunError
from marl.nn import ActorInput
from marl.policy.memory import State
from marl.policy.step import ActorStep, Decision
from marl.rollout.bonus import Bonus
from marl.rollout.collector import Collector, CollectRequest
from marl.rollout.exploration import NOT_FINITE, Exploration
from marl.rollout.recorder import PACKED_EVERY, Record, Recorder
from marl.rollout.rollout import Episodes, Rollout
from marl.rollout.watcher import Shot, Watcher
from marl.state import Stateful


@dataclass
class Outcome(Batch):
    """What a decision led to, in every copy."""

    decision: tuple[Tensor, Tensor]  # its actions, and what they earned
    endings: tuple[Tensor, Tensor, Tensor]  # terminated, truncated and ended
    next_inputs: ActorInput  # before any restart
    episodes: Episodes  # so far
    shots: list[Shot]  # after each step, and after any restart; none unless it films


class Tally(Stateful):
    """`EpisodeStatistics` in tensors, with the same state."""

    saved = ("running", "started")

    def __init__(self, alive: Tensor) -> None:
        returns, lengths = (
            torch.zeros_like(alive, dtype=torch.float64),
            torch.zeros_like(alive[:, 0], dtype=torch.int64),
        )
        self.running: Any = Episodes(returns, torch.zeros_like(alive), lengths, None)  # type: ignore[arg-type]
        self.started = len(alive)


class DeviceCollector(Stateful):
    """It collects what a `Collector` would, and a checkpoint of either fits the other."""

    saved = Collector.saved

    def __init__(
        self, env: DeviceEnv, exploration: Exploration, first_copy: int, bonus: Bonus | None, watcher: Watcher | None
    ) -> None:
        self.env, self.exploration, self._bonus, self._watcher = env, exploration, bonus, watcher
        actor, device = exploration.actor, exploration.actor.device
        exploration.looks_for_nan = False
        self._step, self._repeat = ActorStep(actor), actor.config.action_repeat
        self._copies = torch.arange(env.copies, device=device) + first_copy
        # A graph reads and writes all of these, so they change only in place.
        self._inputs = ActorInput.blank(env.spec, env.copies, actor.config.history).to(device)
        self._state = map_arrays(Tensor.clone, actor.initial_state(env.copies))
        self.statistics, self._playing = Tally(self._inputs.alive), torch.ones_like(self._copies, dtype=torch.bool)
        self._taken, self._wanted = (self._copies.new_zeros(()) for _ in range(2))
        self._finite = self._playing.new_ones(2)  # all that the policy has given, and all that the environment has
        own = [self._inputs, self._state, self.statistics.running, self._playing, self._taken, self._finite]
        changes = [each for each in leaves_of([*own, env.state]) if each is not None]
        self._carry_out = capture(self._follow, device, changes=changes)
        self._restart(self._inputs, self._playing)
        exploration.reset(self._playing)
        if watcher is not None:
            watcher.begin(self._shots(self._playing)[0], started=0)

    @torch.no_grad()
    def collect(self, request: CollectRequest) -> Rollout:
        self.exploration.progress, start = request.progress, time.monotonic()
        self._playing.fill_(True)
        self._taken.zero_()
        self._wanted.fill_(request.steps)
        recorder, episodes, taken, made = Recorder(self._step, self._copies, self._bonus), [], 0, 0
        while True:
            at_random = taken < request.random_steps
            decisions = [self.decide(at_random) for _ in range(self._decisions_before_looking(request, taken, made))]
            taken, playing, made = int(self._taken), bool(self._playing.any()), made + len(decisions)
            self._require_finite()
            cut_off = request.is_cut_off(taken, time.monotonic() - start)
            for record, outcome in decisions:
                recorder.add(record, outcome.next_inputs, cut_off and record is decisions[-1][0])
            episodes.append(self._finished(decisions, at_random))
            if cut_off or not playing:
                break
        layout, cut_short = self.env.spec.observation_layout, request.whole_episodes and playing
        filming = 0.0 if self._watcher is None else self._watcher.take_seconds()
        whole = Episodes.concatenate(episodes)
        return Rollout(*recorder.by_copy(), whole, taken, layout, cut_short, self.env.spec.has_turns, filming)

    def decide(self, at_random: bool) -> tuple[Record, Outcome]:
        inputs, state, playing = map_arrays(Tensor.clone, (self._inputs, self._state, self._playing))
        choice = self.exploration.choose(inputs, state, at_random)
        outcome = self._carry_out(choice.commits, choice.samples, choice.state).map(Tensor.clone)
        (actions, earned), (terminated, truncated, ended) = outcome.decision, outcome.endings
        self.exploration.reset(ended)
        acted = choice.noise, choice.commits, choice.samples, actions, earned
        following = () if self._bonus is None else outcome.next_inputs.leaves
        return Record(playing, inputs, state, *acted, terminated, truncated, following, ended), outcome

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        if self._watcher is not None:
            self._watcher.drop()  # frames are not saved

    def _decisions_before_looking(self, request: CollectRequest, taken: int, made: int) -> int:
        """Never past a number of steps at which something must change."""
        most = max(request.steps, request.most_steps) if request.whole_episodes else request.steps
        most = min(most, request.random_steps) if taken < request.random_steps else most
        room = min((most - taken) / (self.env.copies * self._repeat), PACKED_EVERY)
        # Nobody knows when the last episode will end. Doubling wastes less than half on copies that only wait.
        return max(1, math.ceil(min(room, made) if request.whole_episodes else room))

    def _follow(self, commits: Tensor, samples: Tensor, state: State) -> Outcome:
        """All of a decision that comes after choosing."""
        inputs, playing, shots = self._inputs, self._playing, []
        decision = self._step.decided(inputs, samples.nan_to_num(), state)
        decision.acted = decision.acted & playing[:, None]  # a copy that waits must gather no past
        nobody, actions, holding = torch.zeros_like(inputs.alive), self.env.in_units(decision.actions), playing
        last = TimeStep(inputs, nobody.float(), nobody, nobody, nobody[:, 0])
        for repeat in range(self._repeat):
            if repeat:
                holding = (
                    holding & self._step.holds(decision, last.observation) & ~(last.ended | last.terminated.any(1))
                )
            decision, last = self._stepped(decision, replace(last, rewards=nobody.float()), actions, holding)
            shots += self._shots(holding)
        following = self._step.next_input(decision, last.observation)
        following = following.without_past(last.terminated & following.alive).map(Tensor.clone)
        given = [part.isfinite().all() for part in (*following.leaves, decision.earned)]
        self._finite &= torch.stack([commits.isfinite().all(), torch.stack(given).all()])
        episodes = self.statistics.running.map(Tensor.clone)
        map_arrays(Tensor.copy_, self._state, state)
        self._restart(following, last.ended)
        playing &= ~last.ended | (self._taken < self._wanted)
        shots += self._shots(last.ended)
        endings = last.terminated, last.truncated, last.ended
        return Outcome((decision.actions, decision.earned), endings, following, episodes, shots)

    def _stepped(self, decision: Decision, last: TimeStep, actions: Tensor, which: Tensor) -> tuple[Decision, TimeStep]:
        new = self.env.advance(which, actions).map(lambda new, old: where_rows(which, new, old), last)
        running, acted = self.statistics.running, last.observation.alive & which[:, None]
        running.returns += new.rewards
        running.present |= acted | (new.rewards != 0)
        running.lengths += which
        self._taken += which.sum()
        return self._step.paid(decision, new.rewards), new

    def _restart(self, inputs: ActorInput, which: Tensor) -> None:
        seen = self.env.begin(which).map(lambda new, old: where_rows(which, new, old), inputs)
        self._inputs.map(Tensor.copy_, inputs.restarted(seen, which))
        self.statistics.running.map(lambda part: part.copy_(where_rows(which, torch.zeros_like(part), part)))

    def _shots(self, which: Tensor) -> list[Shot]:
        """One, if it films."""
        if self._watcher is None:
            return []
        running = self.statistics.running
        score = running.returns[0].sum() / running.present[0].sum().clamp(min=1)
        return [Shot(which[0], score, {name: part[:1] for name, part in self.env.state.items()}).map(Tensor.clone)]

    def _finished(self, decisions: list[tuple[Record, Outcome]], at_random: bool) -> Episodes:
        ended = torch.stack([record.ended for record, _ in decisions])  # [decision, copy]
        rows = ended.flatten().nonzero()[:, 0]
        episodes = in_numpy(Episodes.concatenate([outcome.episodes for _, outcome in decisions])[rows])
        episodes.clips, first = np.full(len(rows), None), 0
        for (record, outcome), own in zip(decisions, in_numpy(ended), strict=True):
            if self._watcher is not None:
                started = self.statistics.started + first
                if (film := self._watcher.see(record, outcome.shots, own[0], started, at_random)) is not None:
                    episodes.clips[first] = film
            first += int(own.sum())
        self.statistics.started += len(rows)
        return episodes

    def _require_finite(self) -> None:
        policy, environment = in_numpy(self._finite)
        if not environment:  # which the policy would then have passed on
            raise RunError("The environment gave a NaN or an infinity. With --device cpu, the run says where.")
        if not policy:
            raise RunError(NOT_FINITE)
