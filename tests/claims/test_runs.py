"""Training with claims, and what is refused."""

import json

import numpy as np
import pettingzoo
import pytest
from gymnasium import spaces
from PIL import Image
from torch import nn

import marl
from marl import UsageError
from marl.algorithms.advantages import with_contenders
from marl.cli import main
from tests.claims.scenes import Scramble, apart, as_a_team
from tests.helpers import ROOT, long, rows, saved, weights

GAME = "marl/assignment-v0"
SHORT = {"steps": 48, "copies": 2, "rollout_steps": 24, "minibatches": 2, "eval_episodes": 2, "eval_every": 10**6}
SHORT |= {"hidden": 8, "critic_hidden": 16}


def share_of_the_best(run, **options):
    result = marl.evaluate(run, episodes=150, **options)
    assert result["clashes"] == 0
    return result["mean_return"] / result["info"]["best"]["final"]


@pytest.mark.usefixtures("seed")
def test_assignment_comes_near_the_best_with_more_agents_options_and_rounds_than_it_trained_on(train):
    run = train(GAME, steps=8000, eval_episodes=20, eval_every=10**6)
    share = share_of_the_best(run)
    assert share > 0.95 and share_of_the_best(run, env_kwargs={"n_agents": 14}) > 0.94
    assert share_of_the_best(run, rounds=16) > share - 0.02

    env = pettingzoo.make("parallel", GAME, n_agents=3, jobs=11)
    observations, _ = env.reset(seed=0)
    actions = marl.load_policy(run, agents=env.agents).act(observations)
    agents = {name: marl.load_agent(run, name, agents=env.agents) for name in env.agents}
    offers = {name: agent.propose(observations[name]) for name, agent in agents.items()}
    for _ in range(agents["agent_0"].rounds):
        offers = {name: agent.revise(offers) for name, agent in agents.items()}
    assert {name: agent.commit() for name, agent in agents.items()} == actions and len(set(actions.values())) == 3


def test_the_rule_alone_does_not(train):
    assert share_of_the_best(train(GAME, **SHORT | {"steps": 2, "policy_lr": 1e-9}), deterministic=False) < 0.7


@pytest.mark.parametrize("generosity", [1, 3])
@pytest.mark.usefixtures("seed")
@pytest.mark.long
def test_the_one_that_loses_least_yields_unless_each_counts_the_other_for_more_than_itself(
    train, monkeypatch, generosity
):
    def shared(advantages, *rest):
        return advantages.lerp(with_contenders(advantages, *rest), generosity)

    monkeypatch.setattr("marl.algorithms.ppo.with_contenders", shared)
    run = train(GAME, env_kwargs={"n_agents": 2, "jobs": 1}, steps=15_000, rounds=0, eval_every=10**6, eval_episodes=9)
    result = marl.evaluate(run, episodes=1000)
    gained = (result["mean_return"] - 1 / 4) / (result["info"]["best"]["final"] - 1 / 4)  # over a toss for the job
    assert gained > 0.9 if generosity == 1 else gained < 0.6


class Embedding(nn.Linear):
    def __init__(self, space, outputs):
        assert list(space) == ["more"]
        super().__init__(3, outputs)

    def forward(self, observations):
        return super().forward(observations["more"])


class Thrift(marl.nn.Mechanism):
    choices = {"rest": 2}  # noqa: RUF012

    def apply(self, chosen, actions, masks):
        return actions.flip(-1), {"rest": chosen["rest"][..., 1]}


@pytest.mark.parametrize(
    "settings",
    [
        {"algo": "ppo", "history": 2, "memory": "gru", "drop_rate": 0.2, "channel_noise": 0.1, "workers": 1},
        {"memory": "attention", "batch_size": 16, "share_parameters": False, "rounds": 0},
        {"encoder": Embedding, "mechanism": Thrift},
    ],
    ids=["radio", "attention", "own parts"],
)
def test_unlike_agents_that_come_and_go_train_and_ppo_reruns_them_exactly(train, capsys, settings):
    def make():
        return Scramble(1, agents=4, unlike=True, more=True)

    run = train(make, **SHORT, **settings)
    own = {role: settings[role] for role in settings.keys() & {"encoder", "mechanism"}}
    assert max(row["ratio_error"] for row in rows(run)) < 1e-4 and "slower" not in capsys.readouterr().err
    env = make()
    team = as_a_team(env, marl.load_policy(run, drop_rate=0, channel_noise=0, **own), deterministic=True)
    agents = {name: marl.load_agent(run, name, **own) for name in env.possible_agents}
    for agent in agents.values():
        agent.deterministic = True
    assert apart(env, agents) == team and env.clashes == 0


@pytest.mark.parametrize("env", [GAME, long("marl/paths-v0")])
def test_a_run_resumes_exactly(train, env):
    settings = SHORT | {"lr_schedule": "constant", "entropy_schedule": "constant"}
    settings["env_kwargs"] = {} if env == GAME else {"agents": 6, "steps": 30}
    unbroken = train(env, **settings | {"steps": 96})
    assert weights(marl.resume(train(env, **settings), steps=96)).equal(weights(unbroken))


