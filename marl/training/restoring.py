"""Takes up a saved run: all of it to resume, or its weights to start another."""

import dataclasses
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from marl.algorithms.anchor import Anchor
from marl.config.files import exactly, fingerprint_in, inexact_in, opening_comments, to_toml, toml_of
from marl.config.layers import RESUME_SETTINGS, flag, spelled
from marl.config.settings import ARGUMENTS, Config, PolicyConfig, each_opponent
from marl.envs.spec import EnvSpec, reading_of
from marl.errors import UsageError, say
from marl.policy.actor import ActorNetwork
from marl.policy.groups import team_name
from marl.policy.normaliser import Normaliser
from marl.policy.transplant import transplant
from marl.references import is_code
from marl.runs import checkpoints
from marl.runs.actors import SavedTeam, actor_from, load_start
from marl.runs.folder import replacing
from marl.runs.job import HOW_TO_RUN
from marl.runs.logs import TABLES, read_rows
from marl.runs.opponents import has_copy
from marl.training.configuring import build_config, users_settings
from marl.training.trainer import Training
from marl.viz.recordings import list_gifs

# How long it runs, where, and what it shows on the way.
_EDITABLE = {"steps", "minutes", *HOW_TO_RUN, "cluster", "quiet", "out", "init_from", "env_agents"}
_EDITABLE |= {"log_every", "checkpoint_seconds", "keep_checkpoints", "gifs", "gif_every", "eval_gifs", "gif_strip"}
_EDITABLE |= {"eval_every", "eval_episodes", "eval_share", "stop_at_score", "stop_on_plateau", "record_megabytes"}
_MISFIT = (RuntimeError, ValueError, KeyError)  # how a state of another shape fails to load


def latest_checkpoint(folder: Path) -> tuple[dict[str, Any] | None, list[Path]]:
    """The newest that is whole, and the damaged ones after it. Its large arrays stay on disk until they are read."""
    if not any(not path.name.startswith("opponent_") for path in folder.glob("checkpoints/[!.]*")) and not any(
        read_rows(folder, table) for table in TABLES
    ):
        return None, []  # it was stopped before it began
    damaged = []

    def skip(path: Path, problem: str) -> None:
        damaged.append(path)
        say(problem)

    return checkpoints.load_named(folder, "latest", None, skip), damaged


def config_to_resume(
    folder: Path, written: Config, saved: Mapping[str, Any] | None, settings: Mapping[str, Any]
) -> Config:
    given = users_settings(settings)
    for name in sorted(settings.keys() - {*RESUME_SETTINGS, *ARGUMENTS, "replay_size"}):
        raise _cannot_change(name, folder)
    if given.get("replay_size", 0) > written.algo_flags["replay_size"]:
        raise UsageError(f"A resumed run can only lower --replay-size, from {written.algo_flags['replay_size']:,}.")
    for name in ("env", "eval_env", "algo", "encoder", "protocol", "observation_bonus", "opponent"):
        if not _same_but_moved(getattr(written, name), given.get(name, getattr(written, name))):
            raise UsageError(
                f"On resuming, {flag(name)} only says where the run's own code is now. "
                f"For another, start a new run with --init-from {folder}."
            )
    named = zip(each_opponent(written.opponent), each_opponent(given.get("opponent", written.opponent)), strict=True)
    for number, (then, now) in enumerate(named):
        if has_copy(folder, number) and then != now:
            raise _cannot_change("opponent", folder)
    config = build_config({"config": folder / "config.toml", **settings})
    inexact = inexact_in(folder / "config.toml")
    for name in ARGUMENTS:
        if _exact_part(getattr(written, name), inexact) != _exact_part(getattr(config, name), inexact):
            raise _cannot_change(name, folder)
    if saved is None:
        return config
    _require_unedited(folder, written, saved)
    if config.env_agents == "auto":  # it was settled when the run began
        config = dataclasses.replace(config, env_agents=reading_of(saved["env"]["agents"]))
    if config.steps is not None and config.steps != written.steps and config.steps < saved["step"]:
        raise UsageError(f"--steps is the run's total, and it has already taken {saved['step']:,}.")
    if settings.get("minutes") and config.minutes is not None:
        return dataclasses.replace(config, minutes=saved["seconds"] / 60 + config.minutes)
    return config


