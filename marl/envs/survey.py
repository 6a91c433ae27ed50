"""Learns an environment's habits from a little random play, since its spaces do not show them."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from marl.batches import in_numpy
from marl.config.settings import Environment
from marl.envs.batched import BatchedEnv, BatchOptions
from marl.envs.claims import random_options
from marl.envs.registry import build
from marl.envs.spaces import is_narrow
from marl.envs.spec import EnvSpec, Observation
from marl.errors import in_one_line
from marl.seeds import seeded_globals

FEW_STEPS = 10  # the fewest that a survey looks at
STEPS = 100  # the most
# One seed is replayed many times, since an instance may change only now and then.
MOST_REPLAYS = 20
REPLAYED_STEPS = 500
SEED = 1
OTHER_SEED = 2
# Two instances have hung if they take so many seconds, and so many times as long as one took alone.
PATIENCE_SECONDS = 5
PATIENCE_FACTOR = 10
DISTURBED = "they disturb each other"
ROUNDING_IN_FLOAT64 = 1e-12  # a value that moves by less than this share of itself is constant
WHOLE_IN_FLOAT32 = 2**24  # beyond this, it cannot even count


@dataclass(frozen=True)
class Moment:
    """One step of an environment's only copy."""

    observations: tuple[np.ndarray, ...]  # the leaves that were acted on
    rewards: np.ndarray  # [agent]
    ended: bool
    acted: np.ndarray  # [agent] bool
    seconds: float = 0.0  # that the step took


def random_play(env: BatchedEnv, seed: int) -> Iterator[Moment]:
    """Yield the steps of random play without end. Other play in between cannot change its random numbers."""
    rng = np.random.default_rng(seed)
    env.seed(seed)
    seen: Observation | None = None
    while True:
        with seeded_globals(int(rng.integers(2**32))):
            seen = seen or env.begin(env.everyone)
            actions = _random_actions(env.spec, seen, rng)
            start = time.perf_counter()
            timestep = env.advance(env.everyone, actions)
            seconds = time.perf_counter() - start
        ended = bool(timestep.ended[0])
        yield Moment(in_numpy(seen.leaves), timestep.rewards[0], ended, seen.acts[0], seconds)
        seen = None if ended else timestep.observation


def _random_actions(spec: EnvSpec, seen: Observation, rng: np.random.Generator) -> np.ndarray:
    """An environment with claims may count on there being no clash."""
    if not spec.has_claims:
        return spec.layout.at_random(seen.masks, rng)
    claims = seen.leaves[spec.observation_layout.first_table]
    allowed = seen.masks[:, :, 0] & seen.alive[..., None]
    return np.array([random_options(*copy, rng) for copy in zip(claims, allowed, strict=True)], np.float32)[..., None]


def opened(environment: Environment, options: BatchOptions) -> BatchedEnv:
    """Make one copy, with the global generators seeded so that it comes out the same each time."""
    with seeded_globals(SEED):
        return build(*environment, replace(options, copies=1))


def first_steps(env: BatchedEnv, seed: int = SEED, least: int = 1, beside: BatchedEnv | None = None) -> list[Moment]:
    """Play whole episodes until there are `least` steps, but at most STEPS. Another instance may step `beside` it."""
    others = None if beside is None else random_play(beside, OTHER_SEED)
    moments: list[Moment] = []
    for moment in random_play(env, seed):
        moments.append(moment)
        if others is not None:
            next(others)
        if (moment.ended and len(moments) >= least) or len(moments) == STEPS:
            break
    return moments


def are_alike(first: list[Moment], second: list[Moment]) -> bool:
    def arrays(moments: list[Moment]) -> list[np.ndarray]:
        return [array for moment in moments for array in (*moment.observations, moment.rewards)]

    return len(first) == len(second) and all(map(np.array_equal, arrays(first), arrays(second)))


