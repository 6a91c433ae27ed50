"""An actor in a checkpoint: what is saved beside its weights, and how it is rebuilt."""

import dataclasses
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from marl import references
from marl.config.commands import LoadOptions
from marl.config.settings import Code, PolicyConfig
from marl.envs.spec import EnvSpec
from marl.errors import UsageError, in_one_line, say
from marl.policy.actor import Actor
from marl.policy.groups import AgentGroups, team_name, teams_of
from marl.policy.negotiation.claims.contest import require_suitable
from marl.policy.negotiation.topology import needs_positions, settle
from marl.runs import checkpoints

MOST_AXES = 3  # of a position, where no environment has said
_BY_AGENT = re.compile(
    r"(preprocessor\.(normaliser|options|pictures\.\d+)\.)?(shift|scale)|preprocessor\.reward_scale\..*"
)


def describe_actor(actor: Actor) -> dict[str, Any]:
    """What `load_policy` needs, besides the weights, as JSON data."""
    settings = {field.name: getattr(actor.config, field.name) for field in dataclasses.fields(PolicyConfig)}
    settings = {name: references.describe(value) if callable(value) else value for name, value in settings.items()}
    env = dataclasses.replace(actor.spec, topology=actor.config.topology)  # a suggestion need not be plain data
    return {"env": dataclasses.asdict(env), "policy": settings, "unlearned": actor.unlearned}


