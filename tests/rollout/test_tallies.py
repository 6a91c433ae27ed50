"""The tallies of an episode's figures, against sums that are worked out one number at a time."""

import math
from statistics import fmean

import numpy as np
import pytest

from marl.rollout.tallies import Tallies

COPIES, AGENTS = 4, 3


def random_figures(rng, rows):
    """Each name comes on only some steps. Two are for the whole team, and the others have gaps."""
    figures = {name: np.where(rng.random((rows, AGENTS)) < 0.5, np.nan, rng.random((rows, AGENTS))) for name in "ab"}
    figures |= {"won": rng.random(rows) < 0.5, "goals": rng.integers(5, size=rows)}
    return {str(name): figures[name] for name in rng.permutation(list(figures))[: rng.integers(5)]}


def worked_out(steps, counted):
    """`steps` are one copy's: by name, a value for each agent."""
    info = {}
    for name in {name for step in steps for name in step}:
        rows = [step[name] for step in steps if name in step]
        given = [[value for value in row if not math.isnan(value)] for row in rows]
        if means := [fmean(values) for values in given if values]:
            sums = [sum(row[agent] for row in rows if not math.isnan(row[agent])) for agent in counted]
            info[name] = pytest.approx({"sum": fmean(sums), "mean": fmean(means), "final": means[-1]})
    return info or None


@pytest.mark.parametrize("seed", range(5))
def test_each_copy_has_the_figures_of_its_own_episode_also_after_a_restore(seed):
    rng = np.random.default_rng(seed)
    tallies = Tallies(COPIES, AGENTS)
    steps = [[] for _ in range(COPIES)]
    for _ in range(40):
        copies = np.sort(rng.permutation(COPIES)[: rng.integers(1, COPIES + 1)])
        figures = random_figures(rng, len(copies))
        tallies.add(copies, figures)
        for row, copy in enumerate(copies):
            steps[copy].append({name: np.resize(values[row], AGENTS).tolist() for name, values in figures.items()})
        if rng.random() < 0.2:
            tallies.begin(copies[:1])
            steps[copies[0]] = []
        if rng.random() < 0.2:
            state = tallies.state_dict()
            tallies = Tallies(COPIES, AGENTS)
            tallies.add(np.arange(COPIES), {"stale": np.ones(COPIES)})
            tallies.load_state_dict(state)

        infos = tallies.infos(np.arange(COPIES), np.tile([True, False, True], (COPIES, 1)))
        assert list(infos) == [worked_out(own, counted=[0, 2]) for own in steps]
