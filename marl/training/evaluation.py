"""A run's own evaluations: when it can afford one, how its policy plays, and its closing score."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from marl.config.automatic import SHARE_UNDER_LIMITS
from marl.config.settings import Config, Environment
from marl.envs.builtins import GAMES, STOCK
from marl.envs.spec import EnvSpec
from marl.policy.actor import Actor
from marl.policy.transplant import transplant
from marl.runs.opponents import Opponent, scored_seats
from marl.runs.statistics import Comparison, compare_paired, mean_interval
from marl.runs.wording import score_of
from marl.seeds import Purpose, derive_seed
from marl.state import Stateful
from marl.training.environments import evaluation_environments, labels, selection_environments
from marl.training.episode_metrics import BARGAINS, Played, gains_over, report
from marl.training.playing import UNLIMITED, Allowance, EvaluationPlan
from marl.viz.camera import Filming

SIMULATED = 200  # episodes of an evaluation on the simulator, at most
SIMULATED_PER_MINUTE = 25  # of those, for each minute of a run
# An evaluation may take this share of the steps since the last, and so many more. It waits until that buys a few.
SHARE = 0.15
EXTRA_STEPS = 1000
FEW_EPISODES = 5
# A closing score plays so many episodes, if they fit into that share of the run's steps, or into that many.
CLOSING = 100
CLOSING_SHARE = 0.25
CLOSING_STEPS = 10_000
# The parts of --eval-share. An evaluation may be played both ways, and a closer look takes the rest.
ON_THE_WAY = 1 / 4
AT_THE_END = 1 / 3
UNDER_LIMITS = 400  # episodes of an evaluation, if they fit, since a cost may be rare
PROBED = 50  # episodes at most, in that share of the steps
PROBING_SHARE = 0.2
TALK_BYTES = 2**20  # of the negotiation in each batch of an evaluation's episodes
COMPARING_EVERY = 3  # evaluations, of which the first also tries the other way of playing


@dataclass(frozen=True)
class Evaluation:
    """Callbacks may use `mean_return`, `score`, `deterministic` and `reports`."""

    reports: list[dict[str, Any]]  # for each environment: see docs/evaluation.md
    played: list[Played]
    env_changes: Mapping[str, Any]  # those of the training environments when it was played
    deterministic: bool
    scored: list[int]  # the seats that no opponent plays
    config: Config

    @property
    def mean_return(self) -> float:
        """Over episodes, environments, and the agents that no opponent plays."""
        return float(np.mean([each["mean_return"] for each in self.reports]))

    @property
    def score(self) -> float:
        """The same, with any payments from opponents."""
        return float(np.mean(list(map(score_of, self.reports))))

    @property
    def returns_by_team(self) -> dict[str, float]:
        """Over episodes and environments. It is empty where there is one team."""
        tables = [each.get("returns_by_team", {}) for each in self.reports]
        teams = dict.fromkeys(team for table in tables for team in table)
        return {team: float(np.mean([table[team] for table in tables if team in table])) for team in teams}

    def net_returns(self, seats: Sequence[int] | None = None, env: int | None = None) -> np.ndarray:
        """[episode]: what those agents earned and were paid, less the cost of talk, in one environment or over all.

        That cost counts, or the best checkpoint would be one from before the team learned to keep quiet.
        """
        net_returns = [
            each.earnings_of(self.scored if seats is None else seats, self.config.talk_cost)
            for each in (self.played if env is None else [self.played[env]])
        ]
        return _mean_by_episode(net_returns)

    def merits(self, env: int | None = None) -> np.ndarray:
        """[episode]: what the best checkpoint has the most of."""
        if (key := self.config.best_by_key) is None:
            return self.net_returns(env=env)
        sums = [each.entries.notes.sums_of(key) for each in (self.played if env is None else [self.played[env]])]
        return _mean_by_episode(sums) * (1 if key == self.config.best_by else -1)

    def excess(self, env: int | None = None) -> float:
        """How far its costs are over their limits, as shares of those, or zero if all are kept.

        A cost counts with its standard error. Otherwise the checkpoint that had been luckiest would be chosen.
        """
        total = 0.0
        for played in self.played if env is None else [self.played[env]]:
            for name, limit in self.config.cost_limit.items():
                costs = played.entries.notes.sums_of(name)
                cost = costs.mean() + costs.std() / math.sqrt(max(len(costs) - 1, 1))
                total += max(cost - limit, 0) / (abs(limit) or 1)
        return float(total)


def _mean_by_episode(by_env: list[np.ndarray]) -> np.ndarray:
    return np.mean([each[: min(map(len, by_env))] for each in by_env], 0)


def default_episodes(environments: list[Environment]) -> int:
    return 500 if all(str(source) in GAMES for source, _ in environments) else 10


def evaluation_of(
    actors: list[Actor], environments: list[Environment], plan: EvaluationPlan, env_changes: Mapping[str, Any]
) -> Evaluation:
    reports = []
    played = []
    for actor, label, environment in zip(actors, labels(environments), environments, strict=True):
        played.append(plan.play(actor, environment))
        figures = report(played[-1], actor, scored_seats(actor, plan.opponents))
        if plan.is_thorough:
            figures |= _further_figures(played[-1], actor, environment, plan)
        score = {"score": figures["mean_return"] + _mean_payment(played[-1], actor, plan)} if plan.opponents else {}
        limits = {"limits": _limits_in(played[-1], plan.config)} if plan.config.cost_limit else {}
        reports.append({**limits, "env": label, "deterministic": plan.deterministic, **figures, **score})
    scored = scored_seats(actors[0], plan.opponents)
    return Evaluation(reports, played, dict(env_changes), plan.deterministic, scored, plan.config)


def _limits_in(played: Played, config: Config) -> dict[str, dict[str, Any]]:
    limits = {}
    for name, limit in config.cost_limit.items():
        costs = played.entries.notes.sums_of(name)
        cost = float(costs.mean())
        limits[name] = {"limit": limit, "cost": cost, "interval": mean_interval(costs), "is_kept": cost <= limit}
    return limits


def _mean_payment(played: Played, actor: Actor, plan: EvaluationPlan) -> float:
    """To an agent that no opponent plays."""
    seats = scored_seats(actor, plan.opponents)
    return float((played.earnings_of(seats) - played.episodes.mean_returns_of(seats)).mean())


def _further_figures(played: Played, actor: Actor, environment: Environment, plan: EvaluationPlan) -> dict[str, Any]:
    figures: dict[str, Any] = {}
    if actor.config.deals:
        figures["over_acting_alone"] = gains_over(played, plan.play(actor.without_deals(), environment), actor)
    if played.details.bargains[0] is not None:
        figures["bargains"] = played.details.bargains[:BARGAINS].tolist()
    return figures


class Evaluator(Stateful):
    """All its evaluations play the same episodes, so that luck does not choose among a run's checkpoints."""

    saved = ("deterministic", "_count", "_last_step", "_length")

    def __init__(self, spec: EnvSpec, config: Config, opponents: Sequence[Opponent], stochastic: bool = True) -> None:
        """A `stochastic` algorithm learns how widely continuous actions spread."""
        self.actor = Actor(spec, config).eval()
        self._config = config
        self.deterministic = config.eval_deterministic is not False  # how the policy plays, as far as is known
        self._finds_out = config.eval_deterministic is None and (stochastic or spec.layout.heads > 0)
        self._teams = [
            tuple(seats.tolist()) for team, seats in self.actor.groups.teams.items() if team not in config.opponent
        ]
        self._count = self._last_step = 0
        self._length: float | None = None  # of an episode in the last evaluation
        # Every plan is made from this one, and so shares what it finds out about the environments.
        self._usual = EvaluationPlan(1, derive_seed(Purpose.EVALUATION), True, Filming(), config, opponents)
        if config.record_megabytes:
            self._usual = replace(self._usual, talk_bytes=TALK_BYTES)

        environments = selection_environments(config)
        self._fewest = UNDER_LIMITS if config.cost_limit else 0
        self.episodes = config.eval_episodes or max(default_episodes(environments), self._fewest)
        if all(str(source) in STOCK for source, _ in environments) and not config.eval_episodes:
            affordable = round(SIMULATED_PER_MINUTE * (config.minutes or SIMULATED))
            self.episodes = min(max(affordable, self.episodes), SIMULATED)

    @property
    def has_rivals(self) -> bool:
        """Several teams learn, so one's return says as much about the others as about itself."""
        return len(self._teams) > 1

    @property
    def has_played(self) -> bool:
        return self._count > 0

    def can_afford(self, steps: int, training_episodes: int) -> bool:
        """Whether an evaluation now would be a small share of the training since the last."""
        if self._config.eval_every:
            return True
        allowance = self._allowance(steps, training_episodes)
        needed = FEW_EPISODES * allowance.length
        return all(allowance.steps_in(each) >= needed for each in selection_environments(self._config))

    def play(
        self,
        weights: dict[str, np.ndarray],
        env_changes: Mapping[str, Any],
        steps: int,
        training_episodes: int,
        is_last: bool,
    ) -> Evaluation:
        """In the better way of playing, which it sometimes finds out anew."""
        self.actor.load_weights(weights)
        plan = self._plan(self.episodes, self._allowance(steps, training_episodes))
        evaluation = None
        # Greedy play tends to catch up, so a lone team that samples tries it every time.
        is_due = is_last or self._count % COMPARING_EVERY == 0 or not (self.deterministic or self.has_rivals)
        if self._finds_out and is_due:
            evaluation, is_clear = self._in_the_better_way(plan, env_changes)
            if is_last and not is_clear and (closer := self._closer_look(evaluation, steps)):
                evaluation, _ = self._in_the_better_way(closer, env_changes)
        evaluation = evaluation or self._played(plan, env_changes)

        self.deterministic = evaluation.deterministic
        self._length = max(each["length"]["mean"] for each in evaluation.reports)
        self._count += 1
        self._last_step = steps
        return evaluation

    def probe(
        self, weights: dict[str, np.ndarray], changes: Mapping[str, Any], steps: int, since: int, training_episodes: int
    ) -> Evaluation:
        """New episodes, in a share of the steps that training has taken `since` the last probe."""
        self.actor.load_weights(weights)
        length = self._length or (steps / training_episodes if training_episodes else math.inf)
        allowance = Allowance(PROBING_SHARE * (steps - since), length)
        plan = replace(self._plan(PROBED, allowance), seed=derive_seed(self._config.seed, Purpose.PROBING, steps))
        return self._played(replace(plan, talk_bytes=None), changes)

    def play_again(self, weights: dict[str, np.ndarray], deterministic: bool, like: Evaluation) -> Evaluation:
        """Other weights, on the episodes of that evaluation."""
        self.actor.load_weights(weights)
        plan = self._plan(len(like.net_returns()))
        return self._played(replace(plan, deterministic=deterministic), like.env_changes)

    def has_any_team_gained(self, new: dict[str, np.ndarray], old: dict[str, np.ndarray], like: Evaluation) -> bool:
        """Whether some team's new weights clearly beat its old ones, against the old weights of its rivals."""
        before = self.play_again(old, like.deterministic, like)
        newer = Actor(self.actor.spec, self._config)
        mixed = Actor(self.actor.spec, self._config)
        newer.load_weights(new)
        for seats in self._teams:
            mixed.load_weights(old)
            transplant(mixed, newer, {seat: seat for seat in seats})
            after = self.play_again(mixed.weights(), like.deterministic, like)
            if compare_paired(after.net_returns(seats), before.net_returns(seats)) is Comparison.HIGHER:
                return True
        return False

    def conclude(
        self, weights: dict[str, np.ndarray], deterministic: bool, changes: Mapping[str, Any], steps: int
    ) -> Evaluation:
        """The closing score."""
        self.actor.load_weights(weights)
        environments = evaluation_environments(self._config, changes)
        plan = replace(self._closing_plan(steps), deterministic=deterministic, is_thorough=True)
        return evaluation_of([self.actor] * len(environments), environments, plan, changes)

    def film(self, like: Evaluation, is_closing: bool = False) -> Evaluation:
        """The first episode of that evaluation again, or of the run's closing score.

        It is filmed where the run evaluates as it goes, so that all its GIFs look alike.
        """
        plan = self._closing_plan(0) if is_closing else self._plan(1)
        filming = Filming(1, strip=self._config.gif_strip)
        plan = replace(plan, episodes=1, filming=filming, deterministic=like.deterministic)
        return self._played(plan, like.env_changes)

    def _in_the_better_way(self, plan: EvaluationPlan, changes: Mapping[str, Any]) -> tuple[Evaluation, bool]:
        """Also returns whether the comparison was clear."""

        @functools.cache
        def play(sampling: tuple[int, ...]) -> Evaluation:
            if len(sampling) == sum(map(len, self._teams)):
                return self._played(replace(plan, deterministic=False), changes)
            return self._played(replace(plan, deterministic=True, sampling=sampling), changes)

        may_mix = self.has_rivals and self.actor.spec.layout.heads > 0
        gains = gains_from_sampling(play, self._teams, may_mix)
        everyone = tuple(seat for seats in self._teams for seat in seats)
        # A few episodes of a mix can all lose by chance.
        doubts = {Comparison.UNCLEAR, Comparison.LOWER} if may_mix else {Comparison.UNCLEAR}
        is_clear = Comparison.HIGHER in gains or doubts.isdisjoint(gains)
        return play(everyone if should_sample(gains, may_mix) else ()), is_clear

    def _closer_look(self, evaluation: Evaluation, steps: int) -> EvaluationPlan | None:
        """The last evaluation settles how the run plays, so it is worth more episodes where those are short."""
        length = max(each["length"]["mean"] for each in evaluation.reports)
        episodes = min(int(self._closing_steps(steps) / 4 / length), CLOSING)
        if self._config.eval_episodes or episodes < 2 * len(evaluation.net_returns()):
            return None
        return self._plan(episodes, Allowance(2 * episodes * length, length))

    def _allowance(self, steps: int, training_episodes: int) -> Allowance:
        if self._config.eval_episodes:
            return UNLIMITED
        length = self._length or (steps / training_episodes if training_episodes else math.inf)
        if self._config.eval_share is None:
            share = SHARE_UNDER_LIMITS if self._config.cost_limit else SHARE
            return Allowance(share * (steps - self._last_step) + EXTRA_STEPS, length)
        return Allowance(ON_THE_WAY * self._shared_out(steps - self._last_step), length)

    def _closing_steps(self, steps: int) -> float:
        if self._config.eval_share is None:
            return max(CLOSING_SHARE * steps, CLOSING_STEPS)
        return AT_THE_END * self._shared_out(steps)

    def _shared_out(self, steps: int) -> float:
        """What --eval-share allows for so many steps of training. Workers took those side by side."""
        return (self._config.eval_share or 0) * steps / max(self._config.workers, 1)

    def _closing_plan(self, steps: int) -> EvaluationPlan:
        """Its seed follows the run's, or a sweep's runs would all have the same luck."""
        config = self._config
        fewest = default_episodes(evaluation_environments(config))
        allowance = UNLIMITED if config.eval_episodes else Allowance(self._closing_steps(steps), self._length or 1, 2)
        plan = self._plan(config.eval_episodes or max(CLOSING, fewest, self._fewest), allowance)
        return replace(plan, seed=derive_seed(config.seed, Purpose.FINAL_SCORE))

    def _plan(self, episodes: int, allowance: Allowance = UNLIMITED) -> EvaluationPlan:
        return replace(self._usual, episodes=episodes, deterministic=self.deterministic, allowance=allowance)

    def _played(self, plan: EvaluationPlan, changes: Mapping[str, Any]) -> Evaluation:
        environments = selection_environments(self._config, changes)
        return evaluation_of([self.actor] * len(environments), environments, plan, changes)


