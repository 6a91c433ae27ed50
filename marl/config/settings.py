"""The settings of any run. Each field is a flag, a key of config.toml and a keyword of `marl.train`."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from marl import references
from marl.config.options import (
    ALGORITHM,
    BITS,
    CODE,
    CURVE,
    DATA,
    ENV,
    FRACTION,
    LIMITS,
    NEAREST,
    NONE,
    NOT_NEGATIVE,
    OPPONENTS,
    POSITIVE,
    PROTOCOL,
    SCHEDULE,
    STAGES,
    SWITCH,
    SWITCH_OR_NONE,
    TABLE,
    TEACHER,
    TEAMS,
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

MOST_COPIES = 1_000_000
MOST_UNITS = 65_536
ARGUMENTS = ("env_kwargs", "eval_env_kwargs")  # the settings that hold any Python values

# fmt: off


@dataclass(frozen=True)
class RunConfig:
    """The run"""

    env: tuple[Code, ...] = option((), several(ENV),
        "an id, module:factory or file.py:factory; repeat it to train on several in turn")
    env_kwargs: tuple[Mapping[str, Any], ...] = option(({},), several(TABLE),
        "the environment's keyword arguments as JSON; once for all environments, or once for each")
    env_agents: str = option("auto", one_of("auto", "one", "several"),
        "how to read a Gymnasium environment with Tuples or Dicts of spaces; auto goes by its rewards and flags")
    algo: Code = option("mappo", ALGORITHM,
        "ppo, ddpg or sac with local critics; mappo, happo, maddpg or masac with central ones; qmix; or file.py:Class")
    algo_kwargs: Mapping[str, Any] = option({}, DATA, "the settings of your own algorithm, as JSON")
    steps: int | None = option(50_000, NONE | count(0), "stop after this many environment steps; PPO's default: 200000")
    minutes: float | None = option(None, NONE | POSITIVE, "stop after this many minutes")
    seed: int = option(0, count(0), "one seed gives one result, for a budget in steps")
    out: str | None = option(None, NONE | TEXT, "the run folder; none is runs/<name>-<time>")
    copies: int = option(8, count(1, MOST_COPIES), "copies of the environment that each worker steps as one batch")
    workers: int = option(0, count(0, 4096), "subprocesses that collect; 0 collects in this process")
    worker_timeout: float = option(300.0, POSITIVE, "seconds that a worker may take over one batch")
    cluster: str | None = option(None, NONE | TEXT, "run the workers on Ray: local, auto, or a cluster's address")
    backend: str = option("marl", one_of("marl", "machin"), "whose code makes the updates: marl or machin")
    device: str = option("cpu", TEXT, "where to learn, and with many copies to collect: auto, or a torch device")
    threads: int = option(1, count(1, 1024), "threads for the learner; PPO splits each minibatch among them")
    episode_limit: int | None = option(10_000, NONE | count(1), "truncate an episode after this many steps")
    init_from: str | None = option(None, NONE | TEXT, "start from the weights of RUN, or of RUN:CHECKPOINT")
    imitate: Code | None = option(None, NONE | TEACHER,
        "start by imitating file.py:function of (agent, observation), a run, RUN/episodes, or a Minari dataset")
    opponent: Mapping[str, Code | list[Code]] = option({}, OPPONENTS,
        "TEAM=WHO: that team does not learn. WHO is random, a run folder, or file.py:name; repeat it for a pool")
    self_play: bool = option(False, SWITCH, "each team also meets its rivals' earlier weights")
    quiet: bool = option(False, SWITCH, "print only notices and errors")


@dataclass(frozen=True)
class WatchConfig:
    """Evaluating, recording and stopping"""

    eval_env: tuple[Code, ...] = option((), several(ENV),
        "where to score, if not in the training environments (the simulator's last score is on stock); repeatable")
    eval_env_kwargs: tuple[Mapping[str, Any], ...] = option(({},), several(TABLE),
        "keyword arguments for --eval-env; once for all, or once for each")
    eval_every: int | None = option(None, NONE | count(1), "steps between evaluations; none is ten a run")
    eval_episodes: int | None = option(None, NONE | count(1),
        "episodes in each evaluation; none is 10, and 100 for the closing score: more if cheap, and fewer if long")
    eval_share: float | None = option(None, NONE | FRACTION,
        "evaluations, with the closing score, take about this share of the run; none lets a short run's take more")
    eval_deterministic: bool | None = option(None, SWITCH_OR_NONE,
        "the policy is scored and used by its best guess, not by its samples; none: the run finds out which is better")
    best_by: str | None = option(None, NONE | TEXT,
        "the best checkpoint has the highest episode sum of this key of info; with --best-by=-KEY, the lowest")
    log_every: int | None = option(None, NONE | count(1), "steps between rows of metrics; none is 100 a run")
    wandb: str | None = option(None, NONE | TEXT, "mirror the run to this W&B project, or entity/project")
    checkpoint_seconds: float = option(50.0, NOT_NEGATIVE, "time between checkpoints; 0 saves after every batch")
    keep_checkpoints: int = option(3, count(1), "how many of the latest checkpoints to keep")
    gifs: bool = option(True, SWITCH, "record GIFs; a run ends with one of its best checkpoint")
    gif_every: int = option(0, count(0), "also record one in this many training episodes; 0 records none")
    eval_gifs: bool = option(False, SWITCH, "also record an episode of every evaluation")
    gif_strip: bool = option(True, SWITCH, "draw the negotiation under each frame")
    record_megabytes: float = option(2000.0, NOT_NEGATIVE,
        "disk for recordings that marl replay plays; past it, the best, the worst and an even sample are kept")
    save_observations: int = option(0, count(0), "keep a uniform sample of this many training steps' observations")
    stop_at_score: float | None = option(None, NONE | number(), "stop when an evaluation reaches this mean return")
    stop_on_plateau: int | None = option(None, NONE | count(1), "stop after this many evaluations with no new best")
    curriculum: list[Mapping[str, Any]] | None = option(None, NONE | STAGES,
        "stages, as JSON: when an evaluation reaches the next one's score, its env_kwargs take effect")

    @property
    def best_by_key(self) -> str | None:
        return self.best_by and self.best_by.removeprefix("-")


@dataclass(frozen=True)
class PolicyConfig:
    """Negotiation and the policy"""

    rounds: int = option(2, count(0, 1000), "rounds of revision on each step; 0 is the silent baseline")
    most_rounds: int | None = option(None, NONE | count(1, 1000),
        "each decision in training takes from --rounds up to this many, so a trained team can use as many")
    private_input: bool | None = option(None, SWITCH_OR_NONE,
        "each agent gets a random number, so that talk can break a tie; none: where teammates can see the same")
    history: int = option(1, count(0, 10_000), "past (observation, action, reward) steps that an agent remembers")
    history_rewards: bool = option(True, SWITCH, "those steps hold rewards; without them, acting needs none")
    memory: str = option("stack", one_of("stack", "attention", "gru"),
        "stack: the history side by side; attention: over it, and 8 steps long; gru: a recurrent state as well")
    topology: Code | Mapping[str, list[str]] | None = option(
        None, NONE | one_of("line", "ring", "full") | NEAREST | TABLE | CODE,
        "who hears whom: line, ring, full, nearest:K or your own; none takes the environment's, else full")
    protocol: Code = option("negotiate", PROTOCOL,
        "negotiate sends proposals with its messages; commnet and tarmac only messages; or your own: (sizes) -> module")
    message_size: int = option(8, count(0, MOST_UNITS), "learned values sent with each proposal")
    anneal_mean: float = option(0.8, FRACTION, "mean factor by which the revision rate falls each round")
    anneal_std: float = option(0.05, NOT_NEGATIVE, "deviation of that factor while training")
    drop_rate: float = option(0.0, FRACTION, "chance that an offer is lost on its way to a neighbour")
    range: float | None = option(None, NONE | POSITIVE, "how far an offer carries, by position; none is any distance")
    bits: int = option(32, BITS, "for each value of an offer; 32 sends it exactly")
    channel_noise: float = option(0.0, NOT_NEGATIVE, "deviation of the noise on each value heard, which spans -1 to 1")
    delay: int = option(0, count(0, 1000), "decisions that an offer takes to arrive")
    talk_cost: float = option(0.0, NOT_NEGATIVE, "agents learn whether to send, and pay this reward for each offer")
    share_observations: bool = option(False, SWITCH, "send observations and histories along with offers")
    share_parameters: bool = option(True, SWITCH, "teammates with equal spaces share their weights")
    agent_ids: bool = option(False, SWITCH, "tell each agent its own index")
    teams: str | Mapping[str, list[str]] = option("one", one_of("one", "each", "by-name") | TEAMS,
        "one, unless the game is zero-sum; each agent for itself; by-name, up to the last underscore; or JSON")
    talk_across_teams: bool = option(False, SWITCH, "offers reach rivals; a team still learns only for its own reward")
    rival_noise: float = option(0.2, NOT_NEGATIVE, "deviation of the further noise on each value heard from a rival")
    ensemble: int = option(1, count(1, 32), "policies for each team, of which each episode draws one")
    deals: bool = option(False, SWITCH,
        "on each decision a chair proposes everyone's action, and that binds if all accept; else each acts alone")
    payments: float = option(0.0, NOT_NEGATIVE, "a deal also names a payment for each party, of up to this much")
    reward_split: str | float = option("own", one_of("own", "mean") | FRACTION,
        "an agent's share: own, its team's mean, or a mix from 0 (own) to 1 (mean)")
    action_repeat: int = option(1, count(1), "environment steps for which an action is held")
    normalise_observations: bool = option(True, SWITCH, "scale observations by their running statistics")
    hidden: int = option(64, count(2, MOST_UNITS), "width of the policy's layers")
    distribution: str = option("gaussian", one_of("gaussian", "squashed", "beta"),
        "what PPO or SAC samples continuous actions from; squashed is a Gaussian before the tanh, not after")
    initial_std: float = option(0.5, POSITIVE, "its deviation at the start, where actions span -1 to 1")
    encoder: Code = option("auto", one_of("auto", "mlp", "cnn") | CODE,
        "auto convolves pictures and grids; mlp flattens; cnn convolves any matrix; or (space, outputs) -> module")
    proposer: Code | None = option(None, NONE | CODE, "your own proposer: (inputs, outputs) -> module")
    reviser: Code | None = option(None, NONE | CODE, "your own reviser: (sizes) -> module")
    mechanism: Code | None = option(None, NONE | CODE, "your own choices beside the action: a marl.nn.Mechanism")

    @property
    def reward_sharing(self) -> float:
        """From 0, where an agent gets its own reward, to 1, where it gets its team's mean."""
        return float(self.reward_split == "mean") if isinstance(self.reward_split, str) else self.reward_split

    @property
    def recurrent(self) -> bool:
        return self.memory == "gru"

    @property
    def stateful(self) -> bool:
        """The policy carries a memory or offers in flight, so learning must unroll sequences."""
        return self.recurrent or bool(self.delay and self.rounds)

    @property
    def hears_rivals(self) -> bool:
        return bool(self.talk_across_teams and self.rounds)

    @property
    def reaches_rivals(self) -> bool:
        """With offers or with deals."""
        return self.hears_rivals or self.deals

    @property
    def chooses_to_send(self) -> bool:
        return bool(self.talk_cost and self.rounds)

    @property
    def has_own_encoder(self) -> bool:
        return self.encoder not in ("auto", "mlp", "cnn")

    @property
    def own_modules(self) -> dict[str, Code]:
        """The user's parts of the policy, by role."""
        parts = {"encoder": self.encoder if self.has_own_encoder else None}
        parts |= {"proposer": self.proposer, "reviser": self.reviser, "mechanism": self.mechanism}
        parts |= {"protocol": self.protocol if references.is_code(self.protocol) else None}
        return {role: part for role, part in parts.items() if part is not None}


