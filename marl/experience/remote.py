"""A pool whose workers are elsewhere. Subclasses carry bytes to them and back."""

import pickle
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import cloudpickle
import numpy as np

from marl.config.settings import Config
from marl.envs.registrations import export_registrations
from marl.envs.spec import EnvSpec
from marl.errors import RunError, UsageError, in_one_line
from marl.experience.collector import Order
from marl.experience.rollout import Rollout

START_SECONDS = 120  # on top of the timeout: importing torch and compiling the simulator take a while


class RemotePool(ABC):
    def __init__(self, spec: EnvSpec, config: Config) -> None:
        self._timeout = config.worker_timeout
        registered = export_registrations()
        try:
            self._jobs = [
                pickle.dumps((registered, cloudpickle.dumps((spec, config, worker))))
                for worker in range(max(config.workers, 1))
            ]
        except Exception as error:
            raise UsageError(
                f"The environment's factory cannot be sent to a worker ({in_one_line(error)}). "
                "Make what it needs inside the factory, or use --workers 0."
            ) from error

    def collect(
        self, weights: dict[str, np.ndarray], order: Order, meanwhile: Callable[[], None] = lambda: None
    ) -> Rollout:
        return Rollout.concatenate(self._answers(request("collect", weights, order), meanwhile))

    def restart(self, changes: Mapping[str, Any], key: int) -> None:
        self._answers(request("restart", changes, key), lambda: None)

    def state_dict(self) -> dict[str, Any] | None:
        states = self._answers(request("state_dict"), lambda: None)
        return {name: part for state in states for name, part in state.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._answers(request("load_state_dict", state), lambda: None)

    @abstractmethod
    def _answers(self, request: bytes, meanwhile: Callable[[], None]) -> list[Any]:
        """Each worker's, in order."""


def request(method: str, *arguments: Any) -> bytes:
    """A call to a method of a worker's own pool."""
    return pickle.dumps((method, arguments))


def answer_in(reply: bytes, worker: int) -> Any:
    failure, answer = pickle.loads(reply)
    if failure is not None:
        raise failure(f"Worker {worker} failed: {answer}")
    return answer


def hung(worker: int, seconds: float) -> RunError:
    return RunError(
        f"Worker {worker} hung: it gave no answer in {seconds:g} seconds. "
        "If the environment is only slow, raise --worker-timeout."
    )
