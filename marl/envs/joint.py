"""A Gymnasium environment that holds several agents, in Tuples or Dicts of spaces, as a ParallelEnv."""

from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from marl.envs.actions import choice_counts, idle_action, mask_in, needs_an_argument
from marl.envs.outcomes import EVERYONE, endings_of, is_several, require_agents
from marl.envs.pymarl import unit_mask
from marl.envs.spaces import describe
from marl.envs.split import GymnasiumAgents, attribute_of
from marl.errors import UsageError

_KEYED = Mapping | spaces.Dict
COULD_BE_SEVERAL = (
    "The environment is read as one agent, since it gives one reward and one pair of flags. "
    "If each part of its spaces is an agent's, add --env-agents several. --env-agents one ends this note."
)


def agents_in(env: gymnasium.Env) -> dict[Any, tuple[spaces.Space, spaces.Space]]:
    """Each agent's observation space and action space, if the environment's own could be read that way."""
    seen, done = (getattr(env, name, None) for name in ("observation_space", "action_space"))
    if _has_only_spaces_by_agent(env):
        seen = attribute_of(env, "observation_spaces")
        done = attribute_of(env, "action_spaces")
    if isinstance(seen, spaces.Tuple) and isinstance(done, spaces.Tuple) and len(seen) == len(done):
        names = _declared(env)
        if not (len(set(map(str, names))) == len(seen) and all(isinstance(name, str) for name in names)):
            names = [f"agent_{index}" for index in range(len(seen))]
        return dict(zip(names, zip(seen, done, strict=True), strict=True))
    if isinstance(seen, _KEYED) and isinstance(done, _KEYED) and set(seen.keys()) == set(done.keys()):
        return {name: (seen[name], done[name]) for name in _declared(env, seen) or seen.keys()}
    return {}


def holds_several(env: gymnasium.Env, reading: str) -> bool:
    """Whether to read the environment as several agents. `reading` is a value of --env-agents."""
    agents = agents_in(env)
    if reading == "several" and not agents:
        raise UsageError(
            f"{type(env.unwrapped).__name__} cannot be read as several agents. That needs its observation space "
            "and its action space to be Tuples of one length, or Dicts with the same keys."
        )
    if agents and _has_only_spaces_by_agent(env):
        return True
    if reading == "auto" and agents and _lists_available_actions(env):
        return True
    if reading == "auto" or len(agents) == 1:  # one agent's name need not tell which reading gave it
        return bool(agents) and _answers_for_several(env)
    return reading == "several"


def _answers_for_several(env: gymnasium.Env) -> bool:
    """Take one idle step, and return whether it gives several rewards or flags.

    Spaces alone cannot tell a team from one agent with several senses and limbs.
    """
    for agent, (_, done) in agents_in(env).items():
        describe(done, agent, is_action=True)  # which refuses a space that has no idle action
    team = JointAgents(env)
    observations, infos = team.reset(seed=0)
    masks = team.action_masks() or {}
    for agent in team.agents:
        found = (mask_in(observations[agent]), mask_in(infos[agent]), masks.get(agent))
        masks[agent] = next((mask for mask in found if mask is not None), None)
    try:
        actions = {agent: idle_action(team.action_space(agent), masks[agent]) for agent in team.agents}
    except (ValueError, TypeError, AttributeError) as error:
        raise UsageError(f"The environment's action mask does not fit: {error}.") from error
    return any(map(is_several, team.raw_step(team.joined(actions))[1:4]))


def _lists_available_actions(env: gymnasium.Env) -> bool:
    """Whether it has `get_avail_actions()` for each unit of a team that gets one reward, as SMAClite does."""
    method = attribute_of(env, "get_avail_actions")
    moves = getattr(env, "action_space", None)
    has_units = isinstance(moves, spaces.Tuple) and all(isinstance(own, spaces.Discrete) for own in moves)
    return has_units and callable(method) and not needs_an_argument(method)


def _has_only_spaces_by_agent(env: gymnasium.Env) -> bool:
    """Whether it has `observation_spaces` and `action_spaces` but no `action_space`, as RLlib's environments may."""
    by_agent = all(isinstance(attribute_of(env, name), _KEYED) for name in ("observation_spaces", "action_spaces"))
    return by_agent and getattr(env, "action_space", None) is None


def _declared(env: gymnasium.Env, keys: Any = None) -> list[Any]:
    """Return the agents in the environment's own order, or [] if it lists none or they differ from `keys`."""
    names = attribute_of(env, "possible_agents") or attribute_of(env, "agents")
    names = list(names) if isinstance(names, list | tuple) else []
    return names if keys is None or sorted(map(repr, names)) == sorted(map(repr, keys.keys())) else []


