"""Environments as users have them. `Stage` asserts that every action it is sent is allowed."""

import mpe2  # noqa: F401
import numpy as np
import pettingzoo
import pytest
from gymnasium import spaces

import marl
from marl.nn import critics
from tests.envs.test_adapter import SPACES
from tests.helpers import ALGORITHMS, BRIEF, ON_MADDPG, long, rows, weights
from tests.stage import COMINGS_AND_GOINGS, Stage

pytestmark = ON_MADDPG

MPE = [name for name in pettingzoo.parallel_registry if name.startswith("mpe/")]


def assert_trained(run):
    last = rows(run)[-1]
    assert last["policy_updates"] > 0 and np.isfinite(list(last.values())).all() and weights(run).isfinite().all()


@pytest.mark.slow
@pytest.mark.parametrize("algo", ALGORITHMS)
@pytest.mark.parametrize("teams", ["one", "by-name"])
def test_agents_with_every_kind_of_space_together(train, algo, teams):
    actions = {f"{'ab'[index % 2]}_{name}": space for index, (name, space) in enumerate(SPACES.items())}
    cast = dict.fromkeys(actions, (0, 5, "truncated"))
    run = train(lambda: Stage(cast, actions), **BRIEF, algo=algo, teams=teams, target_noise=0.2)
    assert_trained(run)
    chosen = marl.load_policy(run).act(Stage(cast, actions).reset(0)[0], deterministic=False)
    assert all(space.contains(chosen[agent]) for agent, space in actions.items())


@pytest.mark.slow
@pytest.mark.parametrize("algo", ALGORITHMS)
@pytest.mark.parametrize(("masks", "action_repeat"), [("observation", 1), ("info", 2)])
def test_masks_hold_while_agents_come_and_go(train, algo, masks, action_repeat):
    run = train(
        lambda: Stage(COMINGS_AND_GOINGS, spaces.Discrete(6, start=3), masks),
        **BRIEF,
        algo=algo,
        action_repeat=action_repeat,
    )
    assert_trained(run)


@pytest.mark.parametrize("algo", ["ddpg", "maddpg"])
def test_a_critic_is_never_asked_about_a_masked_action(train, algo, monkeypatch):
    asked = []

    def watch(method):
        def watched(self, codes, features, actions, *rest, **options):
            asked.append((actions * ~features.masks.flatten(2)).abs().sum().item())
            return method(self, codes, features, actions, *rest, **options)

        return watched

    for kind in (critics.LocalHead, critics.CentralHead):
        for name in ("forward", "of_new_actions"):
            monkeypatch.setattr(kind, name, watch(getattr(kind, name)))
    train(lambda: Stage(COMINGS_AND_GOINGS, spaces.Discrete(6), "info"), **BRIEF, algo=algo)
    assert len(asked) > 50 and not any(asked)


@pytest.mark.slow
@pytest.mark.parametrize("algo", ALGORITHMS)
@pytest.mark.parametrize("topology", ["line", "nearest:2"])
def test_comings_and_goings_on_the_edges_of_one_step_batches(train, algo, topology):
    edges = {
        "fragments": True,
        "rollout_steps": 1,
        "update_every": 1,
        "n_step": 3,
        "steps": 50,
        "copies": 1,
        "warmup": 0,
    }
    assert_trained(
        train(
            lambda: Stage(COMINGS_AND_GOINGS),
            **BRIEF | edges,
            algo=algo,
            topology=topology,
            use_state=algo[0] == "m",
        )
    )


@pytest.mark.slow
@pytest.mark.parametrize("algo", ALGORITHMS)
def test_several_environments_take_turns_and_are_logged_apart(train, algo):
    casts = [{"cast": {"a": (0, length, "truncated")}} for length in (2, 4)]
    run = train(["tests.stage:Stage"] * 2, env_kwargs=casts, **BRIEF, algo=algo, log_every=10**6)
    labels, last = ["tests.stage:Stage#0", "tests.stage:Stage#1"], rows(run)[-1]
    turns = list({row["step"]: row["env"] for row in rows(run, "episodes")}.values())
    assert turns[:3] == [*labels, labels[0]]
    assert [last[f"{kind}_by_env/{label}"] for kind in ("return", "eval_return") for label in labels] == [
        30,
        100,
    ] * 2


@pytest.mark.slow
@pytest.mark.parametrize("algo", [long("maddpg"), "mappo"])
@pytest.mark.parametrize(
    ("env", "kwargs"),
    [(name, {"continuous_actions": number % 2 == 0}) for number, name in enumerate(MPE)]
    + [long(name, {"continuous_actions": number % 2 == 1}) for number, name in enumerate(MPE)]
    + [
        (name, {})
        for name in ("sisl/pursuit-v6", "butterfly/knights_archers_zombies-v11", "Pendulum-v1", "CartPole-v1")
    ],
    ids=str,
)
def test_library_environments_need_no_adapter(train, algo, env, kwargs, learning_unpaid):
    brief = BRIEF | {"steps": 50, "copies": 1, "eval_episodes": 1, "episode_limit": 25, "replay_size": 1000}
    assert_trained(train(env, env_kwargs=kwargs, **brief, algo=algo))


@pytest.mark.slow
@pytest.mark.parametrize("algo", ALGORITHMS)
@pytest.mark.parametrize("env", ["marl/bipedal-legs-v0", "envs/meet.py:make_env", "envs/doors.py:make_env"])
def test_the_legs_and_the_templates(train, algo, env):
    assert_trained(train(env, **BRIEF, algo=algo, episode_limit=20))


def test_mpe_gives_positions_and_state(train):
    assert_trained(train("mpe/simple_spread-v4", **BRIEF, topology="nearest:1", use_state=True))


def test_evaluation_plays_the_environments_named_for_it(train):
    casts = [{"cast": {"a": (0, length, "truncated")}} for length in (3, 2, 4)]
    stage = "tests.stage:Stage"
    run = train(stage, env_kwargs=casts[0], eval_env=[stage] * 2, eval_env_kwargs=casts[1:], **BRIEF)
    assert [rows(run)[-1][f"eval_return_by_env/{stage}#{index}"] for index in (0, 1)] == [30, 100]
    assert run.mean_return == 65


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"eval_env": "marl/relay-v0"}, "Cannot evaluate on marl/relay-v0.*agents"),
        ({"eval_env": "marl/recall-v0"}, r"actions for agent_0: Box.* against Discrete\(2\)"),
        ({"eval_env": "marl/rendezvous-v9"}, "see --eval-env.*Did you mean marl/rendezvous-v0"),
        ({"eval_env_kwargs": {"n_agents": 3}}, "needs --eval-env"),
    ],
)
def test_an_evaluation_that_cannot_work_is_refused_before_training(train, tmp_path, settings, complaint):
    with pytest.raises(marl.UsageError, match=complaint):
        train("marl/rendezvous-v0", **settings)
    assert not list(tmp_path.iterdir())