def follows_seeds(environment: Environment, options: BatchOptions) -> bool:
    """Whether the seed decides an episode. If not, a counter or a generator inside the instance may."""
    with opened(environment, options) as env:
        first = first_steps(env)
        replays = min(MOST_REPLAYS, REPLAYED_STEPS // len(first))
        if not all(are_alike(first, first_steps(env)) for _ in range(replays)):
            return False
        return not are_alike(first, first_steps(env, OTHER_SEED))


def needs_float64(moments: list[Moment]) -> bool:
    """Whether float32 would blur how some value moves, as it does a timestamp's. It must have been read as float64."""
    values = np.concatenate([moment.observations[0] for moment in moments])  # [step, agent, feature]
    if values.dtype != np.float64 or not values.size:
        return False
    values = np.ma.masked_equal(values.reshape(len(values), -1), 0)  # absent agents, and padding
    size = np.abs(values).max(0)
    spread = values.std(0)
    is_blurred = (spread > ROUNDING_IN_FLOAT64 * size) & (values != values.astype(np.float32)).any(0)
    # A large value may hold still in so short a time, and move later.
    return bool((is_narrow(spread, size) & (is_blurred | (size > WHOLE_IN_FLOAT32))).filled(False).any())


def shows_twins(moments: list[Moment], groups: np.ndarray) -> bool:
    """Whether two agents of one group ever act on the same observation. `groups` [agent] numbers those."""
    for moment in moments:
        seats = np.flatnonzero(moment.acted)
        views = {(groups[seat], *(leaf[0, seat].tobytes() for leaf in moment.observations)) for seat in seats}
        if len(views) < len(seats):
            return True
    return False


@dataclass(frozen=True)
class Habits:
    moments: list[Moment]  # the first steps of a new instance
    has_turns: bool
    is_vectorised: bool  # one instance holds all the copies
    repeats: bool  # another new instance plays the same steps
    crowding: str  # what goes wrong with two instances in one process, if anything does

    @property
    def step_seconds(self) -> float:
        """Of the quicker steps, which other work on the machine disturbs least."""
        return float(np.quantile([moment.seconds for moment in self.moments], 0.25))


def survey(environment: Environment, options: BatchOptions, try_two: bool) -> Habits:
    start = time.monotonic()
    with opened(environment, options) as env:
        moments = first_steps(env, least=FEW_STEPS)
        habits = Habits(moments, env.spec.has_turns, env.lockstep, repeats=False, crowding="")
    seconds = PATIENCE_SECONDS + PATIENCE_FACTOR * (time.monotonic() - start)

    def alone(least: int) -> list[Moment]:
        with opened(environment, options) as env:
            return first_steps(env, least=least)

    def in_company(least: int) -> list[Moment]:
        with _within(seconds), opened(environment, options) as env, opened(environment, options) as other:
            return first_steps(env, least=least, beside=other)

    if not try_two:
        return replace(habits, repeats=are_alike(moments, alone(FEW_STEPS)))
    try:
        if are_alike(moments, in_company(FEW_STEPS)):
            return replace(habits, repeats=True)
    except _Hung:
        return replace(habits, crowding="they hang")
    except Exception as error:  # one instance alone worked, so the second is the cause
        return replace(habits, crowding=in_one_line(error.__cause__ or error))

    # The cause may be an unseeded generator. That could repeat a few steps by chance, but hardly many, twice over.
    repeats = are_alike(moments, alone(FEW_STEPS))
    if repeats:
        longer = alone(STEPS)
        repeats = all(are_alike(longer, alone(STEPS)) for _ in range(2))
    return replace(habits, repeats=repeats, crowding=DISTURBED if repeats else "")


class _Hung(BaseException):
    """Raised when time is up. It is not an Exception, which a loop that retries a connection would swallow."""


@contextlib.contextmanager
def _within(seconds: float) -> Iterator[None]:
    """Raise _Hung after so many seconds. This works only in the main thread of a Unix process."""
    if not hasattr(signal, "setitimer") or threading.current_thread() is not threading.main_thread():
        yield
        return

    def give_up(*_: object) -> None:
        raise _Hung

    handler = signal.signal(signal.SIGALRM, give_up)
    timer = signal.setitimer(signal.ITIMER_REAL, seconds, seconds)  # again and again, since closing may hang too
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, *timer)
        signal.signal(signal.SIGALRM, signal.SIG_DFL if handler is None else handler)
