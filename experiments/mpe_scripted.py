"""A yardstick for the MPE scores: agents that are told their goals, and steer straight to them.

python experiments/mpe_scripted.py
"""

import itertools

import mpe2  # noqa: F401  (it registers the ids)
import numpy as np
import pettingzoo

EPISODES = 2000
PULL, DAMPING = 8.0, 1.6  # on the distance, and on the speed


def nearest_assignment(world):
    def cost(landmarks):
        pairs = zip(world.agents, landmarks, strict=True)
        return sum(np.square(agent.state.p_pos - landmark.state.p_pos).sum() for agent, landmark in pairs)

    return dict(zip(world.agents, min(itertools.permutations(world.landmarks), key=cost), strict=True))


def goals_that_others_know(world):
    return {speaker.goal_a: speaker.goal_b for speaker in world.agents if not speaker.silent}


def score(task, find_goals):
    env, total = pettingzoo.make("parallel", task, continuous_actions=True), 0.0
    for episode in range(EPISODES):
        env.reset(seed=episode)
        while env.agents:
            actions = {name: np.zeros(env.action_space(name).shape, np.float32) for name in env.agents}
            for agent, goal in find_goals(env.unwrapped.world).items():
                x, y = PULL * (goal.state.p_pos - agent.state.p_pos) - DAMPING * agent.state.p_vel
                actions[agent.name][1:5] = np.clip([-x, x, -y, y], 0, 1)  # left, right, down, up
            total += np.mean(list(env.step(actions)[1].values()))
    return total / EPISODES


if __name__ == "__main__":
    for task, find_goals in {
        "mpe/simple_spread-v4": nearest_assignment,
        "mpe/simple_speaker_listener-v4": goals_that_others_know,
        "mpe/simple_reference-v3": goals_that_others_know,
    }.items():
        print(f"{task}: {score(task, find_goals):.2f} per agent")
