"""Scores a policy on environments of its own, so that training never notices."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from marl.config.settings import Config, Environment
from marl.envs.batched import BatchOptions
from marl.envs.builtins import GAMES
from marl.envs.registry import build, is_batched
from marl.envs.spec import EnvSpec
from marl.experience.behaviours import Greedy, Sampling
from marl.experience.camera import Filming
from marl.experience.collector import Collector
from marl.experience.rollout import Episodes
from marl.negotiation.team import TeamPolicy
from marl.seeds import Purpose, derive_seed
from marl.training.environments import evaluation_environments, labels
from marl.training.referee import Referee, report

AT_ONCE, AT_ONCE_IF_BUILT_IN = 50, 500  # copies


@dataclass(frozen=True)
class Evaluation:
    reports: list[dict[str, Any]]  # for each environment: see docs/evaluation.md
    episodes: list[Episodes]
    env_changes: Mapping[str, Any]  # those of the training environments when it was played

    @property
    def mean_return(self) -> float:
        """Over agents, episodes and environments."""
        return float(np.mean([each["mean_return"] for each in self.reports]))


@dataclass(frozen=True)
class Trial:
    """How episodes are played."""

    episodes: int
    seed: int
    deterministic: bool
    episode_limit: int | None
    filming: Filming

    def play(self, policy: TeamPolicy, environment: Environment, at_once: int | None = None) -> Iterator[Referee]:
        """Yields the referee of each batch of episodes, once they are over."""
        source, kwargs = environment
        at_once = at_once or (AT_ONCE_IF_BUILT_IN if is_batched(source) else AT_ONCE)
        for first in range(0, self.episodes, at_once):
            filming = replace(self.filming, first=-first)
            draw = filming.every > 0 and -first % filming.every < at_once
            copies, positions = min(at_once, self.episodes - first), policy.spec.position_size > 0
            # New instances every time: some environments replay a seed only in a fresh one.
            with build(source, kwargs, BatchOptions(copies, 0, self.episode_limit, draw, positions)) as env:
                env.seed(self.seed, first)
                behaviour = (Greedy if self.deterministic else Sampling)(policy, derive_seed(self.seed, first))
                referee = Referee(env, policy, filming)
                Collector(env, behaviour, referee).play_out()
            yield referee


def default_episodes(environments: list[Environment]) -> int:
    return 500 if all(str(source) in GAMES for source, _ in environments) else 10


def evaluation_of(
    policy: TeamPolicy, environments: list[Environment], trial: Trial, env_changes: Mapping[str, Any]
) -> Evaluation:
    reports, episodes = [], []
    for label, environment in zip(labels(environments), environments, strict=True):
        referees = list(trial.play(policy, environment))
        episodes.append(Episodes.concatenate([referee.episodes for referee in referees]))
        reports.append({"env": label, **report(referees, episodes[-1], policy.spec.agents)})
    return Evaluation(reports, episodes, dict(env_changes))


class Evaluator:
    """A run's own evaluations. Their seeds depend on their purpose alone."""

    def __init__(self, spec: EnvSpec, config: Config) -> None:
        self._policy, self._config = TeamPolicy(spec, config).eval(), config
        self.episodes = config.eval_episodes or default_episodes(evaluation_environments(config))

    def play(
        self, weights: dict[str, np.ndarray], purpose: Purpose, env_changes: Mapping[str, Any], film: bool
    ) -> Evaluation:
        config = self._config
        self._policy.load_weights(weights)
        filming = Filming(self.episodes * film, strip=config.gif_strip)
        trial = Trial(self.episodes, derive_seed(purpose), config.eval_deterministic, config.episode_limit, filming)
        return evaluation_of(self._policy, evaluation_environments(config, env_changes), trial, env_changes)
