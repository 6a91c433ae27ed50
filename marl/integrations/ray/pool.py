"""A pool of Ray actors. One that is lost is replaced, and the batch that it owed is collected again."""

import contextlib
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import ray
from ray.exceptions import GetTimeoutError, NodeDiedError, ObjectLostError, OutOfMemoryError, RayActorError

from marl.config.settings import Config
from marl.envs.spec import EnvSpec
from marl.errors import RunError, say
from marl.integrations.ray.connection import connected
from marl.integrations.ray.parcel import Parcel
from marl.processes import ONE_THREAD
from marl.rollout.collector import CollectRequest
from marl.rollout.pool import MakeExploration, copies_of
from marl.rollout.rollout import Rollout
from marl.rollout.workers import START_SECONDS, RemotePool, Worker, answer_in, encode_call, hung
from marl.runs.opponents import Opponent
from marl.seeds import derive_seed

MAX_LOSSES_IN_A_ROW = 3  # more is the environment crashing, not the cluster
_LOST = (RayActorError, ObjectLostError, NodeDiedError, OutOfMemoryError)


class _Actor(Worker):
    def __init__(self, parcel: Parcel) -> None:
        self._parcel = parcel
        self._code = tempfile.TemporaryDirectory(prefix="marl-code-")

    def _take_job(self, request: bytes) -> None:
        self._parcel.unpack(Path(self._code.name))
        super()._take_job(request)

    def end(self) -> None:
        self.reply(b"")
        self._code.cleanup()


class RayPool(RemotePool):
    def __init__(
        self, spec: EnvSpec, config: Config, explore: MakeExploration, address: str, opponents: Sequence[Opponent] = ()
    ) -> None:
        super().__init__(spec, config, explore, opponents)
        self._config = config
        self._parcel = Parcel.of([config])
        self._changes: Mapping[str, Any] = {}
        self._restarted: set[int] = set()  # workers replaced since the last batch
        self._actors: list[Any] = []
        self._idle = False
        self._connection = contextlib.ExitStack()
        try:
            self._connection.enter_context(connected(address, len(self._jobs)))
            # Where CPUs are short, actors share them. Ray would have them wait for ever.
            free = ray.available_resources().get("CPU", 0)
            if free < len(self._jobs):
                say(f"The cluster has {free:g} free CPUs for {len(self._jobs)} workers, so some will share.")
            self._actors = [self._new_actor(cpus=int(worker + 1 <= free)) for worker in range(len(self._jobs))]
            self._gather(self._jobs, lambda: None, self._timeout + START_SECONDS, is_job=True)
        except BaseException:
            self.close()
            raise

    def collect(
        self, weights: dict[str, np.ndarray], request: CollectRequest, meanwhile: Callable[[], None] = lambda: None
    ) -> Rollout:
        rollout = super().collect(weights, request, meanwhile)
        copies = [copies_of(self._config, worker) for worker in sorted(self._restarted)]
        self._restarted.clear()
        return replace(rollout, restarted=np.ravel(copies).astype(int))

    def restart(self, changes: Mapping[str, Any], key: int) -> None:
        self._changes = changes
        super().restart(changes, key)

    def state_dict(self) -> dict[str, Any] | None:
        state = super().state_dict()
        return None if self._restarted else state

    def close(self) -> None:
        if self._idle:  # let them close their environments
            ray.wait([actor.end.remote() for actor in self._actors], num_returns=len(self._actors), timeout=5)
        while self._actors:
            ray.kill(self._actors.pop())
        self._idle = False
        self._connection.close()

    def _answers(self, request: bytes, meanwhile: Callable[[], None]) -> list[Any]:
        return self._gather([ray.put(request)] * len(self._actors), meanwhile, self._timeout)  # one copy for all

    def _gather(self, requests: list, meanwhile: Callable[[], None], timeout: float, is_job: bool = False) -> list[Any]:
        self._idle = False
        replies = [actor.reply.remote(request) for actor, request in zip(self._actors, requests, strict=True)]
        meanwhile()
        answers = []
        for worker, reply in enumerate(replies):
            try:
                answers.append(_answer(reply, worker, timeout))
            except _LOST:
                answers.append(self._replace(worker, [] if is_job else [requests[worker]]))
        self._idle = True
        return answers

    def _replace(self, worker: int, owed: list) -> Any:
        """A new actor takes the job, starts episodes of its own, and answers what the old one owed."""
        for _ in range(MAX_LOSSES_IN_A_ROW):
            say(f"Worker {worker} was lost. Another takes its place.")
            ray.kill(self._actors[worker])
            self._actors[worker] = actor = self._new_actor(cpus=0)  # its CPU may have gone with its node
            self._restarted.add(worker)
            unseen = derive_seed(time.time_ns())  # or it would play its first episodes again
            try:
                for each in (self._jobs[worker], encode_call("restart", self._changes, unseen), *owed):
                    answer = _answer(actor.reply.remote(each), worker, self._timeout + START_SECONDS)
                return answer
            except _LOST as error:
                cause = error
        raise RunError(f"Worker {worker} was lost {MAX_LOSSES_IN_A_ROW + 1} times in a row: {cause}")

    def _new_actor(self, cpus: int) -> Any:
        options: dict[str, Any] = {"num_cpus": cpus, "scheduling_strategy": "SPREAD"}
        return ray.remote(_Actor).options(**options, runtime_env={"env_vars": ONE_THREAD}).remote(self._parcel)


def _answer(reply: Any, worker: int, timeout: float) -> Any:
    try:
        return answer_in(ray.get(reply, timeout=min(timeout, 10**6)), worker)
    except GetTimeoutError:
        raise hung(worker, timeout) from None
