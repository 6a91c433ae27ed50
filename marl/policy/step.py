"""One step of a team: `step(carry, percept, noise) -> (carry, actions, record)`.

Only this knows about histories, turns, newcomers, shared rewards and action repeat. It is pure, and its shapes are
fixed, so collectors, `Policy`, `Agent` and ONNX all run the same code.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from marl.batches import Array, Batch, where_rows
from marl.envs.batched import TimeStep
from marl.envs.spec import Observation
from marl.policy.actor import Actor
from marl.policy.groups import TeamMean
from marl.policy.inputs import ActorInput, History
from marl.policy.mechanisms import Choice
from marl.policy.memory import State
from marl.policy.negotiation.exchange import Noise

# From commits, masks and the random numbers that it needs, to encoded actions [copy, agent, action].
Act: TypeAlias = Callable[[Tensor, Tensor, Any], Tensor]


@dataclass
class Carry(Batch):
    """All that outlives a step. It starts as zeros, and an agent's part is ignored once that agent has departed."""

    history: History  # its newest entry is the decision in force, with what that has earned so far
    present: Tensor  # [copy, agent] bool: the agent was there for that decision, if only to wait
    actions: Tensor  # [copy, agent, action], encoded, as executed; zero for an agent that does not act
    remaining: Tensor  # [copy, agent]: the environment steps for which those may still be repeated
    state: State  # the actor's


@dataclass
class Percept(Batch):
    """What the environment has given since the last step."""

    seen: Observation
    rewards: Array  # [copy, agent], raw
    departed: Array  # [copy, agent] bool: whoever had this name is gone. If it is still in use, it is a newcomer's
    elapsed: int | Array = 1  # environment steps. As many as --action-repeat make the team decide anew

    @classmethod
    def after(cls, timestep: TimeStep, elapsed: int = 1) -> "Percept":
        seen = timestep.observation
        return cls(seen, timestep.rewards, timestep.terminated & seen.alive, elapsed)


@dataclass
class StepNoise(Batch):
    actor: Noise
    action: Any  # whatever the step's `act` takes


@dataclass
class Decision(Batch):
    """What the agents have negotiated, before it becomes an action."""

    commits: Tensor  # [copy, agent, action], unsquashed
    choices: dict[str, Choice]
    state: State  # the actor's, afterwards


@dataclass
class Record(Batch):
    """All that a learner needs in order to judge a decision, and to make it again."""

    is_new: Tensor  # [copy] bool. Where it is false the last action was repeated, and the rest means nothing
    inputs: ActorInput
    state: State  # the actor's, beforehand
    noise: Noise  # with the choices pinned
    commits: Tensor  # [copy, agent, action], unsquashed
    samples: Tensor  # [copy, agent, action], encoded, before any mechanism or clipping
    choices: dict[str, Choice]  # whatever was sampled beside those
    rewards: dict[str, Tensor]  # [copy, agent]: what learning adds to the environment's


