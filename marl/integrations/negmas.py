"""A run of marl/issues-v0 as a negotiator of NegMAS: `mechanism.add(Negotiator("runs/bargainer"), ufun=ufun)`."""

import math
import os
from typing import Any

import numpy as np

from marl.config.commands import LoadOptions
from marl.deploy.policy import Policy
from marl.envs.spaces import describe
from marl.errors import UsageError, require_extra
from marl.runs.actors import actor_loader
from marl.tasks.bargaining import guessing
from marl.tasks.bargaining import side as sides
from marl.tasks.bargaining.env import AGENTS, MOST_OUTCOMES, SPACE, TURNS
from marl.tasks.bargaining.side import ACCEPT, ACTIONS, FEATURES, NOTHING, Clock

require_extra("negmas", "A negotiator for NegMAS", "negmas")

from negmas import ResponseType, SAOResponse, SAOState  # noqa: E402
from negmas.sao import SAOCallNegotiator  # noqa: E402

LEVELS = 20  # into which a continuous issue is cut


class Negotiator(SAOCallNegotiator):
    """It takes any utility function. It guesses its partner's, unless NegMAS gives it an `opponent_ufun`.

    Other keywords are those of any negotiator of NegMAS.
    """

    def __init__(self, run: str | os.PathLike, checkpoint: str | None = None, seed: int = 0, **rest: Any) -> None:
        super().__init__(**rest)
        actor = actor_loader(run, LoadOptions(checkpoint))(None)
        if actor.spec.agents != list(AGENTS) or actor.spec.observations[0] != describe(SPACE, AGENTS[0]):
            raise UsageError(f"{run} is not a run of marl/issues-v0, so it cannot bargain in NegMAS.")
        self._agent = next(agent for agent in AGENTS if agent not in actor.unlearned)
        self._policy = Policy(actor, seed)

    def on_negotiation_start(self, state: SAOState) -> None:
        super().on_negotiation_start(state)
        if self.ufun is None or self.nmi.n_negotiators != 2:
            raise UsageError("A marl negotiator needs a utility function, and exactly one partner.")
        self._outcomes = list(self.nmi.outcome_space.enumerate_or_sample(LEVELS, MOST_OUTCOMES))
        self._received: list[int] = []
        self._sent: list[int] = []
        self._lay_out()
        self._policy.reset()

    def __call__(self, state: SAOState, dest: str | None = None) -> SAOResponse:
        if state.current_offer is not None:
            self._received.append(self._number_of(tuple(state.current_offer)))
            self._receive(self._received[-1])
        seen = {"action_mask": np.zeros(ACTIONS, bool), "features": np.zeros(FEATURES, np.float32)}
        sides.observe(
            self._side,
            len(self._outcomes),
            self._reservation,
            self._clock(state),
            seen["features"],
            seen["action_mask"],
        )
        action = self._policy.act({self._agent: seen}, {self._agent: 0.0})[self._agent]
        if action == ACCEPT:
            return SAOResponse(ResponseType.ACCEPT_OFFER, state.current_offer)
        outcome = int(self._side.offers[action])
        if self._side.utilities[outcome] < self._reservation:  # not even its best is worth having
            return SAOResponse(ResponseType.END_NEGOTIATION, None)
        self._sent.append(outcome)
        sides.send(self._side, outcome)
        return SAOResponse(ResponseType.REJECT_OFFER, self._outcomes[outcome])

    def _lay_out(self) -> None:
        utilities = np.array([float(self.ufun(outcome)) for outcome in self._outcomes], np.float32)
        reservation = self.ufun.reserved_value
        self._reservation = float(
            np.float32(reservation if reservation is not None and math.isfinite(reservation) else utilities.min())
        )
        self._numbers = {outcome: number for number, outcome in enumerate(self._outcomes)}
        columns = [
            {value: number for number, value in enumerate(dict.fromkeys(each))}
            for each in zip(*self._outcomes, strict=True)
        ]
        self._values = np.array([list(map(dict.get, columns, outcome)) for outcome in self._outcomes])
        self._counts = np.zeros((len(columns), max(map(len, columns))), np.float32)
        self._side = sides.blank(len(utilities))
        sides.seat(self._side, utilities)
        guessing.by_frequency(self._side, self._values, self._counts, NOTHING)
        if self.opponent_ufun is not None:
            self._side.guesses[:] = [float(self.opponent_ufun(outcome)) for outcome in self._outcomes]
        for outcome in self._received:
            self._receive(outcome)
        for outcome in self._sent:
            sides.send(self._side, outcome)

    def _number_of(self, offer: tuple) -> int:
        """Of a large or continuous space it knows only a sample, to which it adds whatever else it is offered."""
        if offer not in self._numbers:
            self._outcomes.append(offer)
            self._lay_out()
        return self._numbers[offer]

    def _receive(self, outcome: int) -> None:
        sides.receive(self._side, outcome)
        if self._side.times_received[outcome] == 1 and self.opponent_ufun is None:
            guessing.by_frequency(self._side, self._values, self._counts, outcome)

    def _clock(self, state: SAOState) -> Clock:
        """Under a limit in seconds, the turns that are left are estimated from the pace so far."""
        nmi = self.nmi
        turn = len(self._received) + len(self._sent)
        left = math.inf
        if nmi.n_steps is not None:
            left = nmi.n_steps * (1 if nmi.atomic_steps else 2) - 1 - turn
        if math.isfinite(nmi.time_limit) and turn > 1:
            left = min(left, int(turn * (nmi.time_limit - state.time) / max(state.time, 1e-9)) // 2)
        left = max(min(left, TURNS[1] * 100), 0)
        return Clock((turn + 1) / (turn + 1 + left), float(left), float(left), float(left == 0))
