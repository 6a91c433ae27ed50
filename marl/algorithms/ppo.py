"""PPO and MAPPO, with a ratio and an advantage for each agent.

PPO    Schulman et al. (2017), Proximal policy optimization algorithms, arXiv:1707.06347
GAE    Schulman et al. (2016), High-dimensional continuous control using generalized advantage estimation,
       arXiv:1506.02438
MAPPO  Yu et al. (2022), The surprising effectiveness of PPO in cooperative, multi-agent games, arXiv:2103.01955
Optimism  Daskalakis et al. (2018), Training GANs with optimism, arXiv:1711.00141
"""

import functools
import operator
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from marl.algorithms.base import Metrics, OnPolicy, is_ours, to_keep
from marl.algorithms.losses import approximate_kl, clipped_surrogate, live_mean, squared_error, standardised
from marl.algorithms.optimiser import scheduled
from marl.algorithms.returns import generalised_advantages
from marl.algorithms.sending import send_log_probs, talk_cost_loss
from marl.batches import Array, Batch, as_tensors, map_arrays
from marl.capture import rounded_up
from marl.config.options import FRACTION, NONE, NOT_NEGATIVE, POSITIVE, SCHEDULE, SWITCH, count, option
from marl.config.settings import Config
from marl.errors import UsageError, say
from marl.nn import Actor, ActorInput, Critic, Noise
from marl.nn.critics import any_truncated_early, bootstrap_values
from marl.policy.encoders import Features
from marl.policy.groups import TeamMean
from marl.policy.memory import State
from marl.policy.negotiation.channel import EXACT
from marl.policy.normaliser import Normaliser
from marl.rollout.pool import count_copies
from marl.rollout.rollout import PADDING, Trajectory

VALUE_MEMORY = 10  # batches; the scale of early returns, all falls, says little of later ones
VALUED_AT_ONCE = 1024  # rows; a whole rollout's hidden layers would set the run's peak of memory
RATIO_TOLERANCE = 0.01  # rounding alone moves the first ratio far less

Gradients: TypeAlias = tuple[dict[str, Tensor], list[Tensor], Tensor]  # each is a mean over that last number of agents


@dataclass
class Sending(Batch):
    """The choices of whether to send, as actions. Each is [row, agent]."""

    log_probs: Array
    advantages: Array  # the whole team's, at the decision at which the offers arrive
    costs: Array  # of an offer, in the same units


@dataclass
class PPOBatch(Batch):
    """A rollout, reduced to what the updates read."""

    features: Features
    noise: Noise
    samples: Array  # [row, agent, action]
    log_probs: Array  # [row, agent], under the policy that acted
    advantages: Array  # [row, agent], standardised within each team
    returns: Array  # [row, agent], in the critic's units
    state: State  # the actor's, before each row; in a minibatch, before each sequence
    critic_state: State  # likewise
    sending: Sending | None = None

    def of_sequences(self, sequences: np.ndarray) -> "PPOBatch":
        """A minibatch from [sequence, step] rows. Nobody is alive in the padding, so it adds nothing."""
        if isinstance(self.samples, Tensor):
            sequences = as_tensors(sequences, self.samples.device)
        rows = sequences.T.ravel()
        if self.state or self.critic_state:
            batch, states = replace(self, state={}, critic_state={})[rows], (self.state, self.critic_state)
            batch.state, batch.critic_state = map_arrays(lambda part: part[sequences[:, 0]], states)
        else:
            batch = self[rows]
        batch.features.alive &= (rows != PADDING)[:, None]
        return batch


