"""A team, or one agent of it, as one ONNX graph: normalisers, histories, memory, every round, and action repeat."""

import contextlib
import json
import logging
import math
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from marl.batches import leaves_of
from marl.config.commands import ExportOptions
from marl.config.files import FORMAT_VERSION
from marl.deploy.agent import seat_of
from marl.deploy.lone import LoneContest, LoneExchange, News, Units, seen_in, slots_of
from marl.errors import RunError, UsageError, in_one_line, require_extra, say
from marl.policy.actor import Actor
from marl.policy.distributions import Draws
from marl.policy.negotiation.claims import settling
from marl.policy.negotiation.claims.resources import numbered
from marl.policy.negotiation.deals.terms import Lots
from marl.policy.step import Carry, Percept, Step, StepNoise
from marl.rollout.exploration import Playing
from marl.runs.actors import actor_loader
from marl.runs.folder import replacing

FLAGS = 2  # the first columns of `memory`, which the caller may set: its agent has left; it must decide early


class _GraphDice:
    """Stands in for a numpy generator, with operations that the graph runs anew on each call.

    Sessions in one process draw the same numbers. So a lone agent draws for its whole team, and keeps its own.
    """

    def __init__(self, actor: Actor) -> None:
        self._seat = actor.seats.start or 0
        self._draws = 1 if actor.seats.start is None else len(actor.spec.agents)

    def random(self, size: Sequence[int], dtype: Any = None) -> Tensor:
        return torch.rand(self._draws, *size)[self._seat]

    def standard_normal(self, size: Sequence[int], dtype: Any = None) -> Tensor:
        return torch.randn(self._draws, *size)[self._seat]

    def gumbel(self, size: Sequence[int]) -> Tensor:
        return _gumbel(self.random(size))


def _gumbel(uniform: Tensor) -> Tensor:
    return -(-uniform.clamp(1e-20, 1 - 1e-7).log()).log()


def _draws_of(dice: Tensor) -> Draws:
    """For one agent's one choice, from a uniform number for each option."""
    return Draws(torch.zeros(1, 1, 0), torch.ones(1, 1, 1), _gumbel(dice)[None, None])


class _TeamGraph(nn.Module):
    """The step for one copy, on flat arrays. Its carry is `memory`, which starts as zeros."""

    def __init__(self, actor: Actor) -> None:
        super().__init__()
        self.actor = actor
        self._playing = Playing(actor, _GraphDice(actor), sampled=not actor.deterministic)
        self._step = Step(actor, self._playing.act_on, is_told_of_everyone=False, seed=self._playing.seed)
        self._in_units = Units(actor)
        self._blank = self._step.start(1)
        self._widths = [math.prod(part.shape[2:]) for part in _arrays_of(self._blank)]
        self._noise = actor.network.no_noise(self._blank.present)
        if actor.config.drop_rate == 1:  # which is not random
            self._noise.delivered = torch.zeros(*self._noise.delivered.shape[:3], 1, dtype=torch.bool)
        self._defaults = self._every_input()
        self.examples = {name: each for name, each in self._defaults.items() if each.numel() and self._takes(name)}
        self.outputs = ["actions", "next_memory"]

    def forward(self, *given: Tensor) -> tuple[Tensor, ...]:
        inputs = self._defaults | dict(zip(self.examples, given, strict=True))
        carry, talk = self._stepped(self._carry_in(inputs["memory"]), self._percept_in(inputs), inputs)
        flags = torch.zeros_like(inputs["memory"][:, :FLAGS])
        kept = [part.reshape(len(flags), -1).to(flags.dtype) for part in _arrays_of(carry)]
        return self._in_units(carry.actions[0]), torch.cat([flags, *kept], -1), *talk

    def _stepped(self, carry: Carry, percept: Percept, inputs: dict[str, Tensor]) -> tuple[Carry, tuple[Tensor, ...]]:
        noise = self._noise
        if self.actor.config.deals and self.actor.config.drop_rate < 1:
            tickets = self._playing.rng.random(percept.rewards.shape)
            noise = replace(noise, lots=Lots(tickets, torch.ones_like(percept.departed)))
        return self._step(carry, percept, StepNoise(noise, self._playing.draw(1)))[0], ()

    def _every_input(self) -> dict[str, Tensor]:
        spec = self.actor.spec
        blank = spec.blank(1).to("cpu").map(lambda each: each[0, self.actor.seats])
        agents = len(blank.alive)
        precision = getattr(torch, spec.observation_layout.flat_dtype)  # the memory holds observations too
        return {
            "observations": torch.zeros(agents, spec.observation_size, dtype=precision),
            "rewards": torch.zeros(agents),
            "alive": ~blank.alive,
            "memory": torch.zeros(agents, FLAGS + sum(self._widths), dtype=precision),
            "masks": torch.ones(agents, spec.layout.heads, spec.layout.choices, dtype=torch.bool),
            "positions": blank.positions,
            "waiting": blank.waiting,
        }

    def _takes(self, name: str) -> bool:
        return name != "waiting" or self.actor.spec.has_turns

    def _carry_in(self, memory: Tensor) -> Carry:
        parts = iter(memory[:, FLAGS:].split(self._widths, -1))
        return self._blank.map(lambda like: next(parts).reshape(like.shape).to(like.dtype) if like.numel() else like)

    def _percept_in(self, inputs: dict[str, Tensor]) -> Percept:
        waiting = inputs["waiting"]
        alive = inputs["alive"] | waiting
        seen = seen_in(self.actor, inputs["observations"], alive, inputs["masks"], inputs["positions"], waiting)
        departed, early = inputs["memory"][None, :, :FLAGS].unbind(2)
        elapsed = 1 + (self.actor.config.action_repeat - 1) * self._is_early(early).float()
        return Percept(seen, inputs["rewards"][None], departed > 0, elapsed)

    def _is_early(self, flag: Tensor) -> Tensor:
        return flag > 0


