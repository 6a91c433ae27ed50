"""Recorded episodes, of a run or of Minari, and an environment that only plays those back."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from marl.batches import Batch, in_numpy, map_arrays
from marl.config.commands import ReplayOptions
from marl.envs.actions import checked_action
from marl.envs.batched import BatchedEnv, BatchOptions, TimeStep
from marl.envs.spec import EnvSpec, Observation
from marl.errors import RunError, UsageError, in_one_line, require_extra
from marl.nn import Actor
from marl.runs.logs import read_rows
from marl.runs.tapes import Shelf
from marl.training.reruns import TABLES, theatre_of

LATEST = 0.9  # a run's episodes count from this share of its steps on


@dataclass
class Demonstration(Batch):
    """Whole episodes, one after another."""

    lengths: np.ndarray  # [episode]
    firsts: Observation  # [episode, ...]
    actions: np.ndarray  # [step, agent, action], flat
    outcomes: TimeStep  # [step, ...]


class Playback(BatchedEnv):
    """Each new episode is the next of the recordings, whatever the actions. It is also its own teacher."""

    may_be_empty = True

    def __init__(self, spec: EnvSpec, recorded: Demonstration, copies: int) -> None:
        super().__init__(spec, BatchOptions.like(spec, copies=copies))
        self._recorded = recorded
        self._starts = recorded.lengths.cumsum() - recorded.lengths
        self._cursors = np.zeros(copies, np.int64)
        self._begun_so_far = 0

    def _begin(self, copies: np.ndarray, seeds: np.ndarray) -> Observation:
        episodes = (self._begun_so_far + np.arange(len(copies))) % len(self._starts)
        self._begun_so_far += len(copies)
        self._cursors[copies] = self._starts[episodes]
        return self._recorded.firsts[episodes]

    def _advance(self, copies: np.ndarray, actions: np.ndarray) -> TimeStep:
        self._cursors[copies] += 1
        return self._recorded.outcomes[self._cursors[copies] - 1]

    def begun(self, copies: np.ndarray, seen: Observation) -> None:
        """It knows."""

    def stepped(self, copies: np.ndarray, step: TimeStep) -> None:
        """It knows."""

    def with_their_actions(self, copies: np.ndarray, actions: np.ndarray) -> np.ndarray:
        return self._recorded.actions[self._cursors[copies]]


def gathered(episodes: Iterator[Demonstration], most_steps: int, source: str) -> Demonstration:
    kept = []
    steps = 0
    while steps < most_steps and (episode := next(episodes, None)) is not None:
        kept.append(episode)
        steps += len(episode.actions)
    if not kept:
        raise UsageError(f"{source} has no recorded episodes to imitate.")
    return Demonstration.concatenate(kept)


def of_a_run(folder: Path, actor: Actor) -> Iterator[Demonstration]:
    """Its last ones, those of its evaluations first. Their observations come from playing them again."""
    theatre = theatre_of(folder, ReplayOptions())
    if difference := replace(theatre.spec, position_size=actor.spec.position_size).difference_to_a_policy(actor.spec):
        raise UsageError(f"The episodes of {folder} and this environment differ in their {difference}.")
    if theatre.spec.position_size < actor.spec.position_size:
        raise UsageError(f"This run needs the agents' positions, and {folder} did not read them.")

    def fitted(seen: Observation) -> Observation:
        """In the form that this run's actor takes."""
        layout = theatre.spec.observation_layout
        own = actor.spec.blank(len(seen.alive))
        leaves = in_numpy(actor.leaves_of(torch.from_numpy(layout.flat(seen.leaves))))
        masks = actor.spec.layout.from_padded(theatre.spec.layout.padded(seen.masks))
        positions = seen.positions[..., : actor.spec.position_size]
        return replace(own, leaves=leaves, alive=seen.alive, masks=masks, positions=positions, waiting=seen.waiting)

    for kind in ("evaluation", "training"):
        rows = read_rows(folder, TABLES[kind])
        rows = [row for row in rows if row["step"] >= LATEST * rows[-1]["step"]][::-1]
        for row in itertools.compress(rows, Shelf(folder).has(kind, [row["episode"] for row in rows])):
            try:
                _, *scenes = theatre.rerun(kind, row["episode"]).scenes(draw=False)
            except RunError as error:
                raise UsageError(f"Episode {row['episode']} of {folder}'s {kind} cannot be used. {error}") from error
            outcomes: Any = map_arrays(lambda *steps: np.concatenate(steps), *(scene.outcome for scene in scenes))
            outcomes.observation = fitted(outcomes.observation)
            assert scenes[0].before is not None
            actions = np.array([scene.actions for scene in scenes])
            yield Demonstration(np.array([len(scenes)]), fitted(scenes[0].before), actions, outcomes)


