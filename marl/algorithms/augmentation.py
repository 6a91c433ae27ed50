"""Random shifts of the pictures in a batch from replay.

Kostrikov et al. (2021), Image augmentation is all you need, arXiv:2004.13649
"""

from dataclasses import replace

import numpy as np

from marl.batches import Array, as_tensors
from marl.nn import ActorInput
from marl.rollout.transitions import Transitions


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
    """A sequence moves as one, so that what seems to move in it really does."""

    def draw(rows: int) -> np.ndarray:
        return rng.integers(-most, most + 1, (rows, batch.actions.shape[1], 2))

    by_sequence = None if batch.burn_in is None else draw(batch.burn_in.sequences)

    def moved(inputs: ActorInput) -> ActorInput:
        rows = len(inputs.alive)
        offsets = draw(rows) if by_sequence is None else np.tile(by_sequence, (rows // len(by_sequence), 1, 1))
        return replace(inputs, leaves=(inputs.leaves[0], *(shifted(each, offsets) for each in inputs.leaves[1:])))

    burn_in = batch.burn_in and replace(batch.burn_in, inputs=moved(batch.burn_in.inputs))
    return replace(batch, inputs=moved(batch.inputs), next_inputs=moved(batch.next_inputs), burn_in=burn_in)
