"""Plays episodes in environments of their own, so that training never notices."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from marl.config.settings import Config, Environment
from marl.envs.batched import BatchOptions
from marl.envs.registry import build, is_batched
from marl.envs.survey import follows_seeds
from marl.policy.actor import Actor
from marl.rollout.collector import Collector
from marl.rollout.exploration import Playing
from marl.rollout.host import EpisodeStatistics, HostArena
from marl.rollout.listener import Listener
from marl.rollout.logbook import Logbook
from marl.runs.opponents import Opponent, scored_seats
from marl.seeds import derive_seed, seeded_globals
from marl.training.episode_metrics import EpisodeMetrics, Played
from marl.viz.camera import Filming

AT_ONCE = 50
AT_ONCE_IF_BUILT_IN = 500  # copies
BUILT_IN_DISCOUNT = 50  # so many steps of a built-in environment count as one, since all its copies step in one call
FEWEST_SIDE_BY_SIDE = 5  # episodes. Fewer are played sooner than it can be found out whether they may be
CHECKED = 10  # episodes
OVERRUN = 3  # episodes that turn out so many times longer than was allowed for are given up


@dataclass(frozen=True)
class Allowance:
    """A limit on the steps that are played in each environment. Fewer episodes are then played, but whole ones."""

    steps: float = math.inf
    length: float = 1  # a first guess at an episode's
    least: int = 1  # episodes that are played whatever they cost

    def steps_in(self, environment: Environment) -> float:
        return self.steps * (BUILT_IN_DISCOUNT if is_batched(environment[0]) else 1)


UNLIMITED = Allowance()


@dataclass(frozen=True)
class EvaluationPlan:
    """How episodes are played."""

    episodes: int
    seed: int
    deterministic: bool  # for the run's own agents. Each opponent plays in its own way
    filming: Filming
    config: Config
    opponents: Sequence[Opponent] = ()
    sampling: Sequence[int] = ()  # seats that sample, even if the rest are greedy
    allowance: Allowance = UNLIMITED
    at_once: int | None = None  # episodes that are played side by side, if not the usual number
    is_thorough: bool = False  # an evaluation also reports what takes more play, or much room
    talk_bytes: float | None = None  # if it is set, episodes are recorded, with so much of their negotiation
    episode_seed: int | None = None  # for every episode, in place of those that follow from `seed`
    # By environment, as that is found out. Plans that share this need to find it out only once.
    follow_seeds: dict[str, bool] = field(default_factory=dict)
    checked: set[str] = field(default_factory=set)  # those of them that have also been played in turn

    def collector(self, statistics: EpisodeStatistics, actor: Actor, seed: int) -> Collector:
        sampled = np.zeros(len(actor.spec.agents), bool)
        sampled[list(self.sampling) if self.deterministic else scored_seats(actor, self.opponents)] = True
        for opponent in self.opponents:
            sampled[opponent.seats_in(actor)] = opponent.is_heard and not opponent.deterministic
        # With dice of their own, samples leave the radio's noise and the opponents' luck as they are in greedy play.
        rng = np.random.default_rng(seed)
        dice = np.random.default_rng([seed, 1])
        playing = Playing(actor, rng, sampled, dice)
        env = statistics.env
        env.fixed_seed = self.episode_seed
        listener = None if self.talk_bytes is None else Listener(actor, env.copies, self.talk_bytes, has_progress=False)
        return Collector(HostArena(statistics, playing, self.opponents, Logbook(env, listener)), playing)

    def play(self, actor: Actor, environment: Environment) -> Played:
        played = Played.concatenate(list(self.in_batches(actor, environment)))
        key = repr(environment)
        # New instances that all give one score may differ from a used one, in a way too late or too rare to survey.
        is_steady = len(played.episodes.lengths) >= FEWEST_SIDE_BY_SIDE and not _varies(played)
        if is_steady and self.follow_seeds.get(key) and key not in self.checked:
            self.checked.add(key)
            in_turn = replace(self, episodes=min(self.episodes, CHECKED), follow_seeds={key: False})
            if _varies(in_turn.play(actor, environment)):
                self.follow_seeds[key] = False
                return self.play(actor, environment)
        return played

    def in_batches(self, actor: Actor, environment: Environment) -> Iterator[Played]:
        """Yields each batch of episodes once they are over."""
        options = BatchOptions.like(actor.spec, episode_limit=self.config.episode_limit, state=False)
        if is_batched(environment[0]):
            return self._side_by_side(actor, environment, options, self.at_once or AT_ONCE_IF_BUILT_IN)
        # A run with one copy may have it because no second can be open.
        if (
            self.config.copies > 1
            and self.episodes >= FEWEST_SIDE_BY_SIDE
            and self._follows_seeds(environment, options)
        ):
            return self._side_by_side(actor, environment, options, min(self.at_once or AT_ONCE, AT_ONCE))
        return self._in_turn(actor, environment, options)

    def _follows_seeds(self, environment: Environment, options: BatchOptions) -> bool:
        if (key := repr(environment)) not in self.follow_seeds:
            self.follow_seeds[key] = follows_seeds(environment, options)
        return self.follow_seeds[key]

    def _side_by_side(
        self, actor: Actor, environment: Environment, options: BatchOptions, at_once: int
    ) -> Iterator[Played]:
        """Each episode gets a new instance."""
        done = steps = 0
        while copies := min(at_once, self._affordable(environment, done, steps)):
            filming = replace(self.filming, first=-done)
            draw = filming.every > 0 and -done % filming.every < copies
            seed = derive_seed(self.seed, done)
            with seeded_globals(seed), build(*environment, replace(options, copies=copies, draw=draw)) as env:
                env.seed(self.seed, done)
                metrics = EpisodeMetrics(env, actor, filming)
                collector = self.collector(metrics, actor, seed)
                played = metrics.played(collector, OVERRUN * self.allowance.steps_in(environment))
            done += len(played.episodes.lengths)
            steps += collector.steps_played
            yield played

    def _in_turn(self, actor: Actor, environment: Environment, options: BatchOptions) -> Iterator[Played]:
        """One instance plays them all, as in a plain loop. New ones would all start their counters and dice alike."""
        with seeded_globals(derive_seed(self.seed, 0)):
            env = build(*environment, replace(options, draw=self.filming.every > 0))
        with env:
            metrics = EpisodeMetrics(env, actor, self.filming)
            collector = None
            done = 0
            while collector is None or self._affordable(environment, done, collector.steps_played):
                with seeded_globals(seed := derive_seed(self.seed, done)):
                    env.seed(self.seed, done)
                    if collector is None:
                        collector = self.collector(metrics, actor, seed)
                    else:
                        collector.restart()
                    played = metrics.played(collector)
                done += 1
                yield played

    def _affordable(self, environment: Environment, done: int, steps: int) -> int:
        """How many more episodes to play, after those that are `done` took so many steps."""
        length = steps / done if done else self.allowance.length
        fitting = (self.allowance.steps_in(environment) - steps) / length
        return int(min(self.episodes - done, max(fitting, self.allowance.least - done, 0)))


def _varies(played: Played) -> bool:
    return bool(np.ptp(played.episodes.returns, axis=0).any())
