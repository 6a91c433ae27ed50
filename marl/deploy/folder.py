"""`marl export RUN FOLDER --agent NAME`: one agent that runs with only numpy and onnxruntime."""

import dataclasses
import importlib.util
import itertools
import json
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from marl.batches import as_tensors, leaves_of, map_arrays
from marl.config.commands import ExportOptions
from marl.config.files import FORMAT_VERSION
from marl.deploy.agent import learned_seat
from marl.deploy.brains import Brain, Claiming, Dealing, brain_of
from marl.deploy.lone import seen_in
from marl.deploy.onnx import actor_to_export, as_onnx
from marl.deploy.portable.role import Dice
from marl.deploy.readme import readme_of
from marl.errors import UsageError

PACKAGE = "negotiation"  # in the folder
_PORTABLE = ("wire", "role", "negotiator", "claimant", "party", "member", "plain_spaces", "light")
_COPIED = ("marl.errors", "marl.envs.outcomes", *(f"marl.deploy.portable.{name}" for name in _PORTABLE))
_LOADER = f'''"""One trained agent, which needs only numpy and onnxruntime. README.md shows how to use it."""

import importlib.util
import sys
from pathlib import Path

FOLDER = Path(__file__).resolve().parent
# Its package goes by a name of its own, so that one program can load agents from several folders.
_NAME = f"{PACKAGE}_{{abs(hash(FOLDER))}}"
if _NAME not in sys.modules:
    _spec = importlib.util.spec_from_file_location(_NAME, FOLDER / "{PACKAGE}" / "__init__.py")
    sys.modules[_NAME] = importlib.util.module_from_spec(_spec)
UsageError = importlib.import_module(f"{{_NAME}}.errors").UsageError
RunError = importlib.import_module(f"{{_NAME}}.errors").RunError


def load(seed=0):
    """A new agent. `seed` is for its samples and, under deals, for who takes the chair."""
    return importlib.import_module(f"{{_NAME}}.light").LightAgent(FOLDER, seed)
'''


def export(run: str | os.PathLike, folder: Path, options: ExportOptions) -> Path:
    if options.agent is None:
        raise UsageError(f"A folder holds one agent, so name it with --agent. For the whole team, write {folder}.onnx.")
    if folder.is_file() or (folder.is_dir() and any(folder.iterdir())):
        raise UsageError(f"{folder} is already in use. Name a new folder, or an empty one.")
    team = actor_to_export(run, options)
    brain = brain_of(team, learned_seat(team, options.agent), seed=0)
    files = dict(_graphs_and_manifest(brain))
    files |= {f"{PACKAGE}/{name.rpartition('.')[2]}.py": _source_of(name).encode() for name in _COPIED}
    files |= {f"{PACKAGE}/__init__.py": b"", "agent.py": _LOADER.encode()}
    files["README.md"] = readme_of(Path(run).expanduser(), options, brain).encode()
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:  # so that it is never seen half done
            for name, data in files.items():
                Path(scratch, "agent", name).parent.mkdir(parents=True, exist_ok=True)
                Path(scratch, "agent", name).write_bytes(data)
            folder.mkdir(exist_ok=True)
            for path in Path(scratch, "agent").iterdir():
                path.rename(folder / path.name)
    except OSError as error:
        raise UsageError(f"Cannot write {folder}: {error.strerror}.") from None
    return folder


def _source_of(module: str) -> str:
    spec: Any = importlib.util.find_spec(module)
    return re.sub(r"^from marl[\w.]*\.(\w+) import", r"from .\1 import", spec.loader.get_source(module), flags=re.M)


def _graphs_and_manifest(brain: Brain) -> Iterator[tuple[str, bytes]]:
    spec = brain.actor.spec
    role = brain.role
    role = dataclasses.replace(role, slot_counts=tuple(sorted({*role.slot_counts[:1], *role.slot_counts[-1:]})))
    graphs: list[dict[str, Any]] = []
    with torch.no_grad():
        for name, arguments in _calls(brain, role.slot_counts):
            graph = _Graph(brain, name, arguments)
            file = f"graphs/{len(graphs)}_{name}.onnx"
            values = sum(map(Tensor.numel, graph.examples.values()))
            graphs.append({"name": name, "file": file, "values": values, "results": graph.results})
            yield file, as_onnx(graph.eval(), graph.examples, graph.outputs, {"format_version": FORMAT_VERSION})
    manifest = {
        "format_version": FORMAT_VERSION,
        "role": dataclasses.asdict(role),
        "observation": spec.observations[role.seat],
        "observation_size": spec.observation_size,
        "precision": spec.observation_layout.flat_dtype,
        "masks_in_infos": spec.masks_in_infos,
        "mask_shape": [spec.layout.heads, spec.layout.choices],
        "carry": [(part.shape, part.numpy().dtype.name) for part in _tensors_in(brain.lone.step.start(1))],
        "graphs": graphs,
    }
    yield "agent.json", json.dumps(manifest).encode()


