"""What the adapters of other people's environments share."""

import itertools
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np
from PIL import Image

from marl.envs.batched import BatchedEnv, BatchOptions
from marl.envs.outcomes import not_exiting
from marl.envs.spec import EnvSpec
from marl.errors import UsageError

NO_POSITIONS = (
    '--range and nearest:K need each agent\'s position in infos[agent]["position"]. '
    "Add it to the environment, or do without them."
)
_CHANNELS = (1, 3, 4)  # grey, RGB and RGBA

_RUNNING_STATISTICS = {"NormalizeObservation": "observations", "NormalizeReward": "rewards"}
_MOST_ITEMS = 100  # to search for environments in a list or a dict, which may be a whole data set


class ForeignEnv(BatchedEnv):
    reuses_names = True

    def __init__(self, spec: EnvSpec, options: BatchOptions) -> None:
        super().__init__(spec, options)
        self.opened = ExitStack()  # whatever must be closed with it
        self._draws = options.draw

    @abstractmethod
    def _frame(self, copy: int) -> Any:
        """Return a copy's frame, in whatever form the environment gives it."""

    def render(self, copy: int = 0) -> np.ndarray | None:
        if not self._draws:
            return None
        try:
            with not_exiting("render()"):
                frame = self._frame(copy)
        except NotImplementedError:
            return None
        return _as_picture(frame)

    def close(self) -> None:
        self.opened.close()

    def _state_arrays(self) -> dict[str, np.ndarray]:
        raise UsageError("Only the state of a built-in environment can be saved.")


def _as_picture(frame: Any) -> np.ndarray | None:
    """Convert whatever render() gave to [height, width, 3] of uint8. Returns None if it is not a picture."""
    pixels = _as_array(frame)
    if pixels.dtype.kind not in "biuf" or not pixels.size:
        return None
    if pixels.ndim == 4:  # the frames so far
        pixels = pixels[-1]
    if pixels.ndim == 2:
        pixels = pixels[..., None]
    if pixels.ndim != 3:
        return None
    # Where either end could be the channels, they are last, as Gymnasium has them.
    if pixels.shape[0] in _CHANNELS and pixels.shape[2] not in _CHANNELS:
        pixels = pixels.transpose(1, 2, 0)
    colours = [0, 1, 2] if pixels.shape[2] >= 3 else [0, 0, 0]
    return _as_bytes(pixels.take(colours, 2))


def _as_array(frame: Any) -> np.ndarray:
    if isinstance(frame, Image.Image):
        is_deep = frame.mode.startswith(("I", "F"))  # converting would clip these greys, and not scale them
        return np.asarray(frame if is_deep else frame.convert("RGB"))
    if hasattr(frame, "detach"):  # a tensor, whose kind of float numpy may lack
        return (frame.float() if frame.is_floating_point() else frame).numpy(force=True)
    if isinstance(frame, list | tuple) and frame:
        latest = _as_array(frame[-1])
        is_a_row = isinstance(frame[-1], list | tuple) and latest.ndim < 3
        if latest.ndim >= 2 and not is_a_row:
            return latest
    try:
        return np.asarray(frame)
    except ValueError:  # its parts differ in shape
        return np.empty(0)


def _as_bytes(pixels: np.ndarray) -> np.ndarray:
    if pixels.dtype == np.uint8:
        return pixels
    values = np.nan_to_num(pixels.astype(np.float32), posinf=0, neginf=0)
    if pixels.dtype.kind in "bf" and values.max() < 2:  # from 0 to 1, which smoothing can overshoot
        values *= 255
    elif pixels.dtype == np.uint16 and values.max() > 255:
        values /= 257
    return values.round().clip(0, 255).astype(np.uint8)


def declared_spec(env: Any, topology: str = "full") -> EnvSpec:
    """Build a spec from the agents, spaces and metadata that `env` declares under PettingZoo's names."""
    if not all(callable(getattr(env, name, None)) for name in ("observation_space", "action_space")):
        raise UsageError(f"{type(env).__name__} needs the methods observation_space(agent) and action_space(agent).")
    metadata = getattr(env, "metadata", {})
    return EnvSpec.of(
        {agent: (env.observation_space(agent), env.action_space(agent)) for agent in env.possible_agents},
        topology=metadata.get("topology", topology),
        fps=float(metadata.get("render_fps") or 30),
    )


def checked_infos(infos: Any, method: str) -> Mapping:
    if isinstance(infos, Mapping):
        return infos
    if infos is None or (isinstance(infos, list | tuple) and not infos):
        return {}
    raise UsageError(f"{method} must return its infos as a dict, keyed by agent, not as a {type(infos).__name__}.")


def layers_of(env: Any) -> list[Any]:
    """Return the environment, and every other environment that it wraps or holds."""
    layers = [env]
    found = {id(env)}
    for layer in layers:
        for held in _held_by(layer):
            if hasattr(type(held), "step") and hasattr(type(held), "reset") and id(held) not in found:
                found.add(id(held))
                layers.append(held)
    return layers


def _held_by(layer: Any) -> Iterator[Any]:
    for value in getattr(layer, "__dict__", {}).values():
        if isinstance(value, dict | list | tuple):
            yield from itertools.islice(value.values() if isinstance(value, dict) else value, _MOST_ITEMS)
        else:
            yield value


def refuse_running_statistics(env: Any) -> None:
    for layer in layers_of(env):
        for kind in type(layer).__mro__:
            is_normaliser = kind.__name__ in _RUNNING_STATISTICS and kind.__module__.startswith(("gymnasium.", "gym."))
            if is_normaliser and getattr(layer, "update_running_mean", True):
                raise UsageError(
                    f"The wrapper {kind.__name__} keeps running statistics, which a saved policy would not have. "
                    f"Remove it, since marl normalises {_RUNNING_STATISTICS[kind.__name__]} by itself, "
                    "or freeze it with update_running_mean = False."
                )
