"""Finds out whether an environment has turns, who is waiting for one, and what those agents are paid."""

import contextlib
import math
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from marl.envs.batched import BatchOptions
from marl.envs.outcomes import as_reward
from marl.envs.spec import EnvSpec
from marl.errors import UsageError


class Waiting:
    """Tells whether an agent that has left a ParallelEnv's `agents` with no flag is waiting for its turn, or is gone.

    Either kind may be observed and paid on the step on which it leaves, so only a later step can settle that the
    environment has turns. Until then, an agent counts as waiting only after a handover, in which another came in as
    it left. Rewards to absent agents are withheld until then too, since they count only if there are turns.
    """

    def __init__(self, options: BatchOptions, lists_waiting: bool) -> None:
        """An environment that `lists_waiting` agents itself is known to have turns."""
        self.has_turns = options.has_turns or lists_waiting
        # For each copy, the agents that left with no flag, and whether each left in a handover.
        self._away: list[dict[Any, bool]] = [{} for _ in range(options.copies)]
        self._withheld: list[dict[Any, float]] = [{} for _ in range(options.copies)]

    def updated(self, spec: EnvSpec) -> EnvSpec:
        """Return `spec`, marked as having turns once that is known."""
        return replace(spec, has_turns=True) if self.has_turns and not spec.has_turns else spec

    def begin(self, copy: int) -> None:
        self._away[copy] = {}
        self._withheld[copy] = {}

    def withhold(self, copy: int, paid: Mapping, there: Collection[Any]) -> None:
        """Keep aside what is `paid` to agents that are not `there`."""
        withheld = self._withheld[copy]
        for agent in paid:
            if agent not in there:
                with contextlib.suppress(UsageError):  # an absent agent's reward may be a placeholder, such as None
                    if math.isfinite(reward := as_reward(paid[agent], agent)):
                        withheld[agent] = withheld.get(agent, 0.0) + reward

    def payees(self, copy: int, paid: Mapping, there: Collection[Any]) -> Collection[Any]:
        """Return the agents whose rewards count on this step, and withhold the rewards of the others."""
        if self.has_turns:  # an agent can then be paid before its first move
            return paid
        self.withhold(copy, paid, there)
        return there

    def pay_withheld(self, rewards: np.ndarray, copies: np.ndarray, spec: EnvSpec) -> None:
        """Once there are turns, add to `rewards` [copy, agent] what has been withheld in each copy's episode.

        Call it after all the copies have stepped, since one may show turns on the step on which an earlier one ends.
        """
        if not self.has_turns:
            return
        for row, copy in enumerate(copies.tolist()):
            for agent, reward in self._withheld[copy].items():
                rewards[row, spec.index(agent)] += reward
            self._withheld[copy] = {}

    def expects_nobody(self, copy: int) -> bool:
        """Whether no agent of this copy could be waiting."""
        return not (self.has_turns or self._away[copy])

    def among(
        self, copy: int, left: list[Any], acted: Collection[Any], acting: list[Any], seen: Mapping, paid: Mapping
    ) -> list[Any]:
        """Return which of `left` are waiting. They were present and have no flag, but are not `acting` next.

        `acted` are the agents that have just moved. `seen` and `paid` are that step's observations and rewards.
        """
        away = self._away[copy]
        if self.expects_nobody(copy) and not left:
            return []
        handover = any(agent in acted for agent in left) and any(agent not in acted for agent in acting)
        for agent, handed_over in away.items():
            # Coming back is not enough by itself, since that may be a new agent of the same name.
            takes_over_again = agent in acting and handed_over and handover
            is_kept_in_play = agent not in acting and (agent in seen or agent in paid)
            if takes_over_again or is_kept_in_play:
                self.has_turns = True
        if self.has_turns:
            return left if acting else []
        self._away[copy] = {
            agent: how for agent, how in (dict.fromkeys(left, handover) | away).items() if agent not in acting
        }
        return [agent for agent in left if handover and agent in acted and (agent in seen or agent in paid)]
