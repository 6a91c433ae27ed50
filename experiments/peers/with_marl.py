"""Our side of compare.py. Each timed task has negotiation and histories off, and the peer's sizes."""

import dataclasses
import itertools
import subprocess
import time
from functools import partial
from pathlib import Path

import torch
import work

import marl
from marl.budget import Budget
from marl.nn import Actor, ActorInput
from marl.rollout.collector import CollectRequest
from marl.rollout.pool import LocalPool
from marl.training.configuring import algorithm_of, build_config, exploration_of
from marl.training.environments import common_spec
from marl.training.run import train

MULTIWALKER = "sisl/multiwalker-v10"
SILENT = {"rounds": 0, "history": 0}
AS_PEERS = {"optimiser": "adam", "action_repeat": 1, "reward_floor": None, "pooled_critic": False}
AS_SB3 = {"algo": "ppo", "hidden": 64, "critic_hidden": 64, "distribution": "gaussian"}
AS_SB3 |= {"fragments": True, "rollout_steps": 8 * 2048, "epochs": 10, "minibatches": 8 * 2048 // 64}
WIDE = {"hidden": work.WIDTH, "critic_hidden": work.WIDTH}


def updates_a_second(**settings):
    config = build_config({**SILENT, **WIDE, "batch_size": work.BATCH, "policy_delay": 2, **settings})
    spec, budget = common_spec(config), Budget(10**12, None)
    actor, request = Actor(spec, config), CollectRequest(work.REPLAY, whole_episodes=False, random_steps=work.REPLAY)
    algorithm, pool = algorithm_of(config)(actor, config), LocalPool(spec, config, partial(exploration_of, config))
    algorithm.take(pool.collect(actor.weights(), request))
    budget.steps = 10**9
    updates = algorithm.updates(budget)
    return work.updates_a_second(lambda count: list(itertools.islice(updates, count)))


def steps_a_second(env, steps, **settings):
    """The whole call: checks, logs, checkpoints, the report, and two evaluations of one episode."""
    rest = {"eval_every": steps, "eval_episodes": 1, "gifs": False, "quiet": True}
    return steps / work.seconds(lambda: train(env, steps=steps, **SILENT, **AS_PEERS, **rest, **settings))


def maddpg_update():
    return updates_a_second(env=MULTIWALKER, algo="maddpg", share_parameters=False)


def td3_update():
    return updates_a_second(env="BipedalWalker-v3", algo="ddpg", twin_critics=True, target_noise=0.2)


def ppo_bipedal():
    return steps_a_second("BipedalWalker-v3", work.BIPEDAL_STEPS, **AS_SB3, copies=8)


def ppo_bipedal_two_cores():
    cores = {"workers": 2, "copies": 4, "collect_ahead": True}
    return steps_a_second("BipedalWalker-v3", work.LONGER_BIPEDAL_STEPS, **AS_SB3, **cores)


def ppo_spread():
    batches = {"fragments": True, "rollout_steps": 2048, "epochs": 4, "minibatches": 4}
    cores = {"workers": 1, "copies": 128, "collect_ahead": True}
    sizes = {"hidden": 64, "critic_hidden": 64}
    return steps_a_second("marl/spread-v0", work.JAXMARL_STEPS, algo="ppo", **batches, **cores, **sizes)


def mappo_multiwalker():
    batches = {"copies": 10, "fragments": True, "rollout_steps": 6000, "epochs": 45, "minibatches": 6000 // 400}
    return steps_a_second(MULTIWALKER, work.MULTIWALKER_STEPS, algo="mappo", distribution="squashed", **WIDE, **batches)


def maddpg_multiwalker():
    batches = {"copies": 10, "warmup": 0, "update_every": 6000, "update_ratio": 1000 / 6000, "batch_size": 128}
    every_time = {"policy_delay": 1, "objective": "team"}
    return steps_a_second(MULTIWALKER, work.MULTIWALKER_STEPS, algo="maddpg", **WIDE, **batches, **every_time)


def multiwalker_score():
    run = train(MULTIWALKER, algo="mappo", minutes=work.MINUTES, quiet=True)
    result = marl.evaluate(run, checkpoint="latest", episodes=work.EPISODES)  # the peers keep no best one
    return {"score": result["mean_return"], "steps": run.steps}


def vmas_score(scenario, seed):
    tuned = ["git", "show", f"3c2748c:experiments/vmas_{scenario}.toml"]  # the previous release's
    Path("tuned.toml").write_bytes(subprocess.check_output(tuned, cwd=Path(__file__).parent))
    start = time.process_time()
    run = train(config="tuned.toml", seed=int(seed), quiet=True)
    minutes, actor = (time.process_time() - start) / 60, marl.load_policy(run)._actor
    inputs = ActorInput.blank(actor.spec, work.VMAS_EPISODES, 0).to("cpu")
    noise = actor.network.no_noise(inputs.alive)
    inputs.alive[:] = True

    @torch.no_grad()
    def act(observations):  # it has no history, and VMAS's actions span -1 to 1 as its own do
        output, _ = actor(dataclasses.replace(inputs, leaves=(observations,)), {}, noise)
        return actor.head.greedy(output.commit, inputs.masks)

    return {"score": work.vmas_score(scenario, act), "steps": run.steps, "minutes": minutes}


def within(seconds, env, seed, **task):
    """Starting up and the closing score take the rest of the time."""
    start = time.perf_counter()
    run = train(env, minutes=0.6 * float(seconds) / 60, seed=int(seed), gifs=False, quiet=True, **task)
    return run, {"steps": run.steps, "seconds": time.perf_counter() - start}


def spread(seed, seconds):
    """On JaxMARL's own environment, so that the returns compare."""
    run, facts = within(seconds, "jaxmarl/MPE_simple_spread_v3", seed)
    return facts | {"score": marl.evaluate(run, episodes=500)["mean_return"]}


def smax(seed, seconds):
    run, facts = within(seconds, "jaxmarl/HeuristicEnemySMAX", seed, env_kwargs=work.SMAX)
    return facts | {"score": marl.evaluate(run, episodes=500)["info"]["won"]["final"]}


if __name__ == "__main__":
    updates = maddpg_update, td3_update
    runs = ppo_bipedal, ppo_bipedal_two_cores, ppo_spread, mappo_multiwalker, maddpg_multiwalker
    work.serve(*updates, *runs, multiwalker_score, vmas_score, spread, smax)
