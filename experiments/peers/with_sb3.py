"""Stable-Baselines3's side of compare.py."""

import pkgutil
import time
from functools import partial

import gymnasium
import mpe2  # noqa: F401  (it registers its ids)
import numpy as np
import pettingzoo
import supersuit
import work
from stable_baselines3 import PPO, TD3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv


def td3_update():
    td3 = TD3("MlpPolicy", "BipedalWalker-v3", learning_starts=10**9, policy_kwargs={"net_arch": [work.WIDTH] * 2})
    td3.learn(work.REPLAY)
    return work.updates_a_second(lambda count: td3.train(count, work.BATCH))


def ppo_bipedal(steps=work.BIPEDAL_STEPS, copies=DummyVecEnv):
    def train():
        PPO("MlpPolicy", make_vec_env("BipedalWalker-v3", 8, vec_env_cls=copies), seed=0).learn(steps)

    return steps / work.seconds(train)


def ppo_bipedal_two_cores():
    """The quicker of its two ways to step copies."""
    forked = partial(SubprocVecEnv, start_method="fork")
    return max(ppo_bipedal(work.LONGER_BIPEDAL_STEPS, copies) for copies in (DummyVecEnv, forked))


def trained(env, seed, minutes):
    ppo = PPO("MlpPolicy", env)
    ppo.set_random_seed(seed)
    deadline = time.monotonic() + 60 * minutes
    return ppo.learn(10**12, callback=lambda *_: time.monotonic() < deadline)


def team_score(make, seed, minutes, episodes, can_lose_agents=False):
    """Its agents share one policy."""
    env = make()
    env.unwrapped.render_mode = None  # SuperSuit reads it, and MaMuJoCo has none
    copies = supersuit.pettingzoo_env_to_vec_env_v1(supersuit.black_death_v3(env) if can_lose_agents else env)
    agents = supersuit.concat_vec_envs_v1(copies, 1, base_class="stable_baselines3")
    agents.seed = lambda seed: None  # SuperSuit's copies take no seed, so only the learner gets one
    ppo = trained(agents, seed, minutes)
    score = work.score(make(), lambda seen: ppo.predict(np.stack(seen), deterministic=True)[0], episodes)
    return {"score": score, "steps": ppo.num_timesteps // agents.num_envs}


def multiwalker_score():
    make = partial(pettingzoo.make, "parallel", "sisl/multiwalker-v10")
    return team_score(make, 0, work.MINUTES, work.EPISODES, can_lose_agents=True)


def unseen_score(task, seed):
    env, kwargs = work.UNSEEN[task]
    if env in gymnasium.registry:
        ppo = trained(env, int(seed), work.UNSEEN_MINUTES)
        return float(evaluate_policy(ppo, make_vec_env(env), work.UNSEEN_EPISODES)[0])
    make = pkgutil.resolve_name(env) if ":" in env else partial(pettingzoo.make, "parallel", env)
    return team_score(partial(make, **kwargs), int(seed), work.UNSEEN_MINUTES, work.UNSEEN_EPISODES)["score"]


if __name__ == "__main__":
    work.serve(td3_update, ppo_bipedal, ppo_bipedal_two_cores, multiwalker_score, unseen_score)
