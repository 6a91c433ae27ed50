"""One agent of a trained team, on its own: it sees its own observation, and hears what the caller's radio brings."""

import dataclasses
import functools
import itertools
import math
import os
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from marl.batches import Array, Batch
from marl.capture import capture
from marl.config.inspecting import LoadOptions
from marl.config.layers import build_options
from marl.config.settings import Code
from marl.deploy.policy import observed
from marl.deploy.wire import Wire
from marl.envs.actions import to_native
from marl.envs.batched import whole_number
from marl.envs.foreign import no_choice
from marl.envs.outcomes import as_reward, is_newcomer
from marl.envs.spec import Observation
from marl.errors import RunError, UsageError, did_you_mean
from marl.nn import Actor, ActorInput
from marl.policy.memory import State
from marl.policy.negotiation.protocols import Proposal
from marl.policy.negotiation.topology import NOBODY, Fixed
from marl.policy.step import ActorStep, Decision
from marl.runs.actors import load_actor


def seat_of(team: Actor, name: object) -> int:
    if str(name) not in team.spec.agents:
        hint = did_you_mean(str(name), team.spec.agents)
        raise UsageError(f"This team has no agent {name}.{hint} For another team than it trained in, give agents.")
    return team.spec.index(name)


def slots_of(team: Actor, seat: int) -> list[str | None] | None:
    """Whom an agent hears in each slot, or None if that goes by position."""
    topology = team.network.exchange.topology
    if not isinstance(topology, Fixed):
        return None
    heard = topology.heard[seat] + [NOBODY] * (topology.slots - len(topology.heard[seat]))
    return [None if other == NOBODY else team.spec.agents[other] for other in heard]


@dataclasses.dataclass
class _Said(Batch):
    """After the last round there is only the proposal."""

    proposal: Proposal
    offer: Array = None
    levels: Array = None  # what goes on the wire
    logit: Array = None  # of sending it, under a talk cost


