"""The command line. It imports torch only once there is work to do."""

import json
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import marl
from marl.config.commands import (
    AnalyseOptions,
    BrowseOptions,
    EvalOptions,
    ExploitOptions,
    ExportOptions,
    ReplayOptions,
    SweepOptions,
    TournamentOptions,
    WatchOptions,
)
from marl.config.flags import Parser, add_flag, add_section
from marl.config.layers import RESUME_SETTINGS, build_options
from marl.config.settings import RUN_FIELDS
from marl.envs.builtins import BUILTINS, LIBRARIES
from marl.errors import RunError, UsageError, forgiving, is_full_disk, reserved_stdout

_EXAMPLES = {
    "train": "--env marl/relay-v0 --algo mappo --rounds 3 --steps 30000 --out runs/relay",
    "sweep": "--env marl/relay-v0 --algo mappo --steps 30000 --grid rounds=0,1,2",
    "preset": "--minutes 3 --seed 1",
}
_RESUME_HELP = {
    "steps": "the run's new total of steps",
    "minutes": "minutes for this call",
    "env": "where the run's environment is now, if it has moved",
    "eval_env": "the same, for its --eval-env",
    "algo": "the same, for its own algorithm",
    "encoder": "the same, for its own encoder",
    "protocol": "the same, for its own protocol",
    "observation_bonus": "the same, for its bonus function",
    "opponent": "the same, for a function that plays a team; give them all",
}


def _algorithms() -> Mapping[str, Any]:
    from marl.training.configuring import ALGORITHMS

    return ALGORITHMS


def _train(
    preset: Mapping[str, Any], name: str | None, on_gpu: Mapping[str, Any] | None = None, /, **given: Any
) -> None:
    from marl.training.configuring import build_config, for_device
    from marl.training.run import start

    start(build_config(given, for_device(preset, on_gpu or {}, given)), name)


def _is_sweep(folder: Path) -> bool:
    return (folder / "sweep.toml").is_file()


def _resume(run: str, **given: Any) -> None:
    folder = Path(run).expanduser()
    if _is_sweep(folder):
        from marl.sweeps.sweep import resume

        resume(folder, given)
    else:
        marl.resume(run, **given)


def _sweep(**given: Any) -> None:
    from marl.sweeps.sweep import start

    start(given)


def _evaluate(run: str, as_json: bool = False, **options: Any) -> None:
    from marl.training.summary import evaluation_text

    if as_json:
        with reserved_stdout() as out:
            print(json.dumps(marl.evaluate(run, **options), indent=1), file=out)
    else:
        print(evaluation_text(marl.evaluate(run, **options)))


def _analyse(run: str, as_json: bool = False, **options: Any) -> None:
    from marl.training.console import in_columns
    from marl.viz.report.analysis import in_words

    with reserved_stdout() as out:
        result = marl.analyse(run, **options)
        rows = in_words(result) | {"report": str(Path(run) / "report.html")}
        print(json.dumps(result, indent=1) if as_json else in_columns(rows.items()), file=out)


def _exploit(run: str, as_json: bool = False, **options: Any) -> None:
    from marl.evaluation.exploit import in_words
    from marl.training.console import in_columns

    with reserved_stdout() as out:
        result = marl.exploit(run, **options)
        print(json.dumps(result, indent=1) if as_json else in_columns(in_words(result).items()), file=out)


def _tournament(runs: list[str], as_json: bool = False, **options: Any) -> None:
    from marl.viz.cross_play import in_words

    with reserved_stdout() as out:
        result = marl.tournament(runs, **options)
        print(json.dumps(result, indent=1) if as_json else in_words(result), file=out)


def _watch(run: str, **options: Any) -> None:
    from marl.evaluation.inspection import watch

    for path in watch(run, **options):
        print(path, flush=True)


def _replay(run: str, episode: str, as_json: bool = False, **options: Any) -> None:
    with reserved_stdout() as out:
        result = marl.replay(run, episode, **options)
        print(json.dumps(result, indent=1) if as_json else result["file"], file=out)


def _browse(runs: list[str], **options: Any) -> None:
    from marl.browser.server import browse

    folders = []
    for folder in (Path(run).expanduser() for run in runs):
        folders += sorted(path.parent for path in folder.glob("*/config.toml")) if _is_sweep(folder) else [folder]
    browse(folders, build_options(BrowseOptions, options))


def _report(runs: list[str], out: str | Path | None = None, export: str | None = None) -> None:
    from marl.viz.report import report

    folders = []
    for folder in (Path(run).expanduser() for run in runs):
        if _is_sweep(folder):
            from marl.sweeps.sweep import finished_runs

            folders += finished_runs(folder)
            out = folder / "report.html" if out is None and len(runs) == 1 else out
        else:
            folders.append(folder)
    print(report(folders, out, export))


def _export(run: str, file: str, **options: Any) -> None:
    from marl.deploy import folder, onnx

    path = Path(file).expanduser()
    export = onnx.export if path.suffix == ".onnx" else folder.export
    print(export(run, path, build_options(ExportOptions, options)))


