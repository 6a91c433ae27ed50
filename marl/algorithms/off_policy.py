"""The base of the algorithms that learn from replay, and what is done to a sample before an update."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from marl.algorithms.base import Algorithm
from marl.algorithms.choices import score_function_loss
from marl.algorithms.updater import Metrics
from marl.batches import Array, as_tensors, map_arrays
from marl.budget import Budget
from marl.config.options import POSITIVE, SWITCH, count, one_of, option
from marl.config.settings import Config
from marl.nn import Actor, ActorInput
from marl.policy.encoders import Features
from marl.policy.mechanisms import Choice
from marl.policy.memory import State
from marl.rollout.collector import CollectRequest
from marl.rollout.pool import count_copies
from marl.rollout.replay import Replay
from marl.rollout.rollout import BurnIn, Rollout, Transitions

SAMPLED_AT_ONCE = 2048  # transitions; sampling costs more for each call than for each of them
# The weight of a named choice's entropy over the budget. One that settled at once would be judged by untrained
# actions, and could keep those from ever being tried.
CHOICE_ENTROPY = ([0.1, 0.5], [1.0, 0.05])


class Unrolled(Protocol):
    """A network that may have a state."""

    def initial_state(self, sequences: int) -> State: ...

    def states_after(self, features: Features, state: State) -> State: ...


@dataclass
class ReplayMinibatch:
    transitions: Transitions
    noise: Any  # the random numbers of its loss, with a row for each transition

    @property
    def shape(self) -> tuple[int, int]:
        rows = len(self.transitions.actions)
        burn_in = self.transitions.burn_in
        sequences = rows if burn_in is None else burn_in.sequences
        return sequences, rows // sequences

    def micro_batch(self, sequences: slice) -> tuple[Transitions, Any]:
        every = self.shape[0]
        kept = sequences.stop - sequences.start
        if kept == every:
            return self.transitions, self.noise

        def columns(rows: Array) -> Array:
            steps = len(rows) // every
            return rows.reshape(steps, every, *rows.shape[1:])[:, sequences].reshape(steps * kept, *rows.shape[1:])

        transitions, noise = map_arrays(columns, (self.transitions, self.noise))
        if transitions.burn_in is not None:
            transitions.burn_in.sequences = kept
        return transitions, noise


class OffPolicy(Algorithm):
    """Learns from samples of replay, at a steady ratio to the steps. A subclass writes `update`."""

    # fmt: off
    @dataclass(frozen=True)
    class Settings(Algorithm.Settings):
        warmup: int = option(1000, count(0), "steps of random actions before the first update")
        update_every: str | int = option("episode", one_of("episode") | count(1),
            "update after each episode, or every this many steps")
        overlap: bool = option(False, SWITCH, "collect the next batch during the updates, with the weights before them")
        update_ratio: float = option(0.25, POSITIVE, "critic updates per environment step")
        batch_size: int = option(128, count(1), "transitions in an update")
        replay_size: int = option(500_000, count(1), "steps that replay holds")
        n_step: int = option(1, count(1, 10_000), "rewards summed before bootstrapping")
        burn_in: int = option(8, count(0, 10_000),
            "steps before a sampled sequence that only warm up a recurrent state, or offers in flight")
        random_shift: int = option(0, count(0, 1000), "move each sampled picture by up to this many pixels")
    # fmt: on

    settings: Settings

    def __init__(self, actor: Actor, config: Config) -> None:
        super().__init__(actor, config)
        sizes = self.settings.replay_size, count_copies(config), config.history, self.settings.n_step
        columns = actor.names_of_rewards(), actor.network.members, len(config.cost_limit)
        self.replay = Replay(actor.spec, *sizes, actor.device, config.steps, *columns)
        self._choice_entropy = torch.zeros((), device=actor.device)

    @abstractmethod
    def update(self, batch: Transitions) -> Metrics: ...

    @classmethod
    def overlaps(cls, config: Config) -> bool:
        return config.algo_flags["overlap"]

    @classmethod
    def rows_at_once(cls, config: Config) -> tuple[int, int]:
        settings = cls.settings_in(config)
        steps = 1 if isinstance(settings.update_every, str) else settings.update_every
        return min(steps, config.steps or steps), settings.batch_size

    @property
    def experience(self) -> Replay:
        return self.replay

    def follow(self, progress: float) -> None:
        super().follow(progress)
        if self.config.mechanism is not None:
            self._choice_entropy.fill_(float(np.interp(progress, *CHOICE_ENTROPY)))

    def request(self, budget: Budget) -> CollectRequest:
        every = self.settings.update_every
        random_steps = max(0, self.settings.warmup - budget.steps) if self.config.imitate is None else 0
        if isinstance(every, str):
            return CollectRequest(1, whole_episodes=True, random_steps=random_steps)
        return CollectRequest(budget.at_most(every), whole_episodes=False, random_steps=random_steps)

    def take(self, rollout: Rollout) -> None:
        self.replay.cut(rollout.restarted)
        self.replay.add(rollout)
        self._measure_inputs(rollout.trajectory)
        self._measure_rewards(rollout.trajectory)

    def updates(self, budget: Budget) -> Iterator[Metrics]:
        settings = self.settings
        # A last batch may overrun the budget, past whose end a falling learning rate is 0.
        steps = budget.steps + (0 if self.config.lr_schedule == "constant" else budget.at_most(0))
        earned = int((steps - settings.warmup) * settings.update_ratio + 1e-9)
        while (owed := earned - self.counts["updates"]) > 0 and not self.replay.is_empty:
            for batch in self.sample(owed):
                self.follow(budget.progress_at(settings.warmup + self.counts["updates"] / settings.update_ratio))
                if settings.random_shift and self.actor.spec.convolved:
                    batch = randomly_shifted(batch, settings.random_shift, self.rng)
                metrics = self.update(
                    batch if self.capturable else batch.to(self.actor.device)
                )  # a capture reads numpy sooner
                self.counts["updates"] += 1
                yield metrics

    def sample(self, most: int) -> Iterator[Transitions]:
        """At least one batch, and no more than `most`."""
        size = self.settings.batch_size
        length = self.config.sequence_length
        if self.actor.is_stateful:
            yield self.replay.sample_sequences(-(-size // length), length, self._burn_in_steps(), self.rng)
            return
        total = size * min(most, max(1, self._at_once(SAMPLED_AT_ONCE) // size))
        batches = self.replay.sample(total, self.rng)
        yield from (batches[first : first + size] for first in range(0, total, size))

    def _burn_in_steps(self) -> int:
        """The embeddings of pictures are exact after a history's length of an agent's own turns."""
        for_pictures = self.config.history if self.actor.spec.convolved else 0
        if self.replay.has_turns:
            return max(self.settings.burn_in, for_pictures * len(self.actor.spec.agents))
        return max(self.settings.burn_in, for_pictures) if self.config.stateful else for_pictures

    def _added(self, rewards: dict[str, Tensor]) -> Tensor | None:
        """[sample, agent]: the sum of a step's named rewards, in the units of the shaped ones."""
        return self._scaled(torch.stack(list(rewards.values())).sum(0)) if rewards else None

    def _choice_loss(self, choices: dict[str, Choice], gains: Tensor, alive: Tensor, burn_in: BurnIn | None) -> Tensor:
        """`gains` [sample, agent] are by how much those choices did better than a second draw of them."""
        team_gains = self._team_mean.total(gains, alive)
        reward_unit = self._scaled(torch.ones_like(gains))
        sequences = len(gains) if burn_in is None else burn_in.sequences
        return score_function_loss(
            choices, gains, team_gains, reward_unit, sequences, self.config.discount, self._choice_entropy
        )

    def cut_episodes(self) -> None:
        self.replay.cut()

    @torch.no_grad()
    def burned_in(self, network: Unrolled, burn_in: BurnIn | None) -> State:
        """The network's state before each of a batch's sequences. Replay stores none, since they go stale."""
        if burn_in is None:
            return {}
        state = network.initial_state(burn_in.sequences)
        if not (state and len(burn_in.inputs.alive)):
            return state
        after = network.states_after(self.actor.preprocessor(burn_in.inputs), state)
        return map_arrays(lambda part: part[-burn_in.sequences :], after)

    @torch.no_grad()
    def next_state(self, network: Unrolled, features: Features, burn_in: BurnIn | None) -> State:
        """The network's state before each of a batch's next inputs, given the features of its inputs."""
        if burn_in is None:
            return {}
        after = network.states_after(features, self.burned_in(network, burn_in))
        return map_arrays(lambda part: part.index_select(0, burn_in.last_rows), after)


