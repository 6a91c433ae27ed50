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
from torch import Tensor, nn

from marl.batches import Array, Batch
from marl.capture import capture
from marl.config.commands import LoadOptions
from marl.config.layers import build_options
from marl.config.settings import Code
from marl.deploy.policy import observed
from marl.deploy.wire import Wire
from marl.envs.actions import to_native
from marl.envs.batched import whole_number
from marl.envs.foreign import no_choice
from marl.envs.outcomes import as_reward, is_newcomer
from marl.errors import RunError, UsageError, did_you_mean
from marl.nn import Actor, ActorInput
from marl.policy.memory import State
from marl.policy.negotiation.protocols import Proposal
from marl.policy.negotiation.topology import NOBODY, Fixed
from marl.policy.step import Act, Carry, Decision, Percept, Step, StepNoise
from marl.rollout.exploration import Playing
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
class Opening(Batch):
    """What an agent has worked out before it hears anything."""

    inputs: ActorInput
    embeddings: Tensor
    state: State
    holds: Tensor  # [1] bool: it is only repeating its action, and has nothing to say


@dataclasses.dataclass
class Said(Batch):
    """After the last round there is only the proposal."""

    proposal: Proposal
    offer: Array = None
    sent: Array = None  # all that goes out, once quantised
    sends: Array = None  # [1, 1] bool, under a talk cost


class LoneStep(nn.Module):
    """The step of one agent, cut where it must wait for its radio. Each part is pure."""

    def __init__(self, actor: Actor, act: Act) -> None:
        super().__init__()
        self.step = Step(actor, act)
        self._actor = actor
        self._noise = actor.network.no_noise(torch.ones(1, 1, dtype=torch.bool))
        self.rates = self._noise.rates.split(1, -1)  # of each round

    def propose(self, carry: Carry, percept: Percept) -> tuple[Opening, Said]:
        network = self._actor.network
        inputs = self.step.inputs(carry, percept)
        embeddings, state = network.encoder(self._actor.preprocessor(inputs), carry.state)
        said = self._spoken(network.exchange.propose(embeddings), inputs.masks, network.exchange.rounds > 0)
        return Opening(inputs, embeddings, state, self.step.holds(carry, percept)), said

    def revise(self, said: Said, masks: Tensor, heard: Tensor, audible: Tensor, rate: Tensor, goes_on: bool) -> Said:
        proposal, _ = self._actor.network.exchange.revise(said.proposal, said.offer, heard, audible, rate)
        return self._spoken(proposal, masks, goes_on)

    def commit(self, carry: Carry, percept: Percept, opening: Opening, said: Said, draws: Any) -> tuple[Carry, Tensor]:
        """Also returns the unsquashed action."""
        network = self._actor.network
        commits = network.exchange.protocol.commit(said.proposal)
        choices = network.choose(opening.embeddings, commits, opening.inputs, self._noise)
        decision = Decision(commits, choices, opening.state)
        return self.step.commit(carry, percept, opening.inputs, decision, StepNoise(self._noise, draws))[0], commits

    def _spoken(self, proposal: Proposal, masks: Tensor, has_listeners: bool) -> Said:
        if not has_listeners:
            return Said(proposal)
        squash = functools.partial(self._actor.head.squash_offer, masks=masks)
        offer, sent, logit = self._actor.network.exchange.speak(proposal, squash)
        return Said(proposal, offer, sent, None if logit is None else logit > 0)


