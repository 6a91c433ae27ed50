"""Watches an evaluation's episodes more closely than training's, and sums them up."""

import math
import numbers
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from marl.envs.batched import BatchedEnv, TimeStep
from marl.envs.walker.metrics import WalkerMetrics
from marl.experience.rollout import Episodes
from marl.experience.statistics import EpisodeStatistics
from marl.groups import AgentGroups
from marl.nn import Actor, ActorInput, Noise
from marl.nn.memory import State
from marl.runs.statistics import mean_interval
from marl.viz.camera import Filming


class EpisodeMetrics(EpisodeStatistics):
    """For one episode in each copy."""

    episodes: Episodes
    walkers: list[WalkerMetrics | None]

    def __init__(self, env: BatchedEnv, actor: Actor, filming: Filming) -> None:
        super().__init__(env, actor, filming)
        self.terminated, self.truncated = np.zeros((2, env.copies), bool)  # any of its agents was
        self.offer_bits, self.offers, self.agent_steps = actor.network.exchange.width * actor.config.bits, 0, 0
        # By name and then by episode: the sum of a number in `infos`, how often it came, and its last value.
        self.numbers: dict[str, np.ndarray] = defaultdict(lambda: np.zeros((env.copies, 3)))

    def listen(self, inputs: ActorInput, state: State, noise: Noise, playing: Tensor, at_random: bool) -> None:
        super().listen(inputs, state, noise, playing, at_random)
        offers = noise.rates.shape[2] if noise.thresholds is None else (noise.thresholds < 0).sum(2)
        self.offers += int((offers * inputs.alive)[playing].sum())

    def count(self, copies: np.ndarray, acted: np.ndarray, timestep: TimeStep) -> None:
        super().count(copies, acted, timestep)
        self.agent_steps += int((acted & ~self.hidden).sum())
        self.terminated[copies] |= timestep.terminated.any(1)
        self.truncated[copies] |= timestep.truncated.any(1)
        for copy in copies.tolist():
            for name, values in _numbers_in(self._env.infos(copy)).items():
                tally, mean = self.numbers[name][copy], sum(values) / len(values)
                tally[:] = tally[0] + mean, tally[1] + 1, mean

    def finish(self, copies: np.ndarray) -> Episodes:
        self.episodes = super().finish(copies)
        self.walkers = [self._env.walker_metrics(copy) for copy in copies.tolist()]
        return self.episodes


def _numbers_in(infos: Mapping) -> dict[str, list[float]]:
    """Each name's values over the agents."""
    found = defaultdict(list)
    for key, info in infos.items():
        for name, value in info.items() if isinstance(info, Mapping) else [(key, info)]:
            value = value.item() if isinstance(value, np.ndarray | np.generic) and value.ndim == 0 else value
            if isinstance(value, numbers.Real) and math.isfinite(value):
                found[str(name)].append(float(value))
    return found


def report(batches: list[EpisodeMetrics], episodes: Episodes, groups: AgentGroups) -> dict[str, Any]:
    """As JSON data."""
    returns, lengths = episodes.mean_returns, episodes.lengths
    terminated = np.concatenate([metrics.terminated for metrics in batches])
    truncated = np.concatenate([metrics.truncated for metrics in batches])
    totals, counts = episodes.returns.sum(0).tolist(), episodes.present.sum(0).tolist()
    offers = sum(each.offers for each in batches)
    summary: dict[str, Any] = {
        "episodes": len(returns),
        "mean_return": float(returns.mean()),
        "std_return": float(returns.std(ddof=1)) if len(returns) > 1 else None,
        "interval": mean_interval(returns),
        "best_return": float(returns.max()),
        "worst_return": float(returns.min()),
        "returns_by_agent": {
            agent: total / n for agent, total, n in zip(groups.agents, totals, counts, strict=True) if n
        },
        "length": {"mean": float(lengths.mean()), "min": int(lengths.min()), "max": int(lengths.max())},
        "endings": {
            "terminated": float((terminated & ~truncated).mean()),
            "truncated": float((truncated & ~terminated).mean()),
            "mixed": float((terminated & truncated).mean()),
        },
        "offers_per_episode": offers / max(1, int(episodes.present[:, ~batches[0].hidden].sum())),
        "bits_per_step": offers * batches[0].offer_bits / max(1, sum(each.agent_steps for each in batches)),
        "info": {},
    }
    if len(groups.teams) > 1:
        by_team = {team: own for team, seats in groups.teams.items() if len(own := episodes.returns_of(seats))}
        summary["returns_by_team"] = {team: float(own.mean()) for team, own in by_team.items()}
        summary["intervals_by_team"] = {team: mean_interval(own) for team, own in by_team.items()}
    for name in sorted({name for metrics in batches for name in metrics.numbers}):
        tallies = np.concatenate([metrics.numbers[name] for metrics in batches])
        total, count, last = tallies[tallies[:, 1] > 0].T
        summary["info"][name] = {"mean": float((total / count).mean()), "final": float(last.mean())}
    if walkers := [each for metrics in batches for each in metrics.walkers if each is not None]:
        summary["distance"], summary["fall_rate"] = np.mean(walkers, 0).tolist()
    return summary
