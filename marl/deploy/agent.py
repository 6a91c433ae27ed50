"""One agent of a trained team, on its own: it sees its own observation, and hears what the caller's radio brings."""

import dataclasses
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from marl.config.commands import LoadOptions
from marl.config.layers import build_options
from marl.config.settings import Code
from marl.deploy.claimant import Claimant
from marl.deploy.negotiator import Negotiator
from marl.deploy.party import Party
from marl.deploy.policy import Resize, observed, other_options
from marl.deploy.wire import BYTES
from marl.envs.actions import to_native
from marl.envs.batched import whole_number
from marl.envs.foreign import no_choice
from marl.envs.outcomes import as_reward, is_newcomer
from marl.errors import RunError, UsageError, did_you_mean
from marl.nn import Actor
from marl.policy.step import Carry, Percept
from marl.rollout.exploration import Playing
from marl.runs.actors import actor_loader


def seat_of(team: Actor, name: object) -> int:
    if str(name) not in team.spec.agents:
        hint = did_you_mean(str(name), team.spec.agents)
        raise UsageError(f"This team has no agent {name}.{hint} For another team than it trained in, give agents.")
    return team.spec.index(name)


class Agent:
    """What `marl.load_agent` returns. On each step: `propose`, then `revise` for each of `rounds`, then `commit`."""

    _carry: Carry

    def __init__(self, team: Actor, name: str, seed: int = 0, resize: Resize | None = None) -> None:
        self._seat = seat_of(team, name)
        self.name = str(name)
        self.agents = list(team.spec.agents)
        self.deterministic = team.deterministic
        if self.name in team.unlearned:
            raise UsageError(f"An opponent played {name} in training, so this run has no policy for it.")
        self._team = set(self.agents)
        self._seed = whole_number("seed", seed, 0)
        self._rng = np.random.default_rng([self._seed, self._seat])  # teammates must not draw alike
        self._resize = resize
        self._by_options = {team.spec.layout.width: self._negotiator_of(team)}
        self._act_by(self._by_options[team.spec.layout.width])
        self.rounds = self._negotiator.rounds
        self.neighbours = self._negotiator.neighbours  # those whose offers it may use
        self.reset()

    def _negotiator_of(self, team: Actor) -> Claimant | Negotiator:
        playing = Playing(team.alone(self._seat), self._rng, sampled=True, seed=self._seed)
        kind = Claimant if team.spec.has_claims else Party if team.config.deals else Negotiator
        return kind(team, self._seat, playing)

    def _act_by(self, negotiator: Claimant | Negotiator) -> None:
        self._negotiator = negotiator
        self._actor = negotiator.lone.step.actor
        self._spec = self._actor.spec
        if self._spec.position_size:  # those are the radio's business
            self._spec = dataclasses.replace(self._spec, position_size=0)

    def _fit(self, observation: Any) -> None:
        """Under claims, to its number of options."""
        if self._resize is not None and (options := other_options(self._actor, observation)):
            if options not in self._by_options:
                self._by_options[options] = self._negotiator_of(self._resize(options))
            self._act_by(self._by_options[options])
            self._carry = self._negotiator.lone.step.taking_over(self._carry)

    def reset(self) -> None:
        """Before each episode, and whenever a new agent takes this name."""
        self._carry = self._negotiator.lone.step.start(1)
        self._turn: int | None = None  # revisions made, while a decision is open
        self.deal: dict[str, Any] | None = None  # that its last `commit` was a party to

    @torch.inference_mode()
    def propose(
        self,
        observation: Any,
        reward: float | None = None,
        info: Mapping | None = None,
        *,
        early: bool | None = None,
        waiting: bool = False,
        agents: Iterable[Any] | None = None,
    ) -> bytes:
        """The first offer. `reward` came with this observation.

        `early` ends an action repeat, as its team would. An agent that is `waiting` for its turn only talks.
        Under deals, `agents` are those that it can put terms to, if some have left or are out of reach.
        """
        if self._turn is not None:
            raise UsageError("propose() was called twice with no commit() between. To start over, call reset().")
        if waiting and not self._spec.has_turns:
            raise UsageError(f"{self.name} trained in an environment with no turns, so it has never waited.")
        self._fit(observation)
        name = self.name
        infos = None if info is None else {self.name: info}
        call = "propose(..., info=info), with it in info"
        team = observed(self._spec, [name] * (not waiting), {name: observation}, infos, call, [name] * waiting)
        if not team.alive[0, self._seat]:
            raise no_choice(name)
        if is_newcomer(info):
            self.reset()
        seen = team.map(lambda each: each[:, self._seat : self._seat + 1])
        if early is None:  # with turns, it cannot tell whether another has waited since it last acted
            early = self._spec.has_turns
        elapsed = self._actor.config.action_repeat if early else 1
        self._percept = Percept(seen, self._paid(reward), np.zeros((1, 1), bool), elapsed)
        if isinstance(self._negotiator, Party):
            self._negotiator.present = (
                self.agents if agents is None else [self.agents[self._spec.index(each)] for each in agents]
            )
        offer = self._negotiator.open(self._carry, self._percept, self.deterministic)
        self._turn = 0
        return offer

    @torch.inference_mode()
    def revise(self, offers: Mapping[str, bytes]) -> bytes:
        """The next offer, given whatever has arrived, by sender. After an error, call it again without that offer."""
        if self._turn is None or self._turn == self.rounds:
            raise UsageError(f"revise() comes after propose(), once for each of the {self.rounds} rounds.")
        offer = self._negotiator.hear(self._arrived(offers) if self._negotiator.listens else {}, self._turn)
        self._turn += 1
        return offer

    @torch.inference_mode()
    def commit(self, *, deterministic: bool | None = None) -> Any:
        """The action, as a member of the agent's space. None while it is waiting.

        It is greedy or sampled as its run was scored, unless `deterministic` says which. Claims have been settled by
        now, so there it holds from the next decision on.
        """
        deterministic = self.deterministic if deterministic is None else deterministic
        if self._turn != self.rounds:
            raise UsageError(f"commit() comes after propose() and {self.rounds} of revise(), even if nothing arrived.")
        if self._spec.has_claims:
            self.deterministic = deterministic
        carry, commits = self._negotiator.close(self._carry, self._percept, deterministic)
        if not math.isfinite(commits.sum()):
            raise RunError(f"{self.name} proposed a NaN or an infinity.")
        self._carry = carry
        self._turn = None
        self.deal = self._negotiator.deal if isinstance(self._negotiator, Party) else None
        if self._percept.seen.waiting[0, 0]:
            return None
        flat = self._spec.layout.to_flat(carry.actions.numpy().repeat(len(self.agents), 1))[0, self._seat]
        return to_native(self._spec.action_spaces[self._seat], flat)

    def _paid(self, reward: float | None) -> np.ndarray:
        config = self._actor.config
        if not (config.history and config.history_rewards and self._carry.present):
            return np.zeros((1, 1), np.float32)
        if reward is None:
            raise UsageError(
                f"{self.name} remembers rewards, and got none. Call propose(observation, reward) after the first step, "
                "and reset() before a new episode. A policy trained with --no-history-rewards needs none."
            )
        if not math.isfinite(value := as_reward(reward, self.name)):
            raise UsageError(f"The reward of {self.name} is a NaN or an infinity.")
        return np.full((1, 1), value, np.float32)

    def _arrived(self, offers: Mapping[str, bytes]) -> Mapping[str, bytes]:
        """By name, without those that are empty."""
        if not isinstance(offers, Mapping):
            raise UsageError(f"revise() takes a dict of offers by sender, not a {type(offers).__name__}.")
        if not offers.keys() <= self._team:
            offers = {str(sender): offer for sender, offer in offers.items()}
            for sender in offers.keys() - self._team:
                hint = did_you_mean(sender, self.agents)
                raise UsageError(f"An offer came from {sender}, who is not in this team.{hint}")
        if set(map(type, offers.values())) == {bytes} and all(offers.values()):
            return offers  # as is usual, and a large team's would take long to go through
        return {sender: offer for sender, offer in offers.items() if not (isinstance(offer, BYTES) and not offer)}


def load_agent(
    run: str | os.PathLike,
    name: str,
    checkpoint: str | None = None,
    *,
    seed: int = 0,
    agents: Sequence[str] | None = None,
    encoder: Code | None = None,
    protocol: Code | None = None,
    proposer: Code | None = None,
    reviser: Code | None = None,
    mechanism: Code | None = None,
    rounds: int | None = None,
    topology: Code | Mapping[str, Sequence[str]] | None = None,
    bits: int | None = None,
    talk_cost: float | None = None,
) -> Agent:
    """One agent of the policy that `load_policy` would give. Range, loss, noise and delay are the caller's radio's."""
    given = {key: value for key, value in locals().items() if key not in ("run", "name", "seed", "agents")}
    load = actor_loader(run, build_options(LoadOptions, given), agents)
    return Agent(load(None), name, seed, load)
