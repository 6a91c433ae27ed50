"""What the trainer knows of an algorithm, and the two usual ways to feed one."""

import dataclasses
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from marl.algorithms.augmentation import randomly_shifted
from marl.algorithms.bounds import ValueBounds
from marl.algorithms.losses import live_mean
from marl.algorithms.optimiser import Optimiser, scheduled
from marl.algorithms.pieces import mean_over, rows_in_a_piece
from marl.algorithms.returns import shape_rewards, shaping_share
from marl.algorithms.sending import cost_share, send_log_probs, talk_cost_loss
from marl.algorithms.soap import Soap
from marl.batches import as_tensors, map_arrays
from marl.budget import Budget
from marl.capture import capture
from marl.config.options import POSITIVE, SWITCH, count, one_of, option
from marl.config.settings import Config
from marl.errors import UsageError
from marl.nn import Actor, ActorInput, Noise
from marl.policy.encoders import Features
from marl.policy.groups import TeamMean
from marl.policy.memory import State
from marl.policy.normaliser import RewardScale
from marl.rollout.collector import CollectRequest
from marl.rollout.exploration import Exploration, Sampling
from marl.rollout.pool import count_copies
from marl.rollout.replay import Replay
from marl.rollout.rollout import Rollout, Trajectory
from marl.rollout.transitions import BurnIn, Transitions
from marl.seeds import Purpose, derive_seed
from marl.state import holds_weights, inherited_saved, restored, state_of

Metrics: TypeAlias = Mapping[str, float | Tensor]

SAMPLED_AT_ONCE = 2048  # transitions; sampling costs more for each call than for each of them
_HANDLE_REWARDS = {"shaped_rewards", "target_q", "take", "sample", "update", "learn", "prepare"}  # methods
DEVICE_FACTOR = 32  # off the CPU, so many times as much is done at once


class Unrolled(Protocol):
    """A network that may have a state."""

    def initial_state(self, sequences: int) -> State: ...

    def states_after(self, features: Features, state: State) -> State: ...


