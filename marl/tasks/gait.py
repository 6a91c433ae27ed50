"""Functions for `observation_bonus` on the walkers. Saved configs name them, so their values stay.

They take arrays or tensors.
"""

from marl.batches import Array, library_of
from marl.tasks.walker.constants import LOAD_LENGTH_PER_WALKER, WALKER_SPACING

# Indices into an observation.
SPEED = 2
HIPS = [4, 9]
KNEES = [6, 11]
LOAD_AHEAD = 28

# The sizes of an observation.
ALONE = 24
UNDER_A_LOAD = 31

LEEWAY = 0.2  # in load lengths


def good_form(observations: Array) -> Array:
    """Return a bonus [copy, walker] for running fast, upright and in place under the load.

    It is zero for observations that are not a walker's.
    """
    return _form(observations, for_speed=0.7, for_upright=1.0, for_splits=0.0)


def running_form(observations: Array) -> Array:
    """Like `good_form`, but it charges a slow walker for shuffling along in the splits."""
    return _form(observations, for_speed=1.0, for_upright=0.5, for_splits=-1.0)


def _form(observations: Array, for_speed: float, for_upright: float, for_splits: float) -> Array:
    if observations.shape[2] not in (ALONE, UNDER_A_LOAD):
        return 0 * observations[..., 0]
    speed = observations[..., SPEED]  # 0.12 for each m/s
    pace = speed.clip(0)
    # Its own speed tells a walker more about its gait than the load's does. The cube keeps it from settling.
    running = 3 * speed * (for_speed + 4 * pace**2)
    splits = (observations[..., HIPS[0]] - observations[..., HIPS[1]]) ** 2
    posture = for_upright * _upright(observations) + for_splits * splits
    return running * _in_place(observations) + posture * (1.5 - 2 * pace).clip(0, 1)


def _in_place(observations: Array) -> Array | float:
    """Score from 0 to 1 how near each walker is to its place.

    Speed alone would pay it to run out from under the load.
    """
    _, walkers, size = observations.shape
    if size == ALONE:
        return 1.0
    seats = library_of(observations).arange(walkers, device=observations.device)
    places = ((walkers - 1) / 2 - seats) * WALKER_SPACING / (LOAD_LENGTH_PER_WALKER * walkers)
    return (1 - ((observations[..., LOAD_AHEAD] - places) / LEEWAY) ** 2).clip(0)


def _upright(observations: Array) -> Array:
    """Score up to 0.9 for no knee folded and no thigh raised. Without it, walkers learn to scoot along in a crouch."""
    xp = library_of(observations)
    hips, knees = ([observations[..., i] for i in pair] for pair in (HIPS, KNEES))
    straightness = ((xp.minimum(*knees) + 0.6) / 0.8).clip(0, 1)
    raised = (xp.maximum(*hips) - 0.7).clip(0) / 0.4
    return 0.4 * straightness + 0.5 * (1 - raised)
