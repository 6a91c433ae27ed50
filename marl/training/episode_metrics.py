"""Watches an evaluation's episodes more closely than training's, and sums them up."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from marl.batches import Batch
from marl.envs.batched import BatchedEnv, TimeStep
from marl.nn import Actor
from marl.policy.negotiation.claims.contest import SETTLED
from marl.policy.negotiation.claims.outcomes import clashes_in
from marl.policy.negotiation.deals.terms import PAYMENT
from marl.policy.negotiation.sending import were_sent
from marl.policy.step import Record
from marl.rollout.collector import Collector
from marl.rollout.host import EpisodeStatistics
from marl.rollout.logbook import ENDS, Entries
from marl.rollout.rollout import Episodes
from marl.runs.statistics import mean_interval
from marl.viz.camera import Filming

BARGAINS = 8  # that a report draws


@dataclass
class Details(Batch):
    """Of each episode."""

    offers: np.ndarray  # [episode, agent]: that each sent
    rounds: np.ndarray  # [episode]: of talk, that its agents took part in
    decisions: np.ndarray  # [episode]: likewise
    clashes: np.ndarray  # [episode]
    proposals: np.ndarray  # [episode]: decisions at which a chair had anyone to propose a deal to
    deals: np.ndarray  # [episode]: those that bound
    payments: np.ndarray  # [episode, agent]
    agent_steps: np.ndarray  # [episode]: steps, times the agents that the actor played in each
    speakers: np.ndarray  # [episode]: how many agents those were
    walkers: np.ndarray  # [episode] of WalkerMetrics, or None
    bargains: np.ndarray  # [episode] of what `env.bargain` gives for the first few, and of None

    @classmethod
    def blank(cls, count: int, agents: int) -> "Details":
        return cls(
            offers=np.zeros((count, agents), int),
            rounds=np.zeros(count, int),
            decisions=np.zeros(count, int),
            clashes=np.zeros(count, int),
            proposals=np.zeros(count, int),
            deals=np.zeros(count, int),
            payments=np.zeros((count, agents)),
            agent_steps=np.zeros(count, int),
            speakers=np.zeros(count, int),
            walkers=np.full(count, None),
            bargains=np.full(count, None),
        )


@dataclass
class Played(Batch):
    episodes: Episodes
    details: Details
    entries: Entries

    def earnings_of(self, seats: Sequence[int] | np.ndarray, talk_cost: float = 0.0) -> np.ndarray:
        """[episode]: the mean return of those agents, with their payments, and less the cost of their own talk."""
        earnings = self.episodes.returns + self.details.payments - talk_cost * self.details.offers
        return replace(self.episodes, returns=earnings).mean_returns_of(list(seats))


class EpisodeMetrics(EpisodeStatistics):
    def __init__(self, env: BatchedEnv, actor: Actor, filming: Filming) -> None:
        super().__init__(env, actor, filming)
        self._details = Details.blank(env.copies, len(self.hidden))

    def start(self, copies: np.ndarray) -> None:
        super().start(copies)
        self._details[copies] = Details.blank(len(copies), len(self.hidden))

    def listen(self, record: Record, playing: np.ndarray, at_random: bool) -> None:
        super().listen(record, playing, at_random)
        details = self._details
        inputs = record.inputs
        decides = inputs.alive.numpy() & playing[:, None]  # [copy, agent]
        details.offers += (were_sent(record.noise).numpy() & decides[..., None]).sum(2)
        details.rounds += ((record.noise.rates.numpy() > 0) & decides[..., None]).sum((1, 2))
        details.decisions += decides.sum(1)
        if SETTLED in record.choices:
            claims = inputs.leaves[self.env.spec.observation_layout.first_table]
            details.clashes += clashes_in(claims, inputs.alive, record.choices[SETTLED].sample).numpy() * playing
        if record.deal is not None:
            deal = record.deal.numpy()
            details.proposals += playing & (deal.is_party.sum(1) > 1)
            details.deals += playing & deal.is_bound.any(1)
            details.payments += record.rewards[PAYMENT].numpy() * playing[:, None]

    def count(self, copies: np.ndarray, acted: np.ndarray, timestep: TimeStep) -> None:
        super().count(copies, acted, timestep)
        self._details.agent_steps[copies] += (acted & ~self.hidden).sum(1)

    def played(self, collector: Collector, most_steps: float = math.inf) -> Played:
        """Has it play its episodes out. Those that it finishes are the first copies'."""
        episodes = collector.play_out(most_steps)
        entries = collector.arena.take_entries()
        assert entries is not None
        details = self._details[np.arange(len(episodes.lengths))]
        details.speakers = episodes.present[:, ~self.hidden].sum(1)
        for copy in range(len(episodes.lengths)):
            details.walkers[copy] = self.env.walker_metrics(copy)
            details.bargains[copy] = self.env.bargain(copy) if copy < BARGAINS else None
        return Played(episodes, details, entries)