class Step(nn.Module):
    """`forward` is `inputs`, the negotiation, and `commit`. A lone agent negotiates by radio between those two."""

    def __init__(self, actor: Actor, act: Act, is_told_of_everyone: bool = True) -> None:
        """In a game with turns, a user may tell only of the agent whose turn it is. The rest then keep their past."""
        super().__init__()
        self.actor = actor
        self._team_mean = TeamMean(actor.groups).to(actor.device)
        self._act = act
        self._config = actor.config
        self._assumes_waiting = actor.spec.has_turns and not is_told_of_everyone

    def start(self, copies: int) -> Carry:
        actor = self.actor
        blank = ActorInput.blank(actor.spec, copies, self._config.history).to(actor.device)
        blank = blank.map(lambda each: each[:, actor.seats])
        nothing = blank.alive.float()
        actions = nothing.new_zeros(*nothing.shape, actor.spec.layout.width)
        return Carry(blank.history, blank.alive, actions, nothing, actor.initial_state(copies))

    def forward(self, carry: Carry, percept: Percept, noise: StepNoise) -> tuple[Carry, Tensor, Record]:
        """The actions are encoded, [copy, agent, action]."""
        if self._assumes_waiting:
            untold = carry.present & ~percept.seen.alive & ~percept.departed
            percept = replace(percept, seen=replace(percept.seen, waiting=percept.seen.waiting | untold))
        inputs = self.inputs(carry, percept)
        decision = self.negotiate(inputs, carry.state, noise.actor)
        return self.commit(carry, percept, inputs, decision, noise)

    def inputs(self, carry: Carry, percept: Percept) -> ActorInput:
        """What the actor decides from. A newcomer has no past."""
        history = self._paid(carry, percept.rewards)
        continues = carry.present & ~percept.departed
        return ActorInput.of(percept.seen, replace(history, filled=history.filled & continues[..., None]), continues)

    def negotiate(self, inputs: ActorInput, state: State, noise: Noise) -> Decision:
        output, state = self.actor(inputs, state, noise)
        return Decision(output.commit, output.choices, state)

    def commit(
        self, carry: Carry, percept: Percept, inputs: ActorInput, decision: Decision, noise: StepNoise
    ) -> tuple[Carry, Tensor, Record]:
        acts = inputs.acts
        samples = self._act(decision.commits, inputs.masks, noise.action)
        actions, rewards = self.actor.network.carry_out(decision.choices, samples, inputs.masks, acts)
        actions = actions.clamp(-1, 1).where(acts[..., None], 0)

        present = inputs.alive | inputs.waiting
        may_repeat = ~inputs.waiting.any(1, keepdim=True)
        remaining = (self._config.action_repeat * may_repeat.float()).expand(present.shape)
        after = Carry(self._remembering(inputs, actions, present), present, actions, remaining, decision.state)

        is_new = torch.ones_like(may_repeat[:, 0])
        if self._config.action_repeat > 1:
            is_new = ~self.holds(carry, percept)
            held = replace(carry, history=inputs.history, remaining=carry.remaining - percept.elapsed)
            after = after.map(lambda new, old: where_rows(is_new, new, old), held)

        pinned = noise.actor.choices | {name: choice.pinned for name, choice in decision.choices.items()}
        record = Record(
            is_new=is_new,
            inputs=inputs,
            state=carry.state,
            noise=replace(noise.actor, choices=pinned),
            commits=decision.commits,
            samples=samples,
            choices=decision.choices,
            rewards=rewards,
        )
        return after, after.actions, record

    def holds(self, carry: Carry, percept: Percept) -> Tensor:
        """[copy]: the action is repeated. A team decides early when agents come, go or wait, or a mask says no.

        It takes numpy arrays too, so that a collector can ask on every step at next to no cost.
        """
        seen = percept.seen
        layout = self.actor.spec.layout
        is_over = (carry.remaining <= percept.elapsed) | (seen.alive != carry.present)
        is_over = is_over | seen.waiting | percept.departed
        if layout.heads:
            is_forbidden = (layout.one_hots(carry.actions) > 0) & ~seen.masks
            is_over = is_over | is_forbidden.any(3).any(2)
        return ~is_over.any(1)

    def shares(self, rewards: Tensor, present: Tensor) -> Tensor:
        """[copy, agent], as --reward-split has it. A team's mean is over those of it that were there."""
        sharing = self._config.reward_sharing
        return rewards.lerp(self._team_mean(rewards, present), sharing) * present if sharing else rewards

    def _paid(self, carry: Carry, rewards: Tensor) -> History:
        """Whatever an agent is paid goes to its latest turn."""
        history = carry.history
        if not self._config.history:
            return history
        newest = history.rewards[..., :1] + self.shares(rewards.where(carry.present, 0), carry.present)[..., None]
        if self._config.history == 1:
            return replace(history, rewards=newest)
        return replace(history, rewards=torch.cat([newest, history.rewards[..., 1:]], -1))

    def _remembering(self, inputs: ActorInput, actions: Tensor, present: Tensor) -> History:
        """The history with this decision as its newest entry, except for those who wait."""
        past = inputs.history
        if not self._config.history:
            return past
        leaves = inputs.leaves[: len(past.leaves)]
        history = History(leaves, actions, torch.zeros_like(present, dtype=torch.float32), present)
        history = history.map(lambda each: each.unsqueeze(2))
        if self._config.history > 1:
            older = replace(past, filled=past.filled & history.filled)
            history = history.map(lambda new, old: torch.cat([new, old[:, :, :-1]], 2), older)
        return past.map(lambda old, new: where_rows(inputs.waiting, old, new), history)
