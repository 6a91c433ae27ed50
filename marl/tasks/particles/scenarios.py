"""Spread, tag, reference and speaker-listener. Their arguments have mpe2's names."""

import numpy as np

from marl.batches import Array, as_type
from marl.envs.batched import BatchOptions, fraction, whole_number
from marl.tasks.games.game import BAD, GOOD, colour_of
from marl.tasks.particles.world import Particle, Particles, lengths

MOST_DISCS = 1000  # of each kind
GREY = "#8b949e"
LANDMARK_COLOURS = [BAD, GOOD, colour_of(0)]  # red, green and blue, as agents observe them
CATCH = 10.0  # the reward for one, and the most that straying along an axis can cost


class Spread(Particles):
    """N agents cover N landmarks. `local_ratio` weighs an agent's own collisions against the team's distances."""

    def __init__(
        self,
        options: BatchOptions,
        N: int = 3,
        local_ratio: float = 0.5,
        max_cycles: int = 25,
        continuous_actions: bool = False,
    ) -> None:
        count = whole_number("N", N, 1, MOST_DISCS)
        self._local_ratio = fraction("local_ratio", local_ratio)
        # An observation ends with two values for what each other agent says, which is nothing.
        agents = [Particle(f"agent_{seat}", observed=6 * count, radius=0.15) for seat in range(count)]
        super().__init__(options, agents, [0.05] * count, count, max_cycles, continuous_actions)

    def observe(self, copies: np.ndarray, observations: Array) -> None:
        surroundings = self.surroundings(copies)
        observations[..., : surroundings.shape[-1]] = surroundings

    def pay(self, copies: np.ndarray) -> Array:
        count = self.agent_count
        distances = lengths(self.offsets(self.places[copies]))  # [copy, agent, disc]
        collisions = (distances[..., :count] < 2 * self.radii[0]).sum(2) - 1  # each touches itself
        uncovered = self.xp.amin(distances[..., count:], 1).sum(1)
        return -self._local_ratio * collisions - (1 - self._local_ratio) * uncovered[:, None]

    def colours(self, copy: int) -> list[str]:
        return [*map(colour_of, range(self.agent_count)), *[GREY] * self.agent_count]


class Tag(Particles):
    """Slow adversaries chase quick prey among obstacles."""

    landmark_reach = 0.9

    def __init__(
        self,
        options: BatchOptions,
        num_good: int = 1,
        num_adversaries: int = 3,
        num_obstacles: int = 2,
        max_cycles: int = 25,
        continuous_actions: bool = False,
    ) -> None:
        prey = whole_number("num_good", num_good, 1, MOST_DISCS)
        hunters = whole_number("num_adversaries", num_adversaries, 1, MOST_DISCS)
        obstacles = whole_number("num_obstacles", num_obstacles, 0, MOST_DISCS)
        discs = hunters + prey + obstacles
        observed = 2 + 2 * discs + 2 * prey
        agents = [Particle(f"adversary_{seat}", observed, 0.075, thrust=3.0, top_speed=1.0) for seat in range(hunters)]
        agents += [Particle(f"agent_{seat}", observed - 2, 0.05, thrust=4.0, top_speed=1.3) for seat in range(prey)]
        super().__init__(options, agents, [0.2] * obstacles, discs, max_cycles, continuous_actions)
        self._hunters = hunters

    def observe(self, copies: np.ndarray, observations: Array) -> None:
        """After its surroundings, an agent sees the velocities of all the prey but itself."""
        hunters = self._hunters
        surroundings = self.surroundings(copies)
        velocities = self.velocities[copies]
        rows, _, width = surroundings.shape
        observations[..., :width] = surroundings
        observations[:, :hunters, width:] = velocities[:, hunters:].reshape(rows, 1, -1)
        of_other_prey = velocities[:, self.others[hunters:, hunters:]]
        observations[:, hunters:, width:-2] = of_other_prey.reshape(observations[:, hunters:, width:-2].shape)

    def pay(self, copies: np.ndarray) -> Array:
        xp = self.xp
        places = self.places[copies]
        hunters = places[:, : self._hunters]
        prey = places[:, self._hunters : self.agent_count]
        touching = self.radii[0] + self.radii[self._hunters]
        catches = (lengths(prey[:, :, None] - hunters[:, None]) < touching).sum(2)  # [copy, prey]

        out = abs(prey)
        straying = xp.where(out < 1, 10 * (out - 0.9).clip(min=0), xp.exp(2 * out.clip(max=10) - 2).clip(max=CATCH))
        to_each_hunter = CATCH * catches.sum(1)[:, None] * xp.ones_like(hunters[..., 0])
        return xp.concatenate([to_each_hunter, -CATCH * catches - straying.sum(2)], 1)

    def colours(self, copy: int) -> list[str]:
        prey = self.agent_count - self._hunters
        return [BAD] * self._hunters + [GOOD] * prey + [GREY] * (len(self.radii) - self.agent_count)


