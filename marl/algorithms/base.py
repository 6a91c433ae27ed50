"""What the trainer knows of an algorithm, and the base of those that learn from each batch as it comes."""

import dataclasses
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from marl.algorithms.anchor import Anchor
from marl.algorithms.optimiser import Optimiser, scheduled
from marl.algorithms.prices import Prices
from marl.algorithms.returns import ValueBounds, shape_rewards, shaping_share
from marl.algorithms.soap import Soap
from marl.algorithms.updater import Losses, Metrics, Updater, rows_in_a_micro_batch
from marl.batches import as_tensors
from marl.budget import Budget
from marl.capture import capture
from marl.config.options import SWITCH, count, option
from marl.config.settings import Config
from marl.errors import UsageError
from marl.nn import Actor, ActorInput
from marl.policy.actor import ActorNetwork
from marl.policy.groups import TeamMean
from marl.policy.normaliser import RewardScale
from marl.rollout.collector import CollectRequest
from marl.rollout.exploration import Exploration, Sampling
from marl.rollout.pool import count_copies
from marl.rollout.replay import Replay
from marl.rollout.rollout import Rollout, Trajectory, Transitions
from marl.seeds import Purpose, derive_seed
from marl.state import holds_weights, inherited_saved, restored, state_of

DEVICE_FACTOR = 32  # off the CPU, so many times as much is done at once
# The methods in which a subclass could add rewards of its own.
_HANDLING_REWARDS = {"shaped_rewards", "target_q", "take", "sample", "update", "learn", "estimate_advantages"}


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
    persuades: ClassVar[bool] = False  # it trains what is said to rivals, for --talk-across-teams
    stochastic: ClassVar[bool] = True  # it learns how widely the policy's samples spread
    normaliser_warmup: ClassVar[int] = 0  # random steps that the normaliser sees before the first batch
    saved: tuple[str, ...] = ()
    # These are promises about its methods. A subclass that replaces one must make the promise again, or it lapses.
    learns_to_send: ClassVar[bool] = False  # it trains the choice that --talk-cost brings
    learns_choices: ClassVar[bool] = False  # it trains all of `output.choices`, so it can take a --mechanism
    capturable: ClassVar[bool] = False  # its losses keep the rules of `capture`
    adds_no_rewards: ClassVar[bool] = True  # of its own, so the run's rewards bound its values
    needs_rewards: ClassVar[bool] = False  # its policy has nothing else to learn from

    def __init_subclass__(cls) -> None:
        cls.saved = inherited_saved(cls)
        replaced = _replaced_methods(cls)
        lapsed = {
            "learns_to_send": replaced & {"policy_loss"},
            "learns_choices": replaced & {"policy_loss"},
            "capturable": replaced,
            "needs_rewards": replaced,
            "adds_no_rewards": replaced & _HANDLING_REWARDS,
        }
        for promise, methods in lapsed.items():
            if methods and promise not in vars(cls):
                setattr(cls, promise, False)
        if "__dataclass_fields__" not in vars(cls.Settings):
            dataclass(frozen=True, kw_only=True)(cls.Settings)
        for name, value in vars(cls.Settings).items():
            if not (name.startswith("_") or hasattr(value, "__get__") or name in inspect.get_annotations(cls.Settings)):
                annotated = f"{name}: {type(value).__name__} = {value!r}"
                raise UsageError(f"Annotate {name} in {cls.__name__}.Settings: {annotated}")

    def __init__(self, actor: Actor, config: Config) -> None:
        self.actor = actor
        self.config = config
        self.settings = self.settings_in(config)
        self.rng = np.random.default_rng(derive_seed(config.seed, Purpose.LEARNING))
        self.counts = {"updates": 0}  # each is logged
        self.reward_scale = RewardScale(actor.groups).to(actor.device) if config.measures_rewards else None
        self.value_bounds = ValueBounds(actor.groups, config.discount, actor.device)
        self.prices = Prices(len(config.cost_limit), actor.device) if config.cost_limit else None
        self.anchor = None if config.imitate is None else Anchor(actor)
        self._team_mean = TeamMean(actor.groups).to(actor.device)
        self._optimisers: list[Optimiser] = []
        self._policy_optimisers: list[Optimiser] = []
        self._progress = 0.0
        self._shaping = torch.ones((), device=actor.device)  # as a tensor, it can change under a capture

    @classmethod
    def flags(cls) -> set[str]:
        """Its settings that are flags: those that it, or one of its bases, declares with `option`."""
        fields = (field for base in cls.Settings.__mro__[:-1] for field in dataclasses.fields(base))
        return {field.name for field in fields if "kind" in field.metadata}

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
        self.actor.network.follow(progress)
        if self.anchor is not None:
            share = self.anchor.follow(self.actor.network, progress)
            for optimiser in self._policy_optimisers:
                optimiser.share = share
        if self.config.shaping_curve is not None:
            self._shaping.fill_(shaping_share(self.config.shaping_curve, progress))

    def optimiser_for(self, name: str, module: nn.Module) -> Optimiser:
        """As --optimiser and --max-grad-norm have it."""
        kind = Soap if self.config.optimiser == "soap" else Optimiser
        optimiser = self._checked_later(kind(name, module, self.actor.groups, self.config.max_grad_norm))
        if module is self.actor.network or module is self.actor:
            self._policy_optimisers.append(optimiser)
        return optimiser

    def start_from_the_actor(self) -> None:
        """Its weights have been set from outside, so any target network or anchor takes them too."""
        for network in (part for module in self.networks.values() for part in module.modules()):
            if isinstance(network, ActorNetwork):
                network.load_state_dict(self.actor.network.state_dict())

    def updater_for(self, losses: Callable[..., Losses], *optimisers: Optimiser, threads: int = 1) -> Updater:
        return Updater(losses, optimisers, self.actor.spec, self._captured, threads)

    def require_finite(self) -> None:
        """Off the CPU, its optimisers only note a NaN as they step."""
        for optimiser in self._optimisers:
            optimiser.require_finite()

    def learning_rate(self, first: float) -> float:
        """As --lr-schedule has it now."""
        return scheduled(first, self.config.lr_schedule, self._progress)

    def shaped_rewards(self, batch: Trajectory | Transitions) -> Tensor:
        """With the floor, the bonus, whatever the step has added, the price of any costs, and the scale."""
        return self._scaled(self._unscaled_rewards(batch, self._shaping))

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

    def _checked_later(self, optimiser: Optimiser) -> Optimiser:
        optimiser.is_checked_later = True
        self._optimisers.append(optimiser)
        return optimiser

    def _captured(self, function: Callable[..., Any]) -> Callable[..., Any]:
        is_plain = self.capturable and self.actor.can_be_captured and self.config.critic is None
        return capture(function, self.actor.device, enabled=is_plain, kept=4)

    def _at_once(self, rows_on_cpu: int) -> int:
        rows = rows_on_cpu if self.actor.device.type == "cpu" else rows_on_cpu * DEVICE_FACTOR
        return min(rows, rows_in_a_micro_batch(self.actor.spec))

    def _unscaled_rewards(self, batch: Trajectory | Transitions, shaping: Tensor | float) -> Tensor:
        parts = as_tensors((batch.rewards, batch.bonuses, *batch.added_rewards.values()), self.actor.device)
        rewards = sum(parts[2:], shape_rewards(parts[0], parts[1], self.config.reward_floor, shaping))
        if self.prices is None or batch.costs is None:
            return rewards
        return rewards - (as_tensors(batch.costs, self.actor.device) * self.prices.values).sum(-1)

    def _scaled(self, rewards: Tensor) -> Tensor:
        if self.reward_scale is None:
            return rewards * float(self.config.reward_scale)
        return rewards / self.reward_scale.scale

    def _measure_rewards(self, trajectory: Trajectory) -> None:
        alive = as_tensors(trajectory.inputs.alive, self.actor.device)
        if self.prices is not None and trajectory.costs is not None:
            self.prices.measure(trajectory.rewards, trajectory.costs)
        if self.reward_scale is not None:
            self.reward_scale.update(self._unscaled_rewards(trajectory, self._shaping) * alive)
        if self.adds_no_rewards:
            # Replay is shaped as it is sampled, so all the shaping that is still to come must be allowed for.
            for share in [1.0] if self.config.shaping_curve is None else [0.0, 1.0]:
                self.value_bounds.measure(self._unscaled_rewards(trajectory, share) * alive)

    def _measure_inputs(self, trajectory: Trajectory) -> None:
        """A pupil keeps the statistics of its lessons. New ones would change what it does as much as any update."""
        if self.anchor is None:
            rewards = trajectory.rewards if self.config.measures_rewards else None
            self.actor.preprocessor.update(trajectory.inputs, rewards)


def _replaced_methods(kind: type) -> set[str]:
    """The methods of the algorithm that `kind` is derived from which it has replaced, itself or through a mixin."""
    parent = next(base for base in kind.__mro__[1:] if issubclass(base, Algorithm))
    methods = inspect.getmembers_static(parent, inspect.isfunction)
    written = {name: method for name, method in methods if not getattr(method, "__isabstractmethod__", False)}
    return {name for name, method in written.items() if inspect.getattr_static(kind, name) is not method}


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
        rollout = self._rollout
        self._rollout = None  # it must not outlive its updates
        if rollout is None:
            return
        self.follow(budget.progress_at(budget.steps - rollout.steps))
        self._measure_rewards(rollout.trajectory)
        updates = self.learn(rollout.trajectory.to(self.actor.device), rollout.next_inputs.to(self.actor.device))
        if not isinstance(updates, Iterator):
            raise UsageError(f"{type(self).__name__}.learn must yield its metrics, not return them.")
        for metrics in updates:
            self.counts["updates"] += 1
            yield metrics
        # Only now: the statistics must hold still from collecting until the last update.
        self._measure_inputs(rollout.trajectory)
