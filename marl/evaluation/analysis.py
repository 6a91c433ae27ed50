"""`marl analyse`: what a team says, and whether anyone listens.

That an offer tells of its speaker does not show that it is used: see Lowe et al. (2019), arXiv:1903.05168. So
offers are also taken away, or swapped for others, and the same episodes are played again.
"""

import json
import os
from typing import Any

import numpy as np
import torch
from torch import Tensor

from marl.config.commands import AnalyseOptions
from marl.config.files import FORMAT_VERSION
from marl.config.layers import build_options
from marl.envs.batched import BatchOptions
from marl.envs.registry import build, is_batched
from marl.errors import UsageError
from marl.evaluation.deals import who_dealt
from marl.evaluation.inspection import Stage
from marl.nn import Actor
from marl.policy.negotiation.claims.outcomes import contests_in
from marl.policy.negotiation.sending import were_sent
from marl.rollout.collector import CollectRequest
from marl.rollout.host import EpisodeStatistics
from marl.rollout.rollout import Episodes, Trajectory
from marl.runs.folder import existing, write_text
from marl.runs.opponents import scored_seats
from marl.runs.statistics import mean_interval
from marl.seeds import Purpose, derive_seed, seeded_globals
from marl.training.environments import labels, side_copies
from marl.training.episode_metrics import gains_over
from marl.training.evaluation import default_episodes
from marl.training.hardware import using_threads
from marl.viz.camera import Filming
from marl.viz.report import write_report
from marl.viz.report.analysis import FILE, write_figures

BITS = (1, 2, 3, 4, 8, 32)
LOSSES = (0, 0.2, 0.4, 0.6, 0.8, 1)
MOST_STEPS = 4000
MOST_SPEAKERS = 24
SPARE_OFFERS = 1024
MOST_DECISIONS = 100_000
MOST_BYTES = 2**28  # in those steps, which a swarm or pictures make fewer
FIRST_STEPS = 40  # of an episode, at which attention is told apart
MOVED = 0.05  # a continuous action has changed if it moves this far, where it spans -1 to 1
FEATURES = 64
LEAST_ROWS = 40  # of the regression that reads messages


def analyse(run: str | os.PathLike, **options: Any) -> dict[str, Any]:
    """Every flag of `marl analyse` is a keyword. The result also goes into the run's folder and its report."""
    chosen = build_options(AnalyseOptions, options)
    folder = existing(run)
    with using_threads(1), torch.random.fork_rng(devices=[]), torch.no_grad():
        stage = Stage.of(folder, chosen)
        if len(stage.environments) > 1:
            raise UsageError(f"Choose one of {', '.join(labels(stage.environments))} with --env.")
        result = _Analysis(stage, chosen.episodes or max(20, default_episodes(stage.environments))).result()
    write_text(folder / FILE, json.dumps(result, indent=1))
    write_figures(result, (folder / FILE).parent)
    write_report([folder], folder / "report.html")
    return result


