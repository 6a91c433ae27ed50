"""Teams with random weights that strike deals, and the same teams as separate agents."""

import numpy as np
import torch
from gymnasium import spaces

from marl.deploy.agent import Agent
from marl.envs.spec import EnvSpec
from marl.policy.actor import Actor
from tests.helpers import make_config, negotiate, random_inputs

ACTIONS = {
    "discrete": spaces.Discrete(3),
    "continuous": spaces.Box(-2, 2, (2,)),
    "mixed": spaces.Dict({"go": spaces.Box(0, 1, (1,)), "turn": spaces.Discrete(3)}),
}
MASKED = spaces.Dict({"observation": spaces.Box(-3, 3, (3,)), "action_mask": spaces.MultiBinary(3)})


def dealers(agents=3, action="discrete", eagerness=0, **settings):
    """Each accepts most terms, but not all. Their `eagerness` is then added to the worth of any."""
    seen = MASKED if action == "discrete" else MASKED["observation"]
    config = make_config(**{"deals": True, "payments": 2, "hidden": 16, "topology": "full"} | settings)
    pairs = {f"agent_{seat}": (seen, ACTIONS[action]) for seat in range(agents)}
    actor = Actor(EnvSpec.of(pairs).read_by("mlp"), config)
    with torch.no_grad():
        for parameter in actor.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter) * parameter.requires_grad)
        judge = actor.network.dealer.judge
        output = negotiate(actor, random_inputs(actor, 100))
        margins = judge.margins(output.known, output.deal)
        judge.together.last.bias += eagerness - margins.view(-1, judge.groups).quantile(0.2, 0)
    return actor.eval()


def observations_for(actor, rng):
    def one():
        values = rng.uniform(-3, 3, 3).astype(np.float32)
        mask = (rng.random(3) < 0.8) | (np.arange(3) == rng.integers(3))
        is_masked = isinstance(actor.spec.observation_spaces[0], spaces.Dict)
        return {"observation": values, "action_mask": mask.astype(np.int8)} if is_masked else values

    return {agent: one() for agent in actor.spec.agents}


def apart(actor):
    return {name: Agent(actor, name) for name in actor.spec.agents}


def decide_apart(agents, observations, rewards=None, arrives=lambda turn, sender, listener: True, /, **keywords):
    offers = {
        name: agent.propose(observations[name], (rewards or {}).get(name), **keywords) for name, agent in agents.items()
    }
    for turn in range(next(iter(agents.values())).rounds):
        offers = {
            name: agent.revise({sender: offer for sender, offer in offers.items() if arrives(turn, sender, name)})
            for name, agent in agents.items()
        }
    return {name: agent.commit() for name, agent in agents.items()}
