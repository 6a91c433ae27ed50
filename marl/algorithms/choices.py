"""Policy gradients for the named choices of a step, whatever they are."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from marl.algorithms.losses import clipped_surrogate, live_mean
from marl.batches import Batch
from marl.policy.groups import TeamMean
from marl.policy.mechanisms import Choice
from marl.rollout.rollout import Trajectory


@dataclass
class Credit(Batch):
    """How a choice in a rollout turned out. Each is [row, agent]."""

    log_probs: Tensor  # under the policy that acted
    advantages: Tensor  # at the decision at which it took effect
    reward_unit: Tensor  # what a reward of 1 is worth, in the units of those


def credits_of(
    trajectory: Trajectory, advantages: Tensor, reward_unit: Tensor, team_mean: TeamMean, discount: float
) -> dict[str, Credit]:
    credits = {}
    for name, choice in trajectory.choices.items():
        goes_on = (trajectory.copies == trajectory.copies.roll(-1)) & ~trajectory.ended
        goes_on[-1] = False
        own = team_mean.total(advantages, trajectory.inputs.alive) if choice.for_team else advantages
        for _ in range(choice.delay):
            own = discount * own.roll(-1, 0) * goes_on[:, None]
        credits[name] = Credit(choice.log_prob, own, reward_unit)
    return credits


def clipped_choice_loss(choice: Choice, credit: Credit, learning: Tensor, clip: Tensor, entropy: Tensor) -> Tensor:
    """PPO's surrogate, as for an action."""
    counts = choice.counts & learning
    ratios = (choice.log_prob - credit.log_probs).where(counts, 0).exp()
    surrogate = clipped_surrogate(ratios, credit.advantages, counts, clip)
    return surrogate + live_mean(_known_costs(choice, credit.reward_unit, entropy), counts)


def score_function_loss(
    choices: Mapping[str, Choice],
    gains: Tensor,
    team_gains: Tensor,
    reward_unit: Tensor,
    sequences: int,
    discount: float,
    entropy_weight: Tensor | float,
) -> Tensor:
    """-mean of gain * log p(choice), where the gains [row, agent] are over a second draw of the same choices."""
    loss = gains.new_zeros(())
    for choice in choices.values():
        late = choice.delay * sequences  # rows, since those are whole steps of all the sequences
        made = slice(len(gains) - late)
        gain = discount**choice.delay * (team_gains if choice.for_team else gains)[late:]
        costs = _known_costs(choice, reward_unit, entropy_weight)[made]
        loss = loss + live_mean(costs - gain * choice.log_prob[made], choice.counts[made])
    return loss


def _known_costs(choice: Choice, reward_unit: Tensor, entropy_weight: Tensor | float) -> Tensor:
    """[row, agent]: whatever needs no estimate."""
    costs = choice.log_prob.new_zeros(choice.log_prob.shape)
    if choice.cost is not None:
        costs = costs + reward_unit * choice.cost
    if choice.entropy is not None:
        costs = costs - entropy_weight * choice.entropy
    return costs