class _Errands(Particles):
    """Two agents and three landmarks. Each agent is given a goal, which is where it wants the other to go."""

    def __init__(
        self, options: BatchOptions, agents: list[Particle], radius: float, max_cycles: int, continuous_actions: bool
    ) -> None:
        super().__init__(options, agents, [radius] * 3, 0, max_cycles, continuous_actions)
        self.goals = np.zeros((self.copies, 2), np.int64)  # landmarks

    def set_out(self, copies: np.ndarray) -> None:
        self.goals[copies] = as_type(3 * self.random.uniform(copies, 2), "int64")

    def goal_colours(self, copies: np.ndarray, faint: float) -> Array:
        """[copy, agent, 3]: red, green and blue, of which the goal's own is brighter by a half."""
        return faint + 0.5 * (self.goals[copies][..., None] == self._range(3))

    def misses(self, copies: np.ndarray) -> Array:
        """[copy, agent]: how far the other is from this one's goal."""
        places = self.places[copies]
        goals = places[self._range(len(places))[:, None], 2 + self.goals[copies]]
        return lengths(places[:, self.others[:, 0]] - goals)

    def _state_arrays(self) -> dict[str, np.ndarray]:
        return super()._state_arrays() | {"goals": self.goals}


class Reference(_Errands):
    """Both move, and both speak. `local_ratio` weighs an agent's own goal against the mean of the two."""

    def __init__(
        self, options: BatchOptions, local_ratio: float = 0.5, max_cycles: int = 25, continuous_actions: bool = False
    ) -> None:
        self._local_ratio = fraction("local_ratio", local_ratio)
        agents = [Particle(f"agent_{seat}", observed=21, words=10) for seat in range(2)]
        super().__init__(options, agents, 0.05, max_cycles, continuous_actions)

    def observe(self, copies: np.ndarray, observations: Array) -> None:
        observations[..., :2] = self.velocities[copies]
        observations[..., 2:8] = self.to_landmarks(self.places[copies])
        observations[..., 8:11] = self.goal_colours(copies, faint=0.25)
        observations[..., 11:] = self.said[copies][:, self.others[:, 0]]

    def pay(self, copies: np.ndarray) -> Array:
        misses = self.misses(copies)
        return -self._local_ratio * misses - (1 - self._local_ratio) * misses.mean(1)[:, None]

    def colours(self, copy: int) -> list[str]:
        return [*(LANDMARK_COLOURS[goal] for goal in self.goals[copy, ::-1]), *LANDMARK_COLOURS]


class SpeakerListener(_Errands):
    """The speaker knows the goal and cannot move. The listener moves and cannot speak."""

    def __init__(self, options: BatchOptions, max_cycles: int = 25, continuous_actions: bool = False) -> None:
        speaker = Particle("speaker_0", observed=3, radius=0.075, thrust=0.0, words=3)
        listener = Particle("listener_0", observed=11, radius=0.075)
        super().__init__(options, [speaker, listener], 0.04, max_cycles, continuous_actions)

    def observe(self, copies: np.ndarray, observations: Array) -> None:
        observations[:, 0, :3] = self.goal_colours(copies, faint=0.15)[:, 0]
        observations[:, 1, :2] = self.velocities[copies][:, 1]
        observations[:, 1, 2:8] = self.to_landmarks(self.places[copies])[:, 1]
        observations[:, 1, 8:] = self.said[copies][:, 0]

    def pay(self, copies: np.ndarray) -> Array:
        cost = self.misses(copies)[:, 0] ** 2
        return -self.xp.stack([cost, cost], 1)

    def colours(self, copy: int) -> list[str]:
        return [GREY, LANDMARK_COLOURS[self.goals[copy, 0]], *LANDMARK_COLOURS]