@dataclass(frozen=True)
class LearnerConfig:
    """Learning"""

    discount: float = option(0.98, FRACTION, "weight of the next step's value")
    optimiser: str = option("adam", one_of("adam", "soap"),
        "soap is Adam along the main axes of each layer's gradients: a step costs more, and often learns more")
    policy_lr: float = option(1e-3, POSITIVE, "the policy's learning rate")
    critic_lr: float = option(2e-3, POSITIVE, "the critic's learning rate")
    lr_schedule: str = option("linear", SCHEDULE, "constant, or falling to 0 over the budget: linear, cosine")
    max_grad_norm: float | None = option(10.0, NONE | POSITIVE, "limit on the length of each team's gradient")
    action_penalty: float = option(0.01, NOT_NEGATIVE, "cost on unsquashed actions, against saturation")
    sequence_length: int = option(16, count(1, 10_000),
        "decisions over which a recurrent state, or a delay, is unrolled and trained")
    critic_hidden: int = option(128, count(2, MOST_UNITS), "width of the critic's layers")
    critic: Code | None = option(None, NONE | CODE, "your own critic: (inputs, outputs) -> module")
    pooled_critic: bool = option(False, SWITCH,
        "a centralised critic reads each agent with shared weights, then pools its team; for agents that are alike")
    swarm_critic: bool | None = option(None, SWITCH_OR_NONE,
        "a critic pools an agent's neighbours, so its cost is linear in the agents; none: for more than 24")
    use_state: bool = option(False, SWITCH, "show env.state() to a centralised critic")
    cost_limit: Mapping[str, float] = option({}, LIMITS,
        "KEY=MAX: keep an agent's episode sum of that key of info at or under MAX, on average; repeatable")
    reward_floor: float | None = option(None, NONE | number(), "raise lower rewards to this, for learning only")
    observation_bonus: Mapping[str, float] | Code | None = option(None, NONE | WEIGHTS | CODE,
        "then add, for learning only, weighted entries of the agent's next observation, or your function of them")
    shaping_curve: list[list[float]] | None = option(None, NONE | CURVE,
        "how much of the floor and the bonus applies over the budget, as [progress, share] points; none is all")
    reward_scale: str | float = option("auto", one_of("auto") | POSITIVE,
        "then multiply rewards by this, for learning only; auto divides by their running root mean square")

    @property
    def measures_rewards(self) -> bool:
        return self.reward_scale == "auto"