class Agent:
    """What `marl.load_agent` returns. On each step: `propose`, then `revise` for each of `rounds`, then `commit`."""

    def __init__(self, team: Actor, name: str, seed: int = 0) -> None:
        self._seat = seat = seat_of(team, name)
        self.name = str(name)
        self.agents = list(team.spec.agents)
        self.rounds = team.config.rounds
        self.deterministic = team.deterministic
        if self.name in team.unlearned:
            raise UsageError(f"An opponent played {name} in training, so this run has no policy for it.")
        teammates = team.groups.teammates()[seat]
        self._rivals = set(itertools.compress(self.agents, ~teammates))
        audible = (teammates | team.config.talk_across_teams) & (np.arange(len(self.agents)) != seat)
        self._slots = slots_of(team, seat)
        self._wire = Wire(team)
        heard = np.array(self.agents)[audible].tolist() if self._slots is None else filter(None, self._slots)
        self.neighbours: list[str] = list(dict.fromkeys(heard))  # those whose offers it may use
        self._spec = dataclasses.replace(team.spec, position_size=0)
        self._actor = team.alone(seat)
        self._exchange = self._actor.network.exchange
        rng = np.random.default_rng([whole_number("seed", seed, 0), seat])  # teammates must not draw alike
        self._playing = Playing(self._actor, rng, sampled=True)
        self._lone = LoneStep(self._actor, self._playing.act_on)
        self._propose, self._revise, self._commit = (
            capture(function, team.device, team.can_be_captured)
            for function in (self._proposed, self._revised, self._lone.commit)
        )
        self.reset()

    def reset(self) -> None:
        """Before each episode, and whenever a new agent takes this name."""
        self._carry = self._lone.step.start(1)
        self._turn: int | None = None  # revisions made, while a decision is open

    @torch.inference_mode()
    def propose(
        self,
        observation: Any,
        reward: float | None = None,
        info: Mapping | None = None,
        *,
        early: bool | None = None,
        waiting: bool = False,
    ) -> bytes:
        """The first offer. `reward` came with this observation.

        `early` ends an action repeat, as its team would. An agent that is `waiting` for its turn only talks.
        """
        if self._turn is not None:
            raise UsageError("propose() was called twice with no commit() between. To start over, call reset().")
        if waiting and not self._spec.has_turns:
            raise UsageError(f"{self.name} trained in an environment with no turns, so it has never waited.")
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
        self._opening, self._said, self._levels = self._propose(self._carry, self._percept)
        self._holding = bool(self._opening.holds)
        self._turn = 0
        return self._packed()

    @torch.inference_mode()
    def revise(self, offers: Mapping[str, bytes]) -> bytes:
        """The next offer, given whatever has arrived, by sender. After an error, call it again without that offer."""
        if self._turn is None or self._turn == self.rounds:
            raise UsageError(f"revise() comes after propose(), once for each of the {self.rounds} rounds.")
        senders = self._by_slot(bodies := self._bodies(offers))
        turn = self._turn
        self._turn = self._turn + 1
        if self._holding:
            return b""
        levels = np.zeros((1, 1, self._exchange.topology.slots, self._wire.width), np.float32)
        audible, rivals = np.zeros((2, *levels.shape[:3]), bool)
        if slots := list(senders):
            audible[0, 0, slots] = True
            rivals[0, 0, slots] = [sender in self._rivals for sender in senders.values()]
            levels[0, 0, slots] = self._wire.unpack([bodies[sender] for sender in senders.values()])
        news = levels, audible, rivals, self._lone.rates[turn]
        self._said, self._levels = self._revise(self._said, self._opening.inputs.masks, news, self._turn < self.rounds)
        return self._packed()

    @torch.inference_mode()
    def commit(self, *, deterministic: bool | None = None) -> Any:
        """The action, as a member of the agent's space. None while it is waiting.

        It is greedy or sampled as its run was scored, unless `deterministic` says which.
        """
        deterministic = self.deterministic if deterministic is None else deterministic
        if self._turn != self.rounds:
            raise UsageError(f"commit() comes after propose() and {self.rounds} of revise(), even if nothing arrived.")
        draws = None if deterministic else self._playing.draw(1)
        carry, commits = self._commit(self._carry, self._percept, self._opening, self._said, draws)
        if not math.isfinite(commits.sum()):
            raise RunError(f"{self.name} proposed a NaN or an infinity.")
        self._carry = carry
        self._turn = None
        if self._percept.seen.waiting[0, 0]:
            return None
        flat = self._spec.layout.to_flat(carry.actions.numpy().repeat(len(self.agents), 1))[0, self._seat]
        return to_native(self._spec.action_spaces[self._seat], flat)

    def _proposed(self, carry: Carry, percept: Percept) -> tuple[Opening, Said, Tensor | None]:
        opening, said = self._lone.propose(carry, percept)
        return opening, said, self._levels_of(said)

    def _revised(self, said: Said, masks: Tensor, news: tuple, goes_on: bool) -> tuple[Said, Tensor | None]:
        exchange = self._exchange
        levels, audible, rivals, rate = news
        heard = levels if exchange.quantiser is None else exchange.quantiser.values(levels)
        heard = exchange.received(heard, audible, rivals[..., None] if exchange.hears_rivals else None)
        said = self._lone.revise(said, masks, heard, audible, rate, goes_on)
        return said, self._levels_of(said)

    def _levels_of(self, said: Said) -> Tensor | None:
        """What goes on the wire."""
        quantiser = self._exchange.quantiser
        return said.sent if said.sent is None or quantiser is None else quantiser.levels(said.sent)

    def _packed(self) -> bytes:
        is_silent = self._holding or self._levels is None or not (self._said.sends is None or self._said.sends)
        return b"" if is_silent else self._wire.pack(self._levels.numpy()[0, 0])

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
    mechanism: Code | None = None,
    rounds: int | None = None,
    topology: Code | Mapping[str, Sequence[str]] | None = None,
    bits: int | None = None,
    talk_cost: float | None = None,
) -> Agent:
    """One agent of the policy that `load_policy` would give. Range, loss, noise and delay are the caller's radio's."""
    given = {key: value for key, value in locals().items() if key not in ("run", "name", "seed", "agents")}
    return Agent(load_actor(run, build_options(LoadOptions, given), agents), name, seed)
