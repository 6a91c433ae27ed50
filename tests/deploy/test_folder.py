"""An exported folder's agent says the same bytes as `load_agent`'s, and takes the same actions."""

import importlib.util
import json
import re

import numpy as np
import pettingzoo
import pytest
from gymnasium import spaces

import marl
from marl.cli import main
from marl.deploy.portable.plain_spaces import allowed_choices, flat_observation, native_action
from marl.envs.actions import mask_rows, to_flat
from marl.envs.spaces import describe, rebuild
from tests.deploy.test_agreement import Improvised
from tests.helpers import BRIEF, long, python

WITHOUT_THE_REST = """
import sys
sys.modules.update(dict.fromkeys(["marl", "torch", "gymnasium", "pettingzoo", "scipy", "onnx"]))
from agent import load
agent = load()
offer = agent.propose([0.25])
for _ in range(agent.rounds):
    agent.revise({})
print(offer.hex(), agent.commit().tolist())
"""


def exported(run, name, folder, *flags):
    assert main(["export", str(run.path), str(folder), "--agent", name, *flags]) == 0
    spec = importlib.util.spec_from_file_location("agent", folder / "agent.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def compare_in_play(run, env, name, light, steps=12):
    """The light agent plays in a team of the others, and an agent in torch shadows it. Returns its deals."""
    team = {each: marl.load_agent(run, each) for each in env.possible_agents}
    shadow = team[name]
    team[name] = light
    shadow.deterministic = light.deterministic
    rewards, deals, compared = {}, [], 0
    env.agents = []
    for step in range(steps):
        if not env.agents:
            observations, infos = env.reset(seed=step)
            for agent in (*team.values(), shadow):
                agent.reset()
        told = {each: (observations[each], rewards.get(each, 0), infos[each]) for each in env.agents}
        offers = {each: team[each].propose(*told[each]) for each in told}
        said = [(offers[name], shadow.propose(*told[name]))] if name in told else []
        for _ in range(light.rounds):
            heard, offers = offers, {each: team[each].revise(offers) for each in told}
            said += [(offers[name], shadow.revise(heard))] if name in told else []
        actions = {each: team[each].commit() for each in told}
        for ours, theirs in said:
            assert len(ours) == len(theirs) and (ours == theirs or light._role.bits == 32 or light.deal)
        if name in told:
            space, expected = env.action_space(name), shadow.commit()
            assert space.contains(actions[name]) and type(actions[name]) is type(expected)
            np.testing.assert_allclose(to_flat(space, actions[name]), to_flat(space, expected), atol=1e-4)
            assert (light.deal or {}).get("binds") == (shadow.deal or {}).get("binds")
            deals.append(light.deal)
            compared += 1
        observations, rewards, _, _, infos = env.step(actions)
    assert compared > 3
    return deals


def test_a_folder_runs_without_torch_or_marl_and_shares_a_team(train, tmp_path):
    run = train("marl/rendezvous-v0", **BRIEF, bits=4, eval_deterministic=False)
    module = exported(run, "agent_0", folder := tmp_path / "light")
    compare_in_play(run, pettingzoo.make("parallel", "marl/rendezvous-v0"), "agent_0", module.load())

    result = python("-c", WITHOUT_THE_REST, cwd=folder)
    assert result.stdout.split()[0] == marl.load_agent(run, "agent_0").propose(np.float32([0.25])).hex(), result.stderr
    readme = (folder / "README.md").read_text()
    assert f"{run.mean_return:.4g} per agent" in readme and "Box(" in readme and "agent.revise(" in readme
    assert str(tmp_path) not in readme + (folder / "agent.json").read_text()

    light = module.load()
    for observation, problem in (([1, 2], "2 values, not 1"), ([np.nan], "NaN"), ("x", "does not fit")):
        with pytest.raises(module.UsageError, match=problem):
            light.propose(observation)
    offer = light.propose([0.5])
    with pytest.raises(module.UsageError, match="is damaged"):
        light.revise({"agent_1": offer[:-1]})


def test_it_needs_an_agent_and_overwrites_nothing(train, tmp_path, capsys):
    run = train("marl/rendezvous-v0", **BRIEF)
    assert main(["export", str(run.path), str(tmp_path / "light")]) == 2
    assert main(["export", str(run.path), str(run.path), "--agent", "agent_0"]) == 2
    assert re.search("name it with --agent.*already in use", capsys.readouterr().err, re.DOTALL)


@pytest.mark.parametrize(
    ("env", "kwargs", "settings"),
    [
        long("marl/paths-v0", {"agents": 20, "steps": 6}, {"eval_deterministic": False, "bits": 8}),
        long("marl/assignment-v0", {"n_agents": 20}, {"rounds": 0}),
        long("marl/junction-v0", {"difficulty": "easy", "arrival_rate": 1}, {"memory": "gru", "talk_cost": 0.01}),
        long("marl/pollution-v0", {}, {"payments": 4, "steps": 4000, "copies": 250, "rollout_steps": 500, "epochs": 4}),
        long("marl/coins-v0", {}, {"deals": True, "talk_across_teams": True}),
    ],
)
def test_rounds_memory_claims_and_deals_are_as_in_torch(train, tmp_path, env, kwargs, settings):
    run = train(env, env_kwargs=kwargs, **BRIEF | settings)
    game = pettingzoo.make("parallel", env, **kwargs)
    name = game.possible_agents[0]
    deals = compare_in_play(run, game, name, exported(run, name, tmp_path / "light").load(), steps=30)
    if "payments" in settings:
        assert any(deal["binds"] for deal in deals) and len({deal["chair"] for deal in deals}) == 2
        json.dumps(deals)


@pytest.mark.long
def test_masks_newcomers_action_repeat_and_a_beta_are_as_in_torch(train, tmp_path):
    kwargs = {"number": 1, "turns": False, "comings": True, "masks": True}
    settings = {"action_repeat": 2, "distribution": "beta", "eval_deterministic": False, "history": 2, "teams": "one"}
    run = train(Improvised, env_kwargs=kwargs, **BRIEF, **settings)
    compare_in_play(run, Improvised(**kwargs), "b", exported(run, "b", tmp_path / "light").load(), steps=15)


LEAVES = [
    spaces.Box(-2, 3, (2, 2)),
    spaces.Box(0, 9, (3,), np.int32),
    spaces.Box(0, 1, ()),
    spaces.Discrete(3, start=-1),
    spaces.MultiDiscrete([[2, 3], [4, 2]], start=[[0, 1], [5, 0]]),
    spaces.MultiBinary(3),
]


@pytest.mark.parametrize("number", range(40))
def test_its_spaces_read_and_write_as_gymnasiums_do(number):
    rng = np.random.default_rng(number)

    def drawn(depth):
        kind = rng.integers(3) if depth else 0
        parts = [drawn(depth - 1) for _ in range(2 * bool(kind))]
        return [
            lambda _: LEAVES[rng.integers(len(LEAVES))],
            spaces.Tuple,
            lambda _: spaces.Dict(b=parts[0], a=parts[1]),
        ][kind](parts)

    space = rebuild(description := json.loads(json.dumps(describe(drawn(2), "a", is_action=True))))
    space.seed(number)
    member = space.sample()
    np.testing.assert_allclose(
        np.concatenate(list(flat_observation(description, member))), spaces.flatten(space, member)
    )
    flat = to_flat(space, member)
    action = native_action(description, iter(flat.tolist()))
    assert space.contains(action) and (to_flat(space, action) == flat).all()

    rows = [rng.random(len(row)) < 0.5 for row in mask_rows(space, None)]
    for mask in (None, np.concatenate(rows)) if len(rows) > 1 else (None,):
        assert [row.tolist() for row in allowed_choices(description, mask)] == [
            row.tolist() for row in mask_rows(space, mask)
        ]