@pytest.mark.charts
def test_the_analysis_the_report_and_the_strip_show_contests(train, capsys):
    run = train(GAME, **SHORT, env_kwargs={"n_agents": 3, "jobs": 1}, gifs=True)
    result = marl.analyse(run, episodes=60)
    yields = np.array(result["contests"]["yields"])
    assert yields.sum() == pytest.approx(result["contests"]["yield_rate"] * 3 * 60) and not yields.diagonal().any()
    assert yields.sum() > 0 and "most contests won" in (run.path / "report.html").read_text()
    assert (run.path / "analysis/contests.png").is_file() and result["by_loss"][-1]["change"] < 0
    assert main(["watch", str(run.path), "--episodes", "3"]) == 0 and main(["eval", str(run.path)]) == 0
    assert "0 an episode" in capsys.readouterr().out
    for path in run.path.glob("watch/*.gif"):
        (trace,) = json.loads(path.with_suffix(".json").read_text())["steps"]
        with Image.open(path) as gif:
            gif.seek(1)
            red, green, _ = np.asarray(gif.convert("RGB"))[-16:].astype(int).transpose(2, 0, 1)
        assert (red - green > 80).any() == any(own["yielded_to"] for own in trace.values())


def test_the_template_never_clashes_and_its_yard_alone_does(train):
    settings = SHORT | {"algo": "mappo", "env_kwargs": {"lorries": 4, "docks": 3}}
    runs = [train(f"{ROOT}/envs/docks.py:{name}", **settings) for name in ("make_env", "Yard")]
    clashed = [marl.evaluate(run, episodes=3, deterministic=False)["info"]["clashed"]["mean"] for run in runs]
    assert clashed[0] == 0 < clashed[1]


def test_an_environment_never_meets_a_clash_not_even_while_it_is_probed_with_random_steps(train):
    moves = []

    class Strict(Scramble):
        def step(self, actions):
            result = super().step(actions)
            moves.append(sum(action != 0 for action in actions.values()))
            assert not self.clashes
            return result

    train(lambda: Strict(4, agents=6), **SHORT)
    assert sum(moves[:10]) > 0


def test_the_junctions_cars_never_crash_under_way_if_they_claim_their_cells(train):
    kwargs = {"difficulty": "medium", "claims": True, "arrival_rate": 0.5}
    run = train("marl/junction-v0", **SHORT, env_kwargs=kwargs)
    safe, deaf = (marl.evaluate(run, episodes=30, deterministic=False, drop_rate=rate)["info"] for rate in (0, 1))
    assert safe["crash_free_under_way"]["final"] == 1 and deaf["crash_free_under_way"]["final"] < 0.5
    assert safe["delivered"]["final"] > 3


def test_a_run_that_flattened_a_key_named_claims_goes_on_doing_so(train, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr("marl.envs.spec.asks_for_claims", lambda space: False)
        run = train(Scramble, **SHORT, algo="ppo")
    assert "clashes" not in marl.evaluate(marl.resume(run, steps=96), episodes=1)
    assert not saved(train(Scramble, **SHORT, algo="ppo", init_from=run.path))["env"]["has_claims"]


def spoiled(space=None, action=None, **values):
    class Spoiled(Scramble):
        def observation_space(self, agent):
            return spaces.Dict(dict(super().observation_space(agent)) | (space or {}))

        def action_space(self, agent):
            return action or super().action_space(agent)

        def _dealt(self):
            return {agent: own | values for agent, own in super()._dealt().items()}

    return lambda: Spoiled(agents=5, options=3, claims=2)


@pytest.mark.parametrize(
    ("make", "complaint"),
    [
        (spoiled({"claims": spaces.Box(-1, 9, (3, 2))}), "claims of a_0 must be a Box of integers"),
        (spoiled({"claims": spaces.Box(-1, 9, (3,), int)}), r"with the shape \(3, C\)"),
        (spoiled({"claims": spaces.Box(-1, 9, (2, 3), int)}), r"with the shape \(3, C\)"),
        (spoiled({"claims": spaces.Discrete(4)}), "give that key another name"),
        (spoiled({"options": spaces.Box(-1, 9, (4, 2))}), r"options of a_0 must be a Box with the shape \(3, F\)"),
        (spoiled(action=spaces.Box(-1, 1, (3,))), "must be Discrete"),
        (spoiled(claims=np.full((2, 3), -1)), r"a_0 .* claims has the shape \(2, 3\), not \(3, 2\)"),
        (spoiled(claims=np.full((3, 2), -1.0)), "claims must be integers, not float64"),
        (spoiled(claims=np.full((3, 2), -2)), "claims hold -2"),
        (spoiled(claims=np.full((3, 2), 10**6 + 1)), "claims hold 1000001"),
        (spoiled(claims=np.array([[-1, 4], [1, 2], [2, 3]])), "fallbacks of a_0 and a_1 both claim the resource 4"),
        (spoiled(action_mask=np.int8([0, 1, 1])), "mask of a_0 forbids action 0"),
    ],
)
def test_bad_claims_are_refused_by_name_before_anything_is_written(make, complaint, tmp_path):
    with pytest.raises(UsageError, match=complaint):
        marl.train(make, out=tmp_path / "run", **SHORT)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        *(({"algo": algo}, f"{algo} .* cannot train.*Use --algo mappo") for algo in ("maddpg", "sac", "qmix")),
        ({"protocol": "tarmac"}, "--protocol: agents talk about their options"),
        ({"topology": "ring"}, "--topology: agents hear those whose claims overlap"),
        ({"range": 2}, "--range"),
        ({"delay": 1}, "--delay: an offer that comes late"),
        ({"talk_cost": 0.1}, "--talk-cost"),
        ({"action_repeat": 2}, "--action-repeat"),
        ({"teams": "each"}, "within one team"),
        ({"critic": nn.Linear}, "Leave --critic out"),
    ],
)
def test_what_cannot_work_with_claims_is_refused_with_its_reason(settings, complaint, tmp_path):
    with pytest.raises(UsageError, match=complaint):
        marl.train(GAME, out=tmp_path / "run", steps=2, **settings)