def report(played: Played, actor: Actor, scored: list[int]) -> dict[str, Any]:
    """As JSON data. The return is that of the agents in the `scored` seats."""
    episodes = played.episodes
    details = played.details
    notes = played.entries.notes
    groups = actor.groups
    lengths = episodes.lengths
    returns = episodes.returns_of(scored) if episodes.present[:, scored].any() else np.zeros(len(lengths))
    offers = int(details.offers.sum())
    decisions = int(details.decisions.sum())
    summary: dict[str, Any] = {
        "episodes": len(lengths),
        "mean_return": float(returns.mean()),
        "std_return": float(returns.std(ddof=1)) if len(returns) > 1 else None,
        "interval": mean_interval(returns),
        "best_return": float(returns.max()),
        "worst_return": float(returns.min()),
        "returns_by_agent": _by_agent(episodes.returns, episodes, groups.agents),
        "length": {"mean": float(lengths.mean()), "min": int(lengths.min()), "max": int(lengths.max())},
        "endings": {end: float((notes.ends == code).mean()) for code, end in enumerate(ENDS) if end},
        "offers_per_episode": offers / max(1, int(details.speakers.sum())),
        "bits_per_step": actor.network.exchange.bits_in(offers, decisions) / max(1, int(details.agent_steps.sum())),
        "rounds_used": int(details.rounds.sum()) / max(1, decisions),
        "info": _info_of(played),
    }
    if actor.spec.has_claims:
        summary["clashes"] = float(details.clashes.mean())
    if actor.config.deals:
        summary["deal_rate"] = int(details.deals.sum()) / max(1, int(details.proposals.sum()))
        summary["payments_by_agent"] = _by_agent(details.payments, episodes, groups.agents)
        summary["bits_per_step"] += actor.network.dealer.bits * decisions / max(1, int(details.agent_steps.sum()))
    if len(groups.teams) > 1:
        by_team = {team: own for team, seats in groups.teams.items() if len(own := episodes.returns_of(seats))}
        summary["returns_by_team"] = {team: float(own.mean()) for team, own in by_team.items()}
        summary["intervals_by_team"] = {team: mean_interval(own) for team, own in by_team.items()}
    if walkers := [each for each in details.walkers if each is not None]:
        summary["distance"], summary["fall_rate"] = np.mean(walkers, 0).tolist()
    return summary


def _info_of(played: Played) -> dict[str, dict[str, float]]:
    """A mean and a final value are averaged over the episodes that have one, and a sum over all."""
    infos = list(filter(None, played.entries.notes.infos))
    table = {}
    for name in sorted({name for info in infos for name in info}):
        given = [info[name] for info in infos if name in info]
        table[name] = {part: float(np.mean([each[part] for each in given])) for part in ("mean", "final")}
        table[name]["sum"] = float(played.entries.notes.sums_of(name).mean())
    return table


def gains_over(played: Played, alone: Played, actor: Actor) -> dict[str, dict[str, Any]]:
    """For each team: what it earns beyond its return in the same episodes without deals, with a 95% interval."""
    count = min(len(played.episodes.lengths), len(alone.episodes.lengths))
    gains = {
        team: played.earnings_of(seats)[:count] - alone.earnings_of(seats)[:count]
        for team, seats in actor.groups.teams.items()
    }
    return {team: {"gain": float(own.mean()), "interval": mean_interval(own)} for team, own in gains.items()}


def _by_agent(values: np.ndarray, episodes: Episodes, agents: list[str]) -> dict[str, float]:
    """The mean of [episode, agent] over the episodes in which each took part."""
    columns = zip(agents, values.sum(0).tolist(), episodes.present.sum(0).tolist(), strict=True)
    return {agent: total / count for agent, total, count in columns if count}
