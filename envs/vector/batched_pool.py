"""A BatchedEnv, checked and flattened."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import Future

import numpy as np
from gymnasium import spaces

from marl.envs.batched import BatchedEnv, Observation, restarts_alone
from marl.envs.calling import reset_with
from marl.envs.curriculum import Heard, Listener, Options, check_options
from marl.envs.hosting.proxies import BatchedEnvProxy
from marl.envs.specs import targets
from marl.envs.specs.actions import Actions
from marl.envs.specs.encoding import ObsBatch, Slots
from marl.envs.specs.groups import Agent, agent_names, form_team
from marl.envs.specs.options import EnvOptions
from marl.envs.specs.spaces import (
    EnvValue,
    Layout,
    carries_state,
    find_mask,
    layout_of,
    plain_array,
    sample_of,
    space_like,
)
from marl.envs.vector.pool import EnvPool, Fault, Transition, no_targets
from marl.envs.vector.worker import START_UP, EnvWorker
from marl.errors import BadSample, ConfigError


class BatchedEnvPool(EnvPool):
    """The envs of one BatchedEnv, which has one worker."""

    steps_apart = False

    def __init__(self, workers: list[EnvWorker], options: EnvOptions) -> None:
        (worker,) = workers
        super().__init__(workers, worker.context.num_envs)
        env: BatchedEnv = worker.env
        layout, actions = _checked_spaces(env, self.num_envs, options)
        leaves = layout.get("entries", [[None, layout]])
        self._parts = [(key, kind, shape) for key, leaf in leaves for kind, shape in leaf.items()]
        self._listener: Listener | None = None  # until the env is known to read its options
        if self._is_first:
            check_options(options.stages, lambda stage, seed: worker.call("reset", self._try, stage, seed))
        seeds = [worker.context.seed]
        first = worker.call("reset", reset_with, options.reset_options, env.reset, np.array([0]), seeds)
        for error in first.failed.values():
            raise error
        state = space_like(() if first.state is None else plain_array(first.state)[0])
        self._ids = list(env.possible_agents)
        masks = "" if first.action_mask is None else "info"
        if not masks and _mask_of(first, actions) is not None:
            masks = "observation"
        agents = [Agent(id, layout, actions, masks) for id in agent_names(self._ids)]
        self.observation_spaces = [env.observation_space] * len(self._ids)
        team = form_team(
            agents, options.groups, layout_of(state), targets.declared_by(env), options.self_play
        )
        self._set_team(team, state, options)
        self.has_simulators = restarts_alone(env)
        self._time_limit, self._lengths = options.time_limit or math.inf, np.zeros(self.num_envs, int)
        self._slots, self._decode = Slots(self.team, self._ids), actions.decoder()
        self._env, self._baselines = env, env.baselines()
        self.baselines, self.stand_in = list(self._baselines), env.stand_in
        self._latest = ObsBatch.empty(self.raw_team, self.num_envs)

    def take(self, index: int) -> None:
        self._env, self._listener = self.workers[0].env, None
        self._baselines = self._env.baselines()

    def restarted_with(self, envs: list[int]) -> list[int]:
        alone = len(envs) == 1 and restarts_alone(self._env)
        return envs if alone and not self.workers[0].abandoned else list(range(self.num_envs))

    def relaunch(self, envs: list[int]) -> Future[None]:
        if len(envs) == self.num_envs:
            return super().relaunch(envs)
        return self.workers[0].start(START_UP, self._env.restart, envs[0])

    def reset(self, indices: np.ndarray, seeds: Sequence[int]) -> ObsBatch:
        try:
            observation = self.workers[0].call("reset", self._reset_env, indices, seeds)
            obs_batch = self._obs_batch(observation, indices, np.zeros(len(indices), bool))
        except Exception as error:
            touched = indices.tolist() if isinstance(error, BadSample) else list(range(self.num_envs))
            self.on_fault(Fault(touched, error))
            return ObsBatch.empty(self.team, len(indices))
        self._latest.put(indices, obs_batch)
        self._lengths[indices] = 0
        for script in self.scripts:
            for env in indices.tolist():
                script.reset(env)
        return self._preprocessor.begin(obs_batch, indices)

    def step(self, actions: np.ndarray) -> Transition:
        return self._advance(self._decode(actions))

    def observed(self, env: int) -> dict[int, EnvValue]:
        present = np.flatnonzero(self._latest.present[env]).tolist()
        return {slot: self._unflatten(env, slot) for slot in present}

    def render(self, env: int, insist: bool) -> np.ndarray | None:
        return self.workers[0].call("render", self._env.render, env)

    def step_baseline(self, name: str, obs_batch: ObsBatch) -> Transition:
        # No state: a baseline knows what the policy knows.
        seen = Observation(self._unflatten(), None, obs_batch.present, self._own_mask(obs_batch.action_mask))
        return self._advance(self.workers[0].call(f"the baseline {name}", self._baselines[name], seen))

    def _try(self, options: Options, seed: int) -> Heard:
        self._listener = self._listener or Listener(self._own_env)
        reset_with(options, self._listener.around(self._own_env.reset), np.array([0]), [seed])
        return self._listener.heard()

    def _reset_env(self, indices: np.ndarray, seeds: Sequence[int]) -> Observation:
        if self._listener and self._listener.is_satisfied(self.reset_options):
            self._listener = None
        reset = self._listener.around(self._own_env.reset) if self._listener else self._env.reset
        return reset_with(self.reset_options, reset, indices, seeds)

    @property
    def _own_env(self) -> BatchedEnv:
        env = self.workers[0].env
        return env.env if isinstance(env, BatchedEnvProxy) else env

    def _unflatten(self, *index: int) -> EnvValue:
        """The latest observations in the env's own structure."""
        rest, parts = {"image": self._latest.pixels[index], "shape": self._latest.obs[index]}, {}
        for key, kind, shape in self._parts:
            own, rest[kind] = np.split(rest[kind], [math.prod(shape)], -1)
            parts[key] = own.reshape(*own.shape[:-1], *shape)
        return parts.get(None, parts)

    def _flatten(self, obs: EnvValue, obs_batch: ObsBatch) -> None:
        shape, flat = obs_batch.present.shape, defaultdict(list)
        for key, kind, size in self._parts:
            if key is not None and not (isinstance(obs, Mapping) and key in obs):
                raise BadSample(f"The BatchedEnv's `obs` lacks the key {key!r}.", sample_of(obs, "obs"))
            name, value = ("obs", obs) if key is None else (f"obs[{key!r}]", obs[key])
            array = _checked(name, value, (*shape, *size), np.uint8 if kind == "image" else np.float32)
            flat["pixels" if kind == "image" else "obs"].append(array.reshape(*shape, -1))
        for name, arrays in flat.items():
            setattr(obs_batch, name, np.concatenate(arrays, -1) if len(arrays) > 1 else arrays[0])

    def _own_mask(self, mask: np.ndarray) -> np.ndarray:
        """A view of the mask in the env's shape."""
        return mask[:, :, 0] if self.team.agents[0].actions.is_discrete else mask

    def _run_scripts(self, actions: np.ndarray) -> np.ndarray:
        actions, masks = np.array(actions), self._own_mask(self._latest.action_mask)
        for env in range(self.num_envs):
            seen = {self._ids[slot]: obs for slot, obs in self.observed(env).items()}
            infos = {id: {"action_mask": masks[env, self._slots[id]]} for id in seen}
            for script in self.scripts:
                for id, action in script.act(env, self._slots, seen, infos).items():
                    actions[env, self._slots[id]] = action
        return actions

    def _advance(self, actions: np.ndarray) -> Transition:
        try:
            return self._step(actions)
        except Exception as error:
            self.on_fault(Fault(list(range(self.num_envs)), error))
            # A new one, since a reset writes into it, and the caller keeps the one before.
            self._latest = ObsBatch.empty(self.raw_team, self.num_envs)
            return Transition.blank(self.team, self.num_envs)

    def _step(self, actions: np.ndarray) -> Transition:
        if self.scripts:
            actions = self.workers[0].call("a group's script", self._run_scripts, actions)
        step, acted = self.workers[0].call("step", self._env.step, actions), self._latest.present
        envs, agents = self.num_envs, len(self.team.agents)
        if is_one := np.ndim(step.reward) == 1:
            reward = np.repeat(_checked("reward", step.reward, (envs,), np.float32)[:, None], agents, 1)
        else:
            reward = _checked("reward", step.reward, (envs, agents), np.float32)
        terminated = _checked("terminated", step.terminated, (envs,), bool)
        truncated = _checked("truncated", step.truncated, (envs,), bool) & ~terminated
        self._lengths += 1
        late = terminated & (self._lengths >= self._time_limit)
        terminated, truncated = terminated & ~late, truncated | late
        metrics = {name: _checked(name, value, (envs,), float) for name, value in step.metrics.items()}
        wanted = no_targets(self.team, envs)
        targets.write(wanted, self._target_columns, step.targets)
        self._latest = obs_batch = self._obs_batch(step.observation, np.arange(envs), terminated | truncated)
        if step.observation.present is not None:
            # Some envs show no one once an episode is over, but a truncation needs agents to bootstrap from.
            empty = truncated & ~obs_batch.present.any(1)
            obs_batch.present[empty] = acted[empty]
        obs_batch = self._preprocessor.advance(obs_batch)
        one_reward = np.full(envs, is_one)
        return Transition(obs_batch, reward, terminated, truncated, metrics, wanted, one_reward, set())

    def _obs_batch(self, seen: Observation, indices: np.ndarray, over: np.ndarray) -> ObsBatch:
        for env, error in seen.failed.items():
            self.on_fault(Fault([int(env)], error))
        count, state = len(over), self.raw_team.state
        shape, obs_batch = (count, len(self.team.agents)), ObsBatch.empty(self.raw_team, count)
        self._flatten(seen.obs, obs_batch)
        if "image" in state:
            pixels = _checked("state", seen.state, (count, *state["image"]), np.uint8)
            obs_batch.state_pixels = pixels.reshape(count, -1)
        elif "shape" in state:
            values = _checked("state", seen.state, (count, *state["shape"]), np.float32)
            obs_batch.state = values.reshape(count, -1)
        if seen.present is None:
            obs_batch.present[:] = True
        else:
            obs_batch.present = _checked("present", seen.present, shape, bool)
            obs_batch.obs[~obs_batch.present & (obs_batch.present.any(1, keepdims=True) | ~over[:, None])] = 0
        if (given := _mask_of(seen, self.team.agents[0].actions)) is not None:
            mask = self._own_mask(obs_batch.action_mask)
            mask &= _checked("action_mask", given, mask.shape, bool)
            empty = ~obs_batch.action_mask.max(-1)
            for row, slot in np.argwhere(empty.any(-1) & obs_batch.present & ~over[:, None]):
                name, env = self.team.agents[slot].name, int(indices[row])
                message = f"The action mask of {name} in env {env} allows no action, yet it must act."
                self.on_fault(Fault([env], BadSample(message, sample_of(mask[row], "mask"))))
            obs_batch.action_mask |= empty[..., None] & self.team.everyone.real_actions
        return obs_batch