class _AgentGraph(_TeamGraph):
    """One agent's, given all that it has heard. A round's offer depends only on what it heard in those before."""

    def __init__(self, actor: Actor, slots: int, width: int) -> None:
        exchange = actor.network.exchange
        self._heard = (exchange.rounds + exchange.settling, slots, width)
        super().__init__(actor)
        if self._heard[0]:
            self.outputs += ["offers", "sends"]

    def _every_input(self) -> dict[str, Tensor]:
        radio = {"heard": torch.zeros(self._heard), "audible": torch.ones(self._heard[:2], dtype=torch.bool)}
        return super()._every_input() | {"positions": torch.zeros(1, 0)} | radio

    def _is_early(self, flag: Tensor) -> Tensor:
        """As in `Agent.propose`, where 1, 0 and -1 stand for True, None and False."""
        return flag >= 0 if self.actor.spec.has_turns else flag > 0

    def _takes(self, name: str) -> bool:
        return name != "alive" and super()._takes(name)  # a lone agent is there whenever it is run


class _NegotiatorGraph(_AgentGraph):
    def __init__(self, actor: Actor) -> None:
        exchange = actor.network.exchange
        super().__init__(actor, exchange.slots, exchange.width + actor.config.hears_rivals)
        self._lone = LoneExchange(self._playing)

    def _stepped(self, carry: Carry, percept: Percept, inputs: dict[str, Tensor]) -> tuple[Carry, tuple[Tensor, ...]]:
        rounds = self._lone.exchange.rounds
        opening, said = self._lone.propose(carry, percept)
        offers = []
        sends = []
        for turn in range(rounds):
            offers.append(said.sent[0])
            sends.append(~opening.holds if said.sends is None else said.sends[0] & ~opening.holds)
            audible = inputs["audible"][None, None, turn]
            heard = inputs["heard"][None, None, turn].where(audible[..., None], 0)
            said = self._lone.revise(said, opening.inputs.masks, heard, audible, self._lone.rates[turn])
        carry, _ = self._lone.commit(carry, percept, opening, said, self._playing.draw(1))
        return carry, (torch.cat(offers), torch.cat(sends)) if rounds else ()


