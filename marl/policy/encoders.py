"""From an actor's input to a row of embeddings for each agent.

What needs no weights is done once, by the `Preprocessor`, for the actor, its critics and their targets alike.
Each of those then has an `Encoder` of its own.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor, nn
from torch.nn import functional

from marl.batches import Array, Batch
from marl.config.settings import PolicyConfig
from marl.envs.claims import without_tables
from marl.envs.observations import choices_of
from marl.envs.spec import EnvSpec
from marl.policy.convolutions import PictureEncoder
from marl.policy.groups import AgentGroups, PerGroup
from marl.policy.inputs import ActorInput
from marl.policy.memory import GRU, Attention, NeighbourAttention, State, recalled
from marl.policy.negotiation.claims.resources import Options, allowed_options, numbered
from marl.policy.normaliser import LIMIT, Float64Normaliser, Normaliser, PictureNormaliser, RewardScale


@dataclass
class Features(Batch):
    """An input as the networks read it. The fields from `alive` to `continues` are the input's own."""

    # [row, agent, feature]: flat observations, past actions and rewards, the index, the member, and 1 or, waiting, -1
    vector: Array
    frames: tuple[Array, ...]  # typed observations, now and then in the history: each [row, agent, frame, ...]
    pictures: tuple[Array, ...]  # each [row, agent, height, width, channel], in its own dtype
    statistics: tuple[Array, ...]  # that normalise each of those: [row, agent, 2, channel]
    filled: Array  # [row, agent, frame] bool; None if there are neither frames nor pictures
    alive: Array
    masks: Array
    positions: Array
    global_state: Array
    waiting: Array
    continues: Array
    options: Options | None  # under claims

    @property
    def acts(self) -> Array:
        return self.alive & ~self.waiting


class Preprocessor(nn.Module):
    pictures: Any  # a normaliser for each

    def __init__(self, spec: EnvSpec, config: PolicyConfig, groups: AgentGroups) -> None:
        super().__init__()
        layout = spec.observation_layout
        self._flat = not layout.typed
        self._rewards = config.history_rewards
        observed = layout.vector_size
        self._normalises = config.normalise_observations and self._flat
        self.normaliser = (
            (Float64Normaliser if spec.float64 else Normaliser)(groups, observed) if self._normalises else None
        )
        self.pictures = nn.ModuleList(PictureNormaliser(groups, slot) for slot in layout.pictures)
        self._first_table = layout.first_table
        self._has_claims = spec.has_claims
        self.options = None
        if layout.claims is not None and config.normalise_observations:
            self.options = Normaliser(groups, layout.claims.features)
        self.reward_scale = RewardScale(groups)
        self._ids = len(spec.agents) if config.agent_ids else 0
        self._members = config.ensemble * (config.ensemble > 1)
        self._own = slice(None)
        self.size = observed + config.history * _step_size(spec, config) + self._ids + self._members + 1

    def forward(self, inputs: ActorInput) -> Features:
        """The vector of an absent agent is all zeros."""
        alive = inputs.alive[..., None].float()
        history = inputs.history
        parts = [self._normalised(inputs.leaves[0])] if self._flat else []
        for back in range(history.filled.shape[2]):
            filled = history.filled[:, :, back, None].float()
            if self._flat:
                parts.append(self._normalised(history.leaves[0][:, :, back]) * filled)
            parts.append(history.actions[:, :, back] * filled)
            if self._rewards:  # one fall can cost a hundred steps' worth
                parts.append((history.rewards[:, :, back] / self.reward_scale.scale).asinh()[..., None] * filled)
            parts.append(filled)
        if self._ids:
            parts.append(torch.eye(self._ids, device=alive.device)[self._own].expand(len(alive), -1, -1))
        if self._members:
            parts.append(alive.new_zeros(*alive.shape[:2], self._members) if inputs.member is None else inputs.member)
        vector = torch.cat([*parts, alive.masked_fill(inputs.waiting[..., None], -1)], -1).mul_(alive)
        own = (inputs.alive, inputs.masks, inputs.positions, inputs.global_state, inputs.waiting, inputs.continues)
        rest = (*own, self._options(inputs) if self._has_claims else None)
        leaves = inputs.leaves[: self._first_table]
        if self._flat and not self.pictures:
            return Features(vector, (), (), (), None, *rest)
        present = inputs.alive[..., None]
        filled = torch.cat([present, history.filled & present], 2)
        if self._flat:
            statistics = tuple(each.statistics().expand(len(alive), -1, -1, -1) for each in self.pictures)
            return Features(vector, (), leaves[1:], statistics, filled, *rest)
        pairs = zip(leaves, history.leaves, strict=True)
        return Features(
            vector, tuple(torch.cat([now[:, :, None], past], 2) for now, past in pairs), (), (), filled, *rest
        )

    def keep_only(self, agent: int, group: int) -> None:
        self._own = slice(agent, agent + 1)

    def update(self, inputs: ActorInput, rewards: Array | None = None) -> None:
        """Take these observations into the statistics, and any `rewards` [row, agent]."""
        if rewards is not None:
            self.reward_scale.update(rewards)
        if self.normaliser is not None:
            self.normaliser.update(inputs.leaves[0], inputs.alive)
            for normaliser, pictures in zip(self.pictures, inputs.leaves[1 : self._first_table], strict=True):
                normaliser.update_from(pictures, inputs.alive)
        if self.options is not None:
            _, features, _ = inputs.leaves[self._first_table :]
            allowed = allowed_options(inputs.masks, inputs.alive, inputs.waiting)
            self.options.update(features.transpose(1, 2).flatten(0, 1), allowed.transpose(1, 2).flatten(0, 1))

    def _options(self, inputs: ActorInput) -> Options:
        claims, features, _ = inputs.leaves[self._first_table :]
        allowed = allowed_options(inputs.masks, inputs.alive, inputs.waiting)
        claims = claims * allowed[..., None]
        if self.options is not None:  # all of an agent's options share their statistics
            features = self.options(features.transpose(1, 2)).clamp_(-LIMIT, LIMIT).transpose(1, 2)
        is_fallback = (torch.arange(allowed.shape[2], device=allowed.device) == 0).float().expand(allowed.shape)
        return Options(torch.cat([features, is_fallback[..., None]], -1), allowed, claims, numbered(claims))

    def _normalised(self, observations: Tensor) -> Tensor:
        return observations.float() if self.normaliser is None else self.normaliser(observations).clamp_(-LIMIT, LIMIT)


