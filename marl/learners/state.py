"""`state_dict` and `load_state_dict` for an object that lists its stateful attributes."""

from typing import Any

import numpy as np


class Stateful:
    saved: tuple[str, ...] = ()

    def state_dict(self) -> dict[str, Any]:
        state = {}
        for name in self.saved:
            part = getattr(self, name)
            if isinstance(part, np.random.Generator):
                state[name] = part.bit_generator.state
            else:
                state[name] = dict(part) if isinstance(part, dict) else part.state_dict()
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in self.saved:
            part = getattr(self, name)
            if isinstance(part, np.random.Generator):
                part.bit_generator.state = state[name]
            elif isinstance(part, dict):
                part.update(state[name])
            else:
                part.load_state_dict(state[name])