def _calls(brain: Any, slot_counts: tuple[int, ...]) -> Iterator[tuple[str, tuple]]:
    """An example of each call that an agent can make on its brain."""
    spec = brain.actor.spec
    role = brain.role
    flat = torch.zeros(1, spec.observation_size, dtype=getattr(torch, spec.observation_layout.flat_dtype))
    seen = flat, _flags(1, spec.layout.heads, spec.layout.choices), ~_flags(1)
    start = brain.lone.step.start(1), (seen, torch.zeros(1, 1), torch.ones(1, 1))
    thrown = as_tensors(Dice(role, 0).throw(deterministic=False), "cpu")
    turn = torch.zeros(1, dtype=torch.int64)
    yield "propose", start
    opening, _, said, *_ = _called(brain, "propose", start)

    if isinstance(brain, Claiming):
        yield "bid", (opening, said, thrown)
        decided, plan, stance, *_ = brain.bid(opening, said, thrown)
        for slots in slot_counts:
            numbers = torch.zeros(1, 1 + slots, role.options, role.claims, dtype=torch.int64)
            if role.rounds:
                yield "revise", (said, numbers, torch.zeros(1, slots, role.width), _flags(1, slots), turn)
            yield "answer", (plan, stance, numbers, torch.zeros(1, slots, role.stance_size), _flags(1, slots))
        yield "commit", (*start, opening, decided, stance)
        return
    if role.rounds:
        news = torch.zeros(1, 1, role.slots, role.width), _flags(1, 1, role.slots), _flags(1, 1, role.slots)
        yield "revise", (opening, said, *news, turn)
    ending: tuple = (*start, opening, said, thrown)
    if isinstance(brain, Dealing):
        seats = _flags(1, len(role.agents)), _flags(1, len(role.agents))
        yield "draft", (opening, said, *seats)
        yield "vote", (opening, said, *seats, torch.zeros(1, len(role.agents), role.action_width + 1))
        ending += (torch.zeros(1, 1, role.action_width + 1), _flags(1))
    yield "commit", ending


def _called(brain: Brain, name: str, arguments: tuple) -> tuple:
    """A light agent's observation is flat, with its masks and whether it waits."""
    if name in ("propose", "commit"):
        carry, ((flat, masks, waiting), *paid), *rest = arguments
        seen = seen_in(brain.actor, flat, _flags(1), masks, torch.zeros(1, 0), waiting)
        arguments = (carry, (seen, *paid), *rest)
    return getattr(brain, name)(*arguments)


class _Graph(nn.Module):
    """One function of a brain, on the tensors in its arguments that are not empty."""

    def __init__(self, brain: Brain, name: str, arguments: tuple) -> None:
        super().__init__()
        self.brain = brain
        self._call: Callable[[tuple], tuple] = lambda given: _called(brain, name, given)
        self._rebuilt = lambda given: map_arrays(lambda like: next(given) if like.numel() else like.clone(), arguments)
        self.examples = {f"input_{place}": each.clone() for place, each in enumerate(_tensors_in(arguments))}
        # For each result: None, the place of its one output, or the places of those that make up a bundle.
        places = itertools.count()
        self.results = [
            None
            if each is None
            else next(places)
            if isinstance(each, Tensor)
            else [next(places) for _ in _tensors_in(each)]
            for each in self._call(arguments)
        ]
        self.outputs = [f"output_{place}" for place in range(next(places))]

    def forward(self, *given: Tensor) -> tuple[Tensor, ...]:
        return tuple(each.clone() for each in _tensors_in(self._call(self._rebuilt(iter(given)))))


def _tensors_in(tree: Any) -> list[Tensor]:
    return [part for part in leaves_of(tree) if isinstance(part, Tensor) and part.numel()]


def _flags(*shape: int) -> Tensor:
    return torch.ones(shape, dtype=torch.bool)
