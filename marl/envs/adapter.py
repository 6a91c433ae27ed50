"""Copies of a PettingZoo or Gymnasium environment as one batch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import gymnasium
import numpy as np

from marl.envs.actions import each_native, mask_in, mask_method
from marl.envs.aec.marks import from_aec
from marl.envs.batched import BatchOptions, TimeStep
from marl.envs.copying import snapshot
from marl.envs.figures import Figures, FigureSheet
from marl.envs.foreign import (
    NO_POSITIONS,
    ForeignEnv,
    checked_infos,
    declared_spec,
    refuse_running_statistics,
)
from marl.envs.joint import JointAgents, agents_in, holds_several
from marl.envs.outcomes import (
    EVERYONE,
    as_reward,
    endings_of,
    is_newcomer,
    no_choice,
    none_set,
    not_exiting,
    require_agents,
)
from marl.envs.pymarl import PyMARLAgents, is_pymarl
from marl.envs.spec import EnvSpec, Observation
from marl.envs.split import OneAgent
from marl.envs.turns import Waiting
from marl.envs.walker_metrics import WalkerMetrics, stock_metrics
from marl.errors import RunError, UsageError, in_one_line


class Adapter(ForeignEnv):
    def __init__(self, envs: Sequence[Any], options: BatchOptions) -> None:
        if len({id(getattr(env, "unwrapped", env)) for env in envs}) < len(envs) and envs[0] is not None:
            raise UsageError("The factory returned the same environment twice. Make a new one in each call.")
        with not_exiting("first step"):
            is_gymnasium = isinstance(envs[0], gymnasium.Env) and not is_pymarl(envs[0])
            several = is_gymnasium and holds_several(envs[0], options.agents)
            self._envs = _as_parallel(envs, several, options)
        spec = _spec(self._envs[0], options)
        could_be_several = is_gymnasium and not several and len(agents_in(envs[0])) > 1
        self._lists_waiting = getattr(self._envs[0], "lists_waiting", False)
        self._turns = Waiting(options, self._lists_waiting)
        super().__init__(self._turns.updated(replace(spec, could_be_several=could_be_several)), options)
        self._everyone = dict.fromkeys(self._envs[0].possible_agents)
        self._masks = [mask_method(env) if spec.layout.heads else None for env in self._envs]
        self._acting: list[list[Any]] = [[] for _ in self._envs]  # the environment's own agent keys
        self._waiting_agents: list[list[Any]] = [[] for _ in self._envs]
        self._observations: list[Mapping] = [{} for _ in self._envs]
        self._infos: list[Mapping] = [{} for _ in self._envs]
        # Copies may share their buffers. Snapshots take time, so each step makes them only once someone has asked.
        self._keeps_observations = False
        self._keeps_infos = False

    def _begin(self, copies: np.ndarray, seeds: np.ndarray) -> Observation:
        seen = self.spec.blank(len(copies))
        for row, (copy, seed) in enumerate(zip(copies.tolist(), seeds.tolist(), strict=True)):
            self._infos[copy] = snapshot(self._infos[copy])  # the last step's, which a reset may clear
            observations, infos = _reset(self._envs[copy], seed)
            self._acting[copy] = list(self._envs[copy].agents)
            self._waiting_agents[copy] = list(self._envs[copy].waiting) if self._lists_waiting else []
            self._turns.begin(copy)
            infos = self._read(seen, row, copy, [], observations, infos)
            self._observations[copy] = snapshot(observations)
            if self.spec.layout.heads and infos and not self.masks_in_infos:
                self.masks_in_infos = any(
                    mask_in(infos.get(agent)) is not None and mask_in(observations[agent]) is None
                    for agent in self._acting[copy]
                )
        if not self._begun:  # some make what they wrap only as they reset
            refuse_running_statistics(self._envs[0])
        return seen

    def _advance(self, copies: np.ndarray, actions: np.ndarray) -> TimeStep:
        seen = self.spec.blank(len(copies))
        timestep = TimeStep(seen, np.zeros(seen.alive.shape, np.float32), *np.zeros((2, *seen.alive.shape), bool))
        native = [each_native(space, actions[:, seat]) for seat, space in enumerate(self.spec.action_spaces)]
        self._sheet = FigureSheet(self.spec.agents, len(copies))
        with not_exiting("step()"):
            for row, copy in enumerate(copies.tolist()):
                self._advance_one(timestep, row, copy, native)
                if self.notes_figures:
                    self._sheet.read(row, self._infos[copy])
                if self._keeps_observations:
                    self._observations[copy] = snapshot(self._observations[copy])
                if self._keeps_infos:
                    self._infos[copy] = snapshot(self._infos[copy])
        self._turns.pay_withheld(timestep.rewards, copies, self.spec)
        self.spec = self._turns.updated(self.spec)
        return timestep

    def _advance_one(self, timestep: TimeStep, row: int, copy: int, actions: list[Callable[[int], Any]]) -> None:
        spec = self.spec
        env = self._envs[copy]
        acted = {agent: spec.index(agent) for agent in self._acting[copy]}
        result = env.step({agent: actions[i](row) for agent, i in acted.items()})
        observations, paid, ended, cut_off, self._infos[copy] = self._checked(result)
        if self._turns.expects_nobody(copy) and list(env.agents) == self._acting[copy] and none_set(ended, cut_off):
            for agent, i in acted.items():  # as on most steps, nobody has come or gone
                timestep.rewards[row, i] = as_reward(paid.get(agent, 0.0), agent)
            if len(acted) < len(self._everyone):
                self._turns.withhold(copy, paid, acted)
            self._read(timestep.observation, row, copy, [], observations, self._infos[copy])
            return
        staying = dict.fromkeys(agent for agent in env.agents if not any(endings_of(agent, ended, cut_off)))
        newcomers = [
            agent for agent in env.agents if agent not in staying and is_newcomer(self._infos[copy].get(agent))
        ]
        self._acting[copy] = [*staying, *newcomers]
        out_of_time = False
        leaving = []
        there = acted | {agent: spec.index(agent) for agent in self._waiting_agents[copy]}
        left = env.waiting if self._lists_waiting else [agent for agent in there if agent not in staying]
        left = [agent for agent in left if not any(endings_of(agent, ended, cut_off))]
        self._waiting_agents[copy] = self._turns.among(copy, left, acted, self._acting[copy], observations, paid)
        for agent in self._turns.payees(copy, paid, there):
            timestep.rewards[row, spec.index(agent)] = as_reward(paid.get(agent, 0.0), agent)
        for agent, i in there.items():
            if agent not in staying and agent not in self._waiting_agents[copy]:
                # With no last observation there is nothing to bootstrap from.
                if (
                    endings_of(agent, ended, cut_off) == (False, True)
                    and agent in observations
                    and agent not in newcomers
                ):
                    timestep.truncated[row, i] = out_of_time = True
                else:
                    timestep.terminated[row, i] = True
                if agent in observations:
                    leaving.append(agent)
        self._read(timestep.observation, row, copy, leaving, observations, self._infos[copy], out_of_time)

    def _checked(self, result: Any) -> tuple[Mapping, Mapping, Mapping, Mapping, Mapping]:
        if not (isinstance(result, tuple) and len(result) == 5 and all(hasattr(part, "get") for part in result[:4])):
            raise UsageError("step() must return five dicts: observations, rewards, terminations, truncations, infos.")
        observations, rewards, terminations, truncations, infos = result
        require_agents(rewards, self._everyone, "rewards")
        for flags, what in ((terminations, "terminations"), (truncations, "truncations")):
            if EVERYONE not in flags and self._everyone.keys().isdisjoint(flags):
                require_agents(flags, self._everyone, what)
        return observations, rewards, terminations, truncations, checked_infos(infos, "step()")

    def _read(
        self,
        seen: Observation,
        row: int,
        copy: int,
        leaving: list[Any],
        observations: Mapping,
        infos: Mapping,
        out_of_time: bool = False,
    ) -> Mapping:
        """Fill one row of `seen` from a copy, and return the copy's infos with any positions and masks added."""
        env = self._envs[copy]
        acting = self._acting[copy]
        masks_of = self._masks[copy]
        waiting = self._waiting_agents[copy]
        self._observations[copy] = observations
        for agent in acting:
            seen.alive[row, self.spec.index(agent)] = True
        for index in map(self.spec.index, waiting):
            seen.alive[row, index] = seen.waiting[row, index] = True
        observed = acting + leaving + [agent for agent in waiting if agent in observations]
        if self.spec.position_size:
            infos = _with_positions(env, infos)
        if masks_of is not None and (acting or out_of_time):
            infos = _with(infos, "action_mask", masks_of(acting))
        if stuck := self.spec.read(seen, row, observed, observations, infos):
            raise no_choice(stuck[0])
        if self.spec.state_size and (acting or out_of_time):  # some have no state once all have terminated
            try:
                seen.global_state[row] = np.ravel(env.state())
            except Exception as error:
                raise RunError(f"env.state() failed, so drop --use-state: {in_one_line(error)}") from error
        return infos

    def _frame(self, copy: int) -> Any:
        return self._envs[copy].render()

    def infos(self, copy: int) -> Mapping:
        self._keeps_infos = True
        return self._infos[copy]

    def figures(self, copies: np.ndarray) -> Figures:
        return self._sheet.figures

    def own_observation(self, copy: int, seat: int, seen: Observation) -> Any:
        self._keeps_observations = True
        return snapshot(self._observations[copy][self._envs[copy].possible_agents[seat]])

    def walker_metrics(self, copy: int) -> WalkerMetrics | None:
        return stock_metrics(self._envs[copy])


