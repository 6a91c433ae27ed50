"""Keeps the negotiation of as many episodes as there is room for, evenly over a run."""

import math
from collections import defaultdict
from typing import Any

import numpy as np
import torch

from marl.batches import map_arrays, take
from marl.nn import Actor
from marl.policy.step import Record
from marl.runs.tapes import as_records
from marl.viz.trace import overhear

NOT_HEARD = -1
SAVED_UP = 0.1  # the share of a run's room that can be used at once
# Hearing one copy takes nearly as long as hearing many. So once its room is spent, it waits for this share.
WORTH_HEARING = 0.05
FIRST_GUESS = 4000  # bytes for each agent in an episode
LEAST_COST = 1000  # bytes that an episode counts for, since each also takes time
MOST_IN_AN_EPISODE = 2**23  # bytes
# The actor is run again on this many decisions at once, or on this many bytes of observations.
MOST_WAITING = 64
MOST_OBSERVED = 2**21
_ROUGH = ("proposals", "messages", "rates")  # all between -1 and 1, and only ever looked at


class Listener:
    """An episode's talk is an array of what `marl.viz.trace.trace_of` reads, with the `step` of each decision."""

    def __init__(self, actor: Actor, copies: int, room: float, has_progress: bool) -> None:
        """`room` is in bytes. It is spread over a run that `has_progress`, and otherwise goes to the first episodes."""
        self._actor = actor
        self._room = room
        self._most_saved = room * (SAVED_UP if has_progress else 1)
        self._saved = self._most_saved
        self._is_saving = False
        self._progress = 0.0
        self._usual_cost = float(FIRST_GUESS * len(actor.spec.agents))
        self._row_bytes = len(actor.spec.agents) * actor.spec.observation_layout.nbytes
        self._count = 0
        self.tickets = np.full(copies, NOT_HEARD)  # which episode each copy is playing
        self._is_listening = np.zeros(copies, bool)
        self._waiting: list[tuple[Any, np.ndarray, np.ndarray]] = []
        self._observed = 0
        self._talk: dict[int, bytearray] = defaultdict(bytearray)
        self._dtype: Any = None

    def follow(self, progress: float) -> None:
        if progress > self._progress:
            self._saved = min(self._saved + self._room * (progress - self._progress), self._most_saved)
            self._progress = progress

    def begin(self, copies: np.ndarray) -> None:
        self._is_saving = self._saved <= (WORTH_HEARING * self._room if self._is_saving else 0)
        heard = copies[: 0 if self._is_saving else math.ceil(min(self._saved / self._usual_cost, len(copies)))]
        self._saved -= len(heard) * self._usual_cost
        self.tickets[copies] = NOT_HEARD
        self.tickets[heard] = self._count + np.arange(len(heard))
        self._is_listening[copies] = self.tickets[copies] != NOT_HEARD
        self._count += len(heard)

    def hear(self, record: Record, playing: np.ndarray, steps: np.ndarray) -> None:
        """`steps` [copy] have been taken in each episode."""
        if not len(copies := (playing & self._is_listening).nonzero()[0]):
            return
        decision = record.inputs, record.state, record.noise
        if len(copies) < len(playing):
            decision = map_arrays(lambda part: take(part, copies), decision)
        self._waiting.append((decision, self.tickets[copies], steps[copies]))
        self._observed += len(copies) * self._row_bytes
        if len(self._waiting) == MOST_WAITING or self._observed > MOST_OBSERVED:
            self._work_out()

    def take(self, tickets: np.ndarray) -> np.ndarray:
        """The talk of those finished episodes, or None. Call it before the actor's weights change."""
        self._work_out()
        talk = np.full(len(tickets), None)
        costs = []
        for episode in np.flatnonzero(tickets != NOT_HEARD).tolist():
            if data := self._talk.pop(tickets[episode], None):
                talk[episode] = np.frombuffer(data, self._dtype)
                costs.append(max(len(data), LEAST_COST))
        if costs:
            self._usual_cost = sum(costs) / len(costs)
        return talk

    def forget(self) -> None:
        """The episodes in progress are no longer those that it has heard."""
        self.tickets[:] = NOT_HEARD
        self._is_listening[:] = False

    def _work_out(self) -> None:
        """One pass over many decisions costs hardly more than a pass over one."""
        if not self._waiting:
            return
        decisions, tickets, steps = zip(*self._waiting, strict=True)
        self._waiting = []
        self._observed = 0
        fields = overhear(self._actor, *map_arrays(lambda *parts: torch.cat(parts), *decisions))
        kept = {name: fields[name].astype(_narrow(name, fields.dtype[name].base)) for name in fields.dtype.names or ()}
        owners = np.concatenate(tickets)
        order = owners.argsort(stable=True)
        records = as_records(kept | {"step": np.concatenate(steps).astype(np.int32)})
        self._dtype = records.dtype

        data = records.view(np.uint8).reshape(len(records), -1).take(order, 0)
        each, firsts, counts = np.unique(owners[order], return_index=True, return_counts=True)
        for ticket, first, count in zip(each.tolist(), firsts.tolist(), counts.tolist(), strict=True):
            self._talk[ticket] += data[first : first + count].data
            if len(self._talk[ticket]) > MOST_IN_AN_EPISODE:
                self._is_listening[self.tickets == ticket] = False


def _narrow(name: str, dtype: np.dtype) -> Any:
    if name in _ROUGH:
        return np.float16
    return np.int32 if dtype == np.int64 else dtype
