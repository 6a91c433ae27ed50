"""The policy of every agent in an environment, as one module."""

import copy
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from marl.config.settings import PolicyConfig
from marl.envs.observations import choices_of, table_shape
from marl.envs.spec import EnvSpec
from marl.policy.distributions import ActionHead
from marl.policy.encoders import Encoder, Features, Preprocessor
from marl.policy.groups import AgentGroups, PerGroup, Stacked
from marl.policy.inputs import ActorInput
from marl.policy.mechanisms import Choice, Chooser
from marl.policy.memory import NeighbourAttention, State
from marl.policy.negotiation.channel import DelayLine
from marl.policy.negotiation.claims.contest import Contest
from marl.policy.negotiation.deals.chair import Chair
from marl.policy.negotiation.deals.dealer import Dealer
from marl.policy.negotiation.exchange import Exchange
from marl.policy.negotiation.rounds import ActorOutput, Noise, zeros_for
from marl.policy.normaliser import Normaliser, RewardScale

_BY_AGENT = (Stacked, PerGroup, Preprocessor, Encoder, Normaliser, RewardScale, Contest, Dealer, Chair)


class ActorNetwork(nn.Module):
    """All of an actor's weights. A copy of this is a target network."""

    exchange: Any  # an Exchange or, under claims, a Contest
    dealer: Any  # or None

    def __init__(self, spec: EnvSpec, config: PolicyConfig, groups: AgentGroups, features: int) -> None:
        super().__init__()
        # Saved optimisers list their moments in the order in which modules are assigned, here and below.
        self.head = ActionHead(spec.layout, config, groups)
        shares = bool(config.share_observations and config.rounds)
        self.encoder = Encoder(spec, config, groups, features, shares)
        size = self.encoder.size
        self.has_private_input = bool(config.private_input)
        self.members = config.ensemble * (config.ensemble > 1)
        known = size + self.has_private_input + self.members
        layout = spec.layout
        reader = None
        if shares and (own := self.encoder.attention) is not None:
            reader = NeighbourAttention(groups, own.steps, own.inputs, config.hidden, known)
        if (claims := spec.observation_layout.claims) is not None:
            self.exchange = Contest(groups, config, claims, known)
        else:
            self.exchange = Exchange(groups, config, known, layout.width, layout.width - layout.continuous, reader)
        self.chooser = None
        if config.mechanism is not None:
            self.chooser = Chooser(config.mechanism, groups, size + layout.width, config.hidden)
        self.dealer = Dealer(groups, config, layout, size + layout.width) if config.deals else None
        self._axes = spec.position_size
        self._team_of = groups.team_of

    def initial_state(self, sequences: int) -> State:
        state = self.encoder.initial_state(sequences)
        if isinstance(self.exchange, Exchange):
            state |= self.exchange.initial_state(sequences, self._axes, like=self.head.log_spread)
        return state

    def is_random(self, deterministic: bool) -> bool:
        """If not, all noise of one size is the same."""
        has_dice = self.chooser is not None or self.has_private_input
        draws_in_play = self.dealer is not None or self.members > 0
        return self.exchange.is_random(deterministic) or (has_dice and not deterministic) or draws_in_play

    def draw_noise(self, rows: int, rng: np.random.Generator, deterministic: bool = False) -> Noise:
        """In numpy."""
        noise = self.exchange.draw_noise(rows, rng, deterministic)
        if self.chooser is not None:
            noise.choices |= self.chooser.draw_noise(rows, None if deterministic else rng)
        if self.dealer is not None:
            noise.lots = self.dealer.draw_lots(rows, rng, deterministic)
        if self.members:
            by_team = rng.integers(self.members, size=(rows, self._team_of.max() + 1))
            noise.member = np.eye(self.members, dtype=np.float32)[by_team[:, self._team_of]]
        if self.has_private_input:
            noise.private = rng.random((*noise.rates.shape[:2], 1), np.float32)
        return noise

    def draw_choices(self, rows: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
        """Only the part of the noise that decides the named choices."""
        own = {} if self.chooser is None else self.chooser.draw_noise(rows, rng)
        return self.exchange.draw_choices(rows, rng) | own

    def no_noise(self, alive: Tensor, seed: int = 0) -> Noise:
        """Deterministic, on a channel that loses nothing. There is no deal, and `seed` picks an ensemble's member."""
        noise = self.exchange.no_noise(alive)
        if self.members:
            noise.member = torch.eye(self.members, device=alive.device)[seed % self.members].repeat(*alive.shape, 1)
        if self.chooser is not None:
            noise.choices |= zeros_for(self.chooser.draw_noise(1, None), alive)
        if self.has_private_input:
            noise.private = torch.zeros(*alive.shape, 1, device=alive.device)
        return noise

    def follow(self, progress: float) -> None:
        """Called before updates, with the share of the budget that is spent."""
        if self.exchange.gate is not None:
            self.exchange.gate.follow(progress)
        if self.dealer is not None:
            self.dealer.follow(progress)

    def states_after(self, features: Features, state: State) -> State:
        """The second result of `forward`, with no noise, and with as little as can be of the work of the first."""
        if self.exchange.delay:
            return self(features, state, self.no_noise(features.alive))[1]
        return self.encoder(features, state)[1]

    def forward(
        self, features: Features, state: State, noise: Noise, persuading: bool = False
    ) -> tuple[ActorOutput, State]:
        embeddings, remembered = self.encoder(features, state)
        known = self.for_the_protocol(embeddings, features, noise.private)
        line = None
        if self.exchange.delay:
            line = DelayLine(state, features.continues & (features.alive | features.waiting))
        if features.options is not None:
            output = self.exchange(known, features.options, noise)
        else:
            squash = functools.partial(self.head.squash_offer, masks=features.masks)
            output = self.exchange(known, features.alive, features.positions, noise, squash, line, persuading)
        output.choices |= self.choose(embeddings, output.commit, features, noise)
        if self.dealer is not None:
            output.known = self.dealer.with_identities(self.after_talking(embeddings, output.commit))
            output.deal = None if noise.lots is None else self.dealer(output.known, features, noise.lots)
        return output, remembered if line is None else remembered | line.state

    def for_the_protocol(self, embeddings: Tensor, features: Features, private: Tensor | None) -> Tensor:
        """After an ensemble's member, and a private input that is scaled to a deviation of 1, like the rest."""
        parts = [features.vector[..., -1 - self.members : -1]] if self.members else []
        if private is not None:
            parts.append((private - 0.5) * 12**0.5)
        return torch.cat([*parts, embeddings], -1) if parts else embeddings

    def choose(
        self, embeddings: Tensor, commit: Tensor, seen: Features | ActorInput, noise: Noise
    ) -> dict[str, Choice]:
        """The choices that an agent makes once it has negotiated."""
        if self.chooser is None:
            return {}
        return self.chooser(self.after_talking(embeddings, commit), seen.acts, noise.choices)

    def after_talking(self, embeddings: Tensor, commit: Tensor) -> Tensor:
        """What an agent knows, and the action that it has negotiated."""
        return torch.cat([embeddings[..., : self.encoder.size], commit.detach().tanh()], -1)

    def carry_out(
        self, choices: dict[str, Choice], actions: Tensor, masks: Tensor, acts: Tensor
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """What becomes of encoded actions under those choices, and the rewards that they bring, by name."""
        return (actions, {}) if self.chooser is None else self.chooser.carry_out(choices, actions, masks, acts)


class Actor(nn.Module):
    """`preprocessor` holds only statistics, which critics and target networks share. `network` holds the weights."""

    learning: Tensor  # [agent] bool: false for an opponent whose weights are held still
    greedy: Tensor | None  # [agent] bool: true for one that does not explore either, if there are any

    def __init__(self, spec: EnvSpec, config: PolicyConfig) -> None:
        super().__init__()
        if config.topology is None:
            config = dataclasses.replace(config, topology=spec.topology)
        self.spec = spec
        self.config = self.built_as = config
        self.seats = slice(None)  # the spec's agents that it acts for
        self.unlearned: list[str] = []  # agents that an opponent played, so that their weights mean nothing
        self.deterministic = True  # a saved policy's run may have found that it plays better by sampling
        self.groups = AgentGroups.of(spec, config)
        self.register_buffer("learning", torch.ones(len(spec.agents), dtype=torch.bool), persistent=False)
        self.register_buffer("greedy", None, persistent=False)
        self.preprocessor = Preprocessor(spec, config, self.groups)
        self.network = ActorNetwork(spec, config, self.groups, self.preprocessor.size)

    @property
    def device(self) -> torch.device:
        return self.head.log_spread.device

    @property
    def head(self) -> ActionHead:
        return self.network.head

    @property
    def is_plain(self) -> bool:
        """The user's own modules may do anything, and which pictures are convolved depends on who is alive.

        Tapes work in float32.
        """
        return not (self.config.own_modules or self.spec.convolved or self.spec.float64)

    @property
    def can_be_captured(self) -> bool:
        exchange = self.network.exchange
        return self.is_plain and exchange.tamper is None and not exchange.may_stop_early

    @property
    def is_stateful(self) -> bool:
        """It carries a memory, pictures' embeddings or offers in flight, so learning must unroll sequences."""
        return self.config.stateful or bool(self.spec.convolved and self.config.history)

    def talk_as(self, config: PolicyConfig) -> None:
        """For a trained team, which may take other rounds than it was `built_as`, or stop choosing whether to send."""
        exchange = self.network.exchange
        self.config = config
        exchange.ask_for(config.rounds)
        exchange.delay = config.delay * bool(config.rounds)
        exchange.gate = exchange.gate if config.chooses_to_send else None

    def freeze(self, seats: Sequence[int], is_greedy: bool) -> None:
        """While the rest explore, those agents play as they do in use.

        But if offers reach them they sample, since a speaker learns from how it moves their chances.
        """
        is_frozen = torch.isin(torch.arange(len(self.learning)), torch.as_tensor(seats)).to(self.device)
        if self.network.dealer is not None:
            self.network.dealer.freeze(is_frozen)
        are_heard = self.config.hears_rivals or (self.config.rounds and len(self.groups.teams) == 1)
        if is_greedy and not are_heard:
            self.greedy = is_frozen if self.greedy is None else self.greedy | is_frozen

    def initial_state(self, sequences: int) -> State:
        return self.network.initial_state(sequences)

    def draw_noise(self, rows: int, rng: np.random.Generator, deterministic: bool = False) -> Noise:
        return self.network.draw_noise(rows, rng, deterministic).to(self.device)

    def forward(self, inputs: ActorInput, state: State, noise: Noise) -> tuple[ActorOutput, State]:
        """The output of each row, and the state after it. `state` is that before each sequence's first."""
        return self.network(self.preprocessor(inputs), state, noise)

    @torch.no_grad()
    def names_of_rewards(self) -> list[str]:
        """Those that a step adds to the environment's."""
        if self.network.chooser is None:
            return []
        inputs = ActorInput.blank(self.spec, 1, self.config.history).to(self.device)
        output, _ = self(inputs, self.initial_state(1), self.network.no_noise(inputs.alive))
        return list(self.network.carry_out(output.choices, output.commit, inputs.masks, inputs.acts)[1])

    def proposals(self, output: ActorOutput, masks: Tensor) -> Tensor:
        """[round + 1, row, agent, action]: each round's proposal, then the committed one."""
        commits = [*map(self.network.exchange.protocol.commit, output.proposals), output.commit]
        return torch.stack([self.head.squash(commit, masks) for commit in commits])

    def leaves_of(self, flat: Tensor) -> tuple[Tensor, ...]:
        """Flat observations [..., agent, feature] in the form that its encoder takes."""
        layout = self.spec.observation_layout
        batch = flat.shape[:-1]
        if layout.is_flat:
            return (flat.to(getattr(torch, layout.flat_dtype)),)
        leaves = [flat.new_zeros(*batch, *slot.shape) for slot in layout.slots]
        for group, agent in enumerate(self.groups.first_agents):
            members = torch.as_tensor(self.groups.group_of[self.seats] == group).float()[:, None]
            own = flat * members
            start = 0
            for space, slot, columns, picture, table in layout.parts[agent]:
                values = own[..., columns]
                if table:
                    height, width = table_shape(space)
                    values = (values + members * (table == "claims")).unflatten(-1, (height, width))
                    most_height, most_width = layout.slots[slot].shape
                    values = functional.pad(values, (0, most_width - width, 0, most_height - height))
                elif picture is not None:
                    values = picture.from_flat(values)
                elif not layout.typed:
                    values = functional.pad(values, (start, layout.vector_size - (start := start + values.shape[-1])))
                elif (choices := choices_of(space)) is not None:
                    chosen = torch.stack([one_hot.argmax(-1) for one_hot in values.split(choices[1].tolist(), -1)], -1)
                    values = (chosen + torch.as_tensor(choices[0])).float() * members
                leaves[slot] = leaves[slot] + values.reshape(leaves[slot].shape)
        return tuple(leaf.to(getattr(torch, slot.dtype)) for leaf, slot in zip(leaves, layout.slots, strict=True))

    def alone(self, agent: int) -> "Actor":
        """A copy with one agent's weights, whose tensors have that agent's row only. Its `spec` is still the team's."""
        actor = copy.deepcopy(self)
        actor.seats = slice(agent, agent + 1)
        actor.config = dataclasses.replace(self.config, reward_split="own")  # it is told its share
        actor.network.exchange.delay = 0  # that is the radio's
        for module in list(actor.modules()):
            if isinstance(module, _BY_AGENT):
                module.keep_only(agent, int(self.groups.group_of[agent]))
        return actor

    def without_deals(self) -> "Actor":
        """A copy whose agents all act alone."""
        actor = copy.deepcopy(self)
        actor.config = dataclasses.replace(self.config, deals=False, payments=0.0)
        actor.network.dealer = None
        return actor

    def weights(self) -> dict[str, np.ndarray]:
        """A snapshot that can cross to another process."""
        return {name: tensor.cpu().numpy().copy() for name, tensor in self.state_dict().items()}

    def load_weights(self, weights: dict[str, np.ndarray]) -> None:
        for name, tensor in self.state_dict().items():
            tensor.copy_(torch.from_numpy(weights[name]))