def weights_of(saved: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """A checkpoint's policy, as `Actor.load_weights` takes it."""
    return {name: tensor.numpy() for name, tensor in saved["state"]["policy"].items()}


def load_saved(run: str | os.PathLike, checkpoint: str | None, parts: Sequence[str] = ("policy",)) -> dict[str, Any]:
    """By default the best. Between rivals that both learn, no evaluation can tell that, so it is the latest."""
    folder = Path(run).expanduser()
    saved = checkpoints.load_named(folder, checkpoint, parts, lambda _, problem: say(problem))
    teams = set(teams_of(saved["env"]["agents"], saved["policy"]["teams"])).difference(saved["opponents"])
    return (
        load_saved(folder, "latest", parts)
        if checkpoint is None and len(teams) > 1 and checkpoints.newest_first(folder)
        else saved
    )


def load_start(init_from: str, parts: Sequence[str] = ("policy",)) -> dict[str, Any]:
    """What --init-from names: RUN or RUN:CHECKPOINT."""
    run, checkpoint = checkpoints.run_and_checkpoint(init_from) or (Path(init_from), None)
    return load_saved(run, checkpoint, parts)


def actor_loader(
    run: str | os.PathLike, options: LoadOptions, agents: Sequence[str] | None = None
) -> Callable[[int | None], Actor]:
    """Reads the run now. The result builds its actor, for a number of options or for those that it trained with."""
    saved = load_saved(run, options.checkpoint)
    return lambda count: actor_from(saved, options.own_modules, options.changes, SavedTeam(saved, agents, count))


def fits_any_options(spec: EnvSpec, config: PolicyConfig) -> bool:
    """A history holds actions, and a mechanism reads them, so those have weights for each."""
    claims = spec.observation_layout.claims
    are_as_many = all(action == spec.actions[0] for action in spec.actions)
    return claims is not None and claims.are_alike and are_as_many and not (config.history or config.mechanism)


class SavedTeam:
    """The agents that a checkpoint's weights are to act for, each as one of those that they were trained for."""

    def __init__(
        self, saved: Mapping[str, Any], agents: Sequence[str] | EnvSpec | None = None, options: int | None = None
    ) -> None:
        """An environment's spec also says what spaces its agents have, and so how many `options` under claims."""
        trained = EnvSpec(**saved["env"])
        self._config = PolicyConfig(**saved["policy"])
        self._env = agents if isinstance(agents, EnvSpec) else None
        options = options if self._env is None else self._env.layout.width
        if options and trained.has_claims and fits_any_options(trained, self._config):
            trained = trained.with_options(options)
        self._trained = trained
        names = self._names(agents.agents if isinstance(agents, EnvSpec) else agents)
        self._groups = AgentGroups.of(trained, self._config)
        self.is_same = names == trained.agents
        self._sizes = f"This policy trained with {len(trained.agents)} agents, and cannot act for these {len(names)}"
        ties = {"--agent-ids": self._config.agent_ids, "--no-share-parameters": not self._config.share_parameters}
        ties["--deals"] = self._config.deals
        for reason, holds in (ties | {"its --teams": self._config.teams not in ("one", "by-name")}).items():
            if holds and not self.is_same:
                raise self.refusal(f"{reason} ties its weights to the agents that it had")
        self.models = list(range(len(names))) if self.is_same else [self._model(*each) for each in enumerate(names)]
        unlearned = saved["unlearned"]
        self.unlearned = [
            name for name, seat in zip(names, self.models, strict=True) if trained.agents[seat] in unlearned
        ]
        described = ("observations", "actions", "typed_observations")
        spaces: dict[str, Any] = {name: getattr(trained, name) for name in described}
        spaces = {name: own and [own[model] for model in self.models] for name, own in spaces.items()}
        self.spec = dataclasses.replace(trained, agents=names, **spaces)
        if self._env is not None:
            self.spec = dataclasses.replace(self.spec, position_size=self._env.position_size)
        self.shows_positions = self._env is not None and self._env.position_size > 0  # perhaps for an opponent
        kinds = list(dict.fromkeys(self._groups.group_of[self.models].tolist()))
        if kinds != list(range(len(self._groups))):
            firsts = ", ".join(trained.agents[agent] for agent in self._groups.first_agents)
            raise self.refusal(f"it needs one like each of {firsts}, and the first of each kind in that order")

    def refusal(self, reason: str) -> UsageError:
        return UsageError(f"{self._sizes}: {reason}.")

    def weights_for_these_agents(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Statistics are the same throughout a group, but some are saved with a row for each agent."""
        return {name: each[self.models] if _BY_AGENT.fullmatch(name) else each for name, each in weights.items()}

    def _names(self, agents: Sequence[str] | None) -> list[str]:
        if agents is None:
            return self._trained.agents
        names = [str(agent) for agent in agents] if isinstance(agents, Iterable) and not isinstance(agents, str) else []
        if not names or len(set(names)) < len(names):
            raise UsageError(f"agents must be a list of names, each given once, not {agents!r}.")
        return names

    def _model(self, index: int, name: str) -> int:
        trained = self._trained
        env = self._env
        kin = {seat for seat, other in enumerate(trained.agents) if team_name(other) == team_name(name)}
        left = kin if self._config.teams == "by-name" else set(range(len(trained.agents)))
        if not left:
            raise self.refusal(f"{name} is on none of its teams, {', '.join(self._groups.teams)}")
        if env is not None:
            own = env.observations[index], env.actions[index]
            left = {seat for seat in left if (trained.observations[seat], trained.actions[seat]) == own} or left
        for narrower in ({seat for seat in left if trained.agents[seat] == name}, left & kin, left):
            if len(set(self._groups.group_of[list(narrower)])) == 1:
                return min(narrower)
        raise self.refusal(f"its agents are of several kinds, and the name {name} does not say which that is")


def actor_from(
    saved: Mapping[str, Any], own_modules: Mapping[str, Code], changes: Mapping[str, Any], team: SavedTeam
) -> Actor:
    """With `changes` to how the team talks. The only code that is run is the caller's."""
    trained = PolicyConfig(**saved["policy"])
    for role, name in trained.own_modules.items():
        if role not in own_modules:
            run = saved["path"].parent.parent
            raise UsageError(f"{run} trained with its own {role}, {name}. Give it as {role}= or --{role}.")
    config = dataclasses.replace(trained, **{**own_modules, **changes})
    if not team.is_same and "topology" not in changes and isinstance(config.topology, Mapping):
        raise team.refusal("its topology is a table of their names. Give another topology")
    config = dataclasses.replace(config, topology=settle(config.topology, team.spec.agents))
    _require_learned(trained, config)
    if team.spec.has_claims:
        require_suitable(config)
    axes = (team.spec.position_size or MOST_AXES) if uses_positions(config) or team.shows_positions else 0
    with torch.random.fork_rng(devices=[]):
        built = dataclasses.replace(config, rounds=trained.rounds, talk_cost=trained.talk_cost)
        actor = Actor(dataclasses.replace(team.spec, position_size=axes), built)  # with a place for every weight
    try:
        actor.load_state_dict(team.weights_for_these_agents(saved["state"]["policy"]))
    except RuntimeError as error:
        problem = f"weights in {saved['path']} do not fit: {in_one_line(error)}"
        raise (UsageError(f"The {problem}") if team.is_same else team.refusal(f"the {problem}")) from error
    actor.talk_as(config)
    actor.unlearned = team.unlearned
    actor.deterministic = saved["deterministic"]
    return actor.eval()


def uses_positions(config: PolicyConfig) -> bool:
    return needs_positions(config.topology) or config.range is not None


def _require_learned(trained: PolicyConfig, config: PolicyConfig) -> None:
    if config.rounds and not trained.rounds:
        raise UsageError("This team trained with --rounds 0, so it has never learned to revise.")
    if config.rounds > (most := max(trained.rounds, trained.most_rounds or 0)):
        say(f"This team has learned to use {most} rounds at most, and stops there. For more, train with --most-rounds.")
    if config.chooses_to_send and not trained.chooses_to_send:
        raise UsageError("This team trained with no --talk-cost, so it has never learned whether to send.")
    sided = [each.topology in ("line", "ring") for each in (trained, config)]
    if sided[0] != sided[1] and trained.rounds and trained.protocol == "negotiate" and trained.reviser is None:
        does = "tell left from right, so it needs" if sided[0] else "pool what they hear, so it cannot have"
        raise UsageError(f"This team's weights {does} a line or a ring as its topology.")
