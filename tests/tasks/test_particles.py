"""The batched particle environments, against mpe2 itself."""

import mpe2  # noqa: F401
import numpy as np
import pettingzoo
import pytest

import marl
from marl.envs.batched import BatchOptions
from marl.envs.registry import build

STOCK = {"spread": "spread-v4", "tag": "tag-v4", "reference": "reference-v3", "speaker-listener": "speaker_listener-v4"}
VARIANTS = [
    *((name, {}) for name in STOCK),
    ("spread", {"N": 1}),
    ("spread", {"N": 6, "local_ratio": 0.2, "max_cycles": 40}),
    ("tag", {"num_good": 3, "num_adversaries": 6, "num_obstacles": 4, "max_cycles": 60}),
    ("tag", {"num_adversaries": 1, "num_obstacles": 0}),
    ("reference", {"local_ratio": 0.9}),
]


def set_out_like(ours, world):
    ours.places[0] = [entity.state.p_pos for entity in world.entities]
    for seat, agent in enumerate(world.agents):
        if (goal := getattr(agent, "_goal_b", None)) is not None:
            ours.goals[0, seat] = world.landmarks.index(goal)
    return ours._observation(ours.everyone)


def assert_sees_the_same(seen, stock, observations):
    for seat, agent in enumerate(stock.possible_agents):
        padding = seen.leaves[0].shape[2] - len(observations[agent])
        np.testing.assert_allclose(seen.leaves[0][0, seat], np.pad(observations[agent], (0, padding)), atol=1e-5)
    np.testing.assert_allclose(seen.global_state[0], stock.state(), atol=1e-5)


@pytest.mark.parametrize("continuous", [False, True])
@pytest.mark.parametrize(("name", "kwargs"), VARIANTS)
def test_whole_episodes_match_mpe2_step_for_step(name, kwargs, continuous):
    kwargs = {**kwargs, "continuous_actions": continuous}
    stock = pettingzoo.make("parallel", f"mpe/simple_{STOCK[name]}", **kwargs)
    ours = build(f"marl/{name}-v0", kwargs, BatchOptions(state=True))
    agents = stock.possible_agents
    assert ours.spec.agents == agents
    assert ours.spec.action_spaces == [stock.action_space(agent) for agent in agents]
    assert ours.spec.observation_spaces == [stock.observation_space(agent) for agent in agents]
    for seat, agent in enumerate(agents):
        stock.action_space(agent).seed(seat)

    rewards_seen = set()
    for seed in range(3):
        observations, _ = stock.reset(seed=seed)
        ours.begin(ours.everyone)
        assert_sees_the_same(set_out_like(ours, stock.unwrapped.world), stock, observations)
        while stock.agents:
            if stock.unwrapped.steps % 5 == 0:  # held, so that agents reach their top speed and stray
                actions = {agent: stock.action_space(agent).sample() for agent in agents}
            flat = np.zeros((1, len(agents), ours.spec.layout.flat_width), np.float32)
            for seat, action in enumerate(actions.values()):
                flat[0, seat, : np.size(action)] = action
            observations, rewards, terminated, truncated, _ = stock.step(actions)
            step = ours.advance(ours.everyone, flat)
            assert_sees_the_same(step.observation, stock, observations)
            assert step.rewards[0] == pytest.approx(list(rewards.values()), abs=1e-4)
            assert step.terminated[0].tolist() == list(terminated.values())
            assert step.truncated[0].tolist() == list(truncated.values())
            rewards_seen.update(rewards.values())
    if kwargs.get("num_good"):  # so catches and straying were compared too
        assert 10 in rewards_seen and any(-10 < reward < -1 for reward in rewards_seen)


@pytest.mark.parametrize(("name", "reach"), [("spread", 1), ("tag", 0.9), ("reference", 1)])
def test_discs_and_goals_start_uniformly(name, reach):
    env = marl.make_batched(f"marl/{name}-v0", 4000)
    env.reset()
    for places, limit in ((env.places[:, : env.agent_count], 1), (env.places[:, env.agent_count :], reach)):
        assert np.quantile(places, [0, 0.25, 0.5, 0.75, 1]) == pytest.approx(np.linspace(-limit, limit, 5), abs=0.03)
    if name == "reference":
        assert np.bincount(env.goals @ [3, 1]) / 4000 == pytest.approx(np.full(9, 1 / 9), abs=0.02)