# fmt: on

# By topic. Each algorithm declares its own settings, in its own file.
SECTIONS = {"run": RunConfig, "evaluation": WatchConfig, "policy": PolicyConfig, "learning": LearnerConfig}
RUN_FIELDS = {field.name: field for section in SECTIONS.values() for field in dataclasses.fields(section)}


@dataclass(frozen=True)
class Choice:
    """Settings that a run chose for itself: see `marl/config/automatic.py`."""

    reason: str
    settings: Mapping[str, Any]
    is_surprising: bool = False  # so even a quiet run says it
    changed: Sequence[str] = ()  # the settings that would otherwise have been different


@dataclass(frozen=True)
class Config(LearnerConfig, PolicyConfig, WatchConfig, RunConfig):
    algo_flags: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # those of every built-in algorithm
    # The settings that were not given, and that may therefore change to suit the environment.
    adjustable: frozenset[str] = dataclasses.field(default=frozenset(), compare=False)
    choices: tuple[Choice, ...] = dataclasses.field(default=(), compare=False)
    fingerprint: str = dataclasses.field(default="", compare=False)  # tells apart environments that share a name

    @property
    def values(self) -> dict[str, Any]:
        """Every setting, by name."""
        return {**{name: getattr(self, name) for name in RUN_FIELDS}, **self.algo_flags}

    def with_values(self, changes: Mapping[str, Any]) -> "Config":
        flags = {name: changes.get(name, value) for name, value in self.algo_flags.items()}
        return dataclasses.replace(self, **{name: changes[name] for name in changes.keys() - flags}, algo_flags=flags)

    def is_free(self, *names: str) -> bool:
        """Whether those settings have been neither given nor chosen."""
        return self.adjustable.issuperset(names) and all(
            each.settings.keys().isdisjoint(names) for each in self.choices
        )

    @property
    def algo_name(self) -> str:
        return references.describe(self.algo).rpartition(":")[2].rpartition(".")[2]

    @property
    def environments(self) -> list[Environment]:
        return paired(self.env, self.env_kwargs)


def each_opponent(named: Mapping[str, Code | list[Code]]) -> list[tuple[str, Code]]:
    """With its team. A team may have one, or a list."""
    return [(team, who) for team, own in named.items() for who in (own if isinstance(own, list) else [own])]


def paired(envs: tuple[Code, ...], kwargs: tuple[Mapping[str, Any], ...]) -> list[Environment]:
    return list(zip(envs, kwargs * (len(envs) // len(kwargs)), strict=True))
