"""A user's script that plays a group, on the env's own observations and actions."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from marl.envs.adapters.results import ByAgent
from marl.envs.specs.encoding import Slots
from marl.envs.specs.groups import Group
from marl.errors import ConfigError, EnvError


class Script:
    """Plays groups. `source` is a function `(observations, infos)`, or a class with such an `act`."""

    def __init__(self, source: Any, groups: Sequence[Group], envs: int) -> None:
        self._name = " and ".join(group.name for group in groups)
        self._slots = {slot for group in groups for slot in group.slots}
        if isinstance(source, type) and not hasattr(source, "act"):
            raise ConfigError(f"The script {source.__name__} needs a method act(observations, infos).")
        if isinstance(source, type):
            _check_takes(source, 0, "no argument, since marl builds one for each env")
        # An object for each env, since a script may remember its episode.
        self._players = [source() if isinstance(source, type) else source for _ in range(envs)]
        _check_takes(getattr(self._players[0], "act", self._players[0]), 2, "(observations, infos)")

    def reset(self, env: int) -> None:
        """Calls the `reset` of this env's script, if it has one."""
        if hasattr(self._players[env], "reset"):
            self._players[env].reset()

    def act(self, env: int, slots: Slots, observations: ByAgent, infos: ByAgent) -> ByAgent:
        """The script's action for each agent of its groups that is in `observations`."""
        own = {agent: seen for agent, seen in observations.items() if slots[agent] in self._slots}
        if not own:
            return {}
        player = self._players[env]
        actions = getattr(player, "act", player)(own, {agent: infos.get(agent, {}) for agent in own})
        if not (isinstance(actions, Mapping) and own.keys() <= actions.keys()):
            raise EnvError(
                f"The script of the group {self._name!r} must return a dict with an action for each of "
                f"{list(own)}, not {actions!r}."
            )
        return {agent: actions[agent] for agent in own}


def _check_takes(function: Any, arguments: int, wanted: str) -> None:
    """Refuses a wrong signature now, since in an episode it would restart the env."""
    try:
        signature = inspect.signature(function, follow_wrapped=False)
    except (TypeError, ValueError):  # native code may have none
        return
    try:
        signature.bind(*[None] * arguments)
    except TypeError:
        name = getattr(function, "__qualname__", function)
        raise ConfigError(f"The script {name} must take {wanted}. It takes {signature}.") from None
