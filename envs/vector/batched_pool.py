"""A pool of one BatchedEnv, or of several shards of one, whose arrays it checks and flattens."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from marl.envs.batched import Observation, Step
from marl.envs.hosting.commands import Description, mask_of
from marl.envs.specs import targets
from marl.envs.specs.encoding import ObsBatch, Slots
from marl.envs.specs.options import EnvOptions
from marl.envs.specs.spaces import EnvValue, plain_array, sample_of
from marl.envs.vector.pool import EnvPool, Fault, Transition
from marl.envs.vector.worker import Call
from marl.errors import BadSample


class BatchedEnvPool(EnvPool):
    """Workers that each hold a BatchedEnv. There is one, unless `env_shard_size` divides the envs."""

    is_batched = True

    def _take_description(self, description: Description, options: EnvOptions) -> None:
        super()._take_description(description, options)
        layout, self._actions = self.raw_team.agents[0].observation, self.raw_team.agents[0].actions
        leaves = layout.get("entries", [[None, layout]])
        self._parts = [(key, kind, shape) for key, leaf in leaves for kind, shape in leaf.items()]
        self._ids, self._time_limit = description.agent_ids, options.time_limit or math.inf
        self._slots, self._decode = Slots(self.team, self._ids), self._actions.decoder()
        self._latest = [ObsBatch.empty(self.raw_team, len(envs)) for envs in self._envs_of]  # by worker

    def send_baseline(self, envs: np.ndarray, name: str) -> None:
        calls = {}
        for index in self._split(envs):
            worker, latest = self.workers[index], self._latest[index]
            # No state: a baseline knows what the policy knows.
            seen = Observation(self._unflatten(latest), None, latest.present, self._own_mask(latest))
            actions = worker.call(f"the baseline {name}", worker.execute, "baseline", name, seen)
            calls[index] = self._step_call(index, actions)
        self._send(calls)

    def observed(self, env: int) -> dict[int, EnvValue]:
        index, place = divmod(env, self._worker_size)
        latest = self._latest[index]
        return {
            slot: self._unflatten(latest, place, slot)
            for slot in np.flatnonzero(latest.present[place]).tolist()
        }

    def render(self, env: int, insist: bool) -> np.ndarray | None:
        worker = self.worker_of(env)
        return worker.call("render", worker.execute, "render", env % self._worker_size)

    def _reset_calls(self, envs: np.ndarray, seeds: Sequence[int]) -> dict[int, Call]:
        places, options = envs % self._worker_size, self.reset_options
        return {
            index: self._reset_call(envs[own].tolist(), places[own], seeds[own], options)
            for index, own in self._split(envs).items()
        }

    def _step_calls(self, envs: np.ndarray, actions: np.ndarray) -> dict[int, Call]:
        parts = self._split(envs).items()
        return {index: self._step_call(index, self._decode(actions[own])) for index, own in parts}

    def _step_call(self, index: int, actions: np.ndarray) -> Call:
        if not self.scripts:
            return Call("step", (actions,))
        actions = np.array(actions)  # a copy, for the scripts to overwrite
        return Call("step", (actions,), partial(self._run_scripts, index, actions))

    def _run_scripts(self, index: int, actions: np.ndarray) -> None:
        masks = self._own_mask(self._latest[index])
        for place, env in enumerate(self._envs_of[index].tolist()):
            seen = {self._ids[slot]: obs for slot, obs in self.observed(env).items()}
            infos = {id: {"action_mask": masks[place, self._slots[id]]} for id in seen}
            for script in self.scripts:
                for id, action in script.act(env, self._slots, seen, infos).items():
                    actions[place, self._slots[id]] = action

    def _read(self, indices: list[int], is_reset: bool) -> Transition | None:
        parts = []
        for index in indices:
            worker, call, envs = self.workers[index], self._calls.pop(index), self._envs_of[index]
            try:
                if is_reset:
                    parts.append(self._read_reset(index, call.arguments[0], worker.result(call)))
                else:
                    parts.append(self._read_step(index, worker.result(call)))
            except Exception as error:
                spoils_all = not (is_reset and isinstance(error, BadSample))
                self._faults.append(Fault((envs if spoils_all else envs[call.arguments[0]]).tolist(), error))
        return _joined(parts) if len(parts) > 1 else next(iter(parts), None)

    def _read_reset(self, index: int, places: np.ndarray, seen: Observation) -> Transition:
        envs = self._envs_of[index][places]
        obs_batch = self._obs_batch(index, seen, envs, np.zeros(len(envs), bool))
        self._latest[index].put(places, obs_batch)
        return Transition.blank(self.team, envs, obs_batch)

    def _read_step(self, index: int, step: Step) -> Transition:
        envs, acted = self._envs_of[index], self._latest[index].present
        count, agents = acted.shape
        if is_one := np.ndim(step.reward) == 1:
            reward = np.repeat(_checked("reward", step.reward, (count,), np.float32)[:, None], agents, 1)
        else:
            reward = _checked("reward", step.reward, (count, agents), np.float32)
        terminated = _checked("terminated", step.terminated, (count,), bool)
        truncated = _checked("truncated", step.truncated, (count,), bool) & ~terminated
        late = terminated & (self.lengths[envs] + 1 >= self._time_limit)
        terminated, truncated = terminated & ~late, truncated | late
        reported = {**step.metrics, **step.flags}
        metrics = {name: _checked(name, value, (count,), float) for name, value in reported.items()}
        obs_batch = self._obs_batch(index, step.observation, envs, terminated | truncated)
        if step.observation.present is not None:
            # Some envs show no one once an episode is over, but a truncation needs agents to bootstrap from.
            empty = truncated & ~obs_batch.present.any(1)
            obs_batch.present[empty] = acted[empty]
        result = Transition.blank(self.team, envs, obs_batch)
        targets.write(result.targets, self._target_columns, step.targets)
        result.flags.update(step.flags)
        result.one_reward[:], self._latest[index] = is_one, obs_batch
        return result._replace(reward=reward, terminated=terminated, truncated=truncated, metrics=metrics)

    def _obs_batch(self, index: int, seen: Observation, envs: np.ndarray, over: np.ndarray) -> ObsBatch:
        """The rows of `envs`, from what the worker at `index` returned. `over` marks ended episodes."""
        for place, error in seen.failed.items():
            self._faults.append(Fault([int(self._envs_of[index][int(place)])], error))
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
        if (given := mask_of(seen, self._actions)) is not None:
            mask = self._own_mask(obs_batch)
            mask &= _checked("action_mask", given, mask.shape, bool)
            empty = ~obs_batch.action_mask.max(-1)
            for row, slot in np.argwhere(empty.any(-1) & obs_batch.present & ~over[:, None]):
                name, env = self.team.agents[slot].name, int(envs[row])
                message = f"The action mask of {name} in env {env} allows no action, yet it must act."
                self._faults.append(Fault([env], BadSample(message, sample_of(mask[row], "mask"))))
            obs_batch.action_mask |= empty[..., None] & self.team.everyone.real_actions
        return obs_batch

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

    def _unflatten(self, obs_batch: ObsBatch, *index: int) -> EnvValue:
        """The observations at `index`, in the env's own structure."""
        rest, parts = {"image": obs_batch.pixels[index], "shape": obs_batch.obs[index]}, {}
        for key, kind, shape in self._parts:
            own, rest[kind] = np.split(rest[kind], [math.prod(shape)], -1)
            parts[key] = own.reshape(*own.shape[:-1], *shape)
        return parts.get(None, parts)

    def _own_mask(self, obs_batch: ObsBatch) -> np.ndarray:
        """A view of the action masks in the env's own shape."""
        return obs_batch.action_mask[:, :, 0] if self._actions.is_discrete else obs_batch.action_mask


