"""The RLModules of a team."""

from ray.rllib.core.rl_module.multi_rl_module import MultiRLModuleSpec
from ray.rllib.core.rl_module.rl_module import RLModule, RLModuleSpec

from marl.config.settings import Settings
from marl.envs.specs.groups import Team
from marl.sampling.opponents import learning_groups


def module_spec(
    kind: type[RLModule], team: Team, settings: Settings, inference_only: bool
) -> MultiRLModuleSpec:
    """One module of this kind for each group that learns."""
    specs = {
        group.name: RLModuleSpec(
            module_class=kind,
            inference_only=inference_only,
            model_config={"group": group, "settings": settings},
            **kind.spaces(group),
        )
        for group in learning_groups(team, settings)
    }
    return MultiRLModuleSpec(rl_module_specs=specs)
