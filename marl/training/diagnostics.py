"""Figures that say how a team is acting."""

import numpy as np
import torch

from marl.batches import as_tensors
from marl.policy.actor import Actor
from marl.policy.negotiation.sending import were_sent
from marl.rollout.rollout import Trajectory

SATURATED = 0.99


@torch.no_grad()
def describe_actions(
    actor: Actor, trajectory: Trajectory, sampled: bool
) -> tuple[dict[str, float], dict[str, np.ndarray]]:
    """Metrics, and values for histograms: the executed actions, their distributions, and what each round did."""
    layout, alive, metrics = actor.spec.layout, trajectory.inputs.acts, {}
    values = trajectory.actions[..., : layout.continuous][alive[..., None] & layout.in_use]
    if values.size:
        metrics["action/min"], metrics["action/max"] = float(values.min()), float(values.max())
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
        metrics[f"reward/{name}"] = float(rewards.sum() / max(1, alive.sum()))

    flat = layout.to_flat(trajectory.actions)
    histograms = {f"actions/{entry}": flat[..., entry][alive & has] for entry, has in enumerate(layout.has_entry.T)}
    for name, (parameter, real) in actor.head.distribution(commits, inputs.masks, sampled).items():
        histograms[f"distribution/{name}"] = parameter[real & inputs.alive[..., None]].cpu().numpy()
    return metrics, {name: values for name, values in histograms.items() if values.size}
