"""A team, or one agent of it, as one ONNX graph: normalisers, histories, memory, every round, and action repeat."""

import contextlib
import functools
import json
import logging
import math
import os
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from marl.batches import leaves_of
from marl.config.files import FORMAT_VERSION
from marl.config.inspecting import ExportOptions
from marl.deploy.agent import seat_of, slots_of
from marl.envs.spec import Observation
from marl.errors import RunError, UsageError, in_one_line, require_extra, say
from marl.policy.actor import Actor
from marl.policy.inputs import ActorInput
from marl.policy.memory import State
from marl.policy.step import ActorStep, Choose, Decision
from marl.runs.actors import load_actor
from marl.runs.folder import replacing


class _GraphDice:
    """Stands in for a numpy generator, with operations that the graph runs anew on each call."""

    def random(self, size: Sequence[int], dtype: Any = None) -> Tensor:
        return torch.rand(*size)

    def standard_normal(self, size: Sequence[int], dtype: Any = None) -> Tensor:
        return torch.randn(*size)

    def gumbel(self, size: Sequence[int]) -> Tensor:
        return -(-self.random(size).clamp(1e-20, 1 - 1e-7).log()).log()


class _Step(nn.Module):
    """`Policy.act` for one copy, on flat arrays. The decision in force is `memory`, which starts as zeros."""

    def __init__(self, actor: Actor) -> None:
        super().__init__()
        self.actor, self.step = actor, ActorStep(actor)
        self._blank = self.step.start(1)
        self.widths = [math.prod(part.shape[2:]) for part in _arrays_of(self._blank)]
        self._noise = actor.network.exchange.no_noise(self._blank.acted)
        if actor.config.drop_rate == 1:  # which is not random
            self._noise.delivered = torch.zeros(*self._noise.rates.shape, 1, dtype=torch.bool)

    def forward(self, **inputs: Tensor) -> tuple[Tensor, ...]:
        return self._take_step(self._choose, **inputs)[:2]

    def _take_step(
        self,
        choose: Choose,
        observations: Tensor,
        rewards: Tensor,
        alive: Tensor,
        memory: Tensor,
        masks: Tensor,
        positions: Tensor,
        waiting: Tensor,
    ) -> tuple[Tensor, Tensor, Decision]:
        layout = self.actor.spec.layout
        masks = layout.from_padded(masks) & torch.as_tensor(layout.exists[self.actor.seats]) & alive[:, None, None]
        seen = Observation(self.actor.leaves_of(observations), alive, masks, positions, positions, waiting)
        parts = iter(memory.split(self.widths, -1))
        last = self._blank.map(
            lambda blank: next(parts).reshape(blank.shape).to(blank.dtype) if blank.numel() else blank
        )
        decision = self.step(last, seen.map(lambda each: each[None]), rewards[None], choose)
        kept = [part.reshape(len(alive), -1).to(memory.dtype) for part in _arrays_of(decision)]
        return self._in_units(decision.actions[0]), torch.cat(kept, -1), decision

    def _choose(self, inputs: ActorInput, state: State) -> tuple[Tensor, State]:
        output, state = self.actor(inputs, state, self._noise)
        return self._act(output.commit, inputs.masks), state

    def _act(self, commit: Tensor, masks: Tensor) -> Tensor:
        if self.actor.deterministic:
            return self.actor.head.greedy(commit, masks)
        # Sessions in one process draw the same numbers. So a lone agent draws for its whole team, and keeps its own.
        team = len(self.actor.spec.agents)
        samples = self.actor.head.sample(commit.expand(-1, team, -1), masks.expand(-1, team, -1, -1), _GraphDice())
        return samples[:, self.actor.seats]

    def _in_units(self, encoded: Tensor) -> Tensor:
        layout, seats = self.actor.spec.layout, self.actor.seats
        values = encoded[:, : layout.continuous]
        if layout.heads:
            values = torch.cat([values, layout.chosen(encoded).float()], -1)
        units = (layout.scale, layout.shift, layout.low, layout.high)
        scale, shift, low, high = (torch.as_tensor(each[seats], dtype=torch.float32) for each in units)
        values = values.gather(1, torch.as_tensor(layout.source[seats])) * scale + shift
        if layout.is_rounded.any():
            values = values.round().where(torch.as_tensor(layout.is_rounded[seats]), values)
        return values.clamp(low, high)


def _arrays_of(decision: Decision) -> list[Tensor]:
    return [part for part in leaves_of(decision) if part is not None and part.numel()]


