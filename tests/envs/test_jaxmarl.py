"""Against JaxMARL itself. It takes a minute to install and to compile, so only `make long` runs these."""

import json
import sys

import numpy as np
import pytest

import marl
from marl.envs.jaxmarl import JaxMarl
from tests.helpers import BRIEF

pytestmark = pytest.mark.long
SMAX = ("jaxmarl/HeuristicEnemySMAX", {"scenario": "3m"})


def test_a_copy_plays_what_a_plain_loop_does_while_another_is_reset(capfd):
    streams = sys.stdout, sys.stderr
    ours = JaxMarl("MPE_simple_spread_v3")
    assert (sys.stdout, sys.stderr) == streams and capfd.readouterr().out == ""
    import jax
    import jaxmarl

    stock = jaxmarl.make("MPE_simple_spread_v3")
    ours.setup(3)
    seen, _ = ours.reset(np.arange(3), np.array([5, 6, 7]))
    key, now = jax.random.split(jax.random.PRNGKey(6))
    expected, state = stock.reset(now)
    rng = np.random.default_rng(0)
    for step in range(26):
        if step == 9:
            seen, _ = ours.reset(np.array([2]), np.array([8]))
        assert seen["agent_2"][1] == pytest.approx(np.asarray(expected["agent_2"]), abs=1e-4)
        actions = {agent: rng.integers(5, size=3) for agent in stock.agents}
        seen, rewards, terminated, truncated, _ = ours.step(actions)
        expected, state, paid, dones, _ = stock.step_env(key, state, {agent: own[1] for agent, own in actions.items()})
        assert rewards["agent_0"][1] == pytest.approx(float(paid["agent_0"]), abs=1e-4)
        assert truncated[1] == dones["__all__"]
    assert truncated.tolist() == [True, True, False] and not terminated.any()


@pytest.mark.parametrize("fights", [True, False])
def test_smax_has_masks_and_reports_who_won(fights):
    """The enemy holds its fire, so allies win if they shoot, and otherwise run out of time."""
    kwargs = SMAX[1] | {"enemy_shoots": False, "walls_cause_death": False}
    with marl.make_batched(SMAX[0], env_kwargs=kwargs) as env:
        step = env.reset()
        assert not step.action_masks[0, :, 0, 5:].any()  # nobody starts in range
        seen = env.begin(env.everyone)
        while seen.alive.any():
            last_allowed = 7 - seen.masks[:, :, 0, ::-1].argmax(-1, keepdims=True)
            step = env.advance(env.everyone, (last_allowed if fights else 0 * last_allowed + 4).astype(np.float32))
            seen = step.observation
        assert env.infos(0)["ally_0"]["won"] == fights
        assert (step.terminated.all(), step.truncated.all()) == (fights, not fights)


def test_smax_trains_with_its_world_state(train):
    run = train(SMAX[0], env_kwargs=SMAX[1], use_state=True, **BRIEF)
    (report,) = json.loads((run.path / "result.json").read_text())["reports"]
    assert report["episodes"] == 2 and "won" in json.dumps(report)


@pytest.mark.parametrize(
    ("name", "kwargs", "words"),
    [("hanabbi", {}, "Did you mean hanabi"), ("SMAX", {"scenario": "9z"}, "Cannot make jaxmarl/SMAX: KeyError")],
)
def test_mistakes_are_named(name, kwargs, words):
    with pytest.raises(marl.UsageError, match=words):
        marl.make_batched(f"jaxmarl/{name}", env_kwargs=kwargs)
