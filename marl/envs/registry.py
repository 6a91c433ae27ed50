"""Finds an environment by its id or its factory, in this process or a worker, and makes a batch of it."""

import contextlib
import functools
import importlib.util
import inspect
import pickle
import re
from collections.abc import Callable, Mapping
from typing import Any, TypeGuard

import cloudpickle
import gymnasium
import pettingzoo

from marl import references
from marl.config.layers import read_values
from marl.config.settings import MOST_COPIES, RUN_FIELDS, Code, Environment
from marl.envs import headless
from marl.envs.adapter import Adapter
from marl.envs.batched import BatchedEnv, BatchOptions, whole_number
from marl.envs.builtins import BATCHED, BUILTINS, STOCK
from marl.envs.copying import call_with_copies
from marl.envs.foreign import refuse_running_statistics
from marl.envs.jaxmarl import JaxMarl
from marl.envs.joint import COULD_BE_SEVERAL
from marl.envs.parallel import SingleCopy
from marl.envs.vector import VectorAdapter, VectorEnv
from marl.envs.vmas import Vmas
from marl.errors import UsageError, did_you_mean, in_one_line, require_extra, say

_REGISTRIES: list[dict[str, Any]] = [gymnasium.registry, pettingzoo.parallel_registry, pettingzoo.aec_registry]
_say_once = functools.cache(say)


def make_batched(
    env: Code,
    copies: int = 1,
    seed: int = 0,
    *,
    env_kwargs: Mapping[str, Any] | None = None,
    draw: bool = False,
    env_agents: str = "auto",
) -> BatchedEnv:
    """Make `copies` of an environment that step in one call and reset themselves. `draw` enables `render`."""
    reading = read_values({"env_agents": env_agents}, RUN_FIELDS)["env_agents"]
    copies = whole_number("copies", copies, 1, MOST_COPIES)
    batch = build(env, env_kwargs or {}, BatchOptions(copies, whole_number("seed", seed, 0), draw=draw, agents=reading))
    if batch.spec.could_be_several and reading == "auto":
        say(COULD_BE_SEVERAL)
    return batch


def is_batched(env: Code) -> TypeGuard[str]:
    """Whether `env` names a built-in batched environment, which is cheap to copy and can save episodes in progress."""
    return isinstance(env, str) and env in BATCHED


def build(env: Code, kwargs: Mapping[str, Any], options: BatchOptions) -> BatchedEnv:
    if is_batched(env):
        return _build_builtin(env, kwargs, options)
    factory = _factory(env)
    crowded = headless.is_held()
    if options.device is not None and _takes_a_device(factory):
        kwargs = {"device": str(options.device), **kwargs}
    with contextlib.ExitStack() as opened:
        opened.enter_context(headless.held())
        envs: list[Any] = []
        while len(envs) < options.copies and not (envs and isinstance(envs[0], VectorEnv)):
            try:
                envs.append(_make(factory, kwargs, options.draw))
            except UsageError:
                raise
            except (Exception, SystemExit) as error:
                cause = error.__cause__ if isinstance(error.__cause__, ImportError) else None
                problem = in_one_line(error) if cause is None else f"{error} ({cause})"
                hint = headless.advice_on(error)
                if crowded or envs:
                    hint += " If only one can be open in a process, use --copies 1 --workers 1."
                raise UsageError(f"Cannot make {references.describe(env)}: {problem}{hint}") from error
            opened.callback(_close, envs[-1])
        batch = VectorAdapter(envs[0], options) if isinstance(envs[0], VectorEnv) else Adapter(envs, options)
        refuse_running_statistics(envs[0])  # only now, since a VectorEnv makes what it wraps in setup()
        batch.opened = opened.pop_all()
    return batch


def _make(factory: Callable[..., Any], kwargs: Mapping[str, Any], draw: bool) -> Any:
    """Make one instance. One that cannot be made to draw is made without, and the user is told why."""
    if not draw or "render_mode" in kwargs or not _accepts(factory, "render_mode"):
        return call_with_copies(factory, kwargs)
    try:
        return call_with_copies(factory, {**kwargs, "render_mode": "rgb_array"})
    except Exception as error:
        problem = in_one_line(error) + headless.advice_on(error)
    env = call_with_copies(factory, kwargs)  # if drawing was not the cause, this raises the real error
    _say_once(f'The environment is made without render_mode="rgb_array", with which it raised {problem}')
    return env


def _close(env: Any) -> None:
    if hasattr(env, "close"):
        # Many a game's loop exits once it has tidied up, and PyMARL's base class leaves close() unwritten.
        with contextlib.suppress(SystemExit, NotImplementedError):
            headless.close_without_quitting(env.close)


def stock_of(env: Code, kwargs: Mapping[str, Any]) -> Environment:
    """Return the stock environment that a simulated one stands in for, if that can be made, or else `env` itself."""
    if isinstance(env, str) and env in STOCK and not stock_is_missing(env):
        return STOCK[env], {name: value for name, value in kwargs.items() if name != "threads"}
    return env, kwargs


