"""The sizes and the clocks that every library shares. It imports none of them."""

import contextlib
import json
import statistics
import sys
import time

AGENTS, OBSERVATION, ACTION = 3, 31, 4  # multiwalker's
WIDTH, BATCH, REPLAY = 256, 256, 2000  # of an update: two layers, and the policy every second time
BIPEDAL_STEPS, MULTIWALKER_STEPS = 32_768, 6000
MINUTES, EPISODES = 10, 100
LONGER_BIPEDAL_STEPS = 131_072
JAXMARL_STEPS = 10_000_000  # as its baselines have it
SMAX_STEPS = 1_000_000  # a tenth of that, which would take too long on a CPU
SMAX = {"scenario": "2s3z", "see_enemy_actions": True, "walls_cause_death": True, "attack_mode": "closest"}
VMAS_MINUTES, VMAS_EPISODES = 20, 2000
VMAS_TASKS = {  # as BenchMARL has them; the rest of its arguments are VMAS's defaults
    "balance": {"max_steps": 100, "n_agents": 4},
    "navigation": {"max_steps": 100, "n_agents": 3, "shared_rew": False},
}
UNSEEN_MINUTES, UNSEEN_EPISODES = 1, 20
MAMUJOCO = "gymnasium_robotics.envs.multiagent_mujoco.mamujoco_v1:parallel_env"
UNSEEN = {
    "pendulum": ("InvertedDoublePendulum-v5", {}),
    "pusher": ("Pusher-v5", {}),
    "ant": (MAMUJOCO, {"scenario": "Ant", "agent_conf": "4x2"}),
    "line": ("mpe/simple_line-v2", {}),
    "pursuit": ("sisl/pursuit-v6", {}),
}


def updates_a_second(update, count=16, repeats=10):
    """`update(count)` makes that many. The median leaves out the first calls, which set things up."""
    return statistics.median(count / seconds(lambda: update(count)) for _ in range(repeats))


def seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def score(env, act, episodes=EPISODES):
    """The mean return per agent in a ParallelEnv. `act` maps a list of observations to a list of actions."""
    total = 0.0
    for episode in range(episodes):
        observations, _ = env.reset(seed=episode)
        while env.agents:
            actions = act([observations[agent] for agent in env.agents])
            observations, rewards, *_ = env.step(dict(zip(env.agents, actions, strict=True)))
            total += float(sum(rewards.values()))
    return total / episodes / len(env.possible_agents)


def vmas_score(scenario, act):
    """The mean return per agent in VMAS itself. `act` maps observations to actions, as [episode, agent, value]."""
    import torch
    import vmas

    env = vmas.make_env(scenario, num_envs=VMAS_EPISODES, seed=1, clamp_actions=True, **VMAS_TASKS[scenario])
    observations, playing, total = env.reset(), torch.ones(VMAS_EPISODES, dtype=torch.bool), 0.0
    while playing.any():
        observations, rewards, done, _ = env.step(list(act(torch.stack(observations, 1)).unbind(1)))
        total += float(torch.stack(rewards, 1)[playing].mean(1).sum())
        playing &= ~done
    return total / VMAS_EPISODES


def serve(*tasks):
    """Carry out the task named on the command line, with its arguments. Only its result goes to stdout."""
    with contextlib.redirect_stdout(sys.stderr):
        result = {task.__name__: task for task in tasks}[sys.argv[1]](*sys.argv[2:])
    print(json.dumps(result))