class _AgentStep(_Step):
    """One agent's, given all that it has heard. A round's offer depends only on what it heard in those before."""

    def forward(self, **inputs: Tensor) -> tuple[Tensor, ...]:
        network, exchange = self.actor.network, self.actor.network.exchange
        heard, audible = inputs.pop("heard"), inputs.pop("audible")
        offers, sends = [], []

        def choose(inputs: ActorInput, state: State) -> tuple[Tensor, State]:
            codes, state = network.encoder(self.actor.preprocessor(inputs), state)
            proposal = exchange.propose(codes)
            squash = functools.partial(network.head.squash_offer, masks=inputs.masks)
            for turn in range(exchange.rounds):
                offer, sent, logit = exchange.speak(proposal, squash)
                offers.append(sent[0])
                sends.append(inputs.alive[0] if logit is None else logit[0] > 0)
                arrived = audible[None, None, turn]
                news = (
                    heard[None, None, turn].where(arrived[..., None], 0),
                    arrived,
                    self._noise.rates[:, :, turn, None],
                )
                proposal = exchange.revise(proposal, offer, *news)[0]
            return self._act(exchange.protocol.commit(proposal), inputs.masks), state

        actions, memory, decision = self._take_step(choose, **inputs)
        talk = (torch.cat(offers), torch.cat(sends) & (decision.held[0] == 0)) if exchange.rounds else ()
        return actions, memory, *talk


class _Graph(nn.Module):
    """The step, with only the inputs that this policy has a use for."""

    def __init__(self, actor: Actor, alone: bool) -> None:
        super().__init__()
        self.step, exchange = (_AgentStep if alone else _Step)(actor), actor.network.exchange
        blank = actor.spec.blank(1).to("cpu").map(lambda each: each[0, actor.seats])
        precision = getattr(torch, actor.spec.observation_layout.flat_dtype)  # the memory holds observations too
        self._all = {
            "observations": torch.zeros(len(blank.alive), actor.spec.observation_size, dtype=precision),
            "rewards": torch.zeros(len(blank.alive)),
            "alive": ~blank.alive,
            "memory": torch.zeros(len(blank.alive), sum(self.step.widths), dtype=precision),
            "masks": torch.ones(len(blank.alive), actor.spec.layout.heads, actor.spec.layout.choices, dtype=torch.bool),
            "positions": blank.positions[:, :0] if alone else blank.positions,
            "waiting": blank.waiting,
        }
        self.outputs = ["actions", "next_memory"] + ["offers", "sends"] * (alone and exchange.rounds > 0)
        if alone:
            audible = torch.ones(exchange.rounds, exchange.topology.slots, dtype=torch.bool)
            self._all |= {
                "heard": torch.zeros(*audible.shape, exchange.width + exchange.hears_rivals),
                "audible": audible,
            }
        fixed = ["alive"] * alone + ["waiting"] * (not actor.spec.has_turns)  # a lone agent is there whenever it is run
        self.examples = {name: each for name, each in self._all.items() if each.numel() and name not in fixed}

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return self.step(**self._all | dict(zip(self.examples, inputs, strict=True)))


def export(run: str | os.PathLike, file: str, options: ExportOptions) -> Path:
    require_extra("onnx", "Export", "onnx", "onnxscript")
    path = Path(file).expanduser()
    if path.suffix != ".onnx":
        raise UsageError(f"The file's name must end in .onnx, and {file} does not.")
    actor = load_actor(run, options)
    if options.deterministic is not None:
        actor.deterministic = options.deterministic
    facts = {"format_version": FORMAT_VERSION, "agents": actor.spec.agents, "deterministic": actor.deterministic}
    if options.agent is not None:
        seat = seat_of(actor, options.agent)
        facts, actor = facts | {"agent": options.agent, "slots": slots_of(actor, seat)}, actor.alone(seat)
    elif 0 < actor.config.drop_rate < 1 or actor.network.exchange.channel.rival_noise:
        say("The graph delivers every offer as it was sent: random loss and noise are left out.")
    if unlearned := [agent for agent in actor.spec.agents[actor.seats] if agent in actor.unlearned]:
        say(f"An opponent played {', '.join(unlearned)} in training, so the graph's actions for those mean nothing.")
    graph = _Graph(actor, alone=options.agent is not None).eval()
    try:
        with _quietly():
            names = {"input_names": list(graph.examples), "output_names": graph.outputs}
            program = torch.onnx.export(graph, tuple(graph.examples.values()), dynamo=True, verbose=False, **names)  # type: ignore[arg-type]
    except Exception as error:  # the exporter has many kinds, and the user's own modules may hold anything
        raise RunError(f"This policy cannot be exported: {in_one_line(error.__cause__ or error)}") from error
    assert program is not None
    model = program.model_proto
    for node in model.graph.node:  # they hold stack traces, with this machine's paths
        del node.metadata_props[:]
    model.metadata_props.add(key="marl", value=json.dumps(facts))
    try:
        with replacing(path) as opened:
            opened.write(model.SerializeToString())
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}.") from None
    return path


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