def _step_size(spec: EnvSpec, config: PolicyConfig) -> int:
    """In the features' vector: an observation, an action, any reward, and 1 if it is filled."""
    return spec.observation_layout.vector_size + spec.layout.width + config.history_rewards + 1


class Encoder(nn.Module):
    """The features' vector, then the embedding of each frame, then what it remembers. By default it has no weights.

    Under attention, what that reads takes the place of the past in both.
    """

    zero: Tensor

    def __init__(
        self, spec: EnvSpec, config: PolicyConfig, groups: AgentGroups, features: int, shares: bool = False
    ) -> None:
        """If it `shares` a window, that follows its `size` embeddings."""
        super().__init__()
        layout = spec.observation_layout
        self._agents = len(spec.agents)
        self._depth = config.history
        self.frames = OwnEncoder(spec, config, groups) if layout.typed else None
        self.pictures = PictureEncoder(spec, groups, config.hidden) if layout.pictures else None
        self._frame_size = config.hidden * bool(layout.typed or layout.pictures)
        step = _step_size(spec, config)
        self.size = features + (1 + self._depth) * self._frame_size
        self.attention = None
        self._shares = False
        if config.memory == "attention":
            self._parts = [layout.vector_size, self._depth * step, features - layout.vector_size - self._depth * step]
            self.attention = Attention(groups, 1 + self._depth, step + self._frame_size, config.hidden)
            self._shares = shares
            self.size += self.attention.size - self._depth * (step + self._frame_size)
        self.memory = GRU(groups, self.size, config.hidden) if config.recurrent else None
        self.size += config.hidden * config.recurrent
        self.register_buffer("zero", torch.zeros(()), persistent=False)  # it follows the device

    def keep_only(self, agent: int, group: int) -> None:
        self._agents = 1

    def initial_state(self, sequences: int) -> State:
        shapes: dict = (
            {"pictures": (self._depth, self._frame_size)} if self.pictures is not None and self._depth else {}
        )
        shapes |= {} if self.memory is None else {"hidden": (self.memory.size,)}
        return {name: self.zero.new_zeros(sequences, self._agents, *each) for name, each in shapes.items()}

    def forward(self, features: Features, state: State) -> tuple[Tensor, State]:
        """[row, agent, embedding], all zeros for an absent agent; and the state after each row."""
        embeddings = features.vector
        frames, after = self._frames(features, state)
        if self.attention is not None:
            now, *window = self._window(features, frames)
            embeddings = torch.cat([now, self.attention(*window)[0]], -1)
            if self._shares:
                embeddings = torch.cat([embeddings, NeighbourAttention.packed(*window)], -1)
        elif frames is not None:
            embeddings = torch.cat([embeddings, frames.flatten(2)], -1)
        if self.memory is None:
            return embeddings, after
        hidden = self.memory(embeddings, features.continues, state["hidden"], features.waiting)
        return torch.cat([embeddings, hidden * features.alive[..., None].float()], -1), after | {"hidden": hidden}

    def attention_weights(self, features: Features, state: State) -> Tensor:
        """[row, agent, step], from now backwards."""
        assert self.attention is not None
        return self.attention(*self._window(features, self._frames(features, state)[0])[1:])[1]

    def _frames(self, features: Features, state: State) -> tuple[Tensor | None, State]:
        """[row, agent, frame, embedding]. A picture is encoded once, and its embedding is then remembered."""
        if self.pictures is None:
            return None if self.frames is None else self.frames(*features.frames, features.filled), {}
        embeddings = self.pictures(features.pictures, features.statistics, features.alive)[:, :, None]
        if not self._depth:
            return embeddings, {}
        before, after = recalled(embeddings, state["pictures"], features.acts)
        return torch.cat([embeddings, before], 2) * features.filled[..., None].float(), {"pictures": after}

    def _window(self, features: Features, frames: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """What is known of now alone; every step, [row, agent, step, input]; and which of those are filled."""
        seen, past, rest = features.vector.split(self._parts, -1)
        past = past.unflatten(-1, (self._depth, -1))
        alive = features.alive[..., None].float()
        step = torch.cat([functional.pad(seen, (0, past.shape[-1] - seen.shape[-1] - 1)), alive], -1)  # no action yet
        window = torch.cat([step[:, :, None], past], 2)
        if frames is None:
            return torch.cat([seen, rest], -1), window, window[..., -1] > 0
        return torch.cat([seen, rest, frames[:, :, 0]], -1), torch.cat([window, frames], -1), window[..., -1] > 0


class OwnEncoder(PerGroup):
    """The user's module gets a batch of observations, nested as their space is."""

    def __init__(self, spec: EnvSpec, config: PolicyConfig, groups: AgentGroups) -> None:
        own: list[Any] = [spec.observation_spaces[agent] for agent in groups.first_agents]
        if spec.has_claims:
            own = list(map(without_tables, own))
        super().__init__(groups, "encoder", config.encoder, [(space, config.hidden) for space in own], config.hidden)
        self._spaces = own
        parts = spec.observation_layout.parts
        self._slots = [[part.slot for part in parts[agent] if not part.table] for agent in groups.first_agents]

    def keep_only(self, agent: int, group: int) -> None:
        super().keep_only(agent, group)
        self._spaces = [self._spaces[group]]
        self._slots = [self._slots[group]]

    def _of_group(self, group: int, inputs: list[Tensor]) -> Tensor:
        """The leaves, and then which frames are filled."""
        batch = inputs[-1].shape  # row, agent, frame
        filled = inputs[-1].flatten()
        # A real frame stands in for each empty one. Zeros could give a NaN, which no mask keeps from the gradient.
        frames = torch.arange(len(filled), device=filled.device).where(filled, filled.float().argmax())
        leaves = (inputs[slot].flatten(0, 2)[frames] for slot in self._slots[group])
        embeddings = self._checked(
            self.members[group](_nested(self._spaces[group], leaves)), len(filled), outputs=self.outputs
        )
        if embeddings.requires_grad and not torch.compiler.is_exporting() and not filled.any():
            embeddings = embeddings.detach()
        return embeddings.where(filled[:, None], 0).unflatten(0, batch)


def _nested(space: spaces.Space, leaves: Iterator[Tensor]) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _nested(part, leaves) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_nested(part, leaves) for part in space)
    leaf = next(leaves)
    if (choices := choices_of(space)) is None or not choices[0].any():
        return leaf
    # Where no frame is real, zeros must still be a member of the space, or an embedding would have no row for them.
    starts, counts = (leaf.new_tensor(each).view(leaf.shape[1:]) for each in choices)
    return leaf.clamp(starts, starts + counts - 1)
