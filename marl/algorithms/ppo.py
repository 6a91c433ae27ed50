"""PPO and MAPPO, with a ratio and an advantage for each agent.

PPO    Schulman et al. (2017), Proximal policy optimization algorithms, arXiv:1707.06347
GAE    Schulman et al. (2016), High-dimensional continuous control using generalized advantage estimation,
       arXiv:1506.02438
MAPPO  Yu et al. (2022), The surprising effectiveness of PPO in cooperative, multi-agent games, arXiv:2103.01955
Optimism  Daskalakis et al. (2018), Training GANs with optimism, arXiv:1711.00141
"""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from marl.algorithms import persuasion
from marl.algorithms.advantages import advantages_of, values_along, with_contenders
from marl.algorithms.base import OnPolicy
from marl.algorithms.choices import clipped_choice_loss, credits_of
from marl.algorithms.dealing import chairing_loss, dealings_of, judging_loss
from marl.algorithms.losses import approximate_kl, clipped_surrogate, deviation, live_mean, squared_error, standardised
from marl.algorithms.optimiser import scheduled
from marl.algorithms.pacing import Brake, EntropyFloor, Horizon, Pace
from marl.algorithms.ppo_batches import PPOBatch, PPOMinibatch
from marl.algorithms.returns import ValueBounds
from marl.algorithms.updater import Losses, Metrics
from marl.batches import map_arrays
from marl.budget import Budget
from marl.config.options import FRACTION, NONE, NOT_NEGATIVE, POSITIVE, SCHEDULE, SWITCH, count, option
from marl.config.settings import Config
from marl.errors import UsageError, say
from marl.nn import Actor, ActorInput, Critic
from marl.nn.critics import any_truncated_early, bootstrap_values
from marl.policy.encoders import Features
from marl.policy.memory import State
from marl.policy.negotiation.channel import EXACT
from marl.policy.normaliser import Normaliser
from marl.rollout.collector import CollectRequest
from marl.rollout.pool import count_copies
from marl.rollout.rollout import PADDING, Trajectory

VALUE_MEMORY = 10  # batches; the scale of early returns, all falls, says little of later ones
VALUED_AT_ONCE = 1024  # rows; a whole rollout's hidden layers would set the run's peak of memory
MOST_WEIGHT = 2.0  # of a sample that older weights drew
RATIO_TOLERANCE = 0.01  # rounding alone moves the first ratio far less


