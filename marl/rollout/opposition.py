"""Plays the teams that are a part of the environment, and hides them from the learners."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from marl import references
from marl.batches import where_rows
from marl.envs.actions import to_flat
from marl.envs.batched import BatchedEnv, TimeStep
from marl.envs.spec import Observation
from marl.errors import UsageError
from marl.nn import Actor, ActorInput
from marl.policy.memory import State
from marl.policy.step import ActorStep
from marl.rollout.exploration import Playing
from marl.runs.opponents import RANDOM, Opponent
from marl.state import Stateful


class Opposition(Stateful):
    saved = ("_seen", "_rng", "_policies")

    def __init__(self, env: BatchedEnv, actor: Actor, opponents: Sequence[Opponent], rng: np.random.Generator) -> None:
        self._env, self._rng, self._seen = env, rng, env.spec.blank(env.copies)
        self.hidden, self._random = np.zeros((2, len(env.spec.agents)), bool)
        self._policies, self._scripts = [], []
        for opponent in opponents:
            seats = np.isin(np.arange(len(self.hidden)), opponent.seats_in(actor))
            self.hidden |= seats
            if opponent.saved is not None:
                self._policies.append(_Frozen(opponent.actor_beside(actor), seats, env, rng, opponent.deterministic))
            elif opponent.who == RANDOM:
                self._random |= seats
            else:
                self._scripts.append((references.load(opponent.who), seats))

    def present(self, copies: np.ndarray) -> np.ndarray:
        """[copy, agent], of every team."""
        return self._seen.alive[copies]

    def begun(self, copies: np.ndarray, seen: Observation) -> Observation:
        self._seen[copies] = seen
        for policy in self._policies:
            policy.reset(copies)
        return self._without_them(seen)

    def with_their_actions(self, copies: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """Both are flat, with a row for each of `copies`."""
        seen, layout = self._seen[copies], self._env.spec.layout
        if self._random.any():
            actions[:, self._random] = layout.at_random(seen.masks, self._rng)[:, self._random]
        for policy in self._policies:
            actions[:, policy.seats] = policy.act(copies, self._seen)[:, policy.seats]
        for script, seats in self._scripts:
            for row, seat in np.argwhere(seen.acts & seats).tolist():
                action = script(self._env.spec.agents[seat], self._env.own_observation(copies[row], seat, self._seen))
                flat = self._checked(action, seat, seen.masks[row, seat])
                actions[row, seat, : len(flat)] = flat
        return actions

    def stepped(self, copies: np.ndarray, step: TimeStep) -> TimeStep:
        self._seen[copies] = step.observation
        for policy in self._policies:
            policy.rewards[copies], policy.newcomers[copies] = step.rewards, step.terminated & step.observation.alive
        flags = step.terminated & ~self.hidden, step.truncated & ~self.hidden
        return TimeStep(self._without_them(step.observation), step.rewards * ~self.hidden, *flags, step.ended)

    def _without_them(self, seen: Observation) -> Observation:
        return replace(seen, alive=seen.alive & ~self.hidden, waiting=seen.waiting & ~self.hidden)

    def _checked(self, action: Any, seat: int, masks: np.ndarray) -> np.ndarray:
        spec, layout = self._env.spec, self._env.spec.layout
        said = f"The opponent's function gave {action!r} for {spec.agents[seat]}, which"
        try:
            flat = to_flat(spec.action_spaces[seat], action)
        except (ValueError, TypeError, KeyError, IndexError):
            flat = np.zeros(0)
        low, high, discrete = (each[seat, : len(flat)] for each in (layout.low, layout.high, layout.is_discrete))
        fits = len(flat) == layout.has_entry[seat].sum() and np.isfinite(flat).all()
        if not fits or (flat != np.rint(flat).clip(low, high))[discrete].any():
            raise UsageError(f"{said} is not in {spec.action_spaces[seat]}.")
        if not masks[np.arange(discrete.sum()), (flat - low)[discrete].astype(int)].all():
            raise UsageError(f"{said} its mask forbids.")
        return flat.clip(low, high)


class _Frozen(Stateful):
    """Another run's policy, with a history and a memory of its own. It decides for every copy, and keeps some."""

    saved = ("_decision", "rewards", "newcomers")

    def __init__(
        self, actor: Actor, seats: np.ndarray, env: BatchedEnv, rng: np.random.Generator, deterministic: bool
    ) -> None:
        self.seats, self._spec, self._step = seats, actor.spec, ActorStep(actor)
        self._step.has_turns = True
        self._layout, self._actions = env.spec.observation_layout, env.spec.layout
        self._exploration = Playing(actor, rng, sampled=not deterministic)
        self._blank, self._everyone = self._step.start(env.copies), env.everyone
        self._decision = self._blank.map(torch.clone)
        self.rewards = np.zeros((env.copies, len(seats)), np.float32)
        self.newcomers = np.zeros(self.rewards.shape, bool)

    def reset(self, copies: np.ndarray) -> None:
        self._keep(self._blank, copies)

    @torch.no_grad()
    def act(self, copies: np.ndarray, seen: Observation) -> np.ndarray:
        leaves = seen.leaves
        if self._spec.observation_layout.slots != self._layout.slots:  # as with another --encoder
            leaves = self._step.actor.leaves_of(torch.from_numpy(self._layout.flat(leaves)))
        own = replace(seen, leaves=leaves, alive=seen.alive & self.seats, waiting=seen.waiting & self.seats)
        if self._spec.layout.mask_shape != self._actions.mask_shape:
            own.masks = self._spec.layout.from_padded(self._actions.padded(own.masks))
        own = replace(own, global_state=seen.global_state[:, :0]).to("cpu")
        rewards, newcomers = torch.from_numpy(self.rewards), torch.from_numpy(self.newcomers & self.seats)
        self._keep(self._step(self._decision, own, rewards, self._choose, newcomers), copies)
        return self._spec.layout.to_flat(self._decision.actions.numpy())[copies]

    def _choose(self, inputs: ActorInput, state: State) -> tuple[Tensor, State]:
        choice = self._exploration.choose(inputs, state)
        return choice.samples, choice.state

    def _keep(self, decision: Any, copies: np.ndarray) -> None:
        chosen = torch.from_numpy(np.isin(self._everyone, copies))
        self._decision = decision.map(lambda new, old: where_rows(chosen, new, old), self._decision)
