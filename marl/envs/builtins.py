"""The marl/... environments. A game is any class in marl/tasks/games/ that sets `name, about`."""

import ast
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

TASKS = Path(__file__).parents[1] / "tasks"


class Builtin(NamedTuple):
    # A game or a simulator is a BatchedEnv that takes BatchOptions, then its keyword arguments.
    kind: Literal["game", "simulator", "pettingzoo"]
    factory: str
    about: str
    stock: str | None = None  # what it stands in for, and is scored on


def _simulated(name: str, stock: str) -> Builtin:
    return Builtin("simulator", f"marl.tasks.walker.envs:{name}", f"{stock}, on the fast simulator", stock)


def _games() -> Iterator[tuple[str, Builtin]]:
    """They are read, not imported: an agent on a robot imports no environment."""
    for path in sorted([*TASKS.glob("*.py"), *TASKS.glob("games/*.py")]):
        for game in ast.parse(path.read_bytes()).body:
            for line in game.body if isinstance(game, ast.ClassDef) else []:
                match game, line:
                    case ast.ClassDef(kind), ast.Assign([ast.Tuple([ast.Name("name"), ast.Name("about")])], value):
                        name, about = ast.literal_eval(value)
                        yield (
                            name,
                            Builtin(
                                "game",
                                f"marl.{'.'.join(path.with_suffix('').relative_to(TASKS.parent).parts)}:{kind}",
                                about,
                            ),
                        )


BUILTINS = dict(_games()) | {
    "marl/bipedal-legs-v0": Builtin(
        "pettingzoo", "marl.tasks.legs:bipedal_legs", "BipedalWalker-v3 with an agent for each leg"
    ),
    "marl/multiwalker-v0": _simulated("Multiwalker", "sisl/multiwalker-v10"),
    "marl/bipedal-v0": _simulated("Bipedal", "BipedalWalker-v3"),
    "marl/bipedal-legs-fast-v0": _simulated("BipedalLegs", "marl/bipedal-legs-v0"),
}
GAMES = [name for name, builtin in BUILTINS.items() if builtin.kind == "game"]
BATCHED = [name for name, builtin in BUILTINS.items() if builtin.kind != "pettingzoo"]
STOCK = {name: builtin.stock for name, builtin in BUILTINS.items() if builtin.stock is not None}

_TWO_CARS = (
    '{"config": {"controlled_vehicles": 2, '
    '"observation": {"type": "MultiAgentObservation", "observation_config": {"type": "Kinematics"}}, '
    '"action": {"type": "MultiAgentAction", "action_config": {"type": "DiscreteMetaAction"}}}}'
)
_CAMERA = '{"type": "GrayscaleObservation", "observation_shape": (64, 32), "stack_size": 2, "weights": [0.3, 0.6, 0.1]}'
# Other people's: the package to install, and a command. The camera's shape must be a tuple, which JSON lacks.
LIBRARIES = [
    ("lbforaging", "marl train --env lbforaging:Foraging-8x8-2p-2f-v3"),
    ("rware", "marl train --env rware:rware-tiny-2ag-v2"),
    ("vmas", "marl train --env vmas/balance --copies 64"),
    ("mpe2", "marl train --env mpe/simple_spread-v4"),
    (
        "gymnasium-robotics",
        "marl train --env gymnasium_robotics.envs.multiagent_mujoco.mamujoco_v1:parallel_env "
        """--env-kwargs '{"scenario": "HalfCheetah", "agent_conf": "2x3"}'""",
    ),
    ("highway-env", "marl train --env highway_env:intersection-multi-agent-v1"),
    ("highway-env", f"marl train --env highway_env:highway-fast-v0 --env-agents several --env-kwargs '{_TWO_CARS}'"),
    (
        "highway-env",
        'marl.train("highway_env:highway-fast-v0", env_kwargs={"config": {"observation": ' + _CAMERA + "}})",
    ),
]
