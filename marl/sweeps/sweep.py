"""Checks a sweep, claims its folder, carries it out, and says what it found."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from marl.config.layers import flag
from marl.config.settings import Config
from marl.errors import RunError, UsageError, require_extra, say
from marl.integrations import require_extras
from marl.processes import usable_cores
from marl.runs import folder as run_folder
from marl.runs.job import LocalJob, cores_used
from marl.runs.report import write_report
from marl.sweeps import summary
from marl.sweeps.plan import FILE, MAY_CHANGE, Plan
from marl.sweeps.scheduler import Scheduler, Site
from marl.sweeps.sources import Grid, Search, Source
from marl.training.console import Console
from marl.training.environments import common_spec
from marl.training.run import choose_device


def start(given: Mapping[str, Any]) -> None:
    """The same call with the same --out carries on."""
    plan = Plan.of(given)
    out, plan = plan.settings.get("out"), replace(plan, settings={k: v for k, v in plan.settings.items() if k != "out"})
    configs = _checked(plan)
    if out is not None and (Path(out).expanduser() / FILE).is_file():
        folder = Path(out).expanduser()
        if Plan.read(folder, {}).essence() != plan.essence():
            raise UsageError(f"{out} holds another sweep. Choose another --out, or go on with: marl resume {out}")
    else:
        if out is not None:
            run_folder.require_unused(out)
        folder = run_folder.create(out, "sweep", plan.to_toml(), FILE)
    _carry_out(plan, configs, folder)


def resume(folder: Path, changes: Mapping[str, Any]) -> None:
    for name in sorted(changes.keys() - MAY_CHANGE):
        raise UsageError(f"A resumed sweep cannot change {flag(name)}.")
    plan = Plan.read(folder, changes)
    _carry_out(plan, _checked(plan), folder)


def _checked(plan: Plan) -> list[Config]:
    """A mistake should cost a second, not a place in the queue."""
    cluster, console = plan.settings.get("cluster"), Console(quiet=True)
    if plan.options.search:
        require_extra("tune", "--search", "optuna")
    configs = [plan.config(point, tell=console.notice) for point in plan.samples()]
    for config in configs:
        require_extras(replace(config, cluster=cluster))
        common_spec(config)
        if cluster is None:
            choose_device(config.device)
        elif config.init_from is not None:
            raise UsageError("A sweep on a --cluster cannot use --init-from, whose run is only on this disk.")
    return configs


def _carry_out(plan: Plan, configs: list[Config], folder: Path) -> None:
    console = Console(configs[0].quiet)
    with run_folder.writing(folder):
        source: Source = (Search if plan.options.search else Grid)(plan, folder)
        try:
            with _site(plan.settings.get("cluster"), configs) as site:
                console.table(summary.opening(plan, source.trials, folder))
                Scheduler(plan, source, site, lambda trial: summary.announce(trial, source, plan, console)).run()
        except KeyboardInterrupt:
            say(f"Interrupted, and saved. To go on: marl resume {folder}")
            raise
        if done := [trial for trial in source.trials if trial.state == "done"]:
            write_report([trial.folder for trial in done], folder / "report.html")
            console.line(summary.closing(plan, done, folder))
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
