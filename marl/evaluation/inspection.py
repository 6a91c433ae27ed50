"""`marl eval` and `marl watch`: a saved team, played again."""

import itertools
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from marl import references
from marl.config.commands import TALK_SETTINGS, EvalOptions, PlayOptions, WatchOptions
from marl.config.files import FORMAT_VERSION
from marl.config.layers import build_options
from marl.config.settings import Code, Config, Environment, PolicyConfig, paired
from marl.envs.batched import BatchOptions
from marl.envs.builtins import STOCK
from marl.envs.registry import stock_is_missing
from marl.envs.spec import EnvSpec
from marl.errors import RunError, UsageError, say
from marl.policy.actor import Actor
from marl.runs.actors import SavedTeam, actor_from, load_saved, uses_positions
from marl.runs.folder import existing, write_text
from marl.runs.opponents import Opponent, find_opponents, scored_seats, seat_opponents
from marl.seeds import Purpose, derive_seed
from marl.training.configuring import require_exact, saved_config
from marl.training.environments import evaluation_environments, labels, require_same_agents, spec_of
from marl.training.evaluation import default_episodes, evaluation_of
from marl.training.hardware import using_threads
from marl.training.notices import ON_THE_SIMULATOR
from marl.training.playing import EvaluationPlan
from marl.viz.camera import Filming
from marl.viz.recordings import name_gif, require_mp4, write_gif, write_mp4


@dataclass(frozen=True)
class Stage:
    """A saved team, and where it is to play."""

    saved: dict[str, Any]
    environments: list[Environment]
    teams: list[SavedTeam]  # for each
    options: PlayOptions
    config: Config
    opponents: list[Opponent]

    @classmethod
    def of(cls, folder: Path, options: PlayOptions) -> "Stage":
        config = saved_config(folder)
        saved = load_saved(folder, options.checkpoint)
        own = evaluation_environments(config, saved["env_changes"])
        if not (options.env or config.eval_env) and any(map(stock_is_missing, config.env)):
            say(ON_THE_SIMULATOR)
        sources = options.env or tuple(source for source, _ in own)
        if len(options.env_kwargs) not in (1, len(sources)):
            raise UsageError(f"Give --env-kwargs once, or once for each of the {len(sources)} environments.")
        environments = paired(sources, options.env_kwargs)
        taken = []
        for index, (source, kwargs) in enumerate(environments):
            if index < len(own) and (not options.env or _is_same_task(source, own[index][0])):
                taken.append({name: value for name, value in own[index][1].items() if name not in kwargs})
                environments[index] = (source, {**taken[-1], **kwargs})
            elif any(old for _, old in own) and not kwargs:
                say(f"{references.describe(source)} is played with its defaults, not with the run's --env-kwargs.")
        require_exact(folder / "config.toml", taken)
        policy = PolicyConfig(**saved["policy"] | config.own_modules | options.own_modules | options.changes)
        kept = [each for each in find_opponents(config.opponent, policy, folder) if each.team not in options.opponent]
        opponents = kept + find_opponents(options.opponent, policy)
        opponents = [replace(each, told_deterministic=options.deterministic) for each in opponents]
        positions = uses_positions(policy) or any(each.uses_positions for each in opponents)
        shown = BatchOptions.like(EnvSpec(**saved["env"]), state=False, positions=positions)
        teams = []
        for label, environment in zip(labels(environments), environments, strict=True):
            try:
                teams.append(SavedTeam(saved, spec := spec_of(environment, shown)))
            except UsageError as error:
                raise UsageError(f"Cannot evaluate on {label}. {error}") from error
            require_same_agents(teams[-1].spec, spec, label)
        return cls(saved, environments, teams, options, config, opponents)

    def actors(self, **changes: Any) -> list[Actor]:
        """For each environment."""
        own = self.config.own_modules | self.options.own_modules
        changes = self.options.changes | changes
        actors = [actor_from(self.saved, own, changes, team) for team in self.teams]
        for actor in actors:
            seat_opponents(actor, [replace(each, changes=changes) for each in self.opponents])
        return actors

    def plan(self, episodes: int, filming: Filming) -> EvaluationPlan:
        seed = derive_seed(Purpose.INSPECTION, self.options.seed)  # never the seeds that chose the checkpoint
        told = self.options.deterministic
        deterministic = self.saved["deterministic"] if told is None else told
        return EvaluationPlan(episodes, seed, deterministic, filming, self.config, self.opponents)


def evaluate(run: str | os.PathLike, **options: Any) -> dict[str, Any]:
    """Score a run's checkpoint. Every flag of `marl eval` is a keyword, and the result is what `--json` prints."""
    chosen = build_options(EvalOptions, options)
    with using_threads(1), torch.random.fork_rng(devices=[]):
        stage = Stage.of(existing(run), chosen)
        plan = stage.plan(chosen.episodes or max(100, default_episodes(stage.environments)), Filming())
        evaluation = evaluation_of(actors := stage.actors(), stage.environments, replace(plan, is_thorough=True), {})
    return {
        **(evaluation.reports[0] if len(evaluation.reports) == 1 else {}),
        "mean_return": evaluation.mean_return,
        "checkpoint": stage.saved["path"].stem,
        "step": stage.saved["step"],
        "seed": chosen.seed,
        "deterministic": evaluation.deterministic,
        **{name: getattr(actors[0].config, name) for name in TALK_SETTINGS},
        "reports": evaluation.reports,
    }


def watch(run: str | os.PathLike, **options: Any) -> Iterator[Path]:
    """Record episodes, each with its trace beside it. They start as the first of `evaluate` do, for that seed."""
    chosen = build_options(WatchOptions, options)
    folder = existing(run)
    if chosen.format == "mp4":
        require_mp4()
    with using_threads(1):
        stage = Stage.of(folder, chosen)
        actors = stage.actors()
        out = _made(folder / "watch" if chosen.out is None else Path(chosen.out).expanduser())
        plan = stage.plan(chosen.episodes, Filming(1, strip=chosen.gif_strip, traces=True))
        for env, (label, environment) in enumerate(zip(labels(stage.environments), stage.environments, strict=True)):
            scored = scored_seats(actors[env], stage.opponents)
            for number, played in enumerate(replace(plan, at_once=1).in_batches(actors[env], environment)):
                clip = played.episodes.clips[0].drawn()
                score = float(played.episodes.mean_returns_of(scored)[0])
                name = name_gif(f"seed_{chosen.seed}_" + f"env{env}_" * (env > 0), number, stage.saved["step"], score)
                path = _unused(out / name, f".{chosen.format}")
                facts = {"format_version": FORMAT_VERSION, "env": label, "return": score, "steps": clip.traces}
                write_text(path.with_suffix(".json"), json.dumps(facts))
                if clip.trouble:
                    raise RunError(f"Only the trace {path.with_suffix('.json')} was written: {clip.trouble}")
                yield (write_mp4 if chosen.format == "mp4" else write_gif)(path, clip)


def _is_same_task(given: Code, own: Code) -> bool:
    """The same id, its twin on the simulator, or code given in place of code."""
    return (references.is_code(given) and references.is_code(own)) or len(
        {STOCK.get(str(each), each) for each in (given, own)}
    ) == 1


def _made(folder: Path) -> Path:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"Cannot write to {folder}: {error.strerror}. Choose another --out.") from None
    return folder


def _unused(path: Path, suffix: str) -> Path:
    """The same episode may have been recorded before, with other options."""
    names = (path.with_name(f"{path.stem}{f'-{n}' * (n > 1)}{suffix}") for n in itertools.count(1))
    return next(name for name in names if not name.exists())
