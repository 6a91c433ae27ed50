"""Machin's side of compare.py."""

import copy

import torch
import work
from machin.frame.algorithms import MADDPG
from torch import nn


def layers(inputs, outputs):
    sizes = [(inputs, work.WIDTH), (work.WIDTH, work.WIDTH)]
    hidden = [layer for size in sizes for layer in (nn.Linear(*size), nn.ReLU())]
    return nn.Sequential(*hidden, nn.Linear(work.WIDTH, outputs))


class Actor(nn.Module):
    def __init__(self):
        super().__init__()
        self.input_device = self.output_device = "cpu"
        self.layers = layers(work.OBSERVATION, work.ACTION)

    def forward(self, state):
        return self.layers(state).tanh()


class Critic(nn.Module):
    def __init__(self):
        super().__init__()
        self.input_device = self.output_device = "cpu"
        self.layers = layers(work.AGENTS * (work.OBSERVATION + work.ACTION), 1)

    def forward(self, state, action):
        return self.layers(torch.cat([state, action], 1))


def transition():
    return {
        "state": {"state": torch.randn(1, work.OBSERVATION)},
        "action": {"action": torch.rand(1, work.ACTION)},
        "next_state": {"state": torch.randn(1, work.OBSERVATION)},
        "reward": torch.randn(()).item(),
        "terminal": False,
    }


def maddpg_update():
    return max(updates_a_second(use_jit) for use_jit in (True, False))


def updates_a_second(use_jit):
    actors, critics = ([kind() for _ in range(work.AGENTS)] for kind in (Actor, Critic))
    networks = actors, copy.deepcopy(actors), critics, copy.deepcopy(critics)
    maddpg = MADDPG(*networks, torch.optim.Adam, nn.MSELoss(), batch_size=work.BATCH, pool_size=1, use_jit=use_jit)
    maddpg.store_episodes([[transition() for _ in range(work.REPLAY)] for _ in range(work.AGENTS)])

    def update(count):
        for number in range(count):
            maddpg.update(update_policy=number % 2, update_target=number % 2)

    return work.updates_a_second(update)


if __name__ == "__main__":
    work.serve(maddpg_update)
