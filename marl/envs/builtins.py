"""The table of the marl/... environments. It names their code without importing it, so an agent needs none."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, Literal, NamedTuple


class Builtin(NamedTuple):
    # All but the last kind are a BatchedEnv that takes BatchOptions, then its keyword arguments. A task is too large
    # to score on hundreds of episodes, as a game is.
    kind: Literal["game", "task", "simulator", "pettingzoo"]
    factory: str
    about: str
    stock: str | None = None  # the environment that a simulator stands in for, and is scored on
    defaults: Mapping[str, Any] = MappingProxyType({})  # of a run on it


def _game(factory: str, about: str) -> Builtin:
    return Builtin("game", f"marl.tasks.{factory}", about)


def _between_rivals(factory: str, about: str, **defaults: Any) -> Builtin:
    return _game(factory, about)._replace(defaults={"teams": "each", "copies": 250, "steps": 50_000} | defaults)


def _bargaining(name: str, about: str) -> Builtin:
    defaults = {
        "algo": "ppo",
        "teams": "each",
        "steps": 250_000,
        "copies": 128,
        "rollout_steps": 4000,
        "fragments": True,
    }
    defaults |= {"history": 0, "discount": 1.0, "gae_lambda": 0.95, "epochs": 2, "optimiser": "soap", "policy_lr": 3e-3}
    defaults |= {"entropy": 0.03, "entropy_schedule": "linear", "optimism": 0.0, "eval_episodes": 500}
    return Builtin("task", f"marl.tasks.bargaining.env:{name}", about, defaults=defaults)


def _simulated(name: str, stock: str) -> Builtin:
    return Builtin("simulator", f"marl.tasks.walker.envs:{name}", f"{stock}, on the fast simulator", stock)


_OVER_TIME = {"steps": 400_000, "copies": 100, "rollout_steps": 2000, "fragments": True, "history": 0}

BUILTINS = {
    "marl/bargain-v0": _game("games.rivals:Bargain", "two take turns to offer a split of a shrinking pie"),
    "marl/delayed-cue-v0": _game("games.memory:DelayedCue", "a cue is shown five steps before it is needed"),
    "marl/rendezvous-v0": _game(
        "games.guessing:Rendezvous", "two agents each see a number, and both must say the mean"
    ),
    "marl/relay-v0": _game(
        "games.guessing:Relay", "only the first agent on a line sees the target, and all must say it"
    ),
    "marl/levers-v0": _game("games.levers:Levers", "five strangers must each pull a different lever"),
    "marl/recall-v0": _game("games.memory:Recall", "only an agent's own past reward tells it which arm pays"),
    "marl/cheap-talk-v0": _game(
        "games.rivals:CheapTalk", "a speaker who knows the truth wants the listener to overshoot it"
    ),
    "marl/trade-v0": _game("games.rivals:Trade", "a seller with a private cost meets a buyer with a private value"),
    "marl/dilemma-v0": _between_rivals("games.dilemmas:Dilemma", "the prisoner's dilemma"),
    "marl/stag-hunt-v0": _between_rivals("games.dilemmas:StagHunt", "a stag is worth more than a hare, but takes two"),
    "marl/public-goods-v0": _between_rivals(
        "games.dilemmas:PublicGoods", "all gain from a pot that costs each to fill"
    ),
    "marl/pollution-v0": _between_rivals("games.dilemmas:Pollution", "a factory's smoke costs its neighbour dearly"),
    "marl/pennies-v0": _between_rivals(
        "games.dilemmas:Pennies", "matching pennies, in which one's gain is the other's loss"
    ),
    "marl/coins-v0": _between_rivals(
        "games.coins:Coins", "two chase coins, and each loses when the other takes its own", **_OVER_TIME
    ),
    "marl/commons-v0": _between_rivals(
        "games.commons:Commons", "boats share a stock of fish that can be exhausted", **_OVER_TIME
    ),
    "marl/issues-v0": _bargaining("Issues", "two take turns to offer, over issues whose worth each keeps to itself"),
    "marl/deal-or-no-deal-v0": _bargaining("DealOrNoDeal", "two divide books, hats and balls, by alternating offers"),
    "marl/hunt-v0": _game("hunt:Hunt", "the hunter that finds the prey must tell the others where"),
    "marl/junction-v0": _game("junction:Junction", "cars that cannot see each other share a crossroads"),
    "marl/spread-v0": _game("particles.scenarios:Spread", "MPE's: agents cover the landmarks without colliding"),
    "marl/tag-v0": _game("particles.scenarios:Tag", "MPE's: slow hunters chase quick prey")._replace(
        defaults={"teams": "by-name"}
    ),
    "marl/reference-v0": _game("particles.scenarios:Reference", "MPE's: each knows where the other should go"),
    "marl/speaker-listener-v0": _game("particles.scenarios:SpeakerListener", "MPE's: one knows the way, and one walks"),
    "marl/assignment-v0": _game("games.assignment:Assignment", "agents with private values claim one job each"),
    "marl/paths-v0": Builtin("task", "marl.tasks.paths.env:Paths", "robots claim cells on their way from goal to goal"),
    "marl/bipedal-legs-v0": Builtin(
        "pettingzoo", "marl.tasks.legs:bipedal_legs", "BipedalWalker-v3 with an agent for each leg"
    ),
    "marl/multiwalker-v0": _simulated("Multiwalker", "sisl/multiwalker-v10"),
    "marl/bipedal-v0": _simulated("Bipedal", "BipedalWalker-v3"),
    "marl/bipedal-hardcore-v0": _simulated("BipedalHardcore", "BipedalWalkerHardcore-v3"),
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
    ("vmas", "marl train --env vmas/balance"),
    ("jaxmarl", """marl train --env jaxmarl/HeuristicEnemySMAX --env-kwargs '{"scenario": "2s3z"}'"""),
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
