"""The specs from which RLlib builds a team's RLModules."""

from typing import Any

import numpy as np
from gymnasium import spaces
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.core.rl_module.multi_rl_module import MultiRLModuleSpec
from ray.rllib.core.rl_module.rl_module import RLModuleSpec

from marl.config.settings import Settings
from marl.envs.specs.groups import Group, Team
from marl.sampling.opponents import learning_groups


def module_spec(
    config: AlgorithmConfig, team: Team, settings: Settings, inference_only: bool
) -> MultiRLModuleSpec:
    """The spec of an RLModule for each group that learns."""
    specs = {
        group.name: RLModuleSpec(
            config.module_class,
            *padded_spaces(group),
            inference_only=inference_only,
            model_config={"group": group, "settings": settings, "parts": config.parts},
        )
        for group in learning_groups(team, settings)
    }
    return MultiRLModuleSpec(rl_module_specs=specs)


def padded_spaces(group: Group) -> tuple[spaces.Space[Any], spaces.Space[Any]]:
    """The observation and action spaces of the group's padded arrays."""
    observed = spaces.Box(-np.inf, np.inf, (len(group.agents), group.obs_size))
    shape = (len(group.agents), group.action_width)
    counts = np.full(shape, group.choices)
    return observed, spaces.MultiDiscrete(counts) if group.is_discrete else spaces.Box(-1, 1, shape)
