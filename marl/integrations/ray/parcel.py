"""The user's own Python files, packed for a machine that lacks them."""

import os
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import marl
from marl import references
from marl.config.settings import Config, each_opponent
from marl.errors import UsageError
from marl.references import siblings


@dataclass(frozen=True)
class Parcel:
    version: str
    files: dict[str, bytes]

    @classmethod
    def of(cls, configs: Iterable[Config]) -> "Parcel":
        """Pack the files that settings name, and every module loaded so far that is not from an installed package."""
        files: dict[str, bytes] = {}
        named = sorted({reference for config in configs for reference in _code_in(config)})
        for reference in named:
            references.load(reference)  # and with it, whatever it imports
        for reference in named:
            if (where := reference.rpartition(":")[0]).endswith(".py"):
                files |= _beside(where)
                files[references.shipped_name(where)] = Path(where).read_bytes()
        return cls(marl.__version__, files | dict(_own_modules()))

    def unpack(self, folder: Path) -> None:
        """Make the files importable, in this process and in its children."""
        if self.version != marl.__version__:
            raise UsageError(f"A node has marl {marl.__version__}, and this machine has {self.version}.")
        for name, source in self.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(source)
        sys.path.append(str(folder))
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(folder)]))
        os.environ[references.SHIPPED] = str(folder)


def _code_in(config: Config) -> Iterator[str]:
    parts = (config.algo, config.topology, config.critic, config.observation_bonus, *config.own_modules.values())
    parts += tuple(who for _, who in each_opponent(config.opponent) if ".py:" in str(who))
    for value in (*config.env, *config.eval_env, *parts):
        if isinstance(value, str) and ":" in value and value.rpartition(":")[2].replace(".", "_").isidentifier():
            yield value


def _beside(where: str) -> dict[str, bytes]:
    """Return the modules to ship beside a file, which it needs if any of their names also leads to another folder's."""
    path = Path(where).resolve()
    folder = path.parent
    clashes = set(siblings.clashes_of(folder)) - {path.stem}
    if not clashes:
        return {}
    loaded = (getattr(module, "__dict__", {}) for module in list(sys.modules.values()))
    sources = [Path(each["__file__"]).resolve() for each in loaded if siblings.home_of(each) == folder]
    for name in clashes:  # a function may import one later
        sources += [folder / f"{name}.py", *(folder / name).rglob("*.py")]
    there = Path(references.shipped_name(where)).parent
    return {
        (there / source.relative_to(folder)).as_posix(): source.read_bytes()
        for source in sources
        if source.suffix == ".py" and source.is_file() and source.is_relative_to(folder)
    }


def _own_modules() -> Iterator[tuple[str, bytes]]:
    paths = sysconfig.get_paths()
    installed = [paths["stdlib"], *site.getsitepackages(), site.getusersitepackages(), *marl.__path__]
    prefixes = tuple(os.path.realpath(folder) + os.sep for folder in installed)
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        is_source = isinstance(file, str) and file.endswith(".py") and os.path.isfile(file)
        has_plain_name = not name.startswith(("__", siblings.PREFIX))
        if file and is_source and has_plain_name and not os.path.realpath(file).startswith(prefixes):
            suffix = "/__init__.py" if Path(file).name == "__init__.py" else ".py"
            yield name.replace(".", "/") + suffix, Path(file).read_bytes()