def fixed_settings(values: Mapping[str, Any]) -> dict[str, str]:
    """Those that say what was trained, as text. Code may have moved, so its place is left out."""

    def text(name: str, value: Any) -> str:
        if isinstance(value, tuple):
            return ", ".join(text(name, each) for each in value)
        if name in RESUME_SETTINGS and is_code(value):
            return "your own"
        return json.dumps(exactly(value) if name in ARGUMENTS else value, sort_keys=True, default=str)

    return {name: text(name, value) for name, value in values.items() if name not in _EDITABLE}


def _require_unedited(folder: Path, written: Config, saved: Mapping[str, Any]) -> None:
    """Or the report would credit the new settings with what the old ones learned."""
    now = fixed_settings(written.values)
    for name, then in (saved["state"]["loop"]["settings"] or fixed_settings(saved["policy"])).items():
        if now[name] != then and not (name == "replay_size" and int(now[name]) < int(then)):
            raise UsageError(
                f"{folder / 'config.toml'} now has {now[name]} for {name}, and the run trained with {then}. "
                f"Put that back, or start a new run with --init-from {folder}."
            )


def _cannot_change(name: str, folder: Path) -> UsageError:
    return UsageError(f"A resumed run cannot change {flag(name)}. Start a new one with --init-from {folder}.")


def _exact_part(tables: Iterable[Mapping[str, Any]], inexact: list[str]) -> str:
    """As config.toml would hold it."""
    parts = [{name: name in inexact or table[name] for name in sorted(table)} for table in tables]
    return toml_of({"env_kwargs": tuple(parts)})


def _same_but_moved(old: Any, new: Any) -> bool:
    if isinstance(old, dict):
        return list(old) == list(new) and _same_but_moved(tuple(old.values()), tuple(new.values()))
    if isinstance(old, tuple | list):
        return type(new) is type(old) and len(old) == len(new) and all(map(_same_but_moved, old, new))
    return old == new or (is_code(old) and is_code(new))


def carry_on(training: Training, saved: Mapping[str, Any], new_budget: bool) -> None:
    _require_same_spaces(training, saved, EnvSpec(**saved["env"]))
    try:
        training.load(saved)
    except UsageError:
        raise
    except _MISFIT as error:
        raise UsageError(f"{saved['path']} does not fit the run's config.toml: {_gist(error)}") from error
    training.budget.start(saved["seconds"])
    if training.progress < 1 and (new_budget or not training.stopped_because):
        training.reopened = training.is_over or bool(training.stopped_because)
        training.is_over = False
        training.stopped_because = ""
    if training.is_over:
        say("This run is over. To train on, give it a new budget: --steps or --minutes.")


def tidy(training: Training, written: Config, damaged: list[Path]) -> None:
    """Clear away what came after the checkpoint, and note any new budget or replay size. `Logs` cuts its own files."""
    folder = training.path
    config = training.config
    for path in damaged:
        path.with_suffix(".json").unlink(missing_ok=True)
        path.replace(path.with_suffix(".damaged"))
    for path in [*folder.glob(".*.partial"), *folder.glob("*/.*.partial")]:
        path.unlink()
    for step, path in checkpoints.snapshots(folder).items():
        if step > training.steps:
            checkpoints.remove(path)
    for gif in list_gifs(folder):
        if gif.step > training.steps:
            gif.path.unlink()
    (folder / "result.json").unlink(missing_ok=True)
    changed = dataclasses.replace(written, steps=config.steps, minutes=config.minutes, algo_flags=config.algo_flags)
    if to_toml(changed) != to_toml(written):
        changed = dataclasses.replace(changed, fingerprint=fingerprint_in(path := folder / "config.toml"))
        text = opening_comments(path) + to_toml(changed, inexact_in(path))
        with replacing(path) as file:
            file.write(text.encode())


