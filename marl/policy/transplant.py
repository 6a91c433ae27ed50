"""Copies what some agents have learned from one actor into another."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch

from marl.policy.actor import Actor
from marl.policy.groups import PerGroup, Stacked
from marl.policy.normaliser import Normaliser, RewardScale


@torch.no_grad()
def transplant(target: Actor, source: Actor, seats: Mapping[int, int]) -> None:
    """`seats` gives the source's agent for each of the target's. Raises ValueError where they do not fit."""
    pairs = {(int(target.groups.group_of[ours]), int(source.groups.group_of[theirs])) for ours, theirs in seats.items()}
    if len(groups := dict(pairs)) < len(pairs):
        raise ValueError("agents that share weights here have different ones there")
    modules = dict(source.named_modules())
    for name, module in target.named_modules():
        if not isinstance(module, Stacked | PerGroup | Normaliser | RewardScale):
            continue
        if name.startswith("network.dealer.") and source.network.dealer is None:  # it has yet to learn to deal
            continue
        other: Any = modules.get(name)
        if type(other) is not type(module):
            raise ValueError(f"it has no {name}")
        if isinstance(module, PerGroup):
            for ours, theirs in groups.items():
                own = module.members[ours]
                given = source.get_submodule(f"{name}.members.{theirs}")
                for part, new in zip(own.state_dict().values(), given.state_dict().values(), strict=True):
                    _copy(part[None], new[None], {0: 0}, name)
        for key, part in module.named_parameters(recurse=False):
            new = getattr(other, key).unflatten(0, (len(source.groups), -1))
            _copy(part.unflatten(0, (len(target.groups), -1)), new, groups, name)
        if isinstance(module, Normaliser | RewardScale):
            for key, part in module.state_dict().items():
                by_agent = isinstance(module, RewardScale) or key in ("shift", "scale")
                _copy(part, getattr(other, key), seats if by_agent else groups, name)


def unshared(actor: Actor) -> Actor:
    """The same policy, with room for other weights in any seat."""
    copy = Actor(actor.spec, dataclasses.replace(actor.built_as, share_parameters=False)).eval()
    copy.talk_as(dataclasses.replace(actor.config, share_parameters=False))
    copy.unlearned = actor.unlearned
    transplant(copy, actor, {seat: seat for seat in range(len(actor.spec.agents))})
    return copy


def _copy(target: torch.Tensor, source: torch.Tensor, rows: Mapping[int, int], name: str) -> None:
    if target.shape[1:] != source.shape[1:]:
        raise ValueError(f"its {name} has the shape {tuple(source.shape[1:])}, not {tuple(target.shape[1:])}")
    for ours, theirs in rows.items():
        target[ours].copy_(source[theirs])
