"""Rewards and ending rules. Each task writes a reward and a 0 or 1 for "terminated" for every walker."""

from marl.tasks.walker.bodies import hull_of, origin_of
from marl.tasks.walker.constants import FIRST_HULL, LOAD, MOTOR_TORQUE, PARTS, PIXEL
from marl.tasks.walker.geometry import nowhere
from marl.tasks.walker.lanes import Lanes, inline, kernel, lanes, lower, where
from marl.tasks.walker.structs import Rows
from marl.tasks.walker.world import World

REWARD_PER_METRE = 130 * PIXEL
COST_OF_TILT = 5.0  # per radian, and refunded as the hull rights itself
COST_OF_EFFORT = 0.00035 * MOTOR_TORQUE  # BipedalWalker only
BIPEDAL_FALL = -100.0


@inline
def progress(world: World) -> Lanes:
    """How far along the course the load is, or the lone walker."""
    return origin_of(world.bodies[LOAD if world.has_load else FIRST_HULL]).x


@kernel
def judge_team(world: World, before: Lanes, rewards: Rows, terminated: Rows) -> None:
    rules = world.rules
    count = world.walker_count
    x = progress(world)
    anyone_fell = nowhere()
    for number in range(count):
        anyone_fell |= world.bodies[hull_of(number)].struck
    failed = (anyone_fell & rules.terminate_on_fall) | world.bodies[LOAD].struck | (x < 0)
    common = rules.forward_reward * REWARD_PER_METRE * (x - before) + where(failed, rules.terminate_reward, 0)
    # A fallen walker pays this again on every later step, and so do those who share its reward.
    fall = rules.fall_reward + where(rules.terminate_on_fall, 0, rules.terminate_reward)

    total = lanes(0)
    for number in range(count):
        hull = world.bodies[hull_of(number)]
        reward = common + COST_OF_TILT * (world.tilts[number] - abs(hull.angle)) + where(hull.struck, fall, 0)
        world.rewards[number] = reward
        total = total + reward
        terminated[number] = where(hull.struck | failed | (x > rules.finish_line), 1, 0)
        removed = hull.struck & rules.remove_on_fall
        for index in range(hull_of(number), hull_of(number + 1)):
            world.bodies[index].present &= ~removed
    local = rules.local_ratio  # 1 - shared_reward; the stock environment applies it twice to a walker's own
    for number in range(count):
        rewards[number] = (1 - local) * total / count + local * local * world.rewards[number]


@kernel
def judge_alone(world: World, before: Lanes, rewards: Rows, terminated: Rows) -> None:
    hull = world.bodies[FIRST_HULL]
    x = progress(world)
    reward = REWARD_PER_METRE * (x - before) + COST_OF_TILT * (world.tilts[0] - abs(hull.angle))
    for part in range(1, PARTS):
        reward -= COST_OF_EFFORT * lower(abs(world.bodies[FIRST_HULL + part].drive), 1)
    failed = hull.struck | (x < 0)
    rewards[0] = where(failed, BIPEDAL_FALL, reward)
    terminated[0] = where(failed | (x > world.rules.finish_line), 1, 0)
