"""Figures that say how a team is acting."""

import numpy as np
import torch

from marl.experience.rollout import Moves
from marl.negotiation.team import TeamPolicy

SATURATED = 0.99
SAMPLE_ROWS = 512


@torch.no_grad()
def describe_actions(policy: TeamPolicy, moves: Moves, sampled: bool) -> tuple[dict[str, float], dict[str, np.ndarray]]:
    """Metrics, and values for histograms: the executed actions, their distributions, and what each round did."""
    moves = moves[:: -(-len(moves.lanes) // SAMPLE_ROWS)]
    layout, alive, metrics = policy.spec.layout, moves.views.alive, {}
    values = moves.actions[..., : layout.continuous][alive[..., None] & layout.in_use]
    if values.size:
        metrics["action/min"], metrics["action/max"] = float(values.min()), float(values.max())
        metrics["action/saturation"] = float((np.abs(values) > SATURATED).mean())
    views = moves.views.to(policy.device)
    proposals = policy.exchange.proposals(policy(views, moves.choices.draws.to(policy.device)), views.masks)
    for turn, shift in enumerate(proposals.diff(dim=0).norm(dim=-1), 1):
        metrics[f"round_shift/{turn}"] = shift[views.alive].mean().item()

    flat = layout.to_flat(moves.actions)
    histograms = {f"actions/{entry}": flat[..., entry][alive & has] for entry, has in enumerate(layout.has_entry.T)}
    commits = torch.as_tensor(moves.choices.commits, device=policy.device)
    for name, (parameter, real) in policy.exchange.head.distribution(commits, views.masks, sampled).items():
        histograms[f"distribution/{name}"] = parameter[real & views.alive[..., None]].cpu().numpy()
    return metrics, {name: values for name, values in histograms.items() if values.size}
