"""Plays a stock environment, and steps the simulator from each state that it passes through."""

from dataclasses import dataclass

import gymnasium
import numpy as np
import pettingzoo
from gymnasium.envs.box2d.bipedal_walker import BipedalWalkerHeuristics

import marl
from marl.envs.builtins import STOCK
from marl.envs.split import OneAgent
from marl.tasks.walker import constants as c
from marl.tasks.walker.blueprint import BODY_STATE
from marl.tasks.walker.geometry import FAR

MULTIWALKER, BIPEDAL = "marl/multiwalker-v0", "marl/bipedal-v0"
HARDCORE = "marl/bipedal-hardcore-v0"


def make_stock(name, **kwargs):
    if name in (BIPEDAL, HARDCORE):
        return OneAgent(gymnasium.make(STOCK[name], **kwargs))
    return pettingzoo.make("parallel", "sisl/multiwalker-v10", **kwargs)


def at_random(seed):
    rng = np.random.default_rng(seed)
    return lambda observations, rewards: {agent: rng.uniform(-1, 1, 4).astype(np.float32) for agent in observations}


def by_heuristic(seed):
    """Gymnasium's scripted gait, for each walker."""
    gaits = {}

    def act(observations, rewards):
        for agent in observations.keys() - gaits.keys():
            gaits[agent] = BipedalWalkerHeuristics()
            gaits[agent].a = np.zeros(4)  # otherwise they all share one array
        return {agent: gaits[agent].step_heuristic(seen).astype(np.float32) for agent, seen in observations.items()}

    return act


def world_of(env):
    return env.unwrapped if isinstance(env, OneAgent) else env.unwrapped.env


def read_bodies(env):
    """Box2D's state, as the simulator's [body] records."""
    world = world_of(env)
    walkers = getattr(world, "walkers", [world])
    parts = [part for walker in walkers for part in ([walker.hull, *walker.legs] if walker.hull else [None] * 5)]
    records = np.zeros(c.FIRST_HULL + len(parts), BODY_STATE)
    for index, body in enumerate([getattr(world, "package", None), *parts], c.LOAD):
        record = records[index]
        record["first_edge"], record["last_edge"] = FAR, -FAR
        if body is None:
            continue
        record["position"], record["angle"] = tuple(body.worldCenter), body.angle
        record["velocity"], record["spin"] = tuple(body.linearVelocity), body.angularVelocity
        record["present"], record["touching"] = 1, getattr(body, "ground_contact", False)
        for link in body.contacts:
            if link.contact.touching and link.other.mass == 0 and len(link.other.fixtures[0].shape.vertices) == 2:
                edge = round(link.other.fixtures[0].shape.vertices[0][0] / c.EDGE_WIDTH)
                record["first_edge"] = min(edge, record["first_edge"])
                record["last_edge"] = max(edge, record["last_edge"])
            elif link.contact.touching and index != c.LOAD and link.other != getattr(world, "package", None):
                record["rubbing"] = 1
    records["struck"][c.FIRST_HULL :: c.PARTS] = getattr(world, "fallen_walkers", 0)
    return records


def read_ground(env):
    """The heights, and then the simulator's four lists for any boxes."""
    world = world_of(env)
    sides = np.zeros((4, len(world.terrain_y)))
    for body in world.terrain:
        if len(corners := np.array(body.fixtures[0].shape.vertices)) == 4:
            left, right = np.rint(np.array([corners[:, 0].min(), corners[:, 0].max()]) / c.EDGE_WIDTH).astype(int)
            sides[:, left:right] = np.array([[left, right, corners[:, 1].min(), corners[:, 1].max()]]).T
    return np.vstack([world.terrain_y, sides])


def drop_among_obstacles(env, seed):
    """No quick actor would get there by itself."""
    world, ground = world_of(env), read_ground(env)
    edge = np.random.default_rng(seed).integers(c.FLAT_START, 180)
    shift = ((edge - 10) * c.EDGE_WIDTH, ground[[0, 4], edge - 2 : edge + 3].max() - c.GROUND_LEVEL)
    for body in (world.hull, *world.legs):
        body.position += shift
    return env.step(dict.fromkeys(env.agents, np.zeros(4, np.float32)))[0]


@dataclass
class Side:
    """[step, ...] of what followed each state."""

    bodies: np.ndarray
    observations: np.ndarray
    rewards: np.ndarray
    terminated: np.ndarray


def step_both(name, make_actor, steps, seed=0, episode_limit=250, strength=1.0, **kwargs):
    """Returns the stock side, the simulator's side, the simulator, and who acted: [step, agent]."""
    starts, results = [], []
    while len(starts) < steps:
        env, act, rewards = make_stock(name, **kwargs), make_actor(seed), None
        observations, _ = env.reset(seed=seed)
        if name == HARDCORE:
            observations = drop_among_obstacles(env, seed)
        ground = read_ground(env)
        agents, seed = env.possible_agents, seed + 1
        blank = np.zeros(env.observation_space(agents[0]).shape, np.float32)
        for _ in range(min(episode_limit, steps - len(starts))):
            actions = act({agent: observations[agent] for agent in env.agents}, rewards)
            flat = [actions.get(agent, np.zeros(4)) for agent in agents]
            starts.append((read_bodies(env), ground, flat, [agent in actions for agent in agents]))
            observations, rewards, terminated, _, _ = env.step(actions)
            filled = zip((observations, rewards, terminated), (blank, 0, False), strict=True)
            results.append([read_bodies(env), *([values.get(a, absent) for a in agents] for values, absent in filled)])
            if not env.agents:
                break

    bodies, grounds, actions, acted = map(np.array, zip(*starts, strict=True))
    simulator = marl.make_batched(name, steps, env_kwargs=kwargs)
    simulator.reset()
    put(simulator, bodies, grounds)
    simulator._alive[:] = acted
    timestep = simulator.advance(simulator.everyone, strength * actions.astype(np.float32))
    ours = Side(simulator.engine.bodies.copy(), timestep.observation.leaves[0], timestep.rewards, timestep.terminated)
    return Side(*map(np.array, zip(*results, strict=True))), ours, simulator, acted


def put(simulator, bodies, grounds=None):
    engine = simulator.engine
    engine.bodies[:] = bodies
    if grounds is not None:
        engine.ground[:] = grounds[:, [0, 4]].max((1, 2))[:, None]  # the ceilings only need to be high enough
        engine.heights[:] = grounds[:, 0]
        if engine.task.has_obstacles:
            engine.ground[:, -grounds[0, 1:].size :] = grounds[:, 1:].reshape(len(grounds), -1)


def velocity_errors(stock, ours):
    """{(part, component): absolute errors}, over bodies that are still there."""
    parts = {"load": [c.LOAD]} | {
        part: slice(c.FIRST_HULL + index, None, c.PARTS)
        for index, part in enumerate(["hull", "thigh 0", "shin 0", "thigh 1", "shin 1"])
    }
    errors = {}
    for part, which in parts.items():
        theirs, mine = stock.bodies[:, which], ours.bodies[:, which]
        if (there := theirs["present"] > 0).any():
            errors[part, "velocity"] = np.linalg.norm(theirs["velocity"] - mine["velocity"], axis=-1)[there]
            errors[part, "spin"] = np.abs(theirs["spin"] - mine["spin"])[there]
    return errors
