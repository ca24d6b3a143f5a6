"""A BatchedEnv of one, as a PettingZoo ParallelEnv, for other libraries and for playing by hand."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

from marl.devices.context import context, entered
from marl.envs.batched import BatchedEnv, Observation


def parallel_env(create: Callable[..., BatchedEnv], /, **config: Any) -> ParallelEnv:
    """Builds `create(**config)` as a batch of one. Masks and the env's metrics are in the infos."""
    with entered(replace(context(), num_envs=1)):
        return _ParallelView(create(**config))


class _ParallelView(ParallelEnv):
    render_mode = "rgb_array"

    def __init__(self, env: BatchedEnv) -> None:
        self._env, self.metadata = env, {"name": type(env).__name__}
        self.possible_agents = list(env.possible_agents)
        self.agents: list[Any] = []
        self.auxiliary_targets = env.auxiliary_targets
        self._rng = np.random.default_rng()

    def observation_space(self, agent: Any) -> spaces.Space:
        return self._env.observation_space

    def action_space(self, agent: Any) -> spaces.Space:
        return self._env.action_space

    def state(self) -> np.ndarray:
        if self._seen.state is None:
            raise NotImplementedError(f"{self.metadata['name']} has no global state.")
        return np.array(self._seen.state[0])

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[dict[Any, Any], ...]:
        if seed is not None:
            self._rng = np.random.default_rng(seed)
        self._take(self._env.reset(np.array([0]), [int(self._rng.integers(2**30)) if seed is None else seed]))
        return self._shown(self.agents, {})

    def step(self, actions: dict[Any, Any]) -> tuple[dict[Any, Any], ...]:
        space, before = self._env.action_space, self.agents
        rows = np.zeros((1, len(self.possible_agents), *(space.shape or ())), space.dtype)
        for agent, action in actions.items():
            rows[0, self.possible_agents.index(agent)] = action
        step = self._env.step(rows)
        self._take(step.observation)
        agents = list(dict.fromkeys([*before, *self.agents]))
        observations, infos = self._shown(
            agents, {name: float(each[0]) for name, each in step.metrics.items()}
        )
        for agent in agents if step.targets else ():
            slot = self.possible_agents.index(agent)
            infos[agent]["targets"] = {name: each[0, slot] for name, each in step.targets.items()}
        paid = np.broadcast_to(step.reward[0], len(self.possible_agents)).tolist()
        over = step.terminated[0] or step.truncated[0]
        terminated = {
            agent: bool(step.terminated[0] or not (over or agent in self.agents)) for agent in agents
        }
        truncated = {agent: bool(over and not terminated[agent]) for agent in agents}
        self.agents = [] if over else self.agents
        rewards = {agent: paid[self.possible_agents.index(agent)] for agent in agents}
        return observations, rewards, terminated, truncated, infos

    def render(self) -> np.ndarray | None:
        return self._env.render(0)

    def close(self) -> None:
        self._env.close()

    def _take(self, seen: Observation) -> None:
        for error in seen.failed.values():
            raise error
        self._seen = seen
        slots = enumerate(self.possible_agents)
        self.agents = [agent for slot, agent in slots if seen.present is None or seen.present[0, slot]]

    def _shown(self, agents: list[Any], metrics: dict[str, float]) -> tuple[dict[Any, Any], dict[Any, Any]]:
        observations, infos = {}, {}
        for agent in agents:
            slot, masks = self.possible_agents.index(agent), self._seen.action_mask
            observations[agent] = _own(self._seen.obs, self._env.observation_space, slot)
            info: dict[str, Any] = {"metrics": metrics} if metrics else {}
            infos[agent] = (
                info if masks is None else info | {"action_mask": np.array(masks[0, slot], np.int8)}
            )
        return observations, infos


def _own(obs: Any, space: spaces.Space, slot: int) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _own(obs[key], inner, slot) for key, inner in space.items()}
    return np.array(obs[0, slot], space.dtype)
