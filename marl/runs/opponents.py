"""Who plays a team that does not learn: chance, the user's function, or another run."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from marl import references
from marl.config.layers import spelled
from marl.config.settings import Code, PolicyConfig, each_opponent
from marl.errors import UsageError, did_you_mean, say
from marl.policy.actor import Actor
from marl.policy.transplant import transplant
from marl.runs import checkpoints
from marl.runs.actors import SavedTeam, actor_from, load_saved, uses_positions

RANDOM = "random"
# Two policies can talk to each other only if they agree in these.
_MANNERS = ["rounds", "protocol", "message_size", "share_observations", "talk_across_teams", "action_repeat", "history"]
_MANNERS += ["history_rewards", "memory", "hidden", "agent_ids", "normalise_observations", "distribution"]
_MANNERS += ["anneal_mean", "reward_split", "deals", "payments", "ensemble"]


@dataclass(frozen=True)
class Opponent:
    team: str
    who: Code  # as the user gave it
    saved: Mapping[str, Any] | None = field(default=None, repr=False)  # a run's checkpoint
    own_modules: Mapping[str, Code] = field(default_factory=dict)
    is_heard: bool = False  # then it plays from inside the actor. Any other is a part of the environment
    seats: tuple[int, ...] = ()  # if they are not the team's
    changes: Mapping[str, Any] = field(default_factory=dict)  # to how all talk, if it is heard
    told_deterministic: bool | None = None  # by a caller, in place of how its run plays

    @property
    def deterministic(self) -> bool:
        if self.told_deterministic is not None:
            return self.told_deterministic
        return self.saved is None or self.saved["deterministic"]

    @property
    def keeps_state(self) -> bool:
        """It is a class, of which each episode gets a new instance."""
        return self.is_code and isinstance(references.load(self.who), type)

    @property
    def is_code(self) -> bool:
        return self.saved is None and self.who != RANDOM

    @property
    def uses_positions(self) -> bool:
        return self.saved is not None and uses_positions(PolicyConfig(**self.saved["policy"]))

    def seats_in(self, actor: Actor) -> list[int]:
        teams = actor.groups.teams
        if not self.seats and self.team not in teams:
            hint = did_you_mean(self.team, teams) or f" There are: {', '.join(teams)}. See --teams."
            raise UsageError(f"--opponent names the team {self.team}, and there is none.{hint}")
        return list(self.seats) or teams[self.team].tolist()

    def actor_beside(self, ours: Actor) -> Actor:
        """Its policy, for the same environment."""
        assert self.saved is not None
        spec = ours.spec
        refusal = f"{self.who} cannot play {self.team}"
        team = SavedTeam(self.saved, spec)
        trained = PolicyConfig(**self.saved["policy"])
        own = {role: code for role, code in self.own_modules.items() if role in trained.own_modules}
        if difference := team.spec.difference_to_a_policy(spec):
            raise UsageError(f"{refusal}: its environment and this differ in their {difference}.")
        if team.spec.observation_layout.typed and not spec.observation_layout.typed:
            raise UsageError(f"{refusal}: it has an encoder of its own, and this run has none.")
        if any(spec.agents[seat] in team.unlearned for seat in self.seats_in(ours)):
            raise UsageError(f"{refusal}: an opponent played that team there too.")
        return actor_from(self.saved, own, self.changes if self.is_heard else {}, team)


def scored_seats(actor: Actor, opponents: Iterable[Opponent]) -> list[int]:
    """Those that no opponent plays. A run's score is their return."""
    theirs = {seat for opponent in opponents for seat in opponent.seats_in(actor)}
    return [seat for seat in range(len(actor.spec.agents)) if seat not in theirs]


def has_copy(folder: Path, number: int) -> bool:
    return checkpoints.path_of(folder, f"opponent_{number}").is_file()


def find_opponents(
    named: Mapping[str, Code | list[Code]], config: PolicyConfig, folder: Path | None = None
) -> list[Opponent]:
    """A run's `folder` has copies of the runs that it played against, which come first."""
    opponents = []
    for number, (team, who) in enumerate(each_opponent(named)):
        saved = None
        if folder is not None and has_copy(folder, number):
            saved = load_saved(folder, f"opponent_{number}")
        elif isinstance(who, str) and who != RANDOM and (found := checkpoints.run_and_checkpoint(who)):
            saved = load_saved(*found)
        elif who != RANDOM and not (callable(who) or re.fullmatch(r"(.*\.py|[\w.]+):[\w.<>]+(\(.*\))?", who)):
            raise UsageError(f"The opponent of {team} must be random, a run folder or file.py:name, not {who}.")
        is_heard = saved is not None and _is_heard(who, PolicyConfig(**saved["policy"]), config, named[team])
        opponents.append(Opponent(team, who, saved, config.own_modules, is_heard))
    return opponents


def _is_heard(who: Code, theirs: PolicyConfig, ours: PolicyConfig, for_its_team: Code | list[Code]) -> bool:
    both = theirs.reaches_rivals and ours.reaches_rivals
    if both and isinstance(for_its_team, list):
        say(f"No offers or deals pass between {who} and this run, since its team has several opponents.")
        return False
    if theirs.reaches_rivals != ours.reaches_rivals:
        setting = "--deals" if theirs.deals or ours.deals else "--talk-across-teams"
        say(f"No offers pass between {who} and this run: only one of them has {setting}.")
    return both


def keep_opponents(opponents: Iterable[Opponent], folder: Path) -> None:
    for number, opponent in enumerate(opponents):
        if opponent.saved is not None:
            facts = {
                key: each for key, each in opponent.saved.items() if key not in ("state", "path", "format_version")
            }
            checkpoints.save(folder, f"opponent_{number}", facts, opponent.saved["state"])


def seat_opponents(actor: Actor, opponents: Iterable[Opponent]) -> list[tuple[Actor, dict[int, int]]]:
    """Check them all, and put those that are heard into the actor. Returns what was transplanted."""
    transplants = []
    taken = set()
    for opponent in opponents:
        taken.update(seats := opponent.seats_in(actor))
        if opponent.saved is None:
            if opponent.who != RANDOM:
                references.load(opponent.who)
            continue
        theirs = opponent.actor_beside(actor)
        if opponent.is_heard:
            transplants.append((theirs.to(actor.device), {seat: seat for seat in seats}))
            _take_in(actor, *transplants[-1], opponent)
    if len(taken) == len(actor.spec.agents):
        raise UsageError("--opponent takes every team, so none is left for the run itself. See --teams.")
    return transplants


def freeze_those_heard(actor: Actor, opponents: Iterable[Opponent]) -> None:
    """For an actor that explores."""
    for opponent in opponents:
        if opponent.is_heard:
            actor.freeze(opponent.seats_in(actor), opponent.deterministic)


def _take_in(actor: Actor, theirs: Actor, seats: dict[int, int], opponent: Opponent) -> None:
    ours = vars(actor.config)
    then = vars(theirs.config)
    differing = [
        spelled(name, then[name]) for name in _MANNERS if not callable(ours[name]) and then[name] != ours[name]
    ]
    differing += [spelled("talk_cost", then["talk_cost"])] * (
        theirs.config.chooses_to_send != actor.config.chooses_to_send
    )
    try:
        if differing:
            raise ValueError(f"it trained with {', '.join(differing)}")
        transplant(actor, theirs, seats)
    except ValueError as error:
        raise UsageError(f"{opponent.who} cannot exchange offers with this policy: {error}.") from None
