"""VMAS scenarios as a BatchedEnv. Needs marl-sim[envs]."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from marl.devices.context import context
from marl.envs.adapters.old_gym import as_gymnasium
from marl.envs.batched import BatchedEnv, Observation, Step
from marl.errors import ConfigError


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

    def reset(self, indices: np.ndarray, seeds: Sequence[int]) -> Observation:
        env = self._env
        if len(indices) == self.num_envs:  # far quicker, but VMAS then takes one seed for all
            return Observation(_stacked(env.reset(seeds[0])))
        for index, seed in zip(indices.tolist(), seeds, strict=True):
            env.seed(seed)
            env.reset_at(index, return_observations=False)
        (seen,) = env.get_from_scenario(True, False, False, False)
        return Observation(_stacked(seen)[indices])

    def step(self, actions: np.ndarray) -> Step:
        by_agent = torch.from_numpy(actions).to(self._env.device).reshape(*actions.shape[:2], -1).unbind(1)
        seen, rewards, terminated, truncated, _ = self._env.step(list(by_agent))
        return Step(Observation(_stacked(seen)), _stacked(rewards), terminated, truncated)


def _stacked(by_agent: list[torch.Tensor]) -> np.ndarray:
    return torch.stack(by_agent, 1).cpu().numpy()
