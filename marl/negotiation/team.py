"""The policy of every agent in an environment, as one module."""

import numpy as np
import torch
from torch import nn

from marl.config.settings import PolicyConfig
from marl.envs.spec import EnvSpec
from marl.negotiation.exchange import Deal, Draws, Exchange
from marl.negotiation.history import View
from marl.negotiation.roster import Roster
from marl.negotiation.senses import Senses


class TeamPolicy(nn.Module):
    """`senses` holds only statistics, which critics and target networks share. `exchange` holds the weights."""

    def __init__(self, spec: EnvSpec, config: PolicyConfig) -> None:
        super().__init__()
        self.spec, self.config = spec, config
        self.roster = Roster(spec, config)
        self.senses = Senses(spec, config, self.roster)
        self.exchange = Exchange(spec, config, self.roster, self.senses.size)

    @property
    def device(self) -> torch.device:
        return self.exchange.encoder.weight.device

    def forward(self, view: View, draws: Draws) -> Deal:
        return self.exchange(self.senses(view), view, draws)

    def weights(self) -> dict[str, np.ndarray]:
        """A snapshot that can cross to another process."""
        return {name: tensor.cpu().numpy().copy() for name, tensor in self.state_dict().items()}

    def load_weights(self, weights: dict[str, np.ndarray]) -> None:
        for name, tensor in self.state_dict().items():
            tensor.copy_(torch.from_numpy(weights[name]))
