"""What random play shows of a task: how it moves, how hard it falls, and whether its agents are one body."""

import itertools
from dataclasses import dataclass

import numpy as np

from marl.config.settings import Config
from marl.envs.batched import BatchOptions
from marl.envs.spec import EnvSpec
from marl.envs.survey import SEED, Moment, opened, random_play

EPISODES = 4  # that are begun, unless one ends without a fall
MOST_STEPS = 120  # of each
FEWEST_STEPS = 30  # in an episode that says anything of motion
SHORT = 100  # steps, in an episode that needs a decision on every one
SMOOTH = 0.5  # the correlation of a typical observed value with its next
FAST = 50  # frames a second
BRIEF = range(20, 51)  # steps, in an episode that shows momentum and yet needs little foresight
# A softened penalty is still worse than so many ordinary steps, or it would pay to fall, and than so many deviations.
ORDINARY_STEPS = 33
LARGE_STEPS = 10
DWARFS = 10  # a fall's penalty is at least so many times that
SOFTEST = 1 / 16  # of that penalty. With much less, walkers go on falling.
IN_COMMON = 0.25  # the share of what a limb observes that every other limb observes too


@dataclass(frozen=True)
class Motion:
    is_fine_grained: bool = False  # its steps are short, and change little
    softened_fall: float | None = None  # a floor for its rewards, if its episodes end on a penalty that dwarfs the rest
    is_brief_steering: bool = False  # in short episodes, things move with momentum, and every step is paid
    is_one_body: bool = False  # in long episodes, the agents feel much the same motion, and get one reward


def motion_of(spec: EnvSpec, config: Config) -> Motion:
    episodes = _random_episodes(spec, config)
    floor = _softened_fall(episodes)
    if floor is None and _is_brief_steering(episodes[0]):
        return Motion(is_brief_steering=True)
    if spec.layout.heads or min(map(len, episodes)) < FEWEST_STEPS:
        return Motion()
    could_be_long = floor is not None or len(episodes[0]) > SHORT
    is_fast = spec.fps >= FAST and spec.observation_layout.is_flat
    return Motion(
        is_fine_grained=could_be_long and is_fast and _is_smooth(episodes[0]),
        softened_fall=floor,
        is_one_body=len(spec.agents) > 1 and len(episodes[0]) > SHORT and _is_one_body(episodes[0]),
    )


def _random_episodes(spec: EnvSpec, config: Config) -> list[list[Moment]]:
    """They need not have ended."""
    episodes: list[list[Moment]] = []
    with opened(config.environments[0], BatchOptions.like(spec, episode_limit=config.episode_limit)) as env:
        for seed in range(SEED, SEED + EPISODES):
            episodes.append([])
            for moment in itertools.islice(random_play(env, seed), MOST_STEPS):
                episodes[-1].append(moment)
                if moment.ended:
                    break
            if episodes[-1][-1].ended and _softened_fall(episodes) is None:
                break
    return episodes


def _is_smooth(moments: list[Moment]) -> bool:
    persistence = _persistence(_observed(moments))
    return bool(persistence.size and np.median(persistence) > SMOOTH)


def _is_brief_steering(moments: list[Moment]) -> bool:
    """With momentum, a position's change foretells its next change. Not every observed value is a position."""
    if len(moments) not in BRIEF or not all(moment.rewards.any() for moment in moments):
        return False
    persistence = _persistence(np.diff(_observed(moments), axis=0))
    return bool(persistence.size and np.quantile(persistence, 0.75) > SMOOTH)


def _is_one_body(moments: list[Moment]) -> bool:
    """Limbs may list the same values in different places."""
    if any(np.ptp(moment.rewards) for moment in moments):
        return False
    observed = _observed(moments).reshape(len(moments), len(moments[0].rewards), -1)  # [step, agent, value]
    first, *others = ({series.tobytes() for series in own.T if np.ptp(series)} for own in observed.swapaxes(0, 1))
    return len(first.intersection(*others)) > IN_COMMON * len(first)


def _observed(moments: list[Moment]) -> np.ndarray:
    """[step, value]"""
    return np.array([moment.observations[0].ravel() for moment in moments], float)


def _persistence(values: np.ndarray) -> np.ndarray:
    """For each column of [step, value] that varies: its correlation with itself a step later."""
    values = values[:, values.std(0) > 0]
    values = (values - values.mean(0)) / values.std(0)
    return (values[1:] * values[:-1]).mean(0)


def _softened_fall(episodes: list[list[Moment]]) -> float | None:
    moments = [moment for episode in episodes for moment in episode]
    finals = [float(moment.rewards.min()) for moment in moments if moment.ended]
    ordinary = np.array([reward for moment in moments if not moment.ended for reward in moment.rewards[moment.acted]])
    if not (finals and ordinary.any()):
        return None
    floor = ORDINARY_STEPS * min(ordinary.mean(), 0) - LARGE_STEPS * ordinary.std()
    if not max(finals) < DWARFS * floor < 0:
        return None
    return float(f"{min(floor, SOFTEST * max(finals)):.2g}")