def _list_envs() -> None:
    for name, builtin in BUILTINS.items():
        print(f"{name:<28}{builtin.about}")
    print("\nAfter pip install")
    for package, command in LIBRARIES:
        print(f"{package:<28}{command}")
    print("\nAlso: PettingZoo ids (sisl/multiwalker-v10), Gymnasium ids (CartPole-v1), module:factory, file.py:factory")


def _parser() -> Parser:
    parser = Parser(prog="marl", description="Train agents that negotiate their actions.")
    parser.add_argument("--version", action="version", version=f"marl {marl.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, work: Callable[..., Any], about: str, takes_run: bool = True) -> Parser:
        added = commands.add_parser(name, help=about, description=about, add_help=name not in _EXAMPLES)
        added.set_defaults(work=work)
        if takes_run:
            added.add_argument("run", metavar="RUN", help="a run folder")
        return added

    train = command("train", lambda **given: _train({}, None, **given), "train on any environment", takes_run=False)
    train.take_settings({}, _EXAMPLES["train"], _algorithms)

    resume = command("resume", _resume, "carry on a run from its latest checkpoint, or a sweep")
    for name in RESUME_SETTINGS:
        add_flag(resume, RUN_FIELDS[name], _RESUME_HELP.get(name, RUN_FIELDS[name].metadata["help"]))
    resume.add_argument("--replay-size", metavar="X", help="a lower one than it had, which keeps the newest steps")

    evaluate = command("eval", _evaluate, "score a checkpoint")
    evaluate.add_argument("--json", dest="as_json", action="store_true", help="print JSON")
    add_section(evaluate, EvalOptions)
    add_section(command("watch", _watch, "record a checkpoint's episodes, with their traces"), WatchOptions)

    replay = command("replay", _replay, "draw one of a run's episodes again")
    replay.add_argument("episode", metavar="EPISODE", help="its number in episodes.jsonl; or eval-N, of an evaluation")
    replay.add_argument("--json", dest="as_json", action="store_true", help="print JSON")
    add_section(replay, ReplayOptions)

    browse = command("browse", _browse, "find and watch episodes on a page in your browser", takes_run=False)
    browse.add_argument("runs", metavar="RUN", nargs="+", help="the folder of a run, or of a sweep")
    add_section(browse, BrowseOptions)

    analyse = command("analyse", _analyse, "find what a team says, and whether it is listened to")
    analyse.add_argument("--json", dest="as_json", action="store_true", help="print JSON")
    add_section(analyse, AnalyseOptions)

    exploit = command("exploit", _exploit, "find what each side would gain by a best response to the rest")
    exploit.add_argument("--json", dest="as_json", action="store_true", help="print JSON")
    add_section(exploit, ExploitOptions)

    tournament = command("tournament", _tournament, "play every run's teams against every other's", takes_run=False)
    tournament.add_argument("runs", metavar="RUN[:NAME]", nargs="+", help="one run with no NAME plays its own past")
    tournament.add_argument("--json", dest="as_json", action="store_true", help="print JSON")
    add_section(tournament, TournamentOptions)

    report = command("report", _report, "write a run's report, or compare several runs", takes_run=False)
    report.add_argument("runs", metavar="RUN", nargs="+", help="the folder of a run, or of a sweep")
    report.add_argument("--out", metavar="FILE.html", help="for one RUN, report.html in it; else ./comparison.html")
    report.add_argument("--export", metavar="DIR", help="write figures there as PDF and PNG, tables as CSV and LaTeX")

    export = command("export", _export, "write one agent as a folder that needs no torch, or a policy as ONNX")
    export.add_argument("file", metavar="PATH", help="a new folder, for --agent; or FILE.onnx")
    add_section(export, ExportOptions)

    sweep = command("sweep", _sweep, "train over seeds and a grid of values, or search; then compare", takes_run=False)
    sweep.take_settings({}, _EXAMPLES["sweep"], _algorithms, [SweepOptions])

    command("envs", _list_envs, "list the built-in environments, and how to name other people's", takes_run=False)
    return parser


@forgiving()
def _exit_status(work: Callable[[], None]) -> int:
    try:
        work()
    except (UsageError, RunError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        if is_full_disk(error):
            print(f"error: The disk is full: {error}.", file=sys.stderr)
        else:  # most likely the environment's own code, whose author needs the traceback
            traceback.print_exc()
        return 1
    return 0


def main(arguments: Sequence[str] | None = None) -> int:
    def work() -> None:
        given = vars(_parser().parse_args(arguments))
        given.pop("work")(**given)

    return _exit_status(work)


def run_preset(
    name: str,
    about: str | None,
    preset: Mapping[str, Any],
    arguments: Sequence[str] | None,
    on_gpu: Mapping[str, Any] | None = None,
) -> int:
    """Run `marl train` with the defaults in `preset`, and with those in `on_gpu` too where a GPU collects."""
    parser = Parser(prog=f"python -m marl.experiments.{name}", description=about, add_help=False)
    parser.take_settings(preset, _EXAMPLES["preset"], _algorithms)
    return _exit_status(lambda: _train(preset, name, on_gpu, **vars(parser.parse_args(arguments))))