class PPO(OnPolicy):
    # fmt: off
    @dataclass(frozen=True)
    class Settings(OnPolicy.Settings):
        epochs: int = option(8, count(1), "passes over a rollout")
        minibatches: int = option(4, count(1), "optimiser steps in a pass")
        gae_lambda: float = option(0.9, FRACTION, "advantages from one step (0) to whole returns (1)")
        clip: float = option(0.2, POSITIVE, "how far the probability ratio may move from 1")
        clip_schedule: str = option("constant", SCHEDULE, "how that falls over the budget")
        entropy: float = option(0.003, NOT_NEGATIVE, "weight of the entropy bonus")
        entropy_schedule: str = option("constant", SCHEDULE, "how that falls over the budget")
        optimism: float = option(0.0, FRACTION,
            "the policy acts this share of a rollout's change ahead of itself, so that rivals stop going in circles")
        target_kl: float | None = option(None, NONE | POSITIVE, "leave a rollout once the policy has moved this far")
        normalise_values: bool = option(True, SWITCH, "the critic predicts returns scaled by running statistics")
    # fmt: on

    name, recurrent, learns_to_send, persuades = "ppo", True, True, True
    defaults = {"steps": 200_000, "max_grad_norm": 0.5, "action_penalty": 0.0}  # noqa: RUF012
    saved = ("critic_state", "_patience")
    settings: Settings

    def __init__(self, actor: Actor, config: Config) -> None:
        super().__init__(actor, config)
        self.critic = Critic(actor, config, self.centralised, judges_actions=False)
        self.critic_state = self.critic.initial_state(count_copies(config))  # where each copy's last rollout ended
        self._patience = 0  # how many more rollouts may end an episode before the policy waits for a reward
        self.value_scale = Normaliser(actor.groups, 1).to(actor.device)
        self.policy_optimiser = self.optimiser_for("policy", actor.network)
        self.critic_optimiser = self.optimiser_for("critic", self.critic)
        self.counts |= {"critic_updates": 0, "policy_updates": 0}
        if self.settings.optimism:
            self.last_change = torch.zeros_like(self.policy_optimiser.weights.get())
        self._team_mean, self._warned = TeamMean(actor.groups).to(actor.device), False
        self._passes = [self.captured(self._gradients_of, kept=4) for _ in range(config.threads if self._on_cpu else 1)]
        # These follow schedules. As tensors, they can change under a capture.
        self._clip, self._entropy = torch.zeros(2, device=actor.device)

    @classmethod
    def torch_threads(cls, config: Config) -> int:
        return 1  # it starts --threads threads itself

    def follow(self, progress: float) -> None:
        super().follow(progress)
        settings = self.settings
        self._clip.fill_(scheduled(settings.clip, settings.clip_schedule, progress))
        self._entropy.fill_(scheduled(settings.entropy, settings.entropy_schedule, progress))

    def learn(self, trajectory: Trajectory, next_inputs: ActorInput) -> Iterator[Metrics]:
        config, batch = self.config, self.prepare(trajectory, next_inputs)
        if self._on_cpu:
            batch = batch.numpy()  # which picks rows at less cost
        sequences = trajectory.sequences(config.sequence_length if self.actor.is_stateful else 1)
        waits = self._waits_for_a_reward(trajectory)
        start = self.policy_optimiser.weights.get().clone()
        with ThreadPoolExecutor(len(self._passes)) as threads:
            for index, picked in enumerate(self._minibatches(len(sequences))):
                metrics, gradients = self._gradients(batch, sequences[picked], threads)
                if index:
                    metrics.pop("ratio_error", None)  # it checks the rerun only while the weights are those that acted
                else:
                    self._check({name: float(value) for name, value in metrics.items()})
                if self.settings.target_kl is not None and metrics["kl"] > self.settings.target_kl:
                    break
                if not waits:
                    rate = self.learning_rate(config.policy_lr)
                    self.policy_optimiser.step(metrics["policy_loss"], gradients[0], rate)
                    self.counts["policy_updates"] += 1
                self.critic_optimiser.step(metrics["critic_loss"], gradients[1], self.learning_rate(config.critic_lr))
                self.counts["critic_updates"] += 1
                yield metrics
        if self.settings.optimism:
            self._look_ahead(start)

    def _look_ahead(self, start: Tensor) -> None:
        """Make this rollout's change again, and undo the last one's. Each rival then meets where the other is going."""
        weights = self.policy_optimiser.weights.get()
        change = weights - start
        weights.add_(change - self.last_change, alpha=self.settings.optimism)
        self.last_change = change

    def _waits_for_a_reward(self, trajectory: Trajectory) -> bool:
        """Without one, advantages are the critic's noise. Standardised, that can lead away from every reward.

        Only a whole unpaid episode counts: in a mere fragment, the critic carries rewards from before and after.
        """
        if self.shaped_rewards(trajectory).any():
            self._patience = 2  # this episode and the next
        if trajectory.ended.any():
            self._patience = max(0, self._patience - 1)
        return not self._patience and is_ours(type(self))  # a subclass may have more to learn from

    def why_not_learned(self) -> str:
        return "The budget ran out before the first reward" if self.counts["updates"] else super().why_not_learned()

    @torch.no_grad()
    def prepare(self, trajectory: Trajectory, next_inputs: ActorInput) -> PPOBatch:
        alive, features = trajectory.inputs.alive, self.actor.preprocessor(trajectory.inputs)
        values, before, after = self._values(trajectory, features)
        next_values, cut = values.roll(-1, 0), trajectory.needs_bootstrap
        if len(next_inputs.alive):
            state, truncated = map_arrays(lambda part: part[cut], after), trajectory.truncated[cut]
            next_values[cut] = bootstrap_values(
                lambda inputs: self._unscaled(self.critic(self.actor.preprocessor(inputs), state)),
                next_inputs,
                truncated,
                any_truncated_early(next_inputs, truncated),
            )
            next_values = self.value_bounds.within_range(next_values, trajectory.truncated, values, alive)
        advantages = self._advantages(trajectory, next_inputs, values, next_values)
        returns = (advantages + values)[..., None]
        if self.settings.normalise_values:
            self.value_scale.update(returns, alive, VALUE_MEMORY)
        sending = self._sending(trajectory, features, advantages) if self.config.chooses_to_send else None
        for team in self.actor.groups.teams.values():
            advantages[:, team] = standardised(advantages[:, team], alive[:, team])
        log_probs = self.actor.head.log_prob(trajectory.commits, features.masks, trajectory.samples)
        returns, acted = self.value_scale(returns).squeeze(-1), (trajectory.noise, trajectory.samples, log_probs)
        return PPOBatch(features, *acted, advantages, returns, trajectory.state, before, sending)

    def policy_loss(self, batch: PPOBatch) -> tuple[Tensor, dict[str, Tensor]]:
        """The clipped surrogate, less the entropy bonus, plus the action penalty; and metrics."""
        head, alive, masks = self.actor.head, batch.features.acts & self.actor.learning, batch.features.masks
        output = self.actor.network(batch.features, batch.state, batch.noise)[0]
        commit = output.commit
        log_ratios = (head.log_prob(commit, masks, batch.samples) - batch.log_probs).where(alive, 0)
        clip, entropy = self._clip, live_mean(head.entropy(commit, masks), alive)
        loss = clipped_surrogate(log_ratios.exp(), batch.advantages, alive, clip)
        loss = loss - self._entropy * entropy
        if self.config.action_penalty:
            loss = loss + self.config.action_penalty * live_mean(commit.square().mean(-1), alive)
        if (sending := batch.sending) is not None:
            logits, there = output.send_logits, batch.features.alive & self.actor.learning
            ratios = (send_log_probs(logits, batch.noise.thresholds < 0) - sending.log_probs).where(there, 0).exp()
            loss = loss + clipped_surrogate(ratios, sending.advantages, there, clip)
            loss = loss + talk_cost_loss(logits, there, sending.costs, self._cost_share)
        with torch.no_grad():
            moved = log_ratios.expm1().abs()
            return loss, {
                "entropy": entropy.detach(),
                "kl": approximate_kl(log_ratios, alive),
                "clip_fraction": live_mean((moved > clip).float(), alive),
                "ratio_error": moved.max(),
            }

    def _persuasion_losses(self, batch: PPOBatch) -> list[Tensor]:
        """For each team: the surrogate of its rivals' actions under its own advantage. Only its offers move those."""
        features, clip = batch.features, self._clip
        commit = self.actor.network(features, batch.state, batch.noise, persuading=True)[0].commit
        log_ratios = self.actor.head.log_prob(commit, features.masks, batch.samples) - batch.log_probs
        ratios, losses = log_ratios.where(features.acts, 0).exp(), []
        for members in self._members:
            total = batch.advantages.where(features.alive & members & self.actor.learning, 0).sum(1, keepdim=True)
            losses.append(clipped_surrogate(ratios, total * ~members, features.acts, clip))
        return losses

    def _advantages(self, trajectory: Trajectory, next_inputs: ActorInput, values: Tensor, later: Tensor) -> Tensor:
        """`later` has the values of what each row led to."""
        rewards, alive, copies = self.shaped_rewards(trajectory), trajectory.inputs.alive, trajectory.copies
        discount, smoothing = self.config.discount, self.settings.gae_lambda
        same_copy = torch.cat([copies[1:] == copies[:-1], trajectory.ended.new_zeros(1)])[:, None]
        after_leaving = torch.zeros_like(values)
        if sharing := self.config.reward_sharing:  # an agent that has left has its share of the team's return
            mean, next_alive = self._team_mean, alive.roll(-1, 0)
            next_alive[trajectory.needs_bootstrap] = next_inputs.alive
            goes_on = same_copy & (mean(next_alive.float(), next_alive) > 0)
            team_later = mean(later, next_alive | trajectory.truncated)
            team = generalised_advantages(
                mean(rewards, alive), mean(values, alive), team_later, goes_on, discount, smoothing
            )
            after_leaving = sharing * (team_later + smoothing * goes_on * team.roll(-1, 0))
        continues = alive & ~trajectory.terminated & ~trajectory.truncated & same_copy
        later = later.where(~trajectory.terminated, after_leaving)
        return generalised_advantages(rewards, values, later, continues, discount, smoothing)

    def _sending(self, trajectory: Trajectory, features: Features, advantages: Tensor) -> Sending:
        alive, config = features.alive, self.config
        advantages, deviations = advantages.clone(), torch.ones_like(advantages)
        for team in self.actor.groups.teams.values():
            advantages[:, team] -= live_mean(advantages[:, team], alive[:, team])
            deviations[:, team] = live_mean(advantages[:, team].square(), alive[:, team]).sqrt() + 1e-8
        gains, costs = (
            self._team_mean.total(advantages, alive),
            self._scaled(torch.full_like(advantages, config.talk_cost)),
        )
        same_copy = trajectory.copies == trajectory.copies.roll(-1)
        same_copy[-1] = False
        for _ in range(config.delay):
            gains = config.discount * gains.roll(-1, 0) * (same_copy & ~trajectory.ended)[:, None]
        pieces = self._pieces((features, trajectory.state, trajectory.noise), len(alive))
        logits = torch.cat([self.actor.network(*piece)[0].send_logits for piece in pieces])
        return Sending(send_log_probs(logits, trajectory.noise.thresholds < 0), gains / deviations, costs / deviations)

    def _pieces(self, tree: Any, rows: int) -> Iterator[Any]:
        most = self._at_once(VALUED_AT_ONCE)
        return (map_arrays(operator.itemgetter(slice(first, first + most)), tree) for first in range(0, rows, most))

    def _values(self, trajectory: Trajectory, features: Features) -> tuple[Tensor, State, State]:
        """With the critic's state before each row, and after it. Collectors do not run it, so it is unrolled here."""
        if not self.critic_state:
            values = [self.critic(piece, {}) for piece in self._pieces(features, len(features.alive))]
            return self._unscaled(torch.cat(values)), {}, {}
        table = trajectory.sequences()  # [copy, step]
        rows, firsts, lasts = table.T.ravel(), table[:, 0], table.max(1)
        copies, in_order = trajectory.copies[firsts], np.argsort(rows)[np.count_nonzero(rows == PADDING) :]
        start = state = map_arrays(lambda part: part[copies], self.critic_state)
        most, parts = len(table) * max(1, self._at_once(VALUED_AT_ONCE) // len(table)), []
        for first in range(0, len(rows), most):
            piece = features[own := rows[first : first + most]]
            piece.alive[own == PADDING] = False
            codes, states = self.critic.encoder(piece, state)
            parts.append((self.critic.head(codes, piece, None), states))
            state = map_arrays(lambda part: part[-len(table) :], states)
        values, after = map_arrays(lambda *each: torch.cat(each)[in_order], *parts)
        before = map_arrays(lambda part: part.roll(1, 0), after)
        for name, part in self.critic_state.items():
            before[name][firsts], part[copies] = start[name], after[name][lasts]
        return self._unscaled(values), before, after

    def _gradients(self, batch: PPOBatch, sequences: np.ndarray, threads: Executor) -> tuple[dict, list[Tensor]]:
        """Each thread takes a share of the sequences. That scales better than threads inside each small product."""
        shares = _split(sequences, min(len(self._passes), len(sequences)))
        work = [functools.partial(self._share, batch, *pair) for pair in zip(shares, self._passes, strict=False)]
        others = [threads.submit(job) for job in work[1:]]
        metrics, gradients, _ = functools.reduce(_merged, (other.result() for other in others), work[0]())
        return to_keep(metrics), gradients

    def _share(self, batch: PPOBatch, sequences: np.ndarray, run: Callable) -> Gradients:
        first, *rest = _split(sequences, -(-len(sequences) // max(1, self._piece // sequences.shape[1])))
        own = self._piece_of(batch, first, run)
        kept = map_arrays(Tensor.clone, own) if rest else own  # or the next overwrites them
        return functools.reduce(_merged, (self._piece_of(batch, piece, run) for piece in rest), kept)

    def _piece_of(self, batch: PPOBatch, sequences: np.ndarray, run: Callable) -> Gradients:
        # Rollouts of whole episodes come in every size. Padding makes those few.
        if missing := (rounded_up(len(sequences)) - len(sequences)) * self.actor.can_be_captured:
            sequences = np.concatenate([sequences, np.full((missing, sequences.shape[1]), PADDING)])
        return run(batch.of_sequences(sequences))

    def _gradients_of(self, batch: PPOBatch) -> tuple[dict[str, Tensor], list[Tensor], Tensor]:
        """Metrics, the policy's gradient and the critic's, and how many learning agents they are the means of."""
        loss, metrics = self.policy_loss(batch)
        metrics["policy_loss"], gradients = loss.detach(), [self.policy_optimiser.gradient(loss)]
        if self.config.hears_rivals:
            gradients[0] = gradients[0] + self.policy_optimiser.gradient_by_team(self._persuasion_losses(batch))
        values, alive = self.critic(batch.features, batch.critic_state), batch.features.alive
        loss = squared_error(values, batch.returns, alive & self.actor.learning)
        value = live_mean(self.in_reward_units(self._unscaled(values.detach())), alive)
        metrics |= {"critic_loss": loss.detach(), "value": value}
        return metrics, [*gradients, self.critic_optimiser.gradient(loss)], (alive & self.actor.learning).sum()

    def _check(self, metrics: dict[str, float]) -> None:
        if self.settings.target_kl is not None and "kl" not in metrics:
            raise UsageError("--target-kl needs kl among the metrics that policy_loss returns.")
        # Rounding can also tip a value into the next step of a quantiser, but in too few rows to show in the KL.
        is_widespread = self.config.bits == EXACT or metrics.get("kl", 0) > RATIO_TOLERANCE**2
        if (error := metrics.get("ratio_error", 0)) > RATIO_TOLERANCE and is_widespread and not self._warned:
            self._warned = True
            say(
                f"PPO's first ratio is {error:.2g} from 1, so the policy does not repeat what it did when it acted, "
                "and learning will go wrong. Your own modules must not be random or keep state: see --memory gru."
            )

    def _unscaled(self, values: Tensor) -> Tensor:
        """What the critic's outputs stand for, in the units of the shaped rewards."""
        return self.bounded(self.value_scale.undo(values[..., None]).squeeze(-1))

    def _minibatches(self, sequences: int) -> Iterator[np.ndarray]:
        for _ in range(self.settings.epochs):
            yield from np.array_split(self.rng.permutation(sequences), min(self.settings.minibatches, sequences))


def _split(sequences: np.ndarray, parts: int) -> list[np.ndarray]:
    return np.array_split(sequences, parts) if parts > 1 else [sequences]  # which is slow even for one


def _merged(first: Gradients, second: Gradients) -> Gradients:
    live = first[2] + second[2]
    weight, own = second[2] / live.clamp(min=1), second[0]
    metrics = {
        name: value.maximum(own[name]) if name == "ratio_error" else value.lerp(own[name], weight)
        for name, value in first[0].items()
    }
    return metrics, [mean.lerp_(each, weight) for mean, each in zip(first[1], second[1], strict=True)], live


class MAPPO(PPO):
    name, centralised = "mappo", True
