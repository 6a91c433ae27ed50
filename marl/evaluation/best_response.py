"""Trains one side of a saved policy for its own return, while the rest keep their weights."""

import copy
import dataclasses
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from marl.algorithms import PPO
from marl.algorithms.optimiser import Optimiser
from marl.budget import Budget
from marl.config.settings import Config, PolicyConfig
from marl.envs.batched import BatchOptions
from marl.envs.registry import build, is_batched
from marl.evaluation.inspection import Stage
from marl.nn import Actor
from marl.policy.groups import group_of_each_weight
from marl.policy.transplant import transplant
from marl.rollout.collector import Collector
from marl.rollout.exploration import Sampling
from marl.rollout.host import EpisodeStatistics, HostArena
from marl.rollout.rollout import Rollout, Trajectory
from marl.seeds import seeded_globals
from marl.training.configuring import config_of
from marl.viz.camera import Filming

SETTINGS = {"algo": "mappo", "epochs": 4, "policy_lr": 3e-3, "entropy": 0.05, "entropy_schedule": "linear"}
ROLLOUTS = 40
ROLLOUT_STEPS = (250, 4000)  # at least, and at most
BUILT_IN_COPIES = 50


class _SomeGroups(Optimiser):
    """It leaves the weights of every other group as they are."""

    def __init__(self, actor: Actor, seats: Sequence[int], max_grad_norm: float | None) -> None:
        super().__init__("policy", actor.network, actor.groups, max_grad_norm)
        self._is_own = torch.isin(group_of_each_weight(actor.network), torch.as_tensor(actor.groups.group_of[seats]))
        self._tiny *= self._is_own

    def gradient(self, loss: Tensor, retain_graph: bool = False) -> Tensor:
        return super().gradient(loss, retain_graph) * self._is_own


class BestResponse(PPO):
    """Every agent's action is judged by the side's return. So the side also learns what to say to the others."""

    centralised = capturable = needs_rewards = True

    def __init__(self, actor: Actor, config: Config, seats: Sequence[int]) -> None:
        self._is_own = torch.isin(torch.arange(len(actor.spec.agents)), torch.as_tensor(seats))
        self._seats = seats
        super().__init__(actor, config)

    def optimiser_for(self, name: str, module: nn.Module) -> Optimiser:
        if name == "policy":
            return _SomeGroups(self.actor, self._seats, self.config.max_grad_norm)
        return super().optimiser_for(name, module)

    def take(self, rollout: Rollout) -> None:
        trajectory = rollout.trajectory
        alive = trajectory.inputs.alive

        def of_the_side(rewards: Tensor) -> Tensor:
            return (rewards * self._is_own).sum(1, keepdim=True) / len(self._seats) * alive

        # The environment's own, whatever share of it an agent learned from. An agent still pays only for itself.
        added = {name: each.where(self._is_own, of_the_side(each)) for name, each in trajectory.added_rewards.items()}
        own = dataclasses.replace(trajectory, rewards=of_the_side(trajectory.raw_rewards), added_rewards=added)
        super().take(dataclasses.replace(rollout, trajectory=own))

    def _measure_inputs(self, trajectory: Trajectory) -> None:
        """The others must go on seeing as they did."""

    def _measure_stakes(self, advantages: Tensor) -> None:
        """And they must go on pricing as they did."""


def respond(stage: Stage, frozen: Actor, seats: list[int], is_fresh: bool, steps: int, seed: int) -> Actor:
    """A copy of `frozen` in which those seats have trained, from new weights if it `is_fresh`."""
    source, kwargs = stage.environments[0]
    config = _config_for(stage.config, frozen, steps, seed)
    copies = BUILT_IN_COPIES if is_batched(source) else min(stage.config.copies, config.copies)
    config = dataclasses.replace(config, env=(source,), copies=copies)
    options = BatchOptions.like(frozen.spec, copies=copies, seed=seed, episode_limit=stage.config.episode_limit)
    with seeded_globals(seed), torch.enable_grad(), build(source, kwargs, options) as env:
        actor = _starting(frozen, seats, is_fresh)
        others = [seat for seat in range(len(actor.spec.agents)) if seat not in seats]
        actor.freeze(others, is_greedy=stage.plan(1, Filming()).deterministic)
        learner = BestResponse(actor, config, seats)
        exploration = Sampling(actor, np.random.default_rng(seed))
        collector = Collector(
            HostArena(EpisodeStatistics(env, actor, Filming()), exploration, stage.opponents), exploration
        )
        budget = Budget(steps, None)
        while budget.progress < 1:
            rollout = collector.collect(learner.request(budget))
            budget.steps += rollout.steps
            learner.take(rollout)
            for _ in learner.updates(budget):
                pass
    return actor


def _config_for(trained: Config, actor: Actor, steps: int, seed: int) -> Config:
    """Nothing shapes its rewards."""
    policy = {field.name: getattr(actor.config, field.name) for field in dataclasses.fields(PolicyConfig)}
    budget = {"steps": steps, "rollout_steps": int(np.clip(steps // ROLLOUTS, *ROLLOUT_STEPS)), "fragments": True}
    return config_of(
        {
            **PPO.defaults,
            **policy,
            **SETTINGS,
            **budget,
            "reward_split": "own",
            "discount": trained.discount,
            "seed": seed,
        }
    )


def _starting(frozen: Actor, seats: list[int], is_fresh: bool) -> Actor:
    actor = copy.deepcopy(frozen)
    if is_fresh:
        fresh = Actor(actor.spec, frozen.built_as)
        fresh.talk_as(frozen.config)
        weights = dict(fresh.named_parameters())
        fresh.load_state_dict(actor.state_dict() | weights, strict=False)  # it keeps the statistics
        transplant(actor, fresh, {seat: seat for seat in seats})
    return actor