class _Analysis:
    def __init__(self, stage: Stage, episodes: int) -> None:
        self._stage = stage
        self._plan = stage.plan(episodes, Filming())
        (self._actor,) = stage.actors()
        config = self._actor.config
        if not (config.rounds or config.deals or self._actor.spec.has_claims or config.memory == "attention"):
            raise UsageError("With --rounds 0 a team sends no offers, so there is nothing to analyse.")
        self._rng = np.random.default_rng(derive_seed(Purpose.INSPECTION, stage.options.seed, 1))
        self._intact = self._play(self._actor)
        spec = self._actor.spec
        layout = self._actor.spec.observation_layout
        most = min(MOST_STEPS, MOST_DECISIONS // len(spec.agents), MOST_BYTES // (len(spec.agents) * layout.nbytes + 1))
        self._steps = self._record(max(1, min(most, int(self._intact.lengths.sum()))))
        self._output = self._actor(self._steps.inputs, self._steps.state, self._steps.noise)[0]
        alive = self._steps.inputs.alive[..., None]
        self._sent = (alive & were_sent(self._steps.noise))[:, :, : len(self._output.offers)]
        self._spare = [self._spare_offers(turn) for turn in range(len(self._output.offers))]
        leaves = self._steps.inputs.numpy().leaves
        self._observations = leaves[0] if layout.pictures else layout.flat(leaves)
        self._speakers = np.flatnonzero(alive.any(0).numpy())[:MOST_SPEAKERS].tolist()

    def result(self) -> dict[str, Any]:
        stage = self._stage
        config = self._actor.config
        facts = {
            "format_version": FORMAT_VERSION,
            "checkpoint": stage.saved["path"].stem,
            "step": stage.saved["step"],
            "env": labels(stage.environments)[0],
            "episodes": self._plan.episodes,
            "changes": {name: value for name, value in stage.options.changes.items() if not callable(value)},
            "agents": [self._actor.spec.agents[speaker] for speaker in self._speakers],
        }
        attention = {"attention": self._attention()} if config.memory == "attention" else {}
        contests = {"contests": self._contests()} if self._actor.spec.has_claims else {}
        deals = {"deals": self._deals()} if config.deals else {}
        return facts | (self._talk() if config.rounds else {}) | attention | contests | deals

    def _deals(self) -> dict[str, Any]:
        assert self._steps.deal is not None
        played, alone = (
            self._plan.play(each, self._stage.environments[0]) for each in (self._actor, self._actor.without_deals())
        )
        return who_dealt(self._actor.spec, self._steps.deal.numpy(), self._speakers) | {
            "over_acting_alone": gains_over(played, alone, self._actor)
        }

    def _contests(self) -> dict[str, Any]:
        """An agent yields when another ends up with a resource of what it had proposed."""
        inputs = self._steps.inputs
        contest = self._actor.network.exchange
        options: Any = self._actor.preprocessor(inputs).options
        contests = contests_in(contest, options, self._output)
        yields = (contests.yielded_to >= 0) & inputs.acts
        by_talk = yields & (contests.asked_for != contests.proposed)
        return {
            "yield_rate": float(yields.sum() / inputs.acts.sum().clamp(min=1)),
            "by_talk": float(by_talk.sum() / yields.sum().clamp(min=1)),
            "yields": [
                [int((yields[:, seat] & (contests.yielded_to[:, seat] == winner)).sum()) for winner in self._speakers]
                for seat in self._speakers
            ],
        }

    def _attention(self) -> dict[str, Any]:
        """Mean weights: on each of its own past steps, by the step of an episode; and on each speaker's window."""
        actor = self._actor
        steps = self._steps
        acts = self._steps.inputs.acts
        weights = actor.network.encoder.attention_weights(actor.preprocessor(steps.inputs), steps.state)
        rows = torch.arange(len(acts))
        starts = steps.ended.roll(1) | (steps.copies != steps.copies.roll(1))
        ages = (rows - (rows * starts).cummax(0).values).clamp(max=FIRST_STEPS - 1)
        by_step = [weights[acts & (ages == age)[:, None]].mean(0).nan_to_num() for age in range(int(ages.max()) + 1)]
        result = {"by_step": torch.stack(by_step).tolist()}
        if self._output.attention and (index := self._output.speakers) is not None:
            shares = torch.stack(self._output.attention).mean(0).sum(-1) * acts[..., None]  # [row, agent, slot]
            pairs = torch.arange(acts.shape[1])[:, None] * acts.shape[1] + index.expand_as(shares)
            totals = pairs.flatten().bincount(shares.flatten(), acts.shape[1] ** 2).view(acts.shape[1], -1)
            result["by_speaker"] = (totals / acts.sum(0)[:, None].clamp(min=1))[self._speakers][
                :, self._speakers
            ].tolist()
        return result

    def _talk(self) -> dict[str, Any]:
        exchange = self._actor.network.exchange
        swapped = {"shuffled": slice(None)}
        if 0 < exchange.proposed < exchange.width:
            swapped |= {"proposal_alone": slice(exchange.proposed, None), "message_alone": slice(exchange.proposed)}
        returns = {"intact": self._compared(self._intact), "muted": self._changed(drop_rate=1)}
        returns |= {
            name: self._compared(self._play(self._swapping(slice(None), part))) for name, part in swapped.items()
        }
        # In a zero-sum game the mean cannot move, but a listener that relies on offers loses when they are wrong.
        shuffled = [returns["shuffled"], *returns["shuffled"].get("by_team", {}).values()]
        return {
            "listens": any(each["change_interval"][1] < 0 for each in shuffled),
            "returns": returns,
            "rounds_changed": self._rounds_changed(),
            "influence": np.transpose([self._influence(speaker) for speaker in self._speakers]).tolist(),
            "readable": [self._readable(speaker) for speaker in self._speakers],
            "by_bits": [{"bits": bits, **self._changed(bits=bits)} for bits in BITS],
            "by_loss": [{"drop_rate": loss, **self._changed(drop_rate=loss)} for loss in LOSSES],
        }

    def _play(self, actor: Actor) -> Episodes:
        return self._plan.play(actor, self._stage.environments[0]).episodes

    def _changed(self, **changes: Any) -> dict[str, Any]:
        same = all(getattr(self._actor.config, name) == value for name, value in changes.items())
        return self._compared(self._intact if same else self._play(self._stage.actors(**changes)[0]))

    def _compared(self, episodes: Episodes) -> dict[str, Any]:
        """Of the agents that no opponent plays and, where those are rivals, of each of their teams."""
        scored = scored_seats(self._actor, self._stage.opponents)
        teams = {team: seats for team, seats in self._actor.groups.teams.items() if seats[0] in scored}
        by_team = {team: self._compared_for(seats, episodes) for team, seats in teams.items()}
        return self._compared_for(scored, episodes) | ({"by_team": by_team} if len(teams) > 1 else {})

    def _compared_for(self, seats: np.ndarray | list[int], episodes: Episodes) -> dict[str, Any]:
        """A change is from the same episode with the offers intact."""
        returns = episodes.mean_returns_of(seats)
        intact = self._intact.mean_returns_of(seats)
        changes = np.where(np.isclose(returns, intact, 1e-5, 1e-6), 0, returns - intact)  # that much is rounding
        mean = {"mean_return": returns.mean(), "interval": mean_interval(returns)}
        return mean | {"change": changes.mean(), "change_interval": mean_interval(changes)}

    def _record(self, steps: int) -> Trajectory:
        """Other episodes than those that are scored."""
        source, kwargs = self._stage.environments[0]
        actor = self._actor
        config = self._stage.config
        most = 64 if is_batched(source) else side_copies(config, source, 8)
        copies = max(1, min(steps // int(self._intact.lengths.mean()), most))
        seed = int(self._rng.integers(2**31))
        limit = config.episode_limit
        options = BatchOptions.like(actor.spec, copies=copies, seed=seed, episode_limit=limit, state=False)
        with seeded_globals(seed), build(source, kwargs, options) as env:
            collector = self._plan.collector(EpisodeStatistics(env, actor, Filming()), actor, seed)
            return collector.collect(CollectRequest(steps, whole_episodes=False)).trajectory

    def _spare_offers(self, turn: int) -> Tensor:
        """[draw, agent, value]: each agent's own, from the recording. One that sent none has zeros."""
        offers = self._output.offers[turn]
        spare = torch.zeros(SPARE_OFFERS, *offers.shape[1:])
        for agent, sent in enumerate(self._sent[:, :, turn].T.numpy()):
            if sent.any():
                spare[:, agent] = offers[self._rng.choice(np.flatnonzero(sent), SPARE_OFFERS), agent]
        return spare

    def _swapping(self, speakers: slice | int, values: slice) -> Actor:
        """An actor in which that part of those speakers' offers is from some other moment."""

        def tamper(sent: Tensor, turn: int) -> Tensor:
            sent = sent.clone()
            spare = self._spare[min(turn, len(self._spare) - 1)][self._rng.integers(SPARE_OFFERS, size=len(sent))]
            sent[:, speakers, values] = spare[:, speakers, values]
            return sent

        (actor,) = self._stage.actors()
        actor.network.exchange.tamper = tamper
        return actor

    def _rounds_changed(self) -> list[float]:
        actor = self._actor
        inputs = self._steps.inputs
        commit_of = self._actor.network.exchange.protocol.commit
        commits = [*map(commit_of, self._output.proposals), self._output.commit]
        actions = torch.stack([actor.head.greedy(commit, inputs.masks) for commit in commits])
        return (actions.diff(dim=0).abs() > MOVED).any(-1)[:, inputs.alive].float().mean(1).nan_to_num().tolist()

    def _influence(self, speaker: int) -> list[float]:
        """On each listener: how far its action, or the chance of a choice, moves when that one's offers are swapped."""
        steps = self._steps
        squash = self._actor.head.squash
        other = self._swapping(speaker, slice(None))(steps.inputs, steps.state, steps.noise)[0].commit
        moved = (squash(other, steps.inputs.masks) - squash(self._output.commit, steps.inputs.masks)).abs().amax(-1)
        both = steps.inputs.alive & steps.inputs.alive[:, speaker, None]
        return ((moved * both).sum(0) / both.sum(0).clamp(min=1))[self._speakers].tolist()

    def _readable(self, speaker: int) -> list[float | None]:
        """For each entry of its observation, from its messages or, if it has none, its proposals."""
        exchange = self._actor.network.exchange
        spec = self._actor.spec
        part = slice(exchange.proposed if exchange.width > exchange.proposed else 0, None)
        said = (
            torch.stack([offer[:, speaker, part] for offer in self._output.offers], 1) * self._sent[:, speaker, :, None]
        )
        rows = self._steps.inputs.alive[:, speaker].numpy()
        size = sum(
            each.columns.stop - each.columns.start
            for each in spec.observation_layout.parts[speaker]
            if not (each.picture or (each.table and spec.observation_layout.pictures))
        )
        seen = self._observations[rows, speaker, :size]
        return explained(said.flatten(1).numpy()[rows], seen, self._rng)


def explained(inputs: np.ndarray, targets: np.ndarray, rng: np.random.Generator) -> list[float | None]:
    """R^2 on the second half of the rows, of a ridge regression on random features of the first. None if constant."""
    if len(inputs) < LEAST_ROWS:
        return [None] * targets.shape[1]
    inputs = (inputs - inputs.mean(0)) / (inputs.std(0) + 1e-6)
    targets = targets.astype(float)
    mixed = inputs @ rng.normal(size=(inputs.shape[1], FEATURES)) / inputs.shape[1] ** 0.5 + rng.normal(size=FEATURES)
    (first, second), (known, unknown) = (
        np.array_split(each, 2) for each in (np.hstack([inputs, mixed.clip(0)]), targets)
    )
    first, second = first - first.mean(0), second - first.mean(0)
    weights = np.linalg.solve(first.T @ first + np.eye(first.shape[1]), first.T @ (known - known.mean(0)))
    errors = np.square(second @ weights + known.mean(0) - unknown).mean(0)
    variances = unknown.var(0)
    varies = np.ptp(unknown, axis=0) > 0
    return [
        max(0.0, 1 - error / variance) if ok else None
        for error, variance, ok in zip(errors, variances, varies, strict=True)
    ]