class Algorithm(ABC):
    """It owns its settings, its exploration, its experience and its part of a checkpoint.

    A checkpoint holds `rng`, `counts`, `saved`, and every public attribute with tensors or a `state_dict` in it.
    """

    @dataclass(frozen=True)
    class Settings:
        """Those of a built-in algorithm are flags. Any that you add come from --algo-kwargs."""

    name: ClassVar[str]  # of a built-in one, as --algo has it
    defaults: ClassVar[Mapping[str, Any]] = {}  # where it departs from the defaults of a run's other settings
    centralised: ClassVar[bool] = False  # its critic sees every agent, and may be shown env.state()
    recurrent: ClassVar[bool] = False  # it unrolls sequences, so it can train --memory gru and --delay
    learns_to_send: ClassVar[bool] = False  # it trains the choice that --talk-cost brings
    persuades: ClassVar[bool] = False  # it trains what is said to rivals, for --talk-across-teams
    stochastic: ClassVar[bool] = True  # it learns how widely the policy's samples spread
    normaliser_warmup: ClassVar[int] = 0  # random steps that the normaliser sees before the first batch
    saved: tuple[str, ...] = ()
    _may_add_rewards: ClassVar[bool] = False  # of its own, so that the environment's do not bound its values

    def __init_subclass__(cls) -> None:
        cls.saved = inherited_saved(cls)
        for name in vars(cls).keys() & _HANDLE_REWARDS if not is_ours(cls) else ():
            inherited = getattr(super(cls, cls), name, None)
            cls._may_add_rewards |= inherited is not None and not getattr(inherited, "__isabstractmethod__", False)
        if "__dataclass_fields__" not in vars(cls.Settings):
            dataclass(frozen=True, kw_only=True)(cls.Settings)
        for name, value in vars(cls.Settings).items():
            if not (name.startswith("_") or hasattr(value, "__get__") or name in inspect.get_annotations(cls.Settings)):
                raise UsageError(
                    f"Annotate {name} in {cls.__name__}.Settings: {name}: {type(value).__name__} = {value!r}"
                )

    def __init__(self, actor: Actor, config: Config) -> None:
        self.actor, self.config, self.settings = actor, config, self.settings_in(config)
        self.rng = np.random.default_rng(derive_seed(config.seed, Purpose.LEARNING))
        self.counts = {"updates": 0}  # each is logged
        self._optimisers: list[Optimiser] = []
        # These follow the budget. As a tensor, the shaping can change under a capture.
        self._shaping, self._progress = torch.ones((), device=actor.device), 0.0
        self._piece, self._on_cpu = rows_in_a_piece(actor.spec), actor.device.type == "cpu"
        self._cost_share = torch.zeros((), device=actor.device)
        self._members = (
            torch.eye(len(actor.groups.teams), device=actor.device)[:, actor.groups.team_of] > 0
        )  # [team, agent]
        self.reward_scale = RewardScale(actor.groups).to(actor.device) if config.measures_rewards else None
        self.value_bounds = ValueBounds(actor.groups, config.discount, actor.device)

    @classmethod
    def flags(cls) -> set[str]:
        """Its settings that are flags: those that it has from a built-in algorithm."""
        return {field.name for base in cls.Settings.__mro__[:-1] if is_ours(base) for field in dataclasses.fields(base)}

    @classmethod
    def settings_in(cls, config: Config) -> Any:
        return cls.Settings(**{name: config.algo_flags[name] for name in cls.flags()}, **config.algo_kwargs)

    @classmethod
    def exploration(cls, actor: Actor, settings: Any, rng: np.random.Generator, places: np.ndarray) -> Exploration:
        """How a collector acts, perhaps in another process. `places` runs from 0 to 1 over all the run's copies."""
        return Sampling(actor, rng)

    @classmethod
    def overlaps(cls, config: Config) -> bool:
        """Whether it updates while the next batch is collected."""
        return False

    @classmethod
    def torch_threads(cls, config: Config) -> int:
        return config.threads

    @classmethod
    def rows_at_once(cls, config: Config) -> tuple[int, int]:
        """The least steps in a rollout, and the decisions in an update, from which memory is estimated."""
        return 1, 1

    @abstractmethod
    def request(self, budget: Budget) -> CollectRequest:
        """What to collect next."""

    @abstractmethod
    def take(self, rollout: Rollout) -> None: ...

    @abstractmethod
    def updates(self, budget: Budget) -> Iterator[Metrics]:
        """Make the updates that are owed, yielding the metrics of each. The run may stop between any two."""

    def cut_episodes(self) -> None:  # noqa: B027
        """The episodes in progress will never be continued."""

    @property
    def experience(self) -> Replay | None:
        """What it keeps between batches. Only the checkpoints to resume from hold it."""
        return None

    @property
    def has_learned(self) -> bool:
        return self.counts.get("policy_updates", self.counts["updates"]) > 0

    def why_not_learned(self) -> str:
        return "The budget ran out before the first policy update"

    @property
    def networks(self) -> dict[str, nn.Module]:
        """Its own, beside the actor."""
        modules = {name: part for name, part in self._parts().items() if isinstance(part, nn.Module)}
        return {name: module for name, module in modules.items() if module is not self.reward_scale}

    def follow(self, progress: float) -> None:
        """Called before updates, with the share of the budget that is spent."""
        self._progress = progress
        if self.config.chooses_to_send:
            self._cost_share.fill_(cost_share(progress))
        if self.config.shaping_curve is not None:
            self._shaping.fill_(shaping_share(self.config.shaping_curve, progress))

    def optimiser_for(self, name: str, module: nn.Module) -> Optimiser:
        """As --optimiser and --max-grad-norm have it. `name` is for errors."""
        kind = Soap if self.config.optimiser == "soap" else Optimiser
        return self._checked_later(kind(name, module, self.actor.groups, self.config.max_grad_norm))

    def _checked_later(self, optimiser: Optimiser) -> Optimiser:
        optimiser.is_checked_later = True
        self._optimisers.append(optimiser)
        return optimiser

    def require_finite(self) -> None:
        """Off the CPU, its optimisers only note a NaN as they step."""
        for optimiser in self._optimisers:
            optimiser.require_finite()

    def _at_once(self, rows_on_cpu: int) -> int:
        return min(rows_on_cpu * (1 if self._on_cpu else DEVICE_FACTOR), self._piece)

    def learning_rate(self, first: float) -> float:
        """As --lr-schedule has it now."""
        return scheduled(first, self.config.lr_schedule, self._progress)

    def shaped_rewards(self, batch: Trajectory | Transitions) -> Tensor:
        """With the floor, the bonus and the scale."""
        return self._scaled(shape_rewards(batch.rewards, batch.bonuses, self.config.reward_floor, self._shaping))

    def _scaled(self, rewards: Tensor) -> Tensor:
        if self.reward_scale is None:
            return rewards * float(self.config.reward_scale)
        return rewards / self.reward_scale.scale

    def in_reward_units(self, values: Tensor) -> Tensor:
        """[..., agent] values, without the scale that `--reward-scale auto` gave them."""
        return values if self.reward_scale is None else values * self.reward_scale.scale

    def bounded(self, values: Tensor, bonuses: Tensor | None = None) -> Tensor:
        """[row, agent] values, held within what the shaped rewards so far allow.

        `bonuses` are a sample of anything else that the values count on each step, such as entropy.
        """
        lowest, highest = self._scaled(self.value_bounds.limits())
        if bonuses is not None:
            lowest = lowest + self.value_bounds.horizon * bonuses.amin(0).clamp(max=0)
            highest = highest + self.value_bounds.horizon * bonuses.amax(0).clamp(min=0)
        return values.maximum(lowest).minimum(highest)

    def _measure_rewards(self, trajectory: Trajectory) -> None:
        parts = (trajectory.rewards, trajectory.bonuses, trajectory.inputs.alive)
        rewards, bonuses, alive = as_tensors(parts, self.actor.device)
        if self.reward_scale is not None:
            self.reward_scale.update(shape_rewards(rewards, bonuses, self.config.reward_floor, self._shaping) * alive)
        if self._may_add_rewards:
            return
        # Replay is shaped as it is sampled, so every share of the shaping that is still to come must be allowed for.
        for share in [1.0] if self.config.shaping_curve is None else [0.0, 1.0]:
            self.value_bounds.measure(shape_rewards(rewards, bonuses, self.config.reward_floor, share) * alive)

    def _measure_inputs(self, trajectory: Trajectory) -> None:
        self.actor.preprocessor.update(trajectory.inputs, trajectory.rewards if self.config.measures_rewards else None)

    def captured(self, function: Callable[..., Any], kept: int = 32) -> Callable[..., Any]:
        """Only our own code is known to keep the rules of `capture`, so anyone else's runs as written."""
        allowed = is_ours(type(self)) and self.actor.can_be_captured and self.config.critic is None
        return capture(function, self.actor.device, allowed, kept)

    def state_dict(self) -> dict[str, Any]:
        return {name: state_of(part) for name, part in self._parts().items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        parts = self._parts()
        for name in state.keys() - parts.keys():
            if not isinstance(state[name], Tensor):
                raise ValueError(f"it holds {name}, which {type(self).__name__} does not make in its __init__")
            setattr(self, name, state[name].to(self.actor.device))
        for name, part in parts.items():
            setattr(self, name, restored(part, state[name]))

    def _parts(self) -> dict[str, Any]:
        given = (self.actor, self.experience)
        parts = {
            name: part
            for name, part in vars(self).items()
            if holds_weights(part) and not name.startswith("_") and all(part is not other for other in given)
        }
        return parts | {name: getattr(self, name) for name in ("rng", "counts", *self.saved)}


def to_keep(metrics: Metrics) -> dict[str, Any]:
    """Safe from the next call of a capture: numbers on the CPU, and elsewhere copies that nobody has waited for."""
    return {
        name: (value.item() if value.is_cpu else value.detach().clone()) if isinstance(value, Tensor) else value
        for name, value in metrics.items()
    }


def is_ours(kind: type) -> bool:
    return kind.__module__.startswith("marl.")


class OnPolicy(Algorithm):
    """Learns from each batch, and then drops it. A subclass writes `learn`."""

    # fmt: off
    @dataclass(frozen=True)
    class Settings(Algorithm.Settings):
        rollout_steps: int = option(1000, count(1), "steps in a rollout, before its episodes are played out")
        fragments: bool = option(False, SWITCH, "cut rollouts at a fixed length instead of at episodes' ends")
    # fmt: on

    settings: Settings
    normaliser_warmup = 64  # or the first batch would be learned in units that then change
    _rollout: Rollout | None = None

    @abstractmethod
    def learn(self, trajectory: Trajectory, next_inputs: ActorInput) -> Iterator[Metrics]:
        """Yield the metrics of each update. `next_inputs` has a row for each of the trajectory's `needs_bootstrap`."""

    @classmethod
    def rows_at_once(cls, config: Config) -> tuple[int, int]:
        settings = cls.settings_in(config)
        steps = max(min(settings.rollout_steps, config.steps or settings.rollout_steps), count_copies(config))
        return steps, steps // config.action_repeat // getattr(settings, "minibatches", 1)

    def request(self, budget: Budget) -> CollectRequest:
        return CollectRequest(self.settings.rollout_steps, whole_episodes=not self.settings.fragments)

    def take(self, rollout: Rollout) -> None:
        self._rollout = rollout

    def updates(self, budget: Budget) -> Iterator[Metrics]:
        rollout, self._rollout, device = self._rollout, None, self.actor.device  # it must not outlive its updates
        if rollout is None:
            return
        self.follow(budget.progress_at(budget.steps - rollout.steps))
        self._measure_rewards(rollout.trajectory)
        updates = self.learn(rollout.trajectory.to(device), rollout.next_inputs.to(device))
        if not isinstance(updates, Iterator):
            raise UsageError(f"{type(self).__name__}.learn must yield its metrics, not return them.")
        for metrics in updates:
            self.counts["updates"] += 1
            yield metrics
        # Only now: the statistics must hold still from collecting until the last update.
        self._measure_inputs(rollout.trajectory)


class OffPolicy(Algorithm):
    """Learns from samples of replay, at a steady ratio to the steps. A subclass writes `update`."""

    # fmt: off
    @dataclass(frozen=True)
    class Settings(Algorithm.Settings):
        warmup: int = option(1000, count(0), "steps of random actions before the first update")
        update_every: str | int = option("episode", one_of("episode") | count(1),
            "update after each episode, or every this many steps")
        overlap: bool = option(False, SWITCH, "collect the next batch during the updates, with the weights before them")
        update_ratio: float = option(0.25, POSITIVE, "critic updates per environment step")
        batch_size: int = option(128, count(1), "transitions in an update")
        replay_size: int = option(500_000, count(1), "steps that replay holds")
        n_step: int = option(1, count(1, 10_000), "rewards summed before bootstrapping")
        burn_in: int = option(8, count(0, 10_000),
            "steps before a sampled sequence that only warm up a recurrent state, or offers in flight")
        random_shift: int = option(0, count(0, 1000), "move each sampled picture by up to this many pixels")
    # fmt: on

    settings: Settings

    def __init__(self, actor: Actor, config: Config) -> None:
        super().__init__(actor, config)
        sizes = self.settings.replay_size, count_copies(config), config.history, self.settings.n_step
        self.replay = Replay(actor.spec, *sizes, actor.device, expected=config.steps)
        self._team_mean = TeamMean(actor.groups).to(actor.device)

    @abstractmethod
    def update(self, batch: Transitions) -> Metrics: ...

    @classmethod
    def overlaps(cls, config: Config) -> bool:
        return config.algo_flags["overlap"]

    @classmethod
    def rows_at_once(cls, config: Config) -> tuple[int, int]:
        settings = cls.settings_in(config)
        steps = 1 if isinstance(settings.update_every, str) else settings.update_every
        return min(steps, config.steps or steps), settings.batch_size

    @property
    def experience(self) -> Replay:
        return self.replay

    def request(self, budget: Budget) -> CollectRequest:
        every, random_steps = self.settings.update_every, max(0, self.settings.warmup - budget.steps)
        if isinstance(every, str):
            return CollectRequest(1, whole_episodes=True, random_steps=random_steps)
        return CollectRequest(budget.at_most(every), whole_episodes=False, random_steps=random_steps)

    def take(self, rollout: Rollout) -> None:
        self.replay.cut(rollout.restarted)
        self.replay.add(rollout)
        self._measure_inputs(rollout.trajectory)
        self._measure_rewards(rollout.trajectory)

    def updates(self, budget: Budget) -> Iterator[Metrics]:
        settings = self.settings
        # A last batch may overrun the budget, past whose end a falling learning rate is 0.
        steps = budget.steps + (0 if self.config.lr_schedule == "constant" else budget.at_most(0))
        earned = int((steps - settings.warmup) * settings.update_ratio + 1e-9)
        while (owed := earned - self.counts["updates"]) > 0 and not self.replay.is_empty:
            for batch in self.sample(owed):
                self.follow(budget.progress_at(settings.warmup + self.counts["updates"] / settings.update_ratio))
                if settings.random_shift and self.actor.spec.convolved:
                    batch = randomly_shifted(batch, settings.random_shift, self.rng)
                metrics = self.update(self._placed(batch))
                self.counts["updates"] += 1
                yield metrics

    def sample(self, most: int) -> Iterator[Transitions]:
        """At least one batch, and no more than `most`."""
        size, length = self.settings.batch_size, self.config.sequence_length
        if self.actor.is_stateful:
            # The codes of pictures are exact after a history's length of an agent's own turns.
            turn = len(self.actor.spec.agents) if self.replay.has_turns else 1
            burn_in = self.settings.burn_in * (self.config.stateful or bool(self.replay.has_turns))
            burn_in = max(burn_in, turn * self.config.history * bool(self.actor.spec.convolved))
            yield self.replay.sample_sequences(-(-size // length), length, burn_in, self.rng)
            return
        total = size * min(most, max(1, self._at_once(SAMPLED_AT_ONCE) // size))
        batches = self.replay.sample(total, self.rng)
        yield from (batches[first : first + size] for first in range(0, total, size))

    def _sending_loss(
        self, logits: Tensor, noise: Noise, gains: Tensor, alive: Tensor, burn_in: BurnIn | None
    ) -> Tensor:
        """An offer is credited with what its team `gains` at the decision at which it arrives."""
        thresholds = noise.thresholds
        if burn_in is not None and (late := self.config.delay * burn_in.sequences):
            gains = self.config.discount**self.config.delay * gains[late:]
            logits, thresholds, alive = logits[:-late], thresholds[:-late], alive[:-late]
        cost = self._scaled(torch.full_like(gains, self.config.talk_cost))
        gained = live_mean(gains * send_log_probs(logits, logits > thresholds), alive)
        return talk_cost_loss(logits, alive, cost, self._cost_share) - gained

    def _over_pieces(
        self, function: Callable[[Any], Sequence[Tensor]], pieces: Sequence[Any], counted: Tensor | bool = True
    ) -> Sequence[Tensor]:
        """`function` gives means over those of a piece's `alive` agents that are `counted`."""
        if len(pieces) == 1:
            return function(pieces[0])
        return mean_over(
            ((as_tensors(piece.alive, self.actor.device) & counted).sum(), function(piece)) for piece in pieces
        )

    def _placed(self, batch: Transitions) -> Transitions:
        return batch.to(self.actor.device)

    def cut_episodes(self) -> None:
        self.replay.cut()

    @torch.no_grad()
    def burned_in(self, network: Unrolled, burn_in: BurnIn | None) -> State:
        """The network's state before each of a batch's sequences. Replay stores none, since they go stale."""
        if burn_in is None:
            return {}
        state = network.initial_state(burn_in.sequences)
        if not (state and len(burn_in.inputs.alive)):
            return state
        after = network.states_after(self.actor.preprocessor(burn_in.inputs), state)
        return map_arrays(lambda part: part[-burn_in.sequences :], after)

    @torch.no_grad()
    def next_state(self, network: Unrolled, features: Features, burn_in: BurnIn | None) -> State:
        """The network's state before each of a batch's next inputs, given the features of its inputs."""
        if burn_in is None:
            return {}
        after = network.states_after(features, self.burned_in(network, burn_in))
        return map_arrays(lambda part: part.index_select(0, burn_in.last_rows), after)
