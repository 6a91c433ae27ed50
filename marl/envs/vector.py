"""A user's own batched environment: the class to derive from, and its adapter."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import spaces

from marl.batches import Array, as_tensors
from marl.envs.actions import mask_in, to_native
from marl.envs.batched import BatchOptions, TimeStep
from marl.envs.figures import Figures, FigureSheet
from marl.envs.foreign import NO_POSITIONS, ForeignEnv, checked_infos, declared_spec
from marl.envs.outcomes import EVERYONE, no_choice, not_exiting, require_agents
from marl.envs.spec import Observation
from marl.errors import UsageError, in_one_line

PRESENT = "__present__"  # in infos: who acts next


class VectorEnv(ABC):
    """Many copies that step in one call, in numpy or torch. It is a ParallelEnv whose values are [copy, ...]."""

    possible_agents: Sequence[Any]  # read after `setup`
    metadata: Mapping[str, Any] = {}
    device: Any = None  # if it is set, actions come as tensors there

    @abstractmethod
    def setup(self, copies: int) -> None:
        """Prepare this many copies. It is called once, before anything else."""

    @abstractmethod
    def observation_space(self, agent: Any) -> spaces.Space:
        """Return the agent's observation space in one copy."""

    @abstractmethod
    def action_space(self, agent: Any) -> spaces.Space:
        """Return the agent's action space in one copy."""

    @abstractmethod
    def reset(self, copies: np.ndarray, seeds: np.ndarray) -> tuple[Any, Mapping]:
        """Start an episode in the copies with these numbers. Returns the observations and infos of every copy."""

    @abstractmethod
    def step(self, actions: dict[Any, Any]) -> tuple[Any, Any, Any, Any, Mapping]:
        """Step every copy, and return its observations, rewards, terminations, truncations and infos.

        A copy whose episode ends is reset before its next step.
        """

    def render(self, copy: int) -> np.ndarray | None:
        """Return a picture of one copy, [height, width, 3], or None."""
        return None

    def state(self) -> Any:
        """Return the global state, [copy, feature], for --use-state."""
        raise NotImplementedError(f"{type(self).__name__} has no state()")

    def close(self) -> None:  # noqa: B027
        """Release whatever it holds."""


