"""Supervised learning of a teacher's actions. It runs through the negotiation, so agents also learn what to say."""

import copy
import functools
from dataclasses import dataclass, replace

import numpy as np
import torch

from marl.algorithms.losses import live_mean
from marl.algorithms.soap import Soap
from marl.algorithms.updater import Losses, Updater
from marl.batches import Array, Batch, map_arrays, take
from marl.capture import capture
from marl.nn import Actor, ActorInput, Noise
from marl.policy.memory import State
from marl.rollout.rollout import PADDING

DECISIONS = 768  # of single agents, in a minibatch
PASSES = 10  # over the lessons, each time that it practises
UPDATES = (100, 1000)  # that those may take: at least, and at most
LEARNING_RATE = 5e-3


@dataclass
class Lessons(Batch):
    """In numpy, with a row for each decision."""

    inputs: ActorInput
    noise: Noise
    labels: Array  # [row, agent, action], encoded, or with chances in place of one-hot choices
    state: State  # the actor's, before each row; in a minibatch, before each sequence
    lengths: Array  # [sequence], whose rows follow each other; None in a minibatch

    def sequences(self) -> np.ndarray:
        """[sequence, step]: their rows, filled up with PADDING."""
        steps = np.arange(self.lengths.max())
        return np.where(steps < self.lengths[:, None], (self.lengths.cumsum() - self.lengths)[:, None] + steps, PADDING)


@dataclass
class _Minibatch:
    lessons: Lessons
    rows: np.ndarray  # [sequence, step]
    device: torch.device

    @property
    def shape(self) -> tuple[int, ...]:
        return self.rows.shape

    def micro_batch(self, sequences: slice) -> tuple[Lessons]:
        table = self.rows[sequences]
        rows = table.T.ravel()
        picked = replace(self.lessons, state={}, lengths=None)[rows]
        picked.inputs.alive &= (rows != PADDING)[:, None]
        picked.state = map_arrays(lambda part: take(part, table[:, 0]), self.lessons.state)
        return (picked.to(self.device),)


class Pupil:
    """It practises on a copy of the actor, so that the algorithm's optimiser keeps its own weights and moments."""

    def __init__(self, actor: Actor, seats: list[int], seed: int) -> None:
        self._actor = actor
        self._copy = copy.deepcopy(actor)
        self._is_taught = torch.isin(torch.arange(len(actor.spec.agents)), torch.tensor(seats)).to(actor.device)
        self._rng = np.random.default_rng(seed)
        optimiser = Soap("policy", self._copy.network, actor.groups, max_grad_norm=1.0)
        captured = functools.partial(capture, device=actor.device, enabled=actor.can_be_captured)
        self._updater = Updater(self._losses, [optimiser], actor.spec, captured)

    def practise(self, lessons: Lessons) -> float:
        """Returns the last loss."""
        sequences = lessons.sequences()
        updates = int(np.clip(PASSES * lessons.inputs.acts.sum() / DECISIONS, *UPDATES))
        count = max(1, DECISIONS // len(self._is_taught) // sequences.shape[1])
        self._copy.load_state_dict(self._actor.state_dict())
        for rate in np.linspace(LEARNING_RATE, 0, updates, endpoint=False).tolist():
            rows = sequences[self._rng.integers(len(sequences), size=count)]
            metrics = self._updater.step(_Minibatch(lessons, rows, self._actor.device), policy=rate)
        self._actor.load_state_dict(self._copy.state_dict())
        return float(metrics["loss"])

    def _losses(self, lessons: Lessons) -> Losses:
        inputs = lessons.inputs
        output, _ = self._copy(inputs, lessons.state, lessons.noise)
        counted = inputs.acts & self._is_taught
        loss = live_mean(self._copy.head.imitation_loss(output.commit, inputs.masks, lessons.labels), counted)
        return Losses({"policy": loss}, {"loss": loss}, counted)
