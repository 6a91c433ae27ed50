import pytest

from marl.training.run import rehearse
from tests.helpers import ON_MADDPG, make_config

pytestmark = ON_MADDPG

GAME = "marl/rendezvous-v0"


@pytest.mark.parametrize(
    ("settings", "note"),
    [
        ({"distribution": "beta"}, "--distribution has no effect under maddpg"),
        ({"algo": "ppo", "pooled_critic": True}, "--pooled-critic has no effect under ppo"),
        ({"shaping_curve": [[0, 1]]}, "--shaping-curve has no effect without a --reward-floor"),
        ({"rounds": 0, "drop_rate": 0.5, "topology": "line"}, "--topology, --drop-rate have no effect with --rounds 0"),
        ({"burn_in": 3}, "--burn-in has no effect without --memory gru"),
        ({"algo": "ppo", "burn_in": 3}, "ppo does not use --burn-in"),
        ({"epsilon": 0.5}, "--epsilon has no effect on continuous actions"),
        ({"history": 0, "history_rewards": False}, "--no-history-rewards has no effect with --history 0"),
        ({"env": "CartPole-v1", "agent_ids": True}, "--agent-ids has no effect with one agent"),
        ({"env_agents": "one"}, "--env-agents has no effect on an environment that lists its own agents"),
        ({"copies": 100, "steps": 50}, "One step of all 100 copies takes more than the budget"),
        (
            {
                "algo": "mappo",
                "distribution": "beta",
                "pooled_critic": True,
                "reward_floor": -1,
                "shaping_curve": [[0, 1]],
            },
            "",
        ),
        ({"algo": "ppo"}, ""),
        ({"env": "marl/relay-v0"}, ""),
    ],
)
def test_a_setting_that_can_have_no_effect_gets_one_note(settings, note):
    _, notes = rehearse(make_config(**{"env": GAME} | settings))
    assert len(notes) == bool(note) and note in "".join(notes)


def test_a_stock_walker_task_points_to_the_simulator_and_its_presets():
    _, (note,) = rehearse(make_config("sisl/multiwalker-v10"))
    assert "--env marl/multiwalker-v0" in note and "marl.experiments.walker_ddpg" in note
    assert not rehearse(make_config("marl/multiwalker-v0"))[1]
