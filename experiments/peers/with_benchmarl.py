"""BenchMARL's side of compare.py. It needs PettingZoo 1.24, whose multiwalker is v9."""

import contextlib
import dataclasses
import time

import numpy as np
import torch
import work
from benchmarl.algorithms import MaddpgConfig, MappoConfig
from benchmarl.environments import PettingZooTask, VmasTask
from benchmarl.experiment import Callback, Experiment, ExperimentConfig
from benchmarl.models.mlp import MlpConfig
from pettingzoo.sisl import multiwalker_v9
from tensordict import TensorDict
from torchrl.envs.utils import ExplorationType, set_exploration_type

TUNED_FOR_VMAS = {  # where fine_tuned/vmas/conf/config.yaml in its repository departs from its defaults
    "gamma": 0.9,
    "on_policy_collected_frames_per_batch": 60_000,
    "on_policy_n_envs_per_worker": 600,
    "on_policy_minibatch_size": 4096,
}


def multiwalker():
    task = PettingZooTask.MULTIWALKER.get_from_yaml()
    task.config["shared_reward"] = True  # as the stock environment has it
    return task


def experiment(task, algorithm, steps, callbacks=(), seed=0, **settings):
    """Its defaults, but with no logs or evaluations to slow it."""
    quiet = {"loggers": [], "create_json": False, "evaluation": False, "save_folder": "."}
    config = dataclasses.replace(ExperimentConfig.get_from_yaml(), max_n_frames=steps, **quiet, **settings)
    return Experiment(
        task=task,
        algorithm_config=algorithm.get_from_yaml(),
        model_config=MlpConfig.get_from_yaml(),
        seed=seed,
        config=config,
        callbacks=list(callbacks),
    )


def mappo_multiwalker():
    return work.MULTIWALKER_STEPS / work.seconds(
        lambda: experiment(multiwalker(), MappoConfig, work.MULTIWALKER_STEPS).run()
    )


def maddpg_multiwalker():
    return work.MULTIWALKER_STEPS / work.seconds(
        lambda: experiment(multiwalker(), MaddpgConfig, work.MULTIWALKER_STEPS).run()
    )


class Deadline(Callback):
    """It finishes the batch in which its time runs out."""

    def __init__(self, minutes, clock=time.monotonic):
        super().__init__()
        self.minutes, self.clock = minutes, clock

    def on_setup(self):
        self.deadline = self.clock() + 60 * self.minutes

    def on_train_end(self, training_td, group):
        if self.clock() > self.deadline:
            raise TimeoutError


def trained(run, group):
    """Its deterministic policy, from [..., agent, observation] to [..., agent, action]."""
    with contextlib.suppress(TimeoutError):
        run.run()

    def act(observations):
        seen = TensorDict({"observation": observations}, observations.shape[:-1])
        with torch.no_grad(), set_exploration_type(ExplorationType.DETERMINISTIC):
            return run.policy(TensorDict({group: seen}, observations.shape[:-2]))[group, "action"]

    return act


def multiwalker_score():
    run = experiment(multiwalker(), MappoConfig, 3_000_000, [Deadline(work.MINUTES)])
    act = trained(run, "walker")
    score = work.score(multiwalker_v9.parallel_env(), lambda seen: act(torch.as_tensor(np.stack(seen))).numpy())
    return {"score": score, "steps": run.total_frames}


def vmas_score(scenario, seed):
    task, deadline = VmasTask[scenario.upper()].get_from_yaml(), Deadline(work.VMAS_MINUTES, time.process_time)
    start, run = time.process_time(), experiment(task, MappoConfig, 10_000_000, [deadline], int(seed), **TUNED_FOR_VMAS)
    act = trained(run, "agents")
    minutes = (time.process_time() - start) / 60
    return {"score": work.vmas_score(scenario, act), "steps": run.total_frames, "minutes": minutes}


if __name__ == "__main__":
    work.serve(mappo_multiwalker, maddpg_multiwalker, multiwalker_score, vmas_score)
