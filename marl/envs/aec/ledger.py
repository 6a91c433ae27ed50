"""Works out what an AECEnv has paid each agent, from its `rewards` and from what `last()` returns."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from marl.envs.outcomes import as_reward

_ROUNDING = 1e-6  # a game may add up its rewards in float32


@dataclass(slots=True)
class _Account:
    """What one agent has been paid."""

    since_move: float = 0.0
    in_all: float = 0.0
    turnover: float = 0.0  # without signs, as the scale of rounding errors
    is_told: bool = False  # last() has returned it something other than zero

    def matches(self, paid: float, reported: float) -> bool:
        return abs(paid - reported) <= _ROUNDING * self.turnover


class Ledger:
    """For one episode. `rewards` says when an agent is paid, and `last()` has the final word on how much.

    There are two exceptions, in which a game cannot mean what `last()` says. It may have only ever returned zero to
    an agent, or it may return the total of all `rewards` so far, because `_cumulative_rewards` is never cleared.
    """

    def __init__(self) -> None:
        self._accounts: defaultdict[Any, _Account] = defaultdict(_Account)
        self._due: dict[Any, float] = {}
        self.fills_rewards = False
        self._gone: set[Any] = set()
        self._reports_totals: bool | None = None  # unknown for as long as both readings fit

    def moves(self, agent: Any) -> None:
        self._accounts[agent].since_move = 0.0

    def leaves(self, agent: Any) -> None:
        """Close the agent's account, so that a later agent of the same name starts afresh."""
        self._accounts.pop(agent, None)
        self._gone.add(agent)

    def book(self, rewards: Mapping) -> None:
        """Record the environment's `rewards`. Call it after each move."""
        for agent, reward in rewards.items():
            if amount := as_reward(reward, agent):
                self.fills_rewards = True
                self._pay(agent, amount)

    def settle(self, agent: Any, reward: Any) -> None:
        """Correct the selected agent's account to the `reward` that `last()` returns to it."""
        reported = as_reward(reward, agent)
        self._gone.discard(agent)
        self._accounts[agent].is_told |= reported != 0
        self._correct(agent, reported)

    def settle_early(self, agent: Any, reward: Any) -> None:
        """Correct an agent's account to the `reward` that `last()` would return if it were selected now."""
        if agent not in self._gone:
            self._correct(agent, as_reward(reward, agent))

    def take(self) -> dict[Any, float]:
        """Return what each agent has been paid since the last call."""
        due = self._due
        self._due = {}
        return due

    def _correct(self, agent: Any, reported: float) -> None:
        account = self._accounts[agent]
        if self._reports_totals is None:
            if not account.matches(account.in_all, reported):
                self._reports_totals = False
            elif not account.matches(account.since_move, reported):
                self._reports_totals = True
        paid = account.in_all if self._reports_totals else account.since_move
        if (reported or account.is_told) and not account.matches(paid, reported):
            self._pay(agent, reported - paid)

    def _pay(self, agent: Any, amount: float) -> None:
        account = self._accounts[agent]
        account.since_move += amount
        account.in_all += amount
        account.turnover += abs(amount)
        self._due[agent] = self._due.get(agent, 0.0) + amount
