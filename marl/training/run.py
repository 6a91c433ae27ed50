"""`marl.train` and `marl.resume`: check everything, claim a folder, run the loop, and say how it went."""

import contextlib
import dataclasses
import functools
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from marl import references
from marl.config.files import FORMAT_VERSION, to_toml
from marl.config.settings import Code, Config
from marl.envs.spec import EnvSpec
from marl.errors import RunError, UsageError, forgiving, is_full_disk
from marl.integrations import require_extras
from marl.integrations.wandb import WandbMirror
from marl.policy.actor import Actor
from marl.policy.groups import warn_of_unrepeatable
from marl.policy.negotiation.topology import settle
from marl.rollout.pool import LocalPool, Pool
from marl.rollout.workers import ProcessPool
from marl.runs import checkpoints
from marl.runs import folder as run_folder
from marl.runs.actors import load_saved, weights_of
from marl.runs.logs import Logs
from marl.runs.opponents import Opponent, find_opponents, keep_opponents
from marl.runs.wording import broken_limits, verdict_on_limits
from marl.seeds import Purpose, derive_seed
from marl.training import restoring, summary
from marl.training.archive import Archive
from marl.training.callbacks import (
    Callback,
    Curriculum,
    ObservationSample,
    Recording,
    Reporting,
    StopAtScore,
    StopOnPlateau,
    Views,
)
from marl.training.configuring import algorithm_of, build_config, exploration_of, saved_config
from marl.training.console import Console
from marl.training.defaults import settled
from marl.training.environments import (
    common_spec,
    require_room_to_evaluate,
    warm_up_normaliser,
)
from marl.training.gifs import Gifs, can_film_training, film_again, film_extremes
from marl.training.hardware import choose_device, collects_there, using_threads
from marl.training.imitation.course import Imitation
from marl.training.limits import Limits
from marl.training.notices import notices
from marl.training.opponent_pool import OpponentPool
from marl.training.saving import Saving
from marl.training.sizing import require_memory
from marl.training.stakes import Teammates, require_a_moving_mean
from marl.training.trainer import Training
from marl.viz.report import write_report


@dataclass(frozen=True)
class Run:
    """A finished run. It can be passed wherever a path to its folder can."""

    path: Path
    steps: int
    mean_return: float  # of the default checkpoint, on seeds that did not choose it, per agent that learned
    returns_by_team: Mapping[str, float]  # likewise, for each team. Between rivals, their mean may say nothing
    keeps_limits: bool = True  # in those episodes, every --cost-limit

    def __fspath__(self) -> str:
        return os.fspath(self.path)


def train(env: Code | Sequence[Code] | None = None, *, callbacks: Sequence[Callback] = (), **settings: Any) -> Run:
    """Train on `env`: an id, a factory, or a list of them. Every flag of `marl train` is a keyword.

    Raises UsageError for a mistake in the call, and RunError for a failure while running.
    """
    return start(build_config(settings if env is None else {"env": env, **settings}), callbacks=callbacks)


@forgiving()
def start(config: Config, name: str | None = None, callbacks: Sequence[Callback] = ()) -> Run:
    references.refuse_training_on_import()
    if config.out is not None:
        run_folder.require_unused(config.out)
    with _assembled(config, callbacks) as training:
        if config.init_from is not None:
            restoring.take_weights(training, config.init_from)
        name = name or f"{Path(training.env_labels[0].partition('(')[0]).name}-{training.config.algo_name}"
        training.path = run_folder.create(config.out, name, to_toml(training.config))
        try:
            with run_folder.writing(training.path):
                keep_opponents(training.opponent_pool.opponents, training.path)
                return _carry_out(training, seconds_spent=0)
        except BaseException:
            if not (training.steps or checkpoints.newest_first(training.path)):  # so that the same call can be retried
                run_folder.clear(training.path)
            raise


