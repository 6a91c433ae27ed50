"""`state_dict` and `load_state_dict` for an object that lists its stateful attributes."""

from typing import Any

import numpy as np

from marl.batches import Batch


class Stateful:
    """As in torch, a state shares its arrays with the object: save or copy it before going on."""

    saved: tuple[str, ...] = ()

    def __init_subclass__(cls) -> None:
        cls.saved = inherited_saved(cls)

    def state_dict(self) -> dict[str, Any]:
        return {name.lstrip("_"): state_of(getattr(self, name)) for name in self.saved}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in self.saved:
            setattr(self, name, restored(getattr(self, name), state[name.lstrip("_")]))


def inherited_saved(kind: type) -> tuple[str, ...]:
    """A subclass adds to what its bases save."""
    return tuple(dict.fromkeys(name for base in reversed(kind.__mro__) for name in vars(base).get("saved", ())))


def holds_weights(part: Any) -> bool:
    """Whether it is a tensor, has a `state_dict`, or is a container of anything that does."""
    if isinstance(part, dict | list | tuple):
        return any(map(holds_weights, part.values() if isinstance(part, dict) else part))
    return hasattr(part, "state_dict") or hasattr(part, "copy_")


def state_of(part: Any) -> Any:
    if isinstance(part, np.random.Generator):
        return part.bit_generator.state
    if isinstance(part, np.ndarray) and part.dtype == object:
        return None
    if hasattr(part, "state_dict"):
        return part.state_dict()
    if isinstance(part, Batch | dict):
        return {name: state_of(each) for name, each in (part if isinstance(part, dict) else vars(part)).items()}
    return type(part)(map(state_of, part)) if type(part) in (tuple, list) else part


def restored(part: Any, state: Any) -> Any:
    """`part`, changed in place where it can be. An array of objects is emptied."""
    if isinstance(part, np.random.Generator):
        part.bit_generator.state = state
    elif isinstance(part, Batch):
        for name, each in vars(part).items():
            restored(each, None if each is None else state[name])
    elif isinstance(part, np.ndarray) or hasattr(part, "copy_"):
        if state is not None and state.shape != part.shape:
            raise ValueError(f"an array has the shape {tuple(state.shape)}, not {tuple(part.shape)}")
        if isinstance(part, np.ndarray):
            part[...] = state
        else:  # a tensor, which stays on its device
            part.detach().copy_(part.new_tensor(state) if isinstance(state, np.ndarray) else state)
    elif hasattr(part, "load_state_dict"):
        part.load_state_dict(state)
    elif isinstance(part, dict):
        return {name: restored(part.get(name), each) for name, each in state.items()}
    elif type(part) in (tuple, list) and type(state) is type(part) and len(part) == len(state):
        return type(part)(map(restored, part, state))
    else:
        return state
    return part
