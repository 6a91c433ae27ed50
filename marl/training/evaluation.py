"""Scores a policy on environments of its own, so that training never notices."""

from dataclasses import replace

import numpy as np

from marl.config.settings import Config
from marl.envs.registry import GAMES, build
from marl.envs.spec import EnvSpec
from marl.envs.streams import Purpose, derive_seed
from marl.experience.behaviours import Greedy
from marl.experience.collector import Collector
from marl.experience.pool import batch_options
from marl.experience.rollout import Episodes
from marl.experience.scorekeeper import Scorekeeper
from marl.negotiation.team import TeamPolicy
from marl.training.environments import evaluation_environments, labels


class Evaluator:
    def __init__(self, spec: EnvSpec, config: Config) -> None:
        self._policy, self._config = TeamPolicy(spec, config).eval(), config
        self.environments = evaluation_environments(config)
        self.labels = labels(self.environments)
        only_games = all(str(source) in GAMES for source, _ in self.environments)
        self.episodes = config.eval_episodes or (500 if only_games else 10)

    def play(self, weights: dict[str, np.ndarray], purpose: Purpose, film: bool = False) -> list[Episodes]:
        """Deterministic episodes on each environment. The seeds depend on `purpose` alone."""
        self._policy.load_weights(weights)
        results = []
        for source, kwargs in self.environments:
            # New instances every time: some environments replay a seed only in a fresh one.
            options = batch_options(self._policy.spec, self._config, self.episodes, derive_seed(purpose), film)
            with build(source, kwargs, replace(options, state=False)) as env:
                scores = Scorekeeper(env, film_every=env.copies * film)
                collector = Collector(env, Greedy(self._policy, derive_seed(purpose)), scores)
                results.append(collector.play_out())
        return results


def mean_score(results: list[Episodes]) -> float:
    return float(np.mean([episodes.mean_returns.mean() for episodes in results]))
