"""The algorithms, and what one of your own is built from: see docs/extending.md."""

from marl.algorithms.base import Algorithm, OnPolicy
from marl.algorithms.ddpg import DDPG, MADDPG
from marl.algorithms.happo import HAPPO
from marl.algorithms.losses import live_mean
from marl.algorithms.off_policy import OffPolicy
from marl.algorithms.optimiser import Optimiser
from marl.algorithms.ppo import MAPPO, PPO
from marl.algorithms.qmix import QMIX
from marl.algorithms.returns import generalised_advantages, n_step_targets
from marl.algorithms.sac import MASAC, SAC
from marl.rollout.exploration import Exploration
from marl.rollout.rollout import Trajectory, Transitions

__all__ = [
    "DDPG",
    "HAPPO",
    "MADDPG",
    "MAPPO",
    "MASAC",
    "PPO",
    "QMIX",
    "SAC",
    "Algorithm",
    "Exploration",
    "OffPolicy",
    "OnPolicy",
    "Optimiser",
    "Trajectory",
    "Transitions",
    "generalised_advantages",
    "live_mean",
    "n_step_targets",
]
