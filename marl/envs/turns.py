"""Games in which agents take turns, and so wait."""

from collections.abc import Collection, Mapping
from typing import Any

from pettingzoo import AECEnv


class Turns:
    """An AECEnv as a ParallelEnv whose `agents` is the one to move. All the others are `waiting`, and are observed."""

    def __init__(self, env: AECEnv) -> None:
        self.aec_env = env
        self.agents: list[Any] = []
        self.waiting: list[Any] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self.aec_env, name)

    def reset(self, seed: int | None = None) -> tuple[dict, dict]:
        self.aec_env.reset(seed=seed)
        return self._look()

    def step(self, actions: Mapping) -> tuple[dict, dict, dict, dict, dict]:
        env = self.aec_env
        env.step(actions[env.agent_selection])
        outcome = dict(env.rewards), dict(env.terminations), dict(env.truncations)
        observations, infos = self._look()
        return observations, *outcome, infos

    def _look(self) -> tuple[dict, dict]:
        """Then those who have just finished take the empty step that removes them."""
        env = self.aec_env
        seen = {agent: env.observe(agent) for agent in env.agents}, dict(env.infos)
        while env.agents and (env.terminations[env.agent_selection] or env.truncations[env.agent_selection]):
            env.step(None)
        self.agents = [env.agent_selection] if env.agents else []
        self.waiting = [agent for agent in env.agents if agent not in self.agents]
        return seen


class Waiting:
    """Tells, in a ParallelEnv, who has left `agents` with no flag to wait for a turn, and who is gone.

    On the step on which it leaves, either may be observed and paid. So until a later step has settled that the
    environment has turns, an agent waits only if it has handed over: another has come in as it left.
    """

    def __init__(self, copies: int, has_turns: bool) -> None:
        self.has_turns = has_turns
        self._away: list[dict[Any, bool]] = [{} for _ in range(copies)]  # all who left unflagged: did they hand over?

    def begin(self, copy: int) -> None:
        self._away[copy] = {}

    def expects_nobody(self, copy: int) -> bool:
        return not (self.has_turns or self._away[copy])

    def among(
        self, copy: int, left: list[Any], acted: Collection[Any], acting: list[Any], seen: Mapping, paid: Mapping
    ) -> list[Any]:
        """`left` were there and have no flag, but are not `acting` next."""
        away = self._away[copy]
        if self.expects_nobody(copy) and not left:
            return []
        handover = any(agent in acted for agent in left) and any(agent not in acted for agent in acting)
        # One that merely comes back may be a new agent of the same name.
        self.has_turns = self.has_turns or any(
            handed_over and handover if agent in acting else agent in seen or agent in paid
            for agent, handed_over in away.items()
        )
        if self.has_turns:
            return left if acting else []
        self._away[copy] = {
            agent: how for agent, how in (dict.fromkeys(left, handover) | away).items() if agent not in acting
        }
        return [agent for agent in left if handover and agent in acted and (agent in seen or agent in paid)]