@forgiving()
def resume(run: str | os.PathLike, *, callbacks: Sequence[Callback] = (), **settings: Any) -> Run:
    """Carry on from a run's latest checkpoint, to the end of its budget or of a new one.

    `steps` is the run's new total, and `minutes` the time for this call. Pass the run's callbacks again, and any
    code that its config.toml cannot name, such as a lambda for `env`.
    """
    references.refuse_training_on_import()
    folder = run_folder.existing(run)
    with run_folder.writing(folder):
        saved, damaged = restoring.latest_checkpoint(folder)
        written = saved_config(folder)
        config = restoring.config_to_resume(folder, written, saved, settings)
        trained = None if saved is None else EnvSpec(**saved["env"])
        with _assembled(config, callbacks, folder=folder, trained=trained) as training:
            training.path = folder
            if saved is not None:
                restoring.carry_on(training, saved, new_budget=bool(settings.get("steps") or settings.get("minutes")))
            elif config.init_from is not None:
                restoring.take_weights(training, config.init_from)
            spent = 0 if saved is None else saved["seconds"]
            saved = None  # it may hold a replay
            restoring.tidy(training, written, damaged)
            return _carry_out(training, spent)


def rehearse(config: Config, here: bool = True, is_searched: bool = False) -> tuple[Config, list[str]]:
    """Raise what `start` would before it trains, and return its settings and its remarks. Nothing is written."""
    # Each run surveys its environment for itself. But a search must know of rivals before it starts.
    config, spec = settled(config, find_opponents(config.opponent, config), surveys=is_searched)
    if is_searched:
        require_a_moving_mean(spec, config, "--search")
    if here:
        require_memory(spec, config, algorithm_of(config))
    with _assembled(dataclasses.replace(config, workers=0, copies=1), [], spec) as training:
        if config.init_from is not None:
            restoring.take_weights(training, config.init_from)
        return config, list(notices(dataclasses.replace(config, topology=training.config.topology), spec))


@contextlib.contextmanager
def _assembled(
    config: Config,
    callbacks: Sequence[Callback],
    rehearsed: EnvSpec | None = None,
    folder: Path | None = None,
    trained: EnvSpec | None = None,
) -> Iterator[Training]:
    """Everything that a run needs but its folder, which only a resumed run has, and the spec that it `trained` on."""
    if not isinstance(callbacks, Sequence) or not all(isinstance(callback, Callback) for callback in callbacks):
        raise UsageError(f"callbacks must be a list of marl.Callback instances, not {callbacks!r}.")
    require_extras(config)
    opponents = find_opponents(config.opponent, config, folder)
    device = choose_device(config.device)
    if trained is not None:
        spec = common_spec(config, opponents, trained.has_claims).read_like(trained)
        spec = dataclasses.replace(spec, has_turns=trained.has_turns)
    else:
        config, spec = (config, rehearsed) if rehearsed else settled(config, opponents)
    topology = settle(spec.topology if config.topology is None else config.topology, spec.agents)
    config = dataclasses.replace(config, topology=topology)
    kind = algorithm_of(config)
    require_memory(spec, config, kind)
    with using_threads(kind.torch_threads(config)), torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.default_generator.manual_seed(derive_seed(config.seed, Purpose.WEIGHTS))
        actor = Actor(spec, config).to(device)
        reads_rewards = config.measures_rewards and config.history and config.history_rewards
        if kind.normaliser_warmup and (actor.preprocessor.normaliser is not None or reads_rewards):
            warm_up_normaliser(actor, config, kind.normaliser_warmup)
        opponent_pool = OpponentPool(actor, config, opponents)  # before any target network is copied
        algorithm = kind(actor, config)
        warn_of_unrepeatable([actor, *algorithm.networks.values()])
        with contextlib.closing(_pool(spec, config, opponents, device)) as pool:
            if rehearsed is None:
                require_room_to_evaluate(spec, config)
            training = Training(config, actor, algorithm, pool, Console(config.quiet), opponent_pool)
            training.callbacks = [*_asked_for(training), *callbacks]
            yield training


def _pool(spec: EnvSpec, config: Config, opponents: Sequence[Opponent], device: torch.device) -> Pool:
    if config.gifs and config.gif_every and not can_film_training(spec, config):
        config = dataclasses.replace(config, gif_every=0)
    explore = functools.partial(exploration_of, config)
    if config.cluster is not None:
        from marl.integrations.ray.pool import RayPool

        return RayPool(spec, config, explore, config.cluster, opponents)
    if config.workers:
        return ProcessPool(spec, config, explore, opponents)
    there = collects_there(config, device) and all(opponent.is_heard for opponent in opponents)
    there = there and not (spec.has_claims or config.cost_limit)
    return LocalPool(spec, config, explore, opponents, device=device if there else None)


