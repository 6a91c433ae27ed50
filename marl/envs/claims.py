"""How an environment says which resources each action would take, and the checks on what it says."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from gymnasium import spaces

from marl.envs.outcomes import LARGEST_ID, shared_fallback
from marl.errors import UsageError

# The parts of an observation that have a row for each action. Each is a leaf of its own, and they come last.
TABLES = ("claims", "options", "action_mask")
MOST_AGENTS = 2**16


def asks_for_claims(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Dict) and "claims" in space.spaces


def without_tables(space: spaces.Dict) -> spaces.Dict:
    return spaces.Dict([(key, part) for key, part in space.items() if key not in TABLES])


@dataclass(frozen=True)
class ClaimsLayout:
    """The sizes to which every agent's tables are padded."""

    options: int
    claims: int  # of an option
    features: int  # likewise
    has_masks: bool  # in its observations
    are_alike: bool  # `options` is all that an agent knows, so no action needs weights of its own

    @classmethod
    def of(cls, observation_spaces: Sequence[spaces.Dict]) -> "ClaimsLayout":
        def most(key: str, axis: int) -> int:
            return max((each[key].shape or ())[axis] if key in each.spaces else 0 for each in observation_spaces)

        are_alike = all("options" in each.spaces and set(each.spaces) <= set(TABLES) for each in observation_spaces)
        has_masks = any("action_mask" in each.spaces for each in observation_spaces)
        return cls(most("claims", 0), most("claims", 1), most("options", 1), has_masks, are_alike)

    @property
    def leaves(self) -> list[tuple[tuple[int, int], str]]:
        """The shape and dtype of each table. A claim is kept as its id plus 1, so that padding claims nothing."""
        widths = (self.claims, self.features, int(self.has_masks))
        return [
            ((self.options, width), dtype) for width, dtype in zip(widths, ("int64", "float32", "float32"), strict=True)
        ]


def require_claimable(agent: str, seen: spaces.Space, action: spaces.Space) -> None:
    """An agent's spaces, in an environment in which some observation has the key `claims`."""
    if not (isinstance(seen, spaces.Dict) and asks_for_claims(seen)):
        raise UsageError(f"Other agents have claims, and {agent} has none. Give it some, filled with -1.")
    otherwise = "If they are not resources that actions take, give that key another name."
    if not isinstance(action, spaces.Discrete) or action.start:
        raise UsageError(f"With claims, the action space of {agent} must be Discrete(K), not {action}. {otherwise}")
    count = int(action.n)
    claims = seen["claims"]
    if not (_is_table(claims, count) and np.issubdtype(claims.dtype, np.integer)):
        raise UsageError(
            f"The claims of {agent} must be a Box of integers with the shape ({count}, C), a row for each action, "
            f"not {claims}. {otherwise}"
        )
    if "options" in seen.spaces and not _is_table(seen["options"], count):
        raise UsageError(f"The options of {agent} must be a Box with the shape ({count}, F), not {seen['options']}.")
    mask = seen.spaces.get("action_mask")
    if mask is not None and not (isinstance(mask, spaces.Box | spaces.MultiBinary) and mask.shape == (count,)):
        raise UsageError(f"The action_mask of {agent} must be a Box or MultiBinary of shape ({count},), not {mask}.")


def _is_table(space: spaces.Space, rows: int) -> bool:
    return isinstance(space, spaces.Box) and len(space.shape) == 2 and space.shape[0] == rows and space.shape[1] > 0


def as_kept(key: str, value: object, shape: tuple[int, ...]) -> np.ndarray:
    """A table as its leaf holds it, [..., option, column]. Raises ValueError if it does not fit."""
    table = np.asarray(value)
    if table.shape != shape:
        raise ValueError(f"its {key} has the shape {table.shape}, not {shape}")
    if key != "claims":
        return table if key == "options" else table[..., None]
    if table.dtype.kind not in "iu":
        raise ValueError(f"its claims must be integers, not {table.dtype}")
    if table.min() < -1 or table.max() > LARGEST_ID:
        wrong = table.min() if table.min() < -1 else table.max()
        raise ValueError(f"its claims hold {wrong}, and an id runs from 0 to {LARGEST_ID:,}, or is -1 for none")
    return table.astype(np.int64) + 1


def require_safe_fallbacks(
    agents: Sequence[str], claims: np.ndarray, masks: np.ndarray, alive: np.ndarray, waiting: np.ndarray
) -> None:
    """Settling is safe because everyone can always fall back. The arrays are those of an Observation."""
    if (forbidden := alive & ~waiting & ~masks[:, :, 0, 0]).any():
        raise UsageError(
            f"The mask of {agents[np.argwhere(forbidden)[0, 1]]} forbids action 0. With claims that is the fallback, "
            "which must always be allowed."
        )
    if (unobserved := alive & waiting & ~masks.any((2, 3))).any():
        raise not_observed(agents[np.argwhere(unobserved)[0, 1]])
    if np.count_nonzero(alive) < 2:
        return
    held = claims[:, :, 0] * alive[..., None]  # [copy, agent, claim]
    ordered = np.sort((held * MOST_AGENTS + np.arange(len(agents))[:, None]).reshape(len(held), -1))
    resources, seats = np.divmod(ordered, MOST_AGENTS)
    is_shared = (resources[:, 1:] > 0) & (resources[:, 1:] == resources[:, :-1]) & (seats[:, 1:] != seats[:, :-1])
    if is_shared.any():
        copy, place = np.argwhere(is_shared)[0]
        raise shared_fallback(agents[seats[copy, place]], agents[seats[copy, place + 1]], resources[copy, place] - 1)


def random_options(claims: np.ndarray, allowed: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """[agent]: for one copy, a random option for each agent that takes nothing which another holds or has taken.

    `claims` is [agent, option, claim], and `allowed` [agent, option] is all false for an agent that is not there.
    """
    owners = {resource: agent for agent in np.flatnonzero(allowed.any(1)) for resource in claims[agent, 0].tolist()}
    options = np.zeros(len(claims), int)
    for agent in rng.permutation(len(claims)):
        for option in rng.permutation(np.flatnonzero(allowed[agent])):
            resources = set(claims[agent, option].tolist()) - {0}
            if all(owners.get(resource, agent) == agent for resource in resources):
                owners |= dict.fromkeys(resources, agent)
                options[agent] = option
                break
    return options


def not_observed(agent: str) -> UsageError:
    return UsageError(
        f"{agent} is waiting for its turn and has no observation, so nobody knows what it holds. "
        "With claims, observe every agent that is still there."
    )