def stock_is_missing(env: Code) -> bool:
    return isinstance(env, str) and env in STOCK and importlib.util.find_spec("Box2D") is None


def register_builtins() -> None:
    """Make `pettingzoo.make("parallel", "marl/...")` work."""
    for name, builtin in BUILTINS.items():
        if name not in pettingzoo.parallel_registry:
            entry_point = functools.partial(_single_copy, name) if name in BATCHED else builtin.factory
            pettingzoo.register("parallel", name, entry_point)


def _single_copy(name: str, render_mode: str | None = None, **kwargs: Any) -> SingleCopy:
    options = BatchOptions(draw=render_mode is not None, positions=True, state=True)
    return SingleCopy(name, _build_builtin(name, kwargs, options), render_mode)


def _build_builtin(name: str, kwargs: Mapping[str, Any], options: BatchOptions) -> BatchedEnv:
    make = references.load(BUILTINS[name].factory)
    supported = list(inspect.signature(make).parameters)[1:]
    for key in kwargs:
        if key not in supported:
            hint = did_you_mean(key, supported) or f" It takes {', '.join(supported) or 'none'}."
            raise UsageError(f"{name} does not support the argument {key}.{hint}")
    return make(options, **kwargs)


def _takes_a_device(factory: Callable[..., Any]) -> bool:
    kind = getattr(factory, "func", factory)
    return isinstance(kind, type) and issubclass(kind, VectorEnv) and "device" in inspect.signature(kind).parameters


def _accepts(factory: Callable[..., Any], keyword: str) -> bool:
    try:
        inspect.signature(factory).bind_partial(**{keyword: None})
    except (TypeError, ValueError):
        return False
    return True


def _factory(env: Code) -> Callable[..., Any]:
    if callable(env):
        return env
    if not isinstance(env, str):
        raise UsageError(f"env must be an id or a function that makes one, not a {type(env).__name__}.")
    if references.is_code(env):
        return references.load(env)
    if env.startswith("vmas/"):
        return functools.partial(Vmas, env.removeprefix("vmas/"))
    if env.startswith("jaxmarl/"):
        return functools.partial(JaxMarl, env.removeprefix("jaxmarl/"))
    if env.startswith("mpe/"):
        _import_mpe()
    if env in pettingzoo.parallel_registry:
        return functools.partial(pettingzoo.make, "parallel", env)
    if env in pettingzoo.aec_registry:
        return functools.partial(pettingzoo.make, "aec", env)
    if env in gymnasium.registry or ":" in env:  # module:id
        return functools.partial(gymnasium.make, env, disable_env_checker=True)
    raise UsageError(f"Unknown environment {env}.{_suggestion(env)}")


def _import_mpe() -> None:
    """Importing mpe2 registers its ids."""
    require_extra("mpe", "An mpe/... environment", "mpe2")
    importlib.import_module("mpe2")


def _suggestion(env: str) -> str:
    if env.endswith(".py"):
        return f" Name the function that makes it: {env}:make_env"
    if re.search(r"\bmpe2?\b", env) or importlib.util.find_spec("mpe2"):
        _import_mpe()
    known = [*pettingzoo.parallel_registry, *pettingzoo.aec_registry, *gymnasium.registry]

    def bare(name: str) -> str:  # pettingzoo.sisl.multiwalker_v9 -> multiwalker
        return re.sub(r"[-_]v\d+$", "", re.split(r"[./]", name)[-1]).lower()

    # Tutorials still use spellings and versions that are gone. Those never meant one of our own.
    renamed = [name for name in known if bare(name) == bare(env)]
    renamed.sort(key=lambda name: name.startswith("marl/") != env.startswith("marl/"))
    if renamed:
        return f" Did you mean {renamed[0]}?"
    return did_you_mean(env, known) or " `marl envs` lists some."


def export_registrations() -> list[dict[str, bytes]]:
    """Pickle the ids that this process has registered, since a worker does not run the script that registers them.

    An entry that cannot be pickled is left out. If the run needs it, the worker says that its id is unknown.
    """
    exported: list[dict[str, bytes]] = [{} for _ in _REGISTRIES]
    for registry, entries in zip(_REGISTRIES, exported, strict=True):
        for name, entry in registry.items():
            with contextlib.suppress(pickle.PicklingError, TypeError, ValueError, RuntimeError):
                entries[name] = cloudpickle.dumps(entry)
    return exported


def import_registrations(exported: list[dict[str, bytes]]) -> None:
    """Register in a worker what `export_registrations` gave, except for entries whose code this machine lacks."""
    for registry, entries in zip(_REGISTRIES, exported, strict=True):
        for name, entry in entries.items():
            if name not in registry:
                with contextlib.suppress(ImportError, AttributeError):
                    registry[name] = cloudpickle.loads(entry)
