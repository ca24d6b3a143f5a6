"""A runner's envs behind one array interface, whatever their kind."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from marl.envs.batched import BatchedEnv, Observation
from marl.envs.encoding import Sight
from marl.envs.groups import Agent, Team, agent_name, form_team
from marl.envs.host import Host
from marl.envs.spaces import Actions, layout_of
from marl.errors import ConfigError, EnvError

Groups = Mapping[str, Sequence[Any]] | None


class Transition(NamedTuple):
    sight: Sight
    reward: np.ndarray  # float32 [E, N]
    terminated: np.ndarray  # bool [E]
    truncated: np.ndarray
    metrics: Mapping[str, np.ndarray]  # each [E]; NaN where an env gave none


class EnvBatch(ABC):
    """The arrays that it returns are new, and the caller's to keep."""

    team: Team
    num_envs: int
    hosts: list[Host]
    baselines: Sequence[str] = ()

    @abstractmethod
    def reset(self, indices: np.ndarray, seeds: Sequence[int]) -> Sight: ...

    @abstractmethod
    def step(self, actions: np.ndarray) -> Transition:
        """`actions` is `[E, N, width]`."""

    def step_baseline(self, name: str, sight: Sight) -> Transition:
        raise ConfigError(f"The env has no baseline {name!r}.")


class NativeBatch(EnvBatch):
    """Checks and flattens what a BatchedEnv returns."""

    def __init__(self, host: Host, groups: Groups) -> None:
        self.hosts, self._host = [host], host
        self._env: BatchedEnv = host.env
        env, name = self._env, type(host.env).__name__
        for attribute in ("num_envs", "possible_agents", "observation_space", "action_space"):
            if not hasattr(env, attribute):
                raise ConfigError(f"{name} is a BatchedEnv, so it must set `{attribute}`.")
        self.num_envs = env.num_envs
        if env.num_envs != host.context.num_envs:
            raise ConfigError(
                f"{name} holds {env.num_envs} envs, but num_envs_per_env_runner is {host.context.num_envs}. "
                "Size it by marl.context().num_envs."
            )
        if not isinstance(env.observation_space, spaces.Box):
            raise ConfigError(f"A BatchedEnv observes through a Box, but {name} has {env.observation_space}.")
        layout, actions = layout_of(env.observation_space), Actions.of(env.action_space)
        first = host.call("reset", env.reset, np.array([0]), [host.context.seed])
        self._state_shape = None if first.state is None else np.shape(first.state)[1:]
        state_size = 0 if self._state_shape is None else int(np.prod(self._state_shape))
        agents = [Agent(agent_name(id), layout, actions) for id in env.possible_agents]
        self.team = form_team(agents, groups, state_size)
        self._decode = actions.decoder()
        self._scripts: Mapping[str, Callable[[Observation], np.ndarray]] = env.baselines()
        self.baselines = list(self._scripts)

    def reset(self, indices: np.ndarray, seeds: Sequence[int]) -> Sight:
        observation = self._host.call("reset", self._env.reset, indices, seeds)
        return self._sight(observation, np.zeros(len(indices), bool))

    def step(self, actions: np.ndarray) -> Transition:
        return self._advance(self._decode(actions))

    def step_baseline(self, name: str, sight: Sight) -> Transition:
        obs = sight.obs.reshape(*sight.present.shape, *self._env.observation_space.shape)
        # No state: a baseline knows what the policy knows.
        seen = Observation(obs, None, sight.present, sight.action_mask)
        return self._advance(self._host.call(f"the baseline {name}", self._scripts[name], seen))

    def _advance(self, actions: np.ndarray) -> Transition:
        step = self._host.call("step", self._env.step, actions)
        envs, agents = self.num_envs, len(self.team.agents)
        if np.ndim(step.reward) == 1:
            reward = np.repeat(_checked("reward", step.reward, (envs,), np.float32)[:, None], agents, 1)
        else:
            reward = _checked("reward", step.reward, (envs, agents), np.float32)
        terminated = _checked("terminated", step.terminated, (envs,), bool)
        truncated = _checked("truncated", step.truncated, (envs,), bool) & ~terminated
        metrics = {name: _checked(name, value, (envs,), float) for name, value in step.metrics.items()}
        return Transition(
            self._sight(step.observation, terminated | truncated), reward, terminated, truncated, metrics
        )

    def _sight(self, seen: Observation, over: np.ndarray) -> Sight:
        shape = (len(over), len(self.team.agents))
        sight = Sight.empty(self.team, len(over))
        obs = _checked("obs", seen.obs, (*shape, *self._env.observation_space.shape), np.float32)
        sight.obs = obs.reshape(*shape, -1)
        if self._state_shape is not None:
            state = _checked("state", seen.state, (len(over), *self._state_shape), np.float32)
            sight.state = state.reshape(len(over), -1)
        if seen.present is None:
            sight.present[:] = True
        else:
            sight.present = _checked("present", seen.present, shape, bool)
            sight.obs[~sight.present] = 0
        if seen.action_mask is not None:
            sight.action_mask = _checked("action_mask", seen.action_mask, sight.action_mask.shape, bool)
            empty = ~sight.action_mask.any(-1)
            for env, slot in np.argwhere(empty & sight.present & ~over[:, None]):
                name = self.team.agents[slot].name
                raise EnvError(f"The action mask of {name} in env {env} allows no action, yet it must act.")
            sight.action_mask[empty] = True
        return sight


def _checked(name: str, value: Any, shape: tuple[int, ...], dtype: type) -> np.ndarray:
    array: np.ndarray = np.array(value.detach().cpu().numpy() if hasattr(value, "detach") else value, dtype)
    if array.shape != shape:
        raise EnvError(f"The BatchedEnv returned `{name}` with shape {array.shape}; it must be {shape}.")
    return array
