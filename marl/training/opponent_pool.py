"""Whose weights a team meets in a batch: its rivals' own, an opponent's, or in self-play its rivals' earlier ones."""

import copy
from collections.abc import Sequence

import numpy as np
import torch

from marl.config.settings import Config
from marl.errors import UsageError
from marl.policy.actor import Actor
from marl.policy.transplant import transplant
from marl.runs.checkpoints import most_crowded
from marl.runs.opponents import Opponent, freeze_those_heard, seat_opponents
from marl.seeds import Purpose, derive_seed
from marl.state import Stateful

POOL = 12  # earlier weights that are kept
JOININGS = 40  # how often in a run more are added
AGAINST_THE_PAST = 0.5  # the share of batches


class OpponentPool(Stateful):
    saved = ("_pool", "_rng")

    def __init__(self, actor: Actor, config: Config, opponents: Sequence[Opponent]) -> None:
        self._actor = actor
        self.opponents = opponents
        self._fixed = seat_opponents(actor, opponents)
        self._learners = [seats.tolist() for team, seats in actor.groups.teams.items() if team not in config.opponent]
        if config.self_play and len(self._learners) < 2:
            raise UsageError("--self-play needs two teams that learn. See --teams.")
        outside = [seat for each in opponents if not each.is_heard for seat in each.seats_in(actor)]
        actor.unlearned = [actor.spec.agents[seat] for seat in dict.fromkeys(outside)]
        if config.deals and len(actor.spec.agents) - len(actor.unlearned) < 2:
            raise UsageError(
                "--deals needs two agents that can make them. An opponent can only if it is a run with deals."
            )
        freeze_those_heard(actor, opponents)
        self._pool: dict[str, dict[str, np.ndarray]] = {}  # by step
        self._rng = np.random.default_rng(derive_seed(config.seed, Purpose.SELF_PLAY))
        self._past, self._present = (copy.deepcopy(actor) if config.self_play else actor for _ in range(2))
        self._lent: dict[int, int] = {}  # the seats that have earlier weights for now
        self._mark_learners()

    def remember(self, step: int) -> None:
        self._pool[str(step)] = self._actor.weights()
        if len(self._pool) > POOL:
            del self._pool[str(most_crowded(sorted(map(int, self._pool))))]

    def weights_to_collect(self, learns_at_once: bool) -> dict[str, np.ndarray]:
        """A learner that reruns the batch that it has just collected must keep the same rivals until `release`."""
        if self._pool and self._rng.random() < AGAINST_THE_PAST:
            own = self._learners[self._rng.integers(len(self._learners))]
            self._lent = {seat: seat for seats in self._learners if seats is not own for seat in seats}
            self._present.load_state_dict(self._actor.state_dict())
            self._past.load_weights(self._pool[str(self._rng.choice(sorted(map(int, self._pool))))])
            self._mark_learners()
        self.hold()
        weights = self._actor.weights()
        if not learns_at_once:
            self.release()
        return weights

    def hold(self) -> None:
        """Undo whatever an update has done to those that are not learning, and to their statistics."""
        for source, seats in self._fixed + [(self._past, self._lent)] * bool(self._lent):
            transplant(self._actor, source, seats)

    def release(self) -> None:
        self.hold()
        if self._lent:
            transplant(self._actor, self._present, self._lent)
            self._lent = {}
            self._mark_learners()

    def _mark_learners(self) -> None:
        learners = {seat for seats in self._learners for seat in seats}.difference(self._lent)
        self._actor.learning.copy_(torch.tensor([seat in learners for seat in range(len(self._actor.learning))]))