def _checked_spaces(env: BatchedEnv, num_envs: int, options: EnvOptions) -> tuple[Layout, Actions]:
    """One agent's layout and actions. Refuses an env that breaks the protocol."""
    name = type(env).__name__
    for attribute in ("num_envs", "possible_agents", "observation_space", "action_space"):
        if not hasattr(env, attribute):
            raise ConfigError(f"{name} is a BatchedEnv, so it must set `{attribute}`.")
    if env.num_envs != num_envs:
        raise ConfigError(
            f"{name} holds {env.num_envs} envs, but num_envs_per_env_runner is {num_envs}. "
            "Size it by marl.context().num_envs."
        )
    space = env.observation_space
    boxes = space.spaces if isinstance(space, spaces.Dict) else {None: space}
    if not all(isinstance(each, spaces.Box) for each in boxes.values()):
        raise ConfigError(f"A BatchedEnv observes through a Box or a Dict of them, but {name} has {space}.")
    hides_state = options.observed_state == "global"
    if carries_state(space) and not options.observed_state and len(env.possible_agents) > 1:
        raise ConfigError(
            f"{name} observes a `state` beside `obs`. If it is each agent's own reading, set "
            "`observed_state: own`. Give a global state as the Observation's own field."
        )
    layout, actions = layout_of(space, hides_state=hides_state), Actions.of(env.action_space)
    if actions.parts:
        raise ConfigError(f"A BatchedEnv takes its actions as one array, but {name} has {env.action_space}.")
    if options.max_agents:
        raise ConfigError(f"max_agents is for envs whose spaces are lists, and {name} is a BatchedEnv.")
    if dict(layout.get("entries", [(None, layout)])).keys() != boxes.keys():
        raise ConfigError(f"{name} must give its masks and state as the Observation's own fields.")
    return layout, actions


def _mask_of(seen: Observation, actions: Actions) -> object:
    """Its own field, or else a key of its observations, such as `avail_actions`."""
    return find_mask(seen.obs, None) if seen.action_mask is None and actions.choices else seen.action_mask


def _checked(name: str, value: object, shape: tuple[int, ...], dtype: type) -> np.ndarray:
    array = plain_array(value)
    if array.shape != shape:
        message = f"The BatchedEnv returned `{name}` with shape {array.shape}; it must be {shape}."
        raise BadSample(message, sample_of(array, name))
    if dtype is np.uint8 and array.dtype.kind == "f":
        message = f"The BatchedEnv returned `{name}` as {array.dtype}; it must be uint8."
        raise BadSample(message, sample_of(array, name))
    return array.astype(dtype)