class JointAgents(GymnasiumAgents):
    """An agent plays while it is observed, and until it is flagged. Once flagged, it is gone for the episode."""

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env, agents_in(env))
        self._keyed = not isinstance(getattr(env, "action_space", None), spaces.Tuple)
        self._listed = bool(self._keyed and _declared(env, self._pairs))
        self._gone: set[Any] = set()
        self._observed: list[Any] = []
        self._asks_only_the_living = False  # RLlib's do, and they are known by their `__all__`
        if self._masks is None and _lists_available_actions(env):
            self._masks = self._available_actions

    def reset(self, seed: int | None = None, options: dict | None = None) -> tuple[dict, dict]:
        observation, info = self.raw_reset(seed, options)
        self._gone = set()
        return self._see(observation), self._infos(info)

    def step(self, actions: dict) -> tuple[dict, dict, dict, dict, dict]:
        observation, reward, terminated, truncated, info = self.raw_step(self.joined(actions))
        rewards = self._for_each(reward, "rewards")
        terminations = self._flags(terminated, "terminations")
        truncations = self._flags(truncated, "truncations")
        self._asks_only_the_living |= EVERYONE in terminations or EVERYONE in truncations
        self._gone.update(each for each in self._pairs if any(endings_of(each, terminations, truncations)))
        return self._see(observation), rewards, terminations, truncations, self._infos(info)

    def joined(self, actions: Mapping) -> Any:
        """Join the agents' actions into one for the environment.

        Agents that have left get idle ones, if it needs them.
        """
        if self._keyed and self._asks_only_the_living:
            return dict(actions)
        asked = self._observed if self._keyed else self.possible_agents
        whole = {each: actions[each] if each in actions else idle_action(self.action_space(each)) for each in asked}
        return whole if self._keyed else tuple(whole.values())

    def _available_actions(self) -> dict[Any, Any]:
        available = self._by_agent(attribute_of(self.env, "get_avail_actions")(), "available actions")
        return {agent: unit_mask(own, *choice_counts(self.action_space(agent))) for agent, own in available.items()}

    def _share_mask(self, mask: Any) -> dict[Any, Any]:
        sizes = [sum(choice_counts(done)) for _, done in self._pairs.values()]
        if not isinstance(mask, Mapping) and len(mask) == sum(sizes) != len(sizes):  # all in one row
            mask = np.split(np.asarray(mask), np.cumsum(sizes[:-1]))
        return self._by_agent(mask, "action masks")

    def _see(self, observation: Any) -> dict[Any, Any]:
        if self._keyed and isinstance(observation, Mapping):  # what is not in the space is no agent's
            observation = {agent: own for agent, own in observation.items() if agent in self._pairs}
        observations = self._by_agent(observation, "observations")
        self._observed = list(observations)
        self.agents = [agent for agent in self.possible_agents if agent in observations and agent not in self._gone]
        return observations

    def _flags(self, flags: Any, what: str) -> dict[Any, Any]:
        if not isinstance(flags, Mapping) or EVERYONE not in flags:
            return self._for_each(flags, what)
        own = {agent: flag for agent, flag in flags.items() if agent != EVERYONE}
        return self._by_agent(own, what) | {EVERYONE: flags[EVERYONE]}

    def _infos(self, info: Any) -> dict[Any, Any]:
        if info is not None and not isinstance(info, Mapping):
            if not (isinstance(info, list | tuple) and all(isinstance(own, Mapping) for own in info)):
                raise UsageError(f"The environment's info must be a dict, or one for each agent, not {info!r:.60}.")
            return dict.fromkeys(self._pairs, {}) | (self._by_agent(info, "infos") if info else {})  # noqa: RUF024
        info = info or {}
        shared = {key: value for key, value in info.items() if key not in self._pairs and key != "action_mask"}
        masks = {} if mask_in(info) is None else self._share_mask(mask_in(info))
        infos = {each: {**shared, "action_mask": masks[each]} if each in masks else shared for each in self._pairs}
        return infos | {each: {**infos[each], **info[each]} for each in infos if isinstance(info.get(each), Mapping)}

    def _for_each(self, value: Any, what: str) -> dict[Any, Any]:
        return self._by_agent(value, what) if is_several(value) else dict.fromkeys(self._pairs, value)

    def _by_agent(self, values: Any, what: str) -> dict[Any, Any]:
        agents = self.possible_agents
        if isinstance(values, Mapping):
            if not self._keyed:  # by place, too
                values = {agents[key] if key in range(len(agents)) else key: own for key, own in values.items()}
            require_agents(values, self._pairs, what)
            return dict(values)
        if not hasattr(values, "__len__") or len(values) != len(agents):
            given = f"{len(values)}" if hasattr(values, "__len__") else f"a {type(values).__name__}"
            raise UsageError(f"The environment has {len(agents)} agents, and gave {given} for their {what}.")
        if self._keyed and not self._listed and self._observed != [each for each in agents if each in self._observed]:
            raise UsageError(
                f"The environment's {what} could be in the order of its space, {agents}, or of its observations, "
                f"{self._observed}. Key them by agent, or list the agents in possible_agents."
            )
        return dict(zip(agents, values, strict=True))
