"""An actor in an environment's time: histories, shared rewards and action repeat.

Collectors, `Policy` and ONNX all step through this. It is pure, and its shapes are fixed.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeAlias

import torch
from torch import Tensor, nn

from marl.batches import Batch, where_rows
from marl.envs.spec import Observation
from marl.policy.actor import Actor
from marl.policy.groups import TeamMean
from marl.policy.inputs import ActorInput, History
from marl.policy.memory import State

# Runs the actor. It returns encoded actions [copy, agent, action], perhaps out of bounds, and the next state.
Choose: TypeAlias = Callable[[ActorInput, State], tuple[Tensor, State]]


@dataclass
class Decision(Batch):
    """The decision in force: all that outlives a step. Before an episode's first step it is all zeros."""

    history: History  # what it was made from
    leaves: tuple[Tensor, ...]  # those that a history holds
    acted: Tensor  # [copy, agent] bool: the agent was there, if only to wait
    actions: Tensor  # [copy, agent, action], encoded, as executed; zero for an absent agent
    earned: Tensor  # [copy, agent]: raw rewards since
    held: Tensor  # [copy, agent]: environment steps since
    state: State  # the actor's, after it
    waited: Tensor | None = None  # [copy, agent] bool, where there are turns


class ActorStep(nn.Module):
    """`forward` is a whole step. A collector calls its four parts, so that copies can wait for each other between."""

    def __init__(self, actor: Actor) -> None:
        super().__init__()
        self.actor, self.team_mean = actor, TeamMean(actor.groups).to(actor.device)
        self._layout, self._config = actor.spec.layout, actor.config
        self._remembered = actor.spec.observation_layout.remembered
        self.has_turns = actor.spec.has_turns  # without, their work is skipped
        # As tensors, since torch would convert a number on every call.
        self._zero, self._one, self._repeat = torch.tensor([0.0, 1, actor.config.action_repeat], device=actor.device)

    def start(self, copies: int) -> Decision:
        blank = ActorInput.blank(self.actor.spec, copies, self._config.history).to(self.actor.device)
        blank = blank.map(lambda each: each[:, self.actor.seats])
        nothing = blank.alive.float()
        return self.decided(
            blank, nothing[..., None].expand(-1, -1, self._layout.width), self.actor.initial_state(copies)
        )

    def forward(
        self, last: Decision, seen: Observation, rewards: Tensor, choose: Choose, newcomers: Tensor | None = None
    ) -> Decision:
        """`rewards` came with `seen`. The result's `actions` are those to take."""
        last = self.paid(last, rewards.where(last.acted, 0))
        holds = self.holds(last, seen) if newcomers is None else self.holds(last, seen) & ~newcomers.any(1)
        if not torch.compiler.is_exporting() and holds.all():  # a graph cannot branch, and does the work anyway
            return last
        inputs = self.next_input(last, seen)
        inputs = inputs if newcomers is None else inputs.without_past(newcomers)
        new = self.decided(inputs, *choose(inputs, last.state))
        return last.map(lambda old, own: where_rows(holds, old, own), new) if self._config.action_repeat > 1 else new

    def decided(self, inputs: ActorInput, samples: Tensor, state: State) -> Decision:
        """An agent may wait without being alive: its caller has said nothing of it, and it keeps its past."""
        acts, there, waited = inputs.alive, inputs.alive, None
        if self.has_turns:
            acts, there, waited = inputs.acts, inputs.alive | inputs.waiting, inputs.waiting
        actions, nothing = samples.clamp(-1, 1).where(acts.unsqueeze(-1), self._zero), samples.new_zeros(acts.shape)
        return Decision(
            inputs.history, inputs.leaves[: self._remembered], there, actions, nothing, nothing, state, waited
        )

    def paid(self, decision: Decision, rewards: Tensor) -> Decision:
        """After an environment step. An absent agent is paid nothing."""
        return replace(decision, earned=decision.earned + rewards, held=decision.held + self._one)

    def holds(self, decision: Decision, seen: Observation) -> Tensor:
        """[copy]: the action is repeated. A team decides early when agents come, go or wait, or a mask says no."""
        over = (decision.held >= self._repeat) | (seen.alive != decision.acted)
        if decision.waited is not None:
            over = over | seen.waiting | decision.waited
        if self._layout.heads:
            over = over | ((self._layout.one_hots(decision.actions) > 0) & ~seen.masks).flatten(2).any(2)
        return ~over.any(1)

    def next_input(self, decision: Decision, seen: Observation) -> ActorInput:
        history, depth = decision.history, self._config.history
        if depth:
            rest = (decision.actions, self.shares(decision.earned, decision.acted), decision.acted)
            entry = History(tuple(leaf.unsqueeze(2) for leaf in decision.leaves), *(each.unsqueeze(2) for each in rest))
            if depth > 1:
                older = replace(history, filled=history.filled & entry.filled)
                entry = entry.map(lambda new, old: torch.cat([new, old[:, :, :-1]], 2), older)
            if (waited := decision.waited) is not None:
                rewards = torch.cat([history.rewards[..., :1] + entry.rewards[..., :1], history.rewards[..., 1:]], -1)
                entry = replace(history, rewards=rewards).map(lambda old, new: where_rows(waited, old, new), entry)
            history = entry
        return ActorInput.of(seen, history, decision.acted)

    def shares(self, earned: Tensor, acted: Tensor) -> Tensor:
        """[copy, agent]. A team's mean is over those of it that were there."""
        sharing = self._config.reward_sharing
        return earned.lerp(self.team_mean(earned, acted), sharing) * acted if sharing else earned
