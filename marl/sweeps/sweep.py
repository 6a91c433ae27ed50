"""Checks a sweep, claims its folder, carries it out, and says what it found."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from marl.config.layers import flag
from marl.config.settings import Config
from marl.errors import RunError, UsageError, require_extra, say
from marl.processes import usable_cores
from marl.runs import folder as run_folder
from marl.runs.job import LocalJob
from marl.runs.opponents import find_opponents
from marl.sweeps import summary
from marl.sweeps.plan import FILE, MAY_CHANGE, Plan
from marl.sweeps.scheduler import Scheduler, Site, cores_used
from marl.sweeps.sources import TRIALS_FILE, Grid, Search, Source, saved_trials
from marl.training.console import Console
from marl.training.run import rehearse
from marl.viz.report import write_report


def start(given: Mapping[str, Any]) -> None:
    """Start a sweep. If --out already holds the same sweep, that one carries on."""
    plan = Plan.of(given)
    out = plan.settings.get("out")
    plan = replace(plan, settings={k: v for k, v in plan.settings.items() if k != "out"})
    console = Console(plan.settings.get("quiet", False))
    if out is not None and (Path(out).expanduser() / FILE).is_file():
        folder = Path(out).expanduser()
        if (saved := Plan.read(folder, {})).essence() != plan.essence():
            raise UsageError(f"{out} holds another sweep. Choose another --out, or go on with: marl resume {out}")
        plan = replace(plan, version=saved.version, begun=saved.begun)
        configs = _checked(plan, console)
    else:
        configs = _checked(plan, console)
        if out is not None:
            _require_unused(out)
        folder = run_folder.create(out, "sweep", plan.to_toml(), FILE)
    _carry_out(plan, configs, folder, console)


def resume(folder: Path, changes: Mapping[str, Any]) -> None:
    if fixed := changes.keys() - MAY_CHANGE:
        raise UsageError(f"A resumed sweep cannot change {flag(min(fixed))}.")
    plan = Plan.read(folder, changes)
    console = Console(plan.settings.get("quiet", False))
    _carry_out(plan, _checked(plan, console), folder, console)


def finished_runs(folder: Path) -> list[Path]:
    """Return the folders of a sweep's finished runs, in the order of its report."""
    plan = Plan.read(folder, {})
    trials = saved_trials(folder) if plan.options.search else Grid(plan, folder).trials
    if not (done := summary.finished(plan, trials)):
        raise UsageError(f"No run of the sweep {folder} has finished. To go on: marl resume {folder}")
    return [trial.folder for trial in done]


def _require_unused(out: str) -> None:
    """Refuse a folder with subfolders, since a sweep takes those for its runs and clears any that cannot be resumed."""
    run_folder.require_unused(out)
    for path in sorted(Path(out).expanduser().glob("[!.]*")):
        if path.is_dir() or path.name in (TRIALS_FILE, *summary.TABLES):
            raise UsageError(f"{out} already holds {path.name}. A sweep needs a folder of its own as --out.")


def _checked(plan: Plan, console: Console) -> list[Config]:
    """Rehearse the sweep's configs and return them, so that a mistake shows before any run has started."""
    on_cluster = plan.settings.get("cluster") is not None
    if on_cluster:
        require_extra("ray", "--cluster", "ray")
    if str(plan.settings.get("cluster")).startswith("ray://"):
        raise UsageError(
            "A sweep cannot run through Ray Client (ray://), which cannot stream a run's files home. "
            "Start it on one of the cluster's nodes with --cluster auto, or give the head node's HOST:6379."
        )
    if plan.options.search:
        require_extra("tune", "--search", "optuna")
    configs = [plan.config(point, tell=console.notice) for point in plan.samples()]
    settings = []
    chosen: dict[str, None] = {}  # in order
    for config in configs:
        if on_cluster and config.init_from is not None:
            raise UsageError("A sweep on a --cluster cannot use --init-from, whose run is only on this disk.")
        if on_cluster and any(each.saved for each in find_opponents(config.opponent, config)):
            raise UsageError(
                "A sweep on a --cluster cannot use a run as an --opponent, since that is only on this disk."
            )
        tried = _for_any_machine(config) if on_cluster else config
        used, notices = rehearse(tried, here=not on_cluster, is_searched=bool(plan.options.search))
        settings.append(used.values)
        chosen |= dict.fromkeys(name for choice in used.choices for name in choice.changed)
        for notice in notices:
            console.notice(notice)
    differing = [name for name in chosen if name not in plan.axes and len({str(each[name]) for each in settings}) > 1]
    if unasked := ", ".join(map(flag, differing)):
        console.notice(f"By their defaults, these runs also differ in {unasked}. For a fair comparison, set that.")
    return configs


def _for_any_machine(config: Config) -> Config:
    """Return a config that can be rehearsed here, though the cluster's nodes may have a GPU and more memory."""
    smaller = {"replay_size": min(config.algo_flags["replay_size"], 10_000)}
    return replace(config, device="cpu", algo_flags={**config.algo_flags, **smaller})


def _carry_out(plan: Plan, configs: list[Config], folder: Path, console: Console) -> None:
    with run_folder.writing(folder):
        source: Source = (Search if plan.options.search else Grid)(plan, folder)
        try:
            with _site(plan.settings.get("cluster"), configs) as site:
                console.table(summary.opening(plan, source.trials, folder))
                Scheduler(plan, source, site, lambda trial: summary.announce(trial, source, plan, console)).run()
        except KeyboardInterrupt:
            say(f"Interrupted, and saved. To go on: marl resume {folder}")
            raise
        if done := summary.finished(plan, source.trials):
            write_report([trial.folder for trial in done], folder / "report.html")
            console.line(summary.conclude(plan, done, folder))
    if failed := [trial.folder.name for trial in source.trials if trial.state == "failed"]:
        raise RunError(
            f"{len(failed)} of {len(source.trials)} runs failed, and the report leaves them out: {', '.join(failed)}.\n"
            f"To try them again: marl resume {folder}"
        )


@contextlib.contextmanager
def _site(cluster: str | None, configs: list[Config]) -> Iterator[Site]:
    if cluster is None:
        yield Site(LocalJob, usable_cores)
        return
    import ray

    from marl.integrations.ray.connection import connected
    from marl.integrations.ray.job import RayJob
    from marl.integrations.ray.parcel import Parcel

    parcel = Parcel.of(configs)
    with connected(cluster, least_cpus=1):
        yield Site(
            lambda config, folder: RayJob(config, folder, parcel, cores_used(config)),
            lambda: ray.cluster_resources().get("CPU", 0),
        )