class _ClaimantGraph(_AgentGraph):
    """An offer is the ids that the agent claims, then its talk or its stance, and then zeros.

    It is run anew in each round, and must rank its options alike each time. So the caller throws its `dice`.
    """

    def __init__(self, actor: Actor) -> None:
        self._ids = actor.network.exchange.ids
        self._values = max(actor.network.exchange.width, settling.TOLD)
        super().__init__(actor, max(1, len(actor.spec.agents) - 1), self._ids + self._values)
        self._lone = LoneContest(self._playing)

    def _stepped(self, carry: Carry, percept: Percept, inputs: dict[str, Tensor]) -> tuple[Carry, tuple[Tensor, ...]]:
        lone = self._lone
        opening, said = lone.propose(carry, percept)
        assert opening.options is not None
        claims = opening.options.claims
        news = self._news(inputs["heard"], inputs["audible"], claims)
        told = []
        for turn in range(lone.exchange.rounds):
            told.append(said.sent)
            said = lone.revise(said, news(turn, lone.exchange.width), lone.rates[turn])
        draws = None if self.actor.deterministic else _draws_of(inputs["dice"])
        decided, plan, stance = lone.bid(opening, said, draws)
        for turn in range(lone.exchange.rounds, self._heard[0]):
            told.append(settling.told(stance))
            stance = lone.answer(plan, stance, news(turn, settling.TOLD))
        values = torch.cat([functional.pad(each[0], (0, self._values - each.shape[2])) for each in told])
        offers = torch.cat([(claims.flatten() - 1).float().expand(len(values), -1), values], 1)
        sends = torch.ones(len(offers), dtype=torch.bool)
        return lone.commit(carry, percept, opening, decided, stance), (offers, sends)

    def _every_input(self) -> dict[str, Tensor]:
        options = 0 if self.actor.deterministic else self.actor.spec.layout.width
        return super()._every_input() | {"dice": torch.zeros(1, options)}

    def _news(self, heard: Tensor, audible: Tensor, claims: Tensor) -> Callable[[int, int], News]:
        """For a round, with so many values. It remembers the claims of whoever was heard before."""
        ids, values = heard.where(audible[..., None], 0).split([self._ids, self._values], -1)
        arrived = ((ids + 1) * audible[..., None]).unflatten(2, claims.shape[2:])

        def news(turn: int, width: int) -> News:
            known = torch.cat([claims, arrived[: turn + 1].amax(0)[None].long()], 1)
            return News(numbered(known), values[None, turn, :, :width], audible[None, turn])

        return news


def _arrays_of(carry: Carry) -> list[Tensor]:
    return [part for part in leaves_of(carry) if part is not None and part.numel()]


def actor_to_export(run: str | os.PathLike, options: ExportOptions) -> Actor:
    require_extra("onnx", "Export", "onnx", "onnxscript")
    actor = actor_loader(run, options)(None)
    if options.deterministic is not None:
        actor.deterministic = options.deterministic
    return actor


def export(run: str | os.PathLike, path: Path, options: ExportOptions) -> Path:
    model = serialised(actor_to_export(run, options), options.agent)
    try:
        with replacing(path) as opened:
            opened.write(model)
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}.") from None
    return path


def serialised(actor: Actor, agent: str | None = None) -> bytes:
    """The ONNX model of the whole team, or of one agent."""
    facts = {"format_version": FORMAT_VERSION, "agents": actor.spec.agents, "deterministic": actor.deterministic}
    if agent is not None:
        if actor.config.deals:
            raise UsageError(
                "One agent's graph has no rounds for deals. Export it as a folder, by a path without .onnx."
            )
        seat = seat_of(actor, agent)
        facts |= {"agent": agent, "slots": slots_of(actor, seat)}
        actor = actor.alone(seat)
    elif 0 < actor.config.drop_rate < 1 or actor.network.exchange.channel.rival_noise:
        say("The graph delivers every offer as it was sent: random loss and noise are left out.")
    if unlearned := [name for name in actor.spec.agents[actor.seats] if name in actor.unlearned]:
        say(f"An opponent played {', '.join(unlearned)} in training, so the graph's actions for those mean nothing.")
    lone = _ClaimantGraph if actor.spec.has_claims else _NegotiatorGraph
    graph = (_TeamGraph if agent is None else lone)(actor).eval()
    return as_onnx(graph, graph.examples, graph.outputs, facts)


def as_onnx(graph: nn.Module, examples: dict[str, Tensor], outputs: list[str], facts: dict[str, Any]) -> bytes:
    try:
        with _quietly():
            names = {"input_names": list(examples), "output_names": outputs}
            program = torch.onnx.export(graph, tuple(examples.values()), dynamo=True, verbose=False, **names)  # type: ignore[arg-type]
    except Exception as error:  # the exporter has many kinds, and the user's own modules may hold anything
        raise RunError(f"This policy cannot be exported: {in_one_line(error.__cause__ or error)}") from error
    assert program is not None
    model = program.model_proto
    for node in model.graph.node:  # they hold stack traces, with this machine's paths
        del node.metadata_props[:]
    model.metadata_props.add(key="marl", value=json.dumps(facts))
    return model.SerializeToString()


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The exporter chatters about libraries that are not installed."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