def _as_parallel(envs: Sequence[Any], several: bool, options: BatchOptions) -> list[Any]:
    if is_pymarl(envs[0]):
        return [PyMARLAgents(env) for env in envs]
    if isinstance(envs[0], gymnasium.Env):
        return [JointAgents(env) if several else OneAgent(env) for env in envs]
    if not getattr(envs[0], "possible_agents", None):
        raise UsageError(
            f"The factory returned a {type(envs[0]).__name__}. It must return a gymnasium.Env, a marl.VectorEnv, "
            "a PettingZoo environment that lists its possible_agents, or one with PyMARL's get_env_info()."
        )
    if str(getattr(envs[0], "metadata", {}).get("name")).startswith("pistonball"):
        for env in envs:  # with no render mode, its pictures never change
            env.unwrapped.render_mode = env.unwrapped.render_mode or "rgb_array"
    return from_aec(envs, options)


def _reset(env: Any, seed: int) -> tuple[Mapping, Mapping]:
    with not_exiting("reset()"):
        result = env.reset(seed=seed)
    if not (isinstance(result, tuple) and len(result) == 2):
        raise UsageError("The environment's reset() must return (observations, infos).")
    return result[0], checked_infos(result[1], "reset()")


def _spec(env: Any, options: BatchOptions) -> EnvSpec:
    walkers = str(getattr(env, "metadata", {}).get("name")).startswith("multiwalker")
    spec = declared_spec(env, "line" if walkers else "full")
    if options.positions:
        info = _with_positions(env, _reset(env, 0)[1]).get(env.agents[0])
        if not isinstance(info, Mapping) or info.get("position") is None:
            raise UsageError(NO_POSITIONS)
        spec = replace(spec, position_size=int(np.size(info["position"])))
    if options.state:
        _reset(env, 0)
        try:
            spec = replace(spec, state_size=np.asarray(env.state(), np.float32).size)
        except Exception as error:
            raise UsageError(f"--use-state needs env.state() to return an array: {in_one_line(error)}") from error
    return spec


def _with(infos: Mapping, name: str, values: Mapping) -> Mapping:
    """Return `infos` with each agent's value under `name`, unless that agent's info already has one."""
    infos = dict(infos)
    for agent, value in values.items():
        own = infos[agent] if isinstance(infos.get(agent), Mapping) else {}
        infos[agent] = own if own.get(name) is not None else {**own, name: value}
    return infos


def _with_positions(env: Any, infos: Mapping) -> Mapping:
    """Return `infos` with the positions that MPE and MAgent keep elsewhere."""
    env = getattr(env, "unwrapped", env)
    bodies = getattr(getattr(env, "world", None), "agents", None)
    if bodies and hasattr(getattr(bodies[0], "state", None), "p_pos"):
        return _with(infos, "position", {body.name: body.state.p_pos for body in bodies})
    if hasattr(env, "handles") and hasattr(getattr(env, "env", None), "get_pos"):
        grid = env.env
        armies = (zip(grid.get_agent_id(each).tolist(), grid.get_pos(each), strict=True) for each in env.handles)
        return _with(infos, "position", {env.possible_agents[seat]: at for army in armies for seat, at in army})
    return infos