def of_minari(source: str | Path, spec: EnvSpec) -> Iterator[Demonstration]:
    """A dataset's id, or its folder of data. The episodes come in a fixed, shuffled order."""
    require_extra("minari", "A Minari dataset", "minari", "h5py")
    import minari

    try:
        dataset = minari.MinariDataset(source) if isinstance(source, Path) else minari.load_dataset(source)
    except FileNotFoundError:
        raise UsageError(f"Minari has no dataset {source} on this machine. Try: minari download {source}") from None
    except Exception as error:  # each of its storages fails in its own way
        raise UsageError(f"Minari cannot open {source}: {in_one_line(error)}") from error
    for index in np.random.default_rng(0).permutation(len(dataset)).tolist():
        try:
            episode = dataset[index]
        except Exception as error:
            raise UsageError(f"Minari cannot read episode {index} of {source}: {in_one_line(error)}") from error
        if len(episode):
            yield _MinariEpisode(episode, spec, f"episode {episode.id} of {source}").read()


@dataclass
class _MinariEpisode:
    """With several agents, observations and actions are Dicts by agent, or Tuples. Rewards may be shared."""

    episode: Any
    spec: EnvSpec
    name: str

    def read(self) -> Demonstration:
        steps = len(self.episode)
        seen = self._observations(steps + 1)
        actions = np.zeros((steps, len(self.spec.agents), self.spec.layout.flat_width), np.float32)
        for seat, space in enumerate(self.spec.action_spaces):
            for step, action in enumerate(self._by_step("actions", seat, space, steps)):
                try:
                    flat = checked_action(self.spec.layout, seat, space, action, seen.masks[step, seat], clips=False)
                except ValueError as error:
                    raise self._misfit("actions", f"step {step} has {action}, which {error}") from None
                actions[step, seat, : len(flat)] = flat

        rewards = np.asarray(self.episode.rewards, np.float32).reshape(steps, -1)
        if rewards.shape[1] not in (1, len(self.spec.agents)) or not np.isfinite(rewards).all():
            raise self._misfit("rewards", "they must be finite, with one for the team or one for each agent")
        ends = np.zeros_like(seen.alive[1:])
        ends[-1] = True
        seen.alive[-1] = False
        terminated = ends & bool(np.any(self.episode.terminations[-1]))
        outcomes = TimeStep(seen[1:], rewards * np.ones_like(ends), terminated, ends & ~terminated, ends[:, 0])
        return Demonstration(np.array([steps]), seen[:1], actions, outcomes)

    def _observations(self, count: int) -> Observation:
        spec = self.spec
        seen = spec.blank(count)
        seen.alive[:] = True
        columns = [self._by_step("observations", *each, count) for each in enumerate(spec.observation_spaces)]
        for step, observations in enumerate(zip(*columns, strict=True)):
            try:
                spec.read(seen, step, spec.agents, dict(zip(spec.agents, observations, strict=True)), {})
            except UsageError as error:
                raise self._misfit("observations", f"at step {step}: {str(error).rstrip('.')}") from None
        for leaf in seen.leaves:
            if len(places := np.argwhere(~np.isfinite(leaf))):
                raise self._misfit("observations", f"step {places[0, 0]} has a NaN or an infinity")
        return seen

    def _by_step(self, field: str, seat: int, space: spaces.Space, count: int) -> list[Any]:
        values = getattr(self.episode, field)
        agent = self.spec.agents[seat]
        try:
            if len(self.spec.agents) > 1:
                values = (
                    values[agent] if isinstance(values, Mapping) else values[seat] if type(values) is tuple else None
                )
            return [_at(values, step) for step in range(count)]
        except (LookupError, TypeError):
            raise self._misfit(field, f"it must have {count} of {space} for {agent}") from None

    def _misfit(self, field: str, problem: str) -> UsageError:
        return UsageError(f"The {field} of {self.name} do not fit this environment: {problem}.")


def _at(values: Any, step: int) -> Any:
    if isinstance(values, Mapping):
        return {name: _at(part, step) for name, part in values.items()}
    return tuple(_at(part, step) for part in values) if type(values) is tuple else values[step]
