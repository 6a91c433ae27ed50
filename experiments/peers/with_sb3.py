"""Stable-Baselines3's side of compare.py."""

import time

import numpy as np
import pettingzoo
import supersuit
import work
from stable_baselines3 import PPO, TD3
from stable_baselines3.common.env_util import make_vec_env


def td3_update():
    td3 = TD3("MlpPolicy", "BipedalWalker-v3", learning_starts=10**9, policy_kwargs={"net_arch": [work.WIDTH] * 2})
    td3.learn(work.REPLAY)
    return work.updates_a_second(lambda count: td3.train(count, work.BATCH))


def ppo_bipedal():
    def train():
        PPO("MlpPolicy", make_vec_env("BipedalWalker-v3", 8), seed=0).learn(work.BIPEDAL_STEPS)

    return work.BIPEDAL_STEPS / work.seconds(train)


def multiwalker_score():
    def make():
        return pettingzoo.make("parallel", "sisl/multiwalker-v10")

    copies = supersuit.pettingzoo_env_to_vec_env_v1(supersuit.black_death_v3(make()))
    ppo = PPO("MlpPolicy", supersuit.concat_vec_envs_v1(copies, 1, base_class="stable_baselines3"))
    ppo.env.seed = lambda seed: None  # SuperSuit's copies take no seed, so only the learner gets one
    ppo.set_random_seed(0)
    deadline = time.monotonic() + 60 * work.MINUTES
    ppo.learn(10**12, callback=lambda *_: time.monotonic() < deadline)
    score = work.score(make(), lambda observations: ppo.predict(np.stack(observations), deterministic=True)[0])
    return {"score": score, "steps": ppo.num_timesteps // work.AGENTS}


if __name__ == "__main__":
    work.serve(td3_update, ppo_bipedal, multiwalker_score)
