"""Reads the rewards and flags that someone else's `step` returned, and refuses what could be misread."""

import contextlib
import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np

from marl.errors import RunError, UsageError, did_you_mean, in_one_line

LARGEST_ID = 10**6  # of a resource that can be claimed
EVERYONE = "__all__"  # RLlib's key for a flag that ends the episode


def as_reward(value: Any, agent: Any, hint: str = "") -> float:
    return value if type(value) is float else float(_one_number(value, f"The reward of {agent}", hint))


def as_flag(value: Any, agent: Any) -> bool:
    """Read a flag as one bool. Its truth value will not do, since a list that holds False is true to Python."""
    if value is None or type(value) is bool:
        return value is True
    return bool(_one_number(value, f"The terminated or truncated flag of {agent}"))


def endings_of(agent: Any, terminations: Mapping, truncations: Mapping) -> tuple[bool, bool]:
    """Return an agent's (terminated, truncated).

    Its own flags come first, since `__all__` often means either ending.
    """
    own = as_flag(terminations.get(agent), agent), as_flag(truncations.get(agent), agent)
    if own[0] or own[1] or (EVERYONE not in terminations and EVERYONE not in truncations):
        return own
    return as_flag(terminations.get(EVERYONE), EVERYONE), as_flag(truncations.get(EVERYONE), EVERYONE)


def none_set(terminations: Mapping, truncations: Mapping) -> bool:
    """Whether every flag is exactly False. Any other value needs `endings_of` to read it."""
    return all(flags.get(key) is False for flags in (terminations, truncations) for key in flags)


def is_newcomer(info: Any) -> bool:
    """Whether the agent has just taken over the name of one that left. The step's flags are then the old agent's."""
    return isinstance(info, Mapping) and bool(info.get("newcomer"))


def require_agents(keyed: Mapping, agents: Collection[Any], what: str, method: str = "step()") -> None:
    for key in keyed:
        if key not in agents:
            hint = did_you_mean(str(key), map(str, agents)) if str(key) not in map(str, agents) else ""
            raise UsageError(
                f"{method} must key its {what} by agent, such as {next(iter(agents))!r}, "
                f"and there is no agent {key!r}.{hint}"
            )


def is_several(value: Any) -> bool:
    """Whether `value` holds a reward or a flag for each agent, and not one for all."""
    if isinstance(value, Mapping):
        return True
    if isinstance(value, list | tuple):
        return len(value) > 1
    return not np.isscalar(value) and math.prod(np.shape(value)) > 1


@contextlib.contextmanager
def not_exiting(method: str) -> Iterator[None]:
    """Turn an environment's sys.exit() into a RunError.

    It would end a run silently, often with the status of success.
    """
    try:
        yield
    except SystemExit as error:
        raise RunError(f"The environment's {method} raised {in_one_line(error)}") from error


def _one_number(value: Any, what: str, hint: str = "") -> float:
    try:
        array = np.asarray(value.tolist() if hasattr(value, "tolist") else value)  # a tensor may be anywhere
    except ValueError:  # ragged
        array = np.array(None)
    if array.size != 1:
        raise UsageError(f"{what} has the shape {array.shape}, and must be one number.{hint}")
    if array.dtype.kind not in "biuf" and not hasattr(type(value), "__float__"):
        raise UsageError(f"{what} is {value!r}, and must be one number.{hint}")
    return array.item()


def no_choice(agent: Any) -> UsageError:
    return UsageError(
        f"The action mask of {agent} allows no action. Leave one open, such as a no-op. "
        "If it is waiting for its turn, leave it out of env.agents."
    )


def shared_fallback(first: str, second: str, resource: int) -> UsageError:
    return UsageError(
        f"The fallbacks of {first} and {second} both claim the resource {resource}. "
        "Action 0 is always granted, so no two agents' claims for it may overlap."
    )
