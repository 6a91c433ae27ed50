"""How a negotiation step's time and memory grow with agents on a line, and with rounds. Run it on an idle machine.

python experiments/scaling.py
"""

import statistics
import time

import numpy as np
import torch
from torch.profiler import profile

from marl.policy.actor import Actor
from marl.policy.inputs import ActorInput
from marl.policy.step import Percept
from marl.rollout.exploration import Player, Playing
from marl.training.configuring import build_config
from marl.training.environments import common_spec
from marl.training.hardware import using_threads

COPIES, REPEATS = 8, 200


class Decision:
    def __init__(self, agents, rounds):
        config = build_config({"env": "marl/relay-v0", "env_kwargs": {"n_agents": agents}, "rounds": rounds})
        self.actor = Actor(common_spec(config), config)
        self.inputs = ActorInput.blank(self.actor.spec, COPIES, config.history).to("cpu")
        self.inputs.alive[:] = True
        self.player = Player(Playing(self.actor, np.random.default_rng(0)))
        self.carry = self.player.step.start(COPIES)
        self.percept = Percept(self.inputs, torch.zeros(self.inputs.alive.shape), ~self.inputs.alive)

    def milliseconds(self):
        start = time.perf_counter()
        self.player(self.carry, self.percept)
        return 1000 * (time.perf_counter() - start)

    @torch.no_grad()
    def megabytes(self):
        """Every tensor that a step makes, which bounds its peak."""
        noise = self.actor.draw_noise(COPIES, np.random.default_rng(0))
        with profile(profile_memory=True) as profiler:
            self.actor(self.inputs, {}, noise)
        return sum(max(event.self_cpu_memory_usage, 0) for event in profiler.events()) / 1e6


if __name__ == "__main__":
    with using_threads(1):
        for agents in (10, 100, 1000):
            for rounds in (1, 2, 4, 8):
                step = Decision(agents, rounds)
                took = statistics.median(step.milliseconds() for _ in range(REPEATS))
                print(f"{agents} agents, {rounds} rounds: {took:.2f} ms, {step.megabytes():.2f} MB", flush=True)
