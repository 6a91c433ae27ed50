"""Every setting of a run. Each field is a flag, a key of config.toml and a keyword of `marl.train`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from marl.config.algorithms import ALGORITHMS
from marl.config.options import (
    CODE,
    CURVE,
    ENV,
    FRACTION,
    NEAREST,
    NONE,
    NOT_NEGATIVE,
    POSITIVE,
    SCHEDULE,
    STAGES,
    SWITCH,
    TABLE,
    TEXT,
    WEIGHTS,
    count,
    number,
    one_of,
    option,
    several,
)

Code: TypeAlias = str | Callable[..., Any]
Environment: TypeAlias = tuple[Code, Mapping[str, Any]]  # with its keyword arguments

# fmt: off


@dataclass(frozen=True)
class RunConfig:
    """The run"""

    env: tuple[Code, ...] = option((), several(ENV),
        "an id, module:factory or file.py:factory; repeat it to train on several in turn")
    env_kwargs: tuple[Mapping[str, Any], ...] = option(({},), several(TABLE),
        "the environment's keyword arguments as JSON; once for all environments, or once for each")
    algo: str = option("maddpg", one_of(*ALGORITHMS),
        "ddpg or ppo with local critics; maddpg or mappo with centralised ones")
    steps: int | None = option(50_000, NONE | count(1), "stop after this many environment steps")
    minutes: float | None = option(None, NONE | POSITIVE, "stop after this many minutes")
    seed: int = option(0, count(0), "one seed gives one result, for a budget in steps")
    out: str | None = option(None, NONE | TEXT, "the run folder; none is runs/<name>-<time>")
    copies: int = option(8, count(1), "copies of the environment that each worker steps as one batch")
    workers: int = option(0, count(0), "subprocesses that collect; 0 collects in this process")
    worker_timeout: float = option(300.0, POSITIVE, "seconds that a worker may take over one batch")
    cluster: str | None = option(None, NONE | TEXT, "run the workers on Ray: local, auto, or a cluster's address")
    backend: str = option("marl", one_of("marl", "machin"), "whose code makes the updates: marl or machin")
    device: str = option("cpu", TEXT, "where the learner and its replay are: auto, or a torch device")
    threads: int = option(1, count(1), "threads for the learner; PPO splits each minibatch among them")
    episode_limit: int | None = option(10_000, NONE | count(1), "truncate an episode after this many steps")
    init_from: str | None = option(None, NONE | TEXT, "start from the weights of this run's best checkpoint")
    quiet: bool = option(False, SWITCH, "print only notices and errors")


@dataclass(frozen=True)
class WatchConfig:
    """Evaluating, recording and stopping"""

    eval_env: tuple[Code, ...] = option((), several(ENV),
        "where to score, if not in the training environments (for the walker simulator, the stock ones); repeatable")
    eval_env_kwargs: tuple[Mapping[str, Any], ...] = option(({},), several(TABLE),
        "keyword arguments for --eval-env; once for all, or once for each")
    eval_every: int | None = option(None, NONE | count(1), "steps between evaluations; none is ten a run")
    eval_episodes: int | None = option(None, NONE | count(1),
        "episodes in an evaluation; none is 10, or 500 of a built-in game")
    eval_deterministic: bool = option(True, SWITCH, "evaluate the policy's best guess rather than its samples")
    log_every: int | None = option(None, NONE | count(1), "steps between rows of metrics; none is 100 a run")
    wandb: str | None = option(None, NONE | TEXT, "mirror the run to this W&B project, or entity/project")
    checkpoint_seconds: float = option(50.0, NOT_NEGATIVE, "time between checkpoints; 0 saves after every batch")
    keep_checkpoints: int = option(3, count(1), "how many of the latest checkpoints to keep")
    gifs: bool = option(True, SWITCH, "record GIFs; a run ends with one of its best checkpoint")
    gif_every: int = option(0, count(0), "also record one in this many training episodes; 0 records none")
    eval_gifs: bool = option(False, SWITCH, "also record an episode of every evaluation")
    gif_strip: bool = option(True, SWITCH, "draw the negotiation under each frame")
    save_observations: int = option(0, count(0), "keep a uniform sample of this many training steps' observations")
    stop_at_score: float | None = option(None, NONE | number(), "stop when an evaluation reaches this mean return")
    stop_on_plateau: int | None = option(None, NONE | count(1), "stop after this many evaluations with no new best")
    curriculum: list[Mapping[str, Any]] | None = option(None, NONE | STAGES,
        "stages, as JSON: when an evaluation reaches the next one's score, its env_kwargs take effect")


@dataclass(frozen=True)
class PolicyConfig:
    """Negotiation and the policy"""

    rounds: int = option(2, count(0), "rounds of revision on each step; 0 is the silent baseline")
    history: int = option(1, count(0), "past (observation, action, reward) steps that an agent remembers")
    topology: Code | Mapping[str, list[str]] | None = option(
        None, NONE | one_of("line", "ring", "full") | NEAREST | TABLE | CODE,
        "who hears whom: line, ring, full, nearest:K or your own; none takes the environment's, else full")
    message_size: int = option(8, count(0), "learned values sent with each proposal")
    anneal_mean: float = option(0.8, FRACTION, "mean factor by which the revision rate falls each round")
    anneal_std: float = option(0.05, NOT_NEGATIVE, "deviation of that factor while training")
    drop_rate: float = option(0.0, FRACTION, "chance that an offer is lost on its way to a neighbour")
    share_observations: bool = option(False, SWITCH, "send observations and histories along with offers")
    share_parameters: bool = option(True, SWITCH, "teammates with equal spaces share their weights")
    agent_ids: bool = option(False, SWITCH, "tell each agent its own index")
    teams: str = option("one", one_of("one", "by-name"),
        "one team, or by-name: a team for each name before the last underscore")
    reward_split: str | float = option("own", one_of("own", "mean") | FRACTION,
        "an agent's share: own, its team's mean, or a mix from 0 (own) to 1 (mean)")
    action_repeat: int = option(1, count(1), "environment steps for which an action is held")
    normalise_observations: bool = option(True, SWITCH, "scale observations by their running statistics")
    hidden: int = option(64, count(2), "width of the policy's layers")
    distribution: str = option("gaussian", one_of("gaussian", "squashed", "beta"),
        "what PPO samples continuous actions from; squashed is a Gaussian before the tanh, not after")
    initial_std: float = option(0.5, POSITIVE, "its deviation at the start, where actions span -1 to 1")
    proposer: Code | None = option(None, NONE | CODE, "your own proposer: (inputs, outputs) -> module")
    reviser: Code | None = option(None, NONE | CODE, "your own reviser: (sizes) -> module")


@dataclass(frozen=True)
class LearnerConfig:
    """Learning"""

    discount: float = option(0.98, FRACTION, "weight of the next step's value")
    policy_lr: float = option(1e-3, POSITIVE, "the policy's learning rate")
    critic_lr: float = option(2e-3, POSITIVE, "the critic's learning rate")
    lr_schedule: str = option("linear", SCHEDULE, "constant, or falling to 0 over the budget: linear, cosine")
    max_grad_norm: float | None = option(10.0, NONE | POSITIVE, "limit on the length of each team's gradient")
    action_penalty: float = option(1e-3, NOT_NEGATIVE, "cost on unsquashed actions, against saturation")
    critic_hidden: int = option(128, count(2), "width of the critic's layers")
    critic: Code | None = option(None, NONE | CODE, "your own critic: (inputs, outputs) -> module")
    pooled_critic: bool = option(False, SWITCH,
        "a centralised critic reads each agent with shared weights, then pools them; good for agents that are alike")
    use_state: bool = option(False, SWITCH, "show env.state() to a centralised critic")
    reward_floor: float | None = option(None, NONE | number(), "raise lower rewards to this, for learning only")
    observation_bonus: Mapping[str, float] | Code | None = option(None, NONE | WEIGHTS | CODE,
        "then add, for learning only, weighted entries of the agent's next observation, or your function of them")
    shaping_curve: list[list[float]] | None = option(None, NONE | CURVE,
        "how much of the floor and the bonus applies over the budget, as [progress, share] points; none is all")
    reward_scale: float = option(1.0, POSITIVE, "then multiply rewards by this, for learning only")


@dataclass(frozen=True)
class DDPGConfig(LearnerConfig):
    """DDPG and MADDPG"""

    warmup: int = option(1000, count(0), "steps of random actions before the first update")
    update_every: str | int = option("episode", one_of("episode") | count(1),
        "update after each episode, or every this many steps")
    overlap: bool = option(False, SWITCH, "collect the next batch during the updates, with the weights before them")
    update_ratio: float = option(0.25, POSITIVE, "critic updates per environment step")
    policy_delay: int = option(2, count(1), "critic updates per policy update")
    target_delay: int | None = option(None, NONE | count(1),
        "critic updates per target update; none follows the policy's delay")
    target_rate: float = option(0.02, number("a number above 0 and at most 1", lambda rate: 0 < rate <= 1),
        "how far a target update moves towards the learned weights")
    batch_size: int = option(128, count(1), "transitions in an update")
    replay_size: int = option(500_000, count(1), "steps that replay holds")
    n_step: int = option(1, count(1), "rewards summed before bootstrapping")
    twin_critics: bool = option(False, SWITCH, "learn two critics and bootstrap from the lower")
    target_noise: float = option(0.0, NOT_NEGATIVE, "deviation of the noise that smooths target actions")
    objective: str = option("own", one_of("own", "team"),
        "own: each Q through its agent's action; team: the mean Q through all the team's actions")
    noise: str = option("gaussian", one_of("gaussian", "ou"), "exploration: gaussian, or ou (Ornstein-Uhlenbeck)")
    noise_min: float = option(0.1, NOT_NEGATIVE, "exploration's deviation in the calmest copy")
    noise_max: float = option(0.4, NOT_NEGATIVE, "exploration's deviation in the wildest copy")
    epsilon: float = option(0.1, FRACTION, "chance that an exploring discrete choice is uniform")
    gumbel_temperature: float = option(1.0, POSITIVE, "softness of the gradient through discrete choices")


@dataclass(frozen=True)
class PPOConfig(LearnerConfig):
    """PPO and MAPPO"""

    rollout_steps: int = option(1000, count(1), "steps in a batch, before its episodes are played out")
    fragments: bool = option(False, SWITCH, "cut batches at a fixed length instead of at episodes' ends")
    epochs: int = option(8, count(1), "passes over a batch")
    minibatches: int = option(4, count(1), "updates in a pass")
    gae_lambda: float = option(0.9, FRACTION, "advantages from one step (0) to whole returns (1)")
    clip: float = option(0.2, POSITIVE, "how far the probability ratio may move from 1")
    clip_schedule: str = option("constant", SCHEDULE, "how that falls over the budget")
    entropy: float = option(0.003, NOT_NEGATIVE, "weight of the entropy bonus")
    entropy_schedule: str = option("constant", SCHEDULE, "how that falls over the budget")
    target_kl: float | None = option(None, NONE | POSITIVE, "leave a batch once the policy has moved this far")
    normalise_values: bool = option(True, SWITCH, "the critic predicts returns scaled by running statistics")


# fmt: on

SECTIONS = (RunConfig, WatchConfig, PolicyConfig, LearnerConfig, DDPGConfig, PPOConfig)
# Where PPO departs from the defaults above.
PPO_DEFAULTS: dict[str, Any] = {"steps": 200_000, "max_grad_norm": 0.5, "action_penalty": 0.0}
# What Machin's updates leave no choice in.
_MACHIN = {"teams": "one", "action_penalty": 0.0}
MACHIN_DDPG: dict[str, Any] = _MACHIN | {"objective": "team", "n_step": 1}
MACHIN_PPO: dict[str, Any] = _MACHIN | {"target_kl": None, "normalise_values": False}


@dataclass(frozen=True)
class Config(PPOConfig, DDPGConfig, PolicyConfig, WatchConfig, RunConfig):
    @property
    def on_policy(self) -> bool:
        return ALGORITHMS[self.algo].on_policy

    @property
    def centralised(self) -> bool:
        return ALGORITHMS[self.algo].centralised

    @property
    def torch_threads(self) -> int:
        return 1 if self.backend == "marl" and ALGORITHMS[self.algo].threaded else self.threads

    @property
    def environments(self) -> list[Environment]:
        return paired(self.env, self.env_kwargs)


def paired(envs: tuple[Code, ...], kwargs: tuple[Mapping[str, Any], ...]) -> list[Environment]:
    return list(zip(envs, kwargs * (len(envs) // len(kwargs)), strict=True))
