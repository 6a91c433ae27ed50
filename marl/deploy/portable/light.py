"""A separate agent whose brain is a folder of ONNX graphs."""

import functools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from marl.deploy.portable.member import Member, negotiator_for
from marl.deploy.portable.plain_spaces import allowed_choices, flat_observation, native_action
from marl.deploy.portable.role import Role
from marl.envs.outcomes import LARGEST_ID, no_choice
from marl.errors import UsageError

MANIFEST = "agent.json"


class Graphs:
    """Each function of the brain is a graph, or one for each shape of its arguments. A tuple is a bundle of arrays."""

    def __init__(self, folder: Path, graphs: list[dict[str, Any]]) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # more would only wait for each other
        self._graphs: dict[tuple[str, int], Any] = {}
        for graph in graphs:
            session = onnxruntime.InferenceSession(folder / graph["file"], options, ["CPUExecutionProvider"])
            inputs = [(int(each.name.removeprefix("input_")), each.name) for each in session.get_inputs()]
            self._graphs[graph["name"], graph["values"]] = session, inputs, graph["results"]
            setattr(self, graph["name"], functools.partial(self._run, graph["name"]))

    def _run(self, name: str, *arguments: Any) -> list[Any]:
        arrays = arrays_in(arguments)
        session, inputs, results = self._graphs[name, sum(array.size for array in arrays)]
        outputs = session.run(None, {key: arrays[place] for place, key in inputs})
        return [
            tuple(outputs[place] for place in result)
            if isinstance(result, list)
            else None
            if result is None
            else outputs[result]
            for result in results
        ]


def arrays_in(bundle: tuple) -> list[np.ndarray]:
    """Those that are not empty."""
    arrays = []
    for part in bundle:
        if type(part) is tuple:
            arrays += arrays_in(part)
        elif part.size:
            arrays.append(part)
    return arrays


class LightAgent(Member):
    def __init__(self, folder: Path, seed: int = 0) -> None:
        self._facts = facts = json.loads((folder / MANIFEST).read_bytes())
        role = Role(**facts["role"])
        super().__init__(role, negotiator_for(role, Graphs(folder, facts["graphs"]), seed))

    def _first_carry(self) -> tuple[np.ndarray, ...]:
        return tuple(np.zeros(shape, dtype) for shape, dtype in self._facts["carry"])

    def _seen(self, observation: Any, info: Mapping | None, waiting: bool) -> tuple[np.ndarray, ...]:
        facts = self._facts
        flat = np.zeros((1, facts["observation_size"]), facts["precision"])
        try:
            values = np.concatenate(list(flat_observation(facts["observation"], observation)))
            flat[0, : len(values)] = values
            if self._role.kind == "claimant":
                _require_ids(np.asarray(observation["claims"]))
        except (ValueError, TypeError, LookupError) as error:
            problem = f"{type(error).__name__}: {error}"
            raise UsageError(f"The observation of {self.name} does not fit its space: {problem}") from error
        if not np.isfinite(flat).all():
            raise UsageError(f"The observation of {self.name} holds a NaN or an infinity.")
        return flat, self._masks(observation, info, waiting), np.array([waiting])

    def _masks(self, observation: Any, info: Mapping | None, waiting: bool) -> np.ndarray:
        if self._facts["masks_in_infos"] and info is None:
            raise UsageError("This environment's action masks are in its infos. Call propose(..., info=info).")
        given = [each.get("action_mask") for each in (observation, info) if isinstance(each, Mapping)]
        try:
            rows = allowed_choices(self._role.action, next((mask for mask in given if mask is not None), None))
        except (ValueError, TypeError) as error:
            raise UsageError(f"The action mask of {self.name} does not fit: {error}.") from error
        masks = np.ones((1, *self._facts["mask_shape"]), bool)
        if not all(row.any() for row in rows):
            if waiting:
                return masks
            raise no_choice(self.name)
        if self._role.kind == "claimant" and not (rows[0][0] or waiting):
            raise UsageError(f"The mask of {self.name} forbids action 0, which with claims is the fallback.")
        for own, row in zip(masks[0], rows, strict=False):
            own[: len(row)] = row
        return masks

    def _native(self, flat: np.ndarray) -> Any:
        return native_action(self._role.action, iter(flat.tolist()))


def _require_ids(claims: np.ndarray) -> None:
    if claims.dtype.kind not in "iu" or claims.min() < -1 or claims.max() > LARGEST_ID:
        raise ValueError(f"its claims must be integers from 0 to {LARGEST_ID:,}, or -1 for none")
