"""Bargaining over several issues.

python experiments/bargaining.py items INSTANCES [--doubt 0.4] [--seeds 1 2 3 4 5]
    Deal or No Deal by self-play, scored on a file of OpenSpiel's instances, and then exploited. To write that file:
    python -c "import pyspiel; print(*pyspiel.load_game('bargaining').all_instances(), sep='\\n')" > INSTANCES

python experiments/bargaining.py league RUN... [--winners]
    A round robin that NegMAS runs, on scenarios from its own generators. --winners needs the package anl-agents.
"""

import argparse
import copy
import importlib.util
import random
import sys
import tempfile

import numpy as np
import torch

import marl

SCENARIOS = 20
STEPS = 50  # in each of which both sides make an offer
# Of the Automated Negotiation League of 2024, with their modules in anl-agents 0.2.
WINNERS = {"Shochan": "takafam.shochan", "UOAgent": "team_moto.uoagent"}


def items(instances, doubt, seed):
    with tempfile.TemporaryDirectory() as folder:
        settings = {"env_kwargs": {"doubt": doubt}, "seed": seed, "quiet": True, "gifs": False}
        run = marl.train("marl/deal-or-no-deal-v0", out=f"{folder}/run", **settings)
        result = marl.evaluate(run, env_kwargs={"instances": instances}, episodes=4000)
        figures = ", ".join(f"{name} {each['final']:.3f}" for name, each in result["info"].items())
        print(f"seed {seed}, doubt {doubt}: {figures}; returns {result['returns_by_agent']}", flush=True)
        print(f"gains {marl.exploit(run, env_kwargs={'instances': instances}, episodes=4000)['gains']}", flush=True)


def scenario(number):
    """Every other one has utilities that are opposed on each issue, and the rest unrelated ones."""
    from negmas import Scenario, make_issue, make_os
    from negmas.preferences import LinearAdditiveUtilityFunction
    from negmas.preferences.generators import generate_multi_issue_ufuns

    sizes = [random.randint(3, 7) for _ in range(random.randint(2, 4))]
    if number % 2:
        space = make_os([make_issue([f"v{value}" for value in range(size)]) for size in sizes], name=f"s{number}")
        ufuns = [LinearAdditiveUtilityFunction.random(space, reserved_value=0.0) for _ in range(2)]
    else:
        ufuns = generate_multi_issue_ufuns(len(sizes), sizes=sizes, os_name=f"s{number}", numeric=False)
    ufuns = [ufun.normalize() for ufun in ufuns]
    for ufun in ufuns:
        ufun.reserved_value = random.uniform(0, 0.4)
    return Scenario(ufuns[0].outcome_space, tuple(ufuns))


def without_reservation(ufun):
    shown = copy.deepcopy(ufun)
    shown.reserved_value = 0.0
    return shown


def winners():
    """Without the package's own imports. They load the third winner's network, which Keras 3.16 cannot read."""
    for name in ("anl_agents", "anl_agents.anl2024"):
        sys.modules.setdefault(name, importlib.util.module_from_spec(importlib.util.find_spec(name)))
    return [getattr(importlib.import_module(f"anl_agents.anl2024.{module}"), name) for name, module in WINNERS.items()]


def league(run, with_winners, seed):
    from negmas import sao
    from negmas.tournaments.neg import cartesian_tournament

    from marl.integrations.negmas import Negotiator

    rivals = [sao.BoulwareTBNegotiator, sao.ConcederTBNegotiator, sao.LinearTBNegotiator, sao.MiCRONegotiator]
    rivals += winners() if with_winners else []
    random.seed(seed)
    np.random.seed(seed)
    scenarios = list(map(scenario, range(SCENARIOS)))
    # By the rules of the 2024 league, which its winners need, each is shown the other's utilities.
    shown = [tuple({"opponent_ufun": without_reservation(ufun)} for ufun in each.ufuns[::-1]) for each in scenarios]
    results = cartesian_tournament(
        competitors=[Negotiator, *rivals],
        competitor_params=[{"run": run}, *[{}] * len(rivals)],
        competitor_names=["marl", *(kind.__name__ for kind in rivals)],
        scenarios=scenarios,
        private_infos=shown if with_winners else None,
        n_steps=STEPS,
        rotate_ufuns=False,
        self_play=False,
        final_score=("utility", "mean"),
        njobs=-1,
        verbosity=0,
        save_stats=False,
        save_scenario_figs=False,
        raise_exceptions=False,
    )
    scores = results.scores
    errors = scores.groupby("strategy").has_error.mean()
    for name, own in scores.groupby("strategy").utility:
        print(f"{run}: {name} {own.mean():.3f} (error {own.sem():.3f}); {errors[name]:.0%} ended in an exception")
    ours = scores[scores.strategy == "marl"].groupby("partners").utility.mean()
    print(f"{run}: marl against", ", ".join(f"{name} {mean:.3f}" for name, mean in ours.items()), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("task", choices=["items", "league"])
    parser.add_argument("paths", nargs="+")
    parser.add_argument("--doubt", type=float, default=0.0)
    parser.add_argument("--winners", action="store_true")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3, 4, 5])
    given = parser.parse_args()
    torch.set_num_threads(1)
    if given.task == "items":
        for seed in given.seeds:
            items(given.paths[0], given.doubt, seed)
    else:
        for run, seed in zip(given.paths, given.seeds, strict=False):
            league(run, given.winners, seed)
