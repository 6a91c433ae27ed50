import functools
import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces

from marl.algorithms.ppo_batches import PPOMinibatch
from marl.envs.spec import EnvSpec
from marl.policy.actor import Actor
from marl.policy.inputs import ActorInput
from marl.rollout.collector import Collector, CollectRequest
from marl.rollout.exploration import Playing
from marl.rollout.host import EpisodeStatistics, HostArena
from marl.rollout.pool import LocalPool
from marl.runs import checkpoints
from marl.training.configuring import algorithm_of, build_config, exploration_of
from marl.training.environments import common_spec
from marl.viz.camera import Filming

ROOT = Path(__file__).parent.parent
ALGORITHMS = ["ddpg", "maddpg", "ppo", "mappo"]
# Just enough of a run for every part of either family to do its work.
BRIEF = {
    "steps": 120,
    "copies": 2,
    "warmup": 30,
    "batch_size": 16,
    "rollout_steps": 40,
    "epochs": 1,
    "eval_episodes": 2,
    "eval_every": 10**6,
    "hidden": 16,
    "critic_hidden": 16,
}
UNLESS_GIVEN = {}  # settings of a test's configs and runs, which the fixture `maddpg_unless_named` fills in
ON_MADDPG = pytest.mark.usefixtures("maddpg_unless_named")


def long(*values):
    """Parameters that only `make long` runs."""
    return pytest.param(*values, marks=pytest.mark.long)


def make_config(env="unused", **settings):
    return build_config({"env": env, **UNLESS_GIVEN, **settings})


def make_team(agents=4, action=None, **settings):
    """A policy for agents that see three numbers, with weights large enough for every path to matter."""
    names = [f"agent_{i}" for i in range(agents)] if isinstance(agents, int) else agents
    pair = (spaces.Box(-1, 1, (3,)), action or spaces.Box(-1, 1, (2,)))
    positions = int(str(settings.get("topology")).startswith("nearest") or "range" in settings)
    config, spec = make_config(**settings), EnvSpec.of(dict.fromkeys(names, pair), position_size=positions)
    team = Actor(spec.read_by("own" if config.has_own_encoder else config.encoder), config)
    with torch.no_grad():
        for parameter in team.parameters():
            parameter.add_(0.05 * torch.randn_like(parameter))
    return team


def random_inputs(team, copies=5, seed=0):
    """Everyone is alive. Agent i stands at i squared, so its nearest neighbour is i - 1."""
    rng, spec = np.random.default_rng(seed), team.spec
    inputs = ActorInput.blank(spec, copies, team.config.history)
    for values in (*inputs.leaves, *inputs.history.leaves, inputs.history.actions, inputs.history.rewards):
        values[:] = rng.normal(size=values.shape)
    inputs.history.filled[:] = inputs.alive[:] = inputs.continues[:] = True
    inputs.masks[:] = spec.layout.exists
    inputs.positions[:] = np.arange(len(spec.agents))[:, None] ** 2
    return inputs.to("cpu")


def negotiate(team, inputs, seed=0, deterministic=True):
    rows = len(inputs.alive)
    return team(inputs, team.initial_state(rows), team.draw_noise(rows, np.random.default_rng(seed), deterministic))[0]


class Rig:
    """An actor, a collector and an algorithm in this process, as a run would make them."""

    def __init__(self, env, **settings):
        self.config = make_config(env, **settings)
        self.spec = common_spec(self.config)
        self.actor = Actor(self.spec, self.config)
        self.pool = LocalPool(self.spec, self.config, functools.partial(exploration_of, self.config))

    @functools.cached_property
    def algorithm(self):
        return algorithm_of(self.config)(self.actor, self.config)

    def collect(self, steps=1, whole_episodes=True, **request):
        """In numpy, in which most checks are easier to write."""
        rollout = self.pool.collect(self.actor.weights(), CollectRequest(steps, whole_episodes, **request))
        return replace(rollout, trajectory=rollout.trajectory.numpy(), next_inputs=rollout.next_inputs.numpy())


def greedy_collector(actor, env, filming=None):
    playing = Playing(actor, np.random.default_rng(0))
    return Collector(HostArena(EpisodeStatistics(env, actor, filming or Filming()), playing), playing)


def sampled(head, commit, masks, rng=None):
    return head.sample(commit, masks, head.draw(len(commit), rng or np.random.default_rng(0)).to("cpu"))


def minibatch_of(batch, sequences):
    """What PPO's losses are given for those [sequence, step] rows."""
    return PPOMinibatch(batch, sequences, is_padded=False).micro_batch(slice(None))[0]


def rows(run, name="metrics"):
    return [json.loads(line) for line in (Path(run) / f"{name}.jsonl").read_text().splitlines()]


def saved(run, name="latest"):
    return checkpoints.load_named(Path(run), name, None, on_damage=pytest.fail)


def weights(run, name="latest"):
    return torch.cat([tensor.flatten().double() for tensor in saved(run, name)["state"]["policy"].values()])


def set_by_hand(run, deterministic=True, **biases):
    """Sets the last layers whose names end so, in its latest checkpoint, so that only their biases count."""
    checkpoint = saved(run)
    state = checkpoint["state"]["policy"]
    for ending, values in biases.items():
        (name,) = [name for name in state if name.endswith(f"{ending}.last.bias")]
        state[name] = torch.tensor(values).flatten().float()
        state[name.replace("bias", "weight")] = 0 * state[name.replace("bias", "weight")]
    facts = {key: each for key, each in checkpoint.items() if key not in ("state", "path", "format_version")}
    checkpoints.save(run.path, checkpoint["path"].stem, facts | {"deterministic": deterministic}, checkpoint["state"])
    return run


def assert_same(first, second):
    first.map(np.testing.assert_array_equal, second)


def python(*arguments, cwd=ROOT):
    return subprocess.run([sys.executable, *map(str, arguments)], cwd=cwd, capture_output=True, text=True, timeout=300)
