"""The one interface behind which every environment sits."""

import numbers
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from gymnasium import spaces

from marl.batches import Array, Batch, as_type, in_numpy, library_of
from marl.envs.figures import Figures
from marl.envs.spec import EnvSpec, Observation, reading_of
from marl.envs.streams import Streams
from marl.envs.walker_metrics import WalkerMetrics
from marl.errors import RunError, UsageError
from marl.seeds import derive_seed


@dataclass(frozen=True)
class BatchOptions:
    copies: int = 1
    seed: int = 0
    episode_limit: int | None = None  # truncate an episode that lasts this many steps
    draw: bool = False  # frames will be asked for
    positions: bool = False  # fill Observation.positions
    state: bool = False  # fill Observation.global_state
    encoder: str = "mlp"  # which decides the form of observations: see EnvSpec.read_by
    agents: str = "auto"  # as --env-agents
    has_turns: bool = False  # it is already known that agents wait
    float64: bool | None = None  # as in EnvSpec; None goes by the spaces' bounds
    packs_choices: bool = True  # as in EnvSpec
    reads_claims: bool = True  # or else they are flattened, as any other key is
    device: Any = None  # a GPU that is offered to a VectorEnv

    @classmethod
    def like(cls, spec: EnvSpec, **rest: Any) -> "BatchOptions":
        """For a batch that shows its agents what `spec` promises."""
        shown: dict[str, Any] = {"positions": spec.position_size > 0, "state": spec.state_size > 0}
        shown |= {"encoder": spec.encoder, "has_turns": spec.has_turns}
        shown |= {"float64": spec.float64, "packs_choices": spec.packs_choices, "reads_claims": spec.has_claims}
        return cls(**shown | rest, agents=reading_of(spec.agents))


def whole_number(name: str, value: object, least: int, most: int | None = None) -> int:
    """An argument, checked."""
    if isinstance(value, int | np.integer) and not isinstance(value, bool) and least <= value <= (most or value):
        return int(value)
    limits = f"of at least {least}" if most is None else f"from {least} to {most}"
    raise UsageError(f"{name} must be a whole number {limits}, not {value!r}.")


def fraction(name: str, value: object) -> float:
    if isinstance(value, numbers.Real) and not isinstance(value, bool) and 0 <= float(value) <= 1:
        return float(value)
    raise UsageError(f"{name} must be a number from 0 to 1, not {value!r}.")


def switch(name: str, value: object) -> bool:
    if isinstance(value, bool | np.bool_):
        return bool(value)
    raise UsageError(f"{name} must be true or false, not {value!r}.")


@dataclass
class TimeStep(Batch):
    """What one step led to, before any reset."""

    observation: Observation
    rewards: Array  # [copy, agent], zero for an agent that was absent, unless there are turns
    terminated: Array  # [copy, agent]
    truncated: Array  # [copy, agent], never together with terminated
    ended: Array = None  # [copy]; unless the environment says, an episode is over when no agent is left
    costs: Array = None  # [copy, agent, cost], which a collector adds under --cost-limit


@dataclass(frozen=True)
class Step:
    """What `reset` and `step` return."""

    observations: np.ndarray  # [copy, agent, feature]: what to act on; a new episode's first where ended
    rewards: np.ndarray  # [copy, agent]
    terminated: np.ndarray  # [copy, agent]
    truncated: np.ndarray  # [copy, agent]
    final_observations: np.ndarray  # [copy, agent, feature]: what the step led to, before any reset
    ended: np.ndarray  # [copy]: the episode is over, and the copy has been reset
    alive: np.ndarray  # [copy, agent]: who acts next
    action_masks: np.ndarray  # [copy, agent, head, choice]
    waiting: np.ndarray  # [copy, agent]: who is there, and can be paid, but does not act next


