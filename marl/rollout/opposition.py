"""Plays the teams that are a part of the environment, and hides them from the learners."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from marl import references
from marl.batches import where_rows
from marl.envs.actions import checked_action
from marl.envs.batched import BatchedEnv, TimeStep
from marl.envs.spec import Observation
from marl.errors import UsageError, in_one_line
from marl.nn import Actor
from marl.policy.step import Percept
from marl.rollout.exploration import Player, Playing, require_finite
from marl.runs.opponents import RANDOM, Opponent
from marl.state import Stateful
from marl.tasks.bargaining.tactics import is_a_bargainer


class Opposition(Stateful):
    saved: tuple[str, ...] = ("_seen", "_rng", "_policies")
    role = "opponent"  # in what the user is told

    def __init__(self, env: BatchedEnv, actor: Actor, opponents: Sequence[Opponent], rng: np.random.Generator) -> None:
        self._env = env
        self._rng = rng
        self._seen = env.spec.blank(env.copies)
        seats = np.arange(len(env.spec.agents))
        self._seats = np.array(
            [np.isin(seats, opponent.seats_in(actor)) for opponent in opponents]
        )  # [opponent, agent]
        self.hidden = np.asarray(self._seats.any(0))
        self._plays = np.ones((env.copies, len(opponents)), bool)  # in that copy's episode
        teams = np.array([opponent.team for opponent in opponents])
        by_team = (np.flatnonzero(teams == team) for team in dict.fromkeys(teams))
        self._pools = [numbers for numbers in by_team if len(numbers) > 1]  # from each of which an episode draws one
        if self._pools:
            self.saved = (*self.saved, "_plays")

        self._policies: list[_Frozen] = []
        self._random: list[int] = []
        self._scripts: dict[int, Callable[..., Any]] = {}
        self._instances: dict[tuple[int, int], Callable[..., Any]] = {}  # of the scripts that are classes, by copy too
        for number, opponent in enumerate(opponents):
            if opponent.saved is not None:
                own = opponent.actor_beside(actor)
                self._policies.append(_Frozen(number, own, self._seats[number], env, rng, opponent.deterministic))
            elif opponent.who == RANDOM:
                self._random.append(number)
            else:
                self._scripts[number] = references.load(opponent.who)

    def present(self, copies: np.ndarray) -> np.ndarray:
        """[copy, agent], of every team."""
        return self._seen.alive[copies]

    def playing_in(self, copies: np.ndarray) -> np.ndarray:
        """[copy, opponent] bool"""
        return self._plays[copies]

    def begun(self, copies: np.ndarray, seen: Observation) -> Observation:
        self._seen[copies] = seen
        for pool in self._pools:
            self._plays[copies[:, None], pool] = self._rng.choice(pool, (len(copies), 1)) == pool
        for policy in self._policies:
            policy.reset(copies)
        for number, script in self._scripts.items():
            if isinstance(script, type):
                for copy in copies[self._plays[copies, number]].tolist():
                    self._start(number, script, copy)
        return self._without_them(seen)

    def with_their_actions(self, copies: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """Both are flat, with a row for each of `copies`."""
        seen = self._seen[copies]
        spec = self._env.spec
        plays = self._plays[copies][..., None] & self._seats  # [copy, opponent, agent]
        if self._random:
            theirs = plays[:, self._random].any(1)
            actions[theirs] = spec.layout.at_random(seen.masks, self._rng)[theirs]
        for policy in self._policies:
            theirs = plays[:, policy.number]
            actions[theirs] = policy.act(copies, self._seen)[theirs]
        for number, script in self._scripts.items():
            if self._env.takes_on(script):
                continue
            for row, seat in np.argwhere(seen.acts & plays[:, number]).tolist():
                play = self._instances.get((number, copies[row]), script)
                action = self._ask(play, copies[row], seat)
                flat = self._checked(action, seat, seen.masks[row, seat])
                actions[row, seat, : len(flat)] = flat
        return actions

    def _start(self, number: int, script: type, copy: int) -> None:
        if self._env.takes_on(script):
            for seat in np.flatnonzero(self._seats[number]).tolist():
                self._env.hand_over(copy, seat, script)
            return
        if is_a_bargainer(script):
            raise UsageError(f"{script.__name__} can only bargain, in marl/issues-v0 or marl/deal-or-no-deal-v0.")
        try:
            self._instances[number, copy] = instance = script()
        except TypeError as error:
            raise UsageError(f"The {self.role}'s class must take no arguments: {in_one_line(error)}") from error
        if not callable(instance):
            raise UsageError(f"The {self.role} {script.__name__} needs a method __call__(self, agent, observation).")

    def stepped(self, copies: np.ndarray, step: TimeStep) -> TimeStep:
        self._seen[copies] = step.observation
        for policy in self._policies:
            policy.rewards[copies] = step.rewards
            policy.newcomers[copies] = Percept.after(step).departed
        flags = step.terminated & ~self.hidden, step.truncated & ~self.hidden
        return TimeStep(self._without_them(step.observation), step.rewards * ~self.hidden, *flags, step.ended)

    def _without_them(self, seen: Observation) -> Observation:
        return replace(seen, alive=seen.alive & ~self.hidden, waiting=seen.waiting & ~self.hidden)

    def _ask(self, play: Callable[..., Any], copy: int, seat: int) -> Any:
        return play(self._env.spec.agents[seat], self._env.own_observation(copy, seat, self._seen))

    def _checked(self, action: Any, seat: int, masks: np.ndarray) -> np.ndarray:
        spec = self._env.spec
        try:
            return checked_action(spec.layout, seat, spec.action_spaces[seat], action, masks, clips=True)
        except ValueError as error:
            said = f"The {self.role}'s function gave {action!r} for {spec.agents[seat]}"
            raise UsageError(f"{said}, which {error}.") from None


class _Frozen(Stateful):
    """Another run's policy, with a history and a memory of its own. It decides for every copy, and keeps some."""

    saved = ("_carry", "rewards", "newcomers")

    def __init__(
        self,
        number: int,
        actor: Actor,
        seats: np.ndarray,
        env: BatchedEnv,
        rng: np.random.Generator,
        deterministic: bool,
    ) -> None:
        self.number = number  # among the opponents
        self.seats = seats
        self._actor = actor
        self._env_spec = env.spec
        self._player = Player(Playing(actor, rng, sampled=not deterministic))
        self._carry = self._player.step.start(env.copies).map(torch.clone)
        self.rewards = np.zeros((env.copies, len(seats)), np.float32)
        self.newcomers = np.zeros(self.rewards.shape, bool)

    def reset(self, copies: np.ndarray) -> None:
        self.newcomers[copies] = True

    def act(self, copies: np.ndarray, seen: Observation) -> np.ndarray:
        """Flat actions, with a row for each of `copies`. `seen` has every copy's."""
        percept = Percept(self._own_view(seen), self.rewards, self.newcomers & self.seats)
        carry, actions, record = self._player(self._carry, percept.to("cpu"))
        require_finite(record)
        stepping = torch.from_numpy(np.isin(np.arange(len(self.rewards)), copies))
        self._carry = carry.map(lambda new, old: where_rows(stepping, new, old), self._carry)
        return self._actor.spec.layout.to_flat(actions.numpy())[copies]

    def _own_view(self, seen: Observation) -> Observation:
        """Only its own agents, in the form that it trained on."""
        own = self._actor.spec
        shown = self._env_spec
        leaves = seen.leaves
        masks = seen.masks
        if own.observation_layout.slots != shown.observation_layout.slots:  # as with another --encoder
            leaves = self._actor.leaves_of(torch.from_numpy(shown.observation_layout.flat(leaves)))
        if own.layout.mask_shape != shown.layout.mask_shape:
            masks = own.layout.from_padded(shown.layout.padded(masks))
        alive = seen.alive & self.seats
        waiting = seen.waiting & self.seats
        return Observation(leaves, alive, masks, seen.positions, seen.global_state[:, :0], waiting)
