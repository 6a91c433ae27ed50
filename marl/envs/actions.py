"""The three forms of an action, and action masks.

native   what the environment takes: an int, an array, a dict or a tuple
flat     a float32 row in the environment's units: Box values and discrete values, in the space's order
encoded  what the networks use: continuous values in [-1, 1], then a one-hot block per discrete choice
"""

import inspect
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from marl.batches import Array, library_of
from marl.envs.copying import snapshot
from marl.envs.outcomes import require_agents
from marl.envs.spaces import leaves
from marl.errors import UsageError

ROUNDING = 1e-4  # of an action's range
LEAST_TO_PACK = 256  # entries. Fewer are quicker to handle as one block, padding and all


class ActionLayout:
    """Pads every agent's action to one encoded width, so that different agents share a batch.

    A head is one discrete choice. Heads are padded to the widest, and masks are [..., head, choice]. Where that would
    be mostly padding, the heads are packed one after another instead, and masks are [..., 1, choice of any head].
    """

    def __init__(self, action_spaces: Sequence[spaces.Space], may_pack: bool = True) -> None:
        entries = [[entry for leaf in leaves(space) for entry in _entries(leaf)] for space in action_spaces]
        reals = [[(low, high) for low, high, discrete in own if not discrete] for own in entries]
        picks = [[(low, high) for low, high, discrete in own if discrete] for own in entries]
        self.continuous = max(map(len, reals))
        counts = [[int(high - low) + 1 for low, high in own] for own in picks]
        sizes = [max(column) for column in itertools.zip_longest(*counts, fillvalue=0)]  # [head]
        self.heads = len(sizes)
        self.choices = max(sizes, default=0)
        self.is_packed = may_pack and self.heads * self.choices > max(2 * sum(sizes), LEAST_TO_PACK)
        self.mask_shape = (1, sum(sizes)) if self.is_packed else (self.heads, self.choices)
        self._blocks = [(len(list(run)), size) for size, run in itertools.groupby(sizes)]  # of heads that are alike
        self._head_of_choice = np.arange(self.heads).repeat(sizes).tolist()  # when packed
        self._places_when_padded = np.flatnonzero(np.arange(self.choices) < np.array(sizes)[:, None]).tolist()
        self.width = self.continuous + math.prod(self.mask_shape)
        self.flat_width = max(map(len, entries))

        agents = len(entries)
        self.in_use = np.zeros((agents, self.continuous), bool)  # False on padding
        self.exists = np.zeros((agents, *self.mask_shape), bool)  # False on padding
        self.low, self.high = np.zeros((2, agents, self.flat_width))  # of each flat entry
        self.is_discrete = np.zeros((agents, self.flat_width), bool)
        self.is_rounded = np.zeros((agents, self.flat_width), bool)  # in a Box of whole numbers
        self.has_entry = np.arange(self.flat_width) < np.array([[len(own)] for own in entries])  # False on padding
        self.source = np.zeros((agents, self.flat_width), int)  # into [continuous values, chosen indices]
        for agent, own in enumerate(entries):
            self.in_use[agent, : len(reals[agent])] = True
            rounded = [_is_rounded(leaf) for leaf in leaves(action_spaces[agent]) for _ in range(_flat_size(leaf))]
            self.is_rounded[agent, : len(own)] = rounded
            for head, count in zip(self.each_head(self.exists[agent]), counts[agent], strict=False):
                head[:count] = True
            sources = iter(range(self.continuous)), iter(range(self.continuous, self.continuous + self.heads))
            for column, (low, high, discrete) in enumerate(own):
                self.low[agent, column], self.high[agent, column] = low, high
                self.is_discrete[agent, column] = discrete
                self.source[agent, column] = next(sources[discrete])
        half_range = (self.high - self.low) / 2
        self.scale = np.where(self.is_discrete, 1, half_range)
        self.shift = np.where(self.is_discrete, self.low, self.low + half_range)
        self._sources = self.source + np.arange(agents)[:, None] * (self.continuous + self.heads)  # in a copy's row

    def to_flat(self, encoded: np.ndarray) -> np.ndarray:
        """[copy, agent, width] -> [copy, agent, flat_width]"""
        values = encoded[..., : self.continuous]
        if self.heads:
            values = np.concatenate([values, self.chosen(encoded)], -1)
        return (values.reshape(len(values), -1).take(self._sources, 1) * self.scale + self.shift).astype(np.float32)

    def to_encoded(self, flat: np.ndarray) -> np.ndarray:
        """The inverse of `to_flat`."""
        values = np.zeros((*flat.shape[:2], self.continuous + self.heads), np.float32)
        agents, entries = self.has_entry.nonzero()
        scaled = (flat - self.shift) / np.where(self.scale, self.scale, 1)
        values[:, agents, self.source[agents, entries]] = scaled[:, agents, entries]
        one_hots = self.from_padded(values[..., self.continuous :, None] == np.arange(self.choices)) & self.exists
        return np.concatenate([values[..., : self.continuous], one_hots.reshape(*flat.shape[:2], -1)], -1)

    def at_random(self, masks: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Draw flat actions, uniformly from what the masks of each copy and agent allow."""
        chances = rng.uniform(1, 2, masks.shape) * masks
        values = rng.uniform(-1, 1, (*masks.shape[:2], self.continuous))
        return self.to_flat(np.concatenate([values, chances.reshape(*masks.shape[:2], -1)], -1))

    def one_hots(self, encoded: Any) -> Any:
        """The discrete part of an array or a tensor: [..., width] -> [..., *mask_shape]"""
        return encoded[..., self.continuous :].reshape(*encoded.shape[:-1], *self.mask_shape)

    def chosen(self, encoded: Array) -> Array:
        """[..., width] -> [..., head]: the index of each head's highest entry."""
        return self.of_each_head(lambda block: block.argmax(-1), self.one_hots(encoded))

    def within_heads(self, function: Callable[[Array], Array], values: Array) -> Array:
        """Apply a function that works along the last axis of [..., head, choice], and keeps that shape."""
        if not self.is_packed:
            return function(values)
        results = [function(block) for block in self._in_blocks(values)]
        return library_of(values).concatenate([each.reshape(*each.shape[:-2], 1, -1) for each in results], -1)

    def of_each_head(self, function: Callable[[Array], Array], values: Array) -> Array:
        """Apply a function that reduces the last axis of [..., head, choice], and return [..., head]."""
        results = [function(block) for block in self._in_blocks(values)]
        return library_of(values).concatenate(results, -1) if self.is_packed else results[0]

    def for_each_choice(self, values: Array) -> Array:
        """Reshape `values` [..., head] so that they broadcast against masks."""
        return values[..., None, self._head_of_choice] if self.is_packed else values[..., None]

    def each_head(self, masks: np.ndarray) -> Iterable[np.ndarray]:
        """Return a view of one agent's masks for each head."""
        return itertools.chain.from_iterable(self._in_blocks(masks))

    def padded(self, masks: np.ndarray) -> np.ndarray:
        """Return masks as [..., head, choice], which is how users see them."""
        if not self.is_packed:
            return masks
        padded = np.zeros((*masks.shape[:-2], self.heads * self.choices), bool)
        padded[..., self._places_when_padded] = masks[..., 0, :]
        return padded.reshape(*masks.shape[:-2], self.heads, self.choices)

    def from_padded(self, masks: Array) -> Array:
        if not self.is_packed:
            return masks
        return masks.reshape(*masks.shape[:-2], 1, -1)[..., self._places_when_padded]

    def _in_blocks(self, values: Array) -> Iterator[Array]:
        """Split [..., *mask_shape] into blocks [..., head, choice] of heads that have the same size."""
        if not self.is_packed:
            yield values
            return
        start = 0
        for heads, size in self._blocks:
            yield values[..., 0, start : start + heads * size].reshape(*values.shape[:-2], heads, size)
            start += heads * size


def _entries(leaf: spaces.Space) -> Iterator[tuple[float, float, bool]]:
    """The lowest value, the highest value and whether it is discrete, for each entry of a simple space."""
    if isinstance(leaf, spaces.Box):
        low, high = leaf.low, leaf.high
    elif isinstance(leaf, spaces.Discrete):
        low, high = np.array(leaf.start), np.array(leaf.start + leaf.n - 1)
    elif isinstance(leaf, spaces.MultiDiscrete):
        low = leaf.start.astype(np.int64)  # its own dtype may be too narrow for the sum
        high = low + leaf.nvec.astype(np.int64) - 1
    else:
        low, high = np.zeros(leaf.shape or ()), np.ones(leaf.shape or ())
    for lowest, highest in zip(low.flat, high.flat, strict=True):
        yield float(lowest), float(highest), not isinstance(leaf, spaces.Box)


def _is_rounded(leaf: spaces.Space) -> bool:
    return isinstance(leaf, spaces.Box) and leaf.low.dtype.kind != "f"


def _flat_size(space: spaces.Space) -> int:
    return sum(int(np.prod(leaf.shape or ())) for leaf in leaves(space))


def to_native(space: spaces.Space, flat: np.ndarray) -> Any:
    """The member of `space` that a flat row stands for, or a batch of them. Padding at a row's end is ignored."""
    if isinstance(space, spaces.Box):
        values = flat[..., : space.low.size].reshape(flat.shape[:-1] + space.shape)
        if _is_rounded(space):
            values = np.rint(values)
        # Clip last: rounding to another dtype can step over a bound.
        return np.asarray(np.minimum(np.maximum(values, space.low), space.high), space.dtype)
    if isinstance(space, spaces.Discrete):
        return int(flat[0]) if flat.ndim == 1 else flat[:, 0].astype(np.int64)
    if isinstance(space, spaces.Dict | spaces.Tuple):
        parts = []
        for part in space.values() if isinstance(space, spaces.Dict) else space:
            parts.append(to_native(part, flat))
            flat = flat[..., _flat_size(part) :]
        return dict(zip(space, parts, strict=True)) if isinstance(space, spaces.Dict) else tuple(parts)
    return flat[..., : _flat_size(space)].reshape(flat.shape[:-1] + (space.shape or ())).astype(space.dtype)


def each_native(space: spaces.Space, flat: np.ndarray) -> Callable[[int], Any]:
    """Return a function from a row's number to its native action. A Box of floats converts all its rows at once."""
    if isinstance(space, spaces.Box) and space.shape and not _is_rounded(space):
        return to_native(space, flat).__getitem__
    return lambda row: to_native(space, flat[row])


def idle_action(space: spaces.Space, mask: Any = None) -> Any:
    """Return an action with each value as near to zero as allowed, and the first allowed of each choice."""
    firsts = (int(allowed.argmax()) for allowed in mask_rows(space, mask))
    entries = (entry for leaf in leaves(space) for entry in _entries(leaf))
    return to_native(space, np.array([low + next(firsts) if discrete else 0.0 for low, _, discrete in entries]))


def choice_counts(space: spaces.Space) -> list[int]:
    """Return the number of choices in each discrete entry of `space`."""
    return [int(high - low) + 1 for leaf in leaves(space) for low, high, discrete in _entries(leaf) if discrete]


def to_flat(space: spaces.Space, native: Any) -> np.ndarray:
    """The inverse of `to_native`."""
    if isinstance(space, spaces.Dict):
        return np.concatenate([to_flat(part, native[key]) for key, part in space.items()])
    if isinstance(space, spaces.Tuple):
        return np.concatenate([to_flat(part, value) for part, value in zip(space, native, strict=True)])
    return np.asarray(native, np.float32).ravel()


def checked_action(
    layout: ActionLayout, seat: int, space: spaces.Space, action: Any, masks: np.ndarray, clips: bool
) -> np.ndarray:
    """One agent's action as a flat row. Raises ValueError with the end of a sentence about why it cannot be played."""
    try:
        flat = to_flat(space, action)
    except (ValueError, TypeError, KeyError, IndexError):
        flat = np.zeros(0)
    if len(flat) != layout.has_entry[seat].sum() or not np.isfinite(flat).all():
        raise ValueError(f"is not in {space}")
    low, high, discrete = (each[seat, : len(flat)] for each in (layout.low, layout.high, layout.is_discrete))
    within = flat.clip(low, high)
    is_outside = not clips and (abs(flat - within) > ROUNDING * (high - low)).any()
    if is_outside or (flat != np.rint(within))[discrete].any():
        raise ValueError(f"is not in {space}")
    if not layout.padded(masks)[np.arange(discrete.sum()), (flat - low)[discrete].astype(int)].all():
        raise ValueError("its mask forbids")
    return within


def mask_in(holder: Any) -> Any:
    """The action mask in an observation or an info, or None."""
    return holder.get("action_mask") if isinstance(holder, Mapping) else None


def mask_rows(space: spaces.Space, mask: Any) -> list[np.ndarray]:
    """The allowed choices of each head, from a mask in the form that `space.sample(mask=...)` takes, or one row."""
    if isinstance(space, spaces.Dict) and isinstance(mask, Mapping):
        return [row for key, part in space.items() for row in mask_rows(part, mask.get(key))]
    if isinstance(space, spaces.Tuple) and mask is not None and len(mask) == len(space):
        return [row for part, own in zip(space, mask, strict=True) for row in mask_rows(part, own)]
    sizes = choice_counts(space)
    if mask is None or not sizes:
        return [np.ones(size, bool) for size in sizes]
    values = _joined(mask)
    if isinstance(space, spaces.MultiBinary) and len(values) == len(sizes):  # 0 and 1 force a bit; 2 frees it
        return list(np.stack([values != 1, values != 0], -1))
    if len(values) != sum(sizes):
        raise ValueError(f"it has {len(values)} entries, and {space} needs {sum(sizes)}")
    return np.split(values != 0, np.cumsum(sizes[:-1])) if len(sizes) > 1 else [values != 0]


def _joined(nested: Any) -> np.ndarray:
    if isinstance(nested, tuple | list):
        return np.concatenate([_joined(part) for part in nested])
    return np.ravel(nested)


def needs_an_argument(method: Callable[..., Any]) -> bool:
    parameters = inspect.signature(method).parameters.values()
    return any(each.default is each.empty and each.kind < each.VAR_POSITIONAL for each in parameters)


def mask_method(env: Any) -> Callable[[list[Any]], Mapping] | None:
    """Wrap `action_masks()` or `action_masks(agent)` as a function from the acting agents to their masks, by agent.

    Returns None if the environment has no such method.
    """
    method = getattr(getattr(env, "aec_env", env), "action_masks", None)
    everyone = env.possible_agents
    if not callable(method):
        return None
    if needs_an_argument(method):  # each call may fill the same array
        return lambda acting: {agent: snapshot(method(agent)) for agent in acting}

    def masks_of(acting: list[Any]) -> Mapping:
        masks = method()
        if masks is None or isinstance(masks, Mapping):
            require_agents(masks or {}, everyone, "masks", "action_masks()")
            return masks or {}
        if len(masks) != len(everyone) and len(everyone) > 1:
            raise UsageError(f"action_masks() must give a mask for each of the {len(everyone)} agents, keyed by agent.")
        return dict(zip(everyone, masks if len(masks) == len(everyone) else [masks], strict=True))

    return masks_of
