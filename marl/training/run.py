"""`marl.train`: check everything, claim a folder, run the loop, and say how it went."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from marl import references
from marl.config.files import to_toml
from marl.config.layers import build_config
from marl.config.settings import Code, Config
from marl.envs.streams import Purpose, derive_seed
from marl.errors import RunError, UsageError
from marl.experience.pool import LocalPool, Pool
from marl.experience.workers import ProcessPool
from marl.negotiation.team import TeamPolicy
from marl.negotiation.topology import settle
from marl.runs import folder as run_folder
from marl.training import summary
from marl.training.algorithms import Algorithm, OffPolicy, OnPolicy
from marl.training.budget import Budget
from marl.training.console import Console
from marl.training.environments import common_spec, labels
from marl.training.evaluation import Evaluator, mean_score
from marl.training.interrupts import Interrupts
from marl.training.journal import Journal
from marl.training.loop import Best, Loop


@dataclass(frozen=True)
class Run:
    """A finished run. It can be passed wherever a path to its folder can."""

    path: Path
    steps: int
    mean_return: float  # of the best checkpoint, per agent, on seeds that did not choose it

    def __fspath__(self) -> str:
        return os.fspath(self.path)


def train(env: Code | Sequence[Code] | None = None, **settings: Any) -> Run:
    """Train on `env`: an id, a factory, or a list of them. Every flag of `marl train` is a keyword.

    Raises UsageError for a mistake in the call, and RunError for a failure while running.
    """
    return start(build_config(settings if env is None else {"env": env, **settings}))


def start(config: Config, name: str | None = None) -> Run:
    references.refuse_training_on_import()
    if config.out is not None:
        run_folder.require_unused(config.out)
    device, spec = _device(config.device), common_spec(config)
    config = dataclasses.replace(config, topology=settle(config.topology, spec))
    console, env_labels = Console(config.quiet), labels(config.environments)
    with _torch_settings(config), contextlib.ExitStack() as stack:
        policy = TeamPolicy(spec, config).to(device)
        algorithm: Algorithm = (OnPolicy if config.on_policy else OffPolicy)(policy, config)
        pool: Pool = (ProcessPool if config.workers else LocalPool)(spec, config)
        stack.callback(pool.close)
        folder = run_folder.create(config.out, name or f"{Path(env_labels[0]).name}-{config.algo}", to_toml(config))
        console.table(summary.opening(config, policy, env_labels, folder))
        for notice in summary.notices(config):
            console.notice(notice)
        journal = Journal(folder, spec.agents, env_labels, console)
        stack.callback(journal.close)
        budget = Budget(config.steps, config.minutes)
        evaluator, interrupts = Evaluator(spec, config), stack.enter_context(Interrupts())
        loop = Loop(config, folder, policy, algorithm, pool, evaluator, journal, console, budget, interrupts)
        try:
            return _conclude(loop, loop.run())
        except RunError as error:
            raise RunError(
                f"{error}\nThe run stopped at step {budget.steps:,}; its last good checkpoint is in {folder}."
            ) from error
        except KeyboardInterrupt:
            console.notice(f"Interrupted at step {budget.steps:,}. The run is saved in {folder}.")
            raise


def _conclude(loop: Loop, best: Best) -> Run:
    """The evaluation that chose the best checkpoint flatters it, so score it again on other seeds."""
    results = loop.evaluator.play(best.weights, Purpose.FINAL_SCORE, film=loop.config.gifs)
    gifs = []
    for env, episodes in enumerate(results):
        filmed = episodes[[clip is not None for clip in episodes.clips]]
        gifs += loop.journal.write_gifs(filmed, best.episodes, best.step, f"best_env{env}_" if env else "best_")
    run = Run(loop.folder, loop.budget.steps, mean_score(results))
    loop.console.table(summary.closing(loop, best, run.mean_return, gifs))
    return run


def _device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        torch.zeros(1, dtype=torch.float64, device=name).cpu()
    except Exception as error:  # each backend has its own way of being absent
        reason = str(error).splitlines()[0].partition(". ")[0]
        raise UsageError(f"--device {name} cannot be used here: {reason}. Try --device cpu.") from error
    return torch.device(name)


@contextlib.contextmanager
def _torch_settings(config: Config) -> Iterator[None]:
    """Set torch's threads and seed, and give the caller's back afterwards."""
    threads = torch.get_num_threads()
    torch.set_num_threads(config.threads)
    try:
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            torch.default_generator.manual_seed(derive_seed(config.seed, Purpose.WEIGHTS))
            yield
    finally:
        torch.set_num_threads(threads)
