"""Wraps a BatchedEnv as a PettingZoo ParallelEnv, for use with other libraries or by hand."""

import inspect
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

from marl.devices.context import TRAINING_SEEDS, context, entered
from marl.envs.batched import BatchedEnv, Observation
from marl.envs.calling import reset_with
from marl.envs.specs.spaces import EnvValue

ByAgent = dict[Hashable, EnvValue]


def parallel_env(create: Callable[..., BatchedEnv], /, **config: object) -> ParallelEnv:
    """Builds a `BatchedEnv` of size one, and wraps it as a PettingZoo `ParallelEnv`.

    Args:
        create: The `BatchedEnv` class, or a function that builds one.
        **config: Keyword arguments for `create`.

    Returns:
        The wrapped env. Its infos hold any action masks, metrics, flags and auxiliary targets.
    """
    with entered(replace(context(), num_envs=1)):
        return _ParallelView(create(**config))


class _ParallelView(ParallelEnv):
    """The only env of a BatchedEnv, with its arrays as dicts by agent."""

    render_mode = "rgb_array"

    def __init__(self, env: BatchedEnv) -> None:
        self._env, self.metadata = env, {"name": type(env).__name__}
        self.possible_agents = list(env.possible_agents)
        self.agents: list[Hashable] = []
        self.auxiliary_targets = env.auxiliary_targets
        self._rng = np.random.default_rng()

    def observation_space(self, agent: Hashable) -> spaces.Space:
        return self._env.observation_space

    def action_space(self, agent: Hashable) -> spaces.Space:
        return self._env.action_space

    def state(self) -> np.ndarray:
        if self._seen.state is None:
            raise NotImplementedError(f"{self.metadata['name']} has no global state.")
        return np.array(self._seen.state[0])

    def reset(
        self, seed: int | None = None, options: Mapping[str, object] | None = None
    ) -> tuple[ByAgent, ...]:
        if seed is not None:
            self._rng = np.random.default_rng(seed)
        else:
            seed = int(self._rng.integers(TRAINING_SEEDS))
        takes_options = "options" in inspect.signature(self._env.reset).parameters
        self._record(reset_with(options if takes_options else None, self._env.reset, np.array([0]), [seed]))
        return self._by_agent(self.agents, {}, {})

    def step(self, actions: Mapping[Hashable, EnvValue]) -> tuple[ByAgent, ...]:
        space, before = self._env.action_space, self.agents
        rows = np.zeros((1, len(self.possible_agents), *(space.shape or ())), space.dtype)
        for agent, action in actions.items():
            rows[0, self.possible_agents.index(agent)] = action
        step = self._env.step(rows)
        self._record(step.observation)
        agents = list(dict.fromkeys([*before, *self.agents]))
        metrics = {name: float(each[0]) for name, each in step.metrics.items()}
        observations, infos = self._by_agent(agents, metrics, step.targets)
        for info in infos.values():
            info.update({name: bool(each[0]) for name, each in step.flags.items()})
        paid = np.broadcast_to(step.reward[0], len(self.possible_agents)).tolist()
        over = step.terminated[0] or step.truncated[0]
        left = set() if over else set(agents) - set(self.agents)
        terminated = {agent: bool(step.terminated[0]) or agent in left for agent in agents}
        truncated = {agent: bool(over and not terminated[agent]) for agent in agents}
        self.agents = [] if over else self.agents
        rewards = {agent: paid[self.possible_agents.index(agent)] for agent in agents}
        return observations, rewards, terminated, truncated, infos

    def render(self) -> np.ndarray | None:
        return self._env.render(0)

    def close(self) -> None:
        self._env.close()

    def _record(self, seen: Observation) -> None:
        for error in seen.failed.values():
            raise error
        self._seen = seen
        slots = enumerate(self.possible_agents)
        self.agents = [agent for slot, agent in slots if seen.present is None or seen.present[0, slot]]

    def _by_agent(
        self, agents: list[Hashable], metrics: dict[str, float], targets: Mapping[str, np.ndarray]
    ) -> tuple[ByAgent, ByAgent]:
        observations: ByAgent = {}
        infos: ByAgent = {agent: {"metrics": metrics} if metrics else {} for agent in agents}
        for agent in agents:
            slot = self.possible_agents.index(agent)
            observations[agent] = _agent_obs(self._seen.obs, self._env.observation_space, slot)
            if self._seen.action_mask is not None:
                infos[agent]["action_mask"] = np.array(self._seen.action_mask[0, slot], np.int8)
            if targets:
                infos[agent]["targets"] = {name: each[0, slot] for name, each in targets.items()}
        return observations, infos


def _agent_obs(obs: EnvValue, space: spaces.Space, slot: int) -> object:
    if isinstance(space, spaces.Dict):
        return {key: _agent_obs(obs[key], inner, slot) for key, inner in space.items()}
    return np.array(obs[0, slot], space.dtype)
