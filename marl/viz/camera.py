"""Films chosen episodes, with the negotiation under each frame."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from marl.batches import map_arrays
from marl.config.settings import PolicyConfig
from marl.envs.batched import BatchedEnv
from marl.envs.headless import advice_on
from marl.envs.spec import EnvSpec
from marl.errors import in_one_line
from marl.policy.actor import Actor
from marl.policy.inputs import ActorInput
from marl.policy.memory import State
from marl.policy.negotiation.rounds import Noise
from marl.viz.recordings import Clip, Reel
from marl.viz.strip import draw_strip
from marl.viz.trace import overhear, trace, trace_of

# In place of a trace.
WARMUP = "warmup: random actions"
NOT_KEPT = "the negotiation was not kept"


@dataclass(frozen=True)
class Filming:
    every: int = 0  # one in this many episodes, counted as they start; 0 films none
    first: int = 0
    strip: bool = True
    traces: bool = False  # also keep every step's trace, which takes memory in proportion to the episode


@dataclass(frozen=True)
class Caption:
    """What all the strips of a film have in common."""

    spec: EnvSpec
    links: int
    negotiates: bool

    @classmethod
    def of(cls, spec: EnvSpec, config: PolicyConfig, slots: int) -> "Caption":
        """Each agent hears in so many `slots`."""
        negotiates = config.rounds > 0
        return cls(spec, len(spec.agents) * slots * (negotiates and not config.deals), negotiates)

    def strip(self, step: int, score: float, heard: Any) -> Callable[[int], Image.Image]:
        remark = "first proposal (left) to action (right)" if self.negotiates else "no negotiation"
        if isinstance(heard, str):
            remark = heard
            heard = {}
        title = f"step {step}    return {score:.1f}"
        return functools.partial(draw_strip, spec=self.spec, trace=heard, title=title, remark=remark, links=self.links)


class Take(NamedTuple):
    """How to draw one step."""

    render: Callable[[], np.ndarray | None]
    strip: Callable[[int], Image.Image] | None


class Footage(Reel):
    """An episode as states, from an environment that can draw those later. That costs a collector next to nothing."""

    def __init__(
        self, fps: float, painter: Callable[..., np.ndarray], caption: Caption | None, draws_traces: bool = False
    ) -> None:
        super().__init__(fps)
        self._painter = painter
        self._draws_traces = draws_traces
        self._caption = caption
        self._pose = self._record = np.dtype(np.void)  # as they come
        self._latest: tuple[bytes, float, Any] = (b"", 0.0, None)  # kept or not, since it may be the last

    def add(self, pose: np.ndarray, score: float, heard: Any) -> None:
        """Call on every step."""
        # Bytes cross to another process far sooner than many small arrays.
        self._latest = (pose.tobytes(), score, heard.tobytes() if isinstance(heard, np.void) else heard)
        self._pose = pose.dtype
        self._record = heard.dtype if isinstance(heard, np.void) else self._record
        if self.wants_frame:
            self.frames.append(self._latest)
            self._thin()
        self.length += 1

    def drawn(self) -> Clip:
        clip = Clip(self.fps)
        clip.stride = self.stride
        for step in range(self.length):
            if clip.wants_frame:
                _shoot(clip, self._take(step, *self.frames[step // self.stride]))
            else:
                clip.add(None)
        _end(clip, self._take(self.length - 1, *self._latest))
        return clip

    def _take(self, step: int, pose: bytes, score: float, heard: Any) -> Take:
        render = functools.partial(self._painter, np.frombuffer(pose, self._pose))
        if self._caption is None:
            return Take(render, None)
        if isinstance(heard, bytes):
            heard = trace_of(self._caption.spec, np.frombuffer(heard, self._record)[0])
        if self._draws_traces:
            render = functools.partial(render, heard)
        return Take(render, self._caption.strip(step, score, heard))


class Camera:
    def __init__(self, env: BatchedEnv, actor: Actor, filming: Filming) -> None:
        self._env = env
        self._actor = actor
        self._filming = filming
        self._caption = Caption.of(env.spec, actor.config, actor.network.exchange.slots) if filming.strip else None
        self._draws_later = env.draws_poses and not filming.traces
        self.rolling: dict[int, Clip | Footage] = {}  # by copy
        self._heard: dict[int, Any] = {}  # of the decision in force
        self._latest: dict[int, Take] = {}  # of each clip
        self._seconds = 0.0

    def start(self, copies: np.ndarray, started: int) -> None:
        """`started` episodes began before these."""
        if every := self._filming.every:
            env = self._env
            for copy in copies[(started - self._filming.first + np.arange(len(copies))) % every == 0].tolist():
                self._heard[copy] = {}
                if self._draws_later:
                    self.rolling[copy] = Footage(env.spec.fps, env.painter(copy), self._caption, env.draws_traces)
                else:
                    self.rolling[copy] = Clip(env.spec.fps)
                self.shoot(copy, 0.0)

    def listen(self, inputs: ActorInput, state: State, noise: Noise, at_random: bool) -> None:
        """Call on every decision."""
        if not (self.rolling and (self._filming.strip or self._filming.traces)):
            return
        start = time.perf_counter()
        copies = list(self.rolling)

        def of(rows: Any) -> tuple[ActorInput, State, Noise]:
            return map_arrays(lambda part: part[rows].cpu(), (inputs, state, noise))

        if at_random:
            self._heard |= dict.fromkeys(copies, WARMUP)
        elif self._draws_later:
            self._heard |= zip(copies, overhear(self._actor, *of(np.array(copies))), strict=True)
        else:
            self._heard |= {copy: trace(self._actor, *of(slice(copy, copy + 1))) for copy in copies}
        self._seconds += time.perf_counter() - start

    def shoot(self, copy: int, score: float) -> None:
        start = time.perf_counter()
        film = self.rolling[copy]
        heard = self._heard[copy]
        if isinstance(film, Footage):
            film.add(self._env.pose(copy), score, heard)
        else:
            self._draw(film, copy, score, heard)
        self._seconds += time.perf_counter() - start

    def finish(self, copy: int) -> Clip | Footage | None:
        """That copy's film, if it has one. Call after its episode's last step, and before it begins another."""
        start = time.perf_counter()
        film = self.rolling.pop(copy, None)
        if isinstance(film, Clip):
            _end(film, self._latest.pop(copy))
        self._seconds += time.perf_counter() - start
        return film

    def take_seconds(self) -> float:
        """That filming has taken since the last call."""
        seconds = self._seconds
        self._seconds = 0.0
        return seconds

    def _draw(self, clip: Clip, copy: int, score: float, heard: Any) -> None:
        if self._filming.traces and clip.length:
            clip.traces.append(heard)
        strip = None if self._caption is None else self._caption.strip(clip.length, score, heard)
        render: Callable[[], np.ndarray | None] = functools.partial(self._env.render, copy)
        if self._env.draws_traces:
            render = functools.partial(self._env.painter(copy), self._env.pose(copy), heard)
        take = Take(functools.cache(render), strip)
        if self._env.lockstep and not clip.problem:
            with _noting_problems(clip):
                take.render()  # this step may be the last, and the copy will have moved on by `finish`
        self._latest[copy] = take
        _shoot(clip, take)


def _shoot(clip: Clip, take: Take) -> None:
    if clip.wants_frame and not clip.problem:
        with _noting_problems(clip):
            clip.add(take.render(), take.strip)
            return
    clip.add(None)


def _end(clip: Clip, take: Take) -> None:
    if clip.lacks_ending and not clip.problem:
        with _noting_problems(clip):
            clip.end_on(take.render(), take.strip)


@contextlib.contextmanager
def _noting_problems(clip: Clip) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a picture is never worth a run
        clip.problem = in_one_line(error) + advice_on(error)
