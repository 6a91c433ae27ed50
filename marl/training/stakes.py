"""Tells from rewards whether agents that nobody has put into teams are rivals.

One team is trained for the sum of its rewards. If no play can change that sum, it learns nothing.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from marl.batches import in_numpy
from marl.config.settings import Config
from marl.envs.batched import BatchOptions
from marl.envs.spec import EnvSpec
from marl.envs.survey import SEED, Moment, opened, random_play
from marl.errors import UsageError
from marl.policy.groups import SWARM, team_name, teams_of
from marl.rollout.rollout import Rollout
from marl.training.callbacks import Callback
from marl.training.trainer import Training

MOST_STEPS = 2000  # of random play
LOOKING_EVERY = 20
ENOUGH_TRANSFERS = 10
ENOUGH_EPISODES = 20  # that show a sum to be constant
ENOUGH_ROWS = 100  # for a correlation between two agents' rewards
OPPOSED = -0.5  # one that is worth a word
ADVICE = "Add --teams each or by-name if they are rivals, or --teams one if they are not."


def rival_teams(spec: EnvSpec, config: Config) -> str | dict[str, list[str]] | None:
    """A value of --teams, if random play shows that one agent's gain is always another's loss."""
    rewards, returns, lengths = _tables(_trial(spec, config))
    if _is_a_tug_of_war(rewards) and _transfers(rewards) >= ENOUGH_TRANSFERS:
        return _sides(spec.agents, rewards)
    if len(returns) < ENOUGH_EPISODES or not _has_constant_sum(returns) or np.allclose(returns, returns[0]):
        return None
    total = returns[0].sum()
    if np.isclose(total, 0, atol=_rounding(returns)) or np.ptp(lengths) == 0:
        return _sides(spec.agents, rewards)
    if total > 0:  # a team could still learn to get the prize sooner
        raise UsageError(f"In random play, the agents always share a return of {total:g} between them. {ADVICE}")
    return None  # and here, to put the penalty off


def require_a_moving_mean(spec: EnvSpec, config: Config, reader: str) -> None:
    """`reader` is a flag that goes by the mean return over all that learn."""
    if len(set(teams_of(spec.agents, config.teams))) > 1 and not config.opponent:
        rewards, _, _ = _tables(_trial(spec, config))
        if _has_constant_sum(rewards) and _transfers(rewards) >= ENOUGH_TRANSFERS:
            raise UsageError(
                f"{reader} goes by the mean return, which cannot move between rivals in a zero-sum game. "
                "Give one team an --opponent, and the other's return is the score."
            )


def _trial(spec: EnvSpec, config: Config) -> list[Moment]:
    moments: list[Moment] = []
    with opened(config.environments[0], BatchOptions.like(spec, episode_limit=config.episode_limit)) as env:
        for moment in random_play(env, SEED):
            moments.append(replace(moment, observations=()))  # pictures would fill the memory
            if len(moments) >= MOST_STEPS or (len(moments) % LOOKING_EVERY == 0 and _is_settled(moments)):
                break
    return moments


def _is_settled(moments: list[Moment]) -> bool:
    """More play could not show that they are rivals, or is not needed to."""
    rewards, returns, _ = _tables(moments)
    if _is_a_tug_of_war(rewards) and _transfers(rewards):
        return _transfers(rewards) >= ENOUGH_TRANSFERS
    # A prize could go to the same agent three times by chance. Pay that differs from step to step is no prize.
    is_a_wage = rewards.all() or (rewards.any(1).all() and not _has_constant_sum(rewards))
    is_fixed = is_a_wage and len(returns) > 2 and np.allclose(returns, returns[0])
    return bool(is_fixed) or len(returns) >= ENOUGH_EPISODES or not _has_constant_sum(returns)


def _tables(moments: list[Moment]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Rewards [step, agent], returns [episode, agent] and lengths [episode]."""
    rewards = np.array([moment.rewards for moment in moments], float)
    ends = np.flatnonzero([moment.ended for moment in moments])
    return rewards, np.diff(rewards.cumsum(0)[ends], axis=0, prepend=0), np.diff(ends, prepend=-1)


def _is_a_tug_of_war(rewards: np.ndarray) -> bool:
    """Every step has the same sum: over the agents or, since sides need not be equal in number, over the sides."""
    return _has_constant_sum(rewards) or _has_constant_sum(np.unique(rewards, axis=1))


def _has_constant_sum(rewards: np.ndarray) -> bool:
    """Over the agents, in every row of [row, agent]."""
    return not len(rewards) or np.ptp(rewards.sum(1)) <= _rounding(rewards)


def _rounding(rewards: np.ndarray) -> float:
    return 1e-5 * np.abs(rewards).max()


def _transfers(rewards: np.ndarray) -> int:
    """The rows in which one gains while another loses."""
    return int(np.count_nonzero((rewards.max(1) > 0) & (rewards.min(1) < 0)))


def _sides(agents: Sequence[str], rewards: np.ndarray) -> str | dict[str, list[str]]:
    """Those who are always paid alike are a team."""
    sides: dict[bytes, list[str]] = {}
    for agent, own in zip(agents, rewards.T, strict=True):
        sides.setdefault((own + 0.0).tobytes(), []).append(agent)  # adding turns -0.0 into 0.0
    if len(sides) == len(agents):
        return "each"
    names = [{team_name(agent) for agent in members} for members in sides.values()]
    if sum(map(len, names)) == len(set().union(*names)) == len(sides):
        return "by-name"
    return {f"team_{number}": members for number, members in enumerate(sides.values())}


class Teammates(Callback):
    """Watches a team that nobody chose. Rewards that random play was too short to find may yet show rivals."""

    def __init__(self) -> None:
        self._transfers: float = 0  # or -inf, once the sum has been other than zero
        self._first_rows: list[np.ndarray] = []

    def on_rollout_end(self, training: Training, rollout: Rollout) -> None:
        if self._transfers >= 0:
            self._refuse_a_zero_sum(rollout.rewards)
        if (rows := sum(map(len, self._first_rows))) < ENOUGH_ROWS:
            acts = in_numpy(rollout.trajectory.inputs.acts)
            self._first_rows.append(np.where(acts, rollout.rewards, np.nan)[:MOST_STEPS, :SWARM])
            if rows + len(acts) >= ENOUGH_ROWS and not training.config.reward_sharing:
                self._remark_on_opposed_rewards(training)

    def _refuse_a_zero_sum(self, rewards: np.ndarray) -> None:
        is_zero_sum = np.abs(rewards.sum(1)).max() <= _rounding(rewards)
        self._transfers += _transfers(rewards) if is_zero_sum else -np.inf
        if self._transfers >= ENOUGH_TRANSFERS:
            raise UsageError(f"The agents' rewards always add up to zero, so as one team they learn nothing. {ADVICE}")

    def _remark_on_opposed_rewards(self, training: Training) -> None:
        rewards = np.concatenate(self._first_rows)  # [row, agent], NaN where it did not act
        for first, second in zip(*np.triu_indices(rewards.shape[1], 1), strict=True):
            pair = rewards[:, [first, second]]
            pair = pair[np.isfinite(pair).all(1)]
            if len(pair) >= ENOUGH_ROWS and np.ptp(pair, axis=0).all() and np.corrcoef(pair.T)[0, 1] < OPPOSED:
                agents = training.actor.spec.agents
                training.console.notice(
                    f"{agents[first]} tends to lose when {agents[second]} gains, and as teammates they are trained "
                    f"for their sum. {ADVICE}"
                )
                return
