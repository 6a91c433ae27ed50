"""The rules of the junction and of the hunt."""

import operator

import numpy as np
import pettingzoo
import pytest

import marl
from marl.tasks.junction import LEVELS, routes_of
from tests.helpers import BRIEF, Rig, rows

JUNCTION, HUNT = "marl/junction-v0", "marl/hunt-v0"


@pytest.mark.parametrize(("level", "entries", "routes"), [("easy", 2, 2), ("medium", 4, 12), ("hard", 8, 56)])
def test_routes_are_distinct_and_follow_the_lanes_from_edge_to_edge(level, entries, routes):
    size, _, _, _, by_row, by_column, _ = LEVELS[level]
    found = routes_of(LEVELS[level])
    assert len(found) == entries and len({tuple(route) for own in found for route in own}) == routes
    for route in (route for own in found for route in own):
        cells = np.stack(np.divmod(route, size), -1)
        assert all({0, size - 1} & set(end) for end in cells[[0, -1]].tolist())
        for (row, column), move in zip(cells.tolist(), np.diff(cells, axis=0).tolist(), strict=False):
            assert move in ([0, by_row.get(row)], [by_column.get(column), 0])


def test_cars_move_age_pay_and_leave_by_the_rules():
    """Worked out again from positions alone, through PettingZoo."""
    env, rng = pettingzoo.make("parallel", JUNCTION, max_cycles=3000, arrival_rate=0.6), np.random.default_rng(0)
    infos, crashes, newcomers = env.reset(seed=0)[1], 0, 0
    ages = dict.fromkeys(env.agents, 0)
    for _ in range(500):
        before = {car: np.array(infos[car]["position"]) for car in env.agents}
        actions = {car: int(rng.random() < 0.3) for car in env.agents}
        observations, rewards, terminated, _, infos = env.step(actions)
        places = [infos[car]["position"] for car in env.agents]
        for car, place in before.items():
            assert terminated[car] == (place.max() == 6 and actions[car] == 0)
            if terminated[car]:
                assert rewards[car] == 0 and (car in env.agents) == ("newcomer" in infos[car])
                newcomers, ages[car] = newcomers + (car in env.agents), 0
                continue
            ages[car], sharing = ages.get(car, 0) + 1, places.count(infos[car]["position"])
            assert (infos[car]["position"] - place).sum() == 1 - actions[car]
            assert rewards[car] == pytest.approx(-0.01 * ages[car] - 10 * (sharing > 1))
            assert observations[car][[0, -1]].tolist() == [actions[car], sharing] and observations[car][2:-1].sum() == 1
            crashes += sharing > 1
    assert crashes > 50 and newcomers > 10


@pytest.mark.parametrize(("level", "least", "most"), [("easy", 0.24, 0.33), ("medium", 0.02, 0.07)])
def test_always_driving_on_is_as_safe_as_published_silent_teams(level, least, most):
    batch = marl.make_batched(JUNCTION, copies=1000, env_kwargs={"difficulty": level})
    batch.begin(batch.everyone)
    for step in range(LEVELS[level].steps):
        ended = batch.advance(batch.everyone, np.zeros((1000, LEVELS[level].cars, 1), np.float32)).ended
        assert ended.all() if step == LEVELS[level].steps - 1 else not ended.any()  # however empty the road
    assert least < np.mean([batch.infos(copy)["crash_free"] for copy in range(1000)]) < most


def test_a_new_car_in_an_old_slot_has_no_past_in_a_rollout_or_in_replay():
    rig = Rig(JUNCTION, env_kwargs={"arrival_rate": 1}, algo="ddpg", history=2, copies=3, n_step=3)
    rollout = rig.collect(300, random_steps=300)
    rig.algorithm.take(rollout)
    batch = rig.algorithm.replay.sample(2000, np.random.default_rng(0))
    inputs, left = rollout.trajectory.inputs, rollout.trajectory.terminated
    replaced = left[:-1] & inputs.alive[1:]
    assert replaced.sum() > 10 and not inputs.continues[1:][replaced].any()
    for each in (inputs, batch.inputs, batch.next_inputs):
        # A car that is on an entry has been nowhere else.
        entries = [2 + 0, 2 + 3]
        entering = each.leaves[0][..., entries].any(-1) & each.alive
        stayed = (each.history.leaves[0][..., 2:-1] == each.leaves[0][:, :, None, 2:-1]).all(-1)
        assert entering.any() and (stayed | ~each.history.filled)[entering].all()