class VectorAdapter(ForeignEnv):
    """A copy that is not asked to step is given idle actions, and is reset whenever that ends its episode."""

    lockstep = may_be_empty = True

    def __init__(self, env: VectorEnv, options: BatchOptions) -> None:
        with not_exiting("setup()"):
            env.setup(options.copies)
        if not len(getattr(env, "possible_agents", ())):
            raise UsageError(f"{type(env).__name__} must list its possible_agents, by the end of setup().")
        self._env = env
        self._agents = list(env.possible_agents)
        super().__init__(declared_spec(env), options)
        self._seeds = np.zeros(self.copies, np.int64)
        self._gone = np.ones(self._alive.shape, bool)  # as the environment has flagged them
        self._over = np.ones(self.copies, bool)
        self._masks = self.spec.blank(self.copies).masks
        self._infos: Mapping = {}
        is_there = str(env.device).partition(":")[0] == getattr(options.device, "type", None)
        if is_there and not options.float64 and None not in self.spec.observation_layout.row_shapes:
            self.device = options.device
        if options.positions or options.state:
            self._measure(options)

    def _measure(self, options: BatchOptions) -> None:
        info = self._reset(self.everyone)[1].get(self._agents[0])
        if options.positions:
            if not isinstance(info, Mapping) or info.get("position") is None:
                raise UsageError(NO_POSITIONS)
            self.spec = replace(self.spec, position_size=info["position"].size // self.copies)
        if options.state:
            self.spec = replace(self.spec, state_size=self._state().shape[1])

    def _begin(self, copies: np.ndarray, seeds: np.ndarray) -> Observation:
        self._seeds[copies] = seeds
        seen = self._read(*self._reset(copies), present=~self._gone, asked=copies)
        self._masks[copies] = seen.masks[copies]
        return seen[copies]

    def _advance(self, copies: np.ndarray, actions: np.ndarray) -> TimeStep:
        others = np.delete(self.everyone, copies)
        if (self._alive[others].any(1) & (self._lengths[others] > 0)).any():
            raise UsageError(
                "Under --action-repeat a copy waits for the others when an agent leaves or a mask forbids its action, "
                f"and the copies of {type(self._env).__name__} can only step together. Use --action-repeat 1."
            )
        if len(over := np.flatnonzero(self._over)):
            self._begin(over, self._seeds[over])
        present = ~self._gone
        flat = self._idle_actions()
        flat[copies] = np.where(present[copies, :, None], actions, flat[copies])
        observations, rewards, (terminated, truncated, all_over), self._infos = self._step(flat)
        if (stated := self._presence(self._infos)) is None:
            self._gone |= terminated | truncated
            self._over[:] = self._gone.all(1)
        else:
            self._gone = ~stated | all_over
            self._over = all_over.all(1)
            terminated |= (truncated & ~self._gone) | (~stated & ~truncated)  # replaced, or gone without a word
        seen = self._read(observations, self._infos, present | ~self._gone, asked=copies)
        self._masks = seen.masks
        return TimeStep(seen, rewards, terminated, truncated, self._over)[copies]

    def _idle_actions(self) -> np.ndarray:
        """Return flat actions with the middle of each range, and the first choice that is allowed."""
        layout = self.spec.layout
        shape = self._gone.shape
        choices = self._masks.reshape(*shape, layout.width - layout.continuous)
        return layout.to_flat(np.concatenate([np.zeros((*shape, layout.continuous)), choices], -1))

    def _reset(self, copies: np.ndarray) -> tuple[Any, Mapping]:
        with not_exiting("reset()"):
            result = self._fetched(self._env.reset(copies.copy(), self._seeds[copies]))
        if not (isinstance(result, tuple) and len(result) == 2):
            raise UsageError("The environment's reset() must return (observations, infos).")
        stated = self._presence(infos := checked_infos(result[1], "reset()"))
        self._gone[copies] = False if stated is None else ~stated[copies]
        self._over[copies] = False
        return result[0], infos

    def _fetched(self, result: Any) -> Any:
        """Convert a result to numpy, except for observations that can stay on their GPU."""
        stays = self.device is not None and isinstance(result, tuple)
        return result[:1] + _in_numpy(result[1:]) if stays else _in_numpy(result)

    def _presence(self, infos: Mapping) -> np.ndarray | None:
        """Return who is present, [copy, agent], if the environment's infos say so, or else None."""
        return self._table(infos[PRESENT], f"infos[{PRESENT!r}]") != 0 if PRESENT in infos else None

    def _step(self, flat: np.ndarray) -> tuple[Any, np.ndarray, np.ndarray, Mapping]:
        pairs = enumerate(zip(self._agents, self.spec.action_spaces, strict=True))
        actions = {agent: to_native(space, flat[:, index]) for index, (agent, space) in pairs}
        with not_exiting("step()"):
            device = self._env.device
            result = self._fetched(self._env.step(actions if device is None else as_tensors(actions, device)))
        if not (isinstance(result, tuple) and len(result) == 5):
            raise UsageError("step() must return (observations, rewards, terminations, truncations, infos).")
        rewards = self._table(result[1], "rewards").astype(np.float32)
        return result[0], rewards, self._endings(*result[2:4]), checked_infos(result[4], "step()")

    def _endings(self, *flags: Any) -> np.ndarray:
        """Return terminated, truncated, and ended for all, each [copy, agent]. An agent's own flags come first."""
        own, shared = np.zeros((2, 2, *self._gone.shape), bool)
        for index, (given, what) in enumerate(zip(flags, ("terminations", "truncations"), strict=True)):
            if isinstance(given, Mapping) and EVERYONE in given:
                given = dict(given)
                shared[index] = self._table(given.pop(EVERYONE), what)
            own[index] = self._table(given, what)
        return np.concatenate([np.where(own.any(0), own, shared), shared.any(0, keepdims=True)])

    def _table(self, values: Any, what: str) -> np.ndarray:
        """Convert `values` to [copy, agent].

        They may be that already, [copy] for all agents, or a dict of [copy] by agent.
        """
        table = np.zeros(self._gone.shape)
        if isinstance(values, Mapping):
            require_agents(values, self._agents, what)
            for agent, own in values.items():
                table[:, self.spec.index(agent)] = self._columns(own, f"{what} of {agent}", 1)[:, 0]
        elif isinstance(values, np.ndarray) and values.shape == table.shape:
            table[:] = self._columns(values, what, len(self._agents))
        else:
            table[:] = self._columns(values, what, 1, f", {table.shape}, or be a dict by agent")
        return table

    def _columns(self, values: Any, what: str, width: int, or_else: str = "") -> np.ndarray:
        """Convert an array to [copy, width].

        A list is refused, since it could run over the copies or over the agents.
        """
        if type(values) is bool and width == 1:
            return np.full((self.copies, 1), values)
        is_array = isinstance(values, np.ndarray) and values.dtype.kind in "biuf"
        if is_array and values.shape[:1] == (self.copies,) and values.size == self.copies * width:
            return values.reshape(self.copies, width)
        shape = (self.copies, width) if width > 1 else (self.copies,)
        given = values.shape if is_array else f"a {type(values).__name__}"
        raise UsageError(f"The {what} must be an array with the shape {shape}{or_else}, not {given}.")

    def _read(self, observations: Any, infos: Mapping, present: np.ndarray, asked: np.ndarray) -> Observation:
        """Build the Observation of every copy. The rows of agents that are not `present` [copy, agent] are zero."""
        spec = self.spec
        seen = self.spec.blank(self.copies)
        seen.alive[:] = ~self._gone
        if self.device is not None:
            seen.leaves = (as_tensors(seen.leaves[0][:0], self.device).new_zeros(seen.leaves[0].shape),)
        if getattr(observations, "shape", ())[:2] == present.shape:
            observations = dict(zip(self._agents, observations.swapaxes(0, 1), strict=True))
        if not isinstance(observations, Mapping):
            raise UsageError(f"Observations must be a dict by agent, or an array whose shape starts {present.shape}.")
        method = getattr(self._env, "action_masks", None) if spec.layout.heads else None
        masks = self._by_agent(_in_numpy(method())) if callable(method) else {}
        for index, agent in enumerate(self._agents):
            try:
                self._write(seen.leaves, index, observations[agent])
            except (ValueError, TypeError, KeyError, IndexError) as error:
                problem = f"{type(error).__name__}: {error}" if agent in observations else "there is none"
                raise UsageError(f"The observation of {agent} does not fit its space: {problem}") from error
            info = infos[agent] if isinstance(infos.get(agent), Mapping) else {}
            if spec.position_size:
                seen.positions[:, index] = self._columns(
                    info.get("position"), f"positions of {agent}", spec.position_size
                )
            found = (mask_in(observations[agent]), mask_in(info), masks.get(agent))
            self.masks_in_infos |= found[0] is None and any(mask is not None for mask in found)
            self._read_mask(seen, index, next((mask for mask in found if mask is not None), None), asked)
        if spec.state_size:
            seen.global_state[:] = self._state()
        for array in (*seen.leaves, seen.masks, seen.positions):
            array[(~present).nonzero()] = 0
        return seen

    def _write(self, leaves: Sequence[Array], index: int, observation: Any) -> None:
        layout = self.spec.observation_layout
        if self.device is None:
            layout.write(leaves, None, index, observation)
        elif (shape := getattr(observation, "shape", None)) == (self.copies, *(layout.row_shapes[index] or ())):
            leaves[0][:, index, : shape[1]] = as_tensors(observation, self.device).detach()
        else:
            raise ValueError(f"it must have the shape {(self.copies, *(layout.row_shapes[index] or ()))}, not {shape}")

    def _by_agent(self, masks: Any) -> Mapping:
        if not isinstance(masks, Mapping):
            raise UsageError(f"action_masks() must return a dict by agent, not a {type(masks).__name__}.")
        require_agents(masks, self._agents, "masks", "action_masks()")
        return masks

    def _read_mask(self, seen: Observation, index: int, mask: Any, asked: np.ndarray) -> None:
        exists = self.spec.layout.exists[index]
        own = seen.masks[:, index]
        own[:] = exists
        if mask is not None and exists.any():
            own[:, exists] = self._columns(mask, f"action mask of {self._agents[index]}", exists.sum()) != 0
            can_choose, has_head = (self.spec.layout.of_each_head(_has_any, each) for each in (own, exists))
            stuck = (can_choose != has_head).any(-1)
            if (stuck & seen.alive[:, index])[asked].any():
                raise no_choice(self._agents[index])
            own[stuck] = exists

    def _state(self) -> np.ndarray:
        try:
            return np.asarray(_in_numpy(self._env.state()), np.float32).reshape(self.copies, -1)
        except Exception as error:
            raise UsageError(f"--use-state needs state() to return [copy, feature]: {in_one_line(error)}") from error

    def _frame(self, copy: int) -> Any:
        return _in_numpy(self._env.render(copy))

    def infos(self, copy: int) -> Mapping:
        def of_copy(info: Any) -> Any:
            if isinstance(info, Mapping):
                return {name: of_copy(value) for name, value in info.items()}
            is_number = isinstance(info, np.ndarray) and info.shape in ((self.copies,), (self.copies, 1))
            return info.flat[copy] if is_number else info

        return of_copy(self._infos)

    def figures(self, copies: np.ndarray) -> Figures:
        sheet = FigureSheet(self.spec.agents, len(copies))
        sheet.read_batch({key: info for key, info in self._infos.items() if key != PRESENT}, copies, self.copies)
        return sheet.figures


def _has_any(masks: np.ndarray) -> Any:
    return masks.any(-1)


def _in_numpy(tree: Any) -> Any:
    if isinstance(tree, Mapping):
        return {name: _in_numpy(part) for name, part in tree.items()}
    if isinstance(tree, tuple):
        return tuple(map(_in_numpy, tree))
    return tree.numpy(force=True) if hasattr(tree, "detach") else tree
