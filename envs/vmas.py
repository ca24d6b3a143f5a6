"""VMAS scenarios as a BatchedEnv. Needs marl-sim[envs]."""

import copy
from collections.abc import Sequence
from enum import Enum
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from marl.devices.context import TRAINING_SEEDS, context
from marl.envs.adapters.old_gym import as_gymnasium
from marl.envs.batched import BatchedEnv, Observation, Step
from marl.errors import ConfigError

FEWEST_COPIED = 8  # so many single resets take about as long as one of the whole batch


class Vmas(BatchedEnv):
    """A VMAS scenario on the runner's device. Other keywords go through `vmas.make_env` to the scenario."""

    def __init__(
        self, scenario: Any, continuous_actions: bool = False, max_steps: int | None = 100, **options: object
    ) -> None:
        try:
            import vmas
        except ModuleNotFoundError as error:
            raise ConfigError("env: VMAS is not installed. Run: pip install vmas") from error
        here = context()
        self.num_envs = here.num_envs
        try:
            self._env = env = vmas.make_env(
                scenario,
                here.num_envs,
                here.device,
                continuous_actions,
                max_steps=max_steps,
                seed=here.seed,
                terminated_truncated=True,
                **options,
            )
        except AssertionError as error:  # VMAS rejects a bad name or option with an assert
            raise ConfigError(f"env_config: VMAS refuses the scenario {scenario!r}. {error}") from error
        self.possible_agents = [agent.name for agent in env.agents]
        seen, acted = env.observation_space, env.action_space
        if any(not each.shape or each != seen[0] for each in seen) or any(each != acted[0] for each in acted):
            raise ConfigError(
                f"The agents of {scenario!r} must share one Box of observations and one action space, as in "
                f"any BatchedEnv. They observe {seen}, and act in {acted}."
            )
        self.observation_space = spaces.Box(-np.inf, np.inf, seen[0].shape)
        self.action_space = as_gymnasium(acted[0])
        self._spare: Any = None  # a second batch, which supplies new episodes
        self._can_copy = True

    def reset(self, indices: np.ndarray, seeds: Sequence[int]) -> Observation:
        env, alone = self._env, dict(zip(indices.tolist(), seeds, strict=True))
        # A batch is far quicker, but takes one seed for all. Evaluation pairs episodes by their own seeds.
        together = [index for index, seed in alone.items() if seed < TRAINING_SEEDS]
        if len(together) == self.num_envs:
            return Observation(_stacked(env.reset(seeds[0])))
        if len(together) >= FEWEST_COPIED and self._copy_starts(together, alone[together[0]]):
            alone = {index: seed for index, seed in alone.items() if seed >= TRAINING_SEEDS}
        for index, seed in alone.items():
            env.seed(seed)
            env.reset_at(index, return_observations=False)
        (seen,) = env.get_from_scenario(True, False, False, False)
        return Observation(_stacked(seen)[indices])

    def step(self, actions: np.ndarray) -> Step:
        by_agent = torch.from_numpy(actions).to(self._env.device).reshape(*actions.shape[:2], -1).unbind(1)
        seen, rewards, terminated, truncated, _ = self._env.step(list(by_agent))
        return Step(Observation(_stacked(seen)), _stacked(rewards), terminated, truncated)

    def _copy_starts(self, indices: list[int], seed: int) -> bool:
        """Resets the spare batch and takes these rows of it, unless the scenario has state outside rows."""
        if not self._can_copy:
            return False
        changes: list[tuple[Any, Any, torch.Tensor]] = []
        rows = torch.tensor(indices, device=self._env.device)
        try:
            self._spare = self._spare or copy.deepcopy(self._env)
        except (TypeError, RuntimeError):  # it holds a file or a lock
            self._can_copy = False
            return False
        self._spare.reset(seed, return_observations=False)
        self._can_copy = _find_rows(self._env, self._spare, rows, self.num_envs, changes, set())
        for holder, key, tensor in changes if self._can_copy else ():
            holder[key] = tensor
        return self._can_copy


def _find_rows(
    own: Any, spare: Any, rows: torch.Tensor, envs: int, changes: list, seen: set[tuple[int, int]]
) -> bool:
    """Lists in `changes` how `own` takes `rows` of the tensors `[envs, ...]` in `spare`, at any depth.

    Returns False if the two differ in anything else.
    """
    if own is spare or (id(own), id(spare)) in seen:
        return True
    seen.add((id(own), id(spare)))
    if type(own) is not type(spare) or isinstance(own, Enum):
        return False
    if isinstance(own, torch.Tensor):
        return torch.equal(own, spare)
    if not isinstance(own, dict | list | tuple):
        if hasattr(own, "__dict__"):
            return _find_rows(vars(own), vars(spare), rows, envs, changes, seen)
        return bool(np.array_equal(own, spare))
    if len(own) != len(spare):
        return False
    keys = zip(own, spare, strict=True) if isinstance(own, dict) else ((n, n) for n in range(len(own)))
    for key, spares_key in keys:
        old, new = own[key], spare[spares_key]
        are_rows = _has_rows(old, envs) and _has_rows(new, envs) and old.shape == new.shape
        if are_rows and not isinstance(own, tuple):
            changes.append((own, key, old.index_copy(0, rows, new[rows].to(old.dtype))))
        elif not _find_rows(old, new, rows, envs, changes, seen):
            return False
    return True


def _has_rows(value: object, envs: int) -> bool:
    return isinstance(value, torch.Tensor) and value.shape[:1] == (envs,)


def _stacked(by_agent: list[torch.Tensor]) -> np.ndarray:
    return torch.stack(by_agent, 1).cpu().numpy()