class BatchedEnv(ABC):
    """Copies of an environment. `reset` and `step` are for users; collectors use `begin` and `advance`.

    A subclass writes `_begin`, `_advance`, `_state_arrays` and, if it can draw, `render`. Under a `DeviceEnv` its
    arrays are tensors, and `copies` is the slice of them all: so a built-in one keeps to fixed shapes, and to `xp`.
    """

    masks_in_infos = False  # found out by the first `begin`
    may_be_empty = False  # it says when an episode has ended, and until then may have no agent
    reuses_names = False  # an agent can be terminated and alive: a newcomer has taken its name at once
    lockstep = False  # a copy that is left out of a step moves on all the same, so it must `begin` before its next
    draws_poses = False  # it has `pose` and `painter`
    draws_traces = False  # its painter also takes the trace of the step that led to a pose
    skips_unchosen = False  # on a device, it leaves alone the copies that are not chosen
    is_coarse = False  # exploring actions may be rounded to sixteenths, which keeps the recordings of a fast one small
    notes_figures = False  # set by whoever will ask for them on every step
    fixed_seed: int | None = None  # for every episode, in place of each copy's own sequence
    device: Any = None  # if it is set, its observations are tensors there
    blank: Observation | None = None  # on a device, of every copy

    def __init__(self, spec: EnvSpec, options: BatchOptions) -> None:
        float64 = (spec.float64 if options.float64 is None else options.float64) and options.encoder != "own"
        self.declared = spec  # with the dtypes and bounds of its observations
        spec = replace(spec, has_claims=spec.has_claims and options.reads_claims)
        self.spec = replace(spec, float64=float64, packs_choices=options.packs_choices).read_by(options.encoder)
        self.copies = options.copies
        self.everyone = np.arange(self.copies)
        self._episode_limit = options.episode_limit
        self._lengths = np.zeros(self.copies, np.int64)
        self._alive = np.zeros((self.copies, len(spec.agents)), bool)
        self._waiting = np.zeros_like(self._alive)
        self._begun = False
        self.episode_seeds = np.zeros(self.copies, np.int64)  # of the episodes in progress
        self._seed_streams = Streams(self.copies)
        self.seed(options.seed)

    @property
    def xp(self) -> Any:
        """numpy or torch."""
        return library_of(self._lengths)

    def _range(self, count: int) -> Array:
        return self.xp.arange(count, device=self._lengths.device)

    def _blank(self, copies: int) -> Observation:
        return self.spec.blank(copies) if self.blank is None else self.blank.map(self.xp.zeros_like)

    @abstractmethod
    def _begin(self, copies: np.ndarray, seeds: np.ndarray) -> Observation:
        """Start an episode in each of `copies`."""

    @abstractmethod
    def _advance(self, copies: np.ndarray, actions: np.ndarray) -> TimeStep:
        """Step each of `copies` once. The arrays returned must be the caller's to keep."""

    def render(self, copy: int = 0) -> np.ndarray | None:
        """One copy as a [height, width, 3] uint8 picture, or None if the environment cannot draw."""
        return None

    def pose(self, copy: int) -> np.ndarray:
        """One row: all that changes, within an episode, of what `render` would draw."""
        raise NotImplementedError

    def painter(self, copy: int) -> Callable[..., np.ndarray]:
        """Draws the poses of that copy's present episode, at any time and in any process."""
        raise NotImplementedError

    def infos(self, copy: int) -> Mapping:
        """What the environment said of each agent on one copy's last step."""
        return {name: values.item() for name, values in self.figures(np.array([copy])).items()}

    def figures(self, copies: np.ndarray) -> Figures:
        """The numbers in the infos of the `copies` that have just stepped. Set `notes_figures` before that step."""
        return {}

    def own_observation(self, copy: int, seat: int, seen: Observation) -> Any:
        """An agent's latest, as a member of its space. `seen` has every copy's."""
        flat = self.spec.observation_layout.flat([leaf[copy, None] for leaf in seen.leaves])[0, seat]
        return spaces.unflatten(self.spec.observation_spaces[seat], flat[: self.spec.observation_sizes[seat]].copy())

    def walker_metrics(self, copy: int) -> WalkerMetrics | None:
        """For walkers only."""
        return None

    def bargain(self, copy: int) -> dict[str, Any] | None:
        """For bargaining only: the frontier, each side's offers and the result, as utilities."""
        return None

    def takes_on(self, opponent: Any) -> bool:
        """Whether it plays such an opponent itself, since that can do more than any action says."""
        return False

    def hand_over(self, copy: int, seat: int, opponent: Any) -> None:
        """For the episode that has just begun, in which that seat's actions are then ignored."""
        raise NotImplementedError

    def close(self) -> None:  # noqa: B027
        """Release whatever the environment holds."""

    def seed(self, seed: int, first: int = 0) -> None:
        """Give each copy its own sequence of episode seeds, as if the copies were numbered from `first`."""
        seeds = [derive_seed(seed, first + copy) for copy in range(self.copies)]
        self._seed_streams.seed(self.everyone, np.array(seeds))

    def begin(self, copies: np.ndarray) -> Observation:
        seeds = (self._seed_streams.uniform(copies, 1)[:, 0] * 2**31).astype(np.int64)
        if self.fixed_seed is not None:
            seeds[:] = self.fixed_seed
        self.episode_seeds[copies] = seeds
        seen = self._begin(copies, seeds)
        self._lengths[copies] = 0
        self._alive[copies] = seen.alive
        self._waiting[copies] = seen.waiting
        self._require_finite(copies, seen)
        self.spec.require_safe_fallbacks(seen)
        self._begun = True
        if not (self.may_be_empty or seen.alive.any(1).all()):
            raise UsageError("The environment has no agents after a reset. Set self.agents in reset().")
        return seen

    def advance(self, copies: np.ndarray, actions: np.ndarray) -> TimeStep:
        """Step `copies` with flat actions [copy, agent, action]. A copy that ends waits for `begin`."""
        timestep = self._advance(copies, actions)
        self._lengths[copies] += 1
        self.settle(timestep, self._alive.take(copies, 0), self._lengths.take(copies))
        self._alive[copies] = timestep.observation.alive
        self._waiting[copies] = timestep.observation.waiting
        self._require_finite(copies, timestep.observation, reward=timestep.rewards)
        self.spec.require_safe_fallbacks(timestep.observation)
        return timestep

    def settle(self, timestep: TimeStep, present: Array, lengths: Array) -> None:
        """Apply the rules that hold in every environment, in numpy or in torch: who is paid, and how episodes end.

        `present` [copy, agent] were there before the step, and `lengths` [copy] count it.
        """
        seen = timestep.observation
        if timestep.ended is None:
            timestep.ended = ~seen.alive.any(1)
        if self._episode_limit is not None:
            too_long = lengths >= self._episode_limit
            timestep.ended = timestep.ended | too_long
            timestep.truncated = timestep.truncated | too_long[:, None]
            seen.alive = seen.alive & ~too_long[:, None]
        if not self.spec.has_turns:  # with turns, an agent can be paid before its first
            timestep.rewards = self.xp.where(present, timestep.rewards, 0)
        timestep.rewards = as_type(timestep.rewards, "float32")
        timestep.terminated = timestep.terminated & present
        timestep.truncated = timestep.truncated & present & ~timestep.terminated

    def reset(self) -> Step:
        """Start a new episode in every copy."""
        seen = self.begin(self.everyone)
        nobody = np.zeros_like(seen.alive)
        return self._as_step(seen, TimeStep(seen, nobody.astype(np.float32), nobody, nobody.copy(), nobody.any(1)))

    def step(self, actions: np.ndarray) -> Step:
        """Step every copy with flat actions [copy, agent, action], and reset those that end."""
        timestep = self.advance(self.everyone, self.checked(actions))
        seen = timestep.observation.copy()
        ended = np.flatnonzero(timestep.ended)
        if len(ended):
            seen[ended] = self.begin(ended)
        return self._as_step(seen, timestep)

    def state_dict(self) -> dict[str, np.ndarray]:
        """Everything that decides what happens next. Only built-in environments have this."""
        return {name: array.copy() for name, array in self._all_state().items()}

    def load_state_dict(self, state: Mapping[str, np.ndarray]) -> None:
        own = self._all_state()
        for name, array in own.items():
            if name not in state or np.shape(state[name]) != array.shape:
                raise UsageError(f"That state is from another environment or number of copies: {name} does not fit.")
        for name, array in own.items():
            array[:] = state[name]
        self._begun = True

    def _all_state(self) -> dict[str, np.ndarray]:
        episodes = {"lengths": self._lengths, "alive": self._alive, "seeds": self._seed_streams.counters}
        return episodes | self._state_arrays()

    def _state_arrays(self) -> dict[str, np.ndarray]:
        """The arrays, themselves, that hold a subclass's state."""
        raise NotImplementedError(f"{type(self).__name__} needs _state_arrays, so that checkpoints can hold it.")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        self.close()

    def checked(self, actions: np.ndarray) -> np.ndarray:
        """A user's actions, once they are known to fit. Box values out of bounds are clipped later."""
        layout = self.spec.layout
        actions = np.asarray(actions, np.float32)
        shape = (*self._alive.shape, layout.flat_width)
        if not self._begun:
            raise UsageError("Call reset() before step().")
        if actions.shape != shape:
            raise UsageError(f"Actions must have the shape [copy, agent, action] = {shape}, not {actions.shape}.")
        wrong = ~np.isfinite(actions)
        if layout.heads:
            wrong |= layout.is_discrete & (actions != np.rint(actions).clip(layout.low, layout.high))
        if wrong.any() and len(found := np.argwhere(wrong & (self._alive > self._waiting)[..., None])):
            copy, agent, _ = found[0]
            raise UsageError(
                f"The action {actions[copy, agent].tolist()} of {self.spec.agents[agent]} in copy {copy} "
                f"is not in {self.spec.action_spaces[agent]}."
            )
        return actions

    def _require_finite(self, copies: np.ndarray, seen: Observation, **more: np.ndarray) -> None:
        leaves = seen.leaves
        if self.device is not None:  # they are fetched only to say what is wrong
            leaves = in_numpy([each for each in leaves if not each.isfinite().all()])
        arrays = [("observation", leaf) for leaf in leaves]
        for name, values in (*arrays, ("position", seen.positions), ("state", seen.global_state), *more.items()):
            if values.size and values.dtype.kind == "f" and np.count_nonzero(np.isfinite(values)) < values.size:
                where = tuple(np.argwhere(~np.isfinite(values))[0])
                whose = "" if name == "state" else f" of {self.spec.agents[where[1]]}"
                raise RunError(
                    f"The environment gave {values[where]} in the {name}{whose}, "
                    f"on step {self._lengths[copies[where[0]]]} of an episode."
                )

    def _as_step(self, seen: Observation, timestep: TimeStep) -> Step:
        flat = self.spec.observation_layout.flat
        return Step(
            observations=flat(seen.leaves),
            rewards=timestep.rewards,
            terminated=timestep.terminated,
            truncated=timestep.truncated,
            final_observations=flat(timestep.observation.leaves),
            ended=timestep.ended,
            alive=seen.acts,
            action_masks=self.spec.layout.padded(seen.masks),
            waiting=seen.alive & seen.waiting,
        )
