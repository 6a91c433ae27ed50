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
from marl.policy.negotiation.claims.contest import SETTLED
from marl.policy.negotiation.claims.resources import Options
from marl.policy.negotiation.deals.terms import PAYMENT, Deal
from marl.policy.negotiation.rounds import Noise
from marl.policy.private import PrivateSequence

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
    luck: Tensor  # [copy, agent, 1 or none]: how far its sequence of private inputs has moved
    member: Tensor | None = None  # as in an ActorInput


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
    rates: Tensor  # [copy, agent, round], at which it was revised
    options: Options | None  # under claims
    bids: Tensor | None  # [copy, agent, option], likewise
    deal: Deal | None = None


@dataclass
class Intent(Batch):
    """What the agents are about to do."""

    samples: Tensor  # [copy, agent, action], encoded, as they were drawn
    actions: Tensor  # what any mechanism, deal or settling of claims has made of those
    choices: dict[str, Choice]
    rewards: dict[str, Tensor]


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
    deal: Deal | None


class Step(nn.Module):
    """A lone agent calls the parts of `forward` itself, and negotiates and settles by radio."""

    def __init__(self, actor: Actor, act: Act, is_told_of_everyone: bool = True, seed: int | None = None) -> None:
        """In a game with turns, a user may tell only of the agent whose turn it is. The rest then keep their past.

        With a `seed`, private inputs follow a sequence in place of the noise's, so that a trained team repeats itself.
        """
        super().__init__()
        self.actor = actor
        self._team_mean = TeamMean(actor.groups).to(actor.device)
        self._act = act
        self._config = actor.config
        has_sequence = actor.network.has_private_input and seed is not None
        self._private = PrivateSequence(actor, seed or 0) if has_sequence else None
        self._assumes_waiting = actor.spec.has_turns and not is_told_of_everyone

    def start(self, copies: int) -> Carry:
        actor = self.actor
        blank = ActorInput.blank(actor.spec, copies, self._config.history).to(actor.device)
        blank = blank.map(lambda each: each[:, actor.seats])
        nothing = blank.alive.float()
        actions = nothing.new_zeros(*nothing.shape, actor.spec.layout.width)
        luck = nothing.new_zeros(*nothing.shape, int(self._private is not None))
        member = nothing.new_zeros(*nothing.shape, actor.network.members) if actor.network.members else None
        return Carry(blank.history, blank.alive, actions, nothing, actor.initial_state(copies), luck, member)

    def taking_over(self, carry: Carry) -> Carry:
        """From the step of the same policy for another number of options. Such a policy has no history."""
        blank = self.start(len(carry.present))
        return replace(carry, history=blank.history, actions=blank.actions)

    def forward(self, carry: Carry, percept: Percept, noise: StepNoise) -> tuple[Carry, Tensor, Record]:
        """The actions are encoded, [copy, agent, action]."""
        if self._assumes_waiting:
            untold = carry.present & ~percept.seen.alive & ~percept.departed
            percept = replace(percept, seen=replace(percept.seen, waiting=percept.seen.waiting | untold))
        inputs = self.with_member(self.inputs(carry, percept), noise.actor)
        noise = replace(noise, actor=self.with_private_input(noise.actor, carry, inputs))
        decision = self.negotiate(inputs, carry.state, noise.actor)
        intent = self.intend(inputs, decision, noise.action)
        if decision.options is not None:
            intent = self._settled(decision, intent, noise.actor)
        return self.commit(carry, percept, inputs, decision, intent, noise.actor)

    def inputs(self, carry: Carry, percept: Percept) -> ActorInput:
        """What the actor decides from. A newcomer has no past."""
        history = self._paid(carry, percept.rewards)
        continues = carry.present & ~percept.departed
        history = replace(history, filled=history.filled & continues[..., None])
        return ActorInput.of(percept.seen, history, continues, carry.member)

    @staticmethod
    def with_member(inputs: ActorInput, noise: Noise) -> ActorInput:
        """An ensemble's is drawn anew when nobody goes on from the last decision, as at an episode's start."""
        if inputs.member is None:
            return inputs
        return replace(inputs, member=where_rows(inputs.continues.any(1), inputs.member, noise.member))

    def with_private_input(self, noise: Noise, carry: Carry, inputs: ActorInput) -> Noise:
        return noise if self._private is None else replace(noise, private=self._private(carry.luck, inputs.continues))

    def negotiate(self, inputs: ActorInput, state: State, noise: Noise) -> Decision:
        features = self.actor.preprocessor(inputs)
        output, state = self.actor.network(features, state, noise)
        return Decision(output.commit, output.choices, state, output.rates, features.options, output.bids, output.deal)

    def intend(self, inputs: ActorInput, decision: Decision, draws: Any) -> Intent:
        samples = self._act(decision.commits, inputs.masks, draws)
        if self.actor.greedy is not None:
            samples = self.actor.head.greedy(decision.commits, inputs.masks).where(self.actor.greedy[:, None], samples)
        actions, rewards = self.actor.network.carry_out(decision.choices, samples, inputs.masks, inputs.acts)
        if decision.deal is not None:
            actions, rewards = decision.deal.carried_out(actions)
        return Intent(samples, actions, decision.choices, rewards)

    def commit(
        self, carry: Carry, percept: Percept, inputs: ActorInput, decision: Decision, intent: Intent, noise: Noise
    ) -> tuple[Carry, Tensor, Record]:
        actions = intent.actions.clamp(-1, 1).where(inputs.acts[..., None], 0)
        luck = carry.luck if self._private is None else self._private.moved_on(carry.luck, inputs.continues)

        present = inputs.alive | inputs.waiting
        may_repeat = ~inputs.waiting.any(1, keepdim=True)
        remaining = (self._config.action_repeat * may_repeat.float()).expand(present.shape)
        history = self._remembering(inputs, actions, present)
        if self._config.payments and PAYMENT in intent.rewards:
            history = self._credited(history, intent.rewards[PAYMENT])
        after = Carry(history, present, actions, remaining, decision.state, luck, inputs.member)

        is_new = torch.ones_like(may_repeat[:, 0])
        if self._config.action_repeat > 1:
            is_new = ~self.holds(carry, percept)
            held = replace(carry, history=inputs.history, remaining=carry.remaining - percept.elapsed)
            after = after.map(lambda new, old: where_rows(is_new, new, old), held)

        pinned = noise.choices | {name: choice.pinned for name, choice in intent.choices.items()}
        record = Record(
            is_new=is_new,
            inputs=inputs,
            state=carry.state,
            noise=replace(noise, rates=decision.rates, choices=pinned, whims=None),
            commits=decision.commits,
            samples=intent.samples,
            choices=intent.choices,
            rewards=intent.rewards,
            deal=decision.deal,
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

    def _settled(self, decision: Decision, intent: Intent, noise: Noise) -> Intent:
        """Under claims, an action is only its agent's first choice."""
        contest = self.actor.network.exchange
        noise = replace(noise, rates=decision.rates)
        choice = contest.settle(decision.options, decision.commits, decision.bids, intent.actions, noise)
        return replace(intent, actions=choice.sample, choices=intent.choices | {SETTLED: choice})

    def _paid(self, carry: Carry, rewards: Tensor) -> History:
        return self._credited(carry.history, self.shares(rewards.where(carry.present, 0), carry.present))

    def _credited(self, history: History, rewards: Tensor) -> History:
        """Whatever an agent is paid goes to its latest turn."""
        if not self._config.history:
            return history
        newest = history.rewards[..., :1] + rewards[..., None]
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