def _joined(parts: list[Transition]) -> Transition:
    """The transitions of several shards, as one."""
    arrays = ("envs", "reward", "terminated", "truncated", "targets", "one_reward")
    joined = {name: np.concatenate([getattr(part, name) for part in parts]) for name in arrays}
    columns = zip(*(vars(part.obs_batch).values() for part in parts), strict=True)
    metrics = {
        name: np.concatenate([part.metrics.get(name, np.full(len(part.envs), np.nan)) for part in parts])
        for name in dict.fromkeys(name for part in parts for name in part.metrics)
    }
    obs_batch = ObsBatch(*map(np.concatenate, columns))
    flags = {name for part in parts for name in part.flags}
    return Transition(obs_batch=obs_batch, metrics=metrics, flags=flags, **joined)


def _checked(name: str, value: object, shape: tuple[int, ...], dtype: type) -> np.ndarray:
    array = plain_array(value)
    if array.shape != shape:
        message = f"The BatchedEnv returned `{name}` with shape {array.shape}; it must be {shape}."
        raise BadSample(message, sample_of(array, name))
    if dtype is np.uint8 and array.dtype.kind == "f":
        message = f"The BatchedEnv returned `{name}` as {array.dtype}; it must be uint8."
        raise BadSample(message, sample_of(array, name))
    return array.astype(dtype)
