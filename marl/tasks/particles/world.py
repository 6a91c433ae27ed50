"""Discs on a plane: agents that push themselves about and speak, and landmarks that stand still."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from gymnasium import spaces
from PIL import Image, ImageDraw, ImageFont

from marl.batches import Array, as_type, library_of
from marl.envs.batched import BatchedEnv, BatchOptions, TimeStep, switch, whole_number
from marl.envs.spec import EnvSpec, Observation
from marl.envs.streams import Streams
from marl.tasks.games.game import INK

SECONDS = 0.1  # in a step
DAMPING = 0.25  # the share of its velocity that a disc loses on each step
STIFFNESS = 100.0  # the force for each unit by which two discs overlap
SOFTNESS = 1e-3  # the distance over which that force sets in
DIRECTIONS = np.array([[0.0, 0], [-1, 0], [1, 0], [0, -1], [0, 1]])  # stay, left, right, down, up

PIXELS = 400
SMOOTHING = 2  # a picture is drawn this many times as large, and then reduced
LEAST_REACH = 1.25  # of the view, from its middle to its edge


@dataclass(frozen=True)
class Particle:
    name: str
    observed: int  # the size of its observation
    radius: float = 0.05
    thrust: float = 5.0  # 0 for one that cannot move
    top_speed: float = np.inf
    words: int = 0  # that it can say


def lengths(vectors: Array) -> Array:
    """[..., 2] to [...]."""
    return library_of(vectors).sqrt(vectors[..., 0] ** 2 + vectors[..., 1] ** 2)


class Particles(BatchedEnv):
    """A scenario says what its agents observe and what they are paid. The agents come first among the discs."""

    landmark_reach = 1.0  # landmarks start within this of the middle, along each axis

    def __init__(
        self,
        options: BatchOptions,
        agents: Sequence[Particle],
        landmark_radii: Sequence[float],
        solid_discs: int,
        max_cycles: int,
        continuous_actions: bool,
    ) -> None:
        """Only the first `solid_discs` collide."""
        self._is_continuous = switch("continuous_actions", continuous_actions)
        self._steps = whole_number("max_cycles", max_cycles, 1)
        pairs = {
            agent.name: (spaces.Box(-np.inf, np.inf, (agent.observed,), np.float32), self._action_space(agent))
            for agent in agents
        }
        sizes = np.array([agent.observed for agent in agents])
        position_size = 2 if options.positions else 0
        state_size = int(sizes.sum()) if options.state else 0
        super().__init__(EnvSpec.of(pairs, position_size=position_size, state_size=state_size, fps=10), options)

        self.agent_count = count = len(agents)
        self.radii = np.array([*(agent.radius for agent in agents), *landmark_radii])
        self.others = np.array([np.delete(np.arange(count), seat) for seat in range(count)])  # [agent, other]
        self._solid_discs = solid_discs
        self._thrusts = np.array([agent.thrust for agent in agents])
        self._top_speeds = np.array([min(agent.top_speed, 1e30) for agent in agents])
        self._directions = DIRECTIONS
        self._choices = self.spec.layout.exists
        self._reaches = np.array([1.0] * count + [self.landmark_reach] * len(landmark_radii))
        self._in_state = np.flatnonzero(np.arange(sizes.max()) < sizes[:, None])[:state_size]

        words = max(agent.words for agent in agents)
        self._speaks = np.array([agent.words > 0 for agent in agents])
        # How many moves an action has, before or beside its words.
        self._moves = np.array([len(DIRECTIONS) if agent.thrust else int(not continuous_actions) for agent in agents])
        self._word_columns = (self._moves[:, None] + np.arange(words)) * self._speaks[:, None]  # [agent, word]

        self.random = Streams(self.copies)
        self.places = np.zeros((self.copies, len(self.radii), 2))
        self.velocities = np.zeros((self.copies, count, 2))
        self.said = np.zeros((self.copies, count, words))

    @abstractmethod
    def observe(self, copies: np.ndarray, observations: Array) -> None:
        """Fill in `observations` [copy, agent, feature], which are zero."""

    @abstractmethod
    def pay(self, copies: np.ndarray) -> Array:
        """Return the rewards, [copy, agent]."""

    @abstractmethod
    def colours(self, copy: int) -> list[str]:
        """Return each disc's."""

    def set_out(self, copies: np.ndarray) -> None:
        """Draw whatever a new episode needs besides the discs' places."""

    def offsets(self, places: Array) -> Array:
        """[copy, agent, disc, 2]: from each agent to each disc."""
        return places[:, None] - places[:, : self.agent_count, None]

    def surroundings(self, copies: np.ndarray) -> Array:
        """[copy, agent, feature]: an agent's velocity and place, and the offsets of the landmarks and of the others."""
        places = self.places[copies]
        own = places[:, : self.agent_count]
        to_others = places[:, self.others] - own[:, :, None]
        parts = [
            self.velocities[copies],
            own,
            self.to_landmarks(places),
            to_others.reshape(*own.shape[:2], 2 * (self.agent_count - 1)),
        ]
        return self.xp.concatenate(parts, -1)

    def to_landmarks(self, places: Array) -> Array:
        """[copy, agent, 2 * landmark]"""
        offsets = places[:, None, self.agent_count :] - places[:, : self.agent_count, None]
        return offsets.reshape(len(places), self.agent_count, 2 * (len(self.radii) - self.agent_count))

    def _action_space(self, agent: Particle) -> spaces.Space:
        moves = len(DIRECTIONS) if agent.thrust else 0
        if self._is_continuous:
            return spaces.Box(0, 1, (moves + agent.words,), np.float32)
        return spaces.Discrete(max(moves, 1) * max(agent.words, 1))

    def _begin(self, copies: np.ndarray, seeds: np.ndarray) -> Observation:
        self.random.seed(copies, seeds)
        uniform = self.random.uniform(copies, 2 * len(self.radii)).reshape(-1, len(self.radii), 2)
        self.places[copies] = (2 * uniform - 1) * self._reaches[:, None]
        self.velocities[copies] = 0
        self.said[copies] = 0
        self.set_out(copies)
        return self._observation(copies)

    def _advance(self, copies: np.ndarray, actions: np.ndarray) -> TimeStep:
        directions, said = self._continuous(actions) if self._is_continuous else self._discrete(actions)
        places = self.places[copies]
        velocities = self.velocities[copies]
        forces = directions * self._thrusts[:, None] + self._contact_forces(places)

        # A disc moves at the velocity that it had before the step.
        places[:, : self.agent_count] += SECONDS * velocities
        velocities = (1 - DAMPING) * velocities + SECONDS * forces
        self.places[copies] = places
        self.velocities[copies] = velocities / (lengths(velocities) / self._top_speeds).clip(min=1)[..., None]
        self.said[copies] = said * self._speaks[:, None]

        seen = self._observation(copies)
        truncated = seen.alive & (self._lengths[copies, None] + 1 >= self._steps)
        seen.alive &= ~truncated
        return TimeStep(seen, self.pay(copies), self.xp.zeros_like(truncated), truncated)

    def _discrete(self, actions: Array) -> tuple[Array, Array]:
        """Return the directions [copy, agent, 2] and the words [copy, agent, word]. An action numbers both."""
        numbers = as_type(actions[..., 0], "int64")
        said = (numbers // self._moves)[..., None] == self._range(self.said.shape[2])
        return self._directions[numbers % self._moves], as_type(said, "float64")

    def _continuous(self, actions: Array) -> tuple[Array, Array]:
        """Likewise. An action has a weight for each direction, and then one for each word."""
        weights = actions.clip(0, 1)
        said = weights[:, self._range(self.agent_count)[:, None], self._word_columns]
        directions = weights[..., 2:5:2] - weights[..., 1:5:2]  # right less left, and up less down
        return as_type(directions, "float64"), as_type(said, "float64")

    def _contact_forces(self, places: Array) -> Array | float:
        """[copy, agent, 2]. The offset from a disc to itself is zero, and so is its force."""
        if not self._solid_discs:
            return 0.0
        offsets = self.offsets(places[:, : self._solid_discs])
        distances = lengths(offsets).clip(min=1e-12)
        overlaps = (self.radii[: self.agent_count, None] + self.radii[: self._solid_discs] - distances) / SOFTNESS
        softened = overlaps.clip(min=0) + self.xp.log1p(self.xp.exp(-abs(overlaps).clip(max=50)))
        return self.xp.einsum("cad,cadx->cax", -STIFFNESS * SOFTNESS * softened / distances, offsets)

    def _observation(self, copies: np.ndarray) -> Observation:
        places = self.places[copies]
        seen = self._blank(len(places))
        self.observe(copies, seen.leaves[0])
        seen.alive[:] = True
        seen.masks[:] = self._choices
        seen.positions[:] = places[:, : self.agent_count, : self.spec.position_size]
        seen.global_state[:] = seen.leaves[0].reshape(len(places), -1)[:, self._in_state]
        return seen

    def _state_arrays(self) -> dict[str, np.ndarray]:
        return {"places": self.places, "velocities": self.velocities, "said": self.said, "random": self.random.counters}

    def render(self, copy: int = 0) -> np.ndarray:
        side = PIXELS * SMOOTHING
        picture = Image.new("RGB", (side, side), "white")
        pen = ImageDraw.Draw(picture, "RGBA")
        pen.font = ImageFont.load_default(13 * SMOOTHING)
        scale = side / 2 / max(LEAST_REACH, (np.abs(self.places[copy]).max(1) + self.radii).max())
        middles = side / 2 + scale * self.places[copy] * [1, -1]
        colours = self.colours(copy)
        for disc in reversed(range(len(self.radii))):  # agents are drawn last, and landmarks show through them
            is_agent = disc < self.agent_count
            fill = colours[disc] + "b0" * is_agent
            pen.circle(tuple(middles[disc]), scale * self.radii[disc], fill, INK if is_agent else None, SMOOTHING)
        for seat in np.flatnonzero(self.said[copy].any(1)):
            above = middles[seat] - [0, scale * self.radii[seat] + 4 * SMOOTHING]
            pen.text(tuple(above), f"says {self.said[copy, seat].argmax()}", INK, anchor="mb")
        pen.text((10 * SMOOTHING, 10 * SMOOTHING), f"step {self._lengths[copy]} of {self._steps}", INK)
        return np.asarray(picture.reduce(SMOOTHING))
