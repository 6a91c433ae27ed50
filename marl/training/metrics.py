"""What goes into a row of metrics: means since the last row, and figures of how a team is acting."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from marl.algorithms.updater import to_keep
from marl.batches import as_tensors
from marl.policy.actor import Actor
from marl.policy.groups import AgentGroups
from marl.policy.negotiation.deals.terms import PAYMENT
from marl.policy.negotiation.sending import were_sent
from marl.rollout.rollout import Episodes, Trajectory
from marl.state import Stateful


class Averages(Stateful):
    """Means of whatever was added since they were last taken."""

    saved = ("_sums", "_counts")

    def __init__(self) -> None:
        self._sums: dict[str, float] = {}
        self._counts: dict[str, float] = {}

    def add(self, name: str, total: float, count: float = 1) -> None:
        if count:
            self._sums[name] = self._sums.get(name, 0) + float(total)
            self._counts[name] = self._counts.get(name, 0) + float(count)

    def add_to_total(self, name: str, more: float) -> None:
        if name in self._sums:
            self._sums[name] += more

    def add_episodes(
        self, prefix: str, episodes: Episodes, groups: AgentGroups, scored: list[int], env: str | None
    ) -> None:
        """The mean of the `scored` seats, also under the name of any `env`; and each team's and each agent's own."""
        name = f"{prefix}return"
        self.add(f"{prefix}episode_length", episodes.lengths.sum(), len(episodes.lengths))
        for key in [name] if env is None else [name, f"{name}_by_env/{env}"]:
            self.add(key, episodes.mean_returns_of(scored).sum(), len(episodes.lengths))
        for team, seats in groups.teams.items() if len(groups.teams) > 1 else ():
            self.add(f"{name}_by_team/{team}", (own := episodes.returns_of(seats)).sum(), len(own))
        for agent, total, count in zip(groups.agents, episodes.returns.sum(0), episodes.present.sum(0), strict=True):
            self.add(f"{name}_by_agent/{agent}", total, count)

    def take(self) -> dict[str, float]:
        means = {name: total / self._counts[name] for name, total in self._sums.items()}
        self._sums.clear()
        self._counts.clear()
        return means


class Unread:
    """The metrics of a batch's updates. Those on a GPU are read together, since each reading waits for it."""

    def __init__(self) -> None:
        self._values: list[tuple[str, Any]] = []

    def add(self, metrics: Mapping[str, float | Tensor]) -> None:
        self._values += to_keep(metrics).items()

    def read(self) -> list[tuple[str, float]]:
        tensors = [value.reshape(()).float() for _, value in self._values if isinstance(value, Tensor)]
        numbers = iter(torch.stack(tensors).cpu().tolist() if tensors else [])
        return [(name, next(numbers) if isinstance(value, Tensor) else value) for name, value in self._values]


SATURATED = 0.99


@torch.no_grad()
def describe_actions(
    actor: Actor, trajectory: Trajectory, sampled: bool
) -> tuple[dict[str, float], dict[str, np.ndarray]]:
    """Metrics, and values for histograms: the executed actions, their distributions, and what each round did."""
    layout = actor.spec.layout
    alive = trajectory.inputs.acts
    metrics = {}
    values = trajectory.actions[..., : layout.continuous][alive[..., None] & layout.in_use]
    if values.size:
        metrics["action/min"] = float(values.min())
        metrics["action/max"] = float(values.max())
        metrics["action/saturation"] = float((np.abs(values) > SATURATED).mean())
    inputs, state, noise, commits = as_tensors(
        (trajectory.inputs, trajectory.state, trajectory.noise, trajectory.commits), actor.device
    )
    proposals = actor.proposals(actor(inputs, state, noise)[0], inputs.masks)
    for turn, shift in enumerate(proposals.diff(dim=0).norm(dim=-1), 1):
        metrics[f"round_shift/{turn}"] = shift[inputs.alive].mean().nan_to_num().item()
    if actor.config.chooses_to_send:
        metrics["talk_rate"] = were_sent(noise)[inputs.alive].float().mean().nan_to_num().item()
    for name, rewards in trajectory.added_rewards.items():
        rewards = rewards.clip(0) if name == PAYMENT and actor.config.deals else rewards  # or they would add up to 0
        metrics[f"reward/{name}"] = float(rewards.sum() / max(1, alive.sum()))

    flat = layout.to_flat(trajectory.actions)
    histograms = {f"actions/{entry}": flat[..., entry][alive & has] for entry, has in enumerate(layout.has_entry.T)}
    for name, (parameter, real) in actor.head.distribution(commits, inputs.masks, sampled).items():
        histograms[f"distribution/{name}"] = parameter[real & inputs.alive[..., None]].cpu().numpy()
    return metrics, {name: values for name, values in histograms.items() if values.size}
