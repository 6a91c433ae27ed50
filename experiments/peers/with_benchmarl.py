"""BenchMARL's side of compare.py. It needs PettingZoo 1.24, whose multiwalker is v9."""

import contextlib
import time

import numpy as np
import torch
import work
from benchmarl.algorithms import MaddpgConfig, MappoConfig
from benchmarl.environments import PettingZooTask
from benchmarl.experiment import Callback, Experiment, ExperimentConfig
from benchmarl.models.mlp import MlpConfig
from pettingzoo.sisl import multiwalker_v9
from tensordict import TensorDict
from torchrl.envs.utils import ExplorationType, set_exploration_type


def experiment(algorithm, steps, callbacks=()):
    """Its defaults, but with no logs or evaluations to slow it, and the stock environment's shared reward."""
    config, task = ExperimentConfig.get_from_yaml(), PettingZooTask.MULTIWALKER.get_from_yaml()
    config.max_n_frames, config.save_folder = steps, "."
    config.loggers, config.create_json, config.evaluation = [], False, False
    task.config["shared_reward"] = True
    return Experiment(
        task=task,
        algorithm_config=algorithm.get_from_yaml(),
        model_config=MlpConfig.get_from_yaml(),
        seed=0,
        config=config,
        callbacks=list(callbacks),
    )


def mappo_multiwalker():
    return work.MULTIWALKER_STEPS / work.seconds(lambda: experiment(MappoConfig, work.MULTIWALKER_STEPS).run())


def maddpg_multiwalker():
    return work.MULTIWALKER_STEPS / work.seconds(lambda: experiment(MaddpgConfig, work.MULTIWALKER_STEPS).run())


class Deadline(Callback):
    """It finishes the batch in which its time runs out."""

    def on_setup(self):
        self.deadline = time.monotonic() + 60 * work.MINUTES

    def on_train_end(self, training_td, group):
        if time.monotonic() > self.deadline:
            raise TimeoutError


def multiwalker_score():
    run = experiment(MappoConfig, 3_000_000, [Deadline()])
    with contextlib.suppress(TimeoutError):
        run.run()

    def act(observations):
        seen = TensorDict({"observation": torch.as_tensor(np.stack(observations))}, [work.AGENTS])
        return run.policy(TensorDict({"walker": seen}))["walker", "action"].numpy()

    with torch.no_grad(), set_exploration_type(ExplorationType.DETERMINISTIC):
        return {"score": work.score(multiwalker_v9.parallel_env(), act), "steps": run.total_frames}


if __name__ == "__main__":
    work.serve(mappo_multiwalker, maddpg_multiwalker, multiwalker_score)
