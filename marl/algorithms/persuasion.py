"""What is said to rivals, under --talk-across-teams. Each team gets one more loss, which trains only its own weights.

A team's offers are all that it has to move its rivals' actions with. So the loss is the team's own objective, taken
through those actions.
"""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from marl.algorithms.losses import clipped_surrogate, live_mean
from marl.nn import Actor

if TYPE_CHECKING:
    from marl.algorithms.actor_critic import ActorBatch, ActorCritic, LossNoise
    from marl.algorithms.ppo_batches import PPOBatch


def by_surrogate(actor: Actor, batch: "PPOBatch", clip: Tensor) -> list[Tensor]:
    """For each team: PPO's surrogate of its rivals' actions, under its own advantage."""
    if not actor.config.hears_rivals:
        return []
    features = batch.features
    commit = actor.network(features, batch.state, batch.noise, persuading=True)[0].commit
    log_ratios = actor.head.log_prob(commit, features.masks, batch.samples) - batch.log_probs
    acts = features.acts if batch.dealings is None else features.acts & ~batch.dealings.is_bound
    ratios = log_ratios.where(acts, 0).exp()
    losses = []
    for members in _members(actor):
        advantage = batch.advantages.where(features.alive & members & actor.learning, 0).sum(1, keepdim=True)
        losses.append(clipped_surrogate(ratios, advantage * ~members, acts, clip))
    return losses


def by_critic(learner: "ActorCritic", batch: "ActorBatch", noise: "LossNoise") -> list[Tensor]:
    """For each team: minus its Q, through its rivals' actions."""
    actor = learner.actor
    critic = learner.critics[0]
    if not actor.config.hears_rivals:
        return []
    actions = learner.soft_decision(batch, noise, persuading=True).actions
    state = learner.burned_in(critic, batch.burn_in)
    losses = []
    for members in _members(actor):
        values = critic(batch.features, state, actions.detach().where(members[:, None], actions))
        losses.append(-live_mean(values.where(members & actor.learning, 0), batch.alive))
    return losses


def _members(actor: Actor) -> Tensor:
    """[team, agent] bool"""
    team_of = actor.network.exchange.team_of
    return torch.arange(len(actor.groups.teams), device=team_of.device)[:, None] == team_of
