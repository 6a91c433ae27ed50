import json

import minari
import numpy as np
import pytest
import torch
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer

import marl
from marl.envs.actions import ActionLayout
from tests.helpers import BRIEF, ROOT, long, make_team, rows, weights

LOCK, TEACHER = f"{ROOT}/envs/lock.py:Lock", f"{ROOT}/envs/lock.py:teacher"
RENDEZVOUS = "marl/rendezvous-v0"


def result_of(run):
    return json.loads((run.path / "result.json").read_text())


def mean_of_both(agent, observation, observations):
    return np.mean(list(observations.values()), 0)


def half_right(agent, observation):
    """The best that one can do in silence. Talk can do better."""
    return (observation + 0.5) / 2


def test_the_loss_is_a_squared_error_and_a_cross_entropy():
    head = make_team(1, spaces.Tuple([spaces.Box(-1, 1, (1,)), spaces.Discrete(3)])).head
    masks = torch.tensor([[[[True, True, False]]]])
    labels = head.softened(np.float32([[[1, 0, 1, 0]]]), masks)
    np.testing.assert_allclose(labels, [[[0.98, 0.01, 0.99, 0]]], atol=1e-6)
    loss = head.imitation_loss(torch.tensor([[[np.arctanh(0.5), 0, np.log(3), 9]]]).float(), masks, labels)
    assert loss.item() == pytest.approx(0.48**2 - 0.01 * np.log(0.25) - 0.99 * np.log(0.75), rel=1e-5)


def test_encoding_undoes_flattening():
    unlike = [spaces.Dict(a=spaces.Discrete(3, start=2), b=spaces.Box(2, 6, (2,))), spaces.MultiDiscrete([400, 2, 2])]
    for may_pack in (False, True):
        layout = ActionLayout(unlike, may_pack)
        flat = layout.at_random(np.tile(layout.exists, (9, 1, 1, 1)), np.random.default_rng(0))
        np.testing.assert_allclose(layout.to_flat(layout.to_encoded(flat)), flat, atol=1e-6)


@pytest.mark.parametrize(
    ("settings", "opens"),
    [
        ({"imitate": TEACHER}, True),
        long({"imitate": TEACHER, "drop_rate": 1}, False),
        long({"imitate": TEACHER, "algo": "maddpg"}, True),
        long({"imitate": TEACHER, "memory": "gru"}, True),
        long({"steps": 40_000}, False),
    ],
)
def test_agents_learn_to_say_what_only_the_teacher_saw(train, seed, settings, opens):
    run = train(LOCK, **{"steps": 2000} | settings)
    assert run.mean_return > 0.9 if opens else run.mean_return < 0.05
    if "imitate" in settings:
        assert result_of(run)["teacher"]["mean_return"] == 1 and rows(run, "evaluations")[0]["step"] == 0


@pytest.mark.parametrize("algo", ["mappo", "maddpg", "masac"])
@pytest.mark.long
def test_reward_takes_it_past_a_mediocre_teacher_without_a_fall(train, seed, algo):
    run = train(RENDEZVOUS, algo=algo, imitate=half_right, steps=30_000 if algo == "mappo" else 15_000)
    teacher = result_of(run)["teacher"]["mean_return"]
    scores = [row["mean_return"] for row in rows(run, "evaluations")]
    assert scores[0] == pytest.approx(teacher, rel=0.25) and min(scores) > 1.25 * scores[0]
    assert run.mean_return > teacher / 2


@pytest.mark.long
def test_a_run_teaches_by_being_asked_or_by_its_episodes(train):
    teacher = train(RENDEZVOUS, imitate=mean_of_both, steps=0, eval_episodes=100)
    assert teacher.steps == 0 and teacher.mean_return > -0.05
    for who, took_steps in ((teacher.path / "episodes", False), (teacher, True)):
        pupil = train(RENDEZVOUS, imitate=who, steps=1 if took_steps else 0, hidden=32, rounds=1)
        facts = result_of(pupil)["teacher"]
        assert pupil.mean_return > -0.08 and facts["mean_return"] > -0.05 and bool(facts["steps"]) == took_steps
    assert marl.resume(pupil.path.with_name("run1"), steps=100, quiet=True).steps >= 100


