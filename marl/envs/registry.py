"""From an ENV string or a factory to a batch of environments."""

import functools
import importlib.util
import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any, TypeGuard

import gymnasium
import pettingzoo

from marl import references
from marl.config.settings import Code, Environment
from marl.envs.adapter import TURN_BASED, Adapter
from marl.envs.batched import BatchedEnv, BatchOptions, whole_number
from marl.envs.builtins import BATCHED, BUILTINS, STOCK
from marl.envs.parallel import SingleCopy
from marl.errors import UsageError, did_you_mean, in_one_line, require_extra


def make_batched(
    env: Code,
    copies: int = 1,
    seed: int = 0,
    *,
    env_kwargs: Mapping[str, Any] | None = None,
    draw: bool = False,
) -> BatchedEnv:
    """`copies` of an environment that step in one call and reset themselves. `draw` enables `render`."""
    options = BatchOptions(whole_number("copies", copies, 1), whole_number("seed", seed, 0), draw=draw)
    return build(env, env_kwargs or {}, options)


def is_batched(env: Code) -> TypeGuard[str]:
    """Such an environment is cheap to copy, and its episodes in progress can be saved."""
    return isinstance(env, str) and env in BATCHED


def build(env: Code, kwargs: Mapping[str, Any], options: BatchOptions) -> BatchedEnv:
    if is_batched(env):
        return _build_builtin(env, kwargs, options)
    factory = _factory(env)

    def make() -> Any:
        if options.draw and "render_mode" not in kwargs and _accepts(factory, "render_mode"):
            try:
                return factory(**kwargs, render_mode="rgb_array")
            except Exception:  # it cannot draw, or it fails again below and says why
                pass
        try:
            return factory(**kwargs)
        except UsageError:
            raise
        except Exception as error:
            cause = error.__cause__ if isinstance(error.__cause__, ImportError) else None
            problem = in_one_line(error) if cause is None else f"{error} ({cause})"
            raise UsageError(f"Cannot make {references.describe(env)}: {problem}") from error

    return Adapter(make, options)


def stock_of(env: Code, kwargs: Mapping[str, Any]) -> Environment:
    """The environment that a simulated one stands in for. Any other stands for itself."""
    if isinstance(env, str) and env in STOCK:
        return STOCK[env], {name: value for name, value in kwargs.items() if name != "threads"}
    return env, kwargs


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
    if env.startswith("mpe/"):
        _import_mpe()
    if env in pettingzoo.parallel_registry:
        return functools.partial(pettingzoo.make, "parallel", env)
    if env in pettingzoo.aec_registry:
        raise UsageError(f"{env} {TURN_BASED}")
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
    known = [*pettingzoo.parallel_registry, *gymnasium.registry]

    def bare(name: str) -> str:  # pettingzoo.sisl.multiwalker_v9 -> multiwalker
        return re.sub(r"[-_]v\d+$", "", re.split(r"[./]", name)[-1]).lower()

    # Tutorials still use spellings and versions that are gone. Those never meant one of our own.
    renamed = [name for name in known if bare(name) == bare(env)]
    renamed.sort(key=lambda name: name.startswith("marl/") != env.startswith("marl/"))
    if renamed:
        return f" Did you mean {renamed[0]}?"
    return did_you_mean(env, known) or " `marl envs` lists some."
