"""How far the walkers of a stock environment have come."""

from typing import Any, NamedTuple

BIPEDAL_START = 14 / 3  # metres along the course, in the middle of its flat beginning


class WalkerMetrics(NamedTuple):
    metres: float  # of the load, or of a lone walker
    fell: bool  # a walker fell or dropped the load, or they backed off the course


def stock_metrics(env: Any) -> WalkerMetrics | None:
    """Read the metrics from inside a stock walker environment. Returns None for any other environment."""
    world = env
    for inside in ("unwrapped", "env", "unwrapped"):  # multiwalker and a split body each hold another environment
        world = getattr(world, inside, world)
    if type(world).__name__ == "MultiWalkerEnv":
        x = world.package.position.x
        start = sum(world.start_x) / len(world.start_x)
        return WalkerMetrics(x - start, bool(world.game_over or world.fallen_walkers.any() or x < 0))
    if type(world).__name__ == "BipedalWalker":
        x = world.hull.position.x
        return WalkerMetrics(x - BIPEDAL_START, bool(world.game_over or x < 0))
    return None