@pytest.mark.parametrize("name", [JUNCTION, HUNT])
@pytest.mark.parametrize("level", LEVELS)
def test_a_seed_gives_one_episode_however_many_copies_there_are(name, level):
    def seen(copies, seed):
        batch = marl.make_batched(name, copies=copies, seed=seed, env_kwargs={"difficulty": level, "vision": 1})
        batch.reset()
        return [batch.step(np.zeros((copies, len(batch.spec.agents), 1))).observations[0] for _ in range(15)]

    assert np.array_equal(seen(1, 0), seen(3, 0)) and not np.array_equal(seen(1, 0), seen(1, 1))


def test_hunters_pay_until_they_arrive_and_then_stay_and_the_last_ends_the_episode():
    env = pettingzoo.make("parallel", HUNT)
    for seed in range(20):
        observations, infos = env.reset(seed=seed)
        prey, steps, paid = env.state()[-2:], 0, dict.fromkeys(env.agents, 0)
        distances = {name: np.abs(prey - infos[name]["position"]).sum() for name in env.agents}
        while env.agents:
            gaps = {name: prey - infos[name]["position"] for name in env.agents}
            assert all(observations[name][-1] == (not gap.any()) for name, gap in gaps.items())  # blind until then
            moves = {name: (0 if dy < 0 else 2) if dy else (1 if dx > 0 else 3) for name, (dy, dx) in gaps.items()}
            observations, rewards, terminated, _, infos = env.step(moves)
            steps, paid = steps + 1, {name: paid[name] + rewards[name] for name in paid}
        assert steps == max(distances.values()) and all(terminated.values()) and min(distances.values()) > 0
        assert paid == pytest.approx({name: -0.05 * (distance - 1) for name, distance in distances.items()})


def test_an_evaluation_gives_the_share_of_episodes_with_no_crash(train):
    report = rows(train(JUNCTION, **BRIEF | {"eval_episodes": 50}), "evaluations")[-1]
    assert report["length"]["min"] == 20 and 0 <= report["info"]["crash_free"]["final"] < 0.6


@pytest.mark.parametrize("name", [JUNCTION, HUNT])
@pytest.mark.parametrize("kwargs", [{"difficulty": "Hard"}, {"vision": -1}, {"n_agents": 0}, {"max_cycles": 0.5}])
def test_bad_arguments_are_refused_by_name(name, kwargs):
    with pytest.raises(marl.UsageError, match=next(iter(kwargs))):
        marl.make_batched(name, env_kwargs=kwargs)


class Rewritten(marl.VectorEnv):
    """The junction again, as a user would write it: with agents that come as well as go."""

    def setup(self, copies):
        self.road = marl.make_batched(JUNCTION, copies=copies, env_kwargs={"arrival_rate": 0.6})
        self.possible_agents = self.road.spec.agents

    def observation_space(self, agent):
        return self.road.spec.observation_spaces[0]

    def action_space(self, agent):
        return self.road.spec.action_spaces[0]

    def reset(self, copies, seeds):
        self.road.seed(0)
        seen = self.road.begin(self.road.everyone)
        return seen.leaves[0], {"__present__": seen.alive}

    def step(self, actions):
        self.last = step = self.road.advance(self.road.everyone, np.stack(list(actions.values()), 1)[..., None])
        truncated = dict(zip(self.possible_agents, step.truncated.T, strict=True)) | {"__all__": step.ended}
        return (
            step.observation.leaves[0],
            step.rewards,
            step.terminated,
            truncated,
            {"__present__": step.observation.alive},
        )


def test_a_users_batched_environment_says_who_is_present_and_may_be_empty():
    env = Rewritten()
    batch = marl.make_batched(lambda: env, copies=30)
    assert not batch.begin(batch.everyone).alive.any()
    for _ in range(20):
        step = batch.advance(batch.everyone, np.zeros((30, 5, 1), np.float32))
        for name in ("observation.alive", "rewards", "terminated", "truncated", "ended"):
            np.testing.assert_array_equal(*map(operator.attrgetter(name), (step, env.last)))
        alive = step.observation.alive
        np.testing.assert_array_equal(step.observation.leaves[0][alive], env.last.observation.leaves[0][alive])
    assert step.ended.all()
