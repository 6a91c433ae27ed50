"""Estimates a run's memory before anything is built. It errs low, so that what is refused would not have fitted."""

from collections.abc import Iterator

from marl.algorithms import Algorithm
from marl.algorithms.updater import rows_in_a_micro_batch
from marl.config.settings import Config
from marl.envs.spec import EnvSpec
from marl.errors import UsageError
from marl.nn.critics import has_swarm_critic
from marl.policy.groups import AgentGroups
from marl.processes import free_memory
from marl.rollout.pool import count_copies

FLOAT = 4  # bytes
# With a weight come its gradient, Adam's moments and bookkeeping, a target or a collector's copy, and a checkpoint.
FLOATS_PER_WEIGHT = 9
WORKER = 200 * 2**20  # an interpreter with torch in it


def require_memory(spec: EnvSpec, config: Config, kind: type[Algorithm]) -> None:
    needs = dict(estimates(spec, config, kind))
    free = free_memory()
    if (total := sum(needs.values())) > free:
        what, flags = max(needs, key=needs.__getitem__)
        raise UsageError(
            f"This run needs about {total / 2**30:,.1f} GiB, most of all for its {what}, and {free / 2**30:,.1f} GiB "
            f"is free. Find more memory, or start a run with a lower {flags}."
        )


def estimates(spec: EnvSpec, config: Config, kind: type[Algorithm]) -> Iterator[tuple[tuple[str, str], int]]:
    """What takes main memory and the flags that decide it, with its bytes. Replay sees to itself."""
    agents = len(spec.agents)
    steps, updated = kind.rows_at_once(config)
    embeddings = _embedding_size(spec, config)
    offer = spec.layout.width + config.message_size
    yield (
        ("networks", "--hidden, --critic-hidden or --history"),
        FLOAT * FLOATS_PER_WEIGHT * weights(spec, config, kind),
    )

    rows = max(steps // config.action_repeat, count_copies(config))
    layout = spec.observation_layout
    pictures = layout.nbytes - FLOAT * layout.vector_size if spec.convolved else 0  # bytes; a history holds embeddings
    row = (
        (1 + config.history) * ((layout.nbytes - pictures) // FLOAT + spec.layout.width) + config.rounds + config.hidden
    )
    row += pictures // FLOAT
    row += config.rounds * config.delay * offer
    yield ("rollouts", "--copies, --history, --rollout-steps or --update-every"), FLOAT * rows * agents * row

    if config.device == "cpu":  # every round's layers are kept for the gradient
        row = (
            embeddings
            + 2 * config.hidden
            + config.rounds * (2 * config.hidden + 2 * offer)
            + config.critic_hidden // agents
        )
        yield (
            ("updates", "--rounds, --hidden, --batch-size or --rollout-steps"),
            FLOAT * min(updated, rows_in_a_micro_batch(spec)) * agents * row,
        )
    if config.cluster in (None, "local"):
        yield ("workers", "--workers"), config.workers * WORKER
    yield (
        ("sample of observations", "--save-observations"),
        (FLOAT * config.save_observations * agents * spec.observation_size),
    )


def weights(spec: EnvSpec, config: Config, kind: type[Algorithm]) -> int:
    """In the large layers of the policy and of one critic."""
    hidden = config.hidden
    width = config.critic_hidden
    embeddings = _embedding_size(spec, config)
    offer = spec.layout.width + config.message_size * (config.rounds > 0)
    policy = hidden * (embeddings + hidden + offer + (config.rounds > 0) * (hidden + 3 * offer))
    memory = 2 * 3 * hidden * embeddings * config.recurrent
    pools = config.pooled_critic or has_swarm_critic(config, config, len(spec.agents), kind.centralised)
    seen = len(spec.agents) if kind.centralised and not pools else 1
    critic = width * (seen * embeddings + width) * (config.critic is None)
    return len(AgentGroups.of(spec, config)) * (policy + memory + critic)


def _embedding_size(spec: EnvSpec, config: Config) -> int:
    layout = spec.observation_layout
    frame = layout.vector_size + config.hidden * bool(layout.typed or layout.pictures)
    return frame + config.history * (frame + spec.layout.width + 2) + config.hidden * config.recurrent
