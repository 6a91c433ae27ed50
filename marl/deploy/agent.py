"""`marl.load_agent`: one agent of a trained team on its own, with its brain in torch."""

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from marl.capture import capture
from marl.config.commands import LoadOptions
from marl.config.layers import build_options
from marl.config.settings import Code
from marl.deploy.brains import Brain, brain_of
from marl.deploy.policy import Resize, observed, other_options
from marl.deploy.portable.member import Member, negotiator_for
from marl.envs.actions import to_native
from marl.envs.batched import whole_number
from marl.envs.outcomes import no_choice
from marl.envs.spec import Observation
from marl.errors import UsageError, did_you_mean
from marl.nn import Actor
from marl.policy.step import Carry
from marl.runs.actors import actor_loader


def seat_of(team: Actor, name: object) -> int:
    if str(name) not in team.spec.agents:
        hint = did_you_mean(str(name), team.spec.agents)
        raise UsageError(f"This team has no agent {name}.{hint} For another team than it trained in, give agents.")
    return team.spec.index(name)


def learned_seat(team: Actor, name: object) -> int:
    seat = seat_of(team, name)
    if str(name) in team.unlearned:
        raise UsageError(f"An opponent played {name} in training, so this run has no policy for it.")
    return seat


class Agent(Member):
    """What `marl.load_agent` returns. On each step: `propose`, then `revise` for each of `rounds`, then `commit`."""

    def __init__(self, team: Actor, name: str, seed: int = 0, resize: Resize | None = None) -> None:
        self._seat = learned_seat(team, name)
        self._seed = whole_number("seed", seed, 0)
        self._resize = resize
        self._by_options: dict[int, tuple[Brain, Any]] = {}
        self._act_as(team.spec.layout.width, lambda _: team)
        super().__init__(self._brain.role, self._negotiator)

    def _act_as(self, options: int, team_with: Resize) -> None:
        if options not in self._by_options:
            brain = brain_of(team_with(options), self._seat, self._seed)
            parts = {name: _quick(getattr(brain, name), brain.actor) for name in brain.parts}
            self._by_options[options] = brain, negotiator_for(brain.role, SimpleNamespace(**parts), self._seed)
        self._brain, self._negotiator = self._by_options[options]
        self._spec = dataclasses.replace(self._brain.actor.spec, position_size=0)  # those are the radio's business

    def _first_carry(self) -> Carry:
        return self._brain.lone.step.start(1)

    def _seen(self, observation: Any, info: Mapping | None, waiting: bool) -> Observation:
        if self._resize is not None and (options := other_options(self._brain.actor, observation)):
            self._act_as(options, self._resize)
            self._carry = self._brain.lone.step.taking_over(self._carry)
        name = self.name
        infos = None if info is None else {name: info}
        call = "propose(..., info=info), with it in info"
        team = observed(self._spec, [name] * (not waiting), {name: observation}, infos, call, [name] * waiting)
        if not team.alive[0, self._seat]:
            raise no_choice(name)
        return team.map(lambda each: each[:, self._seat : self._seat + 1])

    def _native(self, flat: np.ndarray) -> Any:
        return to_native(self._spec.action_spaces[self._seat], flat)


def _quick(part: Callable[..., Any], actor: Actor) -> Callable[..., Any]:
    return torch.inference_mode()(capture(part, actor.device, actor.is_plain).__call__)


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