def take_weights(training: Training, run: str) -> None:
    """The policy with its normalisers and, where they fit, the critics. Optimisers and counts start afresh."""
    saved = load_start(run, ["policy", "learner"])
    config = training.config
    same_agents = saved["env"]["agents"] == training.actor.spec.agents
    same_teams = saved["policy"]["teams"] == config.teams and (same_agents or config.teams == "one")
    same_deals = PolicyConfig(**saved["policy"]).deals == config.deals
    takes_all = same_teams and same_deals and not (saved["opponents"] or config.opponent)
    (_take_all if takes_all else _take_teams)(training, saved, run)
    if config.deals:
        training.actor.network.dealer.settle_manners()


def _take_all(training: Training, saved: Mapping[str, Any], run: str) -> None:
    team = SavedTeam(saved, training.actor.spec)
    state = saved["state"]
    _require_same_spaces(training, saved, team.spec)
    try:
        training.actor.load_state_dict(team.weights_for_these_agents(state["policy"]))
    except _MISFIT as error:
        if not ((differing := _differences(training, saved)) or team.is_same):
            raise team.refusal(_gist(error)) from error
        raise UsageError(f"The policy in {run} has another shape.{differing}") from error
    training.actor.preprocessor.reward_scale.hold_if_unmeasured()
    training.algorithm.start_from_the_actor()
    for name, network in training.algorithm.networks.items():
        if isinstance(network, ActorNetwork | Anchor):
            continue
        theirs = state.get("learner", {}).get(name, {})  # a snapshot has only a policy
        theirs = team.weights_for_these_agents(theirs) if isinstance(network, Normaliser) else theirs
        shapes = [{key: part.shape for key, part in each.items()} for each in (network.state_dict(), theirs)]
        if shapes[0] == shapes[1]:
            network.load_state_dict(theirs)
        else:
            training.console.notice(f"The critic in {run} is of another kind or size, so only its policy is taken.")


def _take_teams(training: Training, saved: Mapping[str, Any], run: str) -> None:
    """Only the policies, of the teams whose agents all have their like among those that learned there."""
    actor = training.actor
    ours = training.actor.spec
    theirs = actor_from(saved, training.config.own_modules, {}, SavedTeam(saved))
    trained = theirs.spec
    taken = []
    any_number = theirs.config.share_parameters and theirs.config.teams in ("one", "by-name")

    def like(seat: int) -> int | None:
        name = ours.agents[seat]
        own = (ours.observations[seat], ours.actions[seat])
        kin = [each for each in trained.agents if team_name(each) == team_name(name) and each not in theirs.unlearned]
        kin = [each for each in kin if each == name or (any_number and name not in trained.agents)]
        fitting = [i for i in map(trained.index, kin) if (trained.observations[i], trained.actions[i]) == own]
        return fitting[0] if fitting else None

    for team, seats in actor.groups.teams.items():
        models = {seat: model for seat in seats.tolist() if (model := like(seat)) is not None}
        if team in training.config.opponent:
            continue
        if len(models) < len(seats):
            training.console.notice(f"{run} has no policy for the team {team}, which starts afresh.")
            continue
        try:
            transplant(actor, theirs, models)
        except ValueError as error:
            raise UsageError(
                f"The policy of {team} in {run} does not fit: {error}.{_differences(training, saved)}"
            ) from None
        taken.append(team)
    if not taken:
        raise UsageError(f"None of this run's teams is in {run}, with the same names and spaces.")
    actor.preprocessor.reward_scale.hold_if_unmeasured()
    training.algorithm.start_from_the_actor()


def _differences(training: Training, saved: Mapping[str, Any]) -> str:
    then = vars(PolicyConfig(**saved["policy"]))
    now = vars(training.config)
    differing = [spelled(name, then[name]) for name in then if then[name] != now[name]]
    return f" It trained with {', '.join(differing)}." * bool(differing)


def _require_same_spaces(training: Training, saved: Mapping[str, Any], spec: EnvSpec) -> None:
    if difference := spec.difference_to_a_policy(training.actor.spec):
        raise UsageError(f"{saved['path']} and {training.env_labels[0]} differ in their {difference}.")


def _gist(error: Exception) -> str:
    return f"it has no {error}." if isinstance(error, KeyError) else " ".join(str(error).split())[:300]