def test_a_resumed_run_needs_its_teacher_no_more(train, tmp_path):
    class Interrupting(marl.Callback):
        def on_update_end(self, training, metrics):
            if training.steps >= 120:
                raise KeyboardInterrupt

    settings = BRIEF | {"steps": 400, "imitate": lambda agent, observation: observation}
    whole = train(RENDEZVOUS, **settings)
    with pytest.raises(KeyboardInterrupt):
        train(RENDEZVOUS, **settings, callbacks=[Interrupting()])
    resumed = marl.resume(tmp_path / "run1", quiet=True)
    assert (
        torch.equal(weights(whole), weights(resumed)) and result_of(resumed)["teacher"] == result_of(whole)["teacher"]
    )


@pytest.fixture
def dataset(tmp_path, monkeypatch):
    """Makes one of a controller that balances CartPole, from states that are only drawn. `spoil` changes episode 2."""
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))

    def make(spoil=lambda episode: None, size=4):
        episodes = []
        for seen in np.random.default_rng(0).normal(0, 0.2, (4, 301, size)).astype(np.float32):
            last = np.arange(300) == 299
            actions = (seen[:-1] @ [0.1, 0.5, 10, 2][:size] > 0).astype(np.int64)
            episodes.append(
                {
                    "observations": seen,
                    "actions": actions,
                    "rewards": np.ones(300),
                    "terminations": last,
                    "truncations": last,
                }
            )
        spoil(episodes[2])
        shapes = {"observation_space": spaces.Box(-9, 9, (size,)), "action_space": spaces.Discrete(2)}
        minari.create_dataset_from_buffers("pole/drawn-v0", [EpisodeBuffer(**each) for each in episodes], **shapes)
        return "pole/drawn-v0"

    return make


def test_a_runs_own_episodes_teach(train):
    teacher = train(RENDEZVOUS, **BRIEF)
    pupil = train(RENDEZVOUS, **BRIEF | {"steps": 0}, imitate=teacher.path / "episodes")
    assert pupil.steps == 0 and result_of(pupil)["teacher"]["episodes"] > 4


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_minari_dataset_alone_gives_a_policy(train, dataset, tmp_path):
    run = train("CartPole-v1", imitate=dataset(), steps=0, eval_episodes=3)
    assert run.mean_return > 450 and result_of(run)["teacher"] == {"mean_return": 300, "episodes": 4, "steps": 0}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("how", "words"),
    [
        ({"size": 3}, r"observations of episode \d.*3 values, not 4"),
        (
            {"spoil": lambda own: own["actions"].put(7, 2)},
            "actions of episode 2 .*step 7 has 2, which is not in Discrete",
        ),
        ({"spoil": lambda own: own["observations"][9].fill(np.nan)}, "observations of episode 2 .*step 9 has a NaN"),
        ({"spoil": lambda own: own["rewards"].fill(np.inf)}, "rewards of episode 2"),
    ],
)
def test_data_that_does_not_fit_is_refused_with_the_episode_and_the_field(train, dataset, tmp_path, how, words):
    with pytest.raises(marl.UsageError, match=words):
        train("CartPole-v1", imitate=tmp_path / "minari" / dataset(**how), **BRIEF)
    assert not (tmp_path / "run0/config.toml").exists()


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"imitate": "nobody"}, "must be file.py:function, a run"),
        ({"imitate": "pole/absent-v0"}, "minari download pole/absent-v0"),
        ({"imitate": lambda agent, observation: [1, 2]}, r"teacher's function gave \[1, 2\] for agent_0"),
        ({"imitate": half_right, "deals": True}, "cannot be used with --deals"),
        ({"steps": 0}, "or else 0 with --imitate"),
    ],
)
def test_what_cannot_teach_is_refused(train, dataset, settings, words):
    with pytest.raises(marl.UsageError, match=words):
        train(RENDEZVOUS, **BRIEF | settings)