def _logs(training: Training) -> Logs:
    project = training.config.wandb
    return Logs(training.path, training.steps, [] if project is None else [WandbMirror(project, training.path)])


def _asked_for(training: Training) -> Iterator[Callback]:
    config = training.config
    if config.is_free("teams") and config.teams == "one" and len(training.actor.spec.agents) > 1:
        yield Teammates()
    if config.imitate is not None:
        yield Imitation()
    if config.cost_limit:
        yield Limits(config)
    if config.curriculum:
        yield Curriculum(config.curriculum)
    if config.stop_at_score is not None:
        yield StopAtScore(config.stop_at_score)
    if config.stop_on_plateau is not None:
        yield StopOnPlateau(config.stop_on_plateau)
    if training.actor.spec.convolved:
        yield Views()
    if config.save_observations:
        yield ObservationSample(training.actor.spec, config.save_observations, config.seed)


def _carry_out(training: Training, seconds_spent: float) -> Run:
    console = training.console
    folder = training.path
    training.settings = restoring.fixed_settings(saved_config(folder).values)
    console.table(summary.opening(training))
    if reasons := summary.choices(training.config):
        console.line(reasons)
        console.line("")
    for notice in notices(training.config, training.actor.spec):
        console.notice(notice)
    training.budget.start(seconds_spent)
    imitation = next((each for each in training.callbacks if isinstance(each, Imitation)), None)
    if imitation is not None and not imitation.teacher:
        imitation.teach(training)
    try:
        with training.interrupts, contextlib.closing(_logs(training)) as logs:
            archive = Archive(logs)
            training.callbacks = [*training.callbacks, Gifs(), archive, Recording(logs), Saving(archive), Reporting()]
            training.run()
            return _conclude(training, archive, {} if imitation is None else imitation.teacher)
    except (RunError, OSError) as error:
        if isinstance(error, OSError) and not is_full_disk(error):
            raise
        cause = f"The disk is full: {error}." if isinstance(error, OSError) else error
        kept = f"; its last good checkpoint is in {folder}" if checkpoints.newest_first(folder) else ""
        raise RunError(f"{cause}\nThe run stopped at step {training.steps:,}{kept}.") from error
    except KeyboardInterrupt:
        console.notice(f"Interrupted at step {training.steps:,}, and saved. To go on: marl resume {folder}")
        raise


def _conclude(training: Training, archive: Archive, teacher: Mapping[str, Any]) -> Run:
    """The evaluation that chose the best checkpoint flatters it, so score it again on other seeds."""
    folder = training.path
    config = training.config
    seconds_spent = training.budget.seconds
    if not (training.algorithm.has_learned or teacher):
        training.console.notice(f"{training.algorithm.why_not_learned()}, so nothing was learned.")
    best = load_saved(folder, None)
    name = "latest" if training.evaluator.has_rivals else "best"
    evaluation = training.evaluator.conclude(
        weights_of(best), best["deterministic"], best["env_changes"], training.steps
    )
    archive.on_evaluation(training, evaluation, is_closing=True)
    keeps_limits = not any(map(broken_limits, evaluation.reports))
    result = {
        **({"keeps_limits": keeps_limits, "any_checkpoint_kept_them": not best["excess"]} if config.cost_limit else {}),
        "format_version": FORMAT_VERSION,
        "checkpoint": name,
        "step": best["step"],
        "deterministic": evaluation.deterministic,
        "mean_return": evaluation.mean_return,
        **({"score": evaluation.score} if config.opponent else {}),
        **({"teacher": teacher} if teacher else {}),
        "reports": evaluation.reports,
    }
    run_folder.write_text(folder / "result.json", json.dumps(result, indent=1))

    gifs = []
    if config.gifs:
        gifs = film_again(training, evaluation, name, best["episodes"], best["step"], is_closing=True)
    if gifs:  # so the environment can draw
        film_extremes(training)
    write_report([folder], folder / "report.html")
    if not keeps_limits and config.quiet:
        training.console.notice(verdict_on_limits(result))
    training.console.table(summary.closing(training, seconds_spent, result, gifs))
    return Run(folder, training.steps, evaluation.mean_return, evaluation.returns_by_team, keeps_limits)