class Agent:
    """What `marl.load_agent` returns. On each step: `propose`, then `revise` for each of `rounds`, then `commit`."""

    def __init__(self, team: Actor, name: str, seed: int = 0) -> None:
        self._seat = seat = seat_of(team, name)
        self._rng = np.random.default_rng([whole_number("seed", seed, 0), seat])  # teammates must not draw alike
        self.name, self.agents, self.rounds = str(name), list(team.spec.agents), team.config.rounds
        self.deterministic = team.deterministic
        if self.name in team.unlearned:
            raise UsageError(f"An opponent played {name} in training, so this run has no policy for it.")
        teammates = team.groups.teammates()[seat]
        self._rivals = set(itertools.compress(self.agents, ~teammates))
        audible = (teammates | team.config.talk_across_teams) & (np.arange(len(self.agents)) != seat)
        self._slots, self._wire = slots_of(team, seat), Wire(team)
        heard = np.array(self.agents)[audible].tolist() if self._slots is None else filter(None, self._slots)
        self.neighbours: list[str] = list(dict.fromkeys(heard))  # those whose offers it may use
        self._spec, self._actor = dataclasses.replace(team.spec, position_size=0), team.alone(seat)
        self._step, self._exchange = ActorStep(self._actor), self._actor.network.exchange
        self._rates = self._exchange.no_noise(torch.ones(1, 1, dtype=torch.bool)).rates.split(1, -1)
        self._propose, self._revise, self._commit = (
            capture(function, team.device, team.can_be_captured)
            for function in (self._proposed, self._revised, self._committed)
        )
        self.reset()

    def reset(self) -> None:
        """Before each episode, and whenever a new agent takes this name."""
        self._decision = self._step.start(1)
        self._turn: int | None = None  # revisions made, while a decision is open

    @torch.inference_mode()
    def propose(
        self,
        observation: Any,
        reward: float | None = None,
        info: Mapping | None = None,
        *,
        early: bool = False,
        waiting: bool = False,
    ) -> bytes:
        """The first offer. `reward` came with this observation.

        `early` ends an action repeat, as its team would. An agent that is `waiting` for its turn only talks.
        """
        if self._turn is not None:
            raise UsageError("propose() was called twice with no commit() between. To start over, call reset().")
        if waiting and not self._spec.has_turns:
            raise UsageError(f"{self.name} trained in an environment with no turns, so it has never waited.")
        name, infos = self.name, None if info is None else {self.name: info}
        call = "propose(..., info=info), with it in info"
        team = observed(self._spec, [name] * (not waiting), {name: observation}, infos, call, [name] * waiting)
        if not team.alive[0, self._seat]:
            raise no_choice(name)
        if is_newcomer(info):
            self.reset()
        seen, paid = team.map(lambda each: each[:, self._seat : self._seat + 1]), self._paid(reward)
        self._turn, self._waiting, self._holding = 0, waiting, False
        if self._actor.config.action_repeat > 1 and not (early or self._spec.has_turns):
            last = self._step.paid(self._decision, torch.from_numpy(paid))
            if self._step.holds(last, seen.to("cpu")):
                self._decision, self._holding = last, True
                return b""
        self._inputs, self._state, self._said = self._propose(self._decision, seen, paid)
        return self._packed()

    @torch.inference_mode()
    def revise(self, offers: Mapping[str, bytes]) -> bytes:
        """The next offer, given whatever has arrived, by sender. After an error, call it again without that offer."""
        if self._turn is None or self._turn == self.rounds:
            raise UsageError(f"revise() comes after propose(), once for each of the {self.rounds} rounds.")
        senders = self._by_slot(bodies := self._bodies(offers))
        turn, self._turn = self._turn, self._turn + 1
        if self._holding:
            return b""
        levels = np.zeros((1, 1, self._exchange.topology.slots, self._wire.width), np.float32)
        audible, rivals = np.zeros((2, *levels.shape[:3]), bool)
        if slots := list(senders):
            audible[0, 0, slots], rivals[0, 0, slots] = True, [sender in self._rivals for sender in senders.values()]
            levels[0, 0, slots] = self._wire.unpack([bodies[sender] for sender in senders.values()])
        news = levels, audible, rivals, self._rates[turn]
        self._said = self._revise(
            self._said.proposal, self._said.offer, self._inputs.masks, news, self._turn < self.rounds
        )
        return self._packed()

    @torch.inference_mode()
    def commit(self, *, deterministic: bool | None = None) -> Any:
        """The action, as a member of the agent's space. None while it is waiting.

        It is greedy or sampled as its run was scored, unless `deterministic` says which.
        """
        deterministic = self.deterministic if deterministic is None else deterministic
        if self._turn != self.rounds:
            raise UsageError(f"commit() comes after propose() and {self.rounds} of revise(), even if nothing arrived.")
        if not self._holding:
            commit = self._commit if deterministic else functools.partial(self._committed, sampled=True)
            decision, total = commit(self._inputs, self._state, self._said.proposal)
            if not math.isfinite(total):
                raise RunError(f"{self.name} proposed a NaN or an infinity.")
            self._decision = decision
        self._turn, spec = None, self._spec
        flat = spec.layout.to_flat(self._decision.actions.numpy().repeat(len(self.agents), 1))[0, self._seat]
        return None if self._waiting else to_native(spec.action_spaces[self._seat], flat)

    def _proposed(self, last: Decision, seen: Observation, paid: Tensor) -> tuple[ActorInput, State, _Said]:
        inputs = self._step.next_input(self._step.paid(last, paid), seen)
        codes, state = self._actor.network.encoder(self._actor.preprocessor(inputs), last.state)
        return inputs, state, self._spoken(self._exchange.propose(codes), inputs.masks, self.rounds > 0)

    def _revised(self, before: Proposal, offer: Tensor, masks: Tensor, news: tuple, has_listeners: bool) -> _Said:
        exchange, (levels, audible, rivals, rate) = self._exchange, news
        heard = levels if exchange.quantiser is None else exchange.quantiser.values(levels)
        heard = exchange.received(heard, audible, rivals[..., None] if exchange.hears_rivals else None)
        return self._spoken(exchange.revise(before, offer, heard, audible, rate)[0], masks, has_listeners)

    def _committed(
        self, inputs: ActorInput, state: State, proposal: Proposal, sampled: bool = False
    ) -> tuple[Decision, Tensor]:
        commit, head = self._exchange.protocol.commit(proposal), self._actor.head
        actions = head.sample(commit, inputs.masks, self._rng) if sampled else head.greedy(commit, inputs.masks)
        return self._step.decided(inputs, actions, state), commit.sum()

    def _spoken(self, proposal: Proposal, masks: Tensor, has_listeners: bool) -> _Said:
        if not has_listeners:
            return _Said(proposal)
        exchange = self._exchange
        offer, sent, logit = exchange.speak(proposal, functools.partial(self._actor.head.squash_offer, masks=masks))
        return _Said(proposal, offer, sent if exchange.quantiser is None else exchange.quantiser.levels(sent), logit)

    def _packed(self) -> bytes:
        said = self._said
        sends = said.levels is not None and (said.logit is None or said.logit.item() > 0)
        return self._wire.pack(said.levels.numpy()[0, 0]) if sends else b""

    def _paid(self, reward: float | None) -> np.ndarray:
        config = self._actor.config
        if not (config.history and config.history_rewards and self._decision.acted):
            return np.zeros((1, 1), np.float32)
        if reward is None:
            raise UsageError(
                f"{self.name} remembers rewards, and got none. Call propose(observation, reward) after the first step, "
                "and reset() before a new episode. A policy trained with --no-history-rewards needs none."
            )
        if not math.isfinite(value := as_reward(reward, self.name)):
            raise UsageError(f"The reward of {self.name} is a NaN or an infinity.")
        return np.full((1, 1), value, np.float32)

    def _bodies(self, offers: Mapping[str, bytes]) -> dict[str, bytes]:
        if not isinstance(offers, Mapping):
            raise UsageError(f"revise() takes a dict of offers by sender, not a {type(offers).__name__}.")
        by_name = {}
        for sender, offer in ((str(sender), offer) for sender, offer in offers.items()):
            if sender in self.neighbours:
                if not (isinstance(offer, bytes | bytearray | memoryview) and len(offer) == 0):
                    by_name[sender] = self._wire.body_of(offer, sender)
            elif sender not in self.agents:
                raise UsageError(
                    f"An offer came from {sender}, who is not in this team.{did_you_mean(sender, self.agents)}"
                )
        return by_name

    def _by_slot(self, senders: Collection[str]) -> dict[int, str]:
        if self._slots is not None:
            return {slot: sender for slot, sender in enumerate(self._slots) if sender is not None and sender in senders}
        if len(senders) > (slots := self._exchange.topology.slots):
            raise UsageError(f"{self.name} hears its {slots} nearest, and was given {len(senders)} offers.")
        return dict(enumerate(senders))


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
    rounds: int | None = None,
    topology: Code | Mapping[str, Sequence[str]] | None = None,
    bits: int | None = None,
    talk_cost: float | None = None,
) -> Agent:
    """One agent of the policy that `load_policy` would give. Range, loss, noise and delay are the caller's radio's."""
    given = {key: value for key, value in locals().items() if key not in ("run", "name", "seed", "agents")}
    return Agent(load_actor(run, build_options(LoadOptions, given), agents), name, seed)