MOST_TEAMS = 4  # that are tried one by one
OFFSET = 1 / 3  # the share of its losses that a mix wins back, at least

# Plays an evaluation in which the agents in these seats sample, and the others are greedy.
Play = Callable[[tuple[int, ...]], "Evaluation"]


def gains_from_sampling(play: Play, teams: Sequence[tuple[int, ...]], may_mix: bool) -> list[Comparison]:
    """How each team that learns does if it alone samples. Of many, those that greedy play serves worst are tried.

    Rivals that choose among discrete actions `may_mix` them.
    """
    greedy = play(())
    worst_first = sorted(teams, key=lambda seats: float(np.mean(greedy.net_returns(seats))))
    compare = _compare_allowing_for_mixing if may_mix else compare_paired
    return [compare(play(seats).net_returns(seats), greedy.net_returns(seats)) for seats in worst_first[:MOST_TEAMS]]


def _compare_allowing_for_mixing(sampled: np.ndarray, greedy: np.ndarray) -> Comparison:
    """Samples that are mistakes nearly always lose. Those of a mix also win, even if the mix is a little off."""
    gains = sampled[: len(greedy)] - greedy[: len(sampled)]
    is_offset = gains.clip(min=0).sum() > -OFFSET * gains.clip(max=0).sum()
    verdict = compare_paired(sampled, greedy)
    return Comparison.UNCLEAR if verdict is Comparison.LOWER and is_offset else verdict


def should_sample(gains: Sequence[Comparison], may_mix: bool) -> bool:
    """Rivals that may mix sample unless that is clearly worse. Anyone else samples only if it is clearly better.

    At a mixed equilibrium, sampling costs a team nothing, while its greedy play would be easy to exploit.
    """
    if Comparison.HIGHER in gains:
        return True
    return may_mix and Comparison.UNCLEAR in gains and Comparison.LOWER not in gains
