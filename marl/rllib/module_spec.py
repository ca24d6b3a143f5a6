"""The parts of an algorithm, and the RLModules of a team."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.core.rl_module.multi_rl_module import MultiRLModuleSpec
from ray.rllib.core.rl_module.rl_module import RLModuleSpec

from marl.config.settings import Settings
from marl.envs.specs.groups import Team
from marl.sampling.opponents import learning_groups


class Parts(NamedTuple):
    """An algorithm, as `register_algorithm` takes it."""

    settings: type[Settings]
    actor: str  # the name of `policy` in checkpoints
    policy: Any  # a subclass of Policy
    objective: Callable[..., Any]
    learner: Any  # a TeamLearner's class


def module_spec(
    config: AlgorithmConfig, team: Team, settings: Settings, inference_only: bool
) -> MultiRLModuleSpec:
    """One of the config's modules for each group that learns."""
    kind = config.module_class
    specs = {
        group.name: RLModuleSpec(
            module_class=kind,
            inference_only=inference_only,
            model_config={"group": group, "settings": settings, "parts": config.parts},
            **kind.spaces(group),
        )
        for group in learning_groups(team, settings)
    }
    return MultiRLModuleSpec(rl_module_specs=specs)