class PPO(OnPolicy):
    # fmt: off
    @dataclass(frozen=True)
    class Settings(OnPolicy.Settings):
        epochs: int = option(8, count(1), "passes over a rollout")
        minibatches: int = option(4, count(1), "optimiser steps in a pass")
        most_rollout_steps: int | None = option(None, NONE | count(1),
            "rollouts grow up to this as the run goes on, with fewer passes and more minibatches")
        collect_ahead: bool = option(False, SWITCH, "workers collect the next rollout during the updates on this one")
        gae_lambda: float = option(0.9, FRACTION, "advantages from one step (0) to whole returns (1)")
        clip: float = option(0.2, POSITIVE, "how far the probability ratio may move from 1")
        clip_schedule: str = option("constant", SCHEDULE, "how that falls over the budget")
        entropy: float = option(0.003, NOT_NEGATIVE, "weight of the entropy bonus")
        entropy_schedule: str = option("constant", SCHEDULE, "how that falls over the budget")
        optimism: float = option(0.0, FRACTION,
            "the policy acts this share of a rollout's change ahead of itself, so that rivals stop going in circles")
        target_kl: float | None = option(None, NONE | POSITIVE, "leave a rollout once the policy has moved this far")
        most_kl: float | None = option(None, NONE | POSITIVE,
            "the policy's learning rate is lowered while rollouts move it further than this")
        most_discount: float | None = option(None, NONE | FRACTION,
            "the discount rises up to this while episodes terminate beyond its horizon")
        most_entropy: float | None = option(None, NONE | POSITIVE,
            "the entropy bonus rises up to this while continuous actions narrow too soon")
        normalise_values: bool = option(True, SWITCH, "the critic predicts returns scaled by running statistics")
    # fmt: on

    name = "ppo"
    recurrent = learns_to_send = learns_choices = persuades = True
    capturable = needs_rewards = True
    defaults = {"steps": 200_000, "max_grad_norm": 0.5, "action_penalty": 0.0}  # noqa: RUF012
    saved: tuple[str, ...] = ("critic_state", "_patience")
    settings: Settings

    def __init__(self, actor: Actor, config: Config) -> None:
        super().__init__(actor, config)
        self.critic = Critic(actor, config, self.centralised, judges_actions=False)
        self.critic_state = self.critic.initial_state(count_copies(config))  # where each copy's last rollout ended
        self.value_scale = Normaliser(actor.groups, 1).to(actor.device)
        self.policy_optimiser = self.optimiser_for("policy", actor.network)
        self.critic_optimiser = self.optimiser_for("critic", self.critic)
        is_on_cpu = actor.device.type == "cpu"
        threads = config.threads if is_on_cpu else 1
        self.updater = self.updater_for(self._losses, self.policy_optimiser, self.critic_optimiser, threads=threads)
        # A GPU takes a whole rollout in a few calls, which a capture would not repay.
        self._captured_log_probs = self._captured(self._log_probs_of) if is_on_cpu else self._log_probs_of
        self.counts |= {"critic_updates": 0, "policy_updates": 0}
        if self.settings.optimism:
            self.last_change = torch.zeros_like(self.policy_optimiser.weights.get())
        self._pace = self._pace_at(0)
        self._start_adapting()
        self._patience = 0  # how many more rollouts may end an episode before the policy waits for a reward
        self.paid_weights: Tensor | None = None  # the policy's, after the last rollout with a reward
        self._has_warned = False
        # These follow schedules. As tensors, they can change under a capture.
        self._clip, self._entropy_weight, self._spent = torch.zeros(3, device=actor.device)

    def learn(self, trajectory: Trajectory, next_inputs: ActorInput) -> Iterator[Metrics]:
        """Estimate the advantages once, and then take several passes over the rollout in minibatches."""
        batch = self.estimate_advantages(trajectory, next_inputs)
        rates = {
            "policy": self.learning_rate(self.config.policy_lr) * self._brake.share,
            "critic": self.learning_rate(self.config.critic_lr),
        }
        rewards = self.shaped_rewards(trajectory)
        if self._waits_for_a_reward(rewards, trajectory.ended):
            del rates["policy"]  # Until the next reward, only the critic learns.
        weights_before = self.policy_optimiser.weights.get().clone()

        last_pass: deque[Metrics] = deque(maxlen=self._pace.minibatches)
        for metrics in self.descend(batch, trajectory, rates):
            last_pass.append(metrics)
            yield metrics

        self._adapt_to(last_pass)
        if self.settings.optimism:
            self._optimistic_step(weights_before)
        self._undo_unpaid_updates(rewards, is_waiting="policy" not in rates)

    def descend(self, batch: PPOBatch, trajectory: Trajectory, rates: dict[str, float]) -> Iterator[Metrics]:
        """A step on each minibatch of each pass, for the optimisers that have `rates`."""
        for index, minibatch in enumerate(self._epochs_of_minibatches(batch, trajectory)):
            gradients = self.updater.gradients(minibatch)  # of `policy_loss`, and of the critic's squared error
            metrics = self._check_first_ratio(gradients.metrics, is_first=index == 0)
            if self.settings.target_kl is not None and metrics["kl"] > self.settings.target_kl:
                break
            self.updater.apply(gradients, **rates)
            for name in rates:
                self.counts[f"{name}_updates"] += 1
            yield metrics

    def policy_loss(self, batch: PPOBatch) -> tuple[Tensor, dict[str, Tensor]]:
        """The clipped surrogate, less the entropy bonus; and metrics."""
        head = self.actor.head
        masks = batch.features.masks
        acts = batch.features.acts & self.actor.learning
        if batch.dealings is not None:  # an agent that was bound did not play its own sample
            acts = acts & ~batch.dealings.is_bound
        output, _ = self.actor.network(batch.features, batch.state, batch.noise)

        log_ratios = (head.log_prob(output.commit, masks, batch.samples) - batch.log_probs).where(acts, 0)
        entropy = live_mean(head.entropy(output.commit, masks), acts)
        loss = clipped_surrogate(log_ratios.exp(), batch.advantages, acts, self._clip) - self._entropy_weight * entropy

        if self.config.action_penalty:  # it keeps the tanh from saturating
            loss = loss + self.config.action_penalty * live_mean(output.commit.square().mean(-1), acts)
        if self.anchor is not None:
            loss = loss + self.anchor.loss(output.commit, batch.features, batch.state, batch.noise, acts)
        for name, choice in output.choices.items():  # such as whether to send an offer
            credit = batch.credits[name]
            loss = loss + clipped_choice_loss(choice, credit, self.actor.learning, self._clip, self._entropy_weight)
        if batch.dealings is not None:
            loss = loss + judging_loss(self.actor, output.known, batch.features, batch.dealings)
            loss = loss + chairing_loss(self.actor, output.known, batch.features, batch.dealings, self._spent)
        return loss, {"entropy": entropy, **_ratio_metrics(log_ratios.detach(), acts, self._clip)}

    def _losses(self, batch: PPOBatch) -> Losses:
        """The policy's, and the critic's mean of (V - return)^2."""
        policy_loss, metrics = self.policy_loss(batch)
        alive = batch.features.alive
        values = self.critic(batch.features, batch.critic_state)
        critic_loss = squared_error(values, batch.returns, alive & self.actor.learning)
        mean_value = live_mean(self.in_reward_units(self._unscaled(values.detach())), alive)
        return Losses(
            by_optimiser={"policy": policy_loss, "critic": critic_loss},
            metrics=metrics | {"policy_loss": policy_loss, "critic_loss": critic_loss, "value": mean_value},
            counted=alive & self.actor.learning,
            by_team=persuasion.by_surrogate(self.actor, batch, self._clip),
        )

    @torch.no_grad()
    def estimate_advantages(self, trajectory: Trajectory, next_inputs: ActorInput) -> PPOBatch:
        """GAE's advantages, the returns that the critic is to predict, and the old log-probabilities."""
        alive = trajectory.inputs.alive
        features = self.actor.preprocessor(trajectory.inputs)
        values, next_values, critic_state = self._values(trajectory, features, next_inputs)
        rewards = self.shaped_rewards(trajectory)
        discount = self._horizon.discount
        advantages = advantages_of(
            trajectory,
            next_inputs,
            rewards,
            values,
            next_values,
            replace(self.config, discount=discount),
            # Credit reaches as far back as it did before the horizon grew, so advantages get no noisier.
            self.settings.gae_lambda * (self.config.discount / discount if discount else 1),
            self._team_mean,
        )
        returns = (advantages + values)[..., None]
        if self.settings.normalise_values:
            self.value_scale.update(returns, alive, VALUE_MEMORY)

        if features.options is not None:
            advantages = with_contenders(advantages, features.options, trajectory.commits)

        reward_unit = self._scaled(torch.ones_like(advantages))
        for team in self.actor.groups.teams.values():
            reward_unit[:, team] /= deviation(advantages[:, team], alive[:, team])
            advantages[:, team] = standardised(advantages[:, team], alive[:, team])
        batch = PPOBatch(
            features=features,
            noise=replace(trajectory.noise, lots=None),
            samples=trajectory.samples,
            log_probs=self.actor.head.log_prob(trajectory.commits, features.masks, trajectory.samples),
            advantages=advantages,
            returns=self.value_scale(returns).squeeze(-1),
            credits=credits_of(trajectory, advantages, reward_unit, self._team_mean, discount),
            state=trajectory.state,
            critic_state=critic_state,
        )
        if self.settings.collect_ahead:
            return self._brought_up_to_date(batch, trajectory)
        return self._with_dealings(batch, trajectory, advantages / reward_unit) if self.config.deals else batch

    @torch.no_grad()
    def present_log_probs(self, batch: PPOBatch, trajectory: Trajectory) -> Tensor:
        """[row, agent]: those of the batch's samples, under the weights as they are now."""
        table = self._sequences(trajectory)
        at_once = max(1, self._at_once(VALUED_AT_ONCE) // table.shape[1])
        is_captured = self.actor.can_be_captured and batch.samples.is_cpu
        log_probs = batch.log_probs.clone()
        for first in range(0, len(table), at_once):
            sequences = table[first : first + at_once]
            minibatch = PPOMinibatch(batch, sequences, is_padded=is_captured)
            rows = minibatch.rows_of(slice(None))
            is_real = np.flatnonzero(rows != PADDING)
            log_probs[rows[is_real]] = self._captured_log_probs(*minibatch.micro_batch(slice(None)))[is_real]
        return log_probs

    def request(self, budget: Budget) -> CollectRequest:
        return replace(super().request(budget), steps=self._pace_at(budget.steps).rollout_steps)

    def updates(self, budget: Budget) -> Iterator[Metrics]:
        if (rollout := self._rollout) is not None:
            self._pace = self._pace_at(budget.steps - rollout.steps)
            trajectory = rollout.trajectory
            if self.settings.most_discount is not None and len(lengths := rollout.episodes.lengths):
                terminations = int((trajectory.ended & trajectory.terminated.any(1)).sum())
                self._horizon.follow(float(lengths.mean()) / self.config.action_repeat, terminations / len(lengths))
        return super().updates(budget)

    @classmethod
    def overlaps(cls, config: Config) -> bool:
        return config.algo_flags["collect_ahead"]

    @classmethod
    def torch_threads(cls, config: Config) -> int:
        return 1  # its updater starts --threads threads itself

    def follow(self, progress: float) -> None:
        super().follow(progress)
        settings = self.settings
        self._spent.fill_(progress)
        self._clip.fill_(scheduled(settings.clip, settings.clip_schedule, progress))
        self._entropy_weight.fill_(
            max(scheduled(settings.entropy, settings.entropy_schedule, progress), self._floor.weight)
        )

    def why_not_learned(self) -> str:
        return "The budget ran out before the first reward" if self.counts["updates"] else super().why_not_learned()

    def _start_adapting(self) -> None:
        """Each part stands still unless its setting is given, and only then is it saved."""
        settings = self.settings
        self._brake = Brake(settings.most_kl or math.inf)
        self._horizon = Horizon(self.config.discount, settings.most_discount)
        self._floor = EntropyFloor(settings.most_entropy or 0.0, float(self.actor.spec.layout.in_use.sum(1).mean()))
        limits = {"_brake": settings.most_kl, "_horizon": settings.most_discount, "_floor": settings.most_entropy}
        self.saved = (*self.saved, *(name for name, limit in limits.items() if limit is not None))
        if settings.most_discount is not None:
            furthest = max(settings.most_discount, self.config.discount)
            self.value_bounds = ValueBounds(self.actor.groups, furthest, self.actor.device)

    def _adapt_to(self, last_pass: Sequence[Metrics]) -> None:
        def mean(name: str) -> float:
            return float(sum(metrics[name] for metrics in last_pass)) / len(last_pass)

        if last_pass and self.settings.most_kl is not None and "kl" in last_pass[0]:
            self._brake.follow(mean("kl"))
        if last_pass and self.settings.most_entropy is not None and "entropy" in last_pass[0]:
            self._floor.follow(mean("entropy"), self._progress)

    def _pace_at(self, steps_taken: int) -> Pace:
        settings = self.settings
        first = Pace(settings.rollout_steps, settings.epochs, settings.minibatches)
        return first.grown(steps_taken, settings.most_rollout_steps)

    def _brought_up_to_date(self, batch: PPOBatch, trajectory: Trajectory) -> PPOBatch:
        """Older weights acted. Ratios are clipped around the present ones, and samples weighed by their chance now.

        Hilton et al. (2022), Batch size-invariance for policy optimization, arXiv:2110.00641
        """
        log_probs = self.present_log_probs(batch, trajectory)
        weights = (log_probs - batch.log_probs).where(batch.features.acts, 0).exp().clamp(max=MOST_WEIGHT)
        return replace(batch, log_probs=log_probs, advantages=weights * batch.advantages)

    def _log_probs_of(self, batch: PPOBatch) -> Tensor:
        output, _ = self.actor.network(batch.features, batch.state, batch.noise)
        return self.actor.head.log_prob(output.commit, batch.features.masks, batch.samples)

    def _sequences(self, trajectory: Trajectory) -> np.ndarray:
        return trajectory.sequences(self.config.sequence_length if self.actor.is_stateful else 1)

    def _with_dealings(self, batch: PPOBatch, trajectory: Trajectory, in_reward_units: Tensor) -> PPOBatch:
        """An action that was taken alone is compared with others that were, and not with deals."""
        self._measure_stakes(in_reward_units)
        dealings = dealings_of(self.actor, trajectory, in_reward_units, self.rng)
        alone = batch.features.alive & ~dealings.is_bound
        advantages = batch.advantages.clone()
        for team in self.actor.groups.teams.values():
            advantages[:, team] = standardised(advantages[:, team], alone[:, team])
        return replace(batch, advantages=advantages, dealings=dealings)

    def _measure_stakes(self, advantages: Tensor) -> None:
        """Agents that pay each other have one currency, and so one unit."""
        if self.config.payments:
            advantages = advantages.reshape(-1, 1).expand(-1, advantages.shape[1])
        self.actor.network.dealer.judge.stakes.update(advantages)

    def _values(
        self, trajectory: Trajectory, features: Features, next_inputs: ActorInput
    ) -> tuple[Tensor, Tensor, State]:
        """Of each row, and of what it led to. Also the critic's state before each row."""
        at_once = self._at_once(VALUED_AT_ONCE)
        outputs, before, after = values_along(self.critic, trajectory, features, self.critic_state, at_once)
        values = self._unscaled(outputs)
        next_values = values.roll(-1, 0)
        if not len(next_inputs.alive):
            return values, next_values, before
        cut = trajectory.needs_bootstrap
        state = map_arrays(lambda part: part[cut], after)
        truncated = trajectory.truncated[cut]

        def value(inputs: ActorInput) -> Tensor:
            return self._unscaled(self.critic(self.actor.preprocessor(inputs), state))

        next_values[cut] = bootstrap_values(value, next_inputs, truncated, any_truncated_early(next_inputs, truncated))
        return values, self.value_bounds.within_range(next_values, trajectory.truncated, values, features.alive), before

    def _unscaled(self, values: Tensor) -> Tensor:
        """What the critic's outputs stand for, in the units of the shaped rewards."""
        return self.bounded(self.value_scale.undo(values[..., None]).squeeze(-1))

    def _epochs_of_minibatches(self, batch: PPOBatch, trajectory: Trajectory) -> Iterator["PPOMinibatch"]:
        table = self._sequences(trajectory)
        is_padded = self.actor.can_be_captured
        if batch.samples.is_cpu:
            batch = batch.numpy()  # the same memory, from which numpy picks rows in a third of the time
        for _ in range(self._pace.epochs):
            shuffled = table[self.rng.permutation(len(table))]
            for rows in np.array_split(shuffled, min(self._pace.minibatches, len(table))):
                yield PPOMinibatch(batch, rows, is_padded)

    def _waits_for_a_reward(self, rewards: Tensor, ended: Tensor) -> bool:
        """Without one, advantages are the critic's noise. Standardised, that can lead away from every reward.

        Only a whole unpaid episode counts: in a mere fragment, the critic carries rewards from before and after.
        """
        if rewards.any():
            self._patience = 2  # this episode and the next
        if ended.any():
            self._patience = max(0, self._patience - 1)
        return self.needs_rewards and not self._patience

    def _undo_unpaid_updates(self, rewards: Tensor, is_waiting: bool) -> None:
        """A policy that begins to wait goes back to where its last reward left it.

        The updates since then may have led it away from every reward, and it would wait for ever.
        """
        weights = self.policy_optimiser.weights.get()
        if rewards.any():
            # After penalties, to be paid nothing is progress. And in self-play, some weights are an earlier rival's.
            may_go_back = not ((rewards < 0).any() or self.config.self_play)
            self.paid_weights = weights.clone() if may_go_back else None
        elif is_waiting and self.paid_weights is not None:
            weights.copy_(self.paid_weights)
            self.paid_weights = None

    def _optimistic_step(self, weights_before: Tensor) -> None:
        """Make this rollout's change again, and undo the last one's. Each rival then meets where the other is going."""
        weights = self.policy_optimiser.weights.get()
        change = weights - weights_before
        if self.config.deals:  # its dealer's weights are estimates, which must not overshoot
            change[self.policy_optimiser.weights.span_of(self.actor.network.dealer)] = 0
        weights.add_(change - self.last_change, alpha=self.settings.optimism)
        self.last_change = change

    def _check_first_ratio(self, metrics: dict[str, Any], is_first: bool) -> dict[str, Any]:
        """Until the first step the weights are those that acted, so every ratio must be 1."""
        if not is_first:
            return {name: value for name, value in metrics.items() if name != "ratio_error"}
        if self.settings.target_kl is not None and "kl" not in metrics:
            raise UsageError("--target-kl needs kl among the metrics that policy_loss returns.")
        # Rounding can also tip a value into the next step of a quantiser, but in too few rows to show in the KL.
        is_widespread = self.config.bits == EXACT or metrics.get("kl", 0) > RATIO_TOLERANCE**2
        error = float(metrics.get("ratio_error", 0))
        if error > RATIO_TOLERANCE and is_widespread and not self._has_warned:
            self._has_warned = True
            say(
                f"PPO's first ratio is {error:.2g} from 1, so the policy does not repeat what it did when it acted, "
                "and learning will go wrong. Your own modules must not be random or keep state: see --memory gru."
            )
        return metrics


class MAPPO(PPO):
    name = "mappo"
    centralised = True


def _ratio_metrics(log_ratios: Tensor, acts: Tensor, clip: Tensor) -> dict[str, Tensor]:
    moved = log_ratios.expm1().abs()
    return {
        "kl": approximate_kl(log_ratios, acts),
        "clip_fraction": live_mean((moved > clip).float(), acts),
        "ratio_error": moved.max(),
    }
