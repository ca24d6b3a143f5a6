"""The parts that define an algorithm, and the networks that they build for a team."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from marl.config.settings import Settings
from marl.envs.specs.groups import Team
from marl.sampling.opponents import Weights, learning_groups


class Modules(dict[str, Any]):
    """Each learning group's `GroupModule`, by name. RLlib's MultiRLModule has the same two methods."""

    def get_state(self, inference_only: bool = False) -> Weights:
        """Every group's weights. With `inference_only`, just those of its actor."""
        return {name: module.get_state(inference_only=inference_only) for name, module in self.items()}

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Loads weights by group, and skips groups that do not learn here."""
        for name in filter(self.__contains__, state):
            self[name].set_state(state[name])


class Parts(NamedTuple):
    """An algorithm: the four parts that `register_algorithm` takes, and the module class that joins them."""

    settings: type[Settings]
    actor: Any  # a subclass of Policy
    objective: Callable[..., Any]
    learner: Any  # a subclass of TeamLearner
    module: Any  # GroupModule, which the layers below `marl.algorithms` cannot import

    def build_modules(self, team: Team, settings: Settings, inference_only: bool) -> Modules:
        """New networks for each group that learns. With `inference_only` they have no objective."""
        groups = learning_groups(team, settings)
        return Modules({each.name: self.module(each, settings, self, inference_only) for each in groups})