def shifted(pictures: Array, offsets: np.ndarray) -> Array:
    """[row, agent, height, width, channel] by `offsets` [row, agent, 2]. The edges are repeated."""
    rows, agents, height, width, channels = pictures.shape
    ys = (np.arange(height) + offsets[..., :1]).clip(0, height - 1)
    xs = (np.arange(width) + offsets[..., 1:]).clip(0, width - 1)
    firsts = np.arange(rows * agents).reshape(rows, agents, 1, 1) * height
    if not isinstance(pictures, np.ndarray):
        firsts, ys, xs = as_tensors((firsts, ys, xs), pictures.device)
    return pictures.reshape(-1, channels)[(firsts + ys[..., None]) * width + xs[:, :, None]]


def randomly_shifted(batch: Transitions, most: int, rng: np.random.Generator) -> Transitions:
    """Kostrikov et al. (2021), arXiv:2004.13649. A sequence moves as one, so that what seems to move in it does."""

    def draw(rows: int) -> np.ndarray:
        return rng.integers(-most, most + 1, (rows, batch.actions.shape[1], 2))

    by_sequence = None if batch.burn_in is None else draw(batch.burn_in.sequences)

    def moved(inputs: ActorInput) -> ActorInput:
        rows = len(inputs.alive)
        offsets = draw(rows) if by_sequence is None else np.tile(by_sequence, (rows // len(by_sequence), 1, 1))
        return replace(inputs, leaves=(inputs.leaves[0], *(shifted(each, offsets) for each in inputs.leaves[1:])))

    burn_in = batch.burn_in and replace(batch.burn_in, inputs=moved(batch.burn_in.inputs))
    return replace(batch, inputs=moved(batch.inputs), next_inputs=moved(batch.next_inputs), burn_in=burn_in)
